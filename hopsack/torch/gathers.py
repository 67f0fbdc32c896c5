"""What ATen's gathers are in Hopsack's terms.

Hopsack's gathers give NaN for an index that is out of range, and PyTorch's fail. So a fusion also tests
all indices that are not sure to be in range, and has one more result, whose kernel stops if any is wrong.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch.fx import Node

import hopsack as hs
from hopsack.ir.graph.ops.updating import at_set
from hopsack.torch.examples import example
from hopsack.torch.inputs import Inputs
from hopsack.torch.nodes import arguments
from hopsack.torch.ranges import lies_within
from hopsack.torch.views import along

aten = torch.ops.aten
GATHERS = (aten.embedding.default, aten.index_select.default, aten.gather.default, aten.index.Tensor)


def gathered(node: Node, value_of: Callable[[Node], Any], inputs: Inputs) -> Any:
    """The value of a node that is one of `GATHERS`."""
    given, source = arguments(node), node.args[0]
    x = value_of(source)
    if not x.ndim:
        raise hs.DefinitionError("it has no axis")

    def checked(indices: Node, axis: int, *, may_be_negative: bool = False) -> Any:
        if example(indices).dtype not in (torch.int32, torch.int64):
            raise hs.DefinitionError("it is indexed by a mask")
        numbers, size = value_of(indices), example(source).shape[axis]
        if not lies_within(indices, -size if may_be_negative else 0, size - 1):
            wide, least = numbers.astype(hs.int64), -x.shape[axis] if may_be_negative else 0
            inputs.wrong_indices.append((wide < least) | (wide >= x.shape[axis]))
        return numbers

    if node.target is aten.embedding.default:
        return hs.take(x, checked(given["indices"], 0), axis=0)
    if node.target is aten.index.Tensor:
        key = [
            slice(None) if at is None else checked(at, axis, may_be_negative=True)
            for axis, at in enumerate(given["indices"])
        ]
        return x[tuple(key)]
    dim = given["dim"] % x.ndim
    indices = checked(given["index"], dim)
    if node.target is aten.index_select.default:
        return hs.take(x, hs.reshape(indices, -1), axis=dim)
    for axis, (size, own) in enumerate(zip(indices.node.shape, x.node.shape, strict=False)):
        if axis != dim and size is not own:  # PyTorch's indices may be shorter along the other axes
            x = along(x, axis, slice(size))
    return hs.take_along_axis(x, indices, axis=dim)


def index_check(inputs: Inputs) -> hs.Tensor:
    """A result whose kernel stops if any of the `wrong_indices` is true, by storing past its own end."""
    is_wrong = reduce(hs.logical_or, map(hs.any, inputs.wrong_indices))
    return at_set(hs.zeros((1,), dtype=hs.bool), (is_wrong.astype(hs.int64)[None],), False, traps=True)
