"""A whole pipelined matmul must reach ptxas in a form that it neither serialises nor spills."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from hopsack.codegen.assemble import assemble
from hopsack.codegen.emit import emit_ptx
from hopsack.ir.dtypes import bfloat16, bool_, float32, int8, int32, uint64
from hopsack.ir.index import index
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import (
    BLOCK,
    BLOCKS,
    LANE,
    THREAD,
    WARP_INDEX,
    SharedAddress,
    as_value,
    call,
    constant,
    pick,
)
from hopsack.ir.kernel.verify import verify
from hopsack.ir.launch import Pointer, Scalar, TensorMap


def gelu(x):
    return x * call("erfc", x * -0.70710678, fast=True) * 0.5


def matmul(*, n=256, slices=1, zero_if_empty=False, convert_a=False, epilogue=gelu):
    """The skeleton of a persistent, warp-specialised matmul. It is only compiled, never run."""
    b = KernelBuilder("matmul", block=384, cluster=2)
    source = b.argument(TensorMap("x_map", "x", bfloat16, (index(64),) * 2, (index(128),), (64, 64), 128))
    bias = b.argument(Pointer("bias", bfloat16))
    tiles, steps = (b.parameter(Scalar(name, int32)) for name in ("tiles", "steps"))
    ring, staged = (b.shared(name, bfloat16, 2**15, alignment=1024) for name in ("ring", "staged"))
    weights = b.shared("weights", int8, 2**14)
    full, empty = b.mbarriers("full", 4), b.mbarriers("empty", 4)

    with b.role("producer", range(4)):
        b.add(st.SetMaxRegisters(24, False))
        with b.when(THREAD.equals(0)), b.loop("load", tiles * steps) as i:
            b.add(st.MbarrierWait(st.Mbarrier(empty, i & 3), (i >> 2) & 1))
            b.add(st.MbarrierArrive(st.Mbarrier(full, i & 3), 8192))
            b.add(
                st.TmaLoad(
                    ring, (i & 3) * 4096, source, (i, BLOCK), st.Mbarrier(full, i & 3), as_value(3), "first"
                )
            )
    with b.role("consumer", range(4, 12)):
        b.add(st.SetMaxRegisters(240, True))
        count = b.declare("count", int32, initial=0)
        with b.loop("tile", tiles, start=BLOCK, step=BLOCKS) as tile:
            total = b.declare("total", float32, slices * n // 2)
            with b.loop("k", steps) as k:
                b.add(st.MbarrierWait(st.Mbarrier(full, count & 3), (count >> 2) & 1))
                start = SharedAddress(int32, 1, ring) + (count & 3) * 8192 + (WARP_INDEX >> 2) * 1024
                descriptor = b.let((start >> 4).astype(uint64) | (1 << 62 | 64 << 32))
                fenced = (total,)
                if convert_a:
                    raw = b.load(weights, THREAD * 32 + constant(int32, 0, 16), vector=16)
                    fenced += (b.let(raw.astype(bfloat16)),)
                b.add(st.WgmmaFence(fenced))
                for i in range(4):
                    a = pick(fenced[1], range(8 * i, 8 * i + 8)) if convert_a else descriptor + 2 * i
                    accumulate = constant(bool_, True) if i else k >= 1
                    for first in range(0, total.width, n // 2):
                        b.add(
                            st.Wgmma(total, first, n, a, descriptor + 2 * i, bfloat16, bfloat16, accumulate)
                        )
                b.add(st.WgmmaCommit())
                b.add(st.WgmmaWait(0 if convert_a else 1))
                with b.when((k >= 1) & (LANE < 2)):
                    b.add(st.MbarrierArrive(st.Mbarrier(empty, (count - 1) & 3), rank=LANE))
                b.assign(count, count + 1)
            b.add(st.WgmmaWait(0, (total,)))
            if zero_if_empty:
                with b.when(steps.equals(0)):
                    b.assign(total, 0)
            for first in range(0, total.width, 8):
                column = tile + LANE * 2 + constant(int32, 2 * first, 2 * first + 8)
                added = pick(b.load(bias, column, vector=2, mask=column < tiles), (0, 1, 0, 1, 2, 3, 2, 3))
                result = epilogue(b.let(pick(total, range(first, first + 8)) + added.astype(float32)))
                b.add(st.Stmatrix(staged, THREAD * 64 + first, result.astype(bfloat16)))
                if first % 32 == 24:
                    b.add(st.Fence("proxy_async"))
                    b.barrier(WARP_INDEX >> 2, 128)
                    with b.when((THREAD & 127).equals(0)):
                        b.add(st.TmaStore(staged, as_value(0), source, (tile, BLOCK), "last"))
                        b.add(st.BulkCommit())
                        b.add(st.BulkWait(1))
    b.add(st.ClusterArrive())
    b.add(st.ClusterWait())
    kernel = b.finish(132)
    verify(kernel)
    return kernel


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"zero_if_empty": True},
        {"n": 128, "slices": 2, "zero_if_empty": True},
        {"n": 208, "slices": 2, "epilogue": lambda x: x},
        {"n": 128, "convert_a": True},
        {"n": 64, "epilogue": lambda x: call("divide", call("erfc", x), x)},
    ],
    ids=["gelu", "zeroed", "two slices", "208 accumulators", "register a", "libdevice"],
)
def test_accumulators_stay_in_registers_and_in_flight(options):
    ptx = emit_ptx(matmul(**options))
    binary = assemble(ptx)
    assert (binary.messages, binary.spill_bytes) == ((), 0)
    assert ".local" not in ptx
    assert "call" not in ptx


def test_loops_are_not_unrolled():
    ptx = emit_ptx(matmul(n=16))
    assert ptx.count("wgmma.mma_async") == 4
    assert ptx.count('.pragma "nounroll"') == 3


def test_threads_emit_the_same_text():
    def emit(_):
        return emit_ptx(matmul(n=16, epilogue=lambda x: call("tanh", x)))

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(emit, range(8)))) == 1


def test_lines_are_given_only_on_request_and_change_no_instruction():
    def instructions(ptx):
        return re.findall(r"^\s+([@a-z{].*;.*)$", ptx, re.MULTILINE)

    kernel = matmul(n=16, epilogue=lambda x: call("tanh", x))
    plain, located = emit_ptx(kernel), emit_ptx(kernel, lines=True)
    assert ".loc" not in plain
    assert __file__ in located
    assert re.search(rf"\.loc\s+\d+ {kernel.body[-1].location.line} ", located)
    assert instructions(located) == instructions(plain)
    assert b"test_tensor_cores.py" in assemble(located).cubin
