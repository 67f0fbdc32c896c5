"""Kernel IR as text for people to read.

    kernel scale(x: *float32, n: int32) grid=4 block=128
      let i: int32 = (block * 128) + thread
      let x_value: float32 = x[i] if i < n
      x[i] = x_value * 2.0 if i < n

A subexpression that a statement uses twice is printed once, on a line before it, as `$1 = ...`.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields
from typing import assert_never

from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel import values as v
from hopsack.ir.kernel.traversal import in_order, operands, values_in
from hopsack.ir.launch import Argument, Computed, Pointer, Scalar, TensorMap

_INDENT = "  "
_LONGEST_EXPRESSION = 160
_UNSHOWN = ("result", "location", "model", "index", "shape", "run")
_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "floor_divide": "//",
    "remainder": "%",
    "unsigned_divide": "/u",
    "unsigned_remainder": "%u",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "bitwise_left_shift": "<<",
    "bitwise_right_shift": ">>",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}


def show(kernel: st.Kernel) -> str:
    launch = kernel.launch
    options = [f"grid={launch.grid}", f"block={launch.block}"]
    options += [f"cluster={launch.cluster}"] * (launch.cluster > 1)
    options += [f"min_blocks={kernel.min_blocks}"] * (kernel.min_blocks > 1)
    options += [f"ranks={kernel.ranks}"] * bool(kernel.ranks)
    options += ["dependent"] * launch.dependent + ["cooperative"] * launch.cooperative
    lines = [f"kernel {launch.name}({', '.join(map(_argument, launch.arguments))}) {' '.join(options)}"]
    for buffer in kernel.buffers:
        count = buffer.size // buffer.dtype.itemsize
        lines.append(f"{_INDENT}shared {buffer.name}: {buffer.dtype}[{count}] at {buffer.start}")
    return "\n".join([*lines, *_body(kernel.body, _INDENT)]) + "\n"


def show_statement(statement: st.Statement) -> str:
    """One statement on one line, without its body."""
    return "; ".join(_Statement(statement).lines)


def type_name(value: v.Value) -> str:
    return f"{value.dtype}" if value.width == 1 else f"{value.dtype}x{value.width}"


def _body(body: st.Body, indent: str) -> Iterator[str]:
    for statement in body:
        yield from (indent + line for line in _Statement(statement).lines)
        if isinstance(statement, st.If | st.For | st.Role):
            yield from _body(statement.body, indent + _INDENT)
        if isinstance(statement, st.If) and statement.otherwise:
            yield indent + "else:"
            yield from _body(statement.otherwise, indent + _INDENT)


def _argument(argument: Argument) -> str:
    match argument:
        case Pointer():
            return f"{argument.name}: *{argument.dtype}"
        case TensorMap():
            box = "x".join(map(str, argument.box))
            return f"{argument.name}: map({argument.array}, box={box}, swizzle={argument.swizzle})"
        case Computed():
            return f"{argument.name}: {argument.dtype} = {argument.value}"
        case Scalar():
            return f"{argument.name}: {argument.dtype}"
        case _:
            assert_never(argument)


class _Statement:
    def __init__(self, statement: st.Statement) -> None:
        self.lines: list[str] = []
        self._texts: dict[v.Value, str] = {}
        self._infix: set[v.Value] = set()
        roots = list(values_in(statement))
        nodes = list(in_order(roots))
        uses = Counter([*roots, *(operand for node in nodes for operand in operands(node))])
        for node in nodes:
            text = self._value(node)
            is_repeated = uses[node] > 1 and isinstance(node, v.Call | v.Join)
            if operands(node) and (is_repeated or (len(text) > _LONGEST_EXPRESSION and node not in roots)):
                self.lines.append(f"${len(self.lines) + 1} = {text}")
                self._infix.discard(node)
                text = f"${len(self.lines)}"
            self._texts[node] = text
        self.lines.append(self._statement(statement))

    def _statement(self, s: st.Statement) -> str:
        text = self._field
        match s:
            case st.Let():
                return f"{_definition(s.result)}{text(s.value)}"
            case st.Declare():
                return f"var {s.register.name}: {type_name(s.register)}"
            case st.Assign():
                elements = "" if s.elements is None else f"[{_numbers(s.elements)}]"
                return f"{s.register.name}{elements} = {text(s.value)}"
            case st.If():
                return f"if {text(s.condition)}:"
            case st.For():
                until = "" if s.until is None else f" until {text(s.until)}"
                return f"for {s.counter.name} in range{text((s.start, s.stop, s.step))}{until}:"
            case st.Role():
                return f"role {s.name}, warps {s.warps.start}:{s.warps.stop}:"
            case st.Load():
                return f"{_definition(s.result)}{self._place(s)}{self._mask(s)}"
            case st.Store():
                return f"{self._place(s)} = {text(s.value)}{self._mask(s)}"
            case _:
                return self._as_call(s)

    def _as_call(self, s: st.Statement) -> str:
        """Any statement, as a call with the fields that differ from their defaults."""
        text = self._field
        given = [(each, getattr(s, each.name)) for each in fields(s) if each.name not in _UNSHOWN]
        arguments = [
            text(value)
            if each.default is MISSING and not isinstance(value, int)
            else f"{each.name}={text(value)}"
            for each, value in given
            if value != each.default
        ]
        name = re.sub(r"(?<=.)([A-Z])", r"_\1", type(s).__name__).lower()
        result = _definition(s.result) if hasattr(s, "result") else ""
        return f"{result}{name}({', '.join(arguments)})"

    def _place(self, s: st.Load | st.Store) -> str:
        peer = "" if s.rank is None else f"@{self._operand(s.rank)}"
        if s.multimem:
            peer = f"@{s.multimem}(all)" if isinstance(s, st.Load) else "@all"
        vector = "" if s.vector == 1 else f", vector={s.vector}"
        return f"{s.buffer.name}{peer}[{self._texts[s.offset]}{vector}]"

    def _mask(self, s: st.Load | st.Store) -> str:
        return "" if s.mask is None else f" if {self._texts[s.mask]}"

    def _field(self, field: object) -> str:
        match field:
            case v.Register():
                return field.name
            case v.Value():
                return self._texts[field]
            case st.Mbarrier():
                return f"{field.buffer.name}[{self._texts[field.slot]}]"
            case v.Shared() | Pointer() | TensorMap():
                return field.name
            case tuple():
                return f"({', '.join(map(self._field, field))})"
            case _:
                return str(field)

    def _operand(self, value: v.Value) -> str:
        return f"({self._texts[value]})" if value in self._infix else self._texts[value]

    def _value(self, value: v.Value) -> str:
        match value:
            case v.Register() | v.Special():
                return value.name
            case v.Constant():
                return str(value.numbers[0]) if value.width == 1 else f"[{_numbers(value.numbers)}]"
            case v.Parameter():
                return value.argument.name
            case v.SharedAddress():
                return f"&{value.buffer.name}"
            case v.Pick():
                return f"{self._operand(value.source)}[{_numbers(value.elements)}]"
            case v.Call(function="cast"):
                return f"{value.dtype}{self._field(value.args)}"
            case v.Call(function="bitcast"):
                return f"bitcast<{value.dtype}>{self._field(value.args)}"
            case v.Call(fast=False) if value.function in _OPERATORS:
                self._infix.add(value)
                return f" {_OPERATORS[value.function]} ".join(map(self._operand, value.args))
            case v.Call():
                return f"{'fast_' * value.fast}{value.function}{self._field(value.args)}"
            case v.Join():
                return f"join{self._field(value.parts)}"
            case _:
                raise TypeError(f"{type(value).__name__} is not a value of kernel IR.")


def _definition(register: v.Register) -> str:
    return f"let {register.name}: {type_name(register)} = "


def _numbers(numbers: Sequence[v.Number]) -> str:
    """A list of numbers, or a slice if they rise evenly."""
    if len(numbers) > 2 and all(type(number) is int for number in numbers):
        start, stop, step = int(numbers[0]), int(numbers[-1]) + 1, int(numbers[1] - numbers[0])
        if (
            step > 0
            and stop - start <= step * len(numbers)
            and list(numbers) == list(range(start, stop, step))
        ):
            return f"{start}:{stop}" if step == 1 else f"{start}:{stop}:{step}"
    return ", ".join(map(str, numbers))
