"""A function of integers gives in a kernel what it gives in Python."""

from collections import namedtuple

import numpy as np
import pytest

import hopsack as hs
from tests.support.written import launch

Pair = namedtuple("Pair", "low high")


def collatz(n):
    steps = 0
    while n > 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def first_factor(n):
    for factor in range(2, n):
        if n % factor == 0:
            return factor
    return -1


def nested_jumps(n):
    total = 0
    for i in range(n):
        if i % 3 == 0:
            continue
        for j in range(10, -n, -3):
            if j < i - 5:
                break
            if i * j == 28:
                return -total
            total += j
        if total > 150:
            break
        total += 1
    return total


def swap(n):
    a, b = 0, 1
    for _ in range(n):
        a, b = b, a + b
    return a


def only_a_return_gets_out(n):
    while True:
        if n % 7 == 0:
            return n
        n += 3


def unrolled_jumps(n):
    total = 0
    for step, weight in enumerate((3, 5, 7, 11, 13)):
        if n % weight == 0:
            continue
        if total > n:
            break
        if n == 17 + step:
            return 1000
        total += weight
    return total


def branches(n):
    if n < 0:
        kind = -1
    elif 3 <= n < 9 or (n > 20 and not n & 1):
        kind = 10
    else:
        return n in (1, 9, 11)
    return kind * (n or 5)


def widening(n):
    value, other = 1, 0
    for _ in range(n):
        other = value
        value = value * 0.5 + 1
    return other


def pieces(n):
    def clamp(x, bounds=Pair(2, 9)):  # noqa: B008
        return min(max(x, bounds.low), bounds.high) + n

    bounds = Pair(n // 4, 12) if n % 2 else Pair(0, n)
    first, *rest = [clamp(n - k, bounds) for k in range(4) if k != 2]
    table = {"scale": lambda x: abs(x) * 2}
    return clamp(first) + table["scale"](sum(rest)) + any(x > 20 for x in rest) * (half := n // 2) + half


def backwards(n):
    total = 0
    for i in reversed(range(2, n, 3)):
        total = total * 2 + i
    for i in reversed(range(n, 30, -2)):
        total = total * 2 - i
    return total


def containers(n):
    items = alias = [n]
    alias += [1]
    table = {name: n % k for name, k in (("a", 3), ("b", 4))}
    found = (table["a"], n % 2) in [(0, 1), (2, 0)]
    return sum(items) + 100 * found + 200 * (n in {4, 5}) + 400 * (7 in items) + 800 * (items != [9, 1])


class Magnitude:
    def __call__(self, n):
        return n if n > 0 else -n


def built_ins(n):
    return any([n]) * 10 + all([n]) * 100 + round(n / 2) + sum(map(Magnitude(), (n, n - 9)))


@pytest.mark.parametrize(
    "function",
    [
        collatz,
        first_factor,
        nested_jumps,
        swap,
        only_a_return_gets_out,
        unrolled_jumps,
        branches,
        widening,
        pieces,
        backwards,
        containers,
        built_ins,
    ],
)
def test_python_and_the_kernel_agree(device, function):
    def each(x, y):
        y[hs.block.rank] = function(x[hs.block.rank])

    x, y = np.arange(-3, 37, dtype=np.int32), np.zeros(40)
    launch(each, device, x, y, block=40)
    np.testing.assert_array_equal(y, [function(n) for n in x.tolist()])


@pytest.mark.parametrize("x", [np.uint8([0, 250]), np.uint32([0, 2**32 - 1]), np.float64([0.5, 3e9])])
def test_int_gives_a_wide_signed_integer(device, x):
    def each(x, y):
        y[hs.block.rank] = int(x[hs.block.rank]) * 2 - 1

    launch(each, device, x, y := np.zeros(2), block=2)
    assert y.tolist() == [int(n) * 2 - 1 for n in x]


def test_and_does_not_evaluate_what_it_guards(device):
    def guarded(x, y):
        i = hs.block.rank
        y[i] = i < len(x) and x[i] > 1

    y = np.ones(6, bool)
    launch(guarded, device, np.arange(3), y, block=6)
    assert y.tolist() == [False, False, True, False, False, False]


def test_a_constant_chooses_code_while_compiling():
    @hs.kernel(device="sim")
    def fill(y, mode, bias=None):
        y[0] = {"one": 1, "two": 2}[mode]
        if bias is not None:
            y[0] += bias[0]

    y = np.zeros(1)
    fill(y, "two", grid=1, block=1)
    assert y[0] == 2
    fill(y, "one", bias=np.full(1, 5.0), grid=1, block=1)
    assert y[0] == 6


def test_lambdas_on_one_line_are_told_apart():
    larger, smaller = (lambda a, b: a if a > b else b), (lambda a, b: a if a < b else b)

    def both(y):
        y[0], y[1] = larger(y[0], y[1]), smaller(y[0], y[1])

    hs.kernel(both, device="sim")(y := np.array([1, 2]), grid=1, block=1)
    assert y.tolist() == [2, 1]
