"""Finds the M, N, K and batch axes of a matrix product, and which products and results can share a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hopsack.ir import dtypes
from hopsack.ir.graph.nodes import position
from hopsack.ir.tile.expressions import Read, uncast
from hopsack.scheduler.families.matmul.graph import own_positions, region_of
from hopsack.scheduler.primitives.queries import is_contraction, is_tf32, reduction_of
from hopsack.scheduler.primitives.stage import Stage, schedule_of

MAX_PRODUCTS = 3
_FAMILIES = (
    ({dtypes.float16}, dtypes.float32),
    ({dtypes.bfloat16}, dtypes.float32),
    ({dtypes.float8_e4m3fn, dtypes.float8_e5m2}, dtypes.float32),
    ({dtypes.int8, dtypes.uint8}, dtypes.int32),
)


@dataclass(frozen=True)
class Roles:
    """Positions among a product's `axes + reduce_axes`. Further kept axes are batches; further sums loop."""

    m: int
    n: int
    k: int


def factors(product: Stage) -> tuple[Read, Read]:
    left, right = map(uncast, reduction_of(product).body.args)
    assert isinstance(left, Read) and isinstance(right, Read)
    return left, right


def source_of(read: Read) -> Stage:
    assert isinstance(read.source, Stage)
    return read.source


def axis_in(read: Read, role: int) -> int | None:
    """Which axis of an operand moves with the product's position `role`."""
    return next((at for at, value in enumerate(read.indices) if position(role).name in value.symbols), None)


def find_roles(product: Stage) -> Roles | None:
    """M is the longest axis that only the first operand has, N likewise for the second, K the longest sum."""
    sizes = [schedule_of(product).example(axis.extent) for axis in product.axes + product.reduce_axes]
    left, right = factors(product)

    def longest(among: Sequence[int]) -> int | None:
        return max(reversed(among), key=lambda role: sizes[role], default=None)

    def only(own: Read, other: Read) -> int | None:
        kept = range(len(product.axes))
        return longest([at for at in kept if axis_in(own, at) is not None and axis_in(other, at) is None])

    m, n, k = only(left, right), only(right, left), longest(range(len(product.axes), len(sizes)))
    # With one term, an operand may have no K axis in memory, and there is nothing for tensor cores to add.
    return None if m is None or n is None or k is None or 0 in sizes or sizes[k] == 1 else Roles(m, n, k)


def uses_tensor_cores(stage: Stage) -> bool:
    if not is_contraction(stage):
        return False
    left, right = factors(stage)
    types = {left.dtype, right.dtype}
    supported = any(
        types <= family and reduction_of(stage).body.dtype is total for family, total in _FAMILIES
    )
    supported = supported or (is_tf32(stage) and types == {dtypes.float32})
    return supported and left.source is not right.source and find_roles(stage) is not None


def can_share_kernel(products: Sequence[Stage]) -> bool:
    """Products of one shape and type, with an operand in common, can share its tiles."""
    first = products[0]

    def pattern(product: Stage) -> object:
        # Sizes that are named can be assumed equal; others must be so already.
        extents = (axis.extent for axis in product.axes + product.reduce_axes)
        sizes = [
            schedule_of(product).example(x) if not x.terms or (x.atom and not x.atom.args) else str(x)
            for x in extents
        ]
        return sizes, find_roles(product), [read.dtype for read in factors(product)]

    sides = [
        {(read.source, read.indices) for read in side} for side in zip(*map(factors, products), strict=True)
    ]
    uses = [source for side in sides for source, _ in side]
    alike = all(pattern(product) == pattern(first) for product in products)
    return (
        len(products) <= MAX_PRODUCTS and alike and min(map(len, sides)) == 1 and len(set(uses)) == len(uses)
    )


def orientation(products: Sequence[Stage], roots: Sequence[Stage], root: Stage) -> tuple[int, ...] | None:
    """The axis of `root` for each of the products', if it is a pointwise function of them."""
    if root in products:
        return tuple(range(len(root.shape)))
    region = region_of({root: own_positions(root)}, roots)
    found = {region.axes_of(product) for product in products if product in region.sources}
    if len(found) != 1 or (axes := found.pop()) is None or len(axes) != len(root.shape):
        return None
    # An axis of size 1 is read at 0, and pairs with any other that is left over.
    spare = [at for at in range(len(axes)) if at not in axes]
    order = tuple(spare.pop(0) if at is None else at for at in axes)
    own = next(product for product in products if product in region.sources)
    return order if all(root.shape[at] is size for at, size in zip(order, own.shape, strict=True)) else None


def can_fuse_epilogue(products: Sequence[Stage], roots: Sequence[Stage]) -> bool:
    """Whether one kernel can finish `roots` on the tiles of `products`.

    Each must be a pointwise function of them. Where the epilogue reads one of its own results, that read
    is redirected to registers, so no other kernel may compute the stage that makes it.
    """
    if any(orientation(products, roots, root) is None for root in roots):
        return False
    epilogue = region_of({root: own_positions(root) for root in roots}, roots)
    return all(epilogue.private_readers(root, roots) is not None for root in roots)
