"""Collects what a kernel relies on, beyond the facts of its schedule."""

from __future__ import annotations

from hopsack.ir.errors import Location
from hopsack.ir.index import Condition, Index
from hopsack.ir.launch import Fact
from hopsack.scheduler.primitives.schedule import Schedule


class Requirements:
    """The facts that a kernel's instructions and grid add to those that each launch checks."""

    def __init__(self, schedule: Schedule) -> None:
        self._facts = schedule.facts
        self.knowledge = schedule.facts.knowledge
        self._added: dict[Condition, str] = {}
        self.read_around: set[str] = set()
        """Arrays of which threads load more than their own elements, so that no output may be one."""

    def restore(self, value: Index) -> Index:
        return self.knowledge.restore(value)

    def require(self, condition: Condition, reason: str, location: Location | None = None) -> None:
        """Adds a condition on resolved indices, or refuses the schedule if its examples break it."""
        if not condition.always:
            condition = Condition.of(condition.op, self.restore(condition.index))
            self._facts.check(condition, reason, location)
            self._added.setdefault(condition, reason)

    def listed(self) -> tuple[Fact, ...]:
        return tuple(Fact(condition, reason) for condition, reason in self._added.items())
