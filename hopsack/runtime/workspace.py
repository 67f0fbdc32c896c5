"""Lays a program's temporaries out in one allocation, where each makes room after its last use.

One allocation costs the least host time, and a call that runs out of memory does so before its
first kernel.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hopsack.ir.arrays.views import dense_strides
from hopsack.ir.launch import LOG, Array, Launch, Pointer, ProgramSpec, TensorMap

ALIGNMENT = 256


def plan_workspace(spec: ProgramSpec, symbols: Sequence[Mapping[str, int]]) -> tuple[int, dict[str, int]]:
    """The size of the workspace and the offset of each temporary, given each launch's symbols."""
    touched = [arrays_used(launch) for launch in spec.launches]
    needs = []
    for array in spec.temporaries:
        if users := [at for at, names in enumerate(touched) if array.name in names]:
            needs.append((max(_size(array, symbols[at]) for at in users), users[0], users[-1], array.name))
    placed: list[tuple[int, int, int, int]] = []
    offsets = {}
    for size, first, last, name in sorted(needs, key=lambda need: -need[0]):
        offset = 0
        for start, end, other_first, other_last in sorted(placed):
            if first <= other_last and other_first <= last and start < offset + size:
                offset = max(offset, end)
        placed.append((offset, offset + size, first, last))
        offsets[name] = offset
    return max((end for _, end, _, _ in placed), default=0), offsets


def arrays_used(launch: Launch) -> set[str]:
    pointers = {argument.name for argument in launch.arguments if isinstance(argument, Pointer)}
    pointers.discard(LOG.name)
    return pointers | {argument.array for argument in launch.arguments if isinstance(argument, TensorMap)}


def _size(array: Array, values: Mapping[str, int]) -> int:
    shape = tuple(size.evaluate(values) for size in array.shape)
    if 0 in shape:
        return 0
    strides = [stride.evaluate(values) for stride in array.strides or ()] or dense_strides(shape)
    axes = list(zip(shape, strides, strict=True))
    elements: int = max(
        [1 + sum((n - 1) * stride for n, stride in axes), *(n * stride for n, stride in axes)]
    )
    return -(-elements * array.dtype.itemsize // ALIGNMENT) * ALIGNMENT
