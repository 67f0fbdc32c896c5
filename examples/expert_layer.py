"""A mixture of experts as one function: route, sort, gather, SwiGLU, down, and a weighted sum.

No shape depends on the routing and the host reads none of it, so one CUDA graph serves every batch of a size.
"""

import numpy as np

import hopsack as hs

CHOSEN = 8
"""How many experts each token goes to."""


def expert_layer(x, router, gate_up, down):
    """x is [tokens, width] and the router [experts, width]. Each expert's weights are [out, in]."""
    scores = hs.softmax(hs.matmul(x, router.T, dtype=hs.float32))
    shares, chosen = hs.top_k(scores, CHOSEN)
    shares = shares / hs.sum(shares, axis=1, keepdims=True)

    # There is a row for each choice, and the rows of one expert lie together.
    experts = hs.reshape(chosen, -1).astype(hs.int32)
    order = hs.argsort(experts)
    ends = hs.sum(experts <= hs.arange(router.shape[0])[:, None], axis=1)

    # The first product gathers its tokens as it loads them, so they are never copied.
    gate, up = hs.split(hs.grouped_matmul(x[order // CHOSEN], gate_up.mT, ends), 2, axis=1)
    rows = hs.grouped_matmul(hs.silu(gate) * up, down.mT, ends).astype(x.dtype)

    places = hs.zeros_like(order).at[order].set(hs.arange(order.shape[0]))
    return hs.sum(rows[hs.reshape(places, chosen.shape)] * shares[:, :, None], axis=1).astype(x.dtype)


def in_numpy(x, router, gate_up, down):
    """The same layer in float64, an expert at a time."""
    x = x.astype(np.float64)
    logits = x @ router.astype(np.float64).T
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, :CHOSEN]
    shares = np.exp(np.take_along_axis(logits, chosen, axis=1) - logits.max(axis=1, keepdims=True))
    shares, result = shares / shares.sum(axis=1, keepdims=True), np.zeros_like(x)
    for expert in np.unique(chosen):
        tokens, choices = np.nonzero(chosen == expert)
        gate, up = np.split(x[tokens] @ gate_up[expert].astype(np.float64).T, 2, axis=1)
        hidden = gate / (1 + np.exp(-gate)) * up
        result[tokens] += hidden @ down[expert].astype(np.float64).T * shares[tokens, choices, None]
    return result


def random_inputs(tokens, experts, width, hidden, seed=0):
    numbers = np.random.default_rng(seed)
    shapes = (experts, width), (experts, 2 * hidden, width), (experts, width, hidden)
    weights = [numbers.standard_normal(shape, np.float32) * shape[-1] ** -0.5 for shape in shapes]
    return [x.astype(hs.bfloat16.numpy) for x in (numbers.standard_normal((tokens, width)), *weights)]


def main():
    inputs = random_inputs(tokens=5, experts=12, width=64, hidden=64)
    found, exact = hs.jit(expert_layer)(*inputs).astype(np.float64), in_numpy(*inputs)
    print(f"The relative error is {np.linalg.norm(found - exact) / np.linalg.norm(exact):.1e}")


if __name__ == "__main__":
    main()
