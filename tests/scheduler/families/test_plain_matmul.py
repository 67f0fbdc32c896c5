"""Products without tensor cores are right in every tiling, and the cost model picks those measured best."""

import re
from dataclasses import replace

import numpy as np
import pytest

import hopsack as hs
from hopsack.scheduler.families.plain_matmul import cost, family
from hopsack.scheduler.families.plain_matmul.tiling import Operand, Tiling, Traits, tilings_for
from tests.support.automatic import check, conflicts, kernels, whole

ORDERS = ["CC", "CF", "FC", "FF"]
UNALIGNED = Operand(is_k_major=True, width=1, fits_tma=False, can_be_copied=False)
BY_THREADS = tilings_for(Traits(hs.float32, (UNALIGNED, UNALIGNED)))
BY_TMA = [replace(tiling, uses_tma=True) for tiling in BY_THREADS]
WITH_COPIES = Tiling((2, 2), (8, 8), uses_tma=True, copies=(True, True))


def operands(m, n, k, orders="CC"):
    return np.asarray(whole(m, k), order=orders[0]), np.asarray(whole(k, n, seed=1), order=orders[1])


def plan_for(m, n, k, orders="CC", batch=1):
    x = hs.Spec((batch, m, k), hs.float32, (m * k, k, 1) if orders[0] == "C" else (m * k, 1, m))
    w = hs.Spec((batch, k, n), hs.float32, (k * n, n, 1) if orders[1] == "C" else (k * n, 1, k))
    return hs.jit(hs.matmul).lower(x, w)


def check_tiling(monkeypatch, device, tiling, x, w):
    """Returns the plan. A schedule function keeps the forced choice out of the cache of choices."""
    monkeypatch.setattr(family, "choose", lambda *_: cost.Choice(tiling, launches_early=False))
    program = hs.jit(lambda x, w: hs.relu(x @ w + 1), schedule=lambda s: hs.auto_schedule(s), device=device)
    np.testing.assert_array_equal(program(x, w), np.maximum(x @ w + 1, 0))
    plan = program.lower(x, w)
    assert any(f"tiles of {tiling.tile}" in note for note in plan.schedule.notes)
    return plan


# Results


@pytest.mark.parametrize("dtype", [hs.float32, hs.float64, hs.int16, hs.int32, hs.int64, hs.bool], ids=str)
@pytest.mark.parametrize(("k", "n"), [(37, 45), (40, 48)])
def test_a_ragged_product_of_any_type_is_tiled(device, dtype, k, n):
    x, w = whole(2, 70, k), whole(k, n)
    x, w = ((array > 2 if dtype is hs.bool else array).astype(dtype.numpy) for array in (x, w))
    assert "multiply tiles" in check(device, hs.matmul, x, w).schedule.notes[0]


@pytest.mark.parametrize("orders", ["CF", "FC"])
@pytest.mark.parametrize("tiling", BY_THREADS + BY_TMA, ids=lambda x: f"{x.tile}-tma={x.uses_tma}")
def test_every_tiling_is_right_past_each_edge_and_free_of_conflicts(monkeypatch, device, tiling, orders):
    x, w = operands(tiling.tile[0] + 4, tiling.tile[1] + 4, 76, orders)
    assert conflicts(check_tiling(monkeypatch, device, tiling, x, w), x, w) == 0


@pytest.mark.parametrize("orders", ORDERS)
def test_a_float32_product_is_free_of_conflicts_in_every_order(device, orders):
    x, w = operands(64, 32, 80, orders)
    plan = check(device, lambda x, w: hs.relu(x @ w + 1), x, w)
    assert (len(plan.kernels), conflicts(plan, x, w)) == (1, 0)


@pytest.mark.parametrize("orders", ORDERS)
def test_copies_let_tma_load_operands_of_odd_sizes(monkeypatch, device, orders):
    plan = check_tiling(monkeypatch, device, WITH_COPIES, *operands(67, 45, 83, orders))
    assert ["cp.async.bulk.tensor" in kernel.ptx for kernel in plan.kernels] == [False, False, True]


def test_a_batch_may_share_an_operand_that_is_copied(monkeypatch, device):
    check_tiling(monkeypatch, device, WITH_COPIES, whole(3, 35, 21), whole(21, 19))


def test_one_array_may_be_copied_for_both_operands(monkeypatch, device):
    monkeypatch.setattr(family, "choose", lambda *_: cost.Choice(WITH_COPIES, launches_early=False))
    x = whole(35, 35)
    program = hs.jit(lambda x: x @ x, schedule=lambda s: hs.auto_schedule(s), device=device)
    np.testing.assert_array_equal(program(x), x @ x)


def test_the_parts_of_a_split_sum_may_read_copies(monkeypatch, device):
    plan = check_tiling(monkeypatch, device, WITH_COPIES, *operands(33, 31, 1001))
    assert len(plan.kernels) == 4


def test_nans_beside_an_operand_reach_no_sum(device):
    x, w = np.full((40, 48), np.nan, np.float32), np.full((48, 40), np.nan, np.float32)
    x[:, :37], w[:37] = operands(40, 40, 37)
    assert "TMA" in check(device, hs.matmul, x[:, :37], w[:37]).schedule.notes[0]


@pytest.mark.parametrize("k", [1001, 1000])
def test_a_long_sum_with_a_small_result_is_split(device, k):
    assert len(check(device, hs.matmul, *operands(32, 32, k)).kernels) == 2


# Choices


@pytest.mark.parametrize("orders", ORDERS)
def test_a_large_product_is_one_kernel_that_reads_vectors_from_a_tma_ring_without_spills(orders):
    *copies, kernel = plan_for(1024, 1024, 1024, orders, batch=3).kernels
    assert len(copies) == (orders == "CF")  # two tiles that are read along K would take too many registers
    assert set(re.findall(r"\bld\.shared(?:::cta)?\.(\S+)", kernel.ptx)) == {"v4.b32"}
    assert "cp.async.bulk.tensor" in kernel.ptx and "ld.global" not in kernel.ptx
    assert kernel.spill_bytes == 0


@pytest.mark.parametrize(
    ("sizes", "tile"),
    [((512, 512, 512), (32, 64)), ((1024, 1024, 1024), (64, 128)), ((16896, 64, 512), (128, 64))],
)
def test_the_tile_suits_the_shape_and_fills_the_gpu(sizes, tile):
    assert f"tiles of {tile}" in plan_for(*sizes, "FC").schedule.notes[0]


@pytest.mark.parametrize(("orders", "copies"), [("FC", 0), ("CC", 1), ("FF", 1), ("CF", 2)])
def test_a_very_large_product_copies_the_operands_that_are_contiguous_along_k(orders, copies):
    assert len(plan_for(4096, 4096, 4096, orders).kernels) == 1 + copies


@pytest.mark.parametrize(("size", "is_early"), [(256, True), (2048, False)])
def test_only_a_short_product_is_launched_early(size, is_early):
    (kernel,) = plan_for(size, size, size, "FC").kernels
    assert ("griddepcontrol.wait" in kernel.ptx) == is_early


def test_a_float64_product_keeps_its_sums_in_registers():
    (kernel,) = kernels(hs.matmul, *[hs.Spec((2048, 2048), hs.float64)] * 2)
    assert kernel.spill_bytes == 0


def test_an_operand_may_be_broadcast_along_the_sum(device):
    def product(x):
        repeated = hs.broadcast_to(x[..., None], (8, 8, 8))
        return repeated.mT @ repeated[..., None]

    check(device, product, whole(8, 8))
