"""Frees the producers of early tiles from the wait for the kernel before.

    producer: for k: fill ring: x_s, w_s     =>     producer, early: for k: fill ring: w_s
                                                    producer:        for k: fill ring: x_s

Where a ring holds other tiles too, a second warp takes the early ones. Both wait for a slot to be empty, and
each announces its own bytes, so the consumer does not change.

A producer stays as it is unless it only issues TMA loads, and the block has a warp to spare for it.
"""

from __future__ import annotations

from dataclasses import replace

from hopsack.codegen.queries import only_issues, with_blanks
from hopsack.ir.symbols import SymbolKind
from hopsack.ir.target import WARP, WARPGROUP
from hopsack.ir.tile import statements as t


def split_early_loads(kernel: t.TileKernel) -> t.TileKernel:
    roles = list(kernel.roles)
    for at, role in enumerate(kernel.roles[1:] if kernel.early_tiles else (), 1):
        early, late = (_producing(role.body, kernel, early=choice) for choice in (True, False))
        can_split = only_issues(role.body) and not with_blanks(role.body)
        if not can_split or not t.computes(early) or _loads_integers(early):
            continue
        if not t.computes(late):
            roles[at] = replace(role, is_early=True)
        elif roles[-1].end % WARPGROUP:  # a further warpgroup would cost the consumer registers
            roles[at] = replace(role, name=_name_for(late), body=late)
            roles.append(t.Role(_name_for(early), roles[-1].end, WARP, early, is_early=True))
    return replace(kernel, roles=tuple(roles))


def _producing(body: t.Body, kernel: t.TileKernel, *, early: bool) -> t.Body:
    """A producer's `body` with only its early tiles, or only the others."""
    return t.without(
        body, lambda s: isinstance(s, t.Produce) and kernel.early_tiles.issuperset(s.buffers) != early
    )


def _loads_integers(body: t.Body) -> bool:
    """Whether a position or a loop's length comes from memory, which threads read only after the wait."""
    return SymbolKind.ARRAY.occurs_in(*(value for s in t.walk(body) for value in t.indices_in(s)))


def _name_for(body: t.Body) -> str:
    return f"producer of {', '.join(buffer.name for buffer in t.buffers_written(body))}"
