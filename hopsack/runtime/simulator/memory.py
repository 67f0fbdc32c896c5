"""The bytes of global and shared memory, and which of them exist and have been written."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hopsack.ir.kernel.values import Shared
from hopsack.ir.target import LINE_BYTES, RESERVED_SHARED_BYTES, VECTOR_BYTES
from hopsack.runtime.simulator.bitsets import Array
from hopsack.runtime.simulator.clocks import Timeline
from hopsack.runtime.simulator.reports import Fault
from hopsack.runtime.simulator.shadow import Access, Shadow

GAP, UNWRITTEN, WRITTEN = range(3)

SHARED_BASE = RESERVED_SHARED_BYTES
"""The address of a block's first byte of shared memory."""


def consecutive(firsts: Array, count: int) -> Array:
    """`count` numbers from each of `firsts`, in one flat list."""
    return firsts if count == 1 else (firsts[:, None] + np.arange(count)).ravel()


class GlobalArray:
    """An array as a flat run of elements, from its lowest address to its highest.

    A position counts from the lowest address, and an offset from the array's first element.
    """

    def __init__(self, name: str, array: Array, *, written: bool) -> None:
        self.name, self.shape, self.itemsize = name, array.shape, array.itemsize
        self.strides = tuple(stride // array.itemsize for stride in array.strides)
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        self.origin = -sum(min(reach, 0) for reach in reaches) if array.size else 0
        count = 1 + sum(map(abs, reaches)) if array.size else 0
        self.address = array.ctypes.data % VECTOR_BYTES if array.size else 0
        backwards = tuple(axis for axis, reach in enumerate(reaches) if reach < 0)
        ascending = np.flip(array, backwards) if backwards else array
        self.data = as_strided(ascending.view(f"u{self.itemsize}"), (count,), (self.itemsize,))
        self.state: Array | None = None
        """`GAP`, `UNWRITTEN` or `WRITTEN` for each position, or None if all are `WRITTEN`."""
        if count and not (written and (ascending.flags.c_contiguous or ascending.flags.f_contiguous)):
            self.state = np.zeros(count, np.uint8)
            self._state_of_elements()[...] = WRITTEN if written else UNWRITTEN
        self.elements = array
        self.addresses = range(self.data.ctypes.data, self.data.ctypes.data + count * self.itemsize)
        self.watch(None)

    def watch(self, shadow: Shadow | None, base: int = 0, cell_bytes: int = 1) -> None:
        """Records accesses in `shadow` from now on, whose cell 0 starts at the address `base`."""
        self._shadow, self._lead, self._cell_bytes = shadow, self.addresses.start - base, cell_bytes

    def name_at(self, address: int) -> str:
        return self._name((address - self.addresses.start) // self.itemsize)

    def check_range(self, lowest: int, highest: int, verb: str) -> None:
        if lowest < 0 or highest >= len(self.data):
            raise self._outside(lowest if lowest < 0 else highest, verb)

    def read(self, firsts: Array, count: int, access: Access) -> Array:
        """The bits of `count` elements from each position."""
        positions = self._readable(firsts, count)
        if self._shadow:
            self._shadow.read(*self._cells(firsts, count, access))
        return self.data.take(positions)

    def update(self, positions: Array, access: Access) -> None:
        """Checks and records an atomic at each position."""
        assert self._shadow
        self._shadow.update(*self._cells(self._readable(positions, 1), 1, access))

    def _readable(self, firsts: Array, count: int) -> Array:
        self.check_range(firsts.min(), firsts.max() + count - 1, "read")
        positions = consecutive(firsts, count)
        if self.state is not None and (state := self.state.take(positions)).min() != WRITTEN:
            position = positions[state.argmin()]
            if state.min() == GAP:
                raise self._outside(position, "read")
            raise Fault(f"Read of {self._name(position)}, which was never written.")
        return positions

    def write(self, firsts: Array, count: int, bits: Array, access: Access) -> None:
        self.check_range(firsts.min(), firsts.max() + count - 1, "write")
        if not self.data.flags.writeable:
            raise Fault(f"Write to {self.name}, which is read-only.")
        positions = consecutive(firsts, count)
        if self.state is not None:
            if not (state := self.state.take(positions)).all():
                raise self._outside(positions[state.argmin()], "write")
            self.state[positions] = WRITTEN
        assert self._shadow
        self._shadow.write(*self._cells(firsts, count, access))
        self.data[positions] = bits

    def unwritten(self) -> Array:
        """The indices of the elements that nothing has written."""
        return np.argwhere(self._state_of_elements() != WRITTEN) if self.state is not None else np.empty(0)

    def _cells(self, firsts: Array, count: int, access: Access) -> tuple[Array, Access]:
        each = -(-count * self.itemsize // self._cell_bytes)
        cells = (np.multiply(firsts, self.itemsize, dtype=np.int64) + self._lead) // self._cell_bytes
        return consecutive(cells, each), access.repeated(each)

    def _state_of_elements(self) -> Array:
        return np.ndarray(self.shape, np.uint8, self.state, self.origin, self.strides)

    def _name(self, position: int) -> str:
        return f"{self.name} at offset {position - self.origin}"

    def _outside(self, position: int, verb: str) -> Fault:
        return Fault(
            f"Out-of-bounds {verb} of {self._name(position)}: no element lies there in an array "
            f"of shape {self.shape} and strides {self.strides}."
        )


@dataclass(frozen=True, eq=False)
class Region:
    """A stretch of shared memory that holds one buffer, or several that overlap."""

    buffers: tuple[Shared, ...]
    start: int
    size: int
    cell: int
    """The size in bytes of a cell, which is that of the smallest access to any of the buffers."""

    def cells(self, places: Array, size: int) -> Array:
        """The cells of `size` bytes from each place. A place counts bytes over all ranks' regions."""
        return consecutive(places // self.cell, size // self.cell)


def plan_regions(buffers: Iterable[Shared], smallest: Mapping[str, int]) -> dict[str, Region]:
    """Gives each buffer its region. `smallest` has the bytes of its smallest access, if that is under 16."""
    runs: list[tuple[int, int, tuple[Shared, ...]]] = []
    for buffer in sorted(buffers, key=lambda buffer: (buffer.part, buffer.start)):
        start = buffer.start // VECTOR_BYTES * VECTOR_BYTES
        stop = -(-(buffer.start + buffer.size) // VECTOR_BYTES) * VECTOR_BYTES
        if runs and start < runs[-1][1] and buffer.part == runs[-1][2][0].part:
            runs[-1] = runs[-1][0], max(stop, runs[-1][1]), (*runs[-1][2], buffer)
        else:
            runs.append((start, stop, (buffer,)))
    regions: dict[str, Region] = {}
    for start, stop, held in runs:
        cell = min(smallest.get(buffer.name, VECTOR_BYTES) for buffer in held)
        regions |= dict.fromkeys([buffer.name for buffer in held], Region(held, start, stop - start, cell))
    return regions


class SharedMemory:
    """The contents of one region, in all the blocks of a cluster."""

    def __init__(self, region: Region, timeline: Timeline) -> None:
        ranks = timeline.launch.cluster

        def name(cell: int) -> str:
            rank, place = divmod(cell * region.cell, region.size)
            address = region.start + place
            holders = [b for b in region.buffers if b.start <= address < b.start + b.size]
            names = " and ".join(f"{b.name}[{(address - b.start) // b.dtype.itemsize}]" for b in holders)
            return f"shared {names} of rank {rank}" if ranks > 1 else f"shared {names}"

        self.bytes = np.zeros(ranks * region.size, np.uint8)
        self.chunks = self.bytes.view(f"V{VECTOR_BYTES}")
        self.shadow = Shadow(timeline, len(self.bytes) // region.cell, name, shared=True)


def check_shared_range(buffer: Shared, lowest: int, highest: int) -> None:
    """Checks the first and the last element that an access touches."""
    count = buffer.size // buffer.dtype.itemsize
    if lowest < 0 or highest >= count:
        offset = lowest if lowest < 0 else highest
        raise Fault(f"Out-of-bounds access to shared {buffer.name}[{offset}], which has {count} elements.")


def swizzled(addresses: Array, width: int) -> Array:
    """The addresses at which TMA and wgmma find these bytes, under a swizzle of `width` bytes.

    The low bits of the number of each 128-byte line flip those of the number of the 16-byte chunk in it.
    """
    return (
        addresses ^ (addresses // LINE_BYTES % (width // VECTOR_BYTES) * VECTOR_BYTES) if width else addresses
    )
