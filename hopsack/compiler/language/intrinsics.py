"""Python's built-in functions on run-time values, text for `print` and `assert`, and `unroll`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NoReturn

from hopsack.compiler.language.arrays import Array
from hopsack.compiler.language.trace import current, describe, is_number
from hopsack.ir import ops
from hopsack.ir.dtypes import bool_, float32, float64, int32, int64, uint32
from hopsack.ir.errors import DefinitionError
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.messages import send
from hopsack.ir.kernel.values import Value, constant
from hopsack.ir.ops.arguments import is_int
from hopsack.ir.tensor import Tensor

MAX_UNROLL = 4096


@dataclass(frozen=True)
class Text:
    """A string with run-time numbers in it: a format string, and what fills its fields."""

    template: str
    values: tuple[Value, ...] = ()

    def __add__(self, other: object) -> Any:
        return Text.joined([self, other]) if isinstance(other, Text | str) else NotImplemented

    def __radd__(self, other: object) -> Any:
        return Text.joined([other, self]) if isinstance(other, str) else NotImplemented

    @staticmethod
    def of(x: Any, spec: str = "") -> Text | str:
        if isinstance(x, Text):
            return x
        if isinstance(x, tuple | list) and at_run_time(x):
            parts = [part for item in x for part in (", ", Text.of(item, spec))][1:]
            return Text.joined(["(", *parts, ")"] if isinstance(x, tuple) else ["[", *parts, "]"])
        if not isinstance(x, Tensor):
            return format(check_formattable(x), spec)
        format(0.0 if x.dtype.is_float else 0, spec)  # so that a bad one is refused now
        value = current().value(x)
        fields = ", ".join([f"{{:{spec}}}"] * value.width)
        return Text(f"[{fields}]" if x.ndim else fields, (value,))

    @staticmethod
    def joined(parts: Iterable[Text | str]) -> Text | str:
        listed = list(parts)
        if all(isinstance(part, str) for part in listed):
            return "".join(map(str, listed))
        texts = list(map(Text.whole, listed))
        return Text("".join(t.template for t in texts), tuple(value for t in texts for value in t.values))

    @staticmethod
    def whole(part: Text | str) -> Text:
        return part if isinstance(part, Text) else Text(part.replace("{", "{{").replace("}", "}}"))


def at_run_time(x: Any) -> bool:
    """Whether `x` is a run-time value, or holds one."""
    if isinstance(x, tuple | list | dict):
        return any(map(at_run_time, x.values() if isinstance(x, dict) else x))
    return isinstance(x, Tensor | Text)


def check_formattable(x: Any) -> Any:
    """`x`, unless Python would write a description of a run-time value in place of its number."""
    if at_run_time(x):
        raise DefinitionError("Python cannot format a run-time value. Put the value itself in an f-string.")
    return x


def fail(message: Any) -> None:
    """The failing side of an `assert`."""
    trace, text = current(), Text.joined(["Assertion failed: ", Text.of(message)])
    if trace.scope is trace.top and isinstance(text, str):
        raise DefinitionError(text)
    send(trace.builder, "fault", Text.whole(text).template, Text.whole(text).values)
    trace.builder.add(st.Abort())


@dataclass(frozen=True)
class Range:
    """A range with a run-time bound."""

    start: Any
    stop: Any
    step: Any

    def __iter__(self) -> NoReturn:
        raise DefinitionError("A range with a run-time bound can only be what a `for` statement loops over.")


def loop_bounds(items: range | Range) -> tuple[list[Value], bool]:
    """Start, stop and a positive step; and whether they count the negatives of the range's numbers."""
    trace, given = current(), (items.start, items.stop, items.step)
    if is_int(items.step) and items.step == 0:
        raise DefinitionError("The step of a range is 0; expected any other integer.")

    def is_small(x: Any) -> bool:
        if isinstance(x, Tensor):
            return x.dtype is int32 or x.dtype.itemsize < int32.itemsize
        return not is_int(x) or abs(x) < 2**31

    dtype = trace.index_type if all(map(is_small, given)) else int64
    bounds = [trace.integer(x, dtype, "A bound of a range") for x in given]
    if is_int(items.step) and items.step < 0:
        return [bounds[0] * -1, bounds[1] * -1, constant(dtype, -int(items.step))], True
    return bounds, False


def unroll(*bounds: int) -> tuple[int, ...]:
    """A `range` whose loop is written out while compiling, so that its variable is a Python int."""
    for bound in bounds:
        if not is_int(bound):
            raise DefinitionError(
                f"A bound of unroll is {describe(bound)}; expected a compile-time integer. "
                "Pass a Python int to the kernel, or loop over range."
            )
    check_unrolling(len(range(*bounds)))
    return tuple(range(*bounds))


def check_unrolling(count: int) -> None:
    if count > MAX_UNROLL:
        raise DefinitionError(f"This loop unrolls more than {MAX_UNROLL:,} times. Loop over a range.")


def in_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """What a call of `function` means in a kernel."""
    return next((meaning for builtin, meaning in _BUILTINS if builtin is function), function)


def _print(*items: Any, sep: str = " ", end: str = "\n", flush: bool = False) -> None:
    parts = [part for item in items for part in (sep, Text.of(item))][1:]
    text = Text.whole(Text.joined([*parts, end]))
    send(current().builder, "print", text.template, text.values)


def _range(*bounds: Any) -> range | Range:
    if not 1 <= len(bounds) <= 3 or not at_run_time(bounds):
        return range(*bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return Range(start, stop, step)


def _reversed(items: Any) -> Any:
    if not isinstance(items, Range):
        return reversed(items)
    start, step = items.start, items.step
    if not is_int(step):
        raise DefinitionError(f"The step of a reversed range is {describe(step)}; expected a constant.")
    start, stop = _convert(int, start), _convert(int, items.stop)
    last = start + (stop - start - (1 if step > 0 else -1)) // step * step
    return Range(last, start - step, -step)


def _fold(builtin: Callable[..., Any], function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    items = list(args[0]) if len(args) == 1 else args
    if not at_run_time(items):
        return builtin(items, **options)
    if builtin in (any, all):
        return reduce(function, [_convert(bool, item) for item in items])
    if "key" in options or not all(map(is_number, items)):
        raise DefinitionError(
            f"At run time {builtin.__name__} takes only numbers, and no key. Choose with `a if c else b`."
        )
    return reduce(function, items)


def _convert(builtin: Any, *args: Any) -> Any:
    if len(args) != 1 or not isinstance(x := args[0], Tensor):
        return builtin(*args)
    if builtin is int:
        # Python's integers do not wrap at 255, or below 0.
        if x.dtype.is_integer and (x.dtype is int32 or x.dtype.itemsize == int64.itemsize):
            return x
        return x.astype(int64 if x.dtype in (uint32, float64) else current().index_type)
    return x.astype(bool_) if builtin is bool else x if x.dtype.is_float else x.astype(float32)


def _round(x: Any, *digits: Any) -> Any:
    return _convert(int, ops.round(x)) if isinstance(x, Tensor) and not digits else round(x, *digits)


_BUILTINS: tuple[tuple[object, Callable[..., Any]], ...] = (
    (print, _print),
    (format, Text.of),
    (str, lambda x="": Text.of(x) if at_run_time(x) else str(x)),
    (range, _range),
    (reversed, _reversed),
    (round, _round),
    (len, lambda x: x.shape[0] if isinstance(x, Array) else len(x)),
    (divmod, lambda a, b: (a // b, a % b)),
    (min, partial(_fold, min, ops.minimum)),
    (max, partial(_fold, max, ops.maximum)),
    (any, partial(_fold, any, ops.logical_or)),
    (all, partial(_fold, all, ops.logical_and)),
    *((builtin, partial(_convert, builtin)) for builtin in (int, float, bool)),
)
