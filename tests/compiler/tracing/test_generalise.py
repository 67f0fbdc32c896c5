import math
import random

import numpy as np
import pytest

from hopsack.compiler.tracing.trace import trace
from hopsack.ir.dtypes import float32, int64
from hopsack.ir.graph import ops as hs
from hopsack.ir.graph.printer import key
from hopsack.ir.specs import Spec
from tests.support.operation_cases import CASES
from tests.support.reference import evaluate


def traced(function, *shapes, dtype=float32):
    return trace(function, [Spec(shape, dtype) for shape in shapes], {}).fusion.graph()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_operation_keeps_its_meaning(case):
    case.check(evaluate(case.traced().graph(), *case.inputs))


def flattened_linear(x, w):
    batch, length, width = x.shape
    return hs.reshape(hs.reshape(x, (batch * length, width)) @ w.T, (batch, length, -1))


def attention(x, w):
    batch, length, _ = x.shape
    heads = (hs.reshape(part, (batch, length, -1, 4)) for part in hs.split(hs.linear(x, w), 3, axis=-1))
    q, k, v = (hs.permute_dims(part, (0, 2, 1, 3)) for part in heads)
    scores = hs.where(hs.tril(hs.ones((length, length))), q @ k.mT, -math.inf)
    return hs.reshape(hs.permute_dims(hs.softmax(scores) @ v, (0, 2, 1, 3)), (batch, length, -1))


def group_norm(x):
    groups = hs.reshape(x, (x.shape[0], -1, 4))
    return hs.reshape(hs.layer_norm(groups, eps=1e-5), x.shape) + x


@pytest.mark.parametrize(
    ("function", "first", "second"),
    [
        (lambda x, w, b: hs.gelu(x @ w.T + b), [(8, 8), (8, 8), (8,)], [(12, 6), (5, 6), (5,)]),
        (lambda x: x - hs.mean(x, axis=1, keepdims=True), [(512, 256)], [(768, 96)]),
        (lambda x, y: x * y, [(4, 1), (1, 4)], [(3, 1), (1, 7)]),
        (lambda x: hs.multiply(*hs.split(x, 2, axis=1)), [(4, 8)], [(3, 10)]),
        (lambda x: x[:, 0 : x.shape[1]][::-1], [(4, 8)], [(3, 10)]),
        (lambda x: x[1:] - x[:-1], [(4, 8)], [(3, 10)]),
        (lambda x, table: x + table[: x.shape[0]], [(4, 8), (20, 8)], [(7, 3), (9, 3)]),
        (lambda x: x * hs.arange(x.shape[1]) + hs.zeros(x.shape), [(4, 4)], [(3, 10)]),
        (lambda x, y: hs.broadcast_to(y, x.shape) + x, [(4, 4), (4,)], [(3, 10), (10,)]),
        (lambda x, y: hs.argmax(hs.concat([x, y])), [(4, 4), (4, 4)], [(3, 5), (2, 5)]),
        (flattened_linear, [(4, 4, 4), (4, 4)], [(2, 3, 5), (7, 5)]),
        (attention, [(2, 8, 8), (24, 8)], [(3, 5, 6), (36, 6)]),
        (group_norm, [(4, 16)], [(3, 8)]),
    ],
)
def test_calls_of_different_sizes_share_a_graph(function, first, second):
    graph = traced(function, *first)
    assert key(graph) == key(traced(function, *second))
    assert all(size.terms or size.constant == 1 for node in graph.inputs for size in node.shape)


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (lambda x, w: x @ w, [(8, 8), (8, 8)], "[(x_0, x_1), (x_1, w_1)]"),
        (lambda x: x + x.T, [(8, 8)], "[(x_0, x_0)]"),
        (lambda x, y: x + y, [(8, 1), (1, 8)], "[(x_0, 1), (1, y_1)]"),
        (lambda x, x_0: x + x_0, [(8,), (8,)], "[(x_0_,), (x_0_,)]"),
        (lambda x, y: x[1:] + y, [(2, 3), (5, 3)], "[(2, x_1), (y_0, x_1)]"),
        (lambda x, y: hs.concat([x, x]) + y, [(2, 3), (4, 3)], "[(2, x_1), (4, x_1)]"),
        (lambda x: x[9:], [(4, 3)], "[(4, x_1)]"),
    ],
)
def test_sizes_are_tied_or_fixed_only_where_the_graph_needs_it(function, shapes, expected):
    assert str([node.shape for node in traced(function, *shapes).inputs]) == expected


def test_a_size_used_as_a_number_is_part_of_the_key():
    assert len({key(traced(lambda x: x / x.shape[0], (size,))) for size in (4, 5)}) == 2


def random_shape(rng, size):
    shape = []
    while size > 1 and len(shape) < 3:
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= shape[-1]
    shape.append(size)
    if size and rng.random() < 0.5:
        shape[rng.randrange(len(shape))] = -1
    return tuple(shape)


def random_slice(rng, size):
    start, stop = (rng.choice([None, rng.randint(-size - 1, size + 1)]) for _ in range(2))
    return slice(start, stop, rng.choice([None, None, 2, -1])) if rng.random() < 0.4 else slice(None)


def random_step(xp, rng, x, others):
    """One more operation on `x`, chosen from sizes alone, so that NumPy and a trace choose the same."""
    axis, other = rng.randrange(x.ndim), rng.choice(others)
    alike = [y for y in others if y.size == x.size] or [x]
    steps = [
        lambda: xp.reshape(x, random_shape(rng, x.size)),
        lambda: xp.reshape(x, random_shape(rng, x.size)),
        lambda: x + xp.reshape(rng.choice(alike), x.shape),
        lambda: xp.permute_dims(x, rng.sample(range(x.ndim), x.ndim)),
        lambda: x[tuple(random_slice(rng, size) for size in x.shape)],
        lambda: rng.choice(xp.split(x, 2 - x.shape[axis] % 2, axis=axis)),
        lambda: xp.concat([x, xp.flip(x)], axis=axis),
        lambda: xp.sum(x, axis=axis, keepdims=True) - x,
        lambda: x + xp.arange(x.shape[-1]),
        lambda: xp.broadcast_to(xp.sum(x, axis=axis, keepdims=True), x.shape),
        lambda: x @ other if other.ndim > 1 and other.shape[:-1] == x.shape[-1:] else x,
        lambda: (
            x * other
            if all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], other.shape[::-1], strict=False))
            else x
        ),
    ]
    return rng.choice(steps)()


def random_program(xp, seed, *values):
    rng, values = random.Random(seed), list(values)
    for _ in range(8):
        values.append(random_step(xp, rng, rng.choice(values[-3:]), values))
    return values[-3:]


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_random_programs_keep_their_meaning(first_seed):
    for seed in range(first_seed, first_seed + 100):
        rng = np.random.default_rng(seed)
        arrays = [
            rng.integers(-9, 9, rng.choice([1, 2, 2, 3, 4, 4, 6], rng.integers(1, 4))) for _ in range(3)
        ]
        graph = traced(
            lambda *x, seed=seed: random_program(hs, seed, *x), *(x.shape for x in arrays), dtype=int64
        )
        for found, expected in zip(evaluate(graph, *arrays), random_program(np, seed, *arrays), strict=True):
            np.testing.assert_array_equal(found, expected, f"seed {seed}", strict=True)
