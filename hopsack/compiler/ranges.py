"""A signature whose specs have `Dim`s, and the variants that its sizes need. `prepare` and `save` use it.

A region is made of questions that only the scheduler understands, so the one way to learn which
variants a range needs is to ask at every size. That takes microseconds where a variant is known.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod

from hopsack.compiler.coverage import Cell, Point, at_point
from hopsack.compiler.decision_tree import Variant
from hopsack.ir.errors import DefinitionError, LaunchError
from hopsack.ir.specs import Dim, dims_of
from hopsack.runtime.call import Signature

MAX_VARIANTS = 1024
MAX_TRACES = 2**16
"""The most combinations of sizes for a function, which is traced at each."""
MAX_POINTS = 2**20
"""The most combinations of sizes for a fusion."""


class TooWide(LaunchError):
    """The ranges pass one of the limits."""


class Ranges:
    def __init__(self, signature: Signature, *, traced: bool) -> None:
        self._signature, self.traced = signature, traced
        dims: dict[str, Dim] = {}
        for value in (*signature.args, *signature.kwargs.values(), *(signature.out or ())):
            for dim in dims_of(value).values():
                if dims.setdefault(dim.name, dim) != dim:
                    raise DefinitionError(
                        f"Got both {dims[dim.name]} and {dim}; expected one range for each name."
                    )
        self.whole: Cell = {name: range(dim.min, dim.max + 1) for name, dim in dims.items()}
        self.count = prod(map(len, self.whole.values()))
        """How many combinations of sizes there are."""

    def at(self, point: Point) -> Signature:
        """The signature with each `Dim` at one size."""
        signature = self._signature
        return replace(
            signature,
            args=tuple(at_point(value, point) for value in signature.args),
            kwargs={name: at_point(value, point) for name, value in signature.kwargs.items()},
            out=signature.out and tuple(at_point(value, point) for value in signature.out),
        )

    def every_point(self) -> Iterator[Point]:
        if self.traced and self.count > MAX_TRACES:
            raise self.too_wide(f"are more than the {MAX_TRACES:,} at which a function can be traced")
        if self.count > MAX_POINTS:
            raise self.too_wide(f"are more than the {MAX_POINTS:,} at which a variant can be looked for")
        return points(self.whole)

    def cover(self, find: Callable[[Signature], Variant]) -> Iterator[tuple[Point, Variant]]:
        """Every combination of sizes, with the variant that `find` gives a call of those sizes."""
        found: set[Variant] = set()
        for point in self.every_point():
            found.add(variant := find(self.at(point)))
            if len(found) > MAX_VARIANTS:
                raise self.too_wide(f"need more than {MAX_VARIANTS:,} variants of the program")
            yield point, variant

    def too_wide(self, problem: str) -> TooWide:
        ranges = ", ".join(f"{name} from {at[0]:,} to {at[-1]:,}" for name, at in self.whole.items())
        advice = ", or a Fusion with named sizes" * self.traced
        return TooWide(f"The sizes {ranges} {problem}. Use narrower ranges{advice}.")


def points(sizes: Mapping[str, Sequence[int]]) -> Iterator[Point]:
    return (dict(zip(sizes, point, strict=True)) for point in itertools.product(*sizes.values()))
