"""Schedules a kernel in which each thread computes its own elements from start to end.

for block, thread:                  all axes fused, in the order of the result's strides
  for step (unrolled), element (a vector):
    y[((block * steps + step) * threads + thread) * width + element] = ...
"""

from __future__ import annotations

from collections.abc import Sequence

from hopsack.ir.target import VECTOR_BYTES
from hopsack.scheduler.analysis.powers import power_below
from hopsack.scheduler.analysis.segment import Segment, loops_along, pair_roots
from hopsack.scheduler.analysis.streams import major, streams_of, vector_width
from hopsack.scheduler.families.transpose import schedule_transpose
from hopsack.scheduler.primitives.schedule import Schedule
from hopsack.scheduler.primitives.stage import Stage

THREADS = 256
BYTES_IN_FLIGHT = 64
"""What a thread should load before it waits: enough, at half occupancy, to cover the memory's latency."""
MOST_STEPS = 8
MOST_OPERATIONS = 1024
"""Unrolling stops once a thread has about this many, since they hide latency by themselves."""
WAVES = 4
"""Threads take one step each until every multiprocessor has this many blocks."""


def schedule_pointwise(s: Schedule, roots: Sequence[Stage]) -> None:
    """One kernel for `roots`, which have one shape. Each thread runs any unplaced reduction by itself."""
    schedule_elements(Segment.around([s[root] for root in roots]))


def schedule_elements(segment: Segment) -> None:
    s, leader = segment.schedule, pair_roots(segment)
    at = segment.roots[leader]
    streams = streams_of(segment)
    axes = streams[0].order(axis for axis in segment.sizes if axis in at)
    if not axes:
        s.notes.append(f"{leader} is a single element, so one thread computes it.")
        return
    if schedule_transpose(segment, streams, axes):
        return
    width, count = vector_width(segment, streams, [axes]), segment.count(axes)

    loaded = [stream for stream in major(segment, streams) if stream.array not in segment.roots]
    step_bytes = sum(stream.array.dtype.itemsize for stream in loaded) * width or VECTOR_BYTES
    operations = sum(1 for _ in segment.reach()) * width
    blocks = count // (THREADS * width * WAVES * s.target.multiprocessors)
    steps = power_below(min(BYTES_IN_FLIGHT // step_bytes, MOST_OPERATIONS // operations, blocks, MOST_STEPS))

    vectors, element = leader.split(leader.fuse(*loops_along(leader, at, axes)), width)
    rest, thread = leader.split(vectors, THREADS)
    block, step = leader.split(rest, steps)
    units = [loop for loop in leader.loops if loop not in (block, thread, step, element)]
    leader.reorder(*units, block, thread, step, element)
    leader.bind(block, "block").bind(thread, "thread").unroll(step).vectorize(element)
    s.notes.append(
        f"{leader} is pointwise: each of {THREADS} threads takes {steps} x {width} elements, in the order "
        "of its strides, and as many in a row as its alignment allows."
    )
