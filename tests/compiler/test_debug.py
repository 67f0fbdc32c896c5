"""`debug` turns faults into errors that name a tensor and a line, and leaves good programs right."""

import inspect
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import hopsack as hs
from examples import matmul_by_hand
from hopsack.codegen.assemble import assemble
from hopsack.codegen.emit import emit_ptx
from hopsack.codegen.instrument import instrument
from hopsack.ir.index import ONE
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.messages import FAULT, FAULTS
from hopsack.ir.kernel.values import THREAD, as_value
from hopsack.ir.launch import LOG, Launch, Message, Pointer, ProgramSpec
from tests.support import fake_driver
from tests.support.fake_programs import FixedProgram, vector
from tests.support.kernels import module_of, run_module

X = np.arange(100, dtype=np.float32)
BARE = Launch("bare", (Pointer("y", hs.float32),), ONE, 128)


def program_of(*launches):
    return FixedProgram(ProgramSpec((vector("x"),), (vector("y"),), launches))


def here():
    return inspect.currentframe().f_back.f_lineno


def run_checked(builder, device, **arrays):
    module = instrument(module_of(builder.finish(1), **arrays))
    assemble(emit_ptx(module.kernels[0], lines=True))
    run_module(module, device, arrays)


@pytest.mark.parametrize("shift, culprit", [(1, 100), (-1, -1), (2**30, 2**30)])
@pytest.mark.parametrize("verb", ["read", "write"])
def test_a_bad_access_is_reported_and_the_device_survives(device, verb, shift, culprit):
    b = KernelBuilder("shifted", block=100)
    x, y = (b.argument(Pointer(name, hs.float32)) for name in "xy")
    bad = THREAD + THREAD.equals(99 if shift == 1 else 0).astype(hs.int32) * shift
    line = here() + 1
    b.store(y, bad if verb == "write" else THREAD, b.load(x, bad if verb == "read" else THREAD))
    name = "x" if verb == "read" else "y"
    expected = (
        rf"{verb} of {name} at flat index {culprit}; with shape \(100,\), its elements lie from 0 to 99"
    )
    with pytest.raises(hs.LaunchError, match=expected + r"\.\n  in kernel shifted, thread") as caught:
        run_checked(b, device, x=X, y=X.copy())
    assert caught.value.location == (__file__, line)
    np.testing.assert_array_equal(hs.jit(lambda x: x + 1, device=device)(X), X + 1)


def test_a_vector_that_only_ends_outside_is_reported(device):
    b = KernelBuilder("ragged", block=1)
    x, y = (b.argument(Pointer(name, hs.float32)) for name in "xy")
    b.store(y, 0, b.load(x, 96, vector=4), vector=4)
    with pytest.raises(hs.LaunchError, match="read of x at flat index 98;"):
        run_checked(b, device, x=X[:98], y=X[:4].copy())


def test_an_asynchronous_copy_is_checked_only_as_far_as_it_reads(device):
    def copy(valid):
        b = KernelBuilder("copy", block=1)
        x, y = (b.argument(Pointer(name, hs.float32)) for name in "xy")
        tile, full = b.shared("tile", hs.float32, 4), st.Mbarrier(b.mbarriers("full", 1), as_value(0))
        b.add(st.MbarrierInit(full, 1))
        b.add(st.CpAsync(tile, as_value(0), x, as_value(96), 4, as_value(valid)))
        b.add(st.CpAsyncArrive(full))
        b.add(st.MbarrierWait(full, as_value(0)))
        b.store(y, 0, b.load(tile, 0, vector=4), vector=4)
        run_checked(b, device, x=X[:98], y=(out := X[:4].copy()))
        return out.tolist()

    assert copy(2) == [96, 97, 0, 0]
    with pytest.raises(hs.LaunchError, match="read of x at flat index 98;"):
        copy(3)


@pytest.mark.gpu
def test_a_wait_that_would_hang_times_out():
    b = KernelBuilder("stuck", block=64)
    full = st.Mbarrier(b.mbarriers("full", 1), as_value(0))
    with b.when(THREAD.equals(0)):
        b.add(st.MbarrierInit(full, 1))
    b.barrier()
    with b.loop("i", 1000):
        b.add(st.MbarrierWait(full, as_value(0)))
    b.store(b.argument(Pointer("y", hs.float32)), THREAD, 1.0)
    with pytest.raises(hs.LaunchError, match=r"wait on mbarrier full\[0\] for parity 0 timed out after 2 s"):
        run_checked(b, "cuda", y=X[:64].copy())
    np.testing.assert_array_equal(hs.jit(lambda x: x + 1, device="cuda")(X), X + 1)


@pytest.mark.parametrize("view", [X.reshape(10, 10), X.reshape(10, 10)[::-2, 1:], X.reshape(10, 10)[:0]])
def test_a_good_program_stays_right(device, view):
    def centre(x):
        return x - hs.sum(x, axis=1, keepdims=True) * hs.sum(x)

    found = hs.jit(centre, device=device, debug="nan")(view)
    np.testing.assert_array_equal(found, view - view.sum(1, keepdims=True) * view.sum())


def test_a_matmul_with_rings_stays_right_and_has_lines(device):
    x, w = (np.random.default_rng(n).integers(-2, 3, (n, 136)).astype(ml_dtypes.bfloat16) for n in (70, 264))
    program = hs.compile(
        matmul_by_hand.define(), schedule=matmul_by_hand.schedule, device=device, debug="nan"
    )
    np.testing.assert_array_equal(program(x, w), x.astype(np.float32) @ w.astype(np.float32).T)
    plan = program.lower(x, w)
    assert "%globaltimer" in plan.kernels[0].ptx and "matmul_by_hand.py" in plan.kernels[0].ptx
    assert plan.kernels[0].registers and "looks for NaN and infinity" in plan.explain()


@pytest.mark.parametrize(
    "bad, dtype", [(100, np.int32), (-101, np.int8), (-(2**40), np.int64), (2**62, np.uint64)]
)
def test_a_gather_out_of_range_raises_before_anything_is_written(device, bad, dtype):
    program, line = hs.jit(lambda x, at: hs.take(x, at) * 2, device=device, debug=True), here()
    out = np.zeros(3, np.float32)
    expected = f"the index {bad}, but axis 0 of .* has size 100; expected -100 <= index < 100"
    with pytest.raises(hs.LaunchError, match=expected) as caught:
        program(X, np.array([0, bad, 99], dtype), out=out)
    assert caught.value.location == (__file__, line) and not out.any()
    np.testing.assert_array_equal(program(X, np.array([0, 5, 99], dtype)), [0, 10, 198])


def test_the_padding_of_a_tile_is_no_bad_gather(device):
    program = hs.jit(lambda x, at: hs.take(x, at - 200), device=device, debug=True)
    np.testing.assert_array_equal(program(X, np.array([100, 299, 207])), [0, 99, 7])
    assert program(X, np.zeros(0, np.int64)).shape == (0,)


def test_the_first_kernel_to_make_a_nan_is_named(device):
    def two_kernels(s):
        s["logs"].compute_root()

    def function(x):
        return hs.sum(hs.log(x).named("logs"), axis=0)

    x = X.reshape(10, 10) + 1
    x[2, 5] = 0
    with pytest.raises(
        hs.LaunchError, match=r"logs is the first to produce NaN or infinity: logs\[2, 5\] is -inf"
    ):
        hs.jit(function, schedule=two_kernels, device=device, debug="nan")(x)
    assert hs.jit(function, schedule=two_kernels, device=device, debug=True)(x)[5] == -np.inf


def test_the_environment_turns_it_on(monkeypatch):
    plain = hs.jit(lambda x: x * 2).lower(X).kernels[0].ptx
    monkeypatch.setenv("HOPSACK_DEBUG", "1")
    assert ".loc\t" in hs.jit(lambda x: x * 2).lower(X).kernels[0].ptx and ".loc\t" not in plain
    monkeypatch.setenv("HOPSACK_DEBUG", "yes")
    with pytest.raises(hs.LaunchError, match="HOPSACK_DEBUG is 'yes'; expected 0, 1 or nan"):
        hs.jit(lambda x: x)


def test_an_unknown_level_is_refused():
    with pytest.raises(hs.LaunchError, match='debug is 1; expected False, True or "nan"'):
        hs.jit(lambda x: x, debug=1)


def test_a_saved_program_keeps_its_checks(driver, tmp_path):
    hs.jit(lambda x: x * 2, debug=True).save(tmp_path / "saved", hs.Spec((100,), hs.float32))
    hs.load(tmp_path / "saved")(X)
    assert driver.log[:3] == [("synchronize", 0), ("launch", 0), ("synchronize", 0)]


def test_the_launcher_reads_the_log_and_stops_at_the_kernel_at_fault(driver):
    def report(log):
        words = fake_driver.memory_at(log, 100, np.int64)
        words[FAULTS], words[FAULT : FAULT + 4] = words[FAULTS] + 3, (1, 7, 9, -5)

    driver.kernels["faulty"] = "Q", report
    messages = (Message("Found {}.", (hs.int32,), ("model.py", 41)),)
    program = program_of(replace(BARE, name="faulty", arguments=(LOG,), messages=messages), BARE)
    for _ in range(2):
        with pytest.raises(hs.LaunchError) as caught:
            program(X)
        assert str(caught.value) == (
            "Found -5.\n  in kernel faulty, thread 9 of block 7, the first of 3 reports\n"
            "  in program fixed\n  at model.py:41"
        )
    assert [launch.name for launch in driver.launches] == ["faulty"] * 2


def test_a_cooperative_launch_must_be_resident(driver):
    together = replace(BARE, cooperative=True, grid=BARE.grid * 264)
    program_of(together, BARE)(X)
    assert [launch.cooperative for launch in driver.launches] == [True, False]
    with pytest.raises(hs.LaunchError, match="all 265 blocks must be resident at once; only 264 fit"):
        program_of(replace(together, grid=BARE.grid * 265))(X)
