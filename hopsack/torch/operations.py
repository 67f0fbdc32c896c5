"""What each ATen operation is in Hopsack's terms.

A translation takes the operation's arguments, with Hopsack tensors in place of PyTorch's. It may
raise `DefinitionError` for a case that it does not cover, which then stays with PyTorch.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import torch

import hopsack as hs
from hopsack.ir.graph.ops.contraction import Precision
from hopsack.torch.examples import element_type

aten, prims = torch.ops.aten, torch.ops.prims
Translation: TypeAlias = Callable[..., Any]


def _overloads(table: dict[str, Translation]) -> dict[Any, Translation]:
    """By operator, a table whose keys list ATen's names, with "default" left out."""
    found = {}
    for names, translation in table.items():
        for name in names.split():
            packet, _, overload = name.partition(".")
            found[getattr(getattr(aten, packet), overload or "default")] = translation
    return found


def _along(x: hs.Tensor, dim: int, item: int | slice) -> hs.Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), item)]


def _slice(x: hs.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> hs.Tensor:
    # PyTorch writes an open end as the largest int64, which would fix the axis's size.
    return _along(x, dim, slice(start or None, None if end is None or end >= x.shape[dim] else end, step))


def _split(x: Any, sizes: int | Sequence[int], dim: int = 0) -> tuple[hs.Tensor, ...]:
    cuts = range(sizes, x.shape[dim], sizes) if isinstance(sizes, int) else accumulate(sizes[:-1])
    return hs.split(x, list(cuts), axis=dim)


def _transpose(x: hs.Tensor, first: int, second: int) -> hs.Tensor:
    axes = list(range(x.ndim))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return hs.permute_dims(x, axes)


def _squeeze(x: hs.Tensor, dim: int | Sequence[int] | None = None) -> hs.Tensor:
    axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return hs.squeeze(x, tuple(axis for axis in axes if x.ndim and x.shape[axis] == 1))


def _expand(x: hs.Tensor, size: Sequence[int], implicit: bool = False) -> hs.Tensor:
    shape = tuple(x.shape[axis] if n == -1 else n for axis, n in enumerate(size, -len(size)))
    return x if shape == x.shape else hs.broadcast_to(x, shape)


def _reshape(x: hs.Tensor, size: Sequence[int]) -> hs.Tensor:
    return x if tuple(size) == x.shape else hs.reshape(x, tuple(size))


VIEWS: dict[Any, Translation] = {
    operator.getitem: operator.getitem,
    **_overloads(
        {
            "alias detach": lambda x: x,
            "view _unsafe_view reshape": _reshape,
            "permute": hs.permute_dims,
            "t": lambda x: _transpose(x, 0, -1),
            "transpose.int": _transpose,
            "unsqueeze": hs.expand_dims,
            "squeeze squeeze.dim squeeze.dims": _squeeze,
            "expand": _expand,
            "slice.Tensor": _slice,
            "select.int": _along,
            "split.Tensor split_with_sizes": _split,
            "sym_size.int": lambda x, dim: x.shape[dim],
        }
    ),
}
"""These cost PyTorch no kernel, so a fusion reads through them but never stores them."""


def _scaled(x: Any, factor: Any) -> Any:
    return x if not isinstance(factor, hs.Tensor) and factor == 1 else x * factor


def _scaled_sum(combine: Translation) -> Translation:
    """The translation of `a + alpha * b` or `a - alpha * b`, as `combine` adds or subtracts."""

    def translation(a: Any, b: Any, alpha: Any = 1) -> Any:
        if not isinstance(b, hs.Tensor) and (isinstance(alpha, hs.Tensor) or alpha != 1):
            # Python's own product would neither wrap nor round.
            b = hs.full((), b, dtype=a.dtype.computed)
        return combine(a, _scaled(b, alpha))

    return translation


_add, _subtract = _scaled_sum(hs.add), _scaled_sum(hs.subtract)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> hs.Tensor:
    if rounding_mode is not None:
        raise hs.DefinitionError("it rounds the quotient")
    return hs.divide(a, b)


def _clamp(x: hs.Tensor, min: Any = None, max: Any = None) -> hs.Tensor:
    x = x if min is None else hs.maximum(x, min)
    return x if max is None else hs.minimum(x, max)


_POWERS: dict[float, Translation] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: hs.sqrt,
    -0.5: hs.rsqrt,
}
"""The exponents for which eager does not call `pow`, whose results differ in the last bit and at -inf."""


def _power(x: hs.Tensor, exponent: Any) -> Any:
    """`x` to the power of a number, which is a tensor if it is known only at run time."""
    if not isinstance(exponent, hs.Tensor):
        return _POWERS[exponent](x) if exponent in _POWERS else hs.pow(x, exponent)
    result = hs.pow(x, exponent)
    for special, power in _POWERS.items():
        result = hs.where(exponent == special, power(x), result)
    return result


_SAME_NAME = (
    "abs acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp expm1 floor log log10 log1p log2 "
    "maximum minimum reciprocal relu round rsqrt sigmoid silu sin sinh sqrt tan tanh trunc"
)

ARITHMETIC = _overloads(
    {
        **{name: getattr(hs, name) for name in _SAME_NAME.split()},
        "neg": hs.negative,
        "add.Tensor add.Scalar": _add,
        "sub.Tensor sub.Scalar": _subtract,
        "rsub.Tensor rsub.Scalar": lambda a, b, alpha=1: _subtract(b, a, alpha),
        "mul.Tensor mul.Scalar": hs.multiply,
        "div.Tensor div.Scalar div.Tensor_mode": _divide,
        "pow.Tensor_Scalar": _power,
        "pow.Tensor_Tensor pow.Scalar": hs.pow,
        "clamp clamp.Tensor clamp_min clamp_min.Tensor": _clamp,
        "clamp_max clamp_max.Tensor": lambda x, max: _clamp(x, None, max),
        "gelu": hs.gelu,
        "bitwise_and.Tensor bitwise_and.Scalar": hs.bitwise_and,
        "bitwise_or.Tensor bitwise_or.Scalar": hs.bitwise_or,
        "bitwise_xor.Tensor bitwise_xor.Scalar": hs.bitwise_xor,
        "bitwise_not": hs.bitwise_invert,
    }
)
"""Operations whose operands are first converted to the type of the result."""

COMPARISONS = _overloads(
    {
        "eq.Tensor eq.Scalar": hs.equal,
        "ne.Tensor ne.Scalar": hs.not_equal,
        "lt.Tensor lt.Scalar": hs.less,
        "le.Tensor le.Scalar": hs.less_equal,
        "gt.Tensor gt.Scalar": hs.greater,
        "ge.Tensor ge.Scalar": hs.greater_equal,
    }
)
"""Operations whose operands are first converted to PyTorch's common type for them."""


def _addmm(bias: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1, precision: Precision) -> Any:
    if alpha == 0:
        raise hs.DefinitionError("a factor is 0, which drops NaNs")
    if not a.dtype.is_float and (isinstance(alpha, float) or isinstance(beta, float)):
        raise hs.DefinitionError("it rounds its factors")
    product = _scaled(hs.matmul(a, b, precision=precision), alpha)
    return product if beta == 0 else product + _scaled(bias, beta)


PRODUCTS = _overloads(
    {
        "mm bmm mv dot matmul": hs.matmul,
        "addmm baddbmm": _addmm,
        "linear": lambda x, weight, bias, *, precision: _addmm(bias, x, weight.T, precision=precision),
    }
)
"""Matrix products, whose translations also take `precision=`."""


def _reduction(fold: Translation) -> Translation:
    def translation(x: hs.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
        if dtype is not None and (wanted := element_type(dtype)) and wanted is not x.dtype:
            x = x.astype(wanted)
        axis = dim if isinstance(dim, int) else tuple(dim) if dim else None
        return fold(x, axis=axis, keepdims=keepdim)

    return translation


def _variance(x: hs.Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> hs.Tensor:
    axis = tuple(dim) if dim else None
    return hs.var(x, axis=axis, correction=1 if correction is None else correction, keepdims=keepdim)


def _softmax(function: Translation) -> Translation:
    return lambda x, dim, half_to_float: function(x.astype(hs.float32) if half_to_float else x, axis=dim)


def _concatenate(tensors: Sequence[hs.Tensor], dim: int = 0) -> hs.Tensor:
    # PyTorch lets an empty vector join tensors of any rank.
    return hs.concat([x for x in tensors if x.shape != (0,)] or tensors, axis=dim)


def _full(size: Sequence[int], number: Any, *, dtype: Any = None, **placement: Any) -> hs.Tensor:
    return hs.full(tuple(size), number, dtype=element_type(dtype))


FILLS = (aten.full.default, aten.scalar_tensor.default)

OTHERS: dict[Any, Translation] = {
    prims.convert_element_type.default: lambda x, dtype: x,
    **_overloads(
        {
            # Every result is given its node's type and strides anyway.
            "clone _to_copy": lambda x, **options: x,
            "where.self": hs.where,
            "logical_not": lambda x: x == 0,
            "logical_and": lambda a, b: (a != 0) & (b != 0),
            "logical_or": lambda a, b: (a != 0) | (b != 0),
            "isnan": hs.isnan,
            "isinf": hs.isinf,
            "sum sum.dim_IntList": _reduction(hs.sum),
            "mean mean.dim": _reduction(hs.mean),
            "amax max": _reduction(hs.max),
            "amin min": _reduction(hs.min),
            "argmax": _reduction(hs.argmax),
            "argmin": _reduction(hs.argmin),
            "any any.dim": _reduction(hs.any),
            "all all.dim": _reduction(hs.all),
            "logsumexp": _reduction(hs.logsumexp),
            "var.correction": _variance,
            "std.correction": lambda *args, **options: hs.sqrt(_variance(*args, **options)),
            "_softmax": _softmax(hs.softmax),
            "_log_softmax": _softmax(hs.log_softmax),
            "cat": _concatenate,
            "flip": lambda x, dims: hs.flip(x, axis=tuple(dims)),
            "tril": lambda x, diagonal=0: hs.tril(x, k=diagonal),
            "triu": lambda x, diagonal=0: hs.triu(x, k=diagonal),
            "full": _full,
            "scalar_tensor": lambda number, **options: _full((), number, **options),
        }
    ),
}

TRANSLATIONS = VIEWS | ARITHMETIC | COMPARISONS | PRODUCTS | OTHERS
