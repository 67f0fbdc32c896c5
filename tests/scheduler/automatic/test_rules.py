"""Each rule for a segment objects to one that breaks it, and the driver checks them."""

import pytest

import hopsack as hs
from hopsack.scheduler.analysis.segment import Segment, terms_of
from hopsack.scheduler.automatic import segmentation
from hopsack.scheduler.automatic.rules import check_segments, objection
from tests.support.automatic import fusion_of, scheduled

SINGLE, HALF = hs.Spec((64, 64), hs.float32), hs.Spec((64, 64), hs.bfloat16)


def schedule_of(function, spec=SINGLE):
    return hs.Schedule(fusion_of(function, spec), spec)


def around(s, *, roots=None, reductions=(), products=()):
    """A segment in which the roots and products lie along both axes, and the reductions along the first."""
    segment = Segment.around(s.outputs[:1] if roots is None else [s[root] for root in roots])
    at = segment.roots[segment.leader]
    for name in reductions:
        segment.add_reduction(s[name], at[:1])
    segment.products = {s[name]: at + terms_of(s[name]) for name in products}
    return segment


def judged(segment):
    return objection(segment, segment.schedule.stages)


def test_a_reduction_is_folded_only_where_it_is_read_by_row():
    by_row = schedule_of(lambda x: x - hs.sum(x, axis=1).named("t")[:, None])
    assert judged(around(by_row, reductions=["t"])) is None
    assert "neither folds nor loads" in judged(around(by_row))
    by_column = schedule_of(lambda x: x + x.T - hs.sum(x, axis=1).named("t"))
    assert "other elements of t" in judged(around(by_column, reductions=["t"]))


def test_a_reduction_folds_the_whole_row():
    s = schedule_of(lambda x: x - hs.sum(x[:, 1:], axis=1).named("t")[:, None])
    assert "whole of each" in judged(around(s, reductions=["t"]))


def test_a_result_lies_along_all_axes_or_along_the_rows():
    s = schedule_of(lambda x: (x - hs.sum(x, axis=1).named("t")[:, None], x[:, 0] * 2, x[0] * 2))
    segment = around(s, reductions=["t"])
    row, column = segment.sizes
    segment.roots[s.outputs[1]] = (row,)
    assert judged(segment) is None
    segment.roots[s.outputs[2]] = (column,)
    assert "nor just its rows" in judged(segment)


@pytest.mark.parametrize("spec", [SINGLE, HALF])
def test_a_product_shares_no_kernel_with_a_reduction(spec):
    s = schedule_of(lambda x: (x @ x).named("p") - hs.sum(x, axis=1).named("t")[:, None], spec)
    assert "share" in judged(around(s, reductions=["t"], products=["p"]))


def test_tensor_cores_read_their_own_result_only_in_stages_of_their_own():
    def function(x):
        p = (x @ x).named("p")
        activated = hs.relu(p)
        return p, (activated * 2).named("a"), (activated * 3).named("b")

    s = schedule_of(function, HALF)
    assert judged(around(s, roots="pab", products=["p"])) is None
    assert "cannot all be finished" in judged(around(s, roots="pa", products=["p"]))


def test_a_kernel_comes_after_those_whose_results_it_loads():
    s = schedule_of(lambda x: (x * 2).named("doubled") + 1)
    first, second = Segment.around([s["doubled"].compute_root()]), around(s)
    check_segments([first, second])
    with pytest.raises(hs.ScheduleError, match="no earlier kernel stores"):
        check_segments([second, first])
    with pytest.raises(hs.ScheduleError, match="another kernel computes doubled"):
        check_segments([first, first, second])


def test_the_driver_refuses_a_cut_that_ignores_the_rules(monkeypatch):
    monkeypatch.setattr(segmentation, "objection", lambda segment, decided: None)
    with pytest.raises(hs.ScheduleError, match="a bug in Hopsack"):
        scheduled(lambda x: x - hs.sum(x, axis=0) - hs.sum(x, axis=1, keepdims=True), SINGLE)
