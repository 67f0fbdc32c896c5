"""What a schedule takes for granted about sizes, strides and addresses."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from math import gcd
from typing import Literal, TypeVar

from hopsack.ir.arrays.binding import bind, holds, idle_strides
from hopsack.ir.errors import Location, ScheduleError
from hopsack.ir.index import ONE, Condition, Index, index, product
from hopsack.ir.launch import Array, Fact, address_symbol, stride_symbol
from hopsack.ir.specs import Spec
from hopsack.ir.target import VECTOR_BYTES
from hopsack.scheduler.primitives.knowledge import Knowledge
from hopsack.scheduler.primitives.region import Observation, is_not_negative, is_zero

Answer = TypeVar("Answer", bound=Hashable)


class Facts:
    """The recorded facts, and the example arrays, if any, that they must be true of.

    Whatever a fact takes from the examples is added to `region`.
    """

    def __init__(self, examples: Sequence[tuple[Array, Spec | None]], region: list[Observation]) -> None:
        self.recorded: dict[Condition, str] = {}
        self.knowledge = Knowledge()
        self.values = bind(examples, ScheduleError)
        self.evaluated: dict[Index, int] = {}
        """The examples' value of each size that was asked about."""
        self._region = region
        self._idle = idle_strides([array for array, _ in examples], self.values)
        self._extents: dict[str, tuple[Index, Index]] = {}
        """For each stride, the length of its axis and the size of its array, which say if it is idle."""
        for array, _ in examples:
            self._record_layout(array)

    def _record_layout(self, array: Array) -> None:
        """Records an example's unit and zero strides and its alignment. A kernel can use no more of it."""
        reason = f"the layout of the example for {array.name}"
        elements, per_vector = product(array.shape), index(VECTOR_BYTES // array.dtype.itemsize)
        for axis, length in enumerate(array.shape):
            stride = stride_symbol(array.name, axis)
            self._extents[stride.name] = length, elements
            if length is not ONE:
                kind = self.ask(kind_of_stride, stride, length, elements, per_vector)
                is_fixed = isinstance(kind, str)
                self._record(stride == int(kind == "unit") if is_fixed else stride % int(kind) == 0, reason)
        address = address_symbol(array.name)
        self._record(address % self.ask(alignment, address) == 0, reason)

    def ask(self, question: Callable[..., Answer], *sizes: Index) -> Answer:
        """Calls `question` on the examples' values of `sizes`, and records the answer in the region."""
        values, is_open = [], False
        for size in sizes:
            if size not in self.evaluated:
                self.evaluated[size] = int(size.evaluate(self.values))
            values.append(self.evaluated[size])
            is_open = is_open or bool(size.terms)
        answer = question(*values)
        if is_open:
            self._region.append(Observation(question, sizes, answer))
        return answer

    def check(self, condition: Condition, reason: str, location: Location | None = None) -> None:
        """Refuses a condition that cannot hold, or that the examples break."""
        known = condition.symbols <= self.values.keys()
        if condition.never or (known and not holds(condition, self.values, self._idle)):
            found = ", ".join(f"{name} is {self.values[name]}" for name in sorted(condition.symbols) if known)
            raise ScheduleError(f"{condition} must hold for {reason}, but {found or 'it cannot'}.", location)

    def add(self, condition: Condition, reason: str) -> None:
        """Records a fact that a primitive relies on. Examples that break it would get no such schedule."""
        self.check(condition, reason)
        if self._record(condition, reason) and condition.symbols <= self.values.keys():
            is_equation = condition.op == "=="
            strides = [self._extents[name] for name in condition.symbols if name in self._extents]
            if len(strides) == 1:
                question = is_zero_or_idle if is_equation else is_not_negative_or_idle
                self.ask(question, condition.index, *strides[0])
            else:
                self.ask(is_zero if is_equation else is_not_negative, condition.index)

    def _record(self, condition: Condition, reason: str) -> bool:
        """Records a fact, and returns whether it is a new one that does not always hold."""
        if condition.always or condition in self.recorded:
            return False
        self.knowledge.learn(condition)
        self.recorded[condition] = reason
        return True

    def listed(self) -> list[Fact]:
        return [Fact(condition, reason) for condition, reason in self.recorded.items()]


# The questions that facts ask. A stride is idle if its axis has the length 1 or its array no elements.


def kind_of_stride(stride: int, length: int, elements: int, per_vector: int) -> Literal["zero", "unit"] | int:
    """What a kernel may know of a stride: that it is 0 or 1, or else a number that divides it."""
    if length == 1 or not elements:
        return 1
    return "zero" if stride == 0 else "unit" if stride == 1 else gcd(stride, per_vector)


def alignment(address: int) -> int:
    return gcd(address, VECTOR_BYTES)


def is_zero_or_idle(value: int, length: int, elements: int) -> bool:
    return value == 0 or length == 1 or not elements


def is_not_negative_or_idle(value: int, length: int, elements: int) -> bool:
    return value >= 0 or length == 1 or not elements
