"""Estimates how long a matmul kernel takes, for many geometries and many sizes at once.

A step along K takes as long as the slowest of the tensor cores, shared memory, TMA's rows, the L2
and the ring's latency; a kernel as long as the slowest of its waves, the card's power budget and DRAM.
"Slowest" is a soft maximum, since limits that are close slow each other down.
"""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from hopsack.ir.target import LINE_BYTES, PORTABLE_CLUSTER, SECTOR_BYTES, WGMMA_K_BYTES, WGMMA_M
from hopsack.scheduler.families.matmul.geometry import (
    SUM_BYTES,
    Column,
    Geometries,
    for_each,
    resident_blocks,
    useful_slots,
)
from hopsack.scheduler.families.matmul.traits import SIDES, OperandTraits, Side, Sizes, Traits

_THROTTLING_MICROSECONDS = 200
"""A kernel that draws full power for this long meets half of `Rates.sustained`."""
_SHORT_RING_SLOTS = 3
_USUALLY_BUSY = 0.7
"""The fraction of the multiprocessors that a rough estimate takes to be in use."""
_NEGLIGIBLE_MICROSECONDS = 0.01
"""A limit on a step that is shorter than this is far from being the slowest."""
_DIRECT_LOAD_MICROSECONDS = 2e-4
"""What plain loads of an input of the epilogue hold a warpgroup up by, for one element."""
_CACHED_OPERATIONS = 3600
"""An unrolled epilogue of so many operations about fills the 128 KB of the cache for instructions."""
_UNCACHED_SLOWDOWN = 12
"""The fraction by which it is slower for each further such length. A fit would ignore so steep a cliff."""
_AGES = 1e9
"""The fourth power of a longer time than this would overflow."""
_GROUPED_PINGPONG = 0.15
"""The fraction by which ping-pong is slower than modelled if each group of rows has weights of its own."""
_GATHER_MICROSECONDS, _GATHER_ROW_MICROSECONDS = 0.3, 0.003
"""The time that a warpgroup takes to issue one step's gathered rows, and what each of them adds."""


@dataclass(frozen=True)
class Rates:
    """The model's constants, as `python -m benchmarks.calibrate fit` finds them from timings on Hopper cards.

    Each is a time in microseconds, unless it is called a fraction, a factor or an exponent.
    """

    # One step along K
    mma_column: float = 0.000339
    """The time that the tensor cores take for one column of one wgmma."""
    shared_kilobyte: float = 0.00375
    """The time to read or write a kilobyte of shared memory."""
    box: float = 0.0419
    """The time to issue one TMA load."""
    ring_latency: float = 1.13
    """The time from releasing a slot until it is full again, which the other slots have to cover."""
    short_ring: float = 0.0537
    """The fraction by which a step is longer in a ring that is too short to ride out a slow load."""
    team_step: float = 0.0354
    """What each warpgroup after the first adds to a step, since a slot waits for them all."""
    multicast_step: float = 0.0563
    """What multicast adds to a step, since a slot then waits for the other blocks too."""
    unpacking: float = 7.55e-06
    """The time that a multiprocessor takes for one operation of a prologue on a pair of elements."""
    lone_unpacking: float = 1.49e-05
    """The same for one warpgroup by itself, which cannot hide its own latencies."""
    contention: float = 0.729
    """The fraction of that time for which the tensor cores are held up."""
    promoting: float = 8.47e-06
    """The time that a warpgroup takes to promote one sum."""
    releasing: float = 0.101
    """What multicast adds to the turn of a warpgroup that waits for its wgmmas, since it tells its peers."""
    waiting: float = 0.0779
    """The time that a warpgroup loses whenever it must wait for its wgmmas before it can go on."""
    step_sharpness: float = 13.2
    """The exponent of the soft maximum over the limits of a step. The higher, the nearer a true maximum."""

    # Loads
    row: float = 0.000616
    """The time that TMA takes for one row of a box."""
    arriving_kilobyte: float = 0.00595
    """The time that a multiprocessor takes to receive a kilobyte, whoever has asked for it."""
    straddle: float = 0.000232
    """What a row adds if it lies across two cache lines."""
    outside_row: float = 0.000113
    """What a row adds if it lies past the array's end, where TMA fills it with zeros."""
    outside_strip: float = 0.000105
    """What such a row adds in an operand that is contiguous along M or N."""
    shared_zeros: float = 8.33
    """The factor on the time of all tiles' zeros, on average, that every block loses."""
    unevenness: float = 18.0
    """The fraction by which a microsecond of zeros in some tiles slows the rows of all, outside clusters."""
    strangers: float = 0.747
    """The fraction by which rows are slower if a few clusters, and not just one or many, read them."""
    crowding: float = 1.14
    """The fraction by which rows are slower when all multiprocessors load at once."""
    lone_crowding: float = 0.894
    """The fraction that replaces `crowding` for aligned rows in one wave of blocks outside clusters."""
    l2_kilobyte: float = 4.45e-05
    """The time that the L2 takes to serve a kilobyte to any block."""
    off_sector: float = 1.52
    """The fraction by which the L2 is slower for rows that may start inside a sector."""
    merged: float = 0.305
    """The factor on the L2's time outside clusters, where neighbours ask for the same lines together."""
    drifted: float = 0.421
    """The factor that replaces `merged` once several waves have put the blocks out of step."""
    apart: float = 0.731
    """The fraction that each halving of K in a cluster adds to the L2's time: its blocks share no lines."""

    # The end of a tile
    piece: float = 0.145
    """The fixed time to pass one piece of a result through shared memory."""
    odd_piece: float = 0.0389
    """What a piece adds if it has no swizzle."""
    element: float = 1.91e-05
    """The time that a warpgroup takes to hand one byte of a result to TMA."""
    staged_element: float = 0.000164
    """The same for plain stores from shared memory."""
    direct_element: float = 0.000397
    """The same for plain stores from registers."""
    operation: float = 1.23e-05
    """The time that a warpgroup takes for one operation of the epilogue on one element."""
    beside_sums: float = 1.46
    """The factor on that under ping-pong, where the other warpgroup's wgmmas run at the same time."""
    loaded_piece: float = 0.362
    """What a piece adds if TMA brings inputs for it, through a ring that is too short to hide the wait."""
    unswapped_piece: float = 0.000397
    """What a piece adds if the operands are not swapped. This is measured, and its cause is unknown."""
    disturbance: float = 0.0394
    """The fraction of an epilogue that, under ping-pong, slows the other warpgroup all the same."""
    block_start: float = 0.297
    """The time to start a block, which each tile pays in a kernel that is not persistent."""

    # The whole kernel
    power_column: float = 3.37e-09
    """The time in which the card's power budget pays for one column of one wgmma."""
    power_l2_kilobyte: float = 5.42e-08
    """The time in which it pays for a kilobyte from the L2."""
    power_shared_kilobyte: float = 1.26e-05
    """The time in which it pays for a kilobyte of shared memory."""
    sustained: float = 0.00853
    """The fraction by which power counts more in a kernel that is long enough to slow the clock."""
    dram_slowdown: float = 1.1
    """The factor by which DRAM is slower than its peak bandwidth."""
    dram_idle: float = 0.0418
    """The fraction by which DRAM would be slower still if no multiprocessor were loading."""
    dram_strips: float = 0.0179
    """The fraction by which DRAM is slower if a block reads only 64 neighbouring columns of a weight."""
    dram_split: float = 0.0169
    """The fraction that each halving of K adds to DRAM's time."""
    partial_line: float = 1.72
    """The fraction by which a store costs DRAM more if it does not fill its cache line."""
    kernel_sharpness: float = 3.4
    """The exponent of the soft maximum over the waves, the power budget and DRAM."""
    launch: float = 1.67
    """The time to launch a kernel."""
    first_kilobyte: float = 0.00175
    """What each kilobyte of the first slot adds, since no product can start before that is full."""
    cluster_launch: float = 0.00105
    """What clusters add to a launch."""
    early_start: float = 0.367
    """The time that is saved when the next kernel's block fits beside this one's."""
    turn: float = 0.109
    """The time that passing the turn adds to each tile under ping-pong."""

    # Adding up a split sum
    cluster_sum_kilobyte: float = 0.0594
    """The time that a cluster takes to add up each kilobyte of a tile."""
    second_kernel: float = 0.399
    """The fixed time of the kernel that adds up a workspace."""
    workspace_way: float = 0.0619
    """What each part of the sum adds to that kernel."""
    workspace_kilobyte: float = 0.00049
    """The time to write a kilobyte of the workspace and read it back."""
    streaming: float = 1.71
    """What stream-K adds to the two kernels."""
    evicted: float = 0.576
    """The factor on an operand's share of the L2 that gives how much of it stream-K reads again."""


class _Loads(NamedTuple):
    """The loads of one side's operands, for one block and one step. Times are in microseconds."""

    tiles: Any
    """How many tiles there are along this side."""
    kilobytes: Any
    """What the block asks of the L2."""
    usual: Any
    """TMA's time for the rows of a tile that lies inside the array."""
    zeros: Any
    """The time that it takes to fill with zeros the tile that reaches furthest past the array."""
    edge_share: Any
    """The fraction of the tiles whose cluster reaches past the array."""
    in_l2: Any
    """The time that the L2 takes to serve `kilobytes`."""


class _Work(NamedTuple):
    """How the steps of all tiles are dealt out."""

    blocks: Any
    """How many blocks there are, if each tile of a persistent one counts as another."""
    waves: Any
    steps: Any
    """How many each of those blocks takes."""
    parts: Any
    """How many blocks share a tile's sum, on average."""
    endings: Any = 1
    """How many tiles each block finishes a part of."""


class Model:
    """The properties of some geometries of one product, each as a column with a row for each geometry."""

    def __init__(self, g: Geometries) -> None:
        def column(values: Column) -> Any:
            return values.astype(np.float32)[:, None]

        self.traits = traits = g.traits
        self.m, self.n, self.k = column(g.m), column(g.n), column(g.k)
        self.down, self.across, self.cluster = column(g.down), column(g.across), column(g.blocks)
        self.m_receivers, self.n_receivers = self.across, self.down
        self.split, self.in_cluster = column(g.split_k), column(g.in_cluster)
        self.streams, self.multicasts = column(g.streams), column(g.down * g.across > 1)
        self.halvings = np.log2(self.split)
        self.stages, self.pingpong = column(g.stages), column(g.pingpong)
        self.persistent, self.swap = column(g.persistent), column(g.swap)
        self.warpgroups, self.is_staged = column(g.warpgroups), column(g.store != "direct")
        self.pieces = column(g.share[0] // WGMMA_M * (g.share[1] // g.piece))
        self.odd_pieces, self.loads_directly = column(g.piece % 16 > 0), column(g.epilogue_load == "direct")
        self.by_tma, self.is_direct = column(g.store == "tma"), column((g.store == "direct") & ~g.in_cluster)
        self.loads_pieces = column(g.epilogue_load == "tma") * bool(traits.matrices)
        """Whether the epilogue has a ring of inputs, which the warpgroups of a ping-pong use in turn."""
        code = column(g.accumulators // traits.products) * traits.operations
        self.uncached = np.maximum(code / _CACHED_OPERATIONS - 1, 0)
        self.fits_twice, self.partial_lines = column(g.fits_twice), column(_partial_lines(g))
        self.m_strip, self.n_strip = strips = [column(g.strip(side)) for side in SIDES]
        self.boxes = sum(
            column(traits.operand(side).number * g.row_bytes(side)) // strip
            for side, strip in zip(SIDES, strips, strict=True)
        )
        """How many TMA loads one step takes."""
        depth = self.k * traits.itemsize / WGMMA_K_BYTES * traits.products
        instructions = column(g.rows // WGMMA_M * g.grid[1]) * depth
        self.columns = instructions * column(g.share[1])
        read = (
            instructions
            * WGMMA_M
            * column(np.where(g.swap, *(_read_share(x, traits) for x in traits.operands[::-1])))
            + self.columns
        ) * WGMMA_K_BYTES
        self.stage_kilobytes = column(g.stage_bytes) / 1024
        self.shared_kilobytes = read / 1024 + self.stage_kilobytes
        computed = np.where(g.swap, *(x.number * x.operations for x in traits.operands[::-1]))
        self.unpacked = column(computed * g.rows * g.grid[1] * g.k // 2)
        """The operations of the prologue in one step."""
        self.promoted = column(g.share[0] * g.share[1] * traits.products * traits.promotes)
        groups = (
            g.share[0] // WGMMA_M * (g.share[1] // g.chunk)
            if traits.promotes
            else (computed > 0) * (g.k // g.fragment_depth)
        )
        self.waits = column(groups)
        """How often a warpgroup waits for its wgmmas in one step."""
        self.resident = column(for_each(partial(resident_blocks, traits.target), g.blocks))

    def __getitem__(self, rows: Any) -> Model:
        """The model of other geometries at each size: `rows` has a column of positions for each."""
        model = copy(self)
        vars(model).update({name: x[:, 0].take(rows) for name, x in vars(self).items() if name != "traits"})
        return model

    def with_ideal_multicast(self) -> Model:
        """Guesses what the largest clusters could do, if their blocks could share any tile evenly."""
        model, sharers = copy(self), np.maximum(PORTABLE_CLUSTER // self.cluster, 1)
        model.resident = np.minimum(self.resident, resident_blocks(self.traits.target, PORTABLE_CLUSTER))
        model.cluster, model.multicasts = self.cluster * sharers, np.maximum(self.multicasts, sharers > 1)
        left, right = (np.sqrt(sharers) if operand.by_tma else 1 for operand in self.traits.operands)
        model.m_receivers, model.n_receivers = self.m_receivers * left, self.n_receivers * right
        return model

    def microseconds(self, sizes: Sizes, rates: Rates = Rates()) -> Any:
        """The estimated time of the kernel, with a row for each geometry and a column for each of `sizes`."""
        traits, r = self.traits, rates
        sizes = Sizes(*(np.asarray(size, np.float32) for size in sizes))
        left, right = self._loads("m", sizes.m, r), self._loads("n", sizes.n, r, traits.widths)
        work = self._work(left.tiles * (right.tiles * sizes.batch), self._count("k", sizes.k / self.k))
        blocks, waves, steps, *_ = work

        busy = blocks / waves / traits.target.multiprocessors
        # A kernel for every K has as many slots as a long sum can use.
        slots = useful_slots(self.stages, steps, self.persistent) if traits.length == "k" else self.stages
        summing = steps * self._if_grouped(self._step(left, right, waves, busy, slots, r))
        in_waves = self._in_waves(summing, self._ending(r, work), waves, r)

        power = self._power(left, right, r) * steps * blocks
        power = power * (1 + r.sustained * power / (power + _THROTTLING_MICROSECONDS))
        dram = self._dram(sizes, r) + self._read_again(sizes, left.tiles, right.tiles, r)
        strips = (not traits.operand("n").k_major) * WGMMA_M / self.n * r.dram_strips
        dram = dram * (1 + strips + self.halvings * r.dram_split + (1 - busy) * r.dram_idle)
        working = _slowest(r.kernel_sharpness, in_waves, power, dram)
        return self._starting(r) + working + self._adding(sizes, work, r)

    def rough_microseconds(self, sizes: Sizes) -> Any:
        """A far quicker estimate, in which a geometry's step takes the same time at every size."""
        r, sizes = Rates(), Sizes(*(np.asarray(size, np.float32) for size in sizes))
        alone, _ = self.usual_step(r)
        shared, power = self.with_ideal_multicast().usual_step(r)
        across = sum(np.ceil(n / self.n) for n in self.traits.widths or [sizes.n])
        tiles = self._count("m", sizes.m / self.m) * (across * sizes.batch)
        blocks, waves, steps, *_ = work = self._work(tiles, np.ceil(sizes.k / self.k))
        summing = steps * self._if_grouped(np.minimum(alone, shared))
        in_waves = self._in_waves(summing, self._ending(r, work), waves, r)
        power = power * steps * blocks
        limits = (np.minimum(time, _AGES) for time in (in_waves, power, self._dram(sizes, r)))
        working = np.sqrt(np.sqrt(sum(np.square(np.square(time)) for time in limits)))
        return self._starting(r) + working + self._adding(sizes, work, r)

    def usual_step(self, r: Rates) -> tuple[Any, Any]:
        """The time of a step in a tile that meets no edge, and that in which the power budget pays for it."""
        left, right = self._loads("m", self.m * self.down, r), self._loads("n", self.n * self.across, r)
        step = self._step(left, right, np.float32(1), _USUALLY_BUSY, self.stages, r)
        return step, self._power(left, right, r)

    def _work(self, tiles: Any, steps: Any) -> _Work:
        """Deals out so many tiles of so many steps."""
        if not self.streams.any():
            blocks = tiles * self.split
            return _Work(blocks, self._waves(blocks), np.ceil(steps / self.split), self.split)
        quota = np.ceil(np.maximum(tiles * steps / self.resident, steps / np.maximum(self.split - 1, 1)))
        streams = self.streams > 0
        blocks = np.where(streams, np.ceil(tiles * steps / quota), tiles * self.split)
        parts = np.where(streams, (steps - 1) / quota + 1, self.split)
        return _Work(
            blocks,
            np.ceil(blocks / self.resident),
            np.where(streams, quota, np.ceil(steps / self.split)),
            parts,
            np.where(streams, tiles * parts / blocks, 1),
        )

    def _waves(self, blocks: Any) -> Any:
        """In a shared launch, the widest part has the persistent clusters that the others leave."""
        waves = np.ceil(blocks / self.resident)
        if not self.traits.widths:
            return waves
        across = [np.ceil(n / (self.n * self.across)) for n in sorted(self.traits.widths)]
        cluster = self.down * self.across * self.split
        *narrow, widest = (blocks / cluster / sum(across) * count for count in across)
        left = self.resident / cluster - sum(np.ceil(tiles / waves) for tiles in narrow)
        return np.maximum(waves, self.persistent * np.ceil(widest / np.maximum(left, 1)))

    def _read_again(self, sizes: Sizes, down: Any, across: Any, r: Rates) -> Any:
        """Stream-K's blocks are at different places along K, so only the L2's size lets them share a read."""
        target, time = self.traits.target, 0
        for operand, size, tiles in zip(
            self.traits.operands, sizes, (across / self.across, down / self.down), strict=False
        ):
            whole = operand.bytes * size * sizes.k
            time = time + whole * (tiles - 1) * np.minimum(whole / target.l2_bytes * r.evicted, 1)
        return time * self.streams * (sizes.batch / target.memory_bandwidth * 1e6)

    def _count(self, dimension: str, tiles: Any) -> Any:
        """How many whole tiles cover so many. The last tile of an uneven group is half empty on average."""
        if not (self.traits.is_grouped and dimension == self.traits.length):
            return np.ceil(tiles)
        return np.where(tiles < 1, 1 + tiles * tiles / 2, tiles + 0.5)

    def _if_grouped(self, step: Any) -> Any:
        """Corrects the time of a step for what was measured of products that are grouped along M."""
        if not (self.traits.is_grouped and self.traits.length == "m"):
            return step
        gathering = _GATHER_MICROSECONDS + self.m * _GATHER_ROW_MICROSECONDS
        step = step * (1 + self.pingpong * _GROUPED_PINGPONG)
        return step if self.traits.operand("m").by_tma else np.maximum(step, gathering)

    def _in_waves(self, summing: Any, ending: Any, waves: Any, r: Rates) -> Any:
        """The time of a block's tiles. Under ping-pong, each epilogue but the last lies beside a sum."""
        in_turn = np.maximum(np.maximum(summing, ending * self.loads_pieces), (summing + ending) / 2)
        in_turn = in_turn + r.turn + ending * r.disturbance
        return (
            self.pingpong * in_turn + (1 - self.pingpong) * (summing + ending)
        ) * waves + self.pingpong * ending

    def _power(self, left: _Loads, right: _Loads, r: Rates) -> Any:
        """The time in which the card's power budget pays for one step of one block."""
        inside = self.columns * r.power_column + self.shared_kilobytes * r.power_shared_kilobyte
        return inside + (left.kilobytes + right.kilobytes) * r.power_l2_kilobyte

    def _step(self, left: _Loads, right: _Loads, waves: Any, busy: Any, slots: Any, r: Rates) -> Any:
        """The time of one step along K, in the block that meets the most edges.

        `busy` is the fraction of the multiprocessors that are in use.
        """
        traits, in_one_wave = self.traits, np.float32(waves == 1)

        def raised(time: Any) -> Any:
            """A soft maximum is the root of a sum of these. Times too short to count would be denormal."""
            return _raised(np.maximum(time, _NEGLIGIBLE_MICROSECONDS), r.step_sharpness)

        root = partial(_raised, exponent=1 / r.step_sharpness)
        unpacking = self.unpacked * r.unpacking
        multiplying = raised(self.columns * r.mma_column + unpacking * r.contention)
        multiplying = multiplying + raised(self.shared_kilobytes * r.shared_kilobyte)
        if traits.promotes or any(operand.in_registers for operand in traits.operands):
            # A warpgroup's arithmetic and its own wgmmas take turns, so only other warpgroups overlap them.
            in_turn = (self.columns * r.mma_column + self.unpacked * r.lone_unpacking) / self.warpgroups
            in_turn = in_turn + self.promoted * r.promoting + self.waits * r.waiting
            in_turn = in_turn + self.multicasts * r.releasing
            multiplying = multiplying + raised(in_turn) + raised(unpacking)

        alone = r.drifted + in_one_wave * (r.merged - r.drifted)
        sharing = np.where(self.cluster == 1, alone, 1 + self.in_cluster * self.halvings * r.apart)
        in_l2 = (left.in_l2 + right.in_l2) * sharing * busy * traits.target.multiprocessors
        fetching = raised(self.boxes * r.box) + raised(r.ring_latency / np.maximum(slots - 1, 0.5))
        fetching = fetching + raised(in_l2)

        is_aligned = all(operand.line_alignment == LINE_BYTES for operand in traits.operands)
        in_step = in_one_wave * ((self.cluster == 1) & is_aligned)
        crowding = 1 + busy * (r.crowding + in_step * (r.lone_crowding - r.crowding))
        handing_over = (self.warpgroups - 1) * r.team_step + self.multicasts * r.multicast_step
        # Zeros slow the neighbouring blocks too, and put those that would share a read out of step.
        zeros = (left.zeros * left.edge_share + right.zeros * right.edge_share) * busy * r.shared_zeros
        crowding = crowding * (1 + (left.zeros + right.zeros) * (self.cluster == 1) * r.unevenness)
        rows = 0
        for loads, readers in ((left, right.tiles / self.across), (right, left.tiles / self.down)):
            rows = rows + loads.usual * (
                1 + (self.cluster > 1) * (readers > 1) / np.sqrt(readers) * r.strangers
            )
        fetching = fetching + raised(rows * crowding + zeros)
        arriving = self.stage_kilobytes * r.arriving_kilobyte
        usual, at_edge = (
            root(multiplying + raised(root(fetching + raised(arriving + own)) + handing_over))
            for own in (0, left.zeros + right.zeros)
        )
        edges = np.minimum(1 / waves + left.edge_share + right.edge_share, 1)
        return (usual + (at_edge - usual) * edges) * (
            1 + np.float32(slots <= _SHORT_RING_SLOTS) * r.short_ring
        )

    def _loads(self, side: Side, size: Any, r: Rates, parts: tuple[int, ...] = ()) -> _Loads:
        operand, strip = self.traits.operand(side), self.m_strip if side == "m" else self.n_strip
        extent, blocks, receivers = (
            (self.m, self.down, self.m_receivers) if side == "m" else (self.n, self.across, self.n_receivers)
        )
        tiles = sum(self._count(side, part / extent / blocks) for part in parts or [size]) * blocks
        whole_bytes = extent * self.k * operand.number * operand.array.bytes
        rows, filled = whole_bytes / strip, size / (tiles * extent)
        straddling = np.maximum(strip - operand.line_alignment, 0) / LINE_BYTES
        usual = rows / receivers * (r.row + straddling * r.straddle)
        outside = np.minimum(tiles - size / extent, 1)  # multicast does not share the cost of zeros
        zeros = rows * outside * (r.outside_row if operand.k_major else r.outside_strip)

        kilobytes = whole_bytes / receivers / 1024 * filled
        in_l2 = kilobytes * r.l2_kilobyte * (1 + (operand.line_alignment < SECTOR_BYTES) * r.off_sector)
        edge_share = (outside > 0) * blocks / tiles
        return _Loads(tiles, kilobytes, usual, zeros, edge_share, in_l2)

    def _ending(self, r: Rates, work: _Work) -> Any:
        """The time that the epilogues of one block take."""
        written = sum(itemsize for itemsize, _, _ in self.traits.results)
        storing = self.by_tma * r.element + (self.is_staged - self.by_tma) * r.staged_element
        operation = (
            r.operation * (1 + self.pingpong * (r.beside_sums - 1)) * (1 + self.uncached * _UNCACHED_SLOWDOWN)
        )
        element = written * (storing + self.is_direct * r.direct_element) + self.traits.operations * operation
        element = (
            element + self.loads_directly * max(len(self.traits.matrices), 1) * _DIRECT_LOAD_MICROSECONDS
        )
        fixed = (
            self.pieces
            * self.is_staged
            * (r.piece + self.odd_pieces * r.odd_piece + (1 - self.swap) * r.unswapped_piece)
        )
        fixed = (
            fixed + self.pieces * self.loads_pieces * r.loaded_piece + (1 - self.persistent) * r.block_start
        )
        return (fixed + self.m * self.n / np.minimum(self.warpgroups, 2) * element) * work.endings

    def _dram(self, sizes: Sizes, r: Rates) -> Any:
        traits, (m, n, k, batch) = self.traits, sizes
        left, right = (operand.bytes for operand in traits.operands)
        written = sum(itemsize for itemsize, _, _ in traits.results) * (
            1 + r.partial_line * self.partial_lines
        )
        written += sum(traits.matrices)
        moved = (m * left + n * right) * k + m * n * written
        return moved * (batch / traits.target.memory_bandwidth * 1e6 * r.dram_slowdown)

    def _starting(self, r: Rates) -> Any:
        launch = r.launch + np.float32(self.cluster > 1) * r.cluster_launch - self.fits_twice * r.early_start
        return launch + self.stage_kilobytes * r.first_kilobyte

    def _adding(self, sizes: Sizes, work: _Work, r: Rates) -> Any:
        """The time that adding up the parts of a split sum takes."""
        kilobytes = SUM_BYTES * self.traits.products / 1024
        by_cluster = self.m * self.n * kilobytes * r.cluster_sum_kilobyte
        workspace = sizes.m * sizes.n * sizes.batch * kilobytes * r.workspace_kilobyte
        parts = work.parts * (self.split > 1) * (1 - self.in_cluster)
        by_kernel = np.sign(parts) * r.second_kernel + parts * (r.workspace_way + workspace)
        return self.in_cluster * by_cluster * work.waves + by_kernel + self.streams * r.streaming


def _read_share(operand: OperandTraits, traits: Traits) -> float:
    """How much shared memory is read for wgmma's A, as a fraction of a plain operand's."""
    return operand.array.bytes / traits.itemsize


def _slowest(sharpness: float, *times: Any) -> Any:
    most = reduce(np.maximum, times)  # scaling by it keeps the powers from overflowing
    return most * _raised(sum(_raised(time / most, sharpness) for time in times), 1 / sharpness)


def _raised(base: Any, exponent: float) -> Any:
    """NumPy has vector code for these two functions on more processors than it has for a power."""
    return np.exp(np.log(base) * exponent)


def _partial_lines(g: Geometries) -> Column:
    """About what share of the cache lines that a tile stores to it does not fill."""

    def share(itemsize: int, side: Side | None, is_aligned: bool) -> Column:
        if not is_aligned:
            return np.minimum(2 * LINE_BYTES / (g.extent(side or "n") * itemsize), 1)
        return np.where(g.along_columns(side), g.piece, WGMMA_M) * itemsize % LINE_BYTES > 0

    return g.of_stored(lambda stored: share(*stored[0]) if stored else 0)
