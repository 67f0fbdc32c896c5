"""Runs a call on copies of its arrays, a kernel at a time, so that each kernel can be timed by itself.

A kernel is timed on stand-ins for just the arrays that it touches, which start as the kernels before it left
them. So it finds real tables and partial sums in its temporaries, and its repeats disturb no later kernel.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hopsack.ir.arrays.binding import shape_of
from hopsack.ir.arrays.views import View, dense_strides, kind_of, span, view_of
from hopsack.ir.dtypes import uint8
from hopsack.ir.errors import LaunchError
from hopsack.ir.launch import Array, ProgramSpec, Scalar, address_name, stride_name
from hopsack.ir.specs import Spec
from hopsack.runtime.gpu import stopwatch
from hopsack.runtime.gpu.device import Device
from hopsack.runtime.gpu.driver import call, cu, is_capturing
from hopsack.runtime.gpu.interchange import choose_stream, device_holding
from hopsack.runtime.gpu.launcher import Launcher
from hopsack.runtime.gpu.loaded import Loadable, load
from hopsack.runtime.gpu.scratch import NoRoom, Original, copy_of
from hopsack.runtime.workspace import arrays_used

_STREAM = 0
"""Setting up uses the default stream, and waits for each step."""


@dataclass(frozen=True)
class _OneKernel:
    """A program of one kernel, which takes all of its arrays as inputs."""

    spec: ProgramSpec
    cubin: bytes

    def cubins(self) -> list[bytes]:
        return [self.cubin]


@contextmanager
def rehearse(
    executable: Loadable, values: Mapping[str, int], inputs: Sequence[Any], in_place: Mapping[str, str]
) -> Iterator[Rehearsal]:
    """`inputs` are arrays, `Spec`s and numbers. `in_place` names the input that each output overwrites."""
    given = {
        parameter.name: view_of(x, parameter.name) if kind_of(x) else x
        for parameter, x in zip(executable.spec.inputs, inputs, strict=True)
    }
    device = device_holding(
        {name: x for name, x in given.items() if isinstance(x, View) and x.gpu is not None}
    )
    with device.current(), ExitStack() as cleanup:
        if is_capturing(choose_stream(inputs, None)):
            raise LaunchError(
                "time was called while a CUDA graph is being captured; call it before or after."
            )
        call(cu.cuCtxSynchronize, about="the work ahead of the timing")  # which may be writing the inputs
        try:
            yield Rehearsal(device, executable, values, given, in_place, cleanup)
        except NoRoom as error:
            raise LaunchError(
                f"{error.message} time works on copies of the arrays. Free some memory, as "
                "torch.cuda.empty_cache() does, or time a part of the program."
            ) from None


class Rehearsal:
    """The device's context must be current. `cleanup` frees the arrays."""

    def __init__(
        self,
        device: Device,
        executable: Loadable,
        values: Mapping[str, int],
        inputs: Mapping[str, Any],
        in_place: Mapping[str, str],
        cleanup: ExitStack,
    ) -> None:
        self.device, self._executable, self._values = device, executable, values
        clock = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE
        self.hertz = 1000 * int(call(cu.cuDeviceGetAttribute, clock, call(cu.cuDeviceGet, device.ordinal)))
        """The highest clock rate of the multiprocessors."""
        self._whole, self._loaded = Launcher(device, executable, values), load(device, executable)

        self._cleanup = cleanup
        self._arguments = {name: self._on_device(x, name in in_place.values()) for name, x in inputs.items()}
        """By name, the number of each scalar, and the `Original` of each array."""
        for array in executable.spec.outputs:
            source = in_place.get(array.name)
            self._arguments[array.name] = (
                self._arguments[source] if source else self._new(self._output_spec(array))
            )
        start = self._new(Spec((self._whole.workspace_bytes,), uint8)).address or 0
        workspace, (_, sizes, *_) = self._loaded.workspace, self._loaded.evaluate(values)
        for name, size, offset in zip(workspace.names, sizes, workspace.place(sizes)[1], strict=True):
            self._arguments[name] = Original(Spec((size,), uint8), start + offset)

    def time_call(self) -> float:
        """The microseconds of the whole call. No kernel may have been run yet."""
        spec = self._executable.spec
        return self._time(self._whole, [self._arguments[x.name] for x in (*spec.inputs, *spec.outputs)])

    def time_kernel(self, number: int, bytes_moved: int) -> float:
        """The microseconds of the launch with this number. Just the launches before it must have been run."""
        return self._time(*self._alone(number), bytes_moved)

    def run_kernel(self, number: int) -> None:
        launcher, arguments = self._alone(number)
        launcher.launch([*(x.address if isinstance(x, Original) else x for x in arguments), 0], _STREAM)
        call(cu.cuStreamSynchronize, _STREAM, about=f"kernel {self._executable.spec.launches[number].name}")

    def resident_clusters(self, number: int) -> int:
        kernel = self._loaded.kernels[number]
        return kernel.resident_blocks // kernel.launch.cluster

    def contents(self, name: str) -> np.ndarray[Any, Any]:
        """What an array or a scalar holds, after the kernels that have been run."""
        if not isinstance(found := self._arguments[name], Original):
            return np.asarray(found)
        temporaries = {array.name: array for array in self._executable.spec.temporaries}
        spec = self._temporary_spec(temporaries[name]) if name in temporaries else found.spec
        low, high = span(spec)
        landing = np.empty(high - low, np.uint8)
        if found.address and landing.size:
            call(cu.cuMemcpyDtoH, landing.ctypes.data, found.address + low, landing.size)
        strided = Spec(spec.shape, spec.dtype, spec.strides or dense_strides(spec.shape))
        return View(
            "numpy", strided, landing.ctypes.data - low, gpu=None, writable=False, owner=landing
        ).numpy()

    def _new(self, spec: Spec) -> Original:
        return copy_of(Original(spec), _STREAM, self._cleanup)

    def _on_device(self, given: Any, is_written: bool) -> Any:
        """An input's number; or else its array on the GPU, which is a copy if a kernel writes to it."""
        if not isinstance(given, View | Spec):
            return given
        if isinstance(given, Spec):
            return replace(self._new(given), is_read_only=not is_written)
        array = Original(given.spec, given.address, is_on_host=given.gpu is None)
        if array.is_on_host or is_written:
            array = copy_of(array, _STREAM, self._cleanup)
        return replace(array, is_read_only=not is_written)

    def _time(self, launcher: Launcher, arguments: Sequence[Any], bytes_moved: int = 0) -> float:
        return stopwatch.microseconds([launcher], arguments, bytes_moved)[0] if launcher.kernels else 0.0

    def _alone(self, number: int) -> tuple[Launcher, list[Any]]:
        """A launcher of one kernel, and its arguments."""
        spec = self._executable.spec
        launch = spec.launches[number]
        used = arrays_used(launch) | {x.name for x in launch.arguments if isinstance(x, Scalar)}
        parameters = tuple(x for x in (*spec.inputs, *spec.outputs, *spec.temporaries) if x.name in used)
        kernel = _OneKernel(ProgramSpec(parameters, (), (launch,)), self._executable.cubins()[number])
        return Launcher(self.device, kernel, self._values), [self._arguments[x.name] for x in parameters]

    def _output_spec(self, array: Array) -> Spec:
        strides = [self._values[stride_name(array.name, axis)] for axis in range(len(array.shape))]
        offset = self._values[address_name(array.name)] // array.dtype.itemsize
        return Spec(shape_of(array, self._values), array.dtype, strides, offset)

    def _temporary_spec(self, array: Array) -> Spec:
        strides = [stride.evaluate(self._values) for stride in array.strides] if array.strides else None
        return Spec(shape_of(array, self._values), array.dtype, strides)
