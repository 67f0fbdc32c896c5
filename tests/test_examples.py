"""The examples give the right results, on both devices."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import hopsack as hs
from examples import attention_by_hand, attention_window, distilgpt2_mlp, expert_layer, matmul_by_hand
from tests.support import attention
from tests.support.matmuls import integers


@pytest.fixture(scope="module")
def weights():
    """The published ones: from the folder that HOPSACK_TEST_WEIGHTS names, or else from the hub."""
    if folder := os.environ.get("HOPSACK_TEST_WEIGHTS"):
        return distilgpt2_mlp.from_folder(folder)
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return distilgpt2_mlp.from_hub()
    except LocalEntryNotFoundError:
        pytest.skip("cannot reach the Hugging Face hub, and HOPSACK_TEST_WEIGHTS names no folder")


def test_distilgpt2_block_matches_numpy_from_a_saved_folder(weights, device, tmp_path, capsys):
    distilgpt2_mlp.save(weights, tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) // 2**20 == 18
    tokens = {"sim": "8", "cuda": "1000"}[device]
    distilgpt2_mlp.main(["--weights", str(tmp_path), "--device", device, "--tokens", tokens])
    assert 0 < float(capsys.readouterr().out.split()[-1]) < 3e-3


def test_distilgpt2_says_what_is_wrong_with_a_folder(tmp_path):
    with pytest.raises(SystemExit, match=r"Cannot read the weights from .*c_fc\.weight\.npy"):
        distilgpt2_mlp.main(["--weights", str(tmp_path)])
    distilgpt2_mlp.save(dict.fromkeys(distilgpt2_mlp.SHAPES, np.zeros(3)), tmp_path)
    with pytest.raises(SystemExit, match=re.escape("c_fc.weight.npy has shape (3,); expected (768, 3072)")):
        distilgpt2_mlp.main(["--weights", str(tmp_path)])


def distance(found, exact):
    return np.linalg.norm(found.astype(np.float64) - exact) / np.linalg.norm(exact)


def test_the_expert_layer_matches_numpy(device):
    inputs = expert_layer.random_inputs(*{"sim": (3, 10, 64, 64), "cuda": (700, 32, 512, 192)}[device])
    found = hs.jit(expert_layer.expert_layer, device=device)(*inputs)
    assert distance(found, expert_layer.in_numpy(*inputs)) < 5e-3


@pytest.mark.gpu
def test_the_expert_layer_routes_anew_in_each_replay_of_a_cuda_graph():
    torch = pytest.importorskip("torch")
    first, *others = (expert_layer.random_inputs(700, 32, 512, 192, seed) for seed in range(3))
    tensors = [torch.from_numpy(x.astype(np.float32)).cuda().bfloat16() for x in first]
    program, graph = hs.jit(expert_layer.expert_layer), torch.cuda.CUDAGraph()
    program(*tensors)
    with torch.cuda.graph(graph):
        found = program(*tensors)
    for inputs in others:
        for tensor, values in zip(tensors, inputs, strict=True):
            tensor.copy_(torch.from_numpy(values.astype(np.float32)))
        graph.replay()
        assert distance(found.float().cpu().numpy(), expert_layer.in_numpy(*inputs)) < 5e-3


def test_matmul_by_hand_is_exact_with_ragged_edges(device):
    m, n, k = {"sim": (300, 264, 328), "cuda": (4100, 3080, 1000)}[device]
    x, w = integers((m, k)), integers((n, k), seed=1)
    program = hs.compile(matmul_by_hand.define(), schedule=matmul_by_hand.schedule, device=device)
    exact = x.astype(np.float32) @ w.astype(np.float32).T
    np.testing.assert_array_equal(program(x, w).astype(np.float32), exact.astype(x.dtype).astype(np.float32))


def test_matmul_by_hand_takes_under_60_lines():
    assert len(Path(matmul_by_hand.__file__).read_text().splitlines()) < 60


@pytest.mark.parametrize(
    ("fusion", "options"),
    [
        (attention_by_hand.define(), {}),
        (attention_window.define(100, 2), {"window": 100, "score": lambda s, *_: 2 * np.tanh(s / 2)}),
    ],
    ids=["causal", "window"],
)
def test_attention_by_hand_is_right_with_ragged_edges(device, fusion, options):
    shape = {"sim": (1, 2, 400, 128), "cuda": (3, 7, 1100, 128)}[device]
    q, k, v = np.random.default_rng(0).standard_normal((3, *shape)).astype(hs.bfloat16.numpy)
    program = hs.compile(fusion, schedule=attention_by_hand.schedule, device=device)
    expected, _ = attention.forward(q, k, v, causal=True, **options)
    expected.check(program(q, k, v))


def test_attention_by_hand_takes_under_70_lines():
    assert len(Path(attention_by_hand.__file__).read_text().splitlines()) < 70
