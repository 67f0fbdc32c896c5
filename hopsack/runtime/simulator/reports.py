"""Names statements and threads in the simulator's reports."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from hopsack.ir.kernel import statements as st
from hopsack.runtime.simulator.bitsets import members


class Fault(Exception):
    """Says what a kernel did wrong. The machine adds where, and raises it as a `SimulationError`."""

    def __init__(self, message: str, site: Site | None = None) -> None:
        super().__init__(message)
        self.site = site
        """The statement at fault, if it is not the one that is running."""


class Aborted(Exception):
    """A thread has given up, and the launch's log says why."""


@dataclass(frozen=True, eq=False)
class Site:
    """A statement, and where it stands in its kernel."""

    number: int
    statement: st.Statement
    role: str | None

    @cached_property
    def label(self) -> str:
        """Names the statement by its kind, buffer and line, as in "Store staged at model.py:41"."""
        words = [type(self.statement).__name__]
        barrier = getattr(self.statement, "barrier", None)
        if buffer := getattr(self.statement, "buffer", barrier and barrier.buffer):
            words.append(buffer.name)
        if self.statement.location:
            words.append(f"at {self.statement.location}")
        return " ".join(words)

    def __str__(self) -> str:
        return f"{self.label} in role {self.role}" if self.role else self.label


def name_threads(threads: int) -> str:
    """A set of threads in words: "threads 0-31, 64"."""
    runs = []
    for _, pairs in groupby(enumerate(members(threads).tolist()), lambda pair: pair[1] - pair[0]):
        run = [thread for _, thread in pairs]
        runs.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    listed = ", ".join(runs if len(runs) <= 4 else [*runs[:4], "..."])
    return f"thread {listed}" if threads.bit_count() == 1 else f"threads {listed}"
