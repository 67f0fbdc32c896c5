"""`reverse` changes the order of a loop's iterations, and nothing else."""

import pytest

import hopsack as hs
from hopsack.codegen.lower import lower
from hopsack.ir.index import index
from hopsack.scheduler.primitives.axes import extents_of, values_of
from hopsack.scheduler.primitives.stage import decisions_of
from tests.support.scheduled import Case, matmul_case

POINTWISE = Case(lambda x: x + 1, "MN", M=7, N=10)


def visits(stage, count):
    """The rows that a stage's first two loops visit, in order, if it has `count` of them."""
    relations, (rows, columns), (outer, inner) = decisions_of(stage).relations, stage.axes, stage.loops[:2]
    extents = extents_of(relations, {rows: index(count), columns: index(1)}, lambda factor: factor)
    points = [(a, b) for a in range(extents[outer].value) for b in range(extents[inner].value)]
    found = [values_of(relations, extents, {outer: index(a), inner: index(b)}) for a, b in points]
    return [values[rows].value for values, guards in found if not guards]


def test_a_reversed_loop_runs_backwards():
    y = POINTWISE.schedule()["y"]
    y.split(y.reverse(y.axes[0]), 3)
    assert visits(y, 7) == [6, 5, 4, 3, 2, 1, 0]


def test_every_other_iteration_runs_backwards():
    y = POINTWISE.schedule()["y"]
    wave, slot = y.split(y.axes[0], 3)
    y.reverse(slot, every_other=wave)
    assert visits(y, 10) == [0, 1, 2, 5, 4, 3, 6, 7, 8, 9]


@pytest.mark.parametrize("rows", [0, 1, 7, 11])
def test_persistent_blocks_that_snake_store_every_row(device, rows):
    s = POINTWISE.schedule()
    y = s["y"]
    wave, slot = y.split(y.reverse(y.axes[0]), s.target.resident_clusters)
    slot = y.reverse(slot, every_other=wave)
    y.reorder(slot, wave).bind(slot, "block").bind(y.split(y.reverse(y.axes[1]), 4)[1], "thread")
    POINTWISE.check(s, device, M=rows)


def test_a_product_whose_first_step_is_skipped_still_starts_from_zero(device):
    case = matmul_case(M=64, N=16, K=48)
    s = case.schedule()
    y, acc = s["y"], s.cache_write("y", "register")
    (mo, mi), (no, ni) = y.split(y.axes[0], 64), y.split(y.axes[1], 16)
    y.reorder(mo, no, mi, ni)
    ko, ki = acc.split(acc.reduce_axes[0], 16)
    pair, step = acc.split(ko, 2)
    pair, step = acc.reverse(pair), acc.reverse(step)
    acc.compute_at(y, no).reorder(pair, step, *acc.axes, ki).tensorize((*acc.axes, ki), hs.wgmma())
    for name in "xw":
        s.cache_read(name, "shared").compute_at(acc, step)
    case.check(s, device)


def test_registers_whose_one_element_any_iteration_names(device):
    """Reversed and clamped, the only position is 0. Just the guard then tells the iterations apart."""
    case = Case(lambda x: ((x + 1).named("a") * 2).named("b") - 3, "N", N=5)
    s = case.schedule()
    b = s["b"].compute_at("y", s["y"].axes[0])
    outer, _ = b.split(b.reverse(b.axes[0]), parts=3)
    s["a"].compute_at(b, outer)
    case.check(s, device)


def test_an_output_that_no_first_iteration_would_store_is_refused():
    case = Case(lambda x, b: (x + (z := b * 2), z), "MN N", fixed="MN", M=4, N=8)
    s = case.schedule()
    y = s["y"]
    y.reorder(y.axes[1], y.reverse(y.axes[0]))
    s["z"].compute_at(y, y.axes[1])
    with pytest.raises(hs.ScheduleError, match="z would not be stored exactly once"):
        lower(s)
