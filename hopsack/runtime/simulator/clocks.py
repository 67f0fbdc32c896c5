"""Happens-before, as vector clocks.

An agent is anything that touches memory: a thread, its `cp.async` copies, its TMA stores, a
warpgroup's tensor core, or the TMA loads that complete on one mbarrier. A clock holds a time for
each agent, in four planes. What the agent did up to that time

- `ORDER`: is over, so that threads may overwrite what it read or wrote;
- `FENCED`: is over and followed by a proxy fence of its own, so that TMA may overwrite what it read;
- `VISIBLE`: can be read by ordinary loads;
- `PROXY`: can be read by TMA and wgmma, and TMA may overwrite what it wrote.

Clocks never change once made, and threads that know the same share one. A thread's knowledge of its
own past is left out until it hands its clock to another.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

import numpy as np

from hopsack.ir.kernel import statements as st
from hopsack.ir.launch import Launch
from hopsack.ir.target import WARPGROUP
from hopsack.runtime.simulator.bitsets import Array, members
from hopsack.runtime.simulator.reports import Site

Clock: TypeAlias = Array
ORDER, FENCED, VISIBLE, PROXY = range(4)


def order_only(clock: Clock) -> Clock:
    """The part of a clock that is handed over without release semantics: it orders, but publishes nothing."""
    result = np.zeros(clock.shape, clock.dtype)
    result[: FENCED + 1] = clock[: FENCED + 1]
    return result


class Timeline:
    """Keeps the time of one launch, and numbers the agents of a cluster, starting with its threads."""

    def __init__(self, launch: Launch, sites: Sequence[Site], mbarriers: int) -> None:
        self.launch, self.sites = launch, sites
        self.now = 0
        self.starts: list[int] = []
        """The time at which each turn of a cluster began. Only a grid barrier orders two clusters."""
        self._turns: list[int] = []
        self.epoch = 0
        """The time at which the last grid barrier ended. All that came before is over, and visible to all."""
        self.changes = 0
        """Counts the statements that may have changed memory."""
        kinds = {type(site.statement) for site in sites}
        self.has_tma = bool(kinds & {st.TmaLoad, st.TmaStore})
        self.threads = threads = launch.cluster * launch.block
        self.copies = threads
        self.stores = self.copies + (threads if kinds & {st.CpAsync, st.CpAsyncArrive} else 0)
        self.tensor_cores = self.stores + (threads if st.TmaStore in kinds else 0)
        self.mbarriers = self.tensor_cores + threads // WARPGROUP + 1
        self.previous_kernel = self.mbarriers + launch.cluster * mbarriers
        self.unobservable = self.previous_kernel + 1
        """The agent of TMA's writes to global memory, whose end no statement waits for."""
        self.zero: Clock = np.zeros((PROXY + 1, self.unobservable + 1), np.int32)

    def tick(self) -> int:
        self.now += 1
        return self.now

    def start_turn(self, cluster: int) -> None:
        self.starts.append(self.tick())
        self._turns.append(cluster)

    def event(self, agents: int | Array, time: int, strongest: int = PROXY) -> Clock:
        """A clock that knows only of what `agents` did up to `time`, in the planes up to `strongest`."""
        clock = self.zero.copy()
        clock[: strongest + 1, agents] = time
        return clock

    def describe(self, site: Site, agent: int, time: int) -> str:
        first_block = self._turns[bisect_right(self.starts, time) - 1] * self.launch.cluster
        if agent >= self.tensor_cores:
            return f"{site} ({'cluster of ' if self.launch.cluster > 1 else ''}block {first_block})"
        rank, thread = divmod(agent % self.threads, self.launch.block)
        return f"{site} (thread {thread} of block {first_block + rank})"


class Knowledge:
    """The clock of every thread in one block."""

    def __init__(self, timeline: Timeline, first: int, threads: int) -> None:
        self.timeline = timeline
        self.first = first
        """The number of the agent that is the block's thread 0."""
        self._clocks: list[tuple[int, Clock]] = [(threads, timeline.zero)]
        self._fenced: Array | None = None
        """The time at which each thread last ran a proxy fence."""

    def common(self, threads: int) -> Clock:
        """The clock of what every one of `threads` knows."""
        if threads & (threads - 1) == 0:
            return self.release(threads)
        return reduce(np.minimum, [clock for sharers, clock in self._clocks if sharers & threads])

    def release(self, threads: int) -> Clock:
        """The clock of what any of `threads` knows, with all that they have done themselves."""
        clocks = [clock for sharers, clock in self._clocks if sharers & threads]
        result = reduce(np.maximum, clocks) if len(clocks) > 1 else clocks[0].copy()
        own = result[:, self.first :]
        which = members(threads) if threads & (threads - 1) else threads.bit_length() - 1
        own[ORDER][which] = own[VISIBLE][which] = self.timeline.now
        if self._fenced is not None:
            own[FENCED][which] = self._fenced[which]
            own[PROXY][which] = np.maximum(own[PROXY][which], self._fenced[which])
        return result

    def acquire(self, threads: int, news: Clock) -> None:
        learners = [(s & threads, np.maximum(clock, news)) for s, clock in self._clocks if s & threads]
        self._clocks = self._without(threads) + learners

    def replace(self, threads: int, clock: Clock) -> None:
        """Gives `threads` a new clock, which must already include their own `release`."""
        self._clocks = [*self._without(threads), (threads, clock)]

    def fence_proxy(self, threads: int) -> None:
        if self._fenced is None:
            self._fenced = np.zeros(self.timeline.launch.block, np.int32)
        self._fenced[members(threads)] = self.timeline.now
        planes = [ORDER, FENCED, VISIBLE, VISIBLE]
        fencers = [(s & threads, clock[planes]) for s, clock in self._clocks if s & threads]
        self._clocks = self._without(threads) + fencers

    def lookup(self, plane: int, threads: Array, agents: Array) -> Array:
        """For each pair of a thread and an agent, the time up to which the thread knows of the agent."""
        row = np.zeros(self.timeline.launch.block, np.intp)
        for number, (sharers, _) in enumerate(self._clocks):
            row[members(sharers)] = number
        table = np.stack([clock[plane] for _, clock in self._clocks])
        return np.where(agents == threads + self.first, self.timeline.now, table[row[threads], agents])

    def _without(self, threads: int) -> list[tuple[int, Clock]]:
        return [(sharers & ~threads, clock) for sharers, clock in self._clocks if sharers & ~threads]
