"""Kinds of fault that tensor compilers are known for, under the automatic scheduler."""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import hopsack as hs
from hopsack.codegen.lower import lower, needs_wide
from tests.support.automatic import check, kernels, normal, scheduled, whole

# Offsets past 32 bits, and large grids


@pytest.mark.parametrize("spec", [hs.Spec((2**31 + 1024,), hs.int8), hs.Spec((3, 4), hs.int8, (2**30, 1))])
@pytest.mark.parametrize("function", [lambda x: x + 1, hs.max])
def test_offsets_past_32_bits_get_wide_indices(function, spec):
    s = scheduled(function, spec)
    assert needs_wide(s, s.facts.values)
    assert not any("32-bit" in fact.reason for fact in lower(s, wide=True).module.spec.facts)
    assert all(kernel.spill_bytes == 0 for kernel in kernels(function, spec))


@pytest.mark.gpu
def test_offsets_past_32_bits_are_exact():
    torch = pytest.importorskip("torch")
    x = torch.randint(-100, 100, (2**31 + 1024,), dtype=torch.int8, device="cuda")
    x[-3] = 120
    add_one = hs.jit(lambda x: x + 1)
    assert torch.equal(add_one(x), x + 1)
    view = x.as_strided((3, 4), (2**30, 1))
    assert torch.equal(add_one(view), view + 1)
    assert hs.jit(hs.argmax)(x).item() == 2**31 + 1021


def test_a_grid_may_pass_65535():
    assert kernels(hs.softmax, hs.Spec((2**20, 196), hs.float16))[0].grid > 65_535


@pytest.mark.gpu
def test_a_grid_past_65535_is_right():
    torch = pytest.importorskip("torch")
    x = torch.randint(-3, 4, (2**20, 196), device="cuda").half()
    found = hs.jit(lambda x: x - hs.max(x, axis=1, keepdims=True))(x)
    assert torch.equal(found, x - x.amax(1, keepdim=True))


# Strides and alignment

FUNCTIONS = {
    "map": lambda x: x * 2 + 1,
    "transpose": lambda x: x.T + 0,
    "rows": lambda x: x - hs.max(x, axis=1, keepdims=True),
    "columns": lambda x: x + hs.sum(x, axis=0),
    "product": lambda x: x.astype(hs.float32) @ (hs.arange(x.shape[1])[:, None] == hs.arange(x.shape[1])),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_store_stays_inside_a_view(device, name):
    function = FUNCTIONS[name]
    x = whole(*((233, 40) if name == "transpose" else (40, 233)), dtype=hs.bfloat16)
    program = hs.jit(function, device=device)
    expected = program(x)
    buffer = np.full((42, 256), 7, expected.dtype)
    program(x, out=buffer[1:41, :233])
    check(device, function, x)
    assert_array_equal(buffer[1:41, :233], expected)
    assert (buffer[:, 233:] == 7).all() and (buffer[[0, -1]] == 7).all()


def test_an_odd_pitch(device):
    check(device, hs.matmul, whole(105, 49), whole(49, 37))
    check(device, FUNCTIONS["rows"], whole(16, 511, dtype=hs.bfloat16))


def test_a_misaligned_start_gets_a_kernel_of_its_own(device):
    buffer, program = whole(1025), hs.jit(FUNCTIONS["map"], device=device)
    for x in (buffer[0:1024], buffer[1:1025]):
        assert_array_equal(program(x), x * 2 + 1)
    assert program.lower(buffer[:1024]).kernels[0].ptx != program.lower(buffer[1:]).kernels[0].ptx
    check(device, hs.matmul, whole(64, 512)[:, 130:258], whole(128, 16))


def test_an_odd_outer_stride(device):
    strides = (15_000, 1493, 1)
    x = as_strided(whole(8 * strides[0]), (8, 10, 1452), [4 * stride for stride in strides])
    twin = whole(8, 10, 1452)
    assert_array_equal(hs.jit(hs.add, device=device)(x, twin), x + twin)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_zero_and_negative_strides_after_a_dense_call(device, name):
    x, program = whole(24, 24), hs.jit(FUNCTIONS[name], device=device)
    check(device, FUNCTIONS[name], x)
    for view in (np.broadcast_to(x[0, 1], x.shape), x[::-1], x[:, ::-1], np.asfortranarray(x)):
        assert_array_equal(program(view.copy(order="C")), program(view))


def test_a_dense_array_and_then_one_with_gaps(device):
    program, buffer = hs.jit(FUNCTIONS["map"], device=device), whole(16, 64)
    for x in (buffer[:, :32].copy(), buffer[:, :32]):
        assert_array_equal(program(x), x * 2 + 1)


# Sizes of 1 and 0


def test_axes_of_size_1(device):
    column = as_strided(whole(32), (32, 1), (4, 4))
    for function in FUNCTIONS.values():
        check(device, function, column)


def test_a_size_that_works_out_as_1(device):
    def function(x):
        half = hs.split(x.T, 2, axis=1)[0]
        return half - hs.max(half)

    check(device, function, whole(2, 24))


def test_a_size_of_1_and_then_others_through_one_fusion(device):
    f = hs.Fusion()
    f.output(FUNCTIONS["rows"](f.input("x", ("M", "N"), hs.float32)))
    program = hs.compile(f, device=device)
    for x in (whole(1, 8), whole(5, 1), whole(5, 8)):
        assert_array_equal(program(x), x - x.max(1, keepdims=True))


@pytest.mark.parametrize(
    "shapes",
    [((1, 40), (40, 24)), ((24, 40), (40, 1)), ((24, 1), (1, 40)), ((40,), (40, 24)), ((40,), (40,))],
)
def test_products_with_an_axis_of_1_or_none(device, shapes):
    x, w = whole(*shapes[0]), whole(*shapes[1], seed=1)
    assert_array_equal(hs.jit(hs.matmul, device=device)(x, w), x @ w)


def test_empty_sums(device):
    x = np.empty((3, 4, 0, 5), np.float32)
    program = hs.jit(lambda x, axis: hs.sum(x, axis=axis), device=device)
    assert program(x, 1).shape == (3, 0, 5)
    assert [kernel.grid for kernel in program.lower(x, 1).kernels] == [0]
    assert_array_equal(program(x, 2, out=np.full((3, 4, 5), np.nan, np.float32)), 0)


@pytest.mark.parametrize("dtype", [hs.float32, hs.bfloat16], ids=str)
def test_an_empty_product_leaves_its_bias(device, dtype):
    x, w, bias = whole(16, 0, dtype=dtype), whole(24, 0, dtype=dtype), whole(24, dtype=dtype)
    assert_array_equal(hs.jit(hs.linear, device=device)(x, w, bias), np.broadcast_to(bias, (16, 24)))


@pytest.mark.parametrize("shape", [(0, 8), (8, 0)])
@pytest.mark.parametrize("sizes", ["fixed", "named"])
def test_an_empty_result_beside_one_that_is_not(device, shape, sizes):
    f = hs.Fusion()
    x = f.input("x", shape if sizes == "fixed" else ("M", "N"), hs.float32)
    total = f.output(hs.sum(x, axis=1, keepdims=True) + 1)
    f.output(x * total)
    totals, scaled = hs.compile(f, device=device)(np.empty(shape, np.float32))
    assert_array_equal(totals, np.ones((shape[0], 1)), strict=False)
    assert scaled.shape == shape


# Tails


def test_a_sum_counts_each_term_once(device):
    for count in (37, 200_003):
        assert hs.jit(hs.sum, device=device)(np.ones(count, np.float32)) == count


def test_padding_is_not_neutral_after_arithmetic(device):
    check(device, lambda x, w: hs.exp(x) @ (w + 1), normal(24, 40), normal(40, 24), error=1e-6)
    check(device, lambda x: hs.sum(hs.exp(x), axis=1), normal(24, 41), error=1e-6)
    check(device, lambda x: (hs.max(x - 9, axis=1), hs.prod(hs.sign(x + 0.5), axis=0)), whole(23, 41))


# In place


@pytest.mark.parametrize(
    ("name", "shape"), [("map", (30, 50)), ("rows", (30, 50)), ("rows", (2, 20_000)), ("columns", (50, 32))]
)
def test_an_output_may_overwrite_its_input(device, name, shape):
    program = hs.jit(FUNCTIONS[name], device=device)
    for x in (whole(*shape), whole(shape[0], 2 * shape[1])[:, ::2]):
        expected = program(x.copy())
        assert program(x, out=x) is x
        assert_array_equal(x, expected)


def test_a_residual_stream_is_updated_in_place(device):
    def function(x, residual):
        h = x + residual
        return h, h - hs.max(h, axis=1, keepdims=True)

    x, residual = whole(30, 48), whole(30, 48, seed=1)
    h = x + residual
    hs.jit(function, device=device)(x, residual, out=(residual, x))
    assert_array_equal(residual, h)
    assert_array_equal(x, h - h.max(1, keepdims=True))


@pytest.mark.parametrize("function", [lambda x: x + x[0], lambda x: x.T + 1, lambda x: x @ x])
def test_an_output_that_other_blocks_read_is_refused(device, function):
    x = whole(64, 64)
    with pytest.raises(hs.LaunchError, match="overlaps x"):
        hs.jit(function, device=device)(x, out=x)
    assert_array_equal(x, whole(64, 64))


# Numbers


def test_a_cut_between_kernels_rounds_nothing(device):
    def cut(s):
        s["square"].compute_root()
        hs.auto_schedule(s)

    x = np.full(8, 300, np.float16)
    for schedule in (None, cut):
        assert_array_equal(
            hs.jit(lambda x: (x * x).named("square") / x, schedule=schedule, device=device)(x), x
        )


@pytest.mark.parametrize(("shape", "axis"), [((3,), 0), ((2, 20_000), 1), ((3000, 8), 0), ((140_000,), 0)])
def test_nan_is_the_maximum_and_the_first_one_wins(device, shape, axis):
    x = whole(*shape)
    first = shape[axis] // 4
    np.moveaxis(x, axis, 0)[[first, -1]] = np.nan
    largest, where = hs.jit(lambda x: (hs.max(x, axis=axis), hs.argmax(x, axis=axis)), device=device)(x)
    assert np.isnan(largest).all()
    assert_array_equal(where, first)


@pytest.mark.parametrize("length", [4100, 40_000])
def test_a_softmax_may_start_with_minus_infinity(device, length):
    x = normal(2, length)
    x[:, : length - 4] = -np.inf
    assert np.isfinite(hs.jit(hs.softmax, device=device)(x)).all()
    check(device, hs.softmax, x, error=1e-6)


def test_narrow_floats(device):
    def convert(x, dtype):
        return hs.jit(lambda x: x.astype(dtype), device=device)(x)

    nan = np.full(9, 0x7FFF8C22, np.uint32).view(np.float32)
    assert np.isnan(convert(nan, hs.bfloat16).astype(np.float32)).all()
    every = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
    assert_array_equal(convert(every, hs.float16), every.astype(np.float16))
    huge = np.array([1e6, -1e6, np.inf], np.float32)
    assert_array_equal(convert(huge, hs.float8_e4m3fn).astype(np.float32), [448, -448, 448])
