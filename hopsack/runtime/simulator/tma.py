"""Tensor maps, and the TMA loads and stores that copy boxes through them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import Shared
from hopsack.ir.launch import TensorMap
from hopsack.ir.target import SWIZZLES, TMA_MAX_BOX, TMA_MAX_RANK, TMA_SHARED_ALIGNMENT, VECTOR_BYTES
from hopsack.runtime.simulator import mbarriers
from hopsack.runtime.simulator.bitsets import Array, members
from hopsack.runtime.simulator.clocks import ORDER
from hopsack.runtime.simulator.counters import row_sectors
from hopsack.runtime.simulator.memory import GlobalArray, Region, check_shared_range, swizzled
from hopsack.runtime.simulator.reports import Fault, Site
from hopsack.runtime.simulator.shadow import Access
from hopsack.runtime.simulator.state import Block, Group

# The limits of `cuTensorMapEncodeTiled` in the CUDA driver API: elements along an axis, and bytes.
_MAX_SIZE = 2**32
_STRIDE_LIMIT = 2**40


@dataclass(frozen=True)
class _Window:
    """The part of a box that lies inside the tensor."""

    slices: tuple[slice, ...]
    """The range of the box that is inside the tensor along each axis, outermost first."""
    rows: Array
    """The position in the array at which each row begins."""
    length: int


class EncodedMap:
    """A tensor map with its sizes worked out. Axes are innermost first, and strides count bytes."""

    def __init__(self, spec: TensorMap, array: GlobalArray, values: Mapping[str, int]) -> None:
        self.spec, self.array, self.itemsize = spec, array, spec.dtype.itemsize
        self.shape = [int(size.evaluate(values)) for size in spec.shape]
        self.strides = [self.itemsize, *(int(stride.evaluate(values)) for stride in spec.strides)]
        self.offset = int(spec.offset.evaluate(values))
        self.box_bytes = prod(spec.box) * self.itemsize
        if 0 not in self.shape and (problem := self._refusal()):
            raise Fault(f"The driver would refuse tensor map {spec.name} of {spec.array}: {problem}.")
        if 0 not in self.shape and spec.box[0] * self.itemsize < spec.swizzle:
            raise Fault(
                f"Tensor map {spec.name} of {spec.array} has box rows of {spec.box[0] * self.itemsize} "
                "bytes; "
                f"the simulator knows the layout only of rows that fill the {spec.swizzle}-byte swizzle."
            )

    def _refusal(self) -> str | None:
        box, swizzle, rank = self.spec.box, self.spec.swizzle, len(self.shape)
        if not 1 <= rank <= TMA_MAX_RANK or not rank == len(box) == len(self.strides):
            return (
                f"it has {rank} axes, {len(self.strides) - 1} strides and a box of {box}; "
                f"the rank must be 1 to {TMA_MAX_RANK}"
            )
        if excess := (self.array.address + self.offset) % VECTOR_BYTES:
            return f"its address is {excess} bytes past a multiple of {VECTOR_BYTES}"
        if not all(1 <= size <= _MAX_SIZE for size in self.shape):
            return f"its shape is {self.shape}, and each size must be 1 to 2**32"
        for stride in self.strides[1:]:
            if stride % VECTOR_BYTES or not 0 <= stride < _STRIDE_LIMIT:
                return (
                    f"a stride is {stride} bytes, and must be a multiple of {VECTOR_BYTES} from 0 up to 2**40"
                )
        if not all(1 <= size <= TMA_MAX_BOX for size in box):
            return f"its box is {box}, and each size must be 1 to {TMA_MAX_BOX}"
        row = box[0] * self.itemsize
        if row % VECTOR_BYTES:
            return f"a row of its box has {row} bytes, not a multiple of {VECTOR_BYTES}"
        if swizzle not in SWIZZLES:
            return f"its swizzle is {swizzle}, not one of {SWIZZLES}"
        if swizzle and row > swizzle:
            return f"a row of its box has {row} bytes, more than its swizzle of {swizzle}"
        return None

    def window(self, coordinates: list[int], *, store: bool) -> _Window | None:
        """The part of the box at `coordinates` that lies inside the tensor.

        It counts elements of the array, whose type may differ from the map's.
        """
        name, itemsize = self.spec.name, self.array.itemsize
        if 0 in self.shape:
            raise Fault(f"Tensor map {name} is used, but has the empty shape {self.shape}.")
        if coordinates[0] * self.itemsize % VECTOR_BYTES:
            raise Fault(
                f"Misaligned box of {name} at {coordinates}: "
                f"its rows must start at a multiple of {VECTOR_BYTES} bytes."
            )
        if store and min(coordinates) < 0:
            raise Fault(
                f"Out-of-bounds store through {name} at {coordinates}: "
                "a store's coordinates cannot be negative."
            )
        slices = [
            slice(max(-at, 0), min(size - at, extent))
            for at, size, extent in zip(coordinates, self.shape, self.spec.box, strict=True)
        ]
        if any(part.start >= part.stop for part in slices):
            return None
        first = self.offset + sum(
            (at + part.start) * stride
            for at, part, stride in zip(coordinates, slices, self.strides, strict=True)
        )
        first = (first + 2**63) % 2**64 - 2**63  # addresses wrap around
        rows = np.array([first // itemsize + self.array.origin])
        for part, stride in zip(slices[:0:-1], self.strides[:0:-1], strict=True):
            rows = (rows[:, None] + np.arange(part.stop - part.start) * (stride // itemsize)).ravel()
        row = slice(slices[0].start * self.itemsize // itemsize, slices[0].stop * self.itemsize // itemsize)
        return _Window((*slices[:0:-1], row), rows, row.stop - row.start)

    def empty_box(self) -> Array:
        return (
            np.zeros(self.box_bytes, np.uint8).view(self.array.data.dtype).reshape(*self.spec.box[:0:-1], -1)
        )


@lru_cache(maxsize=256)
def _box_places(region: Region, buffer: Shared, offset: int, size: int, swizzle: int) -> tuple[Array, Array]:
    """The 16-byte chunks and the cells of rank 0 that hold a box, in the box's own order."""
    itemsize = buffer.dtype.itemsize
    start = buffer.start + offset * itemsize
    if start % TMA_SHARED_ALIGNMENT:
        raise Fault(
            f"Misaligned box in shared {buffer.name}[{offset}]: it starts at byte {start}, "
            f"and TMA needs a multiple of {TMA_SHARED_ALIGNMENT}."
        )
    addresses = swizzled(np.arange(start, start + size, VECTOR_BYTES), swizzle)
    check_shared_range(buffer, offset, (addresses.max() + VECTOR_BYTES - 1 - buffer.start) // itemsize)
    places = addresses - region.start
    return places // VECTOR_BYTES, region.cells(places, VECTOR_BYTES)


def _count_sectors(block: Block, site: Site, array: GlobalArray, window: _Window) -> None:
    addresses = (window.rows - array.origin) * array.itemsize + array.address
    block.grid.counters.sectors[site.label] += row_sectors(addresses, window.length * array.itemsize)


def load(
    group: Group,
    site: Site,
    statement: st.TmaLoad,
    offsets: Array,
    slots: Array,
    multicast: Array | None,
    *corner: Array,
) -> None:
    block, buffer = group.block, statement.buffer
    encoded, region = block.grid.tensor_maps[statement.tensor_map.name], block.grid.regions[buffer.name]
    memory = block.cluster.memory(region)
    multicast = np.array(1 << block.rank) if multicast is None else multicast
    for thread, (offset, slot, ranks, *coordinates) in group.each_thread(offsets, slots, multicast, *corner):
        if not 0 < ranks < 1 << len(block.cluster.blocks):
            raise Fault(
                f"The multicast mask is {ranks:#b}; "
                f"it must name some of the cluster's {len(block.cluster.blocks)} ranks."
            )
        block.check_dependency(1 << thread, encoded.array, write=False)
        time, clock = block.timeline.tick(), block.knowledge.release(1 << thread)
        chunks, cells = _box_places(region, buffer, offset, encoded.box_bytes, encoded.spec.swizzle)
        owners = [block.peer(rank, buffer, clock) for rank in members(ranks).tolist()]
        barriers = [mbarriers.find(None, owner, statement.barrier.buffer, slot, clock) for owner in owners]
        box = encoded.empty_box()
        if window := encoded.window(coordinates, store=False):
            access = Access(site, time, barriers[0].agent, clock)
            inside = box[window.slices]
            inside[...] = encoded.array.read(window.rows, window.length, access).reshape(inside.shape)
            _count_sectors(block, site, encoded.array, window)
        for owner, barrier in zip(owners, barriers, strict=True):
            base = owner.rank * region.size
            memory.shadow.write(cells + base // region.cell, Access(site, time, barrier.agent, clock))
            memory.chunks[chunks + base // VECTOR_BYTES] = box.ravel().view(memory.chunks.dtype)
            owner.must_outlive(barrier.agent, time, site)
            barrier.transfer(encoded.box_bytes, clock)


def store(group: Group, site: Site, statement: st.TmaStore, offsets: Array, *corner: Array) -> None:
    block, buffer, timeline = group.block, statement.buffer, group.block.timeline
    encoded, region = block.grid.tensor_maps[statement.tensor_map.name], block.grid.regions[buffer.name]
    memory, array, base = block.cluster.memory(region), encoded.array, block.rank * region.size
    for thread, (offset, *coordinates) in group.each_thread(offsets, *corner):
        block.check_dependency(1 << thread, array, write=True)
        time, clock = timeline.tick(), block.knowledge.release(1 << thread)
        agent = timeline.stores + block.knowledge.first + thread
        chunks, cells = _box_places(region, buffer, offset, encoded.box_bytes, encoded.spec.swizzle)
        block.must_outlive(agent, time, site)
        if not (window := encoded.window(coordinates, store=True)):
            continue
        outer, shape = window.slices[:-1], (*encoded.spec.box[:0:-1], -1)
        used = cells.reshape(shape)[(*outer, slice(-(-window.length * array.itemsize // region.cell)))]
        memory.shadow.read(used.ravel() + base // region.cell, Access(site, time, agent, clock))
        # The hardware clips a row only to whole 16-byte chunks, and so writes past a ragged end.
        length = window.length + -window.length % (VECTOR_BYTES // array.itemsize)
        box = memory.chunks.take(chunks + base // VECTOR_BYTES).view(array.data.dtype).reshape(shape)
        bits = box[(*outer, slice(length))].ravel()
        try:
            array.write(window.rows, length, bits, Access(site, time, timeline.unobservable, clock))
        except Fault as fault:
            if length == window.length:
                raise
            raise Fault(
                f"{fault} A TMA store rounds each row up to 16 bytes: {window.length} elements to {length}."
            ) from None
        _count_sectors(block, site, array, window)


def commit(group: Group, site: Site, statement: st.BulkCommit) -> None:
    for thread in members(group.active).tolist():
        group.block.bulk_groups[thread].append(group.block.timeline.now)


def wait(group: Group, site: Site, statement: st.BulkWait) -> None:
    block, timeline = group.block, group.block.timeline
    if timeline.stores == timeline.tensor_cores:  # the kernel has no TMA store
        return
    retired: dict[int, int] = {}
    for thread, commits in block.bulk_groups.items():
        while group.active >> thread & 1 and len(commits) > statement.pending:
            retired[thread] = commits.popleft()
    for thread, time in retired.items():
        agent = timeline.stores + block.knowledge.first + thread
        if block.has_issued(agent):
            block.knowledge.acquire(1 << thread, timeline.event(agent, time, ORDER))


def prefetch(group: Group, site: Site, statement: st.PrefetchTensorMap) -> None:
    """Does nothing, since a prefetch only warms a cache."""
