"""Small fusions with their data, a check against the reference, and the families of hand schedules."""

import inspect

import numpy as np

import hopsack as hs
from hopsack.codegen.lower import lower
from hopsack.ir.arrays.binding import spec_of
from hopsack.runtime.checks import bind_call, check_facts
from hopsack.runtime.simulator import simulate
from tests.support.reference import evaluate


class Case:
    """`Case(lambda x, b: x + b, "MN N", M=5, N=7)`: a letter is a run-time size, or a `fixed` one.

    The outputs are named y and z. The data are small integers, so that sums are exact in any order.
    """

    def __init__(self, function, shapes, dtype=hs.float32, *, fixed="", tolerance=0, **sizes):
        self.shapes, self.dtype, self.sizes, self.tolerance = shapes.split(), dtype, sizes, tolerance
        self.fusion = hs.Fusion()
        inputs = [
            self.fusion.input(name, tuple(sizes[n] if n in fixed else n for n in shape), dtype)
            for name, shape in zip(inspect.signature(function).parameters, self.shapes, strict=True)
        ]
        results = function(*inputs)
        for result, name in zip(results if isinstance(results, tuple) else [results], "yz", strict=False):
            self.fusion.output(result.named(name))

    def inputs(self, **sizes):
        random, sizes = np.random.default_rng(0), self.sizes | sizes
        shapes = ([sizes[n] for n in shape] for shape in self.shapes)
        return [random.integers(-3, 4, shape).astype(self.dtype.numpy) for shape in shapes]

    def schedule(self, *, examples=True, **options):
        return hs.Schedule(self.fusion, *(self.inputs() if examples else ()), **options)

    def check(self, schedule, device, inputs=None, **sizes):
        """Runs `schedule` on `inputs`, or on data of these `sizes`."""
        inputs = inputs or self.inputs(**sizes)
        expected = evaluate(schedule.graph, *inputs)
        outputs = [poisoned(array) for array in expected]
        if device == "sim":
            run_module(lower(schedule).module, inputs, outputs)
        else:
            hs.compile(schedule, device=device)(*inputs, out=tuple(outputs) if outputs[1:] else outputs[0])
        assert_same(outputs, expected, self.tolerance)


def poisoned(like):
    return np.full(like.shape, 77 if like.dtype.kind in "biu" else np.nan, like.dtype)


def run_module(module, inputs, outputs, **options):
    """Simulates, by default with so few multiprocessors that a persistent kernel takes several waves."""
    spec = module.spec
    check_facts(spec, bind_call(spec, list(map(spec_of, inputs)), list(map(spec_of, outputs))))
    names = [array.name for array in (*spec.inputs, *spec.outputs)]
    arrays = dict(zip(names, (*inputs, *outputs), strict=True))
    return simulate(module, arrays, **{"multiprocessors": 2, **options})


def assert_same(outputs, expected, tolerance=0):
    for found, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(found.astype(np.float64), wanted.astype(np.float64), tolerance)


def matmul_case(function=lambda x, w: x @ w.T, dtype=hs.bfloat16, **sizes):
    return Case(function, "MK NK", dtype, **{"M": 200, "N": 136, "K": 200, **sizes})


def matmul(
    s,
    *,
    tile=(128, 64, 64),
    load=hs.tma_load,
    stages=3,
    in_flight=0,
    specialized=False,
    persistent=True,
    multicast=False,
    pingpong=False,
    a_in_registers=False,
    wgmma=True,
    stmatrix=False,
    tma_store=False,
    store_stages=0,
):
    """The fast matmul, with each step optional. `stages` of 0 is no ring, and `load` of None plain stores."""
    y = s["y"]
    (m, n), (k,) = y.axes, y.reduce_axes
    acc = s.cache_write(y, "register", name="acc")
    operands = [s.cache_read(source, "shared") for source in acc.producers]
    mo, mi = y.split(m, tile[0] * (1 + multicast))
    rank, mi = y.split(mi, tile[0])
    wg, m64 = y.split(mi, 64)
    no, ni = y.split(n, tile[1])
    piece, n32 = y.split(ni, 32)
    y.reorder(mo, no, rank, wg, piece, m64, n32)
    slot = y.fuse(mo, no)
    if persistent:
        wave, slot = y.split(slot, s.target.resident_clusters)
        y.reorder(slot, wave)
    y.bind(slot, "block").bind(rank, "cluster_rank").bind(wg, "warpgroup")
    if pingpong:
        y.alternate(wave)

    ko, ki = acc.split(k, tile[2])
    acc.compute_at(y, wg).reorder(ko, *acc.axes, ki)
    if wgmma:
        acc.tensorize((*acc.axes, ki), hs.wgmma())
    for operand in operands:
        operand.compute_at(acc, ko)
        if load:
            operand.tensorize(operand.axes, load())
    if a_in_registers:
        fragment = s.cache_read(operands[0], "register").compute_at(acc, ko)
        if a_in_registers == "ldmatrix":
            fragment.tensorize(fragment.axes, hs.ldmatrix())
    if multicast:
        operands[1].multicast(rank)
    if stages:
        ring = s.circular_buffer(operands, stages=stages, in_flight=in_flight)
        if specialized:
            s.warp_specialize(ring)

    if stmatrix or tma_store:
        staged = s.cache_write(y, "shared").compute_at(y, piece)
        if stmatrix:
            staged.tensorize(staged.axes, hs.stmatrix())
        if tma_store:
            y.tensorize((m64, n32), hs.tma_store())
        if store_stages:
            s.circular_buffer([staged], stages=store_stages)
    return s


def split_k(s, ways=2, *, specialized=False):
    """Each block of a cluster sums a part of K into its shared memory, then adds up a part of the tile."""
    y = s["y"]
    (m, n), (k,) = y.axes, y.reduce_axes
    ko, ki = y.split(k, 64)
    part, ko = y.split(ko, parts=ways)
    partial = y.rfactor(part, name="partial")
    acc = s.cache_write(partial, "register", name="acc")
    staged = s.cache_read(acc, "shared", name="staged")
    operands = [s.cache_read(source, "shared") for source in acc.producers]
    mo, mi = y.split(m, 64)
    no, ni = y.split(n, 32)
    rank, mi = y.split(mi, parts=ways)
    y.reorder(mo, no, rank, mi, ni, part).bind(mo, "block").bind(rank, "cluster_rank")
    staged.compute_at(y, no).bind(staged.axes[0], "cluster_rank")
    acc.compute_at(staged, staged.axes[0]).reorder(ko, *acc.axes, ki)
    acc.tensorize((*acc.axes[1:], ki), hs.wgmma())
    for operand in operands:
        operand.compute_at(acc, ko).tensorize(operand.axes, hs.tma_load())
    ring = s.circular_buffer(operands, stages=2)
    if specialized:
        s.warp_specialize(ring)
    return s


def streamed(s, *, load=hs.tma_load, stages=3, specialized=False, tma_store=False, tile=(8, 64)):
    """A pointwise kernel in which each block walks along its rows, with its inputs in a ring."""
    y = s["y"]
    (mo, mi), (no, ni) = y.split(y.axes[0], tile[0]), y.split(y.axes[1], tile[1])
    y.reorder(mo, no, mi, ni).bind(mo, "block")
    tiles = [s.cache_read(source, "shared").compute_at(y, no) for source in s.inputs]
    for staged in tiles if load else ():
        staged.tensorize(staged.axes, load())
    if stages:
        ring = s.circular_buffer(tiles, stages=stages)
        if specialized:
            s.warp_specialize(ring)
    if tma_store:
        s.circular_buffer([s.cache_write(y, "shared").compute_at(y, no)], stages=2)
        y.tensorize((mi, ni), hs.tma_store())
    return s


def row_reduction(s, threads, *, cluster=1, rows=2):
    """Each block, or each cluster, reduces `rows` rows one after another."""
    y = s["y"]
    (m,), (n,) = y.axes, y.reduce_axes
    mo, _ = y.split(m, rows)
    no, thread = y.split(n, threads)
    _, rank = y.split(no, cluster)
    y.bind(mo, "block").bind(rank, "cluster_rank").bind(thread, "thread")
    return s


def online_rows(s, threads, *, cluster=1):
    """Each block, or each cluster, takes the `logsumexp` of two rows, each in one pass."""
    y, acc = s["y"], s.online("y.sum", ["y.max"])
    block, row = y.split(y.axes[0], 2)
    rest, thread = acc.split(acc.reduce_axes[0], threads)
    _, rank = acc.split(rest, cluster)
    acc.compute_at(y.bind(block, "block"), row).bind(rank, "cluster_rank").bind(thread, "thread")
    s["y.sum_scores"].compute_at(acc, thread)
    return s
