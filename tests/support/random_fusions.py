"""Random fusions of every kind of operation, on arrays with random strides and offsets.

Inputs are small whole numbers, so most results are exact in any order. For the others, each value
carries a bound on its size and on its error, and only smooth operations may read an inexact one.
"""

import math
import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import hopsack as hs
from hopsack.ir.dtypes import DTYPES
from tests.support.reference import evaluate

LARGEST = 30_000
MOST_ELEMENTS = 60_000
ROUNDING = 1e-4
"""Relative to a value's bound: covers float32 sums in any order, and the hardware's approximations."""
SIZES = [1, 2, 3, 4, 5, 8, 8, 16, 17, 24, 32, 40, 64, 72, 129]
LONG_SIZES = [0, 256, 300, 1000, 1024, 4099, 17_000, 20_480]
TYPES = [*DTYPES.values(), *[hs.float32, hs.bfloat16] * 8]
TYPES = [dtype for dtype in TYPES if dtype.kind != "uint" or dtype is hs.uint8]
GENTLE = [hs.sin, hs.cos, hs.tanh, hs.sigmoid, hs.atan, hs.erf, hs.gelu, hs.silu, hs.asinh]
"""Their slopes are under 2."""
WHOLE = [hs.abs, hs.negative, hs.positive, hs.sign, hs.relu, hs.floor, hs.ceil, hs.round, hs.trunc]
TESTS = [hs.isnan, hs.isinf, hs.isfinite, hs.logical_not]
COMPARISONS = [hs.equal, hs.not_equal, hs.less, hs.less_equal, hs.greater, hs.greater_equal]
COMPARISONS += [hs.logical_and, hs.logical_or, hs.logical_xor]
BITS = [hs.bitwise_and, hs.bitwise_or, hs.bitwise_xor, hs.floor_divide, hs.remainder]
WILD = [hs.exp, hs.expm1, hs.log, hs.log1p, hs.log2, hs.log10, hs.sqrt, hs.rsqrt, hs.tan, hs.asin, hs.acos]
WILD += [hs.sinh, hs.cosh, hs.acosh, hs.atanh, hs.square, hs.bitwise_invert]
WILD_PAIRS = [hs.hypot, hs.logaddexp, hs.pow, hs.bitwise_left_shift, hs.bitwise_right_shift]
"""These may give NaN or overflow, so only outputs use them."""


@dataclass(frozen=True)
class Value:
    tensor: object
    bound: float
    error: float = 0

    @property
    def shape(self):
        return tuple(map(int, self.tensor.shape))

    @property
    def rounded(self):
        """As a narrow type stores it, where two close numbers may fall on different sides."""
        step = float(ml_dtypes.finfo(self.tensor.dtype.numpy).eps) if self.tensor.dtype.is_narrow else 0
        return Value(
            self.tensor, self.bound * (1 + step), self.error and self.error + step * max(self.bound, 1)
        )


def inexact(tensor, bound, error):
    return Value(tensor, bound, error + ROUNDING * max(bound, 1))


class Steps:
    """Each method whose name starts with `step` makes a value from `x` and others, or returns None."""

    def __init__(self, seed, tensors):
        self.random = random.Random(seed)
        self.values = [Value(tensor, 3) for tensor in tensors]

    def outputs(self):
        first, steps = (
            len(self.values),
            [getattr(self, name) for name in dir(self) if name.startswith("step")],
        )
        wanted = first + self.random.randint(1, 12)
        for _ in range(100):
            x = self.random.choice(self.values[-2:] * 3 + self.values)
            value = self.attempt(self.random.choice(steps), x) if len(self.values) < wanted else None
            if value and value.tensor.dtype is hs.uint8:
                value = Value(value.tensor, 255)
            if (
                value
                and value.bound <= LARGEST
                and value.error < 1
                and math.prod(value.shape) <= MOST_ELEMENTS
            ):
                self.values.append(value)
        made = self.values[first:] or self.values
        chosen = [made[-1], *self.random.sample(made, self.random.randint(0, min(len(made), 3)))]
        wild = self.attempt(self.wild, self.random.choice(self.values))
        return chosen + [wild] * bool(wild)

    def attempt(self, step, x):
        try:
            return step(x)
        except hs.DefinitionError:  # the shapes or types do not go together
            return None

    def partner(self, x):
        """A value that broadcasts with `x`, as it is or transposed."""
        options = [*self.values, *(self.permuted(y) for y in self.values)]
        return self.random.choice(
            [
                y
                for y in options
                if all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))
            ]
            or [x]
        )

    def permuted(self, x):
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        return Value(hs.permute_dims(x.tensor, order), x.bound, x.error)

    def axis(self, x):
        return self.random.choice([-1, self.random.randrange(len(x.shape) or 1)])

    def axes(self, x):
        some = tuple(self.random.sample(range(len(x.shape)), self.random.randint(0, len(x.shape))))
        axes = self.random.choice([(self.axis(x),), (self.axis(x),), some]) if x.shape else ()
        return axes, math.prod(x.shape[axis] for axis in axes)

    def wild(self, x):
        y = self.partner(x)
        if x.error or y.error or max(x.bound, y.bound) > 8 or self.random.random() < 0.7:
            return None
        function = self.random.choice(WILD + WILD_PAIRS)
        # A zero from min or max may have either sign, which adding zero hides.
        result = function(*(value.tensor + 0 for value in (x, y)[: 1 + (function in WILD_PAIRS)]))
        return Value(result, 0, ROUNDING * result.dtype.is_float)

    def step_add(self, x):
        y, function = self.partner(x), self.random.choice([hs.add, hs.subtract, hs.maximum, hs.minimum])
        return Value(function(x.tensor, y.tensor), x.bound + y.bound, x.error + y.error)

    step_add_again = step_add

    def step_multiply(self, x):
        y = self.partner(x)
        return Value(x.tensor * y.tensor, x.bound * y.bound, x.error * y.bound + y.error * x.bound)

    def step_divide(self, x):
        y = self.partner(x)
        divisor = hs.abs(y.tensor.astype(hs.float32)) + 1
        return inexact(x.tensor / divisor, x.bound, x.error + y.error * x.bound)

    def step_gentle(self, x):
        return inexact(self.random.choice(GENTLE)(x.tensor), max(x.bound, 2), 2 * x.error)

    def step_exact(self, x):
        y, z = self.partner(x), self.partner(x)
        if x.error or y.error or z.error:
            return None
        options = [
            lambda: self.random.choice(WHOLE + TESTS)(x.tensor),
            lambda: self.random.choice(COMPARISONS + BITS[:3])(x.tensor, y.tensor),
            lambda: self.random.choice(BITS)(x.tensor.astype(hs.int32), y.tensor.astype(hs.int16)),
            lambda: hs.where(x.tensor > 0, y.tensor, z.tensor),
            lambda: hs.clip(x.tensor, -2, 2),
            lambda: x.tensor.astype(self.random.choice(TYPES)),
            lambda: x.tensor.astype(hs.bfloat16),
            lambda: hs.bitcast(x.tensor.astype(hs.uint8), hs.int8),
            lambda: x.tensor + hs.arange(x.shape[-1] if x.shape else 1) % 3 + hs.ones_like(x.tensor),
        ]
        result = self.random.choice(options)()
        return Value(result, 128 if result.dtype is hs.int8 else 2 * max(x.bound, y.bound, z.bound, 2))

    def step_view(self, x):
        t, axis, pick = x.tensor, self.axis(x), self.random.choice
        cuts = [
            slice(None),
            slice(None),
            slice(1, None),
            slice(None, -1),
            slice(None, None, -1),
            slice(8, None, 2),
            0,
        ]
        divisors = [n for n in (1, 2, 3, 4, 8, 16) if math.prod(x.shape) % n == 0]
        options = [
            lambda: self.permuted(x).tensor,
            lambda: self.permuted(x).tensor,
            lambda: t[tuple(pick(cuts) for _ in x.shape)],
            lambda: hs.reshape(t, (-1, pick(divisors))),
            lambda: hs.reshape(t, (*x.shape[:-1], pick(divisors), -1)),
            lambda: hs.reshape(t, (-1, *x.shape[2:])),
            lambda: hs.broadcast_to(hs.expand_dims(t, 0), (pick(SIZES), *x.shape)),
            lambda: hs.squeeze(t, axis),
            lambda: hs.flip(t, axis=axis),
            lambda: pick([hs.roll, hs.repeat])(t, 2, axis=axis),
            lambda: pick(hs.split(t, 2, axis=axis)),
            lambda: hs.pad(t, [(pick([0, 1, 8]), pick([0, 2])) for _ in x.shape]),
            lambda: pick([hs.tril, hs.triu])(t),
        ]
        return Value(pick(options)(), x.bound, x.error)

    step_view_again = step_view

    def step_join(self, x):
        y, function = self.partner(x), self.random.choice([hs.concat, hs.stack])
        return Value(
            function([x.tensor, y.tensor], axis=self.axis(x)), max(x.bound, y.bound), x.error + y.error
        )

    def step_gather(self, x):
        y, axis = self.partner(x), self.axis(x)
        if y.error or not x.shape or not x.shape[axis]:
            return None
        indices = y.tensor.astype(hs.int32) % x.shape[axis] - self.random.choice([0, x.shape[axis]])
        if self.random.random() < 0.5:
            indices = hs.max(indices, axis=axis, keepdims=True)
        return Value(
            self.random.choice([hs.take, hs.take_along_axis])(x.tensor, indices, axis=axis), x.bound, x.error
        )

    def step_scatter(self, x):
        """Updates at indices that may repeat, or lie out of range, with elements of the array itself."""
        y, axis = self.partner(x), self.axis(x)
        if y.error or x.error or not x.shape or not y.shape or 0 in (*x.shape, *y.shape):
            return None
        if y.shape[-1] * math.prod(x.shape) > MOST_ELEMENTS:
            return None
        indices = hs.reshape(y.tensor, (-1, y.shape[-1]))[0].astype(hs.int32)
        values = hs.take(x.tensor, (indices + 1) % x.shape[axis], axis=axis)
        elements = x.tensor.at[(*[slice(None)] * (axis % len(x.shape)), indices)]
        if self.random.random() < 0.5:
            return Value(elements.set(values), x.bound, x.error)
        return Value(elements.add(values), x.bound * (1 + y.shape[-1]), x.error)

    def step_reduce(self, x):
        (axes, length), keepdims = self.axes(x), self.random.random() < 0.6
        function = self.random.choice([hs.sum, hs.sum, hs.max, hs.min, hs.mean, hs.var, hs.logsumexp])
        if function is not hs.sum and not length:
            return None
        result = function(x.tensor, axis=axes, keepdims=keepdims)
        if function is hs.sum:
            return Value(result, x.bound * length, x.error * length)
        if function is hs.var:
            return inexact(result, x.bound**2, 4 * x.bound * x.error)
        is_exact = function in (hs.max, hs.min)
        return (
            Value(result, x.bound, x.error)
            if is_exact
            else inexact(result, x.bound + math.log(length), x.error)
        )

    step_reduce_again = step_reduce

    def step_search(self, x):
        axis, keepdims = self.random.choice([self.axis(x), None]), self.random.random() < 0.5
        function = self.random.choice([hs.argmax, hs.argmin, hs.any, hs.all, hs.prod])
        source = hs.sign(x.tensor) if function is hs.prod else x.tensor
        bound = math.prod(x.shape) + 1 if function in (hs.argmax, hs.argmin) else 1
        return None if x.error else Value(function(source, axis=axis, keepdims=keepdims), bound)

    def step_scan(self, x):
        axis, kind = self.axis(x), self.random.randrange(4)
        if not x.shape or x.error:
            return None
        length, descending = x.shape[axis], self.random.random() < 0.5
        if kind == 0:
            return Value(hs.cumulative_sum(x.tensor, axis=axis, include_initial=descending), x.bound * length)
        if kind == 1:
            return Value(hs.top_k(x.tensor, min(length, 5), axis=axis)[descending], max(x.bound, length))
        function = hs.sort if kind == 2 else hs.argsort
        return Value(function(x.tensor, axis=axis, descending=descending), max(x.bound, length))

    def step_normalise(self, x):
        (axes, length), kind = self.axes(x), self.random.randrange(4)
        if not math.prod(x.shape):
            return None
        if kind == 0:
            return inexact(hs.softmax(x.tensor, axis=axes), 1, 2 * x.error)
        if kind == 1:
            return inexact(hs.log_softmax(x.tensor, axis=axes), 2 * x.bound + math.log(length), 2 * x.error)
        result = (hs.rms_norm, hs.layer_norm)[kind - 2](x.tensor, eps=1)
        return inexact(result, 2 * x.bound, x.error * (2 + 4 * x.bound))

    def step_product(self, x):
        options = [
            y for y in (*self.values, *map(self.permuted, self.values)) if y.shape[-2:][:1] == x.shape[-1:]
        ]
        y = self.random.choice(options or [x])
        is_single = x.tensor.dtype is hs.float32 and not (x.error or y.error) and self.random.random() < 0.3
        result = hs.matmul(x.tensor, y.tensor, precision="tf32" if is_single else None)
        x, y, length = x.rounded, y.rounded, x.shape[-1]
        if length * max(x.shape[-2:][0], 1) * math.prod(y.shape[-1:]) > 30 * MOST_ELEMENTS:
            return None
        # The tensor cores' sums of fp8 products keep few bits.
        if x.tensor.dtype.bits == 8 and x.tensor.dtype.is_float and length * x.bound * y.bound > 2_000:
            return None
        return Value(
            result, 1.01 * length * x.bound * y.bound, length * (x.error * y.bound + y.error * x.bound)
        )

    step_product_again = step_product

    def step_grouped(self, x):
        """The ends come from another value, so they may go backwards or overshoot."""
        y, numbers = self.random.choice(self.values), self.random.choice(self.values)
        if len(x.shape) != 2 or x.error or y.error or numbers.error or x.tensor.dtype.bits == 8:
            return None
        groups, columns, by_rows = (
            self.random.randint(1, 4),
            self.random.choice(SIZES),
            self.random.random() < 0.6,
        )
        shape = (groups, x.shape[1], columns) if by_rows else (x.shape[1], columns)
        if not 0 < math.prod(x.shape) * columns <= 8 * MOST_ELEMENTS or 0 in (*y.shape, *numbers.shape):
            return None

        def filled(value, shape):
            places = hs.reshape(hs.arange(math.prod(shape)) % math.prod(value.shape), shape)
            return hs.take(value.tensor, places)

        rows = x.shape[not by_rows]
        ends = (hs.arange(groups) + 1) * rows // groups + filled(numbers, (groups,)).astype(hs.int32) * 3
        result = hs.grouped_matmul(x.tensor, filled(y, shape).astype(x.tensor.dtype), ends)
        return Value(result, 1.02 * x.shape[1] * x.bound * (255 if result.dtype.is_integer else y.bound))


def strided(chance, shape, dtype, *, writable=False):
    """Random numbers in a view of a buffer: often dense, else permuted, padded, reversed or repeated."""
    numbers = np.random.default_rng(chance.getrandbits(32))
    low = -3 if dtype.kind in ("int", "float") else 0
    order, steps, pads, lead = list(range(len(shape))), [1] * len(shape), [0] * len(shape), 0
    if chance.random() < 0.5:
        order = chance.sample(order, len(order)) if chance.random() < 0.6 else order
        steps = [chance.choice([1, 1, 1, 1, 1, -1, 2]) for _ in shape]
        pads, lead = [chance.choice([0, 0, 1, 8]) for _ in shape], chance.choice([0, 0, 1, 2, 4])
    whole = [shape[axis] * abs(steps[axis]) + pads[axis] for axis in order]
    buffer = numbers.integers(low, 4, lead + math.prod(whole)).astype(dtype.numpy)
    view = buffer[lead:].reshape(whole).transpose(np.argsort(order))
    view = view[(*(slice(None, None, step) for step in steps), ...)][(*map(slice, shape), ...)]
    repeats = not writable and shape and chance.random() < 0.05
    return np.broadcast_to(view[:1], shape) if repeats else view


class RandomFusion:
    def __init__(self, seed):
        chance = self.random = random.Random(seed)
        self.seed = seed
        shape = [chance.choice(SIZES) for _ in range(chance.choice([1, 2, 2, 2, 3, 3, 4]))]
        if chance.random() < 0.3:
            shape[chance.randrange(len(shape))] = chance.choice(LONG_SIZES)
        while math.prod(shape) > MOST_ELEMENTS:
            shape[shape.index(sorted(set(shape) - {1})[0])] //= 2
        others = [
            shape,
            shape,
            shape[-1:],
            [*shape[:-1], 1],
            shape[::-1],
            [min(shape[-1], 1024), chance.choice(SIZES)],
            [],
        ]
        shapes = [shape, *chance.sample(others, chance.randint(0, 3))]
        usual = chance.choice(TYPES)
        self.inputs = [
            strided(chance, x, usual if chance.random() < 0.8 else chance.choice(TYPES)) for x in shapes
        ]

    def function(self, *tensors):
        self.values = Steps(self.seed, tensors).outputs()
        # Rounding a value of the fusion itself would change what its other readers see.
        return tuple(value.tensor if not value.error else +value.tensor for value in self.values)

    def check(self, device):
        f = hs.Fusion()
        tensors = [f.input(f"x{at}", x.shape, DTYPES[x.dtype.name]) for at, x in enumerate(self.inputs)]
        for tensor in self.function(*tensors):
            f.output(tensor)
        expected = evaluate(f.graph(), *self.inputs)
        program = hs.jit(self.function, device=device) if self.seed % 3 else hs.compile(f, device=device)
        out = tuple(strided(self.random, x.shape, DTYPES[x.dtype.name], writable=True) for x in expected)
        program(*self.inputs, out=out)
        for found, wanted, value in zip(out, expected, self.values, strict=True):
            step = float(ml_dtypes.finfo(wanted.dtype).eps) if value.error else 0
            least = float(ml_dtypes.finfo(wanted.dtype).smallest_subnormal) if value.error else 0
            relative = max(step, ROUNDING * bool(value.error))
            np.testing.assert_allclose(
                found.astype(np.float64), wanted.astype(np.float64), relative, value.error + least
            )
