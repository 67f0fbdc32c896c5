"""Flat functions agree with the indices that they were made of."""

from itertools import product

from hopsack.ir.flat import flatten, flatten_groups
from hopsack.ir.index import index, symbol


def test_a_flat_function_gives_what_evaluate_does():
    m, n, stride = symbol("m"), symbol("it's {n}"), symbol("x.strides[0]", -9, 9)
    results = [
        index(0),
        index(-3),
        m,
        2 - m * n,
        m // n,
        (m + 1) % n,
        (m ^ n) // 2,
        stride.max(-stride).min(m),
    ]
    results += [m % 2 == 0, stride * 4 < m // n]
    flat = flatten(results)
    for numbers in product(range(5), range(5), (-9, 0, 2)):
        values = dict(zip((m.name, n.name, stride.name), numbers, strict=True))
        assert flat(values) == tuple(result.evaluate(values) for result in results)
    assert flatten([])({}) == ()


def test_groups_come_back_apart():
    m = symbol("m")
    assert flatten_groups([m // 2], [], [m // 2 + 1, m > 3])({"m": 7}) == ((3,), (), (4, True))
