"""What a segment must satisfy to become one kernel. The schedulers rely on this, and on nothing else.

Segmentation asks `objection` about each segment that it would like to make, and the driver calls
`check_segments` on those that it made.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from hopsack.ir.errors import ScheduleError
from hopsack.ir.index import ZERO
from hopsack.scheduler.analysis.segment import Position, ReadKind, Segment, elements, is_unit
from hopsack.scheduler.families import matmul
from hopsack.scheduler.primitives.queries import body_of, fold_conditions, is_reduction
from hopsack.scheduler.primitives.stage import Stage

# These limits keep a kernel's code small.
MOST_ROOTS = 8
MOST_REDUCTIONS = 8


def objection(segment: Segment, decided: Container[Stage]) -> str | None:
    """Why `segment` cannot be one kernel, or None if it can.

    A stage is `decided` once it is known to be stored or not. The reads of other stages are not judged.
    """
    if any(map(matmul.uses_tensor_cores, segment.products)):
        of_shape = _of_tensor_cores(segment)
    else:
        of_shape = _of_roots(segment) or _of_reductions(segment) or _of_plain_product(segment)
    return _of_size(segment) or of_shape or _of_reads(segment, decided)


def check_segments(segments: Sequence[Segment]) -> None:
    """Checks each segment, and that in this order they compute each root and fold once, before any load."""
    stages = {stage for segment in segments[:1] for stage in segment.schedule.stages}
    done: set[Stage] = set()
    for segment in segments:
        own = segment.roots | segment.reductions | segment.products
        reason = objection(segment, stages)
        for stage, _ in () if reason else segment.reach():
            if stage in own and stage in done:
                reason = f"another kernel computes {stage} too"
            elif segment.loads(stage) and body_of(stage) and stage not in done:
                reason = f"it loads {stage}, which no earlier kernel stores"
        if reason:
            raise ScheduleError(
                f"auto_schedule cannot store {list(segment.roots)} in one kernel, as {reason}. This is a bug "
                "in Hopsack; a cut with compute_root may avoid it."
            )
        done.update(own)


def _of_size(segment: Segment) -> str | None:
    if len(segment.roots) > MOST_ROOTS:
        return f"it would have more than {MOST_ROOTS} results"
    if len(segment.reductions) > MOST_REDUCTIONS:
        return f"it would have more than {MOST_REDUCTIONS} reductions"
    return None


def _of_roots(segment: Segment) -> str | None:
    """The leader's loops visit each element of each root once."""
    for root, at in segment.roots.items():
        axes = segment.axes_of(root, at)
        if axes is None or set(axes) not in (set(segment.sizes), set(segment.rows)):
            return f"{root} lies along neither all of its axes nor just its rows"
        if not elements(root) and len(segment.roots) > 1:
            return f"{root} is empty, so it has no loops to share"
    return None


def _of_reductions(segment: Segment) -> str | None:
    """Every reduction has one result for each row, and sweeps the folded axes in the same order."""
    folded = segment.folded or ()
    for stage, at in segment.reductions.items():
        axes = segment.axes_of(stage, at)
        if axes is None or set(axes) != set(segment.rows):
            return f"{stage} does not have one result for each of its rows"
        lengths = [axis.extent for axis in stage.reduce_axes if not is_unit(segment.schedule, axis.extent)]
        terms = tuple(value for value in at[len(stage.axes) :] if value is not ZERO)
        if terms != folded or lengths != [segment.sizes[axis] for axis in folded]:
            return f"{stage} does not fold the whole of each of its rows"
        is_alone = len(segment.reductions) == 1 and not set(folded) & set(segment.roots[segment.leader])
        if not segment.count(folded) and not is_alone:
            return f"{stage} has no terms, so it has no sweep to share"
        if fold_conditions(stage) and not (is_alone and list(segment.roots) == [stage]):
            return f"{stage} is one part of a split sum"
    return None


def _of_plain_product(segment: Segment) -> str | None:
    """A product without tensor cores is the only fold, and the kernel's axes are its own."""
    for stage, at in segment.products.items():
        if len(segment.products) > 1 or segment.folded is not None:
            return f"{stage} cannot share its tiles with another product or a reduction"
        if not segment.is_filled_by(stage, at):
            return f"{stage} does not lie along all of its axes"
    return None


def _of_tensor_cores(segment: Segment) -> str | None:
    """The matmul scheduler says what it can take, as it does for `schedule_matmul`."""
    products = list(segment.products)
    if segment.folded is not None or not all(map(matmul.uses_tensor_cores, products)):
        return "a product on tensor cores shares its kernel only with others like it"
    if not matmul.can_share_kernel(products):
        return f"{products} cannot share the tiles of an operand"
    if not matmul.can_fuse_epilogue(products, list(segment.roots)):
        return f"its results cannot all be finished on the tiles of {products}"
    return None


def _of_reads(segment: Segment, decided: Container[Stage]) -> str | None:
    """A thread has only its own element of a root or a fold at hand, so no other may be read."""
    own = segment.reductions | segment.products | segment.roots
    pending: list[tuple[Stage, Position, ReadKind]] = [(x, at, "plain") for x, at in segment.roots.items()]
    seen = set()
    while pending:
        stage, at, kind = read = pending.pop()
        if read in seen or stage not in decided or segment.loads(stage):
            continue
        seen.add(read)
        if stage in own and (kind != "plain" or at != own[stage][: len(stage.axes)]):
            return f"it needs other elements of {stage} than the one at hand"
        if is_reduction(stage) and stage not in segment.reductions and stage not in segment.products:
            return f"it needs {stage}, which it neither folds nor loads"
        pending += segment.reads_of(stage, at, kind)
    return None
