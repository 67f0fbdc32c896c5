"""Evaluates a fusion graph with NumPy, sharing no arithmetic with the compiler or the simulator.

It rounds where the graph says to. Sums and transcendental functions are worked out in float64 and
then rounded, so they are at least as accurate as any kernel's.
"""

import math

import ml_dtypes
import numpy as np

from hopsack.ir.graph import nodes as ir


def evaluate(graph, *inputs):
    """The outputs for these inputs: an array for each array input, and a number for each scalar."""
    sizes, values = {}, {}
    for node, given in zip(graph.inputs, inputs, strict=True):
        if isinstance(node.operation, ir.ScalarInput):
            given = cast(np.asarray(given), node.dtype)
        assert given.dtype == node.dtype.numpy, f"{node.name} is {given.dtype}, not {node.dtype}"
        for size, found in zip(node.shape, given.shape, strict=True):
            expected = sizes.setdefault(size.name, found) if size.terms else size.constant
            assert found == expected, f"{node.name} has shape {given.shape}, not {node.shape}"
        values[node] = given
    for fact in graph.requirements:
        if not fact.condition.evaluate(sizes):
            raise ValueError(f"{fact.reason} requires {fact.condition}")

    outputs = set(graph.outputs)
    with np.errstate(all="ignore"):
        for node in ir.in_order(graph.outputs, _operands):
            if node not in values:
                shape = tuple(size.evaluate(sizes) for size in node.shape)
                value = np.asarray(_compute(node, [values[x] for x in _operands(node)], shape, sizes))
                assert value.shape == shape, f"{node} came out with shape {value.shape}"
                assert value.dtype in (node.dtype.numpy, node.dtype.computed.numpy), f"{node}: {value.dtype}"
                values[node] = cast(value, node.dtype) if node in outputs else value
    return tuple(np.array(values[node]) for node in graph.outputs)


def _operands(node):
    """A scatter is evaluated as it was stated, without the operands that resolve its duplicates."""
    if isinstance(node.operation, ir.Scatter):
        return node.operands[: 2 + sum(index is None for index in node.operation.indices)]
    return node.operands


def cast(x, dtype):
    """`x` rounded once to `dtype`, saturating where the graph's casts do."""
    if x.dtype == dtype.numpy:
        return x
    with np.errstate(all="ignore"):
        x = _widen(x)
        if dtype.is_integer and x.dtype.kind == "f":
            limits, x = np.iinfo(dtype.numpy), np.trunc(x.astype(np.float64))
            high, low = x >= float(limits.max), x <= float(limits.min)
            inside = np.where(high | low | np.isnan(x), 0, x).astype(dtype.numpy)
            return np.where(high, limits.max, np.where(low, limits.min, inside)).astype(dtype.numpy)
        if dtype.is_narrow:
            x = _round_to_odd(x)
            if dtype.bits == 8:
                largest = np.float32(ml_dtypes.finfo(dtype.numpy).max)
                x = np.clip(x, -largest, largest)
        return np.asarray(x.astype(dtype.numpy))


def _widen(x):
    """`x` in the type that it is computed in."""
    return x.astype(np.float32) if x.dtype.kind not in "biu" and x.itemsize < 4 else x


def _round_to_odd(x):
    """`x` as a float32 that rounds to a narrower type just as `x` itself would."""
    exact = x.astype(np.longdouble)
    near = x.astype(np.float32)
    other = np.nextafter(near, np.where(exact > near, np.float32(np.inf), np.float32(-np.inf)))
    keep = (exact == near) | np.isnan(near) | (near.view(np.uint32) % 2 == 1)
    return np.where(keep, near, other)


def _compute(node, stored, shape, sizes):
    """The node's value. Operands come as they were stored: a narrow float perhaps in its own type."""
    operands = [_widen(x) for x in stored]
    computed = node.dtype.computed.numpy
    at = sizes | {f"@{axis}": grid for axis, grid in enumerate(np.indices(shape, sparse=True))}
    match node.operation:
        case ir.Fill(number):
            return np.full(shape, number, computed)
        case ir.Count(value):
            return np.broadcast_to(np.asarray(value.evaluate(at), np.int64), shape)
        case ir.Convert(explicit):
            return cast(operands[0], node.dtype if explicit else node.dtype.computed)
        case ir.Elementwise("bitcast"):
            return cast(stored[0], node.operands[0].dtype).view(node.dtype.numpy)
        case ir.Elementwise(function):
            assert len({x.dtype for x in node.operands[function == "where" :]}) == 1, f"{node} mixes types"
            assert all(x.shape == node.shape for x in node.operands), f"{node} mixes shapes"
            return _elementwise(function, operands)
        case ir.View(indices):
            return _pick(stored[0], [index.evaluate(at) for index in indices], shape)
        case ir.Concat(axis):
            return np.concatenate(operands, axis)
        case ir.Gather(indices):
            return _gather(*operands, [index if index is None else index.evaluate(at) for index in indices])
        case ir.GroupOfRow():
            ends = np.maximum.accumulate([min(max(int(end), 0), shape[0]) for end in operands[0]])
            return np.searchsorted(ends, np.arange(shape[0]), side="right").astype(np.int32)
        case ir.Scatter():
            return _scatter(node, stored, sizes)
        case ir.Reduce(reducer, axes):
            return _reduce(reducer, operands[0], axes)
        case ir.Scan(axis):
            wide = np.float64 if node.dtype.is_float else computed
            return np.cumsum(operands[0], axis, dtype=wide).astype(computed)
        case ir.Sort(axis, descending):
            if not descending:
                return np.argsort(operands[0], axis, kind="stable")
            return (
                shape[axis] - 1 - np.flip(np.argsort(np.flip(operands[0], axis), axis, kind="stable"), axis)
            )
        case ir.Contract(left, right, precision):
            a, b = (_widen(cast(x, operand.dtype)) for x, operand in zip(stored, node.operands, strict=True))
            if precision == "tf32":
                a, b = _tf32(a), _tf32(b)
            wide = np.float64 if node.dtype.is_float else computed
            output = list(range(len(shape)))
            total = np.einsum(a.astype(wide), list(left), b.astype(wide), list(right), output, optimize=True)
            return total.astype(computed)
    raise AssertionError(f"unknown operation {node.operation}")


def _pick(x, indices, shape):
    if 0 in shape:
        return np.empty(shape, x.dtype)
    for index, size in zip(indices, x.shape, strict=True):
        assert np.min(index) >= 0 and np.max(index) < size, "a view reads outside its operand"
    return np.broadcast_to(x[tuple(indices)], shape)


def _gather(x, numbers, indices):
    axis = [index is None for index in indices].index(True)
    size, missing = x.shape[axis], np.asarray(np.nan if x.dtype.kind == "f" else 0, x.dtype)
    if size == 0:
        return np.full(numbers.shape, missing)
    inside = (numbers >= -size) & (numbers < size)
    indices[axis] = np.where(inside, numbers, 0).astype(np.int64) % size
    return np.where(inside, _pick(x, indices, numbers.shape), missing)


def _scatter(node, stored, sizes):
    """Applies the updates as they were stated, one after another."""
    x, values, places = _widen(cast(stored[0], node.dtype)), _widen(stored[1]), iter(stored[2:])
    at = sizes | {f"@{axis}": grid for axis, grid in enumerate(np.indices(values.shape, sparse=True))}
    indices = [next(places) if index is None else index.evaluate(at) for index in node.operation.indices]
    indices = [np.broadcast_to(index, values.shape).ravel() for index in indices]
    result = x.astype(np.float64 if x.dtype.kind == "f" else x.dtype)
    combine = {None: lambda old, new: new, "add": np.add, "maximum": np.maximum}[node.operation.reducer]
    for value, *place in zip(values.ravel(), *indices, strict=True):
        if all(number < size for number, size in zip(place, x.shape, strict=True)):
            result[*place] = combine(result[*place], value)
    return cast(result.astype(x.dtype), node.dtype)


def _reduce(reducer, x, axes):
    if reducer in ("add", "multiply"):
        wide = np.float64 if x.dtype.kind == "f" else x.dtype
        return getattr(np, reducer).reduce(x, axes, dtype=wide).astype(x.dtype)
    if x.dtype.kind in "iu":
        lowest, highest = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    else:
        lowest, highest = (-np.inf, np.inf) if x.dtype.kind == "f" else (False, True)
    return getattr(np, reducer).reduce(x, axes, initial=lowest if reducer == "maximum" else highest)


def _tf32(x):
    rounded = ((x.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)
    return np.where(np.isnan(x), x, rounded)


def _integer_power(base, exponent):
    power = np.power(base, np.where(exponent < 0, exponent % 2, exponent))
    return np.where((exponent >= 0) | (base == 1) | (base == -1), power, 0)


_IN_FLOAT64 = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: np.where(x < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x))),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "erfc": np.vectorize(math.erfc, otypes=[np.float64]),
    "fma": lambda a, b, c: a.astype(np.longdouble) * b + c,
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "pow")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
}
_ON_INTEGERS = {"pow": _integer_power, "fma": lambda a, b, c: a * b + c}


def _elementwise(function, operands):
    dtype = operands[0].dtype
    if dtype.kind == "f" and function in _IN_FLOAT64:
        return np.asarray(_IN_FLOAT64[function](*(x.astype(np.float64) for x in operands))).astype(dtype)
    return (_ON_INTEGERS.get(function) or getattr(np, function))(*operands)
