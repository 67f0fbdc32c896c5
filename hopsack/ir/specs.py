"""Descriptions of arrays, which users give in place of them and which the runtime makes of theirs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from hopsack.ir.dtypes import DTYPES, DType, find_dtype
from hopsack.ir.errors import DefinitionError
from hopsack.ir.index import MAX_SIZE


@dataclass(frozen=True)
class Dim:
    """In a `Spec`, every size from `min` to `max`. Axes whose `Dim`s share a name have the same size."""

    name: str
    """An identifier for the size, such as "M"."""
    _: KW_ONLY
    max: int
    """The greatest size in the range."""
    min: int = 1
    """The least size in the range."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.isidentifier():
            raise DefinitionError(f"A Dim is named {self.name!r}; expected an identifier such as 'M'.")
        low, high = _integers(f"The range of Dim {self.name}", (self.min, self.max), 0)
        if low > high:
            raise DefinitionError(f"Dim {self.name} has min={low} and max={high}; expected min <= max.")
        vars(self).update(min=low, max=high)


@dataclass(frozen=True, init=False)
class Spec:
    """A description of an array, to compile for without having it.

    `strides` count elements, and default to dense row-major. `offset` is how many elements the
    first one lies past a 16-byte boundary. A size may be a `Dim`, which `Program.save` takes as a
    range and all else as its `max`. `dtype` may be NumPy's or PyTorch's too.
    """

    shape: tuple[int, ...]
    """The size of each axis. One that was given as a `Dim` has its `max` here."""
    dtype: DType
    """The element type."""
    strides: tuple[int, ...] | None
    """The step along each axis in elements, or None for dense row-major."""
    offset: int
    """How many elements the first one lies past a 16-byte boundary."""
    _dims: tuple[tuple[int, Dim], ...] = field(init=False, repr=False)
    """The axes that were given as ranges."""

    def __init__(
        self,
        shape: Sequence[int | Dim],
        dtype: object,
        strides: Sequence[int] | None = None,
        offset: int = 0,
    ) -> None:
        if _is_plain(shape, strides, offset):
            vars(self).update(shape=shape, dtype=_dtype(dtype), strides=strides, offset=offset, _dims=())
            return
        if not isinstance(shape, tuple | list):
            raise DefinitionError(f"A Spec's shape is {shape!r}; expected a tuple of sizes.")
        dims = tuple((axis, size) for axis, size in enumerate(shape) if isinstance(size, Dim))
        sizes = _integers("A Spec's shape", [n.max if isinstance(n, Dim) else n for n in shape], 0)
        if strides is not None:
            strides = _integers("A Spec's strides", strides, -MAX_SIZE)
            if len(strides) != len(sizes):
                raise DefinitionError(f"A Spec of shape {sizes} has strides {strides}; expected one an axis.")
        (offset,) = _integers("A Spec's offset", (offset,), 0)
        vars(self).update(shape=sizes, dtype=_dtype(dtype), strides=strides, offset=offset, _dims=dims)


def spec_of_ints(shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...], offset: int) -> Spec:
    """`Spec(...)` for a caller that has a stride for each axis and only ints that are not negative."""
    if shape and max(shape + strides) > MAX_SIZE:
        return Spec(shape, dtype, strides, offset)  # which refuses it
    spec = object.__new__(Spec)
    vars(spec).update(shape=shape, dtype=dtype, strides=strides, offset=offset, _dims=())
    return spec


def dims_of(value: object) -> dict[int, Dim]:
    """The axes of a `Spec` that were given as ranges. Any other argument has none."""
    return dict(value._dims) if isinstance(value, Spec) else {}


def _is_plain(shape: object, strides: object, offset: object) -> bool:
    """Whether these are legal and need no conversion, as is usual for the arrays of a call."""
    steps = shape if strides is None else strides
    if type(shape) is not tuple or type(steps) is not tuple or len(steps) != len(shape):
        return False
    numbers: tuple[Any, ...] = (offset, *shape, *steps)
    return {*map(type, numbers)} == {int} and min(numbers) >= 0 and max(numbers) <= MAX_SIZE


def _dtype(given: object) -> DType:
    if (dtype := find_dtype(given)) is None:
        raise DefinitionError(f"A Spec's dtype is {given!r}; expected one of {', '.join(DTYPES)}.")
    return dtype


def _integers(what: str, values: Sequence[object], least: int) -> tuple[int, ...]:
    if isinstance(values, tuple | list):
        numbers = tuple(int(n) for n in values if isinstance(n, int | np.integer) and not isinstance(n, bool))
        if len(numbers) == len(values) and all(least <= n <= MAX_SIZE for n in numbers):
            return numbers
    raise DefinitionError(f"{what} is {values!r}; expected integers from {least:,} to {MAX_SIZE:,}.")
