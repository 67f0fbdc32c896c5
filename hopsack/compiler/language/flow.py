"""Carries Python's variables through run-time branches and loops.

Where paths meet, a variable that is the same on all of them stays as it is. Numbers that differ go
into a register of their common type, and tuples and lists are taken apart. Anything else becomes
`Unreadable`, which is an error only if it is read. A loop's body is written again until the types
at its end are those at its start.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias, assert_never

import numpy as np

from hopsack.compiler.language import integers
from hopsack.compiler.language.objects import Scope
from hopsack.compiler.language.trace import Bounds, Trace, describe, is_number
from hopsack.ir.dtypes import DType, bool_, int64, uint64
from hopsack.ir.errors import DefinitionError
from hopsack.ir.graph.promotion import number_type, result_type
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import Register, Value

Variables: TypeAlias = dict[str, Any]

# Jumps are variables too. A return sets all three flags, a break the first two, a continue the first.
SKIPPING, BROKE, RETURNED = FLAGS = ("$skipping", "$broke", "$returned")
RESULT = "$result"
UNUSED: Any = type("Unused", (), {})()
"""What a variable holds on a path that can never read it."""


@dataclass(frozen=True)
class Unreadable:
    """What a variable holds if reading it is an error. The reason completes a sentence about it."""

    reason: str = field(compare=False)


OUTDATED = Unreadable(
    "may be the same list as one that was changed after a run-time branch or loop had copied it; "
    "make a new list instead of changing that one"
)


@dataclass(frozen=True, eq=False)
class _Fixed:
    """A compile-time value that is the same on every path."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fixed) and _same(self.value, other.value)


@dataclass
class _InRegister:
    """A number or a vector that a register carries."""

    dtype: DType
    weak: bool
    shape: tuple[int, ...]
    bounds: Bounds | None
    is_plain: bool
    register: Register = field(init=False, compare=False)


@dataclass(frozen=True)
class _Parts:
    """A tuple or a list that is carried item by item."""

    sources: Sequence[Any] = field(compare=False)
    parts: tuple[_Layout, ...]


_Layout: TypeAlias = Unreadable | _Fixed | _InRegister | _Parts


def branch(trace: Trace, condition: Value, *arms: Callable[[], Variables]) -> Variables:
    """Writes an `If` of two arms, each of which gives its variables. Gives them as they are after it."""
    b, where = trace.builder, trace.builder.location
    scopes, bodies, ends = [Scope(where, runs_once=True) for _ in arms], [], []
    for arm, scope in zip(arms, scopes, strict=True):
        with trace.inside(scope), b.apart() as body:
            ends.append(arm())
        bodies.append(body)
    b.location = where
    layouts, found = {}, {}
    for name in {name: None for end in ends for name in end}:
        if all(name in end and _same(end[name], ends[0][name]) for end in ends):
            found[name] = ends[0][name]
        else:
            values = [_on_path(trace, end, name, f"the branch at {where}") for end in ends]
            layouts[name] = _layout(trace, values, f"the branch at {where}"), values
            _declare(trace, name, layouts[name][0])
    for at, scope in enumerate(scopes):
        with trace.inside(scope), b.apart() as assignments:
            for layout, values in layouts.values():
                _assign(trace, layout, values[at])
        bodies[at] += assignments
    trace.add_branch(condition, *bodies)
    return found | {name: _read(trace, layout) for name, (layout, _) in layouts.items()}


def loop(
    trace: Trace,
    bounds: Sequence[Value],
    before: Variables,
    assigned: Collection[str],
    iteration: Callable[[Variables, Register], Variables],
) -> Variables:
    """Writes a `For` over start, stop and step, whose body may change the variables `assigned`."""
    b, where, restore = trace.builder, trace.builder.location, trace.checkpoint()
    place = f"the loop at {where}"
    inner = {name: Unreadable(f"is assigned only inside {place}") for name in assigned if name not in before}
    seen = {
        name: [_on_entry(trace, before[name])] for name in before if name in (*assigned, RETURNED, RESULT)
    }
    is_first = True

    def plan() -> dict[str, _Layout]:
        return {
            name: _layout(trace, values, place, changes=name in assigned) for name, values in seen.items()
        }

    while True:
        layouts, counter = plan(), b.register("i", bounds[0].dtype)
        outdated = len(trace.objects.outdated)
        with b.apart() as start:
            for name, layout in layouts.items():
                _declare(trace, name, layout)
                _assign(trace, layout, before[name])
        b.loop_depth += 1
        with trace.inside(Scope(where)), b.apart() as body:
            head = {name: _read(trace, layout, copy=True) for name, layout in layouts.items()}
            end = iteration(before | inner | head | dict.fromkeys(FLAGS, False), counter)
            b.location = where
            for name, values in seen.items():
                values.append(end[name] if name in (RETURNED, RESULT) else _on_path(trace, end, name, place))
            # A list that the body has outdated is so from the start of the next iteration.
            if is_stable := plan() == layouts and not (is_first and len(trace.objects.outdated) > outdated):
                for name, layout in layouts.items():
                    _assign(trace, layout, seen[name][-1])
                stop = None if end[BROKE] is False else b.register("stop", bool_)
                if stop:
                    b.assign(stop, trace.condition(end[BROKE]))
        b.loop_depth -= 1
        if is_stable:
            break
        restore()
        is_first = False
    for statement in (*start, *([st.Declare(stop)] if stop else ())):
        b.add(statement)
    b.add(st.For(counter, bounds[0], bounds[1], bounds[2], tuple(body), stop, may_unroll=True))
    after = before | inner | {name: _read(trace, layout) for name, layout in layouts.items()}
    return after | dict.fromkeys(FLAGS, after[RETURNED])


def _on_path(trace: Trace, end: Variables, name: str, place: str) -> Any:
    if end.get(RETURNED) is True and name not in (*FLAGS, RESULT):
        return UNUSED
    if name in end:
        return _on_entry(trace, end[name])
    return UNUSED if end.get(SKIPPING) is True else Unreadable(f"is assigned on only one side of {place}")


def _on_entry(trace: Trace, value: Any) -> Any:
    """`value`, as it enters a place where paths meet."""
    return OUTDATED if isinstance(value, tuple | list) and trace.objects.is_outdated(value) else value


def _same(a: Any, b: Any) -> bool:
    if type(a) is float and type(b) is float:  # zeros and NaNs differ in ways that `==` does not see
        return struct.pack("d", a) == struct.pack("d", b)
    return a is b or (type(a) is type(b) and type(a) in (int, str) and a == b)


def _layout(trace: Trace, values: Sequence[Any], place: str, *, changes: bool = False) -> _Layout:
    """How to hold any of `values`. If it `changes`, a number needs a register even if they agree."""
    used = [value for value in values if value is not UNUSED]
    if not used:
        return _Fixed(UNUSED)
    first = used[0]
    if unreadable := next((value for value in used if isinstance(value, Unreadable)), None):
        return unreadable
    if isinstance(first, tuple | list) and all(type(x) is type(first) and len(x) == len(first) for x in used):
        return _Parts(
            used, tuple(_layout(trace, row, place, changes=changes) for row in zip(*used, strict=True))
        )
    needs_register = isinstance(first, Tensor) or (changes and is_number(first))
    if not needs_register and all(_same(value, first) for value in used):
        return _Fixed(first)
    shapes = {tuple(map(int, x.shape)) for x in used if isinstance(x, Tensor) and x.ndim}
    if all(map(is_number, used)) and len(shapes) <= 1:
        with suppress(DefinitionError):  # no type holds them all
            return _slot(trace, used, max(shapes, default=()))
    kinds = list(dict.fromkeys(map(describe, used)))
    found = " or ".join(kinds) if len(kinds) > 1 else f"one {kinds[0].removeprefix('a ')} or another"
    return Unreadable(f"may be {found} because of {place}, and no run-time value can hold both")


def _slot(trace: Trace, numbers: Sequence[Any], shape: tuple[int, ...]) -> _InRegister:
    strong = [x.dtype for x in numbers if isinstance(x, Tensor) and not x.node.weak]
    dtype = result_type(strong, _weak_types(numbers))
    bounds = integers.bounds_of(trace, numbers) if dtype.is_integer and not strong else None
    if strong and dtype.is_integer and dtype is not uint64:
        ints = filter(integers.is_python_int, numbers)
        dtype = dtype if all(integers.fits(trace, x, dtype) for x in ints) else int64
    is_plain = not shape and all(map(trace.is_plain, numbers))
    return _InRegister(dtype, weak=not strong, shape=shape, bounds=bounds, is_plain=is_plain)


def _weak_types(numbers: Sequence[Any]) -> list[DType]:
    tensors = [x.dtype for x in numbers if isinstance(x, Tensor) and x.node.weak]
    plain = (x.item() if isinstance(x, np.generic) else x for x in numbers if not isinstance(x, Tensor))
    return [*tensors, *map(number_type, plain)]


def _declare(trace: Trace, name: str, layout: _Layout) -> None:
    if isinstance(layout, _InRegister):
        width = max(layout.shape, default=1)
        layout.register = trace.builder.declare(name.lstrip("$"), layout.dtype.computed, width)
    elif isinstance(layout, _Parts):
        for part in layout.parts:
            _declare(trace, name, part)


def _assign(trace: Trace, layout: _Layout, value: Any) -> None:
    if isinstance(layout, _InRegister):
        trace.builder.assign(
            layout.register, trace.value(0 if value is UNUSED else value, layout.register.dtype)
        )
    elif isinstance(layout, _Parts):
        for at, part in enumerate(layout.parts):
            _assign(trace, part, UNUSED if value is UNUSED else value[at])


def _read(trace: Trace, layout: _Layout, *, copy: bool = False) -> Any:
    """A `copy` keeps its value while the registers are assigned, as they are one after another."""
    match layout:
        case _Fixed(value):
            return value
        case _InRegister(dtype, weak, shape, bounds, is_plain):
            register = trace.builder.let(layout.register, layout.register.name) if copy else layout.register
            x = trace.tensor(register, dtype, vector=bool(shape), weak=weak, bounds=bounds)
            return trace.plain(x) if is_plain else x
        case _Parts(sources, parts):
            items = [_read(trace, part, copy=copy) for part in parts]
            if unreadable := next((item for item in items if isinstance(item, Unreadable)), None):
                return unreadable
            sequence = getattr(sources[0], "_make", type(sources[0]))(items)
            if isinstance(sequence, list):
                trace.objects.copied(sequence, sources)
            return sequence
        case Unreadable():
            return layout
        case _:
            assert_never(layout)
