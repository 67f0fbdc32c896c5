"""Estimates how long a matmul kernel takes, for many geometries and many values of M at once.

A step along K takes as long as the slowest of the tensor cores, shared memory, the L2 and the
ring's latency; a kernel as long as the slowest of its waves, the card's power budget and DRAM.
"Slowest" is a soft maximum, since limits that are close slow each other down.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from hopsack.ir.target import LINE_BYTES, SECTOR_BYTES, WGMMA_K_BYTES, WGMMA_M
from hopsack.scheduler.matmul.geometry import Geometry
from hopsack.scheduler.matmul.problem import SIDES

_GROUPS = np.array([18, 18, 16, 16, 16, 16, 16, 8]) / 132
"""Shares of the multiprocessors that a cluster of blocks cannot span. The rest take only pairs of blocks."""


@dataclass(frozen=True)
class Rates:
    """Microseconds for each thing, as `python -m benchmarks.calibrate` fits them on an H100."""

    mma_column: float = 0.000232
    """One column of one wgmma."""
    shared_kilobyte: float = 0.00204
    block_kilobyte: float = 0.000661
    """Into one block."""
    row: float = 0.0005
    """One row of a box, that a block asks of the L2."""
    straddle: float = 0.0018
    """More for a row that lies across two cache lines."""
    off_sector: float = 0.0008
    """More for one that may start inside a sector."""
    crowding: float = 0.5
    """How much more, in proportion, a row costs when all multiprocessors ask at once."""
    ring_latency: float = 0.756
    box: float = 0.0286
    step: float = 0.00142
    lone_step: float = 0.000296
    """More for each step, with no second warpgroup to fill the gaps between wgmmas."""
    multicast_step: float = 0.012
    piece: float = 0.0213
    element: float = 3.49e-05
    operation: float = 9.28e-06
    tile: float = 0.0198
    power_column: float = 8.22e-07
    power_l2_kilobyte: float = 6.15e-06
    power_shared_kilobyte: float = 9.94e-06
    dram_slowdown: float = 1.15
    """Over the peak bandwidth."""
    partial_line: float = 0.502
    """How much more, in proportion, it costs to store rows that are not whole cache lines."""
    early_start: float = 0.4
    """Saved when the next kernel's block fits beside this one's."""
    first_kilobyte: float = 0.00333
    """Of the first step's tiles, which nothing hides."""
    turn: float = 0.0691
    launch: float = 1.85
    cluster_launch: float = 0.37
    cluster_sum: float = 0.0299
    cluster_sum_kilobyte: float = 0.0633
    cluster_sum_way: float = 0.015
    workspace_way: float = 0.02
    second_kernel: float = 0.6
    workspace_kilobyte: float = 0.000407
    step_sharpness: float = 2.92
    kernel_sharpness: float = 2.22


class Model:
    """The properties of some geometries of one problem, as columns."""

    def __init__(self, options: Sequence[Geometry]) -> None:
        def column(of: Callable[[Geometry], float]) -> Any:
            return np.array([of(geometry) for geometry in options], np.float32)[:, None]

        self.traits = traits = options[0].traits
        self.m, self.n, self.k = (column(lambda g, at=at: g.tile[at]) for at in range(3))  # type: ignore[misc]
        self.down, self.across = column(lambda g: g.cluster[0]), column(lambda g: g.cluster[1])
        self.split, self.in_cluster = column(lambda g: g.split_k), column(lambda g: g.in_cluster)
        self.stages, self.pingpong = column(lambda g: g.stages), column(lambda g: g.pingpong)
        self.warpgroups, self.is_staged = (
            column(lambda g: g.warpgroups),
            column(lambda g: g.store != "direct"),
        )
        self.pieces = column(lambda g: g.share[0] // WGMMA_M * (g.share[1] // g.piece))
        self.fits_twice, self.partial_lines = column(lambda g: g.fits_twice), column(_stores_partial_lines)
        self.strips = [column(lambda g, side=side: g.strip(side)) for side in SIDES]  # type: ignore[misc]
        self.boxes = column(_boxes)
        self.slowness = column(_store_slowness)
        depth = self.k * traits.itemsize / WGMMA_K_BYTES * traits.products
        instructions = column(lambda g: g.rows // WGMMA_M * g.grid[1]) * depth
        self.columns = instructions * column(lambda g: g.share[1])
        self.block_kilobytes = column(lambda g: g.stage_bytes) / 1024
        self.shared_kilobytes = (
            instructions * WGMMA_M + self.columns
        ) * WGMMA_K_BYTES / 1024 + self.block_kilobytes
        cluster = self.down * self.across * np.where(self.in_cluster, self.split, 1)
        groups = np.round(_GROUPS * traits.target.multiprocessors).astype(np.float32)
        fitting = (groups // cluster).sum(axis=1, keepdims=True) * cluster
        self.cluster, self.slots = (
            cluster,
            np.where(cluster > 2, np.maximum(fitting, cluster), traits.target.multiprocessors),
        )

    def microseconds(self, m: Any, rates: Rates = Rates()) -> Any:
        """By geometry, and by each of `m`."""
        traits, r, m = self.traits, rates, np.asarray(m, np.float32)
        left, right = (stream.count * stream.itemsize for stream in traits.streams)
        rows, columns = (
            np.ceil(m / self.m / self.down) * self.down,
            np.ceil(traits.n / self.n / self.across) * self.across,
        )
        blocks = rows * columns * traits.batch * self.split
        waves, steps = np.ceil(blocks / self.slots), np.ceil(np.ceil(traits.k / self.k) / self.split)

        # Only what lies inside the arrays comes from the L2.
        of_left = m / rows * left / self.across * self.k
        of_right = traits.n / columns * right / self.down * self.k
        l2_kilobytes, requests = (of_left + of_right) / 1024, 0
        for size, strip, stream in zip((of_left, of_right), self.strips, traits.streams, strict=True):
            straddling = np.maximum(strip - stream.line_alignment, 0) / LINE_BYTES
            off_sector = stream.line_alignment < SECTOR_BYTES
            requests += size / strip * (r.row + straddling * r.straddle + off_sector * r.off_sector)
        busy = blocks / waves / traits.target.multiprocessors
        step = _slowest(
            r.step_sharpness,
            self.columns * r.mma_column,
            self.shared_kilobytes * r.shared_kilobyte,
            self.block_kilobytes * r.block_kilobyte,
            requests * (1 + busy * r.crowding),
            self.boxes * r.box,
            r.ring_latency / np.maximum(self.stages - 1, 0.5),
        )
        step = (
            step
            + r.step
            + (self.warpgroups == 1) * r.lone_step
            + (self.down * self.across > 1) * r.multicast_step
        )
        elements = self.m * self.n / np.minimum(self.warpgroups, 2)
        written = sum(itemsize for itemsize, _, _ in traits.results)
        ending = self.pieces * r.piece * self.is_staged + r.tile
        ending = ending + elements * (written * r.element * self.slowness + traits.operations * r.operation)
        summing = steps * step
        overlapped = np.maximum(summing, (summing + ending) / 2) * waves + ending
        in_waves = np.where(self.pingpong, overlapped, (summing + ending) * waves)

        power = self.columns * r.power_column + l2_kilobytes * r.power_l2_kilobyte
        power = (power + self.shared_kilobytes * r.power_shared_kilobyte) * steps * blocks
        written = written * (1 + r.partial_line * self.partial_lines)
        written += sum(itemsize for itemsize, sides, _ in traits.extras if len(sides) == 2)
        moved = ((m * left + traits.n * right) * traits.k + m * traits.n * written) * traits.batch
        dram = moved / traits.target.memory_bandwidth * 1e6 * r.dram_slowdown

        partial = 4 * traits.products / 1024
        by_cluster = (
            r.cluster_sum
            + self.split * r.cluster_sum_way
            + self.m * self.n * partial * r.cluster_sum_kilobyte
        ) * waves
        by_kernel = (
            r.second_kernel + m * traits.n * traits.batch * self.split * partial * r.workspace_kilobyte
        )
        by_kernel = by_kernel + self.split * r.workspace_way
        adding = np.where(self.in_cluster, by_cluster, by_kernel * (self.split > 1))
        starting = r.launch + (self.cluster > 1) * r.cluster_launch - self.fits_twice * r.early_start
        starting = starting + self.block_kilobytes * r.first_kilobyte + self.pingpong * r.turn
        return starting + _slowest(r.kernel_sharpness, in_waves, power, dram) + adding


def _slowest(sharpness: float, *times: Any) -> Any:
    most = reduce(np.maximum, times)  # scaling by it keeps the powers from overflowing
    return most * sum((time / most) ** sharpness for time in times) ** (1 / sharpness)


def _boxes(geometry: Geometry) -> int:
    """How many TMA loads one step takes."""
    count = 0
    for side in SIDES:
        count += geometry.stream(side).count * geometry.row_bytes(side) // geometry.strip(side)
    return count


def _store_slowness(geometry: Geometry) -> float:
    """Plain stores hold the warpgroup up, as do plain loads, and more so where they do not coalesce."""
    if geometry.in_cluster:
        return 0
    loads = 2 * (geometry.epilogue_load == "direct")
    return loads + {"tma": 1, "staged": 4, "direct": 6}[geometry.store]


def _stores_partial_lines(geometry: Geometry) -> bool:
    itemsize, side, _ = geometry.stored[0]
    return (WGMMA_M if side == geometry.sides[0] else geometry.piece) * itemsize % LINE_BYTES > 0
