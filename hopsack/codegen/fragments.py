"""The register layouts that wgmma dictates ("Register Fragments" in the PTX manual).

Each warp has 16 of the 64 rows. Within every 8 rows, lane `4 * row + quad` holds:

    accumulator, and A of a 16-bit type       column  0  1  2  3  4  5  6  7
                                              quad    0  0  1  1  2  2  3  3

An A operand always gives a quad 4 bytes of every 16.
"""

from __future__ import annotations

from hopsack.ir.index import Index
from hopsack.ir.target import BANK_BYTES, WARP, WGMMA_K_BYTES, WGMMA_M
from hopsack.ir.tile import statements as t
from hopsack.ir.tile.layouts import Digit, Layout, flatten


def thread_digit(stride: int, extent: int) -> Digit:
    return Digit.of(f"t{stride}x{extent}", extent, "thread", stride)


_WARP, _ROW, _QUAD = thread_digit(WARP, 4), thread_digit(4, 8), thread_digit(1, 4)


def accumulator_layout(mma: t.Mma) -> Layout:
    m, n, _ = mma.tile.axes
    block, half = _local(m, "block", m.extent // WGMMA_M), _local(m, "half", 2)
    group, pair = _local(n, "group", n.extent // 8), _local(n, "pair", 2)
    axes = {m.name: _number(block, _WARP, half, _ROW), n.name: _number(group, _QUAD, pair)}
    return _layout(axes, block, group, half, pair)


def operand_layout(mma: t.Mma) -> Layout:
    m, _, k = mma.tile.axes
    itemsize = mma.a.dtype.itemsize
    block, half = _local(m, "block", m.extent // WGMMA_M), _local(m, "half", 2)
    step, chunk = _local(k, "step", k.extent * itemsize // WGMMA_K_BYTES), _local(k, "chunk", 2)
    word = _local(k, "word", BANK_BYTES // itemsize)
    axes = {m.name: _number(block, _WARP, half, _ROW), k.name: _number(step, chunk, _QUAD, word)}
    return _layout(axes, block, step, chunk, half, word)


def _local(axis: Digit, part: str, extent: int) -> Digit:
    return Digit.of(f"{axis.name}.{part}", extent, "local")


def _number(*digits: Digit) -> Index:
    return flatten([digit.symbol for digit in digits], [digit.extent for digit in digits])


def _layout(axes: dict[str, Index], *local: Digit) -> Layout:
    return Layout((_WARP, _ROW, _QUAD, *(digit for digit in local if digit.extent > 1)), axes)
