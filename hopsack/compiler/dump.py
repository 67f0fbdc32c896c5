"""`HOPSACK_DUMP`: a numbered folder for each compile, with a numbered file for each level.

A file is written as soon as its level exists, so a compile that fails leaves all that came before.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from hopsack.compiler.compiled import Compiled, Kernels
from hopsack.compiler.levels import Level, lowering_levels, machine_levels, source_levels
from hopsack.ir.errors import Error, ScheduleError
from hopsack.scheduler.primitives.schedule import Schedule

_LONGEST_NAME = 60


def dump_scheduled(where: str, schedule: Schedule, wide: bool, make: Callable[[], Compiled]) -> Compiled:
    """What `make` gives. The schedule is lowered here first, since a hit in the disk cache runs no pass."""
    folder = _Folder(where, schedule.graph.name)
    for level in source_levels(schedule):
        folder.write(level)
    try:
        lowering_levels(schedule, wide, lambda _, level: folder.write(level))
    except ScheduleError as refusal:
        folder.write(Level("refused", str(refusal)))
        raise
    compiled = make()
    folder.write_kernels(compiled, "instrument" if compiled.debug else None)
    return compiled


def dump_written(where: str, name: str, kernels: Kernels) -> None:
    """Writes the levels of a kernel by hand, which starts as kernel IR."""
    _Folder(where, name).write_kernels(kernels, "kernel_ir")


class _Folder:
    """Always a new one, numbered after those that are there, so that nothing is overwritten."""

    def __init__(self, where: str, name: str) -> None:
        self._where, self._numbers = where, count()
        parent = Path(os.path.expanduser(where))
        with self._writing():
            with suppress(FileExistsError):  # if it is a file, listing it says so more clearly
                parent.mkdir(parents=True)
            taken = (int(found[1]) for entry in os.listdir(parent) if (found := re.match(r"(\d+)-", entry)))
            for number in count(max(taken, default=-1) + 1):
                self._path = parent / f"{number:04}-{_safe(name)}"
                with suppress(FileExistsError):  # another process took it first
                    self._path.mkdir()
                    break

    def write(self, level: Level) -> None:
        parts = [level.kernel, level.name, "absent" if level.is_absent else ""]
        stem = "-".join(_safe(part) for part in parts if part)
        path = self._path / f"{next(self._numbers):04}-{stem}.{level.suffix}"
        with self._writing():
            path.write_text(level.text.rstrip() + "\n", encoding="utf-8", errors="backslashreplace")

    def write_kernels(self, kernels: Kernels, first: str | None) -> None:
        for number in range(len(kernels.spec.launches)):
            for level in machine_levels(kernels, number, first):
                self.write(level)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Error(
                f"HOPSACK_DUMP is {self._where!r}, which cannot be written to: {error.strerror}. "
                "Set it to a folder that can be, or unset it."
            ) from error


def _safe(name: str) -> str:
    return re.sub(r"\W+", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
