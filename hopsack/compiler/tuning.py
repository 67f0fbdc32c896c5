"""`tune=True`: time the best candidates for each kernel that takes pins, and use the fastest.

A candidate is the whole program with one kernel's choices changed, since some choices add a kernel
or change what the next one waits for. Kernels are tuned in turn, each beside the winners so far.
"""

from __future__ import annotations

import json
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from hopsack.codegen.lower import needs_wide
from hopsack.compiler import variants
from hopsack.compiler.cache import tuning_results
from hopsack.compiler.cache.tuning_results import Results, Trial, fastest
from hopsack.compiler.compiled import Compiled
from hopsack.compiler.memory_cache import compiled
from hopsack.compiler.variants import Request
from hopsack.ir.arrays.binding import shape_of
from hopsack.ir.errors import Error, ScheduleError
from hopsack.ir.specs import Spec
from hopsack.ir.target import Target
from hopsack.runtime.checks import check_facts
from hopsack.scheduler.automatic.pins import Pinning
from hopsack.scheduler.primitives.schedule import Schedule

if TYPE_CHECKING:
    from hopsack.runtime.gpu.device import Device
    from hopsack.runtime.gpu.launcher import Launcher

CANDIDATES = 12
"""How many candidates are timed for each kernel."""


class Tuner:
    """Schedules the signatures of one program."""

    def __init__(self, name: str, pins: Pinning) -> None:
        self._name, self._pins = name, pins
        self.target = Target()
        """Of the GPU that the program last ran on."""

    def schedule(self, request: Request) -> Schedule:
        """By earlier results if they still hold; else by new ones, if there is a GPU to measure on."""
        task, signature = _Task(request, self._pins), request.signature
        usual = task.schedule(self._pins)
        if not usual.tunable:
            return usual
        if signature.bench:
            self.target = signature.target
        # They are in memory too, for when the cache folder cannot be written.
        results: dict[str, Sequence[Trial]] = variants.kept.get((self, task.key), dict)
        # A rewrite may have renamed a product since its result was stored. Pins still know the old name.
        known = {name: kernel.pins_type for name, kernel in usual.tunable.items()}
        types = defaultdict(lambda: next(iter(known.values())), known)
        if tuned := task.tuned(usual, results or tuning_results.load(task.key, types)):
            return tuned
        if signature.bench and (found := self._measure(task, usual, signature.bench)):
            results.update(found)
            tuning_results.store(task.key, found)
        if tuned := task.tuned(usual, results):
            return tuned
        usual.notes.append(
            f"not tuned: nothing has been measured for these arrays on an {signature.target.name}, "
            "so these are the cost model's choices"
        )
        return usual

    def _measure(self, task: _Task, usual: Schedule, device: Device) -> Results | None:
        from hopsack.runtime.gpu.scratch import NoRoom

        ranked = {name: kernel.best(CANDIDATES) for name, kernel in usual.tunable.items()}
        chosen = {name: candidates[0] for name, candidates in ranked.items()}
        results = {}
        for name, candidates in ranked.items():
            _show(f"Hopsack is tuning {name} of {self._name}, {len(candidates)} candidates ")
            outcome = "stopped"
            try:
                times = task.microseconds([{**chosen, name: params} for params in candidates], device)
                if not any(times):
                    return None  # compiling the cost model's pick will say why
                results[name] = list(map(Trial, candidates, times))
                chosen[name], outcome = fastest(results[name]).params, _summary(results[name])
            except NoRoom as error:
                outcome = f"{error.message} Using the cost model's pick."
                return None
            finally:
                _show(f" {outcome}\n")
        return results


@dataclass(frozen=True)
class _Task:
    """One graph on one signature."""

    request: Request
    pins: Pinning

    @cached_property
    def key(self) -> str:
        key = {
            "graph": self.request.definition.key,
            "signature": self.request.values,
            "pins": self.pins or {},
            "gpu": asdict(self.request.signature.target),
        }
        return json.dumps(key, sort_keys=True, default=lambda pins: pins.pinned())

    @cached_property
    def in_place(self) -> frozenset[tuple[str, str]]:
        """The inputs that the caller may be passing as outputs too, and that an untuned program takes so."""
        interface = self.request.definition.interface
        alike = frozenset(
            (source.name, target.name)
            for source, spec in zip(interface.inputs, self.request.inputs, strict=True)
            for target, given in zip(interface.outputs, self.request.signature.out or (), strict=False)
            if isinstance(spec, Spec) and spec == given
        )
        return alike and alike & self._compiled(self.schedule(self.pins)).spec.in_place

    def schedule(self, params: Pinning) -> Schedule:
        return self.request.automatic_schedule(params)

    def tuned(self, usual: Schedule, results: Results | None) -> Schedule | None:
        """The schedule of the winners, unless the compiler has changed so that they are no longer legal."""
        # There may be more results than kernels, if products were tuned apart that would now share a launch.
        if not results or len(results) < len(usual.tunable):
            return None
        try:
            schedule = self.schedule({name: fastest(trials).params for name, trials in results.items()})
            kernels = self._kernels(schedule)
            if self.request.signature.bench:
                self._launcher(kernels, self.request.signature.bench)
        except Error:
            return None
        for name, trials in results.items():
            schedule.notes += _notes(name, trials, self.request.signature.target)
        return schedule

    def microseconds(self, candidates: Sequence[Pinning], device: Device) -> list[float | None]:
        """The time of each candidate, or None for one that lowering, ptxas or the driver refuses."""
        from hopsack.runtime.gpu import stopwatch

        def build(params: Pinning) -> Launcher | None:
            try:
                launcher = self._launcher(self._kernels(self.schedule(params)), device)
            except Error:
                launcher = None
            _show("." if launcher else "x")
            return launcher

        # LLVM releases the interpreter's lock and ptxas is a process of its own, so threads do overlap.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            launchers = list(pool.map(build, candidates))
        built = [launcher for launcher in launchers if launcher]
        times = iter(stopwatch.microseconds(built, [*self.request.inputs, *self._outputs()]) if built else ())
        return [round(next(times), 3) if launcher else None for launcher in launchers]

    def _compiled(self, schedule: Schedule) -> Compiled:
        return compiled(self.request.definition.key, schedule, needs_wide(schedule, self.request.values))

    def _kernels(self, schedule: Schedule) -> Compiled:
        """Raises `Error` unless they take every call of this signature that the untuned ones do."""
        kernels = self._compiled(schedule)
        check_facts(kernels.spec, self.request.values)
        if not self.in_place <= kernels.spec.in_place:
            raise ScheduleError("These choices cannot run in place.")
        return kernels

    def _launcher(self, kernels: Compiled, device: Device) -> Launcher:
        from hopsack.runtime.gpu.launcher import Launcher

        return Launcher(device, kernels, self.request.values)

    def _outputs(self) -> list[Spec]:
        arrays = self.request.definition.interface.outputs
        return [
            given or Spec(shape_of(array, self.request.values), array.dtype)
            for array, given in zip(arrays, self.request.signature.out or [None] * len(arrays), strict=True)
        ]


def _notes(name: str, trials: Sequence[Trial], target: Target) -> list[str]:
    """The summary, and then each candidate by how it differs from the one in use."""
    winner = fastest(trials)
    notes = [f"tuned on an {target.name}, which pinned its choices: {_summary(trials)}"]
    for trial in trials:
        changes = ", ".join(
            f"{field}={value!r}"
            for field, value in asdict(trial.params).items()
            if value != getattr(winner.params, field)
        )
        outcome = f"measured {trial.microseconds:.2f} us" if trial.microseconds else "could not run"
        pick = " (the cost model's pick)" if trial is trials[0] else ""
        notes.append(f"{outcome} with {changes or 'the choices in use'}{pick}")
    return [f"{name}: {note}" for note in notes]


def _summary(trials: Sequence[Trial]) -> str:
    best, pick = fastest(trials).microseconds, trials[0].microseconds
    assert best
    behind = f"takes {pick:.2f} us, {pick / best - 1:.1%} more" if pick else "could not run"
    return (
        f"the fastest takes {best:.2f} us; the cost model's pick {'is that one' if pick == best else behind}"
    )


def _show(progress: str) -> None:
    with suppress(OSError):  # a full or closed log is no reason to fail the call
        print(progress, end="", file=sys.stderr, flush=True)
