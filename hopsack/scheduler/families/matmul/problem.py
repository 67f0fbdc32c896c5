"""Describes a matmul kernel's work: its stages by role, and the `Traits` that decide its tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Literal, TypeAlias

from hopsack.ir.graph.nodes import position
from hopsack.ir.index import ONE, ZERO, Index
from hopsack.ir.target import LINE_BYTES, TMA_MAX_RANK, VECTOR_BYTES, Target
from hopsack.ir.tile.expressions import Read
from hopsack.scheduler.families.matmul.graph import Region, own_positions, region_of
from hopsack.scheduler.families.matmul.roles import (
    Roles,
    axis_in,
    factors,
    find_roles,
    orientation,
    source_of,
)
from hopsack.scheduler.primitives.stage import Stage, schedule_of
from hopsack.scheduler.primitives.windows import is_stored, window_of

Side: TypeAlias = Literal["m", "n"]
SIDES: tuple[Side, Side] = ("m", "n")


@dataclass(frozen=True)
class Strided:
    """How a stage lies in global memory, for the example arrays."""

    contiguous: int | None
    """Which of the axes asked about has stride 1."""
    alignment: int
    """Of every row, in bytes, up to 16."""
    fits_tma: bool
    line_alignment: int = LINE_BYTES
    """Of the distance between rows. A row of a tile that straddles two cache lines costs the L2 both."""


def strided(stage: Stage, axes: Sequence[int]) -> Strided:
    """`axes` are those that a tile extends along, the one best kept contiguous first."""
    s, window = schedule_of(stage), window_of(stage)
    if window is None or window.base.dtype is not stage.dtype:
        return Strided(None, stage.dtype.itemsize, False)
    sizes, strides = ([s.example(value) for value in values] for values in (window.shape, window.strides))
    contiguous = next((at for at in axes if window.strides[at] is ONE), None)
    if contiguous is None:
        contiguous = next((at for at in axes if sizes[at] == 1 or strides[at] == 1), None)
    others = [at for at, size in enumerate(sizes) if at != contiguous and size != 1]
    alignment = gcd(
        VECTOR_BYTES, s.example(window.address), *(strides[at] * stage.dtype.itemsize for at in others)
    )
    stepped = [at for at in others if at in axes or window.strides[at] is not ZERO]
    rank = len({*axes, *(at for at, size in enumerate(window.shape) if size.value != 1)})
    fits = contiguous is not None and alignment == VECTOR_BYTES and all(strides[at] > 0 for at in stepped)
    line = gcd(LINE_BYTES, *(strides[at] * stage.dtype.itemsize for at in others if at in axes))
    return Strided(contiguous, alignment, fits and rank <= TMA_MAX_RANK and max(sizes) < 2**31, line)


@dataclass(frozen=True, eq=False)
class Operand:
    stage: Stage
    side: Side
    long: int
    """Its axis along M or N, and `k`."""
    k: int
    layout: Strided
    region: Region | None
    """The arithmetic that makes it, if it is not a view of an array."""
    raw: Operand | None = None
    """The one array of its own shape that this arithmetic reads, if TMA can load that."""

    @property
    def fits_tma(self) -> bool:
        """wgmma transposes only 16-bit operands."""
        return self.layout.fits_tma and (self.layout.contiguous == self.k or self.stage.dtype.itemsize == 2)


def _operand(read: Read, side: Side, role: int, roles: Roles, products: Sequence[Stage]) -> Operand:
    stage, long, k = source_of(read), axis_in(read, role), axis_in(read, roles.k)
    assert long is not None and k is not None
    window = window_of(stage)
    if is_stored(stage) or (window and window.base.dtype is stage.dtype):
        return Operand(stage, side, long, k, strided(stage, (k, long)), None)
    region = region_of({stage: own_positions(stage)})
    full = []
    for source, uses in region.sources.items():
        if any(at is None or {position(long).name, position(k).name} <= _symbols(at) for at in uses):
            full.append(source)
    raw = None
    # Another reader, such as the transpose in `x @ x.T`, would see this operand's tile of the array.
    is_own = all(reader in products for reader in schedule_of(stage).stages if stage in reader.producers)
    if (
        is_own
        and len(full) == 1
        and (axes := region.axes_of(full[0]))
        and region.private_readers(full[0], [stage])
    ):
        whole = all(
            stage.shape[at] is size for at, size in zip(axes, full[0].shape, strict=True) if at is not None
        )
        layout = strided(full[0], (axes.index(k), axes.index(long)))
        if layout.fits_tma and whole:
            raw = Operand(full[0], side, axes.index(long), axes.index(k), layout, None)
    return Operand(stage, side, long, k, Strided(None, stage.dtype.itemsize, False), region, raw)


def _symbols(indices: Sequence[Index]) -> set[str]:
    return {name for value in indices for name in value.symbols}


@dataclass(frozen=True, eq=False)
class Result:
    """An array that the kernel stores. `axes` has its axis for each of the product's."""

    stage: Stage
    axes: tuple[int, ...]
    contiguous: Side | None
    alignment: int
    """In bytes, of the start and the length of every row."""
    fits_tma: bool


def describe_result(stage: Stage, axes: tuple[int, ...], roles: Roles) -> Result:
    layout = strided(stage, (axes[roles.n], axes[roles.m]))
    if layout.contiguous is None:
        return Result(stage, axes, None, stage.dtype.itemsize, False)
    alignment = gcd(
        layout.alignment, schedule_of(stage).example(stage.shape[layout.contiguous]) * stage.dtype.itemsize
    )
    side: Side = "n" if layout.contiguous == axes[roles.n] else "m"
    return Result(stage, axes, side, alignment, layout.fits_tma and alignment == VECTOR_BYTES)


@dataclass(frozen=True, eq=False)
class Extra:
    """An array that the epilogue reads along M, N or both, and that may be cached for it."""

    stage: Stage
    along: dict[Side, int]
    contiguous: Side | None
    """If TMA can load it."""


@dataclass(frozen=True)
class Stream:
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
    streams: tuple[Stream, Stream]
    results: tuple[tuple[int, Side | None, bool], ...]
    """Itemsize, contiguous side, and whether TMA can store it."""
    extras: tuple[tuple[int, str, Side | None], ...]
    """Itemsize, sides, and the contiguous one if TMA can load it."""
    operations: int
    """Of the epilogue, for one element."""

    @property
    def promotes(self) -> bool:
        """Tensor cores sum fp8 products with too few bits, so each tile of K is added in float32."""
        return self.itemsize == 1 and not self.is_integer


class Problem:
    def __init__(self, products: Sequence[Stage], roots: Sequence[Stage]) -> None:
        self.products, self.schedule = list(products), schedule_of(products[0])
        roles = find_roles(products[0])
        assert roles
        self.roles = roles
        sizes = [self.schedule.example(axis.extent) for axis in products[0].axes + products[0].reduce_axes]
        rank = len(products[0].axes)
        self.m, self.n, self.k = sizes[roles.m], sizes[roles.n], prod(sizes[rank:])
        self.batch = prod(sizes[:rank]) // (self.m * self.n)
        left, right = (
            {read.source: read for read in side} for side in zip(*map(factors, products), strict=True)
        )
        self.operands = [_operand(read, "m", roles.m, roles, products) for read in left.values()]
        self.operands += [_operand(read, "n", roles.n, roles, products) for read in right.values()]

        self.results = []
        for root in roots:
            axes = orientation(products, roots, root)
            assert axes is not None
            self.results.append(describe_result(root, axes, roles))
        tops = {r.stage: tuple(position(r.axes.index(at)) for at in range(rank)) for r in self.results}
        self.epilogue = region_of(tops, roots)
        self.extras = [extra for source in self.epilogue.sources if (extra := self._extra(source, roots))]

    def _extra(self, source: Stage, roots: Sequence[Stage]) -> Extra | None:
        axes = self.epilogue.axes_of(source)
        if source in self.products or not is_stored(source) or not axes:
            return None
        shape = self.products[0].shape
        if any(at is not None and shape[at] is not size for at, size in zip(axes, source.shape, strict=True)):
            return None
        sides: dict[Side, int] = {"n": self.roles.n, "m": self.roles.m}
        along = {side: axes.index(role) for side, role in sides.items() if role in axes}
        if not along or not self.epilogue.private_readers(source, roots):
            return None
        layout = strided(source, list(along.values()))
        contiguous = next(
            (side for side, at in along.items() if at == layout.contiguous and layout.fits_tma), None
        )
        return Extra(source, along, contiguous)

    def traits(self, streams: tuple[Stream, Stream]) -> Traits:
        dtype = self.operands[0].stage.dtype
        return Traits(
            self.schedule.target,
            self.n,
            self.k,
            self.batch,
            len(self.products),
            dtype.itemsize,
            dtype.is_integer,
            streams,
            tuple((r.stage.dtype.itemsize, r.contiguous, r.fits_tma) for r in self.results),
            tuple((x.stage.dtype.itemsize, "".join(sorted(x.along)), x.contiguous) for x in self.extras),
            self.epilogue.operations,
        )
