"""The limits of the element types, as the array API standard gives them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hopsack.ir.dtypes import DType
from hopsack.ir.errors import DefinitionError
from hopsack.ir.graph.ops.arguments import as_dtype
from hopsack.ir.graph.tensor import Tensor


@dataclass(frozen=True)
class FloatLimits:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerLimits:
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: DType | Tensor, /) -> FloatLimits:
    """The limits of a float type, or of a tensor's. They are Python numbers."""
    import ml_dtypes  # slow to import, so only on demand

    dtype = type.dtype if isinstance(type, Tensor) else as_dtype(type)
    if not dtype.is_float:
        raise DefinitionError(f"finfo: {dtype} is not a float type. For integers, use iinfo.")
    found = ml_dtypes.finfo(dtype.numpy)
    eps, most, least, normal = map(float, (found.eps, found.max, found.min, found.smallest_normal))
    return FloatLimits(dtype.bits, eps, most, least, normal, dtype)


def iinfo(type: DType | Tensor, /) -> IntegerLimits:
    """The limits of an integer type, or of a tensor's. They are Python numbers."""
    dtype = type.dtype if isinstance(type, Tensor) else as_dtype(type)
    if not dtype.is_integer:
        raise DefinitionError(f"iinfo: {dtype} is not an integer type. For floats, use finfo.")
    found = np.iinfo(dtype.numpy)
    return IntegerLimits(dtype.bits, int(found.max), int(found.min), dtype)
