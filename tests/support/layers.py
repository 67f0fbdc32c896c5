"""The layers of a decoder, whole and in the pieces that torch.compile leaves around its own attention."""

import hopsack as hs
from benchmarks.decoder import rotate
from tests.support.automatic import half

WIDTH, HIDDEN, HEADS, HEAD = 2048, 5632, 16, 128


def heads(x):
    return hs.moveaxis(hs.reshape(x, (*x.shape[:2], -1, HEAD)), 1, 2)


def before_attention(x, cos, sin, norm, q, k, v):
    h = hs.rms_norm(x, norm, eps=1e-5)
    return rotate(heads(h @ q.T), cos, sin), rotate(heads(h @ k.T), cos, sin), heads(h @ v.T)


def after_attention(x, attended, o, norm, gate, up, down):
    x = x + hs.reshape(hs.moveaxis(attended, 1, 2), (*x.shape[:2], -1)) @ o.T
    h = hs.rms_norm(x, norm, eps=1e-5)
    return x + (hs.silu(h @ gate.T) * (h @ up.T)) @ down.T


def attention(q, k, v):
    scores = hs.einsum("bhqd,bhkd->bhqk", q, k) * HEAD**-0.5
    return hs.einsum("bhqk,bhkd->bhqd", hs.softmax(scores, axis=-1).astype(hs.bfloat16), v)


def layer_without_attention(*arrays):
    q, k, v = before_attention(*arrays[:7])
    return after_attention(arrays[0], q * k + v, *arrays[7:])


WEIGHTS = [
    half(WIDTH),
    *[half(WIDTH, WIDTH)] * 4,
    half(WIDTH),
    *[half(HIDDEN, WIDTH)] * 2,
    half(WIDTH, HIDDEN),
]


def of_layer(batch, length):
    return [half(batch, length, WIDTH), half(length, HEAD), half(length, HEAD), *WEIGHTS]


def of_before(batch, length):
    return of_layer(batch, length)[:7]


def of_after(batch, length):
    attended = half(batch, HEADS, length, HEAD, strides=(length * WIDTH, HEAD, WIDTH, 1))
    return [half(batch, length, WIDTH), attended, *WEIGHTS[4:]]


def of_decode(queries, length):
    """Each head of the cache serves so many `queries`."""
    return [half(1, 8, queries, HEAD), *[half(1, 8, length, HEAD)] * 2]
