"""Makes a fusion of a Python function, by calling it on tensors."""

from __future__ import annotations

import inspect
import re
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from hopsack.compiler.definition import Definition
from hopsack.compiler.tracing.generalise import Answers, generalise
from hopsack.compiler.tracing.nested_call import NestedCall
from hopsack.compiler.tracing.outline import Outline
from hopsack.compiler.tracing.results import Results
from hopsack.ir.graph.fusion import Fusion
from hopsack.ir.graph.nodes import Graph
from hopsack.ir.graph.ops.arguments import as_dtype
from hopsack.ir.graph.tensor import Tensor, is_name
from hopsack.ir.specs import Spec

_MOST_OUTLINES = 32
_MOST_FUSIONS = 8
"""How many fusions a tracer keeps for one outline. It has several only where sizes had to be fixed."""


@dataclass(frozen=True)
class Traced:
    fusion: Fusion
    """Its inputs are the arguments that are `is_input`, in order: positional ones, then keywords.

    It has run-time sizes where it can, but is only sure to mean the function at the traced sizes.
    """
    definition: Definition
    results: Results


def is_input(argument: object) -> bool:
    """Whether an argument is passed at run time. Any other is a constant of the trace."""
    return isinstance(argument, Spec | float | np.generic) and not isinstance(argument, str)


class Tracer:
    """Traces a function for each signature, since it may branch on sizes, but generalises only new traces."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        try:
            self._parameters = list(inspect.signature(fn).parameters.values())
        except ValueError:  # some built-in functions have no signature
            self._parameters = []
        self._fusions_for: Callable[[Hashable], deque[tuple[Answers, Fusion, Definition]]]
        self._fusions_for = lru_cache(_MOST_OUTLINES)(lambda key: deque(maxlen=_MOST_FUSIONS))

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
        """Calls the function with a tensor in place of each `Spec`, Python float and NumPy scalar."""
        graph, results = self._call(args, kwargs)
        fusion, definition = self._generalised(Outline(graph))
        return Traced(fusion, replace(definition, single=results.is_single, build=results.build), results)

    def _generalised(self, outline: Outline) -> tuple[Fusion, Definition]:
        known = self._fusions_for(outline.key())
        for answers, fusion, definition in tuple(known):  # another thread may add one
            if all(question.evaluate(outline.values) == answer for question, answer in answers.items()):
                return fusion, definition
        fusion, answers = generalise(outline)
        definition = Definition.of(fusion.graph())
        known.appendleft((answers, fusion, definition))
        return fusion, definition

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Graph, Results]:
        """The function's graph at fixed sizes, and the form of what it returned."""
        title = getattr(self._fn, "__name__", "")
        fusion = Fusion(name=title) if is_name(title) else Fusion()

        def declared(names: list[str], given: Iterable[Any]) -> list[Any]:
            return [_declare(fusion, name, x) for name, x in zip(_usable(names), given, strict=True)]

        outputs: list[Tensor] = []
        if args and isinstance(args[0], NestedCall):
            names = [re.sub(r"[\W_]+", "_", path).strip("_") for path in kwargs]
            passed = declared(names, kwargs.values())
            results = Results(args[0].apply(self._fn, passed), outputs, passed)
        else:
            names = [*_positional_names(self._parameters, len(args)), *kwargs]
            passed = declared(names, [*args, *kwargs.values()])
            result = self._fn(*passed[: len(args)], **dict(zip(kwargs, passed[len(args) :], strict=True)))
            results = Results(result, outputs)
        for output in outputs:
            fusion.output(output)
        return fusion.graph(), results


def trace(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
    """Traces a function once."""
    return Tracer(fn).trace(args, kwargs)


def _declare(fusion: Fusion, name: str, argument: Any) -> Any:
    if not is_input(argument):
        return argument
    if isinstance(argument, Spec):
        return fusion.input(name, argument.shape, argument.dtype)
    return fusion.scalar(name, as_dtype(argument.dtype) if isinstance(argument, np.generic) else float)


def _positional_names(parameters: Sequence[inspect.Parameter], count: int) -> list[str]:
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
