"""Lowers a schedule to a module of kernel IR. This is the list of passes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from hopsack.codegen.distribute import distribute
from hopsack.codegen.excerpt import Excerpt
from hopsack.codegen.interface import describe_kernel, link, narrow_conditions
from hopsack.codegen.nest.atomics import clearing_kernels
from hopsack.codegen.nest.kernel import build_nest
from hopsack.codegen.nest.placement import place
from hopsack.codegen.nest.titles import title_of
from hopsack.codegen.nest.tree import Tree
from hopsack.codegen.passes.assign_layouts import assign_layouts
from hopsack.codegen.passes.check_unrolling import check_unrolling
from hopsack.codegen.passes.form_rings import form_rings
from hopsack.codegen.passes.insert_sync import insert_sync
from hopsack.codegen.passes.lag_products import lag_products
from hopsack.codegen.passes.lay_out_shared import lay_out_shared
from hopsack.codegen.passes.plan_shared import plan_shared
from hopsack.codegen.passes.split_roles import split_roles
from hopsack.codegen.passes.stagger_products import stagger_products
from hopsack.codegen.requirements import Requirements
from hopsack.ir.index import symbols_in
from hopsack.ir.kernel import printer
from hopsack.ir.kernel.statements import Module
from hopsack.ir.kernel.verify import verify
from hopsack.ir.tile import printer as tile_printer
from hopsack.ir.tile import verify as tile_verify
from hopsack.ir.tile.statements import TileKernel
from hopsack.scheduler.primitives.schedule import Schedule

Dump: TypeAlias = Callable[[int, str, str, str], None]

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


def lower(schedule: Schedule, *, wide: bool = False, dump: Dump | None = None) -> Lowered:
    """Runs every pass on each kernel of `schedule`, under the user's names. `wide` allows 64-bit indices.

    After each pass, `dump` gets the kernel's number and name, the pass's name, and the program.
    """
    placement, parts, count = place(schedule), [], 0
    for tree in [Tree(root, placement) for root in placement.kernels]:
        parts.append(_lower_tree(tree, wide, dump, count))
        count += len(parts[-1].roots)
    spec = link(schedule, placement, [part.module.spec for part in parts], wide)
    kernels = zip((kernel for part in parts for kernel in part.module.kernels), spec.launches, strict=True)
    return Lowered(
        Module(spec, tuple(replace(kernel, launch=launch) for kernel, launch in kernels)),
        tuple(root for part in parts for root in part.roots),
        tuple(tiled for part in parts for tiled in part.tiled),
        frozenset(name for part in parts for name in part.clears),
    )


def lower_excerpt(excerpt: Excerpt) -> Module:
    """The kernel that programs share, named for what it computes, after any that clear its arrays."""
    tree = Tree(*excerpt.rebuilt())
    module = _lower_tree(tree, excerpt.wide).module
    names = ["hs_clear"] * (len(module.kernels) - 1) + [title_of(tree)]
    kernels = tuple(
        replace(kernel, launch=replace(kernel.launch, name=name))
        for kernel, name in zip(module.kernels, names, strict=True)
    )
    return Module(replace(module.spec, launches=tuple(kernel.launch for kernel in kernels)), kernels)


def _lower_tree(tree: Tree, wide: bool, dump: Dump | None = None, first: int = 0) -> Lowered:
    """One kernel, after any that clear its arrays. `dump` numbers them from `first`."""
    target, requirements = tree.schedule.target, Requirements(tree.schedule)
    passes: dict[str, Callable[[TileKernel], TileKernel]] = {
        "assign_layouts": assign_layouts,
        "lay_out_shared": lay_out_shared,
        "lag_products": lag_products,
        "form_rings": form_rings,
        "plan_shared": lambda kernel: plan_shared(kernel, target),
        "split_roles": split_roles,
        "insert_sync": insert_sync,
        "stagger_products": stagger_products,
        "check_unrolling": check_unrolling,
    }

    def inspect(number: int, tiled: TileKernel, done: Sequence[str]) -> None:
        if dump:
            dump(number, tiled.name, done[-1], tile_printer.show(tiled))
        if VERIFY_TILE_IR:
            at_launch = symbols_in(map(requirements.knowledge.resolve, tree.schedule.symbols.values()))
            tile_verify.verify(tiled, done, at_launch)

    kernels, nests = [], []
    for number, tiled in enumerate(_launches(tree, requirements), first):
        done = ["build_nest"]
        inspect(number, tiled, done)
        for name, run in passes.items():
            tiled = run(tiled)
            done.append(name)
            inspect(number, tiled, done)
        kernel = distribute(tiled, target, requirements, wide)
        if dump:
            dump(number, tiled.name, "distribute", printer.show(kernel))
        verify(kernel)
        kernels.append(kernel)
        nests.append(tiled)
    spec = describe_kernel(tree, nests[-1], [kernel.launch for kernel in kernels], requirements)
    clears = frozenset(tiled.name for tiled in nests[:-1])
    return Lowered(Module(spec, tuple(kernels)), (tree.root.name,) * len(nests), tuple(nests), clears)


def _launches(tree: Tree, requirements: Requirements) -> Iterator[TileKernel]:
    yield from clearing_kernels(tree)
    yield build_nest(tree, requirements)


def needs_wide(schedule: Schedule, values: Mapping[str, int]) -> bool:
    """Whether some index needs 64 bits, given the value of every size and stride."""
    return not all(condition.evaluate(values) for condition in narrow_conditions(schedule))
