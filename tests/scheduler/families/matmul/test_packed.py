"""Weights of 4 and 8 bits are loaded by TMA and unpacked in registers, however the unpacking is written."""

import numpy as np
import pytest

import hopsack as hs
from tests.support.grouped import ENDS, by_rows
from tests.support.matmuls import check, equal, integers, params_of
from tests.support.quantized import AWQ_ORDER, INTEGER_PACKINGS, packed, quantized


def linear(packing, **options):
    return lambda x, w, s, z=None: x @ hs.dequantize(w, s, z, packing=packing, **options).T


def check_weights(function, arrays, weights, device, **pins):
    """An identity matrix picks each weight out, so all must have their exact bits. One kernel does it."""
    x = np.eye(weights.shape[-1], dtype=weights.dtype)
    program = hs.jit(function, schedule=hs.MatmulParams(**{"split_k": 1} | pins), device=device)
    equal(program(x, *arrays), weights.T)
    plan = program.lower(x, *arrays)
    assert len(plan.kernels) == 1 and params_of(plan).prologue
    return plan


def converts_integers(plan):
    """Whether the kernel has the slow instruction that makes a float of an integer."""
    return any(f".f32.{kind}" in plan.kernels[0].ptx for kind in ("s32", "u32", "s16", "u16", "s64"))


@pytest.mark.parametrize("dtype", [hs.bfloat16, hs.float16], ids=str)
@pytest.mark.parametrize(
    ("packing", "zeros"),
    [*((x, True) for x in INTEGER_PACKINGS), ("gptq", False), ("awq", False), ("hopsack", False)],
)
def test_each_packing_gives_the_exact_weights(packing, zeros, dtype, device):
    arrays, weights = quantized(packing, 160, 256, dtype=dtype, zeros=zeros)
    assert not converts_integers(check_weights(linear(packing), arrays, weights, device, tile=(88, 64, 128)))


@pytest.mark.parametrize("dtype", [hs.bfloat16, hs.float16], ids=str)
@pytest.mark.parametrize("packing", ["gptq", "compressed-tensors"])
def test_eight_bits_with_zeros(packing, dtype, device):
    arrays, weights = quantized(packing, 96, 128, group=32, bits=8, dtype=dtype)
    assert not converts_integers(check_weights(linear(packing, bits=8), arrays, weights, device))


def test_mxfp4_gives_the_exact_weights(device):
    assert not converts_integers(
        check_weights(linear("mxfp4"), *quantized("mxfp4", 96, 160, group=32), device)
    )


@pytest.mark.parametrize(
    ("group", "k", "pins"),
    [
        (32, 192, {"tile": (64, 64, 128)}),
        (64, 320, {"tile": (32, 256, 256), "warpgroups": 4}),
        (128, 320, {"tile": (128, 128, 64), "cluster": (1, 2)}),
        (256, 256, {"tile": (64, 192, 128)}),
        (96, 192, {"tile": (64, 64, 64), "pingpong": True}),
        (128, 512, {"tile": (128, 64, 64), "split_k": 3, "split_k_through": "cluster"}),
    ],
)
@pytest.mark.parametrize("packing", ["gptq", "hopsack"])
def test_groups_of_any_size_in_any_tile(packing, group, k, pins, device):
    arrays, weights = quantized(packing, 288, k, group=group)
    check_weights(linear(packing, group_size=group), arrays, weights, device, **pins)


def by_arange(w):
    return hs.reshape(w[:, :, None] >> hs.arange(0, 32, 4, dtype=hs.int32) & 15, (w.shape[0], -1)) - 8


def by_wide_arange(w):
    return hs.reshape(w[:, :, None] >> 4 * hs.arange(8) & 0xF, (w.shape[0], -1)).astype(hs.bfloat16) - 8.0


def by_stack(w):
    return hs.reshape(hs.stack([w >> 4 * at & 15 for at in range(8)], axis=-1), (w.shape[0], -1)) - 8


def by_repeat(w):
    return (hs.repeat(w, 8, axis=1) >> hs.arange(w.shape[1] * 8) % 8 * 4 & 15) - 8


def by_bytes(w):
    return hs.reshape(hs.stack([w & 15, w >> 4], axis=-1), (w.shape[0], -1)).astype(hs.int32) - 8


def by_high_nibble_first(w):
    return hs.reshape(hs.stack([w >> 4, w & 15], axis=-1), (w.shape[0], -1)).astype(hs.int8) - 8


def by_signed_bytes(w):
    return hs.reshape(hs.stack([w << 4 >> 4, w >> 4], axis=-1), (w.shape[0], -1))


def by_signed_words(w):
    return hs.reshape(w[:, :, None] << hs.arange(28, -4, -4, dtype=hs.int32) >> 28, (w.shape[0], -1))


def by_two_bits(w):
    return hs.reshape(w[:, :, None] >> hs.arange(0, 32, 2, dtype=hs.int32) & 3, (w.shape[0], -1)) - 2


def by_reordering(w):
    nibbles = hs.reshape(w[:, :, None] >> hs.arange(0, 32, 4, dtype=hs.int32) & 15, (w.shape[0], -1, 2, 4))
    return hs.reshape(nibbles.mT, (w.shape[0], -1)) - 8


SPELLINGS = {
    by_arange: lambda q: packed(q + 8),
    by_wide_arange: lambda q: packed(q + 8),
    by_stack: lambda q: packed(q + 8),
    by_repeat: lambda q: packed(q + 8, dtype=np.uint32),
    by_bytes: lambda q: packed(q + 8, dtype=np.uint8),
    by_high_nibble_first: lambda q: packed(q + 8, order=[1, 0], dtype=np.uint8),
    by_signed_bytes: lambda q: packed(q % 16, dtype=np.int8),
    by_signed_words: lambda q: packed(q % 16),
    by_two_bits: lambda q: packed(q + 2, bits=2),
    by_reordering: lambda q: packed(q + 8, order=AWQ_ORDER),
    hs.positive: lambda q: q.astype(np.int8),
}


@pytest.mark.parametrize("unpack", SPELLINGS, ids=lambda function: function.__name__)
def test_the_shifts_and_masks_that_people_write_take_the_same_path(unpack, device):
    def layer(x, w, scales):
        groups = hs.reshape(unpack(w).astype(hs.bfloat16), (*scales.shape, -1)) * scales[:, :, None]
        return x @ hs.reshape(groups, (w.shape[0], -1)).T

    most, random = {by_two_bits: 2, hs.positive: 128}.get(unpack, 8), np.random.default_rng(0)
    q, scales = (
        random.integers(-most, most, (80, 128)),
        random.standard_normal((80, 2)).astype(hs.bfloat16.numpy),
    )
    weights = (q.astype(np.float32) * scales.astype(np.float32).repeat(64, 1)).astype(scales.dtype)
    assert not converts_integers(check_weights(layer, (SPELLINGS[unpack](q), scales), weights, device))


def test_arithmetic_that_wraps_around_keeps_its_meaning(device):
    def layer(x, w):  # in uint8, 3 - 8 is 251
        return x @ (hs.reshape(hs.stack([w & 15, w >> 4], axis=-1), (w.shape[0], -1)) - 8).astype(x.dtype).T

    q = np.random.default_rng(0).integers(0, 16, (64, 64))
    check_weights(layer, [packed(q, dtype=np.uint8)], ((q - 8) % 256).astype(hs.bfloat16.numpy), device)


def test_scales_of_another_type_are_rounded_once(device):
    (w, scales, z), _ = quantized("gptq", 64, 256, dtype=hs.float16)
    exact = hs.jit(lambda *arrays: hs.dequantize(*arrays, packing="gptq"))(w, scales.astype(np.float32), z)
    function = linear("gptq", dtype=hs.bfloat16)
    assert not converts_integers(
        check_weights(function, (w, scales, z), exact.astype(hs.bfloat16.numpy), device)
    )


@pytest.mark.parametrize("packing", [x for x in INTEGER_PACKINGS if x != "gptq_v2"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 128), (5, 24, 384), (300, 64, 128)])
def test_few_columns_and_one_group(packing, m, n, k, device):
    arrays, weights = quantized(packing, n, k, exact=True)
    x = integers((m, k))
    equal(
        hs.jit(linear(packing), device=device)(x, *arrays),
        x.astype(np.float64) @ weights.astype(np.float64).T,
    )


def test_groups_that_g_idx_names(device):
    (w, scales, z), _ = quantized("gptq", 64, 128, group=32)
    g_idx, x = np.random.default_rng(0).permutation(128).astype(np.int32) // 32, integers((8, 128))
    scales = np.exp2(np.round(scales.astype(np.float32))).astype(scales.dtype)

    def layer(x, w, s, z, g_idx):
        return x @ hs.dequantize(w, s, z, packing="gptq", g_idx=g_idx).T

    assert params_of(check(layer, (x, w, scales, z, g_idx), device)).prologue


def test_a_packed_gate_and_up_weight_is_one_kernel(device):
    def layer(x, w, s, z):
        gate, up = hs.split(linear("hopsack")(x, w, s, z), 2, axis=-1)
        return hs.relu(gate) * up

    arrays, _ = quantized("hopsack", 256, 256, exact=True)
    plan = check(layer, (integers((24, 256)), *arrays), device, split_k=1)
    assert len(plan.kernels) == 1 and params_of(plan).prologue


def test_pins_that_rule_the_prologue_out_are_still_honoured(device):
    arrays, _ = quantized("gptq", 96, 256, exact=True)
    plan = check(linear("gptq"), (integers((64, 256)), *arrays), device, tile=(64, 96, 32))
    assert params_of(plan).prologue is False
    with pytest.raises(hs.ScheduleError, match="multiple of 64"):
        check(linear("gptq"), (integers((64, 256)), *arrays), device, tile=(64, 64, 32), prologue=True)


@pytest.mark.parametrize("packing", ["gptq", "awq", "compressed-tensors", "mxfp4", "hopsack"])
def test_grouped_weights_are_never_expanded(packing, device):
    def layer(x, ends, w, s, z=None):
        return hs.grouped_matmul(x, hs.dequantize(w, s, z, packing=packing).mT, ends)

    arrays, weights = quantized(packing, 96, 128, group=32, batch=(4,), exact=True)
    program, x = hs.jit(layer, device=device), integers((150, 128))
    for ends in map(np.int32, ENDS[:4:3]):
        equal(program(x, ends, *arrays), by_rows(x, weights.mT, ends))
    plan = program.lower(x, ends, *arrays)
    assert len(plan.kernels) == 5 and params_of(plan).prologue


def test_grouped_weights_of_one_row(device):
    arrays, weights = quantized("gptq", 1, 128, group=32, batch=(4,), exact=True)
    x, ends = integers((150, 128)), np.int32(ENDS[0])
    program = hs.jit(
        lambda x, ends, *w: hs.grouped_matmul(x, hs.dequantize(*w, packing="gptq").mT, ends), device=device
    )
    equal(program(x, ends, *arrays), by_rows(x, weights.mT, ends))
