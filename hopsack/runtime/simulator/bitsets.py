"""Sets of the threads of one block, as Python integers in which bit `t` stands for thread `t`."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hopsack.ir.target import MAX_THREADS

Array: TypeAlias = NDArray[Any]


def span(first: int, count: int) -> int:
    return ((1 << count) - 1) << first


def lowest(threads: int) -> int:
    return (threads & -threads).bit_length() - 1


def bitset(threads: Array) -> int:
    flags = np.zeros(MAX_THREADS, bool)
    flags[threads] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


@lru_cache(maxsize=4096)
def members(threads: int) -> Array:
    packed = np.frombuffer(threads.to_bytes(MAX_THREADS // 8, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(packed, bitorder="little"))


@lru_cache(maxsize=4096)
def flags(subset: int, threads: int) -> Array:
    """For each of `threads`, whether it is in `subset`."""
    return np.isin(members(threads), members(subset))


@lru_cache(maxsize=4096)
def units(threads: int, size: int) -> tuple[int, ...]:
    """The whole warps or warpgroups, by `size`, that have a thread in the set."""
    every = (span(first, size) for first in range(0, threads.bit_length(), size))
    return tuple(unit for unit in every if unit & threads)
