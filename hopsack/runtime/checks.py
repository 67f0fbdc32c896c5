"""What must be true of a call's arguments on every device, before anything is written."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hopsack.ir.arrays.binding import bind, idle_strides, is_moot
from hopsack.ir.arrays.views import ARRAY_KINDS, View, span
from hopsack.ir.errors import LaunchError
from hopsack.ir.flat import Flat, flatten
from hopsack.ir.launch import Array, Fact, Launch, ProgramSpec, Scalar, once_for_each_spec
from hopsack.ir.specs import Spec

_OVERLAP_WORK: Any = 100_000
"""How hard NumPy may look for a shared element. Arrays that it cannot tell apart count as overlapping."""


class RefusedOutput(LaunchError):
    """One array of `out` cannot be written, although the call might do without it."""

    position: int
    """Its place in `out`."""


def check_count(names: Sequence[str], count: int, keywords: Sequence[str] = ()) -> None:
    if keywords:
        raise LaunchError(f"Got the keyword {keywords[0]}; inputs go by position: {', '.join(names)}.")
    if count != len(names):
        raise LaunchError(f"Got {count} arguments; expected {len(names)}: {', '.join(names)}.")


def bind_inputs(spec: ProgramSpec, arguments: Sequence[object]) -> dict[str, int]:
    """The launch symbols that the inputs define, given a spec in place of each array."""
    return bind(_paired(spec, arguments))


def bind_call(
    spec: ProgramSpec, arguments: Sequence[object], out: Sequence[Spec | None] | None
) -> dict[str, int]:
    """The value of every launch symbol, from a call's inputs and outputs."""
    count = len(spec.outputs)
    if out is not None and len(out) != count:
        raise LaunchError(f"out has {len(out)} entries; expected {count}, an array or None for each output.")
    return bind([*_paired(spec, arguments), *zip(spec.outputs, out or (None,) * count, strict=True)])


def _paired(spec: ProgramSpec, arguments: Sequence[object]) -> list[tuple[Array, Spec | None]]:
    arrays: list[tuple[Array, Spec | None]] = []
    for expected, argument in zip(spec.inputs, arguments, strict=True):
        if isinstance(expected, Scalar):
            if isinstance(argument, Spec):
                raise LaunchError(f"{expected.name} is an array; expected a number of type {expected.dtype}.")
        elif isinstance(argument, Spec):
            arrays.append((expected, argument))
        else:
            raise LaunchError(
                f"{expected.name} is of type {type(argument).__name__}; expected {ARRAY_KINDS}."
            )
    return arrays


def arrays_of(spec: ProgramSpec) -> list[Array]:
    return [array for array in (*spec.inputs, *spec.outputs) if isinstance(array, Array)]


def broken_fact(spec: ProgramSpec, values: Mapping[str, int]) -> Fact | None:
    # A spec without launches is a graph's interface, which may serve one call only: too few to compile for.
    truths = (
        _flat_facts(spec)(values) if spec.launches else [x.condition.evaluate(values) for x in spec.facts]
    )
    if all(truths):
        return None
    idle = idle_strides(arrays_of(spec), values)
    false = (fact for fact, is_true in zip(spec.facts, truths, strict=True) if not is_true)
    return next((fact for fact in false if not is_moot(fact.condition, idle)), None)


@once_for_each_spec
def _flat_facts(spec: ProgramSpec) -> Flat:
    return flatten(fact.condition for fact in spec.facts)


def check_facts(spec: ProgramSpec, values: Mapping[str, int], advice: str = "") -> None:
    if fact := broken_fact(spec, values):
        found = ", ".join(f"{name} = {values[name]}" for name in sorted(fact.condition.symbols))
        message = f"This call has {found}; expected {fact.condition}, for {fact.reason}."
        raise LaunchError(f"{message}\n  {advice}" if advice else message)


def check_resident(launch: Launch, blocks: int, resident: int) -> None:
    if launch.cooperative and blocks > resident:
        raise LaunchError(
            f"The kernel {launch.name} synchronises its grid, so all {blocks:,} blocks must be resident at "
            f"once; only {resident:,} fit, with {launch.block} threads and {launch.shared_bytes:,} bytes of "
            "shared memory each. Launch fewer, and loop over the work."
        )


def number(scalar: Scalar, value: Any) -> bool | int | float:
    """`value` as the Python number that a scalar input takes. Only a float may be rounded."""
    dtype, given = scalar.dtype, value
    if isinstance(value, np.generic):
        value = value.item()
    if dtype.is_float and isinstance(value, int | float):
        try:
            return float(value)
        except OverflowError:
            return math.inf if value > 0 else -math.inf
    if dtype.kind == "bool" and isinstance(value, bool):
        return value
    expected = "a real number" if dtype.is_float else "True or False"
    if dtype.is_integer:
        limits = np.iinfo(dtype.numpy)
        if isinstance(value, int) and limits.min <= value <= limits.max:
            return int(value)
        expected = f"an integer from {limits.min} to {limits.max}"
    raise LaunchError(f"{scalar.name} is {given!r}; its type is {dtype}, so expected {expected}.")


def check_no_gradient(name: str, view: View) -> None:
    if view.kind != "torch":
        return
    torch = sys.modules["torch"]
    tangent = torch.autograd.forward_ad.unpack_dual(view.owner).tangent
    if (view.owner.requires_grad and torch.is_grad_enabled()) or tangent is not None:
        raise LaunchError(
            f"{name} needs a gradient, which a bare program would drop. "
            "Pass it through .detach(), or call the program under torch.no_grad()."
        )


def check_outputs(spec: ProgramSpec, inputs: Sequence[object], out: Sequence[View | None]) -> None:
    """Refuses an `out` that cannot be written, or whose elements are also someone else's."""
    if not (out or spec.mutated):
        return
    named = zip(spec.inputs, inputs, strict=True)
    earlier = [(x.name, view, *_addresses(view)) for x, view in named if isinstance(view, View)]
    for name, argument, _, _ in earlier:
        if name in spec.mutated and not argument.writable:
            raise LaunchError(f"{name} is read-only, but the kernel writes to it; expected one that can be.")
    for position, (output, view) in enumerate(zip(spec.outputs, out, strict=False)):
        if view is None:
            continue
        if fault := _fault_of_output(spec, output.name, view, earlier):
            error = RefusedOutput(f"The array passed as out for {output.name} {fault}.")
            error.position = position
            raise error
        earlier.append((output.name, view, *_addresses(view)))


def _fault_of_output(
    spec: ProgramSpec, output: str, view: View, others: Sequence[tuple[str, View, int, int]]
) -> str | None:
    """`others` has the name, the view and the range of addresses of each array that it must not disturb."""
    if not view.writable:
        return "is read-only; expected one that can be written"
    if overlaps_itself(view):
        return (
            f"overlaps itself, with shape {view.spec.shape} and strides {view.spec.strides}; "
            "expected an address for each element"
        )
    low, high = _addresses(view)
    for name, other, other_low, other_high in others:
        if high <= other_low or other_high <= low:
            continue
        may_be_same = (name, output) in spec.in_place
        is_same = view.address == other.address and same_elements(view.spec, other.spec)
        if not (may_be_same and is_same) and share_memory(view.unsigned(), other.unsigned()):
            legal = "the very same array, or one apart from it" if may_be_same else "an array apart from it"
            return f"overlaps {name}, so the result would be a race; expected {legal}"
    return None


def overwrites_an_input(inputs: Sequence[object], out: Sequence[View | None]) -> bool:
    """Whether some array of `out` starts where an input does."""
    addresses = {view.address for view in inputs if isinstance(view, View)}
    return any(view.address in addresses for view in out if view)


def same_elements(a: Spec, b: Spec) -> bool:
    """Whether two arrays that start at one address have each of their elements at the same one."""

    def layout(spec: Spec) -> object:
        axes = zip(spec.shape, spec.strides or (), strict=True)
        return spec.dtype.itemsize, [(size, stride) for size, stride in axes if size > 1]

    return layout(a) == layout(b)


def _addresses(view: View) -> tuple[int, int]:
    low, high = span(view.spec)
    return view.address + low, view.address + high


def overlaps_itself(view: View) -> bool:
    if 0 in view.spec.shape:
        return False
    # Two elements at one address first differ along some axis, and can be shifted to 0 along it.
    array = view.unsigned()
    while array.ndim:
        if share_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def share_memory(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    """Looks at addresses only, so it serves arrays on a GPU too."""
    try:
        return bool(np.shares_memory(a, b, _OVERLAP_WORK))
    except np.exceptions.TooHardError:
        return True
