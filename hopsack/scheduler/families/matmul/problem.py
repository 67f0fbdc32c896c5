"""Describes a matmul kernel's work: its operands and results, and the `Traits` that decide its tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod

from hopsack.ir.graph.nodes import position
from hopsack.ir.index import Index
from hopsack.ir.instructions import WGMMA
from hopsack.ir.target import VECTOR_BYTES, Target
from hopsack.ir.tile.expressions import Read
from hopsack.scheduler.analysis.products import (
    Dimensions,
    axis_in,
    dimensions_of,
    example_extents,
    factors,
    source_of,
)
from hopsack.scheduler.analysis.subgraphs import Subgraph, own_positions, subgraph_of
from hopsack.scheduler.families.common.arrays import Extra, Strided, describe_result, strided
from hopsack.scheduler.families.common.arrays import Side as Side
from hopsack.scheduler.families.matmul.rules import orientation
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.stage import Stage, schedule_of
from hopsack.scheduler.primitives.windows import is_stored, window_of

SIDES: tuple[Side, Side] = ("m", "n")


@dataclass(frozen=True, eq=False)
class Operand:
    stage: Stage
    side: Side
    long: int
    """Its axis along M or N."""
    k: int
    layout: Strided
    subgraph: Subgraph | None
    """The arithmetic that makes it, if it is not a view of an array."""
    raw: Operand | None = None
    """The one array of its own shape that this arithmetic reads, if TMA can load that."""

    @property
    def fits_tma(self) -> bool:
        """wgmma transposes only 16-bit operands."""
        return self.layout.fits_tma and (
            self.layout.contiguous == self.k or self.stage.dtype.itemsize == WGMMA.transposed_itemsize
        )


def _operand(
    read: Read, side: Side, dimension: int, dimensions: Dimensions, products: Sequence[Stage]
) -> Operand:
    stage, long, k = source_of(read), axis_in(read, dimension), axis_in(read, dimensions.k)
    window = window_of(stage)
    if is_stored(stage) or (window and window.base.dtype is stage.dtype):
        return Operand(stage, side, long, k, strided(stage, (k, long)), None)
    subgraph = subgraph_of({stage: own_positions(stage)})
    full = []
    for source, uses in subgraph.sources.items():
        if any(at is None or {position(long).name, position(k).name} <= _symbols(at) for at in uses):
            full.append(source)
    raw = None
    # Another reader, such as the transpose in `x @ x.T`, would see this operand's tile of the array.
    is_own = all(reader in products for reader in schedule_of(stage).stages if stage in reader.producers)
    if (
        is_own
        and len(full) == 1
        and (axes := subgraph.axes_of(full[0]))
        and subgraph.private_readers(full[0], [stage])
    ):
        whole = all(
            stage.shape[at] is size for at, size in zip(axes, full[0].shape, strict=True) if at is not None
        )
        layout = strided(full[0], (axes.index(k), axes.index(long)))
        if layout.fits_tma and whole:
            raw = Operand(full[0], side, axes.index(long), axes.index(k), layout, None)
    return Operand(stage, side, long, k, Strided(None, stage.dtype.itemsize, False), subgraph, raw)


def _symbols(indices: Sequence[Index]) -> set[str]:
    return {name for value in indices for name in value.symbols}


@dataclass(frozen=True)
class OperandTraits:
    """The operands on one side, as they pass through shared memory."""

    count: int
    itemsize: int
    k_major: bool
    by_tma: bool
    in_registers: bool
    line_alignment: int


@dataclass(frozen=True)
class Traits:
    """Everything but M, so that one set of kernels can be chosen for all M."""

    target: Target
    n: int
    k: int
    batch: int
    products: int
    itemsize: int
    is_integer: bool
    operands: tuple[OperandTraits, OperandTraits]
    results: tuple[tuple[int, Side | None, bool], ...]
    """For each result: its itemsize, its contiguous side, and whether TMA can store it."""
    extras: tuple[tuple[int, str, Side | None], ...]
    """For each input of the epilogue: its itemsize, its sides, and the contiguous one if TMA can load it."""
    operations: int
    """About how many instructions the epilogue takes for one element."""

    @property
    def promotes(self) -> bool:
        """Tensor cores sum fp8 products with too few bits, so each tile of K is added in float32."""
        return self.itemsize == 1 and not self.is_integer


class Problem:
    def __init__(self, products: Sequence[Stage], roots: Sequence[Stage]) -> None:
        self.products, self.schedule = list(products), schedule_of(products[0])
        dimensions = dimensions_of(products[0])
        assert dimensions
        self.dimensions = dimensions
        sizes = example_extents(products[0])
        rank = len(products[0].axes)
        self.m, self.n, self.k = sizes[dimensions.m], sizes[dimensions.n], prod(sizes[rank:])
        self.batch = prod(sizes[:rank]) // (self.m * self.n)
        self.n_multiple = gcd(self.n, VECTOR_BYTES)
        """All that scheduling needs to know of N: its largest power of two, up to 16."""
        left, right = (
            {read.source: read for read in side} for side in zip(*map(factors, products), strict=True)
        )
        self.operands = [_operand(read, "m", dimensions.m, dimensions, products) for read in left.values()]
        self.operands += [_operand(read, "n", dimensions.n, dimensions, products) for read in right.values()]

        self.results = []
        for root in roots:
            axes = orientation(products, roots, root)
            assert axes is not None
            self.results.append(describe_result(root, axes, m=axes[dimensions.m], n=axes[dimensions.n]))
        tops = {r.stage: tuple(position(r.axes.index(at)) for at in range(rank)) for r in self.results}
        self.epilogue = subgraph_of(tops, roots)
        self.extras = [extra for source in self.epilogue.sources if (extra := self._extra(source, roots))]

    def positions_in(self, stage: Stage) -> dict[Side, int]:
        """Where M and N are among the axes of a product, or of what rfactor made of it by adding axes."""
        added = len(stage.axes) - len(self.products[0].axes)
        return {"m": self.dimensions.m + added, "n": self.dimensions.n + added}

    def plane_of(self, stage: Stage) -> dict[Side, Axis]:
        return {side: stage.axes[at] for side, at in self.positions_in(stage).items()}

    def _extra(self, source: Stage, roots: Sequence[Stage]) -> Extra | None:
        axes = self.epilogue.axes_of(source)
        if source in self.products or not is_stored(source) or not axes:
            return None
        shape = self.products[0].shape
        if any(at is not None and shape[at] is not size for at, size in zip(axes, source.shape, strict=True)):
            return None
        sides: dict[Side, int] = {"n": self.dimensions.n, "m": self.dimensions.m}
        along = {side: axes.index(at) for side, at in sides.items() if at in axes}
        if not along or not self.epilogue.private_readers(source, roots):
            return None
        layout = strided(source, list(along.values()))
        contiguous = next(
            (side for side, at in along.items() if at == layout.contiguous and layout.fits_tma), None
        )
        return Extra(source, along, contiguous)

    def traits(self, operands: tuple[OperandTraits, OperandTraits]) -> Traits:
        dtype = self.operands[0].stage.dtype
        return Traits(
            self.schedule.target,
            self.n,
            self.k,
            self.batch,
            len(self.products),
            dtype.itemsize,
            dtype.is_integer,
            operands,
            tuple((r.stage.dtype.itemsize, r.contiguous, r.fits_tma) for r in self.results),
            tuple((x.stage.dtype.itemsize, "".join(sorted(x.along)), x.contiguous) for x in self.extras),
            self.epilogue.operations,
        )
