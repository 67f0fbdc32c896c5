"""Happens-before among all the clusters of several ranks.

A flag can order any cluster after any other, so a clock needs times for other clusters' threads too. Each
signal follows a barrier, so one time for each warp is as exact as one for each thread:

    a cluster's own agents | whether each rank has started | each warp of each cluster of each rank

Kernels with flags have no async proxy. So here the plane `PROXY` holds what an alias fence has followed.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hopsack.ir.kernel import statements as st
from hopsack.ir.launch import Launch
from hopsack.ir.target import WARP
from hopsack.runtime.simulator.bitsets import Array
from hopsack.runtime.simulator.clocks import ORDER, Clock, Timeline
from hopsack.runtime.simulator.reports import Site


class WorldTimeline(Timeline):
    """Keeps the time of a launch on every rank. Clusters are numbered through all the ranks."""

    def __init__(self, launch: Launch, sites: Sequence[Site], ranks: int, blocks: int) -> None:
        super().__init__(launch, sites, 0)
        self.clusters = blocks // launch.cluster
        """How many clusters each rank has."""
        self.is_multimem = np.array([st.is_multimem(site.statement) for site in sites], bool)
        """For each site, whether it reaches memory by its multicast address."""
        block, thread = np.divmod(np.arange(self.threads), launch.block)
        self._warp_of = block * -(-launch.block // WARP) + thread // WARP
        self._first_lanes = np.flatnonzero(thread % WARP == 0)
        self.started = self.zero.shape[1]
        """The column of rank 0. Those of the other ranks follow."""
        self._warps = self.started + ranks
        columns = self._warps + ranks * self.clusters * len(self._first_lanes)
        self.zero = np.zeros((len(self.zero), columns), self.zero.dtype)
        self._history = np.zeros((2, 0), np.int64)

    @property
    def running(self) -> int:
        """The cluster whose turn it is."""
        return self._turns[-1]

    def start_turn(self, cluster: int) -> None:
        super().start_turn(cluster)
        self._history = np.append(self._history, [[self.now], [cluster]], axis=1)

    def rank_at(self, time: int) -> int:
        return int(self._clusters_at(np.array(time))) // self.clusters

    def warp_columns(self, clusters: int | Array, threads: int | Array) -> Array:
        """Where other clusters keep the times of these clusters' threads."""
        return np.asarray(self._warps + clusters * len(self._first_lanes) + self._warp_of[threads])

    def columns(self, threads: Array, times: Array) -> Array:
        """Where the running cluster keeps the times of the threads that did something at `times`."""
        clusters = self._clusters_at(times)
        return np.where(clusters == self.running, threads, self.warp_columns(clusters, threads))

    def sent(self, clock: Clock, cluster: int) -> Clock:
        """A clock of this cluster, in the form that any other can take in."""
        result, own = clock.copy(), self.warp_columns(cluster, self._first_lanes)
        by_warp = np.minimum.reduceat(clock[:, : self.threads], self._first_lanes, axis=1)
        result[:, own] = np.maximum(result[:, own], by_warp)
        result[:, : self.started] = 0
        result[ORDER, self.started + cluster // self.clusters] = 1
        return result

    def received(self, clock: Clock, cluster: int) -> Clock:
        """The reverse of `sent`. What a cluster hears of its own warps holds for each of their threads."""
        result = clock.copy()
        result[:, : self.threads] = clock[:, self.warp_columns(cluster, np.arange(self.threads))]
        return result

    def describe(self, site: Site, agent: int, time: int) -> str:
        rank, cluster = divmod(int(self._clusters_at(np.array(time))), self.clusters)
        block, thread = divmod(agent, self.launch.block)
        return f"{site} (thread {thread} of block {cluster * self.launch.cluster + block} of rank {rank})"

    def _clusters_at(self, times: Array) -> Array:
        starts, clusters = self._history
        return np.asarray(clusters[np.searchsorted(starts, times, "right") - 1])
