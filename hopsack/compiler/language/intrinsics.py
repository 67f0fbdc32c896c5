"""Strings and ranges that hold run-time numbers, the failing side of `assert`, and `unroll`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from hopsack.compiler.language.integers import is_never_negative, is_never_zero
from hopsack.compiler.language.objects import RunTime, at_run_time, reachable
from hopsack.compiler.language.trace import current, describe
from hopsack.ir.dtypes import int32, int64
from hopsack.ir.errors import DefinitionError
from hopsack.ir.graph.ops.arguments import is_int
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.messages import send
from hopsack.ir.kernel.values import Value, call, constant

MAX_UNROLL = 4096
_ZERO_STEP = "The step of a range is 0; expected any other integer."


class _Unknown(RunTime):
    """Refuses the questions that Python would otherwise answer without looking at the numbers."""

    _use: str

    def __bool__(self, *other: object) -> NoReturn:
        raise DefinitionError(self._use)

    __eq__ = __hash__ = __iter__ = __bool__


@dataclass(frozen=True, eq=False)
class Text(_Unknown):
    """A string with run-time numbers in it: a format string, and what fills its fields."""

    template: str
    values: tuple[Value, ...] = ()
    _use = "A string with a run-time value in it can only be joined to others, and given to print or assert."

    def __add__(self, other: object) -> Any:
        return Text.joined([self, other]) if isinstance(other, Text | str) else NotImplemented

    def __radd__(self, other: object) -> Any:
        return Text.joined([other, self]) if isinstance(other, str) else NotImplemented

    @staticmethod
    def of(x: Any, spec: str = "") -> Text | str:
        if isinstance(x, Text) and not spec:
            return x
        if isinstance(x, tuple | list) and at_run_time(x):
            items = (repr(item) if isinstance(item, str) else Text.of(item, spec) for item in x)
            parts = [part for item in items for part in (", ", item)][1:]
            close = ",)" if len(x) == 1 else ")"
            return Text.joined(["(", *parts, close] if isinstance(x, tuple) else ["[", *parts, "]"])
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


def check_formattable(x: Any) -> Any:
    """`x`, unless Python would write a description of a run-time value in place of its number."""
    if any(isinstance(part, Tensor | _Unknown) for part in reachable(x).values()):
        raise DefinitionError("Python cannot format a run-time value. Put the value itself in an f-string.")
    return x


def fail(message: Any) -> None:
    """The failing side of an `assert`."""
    trace, text = current(), Text.joined(["Assertion failed: ", Text.of(message)])
    if trace.scope is trace.top and isinstance(text, str):
        raise DefinitionError(text)
    send(trace.builder, "fault", Text.whole(text).template, Text.whole(text).values)
    trace.builder.add(st.Abort())


@dataclass(frozen=True, eq=False)
class Range(_Unknown):
    """A range with a run-time bound."""

    start: Any
    stop: Any
    step: Any
    _use = "A range with a run-time bound can only be what a `for` statement loops over."


def loop_bounds(items: range | Range) -> tuple[list[Value], Callable[[Value], Value]]:
    """Start, stop and a step that is not negative; and a function from the counter to the range's number.

    A loop that goes down counts the complements of its numbers, which go up and cannot overflow.
    """
    trace, given = current(), (items.start, items.stop, items.step)
    if is_int(items.step) and items.step == 0:
        raise DefinitionError(_ZERO_STEP)

    def is_small(x: Any) -> bool:
        if isinstance(x, Tensor):
            return x.dtype is int32 or x.dtype.itemsize < int32.itemsize
        return not is_int(x) or abs(x) < 2**31

    dtype = trace.index_type if all(map(is_small, given)) else int64
    start, stop, step = (trace.integer(x, dtype, "A bound of a range") for x in given)
    if is_int(items.step) and items.step < 0:
        return [~start, ~stop, constant(dtype, -int(items.step))], lambda counter: ~counter
    if not isinstance(items.step, Tensor):
        return [start, stop, step], lambda counter: counter
    if not is_never_zero(trace, items.step):
        is_zero = step.equals(0)
        stop = call("where", is_zero, start, stop)  # or the GPU would never leave the loop
        if trace.debug:
            with trace.builder.when(is_zero):
                send(trace.builder, "fault", _ZERO_STEP, ())
            step = call("where", is_zero, 1, step)  # so that the simulator leaves the report to the kernel
    if is_never_negative(trace, items.step):
        return [start, stop, step], lambda counter: counter
    flip = trace.builder.let(step >> (dtype.bits - 1), "flip")  # all ones if the step is negative
    return [start ^ flip, stop ^ flip, call("abs", step)], lambda counter: counter ^ flip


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
