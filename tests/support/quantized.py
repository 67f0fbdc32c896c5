"""Packs quantised weights in NumPy, as each kind of checkpoint does, and says what they stand for."""

import numpy as np

import hopsack as hs

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
INTEGER_PACKINGS = ["gptq", "gptq_v2", "awq", "compressed-tensors", "hopsack"]


def packed(fields, bits=4, order=None, dtype=np.int32):
    """Packs the last axis, the first field lowest. `order` lists the field in each place of a word."""
    count = 8 * np.dtype(dtype).itemsize // bits
    fields = np.pad(fields, [(0, 0)] * (fields.ndim - 1) + [(0, -fields.shape[-1] % count)])
    fields = fields.reshape(*fields.shape[:-1], -1, count)[..., order or slice(None)].astype(np.int64)
    return np.ascontiguousarray((fields << bits * np.arange(count)).sum(-1).astype(dtype))


def by_thread(q):
    """The columns in the order of the packing "hopsack": word, then nibble."""
    runs = q.reshape(*q.shape[:-1], -1, 2, 4, 4, 2)  # run, word of the thread, step, thread, one of a pair
    return np.einsum("...rwstp->...rtwps", runs).reshape(q.shape)


def checkpoint(packing, q, scales, zeros=None, bits=4):
    """The arrays for the integers q [..., N, K], and for scales and zeros of [..., N, groups]."""
    turned, order = np.ascontiguousarray(scales.mT), AWQ_ORDER if packing == "awq" else None
    if zeros is not None:
        zeros = packed((zeros.mT - (packing == "gptq")) % 2**bits, bits, order)
    arrays = {
        "gptq": lambda: (packed(q, bits).mT.copy(), turned, zeros),
        "gptq_v2": lambda: (packed(q, bits).mT.copy(), turned, zeros),
        "awq": lambda: (packed(q.mT, bits, order), turned, zeros),
        "compressed-tensors": lambda: (packed(q, bits), scales, None if zeros is None else zeros.mT.copy()),
        "hopsack": lambda: (packed(by_thread(q)), turned, zeros),
    }[packing]()
    return tuple(x for x in arrays if x is not None)


def quantized(packing, n, k, *, group=128, bits=4, dtype=hs.bfloat16, zeros=True, batch=(), exact=False):
    """A checkpoint's arrays and its matrices, rounded to `dtype`. With `exact`, scales are powers of two."""
    random, groups = np.random.default_rng([n, k, group]), (*batch, n, -(-k // group))
    q = random.integers(0, 2**bits, (*batch, n, k))
    if packing == "mxfp4":
        scales = random.integers(126, 129, groups).astype(np.uint8)
        values = E2M1[q] * np.exp2(scales - 127.0).repeat(group, -1)
        return (packed(q, dtype=np.uint8), scales), values.astype(hs.bfloat16.numpy)
    scales = np.exp2(random.integers(-1, 2, groups)) if exact else random.standard_normal(groups)
    scales, z = scales.astype(dtype.numpy), random.integers(0, 2**bits, groups) if zeros else None
    centred = q - (z.repeat(group, -1)[..., :k] if zeros else 2 ** (bits - 1))
    values = centred.astype(np.float32) * scales.astype(np.float32).repeat(group, -1)[..., :k]
    return checkpoint(packing, q, scales, z, bits), values.astype(dtype.numpy)


def block_scaled(m, n, k, *, block=(128, 128), dtype=hs.float8_e4m3fn, batch=()):
    """Small integers, and scales that are powers of two. The second operand is contiguous along K."""
    random, (depth, width) = np.random.default_rng([m, n, k]), block
    a, b = (random.integers(-2, 3, shape).astype(dtype.numpy) for shape in ((m, k), (*batch, n, k)))
    shapes = (m, k // depth), (*batch, k // depth, -(-n // width))
    return a, b.mT, *(np.exp2(random.integers(-2, 3, shape)).astype(np.float32) for shape in shapes)


def unscaled(a, b, a_scales, b_scales, block=(128, 128)):
    """The two operands in float64, with their scales applied."""
    columns = b_scales.repeat(block[0], -2).repeat(block[1], -1)[..., : b.shape[-1]]
    return a.astype(np.float64) * a_scales.repeat(block[0], -1), b.astype(np.float64) * columns
