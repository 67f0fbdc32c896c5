"""A decoder's layers and its attention in Hopsack's own operations, for `benchmarks.sizes`."""

import hopsack as hs

WIDTH, HIDDEN, HEAD = 2048, 5632, 128
WEIGHTS = {
    "attention_norm": (WIDTH,),
    **dict.fromkeys(("wq", "wk", "wv", "wo"), (WIDTH, WIDTH)),
    "mlp_norm": (WIDTH,),
    **dict.fromkeys(("w_gate", "w_up"), (HIDDEN, WIDTH)),
    "w_down": (WIDTH, HIDDEN),
}
"""The shapes of one layer's weights."""


def attention(q, k, v):
    return hs.softmax(q @ k.mT * HEAD**-0.5, axis=-1) @ v


def heads(x):
    return hs.moveaxis(hs.reshape(x, (x.shape[0], WIDTH // HEAD, HEAD)), 0, 1)


def rotate(x, cos, sin):
    first, second = hs.split(x, 2, axis=-1)
    return x * cos + hs.concat([-second, first], axis=-1) * sin


def layer(x, cos, sin, attention_norm, wq, wk, wv, wo, mlp_norm, w_gate, w_up, w_down, mix=attention):
    h = hs.rms_norm(x, attention_norm, eps=1e-5)
    mixed = mix(rotate(heads(h @ wq.T), cos, sin), rotate(heads(h @ wk.T), cos, sin), heads(h @ wv.T))
    x = x + hs.reshape(hs.moveaxis(mixed, 0, 1), x.shape) @ wo.T
    h = hs.rms_norm(x, mlp_norm, eps=1e-5)
    return x + (hs.silu(h @ w_gate.T) * (h @ w_up.T)) @ w_down.T


def stack(x, cos, sin, *weights):
    for at in range(0, len(weights), len(WEIGHTS)):
        x = layer(x, cos, sin, *weights[at : at + len(WEIGHTS)])
    return x


def shapes(length, layers=1):
    """Those of the arguments of `stack`."""
    return [(length, WIDTH), (length, HEAD), (length, HEAD), *[*WEIGHTS.values()] * layers]


def specs(length, layers=1):
    return [hs.Spec(shape, hs.bfloat16) for shape in shapes(length, layers)]
