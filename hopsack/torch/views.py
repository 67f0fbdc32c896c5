"""What each of ATen's views is in Hopsack's terms.

A view takes its sizes from the result that PyTorch traced, in which a -1 is worked out and the end of a
slice is clamped for every call of the graph. Its other arguments come as PyTorch's ints and `SymInt`s.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

import hopsack as hs
from hopsack.ir.index import ZERO, Index
from hopsack.torch.operations import Translation, overloads
from hopsack.torch.sizes import Sizes


@dataclass(frozen=True)
class Traced:
    """The fake tensors before and after a view."""

    source: Any
    result: Any
    sizes: Sizes

    @property
    def shape(self) -> tuple[Index, ...]:
        return self.sizes.shape(self.result.shape)


def along(x: hs.Tensor, dim: int, item: Index | slice) -> hs.Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), item)]


def _from_front(number: Any, size: Any) -> Any:
    """A position that is not below `-size`, with `size` added if it is negative."""
    if statically_known_true(number >= 0):
        return number
    is_negative = 1 if statically_known_true(number < 0) else torch.sym_min(torch.sym_max(-number, 0), 1)
    return number + size * is_negative


def _slice(
    traced: Traced, x: hs.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    if traced.shape == x.node.shape:
        return along(x, dim, slice(None, None, 1))  # still a view, which stored tuning results are keyed on
    size, length, start = traced.source.shape[dim], traced.result.shape[dim], 0 if start is None else start
    if not (statically_known_true(start >= 0) or statically_known_true(start >= -size)):
        start = torch.sym_max(start, -size)
    if not (statically_known_true(length > 0) or statically_known_true(start <= size)):
        start = torch.sym_min(start, size)
    first, count, stride = traced.sizes.shape((_from_front(start, size), length, step))
    if stride != 1:
        x, first = along(x, dim, slice(first, None, stride)), ZERO
    return along(x, dim, slice(first, first + count))


def _select(traced: Traced, x: hs.Tensor, dim: int, index: Any) -> hs.Tensor:
    return along(x, dim, traced.sizes.of(_from_front(index, traced.source.shape[dim])))


def _split(traced: Traced, x: hs.Tensor, sizes: Any, dim: int = 0) -> tuple[hs.Tensor, ...]:
    numbers = [part.shape[dim] for part in traced.result]
    if all(isinstance(n, int) for n in (*numbers, x.shape[dim])):
        return hs.split(x, list(accumulate(numbers[:-1])), axis=dim)
    lengths = traced.sizes.shape(numbers)
    starts = accumulate(lengths, initial=ZERO)
    return tuple(along(x, dim, slice(start, start + n)) for n, start in zip(lengths, starts, strict=False))


def _transpose(traced: Traced, x: hs.Tensor, first: int = 0, second: int = -1) -> hs.Tensor:
    axes = list(range(x.ndim))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return hs.permute_dims(x, axes)


def _reshape(traced: Traced, x: hs.Tensor, *args: Any) -> hs.Tensor:
    return hs.reshape(x, traced.shape)


def _expand(traced: Traced, x: hs.Tensor, size: Any, implicit: bool = False) -> hs.Tensor:
    return hs.broadcast_to(x, traced.shape)


VIEWS: dict[Any, Translation] = {
    operator.getitem: lambda traced, parts, at: parts[at],
    **overloads(
        {
            "alias detach": lambda traced, x: x,
            "view _unsafe_view reshape squeeze squeeze.dim squeeze.dims": _reshape,
            "permute": lambda traced, x, dims: hs.permute_dims(x, dims),
            "t transpose.int": _transpose,
            "unsqueeze": lambda traced, x, dim: hs.expand_dims(x, dim),
            "expand": _expand,
            "slice.Tensor": _slice,
            "select.int": _select,
            "split.Tensor split_with_sizes": _split,
            "sym_size.int": lambda traced, x, dim: hs.full((), x.shape[dim], dtype=hs.int64),
        }
    ),
}
"""These cost PyTorch no kernel, so a fusion reads through them but never stores them."""
