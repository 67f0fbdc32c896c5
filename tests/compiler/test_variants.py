"""A size whose region is known is not scheduled, and gets the kernels that scheduling would give it."""

import gc
import logging
import os
import random
import re
import sys
from dataclasses import replace

import numpy as np
import pytest

import hopsack as hs
from hopsack.compiler import memory_cache, variants
from hopsack.ir.launch import Fact
from hopsack.runtime import dispatch
from hopsack.runtime.call import Signature
from tests.support.matmuls import operands, product

X = np.arange(4096, dtype=np.float32)
SHAPES = int(os.environ.get("HOPSACK_TEST_SHAPES", "600"))


def double(x):
    return x * 2


def doubling():
    f = hs.Fusion(name="doubling")
    f.output(f.input("x", ("N",), hs.float32) * 2)
    return f


def chosen(program, *specs, out=None, target=None):
    """The kernels that a call would launch."""
    return program._kernels(program._request(Signature(specs, {}, out, target or hs.Target())))


def vector(n, **layout):
    return hs.Spec((n,), hs.float32, **layout)


@pytest.mark.parametrize("debug", [False, True])
def test_programs_of_one_graph_share_their_variants(schedulings, device, debug):
    for n in (1001, 1003, 1005):
        np.testing.assert_array_equal(hs.jit(double, device=device, debug=debug)(X[:n]), X[:n] * 2)
    assert len(schedulings) == 1


def test_all_that_the_scheduler_is_given_tells_variants_apart(schedulings):
    specs = [hs.Spec(x.shape, x.dtype) for x in operands(128, 128, 64)]
    requests = [
        lambda: chosen(hs.jit(double), vector(1024)),
        lambda: chosen(hs.jit(lambda x: x * 3), vector(1024)),
        lambda: chosen(hs.jit(double), vector(1024, offset=1)),
        lambda: chosen(hs.jit(double), vector(1024, strides=(2,))),
        lambda: chosen(hs.jit(double), vector(1024), out=(vector(1024, strides=(2,)),)),
        lambda: chosen(hs.jit(double), vector(1024), target=hs.Target(multiprocessors=8)),
        lambda: chosen(hs.jit(double, debug=True), vector(1024)),
        lambda: chosen(hs.jit(lambda x: x * 2, debug=True), vector(1024)),  # the same graph from another line
        lambda: chosen(hs.jit(product), *specs),
        lambda: chosen(hs.jit(product, schedule=hs.MatmulParams(stages=2)), *specs),
    ]
    assert [request() for request in requests] == [request() for request in requests]
    assert len(schedulings) == len(requests)


def test_the_index_width_is_part_of_a_region(schedulings):
    program, sizes = hs.compile(doubling()), (2**30, 2**30 + 2**20, 2**30 - 2**20, 2**30 + 2**21)
    assert [chosen(program, vector(n)).wide for n in sizes] == [False, True, False, True]
    assert len(schedulings) == 2


def test_kernels_whose_facts_fail_are_not_launched_whatever_their_region(schedulings, monkeypatch):
    def compiled(key, schedule, *options):
        kernels = memory_cache.compiled(key, schedule, *options)
        kernels.spec = replace(kernels.spec, facts=(Fact(schedule.symbols["N"] <= 1001, "the test"),))
        return kernels

    monkeypatch.setattr(variants, "compiled", compiled)
    program = hs.compile(doubling(), device="sim")
    program(X[:1001])
    with pytest.raises(hs.LaunchError, match="N = 1003; expected N <= 1001, for the test"):
        program(X[:1003])


@pytest.mark.parametrize("function", [hs.softmax, lambda x: x.T + 1, lambda x: hs.sum(x, axis=0)])
def test_a_size_gets_the_kernels_of_its_plan_whatever_came_before(schedulings, function):
    program, draw = hs.jit(function), random.Random(0)
    specs = [hs.Spec((draw.randint(1, 70), draw.choice((63, 64, 72))), hs.float32) for _ in range(20)]
    found = [chosen(program, spec) for spec in specs]
    assert len(schedulings) < len(specs)
    assert [program.lower(spec)._compiled for spec in specs] == found


def test_a_graph_keeps_a_bounded_number_of_variants(schedulings, monkeypatch):
    monkeypatch.setattr(variants, "VARIANTS", 2)
    for offset in (0, 1, 0, 2, 0):
        chosen(hs.compile(doubling()), vector(1024, offset=offset))
    assert len(schedulings) == 4


def test_a_later_process_compiles_nothing(schedulings, driver, caplog):
    caplog.set_level(logging.INFO, "hopsack")
    for _ in range(2):
        memory_cache.kept.clear()
        variants.kept.clear()
        hs.jit(double)(X)
    assert [message.split()[0] for message in caplog.messages] == ["Scheduled", "Compiled", "Scheduled"]


def test_the_log_says_why_each_scheduling_and_compile_happened(schedulings, driver, caplog):
    caplog.set_level(logging.INFO, "hopsack")
    program = hs.jit(lambda x, *, power: x**power)
    for x, power in [(X[:1001], 2), (X[:1003], 2), (X[:1003], 3), (X[1:1004], 3)]:
        program(x, power=power)
    compiled = r"Compiled 1 new kernel for <lambda> in \d+\.\d+ s, of 1 that it needs\."
    expected = [
        r"Scheduled <lambda>\(float32\[1001\], power=2\) in \d+\.\d+ s, because this is its first call\.",
        compiled,
        r"Scheduled <lambda>\(float32\[1003\], power=3\) .* because these arguments trace to a new graph\.",
        compiled,
        r".* because x.address = 4 left the region of the variant for x.address = 0, in which .*",
        compiled,
    ]
    assert len(caplog.messages) == len(expected)
    for pattern, message in zip(expected, caplog.messages, strict=True):
        assert re.fullmatch(pattern, message)


def test_the_log_names_the_size_that_left_a_region(schedulings, caplog):
    caplog.set_level(logging.INFO, "hopsack")
    for program, clause in [
        (hs.compile(doubling()), "N = 16777216 (axis 0 of x) left the region of the variant for N = 1024"),
        (hs.jit(double), "x.shape[0] = 16777216 left the region of the variant for x.shape[0] = 1024"),
    ]:
        for n in (1024, 2**24):
            chosen(program, vector(n))
        assert clause in caplog.messages[-1]


@pytest.mark.parametrize(
    "make", [lambda: hs.compile(doubling()), lambda: hs.jit(double)], ids=["fusion", "jit"]
)
def test_memory_stays_flat_over_shapes_that_never_repeat(schedulings, driver, monkeypatch, make):
    """A leak of one object a shape would show. Set HOPSACK_TEST_SHAPES=100000 for the long run."""
    from hopsack.runtime.gpu import staging

    monkeypatch.setattr(dispatch, "SIGNATURES", 16)
    monkeypatch.setattr(staging, "run_on_copies", lambda *_: None)  # the stand-in's copies are slow
    program = make()

    def blocks_after(shapes):
        for n in shapes:
            program(np.broadcast_to(X[0], (1000 + n,)))
            for record in (driver.launches, driver.calls, driver.log):
                record.clear()
        gc.collect()
        return sys.getallocatedblocks()

    warm = blocks_after(range(2200))  # enough to fill every bounded cache
    assert blocks_after(range(2200, 2200 + SHAPES)) - warm < 200
