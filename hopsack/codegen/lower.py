"""Lowers a schedule to a module of kernel IR. This is the list of passes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from hopsack.codegen.distribute import distribute
from hopsack.codegen.interface import describe, narrow_conditions
from hopsack.codegen.nest.atomics import clearing_kernels
from hopsack.codegen.nest.kernel import build_nest
from hopsack.codegen.nest.placement import place
from hopsack.codegen.nest.tree import Tree
from hopsack.codegen.passes.assign_layouts import assign_layouts
from hopsack.codegen.passes.check_unrolling import check_unrolling
from hopsack.codegen.passes.form_rings import form_rings
from hopsack.codegen.passes.insert_sync import insert_sync
from hopsack.codegen.passes.lay_out_shared import lay_out_shared
from hopsack.codegen.passes.plan_shared import plan_shared
from hopsack.codegen.passes.split_roles import split_roles
from hopsack.codegen.requirements import Requirements
from hopsack.ir.index import symbols_in
from hopsack.ir.kernel import printer
from hopsack.ir.kernel.statements import Module
from hopsack.ir.kernel.verify import verify
from hopsack.ir.tile import printer as tile_printer
from hopsack.ir.tile import verify as tile_verify
from hopsack.ir.tile.statements import TileKernel
from hopsack.scheduler.primitives.schedule import Schedule

VERIFY_TILE_IR = False
"""Whether tile IR is verified after each pass. The tests set this; it finds faults of the compiler alone."""


@dataclass(frozen=True)
class Lowered:
    module: Module
    roots: tuple[str, ...]
    """The stage that each kernel is built around; "" for one that `debug` adds to look for NaN."""
    tiled: tuple[TileKernel, ...]
    clears: frozenset[str] = frozenset()
    """The names of the kernels that only set an array to a reduction's identity, ahead of its atomics."""

    @property
    def loop_nest(self) -> str:
        return "\n\n".join(map(tile_printer.show, self.tiled))


def lower(
    schedule: Schedule, *, wide: bool = False, dump: Callable[[int, str, str, str], None] | None = None
) -> Lowered:
    """Runs every pass on each kernel of `schedule`. `wide` allows 64-bit indices.

    After each pass, `dump` gets the kernel's number and name, the pass's name, and the program.
    """
    requirements, placement = Requirements(schedule), place(schedule)
    passes: dict[str, Callable[[TileKernel], TileKernel]] = {
        "assign_layouts": assign_layouts,
        "lay_out_shared": lay_out_shared,
        "form_rings": form_rings,
        "plan_shared": lambda kernel: plan_shared(kernel, schedule.target),
        "split_roles": split_roles,
        "insert_sync": insert_sync,
        "check_unrolling": check_unrolling,
    }

    def inspect(number: int, tiled: TileKernel, done: Sequence[str]) -> None:
        if dump:
            dump(number, tiled.name, done[-1], tile_printer.show(tiled))
        if VERIFY_TILE_IR:
            at_launch = symbols_in(map(requirements.knowledge.resolve, schedule.symbols.values()))
            tile_verify.verify(tiled, done, at_launch)

    trees = [Tree(root, placement) for root in placement.kernels]
    kernels, roots, nests, own_nest, clears = [], [], [], {}, set()
    for number, (tree, tiled, is_clear) in enumerate(_launches(trees, requirements)):
        done = ["build_nest"]
        inspect(number, tiled, done)
        for name, run in passes.items():
            tiled = run(tiled)
            done.append(name)
            inspect(number, tiled, done)
        kernel = distribute(tiled, schedule.target, requirements, wide)
        if dump:
            dump(number, tiled.name, "distribute", printer.show(kernel))
        verify(kernel)
        kernels.append(kernel)
        roots.append(tree.root.name)
        nests.append(tiled)
        if is_clear:
            clears.add(tiled.name)
        else:
            own_nest[tree] = tiled
    spec = describe(schedule, trees, list(own_nest.values()), kernels, requirements, wide)
    return Lowered(Module(spec, tuple(kernels)), tuple(roots), tuple(nests), frozenset(clears))


def _launches(trees: Iterable[Tree], requirements: Requirements) -> Iterator[tuple[Tree, TileKernel, bool]]:
    """Each kernel in launch order, with its tree and whether it only clears an array."""
    for tree in trees:
        yield from ((tree, kernel, True) for kernel in clearing_kernels(tree))
        yield tree, build_nest(tree, requirements), False


def needs_wide(schedule: Schedule, values: Mapping[str, int]) -> bool:
    """Whether some index needs 64 bits, given the value of every size and stride."""
    return not all(condition.evaluate(values) for condition in narrow_conditions(schedule))
