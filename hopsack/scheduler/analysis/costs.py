"""About how many instructions the arithmetic of a stage takes for one element."""

from __future__ import annotations

from dataclasses import dataclass

from hopsack.ir.tile.expressions import Apply
from hopsack.scheduler.primitives.queries import nodes_of
from hopsack.scheduler.primitives.stage import Stage

_BASIC = frozenset({"add", "subtract", "multiply", "fma", "maximum", "minimum", "negative", "where"})
_LOGIC = frozenset(
    "bitcast abs isnan equal not_equal less less_equal greater greater_equal "  # noqa: SIM905
    "bitwise_and bitwise_or bitwise_xor bitwise_invert".split()
)


@dataclass(frozen=True)
class Prices:
    """What each class of operation costs, where basic arithmetic such as an addition costs 1."""

    cast: int
    logic: int
    """The price of a comparison, or of an operation on bits."""
    other: int
    """The price of a division, an exponential or any other function."""


PER_THREAD = Prices(cast=1, logic=1, other=16)
"""Segmentation weighs these against the bytes that storing a stage would move."""
AROUND_TILES = Prices(cast=0, logic=8, other=8)
"""For a product's prologue and epilogue. The matmul's cost model was fitted to counts at these prices."""


def arithmetic_cost(stage: Stage, prices: Prices) -> int:
    """The cost of the stage's own body, without the stages that it reads."""

    def price(function: str) -> int:
        if function in _BASIC:
            return 1
        return prices.cast if function == "cast" else prices.logic if function in _LOGIC else prices.other

    return sum(price(node.function) for node in nodes_of(stage) if isinstance(node, Apply))
