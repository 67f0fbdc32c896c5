"""Lists the legal geometries that agree with the user's pins, and are promising for some sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import TypeVar

import numpy as np

from hopsack.ir.errors import ScheduleError
from hopsack.ir.target import PORTABLE_CLUSTER, SWIZZLES, WARPGROUP, WGMMA_K_BYTES, WGMMA_M, WGMMA_MAX_N
from hopsack.scheduler.families.matmul.legality import (
    MOST_ACCUMULATORS,
    can_share,
    is_legal,
    may_spill,
    objection,
)
from hopsack.scheduler.families.matmul.params import MatmulParams
from hopsack.scheduler.families.matmul.table import Column, Geometries, useful_slots
from hopsack.scheduler.families.matmul.traits import Traits

_MOST_STAGES = 10
_ROWS = (64, 128, 192, 256)
_COLUMNS = (*range(8, 144, 8), 144, 160, 168, 176, 192, 208, 224, 240, 256)
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64)
_STREAM_PARTS = (2, 3, 5, 8)
"""The bounds on the parts of a tile that stream-K is tried with."""
_CLUSTERS = np.array([(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (3, 1), (1, 3), (4, 2), (2, 4)])
_NARROW_COLUMNS = 32
"""A tile with fewer columns than this leaves the tensor cores waiting on shared memory."""
_WIDE_STRIP = 32
"""TMA loads strips of so many columns at full speed."""
_SPLIT_COLUMNS = 16
"""Unless a tile is narrow, K is split only if its columns are a multiple of this."""
_SMALL_TILE = 160
"""A tile whose rows and columns add up to no more than this is also tried at twice the depth."""
_FEWEST_SLOTS = 3
"""A shorter ring is not promising, unless the sum has no more steps."""
_LARGEST_PIN = 2**16
"""No kernel has a count or an extent near this, and products of three such fit the tables' 64 bits."""
T = TypeVar("T")


def legal_geometries(traits: Traits, pins: MatmulParams, n: range, k: int, batch: int) -> Geometries:
    """The legal geometries that are promising for some N in `n` and some K up to `k`, or all if none is.

    They have no multicast unless that is pinned. Raises `ScheduleError` if the pins leave none.
    """
    counts = (*(pins.tile or ()), *(pins.cluster or ()), pins.stages, pins.warpgroups, pins.split_k)
    if (largest := max(count or 0 for count in counts)) > _LARGEST_PIN:
        raise ScheduleError(f"Cannot schedule this matmul with {pins}: {largest:,} is far too large.")
    refused = []
    for promising in (True, False):
        g = wanted = _geometries(traits, pins, n, k, batch, promising)
        g = g if pins.stages else g.with_most_stages()
        is_kept = legal = is_legal(g)
        if promising:
            is_kept = legal & ~may_spill(g) & (g.stages >= np.minimum(_FEWEST_SLOTS, wanted.stages))
        if is_kept.any():
            g = g[is_kept]
            return g if pins.stages else g + g.in_half_the_memory()
        refused.append(g[~legal])
    raise ScheduleError(f"Cannot schedule this matmul with {pins}: {objection(refused[0] + refused[1])}.")


def with_multicast(g: Geometries) -> tuple[Geometries, Column]:
    """Each of `g` alone, and in every cluster that it can have.

    Also returns their rows, by cluster and geometry. Where a cluster is not legal, the lone one stands in.
    """
    rows = np.tile(np.arange(len(g)), len(_CLUSTERS))
    down, across = np.repeat(_CLUSTERS, len(g), axis=0).T
    shared = replace(g[rows], down=down, across=across)
    legal = can_share(shared)
    return shared[legal], np.where(legal, np.cumsum(legal) - 1, rows).reshape(-1, len(g))


def has_steps_to_split(split: Column, depth: Column, k: Column) -> Column:
    """Whether each part of a sum gets at least two steps."""
    return (split == 1) | (split * depth * 2 <= k)


def _options(pinned: T | None, free: Sequence[T]) -> Sequence[T]:
    return free if pinned is None else [pinned]


def _geometries(
    traits: Traits, pins: MatmulParams, n: range, k: int, batch: int, promising: bool
) -> Geometries:
    """Crosses each tile and team with each way to split the sum, to store, and to load for the epilogue."""
    teams = [
        (*tile, swap, *team)
        for swap, rows, columns, depth in _tiles(traits, pins, n[0], n[-1], k, promising)
        for tile in [(columns, rows, depth) if swap else (rows, columns, depth)]
        for team in _teams(traits, pins, rows, columns, promising)
    ]
    endings = [
        (split, through, store, loads)
        for split, through in _splits(traits, pins)
        for store in _stores(traits, pins, through)
        for loads in _options(
            pins.epilogue_load, ["", "tma", "direct"] if traits.extras and split == 1 else [""]
        )
    ]
    tile_m, tile_n, depth, swap, pingpong, warpgroups = np.array(teams, int).reshape(-1, 6).T
    split, through, store, loads = map(np.array, zip(*endings, strict=True))

    is_listed = np.ones((len(teams), len(endings)), bool)
    if pins.split_k is None:
        # Stream-K's bound is useful if the next lower one might leave blocks idle.
        ways = np.where(through == "stream", (split - 1) // 2, split)
        blocks = ways * (-(-n[0] // tile_n) * batch)[:, None]
        is_useful = (blocks <= traits.target.multiprocessors) & has_steps_to_split(split, depth[:, None], k)
        is_listed = is_useful | (split == 1)
        if pins.split_k_through:
            is_listed |= (split == 2) & ~is_useful.any(axis=1, keepdims=True)
    if promising:
        columns: Column = np.where(swap, tile_m, tile_n)
        is_listed &= (split == 1) | (
            (pingpong == 0) & ((columns <= _NARROW_COLUMNS) | (columns % _SPLIT_COLUMNS == 0))
        )[:, None]
        is_listed &= (split == 1) | (depth * traits.itemsize > WGMMA_K_BYTES)[:, None] | bool(pins.tile)

    team, ending = np.nonzero(is_listed)
    persistent = np.isin(through[ending], ("", "stream")) | (pingpong[team] > 0)
    down, across = pins.cluster or (1, 1)
    g = Geometries(
        traits=traits,
        warp_specialized=pins.warp_specialized is not False,
        smem_swizzle=pins.smem_swizzle,
        m=tile_m[team],
        n=tile_n[team],
        k=depth[team],
        down=np.full(len(team), down),
        across=np.full(len(team), across),
        swap=swap[team] > 0,
        warpgroups=warpgroups[team],
        pingpong=pingpong[team] > 0,
        split_k=split[ending],
        split_k_through=through[ending],
        store=store[ending],
        epilogue_load=loads[ending],
        persistent=persistent if pins.persistent is None else np.full(len(team), pins.persistent),
        stages=np.full(len(team), pins.stages or _MOST_STAGES),
    )
    if not pins.stages:
        steps = -(-k // (g.k * g.split_k))
        g = replace(g, stages=useful_slots(g.stages, steps, g.persistent).astype(int))
    return g if pins.epilogue_load else g[(g.epilogue_load != "") == g.reads_along_columns]


def _tiles(
    traits: Traits, pins: MatmulParams, least_n: int, most_n: int, k: int, promising: bool
) -> Iterator[tuple[bool, int, int, int]]:
    """Yields whether the operands are swapped, and the tile's rows, columns and depth."""
    period = max(operand.period for operand in traits.operands)
    is_converted = traits.has_prologue
    depth = traits.block or max(SWIZZLES[-1] // traits.itemsize, period)
    for swap in _options(pins.swap, (False, True)):
        if pins.tile:
            tile_m, tile_n, tile_k = pins.tile
            yield (swap, tile_n, tile_m, tile_k) if swap else (swap, tile_m, tile_n, tile_k)
            continue
        along_columns = traits.operand("m" if swap else "n")
        for rows, columns in product(_ROWS, [traits.part] if traits.part else _COLUMNS):
            # A tile that is contiguous along M or N is loaded in strips, and narrow strips are slow.
            in_strips = not along_columns.k_major and columns % _WIDE_STRIP and columns > _WIDE_STRIP // 2
            oversized = (rows - WGMMA_M if swap else columns * 2 // 3) >= most_n and columns > _COLUMNS[0]
            needless = columns < _NARROW_COLUMNS < least_n // 4 and not swap
            # An epilogue that loads its inputs piece by piece and works long on each needs wide pieces.
            in_slivers = (
                traits.matrices and traits.has_long_epilogue and columns > WGMMA_M and columns % WGMMA_M
            )
            if not promising or not (in_strips or oversized or needless or in_slivers):
                yield swap, rows, columns, depth
                if traits.length == "k" and not is_converted and not traits.block and columns >= WGMMA_M:
                    yield swap, rows, columns, WGMMA_K_BYTES // traits.itemsize  # for a handful of terms
                if (rows + columns <= _SMALL_TILE or is_converted) and k > depth:
                    yield swap, rows, columns, 2 * depth
                if is_converted and period > 1 and columns <= WGMMA_M and k > 2 * depth:
                    yield swap, rows, columns, 4 * depth


def _teams(
    traits: Traits, pins: MatmulParams, rows: int, columns: int, promising: bool
) -> Iterator[tuple[bool, int]]:
    """Yields whether two teams take tiles in turn, and how many warpgroups a team has."""
    for pingpong in _options(pins.pingpong, (False, True)):
        usual = [1] if pingpong or rows <= WGMMA_M else [3, 2] if rows == 3 * WGMMA_M else [2]
        if rows == WGMMA_M and columns >= WGMMA_MAX_N // 2 and not pingpong:
            usual = [2, 1]
        if rows == 2 * WGMMA_M and traits.span and not pingpong:
            usual = [2, 1]  # one leaves room for the next kernel's block, as a narrower tile would
        if rows == 4 * WGMMA_M and not pingpong and traits.has_prologue:
            usual = [4, 2]  # more warps hide more of each other's arithmetic
        for warpgroups in _options(pins.warpgroups, usual if promising else [*usual, 1, 2, 3, 4]):
            if (
                not promising
                or rows * columns * traits.products <= warpgroups * WARPGROUP * MOST_ACCUMULATORS
            ):
                yield pingpong, warpgroups


def _splits(traits: Traits, pins: MatmulParams) -> Iterator[tuple[int, str]]:
    """Yields `split_k` and `split_k_through`."""
    # Where N is the length, K is the size of a head, which is too short to split.
    free = _SPLITS[1:] if pins.split_k_through else _SPLITS[:1] if traits.length == "n" else _SPLITS
    for split in _options(pins.split_k, free):
        fits_cluster = split <= PORTABLE_CLUSTER and not traits.sums_several_axes
        ways = [""] if split == 1 else ["cluster", "workspace"] if fits_cluster else ["workspace"]
        ways += ["stream"] * (split in _STREAM_PARTS and pins.split_k is None)
        if pins.split_k_through == "stream" and "stream" not in ways and pins.split_k is None:
            continue
        yield from ((split, through) for through in _options(pins.split_k_through, ways))


def _stores(traits: Traits, pins: MatmulParams, through: str) -> Sequence[str]:
    if traits.span:
        return _options(pins.store, ["direct"])
    if through:
        return _options(
            pins.store, ["tma" if through != "cluster" and traits.workspace_fits_tma else "direct"]
        )
    return _options(pins.store, ["tma"] if all(x.fits_tma for x in traits.results) else ["staged", "direct"])
