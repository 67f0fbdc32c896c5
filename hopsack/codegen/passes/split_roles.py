"""Moves the filling of each warp-specialised ring to warps of its own, and deals out alternated loops.

    for k:                       producer:  for k: fill ring
      fill ring           =>     consumer:  for k: wait ring; mma; release ring
      wait ring; ...

A wait names only the parity of a slot's phase, so it must not begin before the phase ahead of it
has ended. Warpgroups that alternate therefore take turns on each ring.
"""

from __future__ import annotations

from dataclasses import replace

from hopsack.codegen.queries import fills, only_issues, reads_peers, ways_of
from hopsack.ir.errors import ScheduleError
from hopsack.ir.index import ONE, Condition
from hopsack.ir.target import MAX_THREADS
from hopsack.ir.tile import statements as t


def split_roles(kernel: t.TileKernel) -> t.TileKernel:
    (whole,) = kernel.roles
    rings = [ring for ring in kernel.rings if ring.specialized]

    def keeping(body: t.Body, own: t.Ring | None) -> t.Body:
        return t.without(body, lambda s: isinstance(s, t.Fill) and s.ring.specialized and s.ring is not own)

    ways = ways_of(kernel)
    body = keeping(whole.body, None)
    roles = [replace(whole, body=_alternate(kernel, body) if ways > 1 else body, ways=ways)]
    producers = [keeping(t.only(whole.body, fills(ring)), ring) for ring in rings]
    # Producers that only issue TMA loads come last, where they can share a warpgroup.
    for ring, body in sorted(zip(rings, producers, strict=True), key=lambda pair: only_issues(pair[1])):
        name = f"producer of {', '.join(buffer.name for buffer in ring.buffers)}"
        roles.append(t.Role(name, roles[-1].end, t.computes(body)[0].tile.threads, body))
    threads = roles[-1].end
    if threads > MAX_THREADS:
        counts = ", ".join(f"{role.threads * role.ways} for the {role.name}" for role in roles)
        raise ScheduleError(
            f"{kernel.name} needs {threads:,} threads ({counts}); a block has {MAX_THREADS:,}.",
            kernel.location,
        )
    return replace(kernel, roles=tuple(roles))


def _waits(statement: t.Statement, ring: t.Ring | None = None) -> bool:
    """Whether `statement` waits on a warp-specialised ring: on `ring`, if one is given."""
    if not isinstance(statement, t.RingStep):
        return False
    return statement.action == "wait" and statement.ring.specialized and ring in (None, statement.ring)


def _alternate(kernel: t.TileKernel, body: t.Body) -> t.Body:
    """Gives each iteration of an alternated loop to one set of warpgroups; the others skip its slots."""

    def deal(statement: t.Statement) -> t.Body:
        if not isinstance(statement, t.Loop) or statement.ways == 1:
            return (statement,)
        inside = statement.body
        conditions: tuple[Condition, ...] = ()
        if len(inside) == 1 and isinstance(guard := inside[0], t.Guard):
            inside, conditions = guard.body, guard.conditions
        skips = t.rewrite(t.only(inside, _waits), _skip)
        for ring in dict.fromkeys(s.ring for s in t.walk(skips) if isinstance(s, t.RingStep)):
            inside = _in_turn(inside, ring)
        return (replace(statement, body=t.guarded(conditions, (t.Turn(inside, statement.symbol, skips),))),)

    body = t.rewrite(body, deal)
    outside = t.without(body, lambda s: isinstance(s, t.Turn))
    if t.only(outside, _waits) or any(isinstance(buffer, t.Global) for buffer in t.buffers_written(outside)):
        raise ScheduleError(
            "Outputs and warp-specialised rings must lie inside the loop that alternates.", kernel.location
        )
    if reads_peers(kernel):
        raise ScheduleError("Warpgroups that alternate cannot also reduce across a cluster.", kernel.location)
    return body


def _skip(statement: t.Statement) -> t.Body:
    """Turns waits into skips, and a loop of equal skips into one."""
    if isinstance(statement, t.RingStep):
        return (t.RingStep(statement.ring, "skip", ONE),)
    if isinstance(statement, t.Loop):
        steps = [s for s in statement.body if isinstance(s, t.RingStep)]
        is_even = all(statement.symbol.name not in step.count.symbols for step in steps)
        if is_even and len(steps) == len(statement.body):
            return tuple(replace(step, count=step.count * statement.extent) for step in steps)
    return (statement,)


def _in_turn(body: t.Body, ring: t.Ring) -> t.Body:
    """Brackets the waits on `ring` as tightly as can be done outside all control flow."""
    waiting = [at for at, s in enumerate(body) if t.only((s,), lambda inner: _waits(inner, ring))]
    first, end = waiting[0], waiting[-1] + 1
    if len(waiting) == 1 and isinstance(inner := body[first], t.Produce):
        return (*body[:first], replace(inner, body=_in_turn(inner.body, ring)), *body[end:])
    return (
        *body[:first],
        t.RingStep(ring, "take_turn"),
        *body[first:end],
        t.RingStep(ring, "pass_turn"),
        *body[end:],
    )
