"""One launch of a plan, as `plan.kernels` and the report show it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hopsack.compiler.compiled import Compiled
from hopsack.ir.target import RESIDENT_CLUSTERS
from hopsack.scheduler.primitives.schedule import Schedule


class PlannedKernel:
    """One launch. Reading `ptx` runs LLVM; reading `registers` or `spill_bytes` runs ptxas as well."""

    def __init__(
        self, compiled: Compiled, number: int, schedule: Schedule, values: Mapping[str, int]
    ) -> None:
        self._compiled, self._number, self._choices = compiled, number, schedule.choices
        launch = compiled.spec.launches[number]
        resident = max(schedule.target.multiprocessors // launch.cluster, 1)
        self.name: str = launch.name
        """The entry in the PTX, which profilers show. Programs share kernels, so it names no stage."""
        self.grid: int = launch.grid.evaluate({**values, RESIDENT_CLUSTERS.name: resident})
        """In blocks. A persistent kernel's is for one block a multiprocessor; a launch asks the driver."""
        self.block: int = launch.block
        self.cluster: int = launch.cluster
        self.shared_bytes: int = launch.shared_bytes

    @property
    def ptx(self) -> str:
        return self._compiled.ptx(self._number)

    @property
    def registers(self) -> int:
        return self._compiled.assembled().binaries[self._number].registers

    @property
    def spill_bytes(self) -> int:
        return self._compiled.assembled().binaries[self._number].spill_bytes

    @property
    def params(self) -> Any:
        """The pins that choose this kernel again: a `MatmulParams` on tensor cores, and otherwise None."""
        return self._choices.get(self._compiled.roots[self._number])

    def __repr__(self) -> str:
        cluster = f" in clusters of {self.cluster}" if self.cluster > 1 else ""
        own = self._compiled.names[self._number]
        title = own if own == self.name else f"{own} ({self.name})"
        return (
            f"{title}: {self.grid:,} block{'s' * (self.grid != 1)} of {self.block} threads{cluster}, "
            f"{self.shared_bytes:,} bytes of shared memory"
        )
