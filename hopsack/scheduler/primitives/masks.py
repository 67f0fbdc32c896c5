"""Turns each `where` on positions into a `Mask`, whose conditions the compiler can reason about.

    where(arange(n) <= arange(m)[:, None], x, -inf)     =>     x if n <= m else -inf

One side of the `where` must be a constant, the mask's *fill*. `integers.py` lifts the comparisons.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from hopsack.ir.dtypes import DType, int64
from hopsack.ir.index import Condition
from hopsack.ir.tile.expressions import Apply, Expr, IndexValue, Literal, Mask, apply, rewrite
from hopsack.scheduler.primitives.definitions import Input, Map
from hopsack.scheduler.primitives.expansion import Expansion, is_untouched
from hopsack.scheduler.primitives.integers import Opaque, PositionLifter
from hopsack.scheduler.primitives.lookups import Lookups
from hopsack.scheduler.primitives.stage import Stage, define, definition_of
from hopsack.scheduler.primitives.windows import is_stored


def lifted(value: Expr) -> Expr:
    """An expanded expression, with its arithmetic on positions as indices and its masks as `Mask`s."""
    return rewrite([value], _lift)[0]


def _lift(node: Expr) -> Expr:
    if isinstance(node, Apply) and node.function == "where":
        return _as_mask(*node.args) or node
    if isinstance(node, Apply) and all(isinstance(arg, IndexValue | Literal) for arg in node.args):
        with suppress(Opaque):
            return IndexValue(int64, PositionLifter().index(node))
    return node


def _as_mask(test: Expr, then: Expr, otherwise: Expr) -> Expr | None:
    """`where(test, then, otherwise)` as a mask, if one side is constant and the test compares positions."""
    is_negated = _rank_as_fill(then) > _rank_as_fill(otherwise)
    kept, fill = (otherwise, then) if is_negated else (then, otherwise)
    if constant_of(fill) is None:
        return None
    conditions, others = PositionLifter().conjuncts(test, is_negated=is_negated)
    for other in others:
        kept = apply("where", other, kept, fill)
    return masked(kept, fill, conditions) if conditions else None


def _rank_as_fill(value: Expr) -> tuple[bool, ...]:
    """Of two constants, the fill is the one that is likelier to make a term count for nothing."""
    number = constant_of(value)
    return number is not None, number in (math.inf, -math.inf), number == 0


def masked(value: Expr, fill: Expr, conditions: Sequence[Condition]) -> Mask:
    """`value` where all `conditions` hold and `fill` elsewhere. A mask of a mask becomes one."""
    if isinstance(value, Mask) and constant_of(value.args[1]) == constant_of(fill):
        conditions, value = (*value.conditions, *conditions), value.args[0]
    return Mask(value.dtype, (value, fill), tuple(dict.fromkeys(conditions)))


def constant_of(node: Expr) -> float | None:
    """The number that a node is, if it is a literal, or a cast that leaves a literal as it is."""
    if isinstance(node, Apply) and node.function == "cast":
        return after_cast(constant_of(node.args[0]), node.dtype)
    return node.number if isinstance(node, Literal) else None


def after_cast(number: float | None, dtype: DType) -> float | None:
    """`number` if it is a zero or an infinity that `dtype` holds, and else None."""
    has_infinities = dtype.is_float and dtype.bits > 8
    return number if number == 0 or (number in (math.inf, -math.inf) and has_infinities) else None


def _with_masks(body: Expr, expand: Expansion, lift: Callable[[Expr], Expr | None]) -> Expr:
    """A stage's body with each `where` on positions as a `Mask`. `lift` may change or turn down its test."""

    def change(node: Expr) -> Expr:
        if isinstance(node, Mask):
            return masked(node.args[0], node.args[1], node.conditions)
        is_where = isinstance(node, Apply) and node.function == "where"
        if not (is_where and (test := lift(expand(node.args[0])))):
            return node
        plain = [x if constant_of(x := expand(arm)) is not None else arm for arm in node.args[1:]]
        return _as_mask(lifted(test), *plain) or node

    return rewrite([body], change)[0]


def with_loaded_masks(lookups: Lookups, stage: Stage) -> Expr:
    """The stage's body, with a `Mask` for each `where` that compares positions with integers from memory."""
    found = definition_of(stage)
    assert not isinstance(found, Input)
    return _with_masks(found.body, lookups.expansion, lambda test: lookups.lift(test, stage))


def lift_masks(fold: Stage) -> None:
    """Rewrites each `where` on positions as a `Mask`, in the maps that a reduction's kernel may compute."""
    expand, pending, seen = Expansion(is_untouched), list(fold.producers), set[Stage]()
    while pending:
        found = definition_of(stage := pending.pop())
        if stage not in seen and isinstance(found, Map) and not is_stored(stage):
            seen.add(stage)
            define(stage, replace(found, body=_with_masks(found.body, expand, lambda test: test)))
            pending += stage.producers
