"""PyTorch, CuPy and JAX on a real GPU: streams, graphs, threads and memory."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hopsack as hs

pytestmark = pytest.mark.gpu

SLEEP_CYCLES = 50_000_000
"""Keeps a stream busy for long enough that work on another would overtake it."""


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


def doubler():
    return hs.jit(lambda x: x * 2)


def two_kernels():
    """A program with a temporary between its kernels."""
    f = hs.Fusion()
    f.output((f.input("x", ("N",), hs.float32) * 2).named("between") + 1)

    def schedule(s):
        for stage in (s["between"].compute_root(), s.outputs[0]):
            outer, inner = stage.split(stage.axes[0], 128)
            stage.bind(outer, "block").bind(inner, "thread")

    return hs.compile(f, schedule=schedule)


def small_integers(torch, *shape):
    return torch.randint(-2, 3, shape, device="cuda").bfloat16()


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def test_warm_calls_follow_their_tensors(torch):
    program = hs.jit(lambda x, w, scale: hs.matmul(x, w.T, dtype=hs.float32) * scale)
    calls = [(small_integers(torch, 200, 64), small_integers(torch, 136, 64), float(i)) for i in range(4)]
    results = [program(*call) for call in calls]
    for (x, w, scale), result in zip(calls, results, strict=True):
        assert torch.equal(result, (x.double() @ w.double().T * scale).float())


def test_calls_that_follow_a_guarded_one_get_their_own_results(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    from hopsack.runtime.gpu.shortcuts import GUARD_AFTER

    program, buffer = doubler(), torch.arange(4096.0, device="cuda")
    square = buffer[:1024].view(32, 32)
    for other in (square.T, buffer[1:1025].view(32, 32), square[:31], square.double(), square + 1):
        for x in (*[square] * (GUARD_AFTER + 1), other):
            assert torch.equal(program(x), x * 2)
    with pytest.raises(hs.LaunchError, match="x is negated lazily"):
        program(square._neg_view())
    with pytest.raises(hs.LaunchError, match="is made under"):
        make_fx(lambda: program(square))()


def test_alignment_is_part_of_the_signature(torch):
    program, buffer = doubler(), torch.arange(1025.0, device="cuda")
    for x in (buffer[0:1024], buffer[1:1025], buffer[0:1024], buffer[:0]):
        assert torch.equal(program(x), x * 2)


@pytest.mark.parametrize("explicit", [False, True])
def test_work_goes_on_a_side_stream(torch, explicit):
    program, side = two_kernels(), torch.cuda.Stream()
    x = torch.zeros(4096, device="cuda")
    program(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLEEP_CYCLES)
        x.fill_(3)
        result = None if explicit else program(x)
    result = program(x, stream=side) if explicit else result
    side.synchronize()
    assert torch.equal(result, torch.full_like(x, 7))


def test_two_streams_share_no_scratch(torch):
    program, streams = two_kernels(), [torch.cuda.Stream(), torch.cuda.Stream()]
    inputs = [torch.full((2**22,), float(i), device="cuda") for i in range(2)]
    torch.cuda.synchronize()
    results = []
    for turn in range(40):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(program(inputs[turn % 2]))
    torch.cuda.synchronize()
    assert all(torch.equal(result, inputs[turn % 2] * 2 + 1) for turn, result in enumerate(results))


@pytest.mark.parametrize("warm", [False, True])
def test_a_captured_call_replays_after_a_larger_eager_one(torch, warm):
    program, graph = two_kernels(), torch.cuda.CUDAGraph()
    x = torch.zeros(1000, device="cuda")
    if warm:
        program(x)
    with torch.cuda.graph(graph):
        result = program(x)
    program(torch.ones(2**20, device="cuda"))
    x.fill_(5)
    graph.replay()
    assert torch.equal(result, x * 2 + 1)


def test_a_captured_split_k_matmul_replays_after_a_larger_eager_one(torch):
    program = hs.jit(lambda x, w: hs.matmul(x, w.T, dtype=hs.float32), schedule=hs.MatmulParams(split_k=4))
    x, w, graph = small_integers(torch, 128, 2048), small_integers(torch, 128, 2048), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = program(x, w)
    program(small_integers(torch, 512, 4096), small_integers(torch, 512, 4096))
    x.copy_(small_integers(torch, 128, 2048))
    graph.replay()
    assert torch.equal(result, (x.double() @ w.double().T).float())


@pytest.mark.parametrize("warm", [False, True])
def test_new_threads_each_get_their_own_result(torch, warm):
    program = two_kernels()
    inputs = [torch.full((4096,), float(i), device="cuda") for i in range(64)]
    if warm:
        program(inputs[0])
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(program, inputs))
    assert all(torch.equal(result, x * 2 + 1) for x, result in zip(inputs, results, strict=True))


def test_running_out_of_memory_is_clear_and_leaks_nothing(torch):
    program, x = doubler(), torch.ones(1, device="cuda")
    gc.collect()
    before = torch.cuda.memory_allocated()
    with pytest.raises(hs.LaunchError, match=r"(?s)Could not allocate 274,877,906,944 bytes.*out of memory"):
        program(x.expand(2**18, 2**18))
    assert torch.cuda.memory_allocated() == before
    assert program(x).item() == 2


def test_host_and_device_tensors_do_not_mix(torch):
    with pytest.raises(hs.LaunchError, match="a is on GPU 0 and b is on the host"):
        hs.jit(lambda a, b: a + b)(torch.ones(4, device="cuda"), torch.ones(4))


@pytest.mark.parametrize("wrap", [OnlyDlpack, OnlyInterface])
def test_arrays_of_unknown_libraries_go_in_and_come_out(torch, wrap):
    x = torch.arange(2000.0, device="cuda")[1::2]
    result = two_kernels()(wrap(x))
    assert torch.equal(torch.from_dlpack(result), x * 2 + 1)
    assert torch.equal(torch.as_tensor(OnlyInterface(result), device="cuda"), x * 2 + 1)


def test_cupy_arrays_use_cupys_stream_and_allocator():
    cupy = pytest.importorskip("cupy")
    program, values = two_kernels(), np.arange(5000, dtype=np.float32)
    side, other = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    with side:
        x = cupy.asarray(values)[::-1]
        results = program(x), program(x, stream=other)
    cupy.cuda.Device().synchronize()
    for result in results:
        assert isinstance(result, cupy.ndarray)
        np.testing.assert_array_equal(result.get(), values[::-1] * 2 + 1)


@pytest.mark.parametrize("platform", ["gpu", "cpu"])
def test_jax_arrays_come_back_as_jax_arrays(platform):
    jax = pytest.importorskip("jax")
    try:
        place = jax.devices(platform)[0]
    except RuntimeError:
        pytest.skip(f"JAX has no {platform}")
    values = np.arange(5000, dtype=np.float32)
    x = jax.device_put(values, place)
    result = two_kernels()(x)
    assert result.devices() == {place}
    np.testing.assert_array_equal(result, values * 2 + 1)
    with pytest.raises(hs.LaunchError, match="read-only"):
        doubler()(x, out=result)
    with pytest.raises(hs.LaunchError, match="type int64, which JAX would cut to int32"):
        hs.jit(lambda x: x.astype(hs.int64))(x)
    with pytest.raises(hs.LaunchError, match="x is being traced by JAX"):
        jax.jit(lambda x: doubler()(x))(x)


def test_products_are_exact_from_the_first_call_at_a_size_to_the_guarded_ones(torch):
    from hopsack.runtime.gpu.shortcuts import GUARD_AFTER

    program = hs.jit(lambda x, w: hs.matmul(x @ w, w).astype(hs.float32))
    for rows in 200, 199, 200, 1:
        operands = [
            [torch.randint(-1, 2, (n, 64), device="cuda").half() for n in (rows, 64)]
            for _ in range(2 * GUARD_AFTER)
        ]
        for x, w in operands:
            assert torch.equal(program(x, w), x.float() @ w.float() @ w.float())


@pytest.mark.parametrize("tracer", ["make_fx", "make_fx before dispatch", "jit.trace", "fake", "functional"])
def test_a_call_that_is_as_warm_as_can_be_is_refused_under_a_tracer(torch, tracer):
    from hopsack.runtime.gpu.shortcuts import GUARD_AFTER
    from tests.support.modes import TRACERS

    program, x = doubler(), torch.ones(40, device="cuda")
    for _ in range(GUARD_AFTER + 1):
        assert torch.equal(program(x), x * 2)
    with pytest.raises(hs.LaunchError, match="is made under"):
        TRACERS[tracer](lambda _: program(x), x)
    with pytest.raises(hs.LaunchError, match="no memory of its own"):
        torch.func.functionalize(lambda: program(x))()


def test_warm_calls_take_new_arrays_and_scalars_and_give_several_outputs(torch):
    program = hs.jit(lambda a, b, scale: ((a @ b) @ b, a * scale))
    for scale in (1.0, 2.0, 3.0, 4.0, 5.0, 6.0):
        a, b = torch.randint(-1, 2, (2, 128, 128), device="cuda").bfloat16()
        b = a if scale > 3 else b
        product, scaled = program(a, b, scale)
        assert torch.equal(product, (a.double() @ b.double() @ b.double()).bfloat16())
        assert torch.equal(scaled.float(), a.float() * scale)
