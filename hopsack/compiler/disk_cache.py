"""Keeps assembled programs between processes, one file each.

The cache only ever saves time: an entry that cannot be read is a miss, and one that cannot be
written is skipped. Files appear whole or not at all, so processes share the folder without locks.
"""

from __future__ import annotations

import hashlib
import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from hopsack.codegen.assemble import tool_versions
from hopsack.compiler import archive
from hopsack.compiler.archive import Assembled
from hopsack.ir.errors import Error

MAX_BYTES = 256 * 2**20
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.hopsack(\.[0-9a-f]+\.partial)?")


def folder() -> Path:
    if chosen := os.environ.get("HOPSACK_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "hopsack")


def load(key: str) -> Assembled | None:
    path = _path(key)
    try:
        manifest, programs = archive.read(path)
    except Error:
        return None
    if manifest.get("key") != path.stem or len(programs) != 1:
        return None
    with suppress(OSError):
        os.utime(path)  # the oldest go first, so mark it as used
    return programs[0]


def store(key: str, program: Assembled) -> None:
    path = _path(key)
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        archive.write(path, {"key": path.stem}, [program])
        _trim(path.parent)


def _path(key: str) -> Path:
    digest = hashlib.sha256(f"{key}\n{_source_digest()}\n{tool_versions()}".encode())
    return folder() / f"{digest.hexdigest()}.hopsack"


@cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _trim(where: Path) -> None:
    """Deletes the entries used least recently, down to `MAX_BYTES`. Other files are not ours to touch."""
    entries = []
    with os.scandir(where) as listing:
        for entry in listing:
            if _OWN_FILE.fullmatch(entry.name):
                with suppress(OSError):  # another process may be trimming too
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        kept += size
        if kept > MAX_BYTES:
            with suppress(OSError):
                os.unlink(path)
