"""All that the choice of a geometry depends on: a product's `Traits` and `Sizes`, which hold no stage."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from hopsack.ir.target import Target
from hopsack.scheduler.families.common.arrays import Side as Side

SIDES: tuple[Side, Side] = ("m", "n")


class Sizes(NamedTuple):
    """The sizes of a product. Each is a number, or an array with an entry for each of several problems."""

    m: Any
    n: Any
    k: Any
    batch: Any


_LONG_EPILOGUE = 8
"""An epilogue of this many operations needs registers for more than its results."""
FEW_ROWS = 256
"""With no more rows or terms than this, moving one large array takes a product most of its time."""
PACKED_DEPTH = 64
"""A tile of packed weights has a multiple of this along K, which makes whole rows of TMA's boxes."""


class Shrunk(NamedTuple):
    """An array with one element for each `long` of an operand's rows and each `k` of its terms."""

    itemsize: int
    long: int = 1
    k: int = 1

    @property
    def bytes(self) -> float:
        """How many bytes the array has for each element of the operand."""
        return self.itemsize / (self.long * self.k)


class OperandTraits(NamedTuple):
    """The operands on one side, as they pass through shared memory."""

    number: int
    """How many operands this side has, as a SwiGLU has two weights."""
    array: Shrunk
    """The array that is loaded for each, which is smaller than the operand if it is packed."""
    k_major: bool
    """Whether K is contiguous in all of them."""
    by_tma: bool
    in_registers: bool
    """Whether a prologue computes them in registers."""
    line_alignment: int
    is_mixed: bool = False
    """Whether K is contiguous in only some, so that a tile must suit both orders."""
    has_blanks: bool = False
    """Whether threads may have to overwrite what TMA has loaded, which rules out multicast."""
    has_seams: bool = False
    """Whether TMA loads it from several arrays along K, so that a tile must lie in one."""
    scales: tuple[Shrunk, ...] = ()
    """The further arrays that ride in the ring, each contiguous along this side."""
    period: int = 1
    """What a tile's K must be a multiple of."""
    operations: int = 0
    """About how many instructions a prologue takes for a pair of elements."""

    @property
    def bytes(self) -> float:
        """How many bytes are loaded for each row of this side and each term."""
        return self.number * self.array.bytes + sum(scale.bytes for scale in self.scales)


class ResultTraits(NamedTuple):
    """An array that the kernel stores."""

    itemsize: int
    contiguous: Side | None
    fits_tma: bool


class ExtraTraits(NamedTuple):
    """An array that the epilogue reads."""

    itemsize: int
    sides: frozenset[Side]
    """The sides that it varies along."""
    contiguous: Side | None
    """Its contiguous side, if TMA can load it."""

    @property
    def is_matrix(self) -> bool:
        return len(self.sides) == len(SIDES)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Everything about a product but its sizes. Which geometries are legal depends on this alone."""

    target: Target
    products: int
    itemsize: int
    is_integer: bool
    operands: tuple[OperandTraits, OperandTraits]
    results: tuple[ResultTraits, ...]
    extras: tuple[ExtraTraits, ...]
    operations: int
    """About how many instructions the epilogue takes for one element."""
    workspace_fits_tma: bool
    """Whether rows of N partial sums are known to be multiples of 16 bytes."""
    length: Literal["m", "n", "k"]
    """The size that is taken to change from call to call."""
    second: Literal["weight", "batched", "heads"]
    """What the second operand is: one matrix, one for each of a batch, or attention's keys or values."""
    is_length_fixed: bool = False
    """Whether the graph states the length as a number, so that no other needs a kernel."""
    is_grouped: bool = False
    """Whether the members of the batch are groups, so that the length is only their average."""
    sums_several_axes: bool = False
    """Whether K is several axes. Their tiles are fused, so a last share that runs past K's end wraps around
    and loads no zeros. The blocks of a cluster, which must all take the same steps, cannot skip it."""
    fine_scales: tuple[Side, ...] = ()
    """A side for each scale of a scaled sum that changes along it every few elements."""
    block: int | None = None
    """How much of K has one scale, if this is a scaled sum. That is then the K of every tile."""
    part: int | None = None
    """If the epilogue folds along wgmma's N and stores no tile, how many columns every tile has."""
    widths: tuple[int, ...] = ()
    """If this stands for products that share a launch, the N of each. No tile lies across two."""
    span: int | None = None
    """If the epilogue mixes the columns of a tile in shared memory, what the tile's N is a multiple of."""

    @property
    def promotes(self) -> bool:
        """Whether each tile of K is summed by itself, and then added in float32.

        That is done to scale it, or because tensor cores sum fp8 products with too few bits.
        """
        return bool(self.block) or (self.itemsize == 1 and not self.is_integer)

    @property
    def matrices(self) -> list[int]:
        """The itemsizes of the epilogue's inputs that extend along both sides."""
        return [extra.itemsize for extra in self.extras if extra.is_matrix]

    @property
    def result_bytes(self) -> int:
        """How many bytes are stored for each element of the product."""
        return sum(result.itemsize for result in self.results)

    @property
    def has_long_epilogue(self) -> bool:
        return self.operations >= _LONG_EPILOGUE

    @property
    def temporaries(self) -> int:
        """About how many values the epilogue holds for each element of a piece. Short ones hold none."""
        by_threads = not all(result.fits_tma for result in self.results)  # each then has an address too
        arrays = (len(self.results) + len(self.matrices)) * (1 + 2 * by_threads)
        return arrays + 1 if arrays > 2 and self.has_long_epilogue else 0

    @property
    def row_side(self) -> Side:
        """The side that the first result is stored along."""
        return (self.results and self.results[0].contiguous) or "n"

    @property
    def has_prologue(self) -> bool:
        """Whether an operand is computed in registers."""
        return any(operand.in_registers for operand in self.operands)

    @property
    def computes_between_wgmmas(self) -> bool:
        """Whether the warpgroups unpack an operand or promote sums in each step."""
        return self.promotes or self.has_prologue

    def operand(self, side: Side) -> OperandTraits:
        return self.operands[SIDES.index(side)]
