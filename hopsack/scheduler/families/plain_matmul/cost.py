"""Estimates how long a product takes without tensor cores, and chooses its tiling and its split of K.

Such a product is limited by the instructions that it issues. Blocks are dealt out evenly in waves, so the
time is that of the warp scheduler with the most warps, each of which takes every step along K. Memory
traffic overlaps that, and copies of operands come before it.

The rates are set by hand from timings of float32 on an H100.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

from hopsack.ir.dtypes import float32
from hopsack.ir.target import VECTOR_BYTES, Target
from hopsack.scheduler.analysis.powers import ceil_div, power_above
from hopsack.scheduler.families.plain_matmul.tiling import RUN, Tiling, Traits, tilings_for

_SCHEDULERS = 4
"""The warp schedulers of a multiprocessor, each of which issues one instruction a cycle."""
_CYCLES_PER_MICROSECOND = 1980
_FLOAT32_CYCLES = (1.05, 1.19, 1.24)
"""The cycles of a multiply-add if 0, 1 or 2 tiles are read along K, which makes register banks conflict."""
_OTHER_CYCLES = 2.0
"""The cycles of a multiply-add of integers or float64, which have half as many lanes."""
_READ_CYCLES = 2
"""The cycles that a warp spends on reading a run from shared memory."""
_LOAD_CYCLES = 9
"""The cycles that a warp spends on one copy into the ring, with its address."""
_TMA_STEP_CYCLES, _THREADS_STEP_CYCLES = 40, 75
"""The cycles that a warp spends in each step on barriers and counters, by what fills the ring."""
_TMA_STALL_CYCLES, _THREADS_STALL_CYCLES = 80, 300
"""The cycles of each step in which a scheduler has nothing to issue."""
_CROWDED_SLOWDOWN = 1.25
"""Two tiles that are read along K cost a large share so many registers that fewer small blocks fit."""
_FEW_WARPS_SLOWDOWN = 1.5
"""Blocks with fewer warps than there are schedulers load those unevenly."""
_LAUNCH_MICROSECONDS = 2.5
_EXPOSED = 0.1
"""The part of arithmetic or of memory traffic, whichever is shorter, that the other does not hide."""
_COPY_BANDWIDTH = 0.6
"""The part of peak bandwidth that a copy is credited with. It is low, since a copy also takes up memory."""
_SHORTEST_PART = 64
"""A split sum gives each block at least this many terms."""
_MOST_SPLIT_BLOCKS = 8
"""A sum is split no further once each multiprocessor has this many blocks."""
_MOST_EARLY_MICROSECONDS = 15
"""Only shorter kernels are launched early, since early blocks crowd onto the first free multiprocessors."""


class Sizes(NamedTuple):
    """The sizes of a product. Further sums count as more of K."""

    batch: int
    m: int
    n: int
    k: int
    left_elements: int
    right_elements: int


class Choice(NamedTuple):
    tiling: Tiling
    launches_early: bool


@dataclass(frozen=True)
class _Priced:
    """A tiling, with the parts of its cost that depend on no size."""

    tiling: Tiling
    tile: tuple[int, int]
    step_cycles: float
    """The cycles that one warp takes of its scheduler in a step along K."""

    def blocks(self, sizes: Sizes) -> int:
        return sizes.batch * ceil_div(sizes.m, self.tile[0]) * ceil_div(sizes.n, self.tile[1])

    def microseconds(self, target: Target, itemsize: int, sizes: Sizes) -> float:
        tiling, operands = self.tiling, (sizes.left_elements, sizes.right_elements)
        waves = ceil_div(self.blocks(sizes), target.multiprocessors)
        warps = ceil_div(waves * prod(tiling.warps), _SCHEDULERS)
        step = warps * self.step_cycles + (_TMA_STALL_CYCLES if tiling.uses_tma else _THREADS_STALL_CYCLES)
        arithmetic = ceil_div(sizes.k, tiling.depth) * step / _CYCLES_PER_MICROSECOND
        memory = _moving(target, (sum(operands) + sizes.batch * sizes.m * sizes.n) * itemsize)
        copying = sum(
            _LAUNCH_MICROSECONDS + _moving(target, 2 * elements * itemsize) / _COPY_BANDWIDTH
            for elements, is_copied in zip(operands, tiling.copies, strict=True)
            if is_copied
        )
        return copying + _LAUNCH_MICROSECONDS + max(arithmetic, memory) + _EXPOSED * min(arithmetic, memory)


def _moving(target: Target, count: int) -> float:
    """The microseconds in which global memory moves so many bytes."""
    return 1e6 * count / target.memory_bandwidth


def _step_cycles(traits: Traits, tiling: Tiling) -> float:
    k_major = sum(tiling.k_major_tiles(traits))
    multiply = _FLOAT32_CYCLES[k_major] if traits.dtype is float32 else _OTHER_CYCLES
    reads = sum(tiling.share) / min(RUN, VECTOR_BYTES // traits.dtype.itemsize)
    cycles = tiling.depth * (prod(tiling.share) * multiply + reads * _READ_CYCLES)
    if tiling.uses_tma:
        cycles += _TMA_STEP_CYCLES
    else:
        vectors = sum(extent / x.width for extent, x in zip(tiling.tile, traits.operands, strict=True))
        cycles += _THREADS_STEP_CYCLES + vectors * tiling.depth / tiling.threads * _LOAD_CYCLES
    if k_major == 2 and min(tiling.share) > RUN and prod(tiling.warps) <= _SCHEDULERS:
        cycles *= _CROWDED_SLOWDOWN
    return cycles * (_FEW_WARPS_SLOWDOWN if prod(tiling.warps) < _SCHEDULERS else 1)


@lru_cache(maxsize=64)
def _priced(traits: Traits) -> list[_Priced]:
    return [_Priced(tiling, tiling.tile, _step_cycles(traits, tiling)) for tiling in tilings_for(traits)]


def _quickest(target: Target, traits: Traits, sizes: Sizes) -> tuple[float, _Priced]:
    timed = ((x.microseconds(target, traits.dtype.itemsize, sizes), x) for x in _priced(traits))
    return min(timed, key=lambda pair: pair[0])


def least_microseconds(target: Target, traits: Traits, *sizes: int) -> float:
    """The estimated time of what `choose` returns."""
    return _quickest(target, traits, Sizes(*sizes))[0]


def choose(target: Target, traits: Traits, *sizes: int) -> Choice:
    """The quickest way to compute a product. `sizes` are the fields of `Sizes`."""
    time, priced = _quickest(target, traits, Sizes(*sizes))
    return Choice(priced.tiling, launches_early=time < _MOST_EARLY_MICROSECONDS)


def best_chunk(target: Target, traits: Traits, *sizes: int) -> int | None:
    """How many terms each part of a split sum takes, or None if the whole sum is quickest.

    The parts are stored, and a second kernel adds them up.
    """
    whole = part = Sizes(*sizes)
    (least, priced), best = _quickest(target, traits, whole), None
    chunk, most_blocks = power_above(whole.k) // 2, _MOST_SPLIT_BLOCKS * target.multiprocessors
    while chunk >= _SHORTEST_PART and priced.blocks(part) < most_blocks:
        part = whole._replace(batch=whole.batch * ceil_div(whole.k, chunk), k=chunk)
        time, priced = _quickest(target, traits, part)
        results = (part.batch + whole.batch) * whole.m * whole.n
        time += _LAUNCH_MICROSECONDS + _moving(target, results * traits.dtype.itemsize)
        if time < least:
            least, best = time, chunk
        chunk //= 2
    return best
