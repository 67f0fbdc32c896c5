"""`split_groups` tiles rows within their groups, and `skip` before a split starts at a needed term."""

import os
from collections import Counter

import numpy as np
import pytest

import hopsack as hs
from hopsack.codegen.lower import lower
from tests.support.grouped import by_rows, by_terms
from tests.support.matmuls import integers
from tests.support.random_maths import Dice
from tests.support.random_primitives import RandomScheduler

COUNT = int(os.environ.get("HOPSACK_RANDOM_SCHEDULES", "240")) // 30
X, W, ENDS = integers((23, 8), hs.float32), integers((3, 8, 4), hs.float32), np.int32([6, 2, 19])


def schedule_of(function, second=W):
    f = hs.Fusion()
    x, ends = f.input("x", ("T", 8), hs.float32), f.input("ends", ("E",), hs.int32)
    w = f.input("w", ("E", 8, 4) if second is W else ("T", 4), hs.float32)
    f.output(function(x, w, ends).named("y"))
    return hs.Schedule(f, X, ENDS, second)


def test_a_tile_has_one_matrix_and_the_schedule_replays():
    s = schedule_of(hs.grouped_matmul)
    y, product = s["y"], s["y.matmul"]
    tile, row = y.split_groups(y.axes[0], 4, "ends")
    y.bind(tile, "block").bind(row, "thread")
    s.cache_read(product.producers[1], "shared", name="own").compute_at(y, tile)
    assert "own: float32[1, 8, 4] in shared" in hs.compile(s).lower(X, ENDS, W).explain()
    for other in (s, s.copy()):
        np.testing.assert_array_equal(hs.compile(other)(X, ENDS, W), by_rows(X, W, ENDS))


def test_a_read_of_another_row_keeps_that_rows_group():
    s = schedule_of(
        lambda x, w, ends: hs.pad(hs.grouped_matmul(x, w, ends).named("rows")[1:], [(0, 1), (0, 0)])
    )
    tile, _ = s["y"].split_groups(s["y"].axes[0], 4, "ends")
    s.cache_write("rows", "shared").compute_at(s["y"].bind(tile, "block"), tile)
    np.testing.assert_array_equal(hs.compile(s)(X, ENDS, W)[:-1], by_rows(X, W, ENDS)[1:])


def test_split_groups_refuses_other_axes_and_placed_stages():
    s = schedule_of(lambda x, w, ends: hs.grouped_matmul(x, w, ends).named("rows") * 2)
    y, rows = s["y"], s["rows"]
    for axis, ends in ((y.axes[1], "ends"), (y.axes[0], "x")):
        with pytest.raises(hs.ScheduleError, match="does not cut"):
            y.split_groups(axis, 4, ends)
    rows.split_groups(rows.axes[0], 4, "ends")
    rows.compute_at(y, y.split(y.axes[0], 8)[0])
    with pytest.raises(hs.ScheduleError, match="split_groups is for a kernel's root"):
        lower(s)


@pytest.mark.parametrize("along", "mk")
def test_a_random_schedule_of_groups_is_right_or_refused(along):
    second, outcomes = W if along == "m" else X[:, :4].copy(), Counter()
    for seed in range(COUNT):
        dice = Dice(seed)
        s = schedule_of(lambda x, w, ends: hs.grouped_matmul(x if along == "m" else x.T, w, ends), second)
        y, ends = s["y"], np.int32([dice.randint(-3, 27) for _ in ENDS])
        if along == "m":
            y.split_groups(y.axes[0], dice.pick(1, 3, 4, 8, 32), "ends")
        else:
            for bound in (stage for stage in s.stages if stage.reduce_axes and stage is not y):
                bound.compute_root()
            y.skip(y.reduce_axes[0]).split(y.reduce_axes[0], dice.pick(1, 4, 5, 32))
        scheduler = RandomScheduler(dice, s)
        scheduler.nest(y, is_root=True)
        scheduler.hosts = []
        scheduler.stage_inputs(y)
        for _ in range(dice.pick(0, 0, 2)):
            scheduler.blind_step()
        try:
            found = hs.compile(s, device="sim")(X, ends, second)
        except hs.ScheduleError:
            outcomes["refused"] += 1
            continue
        exact = by_rows(X, W, ends) if along == "m" else by_terms(X.T, second, ends)
        np.testing.assert_array_equal(found, exact, s.replay())
        outcomes["right"] += 1
    assert outcomes["right"] > COUNT // 3
