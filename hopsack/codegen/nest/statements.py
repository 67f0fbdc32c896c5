"""Writes a tree of nests out as tile IR."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from hopsack.codegen.nest import tensorize
from hopsack.codegen.nest.buffers import Buffers
from hopsack.codegen.nest.ownership import ownership
from hopsack.codegen.nest.threads import count_threads, producer_of
from hopsack.codegen.nest.tree import Loop, Nest, Tree
from hopsack.codegen.requirements import Requirements
from hopsack.ir import tile as t
from hopsack.ir.errors import ScheduleError
from hopsack.ir.expressions import Choose, Expr, Literal, Read, cast
from hopsack.ir.index import Condition, total, undecided
from hopsack.ir.layouts import Digit
from hopsack.ir.maths import identity
from hopsack.scheduler.stage import Stage, With

_MAX_GROUP = 32


def build_nest(tree: Tree, requirements: Requirements) -> t.TileKernel:
    threads, root = count_threads(tree), tree.nests[0]
    buffers = Buffers(tree, threads)
    # Consumers first, since they say where their operands must be zero.
    writers = {nest: _NestWriter(nest, buffers, requirements) for nest in tree.nests}
    bodies: dict[Nest, t.Body] = {}
    for nest in reversed(tree.nests):
        bodies[nest] = writers[nest].write(bodies)
    for stage in (stage for nest in tree.nests[1:] for stage in nest.stages):
        if stage.launches_early or stage.alternation:
            raise stage.refusal(
                f"launch_early and alternate are for a kernel's root, {tree.root}, not {stage}."
            )
    return t.TileKernel(
        _identifier(tree.root.name),
        tuple((loop.symbol, loop.extent) for loop in root.loops if loop.kind == "block"),
        threads.cluster,
        (*tree.rank_digits.values(), *threads.digits.values()),
        (t.Role("consumer", 0, threads.counts[None], bodies[root]),),
        tuple(_rings(tree, buffers)),
        any(stage.launches_early for stage in root.stages),
        tree.names,
        tree.root.refusal("").location,
    )


def _identifier(name: str) -> str:
    """A stage's name, such as "p.max", as PTX allows it."""
    plain = re.sub(r"\W", "_", name, flags=re.ASCII)
    return plain if plain[0].isalpha() else f"kernel_{plain}"


def _rings(tree: Tree, buffers: Buffers) -> list[t.Ring]:
    rings = []
    for ring in tree.schedule.rings:
        tiles = [buffers.on_chip.get(member) for member in ring.members]
        shared = tuple(tile for tile in tiles if isinstance(tile, t.SharedTile))
        nests = [tree.nest_of[member] for member in ring.members if member in buffers.on_chip]
        if len(shared) not in (0, len(tiles)) or len({(nest.parent, nest.level) for nest in nests}) > 1:
            raise ScheduleError(
                f"The tiles of a ring, {list(ring.members)}, must be computed at one loop.", ring.location
            )
        if any(not set(nest.stages) <= set(ring.members) for nest in nests):
            raise ScheduleError(
                "Stages that are computed with each other must share their ring.", ring.location
            )
        if shared:
            specialized = ring in tree.schedule.specialized
            rings.append(
                t.Ring(
                    tree.names.new("ring"), shared, ring.stages, ring.in_flight, specialized, ring.location
                )
            )
    return rings


class _NestWriter:
    def __init__(self, nest: Nest, buffers: Buffers, requirements: Requirements) -> None:
        self.nest, self.buffers, self.requirements = nest, buffers, requirements
        self.tree, self.loops = buffers.tree, nest.loops
        serial_sums = [
            at for at, loop in enumerate(self.loops) if loop.kind == "serial" and loop.is_reduction
        ]
        self.in_place = all(map(self._accumulates_in_place, nest.stages))
        self.start = 0 if self.in_place else min(serial_sums, default=len(self.loops))
        """How many loops stand outside the accumulators of a reduction."""

        # A guard that all threads agree on skips the iteration, unless that would leave a tile unwritten.
        self.skips: dict[tuple[int, bool], list[Condition]] = defaultdict(list)
        self.masks = []
        for bound in nest.bounds:
            if self.tree.is_uniform(bound.condition, nest) and (bound.is_reduction or not nest.parent):
                depends = [
                    at + 1
                    for at, x in enumerate(self.loops)
                    if x.kind == "serial" and x.symbol.symbols & bound.condition.symbols
                ]
                level = max([self.start * bound.is_reduction, *depends])
                self.skips[level, bound.is_reduction].append(bound.condition)
            else:
                self.masks.append(bound)

        self.before: t.Body = ()
        self.after: t.Body = ()
        self.accumulators: tuple[t.Buffer, ...] = ()
        self.finish: t.Body = ()
        self.innermost = self._reductions() if nest.leader.reducer else self._maps()

    def write(self, bodies: dict[Nest, t.Body]) -> t.Body:
        body = self.innermost
        for level in reversed(range(len(self.loops) + 1)):
            if level < len(self.loops):
                body = self._loop(self.loops[level], body)
            body = (*(statement for child in self.nest.children[level] for statement in bodies[child]), *body)
            body = t.guarded(self.skips[level, True], body)
            if level == self.start:
                body = (*self.before, *body, *self.after)
                body = (t.Produce(body, self.accumulators), *self.finish) if self.accumulators else body
            body = t.guarded(self.skips[level, False], body)
        produced = tuple(self.buffers.on_chip[stage] for stage in self.nest.stages if self.nest.parent)
        return (t.Produce(body, produced),) if produced else body

    def _loop(self, loop: Loop, body: t.Body) -> t.Body:
        if loop.kind != "serial":
            return body
        if not loop.symbol.terms:
            return t.guarded(undecided([loop.extent >= 1]), body)
        leader = self.nest.leader
        ways = leader.alternation[1] if leader.alternation and leader.alternation[0] is loop.axis else 1
        # wgmmas that follow each other without a loop between them are issued as one group.
        only_mma = all(isinstance(s, t.Mma) or (isinstance(s, t.Loop) and s.unrolled) for s in t.walk(body))
        unrolled = loop.mark == "unroll" or (only_mma and 0 < (loop.extent.value or 0) <= _MAX_GROUP)
        return (t.Loop(body, loop.symbol, loop.extent, unrolled, ways),)

    def _tile(self, stage: Stage, loops: Sequence[Loop]) -> t.Tile:
        threads = self.buffers.threads
        named = [loop for loop in loops if loop.symbol.terms]
        return t.Tile(
            stage.name,
            tuple(
                Digit(loop.symbol, "local", unrolled=bool(loop.mark) or loop.kind == "serial")
                for loop in named
            ),
            threads.around(self.nest),
            threads.counts[producer_of(self.nest)],
            not any(loop.unit in ("thread", "lane") for loop in self.loops),
            frozenset(loop.symbol.name for loop in self.loops if loop.is_reduction and loop.symbol.terms),
            frozenset(loop.symbol.name for loop in named if loop.mark == "vectorize"),
            stage.lines.get("tensorize") or stage.location,
        )

    def _whole_tile(self, stage: Stage) -> t.Tile:
        loops = [loop for loop in self.loops if loop.kind == "tile"]
        extra = [loop.axis for loop in loops if loop.symbol.terms and loop.axis not in stage.tensorized]
        if stage.instruction and extra:
            raise tensorize.refusal(stage, f"the stages computed with it also tensorize {extra}.")
        return self._tile(stage, loops)

    def _resolve(self, values: Sequence[Expr]) -> list[Expr]:
        return self.buffers.resolve(values, [bound.condition for bound in self.masks])

    def _edges(self, stage: Stage) -> list[Condition]:
        """Where the readers of a tile need it to hold zeros."""
        at, sizes = self.nest.position_of(stage), self.tree.sizes(stage)
        edges = [at[axis] < sizes[axis] for axis in sorted(self.buffers.zeroed.get(stage, ()))]
        return [edge for edge in undecided(edges) if edge not in self.tree.known(self.nest)]

    def _writes(self, stage: Stage, value: Expr, skipped: Sequence[Condition] = ()) -> list[t.Write]:
        nest = self.nest
        spatial = [bound for bound in self.masks if not bound.is_reduction]
        writes = []
        if nest.parent:
            cuts = tuple(bound.condition for bound in spatial if not bound.is_edge)
            writes.append(t.Write(self.buffers.on_chip[stage], nest.coordinates, value, cuts))
        if stage.is_output or not nest.parent:
            guards = undecided([*skipped, *(bound.condition for bound in spatial), *self._stored_once(stage)])
            writes.append(
                t.Write(self.buffers.array(stage), nest.position_of(stage)[: len(stage.axes)], value, guards)
            )
        return writes

    def _stored_once(self, stage: Stage) -> list[Condition]:
        nest, leader = self.nest, self.nest.leader
        found = ownership(self.tree, nest)
        if found is None:
            raise stage.refusal(
                f"The output {stage} would not be stored exactly once where it is placed: the tiles that its readers "
                "take of it overlap or leave gaps. Use compute_with or compute_root.",
                "compute_at",
            )
        guards, sizes = found
        if isinstance(stage.placement, With):
            for axis, value, size in zip(leader.axes, nest.position, self.tree.sizes(leader), strict=False):
                if axis not in stage.placement.axes:
                    guards, sizes = [*guards, value <= 0], [*sizes, size]
        for size in sizes:
            self.requirements.require(size >= 1, f"{stage} to be stored by the loops of {self.tree.root}")
        return guards

    def _maps(self) -> t.Body:
        nest = self.nest
        values = [self.buffers.zero_unless(nest.bodies[stage], self._edges(stage)) for stage in nest.stages]
        plain: list[t.Write] = []
        statements: list[t.Statement] = []
        for stage, value in zip(nest.stages, self._resolve(values), strict=True):
            self._check_paired(stage)
            writes = self._writes(stage, value)
            multicast = self._multicast(stage)
            if stage.instruction is None:
                plain += writes
                continue
            tensorize.check_copy(stage, writes)
            tile = self._whole_tile(stage)
            if stage.instruction.name.startswith("tma"):
                edges = {bound.condition for bound in self.masks if bound.is_edge}
                cuts = [guard for guard in writes[0].guards if guard not in edges]
                statements.append(
                    tensorize.transfer(stage, tile, writes[0], nest.position_of(stage), cuts, multicast)
                )
            else:
                statements.append(t.Map(tile, tuple(writes), stage.instruction))
        first = next((stage for stage in nest.stages if not stage.instruction), None)
        return (*([t.Map(self._whole_tile(first), tuple(plain))] if first else ()), *statements)

    def _check_paired(self, stage: Stage) -> None:
        if self.nest.parent and isinstance(stage.placement, With):
            leader = self.nest.leader
            sizes = dict(zip(leader.axes, self.tree.sizes(leader), strict=False))
            if any(size.value != 1 and axis not in stage.placement.axes for axis, size in sizes.items()):
                raise stage.refusal(
                    f"On chip, {stage} can be computed only with a stage of its own shape, not {leader}."
                )

    def _multicast(self, stage: Stage) -> Digit | None:
        if stage.multicast_over is None:
            return None
        if not stage.instruction or stage.instruction.name != "tma_load":
            raise stage.refusal(
                f"{stage} can be multicast only if it is tensorized with tma_load.", "multicast"
            )
        loop = next(
            (x for nest in self.tree.nests for x in nest.loops if x.axis is stage.multicast_over), None
        )
        if loop is None or any(loop.symbol.symbols & value.symbols for value in self.nest.position):
            raise stage.refusal(
                f"The blocks along {stage.multicast_over} do not read the same tile of {stage}.", "multicast"
            )
        digit = self.tree.rank_digits[loop.symbol.name] if loop.symbol.terms else None
        if digit and any(
            d != digit and d.stride < digit.span and digit.stride < d.span for d in self.nest.ranks
        ):
            raise stage.refusal(
                f"The blocks along {stage.multicast_over} do not read the same tile of {stage}.", "multicast"
            )
        return digit

    def _accumulates_in_place(self, stage: Stage) -> bool:
        tile = self.buffers.on_chip.get(stage)
        plain = isinstance(tile, t.Registers) and not stage.is_output and not self.buffers.zeroed[stage]
        return plain and stage.dtype is self.nest.bodies[stage].dtype

    def _reductions(self) -> t.Body:
        nest = self.nest
        held = [
            x
            for at, x in enumerate(self.loops)
            if x.kind == "tile" or (x.kind == "serial" and at >= self.start)
        ]
        held = [loop for loop in held if not loop.is_reduction and loop.symbol.terms]
        masks = [bound.condition for bound in self.masks if bound.is_reduction]
        cuts = tuple(
            b.condition for b in self.masks if not b.is_reduction and not b.is_edge and self.in_place
        )
        bodies = [nest.bodies[stage] for stage in nest.stages]
        if any(stage.terms != nest.leader.terms for stage in nest.stages):
            raise nest.leader.refusal(
                f"The partial reductions {list(nest.stages)} do not fold the same terms."
            )
        products = [
            self.buffers.mask_factors(x, masks) if s.is_contraction else x
            for s, x in zip(nest.stages, bodies, strict=True)
        ]
        statements = []
        for stage, value in zip(nest.stages, self._resolve(products), strict=True):
            assert stage.reducer
            self._multicast(stage)
            if self.in_place:
                target, at = self.buffers.on_chip[stage], nest.coordinates
            else:
                at = tuple(loop.symbol for loop in held)
                name = self.tree.names.new(f"{stage}_total")
                target = t.Registers(
                    name, value.dtype, tuple(x.hi + 1 for x in at), stage.refusal("").location
                )
                self.accumulators += (target,)
                self._store_total(stage, Read(value.dtype, target, at), held)
            assert isinstance(target, t.Registers)
            neutral = Literal(value.dtype, identity(stage.reducer, value.dtype))
            if masks and not stage.is_contraction:
                value = Choose(value.dtype, (value, neutral), tuple(masks))
            statement = self._fold(stage, t.Write(target, at, value, cuts), t.Init(target, neutral.number))
            self.after += (t.Combine(statement.tile, target, stage.reducer),)
            statements.append(statement)
        return tuple(statements)

    def _fold(self, stage: Stage, write: t.Write, init: t.Init) -> t.Compute:
        assert stage.reducer
        tile = self._whole_tile(stage)
        if stage.instruction is None:
            self.before += (init,)
            return t.Reduce(tile, (write,), stage.reducer, stage.is_contraction)
        if stage.instruction.name != "wgmma":
            tensorize.check_copy(stage, [write])
        serial = [loop for loop in self.loops[self.start :] if loop.kind == "serial"]
        first = None
        if all(loop.is_reduction or loop.extent.value == 1 for loop in serial):
            # The first product overwrites, so zeros are needed only if there is none.
            first = total(loop.symbol for loop in serial) <= 0
            at_first = {name: 0 for loop in serial for name in loop.symbol.symbols}
            skips = [
                c.substitute(at_first) for (_, is_sum), found in self.skips.items() for c in found if is_sum
            ]
            for needed in undecided([*(loop.extent >= 1 for loop in serial), *skips]):
                self.after += t.guarded([~needed], (init,))
        else:
            self.before += (init,)
        symbols = {loop.axis: loop.symbol for loop in self.loops}
        order = [name for axis in stage.tensorized for name in symbols[axis].symbols]
        return tensorize.mma(stage, tile, write, order, first)

    def _store_total(self, stage: Stage, result: Read, held: Sequence[Loop]) -> None:
        value = cast(result, stage.dtype)
        if edges := self._edges(stage):
            value = Choose(value.dtype, (value, Literal(value.dtype, 0)), tuple(edges))
        skipped = [
            c for (at, is_sum), found in self.skips.items() for c in found if at > self.start and not is_sum
        ]
        skipped += [loop.symbol < loop.extent for loop in held if loop.kind == "serial"]
        tile = replace(self._tile(stage, held), reduced=frozenset())
        self.finish += (t.Map(tile, tuple(self._writes(stage, value, skipped))),)
