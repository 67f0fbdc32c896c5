"""wgmma: its matrix descriptors, its register layouts, and its fence, commit and wait.

From a wgmma until its wait nothing else may touch the accumulator, so for that long it is kept as a
plain matrix, and the wait deals it back to the threads.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from hopsack.ir.dtypes import DType, float32
from hopsack.ir.kernel import statements as st
from hopsack.ir.target import VECTOR_BYTES, WARP, WARPGROUP, WGMMA_K_BYTES, WGMMA_M
from hopsack.runtime.simulator.bitsets import Array, flags, lowest, span
from hopsack.runtime.simulator.clocks import ORDER, order_only
from hopsack.runtime.simulator.memory import SHARED_BASE, Region, swizzled
from hopsack.runtime.simulator.registers import (
    READ,
    WRITE,
    assign,
    check_defined,
    check_free,
    element_set,
    fragment,
)
from hopsack.runtime.simulator.reports import Fault, Site
from hopsack.runtime.simulator.shadow import Access
from hopsack.runtime.simulator.state import Block, Group, Product, Warpgroup

# "Matrix Descriptor Format" in the PTX manual; `codegen/distribute/wgmma.py` draws the fields. They are
# stated again here, so that the simulator does not take the compiler's word for them.
_FIELD = 0x3FFF
_START_BIT, _LEADING_BIT, _STRIDE_BIT, _MODE_BIT = 0, 16, 32, 62
_KNOWN_BITS = _FIELD << _START_BIT | _FIELD << _LEADING_BIT | _FIELD << _STRIDE_BIT | 0b11 << _MODE_BIT
_SWIZZLE_OF_MODE = (0, 128, 64, 32)
_CORE_ROWS = 8
_TF32_BITS = np.uint32(0xFFFFE000)
"""The bits of a float32 that wgmma reads: the sign, the exponent and 10 bits of the fraction."""


@dataclass(frozen=True)
class _Operand:
    """Where a descriptor's matrix lies in shared memory."""

    region: Region
    chunks: Array
    """The numbers of the matrix's 16-byte chunks in the region, in rows along the contiguous axis."""
    cells: Array


@lru_cache(maxsize=1024)
def _decode(
    regions: tuple[Region, ...], rank: int, descriptor: int, rows: int, itemsize: int, transposed: bool
) -> _Operand:
    if descriptor & ~_KNOWN_BITS:
        raise Fault(f"Descriptor {descriptor:#018x} sets bits outside its address, offsets and swizzle mode.")
    start, leading, stride = (
        (descriptor >> bit & _FIELD) * VECTOR_BYTES for bit in (_START_BIT, _LEADING_BIT, _STRIDE_BIT)
    )
    swizzle = _SWIZZLE_OF_MODE[descriptor >> _MODE_BIT]
    width = swizzle or VECTOR_BYTES
    # Memory holds lines along the contiguous axis, cut into strips of `width` bytes, in groups of 8 lines.
    if transposed:
        lines, line_bytes = WGMMA_K_BYTES // itemsize, rows * itemsize
        next_strip, next_group = (leading, stride) if swizzle else (stride, leading)
    else:
        lines, line_bytes = rows, WGMMA_K_BYTES
        next_strip, next_group = leading, stride
    line, byte = np.arange(lines)[:, None], np.arange(0, line_bytes, VECTOR_BYTES)
    plain = (
        line // _CORE_ROWS * next_group
        + line % _CORE_ROWS * width
        + byte // width * next_strip
        + byte % width
    )
    addresses = swizzled(start + plain, swizzle) - SHARED_BASE
    first, end = int(addresses.min()), int(addresses.max()) + VECTOR_BYTES
    for region in regions:
        if any(buffer.start <= first and end <= buffer.start + buffer.size for buffer in region.buffers):
            places = addresses - region.start + rank * region.size
            return _Operand(region, places // VECTOR_BYTES, region.cells(places.ravel(), VECTOR_BYTES))
    holders = [b.name for region in regions for b in region.buffers if b.start <= first < b.start + b.size]
    raise Fault(
        f"Out-of-bounds read through descriptor {descriptor:#018x}: bytes {first} to {end} of shared memory "
        f"do not lie within {' or '.join(holders) or 'any buffer'}."
    )


@cache
def _as_float32(dtype: DType) -> Array:
    """The value of every bit pattern of an 8- or 16-bit type."""
    return np.arange(1 << dtype.bits, dtype=f"u{dtype.itemsize}").view(dtype.numpy).astype(np.float32)


def _widen(bits: Array, dtype: DType) -> Array:
    bits = bits.view(f"u{dtype.itemsize}")
    return (bits & _TF32_BITS).view(np.float32) if dtype is float32 else _as_float32(dtype).take(bits)


def _from_shared(
    block: Block, access: Access, descriptor: int, rows: int, dtype: DType, transposed: bool
) -> Array:
    """Reads the matrix of `rows` by K that `descriptor` points at."""
    if transposed and dtype.itemsize != 2:
        raise Fault(f"wgmma cannot transpose an operand of type {dtype}; only 16-bit ones.")
    regions = tuple(x for x in block.grid.regions.values() if x.buffers[0].part == block.cluster.part)
    operand = _decode(regions, block.rank, descriptor, rows, dtype.itemsize, transposed)
    memory = block.cluster.memory(operand.region)
    memory.shadow.read(operand.cells, access)
    matrix = _widen(memory.chunks.take(operand.chunks), dtype)
    return matrix.T if transposed else matrix


@cache
def _layout(count: int, run: int) -> Array:
    """Where each of `count` elements of each thread lies in a row-major matrix of 64 rows.

    Thread `32w + 4g + q` holds runs of elements from rows `16w + g` and `16w + g + 8` in turn. The
    four threads of a row hold neighbouring runs.
    """
    element, thread = np.arange(count)[:, None], np.arange(WARPGROUP)
    warp, lane = divmod(thread, WARP)
    row = warp * 16 + element // run % 2 * 8 + lane // 4
    column = element // (2 * run) * 4 * run + thread % 4 * run + element % run
    return np.asarray(row * (2 * count) + column)


def _gather(held: Array, run: int) -> Array:
    matrix = np.empty(held.size, held.dtype)
    matrix[_layout(len(held), run)] = held
    return matrix.reshape(WGMMA_M, -1)


def _check_fenced(warpgroup: Warpgroup, name: str, elements: int) -> None:
    if not warpgroup.has_fenced:
        raise Fault(f"Missing wgmma fence: no WgmmaFence comes before this warpgroup's first use of {name}.")
    read, written = warpgroup.unfenced[name]
    if touched := (read | written) & elements:
        raise Fault(
            f"Missing wgmma fence: {name}[{lowest(touched)}] has been touched, "
            "and no WgmmaFence that lists it follows."
        )


def _from_registers(group: Group, warpgroup: Warpgroup, site: Site, statement: st.Wgmma, time: int) -> Array:
    found = fragment(statement)
    assert found
    register, elements = found
    rows, used = slice(None) if elements is None else np.array(elements), element_set(register, elements)
    check_free(warpgroup, register.name, used)
    check_defined(group, register.name, rows, warpgroup.threads)
    _check_fenced(warpgroup, register.name, used)
    warpgroup.fragments[register.name, used] = time, site
    held = group.columns(group.registers[register.name][rows], warpgroup.threads)
    bits = np.ascontiguousarray(held.T).view(f"u{statement.a_dtype.itemsize}").T
    return _widen(_gather(bits, 4 // statement.a_dtype.itemsize), statement.a_dtype)


def multiply(group: Group, site: Site, statement: st.Wgmma, accumulates: Array, *descriptors: Array) -> None:
    block, register, count = group.block, statement.accumulator, statement.n // 2
    key, elements = (register.name, statement.first, count), span(statement.first, count)
    for threads, (accumulate, b_descriptor, *a_descriptor) in group.partition(accumulates, *descriptors):
        for warpgroup in group.active_warpgroups():
            if not warpgroup.threads & threads:
                continue
            if warpgroup.threads & ~threads:
                raise Fault(
                    "Wgmma under divergence: the threads of a warpgroup differ in a descriptor or in "
                    "`accumulate`."
                )
            _check_fenced(warpgroup, register.name, elements)
            time = block.timeline.tick()
            access = Access(site, time, warpgroup.agent, block.knowledge.common(warpgroup.threads))
            if a_descriptor:
                a = _from_shared(
                    block, access, a_descriptor[0], WGMMA_M, statement.a_dtype, statement.transpose_a
                )
            else:
                a = _from_registers(group, warpgroup, site, statement, time)
            b = _from_shared(
                block, access, b_descriptor, statement.n, statement.b_dtype, statement.transpose_b
            )
            matrix = a @ b.T  # exact for integers too: 32 products of 8-bit numbers stay under 2**24
            if register.dtype.is_integer:
                matrix = matrix.astype(np.int32)
            if key not in warpgroup.products:
                check_free(warpgroup, register.name, elements)
            if accumulate:
                matrix += _accumulator(group, warpgroup, key)
            warpgroup.products[key] = Product(matrix.astype(register.dtype.numpy, copy=False), time, site)
            block.must_outlive(warpgroup.agent, time, site)


def _accumulator(group: Group, warpgroup: Warpgroup, key: tuple[str, int, int]) -> Array:
    if key in warpgroup.products:
        return warpgroup.products[key].matrix
    name, first, count = key
    rows = slice(first, first + count)
    check_defined(group, name, rows, warpgroup.threads)
    return _gather(group.columns(group.registers[name][rows], warpgroup.threads), 2)


def fence(group: Group, site: Site, statement: st.WgmmaFence) -> None:
    for warpgroup in group.active_warpgroups():
        warpgroup.has_fenced = True
        for touched in warpgroup.unfenced.values():
            touched[READ] = 0
        for register in statement.registers:
            warpgroup.unfenced[register.name][WRITE] = 0


def commit(group: Group, site: Site, statement: st.WgmmaCommit) -> None:
    block = group.block
    for warpgroup in group.active_warpgroups():
        warpgroup.committed = block.timeline.tick()
        # A wgmma ends only once all four warps have issued it, so its wait also vouches for their past.
        clock = order_only(block.knowledge.release(warpgroup.threads))
        clock[ORDER, warpgroup.agent] = warpgroup.committed
        warpgroup.groups.append((warpgroup.committed, clock))


def wait(group: Group, site: Site, statement: st.WgmmaWait) -> None:
    listed = {register.name for register in statement.registers}
    for warpgroup in group.active_warpgroups():
        while len(warpgroup.groups) > statement.pending:
            warpgroup.retired, clock = warpgroup.groups.popleft()
            group.block.knowledge.acquire(warpgroup.threads, clock)
        warpgroup.fragments = {
            key: use for key, use in warpgroup.fragments.items() if use[0] > warpgroup.retired
        }
        for (name, first, count), product in list(warpgroup.products.items()):
            if name in listed and product.time <= warpgroup.retired:
                del warpgroup.products[name, first, count]
                held = np.zeros((count, len(group.ids)), product.matrix.dtype)
                column = int(flags(warpgroup.threads, group.threads).argmax())
                held[:, column : column + WARPGROUP] = product.matrix.take(_layout(count, 2))
                assign(group, name, slice(first, first + count), held, warpgroup.threads)
