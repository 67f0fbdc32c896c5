"""Makes a fusion of a Python function, by calling it on tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hopsack.compiler.tracing.generalise import generalise
from hopsack.ir.errors import DefinitionError
from hopsack.ir.graph.fusion import Fusion
from hopsack.ir.graph.ops.arguments import as_dtype, describe
from hopsack.ir.graph.tensor import Tensor, is_name
from hopsack.ir.launch import Spec


@dataclass(frozen=True)
class Traced:
    fusion: Fusion
    """Its inputs are the arguments that are `is_input`, in order: positional ones, then keywords.

    It has run-time sizes where it can, but is only sure to mean the function at the traced sizes.
    """
    single: bool
    """Whether the function returned one tensor, and not a tuple."""


def is_input(argument: object) -> bool:
    """Whether an argument is passed at run time. Any other is a constant of the trace."""
    return isinstance(argument, Spec | float | np.generic) and not isinstance(argument, str)


def trace(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
    """Calls `fn` with a tensor in place of each `Spec`, Python float and NumPy scalar."""
    title = getattr(fn, "__name__", "")
    fusion = Fusion(name=title) if is_name(title) else Fusion()
    given = [*args, *kwargs.values()]
    names = _usable([*_positional_names(fn, len(args)), *kwargs])
    passed = [_declare(fusion, name, argument) for name, argument in zip(names, given, strict=True)]

    result = fn(*passed[: len(args)], **dict(zip(kwargs, passed[len(args) :], strict=True)))
    outputs = list(result) if isinstance(result, tuple | list) and result else [result]
    for output in outputs:
        if not isinstance(output, Tensor):
            raise DefinitionError(
                f"A traced function must return a tensor or a tuple of tensors, but gave {describe(output)}."
            )
        fusion.output(output)
    return Traced(generalise(fusion), isinstance(result, Tensor))


def _declare(fusion: Fusion, name: str, argument: Any) -> Any:
    if not is_input(argument):
        return argument
    if isinstance(argument, Spec):
        return fusion.input(name, argument.shape, argument.dtype)
    return fusion.scalar(name, as_dtype(argument.dtype) if isinstance(argument, np.generic) else float)


def _positional_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # some built-in functions have no signature
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:count]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "arg")
    return names + [f"{rest}{at}" for at in range(count - len(names))]


def _usable(wanted: list[str]) -> list[str]:
    """Distinct names that a fusion accepts, as near to `wanted` as can be."""
    names: dict[str, None] = {}
    for at, given in enumerate(wanted):
        name = given if is_name(given) else f"arg{at}"
        while name in names:
            name += "_"
        names[name] = None
    return list(names)
