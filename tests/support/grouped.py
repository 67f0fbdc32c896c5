"""Grouped products in NumPy, a group at a time, and ends to try them on."""

from itertools import pairwise

import numpy as np

ENDS = [
    (0, 1, 71, 150),
    (150, 150, 150, 150),
    (0, 0, 0, 0),
    (64, 70, 70, 128),
    (100, 30, -5, 140),
    (-(2**31), 65, 2**31 - 1, 3),
]
"""For 150 rows: groups of no, one and all rows, and ends that fall short, go backwards or overshoot."""


def ends_of(rows, groups):
    """Uneven groups, of which the second is empty, with a few rows left over."""
    ends = np.sort(np.random.default_rng(0).integers(0, rows - 2, groups)).astype(np.int32)
    ends[1] = ends[0]
    return ends


def _groups(ends, rows):
    bounds = np.maximum.accumulate([0, *(min(int(end), rows) for end in ends)])
    return [slice(*pair) for pair in pairwise(bounds)]


def by_rows(x, w, ends):
    result = np.zeros((len(x), w.shape[2]))
    for own, rows in zip(w, _groups(ends, len(x)), strict=True):
        result[rows] = x[rows].astype(np.float64) @ own.astype(np.float64)
    return result


def by_terms(a, b, ends):
    return np.stack(
        [a[:, rows].astype(np.float64) @ b[rows].astype(np.float64) for rows in _groups(ends, len(b))]
    )
