"""The shared memory that the scheduler reckons with is what the kernel is launched with."""

import re

import pytest

import hopsack as hs
from tests.support.matmuls import biased, product

BF16, FP8 = hs.bfloat16, hs.float8_e4m3fn


def specs(m=1024, n=1536, k=2048, dtype=BF16):
    return hs.Spec((m, k), dtype), hs.Spec((k, n), dtype, strides=(1, k))


A, B = specs()
BIAS, FULL = hs.Spec((1536,), BF16), hs.Spec((1024, 1536), hs.float32)
PROBLEMS = {
    "plain": (product, A, B),
    "one row": (product, *specs(m=1)),
    "ragged rows": (product, *specs(n=1001)),
    "B along N": (product, A, hs.Spec((2048, 1536), BF16)),
    "transposed result": (lambda a, b: (a @ b).T, A, B),
    "bias": (biased, A, B, BIAS),
    "bias and residual": (lambda a, b, bias, x: a @ b + bias + x, A, B, BIAS, FULL),
    "two products": (lambda a, b, c: (a @ b) * (a @ c), A, B, B),
    "two results": (lambda a, b: (y := a @ b, y.astype(hs.float32) * 2), A, B),
    "promoted": (lambda a, b: hs.matmul(a, b, dtype=BF16), *specs(dtype=FP8)),
    "prologue": (lambda a, b: a @ b.astype(BF16), specs(m=16)[0], specs(dtype=hs.int8)[1]),
}
CLUSTER = {"split_k": 2, "split_k_through": "cluster"}
PINS = [
    {},
    {"pingpong": True},
    {"pingpong": True, "store": "staged", "tile": (64, 72, 64), "swap": False},
    {"warp_specialized": False, "split_k": 1, "smem_swizzle": 0},
    {"split_k": 2, "split_k_through": "workspace"},
    CLUSTER | {"tile": (64, 64, 64), "stages": 3, "warp_specialized": False},
    CLUSTER | {"tile": (128, 128, 64), "warpgroups": 2},
    CLUSTER | {"tile": (40, 128, 64), "swap": True, "persistent": True},
]


@pytest.mark.parametrize("pins", PINS, ids=str)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_scheduler_and_the_launch_agree(problem, pins):
    function, *arguments = PROBLEMS[problem]
    plan = hs.jit(function, schedule=hs.MatmulParams(**pins)).lower(*arguments)
    (reckoned,) = re.findall(r"the epilogue take ([\d,]+) bytes of shared memory", plan.explain())
    (kernel,) = (kernel for kernel in plan.kernels if kernel.params)
    assert int(reckoned.replace(",", "")) == kernel.shared_bytes
