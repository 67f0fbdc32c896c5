"""Brings a chain's operands, and the arrays that its scores read, on chip."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hopsack.ir.graph.nodes import position
from hopsack.ir.index import Index, symbols_in
from hopsack.ir.instructions import LDMATRIX, ldmatrix, tma_load
from hopsack.ir.target import LINE_BYTES
from hopsack.ir.tile.expressions import Read
from hopsack.scheduler.analysis.products import source_of
from hopsack.scheduler.analysis.segment import Segment
from hopsack.scheduler.analysis.subgraphs import ending_with, is_view
from hopsack.scheduler.families.attention.chain import Matrix
from hopsack.scheduler.families.attention.indirect import is_loaded_in_place
from hopsack.scheduler.families.common.arrays import strided
from hopsack.scheduler.families.family import Delegate
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.queries import nodes_of
from hopsack.scheduler.primitives.stage import Stage, schedule_of
from hopsack.scheduler.primitives.windows import is_stored


def store_source(matrix: Matrix) -> None:
    """Gives the arithmetic on an operand a kernel of its own, since every tile of the other reads it again."""
    if is_loaded_in_place(matrix):
        return
    stage = matrix.stage
    while is_view(stage) and not is_stored(stage):
        (stage,) = stage.producers
    if not is_stored(stage):
        stage.compute_root()
        schedule_of(stage).notes.append(
            f"{stage} is stored between kernels, as attention reads it many times."
        )


def contiguous_axis(matrix: Matrix) -> int | None:
    """The axis along which TMA can load an operand as it lies, or None if it must be copied first."""
    if is_loaded_in_place(matrix):
        return matrix.head
    layout = strided(matrix.stage, (matrix.head, matrix.long))
    return layout.contiguous if layout.fits_tma else None


def load_matrix(matrix: Matrix, contiguous: int | None, reader: Stage, delegate: Delegate) -> Stage:
    """Returns a shared tile of the operand, which TMA loads for `reader`."""
    s, source = schedule_of(reader), matrix.stage
    last = (matrix.head, matrix.long) if contiguous == matrix.long else (matrix.long, matrix.head)
    if contiguous is None:
        source = s.cache_read(source, "global", readers=[reader])
        source.set_layout(order=ending_with(source, *last), align=LINE_BYTES // source.dtype.itemsize)
        delegate(Segment.around([source]))
    tile = s.cache_read(source, "shared", readers=[reader])
    return tile.set_layout(order=ending_with(tile, *last)).tensorize(tile.axes, tma_load())


@dataclass(frozen=True)
class Extra:
    """An array that the scores read, with its axes along the queries and the keys of a tile."""

    stage: Stage
    row: int | None
    key: int | None

    @property
    def bytes_per_score(self) -> int:
        return self.stage.dtype.itemsize * (self.row is not None and self.key is not None)


def extras_of(scores: Stage, row: Index) -> list[Extra]:
    """The arrays worth fetching ahead: those with one value a row, and those along the keys that TMA takes."""
    key, found = position(len(scores.axes) - 1), []
    own = [node for node in nodes_of(scores) if isinstance(node, Read)]
    for read in own:
        stage = source_of(read)
        along = [[at for at, x in enumerate(read.indices) if own.name in x.symbols] for own in (row, key)]
        is_plain = all(
            read.indices[at] is own for axes, own in zip(along, (row, key), strict=True) for at in axes
        )
        if is_stored(stage) and is_plain and max(map(len, along)) <= 1 and symbols_in(read.indices):
            extra = Extra(stage, *(axes[0] if axes else None for axes in along))
            layout = strided(stage, [*along[1], *along[0]]) if along[1] else None
            is_alone = sum(other.source is stage for other in own) == 1
            if is_alone and (layout is None or (layout.fits_tma and layout.contiguous == extra.key)):
                found.append(extra)
    return found


def load_extras(
    extras: Sequence[Extra], scores: Stage, root: Stage, loop: Axis
) -> tuple[list[Stage], list[Stage]]:
    """Fetches values for a row into registers, in that `loop` of the root.

    Returns the shared tiles of the other arrays, and the registers that ldmatrix reads those into.
    """
    s, tiles, fragments = schedule_of(scores), [], []
    for extra in extras:
        if extra.key is None:
            s.cache_read(extra.stage, "register", readers=[scores]).compute_at(root, loop)
            continue
        tile = s.cache_read(extra.stage, "shared", readers=[scores])
        last = [axis for axis in (extra.row, extra.key) if axis is not None]
        tile.set_layout(order=ending_with(tile, *last), swizzle=None if extra.row is not None else 0)
        tiles.append(tile.tensorize(tile.axes, tma_load()))
        if extra.bytes_per_score == LDMATRIX.itemsize:
            fragment = s.cache_read(tile, "register")
            fragments.append(fragment.tensorize(fragment.axes, ldmatrix()))
    return tiles, fragments
