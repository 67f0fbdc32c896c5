"""The printed schedule and tile IR of typical kernels, and what their PTX must and must not hold.

`pytest tests/test_golden.py --update-golden` writes the files anew.
"""

import re
from pathlib import Path

import pytest

import hopsack as hs
from hopsack.codegen.assemble import assemble
from hopsack.codegen.lower import lower

FOLDER = Path(__file__).parent / "golden"
BF16 = hs.bfloat16
X, W, B = hs.Spec((4096, 4096), BF16), hs.Spec((4096, 4096), BF16), hs.Spec((4096,), BF16)
X16, F8 = hs.Spec((16, 4096), BF16), hs.Spec((4096, 4096), hs.float8_e4m3fn)
K60 = hs.Spec((4096, 60), BF16)


def linear(x, w):
    return x @ w.T


def pins(tile, stages, **others):
    usual = {"swap": False, "pingpong": False, "cluster": (1, 1), "split_k": 1, "tile_group": 8}
    return hs.MatmulParams(tile=tile, stages=stages, **usual | others)


MATMULS = {
    "multicast": (linear, (X, W), pins((128, 256, 64), 4, cluster=(2, 1))),
    "one_loop": (
        linear,
        (X, W),
        pins((128, 128, 64), 3, warp_specialized=False, persistent=False, store="direct"),
    ),
    "pingpong_gelu": (
        lambda x, w, b: hs.gelu(x @ w.T + b, approximate="tanh"),
        (X, W, B),
        pins((128, 128, 64), 5, pingpong=True, epilogue_load="tma"),
    ),
    "cluster_split": (
        linear,
        (X16, W),
        pins((16, 128, 64), 8, swap=True, split_k=4, split_k_through="cluster"),
    ),
    "workspace_split": (linear, (X, W), pins((128, 128, 64), 4, split_k=2, split_k_through="workspace")),
    "swiglu": (lambda x, g, u: hs.silu(x @ g.T) * (x @ u.T), (X, W, W), pins((128, 128, 64), 4)),
    "int8_weights": (
        lambda x, w: x @ w.astype(BF16).T,
        (X16, hs.Spec((4096, 4096), hs.int8)),
        pins((16, 128, 128), 6, swap=True),
    ),
    "fp8": (linear, (F8, F8), pins((128, 128, 128), 4)),
    "cp_async": (linear, (K60, K60), pins((128, 128, 64), 4, load="threads")),
}
KERNELS = {
    **MATMULS,
    "pointwise": (lambda x, b: hs.relu(x + b), (X, B), None),
    "softmax": (lambda x: hs.softmax(x, axis=-1), (X,), None),
    "transpose": (lambda x: x.T, (X,), None),
}


def plan_of(name):
    function, specs, params = KERNELS[name]
    return hs.jit(function, schedule=params).lower(*specs)


@pytest.mark.parametrize("name", KERNELS)
def test_the_schedule_and_the_loop_nest_are_as_recorded(name, request):
    schedule, path = plan_of(name).schedule, FOLDER / f"{name}.txt"
    text = f"{schedule.replay()}\n\n{lower(schedule).loop_nest}\n"
    if request.config.getoption("--update-golden"):
        path.write_text(text)
    assert text == path.read_text()


def loops_of(ptx):
    """The text of each loop that has no other loop of the same kind of work inside it."""
    labels = {match[1]: match.start() for match in re.finditer(r"^(\$L\w+):", ptx, re.M)}
    jumps = [(labels[match[1]], match.end()) for match in re.finditer(r"bra(?:\.uni)?\s+(\$L\w+);", ptx)]
    return [ptx[start:end] for start, end in jumps if start < end]


@pytest.mark.parametrize("name", MATMULS)
def test_the_main_loop_has_wgmma_and_no_division(name):
    ptx = plan_of(name).kernels[0].ptx
    load = "cp.async.ca" if name == "cp_async" else "cp.async.bulk.tensor.2d.shared"
    for instruction in ("wgmma.mma_async", load):
        innermost = min((loop for loop in loops_of(ptx) if instruction in loop), key=len)
        assert not re.search(r"\b(div|rem)\.[su]", innermost)
    binary = assemble(ptx)
    assert binary.spill_bytes == 0 and not binary.messages


def test_a_specialised_kernel_moves_registers_to_its_consumers():
    (kernel,) = plan_of("multicast").kernels
    assert "setmaxnreg.inc.sync.aligned.u32 232" in kernel.ptx and "setmaxnreg.dec" in kernel.ptx
    assert kernel.registers * kernel.block >= 232 * 256 + 40 * 128
