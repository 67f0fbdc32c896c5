"""Named, warp and cluster barriers, fences, and the other statements at which threads meet."""

from __future__ import annotations

import numpy as np

from hopsack.ir.kernel import statements as st
from hopsack.ir.target import NAMED_BARRIERS, ROLE_REGISTERS, WARP, WARPGROUP
from hopsack.runtime.simulator.bitsets import Array, members, units
from hopsack.runtime.simulator.clocks import ORDER, Clock, order_only
from hopsack.runtime.simulator.reports import Fault, Site, name_threads
from hopsack.runtime.simulator.state import Block, Cluster, Group, Meeting, Wait


def barrier(group: Group, site: Site, statement: st.Barrier | st.BarrierArrive, names: Array) -> None:
    for threads, (name,) in group.partition(names):
        if threads != sum(units(threads, WARP)) & group.block.threads:
            raise Fault(
                f"Barrier under divergence: only {name_threads(threads)} of a warp name barrier {name}."
            )
        if not 0 <= name < NAMED_BARRIERS:
            raise Fault(f"There is no barrier {name}; a block has 0 to {NAMED_BARRIERS - 1}.")
        meeting = group.block.meetings.get(name)
        if statement.threads is None and meeting and meeting.waits and not meeting.ended:
            other = meeting.waits[0][1]
            if other.site is not site:
                raise Fault(f"Barrier in divergent code: {name_threads(other.threads)} wait at {other.site}.")
        count = statement.threads or group.block.grid.launch.block
        wait = _meet(group.block, site, threads, name, -(-count // WARP))
        if isinstance(statement, st.Barrier):
            group.waits.append(wait)


def _meet(block: Block, site: Site, threads: int, name: int, warps: int) -> Wait:
    knowledge, previous = block.knowledge, block.meetings.get(name)
    if previous and not previous.ended:
        meeting = previous
    else:
        meeting = block.meetings[name] = Meeting(block.timeline.zero, expected=warps)
        if previous and (newcomers := threads & ~previous.arrived | threads & previous.passing):
            known = knowledge.common(newcomers)[ORDER][knowledge.first + members(previous.arrived)]
            if known.max() < previous.ended:
                raise Fault(
                    f"Over-arrival at barrier {name}: {name_threads(newcomers)} could take the place of "
                    f"{name_threads(previous.arrived)} in its previous use, at {previous.waits[0][1].site}."
                )
    if meeting.expected != warps:
        raise Fault(
            f"Barrier {name} is given {warps * WARP} threads here, and {meeting.expected * WARP} "
            f"by {meeting.waits[0][1].site}."
        )
    if again := meeting.arrived & threads:
        raise Fault(f"Over-arrival at barrier {name}: {name_threads(again)} arrive twice in one use of it.")
    meeting.arrived |= threads
    meeting.passing |= threads if isinstance(site.statement, st.BarrierArrive) else 0
    meeting.clock = np.maximum(meeting.clock, knowledge.release(threads))

    def missing() -> int:
        return (warps - len(units(meeting.arrived, WARP))) * WARP

    def reason() -> str:
        if isinstance(site.statement, st.Barrier) and site.statement.threads is None:
            return f"{name_threads(block.threads & ~meeting.arrived)}: a barrier in divergent code"
        return f"barrier {name}, missing {missing()} of {warps * WARP} threads"

    wait = Wait(threads, site, reason)
    meeting.waits.append((block, wait))
    if missing() < 0:
        raise Fault(
            f"Over-arrival at barrier {name}: it counts {warps * WARP} threads, "
            f"but {name_threads(meeting.arrived)} arrive."
        )
    if missing() == 0:
        waiters = meeting.arrived & ~meeting.passing
        meeting.ended = meeting.clock[ORDER, knowledge.first + members(waiters)] = block.timeline.tick()
        knowledge.replace(waiters, meeting.clock)
        for _, waiting in meeting.waits:
            waiting.over = True
    return wait


def warp_barrier(group: Group, site: Site, statement: st.WarpBarrier) -> None:
    knowledge = group.block.knowledge
    for warp in units(group.active, WARP):
        knowledge.replace(warp & group.active, knowledge.release(warp & group.active))


def cluster_arrive(group: Group, site: Site, statement: st.ClusterArrive) -> None:
    block = group.block
    if again := sum(threads for threads, _ in block.cluster_arrivals) & group.active:
        raise Fault(
            f"Over-arrival at the cluster barrier: {name_threads(again)} arrive twice with no wait between."
        )
    if statement.relaxed or statement.own_shared:
        block.check_peer_loads(group.active)
    block.peer_readers &= ~group.active
    clock = block.knowledge.release(group.active)
    block.cluster_arrivals.append((group.active, block.cluster.meeting))
    block.cluster.meeting.arrived += group.active.bit_count()
    _advance(block.cluster, order_only(clock) if statement.relaxed else clock)


def cluster_wait(group: Group, site: Site, statement: st.ClusterWait) -> None:
    block = group.block
    if absent := group.active & ~sum(threads for threads, _ in block.cluster_arrivals):
        raise Fault(f"Deadlock: {name_threads(absent)} wait at the cluster barrier without having arrived.")
    for threads, meeting in _take_arrivals(block, group.active):
        if meeting.ended:
            block.knowledge.acquire(threads, meeting.clock)
        else:
            group.waits.append(Wait(threads, site, lambda: _cluster_reason(block.cluster.meeting)))
            meeting.waits.append((block, group.waits[-1]))


def leave_cluster(block: Block, threads: int) -> None:
    """Notes that these threads have exited, so that the cluster barrier no longer expects them."""
    meeting = block.cluster.meeting
    counted = sum(arrived for arrived, at in _take_arrivals(block, threads) if at is meeting)
    meeting.arrived -= counted.bit_count()
    meeting.expected -= threads.bit_count()
    if meeting.expected:
        _advance(block.cluster, order_only(block.knowledge.release(threads)))


def _take_arrivals(block: Block, threads: int) -> list[tuple[int, Meeting]]:
    arrivals = block.cluster_arrivals
    block.cluster_arrivals = [(arrived & ~threads, at) for arrived, at in arrivals if arrived & ~threads]
    return [(arrived & threads, at) for arrived, at in arrivals if arrived & threads]


def _advance(cluster: Cluster, clock: Clock) -> None:
    meeting = cluster.meeting
    meeting.clock = np.maximum(meeting.clock, clock)
    if meeting.arrived == meeting.expected:
        meeting.ended = cluster.timeline.tick()
        cluster.meeting = Meeting(meeting.clock, expected=meeting.expected)
        for block, wait in meeting.waits:
            block.knowledge.acquire(wait.threads, meeting.clock)
            wait.over = True


def _cluster_reason(meeting: Meeting) -> str:
    return f"the cluster barrier, missing {meeting.expected - meeting.arrived} of {meeting.expected} threads"


def fence(group: Group, site: Site, statement: st.Fence) -> None:
    if statement.kind == "peer_loads":
        group.block.peer_readers &= ~group.active
    elif statement.kind in ("proxy_async", "proxy_alias"):  # no kernel has both
        group.block.knowledge.fence_proxy(group.active)
    else:
        for mbarrier in group.block.mbarriers.values():
            mbarrier.fence_init(group.active)


def grid_dependency(group: Group, site: Site, statement: st.GridDependency) -> None:
    block, timeline = group.block, group.block.timeline
    if statement.action == "wait":
        block.knowledge.acquire(group.active, timeline.event(timeline.previous_kernel, timeline.now))
        block.grid.predecessor.is_awaited = True
    elif block.is_early(group.active):
        raise Fault(
            "This signal comes before the griddepcontrol wait, so the next launch could start while "
            f"{block.grid.predecessor.name} still runs."
        )


def set_max_registers(group: Group, site: Site, statement: st.SetMaxRegisters) -> None:
    block, count = group.block, statement.count
    if count not in ROLE_REGISTERS:
        raise Fault(f"setmaxnreg asks for {count} registers; it takes a multiple of 8 from 24 to 256.")
    for warpgroup in group.active_warpgroups():
        change = count - warpgroup.registers
        if change < 0 if statement.increase else change > 0:
            verb = "increase" if statement.increase else "decrease"
            raise Fault(f"setmaxnreg cannot {verb} {warpgroup.registers} registers a thread to {count}.")

        def reason(change: int = change) -> str:
            return f"setmaxnreg, needing {change * WARPGROUP} more registers with {block.free_registers} free"

        group.waits.append(Wait(warpgroup.threads, site, reason))
        block.register_requests.append((warpgroup, count, group.waits[-1]))
    block.register_requests.sort(key=lambda request: request[1] - request[0].registers)
    for warpgroup, wanted, wait in block.register_requests:
        if (needed := (wanted - warpgroup.registers) * WARPGROUP) <= block.free_registers:
            block.free_registers -= needed
            warpgroup.registers, wait.over = wanted, True
    block.register_requests = [request for request in block.register_requests if not request[2].over]
