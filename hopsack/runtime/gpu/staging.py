"""Runs a program on host arrays by copying them to the GPU and back.

What is copied is the stretch of memory that an array spans, not its elements. So strides, alignment
and aliasing are the same on both sides, and the GPU runs the kernel that the simulator would.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from hopsack.ir.arrays.views import View, span
from hopsack.runtime.gpu.driver import call, cu
from hopsack.runtime.gpu.launcher import Launcher
from hopsack.runtime.workspace import ALIGNMENT


def run_on_copies(
    launcher: Launcher, inputs: Sequence[Any], outputs: Sequence[View], watched: Sequence[View] = ()
) -> None:
    """`inputs` are views and numbers. `watched` arrays make the round trip without being arguments."""
    read = [view for view in (*inputs, *watched) if isinstance(view, View)]
    with launcher.device.current(), ExitStack() as memory:
        on_gpu = _mirror([*read, *outputs], memory)
        for low, high in _stretches(read):
            call(cu.cuMemcpyHtoD, on_gpu(low), low, high - low)
        words = [on_gpu(x.address) if isinstance(x, View) else x for x in (*inputs, *outputs)]
        launcher.launch([*words, memory.enter_context(_allocation(launcher.workspace_bytes))], 0)
        call(cu.cuStreamSynchronize, 0, about=f"the kernels {', '.join(launcher.kernel_names)}")
        for view in (*outputs, *watched):
            _copy_back(view, on_gpu(view.address))


def _stretches(views: Sequence[View]) -> list[tuple[int, int]]:
    """The ranges of host addresses that `views` span, joined where they overlap."""
    joined: list[tuple[int, int]] = []
    for low, high in sorted(
        (view.address + span(view.spec)[0], view.address + span(view.spec)[1]) for view in views
    ):
        if joined and low < joined[-1][1]:
            joined[-1] = (joined[-1][0], max(joined[-1][1], high))
        elif low < high:
            joined.append((low, high))
    return joined


def _mirror(views: Sequence[View], memory: ExitStack) -> Callable[[int], int]:
    """Makes room for `views` on the GPU. Returns the map from host addresses, which gives 0 outside them."""
    mirrors = []
    for low, high in _stretches(views):
        lead = low % ALIGNMENT
        mirrors.append((low, high, memory.enter_context(_allocation(lead + high - low)) + lead))
    return lambda address: next(
        (start + address - low for low, high, start in mirrors if low <= address < high), 0
    )


@contextmanager
def _allocation(size: int) -> Iterator[int]:
    if not size:
        yield 0
        return
    address = int(call(cu.cuMemAlloc, size, about=f"{size:,} bytes"))
    try:
        yield address
    except BaseException:
        cu.cuMemFree(address)  # after a fault this fails too, and would hide the cause
        raise
    call(cu.cuMemFree, address)


def _copy_back(view: View, address: int) -> None:
    low, high = span(view.spec)
    if low == high:
        return
    if high - low == prod(view.spec.shape) * view.spec.dtype.itemsize:
        call(cu.cuMemcpyDtoH, view.address + low, address + low, high - low)
    else:  # the gaps are not ours to write
        landing = np.empty(high - low, np.uint8)
        call(cu.cuMemcpyDtoH, landing.ctypes.data, address + low, high - low)
        view.unsigned()[...] = replace(view, address=landing.ctypes.data - low, owner=landing).unsigned()
