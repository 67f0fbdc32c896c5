"""Reads the example values that PyTorch's tracer leaves on a graph's nodes, without adding guards."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from hopsack.ir.dtypes import DTYPES, DType

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example(argument: Any) -> Any:
    """A node's fake tensor or symbolic number. Anything else stands for itself."""
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def hint(number: Any) -> Any:
    """A number's value in the traced call, or None if it depends on the contents of a tensor."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def hinted_shape(tensor: Any) -> tuple[Any, ...]:
    return tuple(map(hint, tensor.shape))


def element_type(dtype: Any) -> DType | None:
    return DTYPES.get(str(dtype).removeprefix("torch."))


def memory_order(tensor: Any) -> tuple[int, ...] | None:
    """The axes from the outermost in memory to the innermost, or None if the elements are not dense."""
    shape, strides = hinted_shape(tensor), [hint(stride) for stride in tensor.stride()]
    if 0 in shape:
        return tuple(range(len(shape)))
    # An axis of size 1 may have any stride, so it stays where it is.
    long = iter(sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda a: -strides[a]))
    order = tuple(next(long) if size > 1 else axis for axis, size in enumerate(shape))
    expected = 1
    for axis in reversed(order):
        if shape[axis] > 1 and strides[axis] != expected:
            return None
        expected *= shape[axis]
    return order
