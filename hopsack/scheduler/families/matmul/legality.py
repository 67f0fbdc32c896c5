"""The rules that a geometry must obey, each with the objection that a user reads if pins break it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import TypeAlias

import numpy as np

from hopsack.ir.instructions import WGMMA
from hopsack.ir.target import (
    PORTABLE_CLUSTER,
    TMA_SHARED_ALIGNMENT,
    VECTOR_BYTES,
    WARPGROUP,
    starting_registers,
)
from hopsack.scheduler.families.common.arrays import SEAM_BYTES
from hopsack.scheduler.families.matmul.table import Column, Geometries, for_each
from hopsack.scheduler.families.matmul.traits import SIDES, Side

Rule: TypeAlias = tuple[Column, str | Callable[[int], str]]
"""Which rows break a rule, and the objection, or a function that words it for one row."""

PROMOTION_DEPTH = 128
"""The most of K over which the tensor cores sum fp8 products before those are added in float32."""
MOST_ACCUMULATORS = 208
"""The most sums that a thread holds, which leaves it some registers for addresses and counters."""
_ACCUMULATOR_LIMITS = {1: MOST_ACCUMULATORS, 2: MOST_ACCUMULATORS, 3: 96, 4: 64}
"""For each number of consumer warpgroups, what their share of the registers leaves for sums."""
_SPILLING_COLUMNS = 240
"""ptxas spills if fp8 products of this width are promoted."""
_ARITHMETIC_REGISTERS = 16
"""What an epilogue needs besides the sums if it computes, or stores more than one result."""
_ADDRESS_REGISTERS = 48
"""What the sums must leave free if threads, and not TMA, access global memory."""
_STAGING_REGISTERS = 80
"""What an epilogue needs that passes its results through shared memory to plain stores."""
_MOST_MIXED = 16
"""The most results of an epilogue that mixes columns for one thread, which loads all their inputs at once."""


def is_legal(g: Geometries) -> Column:
    return _obeys(_rules(g))


def may_spill(g: Geometries) -> Column:
    """Whether a legal geometry leaves so few registers that the scheduler takes it only if it is pinned."""
    traits, spare = g.traits, _room_for_sums(g) - g.accumulators
    hoisted = (g.epilogue_load == "direct") * (len(traits.matrices) > 1) * sum(traits.matrices) // 4
    is_plain = (g.store != "tma") & (g.split_k == 1)
    needs = (
        hoisted * g.accumulators,  # ptxas starts the loads of all pieces at once
        traits.has_long_epilogue * is_plain * np.where(g.store == "staged", 2, 4) * _ARITHMETIC_REGISTERS,
        bool(traits.part) * (g.share[0] > 2 * WGMMA.m) * _ARITHMETIC_REGISTERS,  # totals for many rows
        (g.in_cluster & bool(traits.extras)) * 2 * _ARITHMETIC_REGISTERS,
        any(x.scales and x.in_registers for x in traits.operands) * _ARITHMETIC_REGISTERS,
        # A tile that lies across blocks with different scales selects one for each column.
        bool(traits.block) * ((g.columns & (g.columns - 1)) > 0) * 2 * _ARITHMETIC_REGISTERS,
        traits.promotes * (g.columns == _SPILLING_COLUMNS) * MOST_ACCUMULATORS,
    )
    return (spare < sum(needs)) | g.is_crowded(g.piece)


def can_share(g: Geometries) -> Column:
    """Whether geometries that are legal without multicast are so with theirs."""
    return _obeys(chain(_of_sharing(g), _of_mixing(g)))


def objection(g: Geometries) -> str:
    """Why none of these can be carried out.

    Running out of shared memory is the last rule, so a row that breaks only that was otherwise sound, and
    speaks for them all. Otherwise the first row does.
    """
    broken, words = zip(*_rules(g), strict=True)
    first = np.argmax(np.broadcast_arrays(*broken), axis=0)
    at = int(np.argmax(first == len(words) - 1))
    reason: str | Callable[[int], str] = words[first[at]]
    return reason if isinstance(reason, str) else reason(at)


def _obeys(rules: Iterator[Rule]) -> Column:
    return ~np.any(np.broadcast_arrays(*(broken for broken, _ in rules)), axis=0)


def _rules(g: Geometries) -> Iterator[Rule]:
    return chain(_of_tile(g), _of_sharing(g), _of_mixing(g), _of_memory(g))


def _of_tile(g: Geometries) -> Iterator[Rule]:
    traits, columns, room = g.traits, g.share[1], _room_for_sums(g)
    yield (
        g.consumers > max(_ACCUMULATOR_LIMITS),
        f"warpgroups must be at most {max(_ACCUMULATOR_LIMITS)}, or half as many with pingpong",
    )
    yield (
        g.rows % WGMMA.m > 0,
        lambda at: (
            f"the tile's {'N' if g.swap[at] else 'M'} must be a multiple of {WGMMA.m}, unless swap makes it "
            "wgmma's N"
        ),
    )
    yield (
        (g.columns % g.grid[1] > 0) | (for_each(lambda n: WGMMA.takes_n(n, traits.is_integer), columns) == 0),
        lambda at: (
            f"each of {g.warpgroups[at]} warpgroups needs a multiple of "
            f"{WGMMA.n_step(columns[at], traits.is_integer)} of the tile's {'M' if g.swap[at] else 'N'}, "
            f"up to {WGMMA.most_n}"
        ),
    )
    yield (
        g.k * traits.itemsize % WGMMA.k_bytes > 0,
        f"the tile's K must be a multiple of {WGMMA.k_bytes // traits.itemsize}",
    )
    yield columns != (traits.part or columns), "a warpgroup must hold all that the tile folds of a row"
    period = max(operand.period for operand in traits.operands)
    yield g.k % period > 0, f"these packed weights need the tile's K to be a multiple of {period}"
    for group in {scale.k for operand in traits.operands for scale in operand.scales}:
        yield (
            (g.k % group > 0) & (group % g.k > 0),
            f"the tile's K must suit groups of {group} with one scale",
        )
    yield (
        any(operand.has_seams for operand in traits.operands) & (SEAM_BYTES % (g.k * traits.itemsize) > 0),
        f"for TMA to load a concatenation, the tile's K must divide {SEAM_BYTES // traits.itemsize}",
    )
    yield g.k != (traits.block or g.k), f"the tile's K must be the {traits.block} terms that have one scale"
    yield (
        (traits.promotes and not traits.block) & (g.k > PROMOTION_DEPTH),
        f"fp8 sums drift unless they are added in float32 at least every {PROMOTION_DEPTH} of K",
    )
    yield (
        g.accumulators > room,
        lambda at: (
            f"each thread would hold {g.accumulators[at]} sums; {g.consumers[at]} warpgroups have room for "
            f"{room[at]}"
        ),
    )
    yield (
        np.where(g.swap, traits.operand("m").in_registers, traits.operand("n").in_registers),
        lambda at: f"only wgmma's A can pass through registers, so this prologue needs swap={not g.swap[at]}",
    )
    warpgroups, prologue = _warpgroups_of_block(g), traits.has_prologue
    least = WGMMA.least_registers(g.chunk if traits.promotes else columns, a_in_registers=prologue)
    yield (
        least > starting_registers(warpgroups),
        lambda at: (
            f"its wgmma needs {least[at]} registers a thread, but a block of {warpgroups[at]} warpgroups, "
            f"with those that load, starts with {starting_registers(warpgroups[at])}"
        ),
    )


def _warpgroups_of_block(g: Geometries) -> Column:
    """A block's warpgroups: the consumers, one that loads with threads, and one that issues TMA."""
    by_tma = all(operand.by_tma for operand in g.traits.operands)
    issues = g.loads_extras | (g.warp_specialized and by_tma)
    return g.consumers + (g.warp_specialized and not by_tma) + issues


def _room_for_sums(g: Geometries) -> Column:
    """A thread's registers, less those that its epilogue is known to need."""
    computes = (g.traits.operations > 0) | g.in_cluster | (g.of_stored(len) > 1)
    by_threads = ((g.store != "tma") | (g.epilogue_load == "direct")) & ~g.in_cluster
    accessing = np.where(g.store == "staged", _STAGING_REGISTERS, _ADDRESS_REGISTERS)
    spare = np.where(by_threads, accessing, computes * _ARITHMETIC_REGISTERS)
    if not all(operand.by_tma for operand in g.traits.operands):  # the loading warpgroup keeps more
        spare = np.maximum(spare, _ADDRESS_REGISTERS)
    spare = np.where(g.consumers > 2, np.maximum(spare - _ARITHMETIC_REGISTERS, 0) // 2, spare)
    return for_each(lambda consumers: _ACCUMULATOR_LIMITS.get(consumers, 0), g.consumers) - spare


def _of_sharing(g: Geometries) -> Iterator[Rule]:
    yield (
        g.blocks > PORTABLE_CLUSTER,
        lambda at: f"a cluster has at most {PORTABLE_CLUSTER} blocks, not {g.blocks[at]}",
    )
    yield (g.split_k > 1) != (g.split_k_through != ""), "split_k_through goes with a split_k above 1"
    yield (
        g.pingpong & (~g.persistent | (not g.warp_specialized) | g.in_cluster),
        "pingpong needs persistent and warp_specialized, and no split of K across the cluster",
    )
    yield g.is_stream_k & (g.pingpong | ~g.persistent), "stream-K needs persistent, and no pingpong"
    yield g.in_workspace & bool(g.traits.widths), "products that share a launch have no second kernel"
    yield g.in_cluster & (g.store != "direct"), 'a split of K across the cluster needs store="direct"'

    yield (
        any(operand.has_blanks for operand in g.traits.operands) & (g.down * g.across > 1),
        "an operand that is NaN where its index is out of range cannot be multicast. Clip the indices",
    )
    if g.traits.is_grouped:
        yield (
            g.in_workspace | ((g.split_k > 1) & (g.traits.length == "k")),
            "a grouped product can split K only across a cluster, and only if its groups lie along M",
        )

    def cannot_multicast(side: Side, at: int) -> str:
        return (
            f"to be multicast to {g.receivers(side)[at]} blocks, a tile must come by TMA in equal parts of "
            f"whole rows, each a multiple of {TMA_SHARED_ALIGNMENT} bytes"
        )

    for side in SIDES:
        operand, receivers = g.traits.operand(side), g.receivers(side)
        rows = np.gcd(g.lines(side), g.extent(side)) if operand.is_mixed else g.lines(side)
        strip = VECTOR_BYTES if operand.is_mixed or g.smem_swizzle is not None else g.strip(side)
        is_ragged = rows % (receivers * TMA_SHARED_ALIGNMENT // strip) > 0
        yield (receivers > 1) & (is_ragged | (not operand.by_tma)), partial(cannot_multicast, side)


def _of_mixing(g: Geometries) -> Iterator[Rule]:
    """The rules for an epilogue that mixes columns.

    No user reads these objections, since a product that breaks them keeps an epilogue that does not mix.
    """
    if span := g.traits.span:
        is_simple = ~g.in_workspace & ~g.pingpong & (g.store == "direct") & (g.down * g.across == 1)
        yield ~is_simple, "an epilogue that mixes columns is finished by the threads that have summed it"
        yield g.n % span > 0, f"the tile's N must be a multiple of the {span} columns that are mixed"
        yield g.m % g.split_k > 0, "the blocks of a split must finish equally many rows"
        threads = WARPGROUP * g.warpgroups * g.split_k
        yield g.m * g.n > _MOST_MIXED * threads, "each thread would finish too many results at once"


def _of_memory(g: Geometries) -> Iterator[Rule]:
    unit, limit = g.smem_swizzle or VECTOR_BYTES, g.traits.target.shared_bytes

    def shortest_row(side: Side) -> Column:
        operand, row = g.traits.operand(side), g.row_bytes(side)
        return np.gcd(row, g.k * operand.array.itemsize) if operand.is_mixed else row

    def ragged_rows(side: Side, at: int) -> str:
        rows = f"{shortest_row(side)[at]}-byte rows"
        return f"{unit} bytes do not divide the {rows} of the {side.upper()} operand's tile"

    def too_large(at: int) -> str:
        most = g[[at]].with_most_stages()
        advice = f"stages <= {most.stages[0]} or " if most.size.spare[0] >= 0 else ""
        return (
            f"{g.stages[at]} stages need {limit - g.size.spare[at]:,} bytes of shared memory with the "
            f"epilogue's; a block has {limit:,}. Use {advice}a smaller tile"
        )

    for side in SIDES:
        yield shortest_row(side) % unit > 0, partial(ragged_rows, side)
        yield (
            (g.read_bytes(side) % unit > 0) & (unit % np.maximum(g.read_bytes(side), 1) > 0),
            f"a warpgroup must read whole {unit}-byte strips of the {side.upper()} operand, or stay in one",
        )
    stores_by_tma = g.store == "tma"
    yield (
        stores_by_tma & ~g.of_stored(lambda stored: all(x.fits_tma for x in stored)),
        "TMA stores only rows whose start and length are multiples of 16 bytes",
    )
    ragged_pieces = g.of_stored(
        lambda stored: sum(
            g.along_columns(x.contiguous) * (g.piece * x.itemsize % VECTOR_BYTES) for x in stored
        )
    )
    yield stores_by_tma & (ragged_pieces > 0), "TMA cannot store so narrow a tile"
    yield (
        (g.epilogue_load != "") & ~g.reads_along_columns,
        "epilogue_load is for a kernel whose own epilogue reads an array along wgmma's N",
    )
    yield (
        (g.epilogue_load == "tma") & ~(g.loads_extras & g.warp_specialized),
        'epilogue_load="tma" needs warp_specialized, and an input that is aligned to 16 bytes',
    )
    # The pieces of a matrix that the warpgroups finish at one time must make up one box.
    pieces_adjoin = (g.warpgroups == 1) | ((g.share[0] == WGMMA.m) & (g.share[1] == g.columns))
    for is_loaded, extra in g.loaded_extras:
        yield (
            is_loaded & ((g.piece * extra.itemsize % VECTOR_BYTES > 0) | (extra.is_matrix & ~pieces_adjoin)),
            "TMA cannot load the epilogue's inputs for this tile",
        )
    yield g.size.spare < 0, too_large
