"""Decides which kernel computes each stage, and which stages are only inlined where they are read.

    e = exp(x); t = sum(e); y = e / t         kernel 1: t, with e inlined
    s[t].compute_root()                 =>    kernel 2: y, with e inlined

An output or a `compute_root` stage starts a kernel. A placed stage is in the kernel of its host.
An unplaced one is inlined if it is a plain map; otherwise it joins its readers' kernel, or has its
own if they are in several.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from hopsack.ir.errors import ScheduleError
from hopsack.scheduler.primitives.schedule import Schedule
from hopsack.scheduler.primitives.stage import At, Stage, With


@dataclass(frozen=True, eq=False)
class Placement:
    kernels: Mapping[Stage, tuple[tuple[Stage, ...], ...]]
    """For each root, in launch order, its nests from consumers to producers. A nest's leader is first."""
    root_of: Mapping[Stage, Stage]
    """Of every stage that is not only inlined."""
    readers: Mapping[Stage, tuple[Stage, ...]]
    """The stages that read one, directly or through inlined ones."""

    def is_on_chip(self, stage: Stage, root: Stage) -> bool:
        """Whether the kernel of `root` keeps `stage` in registers or shared memory."""
        return self.root_of.get(stage) is root and stage.leader is not root

    def is_inlined(self, stage: Stage, root: Stage) -> bool:
        """A kernel computes its own results again rather than read them back."""
        own_result = self.root_of.get(stage) is root and stage.leader is root
        return stage.body is not None and (stage not in self.root_of or own_result)


def place(schedule: Schedule) -> Placement:
    stages = schedule.stages
    hosts = {stage.placement.stage.leader for stage in stages if isinstance(stage.placement, At)}
    readers: dict[Stage, dict[Stage, None]] = defaultdict(dict)
    root_of: dict[Stage, Stage] = {}
    for stage in reversed(stages):
        if not (readers[stage] or stage.is_output) and (stage.lines or stage.memory):
            raise stage.refusal(f"Nothing reads {stage}, so scheduling it would have no effect.")
        if stage.body is None or not (readers[stage] or stage.is_output):
            continue
        passed_on = readers[stage]
        if stage.is_output or stage in hosts or _is_scheduled(stage):
            root = root_of[stage] = _root(stage, readers[stage], root_of)
            inside = [reader for reader in readers[stage] if root_of[reader] is root]
            _check_place(stage, root, inside, readers[stage])
            passed_on = dict.fromkeys([stage, *(inside if stage.leader is root else ())])
        for producer in stage.producers:
            readers[producer] |= passed_on
    found = {stage: tuple(readers[stage]) for stage in stages}
    return Placement(_ordered(stages, root_of, found), root_of, found)


def _is_scheduled(stage: Stage) -> bool:
    """Inlining a stage that any primitive was called on would ignore that primitive.

    `push_view` is the exception, as it only rewrites the stage's body.
    """
    return bool(stage.lines.keys() - {"push_view"} or stage.memory or stage.reducer)


def _root(stage: Stage, readers: Iterable[Stage], root_of: Mapping[Stage, Stage]) -> Stage:
    host = stage
    seen = {stage}
    while isinstance(host.placement, At | With):
        leads = isinstance(host.placement, With)
        host = host.placement.leader if isinstance(host.placement, With) else host.placement.stage
        if host in seen:
            raise stage.refusal(f"{stage} is placed inside itself, by way of {host}.", "compute_at")
        if leads and host.placement is None and not host.is_output:
            raise stage.refusal(f"{host} leads other stages, so it must be placed too.", "compute_with")
        seen.add(host)
    if host.placement == "root" or host.is_output:
        return host
    if host is not stage:
        if host not in root_of:
            raise stage.refusal(f"{stage} is placed in {host}, which does not read it.", "compute_at")
        return root_of[host]
    roots = list(dict.fromkeys(root_of[reader] for reader in readers))
    return roots[0] if len(roots) == 1 else stage


def _check_place(stage: Stage, root: Stage, inside: list[Stage], readers: Iterable[Stage]) -> None:
    if stage.leader is root:
        if stage.memory in ("register", "shared"):
            raise stage.refusal(
                f"{stage} is in {stage.memory} memory, so it must be computed in a loop of the one kernel "
                f"that reads it; it is read by {list(readers)}."
            )
        if stage.stored_at:
            raise stage.refusal(f"{stage} is in global memory; store_at is for shared memory.", "store_at")
        if stage.storage.swizzle:
            raise stage.refusal(f"{stage} is in global memory, which cannot be swizzled.", "set_layout")
        if inside and stage.reducer:
            raise stage.refusal(
                f"{inside[0]} reads {stage}, a reduction that the same kernel stores. Use cache_write on "
                f"{stage}."
            )
        return
    outside = [reader for reader in readers if reader not in inside]
    if stage.memory == "global":
        raise stage.refusal(f"{stage} is cached in global memory, so it cannot be computed inside {root}.")
    if not inside or (outside and not stage.is_output):
        raise stage.refusal(
            f"{stage} is computed inside the kernel of {root}, but is read by {outside or 'nothing there'}. "
            "Use compute_root, or compute_with to store it beside that kernel's result.",
            "compute_at",
        )


def _ordered(
    stages: Iterable[Stage], root_of: Mapping[Stage, Stage], readers: Mapping[Stage, tuple[Stage, ...]]
) -> dict[Stage, tuple[tuple[Stage, ...], ...]]:
    launches: TopologicalSorter[Stage] = TopologicalSorter()
    nests: dict[Stage, TopologicalSorter[Stage]] = defaultdict(TopologicalSorter)
    members: dict[Stage, list[Stage]] = defaultdict(list)
    for stage in (stage for stage in stages if stage in root_of):
        root, leader = root_of[stage], stage.leader
        members[leader].insert(0 if stage is leader else len(members[leader]), stage)
        launches.add(root)
        nests[root].add(
            leader, *([leader.placement.stage.leader] if isinstance(leader.placement, At) else [])
        )
        for reader in readers[stage]:
            if root_of[reader] is not root:
                launches.add(root_of[reader], root)
            elif leader is not root:
                nests[root].add(leader, reader.leader)
    try:
        return {
            root: tuple(tuple(members[leader]) for leader in nests[root].static_order())
            for root in launches.static_order()
        }
    except CycleError as error:
        cycle = error.args[1]
        raise ScheduleError(
            f"As placed, each of {cycle[1:]} must wait for the next, so none can be computed first.",
            cycle[0].line_of("compute_with", "compute_at"),
        ) from None
