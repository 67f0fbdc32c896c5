"""Stand-ins for a call's arrays, so that kernels can be timed without touching the caller's.

A stand-in has its array's type, strides and alignment. It holds that array's contents or else random
numbers, since a GPU that multiplies zeros draws less power and so runs faster than it will in earnest.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from hopsack.ir.arrays.views import span
from hopsack.ir.dtypes import DType
from hopsack.ir.errors import LaunchError
from hopsack.ir.specs import Spec
from hopsack.runtime.gpu.driver import call, cu, failure
from hopsack.runtime.workspace import ALIGNMENT

_PATTERN_BYTES = 2**18
"""How many bytes of random contents the host makes. The GPU repeats them to fill an array."""
_INTEGERS_BELOW = 128
"""The integers in the stand-in for a `Spec` are small, so that most would be in range as indices."""


class NoRoom(LaunchError):
    """The GPU has no memory left for the stand-ins."""


@dataclass(frozen=True, eq=False)
class Original:
    """An array whose stand-ins start with its contents. Arguments that are one object share those."""

    spec: Spec
    address: int | None = None
    """None asks for random contents, in which every bit of an integer varies."""
    is_on_host: bool = False
    is_read_only: bool = False
    """Whether it is on the GPU and no kernel writes it, so that it can be its own only stand-in."""


def set_bytes(arguments: Sequence[Any]) -> int:
    """The memory that the stand-ins for one call take."""
    originals = {x for x in arguments if isinstance(x, Original)}
    return sum(map(_pitch, [*(x for x in arguments if isinstance(x, Spec)), *(x.spec for x in originals)]))


def stand_ins(
    arguments: Sequence[Any], workspace_bytes: int, sets: int, stream: int, cleanup: ExitStack
) -> list[list[Any]]:
    """The words of `sets` calls. `arguments` has a number, a `Spec` or an `Original` for each of a call's."""
    shared: dict[Original, Sequence[int]] = {}
    columns: list[Sequence[Any]] = []
    for argument in arguments:
        if isinstance(argument, Original):
            if argument.is_read_only and argument.address is not None and sets == 1:
                shared[argument] = [argument.address]
            elif argument not in shared:
                shared[argument] = _copies(argument, sets, stream, cleanup)
            columns.append(shared[argument])
        else:
            columns.append(
                _copies(argument, sets, stream, cleanup) if isinstance(argument, Spec) else [argument] * sets
            )
    workspace = _allocate(workspace_bytes, cleanup) if workspace_bytes else 0
    return [[*words, workspace] for words in zip(*columns, strict=True)]


def copy_of(original: Original, stream: int, cleanup: ExitStack) -> Original:
    """One stand-in, which `cleanup` frees."""
    return Original(original.spec, _copies(original, 1, stream, cleanup)[0])


def _copies(source: Spec | Original, count: int, stream: int, cleanup: ExitStack) -> range:
    """The addresses of so many stand-ins, which are ready when this returns."""
    spec = source.spec if isinstance(source, Original) else source
    size = count * _pitch(spec)
    start = _allocate(size, cleanup)
    if isinstance(source, Original) and source.address is not None:
        filled, (low, high) = _pitch(spec), span(spec)
        if low < high:
            copy = cu.cuMemcpyHtoDAsync if source.is_on_host else cu.cuMemcpyDtoDAsync
            call(copy, start + _lead(spec) + low, source.address + low, high - low, stream)
    else:
        filled = min(size, _PATTERN_BYTES)
        pattern = _pattern(filled // spec.dtype.itemsize, spec.dtype, small_integers=source is spec)
        call(cu.cuMemcpyHtoDAsync, start, pattern.ctypes.data, filled, stream)
    while filled < size:
        call(cu.cuMemcpyDtoDAsync, start + filled, start, min(filled, size - filled), stream)
        filled *= 2
    call(cu.cuStreamSynchronize, stream)  # the pattern must outlive its copy
    return range(start + _lead(spec), start + size, _pitch(spec))


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _lead(spec: Spec) -> int:
    """The bytes before the first element: room for negative strides, and the array's misalignment."""
    return _aligned(-span(spec)[0]) + spec.offset * spec.dtype.itemsize


def _pitch(spec: Spec) -> int:
    return _aligned(_lead(spec) + max(span(spec)[1], 1))


def _allocate(size: int, cleanup: ExitStack) -> int:
    status, address = cu.cuMemAlloc(size)
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise NoRoom(f"The GPU has no room for {size:,} more bytes of scratch arrays.")
    if status:
        raise failure(cu.cuMemAlloc, status, f"{size:,} bytes")
    cleanup.callback(cu.cuMemFree, address)  # after a fault this fails too, and would hide the cause
    return int(address)


def _pattern(count: int, dtype: DType, *, small_integers: bool) -> np.ndarray[Any, Any]:
    random = np.random.default_rng(0)
    if dtype.is_float:
        return random.standard_normal(count, np.float32).astype(dtype.numpy)
    if dtype.kind == "bool" or small_integers:
        return random.integers(2 if dtype.kind == "bool" else _INTEGERS_BELOW, size=count).astype(dtype.numpy)
    return np.frombuffer(random.bytes(count * dtype.itemsize), dtype.numpy)
