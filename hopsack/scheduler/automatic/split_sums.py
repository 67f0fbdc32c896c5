"""Spreads a long reduction with few results over the grid, which no one kernel can do.

    t = sum(k: x[k])   =>   t_partial[p] = sum(j: x[p * chunk + j]);  t = sum(p: t_partial[p])

The partial results go through a workspace and are added in a fixed order, so a run repeats bit for bit.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from math import prod

from hopsack.ir.index import ZERO
from hopsack.ir.target import PORTABLE_CLUSTER, VECTOR_BYTES
from hopsack.scheduler.analysis.powers import ceil_div, power_above
from hopsack.scheduler.analysis.segment import Segment, elements, loops_along
from hopsack.scheduler.analysis.streams import Stream, major
from hopsack.scheduler.families import plain_matmul, rows
from hopsack.scheduler.primitives.queries import is_reduction
from hopsack.scheduler.primitives.stage import Stage, schedule_of

BLOCKS = 8
"""How many each multiprocessor should get of the partial sums."""
FEWEST_BLOCKS = 3
"""With this many for each multiprocessor, counting clusters, a reduction is left whole."""
_SHORTEST = 16_384
"""The fewest elements that are worth a block of their own."""
_LONGEST_NORMALISED = 2**19
"""Splitting a softmax or a norm adds a kernel for each sum and for each sweep, so longer rows stay whole."""
_SHORTEST_PRODUCT = 256
_LOOK_AHEAD = 64
"""How many stages to search for the array that a reduction mostly reads."""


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
            {stage} if is_reduction(stage) else before - spread if len(before) <= _LOOK_AHEAD else set()
        )
        if not is_reduction(stage):
            found |= spread
            swept |= {stage} if spread or follows else set()
        elif follows:
            found.add(stage)
    return found


def _terms(reduction: Stage) -> int:
    return elements(reduction) * prod(schedule_of(reduction).example(x.extent) for x in reduction.reduce_axes)


def split_sum(stage: Stage, is_normalising: bool) -> None:
    """Splits a reduction if that pays."""
    s, segment = schedule_of(stage), Segment.around([stage])
    terms = segment.new_axes(stage.reduce_axes)
    segment.folded = tuple(axis for axis in terms if axis is not ZERO)
    at = segment.reductions[stage] = segment.roots[stage] + terms
    length, multiprocessors = segment.count(segment.folded), s.target.multiprocessors
    if length <= _SHORTEST_PRODUCT or not elements(stage):
        return
    if matrices := plain_matmul.matrices_of(stage):
        blocks = plain_matmul.choose_tiling(stage, matrices)[1]
        order, shortest = [at[matrices.k]], _SHORTEST_PRODUCT
        if blocks >= multiprocessors or len(segment.folded) > 1:
            return
    else:
        visits = [
            (x, at)
            for x, at in islice(segment.reach(), 1, _LOOK_AHEAD)
            if segment.loads(x) or is_reduction(x)
        ]
        chief = major(segment, [Stream.of(segment, *visit) for visit in visits or segment.roots.items()])[0]
        order, width = chief.order(segment.folded), VECTOR_BYTES // chief.array.dtype.itemsize
        fastest = chief.order(segment.sizes)[-1]
        side = (
            1 if fastest in order else min(power_above(segment.count([fastest])), rows.COLUMN_LANES * width)
        )
        blocks = ceil_div(elements(stage), side)
        shortest = _SHORTEST // side
        # What one cluster can hold, it also reads in about the time that a second launch would take.
        if (
            blocks * PORTABLE_CLUSTER >= FEWEST_BLOCKS * multiprocessors
            or length <= shortest * PORTABLE_CLUSTER
            or (is_normalising and side == 1 and length <= _LONGEST_NORMALISED)
        ):
            return
    chunk = max(power_above(ceil_div(length * blocks, BLOCKS * multiprocessors)), shortest)
    parts, _ = stage.split(stage.fuse(*loops_along(stage, at, order)), chunk)
    partial = stage.rfactor(parts).compute_root()
    s.notes.append(
        f"{stage} has too few results to fill the GPU, so a kernel of its own first folds every {chunk:,} "
        f"of its {length:,} terms into {partial}."
    )
