"""All that the choice of a geometry depends on: a product's `Traits` and `Sizes`, which hold no stage."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from hopsack.ir.target import Target
from hopsack.scheduler.families.common.arrays import Side as Side

SIDES: tuple[Side, Side] = ("m", "n")


class Sizes(NamedTuple):
    """Each is a number, or an array with an entry for each of several problems."""

    m: Any
    n: Any
    k: Any
    batch: Any


class OperandTraits(NamedTuple):
    """The operands on one side, as they pass through shared memory."""

    number: int
    itemsize: int
    k_major: bool
    """Whether K is contiguous in all of them."""
    by_tma: bool
    in_registers: bool
    line_alignment: int
    is_mixed: bool = False
    """Whether K is contiguous in only some, so that a tile must suit both orders."""
    has_blanks: bool = False
    """Whether threads may have to overwrite what TMA has loaded, which rules out multicast."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Everything about a product but its sizes. Which geometries are legal depends on this alone."""

    target: Target
    products: int
    itemsize: int
    is_integer: bool
    operands: tuple[OperandTraits, OperandTraits]
    results: tuple[tuple[int, Side | None, bool], ...]
    """For each result: its itemsize, its contiguous side, and whether TMA can store it."""
    extras: tuple[tuple[int, str, Side | None], ...]
    """For each input of the epilogue: its itemsize, its sides, and the contiguous one if TMA can load it."""
    operations: int
    """About how many instructions the epilogue takes for one element."""
    workspace_fits_tma: bool
    """Whether rows of N partial sums are known to be multiples of 16 bytes."""
    length: Literal["m", "n", "k"]
    """The size that is taken to change from call to call."""
    second: Literal["weight", "batched", "heads"]
    """What the second operand is: one matrix, one for each of a batch, or attention's keys or values."""
    is_grouped: bool = False
    """Whether the members of the batch are groups, so that the length is only their average."""
    sums_several_axes: bool = False
    """Whether K is several axes. Their tiles are fused, so a last share that runs past K's end wraps around
    and loads no zeros. The blocks of a cluster, which must all take the same steps, cannot skip it."""

    @property
    def promotes(self) -> bool:
        """Tensor cores sum fp8 products with too few bits, so each tile of K is added in float32."""
        return self.itemsize == 1 and not self.is_integer

    def operand(self, side: Side) -> OperandTraits:
        return self.operands[side == "n"]
