import itertools

import numpy as np
import pytest

from hopsack.ir.dtypes import DTYPES, bfloat16, bool_, float16, float32, int8, int64, uint8, uint64
from hopsack.ir.graph import ops as hs
from hopsack.ir.graph.fusion import Fusion
from hopsack.ir.graph.promotion import promote


def test_the_table_is_pytorchs_where_that_has_an_entry():
    torch = pytest.importorskip("torch")
    compared = 0
    for a, b in itertools.product(DTYPES, repeat=2):
        try:
            expected = torch.promote_types(getattr(torch, a), getattr(torch, b))
        except RuntimeError:
            continue
        assert f"torch.{promote(DTYPES[a], DTYPES[b])}" == str(expected), (a, b)
        compared += 1
    assert compared >= 100


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("float8_e4m3fn", "bfloat16", "bfloat16"),
        ("float8_e5m2", "float32", "float32"),
        ("float8_e4m3fn", "float8_e5m2", "float16"),
        ("float16", "bfloat16", "float32"),
        ("int64", "float16", "float16"),
        ("uint8", "int8", "int16"),
        ("uint32", "int8", "int64"),
        ("uint16", "uint64", "uint64"),
        ("bool", "uint16", "uint16"),
    ],
)
def test_two_types_meet_in_either_order(a, b, expected):
    assert promote(DTYPES[a], DTYPES[b]) is promote(DTYPES[b], DTYPES[a]) is DTYPES[expected]


@pytest.mark.parametrize(
    ("dtype", "number", "expected"),
    [
        (bfloat16, 1e-3, bfloat16),
        (float16, np.sqrt(2), float16),
        (uint8, 3, uint8),
        (int8, True, int8),
        (int8, 0.5, float32),
        (bool_, 2, int64),
    ],
)
def test_a_number_widens_only_to_a_higher_kind(dtype, number, expected):
    x = Fusion().input("x", ("N",), dtype)
    assert (x * number).dtype is (number * x).dtype is expected


def test_a_run_time_size_is_a_number():
    x = Fusion().input("x", ("N",), bfloat16)
    assert (x / x.shape[0]).dtype is (x * hs.rsqrt(x.shape[0])).dtype is bfloat16


@pytest.mark.parametrize(("dtype", "expected"), [(bool_, int64), (uint8, int64), (uint64, uint64)])
def test_integer_sums_are_wide(dtype, expected):
    assert hs.sum(Fusion().input("x", ("N",), dtype)).dtype is expected
