"""One matmul laid out by hand in kernel IR, which shares no code with the compiler's lowering.

It is persistent and warp-specialised: a producer fills a ring by TMA, and each consumer warpgroup
multiplies 64 rows with wgmma, stages them with stmatrix and stores them by TMA.
"""

from dataclasses import dataclass

import numpy as np

from hopsack.ir.dtypes import bfloat16, float32, uint64
from hopsack.ir.index import index, minimum
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import (
    BLOCK,
    BLOCKS,
    CLUSTER_RANK,
    LANE,
    THREAD,
    WARP_INDEX,
    SharedAddress,
    as_value,
    call,
    constant,
    pick,
)
from hopsack.ir.launch import TensorMap
from hopsack.ir.target import RESIDENT_CLUSTERS

TILE_K = 64
PIECE = 64  # the output leaves in pieces of 64 x 64
MODES = {0: 0, 128: 1, 64: 2, 32: 3}


@dataclass(frozen=True)
class Operand:
    """A `rows` x TILE_K tile in shared memory, cut into strips along its contiguous axis."""

    name: str
    rows: int
    k_major: bool
    swizzle: int
    parts: int
    """How many blocks each load a part of it for all."""

    @property
    def strip(self):
        return (self.swizzle or 16) // 2

    @property
    def lines(self):
        return self.rows if self.k_major else TILE_K

    def tensor_map(self, rows, k):
        shape = (k, rows) if self.k_major else (rows, k)
        box = self.strip, self.lines // self.parts
        sizes, pitch = tuple(map(index, shape)), (index(2 * shape[0]),)
        return TensorMap(f"{self.name}_map", self.name, bfloat16, sizes, pitch, box, self.swizzle)

    def boxes(self, row, k, part):
        """The offset in the tile, and the coordinates, of each box that one block loads."""
        along, across = (k, row) if self.k_major else (row, k)
        first = part * (self.lines // self.parts)
        for start in range(0, self.rows * TILE_K // self.lines, self.strip):
            yield first * self.strip + start * self.lines, (along + start, across + first)

    def descriptor(self, tile_address, row, k):
        along, across = (as_value(k), row) if self.k_major else (row, as_value(k))
        offset = along // self.strip * (self.strip * self.lines) + across * self.strip + along % self.strip
        next_strip, next_8_lines = 2 * self.strip * self.lines, 16 * self.strip
        swapped = not self.k_major and not self.swizzle
        leading, stride = (next_8_lines, next_strip) if swapped else (next_strip, next_8_lines)
        fields = leading >> 4 << 16 | stride >> 4 << 32 | MODES[self.swizzle] << 62
        return (((tile_address + offset * 2) & 0x3FFFF) >> 4).astype(uint64) | constant(uint64, fields)


@dataclass(frozen=True)
class HandMatmul:
    """d[m, n] = a[m, k] @ b[n, k].T in bfloat16. An operand that is not K-major is stored transposed."""

    m: int
    n: int
    k: int
    tile_m: int = 128
    tile_n: int = 128
    stages: int = 3
    swizzle: int = 128
    a_k_major: bool = True
    b_k_major: bool = True
    multicast: bool = False

    def arrays(self):
        """The kernel's arrays, of small integers, and the exact result."""
        random = np.random.default_rng(0)
        a, b = (random.integers(-2, 3, (rows, self.k)).astype(np.float32) for rows in (self.m, self.n))
        arrays = {
            "a": a if self.a_k_major else a.T,
            "b": b if self.b_k_major else b.T,
            "d": np.full((self.m, self.n), np.nan),
        }
        narrow = {name: np.ascontiguousarray(array, bfloat16.numpy) for name, array in arrays.items()}
        return narrow, (a @ b.T).astype(bfloat16.numpy)

    def kernel(self):
        return _Writer(self).write()


class _Writer:
    def __init__(self, problem):
        self.problem = p = problem
        self.consumers, self.cluster = p.tile_m // 64, 2 if p.multicast else 1
        self.b = b = KernelBuilder("hand_matmul", block=128 * (self.consumers + 1), cluster=self.cluster)
        self.operands = (
            Operand("a", p.tile_m, p.a_k_major, p.swizzle, 1),
            Operand("b", p.tile_n, p.b_k_major, p.swizzle, self.cluster),
        )
        self.maps = [
            b.argument(x.tensor_map(rows, p.k)) for x, rows in zip(self.operands, (p.m, p.n), strict=True)
        ]
        shape, pitch = (index(p.n), index(p.m)), (index(2 * p.n),)
        self.d_map = b.argument(TensorMap("d_map", "d", bfloat16, shape, pitch, (PIECE, PIECE), 128))
        self.rings = [
            b.shared(f"{x.name}_ring", bfloat16, p.stages * x.rows * TILE_K, alignment=1024)
            for x in self.operands
        ]
        self.staged = b.shared("staged", bfloat16, self.consumers * 2 * PIECE * PIECE, alignment=1024)
        self.full, self.empty = b.mbarriers("full", p.stages), b.mbarriers("empty", p.stages)
        self.steps, self.tiles_n = -(-p.k // TILE_K), -(-p.n // p.tile_n)
        self.tiles = -(-p.m // (p.tile_m * self.cluster)) * self.tiles_n

    def write(self):
        b = self.b
        with b.when(THREAD.equals(0)):
            for slot in map(as_value, range(self.problem.stages)):
                b.add(st.MbarrierInit(st.Mbarrier(self.full, slot), 1))
                b.add(st.MbarrierInit(st.Mbarrier(self.empty, slot), self.consumers * self.cluster))
            b.add(st.Fence("mbarrier_init"))
        if self.cluster > 1:
            self.cluster_barrier()
        else:
            b.barrier()
        b.add(st.GridDependency("wait"))
        with b.role("consumer", range(4 * self.consumers)):
            if self.consumers > 1:
                b.add(st.SetMaxRegisters(232, increase=True))
            self.consume()
        with b.role("producer", range(4 * self.consumers, 4 * self.consumers + 4)):
            if self.consumers > 1:
                b.add(st.SetMaxRegisters(40, increase=False))
            with b.when(THREAD.equals(128 * self.consumers)):
                self.produce()
        if self.cluster > 1:
            self.cluster_barrier()
        return b.finish(minimum(RESIDENT_CLUSTERS, self.tiles) * self.cluster, dependent=True)

    def cluster_barrier(self):
        self.b.add(st.ClusterArrive(relaxed=True))
        self.b.add(st.ClusterWait())

    def tile_loop(self):
        return self.b.loop("tile", self.tiles, start=BLOCK // self.cluster, step=BLOCKS // self.cluster)

    def origin(self, tile):
        p = self.problem
        return (tile // self.tiles_n * self.cluster + CLUSTER_RANK) * p.tile_m, tile % self.tiles_n * p.tile_n

    def produce(self):
        b, stages = self.b, self.problem.stages
        count = b.declare("produced", THREAD.dtype, initial=0)
        with self.tile_loop() as tile, b.loop("step", self.steps) as step:
            slot = b.let(count % stages, "slot")
            full = st.Mbarrier(self.full, slot)
            b.add(st.MbarrierWait(st.Mbarrier(self.empty, slot), (count // stages + 1) & 1))
            b.add(st.MbarrierArrive(full, sum(2 * x.rows * TILE_K for x in self.operands)))
            for x, ring, tensor_map, row in zip(
                self.operands, self.rings, self.maps, self.origin(tile), strict=True
            ):
                part, ranks = (CLUSTER_RANK, as_value(0b11)) if x.parts > 1 else (as_value(0), None)
                for offset, corner in x.boxes(row, step * TILE_K, part):
                    b.add(
                        st.TmaLoad(ring, slot * (x.rows * TILE_K) + offset, tensor_map, corner, full, ranks)
                    )
            b.assign(count, count + 1)

    def consume(self):
        b, p = self.b, self.problem
        count = b.declare("consumed", THREAD.dtype, initial=0)
        stored = b.declare("stored", THREAD.dtype, initial=0)
        warpgroup = b.let(WARP_INDEX // 4, "warpgroup")
        with self.tile_loop() as tile:
            total = b.declare("total", float32, p.tile_n // 2, initial=0.0)
            with b.loop("step", self.steps) as step:
                slot = b.let(count % p.stages, "slot")
                b.add(st.MbarrierWait(st.Mbarrier(self.full, slot), (count // p.stages) & 1))
                self.multiply(total, slot, warpgroup)
                b.add(st.WgmmaWait(1))
                with b.when(step >= 1):
                    self.release((count - 1) % p.stages)
                b.assign(count, count + 1)
            b.add(st.WgmmaWait(0, (total,)))
            self.release((count - 1) % p.stages)
            for piece in range(p.tile_n // PIECE):
                self.store(
                    total, piece, tile, warpgroup, b.let((warpgroup * 2 + stored % 2) * PIECE**2, "half")
                )
                b.assign(stored, stored + 1)
        b.add(st.BulkWait(0))

    def multiply(self, total, slot, warpgroup):
        b, p = self.b, self.problem
        b.add(st.WgmmaFence((total,)))
        for k in range(0, TILE_K, 16):
            descriptors = [
                x.descriptor(SharedAddress(slot.dtype, 1, ring) + slot * (2 * x.rows * TILE_K), row, k)
                for x, ring, row in zip(self.operands, self.rings, (warpgroup * 64, as_value(0)), strict=True)
            ]
            always, transposes = call("equal", 0, 0), (not p.a_k_major, not p.b_k_major)
            b.add(st.Wgmma(total, 0, p.tile_n, *descriptors, bfloat16, bfloat16, always, *transposes))
        b.add(st.WgmmaCommit())

    def release(self, slot):
        thread = THREAD % 128
        with self.b.when(thread < self.cluster):
            self.b.add(
                st.MbarrierArrive(st.Mbarrier(self.empty, slot), rank=thread if self.cluster > 1 else None)
            )

    def store(self, total, piece, tile, warpgroup, half):
        b, leader = self.b, (THREAD % 128).equals(0)
        with b.when(leader):
            b.add(st.BulkWait(1))
        b.barrier(warpgroup + 1, 128)
        row = WARP_INDEX % 4 * 16 + LANE % 16
        for j in range(PIECE // 16):
            first = piece * PIECE // 2 + 8 * j
            offset = half + row * PIECE + ((LANE // 16 + 2 * j) ^ (row % 8)) * 8
            b.add(st.Stmatrix(self.staged, offset, pick(total, range(first, first + 8)).astype(bfloat16)))
        b.add(st.Fence("proxy_async"))
        b.barrier(warpgroup + 1, 128)
        with b.when(leader):
            m, n = self.origin(tile)
            b.add(st.TmaStore(self.staged, half, self.d_map, (n + piece * PIECE, m + warpgroup * 64)))
            b.add(st.BulkCommit())
