"""Attention and its gradients in float64, with how far a narrow result may be from each element.

That bound allows one rounding of the weights and one of the result, each at its worst. All that is
computed in float32 gets `FLOAT32_ERROR`. Options are those of `hs.attention`, with arrays for tensors.
"""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

import hopsack as hs

FLOAT32_ERROR = 2.0**-14
"""The relative error of a weight before it is rounded: the hardware's exp has 2**-16, and the rest is
for the sums, and for the rounding of scores that are up to about 50 in size."""


class Bounded(NamedTuple):
    exact: np.ndarray
    error: np.ndarray

    def check(self, found):
        assert found.shape == self.exact.shape
        found, finite = found.astype(np.float64), np.isfinite(self.exact)
        np.testing.assert_array_equal(found[~finite], self.exact[~finite])
        wrong = finite & ~(np.abs(np.where(finite, found, 0) - self.exact) <= self.error)
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            wanted = f"{self.exact[at]} ± {self.error[at]}"
            raise AssertionError(
                f"{wrong.sum()} of {wrong.size} are wrong: {at} is {found[at]}, not {wanted}"
            )


def _rounding(x, dtype):
    """The most by which rounding to `dtype` moves `x`. A weight may be rounded at half its final size."""
    limits = ml_dtypes.finfo(dtype)
    return np.where(
        x == 0, 0, np.maximum(np.abs(x) * float(limits.eps) / 2, float(limits.smallest_subnormal))
    )


def _rounded(exact, error, dtype):
    return Bounded(exact, error + _rounding(np.abs(exact) + error, dtype))


def _for_each_query_head(x, q):
    return np.repeat(x.astype(np.float64), q.shape[-3] // x.shape[-3], axis=-3)


def _from_pages(cache, pages):
    owned = cache[np.clip(pages.astype(np.int64), 0, len(cache) - 1)]
    return np.concatenate(list(np.moveaxis(owned, -4, 0)), axis=-2)


def _scores(
    q, k, scale, causal=False, window=None, mask=None, bias=None, score=None, starts=None, length=None
):
    """The scores, which are -inf where a key is hidden. They are float32 values unless `q` is float64."""
    x = q.astype(np.float64) @ k.swapaxes(-1, -2) * scale + (0 if bias is None else bias.astype(np.float64))
    *_, h, m, n = np.indices(x.shape, sparse=True)
    b = np.arange(math.prod(x.shape[:-3])).reshape(*x.shape[:-3], 1, 1, 1)
    length = x.shape[-1] if length is None else length
    behind = (length - 1 - n) - (x.shape[-2] - 1 - m)
    seen = (n < length) & (behind >= 0 if causal else True) & (abs(behind) < (window or math.inf))
    if starts is not None:
        sequence = np.searchsorted(np.sort(starts), np.arange(x.shape[-1]), side="right")
        seen = seen & (sequence[m] == sequence[n])
    if mask is not None:
        seen = seen & (mask(b, h, m, n) if callable(mask) else mask)
    x = np.where(seen, np.broadcast_to(score(x, b, h, m, n), x.shape) if score else x, -np.inf)
    return x if q.dtype == np.float64 else x.astype(np.float32).astype(np.float64)


@np.errstate(all="ignore")
def forward(q, k, v, *, scale=None, lengths=None, pages=None, no_key=0.0, **options):
    """The result and the log-sum-exp. `no_key` fills the rows that see no key."""
    if pages is not None:
        k, v = _from_pages(k, pages), _from_pages(v, pages)
    k, v = _for_each_query_head(k, q), _for_each_query_head(v, q)
    if lengths is not None:
        options["length"] = np.clip(lengths.astype(np.int64), 0, k.shape[-2])[..., None, None, None]
        v = np.where(np.arange(k.shape[-2])[:, None] < options["length"], v, 0)
    x = _scores(q, k, q.shape[-1] ** -0.5 if scale is None else scale, **options)
    top = x.max(-1, keepdims=True, initial=-np.inf)
    powers = np.exp(x - top)
    total = powers.sum(-1, keepdims=True)
    p = np.where(top == -np.inf, no_key, powers / total)
    lse = np.where(top == -np.inf, top, np.log(total) + top)[..., 0]
    error = (_rounding(p, q.dtype) + FLOAT32_ERROR * p) @ np.abs(v)
    return _rounded(p @ v, error, q.dtype), Bounded(lse, FLOAT32_ERROR + 2 * _rounding(lse, np.float32))


@np.errstate(all="ignore")
def backward(grad, q, k, v, out, lse, *, scale=None, **options):
    """The gradients of q, k and v. Those of the scores are rounded once, as the weights are."""
    dtype, key_heads = q.dtype, k.shape[-3]
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    k, v = _for_each_query_head(k, q), _for_each_query_head(v, q)
    x = _scores(q, k, scale, **options)
    grad, q, out, lse = (array.astype(np.float64) for array in (grad, q, out, lse))
    p = np.where(x == -np.inf, 0, np.exp(x - lse[..., None]))
    ds = p * (grad @ v.swapaxes(-1, -2) - (grad * out).sum(-1, keepdims=True))
    cancelling = np.abs(grad) @ np.abs(v).swapaxes(-1, -2) + np.abs(grad * out).sum(-1, keepdims=True)
    p_error = _rounding(p, dtype) + FLOAT32_ERROR * p
    ds_error = _rounding(ds, dtype) + FLOAT32_ERROR * np.abs(ds) + 2.0**-20 * p * cancelling

    def for_keys(weights, rows):
        each = weights.swapaxes(-1, -2) @ rows
        group = each.shape[-3] // key_heads
        return each.reshape(*each.shape[:-3], key_heads, group, *each.shape[-2:]).sum(-3)

    return (
        _rounded(ds @ k * scale, ds_error @ np.abs(k) * abs(scale), dtype),
        _rounded(for_keys(ds, q) * scale, for_keys(ds_error, np.abs(q)) * abs(scale), dtype),
        _rounded(for_keys(p, grad), for_keys(p_error, np.abs(grad)), dtype),
    )


def plain_attention(q, k, v, *, scale=None, causal=False, mask=None, bias=None, lengths=None):
    """Attention of [batch, heads, length, size] as a user writes it without `hs.attention`."""
    (batch, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    x = hs.einsum("bhgmd,bhnd->bhgmn", hs.reshape(q, (batch, key_heads, -1, queries, size)), k)
    x = x * (size**-0.5 if scale is None else scale)
    if bias is not None:
        x = x + bias
    length, key = keys, hs.arange(keys)
    if lengths is not None:
        length = hs.clip(lengths, 0, keys)[:, None, None, None, None]
        x, v = hs.where(key < length, x, -math.inf), hs.where(key[:, None] < length[:, 0], v, 0)
    if causal:
        x = hs.where(key <= hs.arange(queries)[:, None] + (length - queries), x, -math.inf)
    if mask is not None:
        x = hs.where(mask, x, -math.inf)
    out = hs.einsum("bhgmn,bhnd->bhgmd", hs.softmax(x).astype(v.dtype), v)
    return hs.reshape(out, (batch, heads, queries, -1))


def with_options(function, arrays, options):
    """`function` as one of tensors alone, and its arguments: `arrays`, then the options that are arrays."""
    passed = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}

    def attend(*tensors):
        return function(
            *tensors[: len(arrays)], **options | dict(zip(passed, tensors[len(arrays) :], strict=True))
        )

    return attend, (*arrays, *passed.values())
