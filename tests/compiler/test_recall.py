"""A signature that an earlier process has launched is not scheduled again."""

import numpy as np
import pytest

import hopsack as hs
from hopsack.compiler import memory_cache, program, recall
from tests.support.matmuls import operands, product

A, B = operands(128, 128, 64)


@pytest.fixture
def schedules(monkeypatch, tmp_path):
    """Makes one call as a new process would, and says whether that took the scheduler."""
    monkeypatch.setenv("HOPSACK_CACHE_DIR", str(tmp_path))
    made, auto_schedule = [], program.auto_schedule
    monkeypatch.setattr(program, "auto_schedule", lambda *args: made.append(args) or auto_schedule(*args))

    def call(function, *arrays, out=None, **options):
        memory_cache.kept.clear()
        made.clear()
        hs.jit(function, **options)(*arrays, out=out)
        return bool(made)

    return call


def test_the_same_kernel_is_launched_without_the_scheduler(driver, schedules):
    assert [schedules(product, A, B), schedules(product, A, B)] == [True, False]
    first, second = driver.launches
    assert (first.name, first.grid, first.shared_bytes) == (second.name, second.grid, second.shared_bytes)
    assert driver.modules == 1


def test_all_that_the_scheduler_looks_at_is_in_the_key(driver, schedules):
    def double(x):
        return x * 2

    buffer = np.zeros(2048, np.float32)
    x = buffer[:1024]
    assert schedules(double, x)
    assert schedules(lambda x: x * 3, x)
    for other in (buffer[:512], buffer[1:1025], buffer[::2], x.view(np.int32)):
        assert schedules(double, other)
    assert schedules(double, x, out=np.zeros(2048, np.float32)[::2])
    assert schedules(double, x, debug=True)
    assert schedules(product, A, B)
    assert schedules(product, A, B, schedule=hs.MatmulParams(stages=2))
    assert not schedules(double, x)


def test_the_simulator_still_runs_what_a_gpu_left_behind(driver, schedules):
    schedules(product, A, B)
    assert (hs.jit(product, device="sim")(A, B) == A.astype(np.float64) @ B.astype(np.float64)).all()


def test_shapes_that_never_repeat_do_not_fill_the_disk(driver, monkeypatch, tmp_path):
    monkeypatch.setenv("HOPSACK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(recall, "SIGNATURES", 2)
    memory_cache.kept.clear()
    double = hs.jit(lambda x: x * 2)
    for size in range(1001, 1013, 2):
        double(np.zeros(size, np.float32))
    assert len(list(tmp_path.iterdir())) == 1 + 2
