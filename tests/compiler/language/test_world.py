"""Kernels that reach other ranks: parallel arrays, `hs.world`, multicast, and the two examples."""

import re

import numpy as np
import pytest

import hopsack as hs
from examples import kernel_all_reduce, row_parallel
from tests.support import parallel
from tests.support.parallel import integers, like
from tests.support.written import launch

BFLOAT16 = hs.bfloat16.numpy


@pytest.mark.parametrize(
    ("ranks", "dtype"), [(2, np.float32), (3, BFLOAT16), (3, np.float32), (8, np.float32)]
)
def test_the_all_reduce_adds_in_order_of_rank(ranks, dtype):
    random = np.random.default_rng(0)
    shards = [(random.standard_normal(4099) * 10.0**rank).astype(dtype) for rank in range(ranks)]
    x, outs = hs.ParallelArray(shards), like(shards)
    kernel_all_reduce.all_reduce(x, outs)
    in_order = sum(shard.astype(np.float32) for shard in shards).astype(dtype)
    for out in outs:
        np.testing.assert_array_equal(out.view(np.uint8), in_order.view(np.uint8))
    if ranks > 2 and dtype is np.float32:
        assert (sum(shards[::-1]) != in_order).any(), "the order of these sums does not show"


@pytest.mark.parametrize(("ranks", "multicast"), [(2, False), (3, True), (8, False), (8, True)])
def test_the_row_parallel_layer(ranks, multicast):
    random = np.random.default_rng(0)
    xs, ws = ([random.integers(-1, 2, (n, 64)).astype(BFLOAT16) for _ in range(ranks)] for n in (3, 72))
    (residual,), gain = integers(1, (3, 72), BFLOAT16), random.random(72).astype(BFLOAT16)
    residuals, ys = [residual.copy() for _ in xs], like([residual] * ranks)
    partial = hs.ParallelArray(like(ys), multicast=multicast)
    row_parallel.simulated_layer(xs, ws, partial, residuals, gain, ys)
    total = np.hstack(xs).astype(np.float64) @ np.hstack(ws).astype(np.float64).T + residual.astype(
        np.float64
    )
    normed = total / np.sqrt(np.mean(total**2, 1, keepdims=True) + 1e-6) * gain.astype(np.float64)
    np.testing.assert_array_equal(np.float64(residuals), [total] * ranks)
    np.testing.assert_allclose(np.float64(ys), [normed] * ranks, rtol=2**-8 + 2**-16)
    lowered = row_parallel.reduce_and_norm.lower(partial, residual, gain, ys, 1e-6, grid=3, block=256)
    assert ("multimem.ld_reduce" in lowered.ptx, lowered.spill_bytes) == (multicast, 0)


@pytest.mark.parametrize("name", parallel.SUMS)
def test_each_way_to_sum_over_the_ranks(name):
    assert parallel.simulate_sum(name, 3, multicast=True).registers
    assert parallel.simulate_sum(name, 2, debug=True).registers


@pytest.mark.parametrize(("ranks", "block"), [(1, 32), (8, 3)])
def test_one_rank_and_fewer_threads_than_ranks(ranks, block):
    parallel.simulate_sum("blocks", ranks, block=block)


def test_flags_release_and_acquire_at_system_scope_and_only_multimem_has_alias_fences():
    with_it, without = (parallel.simulate_sum("two shots", 2, multicast=x).ptx for x in (True, False))
    for ptx in with_it, without:
        assert "atom.release.sys.global.cas" in ptx and "atom.acquire.sys.global.exch" in ptx
    for word in "multimem.st", "multimem.ld_reduce", "fence.proxy.alias":
        assert word in with_it and word not in without
    assert set(re.findall(r"atom.relaxed.(\w+)", parallel.simulate_sum("atomics", 2).ptx)) == {"sys"}


@pytest.mark.parametrize(
    ("ranks", "block", "dtype"), [(3, 40, np.float32), (5, 2, np.int64), (2, 32, np.int8)]
)
def test_collectives_span_all_the_threads_of_all_ranks(ranks, block, dtype):
    xs = [x * dtype(2**40 + 1 if dtype is np.int64 else 1) for x in integers(ranks, 2 * block, dtype)]
    outs = [np.zeros((2 * block, 4), dtype) for _ in xs]
    launch(parallel.collectives, "sim", hs.ParallelArray(like(xs)), xs, outs, grid=2, block=block)
    np.testing.assert_array_equal(outs, [parallel.expected_collectives(np.stack(xs), block)] * ranks)


def test_a_fold_in_a_loop_takes_tuples_and_vectors_and_keeps_the_order_of_ranks():
    def ends(x, out):
        for row in range(len(x)):
            own = x.load((row, 2 * hs.grid.rank), 2)
            first, last = hs.world.of(hs.cluster).reduce((own, own), lambda a, b: (a[0], b[1]))
            if hs.grid.rank == hs.grid.size - 1:
                out.store((row, 0), hs.concat([first, last]))

    xs = list(np.random.default_rng(0).standard_normal((3, 2, 16)))
    outs = [np.zeros((2, 4)) for _ in xs]
    launch(ends, "sim", hs.ParallelArray(xs), outs, grid=2, block=4, cluster=2)
    np.testing.assert_array_equal(outs, [np.hstack([xs[0][:, :2], xs[-1][:, -2:]])] * 3)


def test_each_thread_may_name_another_rank():
    def transpose(x, y, old):
        peer = hs.block.rank
        hs.world.of(hs.block).sync()
        y.peer(peer).store((x.rank, 0), x[x.rank].peer(peer).load(0, 4))
        old[peer] = y.peer(peer).atomic_max((x.world_size, 0), 10 * x.rank + peer)
        hs.world.of(hs.block).sync()

    xs, ys = integers(3, (3, 4)), [np.full((4, 4), -1, np.float32) for _ in range(3)]
    olds = [np.zeros(3, np.float32) for _ in xs]
    launch(transpose, "sim", hs.ParallelArray(xs), hs.ParallelArray(ys), olds, block=3)
    np.testing.assert_array_equal([y[:3] for y in ys], xs)
    assert [y[3, 0] for y in ys] == [20, 21, 22]
    assert (np.stack(olds) == -1).sum(0).tolist() == [1, 1, 1]


def folds(x, out, stored, width):
    if width:
        folded = [fold(width, width) for fold in (x.multicast.sum, x.multicast.min, x.multicast.max)]
        stored.multicast[x.rank].store(0, x.load(width, width))
    else:
        folded = [fold(0) for fold in (x.multicast.sum, x.multicast.min, x.multicast.max)]
        stored.multicast[x.rank, 0] = x[0]
    for row in hs.unroll(3):
        out.store((row, 0), folded[row])


@pytest.mark.parametrize(
    ("dtype", "width", "instructions"),
    [
        (hs.bfloat16, 16, {"add.acc::f32.v4.bf16x2", "v4.f32"}),
        (hs.float16, 2, {"add.acc::f32.f16x2", "b32"}),
        (hs.float16, None, set()),
        (hs.float32, 2, {"add.v2.f32", "v2.f32"}),
        (hs.float32, None, {"add.f32", "b32"}),
        (hs.float64, 2, {"add.f64", "v4.f32"}),
        (hs.int32, 4, {"add.u32", "min.s32", "max.s32", "v4.f32"}),
        (hs.uint64, None, {"add.u64", "min.u64", "max.u64", "v2.f32"}),
        (hs.int8, 4, {"b32"}),
    ],
)
def test_multicast_gives_the_same_with_multimem_and_without(dtype, width, instructions):
    numbers = np.random.default_rng(0).standard_normal((3, 32)) * 50
    xs = list((np.abs(numbers) if dtype is hs.uint64 else numbers).astype(dtype.numpy))
    parts = np.stack([x[width : 2 * width] if width else x[:1] for x in xs])
    wide = parts.astype(dtype.computed.numpy)
    expected = np.stack([wide[0] + wide[1] + wide[2], wide.min(0), wide.max(0)]).astype(dtype.numpy)
    for multicast in False, True:
        outs, stored = ([np.zeros((3, 16), dtype.numpy) for _ in xs] for _ in range(2))
        x, target = (hs.ParallelArray(a, multicast=multicast, between_barriers=True) for a in (xs, stored))
        kernel = hs.kernel(folds, debug=dtype.itemsize > 2)
        kernel(x, outs, target, width, grid=1, block=1)
        np.testing.assert_array_equal(np.stack(outs)[..., : width or 1], np.stack([expected] * 3))
        np.testing.assert_array_equal(np.stack(stored)[..., : width or 1], np.stack([parts] * 3))
    lowered = kernel.lower(x, outs, target, width, grid=1, block=1)
    assert set(re.findall(r"multimem\.\w+\.relaxed\.sys\.global\.(\S+)", lowered.ptx)) == instructions
    assert lowered.registers


def test_bools_fold_over_the_world_but_not_through_multicast():
    def vote(x, through_multicast):
        x[1] = x.multicast.max(0) if through_multicast else hs.world.max(x[0])

    xs = [np.array([rank == 1, False]) for rank in range(3)]
    launch(vote, "sim", hs.ParallelArray(xs), False)
    assert [x[1] for x in xs] == [True] * 3
    with pytest.raises(hs.DefinitionError, match="x has type bool; a fold over the ranks takes numbers"):
        launch(vote, "sim", hs.ParallelArray(xs), True)


def test_ranks_may_differ_in_sizes_scalars_and_constants(capsys):
    def scale(x, y, factor, name):
        hs.world.sync()
        for i in range(len(y)):
            y[i] = x.peer(1 - x.rank)[i] * factor
        hs.world.sync()
        print(name, x.rank, x.has_multicast)

    xs, ys = integers(2, 4), [np.zeros(4, np.float32), np.zeros(3, np.float64)[1:]]
    hs.kernel(scale)(x=hs.ParallelArray(xs), y=ys, factor=[2.0, 3.0], name=["a", "b"], grid=1, block=1)
    assert [y.tolist() for y in ys] == [(xs[1] * 2).tolist(), (xs[0][:2] * 3).tolist()]
    assert capsys.readouterr().out == "a 0 False\nb 1 False\n"


def test_specs_lower_a_kernel_for_any_number_of_ranks():
    spec = hs.Spec((2**20,), hs.bfloat16)
    lowered = kernel_all_reduce.one_shot.lower(hs.ParallelArray([spec] * 8), spec, grid=64, block=256)
    assert lowered.ptx.count("ld.global.v4") % 8 == 0 < lowered.ptx.count("ld.global.v4")
    assert lowered.spill_bytes == 0


def no_parallel_array(x, y):
    hs.world.sync()


def no_such_rank(x, y):
    x.peer(2)[0] = 1


def rank_of_a_float(x, y):
    hs.world.wait(y[0])


def negative_flag(x, y):
    hs.world.signal(0, flag=-1)


def of_a_warp(x, y):
    hs.world.of(hs.warp).sync()


def load_from_all(x, y):
    y[0] = x.multicast[0]


def peer_of_a_plain_array(x, y):
    y.peer(0)[0] = 1


def broadcast_from_no_rank(x, y):
    y[0] = hs.world.broadcast(x[0], 2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (no_parallel_array, "hs.world needs an hs.ParallelArray among the kernel's arguments"),
        (no_such_rank, "There is no rank 2; the ranks are 0 to 1"),
        (rank_of_a_float, "The rank is a run-time float32; expected an integer"),
        (negative_flag, "The flag is -1"),
        (of_a_warp, "hs.world.of got hs.warp; expected hs.block, hs.cluster or hs.grid"),
        (load_from_all, "A load from x.multicast must say how to fold the ranks"),
        (peer_of_a_plain_array, "no attribute 'peer'. Only an argument that is an hs.ParallelArray has"),
        (broadcast_from_no_rank, "There is no rank 2; the ranks are 0 to 1"),
    ],
)
def test_misuse_is_refused_on_its_line(function, message):
    xs = integers(2, 4)
    x, y = (xs[0], xs[1]) if function is no_parallel_array else (hs.ParallelArray(xs), like(xs))
    with pytest.raises(hs.DefinitionError, match=re.escape(message)) as caught:
        hs.kernel(function, device="sim")(x, y, grid=1, block=1)
    assert caught.value.location.line == function.__code__.co_firstlineno + 1
