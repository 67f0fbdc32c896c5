"""What a schedule takes for granted about sizes, strides and addresses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import gcd, lcm

from hopsack.ir.arrays.binding import bind, holds, idle_strides
from hopsack.ir.errors import Location, ScheduleError
from hopsack.ir.index import Condition, Index, index, symbol
from hopsack.ir.launch import Array, Fact, Spec, address_symbol, stride_symbol
from hopsack.ir.target import VECTOR_BYTES


class Facts:
    """The recorded facts, and the example arrays, if any, that they must be true of."""

    def __init__(self, examples: Sequence[tuple[Array, Spec | None]]) -> None:
        self.recorded: dict[Condition, str] = {}
        self.values = bind(examples, ScheduleError)
        self._idle = idle_strides([array for array, _ in examples], self.values)
        self._knowledge: Knowledge | None = None
        for array, _ in examples:
            self._record_layout(array)

    def _record_layout(self, array: Array) -> None:
        """Records an example's unit and zero strides and its alignment. A kernel can use no more of it."""
        reason = f"the layout of the example for {array.name}"
        for stride in (stride_symbol(array.name, axis) for axis in range(len(array.shape))):
            found = self.values[stride.name]
            if stride.name not in self._idle:
                multiple = gcd(found, VECTOR_BYTES // array.dtype.itemsize)
                self.add(stride == found if found in (0, 1) else stride % multiple == 0, reason)
        address = address_symbol(array.name)
        self.add(address % gcd(self.values[address.name], VECTOR_BYTES) == 0, reason)

    def check(self, condition: Condition, reason: str, location: Location | None = None) -> None:
        """Refuses a condition that cannot hold, or that the examples break."""
        known = condition.symbols <= self.values.keys()
        if condition.never or (known and not holds(condition, self.values, self._idle)):
            found = ", ".join(f"{name} is {self.values[name]}" for name in sorted(condition.symbols) if known)
            raise ScheduleError(f"{condition} must hold for {reason}, but {found or 'it cannot'}.", location)

    def add(self, condition: Condition, reason: str) -> None:
        self.check(condition, reason)
        if not condition.always:
            # Examples that meet every fact show that the facts agree. Without them, find out now.
            self._knowledge = None if self.values else Knowledge([*self.recorded, condition])
            self.recorded.setdefault(condition, reason)

    @property
    def knowledge(self) -> Knowledge:
        self._knowledge = self._knowledge or Knowledge(list(self.recorded))
        return self._knowledge

    def listed(self) -> list[Fact]:
        return [Fact(condition, reason) for condition, reason in self.recorded.items()]


class Knowledge:
    """Facts as a change of symbols, so that the index simplifier uses them without knowing of them.

    With `n % 8 == 0` and `n <= 64`, `n` becomes `8*(n/8)`, where the symbol `(n/8)` lies in 0..8.
    Facts about several symbols are used only if they equate two sizes, or a stride and sizes.
    """

    def __init__(self, conditions: Sequence[Condition]) -> None:
        self._new: dict[str, Index] = {}
        self._old: dict[str, Index] = {}
        symbols = {name: leaf for c in conditions for name, leaf in c.index.leaves().items()}
        for name, leaf in symbols.items():
            self._narrow(leaf, [c for c in conditions if c.symbols == {name}])
        equations = [c for c in conditions if c.op == "==" and len(c.symbols) > 1]
        for left, right in (equation.sides() for equation in equations):
            self._merge(left, right)
        for equation in equations:
            self._equate(equation)

    def _merge(self, left: Index, right: Index) -> None:
        """Makes one symbol of two sizes that are equal."""
        if all(x.atom and not x.atom.args and x.name.isidentifier() for x in (left, right)):
            gone, kept = sorted((self._new[left.name], self._new[right.name]), key=lambda x: x.divisor)
            self._new = {name: kept if value is gone else value for name, value in self._new.items()}

    def _narrow(self, leaf: Index, conditions: Sequence[Condition]) -> None:
        """Replaces a symbol with one whose range and factor say what `conditions` say about it."""
        lo, hi, multiple = leaf.lo, leaf.hi, 1
        for condition in conditions:
            difference = condition.index
            if len(difference.terms) != 1 or len(difference.terms[0][0]) != 1:
                continue
            (((atom,), sign),) = difference.terms
            if not atom.args and abs(sign) == 1:
                bound = -difference.constant * sign
                lo = max(lo, bound) if condition.op == "==" or sign > 0 else lo
                hi = min(hi, bound) if condition.op == "==" or sign < 0 else hi
            elif (
                atom.op == "mod" and atom.args[0] is leaf and condition.op == "==" and not difference.constant
            ):
                multiple = lcm(multiple, atom.args[1].value or 1)
        if -(-lo // multiple) > hi // multiple:
            raise ScheduleError(f"No value of {leaf} meets all of the assumptions {list(conditions)}.")
        name = leaf.name if multiple == 1 else f"({leaf.name}/{multiple})"
        self._new[leaf.name] = symbol(name, -(-lo // multiple), hi // multiple) * multiple
        self._old[name] = leaf // multiple

    def _equate(self, condition: Condition) -> None:
        """Replaces a stride with the expression of sizes that `condition` says it equals."""
        strides = [name for name in condition.symbols if ".strides[" in name]
        part, rest = condition.index.partition(strides)
        if len(strides) == 1 and self._new[strides[0]].terms:
            leaf = condition.index.leaves()[strides[0]]
            if part is leaf or part is -leaf:
                self._new[leaf.name] = self.resolve(-rest if part is leaf else rest)

    def resolve(self, value: Index | int) -> Index:
        """`value` in terms of the new symbols, which carry the facts."""
        return index(value).substitute(self._new)

    @property
    def substitution(self) -> Mapping[str, Index]:
        return self._new

    def restore(self, value: Index) -> Index:
        """A resolved index in terms of the symbols that the launcher knows."""
        return value.substitute(self._old)
