"""The first MLP block of distilbert/distilgpt2, from its published weights, in bfloat16 as two programs.

Run it with `python examples/distilgpt2_mlp.py`. Fetching the weights needs `pip install '.[examples]'`.
"""

import argparse
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

import hopsack as hs

MODEL = "distilbert/distilgpt2"
BLOCK = "transformer.h.0.mlp"
SHAPES = {
    "c_fc.weight": (768, 3072),
    "c_fc.bias": (3072,),
    "c_proj.weight": (3072, 768),
    "c_proj.bias": (768,),
}
MAX_ERROR = 3e-3


def expand(x, weight, bias):
    return hs.gelu(x @ weight + bias, approximate="tanh")  # GPT-2 stores a weight as [in, out]


def project(hidden, weight, bias):
    return hidden @ weight + bias


def mlp(x, weights, device=None):
    hidden = hs.jit(expand, device=device)(x, weights["c_fc.weight"], weights["c_fc.bias"])
    return hs.jit(project, device=device)(hidden, weights["c_proj.weight"], weights["c_proj.bias"])


def mlp_in_numpy(x, weights):
    """In float64, but for the array between the two programs, which is bfloat16 here too."""
    weights = {name: array.astype(np.float64) for name, array in weights.items()}
    z = x.astype(np.float64) @ weights["c_fc.weight"] + weights["c_fc.bias"]
    hidden = z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))
    return hidden.astype(bfloat16).astype(np.float64) @ weights["c_proj.weight"] + weights["c_proj.bias"]


def relative_error(weights, tokens, device=None):
    """On activations of mean 0 and variance 1, as a layer norm leaves them."""
    weights = {name: array.astype(bfloat16) for name, array in weights.items()}
    x = np.random.default_rng(0).standard_normal((tokens, len(weights["c_fc.weight"]))).astype(bfloat16)
    found, wanted = mlp(x, weights, device).astype(np.float64), mlp_in_numpy(x, weights)
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def from_hub():
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as file:
        return {name: file.get_tensor(f"{BLOCK}.{name}") for name in SHAPES}


def from_folder(folder):
    weights = {name: np.load(Path(folder, f"{name}.npy")) for name in SHAPES}
    for name, array in weights.items():
        if array.shape != SHAPES[name]:
            raise ValueError(f"{name}.npy has shape {array.shape}; expected {SHAPES[name]}")
    return weights


def save(weights, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in weights.items():
        np.save(folder / f"{name}.npy", array)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, metavar="FOLDER", help="read what --save wrote, not the hub")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="also write the block's 18 MiB there")
    parser.add_argument("--device", choices=("cuda", "sim"), help="by default a Hopper GPU if there is one")
    parser.add_argument("--tokens", type=int, default=32, help="rows of the input (default 32)")
    options = parser.parse_args(arguments)
    if options.tokens < 1:
        parser.error(f"--tokens is {options.tokens}; expected 1 or more")
    try:
        weights = from_folder(options.weights) if options.weights else from_hub()
    except (ImportError, OSError, EOFError, ValueError) as error:
        raise SystemExit(f"Cannot read the weights from {options.weights or 'the hub'}: {error}") from None
    try:
        if options.save:
            save(weights, options.save)
        error = relative_error(weights, options.tokens, options.device)
    except (OSError, hs.Error) as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None
    print(f"{MODEL}, {BLOCK}, {options.tokens} tokens: relative error against NumPy {error:.2e}")
    if not error < MAX_ERROR:
        raise SystemExit(f"That is wrong; expected under {MAX_ERROR}.")


if __name__ == "__main__":
    main()
