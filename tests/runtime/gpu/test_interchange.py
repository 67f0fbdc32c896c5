"""Arrays that are on a GPU already, and their streams, seen through the fake driver."""

import gc
import struct
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import hopsack as hs
from hopsack.ir.arrays import dlpack
from hopsack.ir.arrays.views import view_of
from hopsack.ir.dtypes import DTYPES
from hopsack.runtime import dispatch, gpu
from tests.support.fake_driver import FIRST_CONTEXT, ILLEGAL_ADDRESS, memory_at
from tests.support.fake_programs import FixedProgram, matrix_program, scaling

X = np.arange(40, dtype=np.float32)


def on_gpu(driver, values=X):
    array = memory_at(driver.allocate(values.nbytes), values.size, values.dtype)
    array[:] = values
    return array


class Interface:
    def __init__(self, array, read_only=False, **more):
        self.__cuda_array_interface__ = {
            **array.__array_interface__,
            "data": (array.ctypes.data, read_only),
            **more,
        }


class Producer:
    """Exports a NumPy array by DLPack, with its address split in two, as if it were on a GPU."""

    def __init__(self, array, ordinal=0):
        self.array, self.ordinal, self.streams = array, ordinal, []

    def __dlpack_device__(self):
        return dlpack.CUDA, self.ordinal

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        capsule = self.array.__dlpack__(max_version=max_version)
        tensor, _ = dlpack.open_capsule(capsule)
        tensor.data, tensor.byte_offset = tensor.data - 64, 64
        return capsule


def stream(handle):
    return SimpleNamespace(__cuda_stream__=lambda: (0, handle))


def contents(array):
    return memory_at(view_of(array).address, array.shape[0], np.float32)


def test_the_interface_is_read_in_bytes_and_nothing_is_copied(driver):
    x = on_gpu(driver)[::-2]
    result = scaling(driver)(Interface(x, stream=7), 2.0)
    np.testing.assert_array_equal(contents(result), x * 2)
    assert driver.launches[0].arguments[:2] == [x.ctypes.data, -2]
    assert driver.log == [("launch", 7)]
    assert result.__cuda_array_interface__["stream"] == 7


def test_a_named_stream_is_ordered_both_ways(driver):
    scaling(driver)(Interface(on_gpu(driver), stream=7), 2.0, stream=stream(9))
    assert driver.log == [(9, "waits for", 7), ("launch", 9), (7, "waits for", 9)]


@pytest.mark.parametrize(
    "given, told, then", [(None, 1, [("synchronize", 0)]), (stream(9), 9, []), (9, 9, [])]
)
def test_a_dlpack_producer_is_told_the_stream_that_will_be_used(driver, given, told, then):
    x = Producer(on_gpu(driver)[1::3])
    result = scaling(driver)(x, 2.0, stream=given)
    np.testing.assert_array_equal(contents(result), x.array * 2)
    assert x.streams == [told]
    assert driver.log == [("launch", 0 if given is None else 9), *then]


def test_a_capture_sees_no_sync_and_no_plain_allocation(driver):
    x, out = Producer(on_gpu(driver)), Interface(on_gpu(driver), stream=7)
    program = scaling(driver, through_temporary=True)
    driver.capturing.add(9)
    with pytest.raises(hs.LaunchError, match=r"being captured.*Pass every output in out="):
        program(x, 2.0, stream=stream(9))
    program(x, 2.0, out=out, stream=stream(9))
    assert x.streams == [dlpack.NO_SYNC] * 2
    assert driver.log == [("launch", 9)] * 2
    assert len(driver.allocations) == 2


def test_a_new_output_can_be_passed_on_and_is_freed_with_its_last_user(driver):
    program = scaling(driver)
    result = program(Interface(on_gpu(driver), stream=7), 2.0)
    np.testing.assert_array_equal(contents(program(result, 2.0)), X * 4)
    capsule = result.__dlpack__(stream=9)
    assert driver.log[-1] == (9, "waits for", 7)
    tensor, _ = dlpack.open_capsule(capsule)
    assert (tensor.device_type, tensor.code, tensor.bits, tensor.shape[0]) == (dlpack.CUDA, 2, 32, 40)
    del result
    gc.collect()
    assert len(driver.allocations) == 2
    del capsule
    assert len(driver.allocations) == 1


def test_an_array_api_library_gets_its_own_kind_back(driver):
    x = Producer(on_gpu(driver))
    x.__array_namespace__ = lambda: SimpleNamespace(from_dlpack=lambda array: ("adopted", array.shape))
    assert scaling(driver)(x, 2.0) == ("adopted", (40,))


def test_bad_device_arrays_are_refused(driver):
    driver.capabilities = [(9, 0)] * 2
    program, x = scaling(driver), on_gpu(driver)
    frozen = on_gpu(driver)
    frozen.flags.writeable = False
    for array, options, message in [
        (
            Interface(x),
            {"out": X.copy()},
            "x is on GPU 0 and out is on the host; expected all arrays on one device",
        ),
        (Producer(x), {"out": Producer(on_gpu(driver), 1)}, "x is on GPU 0 and out is on GPU 1"),
        (Interface(x), {"out": Interface(on_gpu(driver), read_only=True)}, "out for y is read-only"),
        (Interface(x), {"out": Producer(frozen)}, "out for y is read-only"),
        (Interface(x[:30]), {"out": Interface(x[10:])}, "out for y overlaps x"),
        (Interface(X), {}, "x, whose address 0x[0-9a-f]+ should be on a GPU"),
        (Interface(x, mask=x), {}, "x is a masked array"),
        (Interface(x, typestr=None, shape=None), {}, "expected a shape, typestr and data"),
        (Interface(x), {"stream": "main"}, "stream is 'main'; expected an object with __cuda_stream__"),
        (X, {"stream": 9}, "stream= with no array on a GPU"),
    ]:
        with pytest.raises(hs.LaunchError, match=message):
            program(array, 2.0, **options)
    with pytest.raises(hs.LaunchError, match='device="sim" takes host arrays only'):
        FixedProgram(program.spec, "sim")(Interface(x), 2.0)
    assert not driver.launches


@pytest.fixture
def torch(driver, monkeypatch):
    """PyTorch, with its host tensors posing as those of GPU 0, whose current stream is `torch.handle`."""
    torch = pytest.importorskip("torch")
    empty = torch.empty
    monkeypatch.setattr(torch, "handle", 0, raising=False)
    monkeypatch.setattr(torch, "empty", lambda shape, dtype, device: empty(shape, dtype=dtype))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda self: 0, raising=False)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=torch.handle)
    )
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
    return torch


@pytest.mark.parametrize("through_temporary", [False, True])
def test_a_warm_call_only_patches_and_launches(driver, torch, through_temporary):
    program, x = scaling(driver, through_temporary), torch.arange(40.0)
    program(x, 2.0)
    driver.calls.clear()
    torch.handle = 7
    result = program(x + 1, 3.0)
    assert torch.equal(result, (x + 1) * (9 if through_temporary else 3))
    assert {name for name in driver.calls if not name.startswith("cuCtx")} == {"cuLaunchKernelEx"}
    assert driver.launches[-1].stream == 7


def test_a_warm_call_is_still_checked(driver, torch):
    program, buffer = scaling(driver), torch.arange(120.0)
    x = buffer[:40]
    program(x, 2.0)
    program(x, 2.0, out=buffer[80:])
    driver.launches.clear()
    with pytest.raises(hs.LaunchError, match="out for y overlaps x"):
        program(x, 2.0, out=buffer[36:76])
    with pytest.raises(hs.LaunchError, match="x needs a gradient"):
        program(x.clone().requires_grad_(), 2.0)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(hs.LaunchError, match="x needs a gradient"):
        program(torch.autograd.forward_ad.make_dual(x.clone(), x), 2.0)
    with pytest.raises(hs.LaunchError, match="x is negated lazily"):
        program(x._neg_view(), 2.0)
    with pytest.raises(hs.LaunchError, match="x has type float64"):
        program(x.double(), 2.0)
    with pytest.raises(hs.LaunchError, match="factor is '2'"):
        program(x, "2")
    assert not driver.launches
    assert torch.equal(program(buffer[1:41], 1.0), buffer[1:41])
    assert torch.equal(program(buffer[:80:2], 1.0), buffer[:80:2])
    assert program.choices == 6


@pytest.fixture
def guarded(driver, torch, monkeypatch):
    """A program of one tensor, and the tensor that its guard was made for."""
    from hopsack.runtime.gpu import guarded

    monkeypatch.setattr(guarded, "OFFSET_BYTES", 2**16)  # the host's heap may lie low
    guarded.binder.cache_clear()
    driver.contexts.append(FIRST_CONTEXT)
    program, x = hs.jit(lambda x: x * 2), torch.zeros(48)[8:]
    until_guarded(program, x)
    by_guard(program, x)
    yield program, x
    driver.contexts.pop()
    guarded.binder.cache_clear()


def until_guarded(program, *args):
    from hopsack.runtime.gpu.shortcuts import GUARD_AFTER

    for _ in range(GUARD_AFTER):
        program(*args)


def by_guard(program, *args):
    """Makes a call that fails unless the guard takes it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program._shortcuts, "_key", None)
        return program(*args)


@pytest.mark.parametrize("through_temporary", [False, True])
def test_a_guarded_call_passes_its_own_arrays_scalar_and_stream(driver, torch, guarded, through_temporary):
    program, x, power = scaling(driver, through_temporary), torch.arange(40.0), 1 + through_temporary
    until_guarded(program, x, 2.0)
    for factor, torch.handle in (3.0, 0), (4.0, 7), (5.0, 0):
        assert torch.equal(by_guard(program, x + factor, factor), (x + factor) * factor**power)
        assert {launch.stream for launch in driver.launches[-power:]} == {torch.handle}
        program(Interface(on_gpu(driver), stream=9), 1.0)  # the long way, with the same launcher
    for torch.handle in 0, 7, 0:  # with no call between that would aim the launcher
        by_guard(program, x, 2.0)
        assert driver.launches[-1].stream == torch.handle
    with pytest.raises(hs.LaunchError, match="factor is '2'"):
        program(x, "2")
    driver.failures["cuLaunchKernelEx"] = ILLEGAL_ADDRESS
    with pytest.raises(
        hs.LaunchError, match="failed for kernel scale with CUDA_ERROR_ILLEGAL_ADDRESS"
    ) as raised:
        by_guard(program, x, 2.0)
    assert raised.value.location.file == __file__


def test_a_guarded_call_points_its_tensor_maps_at_its_own_arrays(driver, torch, guarded):
    program, matrices = matrix_program(driver), [torch.zeros(8, 64).half() for _ in range(2)]
    until_guarded(program, matrices[0])
    for at in 1, 0, 0, 1:
        by_guard(program, matrices[at])
        assert driver.launches[-1].arguments[0].address == matrices[at].data_ptr() + 32
        program(Interface(on_gpu(driver, np.zeros(512, np.float16)).reshape(8, 64)))  # with the same launcher
    for matrix in matrices:
        by_guard(program, matrix)
        assert driver.launches[-1].arguments[0].address == matrix.data_ptr() + 32


def test_a_guarded_call_may_have_constants_several_outputs_and_a_tensor_twice(driver, torch, guarded):
    program = hs.jit(lambda x, n, y: (x + y, hs.broadcast_to(x, (int(n), 40)) * 2))
    x, y = torch.zeros(40), torch.zeros(40)
    for other in y, x:
        until_guarded(program, x, 1, other)
    (record,) = program._shortcuts._records.values()
    for other in x, y:
        outputs = by_guard(program, x, 1, other)
        assert [output.shape for output in outputs] == [(40,), (1, 40)]
        words = struct.unpack_from("4Q", record.launcher._memory)
        assert words == tuple(array.data_ptr() for array in (x, other, *outputs))
    for n in True, 3:
        program(x, 1, y)
        assert program(x, n, y)[1].shape == (n, 40)
    assert len(program._shortcuts._records) == 3
    program(x, 1, x)
    with pytest.raises(hs.LaunchError, match="y is negated lazily"):
        program(x, 1, x._neg_view())


def test_the_guard_lets_through_only_what_the_key_would(driver, torch, guarded):
    from tests.support.modes import TRACERS

    program, x = guarded
    wide = torch.zeros(84)
    (record,) = program._shortcuts._records.values()
    for other in wide[1:41], wide[:80:2], wide[:41], x.double(), x[None]:
        program(x)
        before = bytes(record.launcher._memory)
        assert program(other).shape == other.shape
        assert bytes(record.launcher._memory) == before
    program(x)
    for name in "make_fx", "make_fx before dispatch", "jit.trace", "fake", "functional":
        by_guard(program, x)
        driver.launches.clear()
        with pytest.raises(hs.LaunchError, match="is made under"):
            TRACERS[name](lambda _: program(x), x)
    with pytest.raises(hs.LaunchError, match="A new output is a Tensor with no memory of its own"):
        torch.func.functionalize(lambda: program(x))()
    with pytest.raises(hs.LaunchError, match="x needs a gradient"):
        program(x.clone().requires_grad_())
    with torch.autograd.forward_ad.dual_level(), pytest.raises(hs.LaunchError, match="x needs a gradient"):
        program(torch.autograd.forward_ad.make_dual(x.clone(), x))
    with pytest.raises(hs.LaunchError, match="x is negated lazily"):
        program(x._neg_view())
    with pytest.raises(hs.LaunchError, match="x is a sparse"):
        program(x.to_sparse())
    x.untyped_storage().resize_(0)
    with pytest.raises(hs.LaunchError, match="no memory of its own"):
        program(x)
    assert not driver.launches


def test_the_guard_is_made_again_for_another_state_of_pytorch(driver, torch, guarded):
    program, x = guarded
    with torch.inference_mode():
        with pytest.raises(TypeError, match="not callable"):
            by_guard(program, x)
        until_guarded(program, x)
        assert by_guard(program, x).shape == x.shape


def test_a_first_call_with_out_is_checked_and_its_errors_name_the_program(driver, torch):
    program, buffer = scaling(driver), torch.arange(120.0)
    program(buffer[:8], 2.0)
    for out, message in (buffer[20:60], "overlaps x"), (buffer[99].expand(40), "overlaps itself"):
        with pytest.raises(hs.LaunchError, match=f"(?s){message}.*in program"):
            program(buffer[:40], 2.0, out=out)
    with pytest.raises(hs.LaunchError, match=r"(?s)x has type float64.*in program"):
        program(buffer.double(), 2.0)
    assert len(driver.launches) == 1


def test_a_weight_that_was_taken_without_gradients_is_refused_with_them(driver, torch, guarded):
    program, weight = guarded[0], torch.nn.Parameter(torch.zeros(40))
    with torch.no_grad():
        until_guarded(program, weight)
    with pytest.raises(hs.LaunchError, match="x needs a gradient"):
        program(weight)


def test_a_constant_of_a_derived_class_selects_its_own_kernels(driver, torch):
    program, x = hs.jit(lambda x, shape: hs.reshape(x, tuple(shape)) + 1), torch.zeros(40)
    for shape in [torch.Size([4, 10]), torch.Size([5, 8])] * 2:
        assert program(x, shape).shape == shape


def test_a_mode_cannot_swap_the_outputs_of_a_shortcut(driver, torch):
    class Halving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result.half() if function.__name__ == "empty" else result

    program, x = scaling(driver), torch.arange(40.0)
    with Halving():
        results = [program(x, 2.0) for _ in range(2)]
    assert all(result.dtype == x.dtype and torch.equal(result, x * 2) for result in results)


def test_a_new_size_asks_the_driver_for_nothing_but_its_launches(driver, torch):
    program = scaling(driver, through_temporary=True)
    program(torch.ones(40), 2.0)
    driver.calls.clear()
    assert torch.equal(program(torch.ones(300), 2.0), torch.full((300,), 4.0))
    assert [name for name in driver.calls if not name.startswith("cuCtx")] == ["cuLaunchKernelEx"] * 2


def test_a_warm_call_is_refused_under_a_tracer_and_under_functionalization(driver, torch):
    from tests.support.modes import TRACERS

    program, x = scaling(driver), torch.arange(40.0)
    program(x, 2.0)
    for name in "make_fx", "make_fx before dispatch", "jit.trace", "fake":
        with pytest.raises(hs.LaunchError, match="is made under"):
            TRACERS[name](lambda _: program(x, 2.0), x)
    with pytest.raises(hs.LaunchError, match="A new output is a Tensor with no memory of its own"):
        torch.func.functionalize(lambda: program(x, 2.0))()


def test_a_warm_call_refuses_a_view_of_freed_memory(driver, torch):
    program, x = scaling(driver), torch.arange(44.0)[4:]
    program(x, 2.0)
    x.untyped_storage().resize_(0)
    with pytest.raises(hs.LaunchError, match="no memory of its own"):
        program(x, 2.0)


def test_a_warm_call_in_place_is_noticed_by_autograd(driver, torch):
    program, x = scaling(driver), torch.ones(40)
    for count in (1, 2):
        assert program(x, 2.0, out=x) is x
        assert x._version == count
    assert torch.equal(x, torch.full((40,), 4.0))


def test_a_warm_call_allocates_the_outputs_that_out_leaves_open(driver, torch):
    program, x = scaling(driver), torch.arange(40.0)
    first, second = (program(x, factor, out=(None,)) for factor in (2.0, 3.0))
    assert torch.equal(torch.stack([first, second]), torch.stack([x * 2, x * 3]))


def test_the_first_action_of_a_thread_can_be_a_warm_call(driver, torch):
    program, x, results = scaling(driver), torch.arange(40.0), []
    program(x, 2.0)
    thread = threading.Thread(target=lambda: results.extend([program(x, 3.0), driver.contexts]))
    thread.start()
    thread.join()
    assert torch.equal(results[0], x * 3)
    assert results[1] == []


def test_another_librarys_stream_is_ordered_with_the_first_ones(driver, torch):
    torch.handle = 5
    scaling(driver)(torch.arange(40.0), 2.0, out=Interface(on_gpu(driver), stream=7))
    assert driver.log == [(5, "waits for", 7), ("launch", 5), (7, "waits for", 5)]


def test_changing_shapes_leave_a_bounded_number_of_records(driver, torch, monkeypatch):
    from hopsack.runtime.gpu.launcher import Launcher

    monkeypatch.setattr(dispatch, "SIGNATURES", 8)
    program = scaling(driver)
    for n in range(1, 50):
        program(torch.ones(n), 2.0)
    gc.collect()
    device = gpu.hopper()
    assert sum(type(x) is Launcher and x.device is device for x in gc.get_objects()) == 8


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_an_output_of_any_type_can_be_an_input_through_the_interface_alone(driver, dtype):
    output = hs.jit(lambda x: x.astype(dtype))(Interface(on_gpu(driver)))
    interface = output.__cuda_array_interface__
    assert np.dtype(interface["typestr"]).itemsize == dtype.itemsize
    result = hs.jit(lambda x: x[::-1])(SimpleNamespace(__cuda_array_interface__=interface))
    assert view_of(result).spec.dtype is dtype


@pytest.mark.parametrize("typestr", ["|V2", "|V1", "<V1"])
def test_bytes_that_name_no_type_are_not_guessed_at(driver, typestr):
    with pytest.raises(hs.LaunchError, match="x has type void"):
        scaling(driver)(Interface(on_gpu(driver), typestr=typestr), 2.0)


@pytest.mark.parametrize(
    "entries",
    [
        {"data": (None, False)},
        {"data": (-4, False)},
        {"strides": 4},
        {"strides": (4, 4, 4)},
        {"shape": ("N",)},
        {"shape": (-1,)},
        {"typestr": None},
        {"typestr": "(2,f4"},
        {"stream": "default"},
    ],
    ids=str,
)
def test_a_malformed_interface_is_refused(driver, entries):
    with pytest.raises(hs.LaunchError, match="expected a shape, typestr and data"):
        scaling(driver)(Interface(on_gpu(driver), **entries), 2.0)
