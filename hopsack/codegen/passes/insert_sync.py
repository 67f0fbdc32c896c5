"""Inserts the barriers, fences and wgmma waits that each role's own accesses need.

    for k:                        for k:
      produce a_s                   wait for wgmma; sync       # the last iteration still reads a_s
      mma a_s              =>       produce a_s; fence; sync
    c = acc                         wgmma group: mma a_s
                                  wait for wgmma
                                  c = acc

Each is put as late as it can be, and a barrier spans only the threads that share the tile. A ring
that is filled orders its own tiles, so those need only two things here, both before a release: a
wait for the wgmmas that read the slot, and a proxy fence if threads read what TMA will overwrite.
docs/simulator.md has the table of all pairs of accesses.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby
from operator import or_

from hopsack.codegen.queries import fills, groups_in_use, is_async_load, shared_elements, stored_by_tma
from hopsack.ir.target import WARP
from hopsack.ir.tile import statements as t


@dataclass(frozen=True)
class _Pending:
    """The accesses, at one point of a role's program, that nothing has yet ordered before later ones."""

    written: frozenset[t.Buffer] = frozenset()
    """The shared tiles that were written since the last barrier over their threads."""
    read: frozenset[t.Buffer] = frozenset()
    """The shared tiles that were read since that barrier."""
    in_flight: frozenset[t.Buffer] = frozenset()
    """The accumulators and operands of wgmmas that may not have finished."""
    unfenced: frozenset[t.Buffer] = frozenset()
    """Tiles that TMA will fill again, and that threads have read since the last proxy fence."""

    def __or__(self, other: _Pending) -> _Pending:
        return _Pending(
            self.written | other.written,
            self.read | other.read,
            self.in_flight | other.in_flight,
            self.unfenced | other.unfenced,
        )


def insert_sync(kernel: t.TileKernel) -> t.TileKernel:
    asynchronous = t.buffers_read(s for s in t.computes(kernel.body) if isinstance(s, t.Mma | t.Transfer))
    writers = {write.buffer: s for s in t.computes(kernel.body) for write in s.writes}

    def needs_fence(buffer: t.Buffer, *, after_landing: bool) -> bool:
        writer = writers.get(buffer)
        if not (isinstance(buffer, t.SharedTile) and buffer in asynchronous and isinstance(writer, t.Map)):
            return False
        return after_landing == is_async_load(writer)

    def fence(s: t.Statement) -> t.Body:
        match s:
            case t.Produce(buffers=tiles) if any(needs_fence(b, after_landing=False) for b in tiles):
                return s, t.ProxyFence()
            case t.RingStep(ring, "wait") if any(needs_fence(b, after_landing=True) for b in ring.buffers):
                return s, t.ProxyFence()
            case _:
                return (s,)

    roles = []
    for role in kernel.roles:
        body, _ = _Hazards(kernel, role).body(t.rewrite(_group_mmas(role.body), fence), _Pending())
        roles.append(replace(role, body=_merge_fences(body)))
    return replace(kernel, roles=tuple(roles))


def _merge_fences(body: t.Body) -> t.Body:
    """One fence serves tiles that are written one right after another."""
    result: list[t.Statement] = []
    for s in body:
        if isinstance(s, t.ProxyFence) and len(result) > 1 and isinstance(result[-2], t.ProxyFence):
            quiet = t.Produce | t.Loop | t.Guard | t.Map
            if all(isinstance(between, quiet) for between in t.walk(result[-1:])):
                del result[-2]
        result.append(t.map_bodies(s, _merge_fences))
    return tuple(result)


def _group_mmas(body: t.Body) -> t.Body:
    def is_mma(s: t.Statement) -> bool:
        if isinstance(s, t.Loop):
            return s.unrolled and not s.extent.terms and all(map(is_mma, s.body))
        return isinstance(s, t.Mma)

    result: list[t.Statement] = []
    for grouped, run in groupby(body, is_mma):
        if grouped:
            result.append(t.MmaGroup(tuple(run)))
        else:
            result += (t.map_bodies(s, _group_mmas) for s in run)
    return tuple(result)


def _refilled_by_tma(kernel: t.TileKernel) -> frozenset[t.Buffer]:
    """The tiles in which TMA may overwrite a slot. No other tile ever lay in their memory before them."""

    def most_fills(body: t.Body, ring: t.Ring) -> int:
        return sum(
            fills(ring)(s) + most_fills(inner, ring) * (s.extent.hi if isinstance(s, t.Loop) else 1)
            for s in body
            for inner in t.bodies(s)
        )

    loaded = t.buffers_written(s for s in t.computes(kernel.body) if isinstance(s, t.Transfer))
    lapped = [ring for ring in kernel.rings if most_fills(kernel.body, ring) > ring.stages]
    return frozenset(tile for ring in lapped for tile in ring.buffers if tile in loaded)


class _Hazards:
    def __init__(self, kernel: t.TileKernel, role: t.Role) -> None:
        self.role = role
        stored = stored_by_tma(kernel.body)
        self.filled = {b for ring in kernel.rings if stored.isdisjoint(ring.buffers) for b in ring.buffers}
        self.refilled = _refilled_by_tma(kernel)
        self.accumulators = t.buffers_written(s for s in t.computes(role.body) if isinstance(s, t.Mma))
        spans = {
            b: (at, at + shared_elements(kernel, b) * b.dtype.itemsize) for b, at in kernel.addresses.items()
        }
        self.overlaps = {
            b: frozenset(other for other, (lo, hi) in spans.items() if lo < stop and start < hi)
            for b, (start, stop) in spans.items()
        }
        self.teams = {buffer: self._team(buffer) for buffer in spans}

    def _team(self, tile: t.Buffer) -> int | None:
        """How many neighbouring threads share one copy of a tile; None if the cluster does."""
        assert isinstance(tile, t.SharedTile)
        if tile.spread_over:
            return None
        team = self.role.threads
        for digit in sorted(tile.private_to, key=lambda digit: -digit.stride):
            if (
                digit.span == team
                and len(self.overlaps[tile]) == 1
                and not (digit.stride % WARP and WARP % digit.stride)
            ):
                team = digit.stride
        return max(team, WARP)

    def body(self, body: t.Body, pending: _Pending) -> tuple[t.Body, _Pending]:
        result: list[t.Statement] = []
        for statement in body:
            for needed in self._needs(statement, pending, result):
                result.append(needed)
                pending = self._after(needed, pending)
            if isinstance(statement, t.Block) and not isinstance(statement, t.MmaGroup):
                statement, pending = self._block(statement, pending)
            else:
                pending = self._after(statement, pending)
            result.append(statement)
        return tuple(result), pending

    def _block(self, block: t.Block, pending: _Pending) -> tuple[t.Statement, _Pending]:
        """Synchronises each body of `block`. What any path through it leaves pending is pending after it."""
        runs_a_body = isinstance(block, t.Produce | t.Fill | t.Ahead | t.Turn)
        ends = [] if runs_a_body or (isinstance(block, t.Loop) and block.extent.lo > 0) else [pending]

        def synchronise(body: t.Body) -> t.Body:
            body, after = self.body(body, pending)
            # Once more, if one iteration leaves anything new for the next.
            if isinstance(block, t.Loop) and pending | after != pending:
                body, after = self.body(body, pending | after)
            ends.append(after)
            return body

        return t.map_bodies(block, synchronise), reduce(or_, ends)

    def _needs(
        self, statement: t.Statement, pending: _Pending, before: list[t.Statement]
    ) -> list[t.Statement]:
        """The fences, waits and barriers that must stand between `before` and `statement`."""
        if isinstance(statement, t.RingStep):
            # The arrival that releases a slot can overtake a load whose value nothing has used yet.
            fences = statement.action == "release" and not pending.unfenced.isdisjoint(statement.ring.buffers)
            return [t.ProxyFence()] * fences + self._waits_before(statement, pending, before)
        inside = list(t.walk([statement]))
        plain = [s for s in inside if isinstance(s, t.Compute) and not isinstance(s, t.Mma)]
        touched = {*t.buffers_read(plain), *(s.buffer for s in inside if isinstance(s, t.Init | t.Combine))}
        touched = {b for b in touched if isinstance(b, t.Registers)}
        touched |= {b for b in getattr(statement, "buffers", ()) if isinstance(b, t.Registers)}
        conflicts = set(t.buffers_read([statement])) & pending.written
        if isinstance(statement, t.Compute):
            for buffer in t.buffers_written([statement]):
                if isinstance(buffer, t.SharedTile) and buffer not in self.filled:
                    conflicts |= self.overlaps[buffer] & pending.read
                    touched |= self.overlaps[buffer]
        needed: list[t.Statement] = [self._wait(pending)] if touched & pending.in_flight else []
        if conflicts:
            teams = {self.teams[buffer] for buffer in conflicts}
            needed.append(
                t.Sync(None if None in teams else teams.pop() if len(teams) == 1 else self.role.threads)
            )
        return needed

    def _waits_before(
        self, step: t.RingStep, pending: _Pending, before: list[t.Statement]
    ) -> list[t.Statement]:
        if step.action not in ("release", "drain") or pending.in_flight.isdisjoint(step.ring.buffers):
            return []
        newer = (
            step.ring.in_flight * groups_in_use((*before, step), step.ring) if step.action == "release" else 0
        )
        if not newer:
            return [self._wait(pending)]
        return [] if isinstance(before[-1], t.MmaWait) else [t.MmaWait(newer)]

    def _wait(self, pending: _Pending) -> t.MmaWait:
        return t.MmaWait(
            0, tuple(b for b in self.accumulators if b in pending.in_flight and isinstance(b, t.Registers))
        )

    def _after(self, statement: t.Statement, pending: _Pending) -> _Pending:
        """What is pending once `statement` has run."""
        match statement:
            case t.Sync(threads):
                ordered = {
                    b for b, team in self.teams.items() if threads is None or (team and threads % team == 0)
                }
                return replace(
                    pending,
                    written=pending.written - ordered,
                    read=pending.read - (ordered - pending.in_flight),
                )
            case t.ProxyFence():
                return replace(pending, unfenced=frozenset())
            case t.MmaWait(0):
                return replace(pending, in_flight=frozenset())
            case t.RingStep(ring, "reuse"):  # only the thread that waited knows that TMA is done
                return pending | _Pending(read=frozenset(ring.buffers))
            case _:
                return pending | self._accesses(statement)

    def _accesses(self, statement: t.Statement) -> _Pending:
        read, written = frozenset(t.buffers_read([statement])), frozenset(t.buffers_written([statement]))
        return _Pending(
            (written & self.teams.keys()) - self.filled,
            frozenset() if isinstance(statement, t.Transfer) else read & frozenset(self.teams),
            read | written if isinstance(statement, t.MmaGroup) else frozenset(),
            read & self.refilled if isinstance(statement, t.Map | t.Reduce) else frozenset(),
        )
