"""Grouped products are exact for any ends, on every path of the matmul family, and keep groups apart."""

import numpy as np
import pytest

import hopsack as hs
from tests.support import matmuls
from tests.support.grouped import ENDS, by_rows, by_terms, ends_of
from tests.support.matmuls import equal, integers, params_of

T, E = 150, 4


def grouped(x, w, ends):
    return hs.grouped_matmul(x, w, ends)


def gathered(x, order, w, ends):
    return hs.grouped_matmul(x[order], w, ends)


def weight_gradient(x, grad, ends):
    return hs.grouped_matmul(x.T, grad, ends)


def biased(x, w, ends, bias, residual):
    y = hs.grouped_matmul(x, w, ends, bias=bias)
    return y + residual, hs.relu(y)


def gated(x, w, ends, up):
    return hs.relu(hs.grouped_matmul(x, w, ends)) * hs.grouped_matmul(x, up, ends)


def packed(x, w, ends):
    gate, up = hs.split(hs.grouped_matmul(x, w, ends), 2, axis=1)
    return hs.relu(gate) * up


def gathered_in_numpy(x, order, w, ends):
    inside = (order >= -len(x)) & (order < len(x))
    return [by_rows(np.where(inside[:, None], np.float64(x[order * inside]), np.nan), w, ends)]


def biased_in_numpy(x, w, ends, bias, residual):
    y = by_rows(x, w, ends) + by_rows(np.ones((len(x), 1)), bias[:, None], ends)
    return y + np.float64(residual), np.maximum(y, 0)


def gated_in_numpy(x, w, ends, up):
    return [np.maximum(by_rows(x, w, ends), 0) * by_rows(x, up, ends)]


def packed_in_numpy(x, w, ends):
    gate, up = np.split(w, 2, axis=2)
    return gated_in_numpy(x, gate, ends, up)


IN_NUMPY = {
    grouped: lambda x, w, ends: [by_rows(x, w, ends)],
    gathered: gathered_in_numpy,
    weight_gradient: lambda x, grad, ends: [by_terms(x.T, grad, ends)],
    biased: biased_in_numpy,
    gated: gated_in_numpy,
    packed: packed_in_numpy,
}
"""The reference evaluator would copy a whole matrix for each row, which takes gigabytes at a GPU's sizes."""


def check(function, inputs, device, **pins):
    return matmuls.check(function, inputs, device, exact=IN_NUMPY[function], **pins)


def problem(device, k=72, n=80, dtype=hs.bfloat16):
    """On the GPU, every block takes several tiles."""
    rows, groups, n = (T, E, n) if device == "sim" else (6000, 11, 8 * n)
    return integers((rows, k), dtype), integers((groups, n, k), dtype).mT, ends_of(rows, groups)


def products(plan):
    return [kernel for kernel in plan.kernels if kernel.params]


def test_one_program_serves_all_ends_and_no_row_reaches_another_group(device):
    x, w, grad = integers((T, 64)), integers((E, 64, 64)), integers((T, 64), seed=1)
    x[[0, 70, T - 1], 3] = grad[71, 5] = w[2, 1, 1] = np.nan
    pins = hs.MatmulParams(tile=(64, 64, 64))
    forward, backward = (hs.jit(f, schedule=pins, device=device) for f in (grouped, weight_gradient))
    for ends in map(np.int32, ENDS):
        around = np.full((T + 2, 64), 77, x.dtype)
        forward(x, w, ends, out=around[1:-1])
        equal(around[1:-1], by_rows(x, w, ends))
        assert (around[[0, -1]] == 77).all()
        equal(backward(x, grad, ends), by_terms(x.T, grad, ends))


@pytest.mark.parametrize("function", [grouped, weight_gradient])
def test_debug_raises_for_an_end_that_is_clamped(function, device):
    x, w = integers((9, 8)), integers((3, 8, 8) if function is grouped else (9, 8))
    program = hs.jit(function, debug=True, device=device)
    program(x, w, np.int32([0, 4, 4]))
    for ends, wrong in (([5, 4, 9], 4), ([1, 2, 10], 10), ([-1, 2, 9], -1)):
        with pytest.raises(hs.LaunchError, match=f"ends holds {wrong}, but"):
            program(x, w, np.int32(ends))


@pytest.mark.parametrize(
    "pins",
    [
        {},
        {"tile": (128, 64, 64), "cluster": (1, 2)},
        {"tile": (24, 64, 64), "pingpong": True, "store": "staged"},
        {"tile": (64, 64, 64), "cluster": (2, 1), "persistent": False, "store": "direct"},
        {"tile": (16, 64, 32), "split_k": 2},
        {"tile": (64, 64, 64), "load": "threads", "warp_specialized": False},
    ],
    ids=str,
)
def test_every_geometry_is_exact(pins, device):
    check(grouped, problem(device), device, **pins)


@pytest.mark.parametrize("swap", [False, True])
def test_an_epilogue_has_a_bias_for_each_group(swap, device):
    x, w, ends = problem(device)
    inputs = x, w, ends, integers((len(w), w.shape[2])), integers((len(x), w.shape[2]))
    plan = check(biased, inputs, device, tile=(64, 64, 64), swap=swap, epilogue_load="tma")
    assert params_of(plan).epilogue_load == "tma" and plan.kernels[-1].params


def test_both_forms_of_swiglu_are_one_kernel_with_the_weights_in_place(device):
    x, w, ends = problem(device, n=128)
    for plan in (check(gated, (x, w, ends, w[::-1].copy()), device), check(packed, (x, w, ends), device)):
        assert products(plan) == [plan.kernels[-1]] and params_of(plan).load == "tma"


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_gathered_rows_come_in_16_bytes_and_are_nan_out_of_range(index_type, device):
    x, w, ends = problem(device)
    order = np.random.default_rng(0).integers(-40, 40, len(x)).astype(index_type)
    order[[3, 99]] = 40, np.iinfo(index_type).min
    plan = check(gathered, (x[:40], order, w, ends), device, tile=(64, 64, 64))
    assert len(plan.kernels) == 5 and "cp.async.cg.shared.global" in plan.kernels[-1].ptx


def test_rows_can_be_scattered_back_from_the_epilogue(device):
    x, w, ends = problem(device)
    order = np.random.default_rng(0).permutation(len(x)).astype(np.int32)

    def function(x, w, ends, order):
        y = hs.grouped_matmul(x, w, ends)
        return hs.zeros_like(y).at[order].set(y)

    equal(hs.jit(function, device=device)(x, w, ends, order)[order], by_rows(x, w, ends))


@pytest.mark.parametrize("pins", [{}, {"tile": (64, 64, 64), "pingpong": True, "cluster": (1, 2)}], ids=str)
def test_both_gradients_are_exact_and_loaded_by_tma(pins, device):
    x, w, ends = problem(device)
    grad = integers((len(x), w.shape[2]), seed=2)
    assert params_of(check(weight_gradient, (x, grad, ends), device, **pins)).load == "tma"
    assert params_of(check(grouped, (grad, w.mT, ends), device, **pins)).load == "tma"


def test_a_weights_gradient_loads_only_each_groups_rows():
    x, ends = integers((512, 64)), np.int32([100, 200, 300, 512])
    plan = hs.jit(weight_gradient, schedule=hs.MatmulParams(tile=(64, 64, 64))).lower(x, x.copy(), ends)
    moved = 32 * sum(plan.simulate(x, x.copy(), ends).sectors.values())
    assert moved < 1.2 * (2 * x.nbytes + 4 * 64 * 64 * 2)


@pytest.mark.parametrize("dtype", [hs.float32, hs.int8, hs.float8_e4m3fn], ids=str)
def test_other_types_are_exact(dtype, device):
    x, w, ends = problem(device, k=32, n=16, dtype=dtype)
    for function, second in ((grouped, w), (weight_gradient, x[:, :16].copy())):
        exact = by_rows(x, w, ends) if function is grouped else by_terms(x.T, second, ends)
        equal(hs.jit(function, device=device)(x, second, ends), exact)


@pytest.mark.parametrize("orders", ["CC", "CF", "FF"])
def test_groups_cut_a_sum_that_an_operand_is_contiguous_along(orders, device):
    x, _, ends = problem(device, k=24)
    x, ends = x[: len(x) // 8 * 8], np.minimum(ends, len(x) // 8 * 8)
    a, b = np.array(x.T, order=orders[0]), np.array(x[:, :16], order=orders[1])
    equal(hs.jit(grouped, device=device)(a, b, ends), by_terms(a, b, ends))


def test_awkward_layouts_and_computed_operands(device):
    x, w, ends = problem(device, k=20, n=24)

    def function(x, w, sizes):
        ends = hs.cumulative_sum(sizes)
        y = hs.grouped_matmul(x, w.astype(hs.bfloat16), ends)
        return y.T, hs.grouped_matmul((x * 2).T, y.astype(hs.bfloat16), ends)

    x, w, sizes = np.asfortranarray(x), w.astype(np.float32), np.diff(ends, prepend=0)
    y, dw = hs.jit(function, device=device)(x, w, sizes)
    equal(y.T, by_rows(x, w, ends))
    equal(dw, by_terms(2 * x.T, y.T, ends))


@pytest.mark.parametrize("rows", [0, 1])
def test_one_row_or_none(rows, device):
    x, w, ends = integers((rows, 16)), integers((2, 16, 16)), np.uint64([0, 2**63])
    equal(hs.jit(grouped, device=device)(x, w, ends), by_rows(x, w, ends))
    equal(hs.jit(weight_gradient, device=device)(x, x.copy(), ends), by_terms(x.T, x, ends))


def kernel_for(rows_a_group):
    x, ends = hs.Spec((64 * rows_a_group, 2048), hs.bfloat16), hs.Spec((64,), hs.int32)
    program = hs.jit(lambda x, w, ends: grouped(x, w.mT, ends))
    return program.lower(x, hs.Spec((64, 1536, 2048), hs.bfloat16), ends).kernels[-1]


@pytest.mark.parametrize(("rows_a_group", "is_read_once"), [(8, True), (64, False), (256, False)])
def test_weights_stay_in_the_l2_where_a_group_may_take_several_tiles(rows_a_group, is_read_once):
    assert ("evict_first" in kernel_for(rows_a_group).ptx) == is_read_once


@pytest.mark.parametrize(("rows_a_group", "cluster"), [(8, (1, 1)), (512, (1, 2))])
def test_large_groups_share_their_rows_by_multicast(rows_a_group, cluster):
    assert kernel_for(rows_a_group).params.cluster == cluster


def test_lengths_share_their_kernels():
    program, w = hs.jit(grouped), hs.Spec((16, 512, 512), hs.bfloat16)
    plans = [
        program.lower(hs.Spec((rows, 512), hs.bfloat16), w, hs.Spec((16,), hs.int32))
        for rows in (40_001, 40_130)
    ]
    first, second = ([kernel.ptx for kernel in plan.kernels] for plan in plans)
    assert first == second


@pytest.mark.parametrize("rows", [1, 40])
def test_an_expert_for_each_token_or_tile_is_loaded_in_place(rows, device):
    x, w, expert = integers((5, rows, 64)), integers((3, 64, 72)), np.int32([2, -3, 3, 0, 2])
    for function in (lambda x, w, e: x @ w[e], lambda x, w, e: x @ w[hs.clip(e, 0, 2)]):
        plan = matmuls.check(function, (x, w, expert), device)
        assert len(plan.kernels) == 1 and params_of(plan).load == "tma"


@pytest.mark.parametrize(
    ("function", "pins", "reason"),
    [
        (grouped, {"split_k": 2, "split_k_through": "workspace"}, "only across a cluster"),
        (weight_gradient, {"split_k": 2}, "only if its groups lie along M"),
        (weight_gradient, {"load": "copy"}, "too large for"),
    ],
)
def test_pins_that_groups_rule_out_are_refused(function, pins, reason):
    x, w, ends = problem("sim")
    with pytest.raises(hs.ScheduleError, match=reason):
        hs.jit(function, schedule=hs.MatmulParams(**pins)).lower(
            x, w if function is grouped else x.copy(), ends
        )
