"""Performs one node of an ATen graph on Hopsack tensors, and says beforehand whether that will work."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

import hopsack as hs
from hopsack.ir.graph.ops.arguments import MAX_RANK
from hopsack.ir.graph.ops.contraction import Precision
from hopsack.torch.examples import SYMBOLIC, element_type, example, hint, hinted_shape
from hopsack.torch.numbers import check_numbers, converted, is_host_scalar, operand_type
from hopsack.torch.operations import ARITHMETIC, COMPARISONS, FILLS, PRODUCTS, TRANSLATIONS, VIEWS
from hopsack.torch.strides import layout_of


def translate(node: Node, value_of: Callable[[Node], Any], precision: Precision) -> Any:
    """The node's value, rounded as eager PyTorch rounds it, so that it is narrow if it is stored."""
    args, kwargs = map_arg(node.args, value_of), dict(map_arg(node.kwargs, value_of))
    if node.target in VIEWS:
        return VIEWS[node.target](*args, **kwargs)
    dtype = element_type(example(node).dtype)
    assert dtype
    if node.target in ARITHMETIC:
        if "alpha" in kwargs:  # some overloads have it as their third argument already
            args = (*args, kwargs.pop("alpha"))
        args = [converted(x, operand_type(node, at, dtype)) for at, x in enumerate(args)]
    elif node.target in COMPARISONS:
        common = element_type(torch.result_type(*(hint(example(x)) for x in node.args)))
        assert common
        args = [converted(x, common) for x in args]
    elif node.target is torch.ops.aten.where.self:
        args = [args[0], *(converted(x, dtype) for x in args[1:])]
    elif node.target in FILLS:
        kwargs["dtype"] = example(node).dtype  # PyTorch's default type can be set
    elif node.target in PRODUCTS:
        kwargs["precision"] = precision if dtype is hs.float32 else None
    result = TRANSLATIONS[node.target](*args, **kwargs)
    is_copy = any(result is x for x in args)
    if result.dtype is not dtype:
        return converted(result, dtype)
    return result.astype(dtype) if dtype.is_narrow and not is_copy else result


def obstacle(node: Node, device: Any) -> str | None:
    """Why the node cannot be part of a fusion on `device`, if it cannot."""
    if node.op != "call_function" or node.target not in TRANSLATIONS:
        return "no translation"
    result, operands = example(node), [example(x) for x in node.all_input_nodes]
    takes_numbers = node.target in ARITHMETIC or node.target in COMPARISONS
    if takes_numbers and not any(isinstance(x, torch.Tensor) for x in operands):
        return "made of constants"
    for value in (result, *operands):
        is_number = takes_numbers and value is not result and is_host_scalar(value)
        for part in value if isinstance(value, list | tuple) else [value]:
            if reason := _unfit(part, part.device if is_number else device):
                return reason
    if node.target is operator.getitem:
        return None
    fusion = hs.Fusion()
    stand_ins = {x: _stand_in(fusion, f"x{at}", example(x)) for at, x in enumerate(node.all_input_nodes)}
    try:
        if node.target not in VIEWS:
            layout_of(result)
            check_numbers(node)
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
