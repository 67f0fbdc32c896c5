"""Chooses what the user left open, by listing the legal geometries and asking the cost model.

So that changing M does not keep compiling, each weight gets a short menu of geometries that
serves every M nearly as well as the full list would, and a call picks from that.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import TypeVar

import numpy as np

from hopsack.ir.errors import ScheduleError
from hopsack.ir.target import PORTABLE_CLUSTER, SWIZZLES, WARPGROUP, WGMMA_M, WGMMA_MAX_N
from hopsack.scheduler.families.matmul.cost import Model, Rates
from hopsack.scheduler.families.matmul.geometry import MOST_ACCUMULATORS, Geometry
from hopsack.scheduler.families.matmul.params import MatmulParams
from hopsack.scheduler.families.matmul.problem import Traits

MENU_KERNELS = 22
"""The most kernels on one weight's menu. Kernels that rely on M being 1 add up to two more."""
MOST_STAGES = 10
_ROWS = (64, 128, 192, 256)
_COLUMNS = (*range(8, 144, 8), 144, 160, 168, 176, 192, 208, 224, 240, 256)
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64)
_CLUSTERS = ((2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (3, 1), (1, 3), (4, 2), (2, 4))
_HOPEFUL = 12
"""Multicast is tried on so many of the best geometries without it, for each M."""
_SHARED_LOADS = replace(
    Rates(), l2_kilobyte=Rates.l2_kilobyte / 2, row=Rates.row / 3, straddle=Rates.straddle / 3
)
"""About what multicast leaves of the cost of loads, for a first look at which geometries it would suit."""
_TYPICAL_M = np.unique(np.ceil(2 ** (np.arange(3 * 16, 15 * 16 + 1) / 16) / 8) * 8)
_COMMON_M = np.searchsorted(_TYPICAL_M, 2 ** np.arange(3, 15))
"""Powers of two are the commonest sizes by far, so each gets its own best."""
_NARROW_COLUMNS = 32
"""A tile with fewer columns than this leaves the tensor cores waiting on shared memory."""
_SPILLING_COLUMNS = 240
"""The width that fp8 products take only if it is pinned, as a precaution against ptxas spilling there."""
_SMALL_TILE = 160
"""A tile whose rows and columns add up to no more than this is also tried at twice the depth."""
_FEWEST_SLOTS = 3
"""A shorter ring is not promising, unless the sum has no more steps."""
_BAND_ROWS = 2048
"""With this many rows in a band of tiles, one wave's operands are about square, and stay in the L2."""
T = TypeVar("T")


def choose(traits: Traits, pins: MatmulParams, m: int) -> tuple[Geometry, float]:
    """The best geometry on the menu, and its estimated microseconds."""
    options, model = _menu(traits, pins)
    times = model.microseconds([m])[:, 0]
    return options[int(times.argmin())], float(times.min())


def best(traits: Traits, pins: MatmulParams, m: int, count: int) -> list[Geometry]:
    """What `choose` gives, and then the best of the full list."""
    options = candidates(traits, pins)
    order = np.argsort(Model(options).microseconds(np.array([m]))[:, 0])
    return list(dict.fromkeys([choose(traits, pins, m)[0], *(options[at] for at in order[:count])]))[:count]


@lru_cache(maxsize=64)
def _menu(traits: Traits, pins: MatmulParams) -> tuple[list[Geometry], Model]:
    options = candidates(traits, pins)
    if traits.operands[0].k_major:  # otherwise M is a weight's size, as in its gradient, and does not vary
        options = _shortlist(options)
    return options, Model(options)


def _shortlist(options: Sequence[Geometry]) -> list[Geometry]:
    """The geometries that between them come closest to the best of the full list, over all typical M."""
    times = Model(options).microseconds(_TYPICAL_M)
    losses = (times / times.min(axis=0) - 1) ** 1.5  # one large miss is worse than many small ones
    common = list(dict.fromkeys(times[:, _COMMON_M].argmin(axis=0).tolist()))
    others: list[int] = []
    # Adds the entry that helps most, and once the menu is full drops those that are missed least.
    for _ in range(2 * MENU_KERNELS):
        least = losses[common + others].min(axis=0)
        totals = np.minimum(losses, least).sum(axis=1)
        if not totals.min() < least.sum():
            break
        others.append(int(totals.argmin()))
        while others and _kernels([options[at] for at in common + others]) > MENU_KERNELS:
            costs = [losses[[x for x in common + others if x != at]].min(axis=0).sum() for at in others]
            del others[int(np.argmin(costs))]
    return [options[at] for at in common + others]


def _kernels(options: Sequence[Geometry]) -> int:
    """How many kernels `options` need. Those that split K alike through a workspace share their second."""
    return len(options) + len({x.split_k for x in options if x.split_k_through == "workspace"})


def candidates(traits: Traits, pins: MatmulParams) -> list[Geometry]:
    """The legal geometries that agree with `pins`: the promising ones, if there are any."""
    objections: list[str] = []
    for promising in (True, False):
        legal = []
        for geometry in _geometries(traits, pins, promising):
            if objection := geometry.objection():
                objections.append(objection)
            elif (
                not promising or pins.stages or geometry.stages >= min(_FEWEST_SLOTS, _most_stages(geometry))
            ):
                legal.append(geometry)
        if legal:
            legal += [] if pins.stages else [x for x in map(Geometry.in_half_the_memory, legal) if x]
            return legal if pins.cluster else _with_multicast(legal)
    # Running out of shared memory is the last check, so such a geometry was otherwise sound.
    reason = next((x for x in objections if "shared memory" in x), objections[0])
    raise ScheduleError(f"Cannot schedule this matmul with {pins}: {reason}.")


def _with_multicast(options: list[Geometry]) -> list[Geometry]:
    model, count = Model(options), min(_HOPEFUL, len(options))
    ranked = [
        np.argpartition(model.microseconds(_TYPICAL_M, rates), count - 1, axis=0)[:count]
        for rates in (Rates(), _SHARED_LOADS)
    ]
    hopeful = [options[at] for at in np.unique(ranked)]
    shared = (replace(geometry, cluster=cluster) for geometry in hopeful for cluster in _CLUSTERS)
    return hopeful + [geometry for geometry in shared if not geometry.objection_to_sharing()]


def _options(pinned: T | None, free: Sequence[T]) -> Sequence[T]:
    return free if pinned is None else [pinned]


def _geometries(traits: Traits, pins: MatmulParams, promising: bool) -> Iterator[Geometry]:
    for swap, tile in _tiles(traits, pins, promising):
        rows, columns = (tile[1], tile[0]) if swap else tile[:2]
        for pingpong, warpgroups in _teams(pins, rows, columns, promising):
            if promising and rows * columns * traits.products > warpgroups * WARPGROUP * MOST_ACCUMULATORS:
                continue
            for split, through in _splits(traits, pins, tile):
                if promising and split > 1 and (pingpong or (columns > 32 and columns % 16)):
                    continue
                persistent = pins.persistent if pins.persistent is not None else through is None or pingpong
                for store, loads in product(
                    _stores(traits, pins, through), _epilogue_loads(traits, pins, swap, split)
                ):
                    geometry = Geometry(
                        traits=traits,
                        tile=tile,
                        swap=swap,
                        warpgroups=warpgroups,
                        pingpong=pingpong,
                        cluster=pins.cluster or (1, 1),
                        split_k=split,
                        split_k_through=through,
                        store=store,
                        epilogue_load=loads,
                        warp_specialized=pins.warp_specialized is not False,
                        persistent=persistent,
                        smem_swizzle=pins.smem_swizzle,
                        stages=pins.stages or 0,
                    )
                    is_sound = geometry.rows % WGMMA_M == 0 and geometry.share[1] > 0
                    yield (
                        geometry
                        if pins.stages or not is_sound
                        else geometry.with_most_stages(_most_stages(geometry))
                    )


def _most_stages(geometry: Geometry) -> int:
    """A block that sums one tile has no use for more slots than it has steps, give or take a power of two."""
    steps = -(-geometry.traits.k // (geometry.tile[2] * geometry.split_k))
    return MOST_STAGES if geometry.persistent else min(MOST_STAGES, 1 << (steps - 1).bit_length())


def _tiles(
    traits: Traits, pins: MatmulParams, promising: bool
) -> Iterator[tuple[bool, tuple[int, int, int]]]:
    depth = SWIZZLES[-1] // traits.itemsize
    for swap in _options(pins.swap, (False, True)):
        if pins.tile:
            yield swap, pins.tile
            continue
        along_columns = traits.operands[0 if swap else 1]
        for rows, columns in product(_ROWS, _COLUMNS):
            # A tile that is contiguous along M or N is loaded in strips, and narrow strips are slow.
            in_strips = not along_columns.k_major and columns % 32 and columns > 16
            oversized = (rows - WGMMA_M if swap else columns * 2 // 3) >= traits.n and columns > 8
            needless = columns < _NARROW_COLUMNS < traits.n // 4 and not swap
            spills = traits.promotes and columns == _SPILLING_COLUMNS
            if not promising or not (in_strips or oversized or needless or spills):
                m, n = (columns, rows) if swap else (rows, columns)
                yield swap, (m, n, depth)
                if rows + columns <= _SMALL_TILE and traits.k > depth:
                    yield swap, (m, n, 2 * depth)


def _teams(pins: MatmulParams, rows: int, columns: int, promising: bool) -> Iterator[tuple[bool, int]]:
    for pingpong in _options(pins.pingpong, (False, True)):
        usual = [1] if pingpong or rows <= WGMMA_M else [3, 2] if rows == 3 * WGMMA_M else [2]
        if rows == WGMMA_M and columns >= WGMMA_MAX_N // 2 and not pingpong:
            usual = [2, 1]
        for warpgroups in _options(pins.warpgroups, usual if promising else [*usual, 1, 2, 3, 4]):
            yield pingpong, warpgroups


def _splits(
    traits: Traits, pins: MatmulParams, tile: tuple[int, int, int]
) -> Iterator[tuple[int, str | None]]:
    blocks = -(-traits.n // tile[1]) * traits.batch
    useful = [
        n for n in _SPLITS if n * blocks <= traits.target.multiprocessors and n * tile[2] * 2 <= traits.k
    ]
    if pins.split_k_through:
        useful = [n for n in useful if n > 1] or [2]
    for split in _options(pins.split_k, useful if 1 in useful or pins.split_k_through else [1, *useful]):
        ways = (
            [None] if split == 1 else ["cluster", "workspace"] if split <= PORTABLE_CLUSTER else ["workspace"]
        )
        yield from ((split, through) for through in _options(pins.split_k_through, ways))


def _stores(traits: Traits, pins: MatmulParams, through: str | None) -> Sequence[str]:
    if through:  # a workspace holds float32, four to a TMA row's 16 bytes
        return _options(pins.store, ["tma" if through == "workspace" and traits.n % 4 == 0 else "direct"])
    return _options(
        pins.store, ["tma"] if all(fits for _, _, fits in traits.results) else ["staged", "direct"]
    )


def _epilogue_loads(traits: Traits, pins: MatmulParams, swap: bool, split: int) -> Sequence[str | None]:
    column_side = "m" if swap else "n"
    reads = split == 1 and any(column_side in sides for _, sides, _ in traits.extras)
    return _options(pins.epilogue_load, ["tma", "direct"] if reads else [None])


def as_params(geometry: Geometry, base: MatmulParams) -> MatmulParams:
    names = [name for name in MatmulParams.__dataclass_fields__ if name in Geometry.__dataclass_fields__]
    group = base.tile_group or max(_BAND_ROWS // (geometry.tile[0] * geometry.cluster[0]), 1)
    return replace(base, tile_group=group, **{name: getattr(geometry, name) for name in names})
