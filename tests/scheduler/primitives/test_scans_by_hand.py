"""Scans and sorts under schedules by hand give the reference's answer, or are refused with a reason."""

import os
from collections import Counter

import numpy as np
import pytest

import hopsack as hs
from tests.support.automatic import whole
from tests.support.random_schedules import Trial
from tests.support.reference import evaluate

COUNT = int(os.environ.get("HOPSACK_RANDOM_SCHEDULES", "120")) // 4


def schedule_of(function, shape, x):
    f = hs.Fusion()
    y = function(f.input("x", shape, hs.float32))
    f.output(y)
    s = hs.Schedule(f, x)
    return s, s[y]


def check(device, s, x):
    np.testing.assert_array_equal(hs.compile(s, device=device)(x), *evaluate(s.graph, x))


def sums(x):
    return hs.cumulative_sum(x, axis=-1)


@pytest.mark.parametrize("function", [sums, hs.argsort, hs.sort])
def test_a_short_scan_needs_no_schedule(device, function):
    x = whole(3, 11)
    check(device, schedule_of(function, ("M", 11), x)[0], x)


@pytest.mark.parametrize("function", [sums, hs.argsort])
def test_a_scan_spreads_over_warps_lanes_and_registers(device, function):
    x = whole(3, 700)
    s, y = schedule_of(function, ("M", "N"), x)
    s.assume(s.symbols["N"] <= 768)
    rest, element = y.split(y.axes[1], 2)
    rest, lane = y.split(rest, 32)
    step, warp = y.split(rest, 4)
    y.reorder(warp, lane, step).bind(y.axes[0], "block").bind(warp, "warp").bind(lane, "lane")
    y.unroll(step).vectorize(element)
    check(device, s, x)


def test_decompose_spreads_an_axis_over_blocks(device):
    x = whole(1000)
    s, y = schedule_of(sums, (1000,), x)
    _, within = y.decompose(64)
    run, thread = y.split(y.axes[0], 64)
    y.bind(run, "block").bind(thread, "thread")
    within.compute_at(y, run).bind(within.axes[0], "thread")
    check(device, s, x)
    replayed = hs.Schedule(s.graph, x)
    exec(s.replay(), {"s": replayed, "hs": hs})
    assert replayed.key() == s.key()


@pytest.mark.parametrize(
    ("function", "size", "steps", "message"),
    [
        (sums, "N", lambda y: None, "Bound its size with assume"),
        (sums, 96, lambda y: y.bind(y.split(y.axes[0], 32)[0], "block"), "One block must hold all"),
        (sums, 96, lambda y: y.reverse(y.axes[0]), "One block must hold all"),
        (sums, 96, lambda y: y.bind(y.split(y.axes[0], 5)[1], "thread"), "must divide the 32"),
        (hs.argsort, 96, lambda y: y.bind(y.axes[0], "thread"), "powers of two"),
        (hs.argsort, 96, lambda y: (y.split(y.axes[0], 2), y.decompose(8)), "before shaping its loops"),
        (hs.abs, 96, lambda y: y.decompose(8), "takes a scan or a sort"),
    ],
)
def test_a_schedule_that_cannot_hold_a_sequence_is_refused(function, size, steps, message):
    x = whole(96)
    s, y = schedule_of(function, (size,), x)
    with pytest.raises(hs.ScheduleError, match=message):
        steps(y)
        hs.compile(s, device="sim")(x)


def test_a_scan_over_warps_is_refused_beside_threads_that_do_not_divide_one():
    x = whole(3, 16)
    s, y = schedule_of(sums, (3, 16), x)
    y.bind(y.axes[0], "thread").bind(y.split(y.axes[1], 8)[0], "warp")
    with pytest.raises(hs.ScheduleError, match="each must divide"):
        hs.compile(s, device="sim")(x)


def test_a_random_schedule_of_a_scan_is_right_or_refused(device):
    outcomes = Counter(Trial(seed, outline="scanned").run(device) for seed in range(COUNT))
    assert outcomes["right"] >= COUNT / 10
