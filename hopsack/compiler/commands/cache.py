"""Shows and clears the cache folder, which may hold other people's files too."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from hopsack.compiler.cache import disk_cache, tuning_results
from hopsack.compiler.cache.disk_cache import Entry
from hopsack.ir.errors import Error


def show() -> None:
    kernels, results = _kernels(), _results()
    print(f"Folder             {disk_cache.folder()}")
    print(f"Compiled kernels   {_amount(kernels)}; the limit is {disk_cache.MAX_BYTES // 2**20} MiB")
    print(f"Tuning results     {_amount(results)}; the limit is {tuning_results.MAX_BYTES // 2**20} MiB")


def clear(*, tuning: bool) -> None:
    kernels, results = _kernels(), _results()
    _delete("compiled kernels", kernels)
    if tuning:
        _delete("tuning results", results)
    elif results:
        print(f"Kept the tuning results: {_amount(results)}. To delete them too, add --tuning.")


def _delete(what: str, entries: Sequence[Entry]) -> None:
    failures = []
    for entry in entries:
        try:
            entry.path.unlink(missing_ok=True)  # another process may be trimming
        except OSError as error:
            failures.append(f"{entry.path}: {error.strerror}")
    if failures:
        raise Error(f"Could not delete {len(failures):,} of {len(entries):,} {what}, such as {failures[0]}.")
    print(f"Deleted the {what}: {_amount(entries)}.")


def _kernels() -> list[Entry]:
    return _entries(disk_cache.folder(), disk_cache.OWN_FILE)


def _results() -> list[Entry]:
    folder = tuning_results.folder()
    return [] if folder.is_file() else _entries(folder, tuning_results.OWN_FILE)  # a file is someone else's


def _entries(folder: Path, own: re.Pattern[str]) -> list[Entry]:
    try:
        return disk_cache.entries(folder, own)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise Error(
            f"Cannot read {folder}: {error.strerror}. Set HOPSACK_CACHE_DIR to a folder of your own."
        ) from error


def _amount(entries: Sequence[Entry]) -> str:
    count = "1 entry" if len(entries) == 1 else f"{len(entries):,} entries"
    return f"{count}, {sum(entry.size for entry in entries):,} bytes"
