"""The hand-written examples, and the one that opens their manual."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from examples import kernel_histogram, kernel_layer, kernel_matmul, kernel_sum
from tests.support.written import launch


def small_integers(*shapes, dtype=np.float32):
    """Sums of these are exact in any order."""
    random = np.random.default_rng(0)
    return [random.integers(-4, 5, shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("block", [100, 256])
def test_the_layer_and_its_gradients(device, block):
    x, w, bias, dy = small_integers((5, 333), (3, 5), 3, (3, 333))
    y, dx, dw, dbias = (np.zeros_like(like) for like in (dy, x, w, bias))
    shape = {"grid": -(-333 // block), "block": block}
    launch(kernel_layer.forward, device, x, w, bias, y, **shape)
    launch(kernel_layer.backward, device, x, w, dy, dx, dw, dbias, **shape)
    for found, wanted in ((y, w @ x + bias[:, None]), (dx, w.T @ dy), (dw, dy @ x.T), (dbias, dy.sum(1))):
        np.testing.assert_array_equal(found, wanted)


def test_the_histogram(device):
    x, counts = np.random.default_rng(0).integers(-300, 300, 5000) / 128 + 1 / 256, np.zeros(64, np.int64)
    x[7] = np.nan
    launch(kernel_histogram.histogram, device, x.astype(np.float32), -2.0, 2.0, counts, grid=3, block=200)
    np.testing.assert_array_equal(counts, np.histogram(x[~np.isnan(x)], 64, (-2, 2))[0])


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_the_sum_in_one_launch(device, dtype):
    (x,), out = small_integers(20_011, dtype=dtype), np.zeros((), dtype)
    blocks = 132 if device == "cuda" else 5
    launch(kernel_sum.total, device, x, np.zeros(blocks, dtype), out, grid=blocks, block=128)
    assert out == x.sum()


def test_the_tiled_matmul(device):
    m, n, k = (1007, 1005, 1023) if device == "cuda" else (71, 69, 63)
    a, b, c = small_integers((3, m, k), (3, k, n), (3, m, n))
    launch(
        kernel_matmul.tiled_matmul, device, a, b, c, grid=kernel_matmul.blocks(c), block=kernel_matmul.THREADS
    )
    np.testing.assert_array_equal(c, a @ b)


def test_the_manual_opens_with_a_kernel_that_works(tmp_path):
    page = Path(__file__).parents[3].joinpath("docs", "kernels.md").read_text()
    (script := tmp_path / "first.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    names = runpy.run_path(str(script))
    np.testing.assert_allclose(
        names["y"], names["x"] / np.linalg.norm(names["x"], axis=1, keepdims=True), 1e-5
    )
