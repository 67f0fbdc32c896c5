"""The primitives that add a stage: `cache_read`, `cache_write` and `rfactor`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from hopsack.ir.errors import ScheduleError
from hopsack.ir.graph.nodes import position
from hopsack.ir.instructions import Memory
from hopsack.ir.tile.expressions import Expr, Read, cast, rewrite, substitute
from hopsack.ir.tile.layouts import Storage
from hopsack.scheduler.primitives.axes import Axis, Relation, extents_of, made_by, values_of
from hopsack.scheduler.primitives.definitions import Input, Map, Reduction
from hopsack.scheduler.primitives.queries import placed_with, reduction_of
from hopsack.scheduler.primitives.stage import (
    Stage,
    decisions_of,
    define,
    definition_of,
    leader_of,
    location_of,
    schedule_of,
)
from hopsack.scheduler.primitives.windows import memory_order


def element_of(stage: Stage) -> Read:
    """A read of `stage` at the position of the stage that reads it, as an elementwise operation makes."""
    return Read(stage.dtype, stage, tuple(map(position, range(len(stage.shape)))))


def cache_read(source: Stage, memory: Memory, readers: Sequence[Stage] | None, name: str | None) -> Stage:
    schedule = schedule_of(source)
    _check_memory(memory)
    chosen = _checked_readers(source, readers)
    cache = Stage(
        schedule, schedule.stage_list.new_name(name, f"{source}_{memory}"), source.shape, location_of(source)
    )
    define(cache, Map(source.dtype, element_of(source)))
    _keep_in(cache, memory, memory_order(source))
    _redirect(chosen, source, cache)
    schedule.stage_list.insert(cache, after=source)
    return cache


def _checked_readers(source: Stage, readers: Sequence[Stage] | None) -> Sequence[Stage]:
    s = schedule_of(source)
    chosen = s.readers_of(source) if readers is None else readers
    if not chosen or not s.stage_list.readers[source].issuperset(chosen):
        actual = s.readers_of(source)
        raise ScheduleError(f"Cannot cache {source} for {list(chosen)}; its readers are {actual}.")
    return chosen


def _redirect(readers: Sequence[Stage], source: Stage, cache: Stage) -> None:
    """Makes `readers` read `cache` wherever they read `source`."""

    def change(node: Expr) -> Expr:
        if isinstance(node, Read) and node.source is source:
            return cast(replace(node, source=cache, dtype=cache.dtype), source.dtype)
        return node

    for reader in readers:
        old = definition_of(reader)
        assert not isinstance(old, Input)
        define(reader, replace(old, body=rewrite([old.body], change)[0]))


def cache_write(stage: Stage, memory: Memory, readers: Sequence[Stage], name: str | None) -> Stage:
    decisions = decisions_of(stage)
    schedule, old = schedule_of(stage), definition_of(stage)
    _check_memory(memory)
    if isinstance(old, Input):
        raise ScheduleError(f"{stage} is an input, so it is never written. Use cache_read.")
    if isinstance(old, Reduction):
        _check_reduction_can_move(stage, "cache_write")
    if readers:
        _checked_readers(stage, readers)
    # A sum stays unrounded in its registers; rounding it is the work of the copy.
    dtype = old.body.dtype if memory == "register" else stage.dtype
    cache = Stage(
        schedule, schedule.stage_list.new_name(name, f"{stage}_{memory}"), stage.shape, location_of(stage)
    )
    define(cache, replace(old, dtype=dtype))
    _keep_in(cache, memory, memory_order(stage))
    decisions_of(cache).relations = [step for step in decisions.relations if _is_reduction(step)]
    _hand_over(stage, cache, [axis for axis in decisions.nest if axis.is_reduction])
    define(stage, Map(stage.dtype, cast(element_of(cache), stage.dtype)))
    _redirect(readers, stage, cache)
    schedule.stage_list.insert(cache, before=stage)
    return cache


def rfactor(stage: Stage, axis: Axis, name: str | None) -> Stage:
    decisions = decisions_of(stage)
    schedule, rank, old = schedule_of(stage), len(stage.axes), reduction_of(stage)
    _check_reduction_can_move(stage, "rfactor")
    name = schedule.stage_list.new_name(name, f"{stage}_partial")
    others = [loop for loop in decisions.nest if loop.is_reduction and loop is not axis]
    relations = [step for step in decisions.relations if _is_reduction(step)]
    extents = extents_of(relations, {root: root.extent for root in stage.reduce_axes}, lambda factor: factor)
    loops = {axis: position(0)} | {loop: position(rank + 1 + at) for at, loop in enumerate(others)}
    values, guards = values_of(relations, extents, loops)
    moved = {position(at).name: position(at + 1) for at in range(rank)}
    moved |= {position(rank + at).name: values[root] for at, root in enumerate(stage.reduce_axes)}

    partial = Stage(schedule, name, (axis.extent, *stage.shape), location_of(stage))
    (body,) = rewrite([old.body], lambda node: substitute(node, moved))
    conditions = (*(condition.substitute(moved) for condition in old.conditions), *guards.values())
    define(partial, replace(old, dtype=body.dtype, body=body, axes=tuple(others), conditions=conditions))
    _hand_over(stage, partial, others)
    part = Read(partial.dtype, partial, (position(rank), *map(position, range(rank))))
    define(stage, Reduction(stage.dtype, part, old.reducer, (axis,)))
    schedule.stage_list.insert(partial, before=stage)
    return partial


def _hand_over(stage: Stage, heir: Stage, loops: Sequence[Axis]) -> None:
    """Moves reduction loops, as they are scheduled, to the stage that now does that folding."""
    old, new = decisions_of(stage), decisions_of(heir)
    new.nest += loops
    new.bindings = {loop: old.bindings.pop(loop) for loop in loops if loop in old.bindings}
    new.marks = {loop: old.marks.pop(loop) for loop in loops if loop in old.marks}
    schedule_of(stage).owners |= dict.fromkeys([*heir.reduce_axes, *loops], heir)
    old.nest = [loop for loop in old.nest if loop not in loops]
    old.relations = [step for step in old.relations if not _is_reduction(step)]


def _keep_in(cache: Stage, memory: Memory, order: tuple[int, ...]) -> None:
    decisions = decisions_of(cache)
    decisions.memory, decisions.storage = memory, Storage(order)
    decisions.nest = [cache.axes[axis] for axis in order]
    if memory == "global":
        decisions.placement = "root"


def _is_reduction(step: Relation) -> bool:
    return made_by(step)[0].is_reduction


def _check_memory(memory: Memory) -> None:
    if memory not in get_args(Memory):
        raise ScheduleError(f"Cannot cache in {memory!r}; the memories are {get_args(Memory)}.")


def _check_reduction_can_move(stage: Stage, primitive: str) -> None:
    """Refuses to move a reduction's loops to another stage once something depends on where they are."""
    for other in (stage, *decisions_of(stage).children):
        inside = any(at.stage is stage and at.axis.is_reduction for at in decisions_of(other).places)
        paired = placed_with(other) and stage in (other, leader_of(other))
        if inside or paired or decisions_of(stage).instruction:
            raise ScheduleError(
                f"Call {primitive} on {stage} before tensorizing it, pairing it, or placing stages in its "
                "reduction."
            )
