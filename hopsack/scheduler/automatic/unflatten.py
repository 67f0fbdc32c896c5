"""Gives reductions and products back the leading axes that a reshape restores after them.

    reshape(softmax(x), (B, T, N))    =>    softmax(reshape(x, (B, T, N)))

A kernel has one set of axes, so the reshape would otherwise part them from whatever follows.
"""

from __future__ import annotations

from collections.abc import Container
from math import prod

from hopsack.ir.graph.nodes import position
from hopsack.ir.graph.ops.shapes import flat_position
from hopsack.ir.index import ONE, ZERO
from hopsack.ir.tile.expressions import Choose, Given, Scanned
from hopsack.scheduler.analysis.indirect import repeating_operands
from hopsack.scheduler.analysis.scaled import scaled_sum
from hopsack.scheduler.analysis.subgraphs import Backwards, is_view, live_stages
from hopsack.scheduler.automatic.registry import tiling_family
from hopsack.scheduler.primitives.queries import (
    body_of,
    copied_read,
    is_contraction,
    is_input,
    is_reduction,
    links_of,
    nodes_of,
)
from hopsack.scheduler.primitives.schedule import Schedule
from hopsack.scheduler.primitives.stage import Stage, decisions_of, is_output, schedule_of
from hopsack.scheduler.primitives.windows import is_stored

_MOST_STAGES = 64
"""One reshape moves through at most this many stages."""


def unflatten(s: Schedule, pinned: Container[str]) -> None:
    """Stages with `pinned` names stay as they are, so that the pins find them."""
    dead = set(s.stages).difference(live_stages(s))
    for view in [stage for stage in reversed(s.stages) if _flat_source(stage)]:
        chain = _chain(view, pinned, dead)
        dead.update(chain)
        views = [view]
        # Last stage first, so that all readers of a stage share one view of it before that moves on.
        for stage in chain:
            for part in [x for x in views if x.producers[0] is stage]:
                views.remove(part)
                views += part.push_view()


def _flat_source(view: Stage) -> Stage | None:
    """The stage whose first axis `view` splits, if that is all that it does."""
    read = copied_read(view)
    if read is None or decisions_of(view).applied or not isinstance(read.source, Stage):
        return None
    source, rank = read.source, len(view.shape)
    count = rank - len(source.shape) + 1
    if count < 2 or len(source.shape) < 2 or not (is_output(view) or body_of(view) is read):
        return None
    split = [axis for axis in range(count) if view.shape[axis] is not ONE]
    others = (ZERO if view.shape[axis] is ONE else position(axis) for axis in range(count, rank))
    indices = flat_position(split, view.shape), *others
    found = (*read.indices, *view.shape[count:])
    if not split or any(a is not b for a, b in zip(found, (*indices, *source.shape[1:]), strict=True)):
        return None
    return source if schedule_of(view).ask(_is_split, source.shape[0], *view.shape[:count]) else None


def _is_split(whole: int, *parts: int) -> bool:
    return prod(parts) == whole > 1


def _only_adds_units(*parts: int) -> bool:
    return max(parts) == prod(parts)


def _chain(view: Stage, pinned: Container[str], dead: Container[Stage]) -> list[Stage]:
    """The stages to move `view` through, last first: those between it and folds that only it needs."""
    s, source = schedule_of(view), _flat_source(view)
    if source is None or view in dead:
        return []

    def readers(stage: Stage) -> list[Stage]:
        return [reader for reader in s.readers_of(stage) if reader not in dead]

    if not is_output(view) and all(is_view(x) or is_contraction(x) for x in readers(view)):
        return []
    sizes = view.shape[: len(view.shape) - len(source.shape) + 1]

    def can_move(stage: Stage) -> bool:
        if is_input(stage) or is_stored(stage) or decisions_of(stage).applied or stage.name in pinned:
            return False
        if scaled_sum(stage):
            return False
        if is_contraction(stage):
            family = None if repeating_operands(stage) else tiling_family(stage)
            return family is not None and family.takes_leading_axes
        # Kernels without tiles see past axes of size 1.
        is_piecewise = any(isinstance(node, Choose | Given | Scanned) for node in nodes_of(stage))
        return not is_piecewise and not (is_reduction(stage) and s.ask(_only_adds_units, *sizes))

    def reads_by_row(reader: Stage, stage: Stage) -> bool:
        if reader not in private or is_contraction(reader) or stage.shape[0] is not source.shape[0]:
            return False
        return all(link.indices[0] is position(0) for link in links_of(reader) if link.source is stage)

    private: dict[Stage, None] = {}
    stages = Backwards([source])
    for stage in stages:
        if len(private) < _MOST_STAGES and stage.shape:
            is_private = all(x is view or reads_by_row(x, stage) for x in readers(stage))
            if is_private and can_move(stage):
                private[stage] = None
                stages.add(stage.producers)
    chain: dict[Stage, None] = {}
    for stage in reversed(private):
        if is_reduction(stage) or any(producer in chain for producer in stage.producers):
            chain[stage] = None
    return list(reversed(chain))
