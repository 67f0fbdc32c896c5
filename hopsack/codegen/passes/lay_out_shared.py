"""Chooses how each shared tile lies in memory, from what the schedule asks and what touches the tile.

    a_s: bfloat16[128, 128], read by wgmma     =>     strips of 64, swizzle 128 B

A tile that a matrix instruction touches is swizzled unless the schedule says otherwise. Without a
swizzle, wgmma needs strips of 16 bytes, and a TMA box can be only so wide.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from hopsack.ir.errors import ScheduleError
from hopsack.ir.instructions import Instruction, Product, TensorCopy
from hopsack.ir.target import VECTOR_BYTES
from hopsack.ir.tile import statements as t
from hopsack.ir.tile.layouts import SharedLayout, widest_box
from hopsack.scheduler.analysis.swizzle import bank_conflicts, swizzle_for


def lay_out_shared(kernel: t.TileKernel) -> t.TileKernel:
    users: dict[t.Buffer, list[Instruction]] = defaultdict(list)
    for statement in t.computes(kernel.body):
        instruction = statement.instruction
        for buffer in t.buffers_written([statement]):
            users[buffer] += [instruction] if instruction else []
        for buffer in t.buffers_read([statement]):
            users[buffer] += [instruction] if instruction and instruction.source else []
    shared: dict[t.Buffer, SharedLayout] = {
        tile: _layout(tile, used) for tile, used in users.items() if isinstance(tile, t.SharedTile)
    }
    return replace(kernel, shared=shared)


def _layout(tile: t.SharedTile, users: list[Instruction]) -> SharedLayout:
    """`users` are the instructions that read or write the tile itself."""
    storage, itemsize, shape = tile.storage, tile.dtype.itemsize, tile.shape or (1,)
    order = storage.order or tuple(range(len(shape)))
    row = shape[order[-1]]
    padding = -row % storage.align + storage.padding
    # TMA and wgmma form their own addresses, from a tensor map or a descriptor that knows no padding.
    strict = sorted(user.name for user in users if isinstance(user, TensorCopy | Product))
    if strict and (padding or row * itemsize % VECTOR_BYTES):
        raise ScheduleError(
            f"{strict[0]} needs the rows of {tile.name} to be a multiple of {VECTOR_BYTES} bytes, with no "
            f"padding; they have {row * itemsize} bytes and {padding} elements of padding.",
            tile.location,
        )
    swizzle = storage.swizzle
    if swizzle is None:
        wanted = (
            any(user.takes_matrices for user in users) and not padding and row * itemsize % VECTOR_BYTES == 0
        )
        swizzle = swizzle_for(bank_conflicts([row], itemsize)) if wanted else 0
    if swizzle and row * itemsize % swizzle:
        raise ScheduleError(
            f"A swizzle of {swizzle} bytes does not divide the {row * itemsize}-byte rows of {tile.name}.",
            tile.location,
        )
    if swizzle or any(isinstance(user, Product) for user in users):
        strip = (swizzle or VECTOR_BYTES) // itemsize
    elif strict:
        strip = widest_box(row, itemsize)
    else:
        strip = row
    return SharedLayout(shape, itemsize, order, strip, padding, swizzle)
