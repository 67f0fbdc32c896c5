"""The ways to deal a product's results out to threads, and to bring its operands into shared memory.

A warp's lanes form 4 rows and 8 columns, in this order:

     0  2  4  6  8 10 12 14
     1  3  5  7  9 11 13 15
    16 18 20 22 24 26 28 30
    17 19 21 23 25 27 29 31

So every four lanes read just two addresses of each operand. Shared memory then serves 16 bytes to each lane
of a warp in two wavefronts, where four addresses would take four.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from math import prod

from hopsack.ir.dtypes import DType
from hopsack.ir.target import WARP

LANES = (4, 8)
RUN = 4
"""How many neighbours in shared memory a thread reads at once."""
_MOST_SUM_BYTES = 256
"""A thread's sums may fill 64 registers, which leaves room for operands and for the epilogue."""


@dataclass(frozen=True)
class Operand:
    """How an operand lies in global memory."""

    is_k_major: bool
    """Whether K is its contiguous axis."""
    width: int
    """How many elements a thread can load at once. Only vectors along M or N need no transposing."""
    fits_tma: bool
    can_be_copied: bool
    """Whether TMA could load a copy of it that has aligned rows along M or N."""


@dataclass(frozen=True)
class Traits:
    """All that the choice of a tiling depends on, apart from sizes."""

    dtype: DType
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Tiling:
    """One way to compute a product. Each pair is for M and N, or for the operands that have those."""

    warps: tuple[int, int]
    share: tuple[int, int]
    """The results of one thread."""
    uses_tma: bool
    """Whether a further warp has TMA fill the ring. Otherwise the threads that multiply fill it."""
    copies: tuple[bool, ...] = (False, False)
    """Whether an earlier kernel copies each operand to an array with aligned rows along M or N."""

    @property
    def tile(self) -> tuple[int, int]:
        m, n = map(prod, zip(self.warps, self.share, LANES, strict=True))
        return m, n

    @property
    def threads(self) -> int:
        """The threads that multiply."""
        return prod(self.warps) * WARP

    @property
    def depth(self) -> int:
        """The terms of K in a slot of the ring. A small share takes more, so that it waits less often."""
        return 32 if self.uses_tma and self.share == (RUN, RUN) else 16

    @property
    def slots(self) -> int:
        return 4 if self.uses_tma else 3

    def k_major_tiles(self, traits: Traits) -> list[bool]:
        """Whether K is contiguous in each shared tile. TMA leaves a tile as it lies; threads transpose it."""
        return [
            self.uses_tma and operand.is_k_major and not is_copied
            for operand, is_copied in zip(traits.operands, self.copies, strict=True)
        ]


_WARPS_AND_SHARES = (
    ((2, 2), (8, 8)),
    ((4, 1), (8, 8)),
    ((4, 2), (8, 8)),
    ((2, 2), (8, 4)),
    ((2, 2), (4, 4)),
    ((4, 1), (4, 4)),
    ((1, 4), (4, 4)),
    ((2, 1), (4, 4)),
)
"""Of those that the cost model finds equal, the first is chosen. Shares of 8 x 16 were measured slower."""


def tilings_for(traits: Traits) -> list[Tiling]:
    """The tilings whose sums fit in registers, each with every way to load the operands that may pay."""
    loads = [(True, copies) for copies in product(*map(_copy_choices, traits.operands))]
    if not all(operand.fits_tma for operand in traits.operands):
        loads.append((False, (False, False)))
    return [
        Tiling(warps, share, uses_tma, copies)
        for warps, share in _WARPS_AND_SHARES
        if prod(share) * traits.dtype.itemsize <= _MOST_SUM_BYTES
        for uses_tma, copies in loads
    ]


def _copy_choices(operand: Operand) -> list[bool]:
    """For TMA to load the operand: False if it can stay as it is, and True if a copy would help."""
    is_ideal = operand.fits_tma and not operand.is_k_major
    return [False] * operand.fits_tma + [True] * (operand.can_be_copied and not is_ideal)
