"""Barriers, mbarriers and divergence: patterns that are right on hardware pass, and the rest are reported."""

import numpy as np
import pytest

from hopsack.ir.dtypes import int32
from hopsack.ir.errors import SimulationError
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import CLUSTER_RANK, LANE, THREAD, WARP_INDEX, as_value
from tests.support.simulated import cluster_barrier, ints, mbarriers, passes, pointer, reported, run


def wait(b, barrier, parity, **options):
    b.add(st.MbarrierWait(barrier, as_value(parity), **options))


def test_loops_diverge_and_int32_wraps():
    b, y = KernelBuilder("diverge", block=40), ints(40)
    total = b.declare("total", int32, initial=2**31 - 1)
    with b.loop("i", THREAD) as i, b.when(i % 2 < 1):
        b.assign(total, total + i)
    b.barrier()
    b.store(pointer(b, "y"), THREAD, total)
    passes(b, y=y)
    np.testing.assert_array_equal(
        y, np.array([2**31 - 1 + sum(range(0, t, 2)) for t in range(40)]).astype(np.int32)
    )


def test_a_loop_must_advance():
    b = KernelBuilder("stuck", block=32)
    with b.loop("i", 4, step=THREAD):
        pass
    reported(b, "Loop i has a step of 0; it must be positive")


def test_a_chain_of_thousands_of_values_is_evaluated():
    b, y, value = KernelBuilder("deep", block=32), ints(32), THREAD
    for _ in range(3000):
        value = value + 1
    b.store(pointer(b, "y"), THREAD, value)
    passes(b, y=y)
    np.testing.assert_array_equal(y, np.arange(32) + 3000)


@pytest.mark.parametrize("waiters", [1, 32, 128], ids=["a lane", "a warp", "a warpgroup"])
def test_threads_may_wait_for_what_others_do_later_in_the_same_code(waiters):
    b, y = KernelBuilder("overtake", block=256), ints(256)
    (ready,) = mbarriers(b, ready=1)
    tile, seen = b.shared("tile", int32, 1), b.declare("seen", int32, initial=THREAD)
    with b.when((THREAD // waiters).equals(0)):
        wait(b, ready, 0)
        b.assign(seen, b.load(tile, 0))
    with b.when(THREAD.equals(waiters)):
        b.store(tile, 0, -1)
        b.add(st.MbarrierArrive(ready))
    b.add(st.WgmmaFence())  # needs the warpgroup together again
    b.store(pointer(b, "y"), THREAD, b.shuffle(seen, "bfly", 1))
    passes(b, y=y)
    np.testing.assert_array_equal(
        y, np.where(np.arange(256) < waiters, -1, np.arange(256))[np.arange(256) ^ 1]
    )


def test_warpgroups_take_turns_on_barriers_of_their_own():
    b, y = KernelBuilder("pingpong", block=256), ints(6)
    turns, count = b.mbarriers("turn", 2), b.shared("count", int32, 1)
    with b.when(THREAD < 2):
        b.add(st.MbarrierInit(st.Mbarrier(turns, THREAD), 1))
    b.store(count, 0, 0, mask=THREAD.equals(0))
    b.barrier()
    group = WARP_INDEX // 4
    with b.loop("i", 6, start=group, step=2) as i:
        wait(b, st.Mbarrier(turns, group), (i // 2 + group + 1) & 1)
        seen = b.load(count, 0)
        b.barrier(group + 1, 128)
        with b.when((THREAD % 128).equals(0)):
            b.store(count, 0, seen + 1)
            b.store(pointer(b, "y"), i, seen)
            b.add(st.MbarrierArrive(st.Mbarrier(turns, group ^ 1)))
    passes(b, y=y)
    np.testing.assert_array_equal(y, np.arange(6))


@pytest.mark.parametrize("covered", [True, False])
def test_lane_zero_arrives_for_its_warp_after_a_warp_barrier(covered):
    b = KernelBuilder("handoff", block=64)
    (full,), tile = mbarriers(b, full=1), b.shared("tile", int32, 32)
    with b.role("writer", range(1)):
        b.store(tile, LANE, 1)
        if covered:
            b.add(st.WarpBarrier())
        with b.when(LANE.equals(0)):
            b.add(st.MbarrierArrive(full))
    with b.role("reader", range(1, 2)):
        wait(b, full, 0)
        b.load(tile, LANE)
    if covered:
        passes(b)
    else:
        reported(b, r"(?s)Race on shared tile\[1\].*in role writer.*in role reader")


@pytest.mark.parametrize(("release", "acquire"), [(True, True), (True, False), (False, True)])
def test_writes_cross_blocks_only_at_cluster_scope(release, acquire):
    b = KernelBuilder("remote", block=32, cluster=2)
    (full,), tile = mbarriers(b, full=32), b.shared("tile", int32, 32)
    b.add(st.Fence("mbarrier_init"))
    cluster_barrier(b)
    b.store(tile, THREAD, 1, rank=CLUSTER_RANK ^ 1)
    b.add(st.MbarrierArrive(full, rank=CLUSTER_RANK ^ 1, cluster_scope=release))
    wait(b, full, 0, cluster_scope=acquire)
    b.load(tile, THREAD)
    if release and acquire:
        passes(b)
    else:
        reported(b, "Race on shared tile.*nothing releases it to the reader at this scope")


def test_a_waiter_that_nothing_holds_the_phase_for_could_be_lapped():
    b = KernelBuilder("lapped", block=64)
    (empty,) = mbarriers(b, empty=1)
    with b.role("idler", range(1)):
        wait(b, empty, 1)
    with b.role("worker", range(1, 2)), b.when(LANE.equals(0)):
        b.add(st.MbarrierArrive(empty))
    message = (
        r"could be lapped on mbarrier empty\[0\].*threads 0-31 reach MbarrierWait empty .* in role idler"
    )
    with pytest.raises(SimulationError, match=message):
        run(b)


def test_a_waiter_that_skips_a_phase_could_pass_on_a_stale_one():
    b = KernelBuilder("stale", block=64)
    (full,) = mbarriers(b, full=1)
    with b.role("writer", range(1)), b.when(LANE.equals(0)):
        b.add(st.MbarrierArrive(full))
        b.add(st.MbarrierArrive(full))
    with b.role("reader", range(1, 2)):
        wait(b, full, 1)
    message = r"stale phase of mbarrier full\[0\].*wait for phase 1, but can get here before phase 0 ends"
    with pytest.raises(SimulationError, match=message):
        run(b)


def test_a_fresh_mbarrier_lets_parity_one_pass():
    b, y = KernelBuilder("fresh", block=32), ints(32)
    wait(b, *mbarriers(b, empty=1), 1)
    b.store(pointer(b, "y"), THREAD, 1)
    passes(b, y=y)
    assert y.all()


def test_threads_that_exit_need_not_reach_the_cluster_barrier():
    b, y = KernelBuilder("early", block=64, cluster=2), ints(2)
    with b.role("stayer", range(1)):
        cluster_barrier(b)
        b.store(pointer(b, "y"), CLUSTER_RANK, 1, mask=THREAD.equals(0))
    passes(b, y=y)
    assert y.all()


def only(b, condition, statement):
    with b.when(condition):
        b.add(statement)


def unready(b):
    return st.Mbarrier(b.mbarriers("bar", 1), as_value(0))


def unequal_counts(b):
    only(b, THREAD < 32, st.Barrier(as_value(1), 64))
    only(b, THREAD >= 96, st.Barrier(as_value(1), 96))


def competing_warps(b):
    only(b, THREAD < 64, st.Barrier(as_value(1), 64))
    only(b, THREAD >= 64, st.Barrier(as_value(1), 64))


def overlapping_mbarrier(b):
    b.shared("tile", int32, 4, start=0)
    only(
        b,
        THREAD < 1,
        st.MbarrierInit(st.Mbarrier(b.shared("bar", b.mbarriers("x", 1).dtype, 1, start=8), THREAD), 1),
    )


def half_a_warpgroup(b):
    with b.role("half", range(2)):
        b.add(st.WgmmaCommit())


MISUSES = {
    r"only threads 0-15 run a statement that needs their whole warp\b": lambda b: only(
        b, THREAD < 16, st.Barrier(as_value(0), 128)
    ),
    "only threads 0-63 run a statement that needs their whole warpgroup": lambda b: only(
        b, THREAD < 64, st.WgmmaFence()
    ),
    "waits for the rest of their warpgroup: a collective under divergence": half_a_warpgroup,
    "Barrier under divergence: only threads 0, 2, 4, 6, ... of a warp": lambda b: b.barrier(THREAD % 2),
    r"\(threads 0-63 of block 0\) waits for barrier 0, missing 64 of 128 threads": lambda b: only(
        b, THREAD < 64, st.Barrier(as_value(0), 128)
    ),
    "There is no barrier 16": lambda b: b.barrier(16),
    "Over-arrival at barrier 1: it counts 64 threads, but threads 0-127 arrive": lambda b: b.barrier(1, 64),
    "Over-arrival at barrier 1: threads 64-127 could take the place of threads 0-63": competing_warps,
    "Over-arrival at barrier 1: threads 0-127 arrive twice in one use": lambda b: [
        b.add(st.BarrierArrive(as_value(1), 256)) for _ in range(2)
    ],
    "Barrier 1 is given 96 threads here, and 64 by Barrier": unequal_counts,
    "wait at the cluster barrier without having arrived": lambda b: b.add(st.ClusterWait()),
    "arrive twice with no wait between": lambda b: [b.add(st.ClusterArrive()) for _ in range(2)],
    r"Over-arrival on mbarrier bar.*: 128 more in phase 0, which has had 0 of its 4": lambda b: b.add(
        st.MbarrierArrive(*mbarriers(b, bar=4))
    ),
    "2097152 is over the limit of 1048575": lambda b: b.add(st.MbarrierArrive(*mbarriers(b, bar=128), 2**14)),
    "has parity 2; it must be 0 or 1": lambda b: wait(b, *mbarriers(b, bar=1), 2),
    "is given a count of 0": lambda b: mbarriers(b, bar=0),
    r"bar\[0\] of block 0 is not ordered after any MbarrierInit": lambda b: wait(b, unready(b), 1),
    r"bar\[0\] is initialised twice, the second time by thread 1": lambda b: b.add(
        st.MbarrierInit(unready(b), 1)
    ),
    r"Out-of-bounds access to shared bar\[1\]": lambda b: b.add(
        st.MbarrierInit(st.Mbarrier(unready(b).buffer, THREAD), 1)
    ),
    "mbarrier bar overlaps tile": overlapping_mbarrier,
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_reported(message):
    b = KernelBuilder("misuse", block=128)
    MISUSES[message](b)
    reported(b, message)


def test_a_barrier_may_pass_on_the_dependency_wait():
    def build(synchronise):
        b = KernelBuilder("dependent", block=64)
        only(b, THREAD < 32, st.GridDependency("wait"))
        synchronise(b)
        b.load(pointer(b, "x"), THREAD)
        return b

    passes(build(KernelBuilder.barrier), dependent=True, x=ints(64))
    reported(
        build(lambda b: None),
        "Access to x in a dependent launch, before the griddepcontrol wait",
        dependent=True,
        x=ints(64),
    )
