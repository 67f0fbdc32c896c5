"""Finds whether a stage only copies elements of one array, though at places that memory or a mask decides.

    where(n < lengths[b], take(pages, table).reshape(...), 0)

        =>      pages[table[b, n // 16], n % 16, d],  but 0 unless n < lengths[b]

TMA can load such a stage. One that is a strided view of its array is simpler, and has a `Window`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hopsack.ir.index import Condition, Index, symbols_in, undecided
from hopsack.ir.loaded import arrays_in
from hopsack.ir.symbols import SymbolKind
from hopsack.ir.tile.expressions import Apply, Expr, Literal, Read, uncast
from hopsack.ir.tile.statements import Blank, Names
from hopsack.scheduler.primitives.inline import Inliner
from hopsack.scheduler.primitives.integers import Lifter, Opaque, opposite
from hopsack.scheduler.primitives.lookups import element_at
from hopsack.scheduler.primitives.queries import is_input, is_reduction, is_scan
from hopsack.scheduler.primitives.stage import Stage, schedule_of
from hopsack.scheduler.primitives.windows import is_stored, probes


@dataclass(frozen=True)
class Copy:
    """A stage as the elements of the array `base` at `indices`, which have the schedule's facts applied."""

    base: Stage
    indices: tuple[Index, ...]
    blanks: tuple[Blank, ...]
    """Where the stage is a number instead. A later one overrides an earlier."""
    needs: tuple[Condition, ...]
    """What must hold of the sizes."""

    def at(self, position: Sequence[Index]) -> Copy:
        """This copy for the stage's element at `position`. Until then, that is a probe for each axis."""
        values = {SymbolKind.PROBE.name_for(axis): value for axis, value in enumerate(position)}
        blanks = (Blank(blank.where.substitute(values), blank.number) for blank in self.blanks)
        indices = tuple(value.substitute(values) for value in self.indices)
        return Copy(self.base, indices, tuple(x for x in blanks if not x.where.never), self.needs)

    @property
    def integers(self) -> list[str]:
        """The names of the arrays and scalar inputs that decide what is copied."""
        return arrays_in(symbols_in([*self.indices, *(blank.where for blank in self.blanks)]))


def copy_of(stage: Stage, is_inlined: Callable[[Stage], bool] | None = None) -> Copy | None:
    """`stage` as a copy, or None if it is none. By default it is followed back to stages that are stored."""
    if is_input(stage) or is_reduction(stage) or is_scan(stage):
        return None
    knowledge, follows = schedule_of(stage).facts.knowledge, is_inlined or _is_unstored_map
    inliner = Inliner(lambda source, _: follows(source), knowledge.substitution, Names())
    shape = tuple(map(knowledge.resolve, stage.shape))
    value, blanks = inliner.body(stage, probes(shape)), list[Blank]()
    lifter = Lifter({at: size for at, size in zip(probes(shape), shape, strict=True) if at.terms}, element_at)
    try:
        while not isinstance(value, Read):
            if isinstance(value, Apply) and value.function == "cast":
                value = value.args[0]
            else:
                conditions, value, otherwise = lifter.selection(value, is_copied=True)
                if _blank_number(otherwise) is None:
                    conditions, value, otherwise = opposite(conditions), otherwise, value
                if (number := _blank_number(otherwise)) is None:
                    return None
                blanks[:0] = (Blank(~condition, number) for condition in undecided(conditions))
            if value.dtype not in (stage.dtype, stage.dtype.computed):
                return None
    except Opaque:
        return None
    base = value.source
    if not isinstance(base, Stage) or base.dtype is not stage.dtype:
        return None
    # TMA cannot use an empty array. Along the stage's own axes, nothing is then read of it.
    filled = (size >= 1 for size in map(knowledge.resolve, base.shape) if size not in set(shape))
    return Copy(base, lifter.indices_of(value), tuple(blanks), undecided([*lifter.needs, *filled]))


def _is_unstored_map(stage: Stage) -> bool:
    return not (is_stored(stage) or is_reduction(stage) or is_scan(stage))


def _blank_number(value: Expr) -> float | None:
    """The number that `value` is, if that is zero or NaN, which no cast between floats changes."""
    literal = uncast(value)
    if not isinstance(literal, Literal):
        return None
    is_nan = math.isnan(literal.number) and value.dtype.is_float
    return literal.number if is_nan or literal.number == 0 else None
