"""What the simulator reports of several ranks, and that it misses none of their fences and flags."""

import re
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

import hopsack as hs
from hopsack.ir.kernel import statements as st
from hopsack.ir.peers import FINGERPRINT
from hopsack.runtime import simulator
from tests.support import parallel
from tests.support.parallel import integers, like


def run(function, *more, ranks=2, grid=1, block=32, debug=False, **options):
    xs = integers(ranks, 64)
    hs.kernel(function, debug=debug)(hs.ParallelArray(xs, **options), *more, grid=grid, block=block)
    return xs


def reported(message, function, *more, error=hs.SimulationError, **options):
    with pytest.raises(error, match=re.escape(message).replace(r"\.\.\.", "(?s:.*)")) as caught:
        run(function, *more, **options)
    return caught.value


def exchange(x, between):
    """Each thread reads from the next rank what a thread of the other block has written."""
    hs.world.sync()
    x[hs.grid.rank] = 1
    if between == "grid":
        hs.grid.sync()
    elif between == "blocks":
        hs.world.of(hs.block).sync()
    else:
        hs.world.sync()
    assert x.peer((x.rank + 1) % x.world_size)[63 - hs.grid.rank] == 1 or between != "world"
    hs.world.sync()


@pytest.mark.parametrize("between", ["grid", "blocks"])
def test_a_barrier_that_is_too_narrow_is_a_race(between):
    run(exchange, "world", grid=2)
    reported(
        "Race on x of rank ...of block ... of rank ...its scope is too narrow", exchange, between, grid=2
    )


def test_two_ranks_that_store_to_one_place_race():
    def store(x):
        hs.world.sync()
        x.multicast[hs.block.rank] = 1
        hs.world.sync()

    for multicast in False, True:
        reported("Race on x of rank 0 at offset 0: this write", store, multicast=multicast)


def test_two_views_of_one_buffer_race_only_where_they_overlap():
    def push(x, y):
        hs.world.sync()
        y.peer(1 - x.rank)[hs.block.rank] = x[hs.block.rank]
        hs.world.sync()

    def launch(first):
        xs = integers(2, 64)
        views = (hs.ParallelArray([x[part] for x in xs]) for part in (slice(32), slice(first, None)))
        hs.kernel(push)(*views, grid=1, block=32)
        return xs

    ours, theirs = launch(32)
    np.testing.assert_array_equal(ours[32:], theirs[:32])
    with pytest.raises(hs.SimulationError, match=r"Race on x of rank \d at offset 31, which is also y of"):
        launch(31)


def test_an_atomic_on_a_plain_array_is_too_narrow_for_a_peer():
    def add(x, own):
        hs.world.sync()
        own.atomic_add(0, 1)
        if x.rank == 1:
            x.peer(0).atomic_add(0, 1)
        hs.world.sync()

    xs = like(integers(2, 4))
    hs.kernel(add)(hs.ParallelArray(xs), hs.ParallelArray(xs), grid=1, block=4)
    assert [x[0] for x in xs] == [8, 4]
    with pytest.raises(hs.SimulationError, match=r"Race on x of rank 0 .*atomic\.gpu .*scope is too narrow"):
        hs.kernel(add)(hs.ParallelArray(xs), xs, grid=1, block=4)


def visit(x, before, after):
    if before:
        hs.world.sync()
    if x.rank == 1:
        x.peer(0)[hs.block.rank] = 5
    if after:
        hs.world.sync()


def test_a_visit_to_a_peer_needs_an_edge_on_each_side_unless_barriers_surround_the_launch():
    reported("Access to x of rank 0, which may not have started", visit, False, True)
    message = "Rank 0 may have ended this launch...Store x at ...(thread 31 of block 0 of rank 1)"
    assert reported(message, visit, True, False).location.line == visit.__code__.co_firstlineno + 4
    assert (run(visit, False, False, between_barriers=True)[0][:32] == 5).all()


def test_an_edge_through_a_third_rank_orders_too():
    def relay(x):
        if x.rank == 0:
            x[hs.block.rank] = 7
        else:
            hs.world.wait(x.rank - 1)
        if x.rank == 2:
            x[hs.block.rank] = x.peer(0)[31 - hs.block.rank]
        hs.world.signal((x.rank + 1) % 3)
        if x.rank == 0:
            hs.world.wait(2)

    assert (run(relay, ranks=3)[2][:32] == 7).all()


def test_an_edge_through_a_peer_orders_two_blocks_of_one_rank():
    def relay(x):
        blocks = hs.world.of(hs.block)
        if x.rank == 0 and hs.block.index == 1:
            x[hs.block.rank] = 7
            blocks.signal(1)
        elif x.rank == 0:
            blocks.wait(1)
            x[32 + hs.block.rank] = x[31 - hs.block.rank]
        elif hs.block.index == 0:
            blocks.wait(0)
            blocks.signal(0)

    for cluster in 1, 2:
        xs = like(integers(2, 64))
        hs.kernel(relay)(hs.ParallelArray(xs), grid=2, block=32, cluster=cluster)
        assert (xs[0] == 7).all()


def one_stays_away(x):
    if x.rank != 2:
        hs.world.sync()


def all_wait_first(x):
    hs.world.wait(1 - x.rank, flag=3)
    hs.world.signal(1 - x.rank, flag=3)


def three_signals(x):
    for _ in range(3):
        hs.world.signal(1 - x.rank)


def test_a_deadlock_names_who_waits_for_whom():
    message = "Deadlock:...of rank 0) waits for rank 2 to signal on the barrier of block 0...rank 2 has ended"
    reported(message, one_stays_away, ranks=3, grid=2)
    reported("rank 0) waits for rank 1 to signal on flag 3...rank 1) waits for rank 0", all_wait_first)
    reported("waits for rank 1 to take the last signal on flag 0", three_signals)


def test_ranks_that_make_different_calls_are_reported():
    def differ(x, folds):
        if x.rank == 0:
            x[0] = hs.world.max(x[0])
        elif folds:
            x[0] = hs.world.max(x.rank)
        else:
            hs.world.sync()

    for folds, other in (False, "a sync"), (True, "a fold or broadcast of int32"):
        error = str(reported("The ranks make different calls of hs.world", differ, folds, block=1))
        assert "part of a fold or broadcast of float32" in error and f"part of {other}" in error


def test_under_debug_a_wait_times_out_and_names_the_missing_rank():
    options = {"error": hs.LaunchError, "debug": True}
    message = "Rank 0 timed out after 10 s: rank 2 did not signal at the barrier of block 0."
    error = reported(message, one_stays_away, ranks=3, **options)
    assert error.location.line == one_stays_away.__code__.co_firstlineno + 2
    reported("rank 1 did not signal on flag 3", all_wait_first, **options)
    reported("rank 1 did not take the last signal on flag 0", three_signals, **options)


@pytest.mark.parametrize("name", ["blocks", "ring"])
def test_under_debug_ranks_compare_their_shards(monkeypatch, name):
    """The shards of a list are alike, so the last rank is given another fingerprint."""
    real = simulator.simulate_ranks

    def differing(ranks, arrays):
        values = ranks[-1].values | {FINGERPRINT.name: ranks[-1].values[FINGERPRINT.name] ^ 1}
        real([*ranks[:-1], replace(ranks[-1], values=values)], arrays)

    monkeypatch.setattr(simulator, "simulate_ranks", differing)
    with pytest.raises(hs.LaunchError, match="The shards of rank 0 and rank 1 differ in shape, type"):
        parallel.simulate_sum(name, 2, debug=True)


def test_a_rank_under_debug_accepts_the_signals_of_one_without(monkeypatch):
    real, calls = simulator.simulate_ranks, []
    monkeypatch.setattr(simulator, "simulate_ranks", lambda *call: calls.append(call))
    run(visit, True, True, debug=True)
    xs = run(visit, True, True)
    (checked, _), (plain, arrays) = calls
    real([replace(plain[0], module=checked[0].module), plain[1]], arrays)
    assert (xs[0][:32] == 5).all()


def test_a_second_signal_waits_until_the_first_is_taken():
    def twice(x):
        for i in range(2):
            if x.rank == 0:
                x[i] = 5 + i
                hs.world.signal(1)
            else:
                hs.world.wait(0)
                x[i] = x.peer(0)[i]
        hs.world.sync()

    assert run(twice, block=1)[1][:2].tolist() == [5, 6]


def test_a_signal_that_is_left_over_would_mislead_the_next_launch():
    def signal(x):
        if x.rank == 0:
            hs.world.signal(1, flag=4)

    reported("Rank 1 never waits for RankSignal at ...on flag 4", signal)


@pytest.mark.parametrize("signallers", [True, False])
def test_blocks_that_share_a_flag_race(signallers):
    def share(x):
        blocks = hs.world.of(hs.block)
        hs.grid.sync()
        for _ in range(1 if (x.rank == 0) == signallers else 2 * (hs.block.index == 0)):
            if x.rank == 0:
                blocks.signal(1)
            else:
                blocks.wait(0)

    reported("Race on flag 0 from rank 0 to rank 1", share, grid=2)


@pytest.mark.parametrize("debug", [False, True])
def test_a_run_time_rank_or_flag_out_of_range(debug):
    def stray(x, what, n):
        if what == "store":
            x.peer(n)[0] = 1
        elif what == "wait":
            hs.world.wait(n)
        else:
            hs.world.signal(0, flag=n)

    options = {"debug": debug, "error": hs.LaunchError if debug else hs.SimulationError, "block": 1}
    reported("rank 2; the ranks are 0 to 1", stray, "store", np.int32(2), **options)
    reported("rank -1; the ranks are 0 to 1", stray, "wait", np.int32(-1), **options)
    reported("flag 560; ...the signal pad has 560", stray, "signal", np.int32(560), **options)


def test_a_broadcast_from_a_run_time_rank_that_does_not_exist_is_reported():
    def take(x, rank):
        x[0] = hs.world.broadcast(x.rank + 5, rank)

    assert [x[0] for x in run(take, [np.int32(1), np.int32(0)], block=1)] == [6, 5]
    reported("scratch", take, np.int32(2), block=1)


def test_a_multicast_store_and_a_plain_load_need_a_fence_even_in_one_thread():
    def read_back(x):
        x.multicast[x.rank] = 1
        hs.block.sync()
        x[2] = x[x.rank]

    run(read_back, block=1, between_barriers=True)
    reported("Missing alias fence on x of rank 0", read_back, block=1, between_barriers=True, multicast=True)


def test_a_signal_is_an_alias_fence_for_every_thread_of_its_group():
    def read_back(x):
        if x.rank == 0:
            x.multicast[hs.block.rank] = 1
            hs.world.signal(1)
            x[32 + hs.block.rank] = x[31 - hs.block.rank]
        else:
            hs.world.wait(0)

    assert (run(read_back, between_barriers=True, multicast=True)[0] == 1).all()


def test_a_rank_whose_own_kernel_has_no_multimem_still_fences_for_its_peer():
    def gather(x, rank):
        x[hs.block.rank] = 1
        if rank == 0:
            hs.world.wait(1)
            x[32 + hs.block.rank] = x.multicast.sum(hs.block.rank)
        else:
            hs.world.signal(0)

    assert (run(gather, [0, 1], between_barriers=True, multicast=True)[0][32:] == 2).all()


def test_a_failed_assertion_and_a_nan_are_reported():
    def fail(x):
        assert x.rank != 1, "no"
        hs.world.sync()

    def divide(x):
        x[0] = x.rank / 0.0

    reported("Assertion failed: no...thread 0 of block 0 of rank 1", fail, error=hs.LaunchError)
    reported("NaN or infinity: x[0] is nan", divide, error=hs.LaunchError, debug="nan", block=1)


def test_blocks_that_wait_must_all_be_resident():
    def wait(x):
        hs.world.of(hs.block).sync()

    reported("all 265 blocks must be resident", wait, error=hs.LaunchError, grid=265, block=1024)


def survivors(monkeypatch, name, kind, change):
    """Replaces each statement of a kind by `change` of it. Lists those that go unnoticed."""
    real, found = simulator.simulate_ranks, []
    monkeypatch.setattr(simulator, "simulate_ranks", lambda *call: found.append(call) or real(*call))
    parallel.simulate_sum(name, 3, multicast=name in ("two shots", "gathered"))  # the others need no fence
    ((ranks, arrays),) = found
    (kernel,) = ranks[0].module.kernels
    statements, unnoticed = [s for s in st.walk(kernel.body) if isinstance(s, kind)], []
    for which, statement in enumerate(statements):
        numbers = count()
        body = st.rewrite(
            kernel.body,
            lambda s, which=which, numbers=numbers: (
                change(s) if isinstance(s, kind) and next(numbers) == which else (s,)
            ),
        )
        mutants = [replace(x, module=replace(x.module, kernels=(replace(kernel, body=body),))) for x in ranks]
        try:
            real(mutants, arrays)
        except hs.SimulationError:
            continue
        unnoticed.append(type(statement).__name__)
    assert statements
    return unnoticed


BARRIERS = st.Barrier, st.ClusterArrive, st.ClusterWait, st.GridBarrier


@pytest.mark.parametrize("name", parallel.SUMS)
def test_no_flag_fence_or_barrier_can_be_removed(monkeypatch, name):
    # Every wait has an alias fence. Rank 0 needs it, but the other ranks have just passed their signal's.
    kept = ["Fence"] if name == "gathered" else []
    assert survivors(monkeypatch, name, (st.Flag, st.Fence, *BARRIERS), lambda _: ()) == kept


@pytest.mark.parametrize("name", ["blocks", "ring", "gathered"])
@pytest.mark.parametrize("change", [{"relaxed": True}, {"scope": "gpu"}], ids=str)
def test_no_flag_can_be_relaxed_or_narrowed(monkeypatch, name, change):
    assert survivors(monkeypatch, name, st.Flag, lambda s: (replace(s, **change),)) == []


@pytest.mark.parametrize("name", ["blocks", "ring"])
@pytest.mark.parametrize("field", ["rank", "number"])
def test_no_flag_can_be_taken_for_another(monkeypatch, name, field):
    assert (
        survivors(monkeypatch, name, st.Flag, lambda s: (replace(s, **{field: getattr(s, field) * 0}),)) == []
    )


def test_no_atomic_can_be_narrowed(monkeypatch):
    assert survivors(monkeypatch, "atomics", st.Atomic, lambda s: (replace(s, scope="gpu"),)) == []
