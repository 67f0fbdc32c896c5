"""Schedules a pointwise kernel whose operands are contiguous along another axis than its result.

Each block copies a tile of those operands to shared memory, 16 bytes at a time along their rows.
Each thread then gathers one word from each of several rows, and stores 16 bytes along the result's.
Rows are padded by one word, so that the lanes of a warp meet different banks both ways:

    16-bit elements     write: 8 lanes along a row, 4 words apart, x 4 rows       bank = 4 lane + row
                        read:  4 lanes down, 8 rows apart, x 8 words along        bank = 8 lane + word
"""

from __future__ import annotations

from collections.abc import Sequence

from hopsack.ir.index import ONE, Index
from hopsack.ir.target import BANK_BYTES, LINE_BYTES, VECTOR_BYTES, WARP
from hopsack.scheduler.analysis.powers import power_above
from hopsack.scheduler.analysis.segment import Segment, loops_along
from hopsack.scheduler.analysis.streams import Stream, assume_multiple, vector_width
from hopsack.scheduler.families.operands import Operand, operands_of
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.stage import Stage, schedule_of
from hopsack.scheduler.primitives.windows import window_of

TILE = (64, 64)
"""Along the result's contiguous axis, and along that of the operands."""
THREADS = 128
_SHORTEST = 16
"""Along a shorter axis, a few plain loads of one warp use all of a sector between them."""
_MOST_TILES = 4


def schedule_transpose(segment: Segment, streams: Sequence[Stream], axes: Sequence[Index]) -> bool:
    """Schedules the paired roots of `segment`, unless no operand needs turning. `axes` are in their order."""
    s, leader, down = segment.schedule, segment.leader, axes[-1]
    turned = [x for x in streams if abs(x.steps[down]) > 1 and any(x.steps[axis] == 1 for axis in axes)]
    if not turned or segment.reductions:
        return False
    across = next(axis for axis in axes if turned[0].steps[axis] == 1)
    if min(segment.count([down]), segment.count([across])) < _SHORTEST:
        return False
    operands = [x for x in operands_of(segment) if _lies_across(x, down, across)][:_MOST_TILES]
    if not operands:
        return False

    width = vector_width(segment, [x for x in streams if x not in turned], [[down]])
    itemsize = max(_stored(operand.stage).dtype.itemsize for operand in operands)
    word = max(BANK_BYTES // itemsize, 1)
    columns = max(min(TILE[1], TILE[1] * BANK_BYTES // itemsize), LINE_BYTES // itemsize)
    rows = min(TILE[0], max(power_above(segment.count([down])), WARP))
    lanes = min(WARP // width, rows // width, LINE_BYTES // VECTOR_BYTES if width > 1 else WARP)

    at = segment.roots[leader]
    (row,), (column,) = (loops_along(leader, at, [axis]) for axis in (down, across))
    row_block, row = leader.split(row, rows)
    row, element = leader.split(row, width)
    row_step, row_lane = leader.split(row, lanes)
    column_block, column = leader.split(column, columns)
    column, in_word = leader.split(column, word)
    column_step, column_thread = leader.split(column, min(THREADS // lanes, columns // word))
    inside = [column_thread, row_lane, column_step, in_word, row_step, element]
    outside = [loop for loop in leader.loops if loop not in (*inside, column_block, row_block)]
    leader.reorder(*outside, column_block, row_block, *inside)
    for loop in (*outside, column_block, row_block):
        leader.bind(loop, "block")
    leader.bind(column_thread, "thread").bind(row_lane, "thread").vectorize(element)
    leader.unroll(column_step).unroll(in_word).unroll(row_step)
    for operand in operands:
        _stage_tile(segment, operand, down, across, row_block)
    s.notes.append(
        f"{leader} is contiguous along another axis than {[x.stage for x in operands]}, so tiles of {rows} x "
        f"{columns} turn in shared memory, padded against bank conflicts."
    )
    return True


def _lies_across(operand: Operand, down: Index, across: Index) -> bool:
    window = window_of(operand.stage)
    if window is None or down not in operand.at or across not in operand.at:
        return False
    step = schedule_of(operand.stage).example(window.strides[operand.at.index(down)])
    return window.strides[operand.at.index(across)] is ONE and abs(step) > 1


def _stored(stage: Stage) -> Stage:
    window = window_of(stage)
    assert window
    return window.base


def _stage_tile(segment: Segment, operand: Operand, down: Index, across: Index, place: Axis) -> None:
    s = segment.schedule
    tile = s.cache_read(operand.stage, "shared", readers=operand.readers)
    row, column = loops_along(tile, operand.at, [down, across])
    width = assume_multiple(s, segment.sizes[across], VECTOR_BYTES // _stored(operand.stage).dtype.itemsize)
    others = [axis for axis in tile.axes if axis not in (row, column)]
    tile.set_layout(order=[*others, row, column], padding=max(BANK_BYTES // tile.dtype.itemsize, 1))

    lanes = min(LINE_BYTES // (width * tile.dtype.itemsize), WARP)
    column, element = tile.split(column, width)
    column_step, column_lane = tile.split(column, lanes)
    row_step, row_thread = tile.split(row, THREADS // lanes)
    tile.reorder(*others, row_thread, column_lane, row_step, column_step, element)
    tile.bind(row_thread, "thread").bind(column_lane, "thread")
    tile.unroll(row_step).unroll(column_step).vectorize(element).compute_at(segment.leader, place)
