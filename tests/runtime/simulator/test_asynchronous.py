"""TMA, cp.async and wgmma: the fences and waits that they need, and what the hardware refuses."""

from dataclasses import replace

import numpy as np
import pytest

from hopsack.ir.dtypes import bool_, float16, float32, int8, int32, uint64
from hopsack.ir.index import index
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import THREAD, SharedAddress, as_value, constant, pick
from hopsack.ir.launch import TensorMap
from tests.support.simulated import ints, mbarriers, passes, pointer, reported

ZERO = as_value(0)
LEADER = THREAD.equals(0)
X = TensorMap("x_map", "x", int32, (index(8), index(4)), (index(32),), (8, 4))
Y = replace(X, name="y_map", array="y")


def tma_load(b, tile, full, tensor_map=X, offset=0, corner=(0, 0), multicast=None):
    with b.when(LEADER):
        b.add(st.MbarrierArrive(full, 128))
        b.add(
            st.TmaLoad(
                tile, as_value(offset), b.argument(tensor_map), tuple(map(as_value, corner)), full, multicast
            )
        )


def tma_store(b, tile, tensor_map=Y, corner=(0, 0)):
    with b.when(LEADER):
        b.add(st.TmaStore(tile, ZERO, b.argument(tensor_map), tuple(map(as_value, corner))))
        b.add(st.BulkCommit())
        b.add(st.BulkWait(0))


def with_tile():
    b = KernelBuilder("asynchronous", block=32)
    return b, b.shared("tile", int32, 64)


def loader(**options):
    b, tile = with_tile()
    (full,) = mbarriers(b, full=1)
    tma_load(b, tile, full, **options)
    return b, tile, full


def take(b, steps, tile=None):
    for step in steps:
        if step == "read":
            b.load(tile, THREAD ^ 1)
        else:
            b.add(st.Fence("proxy_async") if step == "fence" else st.WarpBarrier())


def refiller(*steps):
    b, tile, full = loader(corner=(-4, 1))
    for step in range(2):
        b.add(st.MbarrierWait(full, as_value(step)))
        b.store(pointer(b, "y"), THREAD + 32 * step, b.load(tile, THREAD))
        if step == 0:
            take(b, steps, tile)
            tma_load(b, tile, full)
    return b


def test_a_load_fills_what_lies_outside_with_zeros():
    x, y = np.arange(32, dtype=np.int32).reshape(4, 8), ints(2, 4, 8)
    passes(refiller("fence", "barrier"), x=x, y=y)
    np.testing.assert_array_equal(y, [np.pad(x[1:, :4], ((0, 1), (4, 0))), x])


@pytest.mark.parametrize("steps", [("barrier",), ("barrier", "fence"), ("fence", "read", "barrier")])
def test_each_reader_needs_a_fence_of_its_own_before_tma_overwrites_what_it_read(steps):
    message = r"Missing proxy fence: shared tile\[\d+\] is written in the async proxy.*the read by Load tile"
    reported(refiller(*steps), message, x=ints(4, 8), y=ints(2, 4, 8))


def test_a_later_read_that_is_fenced_does_not_hide_one_that_is_not():
    b, tile, full = loader()
    b.add(st.MbarrierWait(full, ZERO))
    b.load(tile, THREAD)
    b.barrier()
    with b.when(LEADER):
        b.load(tile, constant(int32, *range(32)))
        take(b, ["fence"])
    tma_load(b, tile, full)
    reported(b, r"Missing proxy fence: shared tile\[1\].*thread 1 of", x=ints(4, 8))


def test_tma_overwrites_what_threads_wrote_only_after_a_fence():
    def overwriter(*steps):
        b, tile = with_tile()
        (full,) = mbarriers(b, full=1)
        b.store(tile, THREAD, THREAD)
        take(b, steps)
        tma_load(b, tile, full)
        b.add(st.MbarrierWait(full, ZERO))
        return b

    passes(overwriter("fence", "barrier"), x=ints(4, 8))
    reported(overwriter("barrier"), "is written in the async proxy.*the write by Store tile", x=ints(4, 8))


def test_no_fence_lets_tma_load_what_the_same_kernel_stored_in_global_memory():
    b, tile = with_tile()
    (full,) = mbarriers(b, full=1)
    b.store(pointer(b, "x"), THREAD, THREAD)
    take(b, ["fence", "barrier"])
    tma_load(b, tile, full)
    reported(b, "no proxy_async fence on global memory follows the write by Store x", x=ints(4, 8))


def test_a_store_in_place_must_not_overtake_the_loads_of_threads():
    def in_place(*steps):
        b, tile = with_tile()
        b.store(tile, THREAD, THREAD)
        take(b, steps, pointer(b, "y"))
        tma_store(b, tile)
        return b

    passes(in_place("read", "fence", "barrier"), y=ints(4, 8))
    reported(in_place("fence", "read", "barrier"), "Missing proxy fence: y at.*read by Load y", y=ints(4, 8))


def test_a_load_must_be_waited_for_before_it_is_read_and_before_exit():
    b, tile, _ = loader()
    reported(b, "Transfer outstanding at exit: block 0 never waits for TmaLoad tile", x=ints(4, 8))
    b.barrier()
    b.load(tile, THREAD)
    reported(
        b, r"Race on shared tile\[0\]: this read by thread 0, and the write by TmaLoad tile", x=ints(4, 8)
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"strides": (index(24),)}, "a stride is 24 bytes"),
        ({"strides": (index(-32),)}, "a stride is -32 bytes"),
        ({"offset": index(4)}, "its address is 4 bytes past a multiple of 16"),
        ({"shape": (index(8), index(2**32 + 1))}, "each size must be 1 to 2\\*\\*32"),
        ({"box": (8, 257)}, "each size must be 1 to 256"),
        ({"box": (6, 4)}, "a row of its box has 24 bytes, not a multiple of 16"),
        ({"box": (16, 4), "swizzle": 32}, "64 bytes, more than its swizzle of 32"),
        ({"swizzle": 48}, "its swizzle is 48"),
        ({"shape": (index(1),) * 6}, "it has 6 axes"),
    ],
)
def test_tensor_maps_that_the_driver_would_refuse(fields, message):
    b, _, _ = loader(tensor_map=replace(X, **fields))
    reported(b, f"The driver would refuse tensor map x_map of x: .*{message}", x=ints(4, 8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offset": 16}, r"Misaligned box in shared tile\[16\]"),
        ({"offset": 64}, r"Out-of-bounds access to shared tile\[95\]"),
        ({"corner": (1, 0)}, r"Misaligned box of x_map at \[1, 0\]"),
        ({"multicast": as_value(3)}, "multicast mask is 0b11"),
        ({"tensor_map": replace(X, strides=(index(48),))}, "Out-of-bounds read of x at offset 43"),
        ({"tensor_map": replace(X, shape=(index(8), index(0)))}, "x_map is used, but has the empty shape"),
        ({"tensor_map": replace(X, swizzle=64)}, "only of rows that fill the 64-byte swizzle"),
    ],
)
def test_bad_loads_are_reported(options, message):
    reported(loader(**options)[0], message, x=ints(4, 8))


def storer(steps, **options):
    b, tile = with_tile()
    b.store(tile, THREAD, THREAD + 1)
    take(b, steps)
    tma_store(b, tile, **options)
    return b


@pytest.mark.parametrize("steps", [("fence", "barrier"), ("barrier", "fence")])
def test_the_proxy_fence_may_stand_on_either_side_of_the_barrier(steps):
    y = ints(4, 8)
    passes(storer(steps), y=y)
    np.testing.assert_array_equal(y.ravel(), np.arange(32) + 1)
    reported(storer(["barrier"]), r"Missing proxy fence: shared tile\[0\]", y=y)
    reported(storer(["fence"]), r"Race on shared tile\[1\]", y=y)


def test_a_store_rounds_each_row_up_to_16_bytes():
    b, y = storer(["fence", "barrier"], tensor_map=replace(Y, shape=(index(5), index(4)))), ints(4, 8)
    passes(b, y=y)
    np.testing.assert_array_equal(y.ravel(), np.arange(32) + 1)
    reported(b, "Out-of-bounds write of y.*rounds each row up to 16 bytes: 5 elements to 8", y=y[:, :5])


def test_a_store_takes_no_negative_coordinates_and_is_never_seen_to_end():
    reported(storer(["fence", "barrier"], corner=(0, -1)), "coordinates cannot be negative", y=ints(4, 8))
    b = storer(["fence", "barrier"])
    b.barrier()
    b.load(pointer(b, "y"), THREAD)
    reported(b, "Race on y at offset 0.*the write by TmaStore tile", y=ints(4, 8))


def copier(*, wait=True, fence=True, valid=THREAD % 5):
    b, tile = with_tile()
    (full,) = mbarriers(b, full=32)
    b.add(st.CpAsync(tile, THREAD * 4, pointer(b, "x"), THREAD * 4, 4, valid, THREAD < 8))
    b.add(st.CpAsyncArrive(full))
    if wait:
        b.add(st.MbarrierWait(full, ZERO))
    if fence:
        b.add(st.Fence("proxy_async"))
    tma_store(b, tile)
    return b


def test_cp_async_needs_its_mbarrier_and_then_a_proxy_fence():
    arrays = {"x": ints(32) + 9, "y": ints(4, 8)}
    passes(copier(), **arrays)
    np.testing.assert_array_equal(arrays["y"].reshape(8, 4), 9 * (np.arange(4) < np.arange(8)[:, None] % 5))
    reported(copier(wait=False), "Race on shared tile.*the write by CpAsync tile", **arrays)
    reported(copier(fence=False), "Missing proxy fence.*write by CpAsync tile", **arrays)
    reported(copier(valid=as_value(5)), "cp.async reads 5 elements of x; it may read 0 to 4", **arrays)


def product(*, between=lambda b, a: None, after=lambda b, a: None, dtype=float16, change=lambda s: s):
    """Multiplies a fragment of twos by 8 columns of threes."""
    b = KernelBuilder("product", block=128)
    depth = 32 // dtype.itemsize
    tile = b.shared("tile", dtype, 8 * depth)
    b.store(tile, THREAD * (depth // 16), constant(dtype, *[3] * (depth // 16)), vector=depth // 16)
    b.add(st.Fence("proxy_async"))
    b.barrier()
    a, total = b.declare("a", dtype, depth // 2, initial=2), b.declare("total", float32, 4)
    descriptor = (SharedAddress(int32, 1, tile) >> 4).astype(uint64) | constant(uint64, 8 << 16)
    b.add(st.WgmmaFence((a, total)))
    between(b, a)
    b.add(change(st.Wgmma(total, 0, 8, a, descriptor, dtype, dtype, constant(bool_, False))))
    b.add(st.WgmmaCommit())
    after(b, a)
    b.add(st.WgmmaWait(0, (total,)))
    b.assign(a, 0)
    b.store(pointer(b, "y", float32), THREAD, pick(total, [3]))
    return b


def test_an_a_fragment_is_owned_from_the_fence_to_the_wait():
    def overwrite(b, a):
        b.assign(a, 1, (2,))

    y = np.zeros(128, np.float32)
    passes(product(), y=y)
    np.testing.assert_array_equal(y, 2 * 3 * 16)
    reported(product(between=overwrite), r"Missing wgmma fence: a\[2\] has been touched", y=y)
    reported(product(after=overwrite), r"A fragment a\[2\] is touched before its wait", y=y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"change": lambda s: replace(s, accumulate=THREAD < 64)}, "Wgmma under divergence"),
        (
            {"change": lambda s: replace(s, b=s.b + 1)},
            "Out-of-bounds read through descriptor.*do not lie within tile",
        ),
        (
            {"change": lambda s: replace(s, b=s.b | 1 << 49)},
            "sets bits outside its address, offsets and swizzle",
        ),
        (
            {"change": lambda s: replace(s, transpose_b=True), "dtype": int8},
            "cannot transpose an operand of type int8",
        ),
    ],
)
def test_bad_wgmmas_are_reported(options, message):
    reported(product(**options), message, y=np.zeros(128, np.float32))
