"""Parts a trace into its outline, which has symbols for its sizes, and the values of those symbols.

    x: [512, 256]; x + arange(256)   =>   x: [x_0, x_1]; x + arange(?2)   with x_0=512, x_1=256, ?2=256

Every input axis gets a symbol of its own, and every size that the function passed to an operation a
placeholder. A 1 may broadcast, so it stays. So does a size that the function used as a number.
"""

from __future__ import annotations

import inspect
import struct
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np

from hopsack.ir.dtypes import DType
from hopsack.ir.graph.nodes import Call, Callback, Graph, Local, Node
from hopsack.ir.graph.ops.arguments import Shape, as_tuple
from hopsack.ir.graph.ops.selection import expand_key
from hopsack.ir.graph.ops.shapes import regroup
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.index import ONE, ZERO, Index, index, symbol
from hopsack.ir.symbols import SymbolKind

_signature = cache(inspect.signature)
_TAKE_SIZES = frozenset({"reshape", "broadcast_to", "full", "zeros", "ones", "arange"})
_PLAIN = (bool, int, str, NoneType, EllipsisType, Index, DType, np.dtype, type, Local)
"""The arguments that never change, and that an operation takes alike if they are equal and of one type."""


class Run(NamedTuple):
    """Axes of a reshape's operand, and the axes of its result that hold the same elements."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    first: int
    """Which of `after` was given as -1, or else 0."""
    before_kind: int | None
    after_kind: int | None
    """Runs of several axes have the same kind if they had the same sizes in the trace."""


class Step(NamedTuple):
    call: Call
    """With placeholders among its arguments. Its nodes' shapes are the trace's, and must not be read."""
    runs: tuple[Run, ...] | None = ()
    """Those of a reshape. None for an empty tensor, which does not show which axes belong together."""
    fixed: tuple[tuple[int, int], ...] = ()
    """The sizes that keep their traced values, each as the number of an operand and one of its axes."""


class Outline:
    def __init__(self, traced: Graph) -> None:
        self.name, self.inputs, self.outputs = traced.name, traced.inputs, traced.outputs
        self.values: dict[str, int] = {}
        """The traced value of each symbol, in the order in which they were made."""
        self._kinds: dict[Shape, int] = {}
        calls = traced.calls()
        self._nodes = [*self.inputs, *(node for call in calls for node in call.results)]
        taken = {node.name for node in self._nodes}
        self.input_shapes: dict[Node, Shape] = {}
        for node in self.inputs:
            names = [f"{node.name}_{axis}" for axis in range(len(node.shape))]
            while not taken.isdisjoint(names):
                names = [f"{name}_" for name in names]
            self.input_shapes[node] = tuple(map(self._symbol_for, node.shape, names))
        self.steps = [self._step(call) for call in calls]

    def key(self) -> Hashable:
        """Equal for outlines that differ in nothing but their `values`."""
        numbers = {node: number for number, node in enumerate(self._nodes)}

        def frozen(value: Any) -> object:
            kind = type(value)
            if kind is Node:
                return numbers[value]
            if kind is tuple:
                return kind, *map(frozen, value)
            if kind is slice:
                return kind, frozen(value.start), frozen(value.stop), frozen(value.step)
            if kind is Callback:
                steps = (
                    (function, frozen((args, *kwargs.items()))) for function, args, kwargs in value.steps
                )
                return kind, *steps, frozen(value.result)
            if kind is float:
                return kind, struct.pack("<d", value)  # so that 0.0 is not -0.0, and NaN is itself
            return kind, value if isinstance(value, _PLAIN) else object()

        steps = (
            (call.function, frozen(call.args), frozen(tuple(call.kwargs.items())), call.location, *rest)
            for call, *rest in self.steps
        )
        nodes = tuple((node.name, node.dtype, node.weak) for node in self._nodes)
        inputs = tuple((node.operation, shape) for node, shape in self.input_shapes.items())
        place = self.inputs[0].location if self.inputs else None
        return self.name, place, nodes, inputs, tuple(steps), frozen(self.outputs)

    def _symbol_for(self, size: Index, name: str | None = None) -> Index:
        """A symbol for an input's axis or, with no name, a placeholder."""
        if size is ONE:
            return ONE
        name = name or SymbolKind.UNKNOWN.name_for(len(self.values))
        self.values[name] = size.constant
        return symbol(name)

    def _step(self, call: Call) -> Step:
        name = call.function.__name__
        if name in ("attention", "attention_backward"):
            return Step(call, fixed=_sizes_of_heads(call))
        if name in ("subscript", "at_set", "at_add"):
            return self._subscript(call)
        if name not in _TAKE_SIZES:
            return Step(call)
        bound = _signature(call.function).bind(*call.args, **call.kwargs)
        given, shape = bound.arguments, call.results[0].shape
        runs = self._runs(given["x"].shape, shape, as_tuple(given["shape"])) if name == "reshape" else ()
        if name != "arange":
            given["shape"] = shape if runs is None else tuple(map(self._symbol_for, shape))
        elif _counts_from_zero(given["start"], given.get("stop"), given.get("step", 1)):
            given["start" if given.get("stop") is None else "stop"] = self._symbol_for(shape[0])
        return Step(replace(call, args=bound.args, kwargs=bound.kwargs), runs)

    def _runs(self, old: Shape, new: Shape, given: tuple[int, ...]) -> tuple[Run, ...] | None:
        if any(size is ZERO for size in new):
            return None
        runs = []
        for before, after, _ in regroup(old, new):
            first = next((at for at, axis in enumerate(after) if given[axis] == -1), 0)
            runs.append(Run(before, after, first, self._kind(old, before), self._kind(new, after)))
        return tuple(runs)

    def _kind(self, shape: Shape, axes: tuple[int, ...]) -> int | None:
        if len(axes) == 1:
            return None
        return self._kinds.setdefault(tuple(shape[axis] for axis in axes), len(self._kinds))

    def _subscript(self, call: Call) -> Step:
        x, key, *values = call.args
        has_tensors = any(isinstance(item, Node) for item in as_tuple(key))
        if has_tensors and not any(isinstance(item, slice) for item in as_tuple(key)):
            return Step(call)
        items = expand_key(Tensor(x), key)
        for axis, at in enumerate([at for at, item in enumerate(items) if item is not None]):
            if isinstance(item := items[at], slice):
                items[at] = self._slice(item, x.shape[axis].constant)
        # Even an ellipsis that stands for no axis parts the tensors around it.
        if has_tensors and len(items) < len(as_tuple(key)):
            items.insert(as_tuple(key).index(Ellipsis), Ellipsis)
        return Step(replace(call, args=(x, tuple(items), *values)))

    def _slice(self, item: slice, size: int) -> slice:
        if isinstance(item.start, Node):
            return slice(item.start, (self._symbol_for(index(item.stop[0])),))
        taken = range(size)[item]
        if taken.step < 0 or not taken:
            return item
        start = item.start if taken.start else None
        if start is None and taken.step == 1 and item.stop == taken.stop < size:
            return slice(None, self._symbol_for(index(item.stop)))  # a prefix, as in `table[:length]`
        return slice(start, None if taken.stop == size else item.stop, item.step)


def _sizes_of_heads(call: Call) -> tuple[tuple[int, int], ...]:
    """The numbers and sizes of attention's heads, and its page size, which decide the form of its graph."""
    given = _signature(call.function).bind(*call.args, **call.kwargs).arguments
    axes = [(name, axis) for name in "qkv" for axis in (-3, -1)]
    if given.get("pages") is not None:
        axes.append(("k", -2))
    return tuple((call.operands.index(given[name]), axis) for name, axis in axes)


def _counts_from_zero(start: object, stop: object, step: object) -> bool:
    first, end = (0, start) if stop is None else (start, stop)
    return all(type(number) is int for number in (first, end, step)) and first == 0 and step == 1
