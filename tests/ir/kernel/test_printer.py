from hopsack.ir.dtypes import bfloat16, float32, int32
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.printer import show
from hopsack.ir.kernel.values import BLOCK, LANE, THREAD, as_value, call, join, pick
from hopsack.ir.launch import Pointer, Scalar

EXPECTED = """\
kernel example(x: *bfloat16, n: int32) grid=4 block=64 cluster=2 dependent
  shared full: uint64[2] at 0
  shared tile: float32[64] at 16
  grid_dependency(wait)
  role worker, warps 1:2:
    var total: float32x8
    total = 0
    for i in range(0, n, 1):
      $1 = (block + i) * 8
      let x_value: bfloat16x8 = x[$1, vector=8] if $1 < n
      total[0:7:2] = fast_exp(float32(x_value[4:8]))
    let shuffled: float32x2 = shuffle(join(total[0], total[7]), bfly, 1)
    if lane == 0:
      tile@1[thread, vector=2] = shuffled
    else:
      mbarrier_arrive(full[1], expect_bytes=16)
  barrier(0, threads=64)
"""


def test_a_kernel_reads_like_python():
    b = KernelBuilder("example", block=64, cluster=2)
    x, n = b.argument(Pointer("x", bfloat16)), b.parameter(Scalar("n", int32))
    full, tile = b.mbarriers("full", 2), b.shared("tile", float32, 64)
    b.add(st.GridDependency("wait"))
    with b.role("worker", range(1, 2)):
        total = b.declare("total", float32, 8, initial=0)
        with b.loop("i", n) as i:
            offset = (BLOCK + i) * 8
            upper = pick(b.load(x, offset, vector=8, mask=offset < n), range(4, 8))
            b.assign(total, call("exp", upper.astype(float32), fast=True), (0, 2, 4, 6))
        moved = b.shuffle(join(pick(total, [0]), pick(total, [7])), "bfly", 1)
        store = st.Store(tile, THREAD, moved, 2, rank=as_value(1))
        b.add(st.If(LANE.equals(0), (store,), (st.MbarrierArrive(st.Mbarrier(full, as_value(1)), 16),)))
    b.barrier()
    assert show(b.finish(4, dependent=True)) == EXPECTED


def test_deep_and_shared_expressions_print_in_linear_space():
    b, doubled, chain = KernelBuilder("deep", block=32), THREAD, THREAD
    for _ in range(2000):
        doubled, chain = doubled + doubled, chain + 1
    b.let(doubled * chain)
    text = show(b.finish(1))
    assert text.count("+") == 4000
    assert max(map(len, text.splitlines())) < 400
