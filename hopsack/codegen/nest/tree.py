"""Arranges the stages of a kernel as a tree of loop nests, from consumers to producers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Literal, TypeAlias

from hopsack.codegen.nest.footprints import Access, Box, Gathering, footprint
from hopsack.codegen.nest.inline import GATHERED, Inliner
from hopsack.codegen.placement import Placement
from hopsack.ir.expressions import Expr, Read, reads
from hopsack.ir.graph import position
from hopsack.ir.index import ZERO, Condition, Index, index, symbol, undecided
from hopsack.ir.layouts import Digit
from hopsack.ir.tile import Names
from hopsack.scheduler.axes import Axis, Fuse, extents_of, values_of
from hopsack.scheduler.stage import At, Stage, Unit, With

Kind: TypeAlias = Literal["block", "rank", "thread", "serial", "tile"]
MAX_FOOTPRINT = 2**21
MAX_PADDED = 2**15
"""A loop whose run-time extent has a bound up to this may become part of a tile of that size."""


@dataclass(frozen=True, eq=False)
class Loop:
    axis: Axis | None
    symbol: Index
    """Zero, if the loop has no second iteration."""
    extent: Index
    kind: Kind
    unit: Unit | None = None
    mark: str | None = None

    @property
    def is_reduction(self) -> bool:
        return bool(self.axis and self.axis.is_reduction)


@dataclass(frozen=True, eq=False)
class Bound:
    """A guard of a nest. An `edge` fails only outside the tensor; the others cut a tile short."""

    condition: Condition
    is_reduction: bool
    is_edge: bool


@dataclass(eq=False)
class Nest:
    """The loops of a stage and of those computed with it. `level` counts the parent's loops around it."""

    stages: tuple[Stage, ...]
    parent: Nest | None = None
    level: int = 0
    children: dict[int, list[Nest]] = field(default_factory=lambda: defaultdict(list))
    inherited: tuple[Loop, ...] = ()
    """The loops bound to threads that divide this nest's work from outside."""
    ranks: tuple[Digit, ...] = ()
    """The rank digits that its work depends on, its own included."""
    inner: tuple[str, ...] = ()
    """The readers' symbols that its footprint spans."""
    footprint: Box | Gathering | None = None
    accesses: list[tuple[Nest, Access]] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    coordinates: tuple[Index, ...] = ()
    """Where in the footprint an iteration is."""
    position: tuple[Index, ...] = ()
    """Where in the leader's tensor it is: a value for each of its axes and reduction axes."""
    bounds: list[Bound] = field(default_factory=list)
    bodies: dict[Stage, Expr] = field(default_factory=dict)

    @property
    def leader(self) -> Stage:
        return self.stages[0]

    def path(self) -> Iterator[tuple[Nest, int]]:
        """Each nest that this one stands in, innermost first, with how many of its loops are around."""
        nest = self
        while nest.parent:
            yield nest.parent, nest.level
            nest = nest.parent

    def enclosing(self) -> list[Loop]:
        return [loop for nest, level in reversed(list(self.path())) for loop in nest.loops[:level]]

    def position_of(self, stage: Stage) -> tuple[Index, ...]:
        if not isinstance(stage.placement, With):
            return self.position
        at = dict(zip(self.leader.axes + self.leader.reduce_axes, self.position, strict=True))
        return tuple(at[axis] if axis else ZERO for axis in stage.placement.axes)


def in_leaders_order(stage: Stage, indices: Sequence[Index]) -> tuple[Index, ...]:
    if not isinstance(stage.placement, With):
        return tuple(indices)
    at = dict(zip(stage.placement.axes, indices, strict=False))
    return tuple(at.get(axis, ZERO) for axis in stage.leader.axes)


class Tree:
    def __init__(self, root: Stage, placement: Placement) -> None:
        self.root, self.placement, self.schedule = root, placement, root.schedule
        self.knowledge = self.schedule.facts.knowledge
        self.names = Names([*self.schedule.symbols, "warp", "lane", "rank"])
        self.nests: list[Nest] = []
        self.nest_of: dict[Stage, Nest] = {}
        self.symbols: dict[str, Loop] = {}
        """Every loop that has a symbol, by its name, outermost first."""
        self.rank_digits: dict[str, Digit] = {}
        for stages in placement.kernels[root]:
            self._add(Nest(stages))

    def sizes(self, stage: Stage) -> list[Index]:
        return [self.knowledge.resolve(axis.extent) for axis in stage.axes + stage.reduce_axes]

    def is_uniform(self, condition: Condition, nest: Nest) -> bool:
        """Whether every thread of the cluster agrees on it."""
        own = {name: loop for loop in nest.loops for name in loop.symbol.symbols}
        loops = (own.get(name) or self.symbols.get(name) for name in condition.symbols)
        return all(loop is None or loop.kind in ("block", "serial") for loop in loops)

    def _add(self, nest: Nest) -> None:
        if nest.leader is not self.root:
            self._find_accesses(nest)
            nest.parent, nest.level = self._host(nest)
            nest.parent.children[nest.level].insert(0, nest)
            self._inherit(nest)
            self._find_footprint(nest)
        self._make_loops(nest)
        inliner = Inliner(
            lambda stage: self.placement.is_inlined(stage, self.root), self.knowledge.substitution, self.names
        )
        nest.bodies = {stage: inliner.body(stage, nest.position_of(stage)) for stage in nest.stages}
        self.nests.append(nest)
        self.nest_of |= dict.fromkeys(nest.stages, nest)

    # Where a nest stands

    def _find_accesses(self, nest: Nest) -> None:
        readers = (reader for stage in nest.stages for reader in self.placement.readers[stage])
        # An instruction works on whole tiles, so a tensor of fixed size must not shrink them.
        whole = any(stage.instruction for stages in self.placement.kernels[self.root] for stage in stages)
        for reader in dict.fromkeys(
            self.nest_of[r] for r in readers if self.placement.root_of[r] is self.root
        ):
            guards = tuple(bound.condition for bound in reader.bounds if not (whole and bound.is_edge))
            for read in reads(reader.bodies.values()):
                if isinstance(read.source, Stage) and read.source in nest.stages:
                    self._check_not_gathered(read, reader)
                    nest.accesses.append(
                        (reader, Access(in_leaders_order(read.source, read.indices), guards))
                    )
        if not nest.accesses:
            raise nest.leader.refusal(f"No element of {nest.leader} is read in the kernel of {self.root}.")

    def _check_not_gathered(self, read: Read, reader: Nest) -> None:
        assert isinstance(read.source, Stage)
        if any(name.startswith(GATHERED) for value in read.indices for name in value.symbols):
            raise read.source.refusal(
                f"{reader.leader} gathers from {read.source}, so that must be in global memory. Use compute_root."
            )

    def _host(self, nest: Nest) -> tuple[Nest, int]:
        """The place asked for, or else the innermost that is around all readers and that they vary with."""
        paths = [dict([(reader, len(reader.loops)), *reader.path()]) for reader, _ in nest.accesses]
        common = {
            host: min(path[host] for path in paths) for host in paths[0] if all(host in p for p in paths)
        }
        place = nest.leader.placement
        if isinstance(place, At):
            host = self.nest_of.get(place.stage)
            axes = [loop.axis for loop in host.loops] if host else []
            if host not in common or place.axis not in axes[: common[host]]:
                legal = [
                    f"({h.leader}, {loop.axis})" for h in reversed(common) for loop in h.loops[: common[h]]
                ]
                raise nest.leader.refusal(
                    f"Cannot compute {nest.leader} at loop {place.axis} of {place.stage}, which is not around all "
                    f"of its readers. The legal places are: {', '.join(legal) or 'none; use compute_root'}.",
                    "compute_at",
                )
            return host, axes.index(place.axis) + 1
        host, level = next(iter(common.items()))
        used = frozenset[str]().union(
            *(value.symbols for _, access in nest.accesses for value in access.indices)
        )
        while level and (
            host.loops[level - 1].kind == "tile" or used.isdisjoint(host.loops[level - 1].symbol.symbols)
        ):
            level -= 1
        return host, level

    def _inherit(self, nest: Nest) -> None:
        """A shared tile is computed by the whole block, but not across loops that hold its operands' registers."""
        assert nest.parent
        around = nest.parent.loops[: nest.level]
        nest.inherited = (*nest.parent.inherited, *(loop for loop in around if loop.kind == "thread"))
        if any(stage.memory == "shared" for stage in nest.stages):
            kept = {axis for stage in self._operands(nest) for axis in _axes_around(stage)}
            nest.inherited = tuple(loop for loop in nest.inherited if loop.axis in kept)
        inside = {name for loop in nest.parent.loops[nest.level :] for name in loop.symbol.symbols}
        nest.ranks = tuple(digit for digit in nest.parent.ranks if digit.name not in inside)

    def _operands(self, nest: Nest) -> Iterator[Stage]:
        """The stages outside `nest` whose registers it reads, itself or through stages inside it."""
        inside = set(nest.stages)
        for stages in self.placement.kernels[self.root]:
            readers = {reader for stage in stages for reader in self.placement.readers[stage]}
            place = stages[0].placement
            if readers & inside and stages[0] is not self.root:
                if not isinstance(place, At) or place.stage in inside:
                    inside.update(stages)
                elif stages[0].memory != "shared":
                    yield stages[0]

    def _find_footprint(self, nest: Nest) -> None:
        leader = nest.leader
        outer = [loop for loop in nest.enclosing() if loop.kind == "serial"] + list(nest.inherited)
        known = {name for loop in outer for name in loop.symbol.symbols} | {
            digit.name for digit in nest.ranks
        }
        fixed = ("block",) if "cluster_rank" in leader.bindings.values() else ("block", "rank")
        nest.inner = tuple(n for n, loop in self.symbols.items() if n not in known and loop.kind not in fixed)
        has_own_loops = any(not axis.is_reduction for axis in (*leader.bindings, *leader.marks)) or any(
            not step.inner.is_reduction for step in leader.relations
        )
        hosts_others = any(not axis.is_reduction for axis in self._host_axes(leader))
        needs_box = has_own_loops or hosts_others
        needs_box |= any(stage.instruction or "set_layout" in stage.lines for stage in nest.stages)
        accesses = [access for _, access in nest.accesses]
        found = footprint(accesses, self.sizes(leader)[: len(leader.axes)], nest.inner, needs_box=needs_box)
        if prod(found.shape) > MAX_FOOTPRINT:
            raise leader.refusal(
                f"The part of {leader} read at {[list(a.indices) for a in accesses[:3]]} has no fixed size that "
                "fits on chip. Place it further in, bound its sizes with assume, or use compute_root.",
                "compute_at",
            )
        nest.footprint = found
        origin = found.origin if isinstance(found, Box) else found.indices
        used = {name for value in origin for name in value.symbols if name not in nest.inner}
        nest.ranks += tuple(d for name, d in self.rank_digits.items() if name in used and d not in nest.ranks)

    def _host_axes(self, stage: Stage) -> set[Axis]:
        """The loops of `stage` that have something placed in them."""
        places = [place for other in self.schedule.stages for place in (other.placement, other.stored_at)]
        axes = {place.axis for place in places if isinstance(place, At) and place.stage is stage}
        return axes | ({stage.alternation[0]} if stage.alternation else set())

    # Its loops

    def _make_loops(self, nest: Nest) -> None:
        leader, found = nest.leader, nest.footprint
        rank, sizes = len(leader.axes), self.sizes(leader)
        shape = list(map(index, found.shape)) if isinstance(found, Box) else sizes[:rank]
        roots = dict(zip(leader.axes + leader.reduce_axes, shape + sizes[rank:], strict=True))
        extents = extents_of(leader.relations, roots, self.knowledge.resolve)
        axes = [axis for axis in leader.nest if axis.is_reduction or not isinstance(found, Gathering)]
        loops = [
            self._loop(nest, axis, extents[axis], kind)
            for axis, kind in self._kinds(nest, axes, extents).items()
        ]
        if isinstance(found, Gathering):
            loops = [Loop(None, leaf, index(leaf.hi + 1), "tile") for leaf in found.symbols] + loops
        nest.loops = sorted(loops, key=lambda loop: loop.kind == "tile")
        for loop in nest.loops:
            self.symbols |= {name: loop for name in loop.symbol.symbols if name not in self.symbols}

        leaves = dict.fromkeys(leader.axes, ZERO) | {loop.axis: loop.symbol for loop in loops if loop.axis}
        padded = [
            loop.axis
            for loop in loops
            if loop.axis and loop.kind not in ("block", "serial") and not loop.extent.value
        ]
        values, guards = values_of(
            leader.relations, extents, leaves, padded, lambda g: self.is_uniform(g, nest)
        )
        local = tuple(values[axis] for axis in leader.axes)
        if isinstance(found, Gathering):
            nest.coordinates, spatial = found.symbols, found.indices
        else:
            nest.coordinates = local
            spatial = tuple(a + b for a, b in zip(found.origin, local, strict=True)) if found else local
        nest.position = spatial + tuple(values[axis] for axis in leader.reduce_axes)

        bounds = [
            Bound(guard, axis.is_reduction, _is_edge(leader, axis) and (axis.is_reduction or not found))
            for axis, guard in guards.items()
        ]
        if found:
            edges = [
                c for value, size in zip(spatial, sizes, strict=False) for c in (value >= 0, value < size)
            ]
            bounds += [Bound(edge, False, True) for edge in undecided(edges)]
        at = {
            **self.knowledge.substitution,
            **{position(i).name: value for i, value in enumerate(nest.position)},
        }
        bounds += [
            Bound(term, True, True) for term in undecided(term.substitute(at) for term in leader.terms)
        ]
        known = self.known(nest)
        nest.bounds = [bound for bound in bounds if bound.condition not in known]

    def known(self, nest: Nest) -> set[Condition]:
        """What the loops around a nest's statement already ensure."""
        loops = [*nest.enclosing(), *nest.loops, *(self.nests[0].loops if self.nests else ())]
        running = {*nest.enclosing(), *nest.loops}
        return {
            x.symbol < x.extent for x in loops if x.kind == "block" or (x.kind == "serial" and x in running)
        }

    def _kinds(self, nest: Nest, axes: Sequence[Axis], extents: dict[Axis, Index]) -> dict[Axis, Kind]:
        """Loops inside the last one that hosts something make up the tile, if they have a fixed size."""
        leader = nest.leader
        hosts = self._host_axes(leader)
        tensorized = {axis for stage in nest.stages for axis in stage.tensorized}
        is_open = not {"thread", "lane"} & set(leader.bindings.values())
        kinds: dict[Axis, Kind] = {}
        may_tile = True
        for axis in reversed(axes):
            extent, unit, mark = extents[axis], leader.bindings.get(axis), leader.marks.get(axis)
            fixed = 0 < extent.hi <= (MAX_PADDED if extent.terms else 2**30)
            may_tile = may_tile and axis not in hosts
            if ((unit and unit != "block") or mark or axis in tensorized) and not fixed and extent.hi:
                raise leader.refusal(
                    f"Loop {axis} of {leader} has extent {extent}, but needs a fixed bound of at most "
                    f"{MAX_PADDED:,} to be given to {unit or mark or 'tensorize'!r}. Split it, or use assume."
                )
            if unit:
                kinds[axis] = "block" if unit == "block" else "rank" if unit == "cluster_rank" else "thread"
            elif may_tile and fixed and (axis in tensorized or not tensorized):
                kinds[axis] = "tile"
            elif mark == "vectorize" or axis in tensorized:
                raise leader.refusal(
                    f"Loop {axis} of {leader} is {mark or 'tensorize'}d, so it must be among the innermost of "
                    f"{list(axes)}, with no stage placed in it.",
                    mark or "tensorize",
                )
            else:
                kinds[axis] = "serial"
                may_tile = may_tile and (extent.value == 1 or (is_open and not tensorized))
        return dict(reversed(kinds.items()))

    def _loop(self, nest: Nest, axis: Axis, extent: Index, kind: Kind) -> Loop:
        leader = nest.leader
        if kind == "block" and nest.parent:
            raise leader.refusal(
                f'{leader} is placed inside a kernel, so {axis} cannot be bound to "block".', "bind"
            )
        last = max(extent.hi - 1, 0)
        if kind == "rank" and last:
            # Named by their place in the cluster, so that nests which bind alike share the symbol.
            stride = max((digit.span for digit in nest.ranks), default=1)
            digit = Digit.of(f"rank{stride}x{last + 1}", last + 1, "rank", stride)
            self.rank_digits[digit.name] = digit
            nest.ranks += (digit,)
            value = digit.symbol
        else:
            value = symbol(self.names.new(axis.name), 0, last) if last else ZERO
        return Loop(axis, value, extent, kind, leader.bindings.get(axis), leader.marks.get(axis))


def _axes_around(stage: Stage) -> Iterator[Axis]:
    while isinstance(place := stage.leader.placement, At):
        stage = place.stage.leader
        yield from stage.nest[: stage.nest.index(place.axis) + 1] if place.axis in stage.nest else ()


def _is_edge(stage: Stage, axis: Axis) -> bool:
    """Whether `axis` passing its extent means that one of the stage's own axes passes its end."""
    for step in reversed(stage.relations):
        if isinstance(step, Fuse) and step.fused is axis and step.group == 1:
            axis = step.outer
        elif not isinstance(step, Fuse) and step.outer is axis:
            axis = step.parent
    return axis in stage.axes + stage.reduce_axes
