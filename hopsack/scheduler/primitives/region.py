"""The region of a schedule: the sizes for which the automatic scheduler would make the very same one.

A scheduler learns of its examples only by asking questions about their sizes, strides and addresses. It
is deterministic, so any arrays that give the same answers get the same schedule. A call therefore asks
those questions again, and need not schedule.

    s.example(n)                  n is 1000                    holds for that n alone
    s.holds(n % 8 == 0)           yes                          holds for every multiple of 8
    s.ask(threads_for_row, n)     128                          holds wherever that function gives 128
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from hopsack.ir.index import Index

Result = TypeVar("Result", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Observation:
    """One question that was asked of the examples, and its answer."""

    question: Callable[..., Hashable]
    """A quick function of one int for each of `sizes`, which holds no stage and reads nothing else."""
    sizes: tuple[Index, ...]
    answer: Hashable


@dataclass(frozen=True)
class Partial(Generic[Result]):
    """A question whose first arguments are given. Unlike `functools.partial`, it equals another like it."""

    function: Callable[..., Result]
    settings: tuple[Hashable, ...]

    def __call__(self, *sizes: int) -> Result:
        return self.function(*self.settings, *sizes)


def exactly(value: int) -> int:
    return value


def is_zero(value: int) -> bool:
    return value == 0


def is_not_negative(value: int) -> bool:
    return value >= 0
