"""Barriers over a warp, over part of a role, over a role, and over a role in every block of the cluster.

Staggered warpgroups also take their turns at barriers. Each has one of the last hardware barriers, at which
it waits while the one before it only arrives.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from hopsack.codegen.distribute.rings import Cursor
from hopsack.codegen.distribute.scope import Scope
from hopsack.codegen.queries import stagger_of
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import Shared
from hopsack.ir.target import NAMED_BARRIERS, WARP
from hopsack.ir.tile import statements as t
from hopsack.ir.tile.shared_memory import RENDEZVOUS_MBARRIERS


def spans_cluster(statement: t.Statement) -> bool:
    if isinstance(statement, t.Combine):
        return any(digit.unit == "rank" for digit in statement.across)
    return isinstance(statement, t.Sync) and statement.threads is None


def name_barriers(kernel: t.TileKernel) -> dict[tuple[t.Role, int], int]:
    """The first hardware barrier for each size of team in each role. 0 is the whole block's."""
    wanted = [(role, role.threads) for role in kernel.roles]
    wanted += [
        (r, s.threads) for r in kernel.roles for s in t.walk(r.body) if isinstance(s, t.Sync) and s.threads
    ]
    stagger = stagger_of(kernel.body)
    names, free, end = {}, 1, NAMED_BARRIERS - (stagger.digit.extent if stagger else 0)
    for role, team in dict.fromkeys(wanted):
        count = role.threads * role.ways // team
        if team > WARP and free + count <= end:
            names[role, team], free = free, free + count
    return names


class Barriers:
    """Writes one role's barriers.

    The cluster's own barrier would wait for other roles too, so a kernel that has several uses the two
    mbarriers of `rendezvous` instead.
    """

    def __init__(self, scope: Scope, names: dict[tuple[t.Role, int], int], rendezvous: Shared | None) -> None:
        self.scope, self.names, self.rendezvous = scope, names, rendezvous
        uses = rendezvous and any(map(spans_cluster, t.walk(scope.role.body)))
        self.cursor = Cursor(scope, "rendezvous", RENDEZVOUS_MBARRIERS, 0) if uses else None
        self.stagger = stagger_of(scope.role.body)

    @contextmanager
    def taking_turns(self) -> Iterator[None]:
        """Stands around a role. The last warpgroup passes the first turn, and the first takes the last."""
        if self.stagger is None:
            yield
            return
        own = self.scope.here(self.stagger.digit.symbol)
        with self.scope.when([own >= self.stagger.digit.extent - 1]):
            self.turn("pass")
        yield
        with self.scope.when([own < 1]):
            self.turn("take")

    def turn(self, action: Literal["take", "pass"]) -> None:
        assert self.stagger
        scope, ways = self.scope, self.stagger.digit.extent
        own, threads = scope.here(self.stagger.digit.symbol), 2 * scope.role.threads // ways
        name = scope.indices.value(NAMED_BARRIERS - ways + (own if action == "take" else (own + 1) % ways))
        scope.builder.add(st.Barrier(name, threads) if action == "take" else st.BarrierArrive(name, threads))

    def sync(self, team: int | None = None) -> None:
        """A barrier within each run of `team` threads, or over the role if hardware barriers have run out."""
        scope, role = self.scope, self.scope.role
        team = team or role.threads
        if team == WARP:
            scope.builder.add(st.WarpBarrier())
            return
        team = team if (role, team) in self.names else role.threads
        which = scope.way * (role.threads // team) + scope.thread // team
        scope.builder.barrier(scope.indices.value(which + self.names[role, team]), team)

    def sync_cluster(self) -> None:
        scope, builder = self.scope, self.scope.builder
        builder.end_peer_loads()
        # A release of shared memory alone is quicker, and enough unless the kernel loads what it stores.
        updated = set(t.buffers_read(scope.kernel.body)) & set(t.buffers_written(scope.kernel.body))
        own_shared = not any(isinstance(buffer, t.Global) for buffer in updated)
        if self.cursor is None:
            builder.add(st.ClusterArrive(own_shared=own_shared))
            builder.add(st.ClusterWait())
            return
        # Two barriers in turn, since a quick block may arrive again before a slow one has been counted.
        assert self.rendezvous and self.cursor.phase
        barrier = st.Mbarrier(self.rendezvous, self.cursor.slot)
        self.sync()
        with scope.when([scope.thread < scope.kernel.cluster]):
            peer = scope.indices.value(scope.thread)
            builder.add(st.MbarrierArrive(barrier, rank=peer, cluster_scope=True, own_shared=own_shared))
        builder.add(st.MbarrierWait(barrier, self.cursor.phase, cluster_scope=True))
        self.cursor.advance()
