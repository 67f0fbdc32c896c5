"""The instructions that `tensorize` accepts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from hopsack.ir.errors import ScheduleError
from hopsack.ir.kernel.statements import Eviction


@dataclass(frozen=True)
class Instruction:
    name: Literal["wgmma", "tma_load", "tma_store", "cp_async", "stmatrix", "ldmatrix"]
    eviction: Eviction = "normal"

    def __post_init__(self) -> None:
        if self.eviction not in get_args(Eviction):
            raise ScheduleError(f"eviction is {self.eviction!r}; use one of {get_args(Eviction)}.")

    def __repr__(self) -> str:
        return f"hs.{self.name}({'' if self.eviction == 'normal' else f'eviction={self.eviction!r}'})"


def wgmma() -> Instruction:
    """A warpgroup's tensor-core product over axes (m, n, k). The operand that varies with m is A."""
    return Instruction("wgmma")


def tma_load(*, eviction: Eviction = "normal") -> Instruction:
    """A TMA copy of a tile from global to shared memory. `eviction` is its priority in the L2 cache."""
    return Instruction("tma_load", eviction)


def tma_store(*, eviction: Eviction = "normal") -> Instruction:
    """A TMA copy of a tile from shared to global memory."""
    return Instruction("tma_store", eviction)


def cp_async() -> Instruction:
    """Asynchronous copies from global to shared memory, of 4, 8 or 16 bytes a thread."""
    return Instruction("cp_async")


def stmatrix() -> Instruction:
    """Stores a 16-bit tile that is laid out like a wgmma accumulator to shared memory."""
    return Instruction("stmatrix")


def ldmatrix() -> Instruction:
    """Loads a 16-bit tile from shared memory, laid out like a wgmma accumulator or A operand."""
    return Instruction("ldmatrix")
