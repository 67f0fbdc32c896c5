"""Describes a lowered program to the launcher: its arrays, and all that must be true of them.

    y = x * 2, loaded four at a time     =>     x.address % 16 == 0; N <= 2**30; y may overwrite x

Runs once, after the last kernel, since any of them may add a fact or read an input again.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from hopsack.codegen.nest.ownership import can_overwrite
from hopsack.codegen.nest.tree import Tree
from hopsack.codegen.requirements import Requirements
from hopsack.ir.index import Condition, maximum, product, symbols_in, total, undecided
from hopsack.ir.kernel.statements import Kernel
from hopsack.ir.launch import Array, Fact, ProgramSpec, Scalar, stride_symbol
from hopsack.ir.target import RESIDENT_CLUSTERS
from hopsack.ir.tile import statements as t
from hopsack.ir.tile.expressions import reads
from hopsack.ir.tile.layouts import Layout
from hopsack.scheduler.primitives.queries import body_of, is_input
from hopsack.scheduler.primitives.schedule import Schedule
from hopsack.scheduler.primitives.stage import Stage, decisions_of, is_output
from hopsack.scheduler.primitives.windows import is_passed, strides_of

_NARROW_COUNT = 2**30
"""A loop this long can still be rounded up to any tile size within 32 bits."""


def narrow_conditions(schedule: Schedule) -> tuple[Condition, ...]:
    """When every position and every offset fits 32 bits."""
    counts = {product(stage.shape): None for stage in schedule.stages}
    counts |= {axis.extent.substitute({RESIDENT_CLUSTERS.name: 1}): None for axis in schedule.all_axes}
    conditions = [count <= _NARROW_COUNT for count in counts]
    for stage in schedule.stages:
        if is_passed(stage):
            strides = [stride_symbol(stage.name, axis) for axis in range(len(stage.shape))]
        elif decisions_of(stage).storage.padding or decisions_of(stage).storage.align > 1:
            strides = list(map(schedule.facts.knowledge.restore, strides_of(stage)))
        else:
            continue
        reach = total(
            (size - 1) * maximum(step, -step) for size, step in zip(stage.shape, strides, strict=True)
        )
        conditions.append(reach < 2**31)
    return undecided(conditions)


def describe(
    schedule: Schedule,
    trees: Sequence[Tree],
    tiled: Sequence[t.TileKernel],
    kernels: Sequence[Kernel],
    requirements: Requirements,
    wide: bool,
) -> ProgramSpec:
    def array(stage: Stage) -> Array:
        strides = None if is_passed(stage) else tuple(map(requirements.restore, strides_of(stage)))
        return Array(stage.name, stage.dtype, stage.shape, strides)

    narrow = (
        () if wide else tuple(Fact(condition, "32-bit indices") for condition in narrow_conditions(schedule))
    )
    return ProgramSpec(
        tuple(
            Scalar(stage.name, stage.dtype) if body_of(stage) else array(stage) for stage in schedule.inputs
        ),
        tuple(map(array, schedule.outputs)),
        tuple(kernel.launch for kernel in kernels),
        tuple(array(stage) for tree in trees for stage in tree.nests[0].stages if not is_output(stage)),
        tuple(dict.fromkeys((*schedule.graph.requirements, *requirements.listed(), *narrow))),
        frozenset(_in_place(schedule, trees, tiled)),
    )


def _in_place(
    schedule: Schedule, trees: Sequence[Tree], tiled: Sequence[t.TileKernel]
) -> list[tuple[str, str]]:
    """An output may overwrite an input that no later kernel reads, if its own kernel allows."""
    last_read = {
        read.source: at
        for at, tree in enumerate(trees)
        for read in reads(body for nest in tree.nests for body in nest.bodies.values())
    }
    return [
        (source.name, output.name)
        for at, tree in enumerate(trees)
        for output in tree.nest_of
        if is_output(output)
        for source in schedule.inputs
        if is_input(source) and source.dtype is output.dtype and len(source.shape) == len(output.shape)
        if last_read.get(source, 0) <= at and can_overwrite(tree, source, output)
        if not _has_replicas(tiled[at], source) and not _may_overtake(tiled[at], source, output)
    ]


def _may_overtake(kernel: t.TileKernel, source: Stage, output: Stage) -> bool:
    """Whether a TMA store of `output` can be issued while threads still load `source`.

    It cannot if a proxy fence and then a barrier stand between, as when it stores what they computed.
    """
    missing: list[type[t.Statement]] = []
    for s in t.walk(kernel.roles[0].body):
        if isinstance(s, t.Map | t.Reduce) and any(b.name == source.name for b in t.buffers_read([s])):
            missing = [t.ProxyFence, t.Sync]
        elif missing and isinstance(s, missing[0]):
            del missing[0]
        elif missing and isinstance(s, t.Transfer) and s.writes[0].buffer.name == output.name:
            return True
    return False


def _has_replicas(kernel: t.TileKernel, source: Stage) -> bool:
    """Whether several threads or blocks load one element of `source`, and so race with its store."""
    consumer = kernel.roles[0]
    by_every_way = t.without(consumer.body, lambda s: isinstance(s, t.Turn)) if consumer.ways > 1 else ()
    if any(buffer.name == source.name for buffer in t.buffers_read(by_every_way)):
        return True
    for statement in t.computes(kernel.body):
        layout = kernel.layouts.get(statement.tile, Layout((), {}))
        written = {type(write.buffer) for write in statement.writes}
        for read in statement.reads:
            if isinstance(read.source, t.Global) and read.source.name == source.name:
                used = symbols_in(value.substitute(layout.axes) for value in read.indices)
                digits = {digit for digit in (*statement.tile.digits, *layout.digits) if digit.name in used}
                threads, ranks = (prod(d.extent for d in digits if d.unit == u) for u in ("thread", "rank"))
                # Replicas load only what they keep: each thread its registers, each block its tiles.
                if t.Registers in written and (threads < statement.tile.threads or layout.primary):
                    return True
                if written != {t.Global} and ranks < kernel.cluster:
                    return True
    return False
