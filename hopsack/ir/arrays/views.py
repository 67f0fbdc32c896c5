"""Describes the arrays of other libraries, without copying them or importing those libraries."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from hopsack.ir.arrays import dlpack
from hopsack.ir.dtypes import DTYPES, DType, bfloat16, float8_e4m3fn, float8_e5m2
from hopsack.ir.errors import LaunchError
from hopsack.ir.specs import Spec
from hopsack.ir.target import VECTOR_BYTES

Kind: TypeAlias = Literal["numpy", "torch", "cupy", "jax", "dlpack", "interface"]
ARRAY_KINDS = "a NumPy, PyTorch, CuPy or JAX array, or one with __dlpack__ or __cuda_array_interface__"
UNKNOWN_GPU = -1
"""`__cuda_array_interface__` does not say where its memory is; only the driver can."""

_CLASSES: dict[Kind, str] = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray", "jax": "Array"}


@dataclass(slots=True, eq=False)
class View:
    """Where an array's elements are. Its `spec` always has strides."""

    kind: Kind
    spec: Spec
    address: int
    gpu: int | None
    """The ordinal of the GPU that holds it, or None on the host."""
    writable: bool
    owner: Any
    """An object that keeps the memory alive for as long as this view is."""
    stream: int | None = None
    """The stream that `__cuda_array_interface__` names."""

    def numpy(self) -> np.ndarray[Any, Any]:
        """A NumPy array at the same address, whose elements may be touched only if they are on the host."""
        spec = self.spec
        if 0 in spec.shape:
            return np.empty(spec.shape, spec.dtype.numpy)
        return self.unsigned().view(spec.dtype.numpy)

    def unsigned(self) -> np.ndarray[Any, Any]:
        """As `numpy`, with unsigned integers of the same width, which need no ml_dtypes."""
        size = self.spec.dtype.itemsize
        interface = {
            "version": 3,
            "shape": self.spec.shape,
            "strides": tuple(stride * size for stride in self.spec.strides or ()),
            "typestr": f"<u{size}",
            "data": (self.address or VECTOR_BYTES, not self.writable),  # an empty array's may be null
        }
        return np.asarray(_Memory(interface, self.owner))


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def span(spec: Spec) -> tuple[int, int]:
    """The lowest byte of an array and the one past its highest, counted from its first element."""
    if 0 in spec.shape:
        return 0, 0
    size, strides = spec.dtype.itemsize, spec.strides or dense_strides(spec.shape)
    reaches = [(n - 1) * stride * size for n, stride in zip(spec.shape, strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + size


def kind_of(value: object) -> Kind | None:
    """Which library `value` is an array of, if any."""
    for kind, name in _CLASSES.items():
        if isinstance(value, getattr(sys.modules.get(kind), name, ())):
            return kind
    if hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
        return "dlpack"
    return "interface" if hasattr(value, "__cuda_array_interface__") else None


def view_of(array: Any, name: str = "The array", stream: int = dlpack.NO_SYNC) -> View:
    """Describes `array`. One that is on a GPU and comes by DLPack is made ready for `stream`."""
    match kind_of(array):
        case "numpy":
            if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
                raise LaunchError(f"{name} is a masked array, and its mask would be lost; pass .filled().")
            spec = _in_bytes(name, array.shape, array.dtype, array.strides, array.ctypes.data)
            return View("numpy", spec, array.ctypes.data, None, array.flags.writeable, array)
        case "torch":
            return _torch_view(array, name)
        case "cupy":
            spec = _in_bytes(name, array.shape, array.dtype, array.strides, array.data.ptr)
            return View("cupy", spec, array.data.ptr, array.device.id, True, array)
        case "jax":
            if isinstance(array, sys.modules["jax"].core.Tracer):
                raise LaunchError(
                    f"{name} is being traced by JAX, which can neither compile nor differentiate a "
                    "program. Call it outside jax.jit, jax.grad and jax.vmap."
                )
            if not isinstance(array.dtype, np.dtype):
                raise LaunchError(
                    f"{name} has JAX's own type {array.dtype}; expected an array of numbers. "
                    "For the bits of a PRNG key, pass jax.random.key_data(key)."
                )
            # With no stream, JAX waits on the host until the array is ready.
            return replace(_dlpack_view(array, name, None), kind="jax", writable=False)
        case "dlpack":
            return _dlpack_view(array, name, stream)
        case "interface":
            return _interface_view(array, name)
        case None:
            raise LaunchError(f"{name} is of type {type(array).__name__}; expected {ARRAY_KINDS}.")


def _torch_view(tensor: Any, name: str) -> View:
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise LaunchError(f"{name} is a sparse, nested or quantised tensor; expected a plain strided one.")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise LaunchError(f"{name} is on device {tensor.device}; expected cuda or cpu.")
    dtype = _named_type(name, str(tensor.dtype).removeprefix("torch."))
    if tensor.is_neg():
        raise LaunchError(f"{name} is negated lazily, so its memory has the wrong sign; pass .resolve_neg().")
    # A class that handles its own operations gives its memory, if it has any, a meaning of its own.
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    try:
        # A view of no memory has its offset for an address.
        address = tensor.data_ptr() if is_plain and tensor.untyped_storage().data_ptr() else 0
    except RuntimeError:
        address = 0
    if not is_plain or (not address and tensor.numel()):
        raise LaunchError(
            f"{name} is a {type(tensor).__name__} with no memory of its own, as under torch.func "
            "transforms or in a wrapper class; expected a plain tensor."
        )
    spec = _in_elements(name, tuple(tensor.shape), dtype, tensor.stride(), address)
    return View("torch", spec, address, tensor.get_device() if tensor.is_cuda else None, True, tensor)


def _dlpack_view(array: Any, name: str, stream: int | None) -> View:
    try:
        device, ordinal = array.__dlpack_device__()
        if device not in dlpack.GPU_DEVICES + dlpack.HOST_DEVICES:
            raise LaunchError(f"{name} is on DLPack device type {int(device)}; expected CUDA or the host.")
        gpu = int(ordinal) if device in dlpack.GPU_DEVICES else None
        # DLPack calls the default stream 1, and forbids 0.
        options = {} if gpu is None or stream is None else {"stream": stream or 1}
        try:
            capsule = array.__dlpack__(max_version=dlpack.VERSION, **options)
        except TypeError:  # a producer from before versions
            capsule = array.__dlpack__(**options)
        tensor, writable = dlpack.open_capsule(capsule)
    except LaunchError:
        raise
    except Exception as error:  # each library refuses in its own way
        raise LaunchError(f"{name} could not be exported through DLPack: {error}") from error
    code = (tensor.code, tensor.bits, tensor.lanes)
    dtype = dlpack.TYPES.get(code) or _named_type(name, f"{code} in DLPack's (code, bits, lanes)")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    address = (tensor.data or 0) + tensor.byte_offset
    return View("dlpack", _in_elements(name, shape, dtype, strides, address), address, gpu, writable, capsule)


def _interface_view(array: Any, name: str) -> View:
    interface = array.__cuda_array_interface__
    try:
        shape, dtype = tuple(map(operator.index, interface["shape"])), _interface_type(interface)
        address, read_only = interface["data"]
        address, strides, stream = operator.index(address), interface.get("strides"), interface.get("stream")
        strides = None if strides is None else tuple(map(operator.index, strides))
        stream = None if stream is None else operator.index(stream)
        if min(address, stream or 0, *shape) < 0 or (strides is not None and len(strides) != len(shape)):
            raise ValueError("a number is negative, or the strides are not one for each axis")
    except (KeyError, SyntaxError, TypeError, ValueError) as error:  # NumPy parses a typestr as Python
        raise LaunchError(
            f"{name} has the __cuda_array_interface__ {interface!r}; expected a shape, typestr and data, "
            f"and optionally strides and a stream ({error})."
        ) from error
    if interface.get("mask") is not None:
        raise LaunchError(f"{name} is a masked array, and its mask would be lost; pass a plain one.")
    spec = _in_bytes(name, shape, dtype, strides, address)
    return View("interface", spec, address, UNKNOWN_GPU, not read_only, array, stream)


def interface_entries(dtype: DType) -> dict[str, object]:
    """How `__cuda_array_interface__` names a type.

    It has no code for bfloat16 or fp8. PyTorch and ml_dtypes write "<V2" for bfloat16, where plain bytes
    would be "|V2". The fp8 types have no such custom, so each is a record of one field with its name.
    """
    if dtype.is_narrow and dtype.itemsize == 1:
        return {"typestr": "|V1", "descr": [(dtype.name, "|V1")]}
    return {"typestr": "<V2" if dtype is bfloat16 else dtype.numpy.str}


def _interface_type(interface: Mapping[str, Any]) -> np.dtype[Any]:
    for dtype in (bfloat16, float8_e4m3fn, float8_e5m2):
        if all(interface.get(key) == value for key, value in interface_entries(dtype).items()):
            return dtype.numpy
    return np.dtype(str(interface["typestr"]))


def _named_type(name: str, type_name: str) -> DType:
    if type_name not in DTYPES:
        raise LaunchError(f"{name} has type {type_name}; expected one of {', '.join(DTYPES)}.")
    return DTYPES[type_name]


def _in_bytes(
    name: str, shape: tuple[int, ...], numpy_type: np.dtype[Any], strides: Sequence[int] | None, address: int
) -> Spec:
    if not numpy_type.isnative:
        raise LaunchError(f"{name} has type {numpy_type}, with its bytes swapped; expected the native order.")
    dtype = _named_type(name, numpy_type.name)
    if strides is not None:
        if 0 not in shape and any(s % dtype.itemsize for s, n in zip(strides, shape, strict=False) if n > 1):
            raise LaunchError(
                f"{name} has strides of {tuple(strides)} bytes; expected multiples of its "
                f"{dtype.itemsize}-byte elements. Pass a copy."
            )
        strides = [stride // dtype.itemsize for stride in strides]
    return _in_elements(name, shape, dtype, strides, address)


def _in_elements(
    name: str, shape: tuple[int, ...], dtype: DType, strides: Sequence[int] | None, address: int
) -> Spec:
    if address % dtype.itemsize and 0 not in shape:
        raise LaunchError(
            f"{name} starts at address {address:#x}; expected a multiple of its "
            f"{dtype.itemsize}-byte elements. Pass a copy."
        )
    offset = address % VECTOR_BYTES // dtype.itemsize
    return Spec(shape, dtype, dense_strides(shape) if strides is None else strides, offset)
