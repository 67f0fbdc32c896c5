"""Kernels are named for what the user computes, and their loop nests print each value once."""

import re

import pytest

import hopsack as hs

PROMPT, QUERY, CACHE = (hs.Spec((32, length, 64), hs.float16) for length in (1024, 1, 16384))


@pytest.mark.parametrize(
    ("options", "arrays", "names"),
    [
        ({"causal": True}, [PROMPT] * 3, ["hs_matmul_max_exp_sum"]),
        ({"score": lambda s, *_: hs.tanh(s)}, [PROMPT] * 3, ["hs_matmul_tanh_max_exp"]),
        ({}, [QUERY, CACHE, CACHE], ["hs_matmul_max_exp_sum", "hs_max_exp_sum"]),
    ],
)
def test_the_repairs_of_online_are_not_named_and_are_printed_once(options, arrays, names):
    plan = hs.jit(lambda q, k, v: hs.attention(q, k, v, **options)).lower(*arrays)
    assert [kernel.name for kernel in plan.kernels] == names
    for statement in plan.loop_nest.split(":\n"):
        values = re.findall(r"^ *t\d+ = (.*)", statement, re.M)
        assert len(values) == len(set(values))
