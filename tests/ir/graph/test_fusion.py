import re

import pytest

from hopsack.ir.dtypes import float32
from hopsack.ir.errors import DefinitionError
from hopsack.ir.graph import ops as hs
from hopsack.ir.graph.fusion import Fusion
from hopsack.ir.graph.nodes import View, names
from hopsack.ir.graph.printer import key, replay
from hopsack.ir.index import symbol


def started():
    f = Fusion()
    return f, f.input("x", ("M", 4), float32)


def test_a_shape_has_ints_for_fixed_sizes_and_indices_for_the_rest():
    _, x = started()
    assert x.shape[0] is symbol("M") and type(x.shape[1]) is int
    assert (x.ndim, str(x.size), x.dtype) == (2, "4*M", float32)


def test_an_input_or_a_repeated_output_is_copied():
    f, x = started()
    y = x + 1
    first, again, passed = f.output(y), f.output(y), f.output(x)
    assert first is y
    assert f.graph().outputs == (y.node, again.node, passed.node)
    assert [copy.node.operands for copy in (again, passed)] == [(y.node,), (x.node,)]
    assert isinstance(again.node.operation, View)


def test_a_second_name_goes_to_a_copy():
    f, x = started()
    y = (x + 1).named("a")
    assert y.named("a") is y
    f.output(y.named("b") * x.named("c"))
    assert [node.name for node in f.graph().nodes() if node.name] == ["x", "a", "b", "c"]


def test_every_node_has_a_name_of_its_own():
    f, x = started()
    f.output(hs.exp(hs.exp(hs.log2(x)).named("exp0")).named("output0") + hs.exp(x))
    assert list(names(f.graph()).values()) == ["x", "log2_0", "exp0", "output0", "exp1", "output1"]


def test_constants_serve_any_fusion():
    ramp = hs.arange(4) * 0.5
    for _ in range(2):
        f, x = started()
        assert f.output(ramp + x).fusion is f


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda f, x: f.input("a b", (1,), float32), "'a b' cannot name a tensor"),
        (lambda f, x: f.input("y", ("2n",), float32), "'2n' cannot name a size"),
        (lambda f, x: (x + 1).named("p.max"), "'p.max' cannot name a tensor"),
        (lambda f, x: Fusion(name=""), "'' cannot name a fusion"),
        (lambda f, x: f.scalar("x", float32), "already has a tensor named x"),
        (lambda f, x: (x + 1).named("x"), "already has a tensor named x"),
        (lambda f, x: (f.output(hs.ones(4).named("x")), f.graph()), "already has a tensor named x"),
        (lambda f, x: f.input("y", (-1,), float32), "input y: -1 is not a size"),
        (lambda f, x: f.input("y", (x.shape[0] + 1,), float32), "must be an int or a lone name"),
        (lambda f, x: f.input("y", (1,) * 9, float32), "rank 9 is asked for; the most is 8"),
        (lambda f, x: f.input("y", (1,), "half"), "'half' is not an element type"),
        (lambda f, x: f.output(1.0), "output: expected a tensor, but got 1.0"),
        (lambda f, x: Fusion().output(x), "belongs to another fusion"),
        (lambda f, x: f.graph(), "has no output"),
        (lambda f, x: (f.output(hs.ones("N")), f.graph()), "has the size N. Its run-time sizes are: M."),
    ],
)
def test_a_bad_declaration_is_refused(action, message):
    with pytest.raises(DefinitionError, match=re.escape(message)) as caught:
        action(*started())
    assert caught.value.location == (__file__, action.__code__.co_firstlineno)


def test_a_refused_declaration_leaves_its_name_free():
    f, _ = started()
    with pytest.raises(DefinitionError):
        f.input("y", (-1,), float32)
    f.output(f.input("y", (1,), float32))
    assert [node.name for node in f.graph().inputs] == ["x", "y"]


MAX_OPERATIONS = 20_000


@pytest.fixture
def lower_limit(monkeypatch):
    monkeypatch.setattr("hopsack.ir.graph.fusion.MAX_OPERATIONS", MAX_OPERATIONS)


def test_the_deepest_fusion_is_handled_without_recursion_and_a_deeper_one_refused(lower_limit):
    f, x = started()
    for _ in range(MAX_OPERATIONS):
        x = x + x
    with pytest.raises(DefinitionError, match="at most 20,000 operations"):
        x + x
    f.output(x)
    graph = f.graph()
    assert len(set(names(graph).values())) == MAX_OPERATIONS + 1
    assert replay(graph).count("hs.add") == MAX_OPERATIONS
    assert len(key(graph)) == 64


def test_operations_on_constants_count_too(lower_limit):
    f, x = Fusion(), hs.ones(1)
    for _ in range(MAX_OPERATIONS):
        x = -x
    f.output(x)
    with pytest.raises(DefinitionError, match="at most 20,000 operations"):
        f.graph()
