"""Tensor maps, which are encoded when they first get an address and only re-pointed after that."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence

from hopsack.ir.errors import LaunchError
from hopsack.ir.launch import TensorMap
from hopsack.ir.target import LINE_BYTES, VECTOR_BYTES
from hopsack.runtime.gpu.driver import cu, direct, failure

MAP_BYTES = 128
"""The size of a `CUtensorMap`, and an alignment that is enough for one."""
_pointer, _replace_address = ctypes.c_void_p.from_param, cu.cuTensorMapReplaceAddress
_ONE_LINE, _TWO_LINES = (
    int(getattr(cu.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{lines * LINE_BYTES}B"))
    for lines in (1, 2)
)
_FILL_WITH_ZEROS = int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)


class MapFormat:
    """The part of a tensor map that no size changes, in the form that the driver takes."""

    def __init__(self, argument: TensorMap) -> None:
        self.argument, self.rank = argument, len(argument.shape)
        # TMA only moves bits, so the unsigned type of the same width serves for every type.
        self._type = int(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{argument.dtype.bits}")
        )
        swizzle = f"{argument.swizzle}B" if argument.swizzle else "NONE"
        self._tiling = (
            array("I", argument.box).tobytes(),
            array("I", [1] * self.rank).tobytes(),
            int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
        )

    def encode(self, where: int, address: int, shape: Sequence[int], strides: Sequence[int]) -> None:
        """Writes the map of the array at `address` to the host's memory at `where`."""
        # The stride of an axis of length 1 is never used, but must be legal.
        strides = [stride if shape[axis] > 1 else VECTOR_BYTES for axis, stride in enumerate(strides, 1)]
        if strides and min(strides) < 0:
            about = self._about(address, shape, strides)
            raise LaunchError(f"Cannot make {about}; TMA takes no negative stride.")
        # Fetching pairs of cache lines suits DRAM, but adds to the cost of rows that straddle lines.
        is_long = shape[0] * self.argument.dtype.itemsize >= 4 * LINE_BYTES
        status = direct("cuTensorMapEncodeTiled")(
            _pointer(where),
            self._type,
            self.rank,
            _pointer(address),
            array("Q", shape).tobytes(),
            array("Q", strides or [VECTOR_BYTES]).tobytes(),  # it wants a list even where it reads none
            *self._tiling,
            _TWO_LINES if is_long and not (strides and strides[0] % LINE_BYTES) else _ONE_LINE,
            _FILL_WITH_ZEROS,
        )
        if status:
            about = self._about(address, shape, strides)
            raise failure(cu.cuTensorMapEncodeTiled, cu.CUresult(status), about)

    def _about(self, address: int, shape: Sequence[int], strides: Sequence[int]) -> str:
        argument = self.argument
        return (
            f"the tensor map of {argument.array} (address {address:#x}; innermost first, shape {[*shape]}, "
            f"byte strides {strides}, box {list(argument.box)}; swizzle {argument.swizzle})"
        )


class MapCell:
    """The map at `where`, of the elements that start `offset` bytes past the address in one of the words."""

    __slots__ = ("_format", "_handle", "_offset", "_shape", "_strides", "_where", "base", "word")

    def __init__(
        self,
        form: MapFormat,
        where: int,
        word: int,
        offset: int,
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> None:
        self._format, self._where, self._offset = form, where, offset
        self._shape, self._strides = shape, strides
        self._handle = None
        self.word = word
        self.base: int | None = None

    def point_at(self, base: int) -> None:
        if self.base is None:
            self._format.encode(self._where, base + self._offset, self._shape, self._strides)
        else:
            if self._handle is None:
                self._handle = cu.CUtensorMap(_ptr=self._where)
            if status := _replace_address(self._handle, base + self._offset)[0]:
                raise failure(_replace_address, status, f"the tensor map of {self._format.argument.array}")
        self.base = base
