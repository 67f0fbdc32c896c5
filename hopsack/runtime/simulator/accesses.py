"""Loads and stores that threads make themselves: plain ones, matrices and `cp.async`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import Shared
from hopsack.ir.launch import Pointer
from hopsack.ir.target import VECTOR_BYTES, WARP
from hopsack.runtime.simulator.bitsets import Array, bitset, members
from hopsack.runtime.simulator.counters import bank_conflicts, request_sectors
from hopsack.runtime.simulator.functions import cast, implementation
from hopsack.runtime.simulator.memory import GlobalArray, SharedMemory, check_shared_range
from hopsack.runtime.simulator.reports import Fault, Site
from hopsack.runtime.simulator.shadow import Access
from hopsack.runtime.simulator.state import Group

_MATRIX_ROWS = 8


@dataclass(slots=True)
class _Batch:
    """The accesses of one statement that are not masked off, in a flat list."""

    group: Group
    site: Site
    rows: int
    """How many accesses each thread has, masked or not."""
    live: Array | None
    threads: Array
    slots: Array
    """For each access, its place when the lanes of all the warps' requests are numbered in one run."""
    access: Access

    def flat(self, value: Array) -> Array:
        """Spreads a value to one entry for each access. It may have a row for each, or one for all."""
        shape = self.rows, len(self.group.ids)
        entries = (value if value.shape == shape else np.broadcast_to(value, shape)).ravel()
        return (entries if self.live is None else entries[self.live]).astype(np.int64)


def _batch(group: Group, site: Site, rows: int, mask: Array | None, agents: int = 0) -> _Batch | None:
    """The accesses that `mask` lets through, if any. `agents` is the first agent of those that make them."""
    block = group.block
    slots = (np.arange(rows)[:, None] * (-(-block.grid.launch.block // WARP) * WARP) + group.ids).ravel()
    threads = group.ids if rows == 1 else np.tile(group.ids, rows)
    if (active := group.mask) is not None:
        mask = active if mask is None else mask & active
    live = None
    if mask is not None and not mask.all():
        live = np.flatnonzero(np.broadcast_to(mask, (rows, len(group.ids))))
        if not len(live):
            return None
        slots, threads = slots[live], threads[live]
    knowledge = block.knowledge
    time, clock = block.timeline.tick(), knowledge.common(group.active)
    access = Access(site, time, threads + (agents + knowledge.first), clock, (knowledge, threads))
    return _Batch(group, site, rows, live, threads, slots, access)


def _check_aligned(name: str, offsets: Array, addresses: Array, size: int) -> None:
    if (excess := addresses & (size - 1)).any():
        at = (excess != 0).argmax()
        raise Fault(
            f"Misaligned access to {name} at offset {offsets[at]}: it is {size} bytes wide, "
            f"and starts {excess[at]} bytes past a multiple of that."
        )


def _in_global(batch: _Batch, pointer: Pointer, offsets: Array, vector: int) -> tuple[GlobalArray, Array]:
    """Checks where a batch's accesses fall in global memory.

    Returns the array, and the position of each access in it.
    """
    block = batch.group.block
    array = block.grid.arrays[pointer.name]
    if block.grid.launch.dependent:
        is_write = isinstance(batch.site.statement, st.Store | st.Atomic)
        block.check_dependency(bitset(batch.threads), array, write=is_write)
    addresses = offsets * array.itemsize + array.address
    if vector > 1:
        _check_aligned(pointer.name, offsets, addresses, vector * array.itemsize)
    return array, offsets + array.origin


def _in_shards(
    batch: _Batch, statement: st.Load | st.Store | st.Atomic, ranks: Array | None
) -> Iterator[tuple[GlobalArray, Array | slice, Access]]:
    """Each array that a batch reaches in global memory, with the accesses that go there.

    That is the thread's own, the shards of `ranks`, or for `multimem` every shard. All are laid out alike.
    """
    grid, name = batch.group.block.grid, statement.buffer.name
    if grid.world and st.is_multimem(statement):
        for rank in range(grid.world.size):
            yield grid.world.visit(name, rank, batch.access), slice(None), batch.access
    elif grid.world and ranks is not None:
        named = batch.flat(ranks)
        for rank in np.unique(named).tolist():
            access = batch.access.only(chosen := named == rank)
            yield grid.world.visit(name, rank, access), chosen, access
    else:
        yield grid.arrays[name], slice(None), batch.access


def _read_global(batch: _Batch, statement: st.Load, positions: Array, ranks: Array | None) -> Array:
    vector, dtype = statement.vector, statement.result.dtype
    parts = [
        (chosen, shard.read(positions[chosen], vector, access).view(dtype.numpy))
        for shard, chosen, access in _in_shards(batch, statement, ranks)
    ]
    if statement.multimem:  # in order of rank, which the hardware does not promise
        fold = implementation(statement.multimem, dtype.computed, dtype.computed)
        total = reduce(fold, (cast(part, dtype, dtype.computed) for _, part in parts))
        return cast(total, dtype.computed, dtype)
    if len(parts) == 1:
        return parts[0][1]
    elements = np.empty((len(positions), vector), dtype.numpy)
    for chosen, part in parts:
        elements[chosen] = part.reshape(-1, vector)
    return elements


def _count_sectors(batch: _Batch, array: GlobalArray, slots: Array, positions: Array) -> None:
    addresses = (positions - array.origin) * array.itemsize + array.address
    batch.group.block.grid.counters.sectors[batch.site.label] += request_sectors(slots, addresses)


def _in_shared(
    batch: _Batch, buffer: Shared, offset: Array, size: int, rank: Array | None, *, write: bool
) -> tuple[Array, Array]:
    """Checks and records accesses of `size` bytes to shared memory.

    Returns that memory in pieces of this size, and the piece that each access touches.
    """
    block, itemsize = batch.group.block, buffer.dtype.itemsize
    offsets = batch.flat(offset)
    check_shared_range(buffer, offsets.min(), offsets.max() + size // itemsize - 1)
    addresses = offsets * itemsize + buffer.start
    _check_aligned(f"shared {buffer.name}", offsets, addresses, size)
    region = block.grid.regions[buffer.name]
    ranks = block.rank if rank is None else _visit_peers(batch, buffer, batch.flat(rank), write)
    places = addresses + (ranks * region.size - region.start)
    memory: SharedMemory = block.cluster.memory(region)
    record = memory.shadow.write if write else memory.shadow.read
    if isinstance(batch.site.statement, st.Atomic):
        record = memory.shadow.update
    record(region.cells(places, size), batch.access.repeated(size // region.cell))
    # Each block has banks of its own, so requests to different ranks do not conflict.
    slots = batch.slots if rank is None else batch.slots + ranks * (batch.slots[-1] // WARP + 1) * WARP
    block.grid.counters.bank_conflicts[batch.site.label] += bank_conflicts(slots, addresses, size)
    return memory.bytes.view(f"V{size}"), places // size


def _visit_peers(batch: _Batch, buffer: Shared, ranks: Array, write: bool) -> Array:
    block = batch.group.block
    for rank in np.unique(ranks).tolist():
        if rank != block.rank:
            threads = batch.threads[ranks == rank]
            peer = block.peer(rank, buffer, block.knowledge.common(bitset(threads)))
            peer.must_outlive(threads + block.knowledge.first, batch.access.time, batch.site)
            block.peer_readers |= 0 if write else bitset(threads)
    return ranks


def load(
    group: Group, site: Site, statement: st.Load, offset: Array, mask: Array | None, rank: Array | None
) -> None:
    result, buffer, vector = statement.result, statement.buffer, statement.vector
    rows, dtype = result.width // vector, result.dtype.numpy
    if (batch := _batch(group, site, rows, mask)) is None:
        group.registers[result.name] = np.zeros((result.width, 1), dtype)
        return
    if isinstance(buffer, Shared):
        pieces, which = _in_shared(batch, buffer, offset, vector * dtype.itemsize, rank, write=False)
        bits = pieces.take(which)
    else:
        array, positions = _in_global(batch, buffer, batch.flat(offset), vector)
        bits = _read_global(batch, statement, positions, rank)
        _count_sectors(batch, array, batch.slots, positions)
    elements = bits.view(dtype).reshape(-1, vector)
    if batch.live is not None:
        loaded, elements = elements, np.zeros((rows * len(group.ids), vector), dtype)
        elements[batch.live] = loaded
    group.registers[result.name] = elements.reshape(rows, -1, vector).swapaxes(1, 2).reshape(result.width, -1)


def store(
    group: Group,
    site: Site,
    statement: st.Store,
    offset: Array,
    value: Array,
    mask: Array | None,
    rank: Array | None,
) -> None:
    buffer, vector, rows = statement.buffer, statement.vector, len(offset)
    if (batch := _batch(group, site, rows, mask)) is None:
        return
    group.block.timeline.changes += 1
    value = np.broadcast_to(value.view(f"u{value.itemsize}"), (rows * vector, len(group.ids)))
    vectors = value.reshape(rows, vector, -1).swapaxes(1, 2).reshape(-1, vector)
    bits = (vectors if batch.live is None else vectors[batch.live]).ravel()
    if isinstance(buffer, Shared):
        pieces, which = _in_shared(batch, buffer, offset, vector * bits.itemsize, rank, write=True)
        pieces[which] = bits.view(pieces.dtype)
    else:
        array, positions = _in_global(batch, buffer, batch.flat(offset), vector)
        for shard, chosen, access in _in_shards(batch, statement, rank):
            shard.write(positions[chosen], vector, bits.reshape(-1, vector)[chosen].ravel(), access)
        _count_sectors(batch, array, batch.slots, positions)


def updated_places(
    group: Group, site: Site, statement: st.Atomic, offset: Array, mask: Array | None, rank: Array | None
) -> Iterator[tuple[Array, Array, Array]]:
    """Checks and records an atomic.

    Gives each memory that it reaches as bits, and for each thread that takes part its place there and its
    column in the registers.
    """
    if (batch := _batch(group, site, 1, mask)) is None:
        return
    buffer, columns = statement.buffer, np.searchsorted(group.ids, batch.threads)
    if isinstance(buffer, Shared):
        pieces, places = _in_shared(batch, buffer, offset, buffer.dtype.itemsize, rank, write=True)
        yield pieces.view(f"u{pieces.itemsize}"), places, columns
        return
    array, places = _in_global(batch, buffer, batch.flat(offset), 1)
    for shard, chosen, access in _in_shards(batch, statement, rank):
        shard.update(places[chosen], access)
        yield shard.data, places[chosen], columns[chosen]
    _count_sectors(batch, array, batch.slots, places)


def check_index(group: Group, statement: st.Load | st.Store | st.Atomic, index: Array, shape: Array) -> None:
    """Checks that the element which an access names lies within the array along each axis."""
    index, shape = (group.columns(value, group.active) for value in (index, shape))
    name, run = statement.buffer.name, statement.run
    outside = ((index < 0) | (index >= shape)).any(axis=0) | (index[-1] > shape[-1] - run)
    if (bad := outside | (index[-1] % run != 0)).any():
        at = bad.argmax()
        what = f"access to {name}{index[:, at].tolist()}" + f" and the next {run - 1}" * (run > 1)
        what += f" by thread {members(group.active)[at]}"
        if outside[at]:
            raise Fault(f"Out-of-bounds {what}; its shape is {tuple(shape[:, at].tolist())}.")
        raise Fault(f"Misaligned {what}; the last index must be a multiple of {run}.")


def _matrix_rows(
    group: Group, site: Site, buffer: Shared, offset: Array, matrices: int, *, write: bool
) -> tuple[Array, Array]:
    """Does what `_in_shared` does, for the rows of `ldmatrix` or `stmatrix`.

    Each row counts as an access by the lane that gives its offset.
    """
    batch = _batch(group, site, 1, group.ids[None] % WARP < matrices * _MATRIX_ROWS)
    assert batch
    return _in_shared(batch, buffer, offset, VECTOR_BYTES, None, write=write)


# Lane 4g + q holds elements 2q and 2q + 1 of row g of each matrix, or of column g if transposed.


def stmatrix(group: Group, site: Site, statement: st.Stmatrix, offset: Array, value: Array) -> None:
    matrices = len(value) // 2
    pieces, which = _matrix_rows(group, site, statement.buffer, offset, matrices, write=True)
    held = group.columns(value.view(np.uint16), group.active).reshape(matrices, 2, -1, 8, 4)
    rows = held.transpose((2, 0, 4, 1, 3) if statement.transpose else (2, 0, 3, 4, 1))
    pieces[which] = rows.ravel().view(pieces.dtype)


def ldmatrix(group: Group, site: Site, statement: st.Ldmatrix, offset: Array) -> None:
    result = statement.result
    matrices = result.width * result.dtype.itemsize // 4
    pieces, which = _matrix_rows(group, site, statement.buffer, offset, matrices, write=False)
    rows = pieces.take(which).view(np.uint16).reshape(-1, matrices, 8, 8)
    if statement.transpose:
        rows = rows.swapaxes(2, 3)
    held = np.ascontiguousarray(rows.reshape(-1, matrices, WARP, 2).swapaxes(1, 2))
    value = np.zeros((result.width, len(group.ids)), result.dtype.numpy)
    columns = np.searchsorted(group.ids, members(group.active))
    value[:, columns] = held.reshape(len(columns), -1).view(value.dtype).T
    group.registers[result.name] = value


def cp_async(
    group: Group,
    site: Site,
    statement: st.CpAsync,
    offset: Array,
    source_offset: Array,
    valid: Array | None,
    mask: Array | None,
) -> None:
    block, vector = group.block, statement.vector
    if (batch := _batch(group, site, len(offset), mask, block.timeline.copies)) is None:
        return
    array, positions = _in_global(batch, statement.source, batch.flat(source_offset), vector)
    counts = np.full(len(positions), vector) if valid is None else batch.flat(valid)
    bits = np.zeros((len(positions), vector), array.data.dtype)
    for count in np.unique(counts).tolist():
        if not 0 <= count <= vector:
            raise Fault(f"cp.async reads {count} elements of {array.name}; it may read 0 to {vector}.")
        if count:
            chosen = counts == count
            bits[chosen, :count] = array.read(positions[chosen], count, batch.access.only(chosen)).reshape(
                -1, count
            )
    if (reading := counts > 0).any():
        _count_sectors(batch, array, batch.slots[reading], positions[reading])
    pieces, which = _in_shared(batch, statement.buffer, offset, vector * array.itemsize, None, write=True)
    pieces[which] = bits.ravel().view(pieces.dtype)
    block.must_outlive(batch.access.agents, batch.access.time, site)
