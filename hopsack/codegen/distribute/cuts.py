"""Keeps the work on a vector that a guard cuts in a branch, which the threads with whole vectors pass by.

if 0 <= p and p + 7 < n: the whole vector
elif 0 <= p + 7 and p < n: each element for which 0 <= p + e < n
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hopsack.codegen.distribute.indices import tightest
from hopsack.codegen.distribute.scope import Scope
from hopsack.ir.index import Condition, Index
from hopsack.ir.kernel.statements import InlinePtx
from hopsack.ir.kernel.values import Value


@contextmanager
def when_cut(scope: Scope, guards: Sequence[Sequence[Condition]], whole: Value) -> Iterator[Value | None]:
    """Opens the branch for a vector that is not taken `whole`, though some element may pass its `guards`.

    It yields the mask of the elements that do.
    """
    indices = scope.indices
    rows = [{x.index - x.index.constant: x.index.constant for x in tightest(row)} for row in guards]
    shared = [base for base in rows[0] if all(base in row for row in rows)]
    touched = indices.test(base + max(row[base] for row in rows) >= 0 for base in shared)
    with scope.builder.when(~whole & touched if touched else ~whole):
        hidden = {base: _hidden(scope, base) for base in dict.fromkeys(base for row in rows for base in row)}
        yield indices.mask([[hidden[base] + number >= 0 for base, number in row.items()] for row in rows])


def _hidden(scope: Scope, value: Index) -> Index:
    """A copy that LLVM cannot see through. It would lift the comparisons that branches share out of them."""
    source = scope.indices.value(value)
    copy = scope.builder.register("bound", source.dtype)
    scope.builder.add(InlinePtx((copy,), f"mov.b{source.dtype.bits} $0, $1;", (source,), _unchanged))
    return scope.indices.bind("bound", copy, value.hi, value.lo)


def _unchanged(numbers: object) -> object:
    return numbers
