"""Chooses how each shared tile lies in memory, from what the schedule asks and what touches the tile.

    a_s: bfloat16[128, 128], read by wgmma     =>     strips of 64, swizzle 128 B

A tile that a matrix instruction touches is swizzled unless the schedule says otherwise. Without a
swizzle, wgmma needs strips of 16 bytes, and a TMA box can be only so wide.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from hopsack.ir.errors import ScheduleError
from hopsack.ir.target import TMA_MAX_BOX, VECTOR_BYTES
from hopsack.ir.tile import statements as t
from hopsack.ir.tile.layouts import SharedLayout
from hopsack.scheduler.analysis.swizzle import bank_conflicts, swizzle_for


def lay_out_shared(kernel: t.TileKernel) -> t.TileKernel:
    users: dict[t.Buffer, set[str]] = defaultdict(set)
    for statement in t.computes(kernel.body):
        name = statement.instruction_name or "plain"
        for buffer in t.buffers_written([statement]):
            users[buffer].add(name)
        for buffer in t.buffers_read([statement]):
            users[buffer].add("plain" if name == "stmatrix" else name)
    shared: dict[t.Buffer, SharedLayout] = {
        tile: _layout(tile, names) for tile, names in users.items() if isinstance(tile, t.SharedTile)
    }
    return replace(kernel, shared=shared)


def _layout(tile: t.SharedTile, users: set[str]) -> SharedLayout:
    storage, itemsize, shape = tile.storage, tile.dtype.itemsize, tile.shape or (1,)
    order = storage.order or tuple(range(len(shape)))
    row = shape[order[-1]]
    padding = -row % storage.align + storage.padding
    strict = sorted(users & {"wgmma", "tma_load", "tma_store"})
    if strict and (padding or row * itemsize % VECTOR_BYTES):
        raise ScheduleError(
            f"{strict[0]} needs the rows of {tile.name} to be a multiple of {VECTOR_BYTES} bytes, with no "
            f"padding; they have {row * itemsize} bytes and {padding} elements of padding.",
            tile.location,
        )
    swizzle = storage.swizzle
    if swizzle is None:
        wanted = (
            users & {"wgmma", "stmatrix", "ldmatrix"} and not padding and row * itemsize % VECTOR_BYTES == 0
        )
        swizzle = swizzle_for(bank_conflicts([row], itemsize)) if wanted else 0
    if swizzle and row * itemsize % swizzle:
        raise ScheduleError(
            f"A swizzle of {swizzle} bytes does not divide the {row * itemsize}-byte rows of {tile.name}.",
            tile.location,
        )
    if swizzle or "wgmma" in users:
        strip = (swizzle or VECTOR_BYTES) // itemsize
    elif strict:
        strip = max(n for n in range(1, TMA_MAX_BOX + 1) if row % n == 0 and n * itemsize % VECTOR_BYTES == 0)
    else:
        strip = row
    return SharedLayout(shape, itemsize, order, strip, padding, swizzle)
