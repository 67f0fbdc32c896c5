"""Evaluates Python's expressions in a kernel. Only those that choose what to evaluate need help."""

from __future__ import annotations

import ast
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from hopsack.compiler.language import flow
from hopsack.compiler.language.intrinsics import Text, at_run_time, check_formattable
from hopsack.compiler.language.source import assigned_in
from hopsack.compiler.language.trace import Trace
from hopsack.ir import ops
from hopsack.ir.errors import DefinitionError, Location
from hopsack.ir.tensor import Tensor

OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.MatMult: operator.matmul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: lambda a, b: a % (check_formattable(b) if isinstance(a, str) else b),
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Not: lambda x: ops.logical_not(x) if isinstance(x, Tensor) else not x,
    ast.Eq: lambda a, b: _equal(a, b),
    ast.NotEq: lambda a, b: OPERATORS[ast.Not](_equal(a, b)) if _are_records(a, b) else a != b,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda x, items: _contains(items, x),
    ast.NotIn: lambda x, items: OPERATORS[ast.Not](_contains(items, x)),
}
CONTAINERS = (list, dict, set)


class Evaluator(ABC):
    """The variables of one call of a function. `outer` looks up the names that are not its own."""

    def __init__(self, trace: Trace, file: str, outer: Callable[[str], Any]) -> None:
        self.trace, self.file, self._outer = trace, file, outer
        self.variables: flow.Variables = {}
        self.own_names: set[str] = set()

    @abstractmethod
    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def define(self, node: ast.FunctionDef | ast.Lambda) -> Callable[..., Any]: ...

    @abstractmethod
    def bind(self, target: ast.expr, value: Any) -> None: ...

    def locate(self, node: ast.stmt | ast.expr) -> None:
        self.trace.builder.location = Location(self.file, node.lineno)

    def look_up(self, name: str) -> Any:
        if name not in self.variables and name not in self.own_names:
            return self._outer(name)
        value = self.variables.get(name, flow.UNUSED)
        if value is flow.UNUSED:
            raise DefinitionError(f"{name} is read before it is assigned.")
        if isinstance(value, flow.Unreadable):
            raise DefinitionError(f"{name} is read outside its scope: it {value.reason}.")
        return value

    def evaluate(self, node: ast.expr) -> Any:
        self.locate(node)
        value = self._evaluate(node)
        is_new = not isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
        if is_new and isinstance(value, (*CONTAINERS, Iterator)):
            self.trace.note_birth(value)
        return value

    def iterable(self, items: Any) -> Any:
        if isinstance(items, Iterator):  # which is used up
            self.trace.check_changeable(items)
        return items

    def element(self, container: Any, key: Any) -> Any:
        check_key(container, key)
        return container[key]

    def _evaluate(self, node: ast.expr) -> Any:
        evaluate = self.evaluate
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.look_up(name)
            case ast.Attribute(owner, name):
                return getattr(evaluate(owner), name)
            case ast.Subscript(container, key):
                return self._apply(node, self.element, container, key)
            case ast.Slice(lower, upper, step):
                return slice(*(part and evaluate(part) for part in (lower, upper, step)))
            case ast.BinOp(left, op, right):
                return self._apply(node, OPERATORS[type(op)], left, right)
            case ast.UnaryOp(op, operand):
                return self._apply(node, OPERATORS[type(op)], operand)
            case ast.BoolOp(op, values):
                return self._short_circuit(isinstance(op, ast.And), values)
            case ast.Compare(left, comparisons, rights):
                return self._compare(evaluate(left), comparisons, rights)
            case ast.IfExp(test, body, otherwise):
                return self._choose(evaluate(test), lambda: evaluate(body), lambda: evaluate(otherwise))
            case ast.Call():
                function, args = evaluate(node.func), self._items(node.args)
                kwargs = self._entries([(k.arg and ast.Constant(k.arg), k.value) for k in node.keywords])
                self.locate(node)
                return self.call(function, args, kwargs)
            case ast.Tuple(items):
                return tuple(self._items(items))
            case ast.List(items):
                return self._items(items)
            case ast.Set(items):
                return set(self._items(items))
            case ast.DictComp(key, item, clauses):
                return {evaluate(key): self.trace.settled(evaluate(item)) for _ in self._comprehend(clauses)}
            case ast.Dict(keys, values):
                return self._entries(list(zip(keys, values, strict=True)))
            case ast.ListComp(item, clauses) | ast.GeneratorExp(item, clauses):
                return [self.trace.settled(evaluate(item)) for _ in self._comprehend(clauses)]
            case ast.Lambda():
                return self.define(node)
            case ast.NamedExpr(target, source):
                self.bind(target, evaluate(source))
                return self.variables[target.id]
            case ast.JoinedStr(parts):
                return Text.joined(map(evaluate, parts))
            case ast.FormattedValue(source, conversion, spec):
                value = evaluate(source)
                if conversion >= 0 and not isinstance(value, Tensor):
                    value = {"r": repr, "s": str, "a": ascii}[chr(conversion)](value)
                return Text.of(value, evaluate(spec) if spec else "")
        raise unsupported(node)

    def _apply(self, node: ast.expr, function: Callable[..., Any], *operands: ast.expr) -> Any:
        values = list(map(self.evaluate, operands))
        self.locate(node)
        return function(*values)

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            items += self.evaluate(node.value) if isinstance(node, ast.Starred) else [self.evaluate(node)]
        return items

    def _entries(self, pairs: Sequence[tuple[Any, ast.expr]]) -> dict[Any, Any]:
        entries: dict[Any, Any] = {}
        for key, value in pairs:
            entries |= {self._evaluate(key): self.evaluate(value)} if key else self.evaluate(value)
        return entries

    def _choose(self, test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if not isinstance(test, Tensor):
            return then() if test else otherwise()
        before = self.variables

        def arm(compute: Callable[[], Any]) -> flow.Variables:
            self.variables = dict(before)
            value = compute()
            return self.variables | {"$choice": value}

        condition = self.trace.condition(test)
        self.variables = flow.branch(self.trace, condition, lambda: arm(then), lambda: arm(otherwise))
        if isinstance(value := self.variables.pop("$choice"), flow.Unreadable):
            raise DefinitionError(f"This expression {value.reason}.")
        return value

    def _short_circuit(self, is_and: bool, nodes: Sequence[ast.expr]) -> Any:
        first = self.trace.settled(self.evaluate(nodes[0]))
        if len(nodes) == 1:
            return first
        arms = (lambda: self._short_circuit(is_and, nodes[1:])), (lambda: first)
        return self._choose(first, *(arms if is_and else arms[::-1]))

    def _compare(self, left: Any, comparisons: Sequence[ast.cmpop], rights: Sequence[ast.expr]) -> Any:
        right = self.evaluate(rights[0])
        holds = OPERATORS[type(comparisons[0])](left, right)
        if len(rights) == 1:
            return holds
        return self._choose(holds, lambda: self._compare(right, comparisons[1:], rights[1:]), lambda: False)

    def _comprehend(self, clauses: Sequence[ast.comprehension]) -> Iterator[None]:
        """Binds each combination in turn. A comprehension is unrolled, and keeps its targets to itself."""
        if not clauses:
            yield
            return
        clause = clauses[0]
        names = assigned_in([clause.target])
        hidden = {name: self.variables[name] for name in names if name in self.variables}
        for item in self.iterable(self.evaluate(clause.iter)):
            self.bind(clause.target, item)
            if all(map(self.evaluate, clause.ifs)):
                yield from self._comprehend(clauses[1:])
        self.variables = {name: x for name, x in self.variables.items() if name not in names} | hidden


def unsupported(node: ast.stmt | ast.expr) -> DefinitionError:
    advice = " To stop with an error, use assert." if isinstance(node, ast.Raise) else ""
    return DefinitionError(f"A kernel cannot hold `{ast.unparse(node).splitlines()[0]}`.{advice}")


def check_key(container: Any, key: Any) -> None:
    if isinstance(container, np.ndarray) and at_run_time(key):
        raise DefinitionError(
            "A NumPy array that is no argument of the kernel exists only while compiling, so it takes only "
            "compile-time indices. Pass it as an argument."
        )
    if isinstance(container, (*CONTAINERS, tuple)) and at_run_time(key):
        raise DefinitionError(
            f"A Python {type(container).__name__} takes only compile-time indices. "
            "Use hs.local, or loop over hs.unroll in place of range."
        )


def _are_records(a: Any, b: Any) -> bool:
    """Whether Python would compare these item by item, and branch on a run-time value to do so."""
    return any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, list)) and at_run_time((a, b))


def _equal(a: Any, b: Any) -> Any:
    if not _are_records(a, b):
        return a == b
    return len(a) == len(b) and reduce(operator.and_, map(_equal, a, b))


def _contains(items: Any, x: Any) -> Any:
    if not (at_run_time(x) or (isinstance(items, tuple | list) and at_run_time(items))):
        return x in items
    found: Any = False
    for item in items:
        found = found | _equal(x, item)
    return found
