"""`recompute` gives some readers a copy of a stage, so that two kernels need no array between them."""

import pytest

import hopsack as hs
from hopsack.codegen.lower import lower
from tests.support.random_primitives import state_of
from tests.support.scheduled import Case


def shared_sum(x):
    total = hs.sum(((x + 1) * 2).named("terms"), axis=1).named("total")
    return total + 1, total * 3


CASE = Case(shared_sum, "MN", M=5, N=7)


def test_a_reduction_that_two_kernels_read_is_no_longer_stored(device):
    s = CASE.schedule()
    assert len(lower(s).module.kernels) == 3
    again = s.recompute("total", readers=["z"])
    again.split(again.reduce_axes[0], 4)
    assert (s["y"].producers[0], s["z"].producers[0]) == (s["total"], again)
    assert len(lower(s).module.kernels) == 2
    CASE.check(s, device)


def test_the_copy_of_a_map_takes_in_the_maps_under_it(device):
    s = CASE.schedule()
    assert s.recompute("terms", readers=["total"], name="own").producers == [s["x"]]
    CASE.check(s, device)


@pytest.mark.parametrize(
    ("message", "tensor", "options"),
    [
        ("it is an input", "x", {"readers": ["y"]}),
        ("Cannot recompute terms for", "terms", {"readers": ["y"]}),
        ("Cannot recompute total for", "total", {"readers": []}),
        ("readers must be a list", "total", {"readers": "y"}),
        ("already is a stage named", "total", {"readers": ["y"], "name": "z"}),
    ],
)
def test_refusals_change_nothing(message, tensor, options):
    s = CASE.schedule()
    before = state_of(s)
    with pytest.raises(hs.ScheduleError, match=message):
        s.recompute(tensor, **options)
    assert state_of(s) == before


def test_compute_inline_takes_back_a_kernel_and_its_layout(device):
    s = CASE.schedule()
    s["terms"].compute_root().set_layout(align=8)
    assert len(lower(s).module.kernels) == 4
    s["terms"].compute_inline()
    assert len(lower(s).module.kernels) == 3
    CASE.check(s, device)
