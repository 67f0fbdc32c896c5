"""Tells the logger `hopsack.compile` why a program was scheduled, and what was compiled for it."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

from hopsack.compiler.compiled import Compiled, assemble_all
from hopsack.compiler.decision_tree import Departure
from hopsack.compiler.unit import Unit
from hopsack.ir.graph.nodes import Graph, sizes
from hopsack.ir.index import Condition
from hopsack.ir.specs import Spec
from hopsack.runtime.call import Signature
from hopsack.scheduler.primitives.region import exactly, is_not_negative, is_zero

_logger = logging.getLogger("hopsack.compile")
_MOST_ARGUMENTS = 8
"""How many of a call's arguments one line shows."""
_MOST_FIELDS = 3
"""How many of the fields in which two answers differ one line shows."""


@contextmanager
def scheduling(name: str, signature: Signature, why: str) -> Iterator[None]:
    """Logs the scheduling and lowering that the body does, unless it fails."""
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    shown = [*map(_argument, signature.args), *(f"{k}={_argument(x)}" for k, x in signature.kwargs.items())]
    if len(shown) > _MOST_ARGUMENTS:
        shown[_MOST_ARGUMENTS:] = ["..."]
    _logger.info("Scheduled %s(%s) in %.3f s, because %s.", name, ", ".join(shown), seconds, why)


def assemble(name: str, programs: Iterable[Compiled]) -> None:
    """Does what `assemble_all` does, and logs how many kernels were new."""
    start, needed, new = time.perf_counter(), set[Unit](), set[Unit]()

    def counted(program: Compiled) -> Compiled:
        needed.update(program.units)
        new.update(unit for unit in program.units if not unit.assembled)
        return program

    assemble_all(map(counted, programs))
    if new:
        kernels, seconds = f"{len(new)} new kernel{'s' * (len(new) > 1)}", time.perf_counter() - start
        _logger.info(
            "Compiled %s for %s in %.3f s, of %d that it needs.", kernels, name, seconds, len(needed)
        )


def departure(graph: Graph, values: Mapping[str, int], found: Departure) -> str:
    """A clause that says which sizes of a call left the region of the nearest variant, and how."""
    observation, example = found.observation, found.nearest.example
    symbols = sorted({name for size in observation.sizes for name in size.symbols})
    changed = [name for name in symbols if values[name] != example[name]]
    axes, invented = dict[str, str](), dict[str, str]()
    for name, (node, axis) in sizes(graph).items():
        if name.rstrip("_") == f"{node.name}_{axis}":  # as tracing names a size
            invented[name] = f"{node.name}.shape[{axis}]"
        else:
            axes[name] = f" (axis {axis} of {node.name})"
    now = " and ".join(f"{name} = {values[name]}{axes.get(name, '')}" for name in changed)
    then = " and ".join(f"{name} = {example[name]}" for name in changed)
    question, size = observation.question, observation.sizes[0]
    if question is exactly:
        region = f"which serves only {size} = {observation.answer}"
    elif question in (is_zero, is_not_negative):
        condition = Condition("==" if question is is_zero else ">=", size)
        region = f"in which {condition} is {str(observation.answer).lower()}"
    else:
        title = getattr(question, "__name__", type(question).__name__)
        words = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", title).strip().lower()
        there, here = _contrast(observation.answer, found.answer)
        region = f'in which "{words}" gives {there}; here it gives {here}'
    clause = f"{now} left the region of the variant for {then}, {region}"
    return re.sub(r"\w+", lambda word: invented.get(word[0], word[0]), clause)


def _contrast(one: Any, other: Any) -> tuple[str, str]:
    """Two answers as text. Of two records, only the first few fields that differ."""
    if not (is_dataclass(one) and type(one) is type(other)):
        return str(one), str(other)
    names = [field.name for field in fields(one) if getattr(one, field.name) != getattr(other, field.name)]
    there, here = (", ".join(f"{n}={getattr(x, n)!r}" for n in names[:_MOST_FIELDS]) for x in (one, other))
    return there, here


def _argument(value: object) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, Spec) else repr(value)
