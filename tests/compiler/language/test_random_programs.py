"""Random nests of branches, loops and jumps give in a kernel what they give in Python."""

import itertools
import random
import runpy

import numpy as np
import pytest

import hopsack as hs
from tests.support.written import launch

VARIABLES = "abc"


def random_function(seed):
    draw, numbers = random.Random(seed), itertools.count()

    def value(names):
        return f"({draw.choice(names)} {draw.choice('+-*^')} {draw.choice([*names, *'1237'])}) % 23"

    def test(names):
        simple = [f"{value(names)} {draw.choice(['<', '>', '!='])} {draw.randrange(23)}" for _ in range(2)]
        return draw.choice([*simple, " and ".join(simple), " or ".join(simple), "True", "False"])

    def block(depth, names, in_loop):
        lines = [line for _ in range(draw.randint(1, 3)) for line in statement(depth, names, in_loop)]
        if depth < 3 and draw.random() < 0.3:
            lines.append(draw.choice([f"return {value(names)}", *["break", "continue"] * 2 * in_loop]))
        return [f"    {line}" for line in lines]

    def statement(depth, names, in_loop):
        i = f"i{next(numbers)}"
        match draw.randrange(8) if depth else draw.randrange(6, 8):
            case 0 | 1:
                return [f"if {test(names)}:", *block(depth - 1, names, in_loop)]
            case 2:
                arms = [block(depth - 1, names, in_loop) for _ in range(2)]
                return [f"if {test(names)}:", *arms[0], "else:", *arms[1]]
            case 3 | 4:
                items = draw.choice(["range(3)", "range(n % 4, -1, -2)", "range(n % 3)", "(2, 5)"])
                return [f"for {i} in {items}:", *block(depth - 1, [*names, i], True)]
            case 5:
                head = [f"{i} = 0", f"while {i} < 3 and ({test(names)}):", f"    {i} += 1"]
                return [*head, *block(depth - 1, [*names, i], True)]
            case 6:
                return [f"{draw.choice(VARIABLES)} = {value(names)}"]
        return [f"{', '.join(draw.sample(VARIABLES, 2))} = {draw.choice(names)}, {draw.choice(names)}"]

    body = block(3, [*VARIABLES, "n"], False)
    return "\n".join(["def f(n):", "    a, b, c = 1, n, 4", *body, "    return a + 100 * b + 10_000 * c\n"])


@pytest.mark.parametrize("seed", range(12))
def test_python_and_the_kernel_agree(device, tmp_path, seed):
    (path := tmp_path / "random_function.py").write_text(random_function(seed))
    function = runpy.run_path(str(path))["f"]

    def each(y):
        y[hs.block.rank] = function(hs.block.rank)

    launch(each, device, y := np.zeros(40, np.int64), block=40)
    assert y.tolist() == list(map(function, range(40)))
