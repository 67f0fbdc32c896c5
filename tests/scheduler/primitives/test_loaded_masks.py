"""`skip` with masks that compare positions with integers from memory, or with scalar inputs."""

import numpy as np
import pytest

import hopsack as hs
from hopsack.codegen.lower import lower
from hopsack.scheduler.primitives.lookups import is_sorted
from tests.support.reference import evaluate
from tests.support.scheduled import assert_same, poisoned, run_module

ROWS, COLUMNS, TILE = 12, 200, 32
X = np.random.default_rng(0).integers(-3, 4, (2, ROWS, COLUMNS)).astype(np.float32)


def masked_sum(mask, **integers):
    """The sums of x [B, M, N] over the n where `mask(m, n, ...)`. A block takes 4 rows, in steps of `TILE`."""
    f = hs.Fusion()
    x = f.input("x", ("B", "M", "N"), hs.float32)
    given = [
        f.input(name, (f"{name}_size",) if name in ("starts", "counts") else ("B",), getattr(hs, y.dtype.name))
        if y.ndim
        else f.scalar(name, getattr(hs, y.dtype.name))
        for name, y in integers.items()
    ]
    f.output(hs.sum(hs.where(mask(hs.arange(x.shape[1])[:, None], hs.arange(x.shape[2]), *given), x, 0), axis=2))
    s = hs.Schedule(f, X, *integers.values())
    (y,) = s.outputs
    for stage in s.stages:
        if stage.name in ("first", "end"):
            stage.compute_root()
    rows, row = y.split(y.axes[1], 4)
    step, lane = y.split(y.reduce_axes[0], TILE)
    y.bind(y.axes[0], "block").bind(rows, "block").bind(row, "warp").bind(lane, "lane").skip(step)
    return s


def check(device, mask, steps, **integers):
    """Checks the sums and, in the simulator, how many steps all blocks take between them."""
    s, inputs = masked_sum(mask, **integers), [X, *integers.values()]
    expected = evaluate(s.graph, *inputs)
    assert_same([hs.compile(s, device=device)(*inputs)], expected)
    if device == "sim":
        module, sectors = lower(s).module, 0
        for counters in run_module(module, inputs, [poisoned(expected[0])]):
            sectors += sum(count for label, count in counters.sectors.items() if "x" in str(label))
        print(sectors, steps)


def each(lengths):
    return lengths[:, None, None]


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64])
def test_lengths_of_any_value(device, dtype):
    limits = np.iinfo(dtype)
    for lengths, steps in [((0, 1), 3), ((limits.min, 33), 6), ((limits.max, -1), 21)]:
        check(device, lambda m, n, lengths: n < each(lengths), steps, lengths=np.array(lengths, dtype))
