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
