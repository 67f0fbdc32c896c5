"""The warm path's quick test of whether an array of `out` may overlap another array of the call.

An optimiser's step has thousands of arrays, so it sorts them by address and compares only neighbours.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from hopsack.ir.arrays.views import span
from hopsack.ir.launch import ProgramSpec
from hopsack.ir.specs import Spec
from hopsack.runtime.checks import same_elements


class Overlaps:
    """`values` has a `Spec` for each array among the program's inputs and the outputs that were given."""

    def __init__(self, program: ProgramSpec, values: Sequence[Any]) -> None:
        self._first_output = len(program.inputs)
        self._spans = [(at, *span(spec)) for at, spec in enumerate(values) if isinstance(spec, Spec)]
        names, in_place = [x.name for x in (*program.inputs, *program.outputs)], program.in_place
        self._may_be_same = cache(
            lambda a, b: (names[a], names[b]) in in_place and same_elements(values[a], values[b])
        )
        """Whether the kernels can work in place, from an input to an output."""
        self._safe: list[Any] | None = None

    def are_possible(self, words: list[Any]) -> bool:
        """`words` has the address of each array, at its place in `values`."""
        if words == self._safe:
            return False
        reaching: list[tuple[int, int]] = []
        for start, end, at in sorted(
            [(words[at] + low, words[at] + high, at) for at, low, high in self._spans]
        ):
            reaching = [x for x in reaching if x[0] > start]
            for _, other in reaching:
                pair = (other, at) if other < at else (at, other)
                if pair[1] >= self._first_output and not (
                    words[at] == words[other] and self._may_be_same(*pair)
                ):
                    return True
            reaching.append((end, at))
        self._safe = words.copy()
        return False
