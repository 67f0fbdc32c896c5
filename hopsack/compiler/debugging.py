"""The `debug` option, and the one check of it that is made of graphs and not of kernel IR.

A kernel computes a gather's indices for the padding of its tiles too, where any value is fine. So a
second program looks at just the real ones, and runs first. It also makes each node's own `Check`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np

from hopsack.ir.arrays.views import view_of
from hopsack.ir.dtypes import int32, int64, uint32, uint64
from hopsack.ir.errors import LaunchError
from hopsack.ir.graph import ops
from hopsack.ir.graph.nodes import Gather, Graph, Node, names
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.index import Index
from hopsack.runtime.call import Choice

Debug: TypeAlias = bool | Literal["nan"]

_SETTINGS: dict[str, Debug] = {"": False, "0": False, "1": True, "nan": "nan"}
_NONE = -(2**63)
"""What the checking program gives for a gather whose indices are all in range."""


def debug_level(debug: object) -> Debug:
    """The stronger of the option and `HOPSACK_DEBUG`."""
    if not (isinstance(debug, bool) or (isinstance(debug, str) and debug == "nan")):
        raise LaunchError(f'debug is {debug!r}; expected False, True or "nan".')
    setting = os.environ.get("HOPSACK_DEBUG", "")
    if setting not in _SETTINGS:
        raise LaunchError(f"HOPSACK_DEBUG is {setting!r}; expected 0, 1 or nan.")
    return "nan" if "nan" in (debug, _SETTINGS[setting]) else bool(debug or _SETTINGS[setting])


def index_graph(graph: Graph) -> Graph | None:
    """A graph of the same inputs that finds the worst index of each node that has some, if any does."""
    outputs = tuple(half.node for node in _checked(graph) for half in _worst_index(node))
    return replace(graph, outputs=outputs, name=f"{graph.name}_indices") if outputs else None


def checking_gathers(choice: Choice, graph: Graph, compile: Callable[[Graph], Callable[..., Any]]) -> Choice:
    """`choice`, made to refuse a call in which an index that `graph` reads from memory is out of range."""
    if not (indices := index_graph(graph)):
        return choice
    program, name, nodes = compile(indices), names(graph), _checked(graph)

    def check(inputs: Sequence[Any], stream: Any) -> None:
        halves = list(map(_read, program(*inputs, stream=stream)))
        for node, high, low in zip(nodes, halves[::2], halves[1::2], strict=True):
            if (index := (high << 32) + low % 2**32) != _NONE:
                if node.check:
                    raise LaunchError(node.check.problem.format(index), node.location)
                axis, length = _gathered_axis(node)
                size = length.evaluate(choice.values)
                raise LaunchError(
                    f"A gather has the index {index}, but axis {axis} of {name[node.operands[0]]} has "
                    f"size {size}; expected {-size} <= index < {size}.",
                    node.location,
                )

    return replace(choice, check=check)


def _checked(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes() if node.check or isinstance(node.operation, Gather)]


def _gathered_axis(node: Node) -> tuple[int, Index]:
    assert isinstance(node.operation, Gather)
    axis = [index is None for index in node.operation.indices].index(True)
    return axis, node.operands[0].shape[axis]


def _worst_index(node: Node) -> tuple[Tensor, Tensor]:
    """The largest index that is out of range, in two halves, since JAX may have no 64-bit arrays."""
    indices = Tensor(node.check.numbers if node.check else node.operands[1])
    if indices.dtype is uint64:
        indices = ops.minimum(indices, -_NONE - 1)
    indices = ops.maximum(indices.astype(int64), _NONE + 1)
    if node.check:
        is_wrong = Tensor(node.check.is_wrong)
    else:
        _, size = _gathered_axis(node)
        is_wrong = (indices < -size) | (indices >= size)
    bad = ops.reshape(ops.where(is_wrong, indices, _NONE), (indices.size,))
    worst = ops.max(ops.concat([bad, ops.full((1,), _NONE, dtype=int64)]))  # there may be no index at all
    return (worst >> 32).astype(int32), worst.astype(uint32)


def _read(array: Any) -> int:
    """The one element of an array of any kind, whose kernel has ended."""
    view = view_of(array)
    if view.gpu is None:
        return int(view.numpy())
    from hopsack.runtime.gpu.device import default_device
    from hopsack.runtime.gpu.driver import call, cu

    number = np.zeros((), view.spec.dtype.numpy)
    with default_device().current():
        call(cu.cuMemcpyDtoH, number.ctypes.data, view.address, number.itemsize)
    return int(number)
