"""Rewrites composite operations, backward ones above all, into those that have a translation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions

aten = torch.ops.aten

_FROM_PYTORCH = (
    "_log_softmax_backward_data _softmax_backward_data addcdiv addcmul elu elu_backward gelu_backward "
    "hardsigmoid hardswish hardtanh hardtanh_backward leaky_relu leaky_relu_backward masked_fill mse_loss "
    "mse_loss_backward native_dropout_backward native_layer_norm_backward _fused_rms_norm_backward "
    "sigmoid_backward silu_backward softplus softplus_backward stack tanh_backward threshold_backward"
)


def _widened(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _layer_norm(x: Any, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Any, Any, Any]:
    axes, wide = list(range(-len(shape), 0)), _widened(x.contiguous())
    mean = wide.mean(axes, keepdim=True)
    centered = wide - mean
    scale = torch.rsqrt((centered * centered).mean(axes, keepdim=True) + eps)
    result = centered * scale
    result = result if weight is None else result * weight
    result = result if bias is None else result + bias
    return result.to(x.dtype), mean, scale


def _rms_norm(x: Any, shape: Sequence[int], weight: Any, eps: float | None) -> tuple[Any, Any]:
    wide = _widened(x.contiguous())
    squares = (wide * wide).mean(list(range(-len(shape), 0)), keepdim=True)
    scale = torch.rsqrt(squares + (torch.finfo(wide.dtype).eps if eps is None else eps))
    return (wide * scale if weight is None else wide * scale * weight).to(x.dtype), scale


def _var_mean(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Any, Any]:
    return aten.var.correction(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


def decompositions() -> dict[Any, Any]:
    return {
        **get_decompositions([getattr(aten, name) for name in _FROM_PYTORCH.split()]),
        aten.native_layer_norm.default: _layer_norm,
        aten._fused_rms_norm.default: _rms_norm,
        aten.var_mean.correction: _var_mean,
    }
