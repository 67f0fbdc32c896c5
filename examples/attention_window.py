"""Attention with a sliding window and a soft cap: other maths, under the schedule of attention_by_hand.py.

`skip` finds from the mask where each tile's keys begin and end, and the cap is inlined into the scores.
Run it as `python -m examples.attention_window`.
"""

import math

import numpy as np

import hopsack as hs
from examples import attention_by_hand
from examples.attention_by_hand import schedule


def define(window: int, cap: float) -> hs.Fusion:
    """A query sees the `window` keys that end with its own, and no score is beyond plus or minus `cap`."""

    def change(x, m, n):
        return hs.where((n <= m) & (m - n < window), cap * hs.tanh(x * (1 / cap)), -math.inf)

    return attention_by_hand.define(change)


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 400, 128)).astype(hs.bfloat16.numpy)
    y = hs.compile(define(window=100, cap=2), schedule=schedule)(q, k, v).astype(np.float64)
    x = 2 * np.tanh(q.astype(np.float64) @ k.astype(np.float64).mT * 128**-0.5 / 2)
    weights = np.triu(np.tril(np.exp(x)), 1 - 100)
    exact = weights / weights.sum(-1, keepdims=True) @ v.astype(np.float64)
    print(f"relative error {np.linalg.norm(y - exact) / np.linalg.norm(exact):.1e}")
