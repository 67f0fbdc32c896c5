"""Finds the variant whose region holds for some sizes, by asking the scheduler's questions again.

The scheduler is deterministic, so two variants of a graph were asked the same questions up to the first
that they answered differently. Their regions therefore merge into a tree, and a search follows one path.

    alignment(x.address)? --16--> threads_for_row(N)? --128--> variant
                          ---4--> ...                 --256--> variant

Most questions have had only one answer. A search takes each stretch of those in one flat function.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hopsack.compiler.compiled import Compiled
from hopsack.ir.flat import Flat, flatten
from hopsack.ir.index import Index
from hopsack.scheduler.primitives.region import Observation


@dataclass(frozen=True, eq=False)
class Variant:
    """The kernels of one automatic schedule, and the sizes for which the scheduler makes that schedule."""

    tree: Hashable
    """The key of the tree that it belongs in: all that the scheduler was given besides the sizes."""
    region: Sequence[Observation]
    kernels: Compiled
    example: Mapping[str, int]
    """The values of the launch symbols that it was scheduled for."""


class Departure(NamedTuple):
    """Where some sizes leave the regions of all the variants in a tree."""

    nearest: Variant
    """The latest variant that agrees with the sizes on every earlier question."""
    observation: Observation
    """The question, with that variant's answer."""
    answer: Hashable


@dataclass(slots=True, eq=False)
class _Fork:
    """One question, and where each answer leads. `observation` has the answer of the latest `variant`."""

    observation: Observation
    variant: Variant
    at: Sequence[int]
    """Where the question's arguments are among the values of all the tree's sizes."""
    first: Sequence[int]
    """The arguments that gave the first answer. Most questions get the same ones in every call."""
    branches: dict[Hashable, _Fork | Variant]
    stretch: Callable[[Sequence[int]], _Fork | Variant | None] | None = None
    """The result of `_stretch_from` for this fork, once a search has needed it."""

    def ask(self, sizes: Sequence[int]) -> Hashable:
        return self.observation.question(*[sizes[at] for at in self.at])


def _stretch_from(fork: _Fork) -> Callable[[Sequence[int]], _Fork | Variant | None]:
    """A function of the sizes that follows them past the next fork with several branches, or to a variant.

    It gives None if an answer on the way has no branch.
    """
    lines, names, node = ["def stretch(s):"], dict[str, Any](), fork
    while True:
        n = len(lines)
        names[f"ask{n}"] = node.observation.question
        asking = f"ask{n}({', '.join(f's[{at}]' for at in node.at)})"
        (answer, branch), *others = node.branches.items()
        if others or not isinstance(branch, _Fork):
            names["branches"] = node.branches
            exec("\n".join([*lines, f" return branches.get({asking})"]), names)
            stretch: Callable[[Sequence[int]], _Fork | Variant | None] = names.pop("stretch")
            return stretch
        given = zip(node.at, node.first, node.observation.sizes, strict=True)
        changes = [f"s[{at}] != {value}" for at, value, size in given if size.terms] or ["False"]
        names[f"answer{n}"], node = answer, branch
        lines.append(f" if ({' or '.join(changes)}) and {asking} != answer{n}: return None")


class DecisionTree:
    """The variants of one graph. Threads can share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._root: _Fork | Variant | None = None
        self._count = 0
        self._positions: dict[Index, int] = {}
        self._sizes: Flat = flatten(())

    def find(self, values: Mapping[str, int]) -> Variant | Departure | None:
        """The variant for these values of the launch symbols, or why there is none. None if it is empty."""
        with self._lock:
            sizes, node = self._sizes(values), self._root
            while isinstance(node, _Fork):
                node.stretch = node.stretch or _stretch_from(node)
                if (reached := node.stretch(sizes)) is None:
                    break
                node = reached
            while isinstance(node, _Fork):  # to find where the sizes left that stretch
                if (branch := node.branches.get(answer := node.ask(sizes))) is None:
                    return Departure(node.variant, node.observation, answer)
                node = branch
            return node

    def add(self, variant: Variant, most: int | None = None) -> None:
        """Keeps `variant`, unless its example has one. A tree that holds `most` is emptied first."""
        with self._lock:
            if self._count == most:
                self._start()
            sizes, node, path = self._sizes(variant.example), self._root, list[tuple[_Fork, Hashable]]()
            while isinstance(node, _Fork):
                path.append((node, answer := node.ask(sizes)))
                node = node.branches.get(answer)
            if node is not None:
                return
            for fork, answer in path:
                fork.variant, fork.observation = variant, replace(fork.observation, answer=answer)
            # The way from the root asks all of the region, so a search is right whatever the order.
            asked = {_question_of(fork.observation) for fork, _ in path}
            known, node = len(self._positions), variant
            for observation in reversed(variant.region):
                if _question_of(observation) not in asked:
                    at = [self._positions.setdefault(x, len(self._positions)) for x in observation.sizes]
                    first = [x.evaluate(variant.example) for x in observation.sizes]
                    node = _Fork(observation, variant, at, first, {observation.answer: node})
            if len(self._positions) > known:
                self._sizes = flatten(self._positions)
            if path:
                fork, answer = path[-1]
                fork.branches[answer] = node
                if len(fork.branches) == 2:  # the stretch that led through this fork must now end at it
                    for earlier, _ in reversed(path):
                        if earlier is not fork and len(earlier.branches) > 1:
                            break
                        earlier.stretch = None
            else:
                self._root = node
            self._count += 1


def distinct(observations: Sequence[Observation]) -> tuple[Observation, ...]:
    """`observations` in order, with each question once, however many equal layers asked it."""
    first: dict[Hashable, Observation] = {}
    for observation in observations:
        first.setdefault(_question_of(observation), observation)
    return tuple(first.values())


def _question_of(observation: Observation) -> Hashable:
    return observation.question, *map(id, observation.sizes)  # equal indices are the same object
