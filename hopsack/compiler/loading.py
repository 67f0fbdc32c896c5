"""Runs a saved program. Nothing here schedules, lowers or assembles."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import log2
from typing import Any

from hopsack.compiler.cache import archive
from hopsack.compiler.cache.archive import Assembled
from hopsack.ir.errors import LaunchError
from hopsack.ir.launch import Scalar
from hopsack.ir.specs import Spec
from hopsack.ir.target import Target
from hopsack.runtime import gpu
from hopsack.runtime.call import Choice, Signature
from hopsack.runtime.checks import (
    bind_call,
    broken_fact,
    check_count,
    check_facts,
    check_outputs,
    number,
    overwrites_an_input,
)
from hopsack.runtime.dispatch import Dispatcher


@dataclass(frozen=True)
class _Variant:
    program: Assembled
    sizes: Mapping[str, range]
    """The sizes at which this variant may be used. Its facts must hold as well."""
    example: Mapping[str, int]
    """Of the variants that fit a call, the first with the nearest example runs."""
    keeps_apart: bool
    """Whether its kernels are not joined, for the calls whose signatures need that."""

    def distance(self, point: Mapping[str, int]) -> float:
        return sum(abs(log2((size + 1) / (self.example[name] + 1))) for name, size in point.items())


class LoadedProgram(Dispatcher):
    """A saved program, as `hs.load` returns it.

    Call it as you would the `Program`, with the run-time inputs by position and without the constants. It
    runs only on a GPU, and raises `hs.LaunchError` for sizes, strides or alignment that it was not saved for.
    """

    def __init__(self, manifest: Mapping[str, Any], programs: Sequence[Assembled]) -> None:
        super().__init__(manifest["name"], "cuda")
        self._saved = manifest, programs
        self._single = bool(manifest["single"])
        self._sizes = _ranges(manifest["sizes"])
        names = [parameter.name for parameter in programs[0].spec.inputs]
        self._shapes: dict[str, list[int | str] | None] = dict(zip(names, manifest["shapes"], strict=True))
        self._variants = [
            _Variant(
                programs[variant["program"]],
                _ranges(variant["sizes"]),
                variant["example"],
                bool(variant.get("keeps_apart")),
            )
            for variant in manifest["variants"]
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedProgram, self._saved

    def __repr__(self) -> str:
        return f"<hopsack program {self._name}, loaded>"

    def _argument_names(self, count: int, keywords: Sequence[str]) -> Sequence[str]:
        check_count(list(self._shapes), count, keywords)
        return list(self._shapes)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, stream: Any) -> Any:
        if not (problem := gpu.why_no_hopper()):
            return super()._call(args, kwargs, out, stream)
        with self._named_in_errors():
            # A call that no machine would take is refused for that, before anyone goes to find a GPU.
            arguments = self._describe(args, kwargs, out)
            keeps_apart = overwrites_an_input(arguments.inputs, arguments.out or ())
            spec = self._choose(
                replace(arguments.signature(Target()), keeps_apart=keeps_apart)
            ).executable.spec
            check_outputs(spec, arguments.inputs, arguments.out or ())
            for parameter, value in zip(spec.inputs, arguments.inputs, strict=True):
                if isinstance(parameter, Scalar):
                    number(parameter, value)
            raise LaunchError(
                f"Cannot use a GPU: {problem}. A loaded program holds only GPU code, so call it on a machine "
                "with a Hopper GPU; `hopsack doctor` checks one. The simulator needs the function or fusion "
                "that it was saved from."
            )

    def _choose(self, signature: Signature) -> Choice:
        point = self._point(signature.args)
        nearby = (v for v in self._variants if all(size in v.sizes[name] for name, size in point.items()))
        choices = []
        for variant in sorted(
            nearby, key=lambda v: (v.keeps_apart != signature.keeps_apart, v.distance(point))
        ):
            values = bind_call(variant.program.spec, signature.args, signature.out)
            choices.append(Choice(variant.program, values, self._single))
            if not broken_fact(variant.program.spec, values):
                return choices[-1]
        advice = (
            "A loaded program compiles nothing. Save it with specs that have these strides and alignment."
        )
        check_facts(choices[0].executable.spec, choices[0].values, advice)
        return choices[0]

    def _point(self, args: Sequence[object]) -> dict[str, int]:
        """The size of each `Dim` in a call. Arguments of the wrong kind are left for binding to refuse."""
        point: dict[str, int] = {}
        for (name, shape), spec in zip(self._shapes.items(), args, strict=True):
            if shape is None or not isinstance(spec, Spec) or len(shape) != len(spec.shape):
                continue
            for axis, (saved, found) in enumerate(zip(shape, spec.shape, strict=True)):
                if isinstance(saved, int):
                    fits, legal = found == saved, f"the size {saved}"
                elif saved in point:
                    fits = found == point[saved]
                    legal = f"{saved} there, which is {point[saved]} in this call"
                else:
                    sizes, point[saved] = self._sizes[saved], found
                    fits, legal = found in sizes, f"{saved} from {sizes[0]} to {sizes[-1]}"
                if not fits:
                    raise LaunchError(
                        f"Axis {axis} of {name} has size {found}; the program was saved for {legal}."
                    )
        return point


def _ranges(bounds: Mapping[str, Sequence[int]]) -> dict[str, range]:
    return {name: range(low, high + 1) for name, (low, high) in bounds.items()}


def load(path: str | os.PathLike[str], /) -> LoadedProgram:
    """Reads the program that `Program.save` wrote to `path`. It runs on a GPU only, and compiles nothing.

    Raises `hs.Error` if the file cannot be read, is damaged, or has an unknown version of the format. The
    file holds GPU code, so load only files that you trust.
    """
    path = archive.as_path(path)
    manifest, programs = archive.read(path)
    try:
        return LoadedProgram(manifest, programs)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise archive.damaged(path, error) from error
