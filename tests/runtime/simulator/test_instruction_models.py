"""Pins the simulator's model of each instruction: the same expectations must hold on the GPU.

The layouts here are written out from the PTX manual, and share no code with the product.
"""

import itertools

import numpy as np
import pytest

from hopsack.ir.dtypes import DTYPES, bfloat16, bool_, float16, float32, int16, int32, uint8, uint64
from hopsack.ir.index import index
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import (
    BLOCK,
    CLUSTER_RANK,
    LANE,
    THREAD,
    SharedAddress,
    as_value,
    call,
    constant,
    pick,
)
from hopsack.ir.launch import TensorMap
from tests.support.assembled import finish_and_run, pointer

ZERO = as_value(0)
each_swizzle = pytest.mark.parametrize("swizzle", [0, 32, 64, 128])


def numbered(*shape, dtype=np.int16):
    return np.arange(1, np.prod(shape) + 1).astype(dtype).reshape(shape)


def swizzled(array, swizzle):
    """The flat image of a dense array: bits 7 to 9 of an address flip bits 4 to 6, as the width allows."""
    raw = np.ascontiguousarray(array).view(np.uint8).ravel()
    address = np.arange(raw.size)
    return raw[address ^ ((address >> 7) % max(swizzle // 16, 1) << 4)].view(array.dtype)


def tensor_map(b, name, array, box, swizzle=0):
    shape, strides = (tuple(map(index, sizes[::-1])) for sizes in (array.shape, array.strides[:-1]))
    return b.argument(
        TensorMap(f"{name}_map", name, DTYPES[array.dtype.name], shape, strides, box[::-1], swizzle)
    )


def coordinates(*origin):
    return tuple(map(as_value, origin[::-1]))


def copy(b, target, source, count, target_offset=0):
    vector = 16 // source.dtype.itemsize
    with b.loop("i", count, start=THREAD * vector, step=b.block * vector) as i:
        b.store(target, i + target_offset, b.load(source, i, vector=vector), vector=vector)


def staged(b, name, image):
    """A shared buffer that holds `image`, ready for any instruction to read."""
    tile = b.shared(f"{name}_tile", DTYPES[image.dtype.name], image.size, alignment=1024)
    copy(b, tile, pointer(b, name, image), image.size)
    b.add(st.Fence("proxy_async"))
    b.barrier()
    return tile


def cluster_sync(b):
    b.add(st.ClusterArrive())
    b.add(st.ClusterWait())


def mbarrier(b, arrivals):
    barrier = st.Mbarrier(b.mbarriers("landed", 1), ZERO)
    with b.when(THREAD.equals(0)):
        b.add(st.MbarrierInit(barrier, arrivals))
        b.add(st.Fence("mbarrier_init"))
    cluster_sync(b) if b.cluster > 1 else b.barrier()
    return barrier


# TMA


def tma_load(device, x, box, origin, swizzle=0, eviction="normal"):
    b, out = KernelBuilder("tma_load", block=32), np.full(np.prod(box), -1, x.dtype)
    tile = b.shared("tile", DTYPES[x.dtype.name], out.size, alignment=1024)
    source, landed = tensor_map(b, "x", x, box, swizzle), mbarrier(b, 1)
    with b.when(THREAD.equals(0)):
        b.add(st.PrefetchTensorMap(source))
        b.add(st.MbarrierArrive(landed, out.nbytes))
        b.add(st.TmaLoad(tile, ZERO, source, coordinates(*origin), landed, eviction=eviction))
    b.add(st.MbarrierWait(landed, ZERO))
    copy(b, pointer(b, "out", out), tile, out.size)
    finish_and_run(b, device, x=x, out=out)
    return out


def tma_store(device, image, out, box, *, columns=None, swizzle=0, eviction="normal"):
    """Covers `out` with copies of one box, through a map of its first `columns`."""
    b = KernelBuilder("tma_store", block=32)
    tile, target = staged(b, "image", image), tensor_map(b, "out", out[:, :columns], box, swizzle)
    with b.when(THREAD.equals(0)):
        for origin in itertools.product(*map(range, (0, 0), out.shape, box)):
            b.add(st.TmaStore(tile, ZERO, target, coordinates(*origin), eviction))
        b.add(st.BulkCommit())
        b.add(st.BulkWait(0))
    finish_and_run(b, device, image=image, out=out)


@each_swizzle
def test_tma_load_swizzles_its_box(device, swizzle):
    x, width = numbered(40, 128), swizzle // 2 or 24
    got = tma_load(device, x, (16, width), (3, 8), swizzle, "first")
    np.testing.assert_array_equal(got, swizzled(x[3:19, 8 : 8 + width], swizzle))


def test_tma_load_fills_with_zeros_on_every_side(device):
    x = numbered(2, 5, 16)[:, :, :13]
    got = tma_load(device, x, (4, 8, 32), (-1, -2, -8))
    np.testing.assert_array_equal(got.reshape(4, 8, 32), np.pad(x, ((1, 1), (2, 1), (8, 11))))


def test_multicast_reaches_the_ranks_in_its_mask(device):
    x, out = numbered(16, 32), np.zeros((4, 8, 32), np.int16)
    b = KernelBuilder("multicast", block=32, cluster=4)
    tile, source = b.shared("tile", int16, 256, alignment=1024), tensor_map(b, "x", x, (4, 32))
    landed = mbarrier(b, 1)
    with b.when(
        THREAD.equals(0)
    ):  # ranks 0 and 2 each load half of one tile for both, and 1 and 3 of another
        b.add(st.MbarrierArrive(landed, 512))
        mask = as_value(0b0101) << (CLUSTER_RANK & 1)
        b.add(
            st.TmaLoad(
                tile, (CLUSTER_RANK >> 1) * 128, source, (ZERO, CLUSTER_RANK * 4), landed, mask, "last"
            )
        )
    b.add(st.MbarrierWait(landed, ZERO))
    copy(b, pointer(b, "out", out), tile, 256, BLOCK * 256)
    cluster_sync(b)
    finish_and_run(b, device, grid=4, x=x, out=out)
    quarters = x.reshape(4, 4, 32)
    np.testing.assert_array_equal(out, quarters[[0, 2, 1, 3, 0, 2, 1, 3]].reshape(4, 8, 32))


@each_swizzle
def test_tma_store_unswizzles_and_clips(device, swizzle):
    width = swizzle // 2 or 24
    box, buffer = numbered(16, width), np.full((32, 128), -7, np.int16)
    inside, expected = np.s_[:27, : 2 * width - 8], buffer.copy()
    expected[inside] = np.tile(box, (2, 2))[inside]
    tma_store(device, swizzled(box, swizzle), buffer[inside], box.shape, swizzle=swizzle, eviction="first")
    np.testing.assert_array_equal(buffer, expected)


def test_tma_store_rounds_rows_up_to_16_bytes(device):
    box, buffer = numbered(8, 32), np.full((8, 32), -7, np.int16)
    tma_store(device, box.ravel(), buffer[:, :16], box.shape, columns=9)
    np.testing.assert_array_equal(buffer[:, :16], box[:, :16])
    assert (buffer[:, 16:] == -7).all()


# wgmma

M, K_BYTES, STEPS = 64, 128, 4


def shared_operand(b, name, matrix, swizzle, transposed):
    """The image of a [rows, k] matrix in shared memory, and its descriptor for each step along k."""
    strip, (rows, k) = swizzle or 16, matrix.shape
    stored = np.ascontiguousarray(matrix.T if transposed else matrix).view(np.uint8)
    image = swizzled(stored.reshape(len(stored), -1, strip).swapaxes(0, 1), swizzle)
    if transposed:
        leading, stride = (k * strip, 8 * strip) if swizzle else (128, k * 16)
        starts = [16 * step * strip for step in range(STEPS)]
    else:
        leading, stride = (16, 8 * strip) if swizzle else (rows * 16, 128)
        starts = [32 * step // strip * rows * strip + 32 * step % strip for step in range(STEPS)]
    fields = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle] << 62 | stride >> 4 << 32 | leading >> 4 << 16
    address = SharedAddress(int32, 1, staged(b, name, image))
    return image, [(((address + start) & 0x3FFFF) >> 4).astype(uint64) | fields for start in starts]


def register_operand(b, name, matrix):
    """A thread holds four words of each step: rows r and r + 8, in the two halves of its 32 bytes."""
    per_word, thread = 4 // matrix.itemsize, np.arange(128)[:, None, None]
    step, word = np.arange(STEPS)[:, None], np.arange(4)
    rows = 16 * (thread // 32) + thread % 32 // 4 + 8 * (word % 2)
    image = np.ascontiguousarray(
        matrix.reshape(M, -1, per_word)[rows, 8 * step + 4 * (word // 2) + thread % 4]
    )
    vector = 4 * per_word
    offsets = (THREAD * STEPS + constant(int32, *range(STEPS))) * vector
    return image, b.load(pointer(b, name, image), offsets, vector=vector)


def multiply(device, x, y, *, swizzle=128, transpose_a=False, transpose_b=False, from_registers=False):
    """`x @ y.T`, in the second half of a register whose first half must stay as it was."""
    a_dtype, b_dtype, n = DTYPES[x.dtype.name], DTYPES[y.dtype.name], len(y)
    dtype = float32 if a_dtype.is_float else int32
    b = KernelBuilder("wgmma", block=128)
    y_image, b_steps = shared_operand(b, "y", y, swizzle, transpose_b)
    total = b.declare("total", dtype, n, initial=5)
    if from_registers:
        x_image, fragments = register_operand(b, "x", x)
        size = fragments.width // STEPS
        a_steps = [pick(fragments, range(step * size, (step + 1) * size)) for step in range(STEPS)]
        b.add(st.WgmmaFence((total, fragments)))
    else:
        x_image, a_steps = shared_operand(b, "x", x, swizzle, transpose_a)
        b.add(st.WgmmaFence((total,)))
    for step, operands in enumerate(zip(a_steps, b_steps, strict=True)):
        accumulate = constant(bool_, step > 0)
        b.add(st.Wgmma(total, n // 2, n, *operands, a_dtype, b_dtype, accumulate, transpose_a, transpose_b))
    b.add(st.WgmmaCommit())
    b.add(st.WgmmaWait(0, (total,)))
    out = np.zeros((128, n), dtype.numpy)
    b.store(pointer(b, "out", out), THREAD * n + constant(int32, *range(0, n, 4)), total, vector=4)
    finish_and_run(b, device, x=x_image, y=y_image, out=out)
    assert (out[:, : n // 2] == 5).all()
    # [warp][lane / 4][lane % 4][j][a][b] holds row 16 warp + 8 a + lane / 4, column 8 j + 2 (lane % 4) + b.
    return out[:, n // 2 :].reshape(4, 8, 4, n // 8, 2, 2).transpose(0, 4, 1, 3, 2, 5).reshape(M, n)


def check_product(device, a_dtype, b_dtype, n, **options):
    rng, k = np.random.default_rng(0), K_BYTES // a_dtype.itemsize

    def random(rows, dtype):
        low, high = {"float": (-3, 4), "int": (-128, 128), "uint": (0, 256)}[dtype.kind]
        return rng.integers(low, high, (rows, k)).astype(np.float32).astype(dtype.numpy)

    x, y = random(M, a_dtype), random(n, b_dtype)
    np.testing.assert_array_equal(multiply(device, x, y, **options), x.astype(float) @ y.astype(float).T)


@each_swizzle
@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_wgmma_reads_each_layout(device, swizzle, transposed):
    flags = {"transpose_a": "a" in transposed, "transpose_b": "b" in transposed}
    check_product(device, bfloat16, bfloat16, 128 if "b" in transposed else 24, swizzle=swizzle, **flags)


@pytest.mark.parametrize("from_registers", [False, True], ids=["shared", "registers"])
@pytest.mark.parametrize(
    ("a", "b", "swizzle"),
    [
        ("float16", "float16", 128),
        ("bfloat16", "bfloat16", 0),
        ("float32", "float32", 64),
        ("float8_e4m3fn", "float8_e4m3fn", 128),
        ("float8_e5m2", "float8_e4m3fn", 32),
        ("int8", "int8", 128),
        ("uint8", "int8", 0),
    ],
)
def test_wgmma_multiplies_each_type(device, a, b, swizzle, from_registers):
    check_product(device, DTYPES[a], DTYPES[b], 16, swizzle=swizzle, from_registers=from_registers)


def test_wgmma_transposes_b_beside_a_from_registers(device):
    check_product(device, float16, float16, 64, from_registers=True, transpose_b=True)


@pytest.mark.parametrize("from_registers", [False, True], ids=["shared", "registers"])
def test_wgmma_truncates_float32_to_tf32(device, from_registers):
    x = np.random.default_rng(0).uniform(1, 2, (M, 32)).astype(np.float32)
    got = multiply(device, x, np.eye(32, dtype=np.float32), from_registers=from_registers)
    np.testing.assert_array_equal(got, (x.view(np.uint32) & 0xFFFFE000).view(np.float32))


# Moves within a warp


def fragments_of(matrices, transpose):
    """Lane l holds elements 2l and 2l + 1 of each 8x8 matrix."""
    matrices = matrices.swapaxes(1, 2) if transpose else matrices
    return np.ascontiguousarray(matrices.reshape(-1, 32, 2).swapaxes(0, 1))


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_stmatrix_and_ldmatrix_take_a_row_from_each_lane(device, count, transpose):
    matrices, rows = numbered(count, 8, 8), 8 * count
    held = fragments_of(matrices, transpose)
    image, again = np.zeros((rows, 8), np.int16), np.zeros_like(held)
    b = KernelBuilder("matrices", block=32)
    tile, width = b.shared("tile", int16, image.size), 2 * count
    offset = call("where", rows > LANE, (LANE ^ (rows - 1)) * 8, 0)
    b.add(st.Stmatrix(tile, offset, b.load(pointer(b, "held", held), LANE * width, vector=width), transpose))
    b.add(st.WarpBarrier())
    copy(b, pointer(b, "image", image), tile, image.size)
    loaded = b.register("loaded", int16, width)
    b.add(st.Ldmatrix(loaded, tile, offset, transpose))
    b.store(pointer(b, "again", again), LANE * width, loaded, vector=width)
    finish_and_run(b, device, held=held, image=image, again=again)
    np.testing.assert_array_equal(image[::-1], matrices.reshape(rows, 8))
    np.testing.assert_array_equal(again, held)


def test_ldmatrix_moves_bytes_of_any_type(device):
    x, out = numbered(16, 16, dtype=np.uint8), np.zeros((32, 8), np.uint8)
    b = KernelBuilder("bytes", block=32)
    loaded = b.register("loaded", uint8, 8)
    b.add(st.Ldmatrix(loaded, staged(b, "x", x), (LANE & 15) * 16))
    b.store(pointer(b, "out", out), LANE * 8, loaded, vector=8)
    finish_and_run(b, device, x=x, out=out)
    np.testing.assert_array_equal(out, x.reshape(2, 32, 4).swapaxes(0, 1).reshape(32, 8))


@pytest.mark.parametrize("name", ["bool", "int8", "bfloat16", "float32", "int64", "float64"])
def test_shuffles_move_values_of_any_type(device, name):
    x = np.random.default_rng(0).integers(-2, 3, (2, 32, 3)).astype(np.float32).astype(DTYPES[name].numpy)
    flipped, chosen = np.zeros_like(x), np.zeros_like(x)
    b = KernelBuilder("shuffles", block=64)
    offset = b.let(THREAD * 3 + constant(int32, 0, 1, 2))
    value = b.load(pointer(b, "x", x), offset)
    b.store(pointer(b, "flipped", flipped), offset, b.shuffle(value, "bfly", 21))
    b.store(pointer(b, "chosen", chosen), offset, b.shuffle(value, "idx", LANE * 7 % 32))
    finish_and_run(b, device, x=x, flipped=flipped, chosen=chosen)
    assert flipped.tobytes() == x[:, np.arange(32) ^ 21].tobytes()
    assert chosen.tobytes() == x[:, np.arange(32) * 7 % 32].tobytes()


# Other copies


@pytest.mark.parametrize("vector", [2, 4, 8])
def test_cp_async_zero_fills_past_what_is_valid(device, vector):
    x, old = numbered(64, vector), np.full((64, vector), -7, np.int16)
    out = np.zeros_like(x)
    b = KernelBuilder("cp_async", block=32)
    tile, landed = staged(b, "old", old), mbarrier(b, 32)
    row = b.let(THREAD + constant(int32, 0, 32))
    b.add(
        st.CpAsync(tile, row * vector, pointer(b, "x", x), row * vector, vector, row % (vector + 1), row < 50)
    )
    b.add(st.CpAsyncArrive(landed))
    b.add(st.MbarrierWait(landed, ZERO))
    copy(b, pointer(b, "out", out), tile, x.size)
    finish_and_run(b, device, x=x, old=old, out=out)
    expected = np.where(np.arange(vector) < np.arange(64)[:, None] % (vector + 1), x, 0)
    expected[50:] = -7
    np.testing.assert_array_equal(out, expected)


def test_blocks_read_and_write_their_peers_memory(device):
    out = np.zeros((2, 4, 32, 3), np.int32)
    b = KernelBuilder("peers", block=32, cluster=4)
    own, inbox = b.shared("own", int32, 32), b.shared("inbox", int32, 32)
    b.store(own, THREAD, BLOCK * 100 + THREAD)
    delivered, following = mbarrier(b, 32), b.let((CLUSTER_RANK + 1) % 4)
    b.store(inbox, THREAD, BLOCK * 100 - THREAD, rank=following)
    b.add(st.MbarrierArrive(delivered, rank=following, cluster_scope=True))
    read = b.load(own, THREAD ^ constant(int32, 1, 2), rank=(THREAD + constant(int32, 0, 1)) % 4)
    b.add(st.MbarrierWait(delivered, ZERO, cluster_scope=True))
    offset = b.let((BLOCK * 32 + THREAD) * 3)
    b.store(pointer(b, "out", out), offset + constant(int32, 0, 1), read)
    b.store(pointer(b, "out", out), offset + 2, b.load(inbox, THREAD))
    cluster_sync(b)
    finish_and_run(b, device, grid=8, out=out)
    cluster, rank, thread = np.indices((2, 4, 32))
    expected = [
        thread % 4 * 100 + (thread ^ 1),
        (thread + 1) % 4 * 100 + (thread ^ 2),
        (rank - 1) % 4 * 100 - thread,
    ]
    np.testing.assert_array_equal(out, np.stack(expected, axis=-1) + 400 * cluster[..., None])
