"""Gives a traced fusion run-time sizes, so that calls with other sizes can share its kernels.

    x: [512, 256], w: [96, 256]; x @ w.T   =>   x: [x_0, x_1], w: [w_0, x_1]; x @ w.T

Every input axis starts with a symbol of its own, and every size that the function passed to an
operation with a placeholder. The operations are then rehearsed one by one. Where one refuses two
sizes because they might differ, they are made the same, or else fixed at their traced values.
Last, the operations are performed once more, with the sizes that came out.

Every size keeps its traced value throughout, so the result is right for the traced call. It need
not be right for any other, which is traced afresh and shares kernels only if its graph is equal.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from hopsack.ir.errors import DefinitionError
from hopsack.ir.graph.fusion import Fusion
from hopsack.ir.graph.nodes import Call, Graph, Input, Node, in_order
from hopsack.ir.graph.ops.arguments import Shape, SizeMismatch, as_tuple
from hopsack.ir.graph.ops.indexing import expand_key
from hopsack.ir.graph.ops.recording import map_leaves, perform
from hopsack.ir.graph.ops.shapes import regroup
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.index import ONE, ZERO, Index, index, product, symbol
from hopsack.ir.symbols import SymbolKind

_signature = cache(inspect.signature)


def generalise(traced: Fusion) -> Fusion:
    """A fusion that equals `traced`, whose sizes are all fixed, when it is called with those sizes."""
    graph = traced.graph()
    rehearsal = _Rehearsal(graph)
    calls = [rehearsal.rehearse(call) for call in graph.calls()]
    rehearsal.settle()

    fusion = Fusion(name=graph.name)
    tensors: dict[Node, Tensor] = {}
    for node in graph.inputs:
        assert node.name is not None
        if isinstance(node.operation, Input):
            tensors[node] = fusion.input(node.name, rehearsal.shape(node), node.dtype)
        else:
            tensors[node] = fusion.scalar(node.name, float if node.weak else node.dtype)
    for call in calls:
        results = _perform(call, tensors.__getitem__, rehearsal.sizes)
        for node, tensor in zip(call.results, results, strict=True):
            tensors[node] = tensor.named(node.name) if node.name else tensor
    for node in graph.outputs:
        fusion.output(tensors[node])
    return fusion


class _Sizes:
    """Symbols with their traced values, and what each has turned out to be."""

    def __init__(self) -> None:
        self.values: dict[str, int] = {}
        self._order: dict[str, int] = {}
        self._placeholders: set[str] = set()
        self._bound: dict[str, Index] = {}

    def new(self, value: Index, name: str | None = None) -> Index:
        """A symbol for an input's axis or, with no name, a placeholder. A 1 may broadcast, so it stays."""
        if value is ONE:
            return ONE
        if name is None:
            name = SymbolKind.UNKNOWN.name_for(len(self.values))
            self._placeholders.add(name)
        self.values[name], self._order[name] = value.constant, len(self._order)
        return symbol(name)

    def resolve(self, size: Index) -> Index:
        while bound := {name: self._bound[name] for name in size.symbols if name in self._bound}:
            size = size.substitute(bound)
        return size

    def is_placeholder(self, size: Index) -> bool:
        return _is_symbol(size) and size.name in self._placeholders

    def bind(self, size: Index, to: Index) -> None:
        self._bound[size.name] = to

    def fix(self, sizes: Iterable[Index]) -> bool:
        """Holds the symbols of `sizes` at their traced values. Says whether there were any."""
        names = {name for size in sizes for name in self.resolve(size).symbols}
        self._bound |= {name: index(self.values[name]) for name in names}
        return bool(names)

    def fix_placeholders(self) -> None:
        self.fix(symbol(name) for name in self._placeholders if name not in self._bound)

    def reconcile(self, a: Index, b: Index) -> bool:
        """Makes two sizes fit each other, as they did in the trace. Says whether that changed anything."""
        if a.evaluate(self.values) != b.evaluate(self.values):
            return self.fix(size for size in (a, b) if size.evaluate(self.values) == 1)
        # The later symbol gives way, so that a size is named after the first input that has it.
        for size in sorted(filter(_is_symbol, (a, b)), key=lambda size: -self._order[size.name]):
            other = b if size is a else a
            # An input's size can only be a number or another input's.
            fits = self.is_placeholder(size) or (_is_symbol(other) and not self.is_placeholder(other))
            if fits and size.name not in other.symbols:
                self.bind(size, other)
                return True
        return self.fix((a, b))


@dataclass(frozen=True, eq=False)
class _Split:
    """A size that a reshape divides into placeholders, in the order in which they should stay free."""

    whole: Index
    parts: tuple[Index, ...]


class _Rehearsal:
    """Works out the shape of every operation's results, with as few sizes fixed as it can."""

    def __init__(self, graph: Graph) -> None:
        self.sizes = _Sizes()
        self._shapes: dict[Node, Shape] = {}
        self._splits: dict[str, _Split] = {}
        """The axes that a reshape has split, under the name of each of their parts."""
        self._merges: dict[Shape, Shape] = {}
        """The axes that a reshape last merged, by their traced sizes."""
        taken = {node.name for node in graph.nodes()}
        for node in graph.inputs:
            names = [f"{node.name}_{axis}" for axis in range(len(node.shape))]
            while not taken.isdisjoint(names):
                names = [f"{name}_" for name in names]
            self._shapes[node] = tuple(map(self.sizes.new, node.shape, names))

    def shape(self, node: Node) -> Shape:
        return tuple(map(self.sizes.resolve, self._shapes[node]))

    def rehearse(self, traced: Call) -> Call:
        """Settles what this call needs of its sizes, and returns it with symbols among its arguments."""
        call = self._with_symbols(traced)
        while True:
            try:
                results = _perform(call, self._stand_in, self.sizes)
            except DefinitionError as error:
                reconciled = isinstance(error, SizeMismatch) and self.sizes.reconcile(*error.sizes)
                if not reconciled and not self.sizes.fix(self._sizes_in(call)):
                    raise
                continue
            if not self.sizes.fix(self._unlike_the_trace(results)):
                break
        for node, tensor in zip(call.results, results, strict=True):
            self._shapes[node] = tensor.node.shape
        return call

    def settle(self) -> None:
        """Decides the placeholders that no operation has: one part of a split takes what the rest leave."""
        sizes = self.sizes
        for split in dict.fromkeys(self._splits.values()):
            parts = [sizes.resolve(part) for part in split.parts]
            free = next((part for part in parts if sizes.is_placeholder(part)), None)
            if free is not None:
                parts.remove(free)
            others = product(parts)
            sizes.fix(leaf for leaf in others.leaves().values() if sizes.is_placeholder(leaf))
            whole, others = sizes.resolve(split.whole), sizes.resolve(others)
            if free is None:
                sizes.fix([] if others.terms else [whole])
            elif sizes.resolve(free) is free and free.name not in whole.symbols:
                sizes.bind(free, whole // others)
        sizes.fix_placeholders()

    def _stand_in(self, node: Node) -> Tensor:
        return Tensor(Node(Input(), (), self.shape(node), node.dtype, weak=node.weak))

    def _sizes_in(self, call: Call) -> list[Index]:
        found = [size for node in call.operands for size in self._shapes[node]]
        map_leaves(
            lambda value: found.append(value) if isinstance(value, Index) else None, (call.args, call.kwargs)
        )
        return found

    def _unlike_the_trace(self, results: Sequence[Tensor]) -> list[Index]:
        """The sizes in requirements that the traced call breaks, as a slice that was clamped does."""
        facts = (fact for node in in_order(t.node for t in results) for fact in node.requirements)
        return [fact.condition.index for fact in facts if not fact.condition.evaluate(self.sizes.values)]

    def _with_symbols(self, call: Call) -> Call:
        """`call` with symbols for the sizes among its arguments, which were ints in the trace."""
        name = call.function.__name__
        if name not in ("reshape", "broadcast_to", "full", "zeros", "ones", "arange", "subscript"):
            return call
        bound = _signature(call.function).bind(*call.args, **call.kwargs)
        given, shape = bound.arguments, call.results[0].shape
        if name == "reshape":
            given["shape"] = self._reshaped(given["x"], shape, as_tuple(given["shape"]))
        elif name == "subscript":
            given["key"] = self._key(given["x"], given["key"])
        elif name != "arange":
            given["shape"] = tuple(map(self.sizes.new, shape))
        elif _counts_from_zero(given["start"], given.get("stop"), given.get("step", 1)):
            given["start" if given.get("stop") is None else "stop"] = self.sizes.new(shape[0])
        return replace(call, args=bound.args, kwargs=bound.kwargs)

    def _key(self, x: Node, key: Any) -> Any:
        if isinstance(key, Node):
            return key
        sizes = iter(x.shape)
        return tuple(
            None if item is None else self._item(item, next(sizes)) for item in expand_key(Tensor(x), key)
        )

    def _item(self, item: int | slice, size: Index) -> int | slice:
        if not isinstance(item, slice):
            return item
        taken = range(size.constant)[item]
        if taken.step < 0 or not taken:
            return item
        start = item.start if taken.start else None
        if taken.stop == size.constant:
            return slice(start, None, item.step)
        if start is None and taken.step == 1 and item.stop > 0:  # a prefix, as in `table[:length]`
            return slice(None, self.sizes.new(index(item.stop)))
        return slice(start, item.stop, item.step)

    def _reshaped(self, x: Node, traced: Shape, given: tuple[int, ...]) -> Shape:
        old, new = self.shape(x), list(traced)
        if product(traced) is ZERO:  # an empty tensor does not show which axes belong together
            self.sizes.fix(old)
            return traced
        for before, after, _ in regroup(x.shape, traced):
            whole = self._merged([old[axis] for axis in before])
            if len(before) > 1:
                self._merges[tuple(x.shape[axis] for axis in before)] = tuple(old[axis] for axis in before)
            first = next((at for at, axis in enumerate(after) if given[axis] == -1), 0)
            parts = self._split(whole, tuple(traced[axis] for axis in after), first)
            for axis, size in zip(after, parts, strict=True):
                new[axis] = size
        return tuple(new)

    def _merged(self, parts: list[Index]) -> Index:
        """The product of `parts`, or the size that they were split from."""
        merged = product(parts)
        for name in sorted(merged.symbols):
            split = self._splits.get(name)
            if split and self.sizes.resolve(product(split.parts)) is merged:
                return self.sizes.resolve(split.whole)
        return merged

    def _split(self, whole: Index, traced: Shape, first: int) -> Shape:
        """Sizes that multiply to `whole`: those that it was merged from, or else placeholders."""
        if len(traced) == 1:
            return (whole,)
        if traced in self._merges and self.sizes.resolve(product(self._merges[traced])) is whole:
            return self._merges[traced]
        parts = tuple(map(self.sizes.new, traced))
        split = _Split(whole, (parts[first], *parts[:first], *parts[first + 1 :]))
        self._splits |= {part.name: split for part in parts}
        return parts


def _perform(call: Call, tensor: Callable[[Node], Tensor], sizes: _Sizes) -> tuple[Tensor, ...]:
    """Makes `call` again, on other tensors and with its sizes as they now stand."""

    def renew(value: Any) -> Any:
        if isinstance(value, Node):
            return tensor(value)
        return sizes.resolve(value) if isinstance(value, Index) else value

    args, kwargs = map_leaves(renew, (call.args, call.kwargs))
    return as_tuple(perform(call.function, args, kwargs, call.location))


def _counts_from_zero(start: object, stop: object, step: object) -> bool:
    first, end = (0, start) if stop is None else (start, stop)
    return all(type(number) is int for number in (first, end, step)) and first == 0 and step == 1


def _is_symbol(size: Index) -> bool:
    return size.atom is not None and not size.atom.args
