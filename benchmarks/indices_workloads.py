"""The workloads whose indices come from memory, in bfloat16 unless they say otherwise.

workload = WORKLOADS["grouped-65536"]
inputs = workload.make()
ours, eager = hs.jit(workload.ours)(*inputs), workload.peers["eager"](*inputs)()
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch

import hopsack as hs
from benchmarks.workloads import BF16

PEERS = ("eager", "Inductor")


@dataclass(frozen=True)
class Workload:
    title: str
    inputs: Callable
    """Makes one set of random inputs."""
    ours: Callable
    exact: Callable
    """Takes the inputs before any call has changed them, and gives the right results in new arrays."""
    peers: dict[str, Callable]
    """Each takes a set of inputs, does all that is not timed, and returns a call without arguments."""
    flops: float = 0
    moved: int | None = None
    """The bytes that a call must read and write, if that is not all of its inputs and results."""
    max_error: float = 3e-3
    """Of the norm."""
    is_jit: bool = True
    """Whether `ours` is a function for `hs.jit`. If not, it is called as it is."""

    def make(self, device="cuda"):
        with torch.device(device):
            return self.inputs()


def eager(function):
    return lambda *inputs: partial(function, *inputs)


def inductor(function):
    compiled = cache(lambda: torch.compile(function, dynamic=False, fullgraph=True))
    return lambda *inputs: partial(compiled(), *inputs)


def uneven_ends(rows, groups):
    """The ends of groups whose sizes are log-normal with a sigma of 0.6. Every call gives the same."""
    totals = np.random.default_rng(0).lognormal(sigma=0.6, size=groups).cumsum()
    return torch.tensor(np.rint(totals / totals[-1] * rows), dtype=torch.int32)


def grouped(rows, experts, n, k):
    """The weights lie as [experts, N, K], as those of linear layers do."""

    def inputs():
        x, w = torch.randn(rows, k, dtype=BF16), torch.randn(experts, n, k, dtype=BF16)
        return x, w.mT, uneven_ends(rows, experts)

    def exact(x, w, ends):
        groups = x.tensor_split(ends[:-1].tolist())
        return torch.cat([group.double() @ own.double() for group, own in zip(groups, w, strict=True)])

    return Workload(
        f"Grouped, {rows:,} rows, {experts} experts, N {n}, K {k}",
        inputs,
        lambda x, w, ends: hs.grouped_matmul(x, w, ends),
        exact,
        {"eager": eager(lambda x, w, ends: torch._grouped_mm(x, w, offs=ends))},
        2 * rows * n * k,
    )


GROUPS = {
    "grouped": {
        "grouped-65536": grouped(65536, 128, 1536, 2048),
        "grouped-1024": grouped(1024, 128, 1536, 2048),
        "grouped-8192": grouped(8192, 8, 14336, 4096),
    },
}
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}
