"""Runs a program hundreds of times on the GPU, to catch what goes wrong once in many waves."""

from functools import cache

import numpy as np
import torch

from hopsack.ir.arrays.binding import spec_of

_BURST = 4
"""Calls with no other kernel between them, so that dependent launches overlap."""
_POISON = 77


def on_gpu(array):
    """A tensor with the array's values, strides and alignment."""
    spec = spec_of(array)
    reach = 1 + sum((size - 1) * stride for size, stride in zip(array.shape, spec.strides, strict=True))
    memory = torch.zeros(spec.offset + reach, dtype=getattr(torch, array.dtype.name), device="cuda")
    values = torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8)).view(memory.dtype)
    return memory.as_strided(array.shape, spec.strides, spec.offset).copy_(values.reshape(array.shape).cuda())


@cache
def _neighbour():
    return torch.cuda.Stream(), *(torch.zeros(2**24, device="cuda") for _ in range(2))


def _keep_memory_busy():
    """Queues copies on another stream, to start when the calls that follow on this one do."""
    stream, source, target = _neighbour()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2 * _BURST):
            target.copy_(source)


def wrong_elements(program, inputs, expected, runs, in_place=None, other=None):
    """How many elements were wrong in all runs, of which every other burst shares the memory with copies.

    `in_place` is the number of an input and that of the output which overwrites it. Every second call
    takes the `other` inputs and results, so that what the call before left in a temporary is wrong.
    """
    data = [[list(map(on_gpu, arrays)) for arrays in pair] for pair in ((inputs, expected), other) if pair]
    data *= _BURST // len(data)
    burst = [[torch.empty_like(x) for x in results] for _, results in data]
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for number in range(-(-runs // _BURST)):
        calls = [(list(given), outputs) for (given, _), outputs in zip(data, burst, strict=True)]
        for given, outputs in calls:
            for output in outputs:
                output.fill_(_POISON)
            if in_place:
                given[in_place[0]] = outputs[in_place[1]].copy_(given[in_place[0]])
        torch.cuda._sleep(500_000)  # lets the host queue the whole burst
        if number % 2:
            _keep_memory_busy()
        for given, outputs in calls:
            program(*given, out=tuple(outputs) if outputs[1:] else outputs[0])
        for (_, results), outputs in zip(data, burst, strict=True):
            for found, wanted in zip(outputs, results, strict=True):
                wrong += torch.count_nonzero(found != wanted)
    return wrong.item()
