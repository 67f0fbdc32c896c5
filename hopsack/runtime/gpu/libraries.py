"""What a launch needs from the library whose arrays it runs on: the current stream, and memory."""

from __future__ import annotations

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from math import prod
from numbers import Integral
from typing import Any

from hopsack.ir.arrays import dlpack
from hopsack.ir.arrays.views import View, dense_strides, interface_entries, kind_of, view_of
from hopsack.ir.dtypes import uint8
from hopsack.ir.errors import LaunchError
from hopsack.ir.specs import Spec
from hopsack.runtime.gpu.device import Device
from hopsack.runtime.gpu.driver import call, cu, is_capturing, order, outside_capture
from hopsack.runtime.host import check_jax_type
from hopsack.runtime.untraced import check_new_output

LEGACY_STREAM = 1
"""The default stream's other name, which DLPack and `__cuda_array_interface__` use in place of 0."""


def current_stream(array: Any) -> int | None:
    """The stream on which an array's library does its work, if it tells."""
    match kind_of(array):
        case "torch" if array.is_cuda:
            return int(sys.modules["torch"].cuda.current_stream(array.device).cuda_stream)
        case "cupy":
            return int(sys.modules["cupy"].cuda.get_current_stream(array.device.id).ptr)
        case "interface":
            named = array.__cuda_array_interface__.get("stream")
            return int(named) if isinstance(named, Integral) else None  # `view_of` refuses any other
        case "numpy" | "torch" | "jax" | "dlpack" | None:
            return None


def same_stream(a: int, b: int) -> bool:
    return (a or LEGACY_STREAM) == (b or LEGACY_STREAM)


class Allocator(ABC):
    """Takes memory for use on `stream` from the library of the array `like`."""

    def __init__(self, like: Any, device: Device, stream: int) -> None:
        self.like, self.device, self.stream = like, device, stream

    def new(self, spec: Spec) -> tuple[Any, int]:
        """Allocates a dense array, and returns it with its address."""
        try:
            return self._new(spec)
        except (MemoryError, RuntimeError, TypeError, ValueError) as error:
            raise LaunchError(
                f"Could not allocate {prod(spec.shape) * spec.dtype.itemsize:,} bytes on GPU "
                f"{self.device.ordinal} for a {spec.dtype} array of shape {spec.shape}: {error}"
            ) from error

    @contextmanager
    def scratch(self, size: int) -> Iterator[int]:
        """Gives the address of memory for the work that is enqueued inside the `with` block."""
        array, address = self.new(Spec((size,), uint8))
        yield address
        del array

    @abstractmethod
    def _new(self, spec: Spec) -> tuple[Any, int]: ...


class _Torch(Allocator):
    def _new(self, spec: Spec) -> tuple[Any, int]:
        torch, place = sys.modules["torch"], self.like.device
        if same_stream(self.stream, current_stream(self.like) or 0):
            stream = None
        elif same_stream(self.stream, 0):
            stream = torch.cuda.default_stream(place)
        else:
            stream = torch.cuda.ExternalStream(self.stream, place)
        with torch.cuda.stream(stream):
            tensor = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype.name), device=place)
        return tensor, check_new_output(tensor, spec, self.device.ordinal).address


class _Cupy(Allocator):
    def _new(self, spec: Spec) -> tuple[Any, int]:
        with self.like.device, self._on_stream():
            array = sys.modules["cupy"].empty(spec.shape, spec.dtype.numpy)
        return array, array.data.ptr

    def _on_stream(self) -> AbstractContextManager[object]:
        cuda = sys.modules["cupy"].cuda
        if same_stream(self.stream, current_stream(self.like) or 0):
            return nullcontext()
        adopt = getattr(cuda.Stream, "from_external", None)
        stream: AbstractContextManager[object] = adopt(self) if adopt else cuda.ExternalStream(self.stream)
        return stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream


class _Jax(Allocator):
    """JAX has no way to make an array but to fill it. Ours is written before anyone else has seen it."""

    def _new(self, spec: Spec) -> tuple[Any, int]:
        check_jax_type(spec.dtype)
        (place,) = self.like.devices()
        array = sys.modules["jax"].numpy.zeros(spec.shape, spec.dtype.numpy, device=place)
        if not spec.shape:
            array = array.copy()  # a lone zero could be a constant that JAX shares
        return array, view_of(array, "A new output").address


class _Driver(Allocator):
    def _new(self, spec: Spec) -> tuple[Any, int]:
        if is_capturing(self.stream):
            raise LaunchError(
                "The stream is being captured, and this kind of array has no allocator that a graph can use. "
                "Pass every output in out=."
            )
        array = DeviceArray(self.device, spec, self.stream)
        return array, array.address

    @contextmanager
    def scratch(self, size: int) -> Iterator[int]:
        address = int(call(cu.cuMemAllocAsync, size, self.stream, about=f"{size:,} bytes"))
        try:
            yield address
        finally:
            call(cu.cuMemFreeAsync, address, self.stream)


def allocator(like: Any, device: Device, stream: int) -> Allocator:
    kinds: dict[object, type[Allocator]] = {"torch": _Torch, "cupy": _Cupy, "jax": _Jax}
    return kinds.get(kind_of(like), _Driver)(like, device, stream)


class DeviceArray:
    """A dense output, for a caller whose arrays came by DLPack or `__cuda_array_interface__`. It has both."""

    def __init__(self, device: Device, spec: Spec, stream: int) -> None:
        self.shape, self.dtype = spec.shape, spec.dtype
        self._device, self._stream = device, stream
        size = prod(spec.shape) * spec.dtype.itemsize
        with outside_capture():
            self.address = int(call(cu.cuMemAlloc, max(size, 1), about=f"{size:,} bytes"))
        weakref.finalize(self, _free, device, self.address).atexit = False

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, gpu={self._device.ordinal})"

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {
            "version": 3,
            "shape": self.shape,
            **interface_entries(self.dtype),
            "data": (0 if 0 in self.shape else self.address, False),
            "strides": None,
            "stream": self._stream or LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._device.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("A DeviceArray can only be shared where it is, not copied.")
        if stream != dlpack.NO_SYNC and not same_stream(self._stream, stream or 0):
            with self._device.current():
                order(self._stream, stream or 0)
        # NumPy makes the capsule, as if the memory were the host's, because its deleter is C and so is
        # safe to run on any thread at any time. The two fields that it gets wrong are then put right.
        spec = Spec(self.shape, self.dtype, dense_strides(self.shape))
        array: Any = View("dlpack", spec, self.address, None, True, self).unsigned()
        capsule = array.__dlpack__(max_version=max_version) if max_version else array.__dlpack__()
        tensor, _ = dlpack.open_capsule(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = dlpack.type_code(self.dtype)
        return capsule


def _free(device: Device, address: int) -> None:
    with device.current(), outside_capture():
        call(cu.cuMemFree, address)  # which waits for the work that may still use it
