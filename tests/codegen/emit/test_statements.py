"""Control flow, registers and memory accesses: their results, and the PTX that makes them fast."""

import re
from collections import Counter

import numpy as np
import pytest

from hopsack.codegen.emit import emit_ptx
from hopsack.ir.dtypes import bfloat16, bool_, float8_e4m3fn, float32, float64, int8, int16, int32, int64
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import BLOCK, BLOCKS, LANE, THREAD, WARP_INDEX, call, constant, join, pick
from hopsack.ir.launch import Pointer, Scalar
from tests.support.assembled import finish_and_run, pointer


def opcodes(builder):
    ptx = emit_ptx(builder.finish(1))
    return Counter(re.findall(r"^\s+(?:@!?%p\d+ )?([a-z][\w.:]+)\s", ptx, re.MULTILINE))


def count(found, prefix):
    return sum(number for opcode, number in found.items() if opcode.startswith(prefix))


def test_threads_know_where_they_are(device):
    b, out = KernelBuilder("places", block=96), np.zeros((3, 96, 5), np.int32)
    offsets = (BLOCK * 96 + THREAD) * 5 + constant(int32, *range(5))
    b.store(pointer(b, "out", out), offsets, join(THREAD, WARP_INDEX, LANE, BLOCK, BLOCKS))
    finish_and_run(b, device, grid=3, out=out)
    assert out.tolist() == [[[t, t // 32, t % 32, block, 3] for t in range(96)] for block in range(3)]


def test_loops_and_branches_carry_registers(device):
    b, out = KernelBuilder("carried", block=32), np.zeros((32, 3), np.int16)
    state = b.declare("state", int16, 3, initial=constant(int16, 1, 2, 3))
    flag = b.declare("flag", bool_, initial=False)
    with b.loop("i", THREAD, start=2, step=3) as i:
        b.assign(state, pick(state, (2, 0)), (0, 2))
        then = st.Assign(state, pick(state, [0]) + i.astype(int16), (0,))
        b.add(st.If(flag, (then,), (st.Assign(state, state * 2),)))
        b.assign(flag, ~flag)
    b.store(pointer(b, "out", out), THREAD * 3 + constant(int32, 0, 1, 2), state)
    finish_and_run(b, device, out=out)
    for thread in range(32):
        x, y, z = 1, 2, 3
        for step, i in enumerate(range(2, thread, 3)):
            x, y, z = (z + i, y, x) if step % 2 else (2 * z, 2 * y, 2 * x)
        assert out[thread].tolist() == [x, y, z]


def test_a_loop_ends_even_if_its_next_step_would_wrap(device):
    b, out = KernelBuilder("far", block=1), np.zeros(1, np.int32)
    trips = b.declare("trips", int32, initial=0)
    with b.loop("i", b.parameter(Scalar("stop", int32)), step=2**30):
        b.assign(trips, trips + 1)
    b.store(pointer(b, "out", out), 0, trips)
    finish_and_run(b, device, scalars={"stop": 2**31 - 1}, out=out)
    assert out.tolist() == [2]


def test_each_warp_runs_only_its_role(device):
    b, out = KernelBuilder("roles", block=160), np.zeros(160, np.int32)
    mark = b.declare("mark", int32, initial=7)
    for number, warps in enumerate([range(3, 5), range(1), range(1, 2)]):
        with b.role(f"role{number}", warps):
            b.assign(mark, number)
    b.store(pointer(b, "out", out), THREAD, mark)
    finish_and_run(b, device, out=out)
    assert out.tolist() == np.repeat([1, 2, 7, 0, 0], 32).tolist()


@pytest.mark.parametrize("dtype", [bool_, int8, bfloat16, float32, float64], ids=str)
def test_masked_accesses_of_every_width(device, dtype):
    x = (np.arange(32 * 32) % 7 % (2 if dtype is bool_ else 7)).astype(dtype.numpy)
    b, outputs = KernelBuilder("masked", block=32), {}
    vectors = [vector for vector in (1, 2, 4, 8, 16) if vector * dtype.itemsize <= 16]
    for vector in vectors:
        out = outputs[f"out{vector}"] = np.zeros(64 * vector, dtype.numpy)
        access = b.let(THREAD + constant(int32, 0, 32))
        value = b.load(pointer(b, "x", x), access.astype(int64) * vector, vector=vector, mask=access < 40)
        backwards = pick(value, [i ^ (vector - 1) for i in range(2 * vector)])
        target = pointer(b, f"out{vector}", out)
        b.store(target, access * vector, 1, vector=vector)
        b.store(target, access * vector, backwards, vector=vector, mask=access < 50)
    finish_and_run(b, device, x=x, **outputs)
    for vector in vectors:
        expected = np.ones((64, vector), dtype.numpy)
        expected[:40], expected[40:50] = x[: 40 * vector].reshape(40, vector)[:, ::-1], 0
        assert outputs[f"out{vector}"].tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [float8_e4m3fn, bfloat16], ids=str)
def test_elements_from_many_places_pack_into_one_store(device, dtype):
    x, out = np.arange(16, dtype=np.float32), np.zeros(16, dtype.numpy)
    b = KernelBuilder("gathered", block=1)
    floats = b.load(pointer(b, "x", x), constant(int32, *range(16)))
    cast = b.let(floats.astype(dtype))
    singles = [pick(floats, [i]).astype(dtype) for i in (9, 4, 1, 7)]
    mixed = pick(cast, [15, 2]), constant(dtype, 0.5), pick(cast, [5]), constant(dtype, -1, 2, -3, 4)
    b.store(
        pointer(b, "out", out),
        constant(int32, 0, 8),
        join(*singles, pick(cast, [3, 0, 8, 8]), *mixed),
        vector=8,
    )
    finish_and_run(b, device, x=x, out=out)
    assert out.astype(np.float32).tolist() == [9, 4, 1, 7, 3, 0, 8, 8, 15, 2, 0.5, 5, -1, 2, -3, 4]


def test_a_guarded_copy_is_one_predicated_instruction_for_each_access():
    b = KernelBuilder("copy", block=128)
    x, y = (b.argument(Pointer(name, bfloat16)) for name in "xy")
    offset = b.let((BLOCK * 512 + constant(int32, 0, 128, 256, 384) + THREAD) * 8)
    inside = b.let(offset < b.parameter(Scalar("n", int32)))
    value = b.load(x, offset, vector=8, mask=inside)
    b.store(y, offset, call("where", THREAD < 64, value, 1.0), vector=8, mask=inside)
    found = opcodes(b)
    assert found["ld.global.v4.b32"] == found["st.global.v4.b32"] == 4
    assert count(found, "bra") == count(found, "prmt") == count(found, "cvt") == 0
    assert count(found, "selp") == 16
    assert len(set(re.findall(r"ld\.global.*\[(%rd\d+)", emit_ptx(b.finish(1))))) == 1


def test_narrow_casts_go_in_pairs():
    b = KernelBuilder("casts", block=128)
    x, y = b.argument(Pointer("x", int8)), b.argument(Pointer("y", bfloat16))
    wide = b.let(b.load(x, THREAD * 8, vector=8).astype(bfloat16).astype(float32) * 3.0 + 1.0)
    b.store(y, THREAD * 8, join(*(pick(wide, [i]).astype(bfloat16) for i in range(8))), vector=8)
    found = opcodes(b)
    assert found["cvt.rn.bf16x2.f32"] == count(found, "cvt.rn") == found["sub.rn.bf16x2"] == 4
    assert found["mul.rn.f32"] == found["add.rn.f32"] == 8


def test_a_deep_expression_needs_no_recursion():
    b = KernelBuilder("deep", block=32)
    x = b.argument(Pointer("x", float32))
    value = b.load(x, THREAD)
    for _ in range(2000):
        value = value * value
    b.store(x, THREAD, value)
    assert opcodes(b)["mul.rn.f32"] == 2000
