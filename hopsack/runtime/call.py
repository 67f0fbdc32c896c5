"""One call's arguments, described, and the kernels that were chosen for them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from hopsack.ir.arrays.binding import shape_of
from hopsack.ir.arrays.views import View, kind_of
from hopsack.ir.dtypes import DType
from hopsack.ir.errors import LaunchError
from hopsack.ir.launch import ProgramSpec
from hopsack.ir.peers import Peers
from hopsack.ir.specs import Spec
from hopsack.ir.target import Target

if TYPE_CHECKING:
    from hopsack.ir.kernel.statements import Module


class Constant:
    """The base of constants that a layer above adds to a call. Equal ones must select the same kernels."""


CONSTANT_TYPES = (int, bool, str, tuple, type(None), DType, Constant)
"""The arguments that a traced function is specialised on."""


class Executable(Protocol):
    """A compiled program. Each form of its kernels is asked for only by the device that needs it."""

    @property
    def spec(self) -> ProgramSpec: ...

    def module(self) -> Module: ...

    def cubins(self) -> Sequence[bytes]: ...


@dataclass(frozen=True)
class Signature:
    """A call with a `Spec` in place of each array: all that the choice of kernels may depend on."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    out: tuple[Spec | None, ...] | None
    target: Target
    bench: Any = None
    """The `Device` of `gpu/`, a layer above, on which candidates may be timed now; or None."""
    keeps_apart: bool = False
    """Whether no kernels may be joined, since `out` overwrites an input that one of them would still read."""

    @staticmethod
    def of(
        values: Sequence[Any], keywords: Collection[str], out: tuple[Spec | None, ...] | None, target: Target
    ) -> Signature:
        """`values` are the positional arguments, and then those of `keywords`."""
        count = len(values) - len(keywords)
        return Signature(tuple(values[:count]), dict(zip(keywords, values[count:], strict=True)), out, target)


@dataclass(frozen=True)
class Arguments:
    """A call's arguments, with a `View` in place of each array."""

    values: list[Any]
    """The positional arguments, and then the values of the keyword arguments."""
    keywords: tuple[str, ...]
    inputs: list[Any]
    """`values` without the constants."""
    out: list[View | None] | None
    given: tuple[Any, ...]
    """What the caller passed as `out`."""
    arrays: list[tuple[str, Any, View]]
    """The name, the caller's object and the view of each array, those of `out` last."""

    @property
    def like(self) -> Any:
        """The array whose kind the new outputs take."""
        return self.arrays[0][1] if self.arrays else None

    def own(self, value: Any) -> Any:
        """The caller's array behind a view, or else `value` itself."""
        return next((array for _, array, view in self.arrays if view is value), value)

    def mutated(self, spec: ProgramSpec) -> list[View]:
        return [x for at, x in zip(spec.inputs, self.inputs, strict=True) if at.name in spec.mutated]

    def signature(self, target: Target) -> Signature:
        values = [value.spec if isinstance(value, View) else value for value in self.values]
        out = None if self.out is None else tuple(view.spec if view else None for view in self.out)
        return Signature.of(values, self.keywords, out, target)


@dataclass(frozen=True, eq=False)
class Choice:
    """Kernels whose facts hold for a signature."""

    executable: Executable
    values: Mapping[str, int]
    """The value of each launch symbol: the sizes, strides and alignments of the call's arrays."""
    single: bool
    """Whether the caller gets one array, and not a tuple."""
    build: Callable[[Sequence[Any]], Any] = tuple
    """Makes what the caller gets of the outputs, unless that is a `single` one."""
    check: Callable[[Sequence[Any], Any], None] | None = None
    """Looks at the contents of the caller's inputs, on the caller's `stream`, before each launch."""

    def result(self, outputs: Sequence[Any]) -> Any:
        return outputs[0] if self.single else self.build(outputs)

    @cached_property
    def outputs(self) -> list[Spec]:
        """The spec that each output has when the call allocates it."""
        arrays = self.executable.spec.outputs
        return [Spec(shape_of(array, self.values), array.dtype) for array in arrays]


def constant_key(value: object, name: str = "An argument") -> tuple[object, ...]:
    """Tells apart constants that differ in type or in any bit, such as 1 and True, or (0.0,) and (-0.0,)."""
    if isinstance(value, tuple):
        return type(value), *(constant_key(item, f"{name}[{at}]") for at, item in enumerate(value))
    if isinstance(value, float):
        return type(value), struct.pack("d", value)  # its text would lose the sign and payload of a NaN
    if isinstance(value, CONSTANT_TYPES) or type(value) is Peers:
        return type(value), value
    if any(map(kind_of, value.values() if isinstance(value, dict) else entries(value))):
        raise LaunchError(
            f"{name} is an array inside a tuple, or a list or dict of arrays; expected each array as an "
            "argument of its own."
        )
    raise LaunchError(
        f"{name} is of type {type(value).__name__}; expected an array, a number, a string, None, one of "
        "Hopsack's element types, or a tuple of Python's numbers, strings, tuples and None."
    )


def entries(out: object) -> tuple[Any, ...]:
    """`out=` as a tuple."""
    return tuple(out) if isinstance(out, tuple | list) else (out,)
