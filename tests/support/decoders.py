"""Decoder layers and decode attention as functions of tensors, with the sizes of an 8B Llama."""

import hopsack as hs
from benchmarks.decoder import rotate

WIDTH, HEAD, HIDDEN, TABLE = 4096, 128, 14336, 8192


def decode_attention(q, k, v):
    batch, heads, size = q.shape
    grouped = hs.reshape(q, (batch, k.shape[1], heads // k.shape[1], size))
    weights = hs.softmax(hs.einsum("bgqd,bgtd->bgqt", grouped, k) * size**-0.5)
    return hs.reshape(hs.einsum("bgqt,bgtd->bgqd", weights, v), q.shape)


def decode_specs(length):
    return [hs.Spec(shape, hs.bfloat16) for shape in [(8, 32, HEAD), *[(8, 8, length, HEAD)] * 2]]


def layer(x, cos, sin, norm1, wq, wk, wv, wo, norm2, gate, up, down):
    length, h = len(x), hs.rms_norm(x, norm1, eps=1e-5)
    q, k, v = (hs.permute_dims(hs.reshape(h @ w.T, (length, -1, HEAD)), (1, 0, 2)) for w in (wq, wk, wv))
    q, k = (rotate(part, cos[:length], sin[:length]) for part in (q, k))
    scores = hs.einsum("gqtd,gsd->gqts", hs.reshape(q, (len(k), -1, length, HEAD)), k) * HEAD**-0.5
    scores = hs.where(hs.arange(length)[:, None] >= hs.arange(length), scores, float("-inf"))
    x = x + hs.reshape(hs.einsum("gqts,gsd->tgqd", hs.softmax(scores), v), x.shape) @ wo.T
    h = hs.rms_norm(x, norm2, eps=1e-5)
    return x + (hs.silu(h @ gate.T) * (h @ up.T)) @ down.T


def decoder(x, cos, sin, *weights):
    for first in range(0, len(weights), 9):
        x = layer(x, cos, sin, *weights[first : first + 9])
    return x


def decoder_specs(length, layers):
    attention = [(WIDTH,), (WIDTH, WIDTH), (8 * HEAD, WIDTH), (8 * HEAD, WIDTH), (WIDTH, WIDTH)]
    mlp = [(WIDTH,), (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
    shapes = [(length, WIDTH), (TABLE, HEAD), (TABLE, HEAD), *(attention + mlp) * layers]
    return [hs.Spec(shape, hs.bfloat16) for shape in shapes]
