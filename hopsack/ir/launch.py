"""How to run a compiled program: its arrays, the facts it relies on, and its kernel launches.

Everything here is plain data. Indices are in terms of symbols that are known at launch: the named
sizes, `stride_symbol` and `address_symbol` of each input and output, and `RESIDENT_CLUSTERS`,
which is worked out for each kernel.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from hopsack.ir.dtypes import DType, int64, uint32
from hopsack.ir.index import MAX_SIZE, ZERO, Condition, Index, symbol
from hopsack.ir.target import VECTOR_BYTES

_Made = TypeVar("_Made")


def stride_name(array: str, axis: int) -> str:
    return f"{array}.strides[{axis}]"


def address_name(array: str) -> str:
    return f"{array}.address"


def stride_symbol(array: str, axis: int) -> Index:
    """The stride of an array's axis, in elements; 0 where it is never stepped along."""
    return symbol(stride_name(array, axis), -MAX_SIZE, MAX_SIZE)


def address_symbol(array: str) -> Index:
    """The address of an array's first element modulo 16, which is all that a kernel may rely on."""
    return symbol(address_name(array), 0, VECTOR_BYTES - 1)


@dataclass(frozen=True)
class Array:
    """An array in global memory, which the caller passes or the runtime allocates."""

    name: str
    dtype: DType
    shape: tuple[Index, ...]
    """The sizes of the axes. An input's are each a constant or a lone symbol, which the argument defines."""
    strides: tuple[Index, ...] | None = None
    """Given only for a temporary, which starts on a 256-byte boundary and has room for every padded row."""


@dataclass(frozen=True)
class Scalar:
    """A number that the caller passes. As a kernel's argument, that number."""

    name: str
    dtype: DType


@dataclass(frozen=True)
class Pointer:
    """The address of an array's first element."""

    name: str
    dtype: DType


@dataclass(frozen=True)
class Computed:
    """An integer worked out at launch."""

    name: str
    dtype: DType
    value: Index


@dataclass(frozen=True)
class TensorMap:
    """The arguments of `cuTensorMapEncodeTiled`, innermost axis first. Elements outside read as zero.

    A map with an empty axis is never used by its kernel, and any valid map may stand in for it.
    """

    name: str
    array: str
    dtype: DType
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    """The stride in bytes of every axis but the innermost, which is dense."""
    box: tuple[int, ...]
    swizzle: Literal[0, 32, 64, 128] | int = 0
    offset: Index = ZERO
    """How many bytes lie between the array's first element and the map's."""


Argument: TypeAlias = Pointer | Scalar | Computed | TensorMap

RESERVED = "hopsack."
"""The prefix of the name of each array that is none of the user's tensors."""
LOG = Pointer(f"{RESERVED}log", int64)
"""Where a kernel leaves its messages. The runtime clears it, waits for the kernel, and reads it."""
GRID_BARRIER = Pointer(f"{RESERVED}grid_barrier", uint32)
"""A temporary of two elements, which the runtime clears: a counter, and whether a thread has aborted."""


@dataclass(frozen=True)
class Message:
    """Something that a kernel may print, or report as a fault."""

    text: str
    """A template for `str.format`, with a field for each of `dtypes`."""
    dtypes: tuple[DType, ...]
    location: tuple[Any, ...] | None
    """The user's file and line."""


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Grid, cluster and block are one-dimensional; an empty grid launches nothing."""

    name: str
    arguments: tuple[Argument, ...]
    grid: Index
    """The number of blocks, which is a multiple of `cluster`."""
    block: int
    cluster: int = 1
    shared_bytes: int = 0
    dependent: bool = False
    """Whether the kernel may start before the one ahead of it in the stream has ended."""
    cooperative: bool = False
    """Whether all the blocks must run at once. A grid too large for that is refused."""
    messages: tuple[Message, ...] = ()
    copies: tuple[str, str] | None = None
    """The input and the output of a kernel that only copies, and so is skipped if they are one array."""


@dataclass(frozen=True)
class Fact:
    """Something that the kernels rely on, which must be checked before they run."""

    condition: Condition
    reason: str
    """What relies on the fact, as a phrase such as "TMA loads of x"."""


@dataclass(frozen=True)
class ProgramSpec:
    inputs: tuple[Array | Scalar, ...]
    outputs: tuple[Array, ...]
    launches: tuple[Launch, ...]
    temporaries: tuple[Array, ...] = ()
    facts: tuple[Fact, ...] = ()
    in_place: frozenset[tuple[str, str]] = frozenset()
    """The (input, output) pairs that may be the very same array. No other overlap is safe."""
    mutated: frozenset[str] = frozenset()
    """The inputs that the kernels write to."""


def once_for_each_spec(make: Callable[[ProgramSpec], _Made]) -> Callable[[ProgramSpec], _Made]:
    """Keeps what `make` returns for as long as the spec lives. The result must not refer to the spec."""
    made: dict[int, _Made] = {}  # by identity, since hashing a spec reads all of it

    def find(spec: ProgramSpec) -> _Made:
        if id(spec) not in made:
            made.setdefault(id(spec), make(spec))
            weakref.finalize(spec, made.pop, id(spec), None).atexit = False
        return made[id(spec)]

    return find
