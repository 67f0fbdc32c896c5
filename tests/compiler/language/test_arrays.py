"""Arguments, the three kinds of array, maths, atomics, and the launch around them."""

import ml_dtypes
import numpy as np
import pytest

import hopsack as hs
from tests.support.written import launch

X = np.arange(48, dtype=np.float32).reshape(4, 12)


def activation(x, scale):
    return hs.where(x > 1, hs.gelu(x * scale), hs.clip(hs.expm1(-x), 0.5, 2)) + hs.sqrt(abs(x)) // 1


@pytest.mark.parametrize("dtype", [np.float64, ml_dtypes.bfloat16, np.int8])
def test_maths_and_promotion_are_those_of_fusions(device, dtype):
    def each(x, scale, y):
        y[hs.block.rank] = activation(x[hs.block.rank], scale)

    x = np.linspace(-4, 4, 33).astype(dtype)
    wanted = hs.jit(activation, device=device)(x, 0.3)
    launch(each, device, x, 0.3, y := np.zeros_like(wanted), block=33)
    np.testing.assert_array_equal(y, wanted)


def reverse_fours(x, y):
    row, four = divmod(hs.block.rank, x.shape[1] // 4)
    y[row].store(4 * four, x.load((row, 4 * four), 4)[::-1] + hs.sum(x.load((row, 0), 2)))


@pytest.mark.parametrize("view, widest", [(X, "v4.b32"), (X[:, 2:10], "v2.b32"), (X[::-1, ::3], "b32")])
def test_vectors_are_as_wide_as_the_layout_allows(device, view, widest):
    y = np.zeros(view.shape, np.float32)
    launch(reverse_fours, device, view, y, block=view.size // 4)
    wanted = view.reshape(4, -1, 4)[..., ::-1].reshape(view.shape) + view[:, :2].sum(1, keepdims=True)
    np.testing.assert_array_equal(y, wanted)
    ptx = hs.kernel(reverse_fours).lower(view, y, grid=1, block=1).ptx
    assert next(kind for kind in ("v4.b32", "v2.b32", "b32") if f"ld.global.{kind}" in ptx) == widest


def test_shapes_strides_and_scalars(device):
    def query(x, n, y, *, constant):
        y.store(0, [*x.shape, *x.strides, x.ndim, x.size, len(x[0]), x[-1, -2], n + 200, constant])

    launch(query, device, X[::2, ::-3], np.uint8(100), y := np.zeros(10, np.int64), constant=7)
    assert y.tolist() == [2, 4, 24, -3, 2, 8, 4, 29, 44, 7]


def test_a_local_array_takes_run_time_indices(device):
    def count(x, y):
        tally = hs.local((2, 4), hs.int16)
        for j in range(x.shape[1]):
            tally[j % 2, x[hs.block.rank, j]] += 1
        y.store((hs.block.rank, 0), tally.load((0, 0), 4) * 10 + tally[1].load(0, 4))

    x, y = np.random.default_rng(0).integers(-1, 6, (5, 12)), np.zeros((5, 4), np.int16)
    launch(count, device, x, y, block=5)
    np.testing.assert_array_equal(y, ((x[..., None] == np.arange(4)) * np.tile([[10], [1]], (6, 1))).sum(1))


def two_dynamic_arrays(x, y):
    small = hs.shared(len(x) + 1, hs.int8)
    large = hs.shared((2, len(x)), x.dtype)
    for i in range(hs.block.rank, len(x), hs.block.size):
        small[i], large[0, i], large[1, i] = 1, x[i], 2 * x[i]
    total = hs.block.sum(1)  # whose scratch is static
    for i in range(hs.block.rank, len(x), hs.block.size):
        y[i] = large[0, len(x) - 1 - i] + large[1, i] + small[len(x) - 1 - i] + total


def test_shared_memory_is_sized_at_launch_for_one_cubin(device):
    kernel, seen = hs.kernel(two_dynamic_arrays, device=device), set()
    for n, shared_bytes in ((5, 32 + 16 + 80), (4000, 32 + 4016 + 64_000)):
        x, y = np.arange(n, dtype=np.float64), np.zeros(n)
        kernel(x, y, grid=1, block=128)
        np.testing.assert_array_equal(y, x[::-1] + 2 * x + 129)
        lowered = kernel.lower(x, y, grid=n, block=128)
        assert lowered.shared_bytes == shared_bytes
        seen.add(lowered.ptx)
    assert len(seen) == 1
    with pytest.raises(hs.LaunchError, match="needs 340,048 bytes of shared memory; a block has 232,448"):
        kernel(np.zeros(20_000), np.zeros(20_000), grid=1, block=128)


def test_a_size_of_shared_memory_can_be_rounded_up():
    @hs.kernel
    def padded(x):
        hs.shared(-(-len(x) // 8) * 8, hs.float32)[0] = 1

    assert [padded.lower(np.zeros(n), grid=1, block=1).shared_bytes for n in (8, 9)] == [32, 64]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64, np.float32, np.float64])
def test_atomics_on_shared_and_global_memory(device, dtype):
    def update(array, value, seen):
        array.atomic_add(0, value)
        array.atomic_min(1, value)
        array.atomic_max(2, value)
        seen[0] = array.atomic_exchange(3, value)
        seen[1] = array.atomic_compare_and_swap(4, 50, value)

    def both(x, y, seen):
        i, own = hs.block.rank, hs.shared(5, x.dtype)
        if i < 5:
            own[i] = 50
        hs.block.sync()
        update(own, x[i], seen[0, i])
        update(y[1], x[i], seen[1, i])
        hs.block.sync()
        if i < 5:
            y[0, i] = own[i]

    x = np.random.default_rng(0).permutation(np.delete(np.arange(-20, 81), 70)).astype(dtype)
    y, seen = np.full((2, 5), 50, dtype), np.zeros((2, 100, 2), dtype)
    launch(both, device, x, y, seen, block=100)
    for result, (exchanged, compared) in zip(y, seen.swapaxes(1, 2), strict=True):
        assert result[:3].tolist() == [np.append(x, dtype(50)).sum(dtype=dtype), x.min(), x.max()]
        assert sorted([*exchanged, result[3]]) == sorted([*x, 50])
        assert x[compared == 50].tolist() == [result[4]] and (compared == result[4]).sum() == 99


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_atomic_sums_of_narrow_floats(device, dtype):
    def add(y):
        y.atomic_add(hs.block.rank % 3, 0.5)

    launch(add, device, y := np.zeros(3, dtype), grid=2, block=30)
    assert y.tolist() == [10, 10, 10]


def test_inline_ptx_and_its_model(device):
    def bits(x, y):
        if (i := hs.block.rank) % 2:
            y[i, 0] = hs.ptx("popc.b32 $0, $1;", x[i], dtype=hs.int32, model=np.bitwise_count)
            text = """{ .reg .b32 t;  // "quoted"
                add.s32 t, $2, $3; mov.b32 $0, t; setp.gt.s32 $1, t, 9; }"""
            y[i, 1], y[i, 2] = hs.ptx(
                text, x[i], 5, dtype=(hs.int32, hs.bool), model=lambda a, b: (a + b, a + b > 9)
            )

    x, y = np.arange(8, dtype=np.int32), np.zeros((8, 3), np.int32)
    launch(bits, device, x, y, block=8)
    assert y[1::2].tolist() == [[1, 6, 0], [2, 8, 0], [2, 10, 1], [3, 12, 1]] and not y[::2].any()


def test_a_model_keeps_the_constants_of_its_own_iteration(device):
    def shifts(y):
        for n in hs.unroll(3):

            def shift(x):
                return x << n  # noqa: B023

            y[n] = hs.ptx(f"shl.b32 $0, $1, {n};", y[n], dtype=hs.int32, model=shift)

    launch(shifts, device, y := np.ones(3, np.int32))
    assert y.tolist() == [1, 2, 4]


def test_indices_are_64_bits_only_for_large_arrays():
    def last(x, y):
        hs.ptx("// marker $0", len(x))

    for size, register in ((2**20, "%r"), (2**31 + 1, "%rd")):
        ptx = hs.kernel(last).lower(hs.Spec((size,), hs.int8), X, grid=1, block=1).ptx
        assert ptx.partition("// marker ")[2].split()[0].rstrip("0123456789") == register


def double(x, out):
    out[hs.grid.rank] = 2 * x[hs.grid.rank]


def test_a_parameter_may_be_called_out_and_a_grid_may_be_empty(device):
    kernel, y = hs.kernel(double, device=device), np.zeros(24, np.float32)
    kernel(X[0], out=y[::2], grid=0, block=4)
    assert not y.any()
    assert kernel(X[0], out=y[::2], grid=np.int64(3), block=4) is None
    np.testing.assert_array_equal(y.reshape(12, 2).T, [2 * X[0], 0 * X[0]])


def test_a_written_tensor_gets_a_new_version_also_on_the_warm_path(device):
    torch = pytest.importorskip("torch")
    x, y = (torch.ones(8, device="cuda" if device == "cuda" else "cpu") for _ in range(2))
    kernel = hs.kernel(double, device=device)
    for version in (1, 2, 3):
        kernel(x, y, grid=1, block=8)
        assert (x._version, y._version, y.sum().item()) == (0, version, 16)


def count_threads(y):
    total = hs.grid.sum(1)
    if hs.grid.rank == 0:
        y[0] += total


@pytest.mark.gpu
def test_a_grid_sync_can_be_captured_and_replayed():
    torch = pytest.importorskip("torch")
    kernel, y, graph = hs.kernel(count_threads), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    kernel(y, grid=100, block=64)
    with torch.cuda.graph(graph):
        kernel(y, grid=100, block=64)
    graph.replay()
    graph.replay()
    assert y.item() == 3 * 6400


def test_the_driver_sees_a_cleared_counter_and_a_cooperative_launch(driver):
    hs.kernel(count_threads)(np.zeros(1), grid=7, block=33)
    (launched,) = driver.launches
    assert (launched.grid[0], launched.block[0], launched.cooperative) == (7, 33, True)
    assert driver.calls.index("cuMemsetD32Async") < driver.calls.index("cuLaunchKernelEx")


def test_the_disk_cache_is_keyed_on_the_code(monkeypatch):
    def with_constant(number):
        def fill(y):
            y[0] = number

        return hs.kernel(fill).lower(X[0], grid=1, block=1)

    assert with_constant(41.5).registers
    monkeypatch.setattr("hopsack.compiler.unit.assemble", lambda ptx: pytest.fail("assembled"))
    assert with_constant(41.5).registers
    assert with_constant(42.5).ptx != with_constant(41.5).ptx


def test_the_simulator_finds_races_between_arrays_that_overlap():
    @hs.kernel(device="sim")
    def copy(x, y):
        y[hs.block.rank] = x[hs.block.rank]

    words = np.arange(16, dtype=np.int32)
    copy(words[::2], words[1::2], grid=1, block=8)
    copy(words[:8], words.view(np.int16)[::2], grid=1, block=8)  # each thread keeps to its own word
    assert words[:8].tolist() == [0, 0, 2, 2, 4, 4, 6, 6]
    with pytest.raises(hs.SimulationError, match="Race on x at offset 1, which is also y at offset 0"):
        copy(words[:8], words[1:], grid=1, block=8)
    with pytest.raises(hs.SimulationError, match="Race on x at offset 0, which is also y at offset 1"):
        copy(words[:8], words.view(np.int16), grid=1, block=8)
