"""Activations and normalisations, composed so that they cost little in a kernel's epilogue.

Whatever is the same along a row, such as a reciprocal, is worked out before it is broadcast.
"""

from __future__ import annotations

import math
from typing import Literal

from hopsack.ir.graph.ops.arguments import Axes, as_axes, as_axis, as_tensor, describe, refusal
from hopsack.ir.graph.ops.elementwise import exp, isfinite, log, maximum, rsqrt, sigmoid, where
from hopsack.ir.graph.ops.nodes import apply, shape_of, with_parts
from hopsack.ir.graph.ops.recording import operation
from hopsack.ir.graph.ops.reductions import as_float, finish, fold, length, moments, unfold
from hopsack.ir.graph.ops.shapes import fitted
from hopsack.ir.graph.tensor import Operand, Tensor

# (1 + tanh(u)) / 2 is sigmoid(2 u), and GELU's u is sqrt(2 / pi) (x + 0.044715 x^3).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


@operation
def relu(x: Tensor, /) -> Tensor:
    """`maximum(x, 0)`. NaN stays NaN."""
    return maximum(as_tensor(x), 0)


@operation
def silu(x: Tensor, /) -> Tensor:
    """`x * sigmoid(x)`."""
    x = as_float(x)
    return x * sigmoid(x)


@operation
def gelu(x: Tensor, /, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`x` times the normal distribution function of `x`, or the usual approximation of that by tanh."""
    x = as_float(x)
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise refusal(f'approximate is {describe(approximate)}; it must be "none" or "tanh".')
    if approximate == "tanh":
        return x * sigmoid(x * apply("fma", [x * x, _GELU_CUBIC, _GELU_LINEAR], x.dtype))
    # 1 + erf(u) would cancel for negative x.
    return x * 0.5 * apply("erfc", [x * -math.sqrt(0.5)], x.dtype)


@operation
def softmax(x: Tensor, /, *, axis: Axes = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    x = as_float(x)
    axes, shape = as_axes(axis, x.ndim), x.node.shape
    largest = fold("maximum", x, axes)
    powers = exp(x - unfold(largest, axes, shape))
    total = fold("add", powers, axes)
    scale = 1 / total
    return with_parts(powers * unfold(scale, axes, shape), max=largest, exp=powers, sum=total, scale=scale)


@operation
def log_softmax(x: Tensor, /, *, axis: Axes = -1) -> Tensor:
    """The logarithm of `softmax`, accurate also where that is too small to hold."""
    x = as_float(x)
    axes, shape = as_axes(axis, x.ndim), x.node.shape
    largest = fold("maximum", x, axes)
    shifted = x - unfold(largest, axes, shape)
    powers = exp(shifted)
    total = fold("add", powers, axes)
    return with_parts(shifted - unfold(log(total), axes, shape), max=largest, exp=powers, sum=total)


@operation
def logsumexp(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over `axis`, by default all, with no overflow on the way."""
    x = as_float(x)
    axes = as_axes(axis, x.ndim)
    largest = fold("maximum", x, axes)
    shift = where(isfinite(largest), largest, 0)  # subtracting an infinity would give NaN
    powers = exp(x - unfold(shift, axes, x.node.shape))
    total = fold("add", powers, axes)
    return finish(log(total) + shift, x, axes, keepdims, "logsumexp", max=largest, exp=powers, sum=total)


@operation
def rms_norm(x: Tensor, /, weight: Tensor | None = None, *, eps: Operand) -> Tensor:
    """`x * rsqrt(mean(x**2) + eps) * weight`, along the last axis."""
    x = as_float(x)
    axes = [as_axis(-1, x.ndim)]
    total = fold("add", x * x, axes)
    mean = total / length(x, axes)
    scale = _inverse_deviation(mean, eps)
    result = _affine(x * unfold(scale, axes, x.node.shape), weight, None)
    return with_parts(result, sum=total, mean=mean, scale=scale)


@operation
def layer_norm(
    x: Tensor, /, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: Operand
) -> Tensor:
    """`(x - mean(x)) * rsqrt(var(x) + eps) * weight + bias`, along the last axis."""
    x = as_float(x)
    axes = [as_axis(-1, x.ndim)]
    parts = moments(x, axes)
    scale = _inverse_deviation(parts["var"], eps)
    result = _affine(parts["centered"] * unfold(scale, axes, x.node.shape), weight, bias)
    return with_parts(result, **parts, scale=scale)


def _inverse_deviation(variance: Tensor, eps: Operand) -> Tensor:
    if shape_of(eps):
        raise refusal(f"eps is {eps}; it must be one number.")
    return rsqrt(variance + eps)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        x = x * fitted(weight, x)
    return x if bias is None else x + fitted(bias, x)
