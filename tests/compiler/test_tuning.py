"""`tune=True`. The fake driver gives each kernel the time that a test chooses; a real GPU checks results."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest

import hopsack as hs
from hopsack.compiler import tuning
from hopsack.compiler.cache import tuning_results
from hopsack.runtime.gpu import hopper
from hopsack.scheduler.families.matmul.family import Matmul
from tests.support.fake_driver import memory_at
from tests.support.matmuls import integers, operands, params_of, product

A, B = operands(256, 256, 128)
STREAM = 0x77


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    """Where the results go. Kernels still come from the cache in memory, which keeps these tests quick."""
    monkeypatch.setenv("HOPSACK_CACHE_DIR", str(tmp_path))
    return tmp_path / "tuning"


@pytest.fixture
def gpu(driver, monkeypatch):
    """A GPU with a tiny L2, on which the second of three candidates is the fastest."""
    monkeypatch.setattr(tuning, "CANDIDATES", 3)
    monkeypatch.setattr(hopper(), "target", replace(hopper().target, l2_bytes=2**16))
    driver.microseconds = lambda launch: (300, 200, 400)[len(driver.graphs) // 2]
    launch = driver.cuLaunchKernelEx

    def remembering(config, function, *rest):
        driver.last_function = function
        return launch(config, function, *rest)

    driver.cuLaunchKernelEx = remembering
    return driver


def best_three(program, *inputs):
    (kernel,) = program.lower(*inputs).schedule.tunable.values()
    return kernel.best(3)


def times_tuned(capsys):
    return capsys.readouterr().err.count("Hopsack is tuning")


def function_of(gpu, params, *inputs):
    """The handle of the kernel that runs with `params` pinned."""
    hs.jit(product, schedule=params)(*inputs)
    return gpu.last_function


class OnGpu:
    def __init__(self, driver, shape):
        self.array = memory_at(driver.allocate(2 * np.prod(shape)), np.prod(shape), np.float16).reshape(shape)
        self.__cuda_array_interface__ = self.array.__array_interface__


def test_the_fastest_candidate_is_used_and_explained(gpu, capsys):
    program = hs.jit(product, tune=True)
    program(A, B)
    progress = capsys.readouterr().err
    assert "3 candidates ... the fastest takes 200.00 us; the cost model's pick takes 300.00 us" in progress
    assert not gpu.allocations
    plan, untuned = program.lower(A, B), hs.jit(product).lower(A, B)
    assert params_of(plan) == best_three(hs.jit(product), A, B)[1] != params_of(untuned)
    assert gpu.last_function == function_of(gpu, params_of(plan), A, B)
    lines = plan.explain().splitlines()
    assert any("tuned on an H100" in line and "50.0% more" in line for line in lines)
    assert any(line.endswith("measured 200.00 us with the choices in use") for line in lines)
    assert any("measured 300.00 us" in line and line.endswith("(the cost model's pick)") for line in lines)


def test_results_serve_later_programs_with_the_same_graph_signature_pins_and_gpu(gpu, capsys):
    hs.jit(product, tune=True)(A, B)
    assert times_tuned(capsys) == 1
    hs.jit(product, tune=True)(A.copy(), B)
    assert times_tuned(capsys) == 0
    hs.jit(product, tune=True)(A[:250], B)
    hs.jit(lambda a, b: -(a @ b), tune=True)(A, B)
    hs.jit(product, tune=True, schedule=hs.MatmulParams(launch_early=True))(A, B)
    hopper().target = replace(hopper().target, name="H200")
    hs.jit(product, tune=True)(A, B)
    assert times_tuned(capsys) == 4


def test_the_file_is_as_documented_and_every_candidate_honours_the_pins(gpu, folder):
    hs.jit(product, tune=True, schedule=hs.MatmulParams(stages=2))(A, B)
    (file,) = folder.iterdir()
    entry = json.loads(file.read_text())
    assert (entry["format"], entry["version"]) == ("hopsack tuning", 1)
    assert sorted(entry["key"]) == ["gpu", "graph", "pins", "signature"]
    assert (entry["key"]["pins"], entry["key"]["gpu"]["name"]) == ({"stages": 2}, "H100")
    (trials,) = entry["products"].values()
    assert [(x["params"]["stages"], x["microseconds"]) for x in trials] == [(2, 300), (2, 200), (2, 400)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("}]}}", ""),
        ('"version": 1', '"version": 2'),
        ('"name": "H100"', '"name": "H200"'),
        ('"products": {"', '"products": {"other'),
        ('"products": {', '"products": [], "rest": {'),
        ("200.0", '"fast"'),
        ("200.0", "NaN"),
        ('"pingpong"', '"tennis"'),
        ('"stages": ', '"stages": -'),
        ('"stages": ', '"stages": 9'),  # well formed, but more than fit in shared memory
    ],
)
def test_a_damaged_or_illegal_entry_is_tuned_again(gpu, folder, capsys, old, new):
    hs.jit(product, tune=True)(A, B)
    (file,) = folder.iterdir()
    good = file.read_text()
    assert old in good
    file.write_text(good.replace(old, new))
    hs.jit(product, tune=True)(A, B)
    assert times_tuned(capsys) == 2
    assert file.read_text() == good


def test_a_folder_that_cannot_be_written_loses_nothing_in_the_process(gpu, folder):
    folder.write_text("a file in the way")
    program = hs.jit(product, tune=True)
    program(A, B)
    assert "tuned on an H100" in program.lower(A, B).explain()


def test_old_results_make_room(gpu, folder, monkeypatch):
    program = hs.jit(product, tune=True)
    program(A, B)
    (first,) = folder.iterdir()
    monkeypatch.setattr(tuning_results, "MAX_BYTES", first.stat().st_size * 3 // 2)
    program(A[:250], B)
    (second,) = folder.iterdir()
    assert second != first


def test_a_refused_candidate_is_skipped(gpu, monkeypatch, capsys):
    refused, compiled = best_three(hs.jit(product), A, B)[0], tuning.compiled

    def refusing(key, schedule, wide):
        if refused in schedule.choices.values():
            raise hs.Error("ptxas refused the kernel")
        return compiled(key, schedule, wide)

    monkeypatch.setattr(tuning, "compiled", refusing)
    program = hs.jit(product, tune=True)
    program(A, B)
    assert "the fastest takes 200.00 us; the cost model's pick could not run" in capsys.readouterr().err
    assert params_of(program.lower(A, B)) == best_three(hs.jit(product), A, B)[2]


def test_no_candidate_is_used_that_would_refuse_a_call_in_place(gpu, monkeypatch):
    c, compiled = integers((256, 256)), tuning.compiled
    program = hs.jit(lambda a, b, c: a @ b + c, tune=True)
    candidates = best_three(program, A, B, c)

    def second_is_not_in_place(key, schedule, wide):
        kernels = copy.copy(compiled(key, schedule, wide))
        if candidates[1] in schedule.choices.values():
            kernels.spec = replace(kernels.spec, in_place=frozenset())
        return kernels

    monkeypatch.setattr(tuning, "compiled", second_is_not_in_place)
    program(A, B, c)
    assert params_of(program.lower(A, B, c)) == candidates[1]
    program(A, B, c, out=c)
    assert params_of(program.lower(A, B, c, out=c)) == candidates[2]


def test_with_no_room_for_scratch_arrays_the_call_still_runs(gpu, folder, capsys):
    gpu.memory_left = 2**20
    hopper().target = replace(hopper().target, l2_bytes=2**24)
    hs.jit(product, tune=True)(A, B)
    assert "no room" in capsys.readouterr().err
    assert gpu.last_function == function_of(gpu, None, A, B)
    assert not (gpu.allocations or folder.exists())


def test_each_matmul_is_tuned_beside_the_winners_so_far(gpu, capsys):
    program = hs.jit(lambda a, b: (a @ b) @ b.T, tune=True)
    program(A, B)
    assert times_tuned(capsys) == 2
    usual = hs.jit(lambda a, b: (a @ b) @ b.T).lower(A, B).schedule.tunable.values()
    assert [kernel.params for kernel in program.lower(A, B).kernels] == [x.best(3)[1] for x in usual]


def test_results_for_separate_kernels_serve_products_that_could_share_a_launch(gpu, monkeypatch, capsys):
    def both(a, wide, narrow):
        return a @ wide, a @ narrow

    inputs = A, B, operands(256, 64, 128)[1]
    assert len(hs.jit(both).lower(*inputs).kernels) == 1
    with monkeypatch.context() as apart:
        apart.setattr(Matmul, "launch_key", lambda *_: None)
        earlier = hs.jit(both, tune=True)
        earlier(*inputs)
        winners = [kernel.params for kernel in earlier.lower(*inputs).kernels]
    assert times_tuned(capsys) == 2
    later = hs.jit(both, tune=True)
    later(*inputs)
    assert times_tuned(capsys) == 0
    assert {kernel.params for kernel in later.lower(*inputs).kernels} == {*winners}


def test_capture_uses_what_is_known_and_leaves_tuning_for_later(gpu, capsys):
    a, b = OnGpu(gpu, (256, 128)), OnGpu(gpu, (128, 256))
    program = hs.jit(product, tune=True)

    def launched(capturing):
        gpu.capturing = {STREAM} if capturing else set()
        program(a, b, out=OnGpu(gpu, (256, 256)), stream=STREAM)
        return gpu.last_function, times_tuned(capsys)

    usual = function_of(gpu, None, a, b)
    assert launched(capturing=True) == (usual, 0)
    tuned, times = launched(capturing=False)
    assert tuned != usual and times == 1
    assert launched(capturing=True) == (tuned, 0)


def test_only_the_real_launch_sees_the_callers_arrays(gpu):
    a, b, out = OnGpu(gpu, (256, 128)), OnGpu(gpu, (128, 256)), OnGpu(gpu, (256, 256))
    f = hs.Fusion()
    f.output((f.input("a", (256, 128), hs.float16) @ f.input("b", (128, 256), hs.float16)).named("c"))
    program = hs.compile(f, tune=True, schedule=hs.MatmulParams(load="tma"))
    gpu.kernels[program.lower(a, b).kernels[0].name] = "M", None
    program(a, b, out=out, stream=STREAM)
    theirs = {x.array.ctypes.data for x in (a, b, out)}
    *timed, real = (launch.arguments[0].address in theirs for launch in gpu.launches)
    assert timed and real and not any(timed)


def test_the_simulator_measures_nothing_but_uses_what_is_stored(gpu, capsys):
    hopper().target = hs.Target()
    simulated = hs.jit(product, tune=True, device="sim")
    np.testing.assert_array_equal(simulated(A, B), A.astype(np.float32) @ B.astype(np.float32))
    assert "not tuned: nothing has been measured" in simulated.lower(A, B).explain()
    assert (times_tuned(capsys), gpu.launches) == (0, [])
    hs.jit(product, tune=True)(A, B)
    assert params_of(simulated.lower(A, B)) == best_three(hs.jit(product), A, B)[1]


def test_a_tuned_call_in_place_is_applied_once(device, capsys):
    x = np.arange(1000, dtype=np.float32)
    hs.jit(lambda x: x * 2, tune=True, device=device)(x, out=x)
    np.testing.assert_array_equal(x, 2 * np.arange(1000))
    c = integers((256, 256))
    wanted = A.astype(np.float32) @ B.astype(np.float32) + c.astype(np.float32)
    hs.jit(lambda a, b, c, k: a @ b + c * k, tune=True, device=device)(A, B, c, 1.0, out=c)
    np.testing.assert_array_equal(c.astype(np.float32), wanted)
    assert times_tuned(capsys) == (device == "cuda")


@pytest.mark.gpu
def test_pytorch_graphs_are_right_before_and_after_tuning(capsys):
    torch = pytest.importorskip("torch")
    a, b = (torch.randint(-1, 2, shape, device="cuda").half() for shape in ((16, 2048), (2048, 512)))
    program, wanted = hs.jit(product, tune=True), (a.float() @ b.float()).half()

    def replayed():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = program(a, b)
        graph.replay()
        return result

    assert torch.equal(replayed(), wanted) and times_tuned(capsys) == 0
    assert torch.equal(program(a, b), wanted) and times_tuned(capsys) == 1
    assert torch.equal(replayed(), wanted) and times_tuned(capsys) == 0
    assert "measured" in program.lower(a, b).explain()


def test_refusals():
    f = hs.Fusion()
    f.output(f.input("x", (4,), hs.float32) * 2)
    with pytest.raises(hs.ScheduleError, match="tune is 3; expected True or False"):
        hs.compile(f, tune=3)
    with pytest.raises(hs.ScheduleError, match="tune=True with a hand-written schedule"):
        hs.compile(hs.Schedule(f), tune=True)
    with pytest.raises(hs.ScheduleError, match="tune=True with a hand-written schedule"):
        hs.jit(product, schedule=hs.auto_schedule, tune=True)
