"""Stand-ins for a call's arrays, so that kernels can be timed without touching the caller's.

A stand-in has its array's type, strides and alignment. It holds random numbers, since a GPU that
multiplies zeros draws less power and so runs faster than it will in earnest.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from hopsack.ir.arrays.views import span
from hopsack.ir.dtypes import DType
from hopsack.ir.errors import LaunchError
from hopsack.ir.launch import Spec
from hopsack.runtime.gpu.driver import call, cu, failure
from hopsack.runtime.workspace import ALIGNMENT

MAX_SETS = 256
_PATTERN_BYTES = 2**18
"""How many bytes of random contents the host makes. The GPU repeats them to fill an array."""
_INTEGERS_BELOW = 128


class NoRoom(LaunchError):
    """The GPU has no memory left for the stand-ins."""


def stand_ins(
    arguments: Sequence[Any], workspace_bytes: int, least_bytes: int, stream: int, cleanup: ExitStack
) -> list[list[Any]]:
    """The words of several calls, whose arrays together span `least_bytes` if `MAX_SETS` of them can.

    `arguments` are a `Spec` or a number for each input, and then a `Spec` for each output.
    """
    one_set = sum(_pitch(argument) for argument in arguments if isinstance(argument, Spec))
    sets = min(-(-least_bytes // one_set), MAX_SETS)
    columns: list[Sequence[Any]] = []
    for argument in arguments:
        if isinstance(argument, Spec):
            size = sets * _pitch(argument)
            start = _allocate(size, cleanup)
            _fill(start, size, argument.dtype, stream)
            columns.append(range(start + _lead(argument), start + size, _pitch(argument)))
        else:
            columns.append([argument] * sets)
    workspace = _allocate(workspace_bytes, cleanup) if workspace_bytes else 0
    return [[*words, workspace] for words in zip(*columns, strict=True)]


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


def _fill(address: int, size: int, dtype: DType, stream: int) -> None:
    filled = min(size, _PATTERN_BYTES)
    random, count = np.random.default_rng(0), filled // dtype.itemsize
    if dtype.is_float:
        pattern = random.standard_normal(count, np.float32).astype(dtype.numpy)
    else:
        pattern = random.integers(2 if dtype.kind == "bool" else _INTEGERS_BELOW, size=count)
        pattern = pattern.astype(dtype.numpy)
    call(cu.cuMemcpyHtoDAsync, address, pattern.ctypes.data, filled, stream)
    while filled < size:
        call(cu.cuMemcpyDtoDAsync, address + filled, address, min(filled, size - filled), stream)
        filled *= 2
    call(cu.cuStreamSynchronize, stream)  # the pattern must outlive its copy
