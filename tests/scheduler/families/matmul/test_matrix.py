"""The regression matrix: a pairwise cover of the scheduler's parameters, shapes and operand orders."""

import itertools
import random

import pytest

import hopsack as hs
from tests.support.matmuls import ORDERS, biased, check, integers, operands, params_of, product

SHARING = {
    "alone": {},
    "persistent": {"persistent": True},
    "multicast": {"cluster": (2, 1)},
    "pingpong": {"pingpong": True, "persistent": True},
    "swapped": {"swap": True},
    "cluster split": {"split_k": 2, "split_k_through": "cluster"},
    "workspace split": {"split_k": 2, "split_k_through": "workspace"},
}
FACTORS = {
    "order": ORDERS,
    "width": (16, 32, 64, 104, 128, 192, 256),
    "store": ("tma", "direct", "staged"),
    "specialized": (False, True),
    "stages": (1, 2, 3, 4, 5, 6),
    "bias": (False, True),
    "shape": ((384, 256, 128), (504, 136, 248), (256, 264, 64)),
    "sharing": tuple(SHARING),
}
SHARED_BYTES = 232_448


def refusal(row):
    """Why a row cannot run, worked out apart from the scheduler; None if it can."""
    width, sharing = row["width"], row["sharing"]
    if sharing == "pingpong" and width == 256:
        return "each thread would hold"
    if sharing == "pingpong" and width == 192 and row["store"] != "tma":
        return "each thread would hold"
    if sharing == "pingpong" and not row["specialized"]:
        return "pingpong needs persistent and warp_specialized"
    if sharing == "cluster split" and row["store"] != "direct":
        return 'needs store="direct"'
    if row["stages"] * (128 + width) * 128 >= SHARED_BYTES:
        return "bytes of shared memory"
    return None


def is_close_to_full(row):
    """Whether the epilogue's share of shared memory decides if it fits."""
    return 0 < SHARED_BYTES - row["stages"] * (128 + row["width"]) * 128 < 35_000


def pairwise_cover():
    """Greedily covers every pair of values: with rows that run if it can, else with refused ones."""
    chance, rows = random.Random(0), []
    pool = [{name: chance.choice(values) for name, values in FACTORS.items()} for _ in range(1500)]
    pool = [(row, set(itertools.combinations(row.items(), 2))) for row in pool if not is_close_to_full(row)]
    covered = set()
    for options in ([entry for entry in pool if not refusal(entry[0])], pool):
        while (best := max(options, key=lambda entry: len(entry[1] - covered)))[1] - covered:
            rows.append(best[0])
            covered |= best[1]
    return rows


@pytest.mark.parametrize("row", pairwise_cover(), ids=lambda row: "-".join(map(str, row.values())))
def test_each_combination_is_exact_or_refused(row, device):
    inputs = operands(*row["shape"], row["order"]) + ((integers(row["shape"][1:2]),) if row["bias"] else ())
    pins = {"persistent": False, "pingpong": False, "cluster": (1, 1), "split_k": 1, "swap": False}
    pins |= SHARING[row["sharing"]] | {"store": row["store"], "stages": row["stages"]}
    pins |= {"warp_specialized": row["specialized"]}
    pins["tile"] = (row["width"], 128, 64) if pins["swap"] else (128, row["width"], 64)
    function = biased if row["bias"] else product
    if reason := refusal(row):
        with pytest.raises(hs.ScheduleError, match=reason):
            check(function, inputs, device, **pins)
    else:
        assert pins.items() <= params_of(check(function, inputs, device, **pins)).pinned().items()
