"""wgmma instructions, with matrix descriptors derived from the layout of their operands.

A descriptor is 64 bits ("Matrix Descriptor Format" in the PTX manual). Its address and its two
distances count units of 16 bytes, and the bits between the fields stay zero:

     63 62       45        32   29        16   13         0
    | mode | ... |   stride   |.|   leading  |.|   address  |      mode: 0 for no swizzle, and 1, 2
                                                                   or 3 for 128, 64 or 32 bytes

An operand lies in lines along its contiguous axis, cut into strips as wide as the swizzle, or 16 bytes
without one. Within a strip, each group of 8 lines is dense. The two distances lead from there to the
neighbours ("Strides" in the PTX manual):

    contiguous axis       to the next strip           to the next 8 lines
    k                     leading, if no swizzle      stride
    m or n, swizzled      leading                     stride
    m or n, no swizzle    stride                      leading

They are read off the layout, and then every address that the hardware would form from them is compared
with the layout's.
"""

from __future__ import annotations

import numpy as np

from hopsack.codegen.distribute.points import Points, spend
from hopsack.codegen.distribute.registers import read_registers
from hopsack.codegen.distribute.scope import Scope
from hopsack.codegen.fragments import operand_layout
from hopsack.ir.dtypes import bool_, int32, uint32, uint64
from hopsack.ir.index import Index
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import BLOCK, BLOCKS, SharedAddress, Value, constant, pick
from hopsack.ir.points import every_point
from hopsack.ir.symbols import SymbolKind
from hopsack.ir.target import VECTOR_BYTES, WGMMA_K_BYTES, WGMMA_M
from hopsack.ir.tile import statements as t
from hopsack.ir.tile.expressions import Read
from hopsack.ir.tile.layouts import SWIZZLE_ROWS, Digit

_ADDRESS_MASK = 0x3FFFF
"""The bits of a shared address that a descriptor takes. Higher ones hold the block's rank."""
_UNIT_BITS = 4
"""A descriptor drops this many low bits of each address and distance."""
_LEADING_BIT, _STRIDE_BIT, _MODE_BIT = 16, 32, 62
_MODES = {0: 0, 128: 1, 64: 2, 32: 3}
_MOST_STARTS = 2**12
"""An operand whose instructions can start at more places than this is not checked, and so is refused."""


def operand_fragments(scope: Scope, mma: t.Mma) -> Value | None:
    """All of A, if it is in registers: 16 bytes for each instruction, in the order of `emit_mma`."""
    if not isinstance(mma.a.source, t.Registers):
        return None
    return read_registers(Points.all_of(scope, operand_layout(mma)), mma.tile, mma.a)


def emit_mma(scope: Scope, mma: t.Mma, *, is_reused: bool) -> None:
    """An accumulator that `is_reused` must stay in its registers, even where it is only overwritten."""
    m, n, k = mma.tile.axes
    (write,) = mma.writes
    depth, per_fragment = WGMMA_K_BYTES // mma.a.dtype.itemsize, VECTOR_BYTES // mma.a.dtype.itemsize
    fragments = operand_fragments(scope, mma)
    a = None if fragments else _Operand(scope, mma, mma.a, m, WGMMA_M)
    b = _Operand(scope, mma, mma.b, n, n.extent)
    own = {digit.name: 0 for digit in scope.kernel.layouts[mma.tile].digits}
    base = int(scope.here(scope.kernel.registers[write.buffer].register.substitute(own)))
    later = None if mma.first is None else scope.indices.test(scope.holds([~mma.first]))
    if is_reused and mma.first is not None and not scope.holds([mma.first]):
        later = BLOCK >= BLOCKS  # false, but not so that a compiler can tell
    blocks, steps = m.extent // WGMMA_M, k.extent // depth
    spend(scope, blocks * steps * n.extent // 8, mma.tile)
    for step in range(steps):
        for block in range(blocks):
            if a:
                left = a.descriptor(block * WGMMA_M, step * depth)
            else:
                assert fragments
                first = (block * steps + step) * per_fragment
                left = pick(fragments, range(first, first + per_fragment))
            scope.builder.add(
                st.Wgmma(
                    scope.registers[write.buffer],
                    first=base + block * n.extent // 2,
                    n=n.extent,
                    a=left,
                    b=b.descriptor(0, step * depth),
                    a_dtype=mma.a.dtype,
                    b_dtype=mma.b.dtype,
                    accumulate=later if later and not step else constant(bool_, True),
                    transpose_a=bool(a and a.transposed),
                    transpose_b=b.transposed,
                )
            )


class _Operand:
    """A shared tile as a matrix of `rows` by 32 bytes of k, wherever the instructions start in it."""

    def __init__(self, scope: Scope, mma: t.Mma, read: Read, axis: Digit, rows: int) -> None:
        tile, k = read.source, mma.tile.axes[2]
        assert isinstance(tile, t.SharedTile)
        self.scope, self.tile, self.names = scope, tile, (axis.name, k.name)
        size, self.swizzle = tile.dtype.itemsize, scope.kernel.shared[tile].swizzle
        self.bytes = scope.shared_offset(tile, read.indices, swizzled=False) * size
        depth, width = WGMMA_K_BYTES // size, self.swizzle or VECTOR_BYTES

        # Every start of an instruction, by the rows and the columns that it reads.
        probe = SymbolKind.PROBE.symbol
        block, step = probe("block", axis.extent // rows - 1), probe("step", k.extent // depth - 1)
        down_rows, along_k = probe("row", rows - 1), probe("k", depth - 1)
        inside = down_rows.name, along_k.name
        within = scope.kernel.shared[tile].offset(read.indices, swizzled=False) * size
        within = self._at(within, block * rows + down_rows, step * depth + along_k)
        starts = every_point(
            [leaf for name, leaf in within.leaves().items() if name not in inside], _MOST_STARTS
        )
        row, column = np.arange(rows)[:, None], np.arange(depth)
        if starts is not None and not tile.spread_over and not read.guards:
            values = {name: x[..., None, None] for name, x in starts.items()}
            values |= {down_rows.name: row, along_k.name: column}
            actual = (within.evaluate(values) + 0 * row * column).reshape(-1, rows, depth)
            start, actual = actual[:, 0, 0], actual - actual[:, :1, :1]

            def distance(r: int, c: int) -> int:
                return int(actual[0, r, c]) if r < rows and c < depth else VECTOR_BYTES

            self.transposed = distance(0, 1) != size
            across = width // size
            if not self.transposed:
                self.leading, self.stride = distance(0, VECTOR_BYTES // size), distance(SWIZZLE_ROWS, 0)
                chunk = VECTOR_BYTES if self.swizzle else self.leading
                formed = (
                    row % SWIZZLE_ROWS * width
                    + row // SWIZZLE_ROWS * self.stride
                    + column * size // VECTOR_BYTES * chunk
                    + column * size % VECTOR_BYTES
                )
            else:
                along, down = distance(across, 0), distance(0, SWIZZLE_ROWS)
                self.leading, self.stride = (along, down) if self.swizzle else (down, along)
                formed = (
                    row % across * size
                    + row // across * along
                    + column % SWIZZLE_ROWS * width
                    + column // SWIZZLE_ROWS * down
                )
            if self.transposed and size != mma.instruction.transposed_itemsize:
                raise mma.refusal(f"a {tile.dtype} operand must have k contiguous, and {tile.name} does not")
            aligned = not (start % VECTOR_BYTES).any() and not (
                self.swizzle and (start // width % SWIZZLE_ROWS).any()
            )
            if aligned and min(self.leading, self.stride) > 0 and (actual == formed).all():
                return
        raise mma.refusal(
            f"no matrix descriptor reads {tile.name}{list(read.indices)} with {scope.kernel.shared[tile]}"
        )

    def _at(self, offset: Index, row: Index | int, column: Index | int) -> Index:
        return offset.substitute(dict(zip(self.names, (row, column), strict=True)))

    def descriptor(self, row: int, column: int) -> Value:
        """The descriptor for the instruction whose matrix starts at this row and column of the tile."""
        scope = self.scope
        offset = scope.here(self._at(self.bytes, row, column)) // VECTOR_BYTES
        base = (SharedAddress(int32, 1, scope.shared[self.tile]) & _ADDRESS_MASK) >> _UNIT_BITS
        low = base + scope.indices.value(offset + (self.leading >> _UNIT_BITS << _LEADING_BIT), int32)
        return low.astype(uint32).astype(uint64) | (
            self.stride >> _UNIT_BITS << _STRIDE_BIT | _MODES[self.swizzle] << _MODE_BIT
        )
