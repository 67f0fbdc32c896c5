"""What `auto_schedule` records, and what it refuses."""

import pytest

import hopsack as hs
from tests.support.automatic import fusion_of, scheduled

X, SINGLE = hs.Spec((512, 512), hs.bfloat16), hs.Spec((512, 512), hs.float32)


def two_products(x, a, b):
    return hs.relu((x @ a).named("first")).named("hidden") @ b


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: x + 1, [(16_000, 1000), (17_001, 1208)]),
        (hs.softmax, [(4000, 1000), (4321, 904)]),
        (lambda x: hs.sum(x, axis=1), [(4000, 100_008), (4321, 77_000)]),
        (lambda x: x.T, [(4000, 1000), (808, 2008)]),
    ],
)
def test_nearby_sizes_share_kernels(function, shapes):
    assert len({scheduled(function, hs.Spec(shape, hs.bfloat16)).key() for shape in shapes}) == 1


def test_a_held_row_records_its_bound():
    plan = hs.jit(hs.softmax).lower(hs.Spec((4000, 1000), hs.bfloat16))
    assert "s.assume(1024 >= s.symbols['x_1'])" in plan.schedule.replay()


def test_every_cut_and_every_kernel_has_a_note():
    notes = scheduled(lambda x: hs.sum(hs.softmax(x), axis=0), SINGLE).notes
    assert sum("is stored between kernels, as" in note for note in notes) == 2
    assert sum("in its own kernel" in note for note in notes) == 2


def test_params_go_to_the_product_that_they_name():
    pins = {"first": hs.MatmulParams(stages=2), "output0": hs.MatmulParams(stages=3)}
    s = scheduled(two_products, X, X, X, params=pins)
    assert [params.stages for params in s.choices.values()] == [2, 3]


@pytest.mark.parametrize(
    ("spec", "params", "message"),
    [
        (
            SINGLE,
            hs.MatmulParams(stages=2),
            r"stages=2\) is pinned, but no product here runs on tensor cores",
        ),
        (SINGLE, {"first": hs.MatmulParams()}, "params names 'first', which .* Those are: none"),
        (X, {"second": hs.MatmulParams()}, "params names 'second', which .* Those are: first, "),
        (X, {"first": 3}, "expected None, a MatmulParams, or a dict"),
        (
            X,
            {"first": hs.MatmulParams(stages=2), "hidden_rounded": hs.MatmulParams(stages=3)},
            r"hidden_rounded shares a kernel with a stage pinned to MatmulParams\(stages=2\)",
        ),
    ],
)
def test_params_that_nothing_can_take_are_refused(spec, params, message):
    with pytest.raises(hs.ScheduleError, match=message):
        scheduled(two_products, spec, spec, spec, params=params)


def test_examples_are_needed():
    with pytest.raises(hs.ScheduleError, match="needs examples"):
        hs.auto_schedule(hs.Schedule(fusion_of(hs.exp, X)))


def test_only_a_schedule_is_taken():
    with pytest.raises(hs.ScheduleError, match="takes a Schedule, not Fusion"):
        hs.auto_schedule(fusion_of(hs.exp, X))


def test_a_schedule_is_not_scheduled_twice():
    with pytest.raises(hs.ScheduleError, match="output0 is already scheduled"):
        hs.auto_schedule(scheduled(hs.exp, X))
