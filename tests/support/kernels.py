"""Runs hand-built kernel IR, in the simulator or on the GPU."""

from types import SimpleNamespace

import numpy as np

from hopsack.ir.arrays.binding import bind
from hopsack.ir.arrays.views import view_of
from hopsack.ir.dtypes import DTYPES
from hopsack.ir.index import index
from hopsack.ir.kernel import statements as st
from hopsack.ir.launch import Array, Pointer, ProgramSpec, Scalar
from hopsack.runtime.checks import arrays_of


def run_kernel(kernel, device, *, scalars=None, **arrays):
    """Runs `kernel` in place on NumPy arrays, named as its pointers and tensor maps name them.

    The GPU works on a copy of the whole buffer behind each view, so a write into a view's gaps shows.
    Returns the simulator's counters, or None on the GPU.
    """
    return run_module(module_of(kernel, **arrays), device, arrays, scalars)


def run_module(module, device, arrays, scalars=None):
    arrays = arrays | {f"{name}_before": array for name, array in arrays.items()}
    arrays = {a.name: arrays[a.name] for a in (*module.spec.inputs, *module.spec.outputs) if a.name in arrays}
    if device == "sim":
        from hopsack.runtime.simulator import simulate

        return simulate(module, arrays, scalars or {})
    return _run_on_gpu(module, arrays, scalars or {})


def module_of(kernel, **arrays):
    """A program of this one kernel. An array that it reads and writes is also the input `<name>_before`."""
    read, written = set(), set()
    for statement in st.walk(kernel.body):
        match statement:
            case st.Store(buffer=Pointer(name=name)):
                written.add(name)
            case st.TmaStore(tensor_map=tensor_map):
                written.add(tensor_map.array)
            case st.Load(buffer=Pointer(name=name)):
                read.add(name)

    def described(name, alias=""):
        return Array(name + alias, DTYPES[arrays[name].dtype.name], tuple(map(index, arrays[name].shape)))

    both = sorted(read & written)
    inputs = [described(name) for name in arrays if name not in written]
    inputs += [described(name, "_before") for name in both]
    inputs += [argument for argument in kernel.launch.arguments if isinstance(argument, Scalar)]
    outputs = [described(name) for name in arrays if name in written]
    in_place = frozenset((f"{name}_before", name) for name in both)
    return st.Module(
        ProgramSpec(tuple(inputs), tuple(outputs), (kernel.launch,), in_place=in_place), (kernel,)
    )


def _run_on_gpu(module, arrays, scalars):
    from hopsack.codegen.assemble import assemble
    from hopsack.codegen.emit import emit_ptx
    from hopsack.runtime.gpu import hopper
    from hopsack.runtime.gpu.launcher import Launcher
    from hopsack.runtime.gpu.staging import run_on_copies

    spec = module.spec
    views = {name: view_of(array, name) for name, array in arrays.items()}
    values = bind((array, views[array.name].spec) for array in arrays_of(spec))
    cubins = [assemble(emit_ptx(kernel)).cubin for kernel in module.kernels]
    launcher = Launcher(hopper(), SimpleNamespace(spec=spec, cubins=lambda: cubins), values)
    inputs = [scalars[x.name] if isinstance(x, Scalar) else views[x.name] for x in spec.inputs]
    buffers = [view_of(_whole_buffer(arrays[output.name])) for output in spec.outputs]
    run_on_copies(launcher, inputs, [views[output.name] for output in spec.outputs], watched=buffers)


def _whole_buffer(array):
    """The array that owns the memory of a view, even of one made by `as_strided`."""
    owner, link = array, array
    while (link := getattr(link, "base", None)) is not None:
        owner = link if isinstance(link, np.ndarray) else owner
    return owner
