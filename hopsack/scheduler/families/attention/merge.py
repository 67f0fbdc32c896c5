"""Adds up the parts of reductions whose keys were split over blocks, in one small kernel.

Each thread takes one result, and finds its row's maximum and sums for itself. That repeats a little
arithmetic, but the kernel is short, and all that counts is how many loads wait for one another.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hopsack.ir.target import WARPGROUP
from hopsack.scheduler.families.attention.results import Results
from hopsack.scheduler.primitives.stage import Stage

_PARTS_AT_ONCE = 16


@dataclass(frozen=True, eq=False)
class Merge:
    folds: Sequence[Stage]
    results: Results


def schedule_merge(merge: Merge) -> Stage:
    root = merge.results.main
    for other, axes in merge.results.others.items():
        other.compute_with(root, axes=[None if at is None else root.axes[at] for at in axes])
    block, thread = root.split(root.fuse(*root.axes), WARPGROUP)
    root.bind(block, "block").bind(thread, "thread")
    for fold in merge.folds:
        fold.unroll(fold.split(fold.reduce_axes[0], _PARTS_AT_ONCE)[1]).compute_at(root, thread)
    return root.launch_early()
