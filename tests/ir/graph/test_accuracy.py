"""The hardware's approximations are used only where they cannot show in a narrow result."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import hopsack as hs
from hopsack.ir.graph.accuracy import approximable

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def squared(x, times):
    for _ in range(times):
        x = x * x
    return x


@pytest.mark.parametrize(
    "function, approximate",
    [
        (lambda x: hs.gelu(x @ x.T + x, approximate="tanh"), "sigmoid"),
        (lambda x: hs.gelu(x), "erfc"),
        (lambda x: hs.silu(x @ x.T) * (x @ x), "sigmoid"),
        (lambda x: hs.softmax(x), "divide exp"),
        (lambda x: x / (1 + hs.exp(-x)), "divide exp"),
        (lambda x: hs.tanh(x / 30) * 30, "divide tanh"),
        (lambda x: hs.where(x > 0, x, hs.exp(x).T), "exp"),
        (lambda x: hs.exp(x) @ x - 1, "exp"),
        (lambda x: hs.exp(x).astype(hs.bfloat16) - 1, "exp"),
        (lambda x: hs.exp(x / 3), "exp"),
        (lambda x: squared(hs.exp(x), 3), "exp"),
        (lambda x: squared(hs.exp(x), 4), ""),
        (lambda x: hs.exp(x) - 1, ""),
        (lambda x: hs.exp(x) + x, ""),
        (lambda x: hs.exp(x) + -1, ""),
        (lambda x: 1 + hs.tanh(x), ""),
        (lambda x: hs.log(hs.sigmoid(x)), ""),
        (lambda x: hs.sum(hs.tanh(x), axis=1), ""),
        (lambda x: hs.prod(hs.sigmoid(x), axis=1), ""),
        (lambda x: hs.where(hs.exp(x) > 2, x, 0), ""),
        (lambda x: hs.floor(x / 3), ""),
        (lambda x: (x / 3).astype(hs.int32).astype(hs.bfloat16), ""),
        (lambda x: (hs.exp(x.astype(hs.float32)) @ x).astype(hs.bfloat16), ""),
        (lambda x: hs.exp(x.astype(hs.float32)), ""),
        (lambda x: (e := hs.exp(x)) * 2 * (e - 1), ""),
    ],
)
def test_what_is_approximated(function, approximate):
    f = hs.Fusion()
    f.output(function(f.input("x", (8, 8), hs.bfloat16)))
    assert sorted(node.operation.function for node in approximable(f.graph())) == approximate.split()


CHAINS = {
    "exp": lambda m, x: m.exp(x),
    "sigmoid": lambda m, x: m.sigmoid(x),
    "tanh": lambda m, x: m.tanh(x),
    "erf": lambda m, x: m.erf(x),
    "silu": lambda m, x: m.silu(x),
    "gelu": lambda m, x: m.gelu(x),
    "tanh gelu": lambda m, x: m.gelu(x, approximate="tanh"),
    "magnified exp": lambda m, x: m.exp(x) * 2.0**120,
    "magnified sigmoid": lambda m, x: m.sigmoid(x) * 2.0**120,
    "magnified tanh": lambda m, x: m.tanh(x) * 2.0**120,
    "magnified gelu": lambda m, x: m.gelu(x) * 2.0**120,
    "magnified tanh gelu": lambda m, x: m.gelu(x, approximate="tanh") * 2.0**120,
    "root of exp": lambda m, x: m.sqrt(m.exp(x)),
    "inverse root of sigmoid": lambda m, x: m.rsqrt(m.sigmoid(x)),
    "over exp": lambda m, x: 2.0**-130 / m.exp(x),
    "over a huge number": lambda m, x: m.divide(x, 3 * 2.0**126) * 2.0**120,
    "a huge number over": lambda m, x: m.divide(3 * 2.0**126, x) * 2.0**-120,
    "a tiny number over": lambda m, x: m.divide(3 * 2.0**-140, x) * 2.0**120,
    "root": lambda m, x: m.sqrt(x),
    "inverse root": lambda m, x: m.rsqrt(x),
    "logistic": lambda m, x: 1 / (1 + m.exp(-x)),
    "log of sigmoid": lambda m, x: m.log(m.sigmoid(x)),
    "log of exp": lambda m, x: m.log(m.exp(x)),
    "one plus tanh": lambda m, x: 1 + m.tanh(x),
    "tanh less x": lambda m, x: m.tanh(x) - x,
    "erf less x": lambda m, x: m.erf(x) - x,
    "exp less one": lambda m, x: m.exp(x) - 1,
    "sigmoid less a half": lambda m, x: m.sigmoid(x) - 0.5,
    "exp of exp": lambda m, x: m.exp(m.exp(x)),
    "a high power": lambda m, x: squared(m.sigmoid(x), 10),
}


def in_float64(ulps):
    """The functions of the chains, each off by `ulps` units in the last place of a float32."""

    def off(function):
        def shifted(*args):
            y = function(*args)
            y = np.where(np.isinf(y.astype(np.float32)), y * np.inf, y)
            step = np.nan_to_num(np.spacing(abs(y).astype(np.float32)).astype(np.float64))
            return np.copysign(np.maximum(abs(y) + ulps * step, 0), y)

        return shifted

    erfc, sigmoid = off(np.vectorize(math.erfc)), off(lambda x: 1 / (1 + np.exp(-x)))

    def gelu(x, approximate="none"):
        if approximate == "tanh":
            return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
        return (x * 0.5).astype(np.float32) * erfc(-x * math.sqrt(0.5))

    return SimpleNamespace(
        **{name: off(getattr(np, name)) for name in ("exp", "tanh", "divide")},
        erf=off(np.vectorize(math.erf)),
        sigmoid=sigmoid,
        gelu=gelu,
        silu=lambda x: x * sigmoid(x),
        sqrt=np.sqrt,
        rsqrt=lambda x: 1 / np.sqrt(x),
        log=np.log,
    )


def misses(got, bounds):
    """Where `got` is not what a number between the bounds rounds to, give or take 2**-13 of that number."""
    low, high = np.minimum.reduce(bounds), np.maximum.reduce(bounds)
    low, high = (
        (bound * (1 + side * np.sign(bound) * 2.0**-13)).astype(got.dtype).astype(np.float64)
        for side, bound in ((-1, low), (1, high))
    )
    got = got.astype(np.float64)
    return ~((low <= got) & (got <= high) | np.isnan(got) & np.isnan(low))


@pytest.mark.parametrize("dtype", [hs.bfloat16, hs.float16], ids=str)
@pytest.mark.parametrize("name", CHAINS)
def test_every_narrow_value_comes_out_as_float32_arithmetic_allows(device, name, dtype):
    x, chain = np.arange(2**16, dtype=np.uint16).view(dtype.numpy), CHAINS[name]
    got = hs.jit(lambda x: chain(hs, x), device=device)(x)
    wrong = misses(got, [chain(in_float64(ulps), x.astype(np.float64)) for ulps in (-4, 0, 4)])
    assert list(zip(x[wrong].tolist(), got[wrong].tolist(), strict=True))[:4] == []


def test_the_smallest_probabilities_survive_a_large_factor(device):
    logits = np.stack([np.zeros(64), -np.arange(34.0, 98.0)], axis=1)
    got = hs.jit(lambda x: hs.softmax(x) * 2.0**100, device=device)(logits.astype(hs.bfloat16.numpy))
    powers = [in_float64(ulps).exp(logits) for ulps in (-4, 4)]
    assert not misses(got, [x / x.sum(axis=1, keepdims=True) * 2.0**100 for x in powers]).any()


def test_the_logarithm_of_a_subnormal_sigmoid(device):
    x = np.array([-88], hs.bfloat16.numpy)
    assert hs.jit(lambda x: hs.log(hs.sigmoid(x)), device=device)(x).tolist() == [-88]
