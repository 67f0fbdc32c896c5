"""Random nests of branches, loops and jumps give in a kernel what they give in Python."""

import itertools
import os
import random
import re
import runpy

import numpy as np
import pytest

import hopsack as hs
from tests.support.written import launch

VARIABLES = "abc"
PROGRAMS = int(os.environ.get("HOPSACK_RANDOM_KERNELS", 12))
STATE = "items, other, table, rest = [1, n], [n, 2], {3: n, 4: 5}, iter(range(99))"
HELD = "sum(items) + 3 * sum(other) + 7 * table[3] + 11 * next(rest)"
OBJECT_STATEMENTS = [
    "{v} = sum(k * x for k, x in enumerate(items, {c})) % 23",
    "{v} = any(x > {e} for x in items) + ({e} in other) + max(table.values()) % 23",
    "items = [{e}, items[0]]",
    "items = [{e}, {v}]; items[0] += 1",
    "items, other = other, items",
    "items = other",
    "items[1] = {e}",
    "table[3] = {e}",
    "{v} = table.get({e}, 1)",
    "{v} = next(rest)",
    "[{v} := {e} + k for k in (1, 2)]",
]
"""Some of these are right anywhere, and some must be refused under a run-time branch or loop."""


def random_function(seed, with_objects=False):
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
        i, either_way = f"i{next(numbers)}", "range(n % 5, 2, n % 2 * 3 - 2)"
        if with_objects and draw.random() < 0.3:
            text = draw.choice(OBJECT_STATEMENTS)
            return [text.format(v=draw.choice(VARIABLES), e=value(names), c=draw.choice("123"))]
        match draw.randrange(8) if depth else draw.randrange(6, 8):
            case 0 | 1:
                return [f"if {test(names)}:", *block(depth - 1, names, in_loop)]
            case 2:
                arms = [block(depth - 1, names, in_loop) for _ in range(2)]
                return [f"if {test(names)}:", *arms[0], "else:", *arms[1]]
            case 3 | 4:
                ranges = ["range(3)", "range(n % 4, -1, -2)", "range(n % 3)", either_way]
                items = draw.choice([*ranges, "(2, 5)"])
                return [f"for {i} in {items}:", *block(depth - 1, [*names, i], True)]
            case 5:
                head = [f"{i} = 0", f"while {i} < 3 and ({test(names)}):", f"    {i} += 1"]
                return [*head, *block(depth - 1, [*names, i], True)]
            case 6:
                return [f"{draw.choice(VARIABLES)} = {value(names)}"]
        return [f"{', '.join(draw.sample(VARIABLES, 2))} = {draw.choice(names)}, {draw.choice(names)}"]

    body = block(2 if with_objects else 3, [*VARIABLES, "n"], False)
    result = f"    return a + 100 * b + 10_000 * c + 1_000_000 * (({HELD}) % 1000)"
    return "\n".join(["def f(n):", "    a, b, c = 1, n, 4", f"    {STATE}", *body, result, ""])


def compare(text, device, folder):
    (path := folder / "random_function.py").write_text(text)
    function = runpy.run_path(str(path))["f"]

    def each(y):
        y[hs.block.rank] = function(hs.block.rank)

    launch(each, device, y := np.zeros(40, np.int64), block=40)
    assert y.tolist() == list(map(function, range(40))), text


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_python_and_the_kernel_agree(device, tmp_path, seed):
    compare(random_function(seed), device, tmp_path)


@pytest.mark.parametrize("batch", range(-(-PROGRAMS // 12)))
def test_with_pythons_objects_they_agree_or_the_kernel_is_refused(device, tmp_path_factory, batch):
    refusals = []
    for seed in range(40 * batch, 40 * batch + 40):
        try:
            compare(random_function(seed, with_objects=True), device, tmp_path_factory.mktemp("random"))
        except hs.DefinitionError as error:
            refusals.append(error.message)
    assert len(refusals) < 32
    for message in refusals:
        assert re.search("only while compiling|compile-time keys|How far this|may be the same list", message)
