"""Performs one node of an ATen graph on Hopsack tensors, and says beforehand whether that will work."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

import hopsack as hs
from hopsack.ir.ops.arguments import MAX_RANK
from hopsack.ir.ops.contraction import Precision
from hopsack.torch.examples import SYMBOLIC, element_type, example, hint, hinted_shape, memory_order
from hopsack.torch.operations import ARITHMETIC, COMPARISONS, FILLS, PRODUCTS, SCALINGS, TRANSLATIONS, VIEWS


def translate(node: Node, value_of: Callable[[Node], Any], precision: Precision) -> Any:
    """The node's value, rounded as eager PyTorch rounds it, so that it is narrow if it is stored."""
    args, kwargs = map_arg(node.args, value_of), dict(map_arg(node.kwargs, value_of))
    if node.target in VIEWS:
        return VIEWS[node.target](*args, **kwargs)
    dtype = element_type(example(node).dtype)
    assert dtype
    if node.target in SCALINGS and dtype.is_narrow and _is_single(args[1]):
        # Such as a float under dynamic shapes. Eager does not round it, and float16 cannot hold 1e5.
        args = [_converted(args[0], dtype), _converted(args[1], dtype.computed)]
    elif node.target in ARITHMETIC:
        args = [_converted(x, dtype) for x in args]
    elif node.target in COMPARISONS:
        common = element_type(torch.result_type(*(hint(example(x)) for x in node.args)))
        args = [_compared(x, common) for x in args]
    elif node.target in FILLS:
        kwargs["dtype"] = example(node).dtype  # PyTorch's default type can be set
    elif node.target in PRODUCTS:
        kwargs["precision"] = precision if dtype is hs.float32 else None
    result = TRANSLATIONS[node.target](*args, **kwargs)
    is_copy = any(result is x for x in args)
    return result.astype(dtype) if result.dtype is not dtype or (dtype.is_narrow and not is_copy) else result


def _converted(x: Any, dtype: Any) -> Any:
    return x.astype(dtype) if isinstance(x, hs.Tensor) and x.dtype is not dtype and not x.node.weak else x


def _compared(x: Any, dtype: Any) -> Any:
    """Eager rounds a number to the tensor's type, so a float16 that was set to 0.1 equals 0.1."""
    if not dtype.is_narrow:
        return _converted(x, dtype)
    if not isinstance(x, hs.Tensor):
        return hs.full((), x, dtype=hs.float32).astype(dtype)
    return x.astype(dtype) if x.node.weak else _converted(x, dtype)


def _is_single(x: Any) -> bool:
    return isinstance(x, hs.Tensor) and x.ndim == 0 and not x.dtype.is_narrow


def obstacle(node: Node, device: Any) -> str | None:
    """Why the node cannot be part of a fusion on `device`, if it cannot."""
    if node.op != "call_function" or node.target not in TRANSLATIONS:
        return "no translation"
    for value in map(example, (node, *node.all_input_nodes)):
        for part in value if isinstance(value, list | tuple) else [value]:
            if reason := _unfit(part, device):
                return reason
    if node.target is operator.getitem:
        return None
    result = example(node)
    if node.target not in VIEWS and memory_order(result) is None:
        return "its result is not dense"
    fusion = hs.Fusion()
    stand_ins = {x: _stand_in(fusion, f"x{at}", example(x)) for at, x in enumerate(node.all_input_nodes)}
    try:
        found = translate(node, stand_ins.__getitem__, None)
    except hs.DefinitionError as error:
        return error.message
    if isinstance(found, hs.Tensor) and found.shape != hinted_shape(result):
        return f"its shape would be {found.shape}"
    return None


def _unfit(value: Any, device: Any) -> str | None:
    if isinstance(value, (*SYMBOLIC, int, float)):
        return "a number depends on data" if hint(value) is None else None
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return "not a strided tensor"
    dtype = element_type(value.dtype)
    # Hopsack's casts to fp8 saturate, and PyTorch's need not.
    if dtype is None or (dtype.is_float and dtype.bits == 8):
        return f"type {value.dtype}"
    if value.is_neg():
        return "negated lazily"
    if value.device != device:
        return f"on {value.device}"
    if None in (*hinted_shape(value), *map(hint, value.stride())):
        return "a size depends on data"
    return f"rank {value.ndim}" if value.ndim > MAX_RANK else None


def _stand_in(fusion: hs.Fusion, name: str, value: Any) -> Any:
    """What `jit` would pass for this value."""
    if isinstance(value, torch.Tensor):
        dtype = element_type(value.dtype)
        assert dtype
        return fusion.input(name, hinted_shape(value), dtype)
    return fusion.scalar(name, float) if isinstance(hint(value), float) else hint(value)
