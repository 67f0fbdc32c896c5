"""The arithmetic of an online softmax: a reference that follows the scores, and weights relative to it.

    weight = exp(score - reference)         repair = exp(old reference - new reference)

Any reference near the row's maximum will do, as long as the sums are repaired whenever it moves. It is
always finite, so a masked score has the weight 0 even in a row that has shown no other yet.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hopsack.ir.dtypes import DType
from hopsack.ir.tile.expressions import Expr, Literal, apply

_SLACK_BITS = 8
"""A snapped reference stays until a weight would pass two to this power, which float16 holds with ease."""
_HUGE = 2.0**28
"""From here on a product with the scale is off by more than `_SLACK_BITS`. Unequal scores are then at least
16 apart, so their weights vanish under any scale nearby, and a power of two multiplies exactly."""


@dataclass(frozen=True)
class Weighting:
    """Exact weights. The reference is one number, the greatest score so far."""

    dtype: DType

    def reference(self, greatest: Expr) -> tuple[Expr, ...]:
        """The numbers that weights are computed from, given the greatest score so far."""
        return (self._finite(greatest),)

    @property
    def initial(self) -> tuple[float, ...]:
        """The reference before any score."""
        return (-self._largest,)

    def weight(self, score: Expr, reference: Sequence[Expr]) -> Expr:
        return apply("exp", apply("subtract", score, reference[0]))

    def has_outgrown(self, greatest: Expr, reference: Sequence[Expr]) -> Expr:
        """Whether the reference must move before the weight of `greatest` is taken."""
        return apply("greater", greatest, reference[0])

    def repair(self, old: Sequence[Expr], new: Sequence[Expr]) -> Expr:
        """The factor, at most 1, that turns weights under one reference into weights under a later one."""
        return self.weight(old[0], new)

    def rebased(self, greatest: Expr, shift: Expr) -> Expr:
        """The factor that turns the weights under the final reference into `exp(score - shift)`."""
        return apply("exp", apply("subtract", self._finite(greatest), shift))

    def scaled(self, score: Expr) -> Expr:
        """A score as the fusion has it."""
        return score

    @property
    def _largest(self) -> float:
        return float(np.finfo(self.dtype.numpy).max)

    def _finite(self, value: Expr) -> Expr:
        bounded = apply("minimum", value, Literal(self.dtype, self._largest))
        return apply("maximum", bounded, Literal(self.dtype, -self._largest))


@dataclass(frozen=True)
class SnappedWeighting(Weighting):
    """Approximate weights, `2 ** (score * factor + offset)`, which take two instructions.

    The offset is a whole number, so all references differ by powers of two. Those commute with rounding,
    and a rounded weight therefore does not depend on the tile that it was in.
    """

    scale: float = 1.0
    """What the fusion multiplies the scores by, if that is at most 1. It is part of the factor instead."""

    def reference(self, greatest: Expr) -> tuple[Expr, ...]:
        top, usual, exact = self._finite(greatest), *(Literal(self.dtype, x) for x in self._factors)
        size = apply("abs", apply("multiply", top, usual))
        factor = apply("where", apply("less", size, Literal(self.dtype, _HUGE)), usual, exact)
        return factor, apply("floor", apply("multiply", apply("negative", top), factor))

    @property
    def initial(self) -> tuple[float, ...]:
        return self._factors[1], self._largest * self._factors[1]

    def weight(self, score: Expr, reference: Sequence[Expr]) -> Expr:
        return apply("flushed_exp2", apply("fma", score, *reference))

    def has_outgrown(self, greatest: Expr, reference: Sequence[Expr]) -> Expr:
        return apply("greater", apply("fma", greatest, *reference), Literal(self.dtype, _SLACK_BITS))

    def repair(self, old: Sequence[Expr], new: Sequence[Expr]) -> Expr:
        power = apply("flushed_exp2", apply("subtract", new[1], old[1]))
        return apply("where", apply("equal", old[0], new[0]), power, Literal(self.dtype, 0))

    def rebased(self, greatest: Expr, shift: Expr) -> Expr:
        top = self._finite(greatest)
        own = apply("flushed_exp2", apply("negative", apply("fma", top, *self.reference(greatest))))
        return apply("multiply", apply("exp", apply("subtract", self.scaled(top), shift), fast=True), own)

    def scaled(self, score: Expr) -> Expr:
        return score if self.scale == 1 else apply("multiply", score, Literal(self.dtype, self.scale))

    @property
    def _factors(self) -> tuple[float, float]:
        """The factor for usual scores, and a power of two near it under which no score overflows."""
        usual = float(np.float32(self.scale)) * math.log2(math.e)
        return usual, min(2.0 ** math.ceil(math.log2(usual)), 1.0)
