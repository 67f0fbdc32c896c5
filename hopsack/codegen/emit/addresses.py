"""Addresses in the form that PTX takes them: a register plus an immediate number of bytes."""

from __future__ import annotations

from typing import NamedTuple

from hopsack.codegen.emit.expressions import Evaluator
from hopsack.codegen.emit.integers import add, multiply, split_constant
from hopsack.codegen.emit.writer import Operand, integer
from hopsack.ir.kernel.statements import Mbarrier
from hopsack.ir.kernel.values import Shared, Value
from hopsack.ir.launch import Pointer
from hopsack.ir.peers import multicast_address, peer_address

_IMMEDIATE_LIMIT = 2**23
"""An address's constant offset must be below this, as machine instructions hold it in 24 signed bits."""


class Address(NamedTuple):
    space: str
    base: Operand
    immediate: int

    def at(self, placeholder: int) -> str:
        """The text of this address in inline PTX, where `base` is operand number `placeholder`."""
        return f"[${placeholder}+{self.immediate}]" if self.immediate else f"[${placeholder}]"


def addresses(
    e: Evaluator,
    buffer: Pointer | Shared,
    offset: Value,
    rank: Value | None = None,
    *,
    multimem: bool = False,
) -> list[Address]:
    """One address for each element of `offset`."""
    offsets = e.scalars(offset)
    if isinstance(buffer, Pointer):
        if rank is None:
            starts = [e.arguments[multicast_address(buffer.name) if multimem else buffer]] * len(offsets)
        else:
            starts = [of_rank(e, buffer.name, each) for each in e.scalars(rank, len(offsets))]
        return [_global(e, buffer, *each) for each in zip(starts, offsets, strict=True)]
    if rank is None:
        return [_shared(e, buffer, each, None) for each in offsets]
    return [_shared(e, buffer, *each) for each in zip(offsets, e.scalars(rank, len(offsets)), strict=True)]


def mbarrier_address(e: Evaluator, barrier: Mbarrier, rank: Value | None = None) -> Address:
    return addresses(e, barrier.buffer, barrier.slot, rank)[0]


def of_rank(e: Evaluator, array: str, rank: Operand) -> Operand:
    """Where a rank's shard starts. LLVM folds the choice for a constant rank, and lifts it out of loops."""
    w, start = e.writer, e.arguments[peer_address(array, 0)]
    for other in range(1, e.ranks):
        start = w.select(w.compare("eq", rank, other), e.arguments[peer_address(array, other)], start)
    return start


def _global(e: Evaluator, buffer: Pointer, start: Operand, offset: Operand) -> Address:
    w, itemsize = e.writer, buffer.dtype.itemsize
    rest, constant = split_constant(w, offset)
    # The constant is added in 64 bits, so the rest must not have wrapped in 32. With a negative
    # constant it can have, near the end of an array of almost 2**31 elements.
    least = 0 if offset.type == "i32" else -_IMMEDIATE_LIMIT
    if not least <= constant * itemsize < _IMMEDIATE_LIMIT:
        rest, constant = offset, 0
    distance = multiply(w, w.resize(rest, "i64", signed=True), integer(itemsize, "i64"))
    return Address("global", w.binary("add", start, distance), constant * itemsize)


def _shared(e: Evaluator, buffer: Shared, offset: Operand, rank: Operand | None) -> Address:
    w, origin, space = e.writer, e.shared_origin(), "shared::cta"
    if rank is not None:
        origin, space = (
            w.pure_ptx("i32", "mapa.shared::cluster.u32 $0, $1, $2;", origin, rank),
            "shared::cluster",
        )
    rest, constant = split_constant(w, multiply(w, offset, integer(buffer.dtype.itemsize)))
    return Address(space, add(w, origin, rest), buffer.start + constant)
