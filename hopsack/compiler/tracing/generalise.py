"""Gives a traced fusion run-time sizes, so that calls with other sizes can share its kernels.

    x: [512, 256], w: [96, 256]; x @ w.T   =>   x: [x_0, x_1], w: [w_0, x_1]; x @ w.T

The operations of the trace's outline are rehearsed one by one. Where one refuses two sizes because they
might differ, they are made the same, or else fixed at their traced values. Last, the operations are
performed once more, with the sizes that came out.

Every size keeps its traced value throughout, so the result is right for the traced call. Those values are
only ever asked questions, which are recorded. An equal outline whose values give the same answers would
therefore give the same fusion.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from hopsack.compiler.tracing.outline import Outline, Run, Step
from hopsack.ir.collector import collector_paused
from hopsack.ir.errors import DefinitionError
from hopsack.ir.graph.fusion import Fusion
from hopsack.ir.graph.nodes import Call, Input, Node, in_order
from hopsack.ir.graph.ops.arguments import Shape, SizeMismatch, as_tuple
from hopsack.ir.graph.ops.recording import map_leaves, perform
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.index import ONE, Condition, Index, index, product
from hopsack.ir.symbols import SymbolKind, kind_of

_MERGES_TRIED = 4
"""How many of the latest merges of the same traced sizes a split may undo. All would take quadratic time."""


class _AreEqual(NamedTuple):
    a: Index
    b: Index

    def evaluate(self, values: Mapping[str, int]) -> bool:
        return bool(self.a.evaluate(values) == self.b.evaluate(values))


Question: TypeAlias = Index | Condition | _AreEqual
Answers: TypeAlias = dict[Question, int]
Resolve: TypeAlias = Callable[[Index], Index]


@collector_paused()
def generalise(outline: Outline) -> tuple[Fusion, Answers]:
    """A fusion that equals the trace when it is called with the traced sizes, and what it asked of those."""
    rehearsal = _Rehearsal(outline)
    calls = [rehearsal.rehearse(step) for step in outline.steps]
    rehearsal.settle(calls)

    fusion = Fusion(name=outline.name)
    tensors: dict[Node, Tensor] = {}
    for node in outline.inputs:
        assert node.name is not None
        if isinstance(node.operation, Input):
            tensors[node] = fusion.input(node.name, rehearsal.shape(node), node.dtype)
        else:
            tensors[node] = fusion.scalar(node.name, float if node.weak else node.dtype)
    perform_all(calls, tensors, rehearsal.sizes.resolve)
    for node in outline.outputs:
        fusion.output(tensors[node])
    return fusion, rehearsal.sizes.answers


def perform_all(calls: Iterable[Call], tensors: dict[Node, Tensor], resolve: Resolve) -> None:
    """Makes `calls` again, on `tensors` and with each size as `resolve` has it, and adds their results."""
    for call in calls:
        results = _perform(call, tensors.__getitem__, resolve)
        for node, tensor in zip(call.results, results, strict=True):
            tensors[node] = tensor.named(node.name) if node.name else tensor


class _Sizes:
    """Symbols with their traced values, and what each has turned out to be."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self.answers: Answers = {}
        self._values = values
        self._order = {name: at for at, name in enumerate(values)}
        self._bound: dict[str, Index] = {}

    def ask(self, question: Question) -> int:
        """The value of `question` at the traced sizes."""
        if question not in self.answers:
            self.answers[question] = question.evaluate(self._values)
        return self.answers[question]

    def resolve(self, size: Index) -> Index:
        while bound := {name: self._bound[name] for name in size.symbols if name in self._bound}:
            size = size.substitute(bound)
        return size

    def is_placeholder(self, size: Index) -> bool:
        return _is_symbol(size) and kind_of(size.name) is SymbolKind.UNKNOWN

    def bind(self, size: Index, to: Index) -> None:
        self._bound[size.name] = to

    def fix(self, sizes: Iterable[Index]) -> bool:
        """Holds the symbols of `sizes` at their traced values. Says whether there were any."""
        leaves = {name: leaf for size in sizes for name, leaf in self.resolve(size).leaves().items()}
        self._bound |= {name: index(self.ask(leaf)) for name, leaf in leaves.items()}
        return bool(leaves)

    def fix_placeholders(self, size: Index) -> None:
        while self.fix(filter(self.is_placeholder, self.resolve(size).leaves().values())):
            pass

    def reconcile(self, a: Index, b: Index) -> bool:
        """Makes two sizes fit each other, as they did in the trace. Says whether that changed anything."""
        a, b = self.resolve(a), self.resolve(b)
        if a is b:
            return False
        if not self.ask(_AreEqual(a, b)):
            return self.fix(size for size in (a, b) if self.ask(_AreEqual(size, ONE)))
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

    def __init__(self, outline: Outline) -> None:
        self.sizes = _Sizes(outline.values)
        self._shapes = dict(outline.input_shapes)
        self._splits: dict[str, _Split] = {}
        """The axes that a reshape has split, under the name of each of their parts."""
        self._merges: dict[int | None, deque[Shape]] = defaultdict(lambda: deque(maxlen=_MERGES_TRIED))
        """The axes that reshapes have merged, the latest first, by the kind of their run."""

    def shape(self, node: Node) -> Shape:
        return tuple(map(self.sizes.resolve, self._shapes[node]))

    def rehearse(self, step: Step) -> Call:
        """Settles what this step needs of its sizes, and returns the call to make."""
        call = step.call
        self.sizes.fix(self._shapes[call.operands[operand]][axis] for operand, axis in step.fixed)
        if step.runs is None:
            self.sizes.fix(self._shapes[call.args[0]])
        elif step.runs:
            call = replace(call, args=(call.args[0], self._reshaped(call.args[0], call.args[1], step.runs)))
        while True:
            try:
                results = _perform(call, self._stand_in, self.sizes.resolve)
            except DefinitionError as error:
                pairs = error.pairs if isinstance(error, SizeMismatch) else []
                changes = [self.sizes.reconcile(a, b) for a, b in pairs]
                if not any(changes) and not self.sizes.fix(self._sizes_in(call)):
                    raise
                continue
            if not self.sizes.fix(self._unlike_the_trace(results)):
                break
        for node, tensor in zip(call.results, results, strict=True):
            self._shapes[node] = tensor.node.shape
        return call

    def settle(self, calls: Sequence[Call]) -> None:
        """Decides the placeholders that no operation has: one part of a split takes what the rest leave."""
        sizes = self.sizes
        for split in dict.fromkeys(self._splits.values()):
            parts = [sizes.resolve(part) for part in split.parts]
            free = next((part for part in parts if sizes.is_placeholder(part)), None)
            if free is not None:
                parts.remove(free)
            others = product(parts)
            sizes.fix_placeholders(others)
            whole, others = sizes.resolve(split.whole), sizes.resolve(others)
            if free is None:
                sizes.fix([] if others.terms else [whole])
            elif sizes.resolve(free) is free and free.name not in whole.symbols:
                sizes.bind(free, whole // others)
        for size in dict.fromkeys(size for call in calls for size in _size_arguments(call)):
            sizes.fix_placeholders(size)

    def _stand_in(self, node: Node) -> Tensor:
        return Tensor(Node(Input(), (), self.shape(node), node.dtype, weak=node.weak))

    def _sizes_in(self, call: Call) -> list[Index]:
        return [*(size for node in call.operands for size in self._shapes[node]), *_size_arguments(call)]

    def _unlike_the_trace(self, results: Sequence[Tensor]) -> list[Index]:
        """The sizes in requirements that the traced call breaks, as a slice that was clamped does."""
        facts = (fact for node in in_order(t.node for t in results) for fact in node.requirements)
        return [fact.condition.index for fact in facts if not self.sizes.ask(fact.condition)]

    def _reshaped(self, x: Node, placeholders: Shape, runs: Sequence[Run]) -> Shape:
        old, new = self.shape(x), list(placeholders)
        for run in runs:
            merged = tuple(old[axis] for axis in run.before)
            whole = self._merged(merged)
            if len(merged) > 1:
                self._merges[run.before_kind].appendleft(merged)
            parts = self._split(whole, tuple(placeholders[axis] for axis in run.after), run)
            for axis, size in zip(run.after, parts, strict=True):
                new[axis] = size
        return tuple(new)

    def _merged(self, parts: Shape) -> Index:
        """The product of `parts`, or the size that they were split from."""
        merged = product(parts)
        for name in sorted(merged.symbols):
            split = self._splits.get(name)
            if split and self.sizes.resolve(product(split.parts)) is merged:
                return self.sizes.resolve(split.whole)
        return merged

    def _split(self, whole: Index, parts: Shape, run: Run) -> Shape:
        """Sizes that multiply to `whole`: those that it was merged from, or else the placeholders `parts`."""
        if len(parts) == 1:
            return (whole,)
        for merged in self._merges[run.after_kind]:
            if self.sizes.resolve(product(merged)) is whole:
                return merged
        split = _Split(whole, (parts[run.first], *parts[: run.first], *parts[run.first + 1 :]))
        self._splits |= {part.name: split for part in parts}
        return parts


def _perform(call: Call, tensor: Callable[[Node], Tensor], resolve: Resolve) -> tuple[Tensor, ...]:
    """Makes `call` again, on other tensors and with its sizes as they now stand."""

    def renew(value: Any) -> Any:
        if isinstance(value, Node):
            return tensor(value)
        return resolve(value) if isinstance(value, Index) else value

    args, kwargs = map_leaves(renew, (call.args, call.kwargs))
    return as_tuple(perform(call.function, args, kwargs, call.location))


def _size_arguments(call: Call) -> list[Index]:
    found: list[Any] = []
    map_leaves(found.append, (call.args, call.kwargs))
    return [value for value in found if isinstance(value, Index)]


def _is_symbol(size: Index) -> bool:
    return size.atom is not None and not size.atom.args
