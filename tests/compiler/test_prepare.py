"""After `prepare`, no call in the range schedules or compiles."""

import itertools
import logging

import numpy as np
import pytest

import hopsack as hs
from hopsack.compiler import internals, memory_cache, ranges, variants
from hopsack.runtime import gpu
from tests.support.automatic import row_sums

X = np.arange(2000, dtype=np.float32)
VECTOR = hs.Spec((hs.Dim("N", max=300),), hs.float32)


@pytest.fixture
def work(schedulings, caplog):
    """Returns how many schedulings and how many compiles there were since it was last called."""
    caplog.set_level(logging.INFO, "hopsack")

    def since():
        counts = len(schedulings), sum(message.startswith("Compiled") for message in caplog.messages)
        schedulings.clear()
        caplog.clear()
        return counts

    return since


def forget():
    """What the compiles of many other programs would bring about."""
    memory_cache.kept.clear()
    variants.kept.clear()


def test_no_size_of_a_product_schedules_compiles_or_loads(work, driver):
    program = hs.jit(lambda x, w, *, power: (x @ w.T) ** power)
    x, w = np.zeros((80, 64), np.float16), np.zeros((128, 64), np.float16)
    program.prepare(hs.Spec((hs.Dim("M", max=80), 64), hs.float16), w, power=2)
    assert work()[1] == 1
    assert not driver.launches
    modules = driver.modules
    forget()
    for m in range(1, 81):
        assert program(x[:m], w, power=2).shape == (m, 128)
    assert (work(), driver.modules) == ((0, 0), modules)


def test_no_combination_of_two_dims_schedules_compiles_or_loads(work, driver):
    program = row_sums()
    program.prepare(hs.Spec((hs.Dim("M", min=0, max=5), hs.Dim("N", max=40)), hs.float32))
    assert work()[0] > 1
    modules = driver.modules
    forget()
    for shape in itertools.product(range(6), range(1, 41)):
        program(np.zeros(shape, np.float32))
    assert (work(), driver.modules) == ((0, 0), modules)


def test_prepared_kernels_are_right(work, device):
    program = hs.jit(lambda x, factor: x * factor + (x.shape[0] == 37), device=device)
    program.prepare(VECTOR, 0.0)
    work()
    for n in (1, 2, 37, 38, 256, 300):
        np.testing.assert_array_equal(program(X[:n], 2.0), X[:n] * 2 + (n == 37))
    assert work() == (0, 0)


def test_the_layout_of_out_and_the_check_of_gathers_are_prepared_too(work):
    program = hs.jit(lambda x, at: x[at], device="sim", debug=True)
    count = hs.Dim("N", min=2, max=6)
    program.prepare(X, hs.Spec((count,), hs.int32), out=hs.Spec((count,), hs.float32, strides=(2,)))
    work()
    forget()
    for n in range(2, 7):
        at = np.arange(n, dtype=np.int32) * 3
        np.testing.assert_array_equal(program(X, at, out=np.zeros(2 * n, np.float32)[::2]), X[at])
    assert work() == (0, 0)


def test_a_machine_with_no_gpu_fills_the_disk_cache_for_one_with_a_gpu(work, driver):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "find_hopper", lambda: None)
        hs.jit(hs.exp, device="cuda").prepare(VECTOR)
    assert (work()[1], driver.modules) == (1, 0)
    forget()
    hs.jit(hs.exp).prepare(VECTOR)
    assert work()[1] == 0
    assert driver.modules


def test_several_programs_are_compiled_together(work, driver):
    programs = hs.jit(hs.exp), hs.jit(hs.sin)
    internals.prepare_together([(program, [hs.Spec(X.shape, hs.float32)], None) for program in programs])
    assert work() == (2, 1)
    for program in programs:
        program(X)
    assert work() == (0, 0)


def test_what_cannot_be_prepared_is_refused(monkeypatch):
    monkeypatch.setattr(ranges, "MAX_VARIANTS", 3)
    f = hs.Fusion()
    f.output(f.input("x", ("N",), hs.float32) + 1)
    huge = hs.Spec((hs.Dim("N", max=2**21),), hs.float32)
    for program, spec, message in [
        (hs.jit(hs.exp, tune=True), VECTOR, "with tune=True, which times each signature"),
        (hs.jit(hs.exp, schedule=hs.auto_schedule), VECTOR, "that is scheduled by hand"),
        (hs.compile(hs.Schedule(f)), VECTOR, "that is scheduled by hand"),
        (hs.jit(lambda x: x / x.shape[0]), VECTOR, "N from 1 to 300 need more than 3 variants"),
        (hs.jit(hs.exp), huge, "more than the 65,536 at which a function can be traced"),
        (hs.compile(f), huge, "N from 1 to 2,097,152 are more than the 1,048,576"),
        (hs.compile(f), hs.Spec((4,), hs.int32), "x has type int32"),
    ]:
        with pytest.raises(hs.Error, match=message):
            program.prepare(spec)
