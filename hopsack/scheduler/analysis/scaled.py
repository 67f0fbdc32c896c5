"""Finds the sums of short matrix products, as in a product with a scale for each block of K.

    p[m, n, g] = sum(k < 128: a[m, g, k] * b[n, g, k]);   y[m, n] = sum(g: p[m, n, g] * scale[m, n, g])

Such a sum is tiled as one product, whose K is `g` and `k`. Each step's `p` stays in registers.
"""

from __future__ import annotations

from dataclasses import dataclass

from hopsack.ir.graph.nodes import position
from hopsack.ir.index import Index
from hopsack.ir.instructions import WGMMA
from hopsack.ir.tile.expressions import Read, uncast
from hopsack.scheduler.analysis.accesses import assume_exactly
from hopsack.scheduler.analysis.subgraphs import is_needed, own_positions
from hopsack.scheduler.primitives.absorb import is_absorbed
from hopsack.scheduler.primitives.definitions import Contraction, Reduction
from hopsack.scheduler.primitives.queries import is_contraction, links_of, reduction_of
from hopsack.scheduler.primitives.stage import Stage, definition_of, schedule_of
from hopsack.scheduler.primitives.windows import is_stored

MOST_BLOCK_BYTES = 256
"""One slot of a ring holds a whole block of K."""
_MOST_STAGES = 16
"""At most this many maps of a term's shape may lie between the product and the sum."""


@dataclass(frozen=True, eq=False)
class ScaledSum:
    product: Stage
    at: tuple[Index, ...]
    """Where a term of the sum reads the product."""
    maps: tuple[Stage, ...]
    """The maps of a term's shape that it is computed from, which are too large to store."""

    @property
    def block(self) -> int:
        """How much of K has one scale. This fixes that size."""
        s, size = schedule_of(self.product), self.product.reduce_axes[0].extent
        assume_exactly(s, size)
        return int(s.facts.knowledge.resolve(size))


def has_tensor_core_types(product: Stage) -> bool:
    return isinstance(found := definition_of(product), Contraction) and found.has_tensor_core_types


def scaled_sum(total: Stage) -> ScaledSum | None:
    """`total` as a sum over the blocks of a product that tensor cores can take, and that only it reads."""
    fold = definition_of(total)
    if not isinstance(fold, Reduction) or (isinstance(fold, Contraction) and fold.has_tensor_core_types):
        return None
    if fold.reducer != "add" or len(fold.axes) != 1 or fold.conditions or len(total.axes) < 2:
        return None
    term = (*own_positions(total), position(len(total.axes)))
    found: dict[tuple[Stage, tuple[Index, ...]], tuple[Stage, ...]] = {}
    pending, maps = [(total, term, tuple[Stage, ...]())], dict[Stage, None]()
    for _ in range(_MOST_STAGES):
        stage, at, path = pending.pop() if pending else (None, (), ())
        for link in links_of(stage) if stage else ():
            source, indices = link.source, link.at(at)
            if is_contraction(source) and not is_stored(source):
                found[source, indices] = (*found.get((source, indices), ()), *path)
            elif is_absorbed(source) and len(source.axes) == len(term) and not link.is_conditional:
                pending.append((source, indices, (*path, source)))
                maps[source] = None
    if pending or len(found) != 1:
        return None
    (((product, at), between),) = found.items()
    s, inside = schedule_of(total), {total, *between}
    sizes = dict(zip(term, (*total.shape, fold.axes[0].extent), strict=True))
    is_whole = len(set(at)) == len(at) == len(term)
    is_whole &= all(sizes.get(value) is size for value, size in zip(at, product.shape, strict=True))
    if not (is_whole and _is_one_block(product, at.index(term[-1]))):
        return None
    readers = (reader for stage in (product, *between) for reader in s.readers_of(stage))
    is_private = all(x in inside or not is_needed(x) for x in readers)
    is_plain = not any(
        link.is_conditional for x in inside for link in links_of(x) if link.source in (product, *between)
    )
    return ScaledSum(product, at, tuple(maps)) if is_private and is_plain else None


def _is_one_block(product: Stage, blocks: int) -> bool:
    """Whether both operands move with the axis `blocks`, and the product's own sum is one step of wgmmas."""
    operands = [x for x in map(uncast, reduction_of(product).body.args) if isinstance(x, Read)]
    if len(operands) != 2 or len(product.reduce_axes) != 1 or not has_tensor_core_types(product):
        return False
    moves = all(position(blocks) in set(read.indices) for read in operands)
    return moves and schedule_of(product).ask(
        _fits_a_slot, product.reduce_axes[0].extent * operands[0].dtype.itemsize
    )


def _fits_a_slot(row_bytes: int) -> bool:
    return 0 < row_bytes <= MOST_BLOCK_BYTES and row_bytes % WGMMA.k_bytes == 0


def nested_in(total: Stage) -> tuple[Stage, ...]:
    """The stages that are computed step by step inside a scaled sum. Any other stage has none."""
    return (found.product, *found.maps) if (found := scaled_sum(total)) else ()
