"""Chooses how each operand reaches shared memory: by TMA if it can, and otherwise by threads or a copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from hopsack.ir.errors import ScheduleError
from hopsack.ir.index import product
from hopsack.ir.instructions import WGMMA
from hopsack.ir.target import LINE_BYTES
from hopsack.scheduler.analysis.costs import Prices, arithmetic_cost
from hopsack.scheduler.analysis.indirect import repeating_operands
from hopsack.scheduler.families.common.arrays import SEAM_BYTES, Side
from hopsack.scheduler.families.matmul.params import MatmulParams
from hopsack.scheduler.families.matmul.problem import Operand, Problem
from hopsack.scheduler.families.matmul.prologue import Scale
from hopsack.scheduler.families.matmul.traits import FEW_ROWS, OperandTraits, Shrunk
from hopsack.scheduler.primitives.region import Partial
from hopsack.scheduler.primitives.stage import schedule_of

Load: TypeAlias = Literal["tma", "threads", "copy"]
Path: TypeAlias = Load | Literal["registers"]
MANY_TILES = 384
"""If the other side is longer than this, so many tiles read an operand that it is worth copying for TMA."""
_SHORT_K, _FAIR_ALIGNMENT = 128, 8
"""With at most so many terms, and rows aligned to so many bytes, a copy does not repay its launch."""
_CHEAP_PROLOGUE = 4
"""Every tile may repeat this many operations on each element of its operand."""
_UNPACKING = 4
"""About how many instructions it takes to make two floats of two small integers."""
_ON_PAIRS = Prices(cast=0, logic=2, other=8)
"""The prices of a prologue, which works on two 16-bit floats at once."""
_CHEAP_UNPACKING = 12
"""An operand that is stored narrower than it is multiplied is never expanded if a pair takes at most this."""
_FEW_ROWS_A_GROUP = 16
"""With more rows on average, the larger groups take several tiles, each of which reads the weights."""


@dataclass(frozen=True, eq=False)
class Loads:
    """How the operands of one kernel are loaded."""

    paths: dict[Operand, Path]
    load: Load
    prologue: bool | None
    """Whether a side is computed in registers, or None if no operand has arithmetic on it."""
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
            itemsize = max(operand.stage.dtype.itemsize for operand in paths)
            is_copied = "copy" in paths.values()
            return OperandTraits(
                number=len(paths),
                array=prologues[0].raw.shrunk if prologues else Shrunk(itemsize),
                k_major=all(k_major),
                by_tma="threads" not in paths.values(),
                in_registers=bool(prologues),
                line_alignment=LINE_BYTES if is_copied else min(x.line_alignment for x in layouts),
                is_mixed=len(k_major) > 1,
                has_blanks=any(operand.has_blanks and path == "tma" for operand, path in paths.items()),
                has_seams=any(operand.has_seams and path == "tma" for operand, path in paths.items()),
                scales=tuple(scales),
                period=max((x.period for x in prologues), default=1),
                operations=max(map(_pair_operations, paths)) if prologues else 0,
            )

        return of_side("m"), of_side("n")

    def added_to(self, pins: MatmulParams) -> MatmulParams:
        """`pins` with the choices that no geometry makes: these loads, and an early launch."""
        return replace(
            pins, load=self.load, prologue=self.prologue, launch_early=pins.launch_early is not False
        )


def _pair_operations(operand: Operand) -> int:
    """About how many instructions a prologue takes for two elements of the operand.

    Unpacking takes about the same whatever shifts and masks state it, so those are not counted. Pairs that
    are not neighbours in memory take two more, to bring them together.
    """
    assert operand.prologue and operand.subgraph
    count = product(operand.stage.shape)
    holds = schedule_of(operand.stage).holds
    on_floats = [x for x in operand.subgraph.inside if x.dtype.is_float and holds(product(x.shape) >= count)]
    on_pairs = sum(arithmetic_cost(stage, _ON_PAIRS) for stage in on_floats)
    return _UNPACKING + on_pairs + 2 * (not operand.prologue.raw.is_k_major)


def is_k_major(operand: Operand, path: Path) -> bool:
    """Whether K is contiguous in the operand's shared tile, if it comes by this path."""
    if path == "registers" and operand.prologue:
        return operand.prologue.raw.is_k_major
    is_transposed = operand.layout.contiguous == operand.long
    return not is_transposed or operand.stage.dtype.itemsize != WGMMA.transposed_itemsize


def choose_loads(problem: Problem, pins: MatmulParams, *, may_convert: bool = True) -> Loads:
    """Chooses a path for each operand. Unless it `may_convert`, none is computed in registers."""
    s, converted = problem.schedule, _converted(problem, pins, may_convert=may_convert)
    has_arithmetic = any(operand.subgraph or operand.has_seams for operand in problem.operands)
    if pins.prologue is False and not has_arithmetic:
        raise ScheduleError("prologue is pinned, but neither operand of this matmul has arithmetic on it.")
    load, paths = _paths(problem, pins, [x for x in problem.operands if x not in converted])
    written = problem.m * problem.n * problem.batch * sum(x.stage.dtype.itemsize for x in problem.results)
    few = _FEW_ROWS_A_GROUP if problem.grouped == "m" else FEW_ROWS
    once, floods = s.ask(Partial(_cache_use, (s.target.l2_bytes, few)), problem.m, problem.k, written)
    return Loads(
        paths={x: paths.get(x, "registers") for x in problem.operands},
        load=load,
        prologue=bool(converted) if has_arithmetic else None,
        scales=problem.scales,
        is_read_once=once,
        floods_cache=floods,
    )


def _converted(problem: Problem, pins: MatmulParams, *, may_convert: bool) -> list[Operand]:
    """The operands that a prologue computes in registers. They are those of one side, or none."""

    def can_convert(side: Sequence[Operand]) -> bool:
        kinds = {x.prologue and (x.prologue.raw.shrunk, x.prologue.raw.is_k_major) for x in side}
        return len(kinds) == 1 and None not in kinds and pins.swap in (None, side[0].side == "n")

    sides = [[x for x in problem.operands if x.side == side] for side in ("n", "m")]
    sides = list(filter(can_convert, sides)) if may_convert else []
    if pins.prologue and not sides:
        raise ScheduleError(
            "prologue=True needs wgmma's A to be a pointwise function of one array that TMA can load, which "
            "may be packed, and of vectors and scales."
        )
    if pins.prologue is None:
        sides = [side for side in sides if all(_is_worth_a_prologue(problem, x) for x in side)]
    return sides[0] if sides and pins.prologue is not False else []


def _is_worth_a_prologue(problem: Problem, operand: Operand) -> bool:
    assert operand.prologue and operand.subgraph
    size, own = operand.prologue.raw.shrunk.bytes, operand.stage.dtype.itemsize
    is_cheap = operand.subgraph.operations <= _CHEAP_PROLOGUE if size == own else size < own
    is_cheap &= _pair_operations(operand) <= _CHEAP_UNPACKING and not operand.prologue.gathers_scales
    return is_cheap or operand.stays_in_place or _has_few_reads(problem, operand)


def _has_few_reads(problem: Problem, operand: Operand) -> bool:
    return problem.schedule.holds((problem.n if operand.side == "m" else problem.m) <= MANY_TILES)


def _paths(
    problem: Problem, pins: MatmulParams, operands: Sequence[Operand]
) -> tuple[Load, dict[Operand, Path]]:
    """The value of `MatmulParams.load`, and the path of each of these operands, which have no prologue."""
    cuts_seams = pins.tile and SEAM_BYTES % (pins.tile[2] * problem.operands[0].stage.dtype.itemsize)
    awkward = [operand for operand in operands if not operand.fits_tma or (operand.has_seams and cuts_seams)]
    if awkward and pins.load == "tma":
        raise ScheduleError(
            f"TMA cannot load {awkward[0].stage}: it must be an array whose start and strides are multiples "
            'of 16 bytes, with K contiguous (or M or N, for 16-bit types). Use load="threads" or load="copy".'
        )

    def suits_threads(operand: Operand) -> bool:
        return (
            operand.stays_in_place
            or (operand.layout.alignment >= _FAIR_ALIGNMENT and problem.schedule.holds(problem.k <= _SHORT_K))
            or _has_few_reads(problem, operand)
        )

    load = pins.load or ("tma" if not awkward else "threads" if all(map(suits_threads, awkward)) else "copy")
    paths: dict[Operand, Path] = {x: load if x in (awkward or operands) else "tma" for x in operands}
    repeating = {stage for x in problem.products for stage in repeating_operands(x)}
    can_copy_another = any(x.stage not in repeating for x in operands)
    for x in (x for x, path in paths.items() if path == "copy" and x.stays_in_place):
        if pins.load and x.stage in repeating and not (x.fits_tma and can_copy_another):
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
    return load, paths


def _cache_use(l2_bytes: int, few_rows: int, m: int, k: int, written: int) -> tuple[bool, bool]:
    """`Loads.is_read_once` and `Loads.floods_cache`, for a kernel that stores so many bytes."""
    return m <= few_rows and k > FEW_ROWS, k <= FEW_ROWS and written > l2_bytes
