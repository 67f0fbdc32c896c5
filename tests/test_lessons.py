"""The lessons run on both devices, and show what they say that they show."""

import re

import numpy as np
import pytest

import hopsack as hs
from examples import attention_by_hand, matmul_by_hand
from examples.lessons import (
    lesson_1_fusion,
    lesson_2_loops,
    lesson_3_reductions,
    lesson_4_matmul,
    lesson_5_attention,
)
from hopsack.codegen.assemble import assemble
from tests.support.matmuls import integers

LARGE = hs.Spec((4096, 4096), hs.bfloat16)


def printed(lesson, device, capsys):
    """A lesson checks its own results against NumPy."""
    lesson.main(device)
    text = capsys.readouterr().out
    assert text.count("\n== ") == len(lesson.STEPS) and "kernel " in text
    return text


def counts(label, text):
    return [int(count.replace(",", "")) for count in re.findall(rf"^{label}.*?: ([\d,]+)", text, re.M)]


def large_kernel(schedule):
    (kernel,) = hs.compile(lesson_4_matmul.define(), schedule=schedule).lower(LARGE, LARGE).kernels
    return kernel


def test_fusing_saves_a_trip_through_global_memory(device, capsys):
    _, fused, unfused = counts("Sectors", printed(lesson_1_fusion, device, capsys))
    assert 3 * unfused == 5 * fused


def test_coalescing_saves_sectors_and_vectors_widen_loads(device, capsys):
    text = printed(lesson_2_loops, device, capsys)
    column, *others = counts("Sectors", text)
    assert others == [column // 8] * 3
    loads = [{".v4" in load for load in line.split()} for line in re.findall(r"in the PTX: (.*)", text)]
    assert loads == [{False}, {False}, {False, True}, {True}]


def test_threads_that_share_a_row_read_it_coalesced(device, capsys):
    alone, *shared = counts("Sectors", printed(lesson_3_reductions, device, capsys))
    assert alone > 7 * max(shared)


def test_the_matmul_lesson_swizzles_its_bank_conflicts_away(device, capsys):
    plain, swizzled = counts("Bank conflicts", printed(lesson_4_matmul, device, capsys))
    assert plain > swizzled == 0


@pytest.mark.parametrize("step", lesson_4_matmul.STEPS[4:])
def test_a_tensor_core_step_is_exact_over_several_waves_of_ragged_tiles(device, step):
    m, n, k = {"sim": (300, 264, 328), "cuda": (4100, 3080, 328)}[device]
    x, w = integers((m, k)), integers((n, k), seed=1)
    program = hs.compile(lesson_4_matmul.define(), schedule=step, device=device)
    if device == "sim":
        (found,) = program.lower(x, w).simulate(x, w, multiprocessors=2).outputs
    else:
        found = program(x, w)
    exact = x.astype(np.float32) @ w.astype(np.float32).T
    np.testing.assert_array_equal(found.astype(np.float32), exact.astype(x.dtype).astype(np.float32))


@pytest.mark.parametrize("step", lesson_4_matmul.STEPS)
def test_a_matmul_step_assembles_with_no_spill_and_no_complaint(step):
    binary = assemble(large_kernel(step).ptx)
    assert (binary.spill_bytes, binary.messages) == (0, ())


def test_the_last_matmul_step_is_the_matmul_by_hand():
    assert large_kernel(lesson_4_matmul.STEPS[-1]).ptx == large_kernel(matmul_by_hand.schedule).ptx


def test_the_attention_lesson_goes_from_three_kernels_to_one(device, capsys):
    steps = printed(lesson_5_attention, device, capsys).split("\n== ")[1:]
    assert [step.count(" blocks of ") + step.count(" block of ") for step in steps] == [3] + [1] * 9
    assert "+wait for all but 1 wgmma groups" in steps[4] and "+take turn at wgmma" in steps[5]


def test_the_attention_steps_assemble_cleanly_and_end_with_attention_by_hand():
    arrays = [hs.Spec((2, 16, 8192, 128), hs.bfloat16)] * 3

    def ptx(example, schedule):
        return hs.compile(example.define(), schedule=schedule).lower(*arrays).kernels[-1].ptx

    steps = [ptx(lesson_5_attention, step) for step in lesson_5_attention.STEPS[1:]]
    assert len(set(steps)) == len(steps)
    assert {(binary.spill_bytes, binary.messages) for binary in map(assemble, steps)} == {(0, ())}
    assert steps[-1] == ptx(attention_by_hand, attention_by_hand.schedule)
