"""Integer expressions for sizes, strides and loop positions.

An `Index` is a polynomial over atoms: symbols, and the quotients, remainders, minima, maxima and
exclusive ors that could not be simplified away. The constructors simplify and intern, so two
indices with the same normal form are the same object. Each knows a range `lo..hi`, inclusive.
Inside a kernel, an atom may also be an element of an array: see `loaded.py`.

Division floors, and divisors are never negative. Dividing by zero is only done on behalf of an
empty loop; `evaluate` then gives 0.
"""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial, reduce, wraps
from math import gcd
from typing import Any, Literal, TypeAlias, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np

from hopsack.ir.errors import DefinitionError
from hopsack.ir.guesses import Unequal, is_users, note_guess

MAX_SIZE = 2**40
"""No axis is longer, and no stride larger."""
ARRAY_MARK = "&"
"""The name of a symbol that stands for an array starts with this."""
ELEMENTS = ("element", "sorted")
"""The operations of atoms that read an array. With the second, it never falls along its last axis."""

remembered = lru_cache(maxsize=2048)
"""Marks a pure function of indices, whose latest results are then kept. Equal layers ask the same of it."""


class Atom:
    """A symbol (`op` is "symbol" and `text` its name), an operation on two indices, or an element."""

    __slots__ = ("__weakref__", "args", "hi", "lo", "op", "symbols", "text")

    def __init__(self, op: str, args: tuple[Index, ...], text: str, lo: int, hi: int) -> None:
        self.op, self.args, self.text, self.lo, self.hi = op, args, text, lo, hi
        self.symbols: frozenset[str] = frozenset(symbols_in(args) if args else (text,))


Product: TypeAlias = tuple[Atom, ...]
IndexLike: TypeAlias = "Index | int"
_Result = TypeVar("_Result")
_INTEGERS = (int, np.integer)


def _binary(method: Callable[[Index, Index], _Result]) -> Callable[[Index, IndexLike], _Result]:
    """An operator that takes indices and ints, and leaves other operands, such as tensors, to theirs."""

    @wraps(method)
    def checked(self: Index, other: IndexLike) -> _Result:
        if isinstance(other, Index):
            return method(self, other)
        if not isinstance(other, _INTEGERS):
            return cast(_Result, NotImplemented)
        return method(self, _intern(int(other), ()))

    return checked


class Index:
    """`constant` plus, for each of `terms`, a coefficient times a product of atoms."""

    __slots__ = ("__weakref__", "_text", "atom", "constant", "hi", "lo", "symbols", "terms")

    def __init__(self, constant: int, terms: tuple[tuple[Product, int], ...]) -> None:
        self.constant, self.terms = constant, terms
        self.lo = self.hi = constant
        self.symbols: frozenset[str] = frozenset()
        for product, coefficient in terms:
            lo, hi = product[0].lo, product[0].hi
            for atom in product[1:]:
                corners = (lo * atom.lo, lo * atom.hi, hi * atom.lo, hi * atom.hi)
                lo, hi = min(corners), max(corners)
            for atom in product:
                self.symbols = self.symbols | atom.symbols if self.symbols else atom.symbols
            self.lo += coefficient * (lo if coefficient > 0 else hi)
            self.hi += coefficient * (hi if coefficient > 0 else lo)
        is_lone = len(terms) == 1 and not constant and terms[0][1] == 1 and len(terms[0][0]) == 1
        self.atom: Atom | None = terms[0][0][0] if is_lone else None
        """The atom that this is, if it is nothing more."""
        self._text = ""

    @staticmethod
    def term(atoms: Product, coefficient: int) -> Index:
        """One of the `terms` of an index, on its own."""
        return _intern(0, ((atoms, coefficient),))

    @property
    def value(self) -> int | None:
        """The number that this is, or None if it depends on a symbol."""
        return None if self.terms else self.constant

    @property
    def name(self) -> str:
        """The name of a lone symbol."""
        (name,) = self.symbols
        return name

    @property
    def divisor(self) -> int:
        """The largest number known to divide this; 0 for zero itself."""
        return gcd(self.constant, *(coefficient for _, coefficient in self.terms))

    def leaves(self) -> dict[str, Index]:
        """The symbols in this index, by name."""
        found: dict[str, Index] = {}
        for product, _ in self.terms:
            for atom in product:
                for arg in atom.args:
                    found |= arg.leaves()
                if not atom.args:
                    found[atom.text] = _lone(atom)
        return found

    def partition(self, names: Iterable[str]) -> tuple[Index, Index]:
        """This as a sum of the terms that mention any of `names`, and the rest."""
        names = frozenset(names)
        part = {p: c for p, c in self.terms if any(not atom.symbols.isdisjoint(names) for atom in p)}
        return _sum(0, part), _sum(self.constant, {p: c for p, c in self.terms if p not in part})

    def substitute(self, values: Mapping[str, IndexLike]) -> Index:
        if not self.terms or values.keys().isdisjoint(self.symbols):
            return self
        if self.atom and not self.atom.args:
            return _recombine(index(values[self.atom.text]))
        return self._substituted(*map(values.get, self.symbols))

    @remembered
    def _substituted(self, *replacements: IndexLike | None) -> Index:
        """Takes a value for each of `symbols` in turn, or None for one that stays."""
        values = {name: x for name, x in zip(self.symbols, replacements, strict=True) if x is not None}
        if lone := self.atom:
            return _recombine(_substitute(lone, values))
        constant, terms = self.constant, dict[Product, int]()
        for product, coefficient in self.terms:
            term = reduce(operator.mul, [_substitute(atom, values) for atom in product])
            constant += coefficient * term.constant
            for p, c in term.terms:
                terms[p] = terms.get(p, 0) + coefficient * c
        return _recombine(_sum(constant, terms))

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """The value when each symbol is the int, or the NumPy array, under its name."""
        result: Any = self.constant
        for product, coefficient in self.terms:
            term: Any = coefficient
            for atom in product:
                if atom.args:
                    term = term * EVALUATE[atom.op](*(arg.evaluate(values) for arg in atom.args))
                else:
                    term = term * values[atom.text]
            result = result + term
        return result

    def min(self, other: IndexLike) -> Index:
        """The smaller of this size and another, even where only the run time can tell which."""
        return minimum(self, other)

    def max(self, other: IndexLike) -> Index:
        """The larger of this size and another, even where only the run time can tell which."""
        return maximum(self, other)

    def __add__(self, other: IndexLike) -> Index:
        if not isinstance(other, Index):
            if not isinstance(other, _INTEGERS):
                return NotImplemented
            return _intern(self.constant + int(other), self.terms)
        return _add(self, other)

    @_binary
    def __mul__(self, other: Index) -> Index:
        return _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return _multiply(self, _MINUS_ONE)

    @_binary
    def __sub__(self, other: Index) -> Index:
        return _subtract(self, other)

    @_binary
    def __rsub__(self, other: Index) -> Index:
        return -self + other

    @_binary
    def __floordiv__(self, other: Index) -> Index:
        return _divide(self, other)

    @_binary
    def __rfloordiv__(self, other: Index) -> Index:
        return _divide(other, self)

    @_binary
    def __mod__(self, other: Index) -> Index:
        return _remainder(self, other)

    @_binary
    def __rmod__(self, other: Index) -> Index:
        return _remainder(other, self)

    @_binary
    def __xor__(self, other: Index) -> Index:
        """Exclusive or, of indices that are not negative."""
        a, b = sorted((self, other), key=str)
        if not a.terms and not b.terms:
            return index(a.constant ^ b.constant)
        if a is ZERO or b is ZERO:
            return a + b
        return _apply("xor", a, b, 0, (1 << max(a.hi, b.hi).bit_length()) - 1)

    __rxor__ = __xor__

    @_binary
    def __ge__(self, other: Index) -> Condition:
        return Condition.of(">=", _subtract(self, other))

    @_binary
    def __le__(self, other: Index) -> Condition:
        return Condition.of(">=", _subtract(other, self))

    @_binary
    def __gt__(self, other: Index) -> Condition:
        return self - 1 >= other

    @_binary
    def __lt__(self, other: Index) -> Condition:
        return self + 1 <= other

    def __eq__(self, other: object) -> Condition:  # type: ignore[override]
        if not isinstance(other, (Index, *_INTEGERS)):
            return NotImplemented
        # Always a new object, so that a guess about an earlier one is not held against it.
        return Condition("==", _subtract(self, index(other)))

    def __ne__(self, other: object) -> bool:
        """Whether the two sides are different indices. Where their values may be equal, users get no bool."""
        equation = self == other
        is_open = not (equation.always or equation.never) if isinstance(equation, Condition) else self.terms
        if is_open and is_users(sys._getframe(1)):
            return cast(bool, Unequal.of(f"{self} != {other!r}"))
        return not equation

    __hash__ = object.__hash__

    def __index__(self) -> int:
        if self.terms:
            raise DefinitionError(f"The size {self} is known only at run time, but a fixed number is needed.")
        return self.constant

    def __bool__(self) -> bool:
        if self.terms and self.lo <= 0 <= self.hi:
            note_guess(self, sys._getframe(1))
        return self is not ZERO

    def __repr__(self) -> str:
        self._text = self._text or self._written()
        return self._text

    def _written(self) -> str:
        if not self.terms:
            return str(self.constant)
        if atom := self.atom:
            return atom.text
        text = ""
        for product, coefficient in sorted((*self.terms, ((), self.constant)), key=lambda term: term[1] < 0):
            if coefficient:
                factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not product else []
                bare = len(product) == 1 and (coefficient == 1 or (coefficient == -1 and bool(text)))
                factors += [a.text if bare or a.op not in INFIX else f"({a.text})" for a in product]
                text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
        return text[3:] if text.startswith(" +") else "-" + text[3:]

    def __reduce__(self) -> tuple[Any, ...]:
        return from_data, (to_data(self),)


@dataclass(frozen=True, eq=False, repr=False)
class Condition:
    """`index >= 0` or `index == 0`. Comparing indices makes one."""

    op: Literal[">=", "=="]
    index: Index

    @staticmethod
    @remembered
    def of(op: Literal[">=", "=="], difference: Index) -> Condition:
        if op == ">=":
            # With a common factor divided out, the elements of an aligned vector share one guard.
            factor = gcd(*(coefficient for _, coefficient in difference.terms))
            for candidate in sorted({abs(c) for _, c in difference.terms} - {1}, reverse=True):
                if not factor > 1 and (parts := _digits(difference, candidate)):
                    return Condition.of(op, parts[0])
            if factor > 1:
                difference = _sum(
                    difference.constant // factor, {p: c // factor for p, c in difference.terms}
                )
        return Condition(op, difference)

    @property
    def always(self) -> bool:
        return self.index.lo >= 0 if self.op == ">=" else self.index is ZERO

    @property
    def never(self) -> bool:
        return self.index.hi < 0 or (self.op == "==" and self.index.lo > 0)

    @property
    def symbols(self) -> frozenset[str]:
        return self.index.symbols

    def __invert__(self) -> Condition:
        """The opposite of an inequality."""
        if self.op == "==":
            raise DefinitionError(f"No condition is the opposite of {self}. State a bound with < or >.")
        return self.index < 0

    def substitute(self, values: Mapping[str, IndexLike]) -> Condition:
        changed = self.index.substitute(values)
        return self if changed is self.index else Condition.of(self.op, changed)

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        value = self.index.evaluate(values)
        return value >= 0 if self.op == ">=" else value == 0

    def sides(self) -> tuple[Index, Index]:
        """`left` and `right`, with no negative coefficient, such that this says `left op right`."""
        left = _sum(max(self.index.constant, 0), {p: c for p, c in self.index.terms if c > 0})
        return left, left - self.index

    def __bool__(self) -> bool:
        """For `==`, whether the two sides are the same index. An open inequality has no truth value."""
        if not self.always and not self.never:
            if self.op == ">=":
                raise DefinitionError(
                    f"Whether {self} is known only at run time; Python cannot branch on it, as `if`, `and`, "
                    "`or`, `not` and chains of comparisons do. To record facts, assume each by itself."
                )
            note_guess(self, sys._getframe(1))
        return self.always

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Condition) and self.op == other.op and self.index is other.index

    def __hash__(self) -> int:
        return hash((self.op, self.index))

    def __repr__(self) -> str:
        left, right = self.sides()
        if self.op == "==":
            return f"{left} == {right}" if left.terms else f"{right} == {left}"
        if not right.terms:
            return f"{left} >= {right}"
        return f"{right - 1} < {left}" if right.constant else f"{right} <= {left}"


# Making and using indices


def index(value: IndexLike | np.integer[Any]) -> Index:
    return value if isinstance(value, Index) else _intern(operator.index(value), ())


@remembered
def symbol(name: str, lo: int = 0, hi: int = MAX_SIZE) -> Index:
    """A named integer in `lo..hi`. A name stands for one symbol wherever indices meet."""
    return index(lo) if lo == hi else _lone(_atom(("symbol", name, lo, hi), "symbol", (), name, lo, hi))


@remembered
def ceil_div(a: IndexLike, b: IndexLike) -> Index:
    return (index(a) + b - 1) // b


def total(parts: Iterable[IndexLike]) -> Index:
    result = ZERO
    for part in parts:
        result += part
    return result


def product(factors: Iterable[IndexLike]) -> Index:
    result = ONE
    for factor in factors:
        result = _multiply(result, index(factor))
    return result


@remembered
def minimum(x: IndexLike, y: IndexLike) -> Index:
    a, b = sorted((index(x), index(y)), key=str)
    if (a <= b).always or (b <= a).always:
        return a if (a <= b).always else b
    return _apply("min", a, b, min(a.lo, b.lo), min(a.hi, b.hi))


@remembered
def maximum(x: IndexLike, y: IndexLike) -> Index:
    a, b = sorted((index(x), index(y)), key=str)
    if (a >= b).always or (b >= a).always:
        return a if (a >= b).always else b
    return _apply("max", a, b, max(a.lo, b.lo), max(a.hi, b.hi))


def element(op: str, array: Index, *indices: Index) -> Index:
    """An element of the array that the symbol `array` stands for, and whose range it has."""
    args, text = (array, *indices), array.name[1:] + (str(list(indices)) if indices else "")
    return _lone(_atom((op, *map(id, args)), op, args, text, array.lo, array.hi))


@remembered
def alignment(value: Index) -> int:
    """A number that divides `value`. Unlike `divisor`, it shows that `x - x % 8` is a multiple of 8."""
    divisor, rest = 0, index(value.constant)
    for atoms, coefficient in value.terms:
        if len(atoms) == 1 and atoms[0].op == "mod" and (modulus := atoms[0].args[1].value):
            divisor, rest = gcd(divisor, coefficient * modulus), rest + atoms[0].args[0] * coefficient
        else:
            rest += Index.term(atoms, coefficient)
    return gcd(divisor, rest.divisor)


def undecided(conditions: Iterable[Condition]) -> tuple[Condition, ...]:
    """`conditions` without repeats, and without those that always hold."""
    return tuple(dict.fromkeys(condition for condition in conditions if not condition.always))


def symbols_in(values: Iterable[Index | Condition]) -> set[str]:
    return {name for value in values for name in value.symbols}


def to_data(value: Index) -> Any:
    """`value` as nested lists that JSON can hold."""

    def atom_data(atom: Atom) -> list[Any]:
        return [atom.op, *map(to_data, atom.args)] if atom.args else ["symbol", atom.text, atom.lo, atom.hi]

    return [value.constant, *([coefficient, *map(atom_data, atoms)] for atoms, coefficient in value.terms)]


def from_data(data: Any) -> Index:
    def atom(op: str, *args: Any) -> Index:
        return symbol(*args) if op == "symbol" else _BUILD[op](*map(from_data, args))

    constant, *terms = data
    return total([constant, *(product([factor, *(atom(*a) for a in atoms)]) for factor, *atoms in terms)])


# The normal form

INFIX = {"div": "//", "mod": "%", "xor": "^"}
_interned: WeakValueDictionary[object, Any] = WeakValueDictionary()
_interning = threading.RLock()


@remembered
def _intern(constant: int, terms: tuple[tuple[Product, int], ...]) -> Index:
    found: Index | None = _interned.get((constant, terms))
    if found is None:
        with _interning:
            found = _interned.setdefault((constant, terms), Index(constant, terms))
    return found


def _atom(key: object, op: str, args: tuple[Index, ...], text: str, lo: int, hi: int) -> Atom:
    with _interning:
        found: Atom = _interned.setdefault(key, Atom(op, args, text, lo, hi))
    return found


_atom_order = operator.attrgetter("text", "hi")


def _sum(constant: int, terms: Mapping[Product, int]) -> Index:
    kept = [term for term in terms.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-abs(term[1]), *map(_atom_order, term[0])))
    return _intern(constant, tuple(kept))


@remembered
def _add(a: Index, b: Index) -> Index:
    if not a.terms or not b.terms:
        return _recombine(_intern(a.constant + b.constant, a.terms or b.terms))
    terms = dict(a.terms)
    for product, coefficient in b.terms:
        terms[product] = terms.get(product, 0) + coefficient
    return _recombine(_sum(a.constant + b.constant, terms))


@remembered
def _subtract(a: Index, b: Index) -> Index:
    return _add(a, _multiply(b, _MINUS_ONE))


@remembered
def _multiply(a: Index, b: Index) -> Index:
    if not a.terms or not b.terms:  # a number keeps the order of the other's terms
        factor, other = (b.constant, a) if a.terms else (a.constant, b)
        scaled = [(p, c * factor) for p, c in other.terms] if factor else []
        return _intern(a.constant * b.constant, tuple(scaled))
    terms: dict[Product, int] = {}
    for p, c in (*a.terms, ((), a.constant)):
        for q, d in (*b.terms, ((), b.constant)):
            product = tuple(sorted(p + q, key=_atom_order)) if p and q else p + q
            terms[product] = terms.get(product, 0) + c * d
    return _sum(terms.pop(()), terms)


def _lone(atom: Atom) -> Index:
    return _intern(0, (((atom,), 1),))


def _apply(op: str, a: Index, b: Index, lo: int, hi: int) -> Index:
    if lo == hi:
        return index(lo)
    key = (op, id(a), id(b))  # the atom keeps its arguments alive, so their ids stay theirs
    found = _interned.get(key)
    if found is None:
        if op in INFIX:
            left, right = (
                str(x) if not x.terms or (x.atom and not x.atom.args) else f"({x})" for x in (a, b)
            )
            text = f"{left} {INFIX[op]} {right}"
        else:
            text = f"{op}({a}, {b})"
        found = _atom(key, op, (a, b), f"({text})" if op == "xor" else text, lo, hi)
    return _lone(found)


def _substitute(atom: Atom, values: Mapping[str, IndexLike]) -> Index:
    if values.keys().isdisjoint(atom.symbols):
        return _lone(atom)
    if not atom.args:
        return index(values[atom.text])
    return _BUILD[atom.op](*(arg.substitute(values) for arg in atom.args))


# The rules of division


def _multiples(x: Index, divisor: Index) -> tuple[Index, Index]:
    """`q` and `r` with `x == q * divisor + r`, where `q` takes the terms that are plain multiples."""
    if divisor.terms and (divisor.constant or len(divisor.terms) > 1):
        return (ONE, ZERO) if x is divisor else (ZERO, x)
    atoms, factor = divisor.terms[0] if divisor.terms else ((), divisor.constant)
    quotient: dict[Product, int] = {}
    rest: dict[Product, int] = {}
    for term, coefficient in x.terms:
        others = list(term)
        for atom in atoms:
            if atom in others:
                others.remove(atom)
        if coefficient % factor == 0 and len(others) + len(atoms) == len(term):
            quotient[tuple(others)] = coefficient // factor
        else:
            rest[term] = coefficient
    carry, constant = (0, x.constant) if atoms else divmod(x.constant, factor)
    return _sum(carry + quotient.pop((), 0), quotient), _sum(constant, rest)


def _digits(x: Index, base: int) -> tuple[Index, Index] | None:
    """`high` and `low` with `x == high * base + low` and `0 <= low < base`, if the ranges show it."""
    high, low = _multiples(x, index(base))
    carry = low.lo // base
    return (high + carry, low - carry * base) if low.hi // base == carry else None


def _common_base(x: Index, divisor: Index) -> tuple[int, Index, Index, Index] | None:
    """Finds a factor of `divisor` that parts `x` into two digits, if there is one.

    Returns that factor, the high and the low digit, and `divisor` divided by the factor.
    """
    for base in sorted({gcd(divisor.divisor, c) for _, c in x.terms} - {1}, reverse=True):
        if parts := _digits(x, base):
            return base, *parts, _multiples(divisor, index(base))[0]
    return None


def _is_below(x: Index, divisor: Index) -> bool:
    is_remainder = x.atom is not None and x.atom.op == "mod" and x.atom.args[1] is divisor
    return is_remainder or (x.lo >= 0 and x.hi < max(divisor.lo, 1))


@remembered
def _divide(x: Index, divisor: Index) -> Index:
    if divisor is ZERO:
        return ZERO
    whole, x = _multiples(x, divisor)
    if _is_below(x, divisor):
        return whole
    if common := _common_base(x, divisor):
        return whole + common[1] // common[3]
    inner = (x - x.constant).atom
    if inner and inner.op in INFIX and not divisor.terms and not inner.args[1].terms:
        y, modulus = inner.args
        if inner.op == "div":
            return whole + (y + modulus * x.constant) // (modulus * divisor)
        if inner.op == "mod" and not x.constant and modulus.constant % divisor.constant == 0:
            return whole + y // divisor % (modulus // divisor)
    corners = [n // max(d, 1) for n in (x.lo, x.hi) for d in (divisor.lo, divisor.hi)]
    return whole + _apply("div", x, divisor, min(corners), max(corners))


@remembered
def _remainder(x: Index, divisor: Index) -> Index:
    if divisor is ZERO:
        return ZERO
    x = _multiples(x, divisor)[1]
    if _is_below(x, divisor):
        return x
    if not divisor.terms:
        if parts := _digits(x, divisor.constant):
            return parts[1]
        inner = x.atom
        if inner and inner.op == "mod" and inner.args[1].divisor % divisor.constant == 0:
            return inner.args[0] % divisor
    if common := _common_base(x, divisor):
        base, high, low, rest = common
        return high % rest * base + low
    return _apply("mod", x, divisor, 0, max(min(divisor.hi - 1, x.hi) if x.lo >= 0 else divisor.hi - 1, 0))


def _recombine(x: Index) -> Index:
    """Rewrites `k * (y % d) + k * d * (y // d)` as `k * y`, which undoes a fused or reshaped axis."""
    if len(x.terms) < 2 or not any(atom.op == "div" for atoms, _ in x.terms for atom in atoms):
        return x
    present = dict(x.terms)
    for atoms, coefficient in x.terms:
        for at, atom in enumerate(atoms):
            if atom.op == "mod":
                y, divisor = atom.args
                others = atoms[:at] + atoms[at + 1 :]
                scale = _sum(0, {others: coefficient}) if others else index(coefficient)
                quotients = [y // divisor]
                if y.atom and y.atom.op == "div":  # a middle digit, whose partner may be divided at once
                    quotients.append(y.atom.args[0] // (y.atom.args[1] * divisor))
                for partner in (quotient * divisor * scale for quotient in quotients):
                    if partner.terms and all(present.get(p) == c for p, c in partner.terms):
                        gone = {atoms, *(p for p, _ in partner.terms)}
                        rest = {p: c for p, c in x.terms if p not in gone}
                        return _sum(x.constant - partner.constant, rest) + y * scale
    return x


# Each operation of an atom, on indices and on numbers


def _either(scalar: Callable[[int, int], int], array: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: scalar(a, b) if type(a) is int and type(b) is int else array(a, b)


_BUILD: dict[str, Callable[..., Index]] = {
    **{op: partial(element, op) for op in ELEMENTS},
    "div": _divide,
    "mod": _remainder,
    "min": minimum,
    "max": maximum,
    "xor": operator.xor,
}
EVALUATE: dict[str, Callable[[Any, Any], Any]] = {
    "div": lambda a, b: a // (b + (b == 0)) * (b != 0),
    "mod": lambda a, b: a % (b + (b == 0)),
    "min": _either(min, np.minimum),
    "max": _either(max, np.maximum),
    "xor": operator.xor,
}

ZERO = index(0)
ONE = index(1)
_MINUS_ONE = index(-1)
