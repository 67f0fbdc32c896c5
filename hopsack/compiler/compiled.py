"""A scheduled graph on its way to cubins, each step taken at most once and only when it is asked for.

    schedule --lower--> kernel IR --emit--> PTX --assemble--> cubins

The simulator and `explain` stop at kernel IR, so they need no NVIDIA package. A hit in the disk
cache gives the launch spec, PTX and cubins, and takes none of the steps.
"""

from __future__ import annotations

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from hopsack.codegen.assemble import assemble
from hopsack.codegen.lower import Lowered, lower
from hopsack.compiler import disk_cache
from hopsack.compiler.archive import Assembled
from hopsack.ir.kernel.statements import Module
from hopsack.ir.launch import ProgramSpec
from hopsack.runtime.bounded import BoundedCache
from hopsack.scheduler.schedule import Schedule

_KEPT = 256


class Compiled:
    """Raises `ScheduleError`, when it is made, for a schedule that cannot be lowered."""

    def __init__(self, key: str, schedule: Schedule, wide: bool) -> None:
        self.key, self._schedule, self._wide = key, schedule, wide
        self._lock = threading.RLock()
        self._lowered: Lowered | None = None
        self._ptx: dict[int, str] = {}
        self._assembled = disk_cache.load(key)
        self.spec = self._assembled.spec if self._assembled else self._with_requirements(self.module().spec)

    def lowered(self) -> Lowered:
        with self._lock:
            self._lowered = self._lowered or lower(self._schedule, wide=self._wide)
            return self._lowered

    def module(self) -> Module:
        return self.lowered().module

    def ptx(self, kernel: int) -> str:
        with self._lock:
            if self._assembled:
                return self._assembled.ptx[kernel]
            if kernel not in self._ptx:
                from hopsack.codegen.emit import emit_ptx  # which loads LLVM

                self._ptx[kernel] = emit_ptx(self.module().kernels[kernel])
            return self._ptx[kernel]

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

    def _with_requirements(self, spec: ProgramSpec) -> ProgramSpec:
        """The graph's requirements join the facts, so that they outlive it in a saved program."""
        return replace(spec, facts=tuple(dict.fromkeys((*self._schedule.graph.requirements, *spec.facts))))


memory_cache = BoundedCache[Compiled](_KEPT)


def compiled(graph_key: str, schedule: Schedule, wide: bool) -> Compiled:
    """The kernels of `schedule`, which must not change from now on."""
    key = f"{graph_key} {schedule.key()} {'wide' if wide else 'narrow'}"
    return memory_cache.get(key, lambda: Compiled(key, schedule, wide))
