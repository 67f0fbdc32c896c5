"""Faults that schedules have shown in other compilers."""

import numpy as np
import pytest

import hopsack as hs
from hopsack.codegen.lower import lower, needs_wide
from hopsack.ir.kernel import statements as st
from hopsack.ir.launch import Pointer
from hopsack.runtime.checks import bind_call, broken_fact
from tests.support.reference import evaluate
from tests.support.scheduled import Case, matmul, matmul_case, row_reduction


def by_blocks(stage, factor):
    outer, inner = stage.split(stage.fuse(*stage.axes), factor)
    stage.bind(outer, "block")
    return outer, inner


def four_rows_a_block():
    case = Case(lambda x: x + 1, "MN", hs.float16, fixed="N", M=9, N=196)
    s = case.schedule()
    y = s["y"]
    outer, _ = y.split(y.axes[0], 4)
    columns, _ = y.split(y.axes[1], 256)
    y.reorder(columns, outer, y.loops[1]).bind(columns, "block").bind(outer, "block")
    return case, s


def test_a_grid_has_one_axis_and_so_no_limit_of_65535():
    case, s = four_rows_a_block()
    assert lower(s).module.spec.launches[0].grid.evaluate({"M": 262_144}) == 65_536
    case.check(s, "sim")


@pytest.mark.gpu
def test_a_grid_past_65535_runs():
    case, s = four_rows_a_block()
    case.check(s, "cuda", M=262_144)


def test_two_warpgroups_that_read_one_tile_wait_for_each_other_before_it_is_refilled(device):
    case = matmul_case(M=128, N=64, K=512)
    s = matmul(case.schedule(), load=None, stages=0)
    program, inputs = hs.compile(s, device=device), case.inputs()
    (expected,) = evaluate(s.graph, *inputs)
    for _ in range(1000 if device == "cuda" else 1):
        assert program(*inputs).tobytes() == expected.tobytes()


@pytest.mark.parametrize("fixed", ["", "N"], ids=["run_time", "fixed"])
@pytest.mark.parametrize("bound", [None, 0, 1])
def test_uneven_splits_count_each_term_once(device, fixed, bound):
    s = Case(lambda x: hs.sum(x), "N", fixed=fixed, N=37).schedule()
    _, inner = s["y"].split(s["y"].reduce_axes[0], 8)
    parts = s["y"].split(inner, 3)
    if bound is not None:
        s["y"].bind(parts[bound], "thread")
    assert hs.compile(s, device=device)(np.ones(37, np.float32)) == 37


@pytest.mark.parametrize("wgmma", [True, False], ids=["wgmma", "fma"])
def test_padding_is_zeroed_after_the_prologue(device, wgmma):
    case = matmul_case(lambda x, w: hs.exp(x) @ (w + 1).T, M=40, N=24, K=40, tolerance=2**-7)
    case.check(matmul(case.schedule(), tile=(64, 32, 64), load=None, stages=0, wgmma=wgmma), device)


@pytest.mark.parametrize("memory", [None, "shared"])
@pytest.mark.parametrize(("c_level", "d_level"), [(c, d) for d in range(3) for c in range(d + 1)])
def test_a_stage_is_right_at_every_level_of_a_split_loop(device, memory, c_level, d_level):
    def maths(a, b):
        c = (a + b).named("c")
        return (c + c).named("d") + a

    case = Case(maths, "N N", N=1000)
    s = case.schedule()
    y = s["y"]
    outer, inner = y.split(y.axes[0], 96)
    middle, thread = y.split(inner, 40)
    y.bind(outer, "block").bind(thread, "thread")
    for name, level in (("c", c_level), ("d", d_level)):
        stage = s.cache_write(name, memory) if memory else s[name]
        stage.compute_at(y, (outer, middle, thread)[level])
    case.check(s, device)


@pytest.mark.parametrize("place", [None, "register", "shared", "global"])
def test_no_schedule_moves_a_rounding(device, place):
    s = Case(lambda x: (x * x).named("square") / x, "N", hs.float16, N=8).schedule()
    outer, _ = by_blocks(s["y"], 32)
    if place == "global":
        s["square"].compute_root()
    elif place:
        s.cache_write("square", place).compute_at("y", outer)
    assert (hs.compile(s, device=device)(np.full(8, 300, np.float16)) == 300).all()


@pytest.mark.parametrize("how", ["serial", "lanes", "warps", "cluster", "kernels"])
@pytest.mark.parametrize("function", [hs.max, hs.argmax], ids=["max", "argmax"])
def test_nan_wins_under_every_schedule(device, function, how):
    case = Case(lambda x: function(x, axis=1), "MN", M=3, N=3)
    s = case.schedule()
    for stage in [stage for stage in s.stages if stage.reduce_axes]:
        outer, inner = stage.split(stage.reduce_axes[0], 2)
        if how == "kernels":
            stage.rfactor(inner).compute_root()
        elif how != "serial":
            stage.bind(inner, {"lanes": "lane", "warps": "warp", "cluster": "cluster_rank"}[how])
        stage.compute_root()
        assert outer.is_reduction
    x = np.array([[np.nan, 6, 8], [6, np.nan, 8], [6, 8, np.nan]], np.float32)
    expected = [np.nan] * 3 if function is hs.max else [0, 1, 2]
    np.testing.assert_array_equal(hs.compile(s, device=device)(x), expected)


def test_the_padding_of_a_maximum_is_not_zero(device):
    case = Case(lambda x: hs.max(x - 10, axis=1), "MN", M=3, N=37)
    case.check(row_reduction(case.schedule(), 64), device)


def test_an_output_may_overwrite_the_input_that_it_is_made_from(device):
    case = Case(lambda x: x * 2, "N", N=300)
    s, (x,) = case.schedule(), case.inputs()
    outer, _ = by_blocks(s["y"], 100)
    s.cache_read("x", "shared").compute_at("y", outer)
    expected = x * 2
    hs.compile(s, device=device)(x, out=x)
    np.testing.assert_array_equal(x, expected)


def test_an_output_may_not_overwrite_what_other_blocks_read(device):
    case = Case(lambda x: x + x[:1], "MN", M=4, N=32)
    s, (x,) = case.schedule(), case.inputs()
    by_blocks(s["y"], 32)
    with pytest.raises(hs.LaunchError, match=r"overlap|share"):
        hs.compile(s, device=device)(x, out=x)
    np.testing.assert_array_equal(x, case.inputs()[0])


def global_offsets(s, wide):
    body = st.walk(lower(s, wide=wide).module.kernels[0].body)
    return {
        x.offset.dtype for x in body if isinstance(x, st.Load | st.Store) and isinstance(x.buffer, Pointer)
    }


@pytest.mark.parametrize(
    "spec",
    [hs.Spec((1, 2**31 + 1024), hs.int8), hs.Spec((3, 4), hs.int8, strides=(2**30, 1))],
    ids=["long", "strided"],
)
def test_offsets_past_32_bits_need_wide_indices(spec):
    case = Case(lambda x: x + 1, "MN", hs.int8, M=3, N=4)
    s = hs.Schedule(case.fusion, spec)
    by_blocks(s["y"], 1024)
    narrow = lower(s).module.spec
    values = bind_call(narrow, [spec], None)
    assert needs_wide(s, values) and broken_fact(narrow, values)
    assert not broken_fact(lower(s, wide=True).module.spec, values)
    assert (global_offsets(s, False), global_offsets(s, True)) == ({hs.int32}, {hs.int64})


def test_tiles_that_are_never_live_together_share_memory_when_they_must(device):
    case = Case(lambda x: ((x + 1).named("a")[:, ::-1] * 2).named("b") + 3, "MN", fixed="N", M=3, N=1024)

    def schedule(target):
        s = case.schedule(target=target)
        for tile in (s.cache_read("x", "shared"), s.cache_write("a", "shared"), s.cache_write("b", "shared")):
            tile.compute_at("y", s["y"].axes[0])
        return s

    roomy, tight = schedule(None), schedule(hs.Target(shared_bytes=9000))
    assert [lower(s).module.spec.launches[0].shared_bytes for s in (roomy, tight)] == [3 * 4096, 2 * 4096]
    case.check(tight, device)
    tight["x_shared"].store_at("y", tight["y"].axes[0])
    with pytest.raises(hs.ScheduleError, match="bytes of shared memory; a block has 9,000"):
        lower(tight)
