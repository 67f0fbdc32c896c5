"""Every public operation beside the NumPy that it must agree with.

outputs = run(case.fusion(), *case.inputs)   # or case.traced(), which has run-time sizes
case.check(outputs)
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

from hopsack.compiler.tracing.trace import trace
from hopsack.ir import dtypes as types
from hopsack.ir.graph import ops as hs
from hopsack.ir.graph.fusion import Fusion
from hopsack.ir.specs import Spec
from tests.support.grouped import by_rows, by_terms
from tests.support.quantized import block_scaled, checkpoint, quantized, unscaled

ULPS = 8
"""How far a float32 or float64 result may be from the exact one. A narrow float may be one step off."""


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable
    """Of tensors."""
    expected: Callable
    """Of arrays, with every float widened to float64."""
    inputs: tuple[np.ndarray, ...]
    dtype: str
    """Of every output."""
    scale: float = 0.0
    """The size of terms that may cancel: a smaller result is allowed the error of one this large."""

    def fusion(self):
        f = Fusion()
        tensors = [f.input(f"x{at}", x.shape, types.DTYPES[x.dtype.name]) for at, x in enumerate(self.inputs)]
        for output in _as_tuple(self.function(*tensors)):
            f.output(output)
        return f

    def traced(self):
        return trace(
            self.function, [Spec(x.shape, types.DTYPES[x.dtype.name]) for x in self.inputs], {}
        ).fusion

    def check(self, outputs):
        with np.errstate(all="ignore"):
            expected = self.expected(
                *(x if x.dtype.kind in "biu" else x.astype(np.float64) for x in self.inputs)
            )
        for found, wanted in zip(_as_tuple(outputs), _as_tuple(expected), strict=True):
            assert (found.dtype.name, found.shape) == (self.dtype, np.shape(wanted))
            if found.dtype.kind in "biu":
                np.testing.assert_array_equal(found, wanted)
                continue
            single = ULPS * np.finfo(np.float64 if self.dtype == "float64" else np.float32).eps
            relative = max(single, float(ml_dtypes.finfo(found.dtype).eps))
            np.testing.assert_allclose(found.astype(np.float64), wanted, relative, single * self.scale)


def _as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


CASES = []
_random = np.random.default_rng(0)


def case(name, function, expected, inputs, dtype="float32", scale=0.0):
    CASES.append(Case(name, function, expected, tuple(inputs), dtype, scale))


def same(name, function, inputs, dtype="float32", scale=0.0):
    """A case that reads the same in both libraries: `function` takes the library first."""
    case(name, lambda *x: function(hs, *x), lambda *x: function(np, *x), inputs, dtype, scale)


def floats(*shape, dtype="float32"):
    return _random.standard_normal(shape).astype(types.DTYPES[dtype].numpy)


def whole(*shape, dtype="int32", low=-4, high=5):
    """Small whole numbers, whose sums and products are exact in any type."""
    return _random.integers(low, high, shape).astype(types.DTYPES[dtype].numpy)


def array(values, dtype="float32"):
    return np.array(values, types.DTYPES[dtype].numpy)


SPECIAL = array([0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.1, -7.3, 9.0, np.inf, -np.inf, np.nan])
PAIRS = (SPECIAL[:, None].copy(), SPECIAL)
INTEGERS = array([0, 1, -1, 2, -7, 7, 100, -(2**31) + 1, 2**31 - 1], "int32")
INTEGER_PAIRS = (INTEGERS[:, None].copy(), INTEGERS)
BOOL_PAIRS = (array([[False], [True]], "bool"), array([False, True], "bool"))
X = floats(3, 4, 6)
ERF, ERFC = np.vectorize(math.erf), np.vectorize(math.erfc)


def standard(names, inputs, dtype, suffix="", scale=0.0):
    for name in names.split():
        case(name + suffix, getattr(hs, name), getattr(np, name), inputs, dtype, scale)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def normalised(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


# Elementwise
COMPARISONS = "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor"
standard("abs negative positive sign square reciprocal sqrt ceil floor round trunc", [SPECIAL], "float32")
standard("exp expm1 log log1p log2 log10 sin cos tan asin acos atan", [SPECIAL], "float32")
standard("sinh cosh tanh asinh acosh atanh", [SPECIAL], "float32")
standard("exp log sqrt sin tanh", [SPECIAL.astype(np.float64)], "float64", "-float64")
standard("exp log tanh", [floats(40, dtype="bfloat16")], "bfloat16", "-bfloat16")
standard("exp sqrt", [whole(9)], "float32", "-int")
standard("isnan isinf isfinite signbit logical_not", [SPECIAL], "bool")
standard("isnan isfinite signbit", [INTEGERS], "bool", "-int")
standard("abs negative sign square floor round bitwise_invert", [INTEGERS], "int32", "-int")
standard("abs bitwise_invert", BOOL_PAIRS[1:], "bool", "-bool")
standard("add subtract multiply divide floor_divide remainder pow", PAIRS, "float32")
standard("atan2 hypot copysign maximum minimum", PAIRS, "float32")
standard("logaddexp", PAIRS, "float32", scale=1)
standard(COMPARISONS, PAIRS, "bool")
standard(COMPARISONS, INTEGER_PAIRS, "bool", "-int")
standard("add subtract multiply floor_divide remainder maximum minimum", INTEGER_PAIRS, "int32", "-int")
standard("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", INTEGER_PAIRS, "int32")
standard("add multiply maximum bitwise_xor less", BOOL_PAIRS, "bool", "-bool")
standard("divide", INTEGER_PAIRS, "float32", "-int")
standard("pow", [whole(9, 1), whole(5, low=0)], "int32", "-int")
case(
    "pow-negative-int",
    hs.pow,
    lambda a, b: [np.array([0, -1, 1, 0])],
    [array([2, -1, 1, 0], "int32"), array(-3, "int32")],
    "int32",
)
case("rsqrt", hs.rsqrt, lambda x: 1 / np.sqrt(x), [SPECIAL])
case("sigmoid", hs.sigmoid, sigmoid, [SPECIAL])
case("erf", hs.erf, ERF, [SPECIAL])
for dtype in ("float32", "float16", "bfloat16"):
    narrow, bits = types.DTYPES[dtype].numpy, types.DTYPES[f"uint{types.DTYPES[dtype].bits}"]
    case(
        f"nextafter-{dtype}",
        lambda a, b, bits=bits: hs.bitcast(hs.nextafter(a, b), bits),
        lambda a, b, to=narrow, bits=bits: np.nextafter(a.astype(to), b.astype(to)).view(bits.numpy),
        [SPECIAL[2:-1, None].astype(narrow), SPECIAL[:-1].astype(narrow)],
        bits.name,
    )
same("arithmetic-operators", lambda _, x: (2 - x, x / 4, 3 / x, -x, abs(x), x // 0.5, 7 % x, 2**x), [X])
same("small-powers", lambda _, x: (x**2, x**3, x**2.0), [SPECIAL])
same("bit-operators", lambda _, x: (~x, x & 6, 1 | x, x ^ 3, x << 2, 64 >> abs(x)), [whole(9)], "int32")
same(
    "comparison-operators", lambda _, x: (x < 1, x <= 1, x > 0.5, x <= 2, x == 1, x != 1), [whole(9)], "bool"
)
same("mixed-types", lambda _, a, b, c: a * b + c, [whole(4, 1), floats(6, dtype="float16"), X], scale=8)
same("where", lambda xp, a, b: (xp.where(a > b, a, b), xp.where(a, 1.5, -2.0), xp.where(b < 0, 0, a)), PAIRS)
same("clip", lambda xp, x, y: (xp.clip(x, -1, 2), xp.clip(x, min=y), xp.clip(x, max=0.5)), PAIRS)
case(
    "astype-truncates",
    lambda x: x.astype(types.int8),
    lambda x: np.array([1, -1, 127, -128, 127, 0]),
    [array([1.9, -1.9, 300, -300, np.inf, np.nan])],
    "int8",
)
case(
    "astype-saturates",
    lambda x: x.astype(types.float8_e4m3fn),
    lambda x: np.array([448, -448, np.nan, 1.125]),
    [array([1e6, -np.inf, np.nan, 1.1])],
    "float8_e4m3fn",
)
same("astype-wraps", lambda xp, x: x.astype(np.uint8), [INTEGERS], "uint8")
same("astype-bool", lambda xp, x: x.astype(np.bool_), [SPECIAL], "bool")
case(
    "bitcast",
    lambda x: hs.bitcast(x, types.int32),
    lambda x: x.astype(np.float32).view(np.int32),
    [X],
    "int32",
)

# Reductions
for name in ("sum", "prod", "max", "min", "mean", "var", "std"):
    for label, options in {
        "all": {},
        "inner": {"axis": -1},
        "two": {"axis": (2, 0), "keepdims": True},
    }.items():
        data = array(2.0) ** whole(3, 4, 6, dtype="float32", low=-1, high=2) if name == "prod" else X
        same(
            f"{name}-{label}", lambda xp, x, name=name, o=options: getattr(xp, name)(x, **o), [data], scale=4
        )
for name in ("argmax", "argmin"):
    for label, options in {"all": {}, "inner": {"axis": -1}, "outer": {"axis": 0, "keepdims": True}}.items():
        same(
            f"{name}-{label}",
            lambda xp, x, name=name, o=options: getattr(xp, name)(x, **o),
            [whole(3, 4, 6)],
            "int64",
        )
same("cumulative_sum", lambda xp, x: xp.cumulative_sum(x, axis=1, include_initial=True), [X], scale=4)
same("sort", lambda xp, x: xp.sort(x, axis=1), [X])
same("argsort", lambda xp, x: xp.argsort(x, stable=True), [X], "int64")
case("top_k", lambda x: hs.top_k(x, 2)[0], lambda x: np.sort(x)[..., :-3:-1], [X])
NANS = array([[np.nan, 6, 8], [1, np.nan, np.nan], [-np.inf, -np.inf, -np.inf], [2, np.inf, np.inf]])
same("extremes-of-nan", lambda xp, x: (xp.max(x, axis=1), xp.min(x, axis=1)), [NANS])
same("arg-of-nan", lambda xp, x: (xp.argmax(x, axis=1), xp.argmin(x, axis=1), xp.argmax(x)), [NANS], "int64")
same(
    "any-all",
    lambda xp, x: (xp.any(x, axis=0), xp.all(x, axis=1), xp.any(x)),
    [whole(3, 4, low=0, high=2)],
    "bool",
)
same(
    "sum-widens-integers",
    lambda xp, x: (xp.sum(x), xp.sum(x > 0, axis=0)),
    [np.full((3, 50), 100, np.int8)],
    "int64",
)
same("sum-dtype", lambda xp, x: xp.sum(x, axis=1, dtype=np.float64), [X], "float64", scale=4)
same("sum-bfloat16", lambda xp, x: xp.sum(x), [np.ones(1000, ml_dtypes.bfloat16)], "bfloat16")
same(
    "sum-empty",
    lambda xp, x: (xp.sum(x, axis=1), xp.sum(x, axis=2), xp.prod(x, axis=2)),
    [floats(3, 4, 0, 5)],
)
same("sum-no-axis", lambda xp, x: xp.sum(x, axis=()), [X])
same("mean-int", lambda xp, x: xp.mean(x, axis=0), [whole(4, 3)])
same("var-corrected", lambda xp, x: (xp.var(x, axis=1, correction=1), xp.std(x, correction=1.5)), [X])

# Shapes and indexing
same("reshape-merge", lambda xp, x: (xp.reshape(x, (12, 6)), xp.reshape(x, (3, -1)), xp.reshape(x, -1)), [X])
same("reshape-split", lambda xp, x: (xp.reshape(x, (3, 2, 2, 6)), xp.reshape(x, (1, 3, 4, -1, 1, 2))), [X])
same("reshape-across", lambda xp, x: (xp.reshape(x, (8, 9)), xp.reshape(x.T, (3, 6, 4))), [X])
same("reshape-empty", lambda xp, x: xp.reshape(x, (5, 0)), [floats(0, 3)])
same("reshape-scalar", lambda xp, x: xp.reshape(xp.reshape(x, ()), (1, 1, 1)), [floats(1, 1)])
same("permute", lambda xp, x: (xp.permute_dims(x, (1, -1, 0)), x.T, x.mT, xp.matrix_transpose(x)), [X])
same("moveaxis", lambda xp, x: (xp.moveaxis(x, 0, -1), xp.moveaxis(x, (0, 1), (1, 0))), [X])
same(
    "squeeze-expand",
    lambda xp, x: (xp.squeeze(x, 1), xp.expand_dims(x, -1), xp.expand_dims(x, (0, 2))),
    [floats(3, 1)],
)
same("flip", lambda xp, x: (xp.flip(x), xp.flip(x, axis=1)), [X])
same("broadcast_to", lambda xp, x: xp.broadcast_to(x, (2, 3, 5)), [floats(3, 1)])
same("slices", lambda _, x: (x[1:], x[:, 1:3], x[..., 1::2], x[:, :-1, -2:], x[:, 2:100], x[5:]), [X])
same("slices-backwards", lambda _, x: (x[::-1], x[..., 4:0:-2], x[:, -2::-1], x[:, 100:-100:-3]), [X])
same("slices-with-ints", lambda _, x: (x[1], x[-1, :, 2], x[None, ..., 0, None], x[0, 1, 2], x[...]), [X])
same("differences", lambda _, x: x[:, 1:] - x[:, :-1], [X])
same("rows", lambda _, x: tuple(x), [X])
same("split-evenly", lambda xp, x: xp.split(x, 3, axis=-1), [X])
same("split-at", lambda xp, x: xp.split(x, [1, 3], axis=1), [X])
same(
    "concat",
    lambda xp, a, b: (xp.concat([a, b, a], axis=1), xp.concat([a, b], axis=None)),
    [X, floats(3, 2, 6)],
)
same("concat-mixed", lambda xp, a, b, c: xp.concat([a, b, c]), [floats(2, 3), floats(0, 3), whole(1, 3)])
same("stack", lambda xp, a, b: (xp.stack([a, b]), xp.stack([a, b * 2, a], axis=-1)), [X, floats(3, 4, 6)])
same("rotate-half", lambda xp, x: x + xp.concat([-x[..., 3:], x[..., :3]], axis=-1), [X])
same(
    "pad",
    lambda xp, x: (xp.pad(x, 1), xp.pad(x, (0, 2)), xp.pad(x, ((1, 0), (2, 3)), constant_values=-1.5)),
    [X[0]],
)
same("repeat", lambda xp, x: (xp.repeat(x, 2, axis=1), xp.repeat(x, 3), xp.repeat(x, 0, axis=-1)), [X])
same("tile", lambda xp, x: (xp.tile(x, (2,)), xp.tile(x, (2, 1, 3, 1))), [X])
same("roll", lambda xp, x: (xp.roll(x, 7), xp.roll(x, (-1, 9), axis=(0, 2)), xp.roll(x, 2, axis=(0, 1))), [X])
same("take", lambda xp, x, i: (xp.take(x, i, axis=1), xp.take(x, i)), [X, whole(2, 5, high=4)])
same("take-rows", lambda _, x, i: x[i], [X[0], whole(7, dtype="uint8", low=0, high=4)])
case(
    "take-outside",
    hs.take,
    lambda x, i: np.array([x[-3], np.nan, np.nan]),
    [floats(3), array([-3, 3, -4], "int64")],
)
case(
    "take-outside-int",
    hs.take,
    lambda x, i: np.array([x[2], 0]),
    [whole(3, low=1), array([2, 9], "int32")],
    "int32",
)
same("take_along_axis", lambda xp, x, i: xp.take_along_axis(x, i, axis=1), [X, whole(3, 2, 1, high=4)])

# Creation
same(
    "arange",
    lambda xp, x: (x + xp.arange(6), xp.arange(2, 11, 3), xp.arange(5, 0, -2), xp.arange(3, 1)),
    [whole(6)],
    "int64",
)
same(
    "arange-float",
    lambda xp, x: (xp.arange(0.5, 2, 0.25) * x, xp.arange(6, dtype=np.float32) * x),
    [floats(6)],
)
same("constants", lambda xp, x: (x + xp.ones((4, 6)), xp.zeros((2, 3)), xp.full(3, -np.inf)), [X])
same(
    "constants-like",
    lambda xp, x: (xp.zeros_like(x), xp.ones_like(x), xp.full_like(x, 7)),
    [whole(2, 3)],
    "int32",
)
same("triangles", lambda xp, x: (xp.tril(x), xp.triu(x), xp.tril(x, k=-1), xp.triu(x, k=2)), [X])

# Products, of whole numbers so that every order of summation gives the same.
for label, (left, right) in {
    "plain": ((5, 7), (7, 3)),
    "vector-matrix": ((7,), (2, 7, 3)),
    "matrix-vector": ((2, 5, 7), (7,)),
    "vectors": ((7,), (7,)),
    "batches": ((2, 1, 5, 7), (3, 7, 4)),
    "ones": ((1, 1, 1), (1, 1, 3)),
    "empty": ((5, 0), (0, 3)),
}.items():
    same(
        f"matmul-{label}",
        lambda _, a, b: a @ b,
        [whole(*left, dtype="float32"), whole(*right, dtype="float32")],
    )
for left, right, result in [
    ("bfloat16", "bfloat16", "bfloat16"),
    ("float16", "bfloat16", "float32"),
    ("bfloat16", "int8", "bfloat16"),
    ("float8_e4m3fn", "float8_e5m2", "float32"),
    ("float64", "float32", "float64"),
    ("int32", "int64", "int64"),
    ("bool", "bool", "bool"),
]:
    same(
        f"matmul-{left}-{right}",
        lambda _, a, b: a @ b.T,
        [whole(5, 8, dtype=left), whole(3, 8, dtype=right)],
        result,
    )
BYTES = (whole(5, 16, dtype="int8", low=-128, high=128), whole(16, 3, dtype="int8", low=-128, high=128))
case("matmul-int8", hs.matmul, lambda a, b: a.astype(np.int32) @ b, BYTES, "int32")
case(
    "matmul-int8-to-float",
    lambda a, b: hs.matmul(a, b, dtype=types.float32),
    lambda a, b: a.astype(np.int32) @ b,
    BYTES,
)
HALVES = (whole(5, 16, dtype="bfloat16", high=99), whole(16, 3, dtype="bfloat16", high=99))
case("matmul-to-float32", lambda a, b: hs.matmul(a, b, dtype=types.float32), np.matmul, HALVES)
case(
    "matmul-tf32",
    lambda a, b: hs.matmul(a, b, precision="tf32"),
    lambda a, b: np.array([[1 + 2**-10], [1]]),
    [array([[1 + 2**-11], [1 + 2**-12]]), array([[1]])],
)
A, B, C = (whole(*shape, dtype="float32") for shape in ((2, 5, 7), (4, 7), (4,)))
case("linear", hs.linear, lambda x, w, b: x @ w.T + b, [A, B, C])
same(
    "sum-of-products",
    lambda xp, a, b: (
        xp.sum(a[:, :, None] * b, axis=-1),
        xp.sum(a[0].T[:, None] * b.T[..., None], axis=0, keepdims=True),
    ),
    [A, B],
)
for subscripts, shapes in {
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 1, 6, 5)],
    "...k,nk": [(2, 3, 5), (4, 5)],
    "ij,jk,kl->li": [(2, 3), (3, 4), (4, 5)],
    "i,j->ij": [(3,), (4,)],
    "ij,jk->k": [(2, 3), (3, 4)],
    "ij,ij->": [(2, 3), (2, 1)],
    "iij->ji": [(3, 3, 2)],
    "ii": [(3, 3)],
    "ba": [(2, 3)],
}.items():
    same(
        f"einsum-{subscripts}",
        lambda xp, *x, s=subscripts: xp.einsum(s, *x),
        [whole(*shape, dtype="float32") for shape in shapes],
    )

# Neural networks
MASKED = array(
    [
        [-np.inf, -np.inf, 1, 2],
        [1000, 1001, 999, -np.inf],
        [0, np.nan, 1, 2],
        [-np.inf] * 4,
        [np.inf, 0, 0, 0],
    ]
)
case("relu", hs.relu, lambda x: np.maximum(x, 0), [SPECIAL])
case("silu", hs.silu, lambda x: x * sigmoid(x), [SPECIAL])
case("gelu", hs.gelu, lambda x: x / 2 * ERFC(-x / math.sqrt(2)), [SPECIAL], scale=1e-3)
case(
    "gelu-tanh",
    lambda x: hs.gelu(x, approximate="tanh"),
    lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    [SPECIAL],
    scale=1e-3,
)
case("softmax", lambda x: (hs.softmax(x), hs.softmax(x, axis=0)), lambda x: (softmax(x), softmax(x, 0)), [X])
case("softmax-masked", hs.softmax, softmax, [MASKED])
case("softmax-bfloat16", hs.softmax, softmax, [floats(3, 40, dtype="bfloat16")], "bfloat16")
case("log_softmax", hs.log_softmax, lambda x: np.log(softmax(x)), [X], scale=1)
case("logsumexp", lambda x: hs.logsumexp(x, axis=1), lambda x: np.logaddexp.reduce(x, 1), [MASKED])
case(
    "logsumexp-all",
    lambda x: hs.logsumexp(x, keepdims=True),
    lambda x: np.log(np.exp(x).sum(keepdims=True)),
    [X],
)
case(
    "rms_norm", lambda x, w: hs.rms_norm(x, w, eps=1e-2), lambda x, w: normalised(x, 1e-2) * w, [X, floats(6)]
)
case(
    "layer_norm",
    lambda x, w, b: hs.layer_norm(x, w, b, eps=1e-2),
    lambda x, w, b: normalised(x - x.mean(-1, keepdims=True), 1e-2) * w + b,
    [X, floats(6), floats(6)],
    scale=2,
)


def attend(q, k, v):
    return softmax(q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])) @ v


def attention_gradients(grad, q, k, v):
    p = softmax(q @ k.swapaxes(-1, -2) / 2)
    dp = grad @ v.swapaxes(-1, -2)
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) / 2
    return ds @ k, ds.swapaxes(-1, -2) @ q, p.swapaxes(-1, -2) @ grad


GROUP_ENDS = array([2, 1, 6], "int32")
case("grouped_matmul", hs.grouped_matmul, by_rows, [floats(7, 3), floats(3, 3, 4), GROUP_ENDS], scale=4)
case("grouped_matmul-terms", hs.grouped_matmul, by_terms, [floats(3, 7), floats(7, 4), GROUP_ENDS], scale=4)
QKV = floats(2, 3, 4), floats(2, 5, 4), floats(2, 5, 6)
case("attention", hs.attention, attend, QKV, scale=2)
case(
    "attention_backward",
    lambda grad, *qkv: hs.attention_backward(grad, *qkv, *hs.attention(*qkv, logsumexp=True)),
    attention_gradients,
    [floats(2, 3, 6), *QKV],
    scale=4,
)
same(
    "subscript-tensors",
    lambda _, x, i, j: (x[i, j], x[j, -1, i]),
    [X, whole(2, 1, low=-3, high=3), array([2, 0, 1], "uint8")],
)
case(
    "subscript-tensors-outside",
    lambda x, i: x[0, i],
    lambda x, i: np.array([np.nan, x[0, 0], np.nan]),
    [floats(3, 4), array([4, -4, -5], "int32")],
)


def dequantized(packing, dtype="bfloat16", **options):
    arrays, weights = quantized(packing, 8, 64, group=32, dtype=types.DTYPES[dtype], **options)
    function = partial(hs.dequantize, packing=packing, bits=options.get("bits", 4))
    case(f"dequantize-{packing}", function, lambda *_: weights.astype(np.float64), arrays, dtype)


dequantized("gptq")
dequantized("gptq_v2", "float32", bits=8)
dequantized("awq", "float16", batch=(2,))
dequantized("compressed-tensors", zeros=False)
dequantized("mxfp4")
dequantized("hopsack")
NIBBLES = whole(8, 64, low=0, high=16), floats(8, 2), whole(8, 2, low=0, high=16)
case(
    "repack",
    lambda *arrays: hs.repack(*arrays, packing="awq")[::2],
    lambda *_: checkpoint("hopsack", *NIBBLES)[::2],
    checkpoint("awq", *NIBBLES),
    "int32",
)
case(
    "scaled_matmul",
    partial(hs.scaled_matmul, block=(4, 2)),
    lambda *arrays: np.matmul(*unscaled(*arrays, block=(4, 2))),
    block_scaled(3, 5, 8, block=(4, 2)),
)
