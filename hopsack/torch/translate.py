"""Performs one node of an ATen graph on Hopsack tensors, and says beforehand whether that will work."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

import hopsack as hs
from hopsack.ir.graph.ops.arguments import MAX_RANK
from hopsack.ir.graph.ops.contraction import Precision
from hopsack.torch.examples import SYMBOLIC, element_type, example, hint, hinted_shape
from hopsack.torch.inputs import Inputs
from hopsack.torch.numbers import check_numbers, converted, is_host_scalar, operand_type
from hopsack.torch.operations import ARITHMETIC, COMPARISONS, FILLS, PRODUCTS, TRANSLATIONS
from hopsack.torch.sizes import Expression
from hopsack.torch.strides import layout_of
from hopsack.torch.updates import UPDATES, updated
from hopsack.torch.views import VIEWS, Traced, along


def translate(node: Node, value_of: Callable[[Node], Any], inputs: Inputs, precision: Precision) -> Any:
    """The node's value. Its sizes are the indices that `inputs` has for the traced ones, so values fit."""
    if node.target in VIEWS:
        source, *args = node.args
        traced = Traced(example(source), example(node), inputs.sizes)
        result = VIEWS[node.target](
            traced, value_of(source), *map_arg(args, example), **map_arg(node.kwargs, example)
        )
    elif node.target in UPDATES:
        result = updated(node, value_of, inputs.sizes)
    else:
        result = _computed(node, value_of, inputs, precision)
    if not isinstance(example(node), torch.Tensor):
        return result
    if (found := tuple(size.evaluate(inputs.hints) for size in result.node.shape)) != hinted_shape(
        example(node)
    ):
        raise hs.DefinitionError(f"its shape would be {found}")
    for axis, size in enumerate(inputs.sizes.shape(example(node).shape)):
        if size is not result.node.shape[axis]:  # such as a sum of sizes, for which an input has one name
            result = along(result, axis, slice(size))
    return result


def _computed(node: Node, value_of: Callable[[Node], Any], inputs: Inputs, precision: Precision) -> Any:
    """The node's value, rounded as eager PyTorch rounds it, so that it is narrow if it is stored."""
    args = map_arg(node.args[-1:] if node.target in FILLS else node.args, value_of)
    kwargs = dict(map_arg(node.kwargs, value_of))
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
        number = converted(args[0], dtype) if isinstance(args[0], hs.Tensor) else args[0]
        args = [inputs.sizes.shape(example(node).shape), number]
        kwargs["dtype"] = example(node).dtype  # PyTorch's default type can be set
    elif node.target in PRODUCTS:
        kwargs["precision"] = precision if dtype is hs.float32 else None
    result = TRANSLATIONS[node.target](*args, **kwargs)
    is_copy = any(result is x for x in args)
    if result.dtype is not dtype:
        return converted(result, dtype)
    return result.astype(dtype) if dtype.is_narrow and not is_copy else result


def obstacle(node: Node, device: Any, integers: Mapping[Expression, Node]) -> str | None:
    """Why the node cannot be part of a fusion on `device`, if it cannot.

    `integers` are the `integer_arguments` of its graph.
    """
    if node.op != "call_function" or not any(node.target in x for x in (TRANSLATIONS, VIEWS, UPDATES)):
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
    inputs = Inputs(node.all_input_nodes, device, integers)
    try:
        if node.target in UPDATES:  # It has the strides of what it updates, which matter only if it is stored.
            if any(x.target not in (*UPDATES, *VIEWS, torch.ops.aten.copy_.default) for x in node.users):
                layout_of(result)
        elif node.target not in VIEWS:
            layout_of(result)
            check_numbers(node)
        translate(node, inputs.value, inputs, None)
    except hs.DefinitionError as error:
        return error.message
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
