"""Sizes in a schedule's region get that very schedule, and a changing length needs few kernels.

HOPSACK_RANDOM_REGIONS=2000 tries so many random graphs.
"""

import os
import random
from collections import defaultdict
from functools import partial

import pytest

import hopsack as hs
from hopsack.codegen.excerpt import cut
from hopsack.codegen.lower import needs_wide
from hopsack.codegen.nest.placement import place
from hopsack.compiler.decision_tree import DecisionTree, Variant, distinct
from hopsack.ir.arrays.binding import bind
from hopsack.ir.launch import Array
from tests.support import layers
from tests.support.automatic import check, fusion_of, normal, region_holds
from tests.support.random_graphs import REAL_SIZES, RandomGraph


def scheduled(fusion, specs):
    s = hs.Schedule(fusion, *specs)
    hs.auto_schedule(s)
    return s


def schedules_at_random_sizes(seed, count=6):
    """Each set of sizes differs from an earlier one in one size, and now and then in a layout."""
    dice = random.Random(seed)
    function, specs, _ = RandomGraph(seed).define("sim")
    fusion = fusion_of(function, *specs)
    found = [scheduled(fusion, specs)]
    names = sorted({name for x in found[0].inputs for size in x.shape for name in size.symbols})
    for _ in range(count if names else 0):
        values, name = dict(dice.choice(found).facts.values), dice.choice(names)
        old = values[name]
        values[name] = dice.choice(
            [old + 1, old + 2, old + 16, old + 128, old * 2, old // 2, dice.choice(REAL_SIZES)]
        )
        others = []
        for x, spec in zip(found[0].inputs, specs, strict=True):
            shape = tuple(size.evaluate(values) for size in x.shape)
            is_transposed = len(shape) == 2 and bool(spec.strides) != (dice.random() < 0.03)
            others.append(hs.Spec(shape, spec.dtype, (1, shape[0]) if is_transposed else None))
        if all(size.evaluate(values) >= 0 for stage in found[0].stages for size in stage.shape):
            found.append(scheduled(fusion, others))
    return found


@pytest.mark.parametrize("seed", range(int(os.environ.get("HOPSACK_RANDOM_REGIONS", 20))))
def test_sizes_in_a_region_get_its_schedule(seed):
    schedules = schedules_at_random_sizes(seed)
    for ours in schedules:
        assert region_holds(ours, ours.facts.values)
        for theirs in (x for x in schedules if region_holds(ours, x.facts.values)):
            assert ours.replay() == theirs.replay()
            assert list(ours.facts.recorded) == list(theirs.facts.recorded)
            assert needs_wide(ours, theirs.facts.values) == needs_wide(theirs, theirs.facts.values)


def count_kernels(function, specs_for, lengths=range(1, 8193)):
    """Schedules one length of each region. Returns the counts for products, and those for other kernels."""
    fusion = fusion_of(function, *specs_for(777))
    blank = hs.Schedule(fusion, *specs_for(777))
    arrays = [Array(x.name, x.dtype, x.shape) for x in (*blank.inputs, *blank.outputs)]
    tree, products, others = DecisionTree(), defaultdict(set), defaultdict(set)
    for length in lengths:
        values = bind(zip(arrays, [*specs_for(length), *[None] * len(blank.outputs)], strict=True))
        if not isinstance(tree.find(values), Variant):
            s = scheduled(fusion, specs_for(length))
            tree.add(Variant(None, distinct(s.region), None, values))
            placement = place(s)
            for root in placement.launches:
                kind = products if root.name in s.choices else others
                kind[root.name].add(cut(root, placement, wide=False)[0].key)
    return ({name: len(keys) for name, keys in kind.items()} for kind in (products, others))


PIECES = {
    "before attention": (layers.before_attention, layers.of_before),
    "after attention": (layers.after_attention, layers.of_after),
    "one graph": (layers.layer_without_attention, layers.of_layer),
}


@pytest.mark.parametrize(
    ("name", "batch"), [("before attention", 1), ("after attention", 1), ("one graph", 2)]
)
def test_all_lengths_through_a_decoder_layer_need_few_kernels(name, batch):
    function, specs_for = PIECES[name]
    products, others = count_kernels(function, partial(specs_for, batch))
    assert max(products.values()) <= 24, products
    assert max(others.values()) <= 4, others


def test_all_lengths_of_a_cache_need_few_kernels():
    products, others = count_kernels(layers.attention, partial(layers.of_decode, 1))
    assert not products
    assert max(others.values()) <= 4, others


@pytest.mark.parametrize(("queries", "length"), [(1, 1), (1, 3), (1, 131), (1, 514), (4, 37), (24, 70)])
def test_attention_is_right_on_padded_rows(device, queries, length):
    q, k, v = (
        normal(1, 2, n, 64, dtype=hs.bfloat16, seed=at) for at, n in enumerate((queries, length, length))
    )
    check(device, layers.attention, q, k, v, error=2**-7)


def test_a_cache_and_its_new_token_share_kernels_between_lengths(device):
    def weights(cache, new):
        return hs.softmax(hs.concat([cache, new], axis=0), axis=0)

    plans = [check(device, weights, normal(n, 32), normal(1, 32), error=1e-5) for n in (40, 77)]
    assert region_holds(plans[0].schedule, plans[1].schedule.facts.values)


def test_a_map_of_padded_rows_keeps_its_vectors(device):
    def stored(s):
        s["outer"].compute_root()
        hs.auto_schedule(s)

    def function(x):
        return hs.max((x[:, :1] * x[:, 1]).named("outer"), axis=1)

    x = normal(37, 4)
    program = hs.jit(function, schedule=stored, device=device)
    assert (program(x) == (x[:, :1] * x[:, 1]).max(axis=1)).all()
    assert "ld.global.v4" in program.lower(x).kernels[1].ptx
