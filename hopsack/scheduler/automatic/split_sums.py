"""Spreads a long reduction with few results over the grid, which no one kernel can do.

    t = sum(k: x[k])   =>   t_partial[p] = sum(j: x[p * chunk + j]);  t = sum(p: t_partial[p])

The partial results go through a workspace and are added in a fixed order, so a run repeats bit for bit.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from hopsack.ir.index import ZERO
from hopsack.scheduler.analysis.powers import ceil_div, power_above
from hopsack.scheduler.analysis.segment import Segment, elements, loops_along
from hopsack.scheduler.automatic.registry import accepting_family, tiling_family
from hopsack.scheduler.primitives.queries import is_reduction
from hopsack.scheduler.primitives.stage import Stage, schedule_of

BLOCKS = 8
"""How many blocks of partial sums each multiprocessor should get."""
_SHORTEST = 256
"""No fold with at most this many terms is split."""
_MOST_FOLDS = 64
"""A stage that is a map of more reductions than this is not followed further."""


def normalisations(stages: Sequence[Stage]) -> set[Stage]:
    """The reductions whose results are broadcast over their terms again, and those that follow such."""
    found: set[Stage] = set()
    folds: dict[Stage, set[Stage]] = {}
    """The reductions that a stage is a map of, until they are broadcast."""
    swept: set[Stage] = set()
    for stage in stages:
        before = {fold for source in stage.producers for fold in folds[source]}
        spread = {x for x in before if elements(stage) > elements(x) and elements(stage) == _terms(x)}
        follows = not swept.isdisjoint(stage.producers)
        folds[stage] = (
            {stage} if is_reduction(stage) else before - spread if len(before) <= _MOST_FOLDS else set()
        )
        if not is_reduction(stage):
            found |= spread
            swept |= {stage} if spread or follows else set()
        elif follows:
            found.add(stage)
    return found


def _terms(reduction: Stage) -> int:
    return elements(reduction) * prod(schedule_of(reduction).example(x.extent) for x in reduction.reduce_axes)


def split_sum(stage: Stage, *, is_normalising: bool) -> None:
    """Splits a reduction if its family finds that this pays."""
    s, segment = schedule_of(stage), Segment.around([stage])
    terms = segment.new_axes(stage.reduce_axes)
    segment.folded = tuple(axis for axis in terms if axis is not ZERO)
    at = segment.reductions[stage] = segment.roots[stage] + terms
    length, multiprocessors = segment.count(segment.folded), s.target.multiprocessors
    if length <= _SHORTEST or not elements(stage):
        return
    family = tiling_family(stage) or accepting_family(segment)
    spread = family.spread(segment, is_normalising=is_normalising)
    if spread is None:
        return
    chunk = max(power_above(ceil_div(length * spread.blocks, BLOCKS * multiprocessors)), spread.shortest)
    parts, _ = stage.split(stage.fuse(*loops_along(stage, at, spread.order)), chunk)
    partial = stage.rfactor(parts).compute_root()
    s.notes.append(
        f"{stage} has too few results to fill the GPU, so a kernel of its own first folds every {chunk:,} "
        f"of its {length:,} terms into {partial}."
    )
