"""Finds the syntax tree of a Python function, and reads off it which variables some code assigns."""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import FunctionType
from typing import TypeAlias

from hopsack.compiler.language.objects import LIBRARIES, package_of

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NOT_INLINED = (
    *(ast.Try, ast.With, ast.Match, ast.Import, ast.ImportFrom),
    *(ast.Global, ast.Nonlocal, ast.Delete, ast.ClassDef),
)


def definition_of(function: object, *, generators: bool = False) -> Definition | None:
    """The tree of one of the user's functions. None for a library's function, or one with no source."""
    if not isinstance(function, FunctionType) or package_of(function) in LIBRARIES:
        return None
    code = function.__code__
    if code.co_flags & (_ASYNCHRONOUS if generators else _ASYNCHRONOUS | inspect.CO_GENERATOR):
        return None
    names = list(code.co_varnames[: code.co_argcount])
    found = [
        node
        for node in _definitions("".join(linecache.getlines(code.co_filename, function.__globals__)))
        if min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
        and getattr(node, "name", "<lambda>") == code.co_name
        and [arg.arg for arg in (*node.args.posonlyargs, *node.args.args)] == names
    ]
    if len(found) > 1:  # lambdas on one line
        spans = {(line, column) for line, _, column, end in code.co_positions() if column != end}
        found = [node for node in found if spans & _starts(node)][-1:]
    return found[0] if found else None


def assigned_in(nodes: Iterable[ast.AST]) -> list[str]:
    """The variables that the code assigns. Of a comprehension's, only those of `:=` outlive it."""
    names: dict[str, None] = {}
    for node in _in_own_scope(nodes):
        if isinstance(node, ast.FunctionDef):
            names[node.name] = None
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names[node.id] = None
    return list(names)


def yields(nodes: Iterable[ast.AST]) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in _in_own_scope(nodes))


def only_python_runs(definition: Definition) -> bool:
    """Whether a function holds something that cannot be inlined, other than a `raise`."""
    nodes = list(ast.walk(definition))[1:]
    statements = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return any(
        isinstance(node, _NOT_INLINED)
        or (isinstance(node, ast.For | ast.While) and node.orelse)
        or (isinstance(node, ast.FunctionDef) and node.decorator_list)
        or (isinstance(node, ast.Yield | ast.YieldFrom) and node not in statements)
        for node in nodes
    )


def _in_own_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):
            pending += node.iter, *node.ifs
        elif isinstance(node, ast.FunctionDef | ast.Lambda):
            pending.append(node.args)
        else:
            pending += ast.iter_child_nodes(node)


def _starts(node: Definition) -> set[tuple[int, int]]:
    parts = (part for part in ast.walk(node) if isinstance(part, ast.expr) and part is not node)
    return {(part.lineno, part.col_offset) for part in parts}


@lru_cache(maxsize=32)
def _definitions(text: str) -> list[Definition]:
    try:
        tree = ast.parse(text)
    except SyntaxError:  # the file has changed since it was imported
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
