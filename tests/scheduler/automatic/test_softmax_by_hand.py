"""The example of a softmax with TMA, a ring and warp specialisation."""

import numpy as np

import hopsack as hs
from examples import softmax_by_hand as example
from tests.support.automatic import normal
from tests.support.reference import evaluate


def assert_is_softmax(found, x):
    (expected,) = evaluate(example.define().graph(), x)
    np.testing.assert_allclose(found, expected, rtol=2**-10, atol=2**-24)


def test_it_is_right_with_a_ragged_last_tile(device):
    x = normal(101, example.COLUMNS, dtype=hs.float16)
    assert_is_softmax(hs.compile(example.define(), schedule=example.schedule, device=device)(x), x)


def test_its_ring_wraps_around_and_its_loads_are_tma():
    x = normal(101, example.COLUMNS, dtype=hs.float16)
    plan = hs.compile(example.define(), schedule=example.schedule).lower(x)
    assert_is_softmax(plan.simulate(x, multiprocessors=1).outputs[0], x)
    (kernel,) = plan.kernels
    assert "cp.async.bulk.tensor" in kernel.ptx and "ld.global" not in kernel.ptx
    assert (kernel.block, kernel.spill_bytes) == (32 * (example.ROWS_PER_TILE + 1), 0)


def test_it_runs_as_a_script(capsys):
    example.main()
    assert "Rows sum to" in capsys.readouterr().out
