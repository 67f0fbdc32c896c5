"""A Llama-family layer that decodes from a cache, rounded after each operation as Hugging Face's is."""

from typing import NamedTuple

import hopsack as hs


class Model(NamedTuple):
    width: int
    heads: int
    groups: int
    head: int
    hidden: int
    norms_heads: bool = False


LLAMA_1B = Model(2048, 32, 8, 64, 8192)
QWEN_8B = Model(4096, 32, 8, 128, 12288, norms_heads=True)


def half(x):
    return x.astype(hs.bfloat16)


def norm(x, weight):
    return half(weight * half(hs.rms_norm(x, eps=1e-5)))


def heads(x, size):
    """From [..., token, head * size] to [..., head, token, size]."""
    return hs.moveaxis(hs.reshape(half(x), (*x.shape[:-1], -1, size)), -2, -3)


def rotate(x, cos, sin):
    first, second = hs.split(x, 2, axis=-1)
    return half(half(x * cos) + half(hs.concat([-second, first], axis=-1) * sin))


def layer(model, x, keys, values, cos, sin, start, *weights):
    norm1, wq, wk, wv, wo, norm2, gate, up, down, q_norm, k_norm = weights
    (batch, tokens, _), h = x.shape, norm(x, norm1)
    q, k, v = (heads(h @ w.T, model.head) for w in (wq, wk, wv))
    if model.norms_heads:
        q, k = norm(q, q_norm), norm(k, k_norm)
    keys = keys.at[:, :, start : start + tokens].set(rotate(k, cos, sin))
    values = values.at[:, :, start : start + tokens].set(v)
    lengths = hs.broadcast_to(start.astype(hs.int64) + tokens, (batch,))
    mixed = hs.attention(rotate(q, cos, sin), keys, values, causal=True, lengths=lengths)
    x = half(x + half(hs.reshape(hs.moveaxis(mixed, 1, 2), (batch, tokens, -1)) @ wo.T))
    h = norm(x, norm2)
    return half(x + half(half(half(hs.silu(half(h @ gate.T))) * half(h @ up.T)) @ down.T)), keys, values


def arguments(model, batch, tokens, capacity, make):
    """Those of `layer` after the model. `make` gives an array or a spec of a shape."""
    width, queries, shared = model.width, model.heads * model.head, model.groups * model.head
    state = [(batch, tokens, width), *[(batch, model.groups, capacity, model.head)] * 2]
    attention = [(width,), (queries, width), (shared, width), (shared, width), (width, queries)]
    mlp = [(width,), (model.hidden, width), (model.hidden, width), (width, model.hidden)]
    before = map(make, [*state, *[(tokens, model.head)] * 2])
    return [*before, hs.int32.numpy.type(3), *map(make, [*attention, *mlp, *[(model.head,)] * 2])]
