"""What reaches the driver, and what never does, seen through the fake one."""

import gc
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import hopsack as hs
from hopsack.ir.index import ONE
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import THREAD
from hopsack.ir.launch import Array, Computed, Launch, Pointer, ProgramSpec, Scalar, TensorMap
from hopsack.ir.target import RESIDENT_CLUSTERS, Target
from hopsack.runtime import gpu
from hopsack.runtime.workspace import Workspace
from tests.support import fake_driver
from tests.support.fake_programs import FixedProgram, N, matrix_program, scaling, vector
from tests.support.kernels import run_kernel

X = np.arange(300, dtype=np.float32)
BARE = Launch("bare", (Pointer("y", hs.float32),), ONE, 128)


def program_of(*launches, inputs=()):
    return FixedProgram(ProgramSpec((vector("x"), *inputs), (vector("y"),), launches))


def test_an_h100_has_the_default_target(driver):
    assert gpu.hopper().target == Target()


@pytest.mark.parametrize("view", [X, X[1:], X[::-1], X[5::7], np.broadcast_to(X[3], 9), X[:1]])
@pytest.mark.parametrize("through_temporary", [False, True])
def test_host_arrays_keep_their_strides_and_alignment(driver, view, through_temporary):
    result = scaling(driver, through_temporary)(view, 2.0)
    np.testing.assert_array_equal(result, view * (4 if through_temporary else 2))
    address, stride = driver.launches[0].arguments[:2]
    assert address % 16 == view.ctypes.data % 16
    assert stride == (view.strides[0] // 4 if len(view) > 1 else 0)
    assert not driver.allocations


def test_a_strided_out_keeps_its_gaps(driver):
    buffer = np.full(600, 7, np.float32)
    out = buffer[::-2]
    assert scaling(driver)(X, 3, out=out) is out
    np.testing.assert_array_equal(out, X * 3)
    np.testing.assert_array_equal(buffer[::2], 7)


def test_an_array_that_is_its_own_out_is_one_array_on_the_gpu_too(driver):
    x = X.copy()
    scaling(driver)(x, 2.0, out=x)
    np.testing.assert_array_equal(x, X * 2)
    assert driver.launches[0].arguments[0] == driver.launches[0].arguments[2]


def test_an_empty_grid_launches_nothing(driver):
    assert scaling(driver, through_temporary=True)(X[:0], 2.0).shape == (0,)
    assert not driver.launches


@pytest.mark.parametrize("cluster, dependent", [(1, False), (1, True), (2, False), (16, True)])
def test_the_launch_has_its_shape_and_attributes(driver, cluster, dependent):
    grid = RESIDENT_CLUSTERS * cluster
    program_of(Launch("big", (), grid, 384, cluster, 200_000, dependent))(X)
    resident = 2 * 132 if cluster == 1 else 60
    expected = ("big", (resident * cluster, 1, 1), (384, 1, 1), (cluster, 1, 1), 200_000, 0, dependent)
    assert driver.launches == [fake_driver.Launched(*expected)]


def test_a_kernel_is_loaded_once_for_all_sizes(driver):
    program = scaling(driver)
    for n in (10, 20, 10):
        program(X[:n], 1.0)
    assert (driver.modules, program.choices) == (1, 2)


@pytest.mark.parametrize(
    "dtype, value, expected",
    [
        (hs.bool, True, b"\1"),
        (hs.int8, -3, struct.pack("b", -3)),
        (hs.uint64, 2**64 - 1, b"\xff" * 8),
        (hs.int32, np.int64(7), struct.pack("i", 7)),
        (hs.float32, 1e300, np.float32("inf").tobytes()),
        (hs.float32, 3, struct.pack("f", 3)),
        (hs.float64, -0.0, struct.pack("d", -0.0)),
        (hs.float16, 1.5, np.float16(1.5).tobytes()),
        (hs.bfloat16, ml_dtypes.bfloat16(-2.5), np.array(-2.5, ml_dtypes.bfloat16).tobytes()),
        (hs.float8_e4m3fn, 1e6, np.array(448, ml_dtypes.float8_e4m3fn).tobytes()),
    ],
)
def test_scalars_are_passed_in_their_own_type(driver, dtype, value, expected):
    driver.kernels["bare"] = [f"{dtype.itemsize}s"], None
    scalar = Scalar("s", dtype)
    program_of(replace(BARE, arguments=(scalar,)), inputs=[scalar])(X, value)
    assert driver.launches[0].arguments == [expected]


def test_a_tensor_map_is_encoded_once_and_then_pointed_at_each_array(driver):
    program, addresses = matrix_program(driver), []
    for _ in range(3):
        addresses.append(driver.allocate(1280))
        interface = {"shape": (10, 60), "strides": (128, 2), "typestr": "<f2", "data": (addresses[-1], False)}
        program(type("Foreign", (), {"__cuda_array_interface__": interface})())
    uint16, swizzle_128 = 1, 3
    expected = [fake_driver.Map(a + 32, uint16, (60, 10), (128,), (64, 8), swizzle_128) for a in addresses]
    assert [launch.arguments[0] for launch in driver.launches] == expected
    assert driver.calls.count("cuTensorMapEncodeTiled") == 1


def test_a_map_of_an_empty_array_gets_a_valid_stand_in(driver):
    matrix_program(driver)(np.zeros((0, 64), np.float16))
    assert driver.launches[0].arguments[0].shape == (1, 1)


def test_a_map_of_one_axis_can_be_encoded(driver):
    driver.kernels["bare"] = "M", None
    program_of(replace(BARE, arguments=(TensorMap("m", "x", hs.float32, (N,), (), (32,)),)))(X)
    assert driver.launches[0].arguments[0].shape == (300,)


def test_a_map_that_the_driver_refuses_is_described(driver):
    with pytest.raises(hs.LaunchError, match=r"tensor map of a .* byte strides \[120\].*INVALID_VALUE"):
        matrix_program(driver)(np.zeros((10, 60), np.float16))
    with pytest.raises(hs.LaunchError, match="TMA takes no negative stride"):
        matrix_program(driver)(np.zeros((10, 64), np.float16)[::-1])
    assert not driver.launches


@pytest.mark.parametrize(
    "changes, limits, message",
    [
        ({"grid": N * 2**24}, {}, "kernel bad needs 5,033,164,800 blocks; the most is 2,147,483,647"),
        (
            {"shared_bytes": 240_000},
            {},
            "needs 240,000 bytes of shared memory; a block of this H100 has 232,448",
        ),
        ({"cluster": 32}, {}, "clusters of 32 blocks; the most is 16"),
        ({"block": 512}, {"max_threads": 384}, "512 threads; with 168 registers each, the most is 384"),
        ({"cluster": 16}, {"resident_clusters": 0}, "Not one cluster of the kernel bad fits on this H100"),
        (
            {"arguments": (Computed("n", hs.int32, N * 2**24),)},
            {},
            "n = 5,033,164,800, which is too large for int32",
        ),
    ],
)
def test_a_program_with_a_kernel_that_cannot_run_launches_none(driver, changes, limits, message):
    vars(driver).update(limits)
    out = np.full(300, 7, np.float32)
    with pytest.raises(hs.LaunchError, match=message) as caught:
        program_of(BARE, replace(BARE, name="bad", **changes))(X, out=out)
    assert "in program fixed" in str(caught.value)
    assert caught.value.location.file == __file__
    assert not driver.launches
    np.testing.assert_array_equal(out, 7)


def test_a_gpu_that_is_not_hopper_is_refused_or_passed_over(driver):
    driver.capabilities = [(8, 0)]
    assert gpu.find_hopper() is None
    with pytest.raises(
        hs.LaunchError, match=r"GPU 0 is an NVIDIA A100, of compute capability 8\.0; expected a Hopper"
    ):
        program_of(BARE)(X)


def test_host_arrays_go_to_the_current_hopper_or_else_the_first(driver):
    driver.capabilities = [(8, 0), (9, 0), (9, 0)]
    for current, expected in [(0, 1), (2, 2)]:
        driver.contexts.append(fake_driver.FIRST_CONTEXT + current)
        assert gpu.hopper().ordinal == expected
        scaling(driver)(X, 1.0)
        assert driver.contexts.pop() == fake_driver.FIRST_CONTEXT + current


def test_asking_for_cuda_without_a_gpu_is_refused(driver):
    driver.capabilities = []
    with pytest.raises(hs.LaunchError, match=r'Cannot use a GPU: .*NO_DEVICE.*device="sim"'):
        program_of(BARE)(X)


def test_a_driver_too_old_for_the_cubin_is_named(driver):
    driver.failures["cuModuleLoadData"] = fake_driver.INVALID_IMAGE
    with pytest.raises(hs.LaunchError, match=r"cannot load the kernel bare .* supports CUDA 12\.4"):
        program_of(BARE)(X)


def test_running_out_of_memory_leaks_nothing_and_the_next_call_works(driver):
    program, out = scaling(driver, through_temporary=True), np.full(300, 7, np.float32)
    driver.memory_left = 3000  # enough for the arrays, but not for the temporary
    with pytest.raises(hs.LaunchError, match=r"for 1,280 bytes .* The GPU is out of memory"):
        program(X, 2.0, out=out)
    assert not driver.allocations
    np.testing.assert_array_equal(out, 7)
    np.testing.assert_array_equal(program(X[:10], 2.0), X[:10] * 4)


def test_every_driver_result_is_checked(driver):
    scaling(driver)(X, 1.0)
    for name in sorted(set(driver.calls) - {"cuCtxPopCurrent"}):
        fake_driver._forget_devices()
        driver.failures = {name: fake_driver.ILLEGAL_ADDRESS}
        with pytest.raises(hs.LaunchError, match=f"{name} failed.* with CUDA_ERROR_ILLEGAL_ADDRESS"):
            scaling(driver)(X, 1.0)


def test_threads_that_share_a_launcher_each_get_their_own_result(driver):
    program = scaling(driver)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda factor: program(X[:20], float(factor)), range(64)))
    np.testing.assert_array_equal(results, np.outer(range(64), X[:20]))


def test_temporaries_make_room_after_their_last_use():
    chain = ["x", "t0", "t1", "t2", "t3", "y"]
    pointers = [Pointer(name, hs.float32) for name in chain]
    launches = tuple(replace(BARE, arguments=tuple(pointers[at : at + 2])) for at in range(5))
    padded = Array("t1", hs.float32, (ONE * 2, N), (ONE * 1024, ONE))
    spec = ProgramSpec((), (), launches, (vector("t0"), padded, vector("t2"), vector("t3")))
    workspace = Workspace(spec, [1] * 5)
    sizes = [size.evaluate({"N": 1000}) for size in workspace.sizes]
    assert sizes == [4096, 8192, 4096, 4096]
    assert workspace.place(sizes) == (8192 + 4096, [0, 4096, 0, 4096])


@pytest.mark.parametrize("seed", range(20))
def test_temporaries_that_are_alive_together_lie_apart(seed):
    random, count = np.random.default_rng(seed), 30
    lives = np.sort(random.integers(20, size=(count, 2))).tolist()
    pointers = [Pointer(f"t{n}", hs.float32) for n in range(count)]
    launches = tuple(
        replace(BARE, arguments=tuple(x for x, life in zip(pointers, lives, strict=True) if at in life))
        for at in range(20)
    )
    spec = ProgramSpec((), (), launches, tuple(vector(pointer.name) for pointer in pointers))
    sizes = (256 * random.integers(6, size=count)).tolist()
    total, offsets = Workspace(spec, [1] * 20).place(sizes)
    for at in range(20):
        alive = [n for n, (first, last) in enumerate(lives) if first <= at <= last]
        taken = [byte for n in alive for byte in range(offsets[n], offsets[n] + sizes[n], 256)]
        assert len(taken) == len(set(taken)) and all(0 <= byte < total for byte in taken)
    assert total < sum(sizes)


def test_launches_of_one_cubin_share_it_whatever_their_shared_memory(driver):
    large, small = (program_of(replace(BARE, shared_bytes=size)) for size in (200_000, 1024))
    for program in large, small, large:
        program(X)
    assert driver.modules == 1
    assert [launch.shared_bytes for launch in driver.launches] == [200_000, 1024, 200_000]


def test_each_kernel_gets_its_own_count_of_resident_clusters(driver):
    driver.kernels["bare"] = driver.kernels["paired"] = "i", None
    single = replace(BARE, arguments=(Computed("resident", hs.int32, RESIDENT_CLUSTERS),))
    program_of(single, replace(single, name="paired", grid=ONE * 2, cluster=2))(X)
    assert [launch.arguments for launch in driver.launches] == [[2 * 132], [60]]


def test_a_program_is_laid_out_once_and_forgotten_with_its_spec(driver):
    from hopsack.runtime.gpu.loaded import Loaded

    def count():
        gc.collect()
        return sum(type(x) is Loaded for x in gc.get_objects())

    before, program = count(), scaling(driver, through_temporary=True)
    for n in (10, 20, 30):
        program(X[:n], 1.0)
    assert count() == before + 1
    del program
    assert count() == before


def test_run_kernel_shows_what_the_gpu_wrote_into_the_gaps_of_a_view(driver):
    builder = KernelBuilder("overrun", block=32)
    builder.store(builder.argument(Pointer("y", hs.float32)), THREAD, 1.0)
    driver.kernels["overrun"] = "Q", lambda y: fake_driver.memory_at(y, 32, np.float32).fill(1)
    buffer = np.zeros(64, np.float32)
    run_kernel(builder.finish(1), "cuda", y=buffer[4:14])
    np.testing.assert_array_equal(np.flatnonzero(buffer), range(4, 36))
