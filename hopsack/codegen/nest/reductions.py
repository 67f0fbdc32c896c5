"""Writes a nest of reductions as tile IR.

    total = 0; for k: total += x[k]; combine total across threads; y = total

A reduction that is kept in registers, unrounded, is its own total and needs no last step.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hopsack.codegen.nest import tensorize
from hopsack.codegen.nest.buffers import Buffers
from hopsack.codegen.nest.nests import Loop, Nest
from hopsack.codegen.nest.writer import NestWriter
from hopsack.codegen.requirements import Requirements
from hopsack.ir.index import total, undecided
from hopsack.ir.instructions import Product
from hopsack.ir.maths import identity
from hopsack.ir.tile import statements as t
from hopsack.ir.tile.expressions import Choose, Literal, Read, cast
from hopsack.scheduler.primitives.queries import (
    fold_conditions,
    is_contraction,
    last_line,
    reduction_of,
    refusal,
)
from hopsack.scheduler.primitives.stage import Stage, decisions_of, is_output


class ReductionWriter(NestWriter):
    def __init__(self, nest: Nest, buffers: Buffers, requirements: Requirements) -> None:
        self.in_place = all(_is_its_own_total(nest, stage, buffers) for stage in nest.stages)
        self.before: t.Body = ()
        self.after: t.Body = ()
        self.accumulators: tuple[t.Buffer, ...] = ()
        self.finish: t.Body = ()
        sums = [at for at, loop in enumerate(nest.loops) if loop.kind == "serial" and loop.is_reduction]
        super().__init__(
            nest, buffers, requirements, 0 if self.in_place else min(sums, default=len(nest.loops))
        )

    def _at_start(self, body: t.Body) -> t.Body:
        body = (*self.before, *body, *self.after)
        return (t.Produce(body, self.accumulators), *self.finish) if self.accumulators else body

    def _statements(self) -> t.Body:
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
        if any(fold_conditions(stage) != fold_conditions(nest.leader) for stage in nest.stages):
            raise refusal(
                nest.leader, f"The partial reductions {list(nest.stages)} do not fold the same terms."
            )
        products = [
            self.buffers.mask_factors(x, masks) if is_contraction(s) else x
            for s, x in zip(nest.stages, bodies, strict=True)
        ]
        statements = []
        for stage, value in zip(nest.stages, self._resolve(products), strict=True):
            if self.in_place:
                target, at = self.buffers.on_chip[stage], nest.coordinates
            else:
                at = tuple(loop.symbol for loop in held)
                name = self.tree.names.new(f"{stage}_total")
                target = t.Registers(name, value.dtype, tuple(x.hi + 1 for x in at), last_line(stage))
                self.accumulators += (target,)
                self._store_total(stage, Read(value.dtype, target, at), held)
            assert isinstance(target, t.Registers)
            reducer = reduction_of(stage).reducer
            neutral = Literal(value.dtype, identity(reducer, value.dtype))
            if masks and not is_contraction(stage):
                value = Choose(value.dtype, (value, neutral), tuple(masks))
            statement = self._fold(stage, t.Write(target, at, value, cuts), t.Init(target, neutral.number))
            self.after += (t.Combine(statement.tile, target, reducer),)
            statements.append(statement)
        return tuple(statements)

    def _fold(self, stage: Stage, write: t.Write, init: t.Init) -> t.Compute:
        """The statement that folds one tile of terms.

        It also arranges for `init` to run where it is needed.
        """
        tile = self._whole_tile(stage)
        if decisions_of(stage).instruction is None:
            self.before += (init,)
            return t.Reduce(tile, (write,), reduction_of(stage).reducer, fused=is_contraction(stage))
        if not isinstance(decisions_of(stage).instruction, Product):
            tensorize.check_copy(stage, [write])
        serial = [loop for loop in self.loops[self.start :] if loop.kind == "serial"]
        first = None
        if all(loop.is_reduction or loop.extent.value == 1 for loop in serial) and self._skips_last(serial):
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
        order = [name for axis in decisions_of(stage).tensorized for name in symbols[axis].symbols]
        return tensorize.mma(stage, tile, write, order, first)

    def _skips_last(self, serial: list[Loop]) -> bool:
        """Whether the first iteration of these loops runs if any does. In a reversed loop it may not."""
        at_first = {name: 0 for loop in serial for name in loop.symbol.symbols}
        guards = (c.index for (_, is_sum), found in self.skips.items() for c in found if is_sum)
        return all((guard - guard.substitute(at_first)).hi <= 0 for guard in guards)

    def _store_total(self, stage: Stage, result: Read, held: Sequence[Loop]) -> None:
        """Adds the statement that copies a finished total from its registers to the stage's buffer."""
        value = cast(result, stage.dtype)
        if edges := self._edges(stage):
            value = Choose(value.dtype, (value, Literal(value.dtype, 0)), tuple(edges))
        skipped = [
            c for (at, is_sum), found in self.skips.items() for c in found if at > self.start and not is_sum
        ]
        # Not only those held: a loop of at most one iteration has no symbol, but may still be empty.
        inside = [loop for loop in self.loops[self.start :] if loop.kind == "serial"]
        skipped += [loop.symbol < loop.extent for loop in inside if not loop.is_reduction]
        tile = replace(self._tile(stage, held), reduced=frozenset())
        self.finish += (t.Map(tile, tuple(self._writes(stage, value, skipped))),)


def _is_its_own_total(nest: Nest, stage: Stage, buffers: Buffers) -> bool:
    """Whether the reduction can accumulate straight into the registers that its readers read."""
    in_registers = isinstance(buffers.on_chip.get(stage), t.Registers)
    plain = in_registers and not is_output(stage) and not buffers.zeroed[stage]
    return plain and stage.dtype is nest.bodies[stage].dtype
