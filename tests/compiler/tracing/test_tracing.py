import numpy as np
import pytest

from hopsack.compiler.tracing.trace import trace
from hopsack.ir.dtypes import bfloat16, float32, float64, int32
from hopsack.ir.errors import DefinitionError
from hopsack.ir.graph import ops as hs
from hopsack.ir.graph.nodes import names
from hopsack.ir.specs import Spec
from tests.support.reference import evaluate


def inputs(traced):
    return [(node.name, node.dtype) for node in traced.fusion.graph().inputs]


def test_arrays_and_scalars_become_inputs_named_after_parameters():
    def layer(x, repeats, scale, *rest, mode, shift, skip=None, **others):
        assert (x.shape, repeats, mode, skip) == ((2, 3), 2, "fast", (1, None))
        assert all(type(size) is int for size in x.shape)
        return x * scale + rest[1] + shift + others["w"]

    x = Spec((2, 3), float32)
    traced = trace(
        layer, [x, 2, 0.5, True, x], {"shift": np.int32(1), "mode": "fast", "w": x, "skip": (1, None)}
    )
    assert inputs(traced) == [
        ("x", float32),
        ("scale", float64),
        ("rest1", float32),
        ("shift", int32),
        ("w", float32),
    ]
    assert traced.fusion.graph().name == "layer"


def test_parameters_that_cannot_be_names_get_others():
    x = Spec((2,), float32)
    traced = trace(lambda *x, **more: x[0] + more["x0"] + more["a b"], [x], {"x0": x, "a b": x})
    assert [name for name, _ in inputs(traced)] == ["x0", "x0_", "arg2"]


def test_one_tensor_is_told_from_a_tuple_of_one():
    x = Spec((2,), float32)
    assert trace(hs.exp, [x], {}).definition.single
    assert not trace(lambda x: (x,), [x], {}).definition.single
    assert len(trace(lambda x: [x, x], [x], {}).fusion.graph().outputs) == 2


@pytest.mark.parametrize("result", [None, 1.0, (), {"y": 1}])
def test_anything_but_tensors_is_refused_as_a_result(result):
    with pytest.raises(
        DefinitionError, match=r"must return a tensor, or tensors and constants in .* but gave"
    ):
        trace(lambda x: result, [Spec((2,), float32)], {})


def test_a_tensor_kept_from_another_trace_is_refused():
    kept = []

    def leaky(x):
        kept.append(x)
        return x + kept[0]

    trace(leaky, [Spec((2,), float32)], {})
    with pytest.raises(DefinitionError, match="belong to different fusions"):
        trace(leaky, [Spec((2,), float32)], {})


def test_branching_on_a_float_points_to_where():
    with pytest.raises(DefinitionError, match=r"cannot branch on .*`where\("):
        trace(lambda x, p: x if p > 0 else -x, [Spec((2,), float32), 0.1], {})


@pytest.mark.parametrize(("dtype", "result"), [(bfloat16, bfloat16), (float64, float64), (int32, float32)])
def test_a_python_float_does_not_widen_and_loses_no_precision(dtype, result):
    def function(x, a, b):
        return x * hs.where(a > 0, (1 - a) / b**2, 0.0)

    graph = trace(function, [Spec((2,), dtype), 0.0, 0.0], {}).fusion.graph()
    (found,) = evaluate(graph, np.ones(2, dtype.numpy), 1 - 1e-12, 0.3)
    np.testing.assert_array_equal(found, np.full(2, (1 - (1 - 1e-12)) / 0.3**2, result.numpy), strict=True)


def test_a_python_float_is_not_rounded_to_the_narrow_type_that_it_meets():
    graph = trace(lambda x, a: x * a - x, [Spec((), bfloat16), 0.0], {}).fusion.graph()
    assert evaluate(graph, np.array(1, bfloat16.numpy), 1 + 2**-20) == (2**-20,)


def test_a_python_float_serves_as_an_option():
    def function(x, eps, fill):
        return hs.pad(hs.rms_norm(x, eps=eps), 1, constant_values=fill), hs.full(2, fill)

    graph = trace(function, [Spec((1,), bfloat16), 0.0, 0.0], {}).fusion.graph()
    padded, filled = evaluate(graph, np.ones(1, bfloat16.numpy), 3.0, 7.0)
    np.testing.assert_array_equal(padded, np.array([7, 0.5, 7], bfloat16.numpy), strict=True)
    np.testing.assert_array_equal(filled, np.array([7, 7], np.float32), strict=True)


def test_a_numpy_scalar_keeps_its_type():
    graph = trace(hs.multiply, [Spec((2,), bfloat16), np.float64(2)], {}).fusion.graph()
    assert graph.outputs[0].dtype is float64


def test_names_and_lines_survive_the_trace():
    def function(x):
        return hs.softmax((x * 2).named("scaled")).named("p")

    graph = trace(function, [Spec((4, 8), float32)], {}).fusion.graph()
    assert {"x", "scaled", "p", "p.max", "p.sum"} <= set(names(graph).values())
    assert graph.outputs[0].location == (__file__, function.__code__.co_firstlineno + 1)
