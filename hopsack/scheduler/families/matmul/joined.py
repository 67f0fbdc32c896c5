"""Turns a sum of products into one product, so that they add up in the same registers.

    y = x @ w.T + t @ b.T     =>     y = [x, t] @ [w, b].T

TMA loads each tile from the array in which it lies. Only a short operand that TMA cannot take is copied.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from hopsack.ir.target import VECTOR_BYTES
from hopsack.scheduler.analysis.groups import live_readers
from hopsack.scheduler.analysis.indirect import behind_views
from hopsack.scheduler.analysis.products import axis_in, dimensions_of, factors, source_of
from hopsack.scheduler.analysis.subgraphs import (
    ending_with,
    follows_fold,
    live_stages,
)
from hopsack.scheduler.families.common.arrays import SEAM_BYTES, strided
from hopsack.scheduler.families.matmul.rules import can_share_kernel, uses_tensor_cores
from hopsack.scheduler.primitives.expansion import is_untouched
from hopsack.scheduler.primitives.joining import addends_of, form_of
from hopsack.scheduler.primitives.pieces import pieces_of
from hopsack.scheduler.primitives.queries import is_contraction, is_reduction
from hopsack.scheduler.primitives.schedule import Schedule
from hopsack.scheduler.primitives.stage import Stage, schedule_of

_SHORT = 8
"""A product is short if the longest has at least this many times its K."""


def join_sums_of_products(s: Schedule, is_pinned: Callable[[Stage], bool]) -> None:
    """A product that the user pins keeps its own kernel."""
    stages, inside = live_stages(s), dict[Stage, set[Stage]]()
    for stage in stages:  # the products that only this stage reads, by way of maps
        own = (x for x in stage.producers if x in inside and is_untouched(x) and live_readers(x) == [stage])
        if is_contraction(stage) and not is_pinned(stage):
            inside[stage] = {stage}
        elif not is_reduction(stage) and (found := set().union(*(inside[x] for x in own))):
            inside[stage] = found
    joined: set[Stage] = set()
    for total in reversed(inside):
        if len(inside[total] - joined) < 2:
            continue
        alike = defaultdict(list)
        for addend in addends_of(total, lambda x: x in inside and is_untouched(x)):
            product = addend.product
            if product and product in inside[total] - joined and _suits(product, addend.scale):
                alike[form_of(product)].append(product)
        products = max(alike.values(), key=len, default=[])
        if (
            len(set(products)) == len(products) > 1
            and not can_share_kernel(products)
            and _join(total, products)
        ):
            joined.update(products)


def _suits(product: Stage, scale: float) -> bool:
    """A scale would take a pass of its own over an operand that is an array."""
    dimensions = uses_tensor_cores(product) and dimensions_of(product)
    return bool(dimensions and not dimensions.groups) and (scale == 1 or follows_fold(_operand(product, 0)))


def _operand(product: Stage, side: int) -> Stage:
    return source_of(factors(product)[side])


def _join(total: Stage, products: Sequence[Stage]) -> bool:
    s, dimensions = schedule_of(total), dimensions_of(products[0])
    assert dimensions
    is_long = s.ask(_are_long, *(product.reduce_axes[0].extent for product in products))
    long = [product for product, flag in zip(products, is_long, strict=True) if flag]
    rows = []
    for side, read in enumerate(factors(products[0])):
        axes = axis_in(read, dimensions.k), axis_in(read, (dimensions.m, dimensions.n)[side])
        operands = [_operand(product, side) for product in long]
        for operand in filter(follows_fold, operands):
            behind_views(operand).compute_root()
        layouts = {(x.fits_tma, x.contiguous) for x in (strided(operand, axes) for operand in operands)}
        fits, contiguous = layouts.pop()
        if layouts or not fits or contiguous is None:
            return False
        rows.append((axes, contiguous))

    itemsize = _operand(products[0], 0).dtype.itemsize
    product = total.join_products(products, align=SEAM_BYTES // itemsize)
    for operand, (axes, contiguous) in zip(product.producers, rows, strict=True):
        for source in dict.fromkeys(piece.source for piece in pieces_of(operand)):
            layout = strided(source, axes)
            if not (layout.fits_tma and layout.contiguous == contiguous):
                copy = s.cache_read(source, "global", readers=[operand])
                copy.set_layout(order=ending_with(copy, contiguous), align=VECTOR_BYTES // itemsize)
    s.notes.append(f"{list(products)} are added up as one product, {product}, so that none is stored.")
    return True


def _are_long(*lengths: int) -> tuple[bool, ...]:
    return tuple(length * _SHORT > max(lengths) for length in lengths)
