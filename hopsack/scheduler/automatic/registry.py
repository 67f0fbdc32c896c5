"""The list of families, and which of them answers for a stage or a segment."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hopsack.scheduler.analysis.segment import Segment
from hopsack.scheduler.families.attention import Attention, WeightedSums
from hopsack.scheduler.families.family import Family
from hopsack.scheduler.families.long_rows import LongRows
from hopsack.scheduler.families.matmul import FoldedMatmul, Matmul
from hopsack.scheduler.families.plain_matmul import PlainMatmul
from hopsack.scheduler.families.pointwise import Pointwise
from hopsack.scheduler.families.rows import Rows
from hopsack.scheduler.families.scans import Scans
from hopsack.scheduler.families.transpose import Transpose
from hopsack.scheduler.primitives.stage import Stage

FAMILIES: list[Family[Any]] = [
    Attention(),
    WeightedSums(),
    FoldedMatmul(),
    LongRows(),
    Scans(),
    Matmul(),
    PlainMatmul(),
    Rows(),
    Transpose(),
    Pointwise(),
]
"""They are asked in this order, so the most particular come first. The last accepts every segment."""


def tiling_family(fold: Stage) -> Family[Any] | None:
    """The family that computes a reduction in tiles, if any does."""
    return next((family for family in FAMILIES if family.tiles(fold)), None)


def accepting_family(segment: Segment) -> Family[Any]:
    """The family whose rules a segment must obey."""
    return next(_accepting(segment))


def scheduling_family(segment: Segment) -> Family[Any]:
    """The family that schedules a segment for the example arrays."""
    return next(family for family in _accepting(segment) if family.suits(segment))


def _accepting(segment: Segment) -> Iterator[Family[Any]]:
    return (family for family in FAMILIES if family.accepts(segment))
