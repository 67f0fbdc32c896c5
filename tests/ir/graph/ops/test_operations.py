"""What the operations compute, by the reference evaluator, and the nodes that they are made of."""

import itertools

import numpy as np
import pytest

from hopsack.ir.dtypes import DTYPES, bfloat16, float8_e4m3fn, float16, float32, float64, int8, int32, uint64
from hopsack.ir.graph import ops as hs
from hopsack.ir.graph.fusion import Fusion
from hopsack.ir.graph.nodes import Contract, Elementwise, Reduce, names
from tests.support.operation_cases import CASES
from tests.support.reference import evaluate


def build(function, *shapes, dtype=float32):
    f = Fusion()
    f.output(function(*(f.input(f"x{at}", shape, dtype) for at, shape in enumerate(shapes))))
    return f.graph()


def functions(graph):
    return [n.operation.function for n in graph.nodes() if isinstance(n.operation, Elementwise)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_an_operation_agrees_with_numpy(case):
    case.check(evaluate(case.fusion().graph(), *case.inputs))


def test_the_cases_call_every_public_operation():
    called = {call.function.__name__ for case in CASES for call in case.fusion().graph().calls()}
    assert set(hs.__all__) - called == {"finfo", "iinfo"}  # which give no tensors


def test_activations_and_norms_agree_with_pytorch():
    torch = pytest.importorskip("torch")
    nn = torch.nn.functional
    x = np.random.default_rng(0).standard_normal((5, 33)) * 4
    for ours, theirs in [
        (hs.gelu, nn.gelu),
        (lambda x: hs.gelu(x, approximate="tanh"), lambda x: nn.gelu(x, approximate="tanh")),
        (hs.silu, nn.silu),
        (hs.log_softmax, lambda x: nn.log_softmax(x, -1)),
        (lambda x: hs.layer_norm(x, eps=0.1), lambda x: nn.layer_norm(x, (33,), eps=0.1)),
        (lambda x: hs.rms_norm(x, eps=0.1), lambda x: nn.rms_norm(x, (33,), eps=0.1)),
    ]:
        (found,) = evaluate(build(ours, ("M", "N"), dtype=float64), x)
        np.testing.assert_allclose(found, theirs(torch.from_numpy(x)).numpy(), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: x[1:, :-1] - x[:-1, 1:],
        lambda xp, x: x[::-2, 1::3],
        lambda xp, x: x[-1, -2:0:-1],
        lambda xp, x: x[x.shape[0] - 1, : x.shape[1] // 2],
        lambda xp, x: x[:, -(x.shape[1] // 2) :],
        lambda xp, x: xp.reshape(x, (x.shape[0], -1, 2)).mT,
        lambda xp, x: xp.reshape(x, (x.shape[1], x.shape[0])),
        lambda xp, x: xp.reshape(x[1:], (x.shape[0] - 1, 2, -1)),
        lambda xp, x: xp.reshape(x, (-1, 4)),
        lambda xp, x: xp.multiply(*xp.split(x, 2, axis=1)),
        lambda xp, x: xp.concat([x, xp.flip(x)], axis=1),
        lambda xp, x: xp.pad(x, ((0, x.shape[1]), (1, 1))),
        lambda xp, x: xp.arange(x.shape[1], 0, -1) * x / x.shape[0],
        lambda xp, x: xp.tril(x, k=x.shape[1] - x.shape[0]),
        lambda xp, x: xp.var(x, axis=0, correction=1),
        lambda xp, x: xp.argmax(x),
    ],
)
def test_one_graph_serves_every_run_time_size(function):
    graph = build(lambda x: function(hs, x), ("M", "N"), dtype=float64)
    for shape in [(2, 4), (5, 8), (6, 6)]:
        x = np.random.default_rng(0).standard_normal(shape)
        np.testing.assert_allclose(evaluate(graph, x)[0], function(np, x), rtol=1e-14, strict=True)


@pytest.mark.parametrize(
    ("function", "conditions"),
    [
        (lambda x: hs.max(x, axis=1), ["N >= 1"]),
        (lambda x: hs.argmin(x), ["M >= 1", "N >= 1"]),
        (lambda x: hs.reshape(x, ("M", -1, 64)), ["N % 64 == 0"]),
        (lambda x: hs.reshape(x, ("M", 4, 8)), ["N == 32"]),
        (lambda x: hs.split(x, 2)[1], ["M % 2 == 0"]),
        (lambda x: x[3, :5], ["M >= 4", "N >= 5"]),
        (lambda x: hs.softmax(x[::-1]) + hs.reshape(hs.reshape(x, -1), x.shape), []),
        (lambda x: (hs.max(x), x + 1)[1], []),
    ],
)
def test_what_run_time_sizes_must_satisfy_is_recorded(function, conditions):
    graph = build(function, ("M", "N"))
    assert [str(fact.condition) for fact in graph.requirements] == conditions
    assert all(__file__ in fact.reason for fact in graph.requirements)


def test_a_reshape_divides_only_the_axes_that_it_mixes():
    graph = build(lambda x: hs.reshape(x, ("B", -1, "D")), ("B", "S", 12, "D"))
    assert str(graph.outputs[0].operation.indices) == "(@0, @1 // 12, @1 % 12, @2)"


def test_narrow_floats_are_rounded_only_where_the_graph_says():
    x = np.array([[300]], np.float16)

    def result(function):
        return evaluate(build(function, (1, 1), dtype=float16), x)[0].item()

    assert result(lambda x: x * x / x) == 300
    assert result(lambda x: (x * x).astype(float16) / x) == np.inf
    assert result(lambda x: (x * x) @ (1 / x)) == np.inf
    assert result(lambda x: (x * x) @ (1 / x).astype(float32)) == np.inf
    assert result(lambda x: x.fusion.output(x * x) / x) == np.inf


def test_other_readers_of_an_output_see_it_rounded():
    f = Fusion()
    x = f.input("x", (), bfloat16)
    f.output(f.output(x + 1) - x)
    assert evaluate(f.graph(), np.array(512, bfloat16.numpy)) == (512, 0)


def test_a_cast_from_float64_rounds_once():
    graph = build(lambda x: x.astype(bfloat16), (), dtype=float64)
    assert evaluate(graph, np.array(1 + 2**-8 + 2**-40))[0] == 1 + 2**-7


def test_signed_zeros_survive():
    x = np.array([-0.0], np.float32)
    for function in (lambda x: x * 1, lambda x: x + -0.0, hs.silu, hs.gelu, lambda x: x**3):
        assert np.signbit(evaluate(build(function, (1,)), x)[0])
    assert not np.signbit(evaluate(build(lambda x: x + 0, (1,)), x)[0])


def test_matmul_contracts_its_operands_unbroadcast():
    graph = build(hs.matmul, ("B", 1, "M", "K"), ("H", "K", "N"))
    (product,) = graph.outputs
    assert product.operation == Contract(left=(0, 2, 4), right=(1, 4, 3))
    assert str([x.shape for x in product.operands]) == "[(B, M, K), (H, K, N)]"


@pytest.mark.parametrize(
    "function",
    [
        hs.linear,
        lambda x, w: hs.einsum("mk,nk->mn", x, w),
        lambda x, w: hs.sum(x[:, None, :] * w[None], axis=-1),
        lambda x, w: hs.sum(hs.expand_dims(x, 1) * w, axis=2, dtype=float32),
    ],
)
def test_every_spelling_of_a_matrix_product_is_one_node(function):
    graph = build(function, ("M", "K"), ("N", "K"), dtype=bfloat16)
    assert graph.outputs[0].operation == Contract(left=(0, 2), right=(1, 2))
    assert graph.outputs[0].operands == graph.inputs


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x, w: hs.sum(x * w[0], axis=1), float32),
        (lambda x, w: hs.sum(x[:, None] * w, axis=0), float32),
        (lambda x, w: hs.sum(x[:, None] * w, axis=2), int8),  # the products wrap before the sum widens
    ],
)
def test_other_sums_of_products_stay_reductions(function, dtype):
    assert isinstance(build(function, ("M", "K"), ("N", "K"), dtype=dtype).outputs[0].operation, Reduce)


@pytest.mark.parametrize(("operands", "result"), [(int8, int32), (float8_e4m3fn, float32)])
def test_byte_operands_reach_the_product_as_they_are(operands, result):
    graph = build(hs.matmul, ("M", "K"), ("K", "N"), dtype=operands)
    assert (graph.outputs[0].dtype, graph.outputs[0].operands) == (result, graph.inputs)


def test_composites_are_cheap_in_an_epilogue():
    tanh_gelu = build(lambda x: hs.gelu(x, approximate="tanh"), ("N",))
    assert functions(tanh_gelu) == ["multiply", "fma", "multiply", "sigmoid", "multiply"]
    assert functions(build(lambda x: x**2, ("N",))) == ["multiply"]
    for function in (hs.softmax, lambda x: hs.rms_norm(x, eps=1e-6), lambda x: hs.layer_norm(x, eps=1e-6)):
        nodes = build(function, ("M", "N")).nodes()
        slow = [n for n in nodes if n.operation in (Elementwise("divide"), Elementwise("rsqrt"))]
        assert {str(node.shape) for node in slow} == {"(M,)"}


@pytest.mark.parametrize(
    ("function", "parts"),
    [
        (hs.softmax, "max exp sum scale"),
        (hs.log_softmax, "max exp sum"),
        (hs.logsumexp, "max exp sum"),
        (hs.mean, "sum"),
        (hs.argmax, "max"),
        (lambda x: hs.sum(x, axis=0, keepdims=True), "sum"),
        (hs.std, "sum mean centered squares var"),
        (lambda x: hs.rms_norm(x, eps=0), "sum mean scale"),
        (lambda x: hs.layer_norm(x, x[0], x[1], eps=0), "sum mean centered squares var scale"),
        (lambda x: hs.linear(x, x, x[:, 0]), "matmul"),
    ],
)
def test_naming_a_composite_names_its_parts(function, parts):
    graph = build(lambda x: function(x).named("p"), ("M", "N"))
    found = {name for name in names(graph).values() if name.startswith("p.")}
    assert found == {f"p.{part}" for part in parts.split()}


def test_a_product_of_any_two_types_can_give_any_third():
    left, right = np.array([[1, 0, 1], [0, 0, 0]]), np.array([1, 1, 1])
    for a, b in itertools.combinations_with_replacement(DTYPES.values(), 2):
        if {a.kind, b.kind} == {"int", "uint"} and uint64 in (a, b):
            continue
        f = Fusion()
        x, y = f.input("x", (2, 3), a), f.input("y", (3,), b)
        for dtype in DTYPES.values():
            f.output(hs.matmul(x, y, dtype=dtype))
        results = evaluate(f.graph(), left.astype(a.numpy), right.astype(b.numpy))
        for found, dtype in zip(results, DTYPES.values(), strict=True):
            np.testing.assert_array_equal(found, np.array([2, 0]).astype(dtype.numpy), strict=True)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_clip_keeps_the_type_of_x_whatever_its_bounds_are(dtype):
    f = Fusion()
    x = f.input("x", ("N",), dtype)
    numbers = [True, 1, -(2**70), 0.5, x.shape[0], f.scalar("number", float)]
    for bound in [*numbers, *(f.input(f"of_{other}", ("N",), other) for other in DTYPES.values())]:
        assert hs.clip(x, bound).dtype is hs.clip(x, max=bound).dtype is dtype


@pytest.mark.parametrize(
    "x, low, high, expected",
    [
        (np.int8([-128, 0, 127]), np.int32([-300, 300, -5]), np.uint64([2**63] * 3), [-128, 127, 127]),
        (np.uint8([0, 9, 255]), np.int8([-1, 10, -128]), np.int64([256, 256, -1]), [0, 10, 0]),
        (
            np.int64([2**53 + 1, -9, 9]),
            np.float32([-np.inf, -2.5, 0]),
            np.float64([1e30, 0, 2.5]),
            [2**53 + 1, -2, 2],
        ),
        (np.float16([1, 2, np.nan]), np.float64([1.5, -1e9, 0]), np.int32([9, 1, 1]), [1.5, 1, np.nan]),
        (np.bool_([0, 1, 0]), np.int8([-1, 0, 2]), np.int8([2, 0, 1]), [False, False, True]),
    ],
)
def test_clip_converts_its_bounds_without_wrapping_them(x, low, high, expected):
    f = Fusion()
    arrays = {"x": x, "low": low, "high": high}
    f.output(hs.clip(*(f.input(name, (3,), DTYPES[a.dtype.name]) for name, a in arrays.items())))
    (got,) = evaluate(f.graph(), x, low, high)
    np.testing.assert_array_equal(got, np.array(expected, x.dtype), strict=True)
