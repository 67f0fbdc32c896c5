"""What this process has compiled: kernels by their structure, linked schedules, and kernels by hand."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from hopsack.compiler.compiled import Compiled, dump_folder
from hopsack.compiler.debugging import Debug
from hopsack.runtime.bounded import BoundedCache
from hopsack.scheduler.primitives.schedule import Schedule
from hopsack.scheduler.primitives.stage import location_of

_ENTRIES = 512
"""How many kernels and schedules are kept. A schedule holds on to its kernels, even once they have left."""

kept = BoundedCache[Any](_ENTRIES)


def compiled(graph_key: str, schedule: Schedule, wide: bool, debug: Debug = False) -> Compiled:
    """The kernels of `schedule`, which must not change from now on."""
    key = f"{graph_key} {schedule.key()} {'wide' if wide else 'narrow'}"
    if debug:  # such kernels hold the user's lines, which no other key covers
        key += f" debug={debug} {[location_of(stage) for stage in schedule.stages]}"
    make: Callable[[], Compiled] = partial(Compiled, key, schedule, wide, debug, kept.get)
    if folder := dump_folder():
        from hopsack.compiler.dump import dump_scheduled  # which loads LLVM

        key, make = f"{key} in {folder}", partial(dump_scheduled, folder, schedule, wide, make)
    found: Compiled = kept.get(key, make)
    return found
