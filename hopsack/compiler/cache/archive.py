"""The file format of saved programs and of the disk cache: a zip of a JSON manifest, PTX and cubins.

`docs/running.md` describes it. Reading runs nothing, and zip's checksums reveal damage.
"""

from __future__ import annotations

import json
import os
import secrets
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NoReturn

from hopsack.codegen.assemble import Binary
from hopsack.ir.dtypes import DTYPES, DType
from hopsack.ir.errors import Error, LaunchError
from hopsack.ir.index import Condition, Index, from_data, to_data
from hopsack.ir.launch import Array, Computed, Fact, Launch, Message, Pointer, ProgramSpec, Scalar, TensorMap

VERSION = 1
_FORMAT = "hopsack"
_MANIFEST = "manifest.json"
_RECORDS = (Array, Computed, Condition, Fact, Launch, Message, Pointer, ProgramSpec, Scalar, TensorMap)
_RECORD_NAMED = {record.__name__: record for record in _RECORDS}


@dataclass(frozen=True)
class Assembled:
    """A program as a GPU needs it, with the PTX and the binary of each launch."""

    spec: ProgramSpec
    ptx: tuple[str, ...]
    binaries: tuple[Binary, ...]

    def cubins(self) -> list[bytes]:
        return [binary.cubin for binary in self.binaries]

    def module(self) -> NoReturn:
        raise LaunchError("A saved program holds no kernel IR, so it cannot run in the simulator.")


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"The path is a {type(path).__name__}; expected a str or a pathlib.Path.")
    return Path(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a name to write to. If all goes well that file then takes the place of `path`, in one step."""
    partial = path.parent / f"{path.name}.{secrets.token_hex(8)}.partial"
    try:
        yield partial
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, about: Mapping[str, object], programs: Sequence[Assembled]) -> None:
    """Replaces the file at `path` in one step, or raises `OSError` and leaves it as it was."""
    members: dict[str, str | bytes] = {}
    listed = []
    for number, program in enumerate(programs):
        kernels = []
        for at, (ptx, binary) in enumerate(zip(program.ptx, program.binaries, strict=True)):
            stem = f"{number}/{at}"
            members |= {f"{stem}.ptx": ptx, f"{stem}.cubin": binary.cubin}
            report = {
                "registers": binary.registers,
                "spill_bytes": binary.spill_bytes,
                "messages": binary.messages,
            }
            kernels.append({"ptx": f"{stem}.ptx", "cubin": f"{stem}.cubin", **report})
        listed.append({"spec": _encode(program.spec), "kernels": kernels})
    manifest = json.dumps({"format": _FORMAT, "version": VERSION, **about, "programs": listed})
    with replacing(path) as partial, zipfile.ZipFile(partial, "x") as file:
        for name, content in {_MANIFEST: manifest, **members}.items():
            # A ZipInfo of our own has a fixed date, so equal programs make equal files.
            file.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


def read(path: Path) -> tuple[dict[str, Any], list[Assembled]]:
    """The manifest and the programs in a file."""
    try:
        stream = path.open("rb")
    except (OSError, ValueError) as error:
        raise Error(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    try:
        with stream, zipfile.ZipFile(stream) as file:
            manifest = json.loads(file.read(_MANIFEST))
            if manifest["format"] != _FORMAT:
                raise ValueError(f"its format is {manifest['format']!r}")
            if manifest["version"] == VERSION:
                return manifest, [_read_program(file, program) for program in manifest["programs"]]
    except Exception as error:  # damage can surface in zipfile, zlib, json or our own decoding, as anything
        raise damaged(path, error) from error
    raise Error(
        f"{path} has format version {manifest['version']}; this Hopsack reads version {VERSION}. "
        "Load it with the Hopsack that saved it, or save it again."
    )


def damaged(path: Path, cause: Exception) -> Error:
    return Error(f"{path} is damaged, or is not a saved Hopsack program ({type(cause).__name__}: {cause}).")


def _read_program(file: zipfile.ZipFile, program: Mapping[str, Any]) -> Assembled:
    spec, kernels = _decode(program["spec"]), program["kernels"]
    if len(kernels) != len(spec.launches):
        raise ValueError(f"it has {len(kernels)} kernels for {len(spec.launches)} launches")
    binaries = (
        Binary(file.read(k["cubin"]), k["registers"], k["spill_bytes"], tuple(k["messages"])) for k in kernels
    )
    return Assembled(spec, tuple(file.read(kernel["ptx"]).decode() for kernel in kernels), tuple(binaries))


def _encode(value: object) -> object:
    if isinstance(value, _RECORDS):
        return {"type": type(value).__name__} | {
            f.name: _encode(getattr(value, f.name)) for f in fields(value)
        }
    match value:
        case Index():
            return {"type": "Index", "terms": to_data(value)}
        case DType(name):
            return {"type": "DType", "name": name}
        case frozenset():
            return {"type": "Set", "items": _encode(tuple(sorted(value)))}
        case tuple():
            return [_encode(item) for item in value]
        case _:
            return value


def _decode(data: Any) -> Any:
    match data:
        case {"type": "Index", "terms": terms}:
            return from_data(terms)
        case {"type": "DType", "name": name}:
            return DTYPES[name]
        case {"type": "Set", "items": items}:
            return frozenset(_decode(items))
        case {"type": name, **rest}:
            return _RECORD_NAMED[name](**{str(field): _decode(value) for field, value in rest.items()})
        case list():
            return tuple(map(_decode, data))
        case _:
            return data
