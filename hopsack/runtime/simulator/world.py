"""The state that the ranks of a launch share: their shards, their flags, and their visits to each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from hopsack.runtime.simulator.bitsets import Array
from hopsack.runtime.simulator.clocks import ORDER, Clock
from hopsack.runtime.simulator.memory import GlobalArray
from hopsack.runtime.simulator.reports import Fault
from hopsack.runtime.simulator.shadow import Access
from hopsack.runtime.simulator.world_clocks import WorldTimeline

if TYPE_CHECKING:
    from hopsack.runtime.simulator.flags import Flag, FlagName

_OPTION = "If barriers outside the kernel see to that, give the ParallelArray between_barriers=True."


class World:
    """A peer's shard belongs to its earlier work until its kernel starts, and to its later work from the end.

    So a visit must lie between two edges with that rank, unless `parallel`, which has the name of each
    parallel array, says that barriers stand around the launch.
    """

    def __init__(
        self,
        timeline: WorldTimeline,
        memories: Sequence[Mapping[str, GlobalArray]],
        parallel: Mapping[str, bool],
        flag_count: int,
    ) -> None:
        self.timeline, self.size, self.flag_count = timeline, len(memories), flag_count
        self._memories, self._between_barriers = memories, parallel
        self.flags: dict[FlagName, Flag] = {}
        self._visits = np.zeros((self.size, 3, timeline.zero.shape[1]), np.int32)
        """For each rank, the time, site and thread of the last visit by each warp of another."""

    def check_rank(self, rank: int) -> None:
        if not 0 <= rank < self.size:
            raise Fault(f"There is no rank {rank}; the ranks are 0 to {self.size - 1}.")

    def visit(self, array: str, rank: int, access: Access) -> GlobalArray:
        """The shard of this rank, which the running cluster is about to access."""
        self.check_rank(rank)
        timeline, shard = self.timeline, self._memories[rank][array]
        if rank == timeline.running // timeline.clusters or self._between_barriers[array]:
            return shard
        assert access.issuers
        (knowledge, threads), agents = access.issuers, np.asarray(access.agents)
        started = np.full(len(threads), timeline.started + rank)
        if not access.clock[ORDER, started[0]] and not knowledge.lookup(ORDER, threads, started).all():
            raise Fault(
                f"Access to {shard.name}, which may not have started this launch, and so may still be using "
                f"its shard. A sync or a wait of hs.world must come first. {_OPTION}"
            )
        warps: Array = timeline.warp_columns(timeline.running, agents)
        times, sites, visitors = self._visits[rank]
        times[warps], sites[warps], visitors[warps] = access.time, access.site.number, agents
        return shard

    def check_exit(self, rank: int, known: Clock) -> None:
        """Checks that a rank, whose threads together know `known`, has heard the end of every visit."""
        if (unheard := self._visits[rank, 0] > known[ORDER]).any():
            time, number, agent = self._visits[rank, :, unheard.argmax()].tolist()
            site = self.timeline.sites[number]
            raise Fault(
                f"Rank {rank} may have ended this launch, and gone on to use its shard, before "
                f"{self.timeline.describe(site, agent, time)} reaches it. A sync of hs.world, or a "
                f"signal that rank {rank} waits for, must come after. {_OPTION}",
                site,
            )
