"""Chooses the tiles of an attention kernel, and their order. Each function is a question about the sizes.

The rules come from timings on an H100. Tiles are as large as the registers allow, since each step costs a
fixed time beyond its products. Lengths matter only in steps of four, so a changing one needs few kernels.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from hopsack.ir.index import Index, ceil_div, maximum, minimum
from hopsack.ir.instructions import Eviction
from hopsack.ir.target import LINE_BYTES, WGMMA_M

_ITEMSIZE = 2
_K_STEP = 16
"""wgmma sums this many elements of 16 bits at a time."""
GRANULE = 128
"""A part of the keys is a multiple of this. A step must divide it, so that none spans two parts."""
_SMALL_HEAD, _MIDDLE_HEAD, _USUAL_HEAD, _LARGE_HEAD = 64, 96, 128, 192
_TWO_STEPS = 112
"""Two steps of this many keys cover an image's 197 patches, with less padding than two of 128."""
_SHORT = 4096
"""Up to this many keys, a tile of queries is over so soon that blocks must stay to take further ones."""
_BAND_LONG = 8
_GAIN_OF_THREE = 1.15
_MOST_PARTS = (4, 16, 128)
_KEYS_PER_QUERY = 8
_FEWEST_KEYS = 256
"""A part of the keys that is shorter than this is not worth a block."""
_SPARE_BYTES = 1024
"""What a block keeps of its shared memory for barriers."""


@dataclass(frozen=True)
class Traits:
    """What is fixed about a chain, whatever its lengths."""

    head: int
    """The width of the queries and keys."""
    values: int
    """The width of the values, or 0 if there are none."""
    is_uneven: bool
    """Whether a mask leaves some queries more keys than others."""
    is_split: bool
    """Whether blocks share out the keys."""
    bytes_per_score: int
    """What the arrays that are loaded beside the scores, such as a bias, have for each."""
    is_capped: bool
    """Whether the scores pass through a `tanh`, whose temporaries take registers."""
    can_stage: bool
    """Whether TMA can store the result."""
    can_multicast: bool
    multiprocessors: int
    shared_bytes: int


@dataclass(frozen=True)
class Tiling:
    warpgroups: int
    """Each takes 64 queries."""
    keys: int
    depth: int
    """The head, padded for wgmma."""
    columns: int
    """The width of the values, padded likewise."""
    slots: int = 2
    query_slots: int = 1
    store: Literal["tma", "direct"] = "direct"
    persistent: bool = False
    band: int = 1
    cluster: int = 1
    """How many blocks, with neighbouring queries, share each load of keys and values."""
    lags: bool = True
    staggers: bool = False
    eviction: Eviction = "normal"
    """The priority of keys and values in the L2 cache."""

    @property
    def rows(self) -> int:
        return self.warpgroups * WGMMA_M

    def shared_bytes(self, traits: Traits) -> int:
        queries = self.rows * self.depth * self.query_slots
        step = (
            self.keys * (self.depth + self.columns) * _ITEMSIZE
            + self.keys * self.rows * traits.bytes_per_score
        )
        staged = self.rows * self.columns * (self.store == "tma")
        return (queries + staged) * _ITEMSIZE + self.slots * step + _SPARE_BYTES


def padded(width: int) -> int:
    return -(-width // _K_STEP) * _K_STEP


def choose(traits: Traits, queries: int, keys: int) -> Tiling:
    depth, columns = padded(traits.head), padded(traits.values)
    widest = max(depth, columns)
    if queries <= WGMMA_M:  # Memory is the limit, and small blocks let several share a multiprocessor.
        return _fitted(
            Tiling(1, 128 if widest <= _SMALL_HEAD else 64, depth, columns, eviction="first"), traits
        )
    # A third warpgroup leaves each too few registers for a tile of a bias.
    is_three = (
        widest <= _MIDDLE_HEAD and not traits.bytes_per_score and _suits_three(traits.is_uneven, queries)
    )
    step = 96 if (is_three and widest > _SMALL_HEAD) or columns > _USUAL_HEAD else 128
    is_full = columns > _LARGE_HEAD
    step = 64 if is_full else min(step, _TWO_STEPS) if step < keys <= 2 * _TWO_STEPS else step
    persistent, band = _order(traits.is_uneven, traits.multiprocessors, keys, is_full=is_full)
    # A small head loads the most for each product, so only there does multicast pay.
    is_pair = traits.can_multicast and widest <= _SMALL_HEAD and not traits.is_uneven and queries > _SHORT
    wanted = Tiling(
        3 if is_three else 2,
        step,
        depth,
        columns,
        query_slots=2 if persistent else 1,
        store="tma" if traits.can_stage else "direct",
        persistent=persistent,
        band=band,
        cluster=2 if is_pair else 1,
        lags=not (is_full and (traits.is_capped or traits.bytes_per_score)),
        staggers=True,
    )
    return _fitted(wanted, traits)


def _order(is_uneven: bool, multiprocessors: int, keys: int, *, is_full: bool) -> tuple[bool, int]:
    """Whether blocks stay to take further tiles, and how many heads' tiles are dealt out together.

    Long uneven tiles get a block each, which the GPU hands out as others end. Short ones are dealt in a fixed
    order, which is fair only if each band divides a wave. The band must also fit the L2 cache.
    That order takes registers, which are lacking if a thread `is_full` of sums.
    """
    if not is_uneven:
        return True, 1
    if keys > _SHORT or is_full:
        return False, _BAND_LONG
    return True, max(multiprocessors // (1 if keys <= _SHORT // 8 else 2 if keys <= _SHORT // 4 else 4), 1)


def _suits_three(is_uneven: bool, queries: int) -> bool:
    """Three warpgroups hide a small head's softmax better than two, but taller tiles waste more."""
    three, two = (-(-queries // (count * WGMMA_M)) * count for count in (3, 2))
    return queries > _SHORT // 2 if is_uneven else three <= _GAIN_OF_THREE * two


def _fitted(tiling: Tiling, traits: Traits) -> Tiling:
    """Gives up what matters least until a block's tiles fit in shared memory."""
    single = replace(tiling, query_slots=1)
    direct = replace(single, store="direct")
    fitting = (x for x in (tiling, single, direct) if x.shared_bytes(traits) <= traits.shared_bytes)
    tiling = next(fitting, replace(direct, slots=2))
    # Rows of arrays beside the scores must be whole cache lines, or at least whole swizzles.
    step = LINE_BYTES // _ITEMSIZE // 2 if traits.bytes_per_score else _K_STEP
    keys = tiling.keys // step * step
    while keys > step and (
        replace(tiling, keys=keys).shared_bytes(traits) > traits.shared_bytes
        or (traits.is_split and GRANULE % keys)
    ):
        keys -= step
    return replace(tiling, keys=keys)


def splits_keys(multiprocessors: int, batch: int, queries: int, keys: int) -> bool:
    """Whether there are too few tiles of queries to fill the GPU, and enough keys to share out."""
    # The parts' results go through memory, which pays only if they are far fewer than the keys.
    is_long = keys >= max(4 * _FEWEST_KEYS, _KEYS_PER_QUERY * queries)
    return 2 * _tiles(batch, queries) <= multiprocessors and is_long


def most_parts(multiprocessors: int, batch: int, queries: int) -> int:
    """A bound on the number of parts, which the kernel that adds them up is compiled for."""
    wanted = multiprocessors // max(_tiles(batch, queries), 1)
    return next((most for most in _MOST_PARTS if wanted <= most), _MOST_PARTS[-1])


def _tiles(batch: int, queries: int) -> int:
    return batch * -(-queries // (2 * WGMMA_M))


def parts_of(multiprocessors: int, most: int, batch: Index, queries: Index, keys: Index) -> Index:
    """How many parts the keys are split into. The launch works it out, so one kernel serves all lengths."""
    tiles = maximum(batch * ceil_div(queries, 2 * WGMMA_M), 1)
    return maximum(minimum(minimum(multiprocessors // tiles, keys // _FEWEST_KEYS), most), 1)


# Weighted sums that compute their weights again

_SUM_REGISTERS = 224
"""How many of a thread's registers may go to the sums, and to the products and weights of one step."""


@dataclass(frozen=True)
class SumTraits:
    held: tuple[int, ...]
    """The width of the operand that a block holds of each product."""
    streamed: tuple[int, ...]
    """The widths of the operands that pass through the ring."""
    sums: int
    values: int
    is_uneven: bool
    bytes_per_score: int
    can_stage: bool
    multiprocessors: int
    shared_bytes: int


def can_pair(width: int) -> bool:
    """Whether a warpgroup has the registers for two sums of this width."""
    return width <= _USUAL_HEAD


def choose_for_sums(traits: SumTraits, keys: int) -> Tiling:
    columns, rows = padded(traits.values), 2 * WGMMA_M
    held, streamed = (sum(map(padded, widths)) * _ITEMSIZE for widths in (traits.held, traits.streamed))
    # A thread has half of a float32 tile's width in registers, and a quarter of a 16-bit one's.
    free = 4 * _SUM_REGISTERS - 2 * traits.sums * columns
    step = min(free // (2 * len(traits.held) + traits.sums) // 32 * 32, 128)
    room = traits.shared_bytes - rows * held - _SPARE_BYTES

    def slot(step: int) -> int:
        return step * (streamed + rows * traits.bytes_per_score) + _SPARE_BYTES

    while step > _K_STEP and 2 * slot(step) > room:
        step //= 2
    staged = traits.sums * rows * columns * _ITEMSIZE
    stages = traits.can_stage and room - staged >= 2 * slot(step)
    is_full = traits.sums * columns > _LARGE_HEAD
    persistent, band = _order(traits.is_uneven, traits.multiprocessors, keys, is_full=is_full)
    return Tiling(
        2,
        step // _K_STEP * _K_STEP,
        0,
        columns,
        slots=min((room - staged * stages) // slot(step), 3),
        store="tma" if stages else "direct",
        persistent=persistent,
        band=band,
        lags=False,
    )
