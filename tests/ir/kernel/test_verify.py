"""Each rule of kernel IR, broken once."""

import re
from dataclasses import replace

import pytest

from hopsack.ir.dtypes import bfloat16, bool_, float16, float32, int8, int32, int64, uint32, uint64
from hopsack.ir.errors import DefinitionError
from hopsack.ir.index import index
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel import values as v
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import THREAD, Call, Register, Shared, call, constant, pick
from hopsack.ir.kernel.verify import verify
from hopsack.ir.launch import Launch, Pointer, Scalar, TensorMap

X, MAP = Pointer("x", float32), TensorMap("map", "x", float32, (index(64),), (), (32,))
TILE, BARS = Shared("tile", bfloat16, 0, 1024), Shared("bars", uint64, 1024, 8)
ZERO, ONE, TRUE, HALF = constant(int32, 0), constant(float32, 1), constant(bool_, True), constant(bfloat16, 1)
BAR, DESCRIPTOR = st.Mbarrier(BARS, ZERO), constant(uint64, 0)
TOTAL, FIXED, NEW = Register(float32, 8, "total"), Register(bfloat16, 8, "fixed"), Register(int32, 1, "new")
WGMMA = st.Wgmma(TOTAL, 0, 16, DESCRIPTOR, DESCRIPTOR, bfloat16, bfloat16, TRUE)
LAUNCH = Launch("checked", (X, MAP), index(1), 128, shared_bytes=1032)


def kernel(*body, launch=LAUNCH):
    return st.Kernel(launch, (TILE, BARS), (st.Declare(TOTAL), st.Let(FIXED, pick(HALF, [0] * 8)), *body))


def using(value):
    return st.Let(Register(value.dtype, value.width, "used"), value)


FAULTS = {
    "threads pass values through tile, but release only their own": (
        st.Store(TILE, ZERO, HALF, rank=ZERO),
        st.ClusterArrive(own_shared=True),
    ),
    "threads pass values through x, but release only their own": (
        st.Store(X, ZERO, ONE),
        st.MbarrierArrive(BAR, cluster_scope=True, own_shared=True),
        st.Load(Register(float32, 1, "loaded"), X, ZERO),
    ),
    "new is used outside the scope": (st.If(TRUE, (st.Let(NEW, ZERO),), (using(NEW),)),),
    "new is used outside the scope that": (st.For(NEW, ZERO, THREAD, THREAD, ()), using(NEW)),
    "the name total is defined twice": (st.Declare(Register(int32, 1, "total")),),
    "fixed is changed, but only a declared register may be": (st.Assign(FIXED, HALF),),
    "the value of new is float32, but must be int32 of width 1": (st.Let(NEW, ONE),),
    "the value of total is float32x2, but must be float32 of width 1 or 8": (
        st.Assign(TOTAL, pick(ONE, [0, 0])),
    ),
    "an element of a float32x8 is 8, but must be from 0 to 7": (using(pick(TOTAL, [8])),),
    "a value has width 0": (using(pick(TOTAL, [])),),
    "a constant is int32x2, but must be int32 of width 1": (using(v.Constant(int32, 2, (1,))),),
    "a part of a join is float32, but must be int32": (using(v.join(ZERO, ONE)),),
    "n is not one of the kernel's arguments": (using(v.Parameter(int32, 1, Scalar("n", int32))),),
    "lost is not one of the kernel's buffers": (st.Store(Shared("lost", int32, 0, 4), ZERO, ZERO),),
    "cube is not a function": (using(Call(int32, 1, "cube", (ZERO,))),),
    "the number of arguments of add is 1, but must be 2": (using(Call(int32, 1, "add", (ZERO,))),),
    "argument 1 of add is int32, but must be float32": (using(ZERO + ONE),),
    "argument 1 of where is int32, but must be bool": (using(call("where", ZERO, ONE, ONE)),),
    "the kind of type given to exp is int, but must be float": (using(call("exp", ZERO)),),
    "add is applied to bfloat16, which must be cast to float32 first": (using(HALF + HALF),),
    "the result of less is int32, but must be bool": (using(Call(int32, 1, "less", (ZERO, ZERO))),),
    "the size of a bitcast from int32 is 8, but must be 4": (using(Call(int64, 1, "bitcast", (ZERO,))),),
    "the condition is int32, but must be bool": (st.If(ZERO, ()),),
    "the step is 0, but must be positive": (st.For(NEW, ZERO, THREAD, ZERO, ()),),
    "a bound of the loop is int64, but must be int32": (st.For(NEW, ZERO, constant(int64, 1), THREAD, ()),),
    "role a is nested": (st.If(TRUE, (st.Role("a", range(1), ()),)),),
    "role a has warps range(2, 6), but needs a run of the block's 4": (st.Role("a", range(2, 6), ()),),
    "warp 1 is in role b and another": (st.Role("a", range(2), ()), st.Role("b", range(1, 3), ())),
    "the size of an access in bytes is 32, but must be 1 or 2 or 4 or 8 or 16": (
        st.Store(X, ZERO, TOTAL, 8),
    ),
    "the offset is int64, but must be int32 of": (st.Store(TILE, constant(int64, 0), HALF),),
    "the stored value is float32x8, but must be float32 of width 1 or 4": (st.Store(X, ZERO, TOTAL, 4),),
    "the result is int32, but must be float32": (st.Load(NEW, X, ZERO),),
    "the mask is boolx8, but must be bool of width 1": (st.Store(X, ZERO, ONE, mask=TOTAL < 1),),
    "x is in global memory, but only shared memory has a rank": (st.Store(X, ZERO, ONE, rank=ZERO),),
    "x.multicast is not one of the kernel's arguments": (st.Store(X, ZERO, ONE, multimem=True),),
    "multimem cannot make this access to 1 of float32": (
        st.Load(Register(float32, 1, "least"), X, ZERO, multimem="minimum"),
    ),
    "hopsack.rank is not one of the kernel's arguments": (
        st.RankWait(Register(uint32, 1, "got"), ZERO, ZERO),
    ),
    "the value of a flag is int32, but must be uint32": (st.RankWait(NEW, ZERO, ZERO),),
    "the type of x is float32, but must be bfloat16": (st.CpAsync(TILE, ZERO, X, ZERO, 2),),
    "the lane is float32, but must be int32": (st.Shuffle(NEW, ZERO, "idx", ONE),),
    "the stored value is bfloat16, but must be bfloat16 of width 2 or 4 or 8": (
        st.Stmatrix(TILE, ZERO, HALF),
    ),
    "the size of the result is 12, but must be 4 or 8 or 16": (
        st.Ldmatrix(Register(int32, 3, "r"), TILE, ZERO),
    ),
    "the number of coordinates is 2, but must be 1": (st.TmaLoad(TILE, ZERO, MAP, (ZERO, ZERO), BAR),),
    "the eviction policy is soon": (st.TmaStore(TILE, ZERO, MAP, (ZERO,), "soon"),),
    "the barrier's name is 16, but must be from 0 to 15": (st.Barrier(constant(int32, 16), 128),),
    "the number of threads is 48, but must be from 32 to 128 in steps of 32": (st.Barrier(ZERO, 48),),
    "the type of mbarriers tile is bfloat16, but must be uint64": (
        st.MbarrierInit(st.Mbarrier(TILE, ZERO), 1),
    ),
    "the number of arrivals is 0, but must be from 1 to 1048575": (st.MbarrierInit(BAR, 0),),
    "the number of expected bytes is 1048576": (st.MbarrierArrive(BAR, 2**20),),
    "the parity is bool, but must be int32": (st.MbarrierWait(BAR, TRUE),),
    "the number of pending groups is -1": (st.BulkWait(-1),),
    "the number of registers is 100, but must be from 24 to 256 in steps of 8": (
        st.SetMaxRegisters(100, True),
    ),
    "wgmma cannot multiply bfloat16 by float16": (replace(WGMMA, b_dtype=float16),),
    "n is 12, but must be from 8 to 256 in steps of 8": (replace(WGMMA, n=12),),
    "n is 40, but for integers must be 8, 24 or": (replace(WGMMA, n=40, a_dtype=int8, b_dtype=int8),),
    "the accumulator's type is float32, but must be int32": (replace(WGMMA, a_dtype=int8, b_dtype=int8),),
    "an element of a float32x8 is 11": (replace(WGMMA, first=4),),
    "only 16-bit operands can be": (replace(WGMMA, a_dtype=float32, b_dtype=float32, transpose_b=True),),
    "fragment a is bfloat16, but must be bfloat16 of width 8": (replace(WGMMA, a=HALF),),
    "fragment a is an expression": (replace(WGMMA, a=TOTAL.astype(bfloat16)),),
    "fragment a is transposed": (replace(WGMMA, a=FIXED, transpose_a=True),),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_broken_statement_is_refused(message):
    with pytest.raises(DefinitionError, match=f"In kernel checked: .*{re.escape(message)}"):
        verify(kernel(*FAULTS[message]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "p.max"}, "its name must be an identifier"),
        ({"block": 2048}, "the block's size is 2048, but must be from 1 to 1024"),
        ({"cluster": 17}, "the cluster's size is 17, but must be from 1 to 16"),
        ({"arguments": (X, X)}, "argument x is listed 2 times"),
        ({"arguments": (replace(MAP, box=(8, 8)),)}, "the rank of map's box is 2, but must be 1"),
        (
            {"arguments": (replace(MAP, swizzle=16),)},
            "the swizzle of map is 16, but must be 0 or 32 or 64 or 128",
        ),
        ({"shared_bytes": 1024}, "buffer bars takes bytes 1024 to 1032, .* within the launch's 1024"),
    ],
)
def test_a_broken_launch_is_refused(change, message):
    with pytest.raises(DefinitionError, match=message):
        verify(kernel(launch=replace(LAUNCH, **change)))


def test_the_error_shows_the_statement_and_its_line():
    b = KernelBuilder("located", block=32)
    b.let(THREAD + ONE, "bad")
    with pytest.raises(
        DefinitionError, match=rf"in let bad: int32 = thread \+ 1\n  at {re.escape(__file__)}:\d+"
    ):
        verify(b.finish(1))


def test_a_fault_is_found_under_any_depth_of_nesting():
    body = (st.If(ZERO, ()),)
    for _ in range(3000):
        body = (st.If(TRUE, body),)
    with pytest.raises(DefinitionError, match="the condition is int32"):
        verify(kernel(WGMMA, *body))
