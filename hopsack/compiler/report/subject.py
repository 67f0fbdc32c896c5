"""What a report is about: a plan's parts, and the levels of the kernels that it shows in full."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

from hopsack.codegen.assemble import Binary
from hopsack.compiler.compiled import Compiled
from hopsack.compiler.levels import Level, lowering_levels, machine_levels
from hopsack.compiler.planned_kernel import PlannedKernel
from hopsack.ir.dtypes import DType
from hopsack.ir.index import Index
from hopsack.ir.kernel.statements import Kernel
from hopsack.ir.tile.statements import TileKernel
from hopsack.scheduler.primitives.schedule import Schedule

IN_FULL = 8
"""So many kernels get pictures and code. Each costs a run of LLVM, of ptxas and of the simulator."""


@dataclass(frozen=True)
class Shown:
    number: int
    planned: PlannedKernel
    kernel: Kernel
    tiled: TileKernel
    levels: Sequence[Level]
    """The kernel's text at each level of the compile, ending with ptxas's summary."""
    beside: Sequence[str] = ()
    """The roots of the other kernels in its launch. `kernel` and `tiled` are only the first."""

    @property
    def binary(self) -> Binary | None:
        return self.levels[-1].binary


@dataclass(frozen=True)
class Subject:
    schedule: Schedule
    compiled: Compiled
    values: Mapping[str, int]
    kernels: Sequence[PlannedKernel]

    @property
    def name(self) -> str:
        return self.schedule.graph.name

    @cached_property
    def scheduled(self) -> list[int]:
        """The launch of each kernel that lowering made. The others are `debug`'s scans for NaN."""
        return [number for number, root in enumerate(self.compiled.lowered().roots) if root]

    @cached_property
    def shown(self) -> list[Shown]:
        compiled, lowered = self.compiled, self.compiled.lowered()
        passes: dict[int, list[Level]] = defaultdict(list)
        lowering_levels(self.schedule, compiled.wide, lambda at, level: passes[at].append(level))
        # Of too many, those with rings are the ones that pictures say most about.
        has_rings = [bool(parts[0].tiled.rings) for parts in lowered.parts]
        chosen = sorted(range(len(has_rings)), key=lambda at: not has_rings[at])[:IN_FULL]

        def show(at: int) -> Shown:
            number, first = self.scheduled[at], "instrument" if compiled.debug else None
            levels = [*passes[at], *machine_levels(compiled, number, first)]
            leader, *others = lowered.parts[at]
            kernel = leader.kernel if others else lowered.module.kernels[number]
            return Shown(number, self.kernels[number], kernel, leader.tiled, levels, [x.root for x in others])

        with ThreadPoolExecutor(os.cpu_count()) as pool:  # ptxas is a process of its own
            return list(pool.map(show, sorted(chosen)))

    def type_of(self, dtype: DType, shape: Iterable[Index]) -> str:
        """A tensor's type as text, with this plan's sizes, such as "float32[8, 128]"."""
        return f"{dtype}{[int(size.evaluate(self.values)) for size in shape] or ''}"
