"""An epilogue that mixes the columns of its own tile, as a rotary embedding or a norm of each head does.

    q = x @ w.T                                     for tile:
    y[m, h, d] = f(q[m, 64h + d],           =>        q_shared = the tile, after its pointwise epilogue
                   q[m, 64h + (d + 32) % 64])         for m, (h, d) in the tile: y = f(q_shared, ...)

The kernel's root is then `y`, which may be a scatter, and whose axes are fused into the product's M and N.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from math import gcd, prod

from hopsack.ir.graph.nodes import position
from hopsack.ir.index import ONE, ZERO, Index, product, symbols_in
from hopsack.ir.points import values_taken
from hopsack.ir.symbols import SymbolKind
from hopsack.ir.target import WARP
from hopsack.ir.tile.expressions import Read, reads
from hopsack.ir.tile.statements import Names
from hopsack.scheduler.analysis.accesses import assume_exactly, assume_multiple
from hopsack.scheduler.analysis.products import dimensions_of, source_of
from hopsack.scheduler.analysis.segment import Position, Segment, is_unit
from hopsack.scheduler.analysis.sizes import is_length
from hopsack.scheduler.analysis.subgraphs import own_positions, subgraph_under
from hopsack.scheduler.families.common.arrays import Result, Side
from hopsack.scheduler.families.matmul.geometry import Geometry
from hopsack.scheduler.families.matmul.on_chip import VECTOR, Sweep, fold_by_warps
from hopsack.scheduler.families.matmul.problem import Problem
from hopsack.scheduler.families.matmul.traits import ResultTraits, Traits
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.inline import Inliner
from hopsack.scheduler.primitives.queries import is_reduction
from hopsack.scheduler.primitives.stage import Stage, home_of, schedule_of
from hopsack.scheduler.primitives.windows import is_stored

_MOST_ROWS = 64
"""With more rows, the tensor cores would idle for longer during this epilogue than a launch takes."""
_SPANS = range(8, 257, 8)
"""The widths of the runs of columns that an epilogue may mix. Every tile's N is one of them."""
_ROW, _COLUMN = SymbolKind.PROBE.symbol("row"), SymbolKind.PROBE.symbol("column")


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
        (result,) = traits.results
        tile = ResultTraits(result.itemsize, contiguous="n", fits_tma=False)
        operations = traits.operations + self.operations
        return replace(traits, results=(tile,), extras=(), operations=operations, span=self.span)


def may_mix(segment: Segment) -> bool:
    """Whether the segment has trails, and so few rows that they are worth a look."""
    first = next(iter(segment.products))
    found = dimensions_of(first) if any(segment.neighbours.after.values()) else None
    return found is not None and segment.schedule.holds(first.shape[found.m] <= _MOST_ROWS)


def mixing_after(segment: Segment, problem: Problem) -> Mixing | None:
    """The longest trail of the segment's neighbours that its tiles can finish, if it has few rows."""
    (result, *others), s = problem.results, problem.schedule
    trails = segment.neighbours.after.get(home_of(result.stage), ())
    batch = (size for at, size in enumerate(result.stage.shape) if at not in result.along.values())
    if (
        not (trails and may_mix(segment))
        or others
        or problem.grouped
        or not all(is_unit(s, size) for size in batch)
    ):
        return None
    for trail in trails:
        along = _axes_along(trail, result)
        if along and (span := _span(trail, result, along)):
            roots = [link.leader for link in trail]
            return Mixing(trail, along, span, subgraph_under(*roots, through=roots).operations)
    return None


def _axes_along(trail: Sequence[Segment], result: Result) -> dict[Side, list[int]] | None:
    """The axes of the trail's root that move its reads along N, and the others, if they are as long as M."""
    root, s = trail[-1].leader, schedule_of(result.stage)
    if is_reduction(root) or not (found := _reads_of(result.stage, trail, own_positions(root))):
        return None
    columns, axes = symbols_in(read.indices[result.along["n"]] for read in found), range(len(root.shape))
    units = [at for at in axes if is_unit(s, root.shape[at])]
    n = [at for at in axes if position(at).name in columns and at not in units]
    m = [at for at in axes if at not in (*n, *units)]
    along: dict[Side, list[int]] = {"m": m or units[-1:], "n": n}
    sizes = {side: product(root.shape[at] for at in own) for side, own in along.items()}
    fits = all(own and s.holds(sizes[x] == result.stage.shape[result.along[x]]) for x, own in along.items())
    return along if fits else None


def _settle_heads(root: Stage, axes: Sequence[int], n: Index) -> int:
    """Records the facts by which these axes of the root are known to make up `n`. Returns a head's size.

    A head is what N is split into, or else all of a narrow N. Where there is none, its size is 1.
    """
    s, sizes = schedule_of(root), [root.shape[at] for at in axes]
    head = product(sizes[1:] or sizes)
    if is_length(s, head) or not s.ask(_fits_a_span, head):
        return 1
    assume_exactly(s, head)
    assume_multiple(s, n, s.example(head))
    if s.facts.knowledge.resolve(product(sizes) - n) is not ZERO:  # a cache names its own count of heads
        assume_exactly(s, product(sizes) + n)
    return s.example(head)


def _span(trail: Sequence[Segment], result: Result, along: Mapping[Side, Sequence[int]]) -> int | None:
    """The narrowest run of columns whose results need all of it and nothing else, each in its own row."""
    root, tile, plane = trail[-1].leader, result.stage, result.along
    if any(link.reductions for link in trail) and len(along["m"]) > 1:  # their rows would be no box
        return None
    head = _settle_heads(root, along["n"], tile.shape[plane["n"]])
    resolve = schedule_of(tile).facts.knowledge.resolve
    sizes = list(map(resolve, root.shape))
    whole = {side: resolve(tile.shape[at]) for side, at in plane.items()}
    if any(product(sizes[at] for at in axes) is not whole[side] for side, axes in along.items()):
        return None
    at = _digits(_ROW, along["m"], sizes) | _digits(_COLUMN, along["n"], sizes)
    found = _reads_of(tile, trail, tuple(at.get(axis, ZERO) for axis in range(len(sizes))))
    if not found or not _stay_in_row(found, plane, is_lone=whole["m"] is ONE):
        return None
    fits = cache(partial(_stay_in_tile, found, plane["n"], whole["n"]))
    spans = (span for span in _SPANS if span % head == 0)
    return next((span for span in spans if all(map(fits, range(span, _SPANS.stop, span)))), None)


def _fits_a_span(columns: int) -> bool:
    return columns > 0 and any(span % columns == 0 for span in _SPANS)


def _stay_in_row(found: Sequence[Read], plane: Mapping[Side, int], *, is_lone: bool) -> bool:
    """Whether every result reads just its own row of the product. A lone row may be read at 0."""
    rows = {read.indices[plane["m"]] for read in found}
    batch = {at for read in found for axis, at in enumerate(read.indices) if axis not in plane.values()}
    is_cut = _ROW.name in symbols_in(guard for read in found for guard in read.guards)
    return (rows == {_ROW} or (is_lone and rows == {ZERO})) and batch <= {ZERO} and not is_cut


def _stay_in_tile(found: Sequence[Read], axis: int, n: Index, width: int) -> bool:
    """Whether, for a tile of so many columns, these reads take just its own, of the `n` along `axis`."""
    first, taken = ZERO if n.hi <= width else SymbolKind.PROBE.symbol("tile") * width, set[int]()
    column = {_COLUMN.name: first + SymbolKind.PROBE.symbol("inside", width - 1)}
    for read in found:
        offset = read.indices[axis].substitute(column) - first
        guards = [
            x for x in (guard.substitute(column) for guard in read.guards) if x.symbols <= offset.symbols
        ]
        if SymbolKind.UNKNOWN.occurs_in(offset) or (values := values_taken(offset, guards)) is None:
            return False
        taken.update(values)
    return taken == set(range(width))


def _digits(flat: Index, axes: Sequence[int], sizes: Sequence[Index]) -> dict[int, Index]:
    """The position along each of `axes`, in a loop that fuses them and is at `flat`."""
    found = {}
    for axis in reversed(axes[1:]):
        found[axis], flat = flat % sizes[axis], flat // sizes[axis]
    return {axes[0]: flat, **found}


def _reads_of(tile: Stage, trail: Sequence[Segment], at: Position) -> list[Read] | None:
    """Where the trail reads `tile` for one element of its root.

    None if it needs two rows of a reduction, or has one whose terms no tile holds.
    """
    s, inner = schedule_of(tile), {home_of(tile), *(segment.leader for segment in trail)}

    def is_inlined(stage: Stage, _: object) -> bool:
        return stage is not tile and not is_reduction(stage) and (stage in inner or not is_stored(stage))

    inliner, resolve = Inliner(is_inlined, s.facts.knowledge.substitution, Names()), s.facts.knowledge.resolve
    found, pending, rows = [], [(trail[-1].leader, at)], dict[Stage, Position]()
    while pending:
        for read in reads([inliner.body(*pending.pop())]):
            stage = source_of(read)
            if stage is tile:
                found.append(read)
            elif stage in rows and rows[stage] != read.indices:
                return None
            elif is_reduction(stage) and stage not in rows and (stage in inner or not is_stored(stage)):
                rows[stage] = read.indices
                counts = [resolve(axis.extent).value or 0 for axis in stage.reduce_axes]
                if not 0 < prod(counts) <= _SPANS[-1]:
                    return None
                terms = (SymbolKind.PROBE.symbol(f"term{n}", count - 1) for n, count in enumerate(counts))
                pending.append((stage, (*read.indices, *terms)))
    return found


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
        # Lanes and vectors divide the terms, since a tile on chip has no elements past them to mask.
        terms = int(product(schedule_of(fold).facts.knowledge.resolve(x.extent) for x in fold.reduce_axes))
        lanes = gcd(terms, WARP)
        fold_by_warps(fold, Sweep(lanes, gcd(terms // lanes, VECTOR), 1), geometry, mixing.root, loop)
