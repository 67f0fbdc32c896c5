"""Each primitive keeps the maths, and does to the kernel what it says."""

import numpy as np
import pytest

import hopsack as hs
from hopsack.codegen.emit import emit_ptx
from hopsack.codegen.lower import lower
from hopsack.ir.kernel import statements as st
from tests.support.scheduled import Case, matmul, matmul_case, row_reduction, run_module, split_k

ADD = Case(lambda x, b: x * 2 + b, "MN N", M=5, N=301)
SUM = Case(lambda x: hs.sum(x, axis=1), "MN", M=5, N=301)


def launches(s):
    return lower(s).module.spec.launches


def statements(s, kind):
    return [x for kernel in lower(s).module.kernels for x in st.walk(kernel.body) if isinstance(x, kind)]


def ptx(s):
    return [emit_ptx(kernel) for kernel in lower(s).module.kernels]


def by_rows(s, width=128):
    rows, columns = s["y"].axes
    outer, inner = s["y"].split(columns, width)
    s["y"].bind(rows, "block").bind(inner, "thread")
    return rows, outer, inner


def test_a_schedule_without_examples_takes_any_size_and_layout(device):
    s = ADD.schedule(examples=False)
    by_rows(s, 256)
    program = hs.compile(s, device=device)
    x, b = ADD.inputs()
    for view, bias in ((x, b), (x[::-1, 1::2], b[:150]), (x.T[:9], b[:5]), (x[:0], b)):
        np.testing.assert_array_equal(program(view, bias), view * 2 + bias)


def test_an_empty_schedule_is_right(device):
    SUM.check(SUM.schedule(), device, N=9)


@pytest.mark.parametrize("factor", [{"factor": 1}, {"factor": 7}, {"factor": 512}, {"parts": 7}], ids=str)
def test_any_split_guards_its_tail(device, factor):
    s = ADD.schedule()
    outer, _ = s["y"].split(s["y"].axes[1], **factor)
    s["y"].bind(outer, "block")
    ADD.check(s, device, M=2, N=45)


@pytest.mark.parametrize("group", [1, 2, 3, 100])
def test_a_fused_and_remapped_axis_visits_every_tile(device, group):
    s = ADD.schedule()
    y = s["y"]
    outer, _ = y.split(y.axes[1], 128)
    tile = y.fuse(y.axes[0], outer)
    y.remap(tile, group=group).bind(tile, "block")
    ADD.check(s, device)


def test_reorder_keeps_the_places_of_other_loops():
    y = ADD.schedule()["y"]
    m, n = y.axes
    outer, inner = y.split(n, 4)
    assert y.reorder(inner, m).loops == (inner, outer, m)


def test_unroll_writes_out_each_iteration(device):
    s = ADD.schedule()
    _, outer, _ = by_rows(s, 32)
    _, four = s["y"].split(outer, 4)
    s.cache_read("x", "register").compute_at("y", four)
    assert len(statements(s, st.Store)) == 1
    s["y"].unroll(four)
    assert len(statements(s, st.Store)) == 4
    ADD.check(s, device)


@pytest.mark.parametrize(("start", "widest"), [(0, 4), (2, 2), (1, 1)])
def test_vectorize_is_as_wide_as_the_alignment_allows(device, start, widest):
    x, b = ADD.inputs(N=304)
    inputs = [x[:, start : start + 299], b[:299]]
    s = hs.Schedule(ADD.fusion, *inputs)
    y = s["y"]
    outer, vector = y.split(y.axes[1], 4)
    y.vectorize(vector).bind(y.split(outer, 32)[1], "thread").bind(y.axes[0], "block")
    assert max(load.vector for load in statements(s, st.Load) if load.buffer.name == "x") == widest
    ADD.check(s, device, inputs)


def test_an_innermost_loop_inside_a_thread_is_vectorized_unasked():
    s = hs.Schedule(ADD.fusion, *ADD.inputs(N=304))
    y = s["y"]
    outer, _ = y.split(y.axes[1], 4)
    y.bind(y.split(outer, 32)[1], "thread").bind(y.axes[0], "block")
    assert max(load.vector for load in statements(s, st.Load) if load.buffer.name == "x") == 4


def test_every_unit_binds_in_one_nest(device):
    s = ADD.schedule()
    y = s["y"]
    m, n = y.axes
    for unit, extent in (("lane", 20), ("warp", 3), ("warpgroup", 2), ("cluster_rank", 2)):
        n, inner = y.split(n, extent)
        y.bind(inner, unit)
    y.bind(m, "block").bind(n, "block")
    (launch,) = launches(s)
    assert (launch.block, launch.cluster) == (256, 2)
    ADD.check(s, device)


@pytest.mark.parametrize("memory", ["register", "shared", "global"])
@pytest.mark.parametrize("cache", ["cache_read", "cache_write"])
def test_a_cache_is_in_the_memory_that_it_names(device, cache, memory):
    s = ADD.schedule()
    _, outer, _ = by_rows(s)
    staged = getattr(s, cache)("x" if cache == "cache_read" else "y", memory)
    if memory == "global":
        staged.bind(staged.axes[0], "block").split(staged.axes[1], 128)
    else:
        staged.compute_at("y", outer)
    assert len(launches(s)) == 1 + (memory == "global")
    assert bool(launches(s)[-1].shared_bytes) == (memory == "shared")
    ADD.check(s, device)


def test_the_readers_of_a_cache_write_see_the_rounded_output(device):
    case = Case(lambda x: ((y := hs.sum(x + 9, axis=1)), y - 2700), "MN", hs.bfloat16, M=5, N=301)
    s = case.schedule()
    total = s.cache_write("y", "register", readers=["z"])
    s["z"].compute_with("y")
    total.compute_at("y", s["y"].axes[0])
    assert len(launches(s)) == 1
    case.check(s, device)


def test_cache_read_redirects_only_the_given_readers():
    s = Case(lambda x: (x + 1).named("a") * (x - 1).named("b"), "N", N=4).schedule()
    cache = s.cache_read("x", "register", readers=["a"])
    assert cache in s["a"].producers and cache not in s["b"].producers


@pytest.mark.parametrize(
    ("layout", "conflicts"), [({}, True), ({"padding": 1}, False)], ids=["plain", "padded"]
)
def test_padding_removes_the_conflicts_of_a_transpose(device, layout, conflicts):
    case = Case(lambda x: x.T + 1, "MN", M=45, N=70)
    s = case.schedule()
    y = s["y"]
    (io, ii), (jo, ji) = (y.split(axis, 32) for axis in y.axes)
    y.reorder(io, jo, ii, ji).bind(io, "block").bind(jo, "block").bind(ji, "lane")
    tile = s.cache_read("x", "shared").compute_at(y, jo).set_layout(**layout)
    tile.bind(tile.axes[1], "lane")
    case.check(s, device)
    counters = run_module(lower(s).module, case.inputs(), [np.empty((70, 45), np.float32)])
    assert any(counters.bank_conflicts.values()) == conflicts


def test_a_temporary_takes_its_order_and_alignment(device):
    s = ADD.schedule()
    by_rows(s)
    staged = s.cache_read("x", "global")
    staged.set_layout(order=staged.axes[::-1], align=8).split(staged.axes[1], 128)
    (temporary,) = lower(s).module.spec.temporaries
    assert [stride.evaluate(ADD.sizes) for stride in temporary.strides] == [1, 8]
    ADD.check(s, device)


def test_compute_with_stores_two_outputs_of_different_shapes_from_one_kernel(device):
    case = Case(lambda x, b: (x + b, b * 3), "MN N", M=5, N=301)
    s = case.schedule()
    s["z"].compute_with("y")
    by_rows(s)
    assert len(launches(s)) == 1
    case.check(s, device)


def test_compute_with_folds_two_reductions_in_one_pass(device):
    case = Case(lambda x: (hs.sum(x, axis=1), hs.max(x, axis=1)), "MN", M=5, N=301)
    s = case.schedule()
    s["z"].compute_with("y")
    row_reduction(s, 64)
    assert len(launches(s)) == 1
    case.check(s, device)


def test_compute_with_pairs_the_axes_that_it_is_given(device):
    case = Case(lambda x: (x + 1, x.T * 2), "NN", N=37)
    s = case.schedule()
    s["z"].compute_with("y", axes=s["y"].axes[::-1])
    by_rows(s, 32)
    case.check(s, device)


@pytest.mark.parametrize("level", [1, 2])
def test_a_placed_output_that_many_blocks_read_is_stored_once(device, level):
    """The simulator reports two stores to one element even where they agree."""

    def maths(x, b):
        scaled = b * 3
        return x + scaled, scaled

    case = Case(maths, "MN N", M=5, N=301)
    s = case.schedule()
    s["z"].compute_at("y", by_rows(s)[level])
    assert len(launches(s)) == 1
    case.check(s, device)


def test_rfactor_across_the_grid_takes_a_second_kernel(device):
    s = SUM.schedule()
    y = s["y"]
    part, rest = y.split(y.reduce_axes[0], parts=7)
    _, thread = y.split(rest, 32)
    partial = y.rfactor(part).compute_root()
    partial.bind(partial.axes[0], "block").bind(partial.axes[1], "block").bind(thread, "thread")
    assert len(launches(s)) == 2
    for length in (301, 3, 0):
        SUM.check(s, device, N=length)


def test_rfactor_in_registers_keeps_one_partial_for_each_element_of_a_vector(device):
    s = SUM.schedule()
    y = s["y"]
    _, inner = y.split(y.reduce_axes[0], 16)
    y.bind(y.axes[0], "block").rfactor(inner).compute_at(y, y.axes[0])
    SUM.check(s, device)


@pytest.mark.parametrize(("ways", "specialized"), [(2, False), (4, True)])
def test_rfactor_across_a_cluster_reads_the_peers_shared_memory(device, ways, specialized):
    case = matmul_case(M=72, N=40, K=328)
    s = split_k(case.schedule(), ways, specialized=specialized)
    assert [launch.cluster for launch in launches(s)] == [ways]
    assert any(load.rank for load in statements(s, st.Load))
    for depth in (328, 8):
        case.check(s, device, K=depth)


@pytest.mark.parametrize(
    ("threads", "cluster"), [(3, 1), (32, 1), (33, 1), (200, 1), (1024, 1), (7, 3), (64, 8)]
)
def test_a_bound_reduction_axis_is_cooperative(device, threads, cluster):
    s = row_reduction(SUM.schedule(), threads, cluster=cluster)
    SUM.check(s, device, M=3, N=threads * cluster * 2 + 1)


def test_an_assumption_removes_a_guard_and_is_checked_at_launch(device):
    s = hs.Schedule(ADD.fusion, *ADD.inputs(N=256))
    by_rows(s)
    assert all(store.mask for store in statements(s, st.Store))
    s.assume(s.symbols["N"] % 128 == 0)
    assert not any(store.mask for store in statements(s, st.Store))
    ADD.check(s, device, N=384)
    with pytest.raises(hs.LaunchError, match=r"N % 128 == 0"):
        hs.compile(s, device=device)(*ADD.inputs(N=260))


def test_launch_early_makes_a_dependent_launch(device):
    s = ADD.schedule()
    by_rows(s)
    s["y"].launch_early()
    assert launches(s)[0].dependent
    ADD.check(s, device)


def test_an_eviction_hint_reaches_the_instruction():
    s = matmul(matmul_case().schedule(), load=lambda: hs.tma_load(eviction="first"))
    assert {load.eviction for load in statements(s, st.TmaLoad)} == {"first"}


@pytest.mark.parametrize(
    "build",
    [lambda s: matmul(s, specialized=True, multicast=True, stmatrix=True, tma_store=True), split_k],
    ids=["fast", "split_k"],
)
def test_a_copy_and_a_replay_give_the_same_key_and_ptx(build):
    case = matmul_case()
    s, replayed = build(case.schedule()), case.schedule()
    s.assume(s.symbols["K"] % np.int64(8) == 0)
    exec(s.replay(), {"s": replayed, "hs": hs})
    for other in (s.copy(), replayed):
        assert (other.key(), ptx(other)) == (s.key(), ptx(s))


def test_every_operation_on_run_time_sizes_replays():
    s, replayed = ADD.schedule(), ADD.schedule()
    m, n = s.symbols["M"], s.symbols["N"]
    s["y"].split(s["y"].axes[1], ((n ^ 3) // 8 - m * m % 7).min(m).max(1))
    exec(s.replay(), {"s": replayed})
    assert replayed["y"].loops[-1].extent is s["y"].loops[-1].extent


def test_a_numpy_integer_replays_as_a_plain_one():
    s = ADD.schedule()
    s["y"].split(s["y"].axes[0], np.int64(4))
    assert s.replay().endswith("split(m, 4)")


def test_editing_a_copy_leaves_the_original_alone():
    s = ADD.schedule()
    key, other = s.key(), s.copy()
    by_rows(other)
    assert s.key() == key != other.key()
    assert s["y"].loops == s["y"].axes
