"""Questions about tile IR that several passes ask, and on whose answers they must agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

from hopsack.ir.tile import statements as t


def is_async_load(statement: t.Statement) -> bool:
    """Whether `statement` is a copy whose data has landed only once an mbarrier says so."""
    instruction = statement.instruction if isinstance(statement, t.Compute) else None
    return instruction is not None and instruction.completion == "mbarrier"


def tma_stores(body: t.Body) -> list[t.Transfer]:
    return [s for s in t.walk(body) if isinstance(s, t.Transfer) and not s.instruction.is_load]


def with_blanks(body: t.Body) -> list[t.Transfer]:
    """The TMA loads in `body` whose tiles the threads of their role may have to overwrite in part."""
    return [s for s in t.walk(body) if isinstance(s, t.Transfer) and s.blanks]


def stored_by_tma(body: t.Body) -> set[t.Buffer]:
    return set(t.buffers_read(tma_stores(body)))


def buffers_changed(body: Sequence[t.Statement]) -> set[t.Buffer]:
    """The buffers that `body` writes, sets to a number or combines across threads."""
    return {*t.buffers_written(body), *(s.buffer for s in t.walk(body) if isinstance(s, t.Init | t.Combine))}


def stagger_of(body: t.Body) -> t.Stagger | None:
    """How the products in `body` are staggered, if any is. A kernel has only one way."""
    return next((s.stagger for s in t.walk(body) if isinstance(s, t.Mma) and s.stagger), None)


def fills(ring: t.Ring) -> Callable[[t.Statement], bool]:
    """A test of whether a statement is a `Fill` of `ring`."""
    return lambda statement: isinstance(statement, t.Fill) and statement.ring is ring


def only_issues(body: t.Body) -> bool:
    """Whether `body` only issues TMA copies, so that one thread can run all of it."""
    return all(isinstance(statement, t.Transfer) for statement in t.computes(body))


def groups_in_use(body: t.Body, ring: t.Ring) -> int:
    """How many wgmma groups are sure to be issued between waiting for a slot and releasing it."""

    def count(statements: t.Body) -> int:
        inner = sum(count(s.body) for s in statements if isinstance(s, t.Produce))
        return inner + sum(isinstance(s, t.MmaGroup) for s in statements)

    for statements in (body, *(inner for s in t.walk(body) for inner in t.bodies(s))):
        steps = {
            s.action: at for at, s in enumerate(statements) if isinstance(s, t.RingStep) and s.ring is ring
        }
        if "release" in steps:
            return count(statements[steps["wait"] : steps["release"]])
    return 0


def ways_of(kernel: t.TileKernel) -> int:
    """How many sets of warpgroups take turns, before the roles are split or after."""
    return max([kernel.roles[0].ways, *(s.ways for s in t.walk(kernel.body) if isinstance(s, t.Loop))])


def reads_peers(kernel: t.TileKernel) -> bool:
    """Whether a block reads the shared memory of others in its cluster."""
    spread = any(isinstance(tile, t.SharedTile) and tile.spread_over for tile in kernel.shared)
    combines = (s for s in t.walk(kernel.body) if isinstance(s, t.Combine))
    return spread or any(digit.unit == "rank" for s in combines for digit in s.across)


def handed_over(kernel: t.TileKernel) -> list[t.Buffer]:
    """The buffers that the producers of warp-specialised rings write."""
    return t.buffers_written(s for s in t.walk(kernel.body) if isinstance(s, t.Fill) and s.ring.specialized)


def shared_elements(kernel: t.TileKernel, tile: t.Buffer) -> int:
    """How many elements of shared memory `tile` takes, with all its slots and copies.

    Warpgroups that take turns each have a copy, unless a producer fills the tile for them.
    """
    assert isinstance(tile, t.SharedTile)
    ring = kernel.ring_of(tile)
    copies = prod(digit.extent for digit in tile.private_to) * (
        1 if tile in handed_over(kernel) else ways_of(kernel)
    )
    return kernel.shared[tile].size * copies * (ring.stages if ring else 1)
