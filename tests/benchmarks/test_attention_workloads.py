"""Each kind of attention workload states the same maths for Hopsack as for its check, and has a table."""

import pytest

import hopsack as hs
from benchmarks import tables
from tests.support.automatic import fusion_of
from tests.support.reference import evaluate

torch = pytest.importorskip("torch")

from benchmarks import measured  # noqa: E402
from benchmarks.workloads import attention as workloads  # noqa: E402

EQUAL, GROUPED = workloads.Shape(2, 4, 24, 16), workloads.Shape(2, 4, 24, 16, key_heads=2)
SMALL = [
    workloads.forward(EQUAL),
    workloads.forward(GROUPED, causal=True),
    workloads.capped_window(GROUPED, window=5, cap=2),
    workloads.alibi(EQUAL),
    workloads.biased(EQUAL),
    workloads.packed((9, 1, 14), heads=4, size=16),
    workloads.decode(GROUPED),
    workloads.paged(GROUPED, page=8),
    workloads.backward(EQUAL, causal=True),
]


@pytest.mark.parametrize("workload", SMALL, ids=lambda workload: workload.title)
def test_the_check_accepts_our_result_and_refuses_a_wrong_one(workload):
    torch.manual_seed(0)
    inputs = workload.make("cpu")
    arrays = [
        x.float().numpy().astype(hs.bfloat16.numpy) if x.dtype is torch.bfloat16 else x.numpy()
        for x in inputs
    ]
    found = evaluate(fusion_of(workload.ours, *arrays).graph(), *arrays)
    result, exact = tuple(torch.tensor(x.astype("float32")) for x in found), workload.exact(*inputs)
    assert measured.error_of(workload, result, exact) > 0
    result[-1][-1, -1] *= 1.05
    with pytest.raises(ArithmeticError, match="The result is wrong"):
        measured.error_of(workload, result, exact)


@pytest.mark.parametrize("name", workloads.GROUPS["examples"])
def test_an_example_launches_as_its_automatic_peer_does(name):
    workload, arrays = workloads.WORKLOADS[name], [hs.Spec((2, 16, 8192, 128), hs.bfloat16)] * 3
    (ours,), (theirs,) = (x.lower(*arrays).kernels for x in (workload.program("sim"), hs.jit(workload.ours)))
    assert (ours.grid, ours.block, ours.shared_bytes) == (theirs.grid, theirs.block, theirs.shared_bytes)
    for instruction in ("wgmma.mma_async", "wgmma.wait_group", "ex2.approx", "cp.async.bulk.tensor"):
        assert ours.ptx.count(instruction) == theirs.ptx.count(instruction) > 0


def test_the_table_shows_failures_spills_and_rows_without_a_peer():
    common = {"machine": {"card": "H100"}, "group": "plain", "compile_seconds": 1.5}
    alone = common | {
        "name": "a",
        "microseconds": {"ours": 10},
        "half_range": 0.01,
        "tflops": 600,
        "kernels": 1,
    }
    alone |= {"errors": {"ours": 2e-3}, "workspace_bytes": 2**19, "spill_bytes": 0, "ptxas_warnings": []}
    beside = alone | {
        "name": "b",
        "microseconds": {"ours": 10, "cuDNN": 12},
        "speedup": 1.2,
        "spill_bytes": 8,
    }
    beside |= {"errors": {"ours": 2e-3, "cuDNN": 4e-3}, "left_out": {"Flex": "OSError"}}
    text = tables.attention({"a": alone, "b": beside, "c": common | {"name": "c", "failure": "Error: No."}})
    assert text.splitlines()[2:-2] == [
        "| a | 10.0 ± 1% | | 600 TFLOP/s | | 2.0e-03 | 1 | 0.5 | 1.5 |",
        "| b | 10.0 ± 1% | cuDNN 12.0 | 600 TFLOP/s | 1.20 | 2.0e-03 (0.50) | 1 | 0.5 | 1.5 |",
        "| c | **failed** | | | | | | | |",
        "",
        "The speed-ups of 1 plain workloads have a geometric mean of 1.20, and the least is 1.20.",
        "b: Flex is left out after OSError.",
        "b: 8 bytes spill.",
        "c: it failed with Error: No.",
    ]
