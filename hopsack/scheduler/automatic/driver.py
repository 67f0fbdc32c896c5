"""Cuts a fusion into kernels and hands each to its scheduler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hopsack.ir.errors import ScheduleError
from hopsack.scheduler.analysis.segment import Segment
from hopsack.scheduler.analysis.streams import assume_exactly
from hopsack.scheduler.automatic.rules import check_segments
from hopsack.scheduler.automatic.segmentation import segments_of
from hopsack.scheduler.automatic.split_sums import normalisations, split_sum
from hopsack.scheduler.automatic.temporaries import lay_out_operand
from hopsack.scheduler.automatic.unflatten import unflatten
from hopsack.scheduler.families import matmul
from hopsack.scheduler.families.matmul import MatmulParams
from hopsack.scheduler.families.matmul.graph import live_stages
from hopsack.scheduler.families.plain_matmul import schedule_plain_matmul
from hopsack.scheduler.families.pointwise import schedule_elements
from hopsack.scheduler.families.rows import schedule_rows
from hopsack.scheduler.primitives.queries import is_input, is_reduction
from hopsack.scheduler.primitives.schedule import Schedule
from hopsack.scheduler.primitives.stage import Stage, decisions_of

_ALLOWED_BEFORE = frozenset({"compute_root", "set_layout"})


def schedule_all(s: Schedule, params: MatmulParams | Mapping[str, MatmulParams] | None) -> None:
    _check(s, params)
    unflatten(s, params if isinstance(params, Mapping) else ())
    matmul.unpack_products(s)
    # The stride along an axis of size 1 means nothing, so the size must stand in for it.
    for size in dict.fromkeys(size for stage in s.stages for size in stage.shape):
        if s.example(size) == 1:
            assume_exactly(s, size)
    stages = live_stages(s)
    normalising = normalisations(stages)
    for stage in stages:
        if is_reduction(stage) and not matmul.uses_tensor_cores(stage):
            split_sum(stage, stage in normalising)

    segments = segments_of(s)
    check_segments(segments)
    on_tensor_cores = [x for x in segments if any(map(matmul.uses_tensor_cores, x.products))]
    pinned = _pinned(on_tensor_cores, params)
    for product in (product for segment in on_tensor_cores for product in segment.products):
        for operand in product.producers:
            lay_out_operand(operand)
    for segment in segments:
        if segment in pinned:
            products, roots = _in_order(s, segment.products), _in_order(s, segment.roots)
            matmul.schedule_products(s, products, roots, pinned[segment])
        elif segment.products:
            schedule_plain_matmul(segment)
        elif segment.reductions and segment.folded and segment.count(segment.sizes):
            schedule_rows(segment)
        else:
            schedule_elements(segment)


def _in_order(s: Schedule, stages: Mapping[Stage, object]) -> list[Stage]:
    return [stage for stage in s.stages if stage in stages]


def _check(s: Schedule, params: object) -> None:
    if not isinstance(s, Schedule):
        raise ScheduleError(f"auto_schedule takes a Schedule, not {type(s).__name__}.")
    if not s.facts.values and any(is_input(stage) for stage in s.inputs):
        raise ScheduleError(
            "auto_schedule chooses by sizes and strides, so it needs examples. Pass an array or a Spec "
            "for each input to Schedule."
        )
    for stage in s.stages:
        if decisions_of(stage).applied - _ALLOWED_BEFORE or decisions_of(stage).memory in (
            "register",
            "shared",
        ):
            raise ScheduleError(
                f"{stage} is already scheduled. Before auto_schedule, use only assume, compute_root and "
                "set_layout."
            )
    given = params.values() if isinstance(params, Mapping) else [] if params is None else [params]
    if not all(isinstance(value, MatmulParams) for value in given):
        raise ScheduleError(
            f"params is {params!r}; expected None, a MatmulParams, or a dict of them by name."
        )


def _pinned(
    segments: Sequence[Segment], params: MatmulParams | Mapping[str, MatmulParams] | None
) -> dict[Segment, MatmulParams | None]:
    """The choices for each kernel on tensor cores."""
    if not isinstance(params, Mapping):
        if params and params.pinned() and not segments:
            raise ScheduleError(
                f"{params} is pinned, but no product here runs on tensor cores. They take float16, "
                'bfloat16, fp8, 8-bit integers, and float32 with precision="tf32".'
            )
        return dict.fromkeys(segments, params)
    known = {stage.name: segment for segment in segments for stage in (*segment.products, *segment.roots)}
    found: dict[Segment, MatmulParams | None] = dict.fromkeys(segments)
    for name, chosen in params.items():
        if name not in known:
            raise ScheduleError(
                f"params names {name!r}, which is neither a product on tensor cores nor a result of its "
                f"kernel. Those are: {', '.join(known) or 'none'}."
            )
        if found[known[name]] not in (None, chosen):
            raise ScheduleError(
                f"{name} shares a kernel with a stage pinned to {found[known[name]]}, so it cannot "
                f"have {chosen}."
            )
        found[known[name]] = chosen
    return found
