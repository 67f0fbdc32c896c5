"""Copies statements of tile IR with values in place of loop symbols, as peeling an iteration needs.

Tiles and buffers stay the same objects, so the layouts that they were given hold for the copies too.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from hopsack.ir.index import Condition, Index, undecided
from hopsack.ir.tile import expressions as ex
from hopsack.ir.tile import statements as t


def substituted(body: t.Body, values: Mapping[str, Index]) -> t.Body:
    """`body` with `values` for symbols that it does not bind. A guard that is then decided disappears."""
    copies: dict[ex.Expr, ex.Expr] = {}

    def copy(part: Any) -> Any:
        match part:
            case Index() | Condition():
                return part.substitute(values)
            case ex.Expr():
                for node in (node for node in ex.in_order([part]) if node not in copies):
                    parts = tuple(copies[arg] for arg in node.args)
                    rebuilt = replace(node, parts=parts) if isinstance(node, ex.Compound) else node
                    copies[node] = ex.substitute(rebuilt, values)
                return copies[part]
            case t.Write():
                return with_fields_copied(part)
            case tuple():
                return getattr(part, "_make", tuple)(map(copy, part))
            case _:  # This includes the statements of a block, which `rewrite` has copied already.
                return part

    def with_fields_copied(record: Any) -> Any:
        return replace(record, **{field.name: copy(getattr(record, field.name)) for field in fields(record)})

    def change(statement: t.Statement) -> t.Body:
        statement = with_fields_copied(statement)
        if not isinstance(statement, t.Guard):
            return (statement,)
        if any(condition.never for condition in statement.conditions):
            return ()
        return t.guarded(undecided(statement.conditions), statement.body)

    return t.rewrite(body, change)
