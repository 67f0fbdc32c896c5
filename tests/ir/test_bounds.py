"""The bounds of an index, and the span that solves one for a loop, agree with enumeration."""

from random import Random

import numpy as np

from hopsack.ir.bounds import greatest, least, never_falls, span
from hopsack.ir.index import index, maximum, minimum, symbol

SIZES = {"step": 7, "lane": 4, "row": 6}
STEP, LANE, ROW = SYMBOLS = [symbol(name, 0, size - 1) for name, size in SIZES.items()]
POINTS = dict(zip(SIZES, np.indices(tuple(SIZES.values())), strict=True))


def random_index(dice, depth):
    if not depth:
        return dice.choice(SYMBOLS) * dice.choice((-4, -1, 1, 1, 3)) + dice.randint(-9, 9)
    a, b, number = (
        random_index(dice, depth - 1),
        random_index(dice, dice.randrange(depth)),
        dice.randint(2, 5),
    )
    return dice.choice([a + b, a - b, a * b, minimum(a, b), maximum(a, b), a // number, a % number, -a])


def indices():
    return [random_index(Random(seed), 1 + seed % 3) for seed in range(600)]


def values(value):
    return np.broadcast_to(value.evaluate(POINTS), tuple(SIZES.values()))


def test_no_value_passes_a_bound():
    found = 0
    for value in indices():
        for bound, sign in ((greatest(value, {"lane"}), 1), (least(value, {"lane"}), -1)):
            if bound is not None:
                found += 1
                assert "lane" not in bound.symbols and (sign * values(bound - value) >= 0).all(), value
    assert found > 900


def test_an_index_is_negative_outside_its_span():
    shortened = 0
    for value in indices():
        first, end = span(value, "step", index(SIZES["step"]))
        is_outside = (POINTS["step"] < values(first)) | (POINTS["step"] >= values(end))
        assert "step" not in first.symbols | end.symbols and (values(value)[is_outside] < 0).all(), value
        assert (values(first) >= 0).all() and (values(end) <= SIZES["step"]).all(), value
        shortened += is_outside.any()
    assert shortened > 100


def test_the_span_of_a_line_or_a_quotient_is_exact():
    for value in (3 * ROW - 2 * STEP, 2 * STEP - ROW, ROW // 2 - (STEP + 1) // 3, STEP // 2 - ROW):
        first, end = map(values, span(value, "step", index(SIZES["step"])))
        np.testing.assert_array_equal((first <= POINTS["step"]) & (POINTS["step"] < end), values(value) >= 0)


def test_what_never_falls_does_not():
    rising = [value for value in indices() if "step" in value.symbols and never_falls(value, "step")]
    assert len(rising) > 50
    assert [value for value in rising if (np.diff(values(value), axis=0) < 0).any()] == []
