"""Finds NVIDIA's tools, and turns PTX into a cubin with ptxas.

The driver's own compiler and nvJitLink are no substitute: they may drop `setmaxnreg`.
"""

from __future__ import annotations

import re
import struct
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from hopsack.ir.errors import Error

ARCHITECTURE = "sm_90a"
_INSTALL = "Install the packages cuda-pathfinder and nvidia-cuda-nvcc, or run with device='sim'."
_MAKE_ROOM = "Make room there, or set TMPDIR to a folder that has room and can be written to."
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")
"""In an ELF header: where the tables of segments and sections start, and each one's entry size and count."""
_END_OF_PIECE = "fence.proxy.async.shared::cta;"
_KEEPS_ORDER = "pmevent 0;"
"""This only ticks a profiler's counter, but unlike a fence it keeps ptxas from moving arithmetic."""


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    registers: int
    """Of each thread, at launch."""
    spill_bytes: int
    """Stored and loaded, for want of registers."""
    messages: tuple[str, ...]
    """What ptxas gave up on while still succeeding (C75xx), such as a serialised wgmma."""


def assemble(ptx: str) -> Binary:
    binary = _assemble(ptx)
    # Left to choose how many blocks should fit, ptxas may spill a little to fit one more.
    if binary.spill_bytes and ".minnctapersm" not in ptx:
        return _assemble(ptx, "--minnctapersm=1")
    # It may also move the arithmetic of all the pieces of an epilogue ahead of the first one's store.
    if binary.spill_bytes and _END_OF_PIECE in ptx:
        in_order = _assemble(ptx.replace(_END_OF_PIECE, f"{_KEEPS_ORDER} {_END_OF_PIECE}"))
        return in_order if in_order.spill_bytes < binary.spill_bytes else binary
    return binary


def _assemble(ptx: str, *options: str) -> Binary:
    command = [str(ptxas_path()), f"--gpu-name={ARCHITECTURE}", "--verbose", *options]
    if re.search(r"^\s*\.loc\s", ptx, re.MULTILINE):
        command.append("--generate-line-info")
    try:
        with tempfile.TemporaryDirectory(prefix="hopsack-") as folder:
            Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
            # Relative names, so that the temporary folder's does not reach the cubin.
            done = _run([*command, "kernel.ptx", "--output-file=kernel.cubin"], folder)
            if done.returncode:
                raise Error(f"ptxas refused the kernel (status {done.returncode}):\n{done.stdout.strip()}")
            cubin = Path(folder, "kernel.cubin").read_bytes()
    except OSError as error:
        raise Error(f"Cannot use the temporary folder for ptxas: {error.strerror}. {_MAKE_ROOM}") from error
    if not _is_whole(cubin):
        raise Error(f"ptxas could write only {len(cubin):,} bytes to the temporary folder. {_MAKE_ROOM}")
    registers = max(map(int, re.findall(r"Used (\d+) registers", done.stdout)), default=0)
    spill_bytes = sum(map(int, re.findall(r"(\d+) bytes spill", done.stdout)))
    return Binary(cubin, registers, spill_bytes, tuple(re.findall(r"\(C75\d\d\).*", done.stdout)))


def _is_whole(cubin: bytes) -> bool:
    """On a full disk ptxas stops writing and still reports success. A cubin ends with two ELF tables."""
    if len(cubin) < _ELF_TABLES.size:
        return False
    header: tuple[int, ...] = _ELF_TABLES.unpack_from(cubin)
    segments_at, sections_at, segment_bytes, segments, section_bytes, sections = header
    return len(cubin) >= max(segments_at + segments * segment_bytes, sections_at + sections * section_bytes)


def tool_paths() -> dict[str, str | None]:
    """Where NVIDIA's tools are. The search takes tens of milliseconds."""
    paths: dict[str, str | None] = {}
    for name, find in (("ptxas", ptxas_path), ("libdevice", libdevice_path)):
        try:
            paths[name] = str(find())
        except Error:
            paths[name] = None
    return paths


def tool_versions(paths: Mapping[str, str | None] | None = None) -> str:
    """Text that changes whenever a tool that shapes the cubin does. Loads and runs none of them.

    `paths` is what `tool_paths` once gave, and saves the search.
    """
    llvmlite = find_spec("llvmlite")
    installed = Path(llvmlite.origin).stat().st_mtime_ns if llvmlite and llvmlite.origin else None
    versions = [f"llvmlite written {installed}"]
    for name, path in (paths or tool_paths()).items():
        if path and Path(path).is_file():
            status = Path(path).stat()
            versions.append(f"{name} of {status.st_size} bytes, written {status.st_mtime_ns}")
        else:
            versions.append(f"no {name}")
    return "; ".join(versions)


@cache
def ptxas_path() -> Path:
    try:
        from cuda.pathfinder import find_nvidia_binary_utility

        path = find_nvidia_binary_utility("ptxas")
    except ImportError:
        path = None
    except OSError as error:
        raise Error(f"Cannot look for NVIDIA's ptxas: {error}.") from error
    if path is None:
        raise Error(f"Assembling a kernel needs NVIDIA's ptxas, which was not found. {_INSTALL}")
    return Path(path).absolute()


@cache
def libdevice_path() -> Path:
    try:
        from cuda.pathfinder import find_bitcode_lib

        return Path(find_bitcode_lib("device"))
    except (ImportError, RuntimeError) as error:
        raise Error(
            f"This kernel's maths needs NVIDIA's libdevice, which was not found. {_INSTALL}"
        ) from error
    except OSError as error:
        raise Error(f"Cannot look for NVIDIA's libdevice: {error}.") from error


def _run(command: list[str], folder: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise Error(f"Could not run {command[0]}: {error.strerror}. {_INSTALL}") from error
