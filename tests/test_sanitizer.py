"""NVIDIA's compute-sanitizer finds nothing in one kernel of each family."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hopsack as hs
from tests.support import attention as exact
from tests.support.automatic import normal
from tests.support.chained import ChainedCase, chained
from tests.support.checked_programs import CASES, run_checked
from tests.support.matmuls import biased, check, integers, operands, product

HUNG_SECONDS = 120
"""After this long, a run shows where each of its threads stands, and fails."""


def run_each_family():
    tile = {"tile": (128, 64, 64), "split_k": 1, "swap": False}
    inputs = *operands(264, 136, 200), integers((136,))
    for pins in (
        {**tile, "cluster": (1, 1), "warp_specialized": False, "store": "direct"},
        {**tile, "cluster": (2, 1), "pingpong": False},
        {**tile, "cluster": (1, 1), "pingpong": True, "epilogue_load": "tma"},
        {"split_k": 3, "split_k_through": "cluster"},
        {"split_k": 2, "split_k_through": "workspace"},
    ):
        check(biased, inputs, "cuda", **pins)
    check(product, operands(136, 137, 60), "cuda", load="threads", store="staged", split_k=1)
    check(product, operands(136, 136, 272, dtype=hs.float8_e4m3fn), "cuda")
    check(
        lambda a, b: a @ b.astype(hs.bfloat16),
        (inputs[0], integers((200, 144), hs.int8)),
        "cuda",
        prologue=True,
    )
    check(product, operands(137, 75, 61, dtype=hs.float32), "cuda")
    for warpgroups in (2, 3):
        layer = ChainedCase()
        layer.check(chained(layer.schedule(), warpgroups=warpgroups), "cuda")
    check(lambda x: x + 1, (integers((37, 101)),), "cuda")
    check(lambda x: x.T, (integers((200, 136)),), "cuda")
    check(lambda x: hs.sum(x, axis=0), (integers((4100, 72), hs.float32),), "cuda")
    for queries, keys in ((200, 300), (3, 1100)):  # the second splits its keys over blocks
        q, k, v = (normal(2, length, 64, dtype=hs.float16) for length in (queries, keys, keys))
        program = hs.jit(lambda q, k, v: hs.attention(q, k, v, causal=True), device="cuda")
        exact.forward(q, k, v, causal=True)[0].check(program(q, k, v))
    for length in (1000, 70_000, 140_000):
        check(lambda x: hs.softmax(x, axis=-1), (integers((3, length), hs.float32),), "cuda", tolerance=1e-5)


def run_case(number):
    for seed in range(4):
        run_checked(CASES[number], seed, scale=1)


CALLS = {"families": "run_each_family()"} | {x.__name__: f"run_case({at})" for at, x in enumerate(CASES)}


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", CALLS)
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_the_sanitizer_is_silent(tool, kernels):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    code = (
        f"import faulthandler; faulthandler.dump_traceback_later({HUNG_SECONDS}, exit=True); "
        f"from tests import test_sanitizer; test_sanitizer.{CALLS[kernels]}"
    )
    # If the tool follows child processes, it can hang when several threads start ptxas at once.
    options = "--tool", tool, "--error-exitcode", "1", "--target-processes", "application-only"
    command = ["compute-sanitizer", *options, sys.executable, "-c", code]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parents[1], timeout=HUNG_SECONDS + 10
    )
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    assert result.returncode == 0 and "ERROR SUMMARY: 0 errors" in result.stdout, (
        result.stdout + result.stderr
    )
