"""The kernels that this process has compiled, which all programs with the same graph and schedule share."""

from __future__ import annotations

from functools import partial

from hopsack.compiler.compiled import Compiled, dump_folder
from hopsack.compiler.debugging import Debug
from hopsack.runtime.bounded import BoundedCache
from hopsack.scheduler.primitives.schedule import Schedule
from hopsack.scheduler.primitives.stage import location_of

_SCHEDULES = 256
"""How many schedules keep their kernels in memory."""

kept = BoundedCache[Compiled](_SCHEDULES)


def compiled(graph_key: str, schedule: Schedule, wide: bool, debug: Debug = False) -> Compiled:
    """The kernels of `schedule`, which must not change from now on."""
    key = f"{graph_key} {schedule.key()} {'wide' if wide else 'narrow'}"
    if debug:  # such kernels hold the user's lines, which no other key covers
        key += f" debug={debug} {[location_of(stage) for stage in schedule.stages]}"
    make = partial(Compiled, key, schedule, wide, debug)
    if folder := dump_folder():
        from hopsack.compiler.dump import dump_scheduled  # which loads LLVM

        return kept.get((key, folder), lambda: dump_scheduled(folder, schedule, wide, make))
    return kept.get(key, make)
