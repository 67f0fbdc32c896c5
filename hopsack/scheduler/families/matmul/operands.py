"""Gets each operand into shared memory: by TMA where it can be, and otherwise by threads or a copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import Literal, TypeAlias

from hopsack.ir.errors import ScheduleError
from hopsack.ir.instructions import WGMMA, tma_load
from hopsack.ir.target import LINE_BYTES
from hopsack.scheduler.analysis.indirect import repeating_operands
from hopsack.scheduler.analysis.segment import Segment
from hopsack.scheduler.analysis.subgraphs import ending_with
from hopsack.scheduler.analysis.swizzle import bank_conflicts, swizzle_for
from hopsack.scheduler.families.common.rings import load_with_threads
from hopsack.scheduler.families.family import Delegate
from hopsack.scheduler.families.matmul.geometry import Geometry
from hopsack.scheduler.families.matmul.params import MatmulParams
from hopsack.scheduler.families.matmul.problem import Operand, Problem
from hopsack.scheduler.families.matmul.traits import OperandTraits, Side
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.stage import Stage, schedule_of

Path: TypeAlias = Literal["tma", "threads", "copy", "registers"]
_TYPICAL_TILE = 192
"""About the extent of a tile along M or N, to guess how many tiles read an operand."""
_FEW_READS = 2
"""An operand that more tiles than this read is worth copying into a form that TMA can take."""
_SHORT_K = 128
"""With at most this many terms, a copy of an operand with 8-byte rows does not repay its launch."""
_CHEAP_PROLOGUE = 4
"""Every tile may repeat this many operations on each element of its operand."""


@dataclass(frozen=True, eq=False)
class Loads:
    paths: dict[Operand, Path]
    load: Literal["tma", "threads", "copy"]
    prologue: bool | None

    def traits(self) -> tuple[OperandTraits, OperandTraits]:
        def of_side(side: Side) -> OperandTraits:
            paths = {operand: path for operand, path in self.paths.items() if operand.side == side}
            tiles = [_tiled(operand, path) for operand, path in paths.items()]
            k_major = {is_k_major(operand, path) for operand, path in paths.items()}
            return OperandTraits(
                len(paths),
                max(tile.stage.dtype.itemsize for tile in tiles),
                all(k_major),
                "threads" not in paths.values(),
                "registers" in paths.values(),
                LINE_BYTES if "copy" in paths.values() else min(tile.layout.line_alignment for tile in tiles),
                is_mixed=len(k_major) > 1,
                has_blanks=any(operand.has_blanks and path == "tma" for operand, path in paths.items()),
            )

        return of_side("m"), of_side("n")


def _tiled(operand: Operand, path: Path) -> Operand:
    """What lies in shared memory on the operand's behalf."""
    return operand.raw if path == "registers" and operand.raw else operand


def is_k_major(operand: Operand, path: Path) -> bool:
    tile = _tiled(operand, path)
    return tile.layout.contiguous != tile.long or (
        path != "registers" and tile.stage.dtype.itemsize != WGMMA.transposed_itemsize
    )


def choose_loads(problem: Problem, pins: MatmulParams) -> Loads:
    s = problem.schedule

    def has_few_reads(operand: Operand) -> bool:
        return s.holds((problem.n if operand.side == "m" else problem.m) <= _FEW_READS * _TYPICAL_TILE)

    def is_worth_a_prologue(operand: Operand) -> bool:
        assert operand.raw and operand.subgraph
        shrinks = operand.raw.stage.dtype.itemsize <= operand.stage.dtype.itemsize
        return (shrinks and operand.subgraph.operations <= _CHEAP_PROLOGUE) or has_few_reads(operand)

    sides = [[x for x in problem.operands if x.side == side] for side in ("n", "m")]
    sides = [side for side in sides if all(x.raw for x in side) and pins.swap in (None, side[0].side == "n")]
    if pins.prologue and not sides:
        raise ScheduleError(
            "prologue=True needs wgmma's A to be a pointwise function of one array of its own shape that "
            "TMA can load."
        )
    if pins.prologue is None:
        sides = [side for side in sides if all(map(is_worth_a_prologue, side))]
    converted = sides[0] if sides and pins.prologue is not False else []
    has_arithmetic = any(operand.subgraph for operand in problem.operands)
    if pins.prologue is False and not has_arithmetic:
        raise ScheduleError("prologue is pinned, but neither operand of this matmul has arithmetic on it.")

    rest = [operand for operand in problem.operands if operand not in converted]
    awkward = [operand for operand in rest if not operand.fits_tma]
    if awkward and pins.load == "tma":
        raise ScheduleError(
            f"TMA cannot load {awkward[0].stage}: it must be an array whose start and strides are multiples "
            "of 16 "
            'bytes, with K contiguous (or M or N, for 16-bit types). Use load="threads" or load="copy".'
        )
    by_threads = not pins.load and all(
        x.stays_in_place or (x.layout.alignment >= 8 and s.holds(problem.k <= _SHORT_K)) or has_few_reads(x)
        for x in awkward
    )
    load = pins.load or ("tma" if not awkward else "threads" if by_threads else "copy")
    paths: dict[Operand, Path] = {x: load if x in (awkward or rest) else "tma" for x in rest}
    repeating = {stage for product in problem.products for stage in repeating_operands(product)}
    for x in (x for x, path in paths.items() if path == "copy" and x.stays_in_place):
        if (
            pins.load
            and x.stage in repeating
            and not (x.fits_tma and any(y.stage not in repeating for y in rest))
        ):
            raise ScheduleError(
                f'{x.stage} repeats an array for each group, so it is too large for load="copy".'
            )
        if not pins.load or x.stage in repeating:
            paths[x] = "tma" if x.fits_tma else "threads"
    if "threads" in paths.values():  # a ring with blanks holds nothing but TMA's tiles
        paths |= {x: "threads" for x, path in paths.items() if x.has_blanks and path == "tma"}
    paths |= dict.fromkeys(converted, "registers")
    return Loads({x: paths[x] for x in problem.operands}, load, bool(converted) if has_arithmetic else None)


def copy_operands(problem: Problem, loads: Loads, delegate: Delegate) -> dict[Operand, Stage]:
    """Writes the operands that need it to arrays with aligned rows. Returns what the products now read."""
    s, read = problem.schedule, {}
    for operand, path in loads.paths.items():
        read[operand] = stage = operand.stage
        if path == "copy":
            copy = read[operand] = s.cache_read(stage, "global", readers=_readers(stage, problem.products))
            copy.set_layout(order=_order(copy, operand, path), align=LINE_BYTES // stage.dtype.itemsize)
            delegate(Segment.around([copy]))
    return read


def _readers(stage: Stage, among: Sequence[Stage]) -> list[Stage]:
    return [reader for reader in among if stage in reader.producers]


def _order(cache: Stage, operand: Operand, path: Path) -> list[Axis]:
    tile = _tiled(operand, path)
    last = (tile.long, tile.k) if is_k_major(operand, path) else (tile.k, tile.long)
    return ending_with(cache, *last)


@dataclass(frozen=True, eq=False)
class CachedOperand:
    operand: Operand
    path: Path
    tile: Stage
    """Its tile in shared memory, or that of its source if a prologue computes it."""
    fragments: Stage | None
    """The registers that a prologue computes it into."""


def cache_operand(operand: Operand, stage: Stage, path: Path, products: Sequence[Stage]) -> CachedOperand:
    """`stage` is what the products read for the operand, which may be a copy of it."""
    s, fragments, readers = schedule_of(stage), None, _readers(stage, products)
    if path == "registers":
        assert operand.raw and operand.subgraph
        fragments = s.cache_read(stage, "register", readers=readers)
        stage = operand.raw.stage
        readers = _readers(stage, operand.subgraph.inside)
    return CachedOperand(operand, path, s.cache_read(stage, "shared", readers=readers), fragments)


def swizzle_of(cached: CachedOperand, geometry: Geometry) -> int:
    """The swizzle that frees an operand's tile of bank conflicts, unless another is pinned."""
    if geometry.smem_swizzle is not None:
        return geometry.smem_swizzle
    if is_k_major(cached.operand, cached.path):
        row = geometry.tile[2]
    elif cached.operand.side == geometry.sides[1]:  # a warpgroup takes whole strips of its columns
        row = gcd(geometry.share[1], geometry.chunk)
    else:
        row = geometry.extent(cached.operand.side)
    return swizzle_for(bank_conflicts([row], cached.tile.dtype.itemsize))


def load_tile(cached: CachedOperand, swizzle: int) -> None:
    tile, layout = cached.tile, cached.operand.layout
    order = _order(tile, cached.operand, cached.path)
    tile.set_layout(order=order, swizzle=swizzle)
    if cached.path != "threads":
        tile.tensorize(tile.axes, tma_load())
    elif layout.contiguous is not None and tile.axes[layout.contiguous] is order[-1]:
        load_with_threads(tile, layout, order)
