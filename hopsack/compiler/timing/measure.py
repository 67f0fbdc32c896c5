"""Times a whole call, and then each of its kernels, and puts those times together with their work."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import TYPE_CHECKING, Any

from hopsack.codegen.nest.placement import place
from hopsack.compiler import compile_log
from hopsack.compiler.compiled import Compiled
from hopsack.compiler.timing.steering import steering_inputs
from hopsack.compiler.timing.table import KernelTiming, Timing
from hopsack.compiler.timing.work import Work, work_of
from hopsack.ir.errors import LaunchError
from hopsack.ir.specs import Spec
from hopsack.ir.target import RESIDENT_CLUSTERS, Target
from hopsack.runtime import gpu
from hopsack.runtime.workspace import arrays_used
from hopsack.scheduler.primitives.schedule import Schedule

if TYPE_CHECKING:
    from hopsack.runtime.gpu.rehearsal import Rehearsal


@dataclass(frozen=True)
class TimedCall:
    schedule: Schedule
    compiled: Compiled
    values: Mapping[str, int]
    """The value of each launch symbol."""
    inputs: Sequence[Any]
    """An array, a `Spec` or a number for each of the program's inputs."""
    same: Collection[tuple[str, str]]
    """The pairs of an input and an output that were given as one array."""
    shown: Collection[int]
    """The numbers of the launches that such a call makes."""


def measure(call: TimedCall, device: str | None) -> Timing:
    """`device` is the program's option of that name."""
    spec, steering = call.compiled.spec, steering_inputs(call.schedule.graph)
    random = [x.name for x, given in zip(spec.inputs, call.inputs, strict=True) if isinstance(given, Spec)]
    _check_can_time(call.compiled, device, [name for name in random if name in steering])
    in_place = _in_place(call, random)
    from hopsack.runtime.gpu.rehearsal import rehearse

    compile_log.assemble(call.schedule.graph.name, [call.compiled])
    # Run again and again in place, a call could move its own lengths and indices on.
    kept = [name for name in in_place.values() if name in steering]
    in_place = {output: name for output, name in in_place.items() if name not in kept}
    with rehearse(call.compiled, call.values, call.inputs, in_place) as rehearsal:
        whole = rehearsal.time_call()
        kernels = _time_kernels(call, rehearsal, whole if len(call.shown) == 1 and not kept else None)
        target = rehearsal.device.target
    notes = _notes(call.schedule, target, random, kept)
    return Timing(gpu=target.name, microseconds=whole, kernels=kernels, notes=notes)


def _check_can_time(compiled: Compiled, device: str | None, unknown: Sequence[str]) -> None:
    if device == "sim":
        raise LaunchError(
            'time got a program with device="sim", and the simulator keeps no time; expected one with '
            'device="cuda" or None.'
        )
    if compiled.debug:
        raise LaunchError(
            "time got a program whose kernels have debug checks, which would be timed too; expected one "
            "without debug= or HOPSACK_DEBUG."
        )
    if unknown:
        raise LaunchError(
            f"time got a Spec for {_listed(unknown)}, whose integers are indices, lengths or ends of groups, "
            "and so decide the time; expected an array with typical values. A NumPy array will do, beside "
            "Specs for the others."
        )
    if problem := gpu.why_no_hopper():
        raise LaunchError(
            f"Cannot time without a GPU: {problem}. Call time on a machine with a Hopper GPU; "
            "`hopsack doctor` checks one. lower shows the kernels without one."
        )


def _in_place(call: TimedCall, specs: Collection[str]) -> dict[str, str]:
    """The input that each output overwrites. One `Spec` may stand for arrays that are only alike."""
    spec, found = call.compiled.spec, dict[str, str]()
    copies = [launch.copies for launch in spec.launches if launch.copies]
    for source, target in sorted(call.same, key=lambda pair: (pair not in copies, pair)):
        if (source, target) in spec.in_place and target not in found and source not in found.values():
            found[target] = source
        elif source not in specs and (source, target) not in spec.in_place:
            raise LaunchError(
                f"The array for {target} is also the input {source}, which these kernels cannot overwrite, "
                "so a call would be refused too. Pass another array in out=."
            )
    return found


def _time_kernels(call: TimedCall, rehearsal: Rehearsal, only: float | None) -> tuple[KernelTiming, ...]:
    """`only` is the time of a call that is one kernel, which need not be measured again."""
    compiled, placement, found = call.compiled, place(call.schedule), []
    target = rehearsal.device.target
    cycles_a_second = target.multiprocessors * rehearsal.hertz
    for number, launch in enumerate(compiled.spec.launches):
        if number in call.shown:
            root, values = compiled.roots[number], {**call.values}
            values[RESIDENT_CLUSTERS.name] = rehearsal.resident_clusters(number)
            if compiled.is_clearing(number):
                (stage,) = (call.schedule[name] for name in arrays_used(launch))
                work = Work(0, 0, prod(size.evaluate(values) for size in stage.shape) * stage.dtype.itemsize)
            else:
                work = work_of(call.schedule[root], placement, values, cache(rehearsal.contents))
            peak = work.flops / work.cycles * cycles_a_second / 1e12 if work.flops else None
            timing = KernelTiming(
                name=launch.name,
                microseconds=rehearsal.time_kernel(number, work.bytes) if only is None else only,
                flops=work.flops,
                bytes=work.bytes,
                peak_teraflops_per_second=peak,
                peak_gigabytes_per_second=target.memory_bandwidth / 1e9,
            )
            found.append(timing)
        rehearsal.run_kernel(number)
    return tuple(found)


def _notes(schedule: Schedule, target: Target, random: Sequence[str], kept: Sequence[str]) -> tuple[str, ...]:
    notes = []
    if random:
        notes.append(f"Random numbers stood in for {_listed(random)}.")
    if kept:
        notes.append(
            f"So that each call found the same values in {_listed(kept)}, it wrote their updates to copies. "
            "The whole call's time includes any kernels that make those."
        )
    if schedule.target != target:
        notes.append(
            f"The kernels were chosen for an {schedule.target.name} with {schedule.target.multiprocessors} "
            f"multiprocessors, and not for this {target.name}."
        )
    return (*notes, *(f"The program was {x}." for x in schedule.notes if x.startswith("not tuned")))


def _listed(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
