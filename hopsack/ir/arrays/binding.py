"""Gives the launch symbols their values, from descriptions of the actual arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache

from hopsack.ir.arrays.views import dense_strides as dense_strides
from hopsack.ir.arrays.views import view_of
from hopsack.ir.errors import Error, LaunchError
from hopsack.ir.index import MAX_SIZE, Condition
from hopsack.ir.launch import Array, address_name, stride_name
from hopsack.ir.specs import Spec
from hopsack.ir.target import VECTOR_BYTES


def spec_of(array: object, name: str = "An example") -> Spec:
    """Describes a `Spec`, or an array of any kind that a program takes."""
    return array if isinstance(array, Spec) else view_of(array, name).spec


def bind(arrays: Iterable[tuple[Array, Spec | None]], error: type[Error] = LaunchError) -> dict[str, int]:
    """The value of every size, stride and address symbol. Inputs come first; None is a new output."""
    values: dict[str, int] = {}
    definer: dict[str, tuple[int, str]] = {}
    for array, spec in arrays:
        name, itemsize = array.name, array.dtype.itemsize
        if spec is None:
            shape, strides, offset = shape_of(array, values), None, 0
            if shape and not 0 <= min(shape) <= max(shape) <= MAX_SIZE:
                Spec(shape, array.dtype)  # which refuses it
        else:
            shape, strides, offset = spec.shape, spec.strides, spec.offset
            if spec.dtype is not array.dtype:
                raise error(f"{name} has type {spec.dtype}; the fusion expects {array.dtype}.")
            if len(shape) != len(array.shape):
                raise error(f"{name} has shape {shape}; the fusion expects rank {len(array.shape)}.")
        empty, (address, stride_names) = 0 in shape, _symbols_of(name, len(shape))
        for axis, stride in enumerate(strides or dense_strides(shape)):
            size, found = array.shape[axis], shape[axis]
            if not size.terms:
                expected = size.constant
            elif (atom := size.atom) and not atom.args:
                if atom.text not in values:
                    values[atom.text], definer[atom.text] = found, (axis, name)
                expected = values[atom.text]
            else:
                expected = size.evaluate(values)
            if expected != found:
                why = (
                    " ({}, from axis {} of {})".format(size, *definer[str(size)])
                    if str(size) in definer
                    else ""
                )
                raise error(f"Axis {axis} of {name} has size {found}; expected {expected}{why}.")
            values[stride_names[axis]] = 0 if empty or found == 1 else stride
        values[address] = 0 if empty else offset * itemsize % VECTOR_BYTES
    return values


@lru_cache(maxsize=1024)
def _symbols_of(array: str, rank: int) -> tuple[str, tuple[str, ...]]:
    """The names of an array's address and strides, which the values of all its signatures then share."""
    return address_name(array), tuple(stride_name(array, axis) for axis in range(rank))


def shape_of(array: Array, values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple([size.evaluate(values) for size in array.shape])


def idle_strides(arrays: Iterable[Array], values: Mapping[str, int]) -> frozenset[str]:
    """The stride symbols that no access steps along: of axes of length 1, and of empty arrays."""
    idle = set()
    for array in arrays:
        shape = shape_of(array, values)
        idle |= {stride_name(array.name, axis) for axis, n in enumerate(shape) if n == 1 or 0 in shape}
    return frozenset(idle)


def is_moot(condition: Condition, idle: frozenset[str]) -> bool:
    """Whether a fact is about nothing but a stride that cannot matter."""
    strides = {name for name in condition.symbols if ".strides[" in name}
    return len(strides) == 1 and strides <= idle


def holds(condition: Condition, values: Mapping[str, int], idle: frozenset[str]) -> bool:
    """Whether a fact is true, or is only about a stride that no access steps along."""
    return is_moot(condition, idle) or bool(condition.evaluate(values))
