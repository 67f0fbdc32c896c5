"""mbarriers: their phases and counts, and the ordering that makes their use safe.

A wait sees only the parity of a phase. So beside the counts, three things must hold in every
interleaving, and are checked on the clocks:

- an arrival or a transfer comes after the end of the phase before its own, or it could count there;
- a wait comes after the end of the phase before its own, or it could pass on a stale parity;
- a wait comes before the end of the phase after its own, or it could be lapped.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import Shared
from hopsack.ir.target import MAX_MBARRIER_COUNT, MBARRIER_BYTES, WARP
from hopsack.runtime.simulator.bitsets import Array, members, units
from hopsack.runtime.simulator.clocks import ORDER, VISIBLE, Clock, order_only
from hopsack.runtime.simulator.memory import check_shared_range
from hopsack.runtime.simulator.reports import Fault, Site, name_threads
from hopsack.runtime.simulator.state import Block, Group, Wait


@dataclass
class _Phase:
    number: int
    missing: int
    """How many of the phase's arrivals have not been issued yet."""
    expected_bytes: int = 0
    issued_bytes: int = 0
    in_flight: int = 0
    """How many transfers and arrivals have been issued, and have not landed yet."""
    arrivals: list[tuple[Array, int]] = field(default_factory=list)
    """For each arrival, the agents of the threads that made it, and the time at which they did."""
    asynchronous: bool = False
    """Whether only a wait can tell that the phase is over."""
    ended: int = 0


class Mbarrier:
    def __init__(self, block: Block, name: str, count: int, thread: int, site: Site) -> None:
        self.block, self.count, self.timeline = block, count, block.timeline
        self.name = f"{name} of block {block.number}"
        self.agent = self.timeline.mbarriers + block.cluster.mbarrier_count
        block.cluster.mbarrier_count += 1
        self._init_thread, self._init_site, self._init_time = thread, site, self.timeline.tick()
        self._init_fenced = 0
        self._phase = _Phase(0, count)
        self._past: list[_Phase] = []
        """The last two phases that ended."""
        self._gathered = self._published = (self.timeline.zero, self.timeline.zero)
        """What a wait learns at block scope and at cluster scope: so far, and as of the last phase."""
        self._blocked: list[tuple[Wait, bool]] = []
        self._passed: dict[int, tuple[int, Site]] = {}
        """The sets of threads that have waited since the last phase ended."""

    def fence_init(self, threads: int) -> None:
        if threads >> self._init_thread & 1 and not self._init_fenced:
            self._init_fenced = self.timeline.tick()

    def check_initialised(self, user: Block | None, clock: Clock) -> None:
        initialiser = self.block.knowledge.first + self._init_thread
        if user is self.block and clock[VISIBLE, initialiser] >= self._init_time:
            return
        if self._init_fenced and clock[ORDER, initialiser] >= self._init_fenced:
            return
        if clock[ORDER, initialiser] >= self._init_time:
            raise Fault(f"Use of mbarrier {self.name} with no mbarrier_init fence after {self._init_site}.")
        raise Fault(
            f"Use of mbarrier {self.name} is not ordered after {self._init_site}: a barrier is missing."
        )

    def arrive(self, user: Block, threads: int, clock: Clock, expect_bytes: int = 0) -> None:
        """Counts the arrivals of threads that all know `clock`. `signal` or `defer` must follow."""
        phase, count = self._phase, threads.bit_count()
        if count > phase.missing:
            raise Fault(
                f"Over-arrival on mbarrier {self.name}: {count} more in phase {phase.number}, "
                f"which has had {self.count - phase.missing} of its {self.count}."
            )
        if self._past and not self._follows(self._past[-1], clock):
            raise Fault(
                f"Over-arrival on mbarrier {self.name}: this arrival is not ordered after the end of phase "
                f"{phase.number - 1}, which has its {self.count} without it. The count is too low, "
                "or a wait is missing."
            )
        phase.missing -= count
        phase.expected_bytes += count * expect_bytes
        phase.arrivals.append((members(threads) + user.knowledge.first, self.timeline.now))
        self._check_bytes()

    def transfer(self, size: int, clock: Clock) -> None:
        """Counts the bytes of a TMA load."""
        if self._past and not self._follows(last := self._past[-1], clock):
            raise Fault(
                f"Wrong byte count on mbarrier {self.name}: these {size} bytes could count in phase "
                f"{last.number}, which has its {last.expected_bytes} without them. It expects too few, "
                "or a wait is missing."
            )
        self._phase.issued_bytes += size
        self._check_bytes()
        self.defer(order_only(clock))

    def signal(self, in_block: Clock, in_cluster: Clock) -> None:
        near = np.maximum(self._gathered[0], in_block)
        alike = in_block is in_cluster and self._gathered[0] is self._gathered[1]
        self._gathered = near, near if alike else np.maximum(self._gathered[1], in_cluster)
        phase = self._phase
        if not phase.missing and not phase.in_flight and phase.issued_bytes == phase.expected_bytes:
            self._end_phase()

    def defer(self, clock: Clock) -> None:
        """Queues the signal of an asynchronous operation, to be given when that lands."""
        self._phase.in_flight += 1
        self._phase.asynchronous = True
        self.block.cluster.in_flight.append(partial(self._land, clock))

    def wait(self, threads: int, parity: int, cluster_scope: bool, site: Site) -> Wait:
        wait = Wait(threads, site, self._describe)
        if self._phase.number % 2 == parity:
            self._blocked.append((wait, cluster_scope))
        else:
            self._let_pass(wait, cluster_scope)
        return wait

    def _land(self, clock: Clock) -> None:
        self._phase.in_flight -= 1
        self.signal(clock, clock)

    def _check_bytes(self) -> None:
        phase = self._phase
        if phase.expected_bytes > MAX_MBARRIER_COUNT:
            raise Fault(
                f"Wrong byte count on mbarrier {self.name}: "
                f"{phase.expected_bytes} is over the limit of {MAX_MBARRIER_COUNT}."
            )
        if not phase.missing and phase.issued_bytes > phase.expected_bytes:
            raise Fault(
                f"Wrong byte count on mbarrier {self.name}: phase {phase.number} expects "
                f"{phase.expected_bytes} bytes, and is sent {phase.issued_bytes}."
            )

    def _follows(self, phase: _Phase, clock: Clock) -> bool:
        if clock[ORDER, self.agent] >= phase.ended:
            return True
        return not phase.asynchronous and all(
            clock[ORDER][agents].min() >= time for agents, time in phase.arrivals
        )

    def _end_phase(self) -> None:
        phase = self._phase
        phase.ended = self.timeline.tick()
        for clock in self._gathered:  # both are fresh from `signal`
            clock[:, self.agent] = phase.ended
        self._check_not_lapped()
        self._published, self._past = self._gathered, [*self._past[-1:], phase]
        self._phase, self._passed = _Phase(phase.number + 1, self.count), {}
        blocked, self._blocked = self._blocked, []
        for wait, cluster_scope in blocked:
            self._let_pass(wait, cluster_scope)

    def _check_not_lapped(self) -> None:
        known = self._gathered[1][ORDER, self.block.knowledge.first :]
        for threads, (time, site) in self._passed.items():
            if known[members(threads)].min() >= time:
                continue
            # Lanes that wait together pass together, so one of them answers for the rest.
            warps = [warp & threads for warp in units(threads, WARP)]
            if late := sum(warp for warp in warps if known[members(warp)].max() < time):
                raise Fault(
                    f"A waiter could be lapped on mbarrier {self.name}: phase {self._phase.number} can end "
                    f"before {name_threads(late)} reach {site}, and change the parity that they wait for.",
                    site,
                )

    def _let_pass(self, wait: Wait, cluster_scope: bool) -> None:
        knowledge = self.block.knowledge
        if len(self._past) == 2 and not self._follows(self._past[0], knowledge.common(wait.threads)):
            number = self._past[0].number
            raise Fault(
                f"A waiter could pass on a stale phase of mbarrier {self.name}: {name_threads(wait.threads)} "
                f"wait for phase {number + 1}, but can get here before phase {number} ends.",
                wait.site,
            )
        self._passed[wait.threads] = self.timeline.tick(), wait.site
        knowledge.acquire(wait.threads, self._published[cluster_scope])
        wait.over = True

    def _describe(self) -> str:
        phase = self._phase
        return (
            f"phase {phase.number} of mbarrier {self.name}, missing {phase.missing} of {self.count} arrivals "
            f"and {max(phase.expected_bytes - phase.issued_bytes, 0)} of {phase.expected_bytes} bytes"
        )


def _address(buffer: Shared, slot: int) -> int:
    check_shared_range(buffer, slot, slot)
    if buffer.start % MBARRIER_BYTES:
        raise Fault(
            f"Misaligned mbarrier {buffer.name}: it starts at byte {buffer.start}, not at a multiple of 8."
        )
    return buffer.start + slot * MBARRIER_BYTES


def find(user: Block | None, owner: Block, buffer: Shared, slot: int, clock: Clock) -> Mbarrier:
    """Finds the mbarrier that is about to be used, and checks that its users may use it.

    They are threads of the block `user`, or TMA if that is None, and they know `clock`.
    """
    mbarrier = owner.mbarriers.get(_address(buffer, slot))
    if mbarrier is None:
        raise Fault(
            f"Use of mbarrier {buffer.name}[{slot}] of block {owner.number} is not ordered after any "
            "MbarrierInit."
        )
    mbarrier.check_initialised(user, clock)
    return mbarrier


def init(group: Group, site: Site, statement: st.MbarrierInit, slots: Array) -> None:
    block, buffer = group.block, statement.barrier.buffer
    if not 1 <= statement.count <= MAX_MBARRIER_COUNT:
        raise Fault(
            f"mbarrier {buffer.name} is given a count of {statement.count}; "
            f"it takes 1 to {MAX_MBARRIER_COUNT}."
        )
    for other in block.grid.regions[buffer.name].buffers:
        if other != buffer and other.overlaps(buffer):
            raise Fault(
                f"mbarrier {buffer.name} overlaps {other.name}, but an mbarrier lives until its block exits."
            )
    for thread, (slot,) in group.each_thread(slots):
        name, address = f"{buffer.name}[{slot}]", _address(buffer, slot)
        if address in block.mbarriers:
            raise Fault(f"mbarrier {name} is initialised twice, the second time by thread {thread}.")
        block.mbarriers[address] = Mbarrier(block, name, statement.count, thread, site)


def arrive(group: Group, site: Site, statement: st.MbarrierArrive, slots: Array, ranks: Array | None) -> None:
    block, buffer = group.block, statement.barrier.buffer
    if statement.own_shared:  # one thread speaks for its block
        block.check_peer_loads(block.threads)
    for threads, (slot, rank) in group.partition(slots, np.array(block.rank) if ranks is None else ranks):
        time = block.timeline.tick()
        released = block.knowledge.release(threads)
        common = block.knowledge.common(threads) if threads.bit_count() > 1 else released
        owner = block.peer(rank, buffer, common)
        mbarrier = find(block, owner, buffer, slot, common)
        mbarrier.arrive(block, threads, common, statement.expect_bytes)
        if owner is block:
            mbarrier.signal(released, released)
        else:
            owner.must_outlive(members(threads) + block.knowledge.first, time, site)
            weak = order_only(released)
            mbarrier.signal(weak, released if statement.cluster_scope else weak)


def arrive_after_copies(group: Group, site: Site, statement: st.CpAsyncArrive, slots: Array) -> None:
    block, timeline = group.block, group.block.timeline
    for threads, (slot,) in group.partition(slots):
        time, common = timeline.tick(), block.knowledge.common(threads)
        mbarrier = find(block, block, statement.barrier.buffer, slot, common)
        mbarrier.arrive(block, threads, common)
        clock = timeline.event(members(threads) + (timeline.copies + block.knowledge.first), time, VISIBLE)
        mbarrier.defer(np.maximum(clock, order_only(block.knowledge.release(threads))))


def wait(
    group: Group, site: Site, statement: st.MbarrierWait | st.TimedWait, slots: Array, parities: Array
) -> None:
    if isinstance(statement, st.TimedWait):  # one that would time out is reported as a deadlock
        group.registers[statement.result.name] = np.ones((1, 1), bool)
    block, buffer = group.block, statement.barrier.buffer
    for threads, (slot, parity) in group.partition(slots, parities):
        if parity not in (0, 1):
            raise Fault(f"The wait on mbarrier {buffer.name}[{slot}] has parity {parity}; it must be 0 or 1.")
        mbarrier = find(block, block, buffer, slot, block.knowledge.common(threads))
        group.waits.append(mbarrier.wait(threads, parity, statement.cluster_scope, site))
