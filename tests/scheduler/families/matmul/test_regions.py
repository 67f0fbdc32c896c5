"""Sizes that get one geometry share a region, and all lengths together need few kernels."""

import re
from collections import defaultdict

import pytest

import hopsack as hs
from hopsack.codegen.lower import lower
from hopsack.ir.kernel import printer
from hopsack.scheduler.families.matmul import choose
from tests.support.automatic import region_holds
from tests.support.layers import HEAD, HEADS, HIDDEN, WIDTH

BF16 = hs.bfloat16
LENGTHS = [*range(1, 135), *range(135, 8193, 7)]
"""No bucket of these is narrower than 8, so they meet every one, and every alignment."""


def fusion(function, **shapes):
    f = hs.Fusion()
    f.output(function(*(f.input(name, shape, BF16) for name, shape in shapes.items())))
    return f, list(shapes.values())


def attention(q, k, v):
    """With a softmax, the products would not be this family's."""
    return (hs.relu(q @ k.mT).named("scores") @ v).named("mixed")


PROGRAMS = {
    "projection": lambda: fusion(lambda x, w: x @ w.T, x=("L", WIDTH), w=(3 * WIDTH, WIDTH)),
    "gate and up": lambda: fusion(
        lambda x, g, u: hs.silu(x @ g.T) * (x @ u.T), x=("L", WIDTH), g=(HIDDEN, WIDTH), u=(HIDDEN, WIDTH)
    ),
    "down and residual": lambda: fusion(
        lambda x, w, r: x @ w.T + r, x=("L", HIDDEN), w=(WIDTH, HIDDEN), r=("L", WIDTH)
    ),
    "weight's gradient": lambda: fusion(lambda dy, x: dy.T @ x, dy=("L", 512), x=("L", WIDTH)),
    "prefill": lambda: fusion(attention, q=(HEADS, "L", HEAD), k=(HEADS, "L", HEAD), v=(HEADS, "L", HEAD)),
    "decode": lambda: fusion(attention, q=(HEADS, 4, HEAD), k=(HEADS, "L", HEAD), v=(HEADS, "L", HEAD)),
}


def scheduled(f, shapes, length):
    s = hs.Schedule(f, *(hs.Spec([length if x == "L" else x for x in shape], BF16) for shape in shapes))
    hs.auto_schedule(s)
    return s


def variants(name, lengths):
    """Yields each length with a schedule whose region holds it, and schedules only if there is none."""
    f, shapes = PROGRAMS[name]()
    # Each size and stride is a constant or a multiple of the length.
    two, three = (scheduled(f, shapes, length).facts.values for length in (2, 3))
    known = []
    for length in lengths:
        values = {symbol: x + (three[symbol] - x) * (length - 2) for symbol, x in two.items()}
        s = next((s for s in known if region_holds(s, values)), None) or scheduled(f, shapes, length)
        known = [s, *(other for other in known if other is not s)]
        yield length, s


@pytest.mark.parametrize("name", PROGRAMS)
def test_all_lengths_take_few_kernels_and_few_searches(name):
    choose._menu.cache_clear()
    schedules = {s for _, s in variants(name, LENGTHS)}
    kernels = defaultdict(set)
    for s in {s.key(): s for s in schedules}.values():
        for kernel in lower(s).module.kernels:
            kernels[kernel.launch.name].add(printer.show(kernel))
    products = ["scores", "mixed"] if name in ("prefill", "decode") else [""]
    for product in products:
        assert 1 < sum(len(found) for kernel, found in kernels.items() if product in kernel) <= 24
    assert len(schedules) <= 100
    assert choose._menu.cache_info().misses <= 4 * len(products)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_length_in_a_region_would_have_got_that_schedule(name):
    f, shapes = PROGRAMS[name]()
    lengths = [*range(3, 60, 7), *range(384, 420, 4), *range(5000, 5100, 11)]
    found = dict(variants(name, lengths))
    assert len(set(found.values())) < len(lengths)
    for length, s in found.items():
        assert scheduled(f, shapes, length).key() == s.key()


def test_the_choice_does_not_depend_on_the_sizes_that_came_before():
    f, shapes = PROGRAMS["prefill"]()
    lengths, keys = [24, 700, 701, 4096], []
    for order in (lengths, lengths[::-1]):
        choose._menu.cache_clear()
        keys.append({length: scheduled(f, shapes, length).key() for length in order})
    assert keys[0] == keys[1]


def test_batches_share_searches():
    f, _ = fusion(lambda x, w: x @ w.mT, x=("B", "M", 1024), w=("B", 1024, 1024))
    choose._menu.cache_clear()
    for batch in range(33, 65):
        scheduled(f, [(batch, 512, 1024), (batch, 1024, 1024)], None)
    assert choose._menu.cache_info().misses == 4


def test_a_length_that_the_graph_fixes_gets_the_best_geometry():
    def estimate(stated, length):
        f, _ = fusion(lambda x, w: x @ w.mT, x=(stated, 3072), w=(768, 3072))
        notes = str(scheduled(f, [(length, 3072), (768, 3072)], None).notes)
        return float(re.search(r"puts that at ([\d.]+) us", notes)[1])

    choose._menu.cache_clear()
    fixed = {length: estimate(length, length) for length in range(300, 3000, 400)}
    assert choose._menu.cache_info().misses == 0
    gains = [estimate("M", length) - time for length, time in fixed.items()]
    assert min(gains) >= 0 and max(gains) > 0
