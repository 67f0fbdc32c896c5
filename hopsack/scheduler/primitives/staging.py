"""The primitives that add a stage: `cache_read`, `cache_write` and `rfactor`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from hopsack.ir.errors import ScheduleError
from hopsack.ir.graph.nodes import position
from hopsack.ir.tile.expressions import Expr, Read, cast, rewrite, substitute
from hopsack.ir.tile.layouts import Storage
from hopsack.scheduler.primitives.axes import Axis, Relation, extents_of, values_of
from hopsack.scheduler.primitives.stage import At, Memory, Stage, With
from hopsack.scheduler.primitives.windows import memory_order


def element_of(stage: Stage) -> Read:
    return Read(stage.dtype, stage, tuple(map(position, range(len(stage.shape)))))


def cache_read(source: Stage, memory: Memory, readers: Sequence[Stage] | None, name: str | None) -> Stage:
    schedule = source.schedule
    _check_memory(memory)
    chosen = _checked_readers(source, readers)
    cache = Stage(
        schedule, schedule.new_name(name, f"{source}_{memory}"), source.dtype, source.shape, source.location
    )
    cache.body = element_of(source)
    _keep_in(cache, memory, memory_order(source))
    _redirect(chosen, source, cache)
    schedule.insert(cache, after=source)
    return cache


def _checked_readers(source: Stage, readers: Sequence[Stage] | None) -> Sequence[Stage]:
    actual = [stage for stage in source.schedule.stages if source in stage.producers]
    chosen = actual if readers is None else readers
    if not chosen or not set(chosen) <= set(actual):
        raise ScheduleError(f"Cannot cache {source} for {list(chosen)}; its readers are {actual}.")
    return chosen


def _redirect(readers: Sequence[Stage], source: Stage, cache: Stage) -> None:
    def change(node: Expr) -> Expr:
        if isinstance(node, Read) and node.source is source:
            return cast(replace(node, source=cache, dtype=cache.dtype), source.dtype)
        return node

    for reader in readers:
        assert reader.body
        (reader.body,) = rewrite([reader.body], change)


def cache_write(stage: Stage, memory: Memory, readers: Sequence[Stage], name: str | None) -> Stage:
    schedule = stage.schedule
    _check_memory(memory)
    if stage.body is None:
        raise ScheduleError(f"{stage} is an input, so it is never written. Use cache_read.")
    if stage.reducer:
        _check_reduction_can_move(stage, "cache_write")
    if readers:
        _checked_readers(stage, readers)
    # A sum stays unrounded in its registers; rounding it is the work of the copy.
    dtype = stage.body.dtype if memory == "register" else stage.dtype
    cache = Stage(schedule, schedule.new_name(name, f"{stage}_{memory}"), dtype, stage.shape, stage.location)
    _keep_in(cache, memory, memory_order(stage))
    cache.body, cache.terms = stage.body, stage.terms
    cache.relations = [step for step in stage.relations if _is_reduction(step)]
    _hand_over(stage, cache, stage.reduce_axes, [axis for axis in stage.nest if axis.is_reduction])
    stage.body, stage.reducer, stage.reduce_axes = cast(element_of(cache), stage.dtype), None, ()
    _redirect(readers, stage, cache)
    schedule.insert(cache, before=stage)
    return cache


def rfactor(stage: Stage, axis: Axis, name: str | None) -> Stage:
    schedule, rank = stage.schedule, len(stage.axes)
    assert stage.body
    _check_reduction_can_move(stage, "rfactor")
    name = schedule.new_name(name, f"{stage}_partial")
    others = [loop for loop in stage.nest if loop.is_reduction and loop is not axis]
    relations = [step for step in stage.relations if _is_reduction(step)]
    extents = extents_of(relations, {root: root.extent for root in stage.reduce_axes}, lambda factor: factor)
    loops = {axis: position(0)} | {loop: position(rank + 1 + at) for at, loop in enumerate(others)}
    values, guards = values_of(relations, extents, loops)
    moved = {position(at).name: position(at + 1) for at in range(rank)}
    moved |= {position(rank + at).name: values[root] for at, root in enumerate(stage.reduce_axes)}

    partial = Stage(schedule, name, stage.body.dtype, (axis.extent, *stage.shape), stage.location)
    (partial.body,) = rewrite([stage.body], lambda node: substitute(node, moved))
    partial.terms = (*(term.substitute(moved) for term in stage.terms), *guards.values())
    _hand_over(stage, partial, others, others)
    stage.body = Read(partial.dtype, partial, (position(rank), *map(position, range(rank))))
    stage.reduce_axes = (axis,)
    schedule.insert(partial, before=stage)
    return partial


def _hand_over(stage: Stage, heir: Stage, roots: Sequence[Axis], loops: Sequence[Axis]) -> None:
    """Makes the reduction over `roots`, with its `loops` as they are scheduled, the heir's."""
    heir.reducer, heir.reduce_axes = stage.reducer, tuple(roots)
    heir.is_contraction, heir.is_tf32 = stage.is_contraction, stage.is_tf32
    heir.nest += loops
    heir.bindings = {loop: stage.bindings.pop(loop) for loop in loops if loop in stage.bindings}
    heir.marks = {loop: stage.marks.pop(loop) for loop in loops if loop in stage.marks}
    stage.schedule.owners |= dict.fromkeys([*roots, *loops], heir)
    stage.nest = [loop for loop in stage.nest if loop not in loops]
    stage.relations = [step for step in stage.relations if not _is_reduction(step)]
    stage.is_contraction, stage.is_tf32, stage.terms = False, False, ()


def _keep_in(cache: Stage, memory: Memory, order: tuple[int, ...]) -> None:
    cache.memory, cache.storage = memory, Storage(order)
    cache.nest = [cache.axes[axis] for axis in order]
    if memory == "global":
        cache.placement = "root"


def _is_reduction(step: Relation) -> bool:
    return step.inner.is_reduction


def _check_memory(memory: Memory) -> None:
    if memory not in get_args(Memory):
        raise ScheduleError(f"Cannot cache in {memory!r}; the memories are {get_args(Memory)}.")


def _check_reduction_can_move(stage: Stage, primitive: str) -> None:
    for other in (stage, *stage.guests):
        places = [place for place in (other.placement, other.stored_at) if isinstance(place, At)]
        inside = any(place.stage is stage and place.axis.is_reduction for place in places)
        paired = isinstance(other.placement, With) and stage in (other, other.leader)
        if inside or paired or stage.instruction:
            raise ScheduleError(
                f"Call {primitive} on {stage} before tensorizing it, pairing it, or placing stages in its "
                "reduction."
            )
