"""Loads start before the wait for the previous kernel only where that is safe, as the simulator confirms."""

from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import pytest

import hopsack as hs
from hopsack.codegen.excerpt import cut
from hopsack.codegen.lower import lower
from hopsack.codegen.nest import early_loads, placement
from hopsack.ir.kernel import statements as st
from hopsack.ir.tile import statements as t
from hopsack.scheduler.primitives.stage import decisions_of
from tests.support import decoding
from tests.support.automatic import scheduled
from tests.support.excerpts import lower_by_excerpts
from tests.support.matmuls import check, integers
from tests.support.reference import evaluate
from tests.support.scheduled import assert_same, matmul, poisoned, run_module


def early_arrays(schedule):
    """For each launch, the arrays that it loads without waiting."""
    return [
        {x.name for part in parts for r in part.tiled.roles if r.is_early for x in t.buffers_read(r.body)}
        for parts in lower(schedule).parts
    ]


def by_hand(prepare, *, rows=4, other=3, asked=("x", "w"), **options):
    """A product after the kernels that `prepare` makes. That returns its operands, then other results."""
    f = hs.Fusion()
    shapes = {"x": ("M", "K"), "w": ("N", "K"), "other": ("L", "K")}
    a, b, *before = prepare(*(f.input(name, shape, hs.bfloat16) for name, shape in shapes.items()))
    for result in ((a @ b.T).named("y"), *before):
        f.output(result)
    x, w = integers((rows, 96)), integers((8, 96))
    s, inputs = hs.Schedule(f, x, w, w[:3]), [x, w, w[:other]]
    for stage in [stage for stage in s.stages if stage.name in ("first", "second")]:
        blocks, threads = stage.split(stage.fuse(*stage.axes), 1024)
        stage.bind(blocks, "block").bind(threads, "thread").launch_early()
        if stage not in s.outputs:
            stage.compute_root()
    s.assume(s["x"].shape[1] % 8 == 0)
    matmul(s, **{"tile": (64, 32, 32), "stages": 2, "specialized": True, **options})["y"].launch_early()
    for name, tile in zip("xw", s.rings[0].members, strict=True):
        if name in asked:
            tile.load_early()
    return s, inputs


def run(schedule, inputs, module=None, *, in_place=None):
    """`in_place` is the number of an input which the first output overwrites."""
    expected = evaluate(schedule.graph, *inputs)
    inputs, outputs = [x.copy() for x in inputs], list(map(poisoned, expected))
    if in_place is not None:
        outputs[0] = inputs[in_place]
    run_module(module or lower_by_excerpts(schedule), inputs, outputs)
    assert_same(outputs, expected)


def made(x, name):
    return (x + 1).astype(hs.bfloat16).named(name)


def new_rows(x, w, other):
    return made(x, "first"), w


def weights_then_rows(x, w, other):
    w = made(w, "first")
    return made(x + w[:1], "second"), w


def updated_weights(x, w, other):
    return made(x, "first"), w.at[1:2].set(x[:1])


def then_other(x, w, other):
    return x, made(w, "first"), made(other, "second")


PROGRAMS = {
    "the first launch": (lambda x, w, other: (x, w), set()),
    "new rows": (new_rows, {"w"}),
    "new weights": (lambda x, w, other: (x, made(w, "first")), {"x"}),
    "weights from two launches before": (weights_then_rows, {"first"}),
    "weights that a scatter updates": (updated_weights, {"first"}),
    "a launch between that may be empty": (then_other, {"x"}),
}
"""Each with the arrays that its product may load early."""


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_what_no_running_kernel_writes_loads_early(name, monkeypatch):
    prepare, arrays = PROGRAMS[name]
    s, inputs = by_hand(prepare, other=0)
    assert early_arrays(s)[-1] == arrays
    run(s, inputs)

    asked = frozenset(stage for stage in s.stages if decisions_of(stage).loads_early)
    monkeypatch.setattr(placement, "prove_early_loads", lambda *_: asked)
    with pytest.raises(hs.SimulationError, match="It may still be written"):
        run(s, inputs)


def test_a_launch_between_that_is_known_to_run_settles_all_before_it():
    s, inputs = by_hand(then_other)
    s.assume(s["other"].shape[0] >= 1)
    assert early_arrays(s)[-1] == {"x", "first"}
    run(s, inputs)


def test_only_the_tiles_that_ask_load_early():
    assert early_arrays(by_hand(new_rows, asked=["x"])[0]) == [set(), set()]


@pytest.mark.parametrize("options", [{}, {"multicast": True}, {"pingpong": True, "in_flight": 1}], ids=str)
def test_two_producers_fill_one_ring(options, device):
    s, inputs = by_hand(new_rows, rows=136, **options)
    assert [role.is_early for role in lower(s).tiled[-1].roles] == [False, False, True]
    if device == "sim":
        run(s, inputs)
    else:
        assert_same([hs.compile(s, device=device)(*inputs)], evaluate(s.graph, *inputs))


def test_no_wait_or_arrival_of_either_producer_can_be_removed():
    s, inputs = by_hand(new_rows)
    first, product = (module := lower(s).module).kernels

    def is_needed(x):
        is_wait = isinstance(x, st.GridDependency) and x.action == "wait"
        return is_wait or isinstance(x, st.MbarrierWait | st.MbarrierArrive)

    total = sum(map(is_needed, st.walk(product.body)))
    assert total == 8
    for which in range(total):
        numbers = count(-which)
        body = st.rewrite(product.body, lambda x, at=numbers: () if is_needed(x) and not next(at) else (x,))
        with pytest.raises(hs.SimulationError):
            run(s, inputs, replace(module, kernels=(first, replace(product, body=body))))


# The automatic scheduler


def chain(x, *weights):
    for at, w in enumerate(weights):
        x = hs.clip(x @ w.T, -2, 2).named(f"h{at}")
    return x


def of_chain(rows, layers, width=264):
    return integers((rows, width)), *(integers((width, width), seed=at) for at in range(layers))


def test_a_chain_of_few_rows_loads_all_weights_but_the_first_early(device):
    plan = check(chain, of_chain(3, 3), device)
    assert list(map(len, early_arrays(plan.schedule))) == [0, 1, 1]


def test_many_rows_load_nothing_early():
    specs = [hs.Spec((1024, 1024), hs.bfloat16)] * 3
    assert early_arrays(scheduled(chain, *specs)) == [set(), set()]


def test_layers_share_a_kernel_only_if_they_load_alike():
    places = placement.place(scheduled(chain, *of_chain(3, 5)))
    _, *middle, _ = (cut(root, places, False)[0].key for root in places.launches)
    late = replace(places, early_loads=frozenset())
    assert len(set(middle)) == 1
    assert cut(list(places.launches)[1], late, False)[0].key not in middle


def test_a_copy_that_may_be_skipped_settles_nothing(monkeypatch):
    def function(cache, x, w, at):
        y = chain(x, w, w)
        return cache.at[at].set(y[0]), y

    s = scheduled(function, *(inputs := [integers((4, 264)), *of_chain(2, 1), np.array(2)]))
    for size in s["cache"].shape:
        s.assume(size >= 1)
    assert [bool(launch.copies) for launch in lower(s).module.spec.launches] == [False, True, False, False]
    assert early_arrays(s)[2] == {"w"}
    run(s, inputs, in_place=0)

    monkeypatch.setattr(early_loads, "updated_input", lambda _: None)
    with pytest.raises(hs.SimulationError, match="It may still be written"):
        run(s, inputs, in_place=0)


def test_each_product_of_a_decoder_loads_its_weights_early():
    specs = decoding.arguments(decoding.LLAMA_1B, 16, 1, 4096, lambda shape: hs.Spec(shape, hs.bfloat16))
    s = hs.jit(partial(decoding.layer, decoding.LLAMA_1B)).lower(*specs).schedule
    assert set().union(*early_arrays(s)) == {f"weights{at}" for at in (1, 2, 3, 4, 6, 7, 8)}
