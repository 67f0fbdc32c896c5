"""Products with a scale for each block of K run as one kernel, which promotes as fp8 products do."""

import numpy as np
import pytest

import hopsack as hs
from tests.support.automatic import check as check_any
from tests.support.grouped import ENDS, by_rows
from tests.support.matmuls import check, equal, integers, params_of
from tests.support.quantized import block_scaled, unscaled


def scaled(a, b, a_scales, b_scales):
    return hs.scaled_matmul(a, b, a_scales, b_scales)


def column_major(x):
    return np.ascontiguousarray(x.T).T


@pytest.mark.parametrize(
    ("order", "pins"),
    [
        ("C", {"split_k": 1}),
        ("F", {"split_k": 1}),
        ("F", {"tile": (128, 256, 128), "cluster": (2, 1), "split_k": 1}),
        ("C", {"tile": (128, 192, 128), "split_k": 1}),
        ("F", {"tile": (256, 128, 128), "swap": False, "split_k": 1}),
        ("C", {"tile": (40, 128, 128), "split_k": 2, "split_k_through": "cluster"}),
        ("F", {"tile": (40, 128, 128), "split_k": 2, "split_k_through": "cluster"}),
        ("F", {"tile": (64, 128, 128), "pingpong": True, "split_k": 1}),
        ("C", {"tile": (64, 64, 128), "split_k": 2, "split_k_through": "workspace"}),
    ],
    ids=str,
)
def test_one_kernel_in_any_geometry(order, pins, device):
    """TMA loads the rows' scales in the order "F", and threads in the other."""
    a, b, a_scales, b_scales = block_scaled(140, 296, 384)
    plan = check(scaled, (a, b, np.asarray(a_scales, order=order), b_scales), device, **pins)
    assert len(plan.kernels) == 1 + (pins.get("split_k_through") == "workspace")


@pytest.mark.parametrize(
    ("dtype", "block"), [(hs.int8, (64, 1)), (hs.bfloat16, (32, 16)), (hs.float8_e5m2, (256, 1))], ids=str
)
def test_other_types_and_blocks(dtype, block, device):
    def layer(a, b, a_scales, b_scales, bias):
        return hs.relu(hs.scaled_matmul(a, b, a_scales, b_scales, block=block) + bias).astype(hs.bfloat16)

    inputs = *block_scaled(72, 80, 512, block=block, dtype=dtype), integers((80,))
    assert len(check(layer, inputs, device, split_k=1).kernels) == 1


def test_the_same_maths_written_out(device):
    def layer(a, w, a_scales, w_scales):
        blocks = hs.einsum("mgk,ngk->gmn", *(hs.reshape(x, (x.shape[0], -1, 128)) for x in (a, w)))
        return hs.sum(blocks * a_scales.T[:, :, None] * hs.repeat(w_scales, 128, axis=1)[:, None, :], axis=0)

    a, b, a_scales, b_scales = block_scaled(72, 256, 384)
    assert len(check(layer, (a, b.T, a_scales, b_scales), device, split_k=1).kernels) == 1


def test_blocks_that_are_also_returned_are_stored(device):
    def layer(a, b, scales):
        blocks = hs.einsum(
            "mgk,gkn->mng", hs.reshape(a, (len(scales), -1, 128)), hs.reshape(b, (-1, 128, 64))
        )
        return hs.sum(blocks * scales[:, None, :], axis=-1), blocks + 1

    check_any(device, layer, *block_scaled(72, 64, 256)[:3])


def quantize(x):
    blocks = hs.reshape(x.astype(hs.float32), (x.shape[0], -1, 128))
    scales = hs.maximum(hs.max(hs.abs(blocks), axis=-1), 1e-4) / 448
    return hs.reshape((blocks / scales[:, :, None]).astype(hs.float8_e4m3fn), x.shape), scales


def test_activations_are_quantised_in_the_one_kernel_before(device):
    def layer(gate, up, b, b_scales):
        a, a_scales = quantize(hs.relu(gate) * up)
        return hs.scaled_matmul(a, b, a_scales, b_scales)

    _, b, _, b_scales = block_scaled(72, 128, 256)
    inputs = integers((72, 256)), integers((72, 256), seed=1), b, b_scales
    assert len(check_any(device, layer, *inputs, error=1e-3).kernels) == 2


def test_a_fold_or_a_sum_leaves_a_scaled_product_its_own_kernel(device):
    def layer(a, b, a_scales, b_scales):
        first = scaled(a, b, a_scales, b_scales)
        second = scaled(a[:, :128], b[:128], a_scales[:, :1], b_scales[:1])
        return hs.max(first, axis=-1), second + scaled(a[:, 128:], b[128:], a_scales[:, 1:], b_scales[1:])

    assert len(check(layer, block_scaled(72, 136, 384), device).kernels) >= 4


@pytest.mark.parametrize("load", ["threads", "copy"])
def test_weights_that_tma_cannot_load(load, device):
    a, b, a_scales, b_scales = block_scaled(72, 136, 256)
    check(scaled, (a, np.ascontiguousarray(b), a_scales, b_scales), device, load=load)


def test_a_pinned_tile_must_be_one_block_deep(device):
    with pytest.raises(hs.ScheduleError, match="the 128 terms that have one scale"):
        check(scaled, block_scaled(64, 128, 256), device, tile=(64, 128, 64))


@pytest.mark.parametrize("order", [np.ascontiguousarray, column_major])
def test_a_grouped_product_takes_block_scales(order, device):
    a, b, a_scales, b_scales = block_scaled(150, 160, 256, batch=(4,))
    inputs = a, b, order(a_scales), b_scales
    options = {"device": device, "schedule": hs.MatmulParams(tile=(40, 128, 128))}
    program = hs.jit(lambda a, b, c, d, ends: hs.scaled_matmul(a, b, c, d, ends=ends), **options)
    for ends in map(np.int32, ENDS):
        equal(program(*inputs, ends), by_rows(*unscaled(*inputs), ends))
    plan = program.lower(*inputs, ends)
    assert len(plan.kernels) == 5 and params_of(plan).load == "tma"
