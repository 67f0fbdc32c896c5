"""Python's operators and subscripts on numbers, containers and the user's own objects."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from hopsack.compiler.language import integers
from hopsack.compiler.language.arrays import Array
from hopsack.compiler.language.calls import (
    MEANINGS,
    invoke,
    invoke_unrolled,
    iterate,
    special_method,
    truth,
)
from hopsack.compiler.language.intrinsics import check_formattable
from hopsack.compiler.language.objects import CONTAINERS, at_run_time
from hopsack.compiler.language.trace import current, describe, is_number
from hopsack.ir.dtypes import bool_
from hopsack.ir.errors import DefinitionError
from hopsack.ir.graph import ops
from hopsack.ir.graph.tensor import Tensor


class _Names(NamedTuple):
    """What an operator is called as a special method, with its operands swapped, and in a fusion."""

    method: str
    reflected: str
    operation: str


_BINARY: dict[type[ast.AST], _Names] = {
    ast.Add: _Names("add", "radd", "add"),
    ast.Sub: _Names("sub", "rsub", "subtract"),
    ast.Mult: _Names("mul", "rmul", "multiply"),
    ast.MatMult: _Names("matmul", "rmatmul", "matmul"),
    ast.Div: _Names("truediv", "rtruediv", "divide"),
    ast.FloorDiv: _Names("floordiv", "rfloordiv", "floor_divide"),
    ast.Mod: _Names("mod", "rmod", "remainder"),
    ast.Pow: _Names("pow", "rpow", "pow"),
    ast.LShift: _Names("lshift", "rlshift", "bitwise_left_shift"),
    ast.RShift: _Names("rshift", "rrshift", "bitwise_right_shift"),
    ast.BitAnd: _Names("and", "rand", "bitwise_and"),
    ast.BitOr: _Names("or", "ror", "bitwise_or"),
    ast.BitXor: _Names("xor", "rxor", "bitwise_xor"),
    ast.Eq: _Names("eq", "eq", "equal"),
    ast.NotEq: _Names("ne", "ne", "not_equal"),
    ast.Lt: _Names("lt", "gt", "less"),
    ast.LtE: _Names("le", "ge", "less_equal"),
    ast.Gt: _Names("gt", "lt", "greater"),
    ast.GtE: _Names("ge", "le", "greater_equal"),
}


def binary(op: type[ast.AST], a: Any, b: Any) -> Any:
    names = _BINARY[op]
    function = getattr(operator, f"__{names.method}__")
    if is_number(a) and is_number(b):
        a, b = integers.as_numbers(current(), names.operation, a, b)
        if op is ast.Pow:
            a = integers.base_of_power(current(), a, b)
        return function(*integers.kept_whole(current(), names.operation, (a, b)))
    attempts = [(a, names.method, b), (b, names.reflected, a)]
    if type(a) is not type(b) and isinstance(b, type(a)):  # a subclass has the first word
        attempts.reverse()
    for x, name, other in attempts:
        if method := special_method(x, f"__{name}__"):
            if (result := invoke_unrolled(method, x, other)) is not NotImplemented:
                return result
        elif hasattr(type(x), f"__{name}__") and not (is_number(x) or isinstance(x, tuple | list)):
            break
    if op in (ast.Eq, ast.NotEq) and _are_records(a, b):
        same = len(a) == len(b) and reduce(operator.and_, map(partial(binary, ast.Eq), a, b))
        return same if op is ast.Eq else negation(same)
    if op is ast.Mod and isinstance(a, str | bytes):
        check_formattable(b)
    return _in_python(function, a, b)


def in_place(op: type[ast.AST], old: Any, operand: Any) -> Any:
    """An augmented assignment, which changes a list or an array under all of its names."""
    name = f"__i{_BINARY[op].method}__"
    if method := special_method(old, name):
        result = invoke_unrolled(method, old, operand)
        return binary(op, old, operand) if result is NotImplemented else result
    if not hasattr(type(old), name):
        return binary(op, old, operand)
    current().objects.change(old)
    return _in_python(getattr(operator, name), old, operand)


def unary(name: str, x: Any) -> Any:
    if method := special_method(x, f"__{name}__"):
        return invoke_unrolled(method, x)
    return _in_python(getattr(operator, name), x)


def negation(x: Any) -> Any:
    holds = truth(x)
    return current().plain(ops.logical_not(holds)) if isinstance(holds, Tensor) else not holds


def identical(a: Any, b: Any) -> bool:
    """`a is b`, where that does not depend on a run-time value."""

    def is_bool(x: Any) -> bool:
        return x.dtype is bool_ if isinstance(x, Tensor) else isinstance(x, bool | np.bool_)

    if a is b:
        return True
    could_be_equal = is_number(a) and is_number(b) and is_bool(a) == is_bool(b) and at_run_time((a, b))
    if could_be_equal or current().objects.may_be_same(a, b):
        raise DefinitionError(
            f"Whether {describe(a)} is {describe(b)} is known only at run time, where nothing has an "
            "identity. Compare with `==`."
        )
    return False


def contains(items: Any, x: Any) -> Any:
    if method := special_method(items, "__contains__"):
        holds = truth(invoke_unrolled(method, items, x))
        return current().plain(holds.astype(bool_)) if isinstance(holds, Tensor) else holds
    if not at_run_time(x) and isinstance(items, Mapping | set | frozenset | str | bytes | range | np.ndarray):
        return x in items
    found: Any = False

    def is_in_doubt() -> bool:
        return isinstance(found, Tensor)

    for item in iterate(items, is_in_doubt):
        if item is x or (same := _could_equal(x, item) and truth(binary(ast.Eq, x, item))) is True:
            return True
        found = found | same
    return current().plain(found) if isinstance(found, Tensor) else found


def element(container: Any, key: Any) -> Any:
    if isinstance(container, Array | Tensor):
        return container[key]
    if method := special_method(container, "__getitem__"):
        return invoke_unrolled(method, container, key)
    _check_index(container, key)
    if type(container) in (tuple, list, dict) and not isinstance(key, slice):
        return container[key]
    return _in_python(operator.getitem, container, key)


def store(container: Any, key: Any, value: Any) -> None:
    if isinstance(container, Tensor):
        raise DefinitionError("A vector cannot be changed in place. Use hs.local, or make a new one.")
    if method := special_method(container, "__setitem__"):
        invoke_unrolled(method, container, key, value)
    elif isinstance(container, Array):
        container[key] = value
    else:
        trace = current()
        _check_index(container, key)
        trace.objects.change(container)
        if isinstance(container, np.ndarray) and container.base is not None:
            trace.objects.change(container.base)
        container[key] = list(iterate(value)) if _is_splice(container, key) else trace.settled(value)


def _is_splice(container: Any, key: Any) -> bool:
    return isinstance(container, list) and isinstance(key, slice)


def _check_index(container: Any, key: Any) -> None:
    if isinstance(container, Mapping) or not at_run_time(key):
        return
    if isinstance(container, np.ndarray):
        raise DefinitionError(
            "A NumPy array that is no argument of the kernel exists only while compiling, so it takes only "
            "compile-time indices. Pass it as an argument."
        )
    raise DefinitionError(
        f"A Python {type(container).__name__} takes only compile-time indices. "
        "Use hs.local, or loop over hs.unroll in place of range."
    )


def _in_python(function: Callable[..., Any], *operands: Any) -> Any:
    """Python's own operators only move items, or ask them for a truth, which a run-time value refuses."""
    if all(map(is_number, operands)):
        return function(*operands)
    with current().objects.watching(operands) as note:
        return note(function(*operands))


def _could_equal(a: Any, b: Any) -> bool:
    return not any(
        isinstance(x, Tensor) and (y is None or isinstance(y, (str, tuple, *CONTAINERS)))
        for x, y in ((a, b), (b, a))
    )


def _are_records(a: Any, b: Any) -> bool:
    """Whether Python would compare these item by item, and branch on a run-time value to do so."""
    return any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, list)) and at_run_time((a, b))


OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    **{op: partial(binary, op) for op in _BINARY},
    ast.UAdd: partial(unary, "pos"),
    ast.USub: partial(unary, "neg"),
    ast.Invert: partial(unary, "invert"),
    ast.Not: negation,
    ast.Is: identical,
    ast.IsNot: lambda a, b: not identical(a, b),
    ast.In: lambda x, items: contains(items, x),
    ast.NotIn: lambda x, items: negation(contains(items, x)),
}

for _op, _names in _BINARY.items():
    MEANINGS[id(getattr(operator, f"__{_names.method}__"))] = OPERATORS[_op]
    if issubclass(_op, ast.operator):
        MEANINGS[id(getattr(operator, f"__i{_names.method}__"))] = partial(in_place, _op)
MEANINGS |= {id(getattr(operator, name)): partial(unary, name) for name in ("pos", "neg", "invert", "abs")}
MEANINGS |= {
    id(operator.call): invoke,
    id(operator.not_): negation,
    id(operator.is_): identical,
    id(operator.is_not): OPERATORS[ast.IsNot],
    id(operator.contains): contains,
    id(operator.getitem): element,
    id(operator.setitem): store,
    id(operator.concat): OPERATORS[ast.Add],
}
