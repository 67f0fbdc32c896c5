"""Hopsack is a compiler and not a template: the fast matmul is one schedule among many."""

import re
from pathlib import Path

import pytest

import hopsack as hs
from hopsack.codegen.emit import emit_ptx
from hopsack.codegen.lower import lower
from tests.support.attention import forward
from tests.support.scheduled import Case, matmul, matmul_case, streamed

PACKAGE = Path(hs.__file__).parent
SOFTMAX = Case(lambda x: hs.softmax(x, axis=1), "MN", fixed="N", tolerance=1e-5, M=44, N=200)


def ptx(s):
    return "\n".join(emit_ptx(kernel) for kernel in lower(s).module.kernels)


@pytest.mark.parametrize("folder", ["ir", "codegen", "runtime"])
def test_nothing_below_the_scheduler_knows_which_scheduler_ran(folder):
    files = list((PACKAGE / folder).rglob("*.py"))
    knows = re.compile(r"MatmulParams|scheduler\.(families|automatic)|schedule\.(choices|notes|tunable)")
    assert files
    assert [file.name for file in files if knows.search(file.read_text())] == []


def causal(q, k, v):
    return hs.attention(q, k, v, causal=True)


AUTOMATIC = {
    "matmul": matmul_case(lambda x, w: hs.gelu(x @ w.T), M=1024, N=1024, K=512),
    "deep matmul": matmul_case(M=64, N=64, K=8192),
    "float32 matmul": matmul_case(dtype=hs.float32),
    "pointwise": Case(lambda x, b: hs.relu(x + b), "MN N", M=300, N=1000),
    "transpose": Case(lambda x: x.T * 2, "MN", M=300, N=1000),
    "softmax": SOFTMAX,
    "total": Case(lambda x: hs.sum(x), "N", N=1_000_000),
    "long logsumexp": Case(lambda x: hs.logsumexp(x), "N", N=200_000),
    "attention": Case(causal, "HMD HND HND", hs.bfloat16, fixed="D", H=2, M=200, N=200, D=32),
    "split keys": Case(causal, "HMD HND HND", hs.bfloat16, fixed="D", H=2, M=2, N=2000, D=32),
    "weighted sum": Case(lambda q, k: hs.exp(q @ k.T) @ k, "MD ND", hs.bfloat16, M=200, N=200, D=32),
}


@pytest.mark.parametrize("name", AUTOMATIC)
def test_an_automatic_schedule_is_nothing_but_its_primitives(name):
    s, replayed = (AUTOMATIC[name].schedule() for _ in range(2))
    hs.auto_schedule(s)
    exec(s.replay(), {"s": replayed, "hs": hs})
    assert ptx(replayed) == ptx(s)


FAST = {
    "multicast": True,
    "specialized": True,
    "stages": 4,
    "in_flight": 1,
    "stmatrix": True,
    "tma_store": True,
    "store_stages": 2,
}
NO_TMA = {"load": None, "multicast": False, "tma_store": False, "store_stages": 0}
# What to change, and what then leaves the PTX.
DROPPED = {
    "multicast": ({"multicast": False}, "multicast::cluster"),
    "specialisation": ({"specialized": False}, "setmaxnreg"),
    "persistence": ({"persistent": False}, None),
    "the ring": ({"stages": 0}, "setmaxnreg"),
    "the ring of stores": ({"store_stages": 0}, "wait_group.read 1"),
    "TMA loads": ({"load": None, "multicast": False}, "mbarrier::complete_tx"),
    "TMA stores": ({"tma_store": False, "store_stages": 0}, "bulk_group"),
    "stmatrix": ({"stmatrix": False}, "stmatrix"),
    "wgmma": ({"wgmma": False, "stmatrix": False}, "wgmma"),
    "everything": ({**NO_TMA, "wgmma": False, "stmatrix": False, "stages": 0}, "mbarrier"),
}


def fast_matmul(**changes):
    case = matmul_case(M=264, N=72, K=88)
    return case, matmul(case.schedule(), tile=(128, 64, 16), **FAST | changes)


def test_the_fast_matmul_has_every_optional_step(device):
    case, s = fast_matmul()
    text = ptx(s)
    assert [mark for _, mark in DROPPED.values() if mark and mark not in text] == []
    case.check(s, device)


@pytest.mark.parametrize("step", DROPPED)
def test_the_fast_matmul_is_right_without(device, step):
    changes, mark = DROPPED[step]
    case, s = fast_matmul(**changes)
    assert mark not in ptx(s) if mark else "resident" not in s.replay()
    case.check(s, device)


@pytest.mark.parametrize("primitive", ["skip", "lag", "stagger", "launch_early", "warp_specialize"])
def test_automatic_attention_is_right_without(device, primitive):
    case = Case(causal, "HMD HND HND", hs.bfloat16, fixed="D", H=1, M=72, N=136, D=16)
    s, replayed, inputs = case.schedule(), case.schedule(), case.inputs()
    hs.auto_schedule(s)
    dropped = {primitive, "lag"} if primitive == "warp_specialize" else {primitive}  # which lag needs
    lines = [line for line in s.replay().splitlines() if not any(f".{x}(" in line for x in dropped)]
    assert f".{primitive}(" in s.replay()
    exec("\n".join(lines), {"s": replayed, "hs": hs})
    forward(*inputs, causal=True)[0].check(hs.compile(replayed, device=device)(*inputs))


def assert_streams_without_a_matmul(s):
    text, (kernel,) = ptx(s), lower(s).tiled
    assert "cp.async.bulk.tensor" in text and "wgmma" not in text
    assert [role.name for role in kernel.roles[1:]] == ["producer of x_shared"]


def test_tma_a_ring_and_specialisation_drive_a_pointwise_kernel(device):
    case = Case(lambda x: x * x - 1, "MN", M=20, N=328)
    s = streamed(case.schedule(), specialized=True, tma_store=True)
    assert_streams_without_a_matmul(s)
    case.check(s, device)


def test_tma_a_ring_and_specialisation_drive_a_row_softmax(device):
    s = SOFTMAX.schedule()
    y = s["y"]
    tile, row = y.split(y.axes[0], 4)
    wave, slot = y.split(tile, s.target.resident_clusters)
    y.reorder(slot, wave).bind(slot, "block").bind(row, "warp")
    for stage in (stage for stage in s.stages if stage.reduce_axes):
        stage.compute_at(y, row).bind(stage.split(stage.reduce_axes[0], 32)[1], "lane")
    rows = s.cache_read("x", "shared").compute_at(y, wave)
    s.warp_specialize(s.circular_buffer([rows.tensorize(rows.axes, hs.tma_load())], stages=3))
    assert_streams_without_a_matmul(s)
    SOFTMAX.check(s, device)
