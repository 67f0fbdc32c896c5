"""What tuning measured, and the JSON files that keep it between processes. See docs/tuning.md.

As in the cache of kernels, a file that cannot be read is a miss, and one that cannot be written is
skipped. Unlike there, the compiler's source is no part of the key: measurements are slow to repeat.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from hopsack.compiler.cache import disk_cache
from hopsack.compiler.cache.archive import replacing
from hopsack.ir.errors import Error
from hopsack.scheduler.families.family import Pins

VERSION = 1
MAX_BYTES = 16 * 2**20
_FORMAT = "hopsack tuning"
OWN_FILE = re.compile(r"[0-9a-f]{64}\.json(\.[0-9a-f]+\.partial)?")


@dataclass(frozen=True)
class Trial:
    params: Pins
    microseconds: float | None
    """The time of the whole program, or None if the candidate could not be compiled or launched."""


Results: TypeAlias = Mapping[str, Sequence[Trial]]
"""By the name of a kernel, its candidates in the cost model's order. At least one of them was timed."""


def fastest(trials: Sequence[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.microseconds or math.inf)


def folder() -> Path:
    return disk_cache.folder() / "tuning"


def load(key: str, types: Mapping[str, type[Pins]]) -> Results | None:
    """`key` is JSON text, as for `store`. `types` has the type of each kernel's pins, by name."""
    path = _path(key)
    try:
        entry = json.loads(path.read_bytes())
        if (entry["format"], entry["version"], entry["key"]) != (_FORMAT, VERSION, json.loads(key)):
            return None
        results = {name: _trials(listed, types[name]) for name, listed in entry["products"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, Error):
        return None
    with suppress(OSError):
        os.utime(path)  # the oldest go first, so mark it as used
    return results


def store(key: str, results: Results) -> None:
    products = {
        name: [{"params": trial.params.pinned(), "microseconds": trial.microseconds} for trial in trials]
        for name, trials in results.items()
    }
    entry = {"format": _FORMAT, "version": VERSION, "key": json.loads(key), "products": products}
    path = _path(key)
    with suppress(OSError):
        disk_cache.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as partial:
            partial.write_text(json.dumps(entry), encoding="utf-8")
        disk_cache.trim(path.parent, OWN_FILE, MAX_BYTES)


def _path(key: str) -> Path:
    digest = hashlib.sha256(f"{VERSION} {key}".encode())
    return folder() / f"{digest.hexdigest()}.json"


def _trials(listed: Any, pins_type: type[Pins]) -> list[Trial]:
    trials = [Trial(pins_type(**trial["params"]), trial["microseconds"]) for trial in listed]
    times = [trial.microseconds for trial in trials if trial.microseconds is not None]
    if not times or not all(isinstance(time, float) and 0 < time < math.inf for time in times):
        raise ValueError("not a list of measurements")
    return trials
