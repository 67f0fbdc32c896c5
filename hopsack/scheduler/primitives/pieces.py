"""Finds the arrays that a concatenation is made of, so that TMA can load each where it lies."""

from __future__ import annotations

from dataclasses import dataclass

from hopsack.ir.graph.nodes import position
from hopsack.ir.index import ZERO, Index
from hopsack.ir.tile.expressions import Choose, Expr, Literal, Read
from hopsack.scheduler.primitives.definitions import Map, read_at
from hopsack.scheduler.primitives.stage import Stage, definition_of, schedule_of
from hopsack.scheduler.primitives.windows import Window, is_stored, probes, window_at


@dataclass(frozen=True, eq=False)
class Piece:
    """A run of a stage along the axis `axis`. From its end to the next piece's start, the stage is zero."""

    source: Stage
    axis: int
    start: Index
    window: Window | None
    """Where the run lies, along the stage's own axes, if `source` is a strided view of an array."""


def pieces_of(stage: Stage) -> list[Piece]:
    """The pieces of a concatenation, or of a view that leaves its joined axis whole. Others have none."""
    resolve = schedule_of(stage).facts.knowledge.resolve
    shape = tuple(map(resolve, stage.shape))
    axes = probes(shape)
    joined, at = stage, axes
    while isinstance(body := _inlined_body(joined), Read):
        assert isinstance(body.source, Stage)
        joined, at = body.source, read_at(tuple(map(resolve, body.indices)), at)
    for along, axis in ((along, axes.index(x)) for along, x in enumerate(at) if x in set(axes)):
        if resolve(joined.shape[along]) is not shape[axis] or not isinstance(body, Choose):
            continue
        found = []
        for source, start in _runs(body, along, ZERO, joined.shape[along]) or ():
            own = (*shape[:axis], resolve(source.shape[along]), *shape[axis + 1 :])
            inside = tuple(x.substitute({axes[axis].name: probes(own)[axis]}) for x in at)
            found.append(Piece(source, axis, resolve(start), window_at(source, inside, own)))
        if found:
            return found
    return []


def _inlined_body(stage: Stage) -> Expr | None:
    found = definition_of(stage)
    return found.body if isinstance(found, Map) and not is_stored(stage) else None


def _runs(value: Expr, axis: int, start: Index, end: Index) -> list[tuple[Stage, Index]] | None:
    """The whole stages that `value` reads from `start` to `end` along an axis, each with its start."""
    match value:
        case Read(source=Stage() as source, indices=indices, guards=()) if axis < len(indices):
            own = tuple(position(at) - (start if at == axis else 0) for at in range(len(indices)))
            return [(source, start)] if indices == own and start + source.shape[axis] is end else None
        case Choose(parts=(before, after), conditions=(condition,)):
            cut = condition.index + position(axis) + 1
            if position(axis).name in cut.symbols or not (first := _runs(before, axis, start, cut)):
                return None
            if isinstance(after, Literal):
                return first if repr(float(after.number)) == "0.0" else None
            return (rest := _runs(after, axis, cut, end)) and first + rest
        case _:
            return None
