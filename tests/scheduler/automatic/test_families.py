"""A family of kernels needs only its own code and a place in the list."""

from dataclasses import asdict, dataclass

import pytest

import hopsack as hs
from hopsack.compiler.cache import tuning_results
from hopsack.scheduler.automatic.registry import FAMILIES
from hopsack.scheduler.families.family import Candidate, Family
from tests.support.automatic import check, scheduled, whole


@dataclass(frozen=True)
class ToyPins:
    threads: int | None = None

    def pinned(self):
        return {name: value for name, value in asdict(self).items() if value is not None}


class Toy(Family[int]):
    """Gives each element of a short vector a thread, in blocks that leave the fewest threads idle."""

    pins_type = ToyPins
    if_unused = "no result here is a short vector."

    def accepts(self, segment):
        return len(segment.sizes) == 1 and not segment.reductions and not segment.products

    def suits(self, segment):
        return segment.schedule.holds(segment.count(segment.sizes) < 1000)

    def candidates(self, segment, pins):
        count = segment.schedule.example(segment.count(segment.sizes))
        options = [pins.threads] if pins and pins.threads else [64, 96, 128]
        for idle, threads in sorted((-count % threads, threads) for threads in options):
            yield Candidate(
                threads, [f"the toy leaves {idle} threads idle"], cost=idle, pins=ToyPins(threads)
            )

    def schedule(self, segment, params, delegate):
        block, thread = segment.leader.split(segment.leader.axes[0], params)
        return segment.leader.bind(block, "block").bind(thread, "thread")


@pytest.fixture
def toy():
    FAMILIES.insert(0, Toy())
    yield
    del FAMILIES[0]


X, HALF = whole(280), hs.Spec((256, 256), hs.bfloat16)


def double(x):
    return x * 2


def test_a_listed_family_is_chosen_and_shown_in_the_plan(toy, device):
    plan = check(device, double, X)
    assert [(kernel.block, kernel.params) for kernel in plan.kernels] == [(96, ToyPins(96))]
    assert "the toy leaves 8 threads idle" in plan.explain()


def test_a_segment_that_does_not_suit_it_goes_to_the_next_family(toy):
    assert "is pointwise" in scheduled(double, whole(2000)).notes[0]


def test_its_pins_reach_its_kernels_and_no_others(toy):
    def both(x, a):
        return x * 2, a @ a

    def params(pins):
        return {kernel.params for kernel in hs.jit(both, schedule=pins).lower(X, HALF).kernels}

    (usual,) = params(None) - {ToyPins(96)}
    assert params(ToyPins(32)) == {ToyPins(32), usual}
    (product,) = params({"output0": ToyPins(160), "output1": hs.MatmulParams(stages=2)}) - {ToyPins(160)}
    assert product.stages == 2


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        (ToyPins(32), "is pinned, but no result here is a short vector"),
        ({"output0": ToyPins(32)}, "a kernel that takes a ToyPins. Those are: none"),
        (3, "expected None, a ToyPins, a MatmulParams, or a dict"),
    ],
)
def test_its_pins_are_refused_where_it_has_no_kernel(toy, pins, message):
    with pytest.raises(hs.ScheduleError, match=message):
        scheduled(lambda a: a @ a, HALF, params=pins)


def test_tuning_gets_its_candidates_and_uses_a_stored_winner(toy, monkeypatch, tmp_path):
    monkeypatch.setenv("HOPSACK_CACHE_DIR", str(tmp_path))
    ranked = scheduled(double, X).tunable["output0"].best(5)
    assert ranked == [ToyPins(96), ToyPins(64), ToyPins(128)]
    load = tuning_results.load

    def measured_earlier(key, types):
        tuning_results.store(key, {"output0": list(map(tuning_results.Trial, ranked, (3.0, 2.0, 1.0)))})
        return load(key, types)

    monkeypatch.setattr(tuning_results, "load", measured_earlier)
    assert hs.jit(double, tune=True).lower(X).kernels[0].params == ToyPins(128)


SINGLE, ODD = hs.Spec((256, 256), hs.float32), hs.Spec((250, 250), hs.bfloat16)


@pytest.mark.parametrize(
    ("family", "function", "spec", "pins"),
    [
        ("Pointwise", double, SINGLE, None),
        ("Transpose", lambda x: x.T * 2, SINGLE, None),
        ("Rows", hs.softmax, SINGLE, None),
        ("PlainMatmul", lambda x: x @ x, SINGLE, None),
        ("Matmul", lambda x: x @ x + x, HALF, None),
        ("Matmul", lambda x: x @ x, ODD, hs.MatmulParams(load="threads")),
        ("Matmul", lambda x: x @ x, HALF, hs.MatmulParams(split_k=2, split_k_through="cluster")),
        ("Matmul", lambda x: x @ x, HALF, hs.MatmulParams(split_k=2, split_k_through="workspace")),
    ],
)
def test_a_family_applies_its_choice_without_looking_at_an_example(monkeypatch, family, function, spec, pins):
    (kind,) = (type(listed) for listed in FAMILIES if type(listed).__name__ == family)
    schedule, roots = kind.schedule, []

    def blind(self, *arguments):
        with monkeypatch.context() as patch:
            patch.delattr(hs.Schedule, "ask")
            roots.append(schedule(self, *arguments))
        return roots[-1]

    monkeypatch.setattr(kind, "schedule", blind)
    scheduled(function, spec, params=pins)
    assert len(roots) == 1
