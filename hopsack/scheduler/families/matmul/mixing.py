"""An epilogue that mixes the columns of its own tile, as a rotary embedding or a norm of each head does.

    q = x @ w.T                                     for tile:
    y[m, h, d] = f(q[m, 64h + d],           =>        q_shared = the tile, after its pointwise epilogue
                   q[m, 64h + (d + 32) % 64])         for m, (h, d) in the tile: y = f(q_shared, ...)

The kernel's root is then `y`, which may be a scatter, and whose axes are fused into the product's M and N.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hopsack.ir.graph.nodes import position
from hopsack.ir.index import ONE, ZERO, Index, product, symbols_in, values_taken
from hopsack.ir.symbols import SymbolKind
from hopsack.ir.tile.expressions import Read, reads
from hopsack.ir.tile.statements import Names
from hopsack.scheduler.analysis.products import source_of
from hopsack.scheduler.analysis.segment import Position, Segment, is_unit
from hopsack.scheduler.analysis.subgraphs import own_positions, subgraph_of
from hopsack.scheduler.families.common.arrays import Side
from hopsack.scheduler.families.matmul.geometry import Geometry
from hopsack.scheduler.families.matmul.on_chip import fold_by_warps
from hopsack.scheduler.families.matmul.problem import Problem
from hopsack.scheduler.families.matmul.traits import Traits
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.inline import Inliner
from hopsack.scheduler.primitives.queries import is_reduction
from hopsack.scheduler.primitives.stage import Stage, home_of, schedule_of
from hopsack.scheduler.primitives.windows import is_stored

MOST_ROWS = 64
"""With more rows, the tensor cores would idle for longer during this epilogue than a launch takes."""
_SPANS = range(8, 257, 8)
"""The widths of the runs of columns that an epilogue may mix. Every tile's N is one of them."""


@dataclass(frozen=True, eq=False)
class Mixing:
    """Kernels after a product, which can be computed on its tiles."""

    segments: Sequence[Segment]
    along: Mapping[Side, Sequence[int]]
    """The axes of the last one's root that make up M and N."""
    span: int
    """Each result reads only the run of so many columns in which it lies."""
    operations: int
    """About how many instructions they take for one element."""

    @property
    def root(self) -> Stage:
        return self.segments[-1].leader

    def applied(self, traits: Traits) -> Traits:
        """The product's traits with this epilogue, whose inputs are all loaded by threads."""
        ((itemsize, _, _),) = traits.results
        operations = traits.operations + self.operations
        return replace(
            traits, results=((itemsize, "n", False),), extras=(), operations=operations, span=self.span
        )


def mixing_after(segment: Segment, problem: Problem) -> Mixing | None:
    """The longest chain of the segment's neighbours that its tiles can finish, if it has few rows."""
    (result, *others), s = problem.results, problem.schedule
    chains = segment.neighbours.after.get(home_of(result.stage), ())
    batch = (size for at, size in enumerate(result.stage.shape) if at not in result.along.values())
    if not chains or others or problem.grouped or not all(is_unit(s, size) for size in batch):
        return None
    found = next(filter(None, (_mixing(chain, result.stage, result.along) for chain in chains)), None)
    return found if found and s.holds(problem.m <= MOST_ROWS) else None


def _mixing(chain: Sequence[Segment], tile: Stage, plane: Mapping[Side, int]) -> Mixing | None:
    root, resolve = chain[-1].leader, schedule_of(tile).facts.knowledge.resolve
    if is_reduction(root) or (found := _reads_of(tile, chain, own_positions(root))) is None:
        return None
    sizes = list(map(resolve, root.shape))
    columns = symbols_in(read.indices[plane["n"]] for read in found)
    n = [at for at, size in enumerate(sizes) if position(at).name in columns and size is not ONE]
    along: dict[Side, list[int]] = {"m": [at for at in range(len(sizes)) if at not in n], "n": n}
    for side, axes in along.items():
        if not axes or product(sizes[at] for at in axes) is not resolve(tile.shape[plane[side]]):
            return None
    row = ZERO if resolve(tile.shape[plane["m"]]) is ONE else SymbolKind.PROBE.symbol("row")
    for span in _SPANS:
        first = SymbolKind.PROBE.symbol("run") * span
        column = first + SymbolKind.PROBE.symbol("column", span - 1)
        at = _digits(row, along["m"], sizes) | _digits(column, n, sizes)
        found = _reads_of(tile, chain, tuple(at[axis] for axis in range(len(sizes))))
        if not found or any(read.indices[plane["m"]] is not row for read in found):
            return None
        taken = [_values(read.indices[plane["n"]] - first, read) for read in found]
        if None not in taken and set().union(*filter(None, taken)) == set(range(span)):
            roots = {segment.leader: own_positions(segment.leader) for segment in chain}
            return Mixing(chain, along, span, subgraph_of(roots, roots).operations)
    return None


def _digits(flat: Index, axes: Sequence[int], sizes: Sequence[Index]) -> dict[int, Index]:
    """The position along each of `axes`, in a loop that fuses them and is at `flat`."""
    found = {}
    for axis in reversed(axes[1:]):
        found[axis], flat = flat % sizes[axis], flat // sizes[axis]
    return {axes[0]: flat, **found}


def _reads_of(tile: Stage, chain: Sequence[Segment], at: Position) -> list[Read] | None:
    """Where the chain reads `tile` for one element of its root. None if it needs two rows of a reduction."""
    s, inner = schedule_of(tile), {home_of(tile), *(segment.leader for segment in chain)}

    def is_inlined(stage: Stage, _: object) -> bool:
        return stage is not tile and not is_reduction(stage) and (stage in inner or not is_stored(stage))

    inliner, resolve = Inliner(is_inlined, s.facts.knowledge.substitution, Names()), s.facts.knowledge.resolve
    found, pending, rows = [], [(chain[-1].leader, at)], dict[Stage, Position]()
    while pending:
        for read in reads([inliner.body(*pending.pop())]):
            stage = source_of(read)
            if stage is tile:
                found.append(read)
            elif stage in rows and rows[stage] != read.indices:
                return None
            elif is_reduction(stage) and stage not in rows and (stage in inner or not is_stored(stage)):
                rows[stage] = read.indices
                extents = (resolve(axis.extent).hi for axis in stage.reduce_axes)
                terms = (SymbolKind.PROBE.symbol(f"term{n}", max(x - 1, 0)) for n, x in enumerate(extents))
                pending.append((stage, (*read.indices, *terms)))
    return found


def _values(offset: Index, read: Read) -> set[int] | None:
    """The values that `offset` has where `read` happens, or None if they are too many."""
    guards = [guard for guard in read.guards if guard.symbols <= offset.symbols]
    taken = None if SymbolKind.UNKNOWN.occurs_in(offset) else values_taken(offset, guards)
    return None if taken is None else set(taken)


def keep_on_chip(mixing: Mixing, result: Stage) -> Stage:
    """Gives up the arrays between the product's `result` and the root. Returns the tile for that result."""
    for stage in dict.fromkeys((home_of(result), result, *(x.leader for x in mixing.segments[:-1]))):
        stage.compute_inline()
    s = schedule_of(result)
    return s.cache_write(result, "shared", readers=s.readers_of(result))


def fused_axes(mixing: Mixing) -> dict[Side, Axis]:
    """The loops of the root along M and N."""
    root = mixing.root
    axes = {side: [root.axes[at] for at in along] for side, along in mixing.along.items()}
    root.reorder(*axes["m"], *axes["n"])
    return {side: root.fuse(*own) for side, own in axes.items()}


def fold_in_tile(mixing: Mixing, geometry: Geometry, loop: Axis) -> None:
    """Computes the reductions of the epilogue in a `loop` of the root, which is around one block's part."""
    for fold in (fold for segment in mixing.segments for fold in segment.reductions):
        fold_by_warps(fold, geometry, mixing.root, loop, steps=1)
