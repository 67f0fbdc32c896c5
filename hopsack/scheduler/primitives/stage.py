"""A stage: one operation of the fusion, with the loop nest and the place that the schedule gives it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

from hopsack.ir.dtypes import DType
from hopsack.ir.errors import Location, ScheduleError, caller
from hopsack.ir.index import Condition, Index, index
from hopsack.ir.instructions import Instruction
from hopsack.ir.target import RESIDENT_CLUSTERS, SWIZZLES
from hopsack.ir.tile.expressions import Expr, reads
from hopsack.ir.tile.layouts import Storage
from hopsack.scheduler.primitives.arguments import check_count, check_distinct, check_list
from hopsack.scheduler.primitives.axes import Axis, Fuse, Relation, Split, split_extents
from hopsack.scheduler.primitives.pairing import pair_axes
from hopsack.scheduler.primitives.trace import primitive

if TYPE_CHECKING:
    from hopsack.scheduler.primitives.schedule import Schedule, StageLike

Memory: TypeAlias = Literal["register", "shared", "global"]
Unit: TypeAlias = Literal["block", "cluster_rank", "warpgroup", "warp", "lane", "thread"]
MAX_FACTOR = 2**30


@dataclass(frozen=True)
class At:
    """Inside loop `axis` of `stage`."""

    stage: Stage
    axis: Axis


@dataclass(frozen=True)
class With:
    """In the very loops of `leader`; `axes` has the leader's axis for each of the stage's own."""

    leader: Stage
    axes: tuple[Axis | None, ...]


class Stage:
    """`s[t]`. Its element at `axes` is `body`, folded over `reduce_axes` with `reducer` if it has any."""

    def __init__(
        self, schedule: Schedule, name: str, dtype: DType, shape: Sequence[Index], location: Location | None
    ) -> None:
        self.schedule, self.name, self.dtype, self.location = schedule, name, dtype, location
        self.shape = tuple(shape)
        self.axes = schedule.new_axes(self, self.shape, is_reduction=False)
        self.reduce_axes: tuple[Axis, ...] = ()

        # The maths, in which `position(i)` stands for axis i of `axes + reduce_axes`.
        self._body: Expr | None = None
        self.producers: list[Stage] = []
        """The stages that `body` reads."""
        self.reducer: str | None = None
        self.terms: tuple[Condition, ...] = ()
        """Which positions a partial reduction folds."""
        self.is_contraction = False
        self.is_tf32 = False
        self.is_output = False

        self.nest = list(self.axes)
        self.relations: list[Relation] = []
        self.bindings: dict[Axis, Unit] = {}
        self.marks: dict[Axis, Literal["unroll", "vectorize"]] = {}
        self.placement: At | With | Literal["root"] | None = None
        self.stored_at: At | None = None
        self.guests: list[Stage] = []
        """Every stage that was ever placed in its loops, so that no search has to find them."""
        self.memory: Memory | None = None
        self.storage = Storage()
        self.instruction: Instruction | None = None
        self.tensorized: tuple[Axis, ...] = ()
        self.multicast_over: Axis | None = None
        self.alternation: tuple[Axis, int] | None = None
        self.launches_early = False
        self.lines: dict[str, Location | None] = {}
        """The line that last called each primitive."""

    @property
    def loops(self) -> tuple[Axis, ...]:
        """The current nest, outermost first."""
        return tuple(self.leader.nest)

    @property
    def leader(self) -> Stage:
        return self.placement.leader if isinstance(self.placement, With) else self

    @property
    def is_atomic(self) -> bool:
        """Whether blocks share its reduction, each folding its part into the array."""
        return any(axis.is_reduction and unit == "block" for axis, unit in self.leader.bindings.items())

    @property
    def body(self) -> Expr | None:
        return self._body

    @body.setter
    def body(self, value: Expr | None) -> None:
        sources = (read.source for read in reads([value] if value else []))
        self._body = value
        self.producers = list(dict.fromkeys(source for source in sources if isinstance(source, Stage)))

    def __repr__(self) -> str:
        return self.name

    def uses(self, instruction: str) -> bool:
        return self.instruction is not None and self.instruction.name == instruction

    def line_of(self, *primitives: str) -> Location | None:
        """The line that called the first of `primitives`, else the last on this stage, else the caller's."""
        lines = [self.lines[name] for name in primitives if name in self.lines] or [*self.lines.values()][-1:]
        return (lines[0] if lines else None) or caller()

    def refusal(self, message: str, *primitives: str) -> ScheduleError:
        return ScheduleError(message, self.line_of(*primitives))

    # Shaping the nest

    @primitive
    def split(
        self, axis: Axis, factor: int | Index | None = None, *, parts: int | Index | None = None
    ) -> tuple[Axis, Axis]:
        """Cuts a loop into an outer and an inner one. The tail is guarded.

        for i < n:  =>  for io < ceil(n / factor): for ii < factor: if io * factor + ii < n:

        With `parts`, that is the extent of the outer loop instead.
        """
        self._check_free(axis)
        given = factor if parts is None else parts
        if given is None or (factor is not None and parts is not None):
            raise ScheduleError(f"split of {axis} takes either a factor or parts=.")
        if isinstance(given, Index) and given.terms:
            self.schedule.check_symbols(given, RESIDENT_CLUSTERS)
            if RESIDENT_CLUSTERS.name not in given.symbols:
                self.schedule.facts.add(given >= 1, f"the split of {axis} in {self}")
            elif given.lo < 1:
                raise ScheduleError(f"Cannot split {axis} by {given}, which may be less than 1.")
        else:
            check_count(
                given.value if isinstance(given, Index) else given, f"The split of {axis}", MAX_FACTOR
            )
        outer_extent, inner_extent = split_extents(axis.extent, index(given), parts is not None)
        outer = self.schedule.new_axis(self, f"{axis.name}o", outer_extent, axis.is_reduction)
        inner = self.schedule.new_axis(self, f"{axis.name}i", inner_extent, axis.is_reduction)
        self.relations.append(Split(axis, outer, inner, index(given), parts is not None))
        at = self.nest.index(axis)
        self.nest[at : at + 1] = outer, inner
        return outer, inner

    @primitive
    def fuse(self, *axes: Axis) -> Axis:
        """Joins loops into one, which takes the place of the outermost; the first varies slowest.

        for i < m: for j < n:  =>  for ij < m * n: i, j = divmod(ij, n)
        """
        check_distinct(axes, "fuse")
        for axis in axes:
            self._check_free(axis)
        if not axes or len({axis.is_reduction for axis in axes}) > 1:
            raise ScheduleError(
                f"fuse takes reduction axes or others, at least one; {self} got {list(axes)}."
            )
        fused, at = axes[0], min(map(self.nest.index, axes))
        for inner in axes[1:]:
            outer, extent = fused, fused.extent * inner.extent
            fused = self.schedule.new_axis(self, f"{outer.name}_{inner.name}", extent, outer.is_reduction)
            self.relations.append(Fuse(outer, inner, fused))
        self.nest = [axis for axis in self.nest if axis not in axes]
        self.nest.insert(at, fused)
        return fused

    @primitive
    def reorder(self, *axes: Axis) -> Stage:
        """Puts these loops in this order, in the places that they hold between them."""
        check_distinct(axes, "reorder")
        for axis in axes:
            self._check_loop(axis)
        for at, axis in zip(sorted(map(self.nest.index, axes)), axes, strict=True):
            self.nest[at] = axis
        return self

    @primitive
    def remap(self, axis: Axis, *, group: int) -> Stage:
        """Visits a fused axis in bands of `group` rows, column by column, so that neighbours share data.

        0 1 2  =>  0 2 4
        3 4 5      1 3 5
        """
        check_count(group, "group", MAX_FACTOR)
        for at, step in enumerate(self.relations):
            if isinstance(step, Fuse) and step.fused is axis:
                self.relations[at] = replace(step, group=group)
                return self
        fused = [step.fused for step in self.relations if isinstance(step, Fuse)]
        raise ScheduleError(f"remap takes an axis made by fuse, not {axis}; {self} has {fused or 'none'}.")

    @primitive
    def unroll(self, axis: Axis) -> Stage:
        """Writes out every iteration of a loop, whose extent must have a fixed bound."""
        self._check_unassigned(axis)
        self.marks[axis] = "unroll"
        return self

    @primitive
    def vectorize(self, axis: Axis) -> Stage:
        """Keeps a loop's elements in one thread, which accesses them as widely as alignment allows."""
        self._check_unassigned(axis)
        self.marks[axis] = "vectorize"
        return self

    @primitive
    def bind(self, axis: Axis, unit: Unit, *, atomic: bool = False) -> Stage:
        """Runs a loop's iterations side by side, one on each `unit`. They share a bound reduction.

        Blocks share one only with `atomic`, since they finish in no fixed order.
        """
        self._check_unassigned(axis)
        if unit not in get_args(Unit):
            raise ScheduleError(f"Cannot bind {axis} to {unit!r}; the units are {get_args(Unit)}.")
        needs_atomics = unit == "block" and axis.is_reduction
        if not isinstance(atomic, bool):
            raise ScheduleError(f"atomic must be True or False, not {atomic!r}.")
        if atomic and not needs_atomics:
            raise ScheduleError(f'atomic=True is for a reduction axis on "block", not {axis} on {unit!r}.')
        if needs_atomics and not atomic:
            raise ScheduleError(
                f"Blocks cannot share the reduction over {axis}. Use rfactor({axis}) and give the partial "
                'results a kernel of their own, bind it to "cluster_rank", or pass atomic=True.'
            )
        self.bindings[axis] = unit
        return self

    @primitive
    def tensorize(self, axes: Sequence[Axis], instruction: Instruction) -> Stage:
        """Carries out the innermost loops `axes` with one of Hopper's instructions."""
        if not isinstance(instruction, Instruction):
            raise ScheduleError(f"tensorize takes an instruction such as hs.wgmma(), not {instruction!r}.")
        if not isinstance(axes, list | tuple):
            raise ScheduleError(f"tensorize takes a sequence of axes, not {axes!r}.")
        self._check_placeable()
        if self.instruction:
            raise ScheduleError(f"{self} is already tensorized with {self.instruction.name}.")
        check_distinct(axes, "tensorize")
        for axis in axes:
            self.leader._check_loop(axis)
            if self.leader.alternation and self.leader.alternation[0] is axis:
                raise ScheduleError(f"Loop {axis} of {self.leader} is already given to 'alternate'.")
            if axis in self.leader.bindings:
                raise ScheduleError(
                    f"Cannot tensorize {axis}: it is bound to {self.leader.bindings[axis]!r}."
                )
        self.instruction, self.tensorized = instruction, tuple(axes)
        return self

    # Placing the stage

    @primitive
    def compute_root(self) -> Stage:
        """Gives this stage a kernel of its own, and a place in global memory."""
        self._check_placeable()
        if self.memory not in (None, "global"):
            raise ScheduleError(f"{self} is in {self.memory} memory, which does not outlast a kernel.")
        self.placement = "root"
        return self

    @primitive
    def compute_at(self, consumer: StageLike, axis: Axis) -> Stage:
        """Computes, in each iteration of a consumer's loop, just the part of this stage that it reads.

        for i: c[i] = ...      =>  for io:
        for io: for ii:                for i in the tile: c[i] = ...
            d[..] = c[..]              for ii: d[..] = c[..]
        """
        self._check_placeable()
        if self.memory == "global":
            raise ScheduleError(f"{self} is cached in global memory, so it needs a kernel of its own.")
        self.placement = self._at(consumer, axis)
        return self

    @primitive
    def store_at(self, consumer: StageLike, axis: Axis) -> Stage:
        """Keeps this stage's shared memory for a whole iteration of an outer loop, so nothing reuses it."""
        self._check_placeable()
        self.stored_at = self._at(consumer, axis)
        return self

    @primitive
    def compute_with(self, leader: StageLike, *, axes: Sequence[Axis | None] | None = None) -> Stage:
        """Computes this stage in the very loops of `leader`, wherever that is placed.

        `axes` names the leader's axis for each of `self.axes + self.reduce_axes`, with None for one
        of size 1. By default axes of equal extent are paired in order.
        """
        self._check_placeable()
        other = self.schedule[leader].leader
        other._check_placeable()
        if other is self or any(stage.leader is self for stage in self.guests):
            raise ScheduleError(f"{self} leads a nest, so it cannot be computed with {other}.")
        shaped = self.relations or self.bindings or self.marks or self.alternation or "reorder" in self.lines
        if shaped or self.tensorized:
            raise ScheduleError(f"{self} already has loops of its own; call compute_with first.")
        check_list(axes, "axes")
        self.placement = With(other, pair_axes(self, other, axes))
        other.guests.append(self)
        return self

    @primitive
    def set_layout(
        self,
        *,
        order: Sequence[Axis] | None = None,
        padding: int = 0,
        align: int = 1,
        swizzle: int | None = None,
    ) -> Stage:
        """Says how this stage lies in shared memory, or in a temporary array.

        `order` lists its axes, the contiguous one last. Each row is rounded up to a multiple of
        `align` elements and then given `padding` more. `swizzle` is 0, 32, 64 or 128 bytes.
        """
        self._check_placeable()
        if self.is_output:
            raise ScheduleError(f"{self} is an output, so the caller sets its layout. Use cache_write.")
        check_list(order, "order")
        if order is not None and (len(order) != len(self.axes) or any(x not in order for x in self.axes)):
            raise ScheduleError(f"order is {list(order)}; it must list each of {list(self.axes)} once.")
        check_count(padding, "padding", MAX_FACTOR, least=0)
        check_count(align, "align", MAX_FACTOR)
        if swizzle is not None and (swizzle not in SWIZZLES or isinstance(swizzle, float)):
            raise ScheduleError(f"swizzle is {swizzle!r}; the widths are {SWIZZLES} bytes.")
        if swizzle and (padding or align > 1):
            raise ScheduleError(f"{self} can have a swizzle or padded rows, not both.")
        positions = self.storage.order if order is None else tuple(map(self.axes.index, order))
        self.storage = Storage(positions, padding, align, swizzle)
        return self

    @primitive
    def rfactor(self, axis: Axis, *, name: str | None = None) -> Stage:
        """Returns a stage of partial results, one for each value of `axis`; this stage then folds those.

        c[i] = sum(ko, ki: x)  =>  p[ko, i] = sum(ki: x); c[i] = sum(ko: p[ko, i])

        The other reduction loops move to the new stage, whose first axis stands for `axis`.
        """
        from hopsack.scheduler.primitives.staging import rfactor

        self._check_loop(axis)
        if not axis.is_reduction:
            legal = [loop for loop in self.nest if loop.is_reduction]
            raise ScheduleError(f"rfactor takes a reduction loop, not {axis}; {self} has {legal or 'none'}.")
        return rfactor(self, axis, name)

    @primitive
    def push_view(self) -> list[Stage]:
        """Makes this view compute its own elements, from views of its source's operands, which it returns.

        c = a @ b; v = c[:, :n]  =>  v = a @ b[:, :n]
        """
        from hopsack.scheduler.primitives.pushing import push_view

        return push_view(self)

    # Sharing work

    @primitive
    def multicast(self, axis: Axis) -> Stage:
        """Has the blocks along `axis`, which is bound to the cluster, share one TMA load of this tile."""
        self._check_placeable()
        owner = self.schedule.owners.get(axis) if isinstance(axis, Axis) else None
        if owner is None or owner.bindings.get(axis) != "cluster_rank":
            raise ScheduleError(f'multicast takes an axis bound to "cluster_rank", not {axis}.')
        self.multicast_over = axis
        return self

    @primitive
    def alternate(self, axis: Axis, *, ways: int = 2) -> Stage:
        """Deals the iterations of a loop to `ways` sets of warpgroups in turn (ping-pong).

        They take turns on each warp-specialised ring, so one's epilogue overlaps another's products.
        """
        self._check_unassigned(axis)
        check_count(ways, "ways", 7, least=2)
        if axis.is_reduction:
            raise ScheduleError(
                f"Cannot alternate {axis}: the iterations of a reduction are not independent."
            )
        if self.alternation:
            raise ScheduleError(f"{self} already alternates along {self.alternation[0]}.")
        self.alternation = axis, ways
        return self

    @primitive
    def launch_early(self) -> Stage:
        """Lets this stage's kernel set itself up while the one before it ends (a dependent launch)."""
        self._check_placeable()
        self.launches_early = True
        return self

    # Checks

    def _at(self, consumer: StageLike, axis: Axis) -> At:
        other = self.schedule[consumer].leader
        other._check_loop(axis)
        outer: Stage | None = other
        seen = set()
        while outer and outer not in seen:
            seen.add(outer)
            if outer is self:
                raise ScheduleError(f"Cannot place {self} in a loop of {other}, which is computed inside it.")
            outer = outer.placement.stage.leader if isinstance(outer.placement, At) else None
        other.guests.append(self)
        return At(other, axis)

    def _check_placeable(self) -> None:
        if self.body is None:
            raise ScheduleError(f"{self} is an input, so it is not computed. Schedule a cache_read of it.")

    def _check_loop(self, axis: Axis) -> None:
        self._check_placeable()
        if self.leader is not self:
            raise ScheduleError(f"{self} is computed with {self.leader}; schedule the loops of that stage.")
        if not isinstance(axis, Axis) or axis not in self.nest:
            owner = self.schedule.owners.get(axis) if isinstance(axis, Axis) else None
            whose = f" (it belongs to {owner})" if owner and owner is not self else ""
            raise ScheduleError(f"{axis!r} is not a loop of {self}{whose}; its loops are {self.nest}.")

    def _check_unassigned(self, axis: Axis) -> None:
        self._check_loop(axis)
        tensorized = any(axis in stage.tensorized for stage in (self, *self.guests))
        alternated = self.alternation and self.alternation[0] is axis
        if axis in self.bindings or axis in self.marks or tensorized or alternated:
            use = (
                self.bindings.get(axis)
                or self.marks.get(axis)
                or ("tensorize" if tensorized else "alternate")
            )
            raise ScheduleError(
                f"Loop {axis} of {self} is already given to {use!r}. A loop has one use, and is split or "
                "fused before it gets that."
            )

    def _check_free(self, axis: Axis) -> None:
        """Whether a loop may be replaced by others."""
        self._check_unassigned(axis)
        for stage in self.guests:
            if At(self, axis) in (stage.placement, stage.stored_at):
                raise ScheduleError(
                    f"{stage} is placed at loop {axis} of {self}; shape the nest before placing."
                )
