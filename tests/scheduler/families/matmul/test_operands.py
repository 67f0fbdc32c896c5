"""Every way that an operand can reach the tensor cores."""

import numpy as np
import pytest

import hopsack as hs
from tests.support.matmuls import ORDERS, biased, check, integers, operands, params_of, product


@pytest.mark.parametrize("dtype", [hs.float16, hs.bfloat16])
@pytest.mark.parametrize("order", ORDERS)
def test_every_order_is_read_from_the_strides_without_a_copy(order, dtype, device):
    plan = check(product, operands(200, 136, 120, order, dtype), device)
    assert len(plan.kernels) == 1 and params_of(plan).load == "tma"


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize("order", ["TN", "NT"])
def test_every_swizzle_mode(order, swizzle, device):
    check(
        product, operands(136, 200, 120, order), device, tile=(128, 128, 64), smem_swizzle=swizzle, split_k=1
    )


def test_a_pinned_swizzle_suits_each_warpgroups_share_of_a_transposed_operand(device):
    inputs, pins = operands(64, 384, 64, "TT"), {"smem_swizzle": 128, "warpgroups": 2, "swap": False}
    check(product, inputs, device, tile=(64, 64, 64), **pins)  # two shares in one strip
    with pytest.raises(hs.ScheduleError, match="whole 128-byte strips of the N operand"):
        check(product, inputs, device, tile=(64, 192, 64), **pins)


def two_products(a, c, b):
    return a @ b, c @ b


def test_products_that_share_an_operand_may_have_their_others_in_different_orders(device):
    (a, b), (c, _) = operands(32, 256, 128, "TT"), operands(32, 256, 128, "NT")
    pins = {"swap": True, "cluster": (1, 4), "split_k": 1}
    assert len(check(two_products, (a, c, b), device, tile=(32, 64, 64), **pins).kernels) == 1
    with pytest.raises(hs.ScheduleError, match="in equal parts of whole rows"):
        check(two_products, (a, c, b), device, tile=(16, 64, 64), **pins)


@pytest.mark.parametrize(("across", "depth"), [(2, 64), (3, 64), (4, 64), (4, 32), (2, 16), (8, 128)])
def test_a_blocks_part_of_a_multicast_tile_may_start_within_the_swizzles_pattern(across, depth, device):
    check(product, operands(200, 520, 264), device, tile=(72, 64, depth), cluster=(1, across), split_k=1)


def test_k_of_60_in_rows_of_64_shares_the_kernel_of_k_64(device):
    a, b = operands(128, 128, 64)
    pins = {"tile": (128, 128, 64), "stages": 2, "split_k": 1}
    full = check(product, (a, b), device, **pins)
    a[:, 60:], b[60:] = np.nan, np.nan
    short = check(product, (a[:, :60], b[:60]), device, **pins)
    assert short.kernels[0].ptx == full.kernels[0].ptx


@pytest.mark.parametrize("load", [None, "threads", "copy"])
@pytest.mark.parametrize(
    ("shape", "order"), [((128, 128, 511), "TT"), ((136, 200, 60), "TN"), ((137, 137, 249), "NN")]
)
def test_odd_pitches_still_use_the_tensor_cores(shape, order, load, device):
    plan = check(product, operands(*shape, order), device, load=load)
    assert params_of(plan).load in ("threads", "copy")


@pytest.mark.parametrize("specialized", [False, True])
@pytest.mark.parametrize("start", [130, 129])
def test_one_operand_by_tma_and_one_from_a_misaligned_start(start, specialized, device):
    a, b = integers((64, 512))[:, start : start + 128], operands(64, 72, 128)[1]
    check(product, (a, b), device, load="threads", warp_specialized=specialized)


def test_zero_and_negative_strides(device):
    a, b = operands(72, 40, 96)
    check(product, (a[::-1], b[:, ::-1]), device)
    check(product, (np.broadcast_to(a[:1], a.shape), b[:, ::2]), device)


@pytest.mark.parametrize("shape", [(1, 136, 200), (136, 1, 200), (72, 40, 1), (1, 1, 64)])
def test_sizes_of_one(shape, device):
    check(product, operands(*shape), device)


def test_an_empty_sum_leaves_the_bias(device):
    a, b = operands(72, 40, 0)
    bias = integers((40,))
    np.testing.assert_array_equal(hs.jit(biased, device=device)(a, b, bias), np.broadcast_to(bias, (72, 40)))


def test_batches_and_broadcast_batches(device):
    a, b = operands(72, 40, 96, batch=(2, 3))
    check(product, (a, b), device)
    check(product, (a, b[0, 0]), device)
    check(product, (a[:, :1], b[:1]), device)


def test_a_sum_over_two_axes(device):
    check(lambda a, b: hs.einsum("mhk,nhk->mn", a, b), (integers((72, 3, 80)), integers((40, 3, 80))), device)


@pytest.mark.parametrize("outer", [1, 2])
def test_a_sum_over_two_axes_that_is_split_unevenly(device, outer):
    arrays = integers((outer, 500, 72)), integers((outer, 500, 40))
    check(lambda a, b: hs.einsum("hkm,hkn->mn", a, b), arrays, device, split_k=3)


def test_a_product_of_an_array_with_itself(device):
    assert params_of(check(lambda x: x @ x.T, (integers((136, 72)),), device))
    assert params_of(check(lambda x: hs.linear(x, x), (integers((136, 72)),), device))


@pytest.mark.parametrize(
    "pins", [{}, {"prologue": True, "load": "threads"}, {"prologue": False, "load": "threads"}]
)
def test_padding_stays_neutral_after_a_prologue(pins, device):
    check(lambda x, w: hs.exp(x) @ (w + 1), operands(72, 64, 40), device, tolerance=2**-7, **pins)


@pytest.mark.parametrize("m", [16, 200])
def test_int8_weights_are_converted_and_scaled_with_no_copy(m, device):
    def layer(x, w, scale):
        return x @ (w.astype(hs.bfloat16) * scale[:, None]).T

    plan = check(
        layer, (integers((m, 272)), integers((136, 272), hs.int8), integers((136,))), device, split_k=1
    )
    assert len(plan.kernels) == 1 and params_of(plan).prologue


@pytest.mark.parametrize(
    "pins",
    [
        {},
        {"split_k": 2},
        *({"tile": (m, n, 128), "split_k": 1} for m, n in ((128, 256), (256, 128), (224, 128))),
    ],
)
def test_fp8_with_row_and_column_scales(pins, device):
    def layer(a, b, rows, columns):
        return (a @ b * rows[:, None] * columns).astype(hs.bfloat16)

    a, b = operands(200, 136, 400, dtype=hs.float8_e4m3fn)
    scales = integers((200,), hs.float32), integers((136,), hs.float32)
    check(layer, (a, b.astype(hs.float8_e5m2.numpy), *scales), device, **pins)


@pytest.mark.parametrize("split_k", [1, 2])
def test_two_fp8_products_share_a_kernel(split_k, device):
    inputs = [integers((rows, 528), hs.float8_e4m3fn, seed) for seed, rows in enumerate((70, 72, 72))]
    plan = check(lambda x, a, b: hs.maximum(x @ a.T, x @ b.T), inputs, device, split_k=split_k)
    assert sum(bool(kernel.params) for kernel in plan.kernels) == 1


@pytest.mark.gpu
def test_long_fp8_sums_do_not_drift():
    a = np.random.default_rng(0).uniform(0.5, 1, (128, 32768)).astype(hs.float8_e4m3fn.numpy)
    found = hs.jit(product, schedule=hs.MatmulParams(split_k=1), device="cuda")(a, a.T)
    np.testing.assert_allclose(found, a.astype(np.float64) @ a.astype(np.float64).T, 1e-3)


@pytest.mark.parametrize("load", [None, "threads"])
@pytest.mark.parametrize("order", ["TN", "NT"])
def test_int8_sums_in_int32_whatever_the_order(order, load, device):
    assert params_of(check(product, operands(144, 208, 160, order, hs.int8), device, load=load))


def test_tf32_is_opt_in(device):
    a, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((72, 100), (100, 40)))
    assert params_of(check(lambda a, b: hs.matmul(a, b, precision="tf32"), (a, b), device, tolerance=2e-4))
    assert not any(kernel.params for kernel in hs.jit(product).lower(a, b).kernels)
