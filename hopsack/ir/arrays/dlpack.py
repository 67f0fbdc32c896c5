"""DLPack's C structures, read from and written to a Python capsule in place."""

from __future__ import annotations

import ctypes

from hopsack.ir import dtypes
from hopsack.ir.dtypes import DTYPES, DType

CUDA = 2
GPU_DEVICES = (CUDA, 13)
"""DLPack's codes for memory on a GPU: `kDLCUDA` and `kDLCUDAManaged`."""
HOST_DEVICES = (1, 3)
"""DLPack's codes for the host's memory: `kDLCPU` and `kDLCUDAHost`."""
VERSION = (1, 1)
NO_SYNC = -1
"""As the `stream` of `__dlpack__`: the consumer sees to the order of work itself."""

_READ_ONLY, _COPIED = 1, 2
_KIND_CODES = {"int": 0, "uint": 1, "float": 2, "bool": 6}
_OWN_CODES = {dtypes.bfloat16: 4, dtypes.float8_e4m3fn: 10, dtypes.float8_e5m2: 12}


def type_code(dtype: DType) -> int:
    return _OWN_CODES.get(dtype, _KIND_CODES[dtype.kind])


TYPES = {(type_code(dtype), dtype.bits, 1): dtype for dtype in DTYPES.values()}
"""Each element type, under DLPack's (code, bits, lanes) for it."""


class Tensor(ctypes.Structure):
    """`DLTensor`, which is also how an unversioned `DLManagedTensor` starts."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


# Prototypes of our own, since those on `ctypes.pythonapi` are shared with every other library.
_ARGUMENTS = (ctypes.py_object, ctypes.c_char_p)
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, *_ARGUMENTS)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_ARGUMENTS)(("PyCapsule_GetPointer", ctypes.pythonapi))


def open_capsule(capsule: object) -> tuple[Tensor, bool]:
    """The tensor in a capsule, and whether writes to it reach the array that it came from.

    The capsule is not consumed: the tensor lives as long as it does, and its producer cleans up.
    """
    if _is_named(capsule, b"dltensor"):
        return Tensor.from_address(_pointer(capsule, b"dltensor")), True
    if not _is_named(capsule, b"dltensor_versioned"):
        raise BufferError(f"it gave {capsule!r} instead of an unused DLPack capsule")
    managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.major != VERSION[0]:
        raise BufferError(f"it gave version {managed.major} of DLPack instead of {VERSION[0]}")
    return managed.tensor, not managed.flags & (_READ_ONLY | _COPIED)
