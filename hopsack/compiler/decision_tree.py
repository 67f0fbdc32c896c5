"""Finds the variant whose region holds for some sizes, by asking the scheduler's questions again.

The scheduler is deterministic, so two variants of a graph were asked the same questions up to the first
that they answered differently. Their regions therefore merge into a tree, and a search follows one path.

    alignment(x.address)? --16--> threads_for_row(N)? --128--> variant
                          ---4--> ...                 --256--> variant
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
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
    pick: Callable[[Sequence[int]], Sequence[int]]
    """Takes the question's arguments out of the values of all the tree's sizes."""
    branches: dict[Hashable, _Fork | Variant]
    last: tuple[Sequence[int], _Fork | Variant] | None = None
    """The arguments of the last search to pass here, and the branch that it took. Most never change."""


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
                arguments, last = node.pick(sizes), node.last
                if not last or last[0] != arguments:
                    answer = node.observation.question(*arguments)
                    if (branch := node.branches.get(answer)) is None:
                        return Departure(node.variant, node.observation, answer)
                    last = node.last = arguments, branch
                node = last[1]
            return node

    def add(self, variant: Variant, most: int | None = None) -> None:
        """Keeps `variant`, unless its example has one. A tree that holds `most` is emptied first."""
        with self._lock:
            if self._count == most:
                self._start()
            sizes, node, path = self._sizes(variant.example), self._root, list[tuple[_Fork, Hashable]]()
            while isinstance(node, _Fork):
                path.append((node, answer := node.observation.question(*node.pick(sizes))))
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
                    node = _Fork(observation, variant, self._picker(observation), {observation.answer: node})
            if len(self._positions) > known:
                self._sizes = flatten(self._positions)
            if path:
                fork, answer = path[-1]
                fork.branches[answer] = node
            else:
                self._root = node
            self._count += 1

    def _picker(self, observation: Observation) -> Callable[[Sequence[int]], Any]:
        at = [self._positions.setdefault(size, len(self._positions)) for size in observation.sizes]
        return itemgetter(*at) if len(at) > 1 else itemgetter(slice(at[0], at[0] + 1))


def distinct(observations: Sequence[Observation]) -> tuple[Observation, ...]:
    """`observations` in order, with each question once, however many equal layers asked it."""
    first: dict[Hashable, Observation] = {}
    for observation in observations:
        first.setdefault(_question_of(observation), observation)
    return tuple(first.values())


def _question_of(observation: Observation) -> Hashable:
    return observation.question, *map(id, observation.sizes)  # equal indices are the same object
