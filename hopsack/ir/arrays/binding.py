"""Gives the launch symbols their values, from descriptions of the actual arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from hopsack.ir.arrays.views import dense_strides as dense_strides
from hopsack.ir.arrays.views import view_of
from hopsack.ir.errors import Error, LaunchError
from hopsack.ir.index import Condition
from hopsack.ir.launch import Array, Spec, address_symbol, stride_symbol
from hopsack.ir.target import VECTOR_BYTES


def spec_of(array: object, name: str = "An example") -> Spec:
    """Describes a `Spec`, or an array of any kind that a program takes."""
    return array if isinstance(array, Spec) else view_of(array, name).spec


def bind(arrays: Iterable[tuple[Array, Spec | None]], error: type[Error] = LaunchError) -> dict[str, int]:
    """The value of every size, stride and address symbol. Inputs come first; None is a new output."""
    values: dict[str, int] = {}
    definer: dict[str, str] = {}
    for array, spec in arrays:
        if spec is None:
            spec = Spec(tuple(size.evaluate(values) for size in array.shape), array.dtype)
        if spec.dtype is not array.dtype:
            raise error(f"{array.name} has type {spec.dtype}; the fusion expects {array.dtype}.")
        if len(spec.shape) != len(array.shape):
            raise error(f"{array.name} has shape {spec.shape}; the fusion expects rank {len(array.shape)}.")
        for axis, (size, found) in enumerate(zip(array.shape, spec.shape, strict=True)):
            if size.atom and not size.atom.args and size.name not in values:
                values[size.name], definer[size.name] = found, f"axis {axis} of {array.name}"
            elif (expected := size.evaluate(values)) != found:
                why = f" ({size}, from {definer[str(size)]})" if str(size) in definer else ""
                raise error(f"Axis {axis} of {array.name} has size {found}; expected {expected}{why}.")
        empty = 0 in spec.shape
        for axis, stride in enumerate(spec.strides or dense_strides(spec.shape)):
            values[stride_symbol(array.name, axis).name] = 0 if empty or spec.shape[axis] == 1 else stride
        address = 0 if empty else spec.offset * spec.dtype.itemsize % VECTOR_BYTES
        values[address_symbol(array.name).name] = address
    return values


def idle_strides(arrays: Iterable[Array], values: Mapping[str, int]) -> frozenset[str]:
    """The stride symbols that no access steps along: of axes of length 1, and of empty arrays."""
    idle = set()
    for array in arrays:
        shape = [size.evaluate(values) for size in array.shape]
        idle |= {stride_symbol(array.name, axis).name for axis, n in enumerate(shape) if n == 1 or 0 in shape}
    return frozenset(idle)


def is_moot(condition: Condition, idle: frozenset[str]) -> bool:
    """Whether a fact is about nothing but a stride that cannot matter."""
    strides = {name for name in condition.symbols if ".strides[" in name}
    return len(strides) == 1 and strides <= idle


def holds(condition: Condition, values: Mapping[str, int], idle: frozenset[str]) -> bool:
    """Whether a fact is true, or is only about a stride that no access steps along."""
    return is_moot(condition, idle) or bool(condition.evaluate(values))
