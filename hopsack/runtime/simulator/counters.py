"""Counts what memory accesses cost. A request is one access of one warp."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from hopsack.ir.target import BANK_BYTES, BANKS, SECTOR_BYTES, WARP
from hopsack.runtime.simulator.bitsets import Array

_ADDRESS_BITS = 40
"""An address takes this many low bits of a key, and the number of its lane or request the rest."""


@dataclass(frozen=True)
class Counters:
    """Totals over a run, by statement: "Stmatrix staged at model.py:41"."""

    bank_conflicts: dict[str, int] = field(default_factory=Counter)
    """How many more wavefronts shared memory took than the fewest that accesses of their width need."""
    sectors: dict[str, int] = field(default_factory=Counter)
    """32-byte sectors of global memory, counted once for each request or TMA row that touches them."""


def bank_conflicts(slots: Array, addresses: Array, size: int) -> int:
    """Counts the extra wavefronts of accesses of `size` bytes at `addresses`.

    `slots` says which lane makes each access, when the lanes of all requests are numbered in one run.
    """
    return _bank_conflicts((slots << _ADDRESS_BITS | addresses).tobytes(), max(size, BANK_BYTES))


@lru_cache(maxsize=512)  # loops and blocks repeat the same few patterns
def _bank_conflicts(accesses: bytes, size: int) -> int:
    slots, addresses = np.divmod(np.frombuffer(accesses, np.int64), 1 << _ADDRESS_BITS)
    lanes = BANKS * BANK_BYTES // size  # that one wavefront can serve
    distinct = np.unique(slots // lanes << _ADDRESS_BITS | addresses // size)
    phases = distinct >> _ADDRESS_BITS
    loads = np.bincount(phases * lanes + distinct % lanes, minlength=(phases[-1] + 1) * lanes)
    return int(np.maximum(loads.reshape(-1, lanes).max(axis=1) - 1, 0).sum())


def request_sectors(slots: Array, addresses: Array) -> int:
    keys = (slots // WARP << _ADDRESS_BITS) + addresses // SECTOR_BYTES
    keys.sort()
    return 1 + int(np.count_nonzero(keys[1:] != keys[:-1]))


def row_sectors(addresses: Array, size: int) -> int:
    return int(((addresses % SECTOR_BYTES + size - 1) // SECTOR_BYTES).sum()) + len(addresses)
