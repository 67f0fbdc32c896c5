"""Describing arrays of every kind, and specs in their place."""

import ml_dtypes
import numpy as np
import pytest

import hopsack as hs
from hopsack.ir.arrays.binding import spec_of
from hopsack.ir.arrays.views import view_of
from hopsack.ir.dtypes import DTYPES

BASE = np.arange(96, dtype=np.float32).reshape(8, 12)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDlpack(OnlyDlpack):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDlpack, OldDlpack])
@pytest.mark.parametrize(
    "array, strides, offset",
    [(BASE, (12, 1), 0), (BASE.T, (1, 12), 0), (BASE[::-1, 3::2], (-12, 2), 3), (BASE[1, 1, ...], (), 1)],
)
def test_strides_and_offset_count_elements(wrap, array, strides, offset):
    assert spec_of(wrap(array)) == hs.Spec(array.shape, hs.float32, strides, offset)
    np.testing.assert_array_equal(view_of(wrap(array)).numpy(), array)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_every_type_is_known_by_numpys_pytorchs_and_dlpacks_name(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.zeros((4, 6), dtype=getattr(torch, dtype.name))[:, 1:]
    expected = hs.Spec((4, 5), dtype, (6, 1), 1)
    assert (
        spec_of(tensor)
        == spec_of(OnlyDlpack(tensor))
        == spec_of(np.zeros((4, 6), dtype.numpy)[:, 1:])
        == expected
    )
    for alias in (tensor.dtype, dtype.numpy, dtype.numpy.type, dtype.name):
        assert hs.Spec([2], alias).dtype is dtype


@pytest.mark.parametrize(
    "array, message",
    [
        ([1.0], "x is of type list; expected a NumPy, PyTorch, CuPy or JAX array"),
        (np.zeros(3, np.complex64), "x has type complex64; expected one of bool, int8"),
        (np.zeros(3, ml_dtypes.int4), "x has type int4"),
        (np.zeros(3, ">f4"), "with its bytes swapped"),
        (np.ma.zeros(3), "x is a masked array"),
        (np.zeros(3, "f4,i1")["f0"], r"strides of \(5,\) bytes; expected multiples of its 4-byte elements"),
        (np.zeros(13, np.uint8)[1:].view(np.float32), "x starts at address 0x.*1; expected a multiple"),
        (OnlyDlpack(np.zeros(3, np.complex64)), r"x has type \(5, 64, 1\) in DLPack's"),
        (OnlyDlpack(np.zeros(3, ml_dtypes.bfloat16)), "x could not be exported through DLPack"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arrays_that_kernels_cannot_read_are_refused(array, message):
    with pytest.raises(hs.LaunchError, match=message):
        spec_of(array, "x")


def test_tensors_without_plain_memory_are_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(hs.LaunchError, match="sparse, nested or quantised"):
        spec_of(torch.eye(3).to_sparse())
    with pytest.raises(hs.LaunchError, match="on device meta; expected cuda or cpu"):
        spec_of(torch.empty(3, device="meta"))
    with pytest.raises(hs.LaunchError, match="no memory of its own"):
        torch.func.vmap(spec_of)(torch.eye(3))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: hs.Spec(4, hs.float32), "shape is 4; expected a tuple"),
        (lambda: hs.Spec((4, -1), hs.float32), r"shape is \[4, -1\]; expected integers from 0"),
        (lambda: hs.Spec(("M",), hs.float32), r"shape is \['M'\]; expected integers"),
        (lambda: hs.Spec((4,), "float"), "dtype is 'float'; expected one of bool"),
        (lambda: hs.Spec((4, 4), hs.float32, (1,)), r"has strides \(1,\); expected one an axis"),
        (lambda: hs.Spec((4,), hs.float32, (1.0,)), r"strides is \(1.0,\); expected integers"),
        (lambda: hs.Spec((4,), hs.float32, offset=-1), r"offset is \(-1,\); expected integers from 0"),
        (lambda: hs.Dim("2x", max=4), "named '2x'; expected an identifier"),
        (lambda: hs.Dim("M", min=5, max=4), "min=5 and max=4"),
        (lambda: hs.Dim("M", max=None), r"range of Dim M is \(1, None\)"),
    ],
)
def test_bad_specs_are_refused(make, message):
    with pytest.raises(hs.DefinitionError, match=message):
        make()


def test_an_output_that_the_callers_library_cannot_take_is_refused():
    x = OnlyDlpack(BASE)
    x.__array_namespace__ = lambda: np
    with pytest.raises(hs.LaunchError, match="did not take a bfloat16 output through DLPack"):
        hs.jit(lambda x: x.astype(hs.bfloat16), device="sim")(x)
