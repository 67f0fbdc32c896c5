"""Whatever the cost model picks, for any shape, layout and epilogue, can be lowered and is right."""

import os
import random

import pytest

import hopsack as hs
from tests.support.matmuls import ORDERS, check, integers, operands

COUNT = int(os.environ.get("HOPSACK_RANDOM_MATMULS", "12"))
EPILOGUES = {
    "none": lambda y, row, column, full: y,
    "vectors": lambda y, row, column, full: y * row[:, None] + column,
    "full": lambda y, row, column, full: (y + full).astype(hs.bfloat16),
    "two": lambda y, row, column, full: (hs.relu(y + column).mT, (y * full).astype(hs.float32)),
    "narrow": lambda y, row, column, full: y > full,
}


def draw(seed, most):
    """A function, a shape, an order, a type and a batch."""
    chance = random.Random(seed)
    shape = [
        max(round(most ** chance.random() / step) * step, 1) for step in chance.choices((1, 8, 8, 64), k=3)
    ]
    dtype = chance.choice((hs.bfloat16, hs.bfloat16, hs.float16, hs.int8, hs.float8_e4m3fn))
    epilogue = EPILOGUES[chance.choice(list(EPILOGUES))]

    def function(a, b, row, column, full):
        return epilogue(a @ b, row, column, full)

    return function, shape, chance.choice(ORDERS), dtype, chance.choice(((), (), (3,)))


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_small_problem_is_exact(seed, device):
    function, (m, n, k), order, dtype, batch = draw(seed, 400)
    extras = integers((m,)), integers((n,)), integers((m, n))
    check(function, (*operands(m, n, k, order, dtype, batch), *extras), device)


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_large_problem_is_lowered(seed):
    function, (m, n, k), order, dtype, batch = draw(-1 - seed, 30_000)
    a = hs.Spec((*batch, m, k), dtype, (*[m * k] * len(batch), *((k, 1) if order[0] == "T" else (1, m))))
    b = hs.Spec((k, n), dtype, (n, 1) if order[1] == "T" else (1, k))
    extras = (hs.Spec(shape, hs.bfloat16) for shape in ((m,), (n,), (m, n)))
    plan = hs.jit(function).lower(a, b, *extras)
    assert k == 1 or any(kernel.params for kernel in plan.kernels)
