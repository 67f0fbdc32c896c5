"""The primitives that add a stage: `cache_read`, `cache_write`, `recompute` and `rfactor`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial as partial_of
from typing import get_args

from hopsack.ir.errors import ScheduleError
from hopsack.ir.graph.nodes import position
from hopsack.ir.index import ZERO, Index
from hopsack.ir.instructions import Memory
from hopsack.ir.tile.expressions import Expr, Read, Weight, apply, cast, rewrite, substitute
from hopsack.ir.tile.layouts import Storage
from hopsack.scheduler.primitives.axes import Axis, Relation, extents_of, made_by, values_of
from hopsack.scheduler.primitives.decisions import With
from hopsack.scheduler.primitives.definitions import Input, Lead, Map, Reduction, Scan
from hopsack.scheduler.primitives.expansion import Expansion, is_untouched
from hopsack.scheduler.primitives.queries import (
    fold_conditions,
    is_shared,
    lead_among,
    nest_of,
    placed_with,
    reduction_of,
)
from hopsack.scheduler.primitives.stage import (
    Stage,
    decisions_of,
    define,
    definition_of,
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
    keep_in(cache, memory, memory_order(source))
    _redirect(chosen, source, cache)
    schedule.stage_list.insert(cache, after=source)
    return cache


def recompute(source: Stage, readers: Sequence[Stage], name: str | None) -> Stage:
    schedule, old = schedule_of(source), definition_of(source)
    if isinstance(old, Input) or lead_among(nest_of(source)) or fold_conditions(source):
        raise ScheduleError(f"Cannot recompute {source}: it is an input, a partial result, or runs online.")
    if is_shared(source):
        raise ScheduleError(f"Cannot recompute {source}, which is part of a scatter.")
    _checked_readers(source, readers)
    name = schedule.stage_list.new_name(name, f"{source}_again")
    copy = Stage(schedule, name, source.shape, location_of(source))
    if isinstance(old, Reduction):
        axes = schedule.new_axes(copy, [axis.extent for axis in old.axes], is_reduction=True)
        decisions_of(define(copy, replace(old, axes=axes))).nest += axes
    elif isinstance(old, Scan):
        define(copy, old)
    else:
        define(copy, Map(old.dtype, Expansion(is_untouched)(old.body)))
    _redirect(readers, source, copy)
    schedule.stage_list.insert(copy, after=source)
    return copy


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
    old = definition_of(stage)
    _check_memory(memory)
    if isinstance(old, Input):
        raise ScheduleError(f"{stage} is an input, so it is never written. Use cache_read.")
    if readers and is_shared(stage):
        raise ScheduleError(f"The readers of {stage} need its array, which a scatter goes on to update.")
    group = _moving_with(stage, "cache_write") if isinstance(old, Reduction) else [stage]
    if readers:
        _checked_readers(stage, readers)
    caches = {x: _cache_write(x, memory, name if x is stage else None) for x in group}
    _redirect(readers, stage, caches[stage])
    for member in group[1:]:
        pairing = placed_with(member)
        assert pairing
        own = dict(zip(stage.axes, caches[stage].axes, strict=True))
        share_loops(caches[member], caches[stage], [x and own.get(x, x) for x in pairing.axes])
        decisions_of(member).placement = With(stage, pairing.axes[: len(member.axes)])
    return caches[stage]


def _cache_write(stage: Stage, memory: Memory, name: str | None) -> Stage:
    schedule, old, decisions = schedule_of(stage), definition_of(stage), decisions_of(stage)
    assert not isinstance(old, Input)
    # A sum stays unrounded in its registers; rounding it is the work of the copy.
    dtype = old.body.dtype if memory == "register" else stage.dtype
    cache = Stage(
        schedule, schedule.stage_list.new_name(name, f"{stage}_{memory}"), stage.shape, location_of(stage)
    )
    define(cache, replace(old, dtype=dtype))
    keep_in(cache, memory, memory_order(stage))
    decisions_of(cache).relations = [step for step in decisions.relations if _is_reduction(step)]
    hand_over(stage, cache, [axis for axis in decisions.nest if axis.is_reduction])
    define(stage, Map(stage.dtype, cast(element_of(cache), stage.dtype)))
    schedule.stage_list.insert(cache, before=stage)
    return cache


def rfactor(stage: Stage, axis: Axis, name: str | None) -> Stage:
    schedule, decisions, group = schedule_of(stage), decisions_of(stage), _moving_with(stage, "rfactor")
    name = schedule.stage_list.new_name(name, f"{stage}_partial")
    others = [loop for loop in decisions.nest if loop.is_reduction and loop is not axis]
    relations = [step for step in decisions.relations if _is_reduction(step)]
    extents = extents_of(relations, {root: root.extent for root in stage.reduce_axes}, lambda factor: factor)
    roots, lead = stage.reduce_axes, lead_among(group)
    pairs = {x: pairing.axes[: len(x.axes)] if (pairing := placed_with(x)) else x.axes for x in group}
    partials: dict[Stage, Stage] = {}
    for member in group:
        rank, old = len(member.axes), reduction_of(member)
        loops = {axis: position(0)} | {loop: position(rank + 1 + at) for at, loop in enumerate(others)}
        values, guards = values_of(relations, extents, loops)
        moved = {position(at).name: position(at + 1) for at in range(rank)}
        moved |= {position(rank + at).name: values[root] for at, root in enumerate(roots)}
        own_name = name if member is stage else schedule.stage_list.new_name(None, f"{member}_partial")
        partial = partials[member] = Stage(
            schedule, own_name, (axis.extent, *member.shape), location_of(member)
        )
        (body,) = rewrite([old.body], partial_of(substitute, values=moved))
        conditions = (*(condition.substitute(moved) for condition in old.conditions), *guards.values())
        if member is stage:
            parts, *folded = axis, *others
            define(
                partial, replace(old, dtype=body.dtype, body=body, axes=tuple(folded), conditions=conditions)
            )
            hand_over(stage, partial, others)
        else:
            parts, *folded = schedule.new_axes(member, [x.extent for x in (axis, *others)], is_reduction=True)
            define(
                partial, replace(old, dtype=body.dtype, body=body, axes=tuple(folded), conditions=conditions)
            )
            leader = partials[stage]
            kept = [x and leader.axes[1 + stage.axes.index(x)] for x in pairs[member]]
            share_loops(partial, leader, [leader.axes[0], *kept, *others])
            decisions_of(member).placement, decisions_of(member).nest = None, [*member.axes, parts]
        part = Read(partial.dtype, partial, (position(rank), *map(position, range(rank))))
        define(member, Reduction(member.dtype, part, old.reducer, (parts,)))
        schedule.stage_list.insert(partial, before=member)
    for member in group if lead else ():
        assert lead
        at = {axis: position(number) for number, axis in enumerate(pairs[member]) if axis}
        _repair_parts(member, partials, lead, tuple(at.get(x, ZERO) if x else ZERO for x in pairs[lead]))
    return partials[stage]


def _repair_parts(
    member: Stage, partials: Mapping[Stage, Stage], lead: Stage, row: tuple[Index, ...]
) -> None:
    """Has a follower bring each of its parts to the reference of the whole `row` before it adds them."""
    maxima, merge = partials[lead], reduction_of(member)
    found = definition_of(maxima)
    assert isinstance(found, Lead)
    if any(isinstance(node, Weight) for node in reduction_of(partials[member]).nodes):
        tops = Read(maxima.dtype, maxima, (position(len(member.axes)), *row)), Read(lead.dtype, lead, row)
        repair = found.weighting.repair(*map(found.weighting.reference, tops))
        define(member, replace(merge, body=apply("multiply", merge.body, repair)))


def share_loops(stage: Stage, leader: Stage, axes: Sequence[Axis | None]) -> None:
    """Computes a member of an online group in the loops of `leader`, of whose axes it may lack some."""
    decisions_of(stage).placement = With(leader, tuple(axes))
    decisions_of(leader).children.append(stage)


def hand_over(stage: Stage, heir: Stage, loops: Sequence[Axis]) -> None:
    """Moves reduction loops, as they are scheduled, to the stage that now does that folding."""
    old, new = decisions_of(stage), decisions_of(heir)
    new.nest += loops
    new.bindings = {loop: old.bindings.pop(loop) for loop in loops if loop in old.bindings}
    new.marks = {loop: old.marks.pop(loop) for loop in loops if loop in old.marks}
    schedule_of(stage).owners |= dict.fromkeys([*heir.reduce_axes, *loops], heir)
    old.nest = [loop for loop in old.nest if loop not in loops]
    old.relations = [step for step in old.relations if not _is_reduction(step)]


def keep_in(cache: Stage, memory: Memory, order: tuple[int, ...]) -> None:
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


def _moving_with(stage: Stage, primitive: str) -> list[Stage]:
    """The stages whose reduction loops move when this one's do: itself, or all of an online group.

    It refuses to move them once something depends on where they are.
    """
    group = nest_of(stage)
    decisions = decisions_of(stage)
    places = (at for other in decisions.children for at in decisions_of(other).places)
    is_used = decisions.skipped or any(at.stage is stage and at.axis.is_reduction for at in places)
    is_paired = group != [stage] and not (group[0] is stage and lead_among(group))
    if is_used or is_paired or any(decisions_of(member).instruction for member in group):
        raise ScheduleError(
            f"Call {primitive} on {stage} before tensorizing it, pairing it, or placing stages in its "
            "reduction."
        )
    return group
