"""Decomposes the `foreach` operations of optimisers into one operation for each tensor, which all fuse."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

aten = torch.ops.aten


def _norm(x: Any, ord: Any = 2, dtype: Any = None) -> Any:
    return torch.linalg.vector_norm(x, ord, dtype=dtype)


_SAME_NAME = (
    "abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf exp expm1 floor lerp log log10 log1p "
    "log2 mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"
)
_FOR_ONE_TENSOR: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "copy": aten.copy.default,
    "norm": _norm,
}


def _for_each(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    """Each argument is a list with an item for each tensor, or is the same for all."""
    count = next(len(x) for x in args if isinstance(x, list | tuple))
    return [
        function(*(x[at] if isinstance(x, list | tuple) else x for x in args), **kwargs)
        for at in range(count)
    ]


def _overloads(name: str) -> list[Any]:
    packet = getattr(aten, f"_foreach_{name}")
    # These two read a tensor of factors on the host.
    skipped = "Tensor" if name in ("addcdiv", "addcmul") else None
    return [getattr(packet, x) for x in packet.overloads() if not x.endswith("out") and x != skipped]


FOREACH = {
    overload: partial(_for_each, function)
    for name, function in _FOR_ONE_TENSOR.items()
    for overload in _overloads(name)
}
