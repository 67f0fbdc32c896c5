"""Gives a fusion's results exactly the strides that PyTorch's tracer gave them.

A program's outputs are row-major. So a result is stored with its axes in the order that they have in
memory, and is then viewed with the traced strides. Those of axes of size 1 count too: they move no
element, but PyTorch chooses the layout of later results by them, and the graph's views rely on that.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

import hopsack as hs
from hopsack.torch.examples import hint, hinted_shape


@dataclass(frozen=True)
class Layout:
    """How to store a result, and how to make the traced tensor of what was stored, at any dynamic size."""

    order: tuple[int, ...]
    """The axes from the outermost in memory to the innermost."""
    spans: tuple[int | None, ...]
    """For each axis, the `k` for which its stride is the number of elements in the axes `order[k:]`."""
    fixed: tuple[int, ...]
    """For each axis, the stride that it has if its entry in `spans` is None."""

    @property
    def is_permuted(self) -> bool:
        return self.order != tuple(range(len(self.order)))

    @property
    def is_row_major(self) -> bool:
        return not self.is_permuted and self.spans == tuple(range(1, len(self.order) + 1))

    def restore(self, stored: Any) -> Any:
        """The traced tensor, from the row-major one whose axes are in `order`."""
        sizes, steps = stored.shape, stored.stride()
        counts = (max(sizes[0], 1) * steps[0], *steps)
        shape = [sizes[self.order.index(axis)] for axis in range(len(sizes))]
        strides = [fixed if k is None else counts[k] for k, fixed in zip(self.spans, self.fixed, strict=True)]
        # Autograd forbids changing a result in place if it is a view.
        return stored.as_strided(shape, strides).detach()

    def copy(self, tensor: Any) -> Any:
        """A tensor of any strides, with the traced ones."""
        return self.restore(tensor.permute(self.order).clone(memory_format=torch.contiguous_format))


def layout_of(traced: Any) -> Layout:
    """The layout of a fake tensor, or a `DefinitionError` if a fusion cannot give it."""
    shape, strides = hinted_shape(traced), tuple(map(hint, traced.stride()))
    if any(
        n < 2 and not statically_known_true(size == n) for size, n in zip(traced.shape, shape, strict=True)
    ):
        raise hs.DefinitionError("a dynamic size is 0 or 1, which hides the order of the axes")
    # An axis of size 0 or 1 may have any stride, so it keeps its place in the order.
    by_stride = iter(sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda a: -strides[a]))
    order = tuple(next(by_stride) if size > 1 else axis for axis, size in enumerate(shape))
    sizes = [traced.shape[axis] for axis in order]

    def span(axis: int) -> int | None:
        stride, own = traced.stride(axis), order.index(axis) + 1
        if shape[axis] > 1 and 0 not in shape:
            if strides[axis] != prod(map(hint, sizes[own:])):
                raise hs.DefinitionError("its result is not dense")
            return own
        for k in (own, *range(len(order) + 1)):
            if _spans(stride, sizes[k:]):
                return k
        if not statically_known_true(stride == strides[axis]):
            raise hs.DefinitionError("a stride of its result does not follow from its sizes")
        return None

    return Layout(order, tuple(map(span, range(len(shape)))), strides)


def _spans(stride: Any, sizes: list[Any]) -> bool:
    """Whether `stride` steps over axes of these sizes. PyTorch counts an empty axis as one element."""
    sizes = [size for size in sizes if hint(size)]
    clamped = prod(torch.sym_max(size, 1) for size in sizes)
    return bool(statically_known_true(stride == clamped) or statically_known_true(stride == prod(sizes)))
