"""Turns each node of a fusion graph into a stage, with the graph's rules of rounding made explicit."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, TypeAlias, assert_never

from hopsack.ir.dtypes import DTYPES, DType, bool_, float32, int64, uint32, uint64
from hopsack.ir.graph import nodes as g
from hopsack.ir.graph.accuracy import approximable
from hopsack.ir.graph.nodes import position
from hopsack.ir.index import ZERO, Index
from hopsack.ir.symbols import SymbolKind
from hopsack.ir.tile.expressions import (
    Apply,
    Choose,
    Define,
    Expr,
    Given,
    IndexValue,
    Literal,
    Ranking,
    Read,
    RunningSum,
    ScalarArgument,
    apply,
    cast,
)
from hopsack.scheduler.primitives.definitions import Contraction, Input, Map, Reduction, Scan
from hopsack.scheduler.primitives.queries import body_of, is_reduction
from hopsack.scheduler.primitives.row_groups import RowGroups, first_end_past, groups_of
from hopsack.scheduler.primitives.scatters import define_scatter
from hopsack.scheduler.primitives.stage import (
    Stage,
    decisions_of,
    define,
    is_output,
    location_of,
    schedule_of,
)
from hopsack.scheduler.primitives.staging import element_of
from hopsack.scheduler.primitives.windows import is_stored

if TYPE_CHECKING:
    from hopsack.scheduler.primitives.schedule import Schedule

GATHERED_INDEX = SymbolKind.UNKNOWN.symbol()
"""In the body of a gather, the position that is read from memory."""

_TF32_DROPPED_BITS = 13
"""tf32 keeps 10 of the 23 bits of a float32's fraction."""
_Pointwise: TypeAlias = (
    g.ScalarInput | g.Fill | g.Count | g.Elementwise | g.Convert | g.View | g.Concat | g.Gather
)


def define_stages(schedule: Schedule) -> dict[g.Node, Stage]:
    graph = schedule.graph
    names, outputs = g.names(graph), set(graph.outputs)
    schedule.stage_list.reserve(names.values())
    approximate = approximable(graph)
    stages: dict[g.Node, Stage] = {}
    rounding = _Rounding()
    sorts: dict[tuple[object, ...], Stage] = {}
    for node in graph.nodes():
        is_group = isinstance(node.operation, g.GroupOfRow)
        if is_group and (same := groups_of(stages[node.operands[0]], node.shape[0])):
            stages[node] = same.group  # products with the same ends can share their tiles
            continue
        stage = Stage(schedule, names[node], node.shape, node.location, is_output=node in outputs)
        stages[node] = stage
        operands = [stages[operand] for operand in node.operands]
        # `sort` and `argsort` of one tensor share their work.
        first = (
            sorts.setdefault((node.operation, *operands), stage) if type(node.operation) is g.Sort else stage
        )
        if isinstance(node.operation, g.Scatter):
            define_scatter(stage, node, stages)
        elif first is stage:
            define_node(stage, node, operands, rounding, fast=node in approximate)
        else:
            define(stage, Map(first.dtype, element_of(first)))
        schedule.stage_list.insert(stage)
    return stages


def define_node(
    stage: Stage,
    node: g.Node,
    operands: list[Stage],
    rounding: _Rounding | None = None,
    *,
    fast: bool = False,
) -> None:
    """Gives a new stage the definition of `node`. `fast` allows the hardware's approximations."""
    match node.operation:
        case g.Input():
            define(stage, Input(node.dtype))
        case g.Reduce():
            define(stage, _reduction(stage, node, node.operation, operands[0]))
        case g.Contract():
            define(stage, _contraction(stage, node, node.operation, operands, rounding or _Rounding()))
        case g.Scan(axis) | g.Sort(axis):
            define(stage, _scan(stage, node, node.operation, operands[0]))
            decisions_of(stage).nest.sort(key=lambda loop: loop is stage.axes[axis])
        case g.GroupOfRow():
            define(stage, first_end_past(stage, operands[0]))
            schedule_of(stage).row_groups.append(RowGroups(operands[0], stage))
        case g.Scatter():
            raise AssertionError("A scatter takes two stages, which `define_scatter` makes.")
        case operation:
            body = _element(stage, node, operation, operands, fast=fast)
            body = cast(body, node.dtype) if is_output(stage) else body
            define(stage, Map(body.dtype, body))
    decisions_of(stage).nest += stage.reduce_axes


def _scan(stage: Stage, node: g.Node, operation: g.Scan | g.Sort, source: Stage) -> Scan:
    along = position(operation.axis) % operation.run if operation.run else position(operation.axis)
    body: Expr
    if isinstance(operation, g.Sort):
        body = Ranking(
            node.dtype, (_sort_key(element_of(source), operation.descending),), along, operation.count
        )
    else:
        body = RunningSum(node.dtype.computed, (cast(element_of(source), node.dtype.computed),), along)
    body = cast(body, _stored_type(stage, node))
    return Scan(body.dtype, body, operation.axis, operation.run)


def _sort_key(value: Expr, descending: bool) -> Expr:
    """An unsigned integer of the same width, which is less where `value` comes first."""
    dtype = DTYPES[f"uint{value.dtype.bits}"]
    sign, ones = Literal(dtype, 1 << dtype.bits - 1), Literal(dtype, (1 << dtype.bits) - 1)
    if value.dtype.is_float:
        bits = Apply(dtype, (value,), "bitcast")
        # A negative number lies its magnitude below the middle, so both zeros meet there.
        key = apply("where", apply("less", bits, sign), apply("add", bits, sign), apply("negative", bits))
        key = apply("where", apply("isnan", cast(value, value.dtype.computed)), ones, key)
    else:
        key = (
            apply("bitwise_xor", cast(value, dtype), sign)
            if value.dtype.kind == "int"
            else cast(value, dtype)
        )
    return apply("bitwise_invert", key) if descending else key


def _stored_type(stage: Stage, node: g.Node) -> DType:
    """The type of a reduction's result. A narrow float is rounded only where it leaves the fusion."""
    return node.dtype if is_output(stage) else node.dtype.computed


def _reduction(stage: Stage, node: g.Node, operation: g.Reduce, source: Stage) -> Reduction:
    folded = list(operation.axes)
    order = [axis for axis in range(len(source.shape)) if axis not in folded] + folded
    axes = schedule_of(stage).new_axes(stage, [source.shape[axis] for axis in folded], is_reduction=True)
    term = Read(source.dtype, source, tuple(position(order.index(axis)) for axis in range(len(order))))
    return Reduction(_stored_type(stage, node), cast(term, node.dtype.computed), operation.reducer, axes)


def _contraction(
    stage: Stage, node: g.Node, operation: g.Contract, operands: list[Stage], rounding: _Rounding
) -> Reduction:
    """Defines a matrix product.

    That of bools is a plain reduction: whether any two elements are both true.
    """
    computed, left, tf32 = node.dtype.computed, operation.left, operation.precision == "tf32"
    summed = sorted(label for label in left if label >= len(node.shape))
    sizes = [operands[0].shape[left.index(label)] for label in summed]
    axes = schedule_of(stage).new_axes(stage, sizes, is_reduction=True)
    at = [*range(len(node.shape)), *summed]
    a, b = (
        rounding.of(operand, declared.dtype, tf32)
        for operand, declared in zip(operands, node.operands, strict=True)
    )
    factors = (
        cast(Read(source.dtype, source, tuple(position(at.index(label)) for label in labels)), computed)
        for source, labels in ((a, left), (_twin(b) if a is b else b, operation.right))
    )
    if computed is bool_:
        return Reduction(bool_, apply("bitwise_and", *factors), "maximum", axes)
    return Contraction(_stored_type(stage, node), apply("multiply", *factors), "add", axes, is_tf32=tf32)


def _element(stage: Stage, node: g.Node, operation: _Pointwise, operands: list[Stage], *, fast: bool) -> Expr:
    """The body of a map. `fast` allows the hardware's approximations."""
    computed = node.dtype.computed
    match operation:
        case g.ScalarInput():
            return ScalarArgument(node.dtype, stage.name)
        case g.Fill(number):
            return Literal(computed, number)
        case g.Count(value):
            return IndexValue(int64, value)
        case g.Elementwise("bitcast"):
            return Apply(node.dtype, (cast(element_of(operands[0]), node.operands[0].dtype),), "bitcast")
        case g.Elementwise(function):
            args = (cast(element_of(operand), operand.dtype.computed) for operand in operands)
            return apply(function, *args, fast=fast)
        case g.Convert(explicit):
            return cast(element_of(operands[0]), node.dtype if explicit else computed)
        case g.View(indices):
            return Read(operands[0].dtype, operands[0], indices)
        case g.Concat(axis):
            dtype = node.dtype if all(operand.dtype is node.dtype for operand in operands) else computed
            starts = list(accumulate((operand.shape[axis] for operand in operands), initial=ZERO))
            return _concat(operands, starts, axis, dtype)
        case g.Gather(indices):
            return _gather(operands[0], indices, element_of(operands[1]))
        case _:
            assert_never(operation)


class _Rounding:
    """Makes the stages that round the operands of matrix products, each once.

    Rounding goes before any views, where the kernel that makes the operand can store the narrow type.
    """

    def __init__(self) -> None:
        self._made: dict[tuple[Stage, DType, bool], Stage] = {}

    def of(self, operand: Stage, dtype: DType, tf32: bool) -> Stage:
        """A stage that holds `operand` as a matrix product sees it.

        That is `operand`, if it needs no rounding.
        """
        if isinstance(_rounded(operand, dtype, tf32), Read):
            return operand
        views: list[tuple[Stage, Read]] = []
        while isinstance(read := body_of(operand), Read) and not (
            is_reduction(operand) or is_stored(operand)
        ):
            assert isinstance(read.source, Stage)
            views.append((operand, read))
            operand = read.source
        result = self._stage(operand, _rounded(operand, dtype, tf32), tf32)
        for view, read in reversed(views):
            result = self._stage(view, Read(dtype, result, read.indices), tf32)
        return result

    def _stage(self, original: Stage, body: Expr, tf32: bool) -> Stage:
        key = original, body.dtype, tf32
        if key not in self._made:
            self._made[key] = _derived(original, "rounded", body)
        return self._made[key]


def _twin(operand: Stage) -> Stage:
    """A second name for the operand of `x @ x`, so that each side can have a cache of its own."""
    return _derived(operand, "again", element_of(operand))


def _derived(original: Stage, suffix: str, body: Expr) -> Stage:
    schedule = schedule_of(original)
    name = schedule.stage_list.new_name(None, f"{original}_{suffix}")
    stage = define(Stage(schedule, name, original.shape, location_of(original)), Map(body.dtype, body))
    schedule.stage_list.insert(stage)
    return stage


def _rounded(operand: Stage, dtype: DType, tf32: bool) -> Expr:
    value = cast(element_of(operand), dtype)
    if not tf32 or dtype is not float32:
        return value
    bits = Apply(uint32, (value,), "bitcast")
    half, kept = Literal(uint32, 1 << _TF32_DROPPED_BITS - 1), Literal(uint32, 2**32 - 2**_TF32_DROPPED_BITS)
    short = Apply(float32, (apply("bitwise_and", apply("add", bits, half), kept),), "bitcast")
    return apply("where", apply("isnan", value), Literal(float32, float("nan")), short)


def _concat(parts: Sequence[Stage], starts: Sequence[Index], axis: int, dtype: DType) -> Expr:
    if len(parts) == 1:
        indices = tuple(position(at) - (starts[0] if at == axis else 0) for at in range(len(parts[0].shape)))
        return cast(Read(parts[0].dtype, parts[0], indices), dtype)
    half = len(parts) // 2
    halves = (
        _concat(parts[:half], starts[:half], axis, dtype),
        _concat(parts[half:], starts[half:], axis, dtype),
    )
    return Choose(dtype, halves, (position(axis) < starts[half],))


def _gather(source: Stage, indices: Sequence[Index | None], wanted: Expr) -> Expr:
    """The body of a gather. `Lifter` in integers.py takes this form apart again."""
    length = source.shape[[index is None for index in indices].index(True)]
    size, zero = IndexValue(int64, length), Literal(int64, 0)
    at = cast(wanted, int64)
    if wanted.dtype.kind == "int":
        at = apply("where", apply("less", at, zero), apply("add", at, size), at)
    found = apply("less", cast(at, uint64), cast(size, uint64))
    define = Define(int64, (apply("where", found, at, zero),), GATHERED_INDEX)
    read = Read(
        source.dtype, source, tuple(define.symbol if i is None else i for i in indices), (length >= 1,)
    )
    missing = Literal(source.dtype, float("nan") if source.dtype.is_float else 0)
    return apply("where", found, Given(source.dtype, (define, read)), missing)
