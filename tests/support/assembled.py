"""Runs hand-built kernels so that the verifier and ptxas see them too, even without a GPU."""

import numpy as np

from hopsack.codegen.assemble import assemble
from hopsack.codegen.emit import emit_ptx
from hopsack.ir.dtypes import DTYPES
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import BLOCK, THREAD
from hopsack.ir.kernel.verify import verify
from hopsack.ir.launch import Pointer
from tests.support.kernels import run_kernel

_BLOCK, _VECTOR = 128, 2


def finish_and_run(builder, device, *, grid=1, scalars=None, **arrays):
    kernel = builder.finish(grid)
    verify(kernel)
    if device == "sim":
        assert assemble(emit_ptx(kernel)).messages == ()
    run_kernel(kernel, device, scalars=scalars, **arrays)


def pointer(builder, name, array):
    return builder.argument(Pointer(name, DTYPES[array.dtype.name]))


def elementwise(device, functions, *inputs, vector=_VECTOR):
    """The result of each of a dict of functions of kernel values, all from one kernel."""
    count = len(inputs[0])
    grid = -(-count // (_BLOCK * vector))
    b = KernelBuilder("elementwise", block=_BLOCK)
    arrays = {f"in{i}": np.resize(array, grid * _BLOCK * vector) for i, array in enumerate(inputs)}
    offset = b.let((BLOCK * _BLOCK + THREAD) * vector)
    args = [b.load(pointer(b, name, array), offset, vector=vector) for name, array in arrays.items()]
    outputs = {}
    for i, function in enumerate(functions.values()):
        value = function(*args)
        out = outputs[f"out{i}"] = np.zeros(grid * _BLOCK * vector, value.dtype.numpy)
        b.store(pointer(b, f"out{i}", out), offset, value, vector=vector)
    finish_and_run(b, device, grid=grid, **arrays, **outputs)
    return {name: out[:count] for name, out in zip(functions, outputs.values(), strict=True)}
