"""The expressions of kernel IR.

A value is a short vector that each thread holds for itself: `width` elements of one type. Values
are pure, and are evaluated by the statement that uses them. Nodes are compared by identity and may
be shared, so an evaluator should visit each once per statement.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from hopsack.ir.dtypes import DType, bool_, int32, int64
from hopsack.ir.launch import Computed, Scalar
from hopsack.ir.maths import FUNCTIONS

Number: TypeAlias = bool | int | float
ValueLike: TypeAlias = "Value | Number"


@dataclass(frozen=True)
class Shared:
    """`size` bytes of each block's shared memory, `start` bytes from a 1024-byte boundary.

    Buffers that are not in use at the same time may overlap. One of mbarriers has type uint64.
    """

    name: str
    dtype: DType
    start: int
    size: int
    part: int = 0
    """Which part of a shared launch has it. No block has the buffers of two parts."""

    def overlaps(self, other: Shared) -> bool:
        return self.start < other.start + other.size and other.start < self.start + self.size


@dataclass(frozen=True, eq=False)
class Value:
    dtype: DType
    width: int

    def __add__(self, other: ValueLike) -> Value:
        return call("add", self, other)

    def __sub__(self, other: ValueLike) -> Value:
        return call("subtract", self, other)

    def __mul__(self, other: ValueLike) -> Value:
        return call("multiply", self, other)

    def __floordiv__(self, other: ValueLike) -> Value:
        return call("floor_divide", self, other)

    def __mod__(self, other: ValueLike) -> Value:
        return call("remainder", self, other)

    def __and__(self, other: ValueLike) -> Value:
        return call("bitwise_and", self, other)

    def __or__(self, other: ValueLike) -> Value:
        return call("bitwise_or", self, other)

    def __xor__(self, other: ValueLike) -> Value:
        return call("bitwise_xor", self, other)

    def __lshift__(self, other: ValueLike) -> Value:
        return call("bitwise_left_shift", self, other)

    def __rshift__(self, other: ValueLike) -> Value:
        return call("bitwise_right_shift", self, other)

    def __invert__(self) -> Value:
        return call("bitwise_invert", self)

    def __lt__(self, other: ValueLike) -> Value:
        return call("less", self, other)

    def __ge__(self, other: ValueLike) -> Value:
        return call("greater_equal", self, other)

    def equals(self, other: ValueLike) -> Value:
        return call("equal", self, other)

    def astype(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else Call(dtype, self.width, "cast", (self,))


@dataclass(frozen=True, eq=False)
class Constant(Value):
    """One number for each element, rounded to the type as a cast from float64 would."""

    numbers: tuple[Number, ...]


@dataclass(frozen=True, eq=False)
class Register(Value):
    """A variable, in scope from the statement that defines it to the end of that statement's body.

    Only one that `Declare` defines may change. Names are unique within a kernel.
    """

    name: str


@dataclass(frozen=True, eq=False)
class Special(Value):
    """Where a thread is. `warp` is `thread // 32`, in a form that ptxas knows a warp to agree on."""

    name: Literal["thread", "warp", "lane", "block", "blocks", "cluster_rank"]


@dataclass(frozen=True, eq=False)
class Parameter(Value):
    argument: Scalar | Computed


@dataclass(frozen=True, eq=False)
class SharedAddress(Value):
    """The int32 address at which a buffer starts, as wgmma descriptors need it."""

    buffer: Shared


@dataclass(frozen=True, eq=False)
class Call(Value):
    """One of the functions of `ir.maths`, element by element. Arguments of width 1 are repeated."""

    function: str
    args: tuple[Value, ...]
    fast: bool = False
    """Allows a float32 result a relative error of 2**-16."""


@dataclass(frozen=True, eq=False)
class Pick(Value):
    """The listed elements of a value, in any order, repeats allowed."""

    source: Value
    elements: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Join(Value):
    """Values end to end."""

    parts: tuple[Value, ...]


THREAD = Special(int32, 1, "thread")
WARP_INDEX = Special(int32, 1, "warp")
LANE = Special(int32, 1, "lane")
BLOCK = Special(int32, 1, "block")
BLOCKS = Special(int32, 1, "blocks")
CLUSTER_RANK = Special(int32, 1, "cluster_rank")
ENDLESS = Constant(int64, 1, (2**63 - 1,))
"""The bound of a loop that only its `until` ends."""


def constant(dtype: DType, *numbers: Number) -> Constant:
    return Constant(dtype, len(numbers), numbers)


def as_value(value: ValueLike, dtype: DType = int32) -> Value:
    return value if isinstance(value, Value) else constant(dtype, value)


def call(function: str, *args: ValueLike, fast: bool = False) -> Value:
    """Applies a function other than a cast. Python numbers take the type of the values beside them."""
    typed = args[1:] if function == "where" else args
    dtype = next((arg.dtype for arg in typed if isinstance(arg, Value)), int32)
    values = tuple(as_value(arg, dtype) for arg in args)
    result = bool_ if function in FUNCTIONS and FUNCTIONS[function].gives_bool else dtype
    return Call(result, max(value.width for value in values), function, values, fast)


def bitcast(value: Value, dtype: DType) -> Value:
    """The same bits as another type. A word is two 16-bit elements or four bytes, the lowest first."""
    if dtype is value.dtype:
        return value
    return Call(dtype, value.width * value.dtype.itemsize // dtype.itemsize, "bitcast", (value,))


def pick(source: Value, elements: tuple[int, ...] | list[int] | range) -> Value:
    elements = tuple(elements)
    if isinstance(source, Pick):
        return pick(source.source, [source.elements[element] for element in elements])
    if elements == tuple(range(source.width)):
        return source
    return Pick(source.dtype, len(elements), source, elements)


def join(*parts: Value) -> Value:
    return parts[0] if len(parts) == 1 else Join(parts[0].dtype, sum(part.width for part in parts), parts)
