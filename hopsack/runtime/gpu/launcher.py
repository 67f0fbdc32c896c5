"""A program's launches for one signature, packed once so that a call only has to patch addresses.

A call is a list of *words*: the address or number of each input, the address of each output, and
last the address of the workspace that holds the temporaries.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from hopsack.ir.dtypes import DType, float64
from hopsack.ir.errors import LaunchError
from hopsack.ir.launch import GRID_BARRIER, LOG, Argument, Computed, Launch, Pointer, Scalar, TensorMap
from hopsack.ir.target import LINE_BYTES, MAX_BLOCKS, RESIDENT_CLUSTERS, VECTOR_BYTES
from hopsack.runtime.call import Executable
from hopsack.runtime.checks import check_resident, number
from hopsack.runtime.gpu.device import Device, launch_config
from hopsack.runtime.gpu.driver import call, cu, failure
from hopsack.runtime.gpu.watch import watching
from hopsack.runtime.workspace import plan_workspace

_MAP_BYTES = 128
_launch_kernel, _replace_address = cu.cuLaunchKernelEx, cu.cuTensorMapReplaceAddress


class Launcher:
    """Refuses, when it is made, a program that the device cannot run."""

    def __init__(self, device: Device, executable: Executable, values: Mapping[str, int]) -> None:
        self.device = device
        spec = executable.spec
        cubins = executable.cubins()
        functions = [
            device.function(launch, cubin) for launch, cubin in zip(spec.launches, cubins, strict=True)
        ]
        symbols = [{**values, RESIDENT_CLUSTERS.name: function.resident_clusters} for function in functions]
        self.workspace_bytes, offsets = plan_workspace(spec, symbols)
        passed = [parameter.name for parameter in (*spec.inputs, *spec.outputs)]
        self._places = {name: (word, 0) for word, name in enumerate(passed)}
        self._places |= {name: (len(passed), offset) for name, offset in offsets.items()}

        self._lock = threading.Lock()
        self._stream = 0
        self._pointers: list[tuple[ctypes.c_uint64, int, int]] = []
        self._scalars: list[tuple[Any, int, Callable[[Any], object]]] = []
        self._maps: list[_MapCell] = []
        self._kernels: list[tuple[Any, Any, int, Launch]] = []
        self._needs_care = any({LOG, GRID_BARRIER} & {*launch.arguments} for launch in spec.launches)
        self._storage: list[object] = []
        for launch, function, known in zip(spec.launches, functions, symbols, strict=True):
            grid = launch.grid.evaluate(known)
            if grid > MAX_BLOCKS:
                raise LaunchError(
                    f"The kernel {launch.name} needs {grid:,} blocks; the most is {MAX_BLOCKS:,}."
                )
            check_resident(launch, grid, function.resident_clusters * launch.cluster)
            if grid > 0:
                cells = [self._cell(argument, known, launch.name) for argument in launch.arguments]
                table = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
                config = launch_config(launch, grid, dependent=launch.dependent)
                self._storage += cells, table
                self._kernels.append((config, function.handle, ctypes.addressof(table), launch))
        # A scalar that no kernel reads is still checked, as it is in the simulator.
        for parameter in spec.inputs:
            if isinstance(parameter, Scalar) and all(
                passed[word] != parameter.name for _, word, _ in self._scalars
            ):
                self._cell(parameter, values, "")

    @property
    def kernel_names(self) -> list[str]:
        return [launch.name for *_, launch in self._kernels]

    def launch(self, words: Sequence[Any], stream: int) -> None:
        """Enqueues every kernel. The device's context must be current."""
        with self._lock:  # the driver has copied the arguments by the time that a launch returns
            for pointer, word, offset in self._pointers:
                pointer.value = words[word] + offset
            for cell, word, encode in self._scalars:
                cell.value = encode(words[word])
            for tensor_map in self._maps:
                if tensor_map.base != words[tensor_map.word]:
                    tensor_map.point_at(words[tensor_map.word])
            if stream != self._stream:
                for config, *_ in self._kernels:
                    config.hStream = stream
                self._stream = stream
            if self._needs_care:
                self._launch_with_care(words, stream)
                return
            for config, function, table, launch in self._kernels:
                if status := _launch_kernel(config, function, table, 0)[0]:
                    raise failure(_launch_kernel, status, f"kernel {launch.name}")

    def _launch_with_care(self, words: Sequence[Any], stream: int) -> None:
        for config, function, table, launch in self._kernels:
            with watching(launch, self.device.log, stream) if LOG in launch.arguments else nullcontext():
                if GRID_BARRIER in launch.arguments:
                    word, offset = self._places[GRID_BARRIER.name]
                    call(cu.cuMemsetD32Async, words[word] + offset, 0, 2, stream)
                call(_launch_kernel, config, function, table, 0, about=f"kernel {launch.name}")

    def _cell(self, argument: Argument, values: Mapping[str, int], kernel: str) -> Any:
        """The memory that the driver reads an argument from."""
        match argument:
            case Pointer(LOG.name):
                return ctypes.c_uint64(self.device.log)
            case Pointer(name):
                pointer = ctypes.c_uint64()
                self._pointers.append((pointer, *self._places[name]))
                return pointer
            case Scalar(name, dtype):
                cell = _c_type(dtype)()
                self._scalars.append((cell, self._places[name][0], _encoder(argument)))
                return cell
            case Computed(name, dtype, value):
                cell = _c_type(dtype)(wanted := value.evaluate(values))
                if cell.value != wanted:
                    raise LaunchError(
                        f"The kernel {kernel} takes {name} = {wanted:,}, which is too large for {dtype}."
                    )
                return cell
            case TensorMap():
                tensor_map = _MapCell(argument, values, *self._places[argument.array])
                if tensor_map.is_empty:
                    with self.device.current():
                        tensor_map.stand_in(self.device.placeholder)
                else:
                    self._maps.append(tensor_map)
                return tensor_map.memory


class _MapCell:
    """A `CUtensorMap`, encoded when it first gets an address and re-pointed after that."""

    __slots__ = ("argument", "base", "handle", "memory", "offset", "shape", "strides", "word")

    def __init__(self, argument: TensorMap, values: Mapping[str, int], word: int, offset: int) -> None:
        self.argument, self.word, self.offset = argument, word, offset + argument.offset.evaluate(values)
        self.shape: list[int] = [size.evaluate(values) for size in argument.shape]
        # The stride of an axis of length 1 is never used, but must be legal.
        self.strides = [
            stride.evaluate(values) if size > 1 else VECTOR_BYTES
            for stride, size in zip(argument.strides, self.shape[1:], strict=True)
        ]
        self.base: int | None = None
        room = ctypes.create_string_buffer(2 * _MAP_BYTES)  # a map must be aligned, and malloc's is not
        self.memory = (ctypes.c_char * _MAP_BYTES).from_buffer(room, -ctypes.addressof(room) % _MAP_BYTES)
        self.handle = cu.CUtensorMap(_ptr=ctypes.addressof(self.memory))

    @property
    def is_empty(self) -> bool:
        return min(self.shape) <= 0

    def stand_in(self, address: int) -> None:
        self._encode(address, [1] * len(self.shape), [VECTOR_BYTES] * len(self.strides))

    def point_at(self, base: int) -> None:
        if self.base is None:
            self._encode(base + self.offset, self.shape, self.strides)
        elif status := _replace_address(self.handle, base + self.offset)[0]:
            raise failure(_replace_address, status, f"the tensor map of {self.argument.array}")
        self.base = base

    def _encode(self, address: int, shape: list[int], strides: list[int]) -> None:
        argument = self.argument
        about = (
            f"the tensor map of {argument.array} (address {address:#x}; innermost first, shape {shape}, "
            f"byte strides {strides}, box {list(argument.box)}; swizzle {argument.swizzle})"
        )
        if min(strides, default=0) < 0:
            raise LaunchError(f"Cannot make {about}; TMA takes no negative stride.")
        swizzle = f"{argument.swizzle}B" if argument.swizzle else "NONE"
        # Fetching pairs of cache lines suits DRAM, but adds to the cost of rows that straddle lines.
        is_long = shape[0] * argument.dtype.itemsize >= 4 * LINE_BYTES
        promotion = LINE_BYTES * (2 if is_long and not any(x % LINE_BYTES for x in strides[:1]) else 1)
        encoded = call(
            cu.cuTensorMapEncodeTiled,
            # TMA only moves bits, so the unsigned type of the same width serves for every type.
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{argument.dtype.bits}"),
            len(shape),
            address,
            [cu.cuuint64_t(size) for size in shape],
            # The driver refuses a null list of strides, even where it reads none of them.
            [cu.cuuint64_t(stride) for stride in strides or [VECTOR_BYTES]],
            [cu.cuuint32_t(size) for size in argument.box],
            [cu.cuuint32_t(1) for _ in shape],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            getattr(cu.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{promotion}B"),
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            about=about,
        )
        ctypes.memmove(self.memory, encoded.getPtr(), _MAP_BYTES)


def _c_type(dtype: DType) -> Any:
    return np.ctypeslib.as_ctypes_type(np.dtype(f"u{dtype.itemsize}") if dtype.is_narrow else dtype.numpy)


def _encoder(scalar: Scalar) -> Callable[[Any], object]:
    """Checks a scalar argument, and gives what its cell is to hold."""
    dtype = scalar.dtype
    if dtype.is_narrow:
        from hopsack.runtime.simulator.functions import cast  # so that both devices round alike

        def bits(value: Any) -> int:
            with np.errstate(all="ignore"):
                return int(
                    cast(np.array([number(scalar, value)]), float64, dtype).view(f"u{dtype.itemsize}")[0]
                )

        return bits
    if dtype.is_float:
        return lambda value: value if type(value) is float else number(scalar, value)
    return lambda value: number(scalar, value)
