"""Tries indices at every value of their symbols, to learn what simplifying them does not show."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from math import prod
from typing import Any

import numpy as np

from hopsack.ir.index import ARRAY_MARK, Condition, Index

_MOST_POINTS = 2**20
"""How many points `every_point` lists by default. Their values then take a few megabytes."""


def every_point(indices: Iterable[Index], limit: int = _MOST_POINTS) -> dict[str, Any] | None:
    """Arrays for `evaluate` that broadcast to every value of the symbols, or None if over `limit` points.

    It is None too if an index holds an element of an array.
    """
    leaves = {name: leaf for value in indices for name, leaf in value.leaves().items()}
    if prod(x.hi - x.lo + 1 for x in leaves.values()) > limit or any(x[0] == ARRAY_MARK for x in leaves):
        return None
    return dict(zip(leaves, np.ix_(*(np.arange(x.lo, x.hi + 1) for x in leaves.values())), strict=True))


def values_taken(value: Index, guards: Collection[Condition]) -> list[int] | None:
    """Every value of an index where `guards` hold, in order; None if there are too many to try."""
    points = every_point([value, *(guard.index for guard in guards)])
    if points is None:
        return None
    found, *masks = np.broadcast_arrays(value.evaluate(points), True, *(g.evaluate(points) for g in guards))
    return [int(x) for x in np.unique(found[np.all(masks, axis=0)])]
