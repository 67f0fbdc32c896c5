"""Estimates how long a matmul kernel takes, for many geometries and many sizes at once.

A step along K takes as long as the slowest of the tensor cores, shared memory, TMA's rows, the L2
and the ring's latency; a kernel as long as the slowest of its waves, the card's power budget and DRAM.
"Slowest" is a soft maximum, since limits that are close slow each other down.
"""

from __future__ import annotations

from copy import copy
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from hopsack.ir.target import LINE_BYTES, PORTABLE_CLUSTER, SECTOR_BYTES, WGMMA_K_BYTES, WGMMA_M
from hopsack.scheduler.families.matmul.geometry import SUM_BYTES, resident_blocks
from hopsack.scheduler.families.matmul.rates import FITTED, Rates
from hopsack.scheduler.families.matmul.table import Column, Geometries, for_each, useful_slots
from hopsack.scheduler.families.matmul.traits import SIDES, ResultTraits, Side, Sizes

_THROTTLING_MICROSECONDS = 200
"""A kernel that draws full power for this long meets half of `Rates.sustained`."""
_SHORT_RING_SLOTS = 3
"""A ring of no more slots than this pays `Rates.short_ring`."""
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
_LONGEST_MICROSECONDS = 1e9
"""The fourth power of a longer time than this would overflow."""
_GROUPED_PINGPONG = 0.15
"""The fraction by which ping-pong is slower than modelled if each group of rows has weights of its own."""
_GROUPED_ALONE = 0.1
"""Likewise for a block that shares no loads by multicast, and multiplies its operands as they arrive."""
_GATHER_MICROSECONDS, _GATHER_ROW_MICROSECONDS = 0.3, 0.003
"""The time that a warpgroup takes to issue one step's gathered rows, and what each of them adds."""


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
    """How many steps each of those blocks takes."""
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
        self.is_stream_k, self.multicasts = column(g.is_stream_k), column(g.down * g.across > 1)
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
        """The columns of all the wgmmas of one step."""
        narrowing = column(g.of_a(lambda operand: operand.array.bytes / traits.itemsize))
        read = (instructions * WGMMA_M * narrowing + self.columns) * WGMMA_K_BYTES
        self.stage_kilobytes = column(g.stage_bytes) / 1024
        self.shared_kilobytes = read / 1024 + self.stage_kilobytes
        computed = g.of_a(lambda operand: operand.number * operand.operations)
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
        """How many blocks run at once."""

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

    def microseconds(self, sizes: Sizes, rates: Rates = FITTED) -> Any:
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
        r, sizes = FITTED, Sizes(*(np.asarray(size, np.float32) for size in sizes))
        alone, _ = self.usual_step(r)
        shared, power = self.with_ideal_multicast().usual_step(r)
        across = sum(np.ceil(n / self.n) for n in self.traits.widths or [sizes.n])
        tiles = self._count("m", sizes.m / self.m) * (across * sizes.batch)
        blocks, waves, steps, *_ = work = self._work(tiles, np.ceil(sizes.k / self.k))
        summing = steps * self._if_grouped(np.minimum(alone, shared))
        in_waves = self._in_waves(summing, self._ending(r, work), waves, r)
        power = power * steps * blocks
        limits = (np.minimum(time, _LONGEST_MICROSECONDS) for time in (in_waves, power, self._dram(sizes, r)))
        working = np.sqrt(np.sqrt(sum(np.square(np.square(time)) for time in limits)))
        return self._starting(r) + working + self._adding(sizes, work, r)

    def usual_step(self, r: Rates) -> tuple[Any, Any]:
        """The time of a step in a tile that meets no edge, and that in which the power budget pays for it."""
        left, right = self._loads("m", self.m * self.down, r), self._loads("n", self.n * self.across, r)
        step = self._step(left, right, np.float32(1), _USUALLY_BUSY, self.stages, r)
        return step, self._power(left, right, r)

    def _work(self, tiles: Any, steps: Any) -> _Work:
        """Deals out so many `tiles` of so many `steps` to blocks and waves."""
        if not self.is_stream_k.any():
            blocks = tiles * self.split
            return _Work(blocks, self._waves(blocks), np.ceil(steps / self.split), self.split)
        quota = np.ceil(np.maximum(tiles * steps / self.resident, steps / np.maximum(self.split - 1, 1)))
        is_stream_k = self.is_stream_k > 0
        blocks = np.where(is_stream_k, np.ceil(tiles * steps / quota), tiles * self.split)
        parts = np.where(is_stream_k, (steps - 1) / quota + 1, self.split)
        return _Work(
            blocks,
            np.ceil(blocks / self.resident),
            np.where(is_stream_k, quota, np.ceil(steps / self.split)),
            parts,
            np.where(is_stream_k, tiles * parts / blocks, 1),
        )

    def _waves(self, blocks: Any) -> Any:
        """How many waves so many blocks take.

        In a shared launch, the widest part has the persistent clusters that the others leave.
        """
        waves = np.ceil(blocks / self.resident)
        if not self.traits.widths:
            return waves
        across = [np.ceil(n / (self.n * self.across)) for n in sorted(self.traits.widths)]
        cluster = self.down * self.across * self.split
        *narrow, widest = (blocks / cluster / sum(across) * count for count in across)
        left = self.resident / cluster - sum(np.ceil(tiles / waves) for tiles in narrow)
        return np.maximum(waves, self.persistent * np.ceil(widest / np.maximum(left, 1)))

    def _read_again(self, sizes: Sizes, down: Any, across: Any, r: Rates) -> Any:
        """The time that stream-K adds to DRAM's.

        Its blocks are at different places along K, so only the L2's size lets them share a read.
        """
        target, time = self.traits.target, 0
        for operand, size, tiles in zip(
            self.traits.operands, sizes, (across / self.across, down / self.down), strict=False
        ):
            whole = operand.bytes * size * sizes.k
            time = time + whole * (tiles - 1) * np.minimum(whole / target.l2_bytes * r.evicted, 1)
        return time * self.is_stream_k * (sizes.batch / target.memory_bandwidth * 1e6)

    def _count(self, dimension: str, tiles: Any) -> Any:
        """How many whole tiles cover so many. The last tile of an uneven group is half empty on average."""
        if not (self.traits.is_grouped and dimension == self.traits.length):
            return np.ceil(tiles)
        return np.where(tiles < 1, 1 + tiles * tiles / 2, tiles + 0.5)

    def _if_grouped(self, step: Any) -> Any:
        """Corrects the time of a step for what was measured of products that are grouped along M."""
        if not (self.traits.is_grouped and self.traits.length == "m"):
            return step
        step = step * (1 + self.pingpong * _GROUPED_PINGPONG)
        if not self.traits.operand("m").by_tma:
            return np.maximum(step, _GATHER_MICROSECONDS + self.m * _GATHER_ROW_MICROSECONDS)
        if self.traits.computes_between_wgmmas:
            return step
        return step * (1 + (1 - self.multicasts) * _GROUPED_ALONE)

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
        if traits.computes_between_wgmmas:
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
        """The loads of a side of this `size`, which is made of these `parts` if products share a launch."""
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
        written = self.traits.result_bytes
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
        """The time in which DRAM moves each operand, input and result once."""
        traits, (m, n, k, batch) = self.traits, sizes
        left, right = (operand.bytes for operand in traits.operands)
        written = traits.result_bytes * (1 + r.partial_line * self.partial_lines)
        written += sum(traits.matrices)
        moved = (m * left + n * right) * k + m * n * written
        return moved * (batch / traits.target.memory_bandwidth * 1e6 * r.dram_slowdown)

    def _starting(self, r: Rates) -> Any:
        """The time from the launch until the first slot is full."""
        launch = r.launch + np.float32(self.cluster > 1) * r.cluster_launch - self.fits_twice * r.early_start
        return launch + self.stage_kilobytes * r.first_kilobyte

    def _adding(self, sizes: Sizes, work: _Work, r: Rates) -> Any:
        """The time that adding up the parts of a split sum takes."""
        kilobytes = SUM_BYTES * self.traits.products / 1024
        by_cluster = self.m * self.n * kilobytes * r.cluster_sum_kilobyte
        workspace = sizes.m * sizes.n * sizes.batch * kilobytes * r.workspace_kilobyte
        parts = work.parts * (self.split > 1) * (1 - self.in_cluster)
        by_kernel = np.sign(parts) * r.second_kernel + parts * (r.workspace_way + workspace)
        return self.in_cluster * by_cluster * work.waves + by_kernel + self.is_stream_k * r.streaming


def _slowest(sharpness: float, *times: Any) -> Any:
    """The soft maximum of `times`."""
    most = reduce(np.maximum, times)  # scaling by it keeps the powers from overflowing
    return most * _raised(sum(_raised(time / most, sharpness) for time in times), 1 / sharpness)


def _raised(base: Any, exponent: float) -> Any:
    """`base ** exponent`. NumPy has vector code for `exp` and `log` on more processors than for a power."""
    return np.exp(np.log(base) * exponent)


def _partial_lines(g: Geometries) -> Column:
    """About what share of the cache lines that a tile stores to it does not fill."""

    def share(result: ResultTraits) -> Column:
        if not result.fits_tma:
            return np.minimum(2 * LINE_BYTES / (g.extent(result.contiguous or "n") * result.itemsize), 1)
        return (
            np.where(g.along_columns(result.contiguous), g.piece, WGMMA_M) * result.itemsize % LINE_BYTES > 0
        )

    return g.of_stored(lambda stored: share(stored[0]) if stored else 0)
