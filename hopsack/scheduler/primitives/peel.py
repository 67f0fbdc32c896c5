"""The `peel` primitive, which starts each row early enough for its vectors to be aligned.

    row 0   |0 1 2 3|4 5 6 7|8 . . .|        rows of 9 elements, in vectors of 4
    row 1   |. 0 1 2|3 4 5 6|7 8 . .|        the head of a row is the number of dots before it

Any head gives the same result, so nothing is checked about the array. Lowering proves alignment for itself.
"""

from __future__ import annotations

from collections.abc import Sequence

from hopsack.ir.errors import ScheduleError
from hopsack.ir.graph.nodes import position
from hopsack.ir.index import ONE, ZERO, Index, index, total
from hopsack.ir.target import VECTOR_BYTES
from hopsack.scheduler.primitives.arguments import check_count
from hopsack.scheduler.primitives.axes import Axis, Peel, Reverse, Split, peel_in
from hopsack.scheduler.primitives.queries import is_scan
from hopsack.scheduler.primitives.stage import Stage, decisions_of, schedule_of


def peel(stage: Stage, axis: Axis, vector: int, strides: Sequence[int | Index], offset: int | Index) -> Axis:
    s, decisions, axes = schedule_of(stage), decisions_of(stage), stage.axes + stage.reduce_axes
    check_count(vector, "The vector of peel", VECTOR_BYTES)
    if peel_in(decisions.relations):
        raise ScheduleError(f"{stage} is already peeled.")
    if is_scan(stage):
        raise ScheduleError(
            f"{stage} is a scan or a sort, so it cannot be peeled. Peel a stage that reads it."
        )
    lineage, legal = _lineage(stage, axis), stage.reduce_axes or stage.axes
    if lineage[-1] not in legal:
        raise ScheduleError(f"peel takes one of {list(legal)}, or the inner loop of its split; not {axis}.")
    if any(isinstance(step, Reverse) and step.every_other in lineage for step in decisions.relations):
        raise ScheduleError(f"{axis} decides which way another loop of {stage} runs, so it cannot be peeled.")
    if not isinstance(strides, list | tuple) or len(strides) != len(axes):
        raise ScheduleError(f"strides must list a size for each of {list(axes)}, not {strides!r}.")
    start, *steps = (_size(stage, value) for value in (offset, *strides))
    along = axes.index(lineage[-1])
    if steps[along] is not ONE:
        raise ScheduleError(f"Vectors lie along {axes[along]}, so its stride must be 1, not {steps[along]}.")

    steps[along] = ZERO
    head = (start + total(position(at) * step for at, step in enumerate(steps))) % vector
    longest = s.facts.knowledge.resolve(head).hi
    peeled = s.new_axis(stage, f"{axis.name}p", axis.extent + longest, axis.is_reduction)
    decisions.relations.append(Peel(axis, peeled, head, longest))
    decisions.nest[decisions.nest.index(axis)] = peeled
    return peeled


def _lineage(stage: Stage, axis: Axis) -> list[Axis]:
    """A loop, and then each axis of whose split the one before is the inner part."""
    found = [axis]
    for step in reversed(decisions_of(stage).relations):
        if isinstance(step, Split) and step.inner is found[-1]:
            found.append(step.parent)
    return found


def _size(stage: Stage, value: object) -> Index:
    if isinstance(value, bool) or not isinstance(value, int | Index):
        raise ScheduleError(f"The strides and the offset of peel are sizes, and {value!r} is none.")
    schedule_of(stage).check_symbols(index(value))
    return index(value)
