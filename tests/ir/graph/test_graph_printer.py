import os
import subprocess
import sys

import numpy as np
import pytest

import hopsack as hs
from hopsack.ir.graph.nodes import names
from hopsack.ir.graph.printer import key, replay
from tests.support.operation_cases import CASES


def assert_replays(graph):
    variables = {}
    exec(replay(graph), variables)
    again = variables["f"].graph()
    assert key(again) == key(graph)
    assert list(names(again).values()) == list(names(graph).values())


def graph_of(function, shape=("M", "N"), dtype=hs.float32, name="fusion"):
    f = hs.Fusion(name=name)
    f.output(function(f.input("x", shape, dtype)))
    return f.graph()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_operation_replays(case):
    assert_replays(case.fusion().graph())
    assert_replays(case.traced().graph())


def test_the_source_reads_as_the_user_wrote_it():
    graph = graph_of(lambda x: hs.softmax(x[:, : x.shape[1] // 2] * 0.5, axis=0).named("p"))
    assert replay(graph).splitlines()[2:] == [
        "f = hs.Fusion()",
        'x = f.input("x", ("M", "N"), hs.float32)',
        "N = x.shape[1]",
        "view0 = x[:, :N // 2]",
        "multiply0 = hs.multiply(view0, 0.5)",
        'p = hs.softmax(multiply0, axis=0).named("p")',
        "f.output(p)",
    ]


def test_awkward_names_and_numbers_replay():
    f = hs.Fusion(name="awkward")
    x = f.input("f", ("hs", "f"), hs.bfloat16)
    alpha, beta = f.scalar("lambda", float), f.scalar("float", hs.float32)
    left, right = hs.split(x * (alpha + 1), 2, axis=1)
    y = left.named("left").named("again") + hs.zeros_like(right * 2) / x.shape[0] + x.shape[1]
    for number in (-0.0, -np.inf, np.nan, -np.nan, np.float32(0.1)):
        f.output(hs.copysign(y, number).astype(np.float16))
    f.output(f.output(beta) * f.output(f.output(y)).named("copy"))
    assert_replays(f.graph())


def test_the_key_tells_different_graphs_apart():
    graphs = [graph_of(lambda x, n=number: hs.copysign(x, n)) for number in (0.0, -0.0, np.nan, -np.nan, 123)]
    graphs += [
        graph_of(hs.exp),
        graph_of(hs.log),
        graph_of(lambda x: hs.exp(x).named("y")),
        graph_of(hs.exp, shape=("M", "M")),
        graph_of(hs.exp, shape=("M", 4)),
        graph_of(hs.exp, dtype=hs.float16),
        graph_of(lambda x: x - hs.exp(x)),
        graph_of(lambda x: hs.exp(x) - x),
        graph_of(lambda x: x[: x.shape[0] // 2]),
        graph_of(lambda x: hs.split(x, 2)[0]),
    ]
    assert len({key(graph) for graph in graphs}) == len(graphs)


def test_the_key_ignores_where_a_graph_was_made():
    first = graph_of(lambda x: hs.max(x), name="first")
    second = graph_of(lambda x: hs.max(x, axis=(1, 0)), name="second")
    assert key(first) == key(second)


def test_the_key_does_not_depend_on_the_hash_seed():
    script = (
        "from hopsack.ir.graph.printer import key\n"
        "from tests.support.operation_cases import CASES\n"
        "print([key(case.traced().graph()) for case in CASES])"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == str([key(case.traced().graph()) for case in CASES])
