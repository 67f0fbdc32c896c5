"""Timing on scratch arrays, seen through the fake driver."""

import numpy as np
import pytest

import hopsack as hs
from hopsack.runtime import gpu
from hopsack.runtime.call import Signature
from tests.support.fake_driver import ILLEGAL_ADDRESS, memory_at
from tests.support.fake_programs import scaling


def measure(programs, x):
    from hopsack.runtime.gpu.launcher import Launcher
    from hopsack.runtime.gpu.stopwatch import microseconds

    choices = [program._choose(Signature((x, 2.0), {}, None, hs.Target())) for program in programs]
    launchers = [Launcher(gpu.hopper(), choice.executable, choice.values) for choice in choices]
    return microseconds(launchers, [x, 2.0, *choices[0].outputs])


def test_each_program_gets_the_time_of_one_call(driver):
    programs = [scaling(driver), scaling(driver, through_temporary=True)]
    assert measure(programs, hs.Spec((4,), hs.float32)) == pytest.approx([100, 200])
    assert not driver.allocations


def test_stand_ins_are_random_and_laid_out_like_the_arrays_and_outgrow_the_l2(driver):
    program, n, sources = scaling(driver), 2**20, set()

    def kernel(source, source_stride, target, target_stride, count, factor):
        assert (source % 16, source_stride, count, factor) == (4, -3, n, 2.0)
        lowest = source - 12 * (n - 1)
        assert driver._holds(lowest, 12 * (n - 1) + 4) and driver._holds(target, 4 * n)
        assert 0.9 < memory_at(lowest, 3 * n - 2, np.float32)[::-3].std() < 1.1
        sources.add(source)

    driver.kernels["scale"] = "QiQiif", kernel
    measure([program], hs.Spec((n,), hs.float32, strides=(-3,), offset=1))
    assert min(np.diff(sorted(sources))) >= 12 * n
    assert len(sources) * 16 * n >= 3 * hs.Target().l2_bytes


@pytest.mark.parametrize(
    "function", ["cuMemAlloc", "cuLaunchKernelEx", "cuGraphLaunch", "cuStreamSynchronize"]
)
def test_a_failure_is_reported_and_leaks_nothing(driver, function):
    driver.failures[function] = ILLEGAL_ADDRESS
    with pytest.raises(hs.LaunchError, match=f"{function} failed.*ILLEGAL_ADDRESS"):
        measure([scaling(driver)], hs.Spec((4,), hs.float32))
    assert not (driver.allocations or driver.recording)
