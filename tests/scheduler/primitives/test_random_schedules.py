"""Any sequence of primitives gives the reference's answer or a `ScheduleError`.

`HOPSACK_RANDOM_SCHEDULES=5000 pytest -s` tries more, and prints how many had each outcome. Every 120
of those add a batch of `online` and of `skip`, which `-n` can run side by side.
"""

import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st

import hopsack as hs
from hopsack.codegen.assemble import assemble
from hopsack.codegen.emit import emit_ptx
from tests.support.random_schedules import Trial

COUNT = int(os.environ.get("HOPSACK_RANDOM_SCHEDULES", "80"))


def outcomes(count, check):
    found = Counter()

    # A smaller seed is no simpler a schedule, so there is nothing to shrink.
    @seed(count)
    @settings(
        max_examples=count,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.integers(0, 2**64))
    def one(number):
        trial = Trial(number)
        note(repr(trial))
        found[check(trial)] += 1

    one()
    print(dict(found))
    return found


def test_a_random_schedule_is_right_or_refused():
    assert outcomes(COUNT, Trial.run)["right"] >= COUNT / 2


@pytest.mark.parametrize("batch", range(max(COUNT // 120, 1)))
@pytest.mark.parametrize(("outline", "primitive"), [("online", ".online("), ("masked", ".skip(")])
def test_online_and_skip_are_reached(outline, primitive, batch):
    right = 0
    for number in range(20 * batch, 20 * batch + 20):
        trial = Trial(number, wandering=0.05, outline=outline)
        try:
            right += trial.run() == "right" and primitive in trial.schedule.replay()
        except Exception as error:
            raise AssertionError(repr(trial)) from error
    assert right >= 3


def test_an_accepted_schedule_replays_and_assembles():
    def check(trial):
        if (module := trial.lowered()) is None:
            return "refused"
        replayed = hs.Schedule(trial.schedule.graph, *trial.calls[0], target=trial.schedule.target)
        exec(trial.schedule.replay(), {"s": replayed, "hs": hs})
        assert replayed.key() == trial.schedule.key()
        for kernel in module.kernels:
            assert assemble(emit_ptx(kernel)).cubin
        return "assembled"

    assert outcomes(max(COUNT // 20, 20), check)["assembled"]


@pytest.mark.gpu
@pytest.mark.parametrize("batch", range(8))
def test_a_random_schedule_is_right_or_refused_on_the_gpu(batch):
    count = max(COUNT // 10, 12)
    assert "right" in [Trial(number).run("cuda") for number in range(batch * count, (batch + 1) * count)]
