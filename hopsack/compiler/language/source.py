"""Finds the syntax tree of a Python function, and reads off it which variables some code assigns."""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
from collections.abc import Iterable
from functools import lru_cache
from types import FunctionType
from typing import TypeAlias

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

_LIBRARIES = frozenset({"hopsack", "numpy", "ml_dtypes", "torch", *sys.stdlib_module_names})
_OWN_SCOPE = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def definition_of(function: object) -> Definition | None:
    """None for what Python itself must run: a library's function, a generator, or one with no source."""
    if not isinstance(function, FunctionType) or function.__code__.co_flags & _SUSPENDS:
        return None
    code = function.__code__
    if str(function.__globals__.get("__name__")).partition(".")[0] in _LIBRARIES:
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
    names: dict[str, None] = {}
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            names[node.name] = None
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names[node.id] = None
        if not isinstance(node, _OWN_SCOPE):
            pending += ast.iter_child_nodes(node)
    return list(names)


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
