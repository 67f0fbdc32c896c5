"""Gets each operand into shared memory: by TMA where it can be, and otherwise by threads or a copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import Literal, TypeAlias

from hopsack.ir.errors import ScheduleError
from hopsack.ir.index import product
from hopsack.ir.instructions import WGMMA, Eviction, tma_load
from hopsack.ir.target import LINE_BYTES
from hopsack.scheduler.analysis.costs import Prices, arithmetic_cost
from hopsack.scheduler.analysis.indirect import repeating_operands
from hopsack.scheduler.analysis.segment import Segment
from hopsack.scheduler.analysis.subgraphs import ending_with
from hopsack.scheduler.analysis.swizzle import bank_conflicts, swizzle_for
from hopsack.scheduler.families.common.arrays import SEAM_BYTES
from hopsack.scheduler.families.common.rings import load_with_threads
from hopsack.scheduler.families.family import Delegate
from hopsack.scheduler.families.matmul.geometry import Geometry
from hopsack.scheduler.families.matmul.params import MatmulParams
from hopsack.scheduler.families.matmul.problem import Operand, Problem
from hopsack.scheduler.families.matmul.prologue import Boxed, Scale
from hopsack.scheduler.families.matmul.traits import FEW_ROWS, OperandTraits, Shrunk, Side
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.region import Partial
from hopsack.scheduler.primitives.stage import Stage, schedule_of

Path: TypeAlias = Literal["tma", "threads", "copy", "registers"]
MANY_TILES = 384
"""If the other side is longer than this, so many tiles read an operand that it is worth copying for TMA."""
_SHORT_K = 128
"""With at most this many terms, a copy of an operand with 8-byte rows does not repay its launch."""
_CHEAP_PROLOGUE = 4
"""Every tile may repeat this many operations on each element of its operand."""
_UNPACKING = 4
"""About how many instructions it takes to make two floats of two small integers."""
_ON_PAIRS = Prices(cast=0, logic=2, other=8)
_CHEAP_UNPACKING = 12
"""An operand that is stored narrower than it is multiplied is never expanded if a pair takes at most this."""


@dataclass(frozen=True, eq=False)
class Loads:
    paths: dict[Operand, Path]
    load: Literal["tma", "threads", "copy"]
    prologue: bool | None
    scales: Sequence[Scale]
    is_read_once: bool
    """Whether so few rows read the second operand that the L2 should let it go first."""
    floods_cache: bool
    """Whether the kernel mostly writes, and more than the L2 holds, so that the results should go first."""

    def traits(self) -> tuple[OperandTraits, OperandTraits]:
        def of_side(side: Side) -> OperandTraits:
            paths = {operand: path for operand, path in self.paths.items() if operand.side == side}
            prologues = [x.prologue for x, path in paths.items() if path == "registers" and x.prologue]
            layouts = [x.raw.layout for x in prologues] or [x.layout for x in paths]
            k_major = {is_k_major(operand, path) for operand, path in paths.items()}
            scales = [box.shrunk for x in prologues for box in x.scales]
            scales += [x.shrunk for x in self.scales if x.box and x.side == side]
            return OperandTraits(
                len(paths),
                prologues[0].raw.shrunk if prologues else Shrunk(max(x.stage.dtype.itemsize for x in paths)),
                all(k_major),
                "threads" not in paths.values(),
                bool(prologues),
                LINE_BYTES if "copy" in paths.values() else min(x.line_alignment for x in layouts),
                is_mixed=len(k_major) > 1,
                has_blanks=any(operand.has_blanks and path == "tma" for operand, path in paths.items()),
                has_seams=any(operand.has_seams and path == "tma" for operand, path in paths.items()),
                scales=tuple(scales),
                period=max((x.period for x in prologues), default=1),
                operations=max(map(_pair_operations, paths)) if prologues else 0,
            )

        return of_side("m"), of_side("n")


def _pair_operations(operand: Operand) -> int:
    """Unpacking takes about the same whatever shifts and masks state it, so those are not counted.

    Pairs that are not neighbours in memory take two more, to bring them together.
    """
    assert operand.prologue and operand.subgraph
    count = product(operand.stage.shape)
    holds = schedule_of(operand.stage).holds
    on_floats = [x for x in operand.subgraph.inside if x.dtype.is_float and holds(product(x.shape) >= count)]
    on_pairs = sum(arithmetic_cost(stage, _ON_PAIRS) for stage in on_floats)
    return _UNPACKING + on_pairs + 2 * (not operand.prologue.raw.is_k_major)


def is_k_major(operand: Operand, path: Path) -> bool:
    if path == "registers" and operand.prologue:
        return operand.prologue.raw.is_k_major
    is_transposed = operand.layout.contiguous == operand.long
    return not is_transposed or operand.stage.dtype.itemsize != WGMMA.transposed_itemsize


def choose_loads(problem: Problem, pins: MatmulParams, *, may_convert: bool = True) -> Loads:
    """Unless it `may_convert`, no operand is computed in registers."""
    s = problem.schedule

    def has_few_reads(operand: Operand) -> bool:
        return s.holds((problem.n if operand.side == "m" else problem.m) <= MANY_TILES)

    def is_worth_a_prologue(operand: Operand) -> bool:
        assert operand.prologue and operand.subgraph
        size, own = operand.prologue.raw.shrunk.bytes, operand.stage.dtype.itemsize
        is_cheap = operand.subgraph.operations <= _CHEAP_PROLOGUE if size == own else size < own
        is_cheap &= _pair_operations(operand) <= _CHEAP_UNPACKING and not operand.prologue.gathers_scales
        return is_cheap or operand.stays_in_place or has_few_reads(operand)

    def can_convert(side: Sequence[Operand]) -> bool:
        kinds = {x.prologue and (x.prologue.raw.shrunk, x.prologue.raw.is_k_major) for x in side}
        return (
            may_convert and len(kinds) == 1 and None not in kinds and pins.swap in (None, side[0].side == "n")
        )

    sides = list(
        filter(can_convert, ([x for x in problem.operands if x.side == side] for side in ("n", "m")))
    )
    if pins.prologue and not sides:
        raise ScheduleError(
            "prologue=True needs wgmma's A to be a pointwise function of one array that TMA can load, which "
            "may be packed, and of vectors and scales."
        )
    if pins.prologue is None:
        sides = [side for side in sides if all(map(is_worth_a_prologue, side))]
    converted = sides[0] if sides and pins.prologue is not False else []
    has_arithmetic = any(operand.subgraph or operand.has_seams for operand in problem.operands)
    if pins.prologue is False and not has_arithmetic:
        raise ScheduleError("prologue is pinned, but neither operand of this matmul has arithmetic on it.")

    cuts_seams = pins.tile and SEAM_BYTES % (pins.tile[2] * problem.operands[0].stage.dtype.itemsize)
    rest = [operand for operand in problem.operands if operand not in converted]
    awkward = [operand for operand in rest if not operand.fits_tma or (operand.has_seams and cuts_seams)]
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
    repeating = {stage for x in problem.products for stage in repeating_operands(x)}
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
        cuts_the_sum = all(x.stage in repeating for x in problem.operands)
        paths |= {
            x: "threads" for x, path in paths.items() if (x.has_blanks or cuts_the_sum) and path == "tma"
        }
    paths |= dict.fromkeys(converted, "registers")
    in_order = {x: paths[x] for x in problem.operands}
    written = problem.m * problem.n * problem.batch * sum(x.stage.dtype.itemsize for x in problem.results)
    once, floods = s.ask(Partial(_cache_use, (s.target.l2_bytes,)), problem.m, problem.k, written)
    return Loads(in_order, load, bool(converted) if has_arithmetic else None, problem.scales, once, floods)


def _cache_use(l2_bytes: int, m: int, k: int, written: int) -> tuple[bool, bool]:
    return m <= FEW_ROWS and k > FEW_ROWS, k <= FEW_ROWS and written > l2_bytes


def copy_operands(problem: Problem, loads: Loads, delegate: Delegate) -> dict[Operand, Stage]:
    """Writes the operands that need it to arrays with aligned rows. Returns what the products now read."""
    s, read = problem.schedule, {}
    products = [problem.scaled.product] if problem.scaled else problem.products
    for operand, path in loads.paths.items():
        read[operand] = stage = operand.stage
        if path == "copy":
            copy = read[operand] = s.cache_read(stage, "global", readers=_readers(stage, products))
            copy.set_layout(order=_order(copy, operand, path), align=LINE_BYTES // stage.dtype.itemsize)
            delegate(Segment.around([copy]))
    return read


def _readers(stage: Stage, among: Sequence[Stage]) -> list[Stage]:
    return [reader for reader in among if stage in reader.producers]


def _order(cache: Stage, operand: Operand, path: Path) -> list[Axis]:
    last = (operand.long, operand.k) if is_k_major(operand, path) else (operand.k, operand.long)
    return ending_with(cache, *last)


@dataclass(frozen=True, eq=False)
class CachedOperand:
    operand: Operand
    path: Path
    tile: Stage
    """Its tile in shared memory, or that of its source if a prologue computes it."""
    order: Sequence[Axis]
    """The tile's axes, the contiguous one last."""
    fragments: Stage | None = None
    """The registers that a prologue computes it into."""
    scales: Sequence[Stage] = ()
    """The tiles of the prologue's other arrays."""


def cache_operand(operand: Operand, stage: Stage, path: Path, products: Sequence[Stage]) -> CachedOperand:
    """`stage` is what the products read for the operand, which may be a copy of it."""
    s, readers = schedule_of(stage), _readers(stage, products)
    if path != "registers":
        tile = s.cache_read(stage, "shared", readers=readers)
        return CachedOperand(operand, path, tile, _order(tile, operand, path))
    assert operand.prologue
    fragments = s.cache_read(stage, "register", readers=readers)
    gathers = {gather.producers[-1]: gather for gather in fragments.absorb()}

    def tile_of(box: Boxed) -> tuple[Stage, list[Axis]]:
        tile = s.cache_read(gathers.get(box.stage, box.stage), "shared", readers=[fragments])
        return tile, order_of_box(tile, box)

    scales = [load_box(*tile_of(box)) for box in operand.prologue.scales]
    return CachedOperand(operand, path, *tile_of(operand.prologue.raw), fragments, scales)


def order_of_box(tile: Stage, box: Boxed) -> list[Axis]:
    """A gather of the array's matrices has its last axes."""
    added = len(tile.axes) - len(box.stage.axes)
    last = (box.long, box.k) if box.is_k_major else (box.k, box.long)
    return ending_with(tile, *(along.axis + added for along in last))


def load_box(tile: Stage, order: Sequence[Axis]) -> Stage:
    return tile.set_layout(order=order, swizzle=0).tensorize(tile.axes, tma_load())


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
    if cached.path == "registers" and (prologue := cached.operand.prologue):
        row //= (prologue.raw.k if prologue.raw.is_k_major else prologue.raw.long).pace.ratio
    return swizzle_for(bank_conflicts([row], cached.tile.dtype.itemsize))


def load_tile(cached: CachedOperand, swizzle: int, eviction: Eviction) -> None:
    tile, layout, order = cached.tile, cached.operand.layout, cached.order
    tile.set_layout(order=order, swizzle=swizzle)
    if cached.path != "threads":
        tile.tensorize(tile.axes, tma_load(eviction=eviction))
    elif (
        layout.contiguous is not None
        and not cached.operand.has_seams
        and tile.axes[layout.contiguous] is order[-1]
    ):
        load_with_threads(tile, layout, order)
