"""Runs a call of an inlined function. A generator function's statements wait until an item is asked for.

The branches and loops around a `yield` are decided while compiling, since the caller's code comes
between their pieces.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hopsack.compiler.language.calls import Function, iterate, truth
from hopsack.compiler.language.flow import BROKE, FLAGS, RETURNED, SKIPPING
from hopsack.compiler.language.interpreter import Frame
from hopsack.compiler.language.source import yields
from hopsack.compiler.language.standard import Generator
from hopsack.compiler.language.trace import Trace
from hopsack.ir.errors import DefinitionError
from hopsack.ir.graph.tensor import Tensor


def run(trace: Trace, function: Function, arguments: dict[str, Any]) -> Any:
    definition = function.definition
    if isinstance(definition, ast.FunctionDef) and yields(definition.body):
        return Generator(_Suspended(trace, function, arguments).steps(definition.body), has_lazy_items=False)
    return Frame(trace, function, arguments).run(definition)


class _Suspended(Frame):
    def steps(self, body: Sequence[ast.stmt]) -> Iterator[Callable[[], Any]]:
        items = self._items_of(body)
        while True:
            with self.trace.unrolling():
                item = self.trace.settled(next(items, self))
            if item is self:
                return
            yield lambda: item  # noqa: B023  (it is called before the next step)

    def _items_of(self, statements: Sequence[ast.stmt]) -> Iterator[Any]:
        for node in statements:
            if self._known(self.variables[SKIPPING]):
                return
            self.locate(node)
            match node:
                case ast.Expr(ast.Yield(value)):
                    yield value and self.evaluate(value)
                case ast.Expr(ast.YieldFrom(value)):
                    yield from iterate(self.evaluate(value))
                case ast.If(test, body, otherwise) if yields([node]):
                    yield from self._items_of(body if self._known(truth(self.evaluate(test))) else otherwise)
                case ast.For() | ast.While() if yields([node]):
                    yield from self._items_of_loop(node)
                case _:
                    self._statement(node)

    def _items_of_loop(self, node: ast.For | ast.While) -> Iterator[Any]:
        for item in iterate(self.evaluate(node.iter)) if isinstance(node, ast.For) else self._trips(node):
            if isinstance(node, ast.For):
                self.bind(node.target, item)
            yield from self._items_of(node.body)
            self._known(self.variables[SKIPPING])
            has_left = self.variables[BROKE]
            self.variables |= dict.fromkeys(FLAGS, self.variables[RETURNED])
            if self._known(has_left):
                return
        yield from self._items_of(node.orelse)

    def _known(self, condition: Any) -> bool:
        if isinstance(condition, Tensor):
            raise DefinitionError(
                "A run-time condition decides what this generator yields, but its items are counted while "
                "compiling. Yield the condition along with the item, and test it in the loop."
            )
        return bool(condition)
