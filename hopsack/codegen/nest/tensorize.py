"""Checks that a tensorized stage is what its instruction does, and makes the statement for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hopsack.ir.errors import ScheduleError
from hopsack.ir.index import Condition, Index, symbols_in
from hopsack.ir.instructions import WGMMA, Instruction, Product, TensorCopy
from hopsack.ir.symbols import SymbolKind
from hopsack.ir.target import TMA_MAX_RANK
from hopsack.ir.tile import statements as t
from hopsack.ir.tile.boxes import limited_axis
from hopsack.ir.tile.expressions import Apply, Read, uncast
from hopsack.ir.tile.layouts import Digit
from hopsack.scheduler.primitives import queries
from hopsack.scheduler.primitives.queries import is_contraction, is_reduction, is_tf32
from hopsack.scheduler.primitives.stage import Stage, decisions_of, home_of
from hopsack.scheduler.primitives.windows import Window, window_of

_MEMORY = {"global": "global memory", "shared": "shared memory", "register": "registers"}


def _instruction(stage: Stage) -> Instruction:
    instruction = decisions_of(stage).instruction
    assert instruction
    return instruction


def refusal(stage: Stage, reason: str) -> ScheduleError:
    return queries.refusal(stage, f"Cannot use {_instruction(stage).name} for {stage}: {reason}", "tensorize")


def check_copy(stage: Stage, writes: Sequence[t.Write]) -> None:
    """Refuses a stage that does not move elements of the instruction's size between its two memories."""
    instruction, write = _instruction(stage), writes[0]
    source, destination = instruction.source, instruction.destination
    if is_reduction(stage) or isinstance(instruction, Product):
        raise refusal(stage, "wgmma is for matrix products, and matrix products take no other instruction.")
    if len(writes) > 1:
        raise refusal(stage, "it is an output placed inside another stage. Tensorize a cache of it.")
    if instruction.itemsize and stage.dtype.itemsize != instruction.itemsize:
        raise refusal(stage, f"it moves {instruction.itemsize * 8}-bit elements, not {stage.dtype}.")
    if write.buffer.memory != destination:
        raise refusal(stage, f"it writes to {_MEMORY[destination]}, not {_MEMORY[write.buffer.memory]}.")
    copied = write.value.source if isinstance(write.value, Read) else None
    if source and not (isinstance(copied, t.Buffer) and copied.memory == source):
        raise refusal(
            stage, f"the stage must be a plain copy from {_MEMORY[source]}. Add a cache_read or cache_write."
        )


def transfer(
    stage: Stage,
    tile: t.Tile,
    write: t.Write,
    cuts: Sequence[Condition],
    multicast: Digit | None,
    blanks: tuple[t.Blank, ...],
    unused: Sequence[Condition],
) -> t.Transfer:
    """`cuts` are the guards that are not the tensor's edge, where TMA clips by itself.

    Where one of `unused` fails, a load may bring anything.
    """
    instruction = _instruction(stage)
    assert isinstance(instruction, TensorCopy) and isinstance(write.value, Read)
    inside = {axis.name for axis in tile.axes}
    array, at = (
        (write.value.source, write.value.indices) if instruction.is_load else (write.buffer, write.indices)
    )
    assert isinstance(array, t.Global)
    limits = [*(~x.where for x in blanks[-1:] if x.number == 0), *unused] if instruction.is_load else cuts
    limit = next((x for x in limits if _can_clip(array, at, x, inside)), None)
    cuts = [cut for cut in cuts if cut != limit]
    blanks = tuple(blank for blank in blanks if ~blank.where != limit)
    ragged = [cut for cut in cuts if instruction.is_load or cut.symbols & inside]
    if ragged:
        raise refusal(
            stage, f"TMA clips only at the tensor's edge, but the tile is cut short by {ragged[0]}."
        )
    return t.Transfer(tile, (replace(write, guards=tuple(cuts)),), instruction, multicast, blanks, limit)


def _can_clip(array: t.Global, at: Sequence[Index], limit: Condition, inside: set[str]) -> bool:
    """Whether `limit` ends a run of rows that starts where memory says. Clipping there takes two axes."""
    axis = limited_axis(at, limit, inside)
    if axis is None or not SymbolKind.ARRAY.occurs_in(at[axis].partition(inside)[1]):
        return False
    is_strided = array.strides[axis].value not in (0, 1)
    return is_strided and sum(size.value != 1 for size in array.shape) + 2 <= TMA_MAX_RANK


def through_window(stage: Stage, write: t.Write, position: tuple[Index, ...]) -> t.Write:
    """Makes a load read its array as a strided view with the stage's own shape, at whose edges TMA clips."""
    assert isinstance(write.value, Read)
    window, array = window_of(stage), write.value.source
    assert isinstance(array, t.Global)
    if window is None or home_of(window.base).name != array.name:
        raise refusal(stage, f"it is not a strided view of {array.name}.")
    return replace(write, value=Read(array.dtype, view_of(array, window), position))


def view_of(array: t.Global, window: Window) -> t.Global:
    return replace(array, shape=window.shape, strides=window.strides, offset=window.offset)


def mma(stage: Stage, tile: t.Tile, write: t.Write, order: Sequence[str], first: Condition | None) -> t.Mma:
    """`order` names the tile's axes as they were given to `tensorize`."""
    value = write.value
    if not (is_contraction(stage) and isinstance(value, Apply)):
        raise refusal(stage, "it is not a matrix product.")
    axes = tuple(sorted(tile.axes, key=lambda axis: order.index(axis.name)))
    if [axis.name in tile.reduced for axis in axes] != [False, False, True]:
        raise refusal(
            stage, f"it takes axes (m, n, k), of which k is summed, not ({', '.join(map(str, axes))})."
        )
    if write.guards:
        raise refusal(stage, f"its tile is cut short by {write.guards[0]}. Split it in whole tiles.")
    operands = [uncast(factor) for factor in value.args]
    if not all(isinstance(x, Read) and not isinstance(x.source, t.Global) for x in operands):
        raise refusal(
            stage,
            "each operand must be cached in shared memory (A may be in registers), after any arithmetic on "
            "it, and K may be ragged only at the tensor's edge.",
        )
    m, n, k = axes
    reads = [x for x in operands if isinstance(x, Read)]
    a, b = sorted(reads, key=lambda read: not any(m.name in value.symbols for value in read.indices))
    for read, own, other in ((a, m, n), (b, n, m)):
        used = symbols_in(read.indices)
        if not {own.name, k.name} <= used or other.name in used:
            raise refusal(
                stage, f"{read.source.name} must vary with {own.name} and {k.name}, but not {other.name}."
            )
    if not isinstance(b.source, t.SharedTile):
        raise refusal(stage, f"its B operand, {b.source.name}, must be in shared memory. Swap m and n.")
    if WGMMA.sum_type(a.dtype, b.dtype, tf32=is_tf32(stage)) is not value.dtype:
        raise refusal(
            stage,
            f"it cannot sum {a.dtype} times {b.dtype} in {value.dtype}. It takes float16, bfloat16, fp8, "
            '8-bit integers, or float32 with precision="tf32".',
        )
    step, depth = WGMMA.n_step(n.extent, a.dtype.is_integer), WGMMA.k_bytes // a.dtype.itemsize
    if m.extent % WGMMA.m or not WGMMA.takes_n(n.extent, a.dtype.is_integer) or k.extent % depth:
        raise refusal(
            stage,
            f"the tile is {m.extent}x{n.extent}x{k.extent}. For {a.dtype}, m must be a multiple of "
            f"{WGMMA.m}, n of {step} up to {WGMMA.most_n}, and k of {depth}.",
        )
    return t.Mma(replace(tile, axes=axes), (write,), a, b, first)
