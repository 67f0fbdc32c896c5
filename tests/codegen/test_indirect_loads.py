"""TMA loads of tiles whose place, or whose length, is read from memory."""

import numpy as np
import pytest

import hopsack as hs
from hopsack.codegen.assemble import assemble
from hopsack.codegen.emit import emit_ptx
from hopsack.codegen.lower import lower
from hopsack.ir.kernel import statements as st
from hopsack.scheduler.families.common.arrays import tma_can_load
from tests.support.indirect import (
    Indirect,
    batched_matmul,
    below_length,
    experts,
    masked,
    paged,
    small_integers,
)
from tests.support.reference import evaluate
from tests.support.scheduled import assert_same


def check(case, device, **options):
    case.check(batched_matmul(case.schedule(), **options), device)


def kernel_of(case, **options):
    (kernel,) = lower(batched_matmul(case.schedule(), **options)).module.kernels
    return kernel


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int32, np.int64])
def test_an_expert_out_of_range_gives_nan_and_a_negative_one_counts_from_the_end(device, dtype):
    limits = np.iinfo(dtype)
    check(experts(np.array([2, -3, 3, -4, limits.min, limits.max]).astype(dtype)), device)


def test_an_expert_of_64_bits_is_not_cut_to_32(device):
    check(experts(np.array([2**32 + 1, 1 - 2**32])), device)


def test_clamped_experts_can_be_multicast(device):
    check(experts(np.array([1, -9, 7], np.int32), clamp=True), device, multicast=True)


def test_experts_that_may_be_out_of_range_cannot_be_multicast():
    with pytest.raises(hs.ScheduleError, match="indices can be clamped"):
        kernel_of(experts(np.array([1], np.int32)), multicast=True)


@pytest.mark.parametrize(
    "options",
    [{}, {"specialized": False}, {"stages": 0}, {"pingpong": True}, {"pingpong": True, "specialized": False}],
    ids=str,
)
def test_nan_past_a_length_is_never_multiplied(device, options):
    check(masked(np.array([0, 1, 64, 131, 999, -(2**31)], np.int32), K=136), device, **options)


@pytest.mark.parametrize(("page", "owned"), [(16, 11), (64, 3), (128, 2), (256, 2)])
def test_a_tile_is_loaded_page_by_page(device, page, owned):
    check(paged(page, [page, page * owned - 5, 2**31 - 1, 0], owned), device, depth=128)


def test_the_end_of_a_table_is_zeros_and_not_some_page(device):
    def function(p, cache, table):
        v = hs.reshape(cache[hs.clip(table, 0, cache.shape[0] - 1)], (1, 48, 64))
        return p @ v

    cache = small_integers(4, 16, 64)
    cache[0] = np.nan
    arrays = {"p": small_integers(1, 8, 48), "cache": cache, "table": np.array([3, 1, 2])}
    check(Indirect(function, "BMK PRN T", fixed="BKRNT", **arrays), device)


def test_a_producer_loads_a_tiles_pages_before_it_waits_for_the_slot():
    kernel = kernel_of(paged(16, [40], 9), depth=128)
    producer = [s for s in kernel.body if isinstance(s, st.Role)][1]
    statements = list(st.walk(producer.body))
    wait = next(at for at, s in enumerate(statements) if isinstance(s, st.MbarrierWait))
    loads = [(s.buffer.name, at < wait) for at, s in enumerate(statements) if isinstance(s, st.Load)]
    assert sorted(loads) == [("lengths", True)] + [("table", True)] * 8
    assembled = assemble(emit_ptx(kernel))
    assert assembled.messages == ()


def test_indices_come_from_a_scalar_from_an_earlier_kernel_or_through_another_gather():
    f = hs.Fusion()
    p, v = f.input("p", ("B", 8, "K"), hs.bfloat16), f.input("v", ("E", "K", 64), hs.bfloat16)
    slots, counts = f.input("slots", ("B",), hs.int32), f.input("counts", ("E", 2), hs.int32)
    lengths = hs.sum(counts, axis=1, dtype=hs.int32).named("lengths")
    f.output((p @ below_length(v[slots], hs.minimum(lengths[slots], f.scalar("most", hs.int32)))).named("y"))
    inputs = [small_integers(3, 8, 96), small_integers(2, 96, 64), np.array([1, -2, 5], np.int32)]
    inputs += [np.array([[3, 4], [60, 30]], np.int32), 70]
    s = hs.Schedule(f, *inputs)
    s["lengths"].compute_root()
    assert_same([hs.compile(batched_matmul(s))(*inputs)], evaluate(f.graph(), *inputs))


def test_an_empty_array_of_experts_is_refused():
    case = experts(np.array([0], np.int32))
    with pytest.raises(hs.LaunchError, match="TMA to load"):
        hs.compile(batched_matmul(case.schedule()))(*case.inputs(w=case.arrays["w"][:0]))


def test_arithmetic_that_could_wrap_is_not_taken_for_a_length():
    arrays = masked(np.array([5], np.int32)).arrays
    case = Indirect(lambda p, v, lengths: p @ below_length(v, lengths + 1), "BMK BKN B", **arrays)
    with pytest.raises(hs.ScheduleError, match="plain copy"):
        kernel_of(case)


@pytest.mark.parametrize(("page", "fits"), [(1, False), (4, False), (16, True), (48, True)])
def test_schedulers_learn_whether_tma_can_load_a_stage(page, fits):
    case = paged(page, [1], 16)
    s = case.schedule()
    assert tma_can_load(s["y"].producers[1], {2: 64, 1: 64}) == fits
    if fits:
        kernel_of(case)
    else:
        with pytest.raises(hs.ScheduleError, match="tma_load"):
            kernel_of(case)
