"""Turns indices and conditions into values of kernel IR."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from hopsack.codegen.requirements import Requirements
from hopsack.ir.dtypes import DType, bool_, int32, int64, uint32, uint64
from hopsack.ir.index import ELEMENTS, ZERO, Atom, Condition, Index, index, symbol
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import Value, call, constant, join, pick
from hopsack.ir.launch import Computed, Pointer, Scalar
from hopsack.ir.loaded import array_of, is_unclamped
from hopsack.ir.symbols import SymbolKind
from hopsack.ir.tile.expressions import ScalarArgument
from hopsack.ir.tile.layouts import dot
from hopsack.ir.tile.statements import Global, TileKernel

_FUNCTIONS = {
    "div": "floor_divide",
    "mod": "remainder",
    "min": "minimum",
    "max": "maximum",
    "xor": "bitwise_xor",
}
_UNSIGNED = {"div": "unsigned_divide", "mod": "unsigned_remainder"}
_MANY_SUMS, _MANY_TERMS = 16, 8
"""Where so many sums share so many terms, those are added once. Else LLVM spends a second comparing them."""


class Indices:
    """Symbols that `bind` did not make are known at launch, where all that needs only them is worked out.

    In a narrow kernel every index that matters fits 32 bits, as its facts say; in a wide one each
    index takes the width that its range needs. So does one that holds an unclamped element of an array.
    """

    def __init__(
        self, builder: KernelBuilder, requirements: Requirements, kernel: TileKernel, wide: bool
    ) -> None:
        self._builder, self._requirements, self._names, self._wide = builder, requirements, kernel.names, wide
        self._integers = kernel.integers
        self._arrays = set(map(SymbolKind.ARRAY.name_for, kernel.integers))
        self._bound = set(self._arrays)
        self._loaded: dict[Index, tuple[Value, Callable[[], bool]]] = {}
        """The indices that hold elements of arrays, each with a test that its loads are still in scope."""
        self._held: dict[Index, Value] = {}
        """Symbols, and quotients that were worked out ahead of a loop."""
        self._values: dict[Index, Value] = {}

    def bind(self, name: str, value: Value, hi: int, lo: int = 0) -> Index:
        """A fresh symbol for a value in `lo..hi`. A declared register is read wherever the symbol is used."""
        fresh = symbol(self._names.new(name + "'"), lo, hi)
        self._bound |= fresh.symbols
        if fresh.terms:
            self._held[fresh] = self._values[fresh] = value
        return fresh

    @contextmanager
    def hoisting(self, values: Iterable[Index]) -> Iterator[None]:
        """Does the true divisions in `values` now, for the loop inside; LLVM will not lift them out of it."""
        outer = dict(self._held)
        for value in values:
            self._hoist(value)
        self._values = dict(self._held)
        yield
        self._held, self._values = outer, dict(outer)

    def _hoist(self, value: Index) -> None:
        for atom in (atom for atoms, _ in value.terms for atom in atoms):
            whole = Index.term((atom,), 1)
            if whole not in self._held and not atom.symbols.isdisjoint(self._bound):
                for arg in atom.args:
                    self._hoist(arg)
                if atom.op in _UNSIGNED and atom.args[1].terms and atom.args[1].lo > 0:
                    self._values = dict(self._held)
                    self._held[whole] = self._builder.let(self.value(whole), "quotient")

    def dtype(self, *values: Index) -> DType:
        free = (
            values if self._wide else [x for x in values if self._arrays and (not x.terms or is_unclamped(x))]
        )
        return int64 if any(max(-value.lo, value.hi) >= 2**31 for value in free) else int32

    def value(self, value: Index | int, dtype: DType | None = None) -> Value:
        """`value` in kernel IR. An element that it holds is loaded here, unless it has been already."""
        value = index(value)
        if not self._arrays.isdisjoint(value.symbols):
            if value not in self._loaded or not self._loaded[value][1]():
                self._loaded[value] = self._held.get(value) or self._convert(value), self._builder.lifetime()
            return self._loaded[value][0].astype(dtype or self.dtype(value))
        if value not in self._values:
            self._values[value] = self._convert(value)
        return self._values[value].astype(dtype or self.dtype(value))

    def values(self, values: Sequence[Index], dtype: DType | None = None) -> Value:
        """A vector, written as shared bases plus constants so that addresses fold."""
        dtype = dtype or self.dtype(*values)
        base = self._bases(values, dtype)
        constants = constant(dtype, *(_wrapped(value.constant, dtype) for value in values))
        if base is None:
            return constants
        return base + constants if any(constants.numbers) or base.width < len(values) else base

    def numbers(self, values: Sequence[Index], dtype: DType) -> Value:
        """Like `values`, but with every sum and product taken in `dtype`."""

        def exact(value: Index) -> Value:
            total: Value = constant(dtype, 0)
            for atoms, coefficient in value.terms:
                factors = (self.value(Index.term((atom,), 1), dtype) for atom in atoms)
                total += reduce(Value.__mul__, factors) * coefficient
            return total

        bases = {base: exact(base) for base in dict.fromkeys(value - value.constant for value in values)}
        return join(*(bases[x - x.constant] for x in values)) + constant(dtype, *(x.constant for x in values))

    def test(self, conditions: Iterable[Condition]) -> Value | None:
        """Whether all hold; None if that is sure."""
        return self.mask([list(conditions)])

    def mask(self, rows: Sequence[Sequence[Condition]]) -> Value | None:
        """For each row, whether all its conditions hold; of width 1 if the rows are alike."""
        rows = [tightest(row) for row in rows]
        common = [condition for condition in rows[0] if all(condition in row for row in rows)]
        own = [[condition.index for condition in row if condition not in common] for row in rows]
        columns = [[condition.index] for condition in common]
        columns += [[row[at] if at < len(row) else ZERO for row in own] for at in range(max(map(len, own)))]
        tests = [self._not_negative(column) for column in columns]
        return reduce(Value.__and__, tests) if tests else None

    def _not_negative(self, values: Sequence[Index]) -> Value:
        dtype = self.dtype(*values)
        base = self._bases(values, dtype)
        if base is None:
            return constant(bool_, *(value.constant >= 0 for value in values))
        return base >= constant(dtype, *(_wrapped(-value.constant, dtype) for value in values))

    def _bases(self, values: Sequence[Index], dtype: DType) -> Value | None:
        bases = [value - value.constant for value in values]
        places = {base: at for at, base in enumerate(dict.fromkeys(bases))}
        if len(places) == 1:
            return self.value(bases[0], dtype) if bases[0].terms else None
        shared = [term for term in bases[0].terms if all(term in base.terms for base in places)]
        if len(places) >= _MANY_SUMS and len(shared) >= _MANY_TERMS:
            common = sum((Index.term(*term) for term in shared), ZERO)
            sums = self.value(common, dtype) + join(*(self.value(base - common, dtype) for base in places))
        else:
            sums = join(*(self.value(base, dtype) for base in places))
        return pick(sums, [places[base] for base in bases])

    def _convert(self, value: Index) -> Value:
        dtype = self.dtype(value)
        if not value.terms:
            return constant(dtype, _wrapped(value.constant, dtype))
        if value.atom:
            return self._atom(value, value.atom, dtype)
        if value.constant:
            return self.value(value - value.constant, dtype) + _wrapped(value.constant, dtype)
        if len(value.terms) > 1:
            last = Index.term(*value.terms[-1])
            return self.value(value - last, dtype) + self.value(last, dtype)
        ((atoms, coefficient),) = value.terms
        factors = [self.value(Index.term((atom,), 1), dtype) for atom in atoms]
        product = reduce(Value.__mul__, factors)
        return product if coefficient == 1 else product * _wrapped(coefficient, dtype)

    def _atom(self, whole: Index, atom: Atom, dtype: DType) -> Value:
        if atom.symbols.isdisjoint(self._bound):
            return self._computed(whole, dtype)
        if atom.op in ELEMENTS:
            return self._element(self._integers[array_of(atom)], atom.args[1:])
        a, b = atom.args
        if atom.op == "mod" and self._has_reciprocal(a, b):
            return self.value(a) - self.value(a // b) * self.value(b)
        if atom.op == "div" and self._has_reciprocal(a, b):
            # Multiplying by floor((2**32 - 1) / b) falls short of the quotient by at most 1.
            x, divisor = self.value(a), self.value(b)
            reciprocal = self._computed((2**32 - 1) // b, uint32)
            estimate = (x.astype(uint32).astype(uint64) * reciprocal.astype(uint64) >> 32).astype(int32)
            return estimate + (x - estimate * divisor >= divisor).astype(int32)
        wider = self.dtype(a, b, whole)
        function = _UNSIGNED.get(atom.op) if a.lo >= 0 else None
        return call(function or _FUNCTIONS[atom.op], self.value(a, wider), self.value(b, wider))

    def _element(self, array: Global | ScalarArgument, at: Sequence[Index]) -> Value:
        if isinstance(array, ScalarArgument):
            return self._builder.parameter(Scalar(array.name, array.dtype))
        inside = [c for value, size in zip(at, array.shape, strict=True) for c in (value >= 0, value < size)]
        pointer = self._builder.argument(Pointer(array.name, array.dtype))
        return self._builder.load(pointer, self.value(dot(at, array.strides)), mask=self.test(inside))

    def _has_reciprocal(self, a: Index, b: Index) -> bool:
        return a.lo >= 0 and bool(b.terms) and b.symbols.isdisjoint(self._bound) and self.dtype(a, b) is int32

    def _computed(self, value: Index, dtype: DType) -> Value:
        name = re.sub(r"\W+", "_", str(value)).strip("_")[:40]
        return self._builder.parameter(Computed(name, dtype, self._requirements.restore(value)))


def tightest(conditions: Iterable[Condition]) -> list[Condition]:
    """The inequalities that may fail, with only the strictest of those that differ by a constant."""
    kept: dict[Index, Condition] = {}
    for condition in conditions:
        base = condition.index - condition.index.constant
        if not condition.always and (
            base not in kept or condition.index.constant < kept[base].index.constant
        ):
            kept[base] = condition
    return list(kept.values())


def _wrapped(number: int, dtype: DType) -> int:
    half = 1 << dtype.bits - 1
    return (number + half) % (2 * half) - half
