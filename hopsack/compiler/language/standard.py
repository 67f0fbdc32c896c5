"""What the functions of Python's standard library mean on run-time values."""

from __future__ import annotations

import ast
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from hopsack.compiler.language import flow
from hopsack.compiler.language.arrays import Array
from hopsack.compiler.language.calls import (
    MEANINGS,
    attribute,
    invoke,
    invoke_unrolled,
    iterate,
    run_in_python,
    set_attribute,
    special_method,
    truth,
)
from hopsack.compiler.language.intrinsics import Range, Text
from hopsack.compiler.language.objects import RunTime, at_run_time
from hopsack.compiler.language.operators import OPERATORS, binary, negation, unary
from hopsack.compiler.language.trace import current, describe, is_number
from hopsack.ir.dtypes import bool_, float32, float64, int32, int64, uint32
from hopsack.ir.errors import DefinitionError
from hopsack.ir.graph import ops
from hopsack.ir.graph.ops.arguments import is_int
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.kernel.messages import send


class Generator(Iterator[Any]):
    """A generator whose code is inlined, a piece at a time, where its items are asked for.

    `steps` gives a function for each item that computes it, so that `any` can do so under a branch.
    """

    def __init__(self, steps: Iterator[Callable[[], Any]], *, has_lazy_items: bool) -> None:
        self.steps, self.has_lazy_items = steps, has_lazy_items
        current().objects.made(self)

    def computations(self) -> Generator:
        """The same generator, giving for each item the function that computes it."""

        def steps() -> Iterator[Callable[[], Any]]:
            current().objects.advance(self)
            for step in self.steps:
                yield partial(lambda step: step, step)
                current().objects.advance(self)

        return Generator(steps(), has_lazy_items=False)

    def __next__(self) -> Any:
        trace = current()
        trace.objects.advance(self)
        location, hint = trace.builder.location, trace.hint
        step = next(self.steps, None)
        item = step and step()
        trace.builder.location, trace.hint = location, hint
        if step is None:
            raise StopIteration
        return item


def _print(*items: Any, sep: str = " ", end: str = "\n", flush: bool = False) -> None:
    parts = [part for item in items for part in (sep, _format(item))][1:]
    text = Text.whole(Text.joined([*parts, end]))
    send(current().builder, "print", text.template, text.values)


def _format(x: Any, spec: str = "") -> Any:
    if method := special_method(x, "__format__"):
        return invoke_unrolled(method, x, spec)
    if not spec and (method := special_method(x, "__str__") or special_method(x, "__repr__")):
        return invoke_unrolled(method, x) if at_run_time(x) else format(x)
    return Text.of(x, spec)


def _str(*args: Any, **options: Any) -> Any:
    return _format(*args) if len(args) == 1 and at_run_time(args) else run_in_python(str, *args, **options)


def _range(*bounds: Any) -> range | Range:
    if not 1 <= len(bounds) <= 3 or not at_run_time(bounds):
        return range(*bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return Range(start, stop, step)


def _reversed(items: Any) -> Any:
    if not isinstance(items, Range):
        return run_in_python(reversed, items)
    start, step = items.start, items.step
    if not is_int(step):
        raise DefinitionError(f"The step of a reversed range is {describe(step)}; expected a constant.")
    start, stop = _convert(int, start), _convert(int, items.stop)
    distance = binary(ast.Sub, stop, start) - (1 if step > 0 else -1)
    return Range(binary(ast.Add, start, distance // step * step), start - step, -step)


def _extreme(builtin: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`min` or `max`, which keep the earlier of two numbers unless the later beats it. A NaN never does."""
    items = list(iterate(args[0])) if len(args) == 1 else args
    if key := options.get("key"):
        options["key"] = partial(invoke, key)
    if not at_run_time(items):
        return builtin(items, **options)
    if key or not all(map(is_number, items)):
        raise DefinitionError(
            f"At run time {builtin.__name__} takes only numbers, and no key. Choose with `a if c else b`."
        )

    def choose(best: Any, x: Any) -> Any:
        if not at_run_time((best, x)):
            return builtin(best, x)
        if any(
            n.dtype.is_float if isinstance(n, Tensor) else isinstance(n, float | np.floating)
            for n in (best, x)
        ):
            return ops.where(x > best if builtin is max else x < best, x, best)
        return invoke(ops.maximum if builtin is max else ops.minimum, best, x)

    return reduce(choose, items)


def _any(items: Any, /, test: Callable[[Any], Any] = truth) -> Any:
    """Whether any item passes `test`. Nothing after the first that does is computed."""
    trace = current()
    found: Any = False

    def is_in_doubt() -> bool:
        return isinstance(found, Tensor)

    def passes(compute: Callable[[], Any]) -> flow.Variables:
        return {"found": _convert(bool, test(compute()))}

    if isinstance(items, Generator) and items.has_lazy_items:
        # The iterator gives functions here, and each of them is called under a branch.
        for compute in iterate(items.computations(), is_in_doubt):
            if isinstance(found, Tensor):
                arms = (lambda: {"found": True}), partial(passes, compute)
                found = flow.branch(trace, trace.condition(found), *arms)["found"]
            elif (found := passes(compute)["found"]) is True:
                break
        return found
    for item in iterate(items, is_in_doubt):
        if (holds := _convert(bool, test(item))) is True:
            return True
        found = holds if found is False else found | holds
    return found


def _total(
    builtin: Callable[..., Any], op: type[ast.AST], empty: int, items: Any, /, start: Any = None
) -> Any:
    """`sum` or `math.prod`."""
    numbers = [empty if start is None else start, *iterate(items)]
    if at_run_time(numbers):
        return reduce(OPERATORS[op], numbers)
    return run_in_python(builtin, numbers[1:], start=numbers[0])


def _accumulate(iterable: Any, func: Any = None, **options: Any) -> Any:
    return run_in_python(itertools.accumulate, iterable, func or OPERATORS[ast.Add], **options)


def _convert(builtin: Any, *args: Any, **options: Any) -> Any:
    if len(args) == 1 and builtin is bool:
        args = (truth(args[0]),)
    if len(args) != 1 or options or not isinstance(x := args[0], Tensor):
        return run_in_python(builtin, *args, **options)
    if builtin is bool:
        dtype = bool_
    elif builtin is float:
        dtype = x.dtype if x.dtype.is_float else float32
    elif x.dtype.is_integer and (x.dtype is int32 or x.dtype.itemsize == int64.itemsize):
        dtype = x.dtype
    else:  # Python's integers do not wrap at 255, or below 0
        dtype = int64 if x.dtype in (uint32, float64) else current().index_type
    # The result is a node of its own, since `x` itself may not be one of Python's numbers.
    return current().plain(ops.positive(x) if dtype is x.dtype else x.astype(dtype))


def _round(x: Any, ndigits: Any = None) -> Any:
    if method := special_method(x, "__round__"):
        return invoke_unrolled(method, x, *(() if ndigits is None else (ndigits,)))
    if isinstance(x, Tensor) and ndigits is None:
        return _convert(int, ops.round(x))
    return run_in_python(round, x, ndigits)


def _len(x: Any) -> Any:
    if method := special_method(x, "__len__"):
        return invoke_unrolled(method, x)
    return x.shape[0] if isinstance(x, Array) else len(x)


def _divmod(a: Any, b: Any) -> Any:
    if method := special_method(a, "__divmod__"):
        return invoke_unrolled(method, a, b)
    return binary(ast.FloorDiv, a, b), binary(ast.Mod, a, b)


def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    return binary(ast.Pow, base, exp) if mod is None else run_in_python(pow, base, exp, mod)


def _isinstance(x: Any, classes: Any) -> bool:
    """Refuses a class that the value would have in Python, and that its stand-in has not.

    A value with a type of its own is like a NumPy scalar, so it is no `int`.
    """
    if isinstance(x, classes):
        return True
    in_python: list[Any] = []
    if isinstance(x, Tensor) and not x.ndim:
        in_python = [x.dtype.numpy.type(0).item() if x.node.weak else x.dtype.numpy.type(0)]
    elif isinstance(x, Tensor | RunTime):
        in_python = ["" if isinstance(x, Text) else range(0) if isinstance(x, Range) else np.empty(0)]
    if any(isinstance(example, classes) for example in in_python):
        raise _has_no_class(x)
    return False


def _type(x: Any, *rest: Any) -> Any:
    if isinstance(x, Tensor | RunTime):
        raise _has_no_class(x)
    return run_in_python(type, x, *rest) if rest else type(x)


def _has_no_class(x: Any) -> DefinitionError:
    return DefinitionError(
        f"Python cannot tell the class of {describe(x)}. Look at its dtype, or ask isinstance(x, hs.Tensor) "
        "to learn whether a number is a run-time one."
    )


def _replace(x: Any, /, **changes: Any) -> Any:
    fields = {field.name: getattr(x, field.name) for field in dataclasses.fields(x) if field.init}
    return invoke(type(x), **fields | changes)


_FUNCTIONS: dict[object, Callable[..., Any]] = {
    print: _print,
    format: _format,
    str: _str,
    range: _range,
    reversed: _reversed,
    round: _round,
    len: _len,
    abs: partial(unary, "abs"),
    pow: _pow,
    divmod: _divmod,
    any: _any,
    all: lambda items: negation(_any(items, negation)),
    sum: partial(_total, sum, ast.Add, 0),
    math.prod: partial(_total, math.prod, ast.Mult, 1),
    itertools.accumulate: _accumulate,
    isinstance: _isinstance,
    type: _type,
    getattr: attribute,
    setattr: set_attribute,
    dataclasses.replace: _replace,
    **{builtin: partial(_extreme, builtin) for builtin in (min, max)},
    **{builtin: partial(_convert, builtin) for builtin in (int, float, bool)},
}
MEANINGS.update({id(function): meaning for function, meaning in _FUNCTIONS.items()})
