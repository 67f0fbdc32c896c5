import operator
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hopsack.ir.errors import DefinitionError
from hopsack.ir.index import ceil_div, index, maximum, minimum, symbol

RANGES = {"a": (0, 7), "b": (0, 3), "c": (-5, 40), "n": (1, 6)}
a, b, c, n = (symbol(name, *bounds) for name, bounds in RANGES.items())
GRID = dict(zip(RANGES, np.meshgrid(*(np.arange(lo, hi + 1) for lo, hi in RANGES.values())), strict=True))

numbers = st.sampled_from([-3, -1, 0, 1, 2, 3, 4, 6, 8, 12, 32]).map(lambda k: (index(k), k))
divisors = st.sampled_from(
    [(index(k), k) for k in (1, 2, 3, 4, 8, 12, 32)]
    + [(n, GRID["n"]), (4 * n, 4 * GRID["n"]), (n + 1, GRID["n"] + 1)]
)
leaves = st.sampled_from([(x, GRID[x.name]) for x in (a, b, c, n)]) | numbers


def both(ours, theirs, left, right):
    return st.builds(lambda x, y: (ours(x[0], y[0]), theirs(x[1], y[1])), left, right)


def grow(inner):
    return st.one_of(
        *(both(op, op, inner, inner) for op in (operator.add, operator.add, operator.sub, operator.mul)),
        both(operator.mul, operator.mul, inner, numbers),
        *(both(op, op, inner, divisors) for op in (operator.floordiv, operator.mod) * 2),
        both(lambda x, d: x // d * d + x % d, lambda x, d: x + 0 * d, inner, divisors),
        both(minimum, np.minimum, inner, inner),
        both(maximum, np.maximum, inner, inner),
        both(lambda x, y: (x % 8) ^ (y % 4), lambda x, y: (x % 8) ^ (y % 4), inner, inner),
    )


expressions = st.recursive(leaves, grow, max_leaves=8)


@settings(max_examples=600, derandomize=True, deadline=None)
@given(expressions, expressions)
def test_simplified_indices_agree_with_numpy(first, second):
    (x, expected), (y, other) = first, second
    assert np.all(x.evaluate(GRID) == expected)
    assert x.lo <= np.min(expected) and np.max(expected) <= x.hi
    assert np.all((x < y).evaluate(GRID) == (expected < other))
    assert np.all(
        x.substitute({"a": 2 * b + 1}).evaluate(GRID) == x.evaluate(GRID | {"a": 2 * GRID["b"] + 1})
    )
    assert np.all(pickle.loads(pickle.dumps(x)).evaluate(GRID) == expected)
    assert np.all(eval(str(x), {"min": np.minimum, "max": np.maximum}, GRID) == expected)


def test_equal_indices_are_one_object():
    assert (a + 2 * b) - b is b + a


def test_digits_come_apart_without_division():
    assert (8 * c + a) // 8 is c
    assert (8 * c + a) % 8 is a
    assert (8 * c + a) // (8 * n) is c // n
    assert ceil_div(8 * n, 8) is n


def test_fused_axes_come_back_together():
    stride = symbol("stride")
    assert c // n * n * stride + c % n * stride is c * stride


def test_the_elements_of_an_aligned_vector_share_a_guard():
    assert (8 * c + a < 8 * n) == (c < n)


def test_python_cannot_branch_on_a_run_time_size():
    with pytest.raises(DefinitionError, match="only at run time"):
        bool(n < 3)
