"""A scheduled graph on its way to cubins, each step taken at most once and only when it is asked for.

    schedule --lower--> kernel IR --emit--> PTX --assemble--> cubins

The simulator and `explain` stop at kernel IR, so they need no NVIDIA package. A hit in the disk
cache gives the launch spec, PTX and cubins, and takes none of the steps.
"""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from hopsack.codegen.assemble import Binary, assemble
from hopsack.codegen.instrument import instrument
from hopsack.codegen.lower import Lowered, lower
from hopsack.compiler.cache import disk_cache
from hopsack.compiler.cache.archive import Assembled
from hopsack.compiler.debugging import Debug
from hopsack.ir.kernel.statements import Module
from hopsack.ir.launch import ProgramSpec
from hopsack.scheduler.primitives.schedule import Schedule


class Kernels(ABC):
    """Kernel IR, and the PTX and cubins that are made of it. `lines` keeps source lines for profilers."""

    spec: ProgramSpec

    def __init__(self, key: str, *, lines: bool) -> None:
        self.key, self.lines = key, lines
        self._lock = threading.RLock()
        self._ptx: dict[int, str] = {}
        self._assembled = disk_cache.load(key)

    @abstractmethod
    def module(self) -> Module: ...

    def ptx(self, kernel: int) -> str:
        with self._lock:
            if self._assembled:
                return self._assembled.ptx[kernel]
            if kernel not in self._ptx:
                from hopsack.codegen.emit import emit_ptx  # only a miss in the disk cache needs it

                self._ptx[kernel] = emit_ptx(self.module().kernels[kernel], lines=self.lines)
            return self._ptx[kernel]

    def binary(self, kernel: int) -> Binary:
        """The binary of one kernel, which is assembled without waiting for the others."""
        return self._assembled.binaries[kernel] if self._assembled else assemble(self.ptx(kernel))

    def assembled(self) -> Assembled:
        with self._lock:
            if self._assembled is None:
                kernels = range(len(self.spec.launches))
                # ptxas is a process of its own, so it works on one kernel while the next is emitted.
                with ThreadPoolExecutor(os.cpu_count()) as pool:
                    binaries = tuple(pool.map(assemble, map(self.ptx, kernels)))
                self._assembled = Assembled(self.spec, tuple(map(self.ptx, kernels)), binaries)
                disk_cache.store(self.key, self._assembled)
            return self._assembled

    def cubins(self) -> list[bytes]:
        return self.assembled().cubins()


class Compiled(Kernels):
    """Raises `ScheduleError`, when it is made, for a schedule that cannot be lowered."""

    def __init__(self, key: str, schedule: Schedule, wide: bool, debug: Debug) -> None:
        super().__init__(key, lines=bool(debug))
        self._schedule, self.wide, self.debug = schedule, wide, debug
        self._lowered: Lowered | None = None
        self.spec = (self._assembled or self.module()).spec

    def lowered(self) -> Lowered:
        with self._lock:
            self._lowered = self._lowered or self._checked(lower(self._schedule, wide=self.wide))
            return self._lowered

    def module(self) -> Module:
        return self.lowered().module

    def _checked(self, lowered: Lowered) -> Lowered:
        if not self.debug:
            return lowered
        module = instrument(lowered.module, nan=self.debug == "nan")
        roots = {k.launch.name: root for k, root in zip(lowered.module.kernels, lowered.roots, strict=True)}
        return replace(
            lowered, module=module, roots=tuple(roots.get(x.name, "") for x in module.spec.launches)
        )


def assemble_all(programs: Iterable[Kernels]) -> None:
    """Compiles all the kernels that these programs lack."""
    for program in programs:
        program.assembled()


def dump_folder() -> str:
    """Where every level of each compile is to be written, or "" for nowhere."""
    return os.environ.get("HOPSACK_DUMP", "")
