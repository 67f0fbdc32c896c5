"""Races, bounds, alignment and unwritten reads of ordinary loads and stores, and what they cost."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from hopsack.ir.dtypes import float16, int32
from hopsack.ir.errors import LaunchError, SimulationError
from hopsack.ir.index import index
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import BLOCK, CLUSTER_RANK, LANE, THREAD, call, constant, pick
from hopsack.ir.launch import Array, ProgramSpec
from hopsack.runtime.simulator import simulate
from tests.support.kernels import run_kernel
from tests.support.simulated import cluster_barrier, ints, passes, pointer, reported, run


def exchange(block, partner, synchronise):
    b = KernelBuilder("exchange", block=block)
    tile = b.shared("tile", int32, block)
    b.store(tile, THREAD, THREAD)
    synchronise(b)
    b.store(pointer(b, "y"), THREAD, b.load(tile, THREAD ^ partner))
    return b


def warp_barrier(b):
    b.add(st.WarpBarrier())


def test_lanes_of_one_warp_race_and_both_lines_are_named():
    b = exchange(32, 1, lambda b: None)
    store, load = b.finish(1).body[:2]
    error = reported(b, r"Race on shared tile\[1\]: this read by thread 0, and the write by", y=ints(32))
    assert f"Store tile at {store.location} (thread 1 of block 0)" in str(error)
    assert error.location == load.location


def test_a_warp_barrier_orders_its_own_warp_only():
    y = ints(64)
    passes(exchange(64, 1, warp_barrier), y=y)
    np.testing.assert_array_equal(y, np.arange(64) ^ 1)
    reported(exchange(64, 32, warp_barrier), r"Race on shared tile\[32\]", y=y)
    passes(exchange(64, 32, KernelBuilder.barrier), y=y)


def test_a_write_races_with_every_earlier_reader_not_just_the_last():
    def build(synchronise):
        b = KernelBuilder("readers", block=64)
        tile = b.shared("tile", int32, 64)
        b.store(tile, THREAD, 1)
        b.barrier()
        b.load(tile, 0, mask=THREAD.equals(40))
        b.load(tile, 0, mask=THREAD < 32)
        synchronise(b)
        b.store(tile, 0, 2, mask=THREAD.equals(0))
        return b

    reported(build(warp_barrier), r"this write by thread 0, and the read by Load tile.*thread 40")
    passes(build(KernelBuilder.barrier))


def random_program(random):
    """A kernel of scattered accesses and barriers, and whether comparing every pair finds a race."""
    b = KernelBuilder("scattered", block=64)
    tile = b.shared("tile", int32, 8)
    b.store(tile, THREAD, 0, mask=THREAD < 8)
    b.barrier()
    history, racy = [], False  # each access with the threads that are ordered after it
    for _ in range(12):
        kind = random.choice(["read", "write", "warp", "block"], p=[0.6, 0.08, 0.24, 0.08])
        if kind == "block":
            b.barrier()
            history.clear()
        elif kind == "warp":
            warp_barrier(b)
            history = [(*access, set(range(t // 32 * 32, t // 32 * 32 + 32))) for *access, (t, *_) in history]
        else:
            threads = random.choice([0, 1, 2, 3, 33], 2, replace=False).tolist()
            vector = int(random.choice([1, 2]))
            firsts = (random.integers(0, 8 // vector, 2) * vector).tolist()
            offset = call("where", THREAD.equals(threads[0]), *firsts)
            options = {"vector": vector, "mask": THREAD.equals(threads[0]) | THREAD.equals(threads[1])}
            if kind == "read":
                b.load(tile, offset, **options)
            else:
                b.store(tile, offset, constant(int32, *range(vector)), **options)
            for thread, first in zip(threads, firsts, strict=True):
                cells = set(range(first, first + vector))
                racy |= any(
                    "write" in (kind, k) and cells & c and thread not in after for k, c, after in history
                )
                history.append((kind, cells, {thread}))
    return b, racy


def test_races_are_exactly_those_that_comparing_every_pair_finds():
    programs = [random_program(np.random.default_rng(seed)) for seed in range(300)]
    assert 50 < sum(racy for _, racy in programs) < 250
    for b, racy in programs:
        with pytest.raises(SimulationError, match="Race on shared tile") if racy else nullcontext():
            run(b)


def test_two_threads_writing_one_place_in_one_statement_race():
    b = KernelBuilder("replicas", block=32)
    b.store(pointer(b, "y"), THREAD // 2, 1)
    reported(b, r"Race on y at offset 0: this write by thread 0, and the write by .*thread 1", y=ints(16))


def test_neighbouring_narrow_elements_do_not_race():
    b = KernelBuilder("narrow", block=32)
    tile, y = b.shared("tile", float16, 32), np.zeros(32, np.float16)
    b.store(tile, THREAD, THREAD.astype(float16))
    b.store(pointer(b, "y", float16), THREAD, b.load(tile, THREAD))
    passes(b, y=y)
    np.testing.assert_array_equal(y, np.arange(32))


def test_overlapping_buffers_race_unless_a_barrier_parts_their_lives():
    def build(synchronise):
        b = KernelBuilder("overlap", block=32)
        early, late = b.shared("early", int32, 32), b.shared("late", float16, 64, start=0)
        b.store(early, THREAD, 1)
        synchronise(b)
        b.store(late, THREAD, 1.0)
        return b

    reported(build(lambda b: None), r"Race on shared early\[0\] and late\[1\]")
    passes(build(KernelBuilder.barrier))


@pytest.mark.parametrize(
    ("shift", "message"), [(32, "this write.*the read by Load y"), (-32, "this read.*the write by Store y")]
)
def test_blocks_race_on_global_memory(shift, message):
    b = KernelBuilder("neighbours", block=32)
    y, at = pointer(b, "y"), BLOCK * 32 + THREAD
    b.store(y, at, b.load(y, at + shift, mask=(at + shift >= 0) & (at + shift < 64)))
    reported(b, f"Race on y at offset \\d+: {message}.*of block 0", grid=2, y=ints(64))


def test_an_update_in_place_is_no_race():
    b, y = KernelBuilder("double", block=32), np.arange(64, dtype=np.int32)
    at = BLOCK * 32 + THREAD
    b.store(pointer(b, "y"), at, b.load(pointer(b, "y"), at) * 2)
    run(b, grid=2, y=y)
    np.testing.assert_array_equal(y, 2 * np.arange(64))


def peers(before, between, after, rank=CLUSTER_RANK ^ 1):
    b = KernelBuilder("peers", block=32, cluster=2)
    tile = b.shared("tile", int32, 32)
    before(b)
    b.store(tile, THREAD, CLUSTER_RANK, rank=rank)
    between(b)
    b.store(pointer(b, "y"), BLOCK * 32 + THREAD, b.load(tile, THREAD, rank=rank))
    after(b)
    return b


def test_peer_memory_needs_a_started_and_living_owner():
    def nothing(b):
        pass

    y = ints(2, 32)
    passes(peers(cluster_barrier, cluster_barrier, cluster_barrier), y=y)
    np.testing.assert_array_equal(y[:, 0], [0, 1])
    reported(
        peers(nothing, cluster_barrier, cluster_barrier), r"tile of block \d, which may not have started", y=y
    )
    reported(
        peers(cluster_barrier, cluster_barrier, nothing), "has exited|may have exited before Load tile", y=y
    )
    reported(peers(cluster_barrier, nothing, nothing, CLUSTER_RANK + 2), r"rank \d, in a cluster of 2", y=y)


def test_a_relaxed_cluster_barrier_does_not_hand_over_writes():
    def build(relaxed):
        b = KernelBuilder("handover", block=32, cluster=2)
        tile = b.shared("tile", int32, 32)
        b.store(tile, THREAD, 1)
        cluster_barrier(b, relaxed=relaxed)
        b.load(tile, THREAD, rank=CLUSTER_RANK ^ 1)
        cluster_barrier(b)
        return b

    passes(build(False))
    reported(build(True), r"Race on shared tile\[0\] of rank \d.*nothing releases it")


def test_a_load_from_a_peer_can_outlast_a_relaxed_barrier():
    def build(*between):
        b = KernelBuilder("late", block=32, cluster=2)
        tile = b.shared("tile", int32, 32)
        b.store(tile, THREAD, 1)
        cluster_barrier(b)
        b.load(tile, THREAD, rank=CLUSTER_RANK ^ 1)
        for statement in between:
            b.add(statement)
        cluster_barrier(b, relaxed=True)
        return b

    passes(build(st.Fence("peer_loads")))
    reported(build(), "Loads from another block by threads 0.* may outlast this signal")


def test_unwritten_shared_memory_is_reported():
    b = KernelBuilder("fresh", block=32)
    tile = b.shared("tile", int32, 32)
    b.store(tile, THREAD, 1, mask=THREAD < 31)
    b.load(tile, THREAD)
    reported(b, r"Read of shared tile\[31\], which was never written")


def test_a_temporary_carries_what_was_written_to_the_next_kernel_and_nothing_else():
    def program(skipped):
        first, second = KernelBuilder("first", block=32), KernelBuilder("second", block=32)
        first.store(pointer(first, "t"), THREAD, THREAD, mask=THREAD + skipped < 32)
        second.store(pointer(second, "y"), THREAD, second.load(pointer(second, "t"), THREAD ^ 31))
        kernels = first.finish(1), second.finish(1)
        y, t = Array("y", int32, (index(32),)), Array("t", int32, (index(4), index(7)), (index(8), index(1)))
        return st.Module(ProgramSpec((), (y,), tuple(k.launch for k in kernels), (t,)), kernels)

    y = ints(32)
    simulate(program(0), {"y": y})
    np.testing.assert_array_equal(y, np.arange(32)[::-1])
    with pytest.raises(
        SimulationError, match=r"Kernel second: Read of t at offset 31, which was never written"
    ):
        simulate(program(1), {"y": y})


def loading(offset, **options):
    b = KernelBuilder("copy", block=4)
    b.store(pointer(b, "y"), THREAD, pick(b.load(pointer(b, "x"), offset, **options), [0]))
    return b


def test_negative_strides_are_followed():
    y = ints(4)
    run(loading(THREAD * -2), x=np.arange(8, dtype=np.int32)[::-2], y=y)
    np.testing.assert_array_equal(y, [7, 5, 3, 1])


@pytest.mark.parametrize(
    ("offset", "x", "message"),
    [
        (THREAD + 1, ints(4), "Out-of-bounds read of x at offset 4"),
        (THREAD - 1, ints(4), "Out-of-bounds read of x at offset -1"),
        (THREAD, ints(2, 8)[:, :3], r"read of x at offset 3: .* shape \(2, 3\) and strides \(8, 1\)"),
        (THREAD, ints(0), "Out-of-bounds read of x"),
    ],
)
def test_reads_outside_an_array_or_in_its_gaps_are_reported(offset, x, message):
    reported(loading(offset), message, x=x, y=ints(4))


def test_bad_writes_are_reported_and_change_nothing():
    whole = ints(8)
    reported(loading(THREAD), "Out-of-bounds write of y at offset 1", x=ints(4) + 1, y=whole[::2])
    assert not whole.any()
    whole.flags.writeable = False
    reported(loading(THREAD), "Write to y, which is read-only", x=ints(4), y=whole)


def test_masked_off_offsets_may_be_garbage():
    y = ints(4)
    run(loading(THREAD * 2**30, mask=THREAD < 1), x=ints(1) + 7, y=y)
    np.testing.assert_array_equal(y, [7, 0, 0, 0])


def test_vector_accesses_must_be_aligned():
    reported(
        loading(THREAD * 4, vector=4),
        "Misaligned access to x at offset 0.*4 bytes past",
        x=ints(20)[1:],
        y=ints(4),
    )
    b = KernelBuilder("shared", block=1)
    b.store(b.shared("tile", int32, 8), 1, constant(int32, 1, 2), vector=2)
    reported(b, "Misaligned access to shared tile at offset 1: it is 8 bytes wide")


def test_a_shared_access_may_not_stray_into_the_next_buffer():
    b = KernelBuilder("stray", block=32)
    tile, _ = b.shared("tile", int32, 32), b.shared("next", int32, 32)
    b.store(tile, THREAD + 1, 1)
    reported(b, r"Out-of-bounds access to shared tile\[32\], which has 32 elements")


def test_undefined_register_elements_are_tracked_for_each_thread():
    def build(element):
        b = KernelBuilder("undefined", block=32)
        pair = b.declare("pair", int32, 2)
        b.assign(pair, 1, (0,))
        with b.when(THREAD < 5):
            b.assign(pair, 2, (1,))
            b.let(pair)
        b.let(pick(pair, [element]))
        return b

    passes(build(0))
    reported(build(1), r"register pair\[1\], which is undefined in thread 5")


@pytest.mark.parametrize(
    ("stride", "vector", "conflicts"),
    [(1, 1, 0), (0, 1, 0), (2, 1, 1), (32, 1, 31), (33, 1, 0), (4, 4, 0), (32, 4, 28), (4, 2, 2)],
)
def test_bank_conflicts_are_the_extra_wavefronts_of_each_warp(stride, vector, conflicts):
    b = KernelBuilder("banks", block=64)
    tile = b.shared("tile", int32, 2048)
    with b.loop("i", 2048, start=THREAD, step=64) as i:
        b.store(tile, i, 0)
    b.barrier()
    b.load(tile, LANE * stride, vector=vector)
    assert list(run(b).bank_conflicts.values()) == [0, 2 * conflicts]


@pytest.mark.parametrize(("pitch", "conflicts"), [(64, 7), (32, 3), (72, 0)])
def test_matrix_conflicts_count_for_each_matrix(pitch, conflicts):
    b = KernelBuilder("matrices", block=32)
    tile = b.shared("tile", float16, 32 * pitch)
    b.add(st.Stmatrix(tile, LANE * pitch, constant(float16, *range(8))))
    b.add(st.Ldmatrix(b.register("two", float16, 4), tile, LANE * pitch))
    assert list(run(b).bank_conflicts.values()) == [4 * conflicts, 2 * conflicts]


@pytest.mark.parametrize(
    ("offset", "sectors"), [(THREAD, 8), (THREAD + 1, 10), (THREAD * 8, 64), (THREAD * 0, 2)]
)
def test_sectors_are_counted_for_each_warp(offset, sectors):
    b = KernelBuilder("sectors", block=64)
    b.load(pointer(b, "x"), offset)
    assert run(b, x=ints(512)).sectors == {f"Load x at {b.finish(1).body[0].location}": sectors}


def test_bad_launches_and_options_are_refused():
    reported(KernelBuilder("k", block=1025), "1025 threads a block; it needs 1 to 1024")
    reported(
        KernelBuilder("k", block=32, cluster=2), "3 blocks; it needs a multiple of its cluster of 2", grid=3
    )
    b = KernelBuilder("k", block=32)
    b.shared("huge", int32, 60_000)
    reported(b, "240000 bytes of shared memory; it may have at most 232448")
    kernel = b.finish(1)
    with pytest.raises(SimulationError, match="Shared huge ends past the launch's 16 bytes"):
        run_kernel(replace(kernel, launch=replace(kernel.launch, shared_bytes=16)), "sim")
    module = st.Module(ProgramSpec((), (Array("y", int32, ()),), ()), ())
    for options, message in [
        ({"landing": "soon"}, "landing is 'soon'"),
        ({"multiprocessors": 0}, "at least 1"),
        ({}, "no value for y"),
    ]:
        with pytest.raises(LaunchError, match=message):
            simulate(module, {}, **options)
