"""The workloads whose indices come from memory, in bfloat16 unless they say otherwise.

workload = WORKLOADS["grouped-65536"]
inputs = workload.make()
ours, eager = hs.jit(workload.ours)(*inputs), workload.peers["eager"](*inputs)()
"""

from functools import partial

import numpy as np
import torch

import hopsack as hs
import hopsack.torch
from benchmarks.measured import Workload, eager, inductor
from benchmarks.workloads import BF16
from examples.expert_layer import CHOSEN, expert_layer

PEERS = ("eager", "Inductor")


def uneven_ends(rows, groups):
    """The ends of groups whose sizes are log-normal with a sigma of 0.6. Every call gives the same."""
    totals = np.random.default_rng(0).lognormal(sigma=0.6, size=groups).cumsum()
    return torch.tensor(np.rint(totals / totals[-1] * rows), dtype=torch.int32)


def exact_grouped(x, w, ends):
    groups = x.tensor_split(ends[:-1].tolist())
    return torch.cat([group.double() @ own.double() for group, own in zip(groups, w, strict=True)])


def grouped(rows, experts, n, k):
    """The weights lie as [experts, N, K], as those of linear layers do."""

    def inputs():
        x, w = torch.randn(rows, k, dtype=BF16), torch.randn(experts, n, k, dtype=BF16)
        return x, w.mT, uneven_ends(rows, experts)

    return Workload(
        f"Grouped, {rows:,} rows, {experts} experts, N {n}, K {k}",
        inputs,
        lambda x, w, ends: hs.grouped_matmul(x, w, ends),
        exact_grouped,
        {"eager": eager(lambda x, w, ends: torch._grouped_mm(x, w, offs=ends))},
        2 * rows * n * k,
    )


def cache_update():
    """One token for each sequence, assigned in PyTorch. Returning the cache costs no kernel."""

    def inputs():
        cache, token = (torch.randn(16, 8, length, 128, dtype=BF16) for length in (4096, 1))
        return cache, token, torch.tensor([1000])

    def assign(cache, token, at):
        cache[:, :, at] = token
        return cache

    return Workload(
        "One token into a cache [16, 8, 4096, 128], under torch.compile",
        inputs,
        torch.compile(assign, backend=hopsack.torch.backend, dynamic=False, fullgraph=True),
        lambda cache, token, at: cache.index_copy(2, at, token),
        {"eager": eager(assign), "Inductor": inductor(assign)},
        moved=2 * 16 * 8 * 128 * 2,
        max_error=0,
        compile=None,
    )


def embedding_gradient(count, rows, width):
    """Float32 rows, at indices that follow Zipf's law. PyTorch's `index_put` also sums in a fixed order."""

    def inputs():
        at = (rows ** torch.rand(count)).long() - 1
        return torch.zeros(rows, width), at, torch.randn(count, width)

    def accumulate(table, at, values):
        return table.index_put((at,), values, accumulate=True)

    return Workload(
        f"Repeatable scatter-add of {count:,} rows of {width} into {rows:,}",
        inputs,
        lambda table, at, values: table.at[at].add(values),
        lambda table, at, values: table.double().index_add(0, at, values.double()),
        {"eager": eager(accumulate)},
        max_error=1e-5,
    )


def layer_in_torch(x, router, gate_up, down, product=lambda x, w, ends: torch._grouped_mm(x, w, offs=ends)):
    """The layer of examples/expert_layer.py. It routes in float32, so that all choose the same experts."""
    shares, chosen = torch.mm(x, router.T, out_dtype=torch.float32).softmax(-1).topk(CHOSEN)
    shares = shares / shares.sum(-1, keepdim=True)
    experts, order = chosen.flatten().int().sort(stable=True)
    numbers = torch.arange(len(router), device=x.device, dtype=torch.int32)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    gate, up = product(x[order // CHOSEN], gate_up.mT, ends).chunk(2, dim=1)
    rows = product(torch.nn.functional.silu(gate) * up, down.mT, ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (rows[places.view_as(chosen)] * shares[:, :, None]).sum(1).to(rows.dtype)


def layer(tokens, experts=128, width=2048, hidden=768):
    def inputs():
        shapes = (experts, 2 * hidden, width), (experts, width, hidden)
        weights = (torch.randn(shape, dtype=BF16) * shape[-1] ** -0.5 for shape in shapes)
        # Small whole numbers make the router's sums exact, so that no two contenders break a tie differently.
        x, router = (torch.randint(-2, 3, [rows, width]).to(BF16) for rows in (tokens, experts))
        return x, router / 64, *weights

    used = experts * (1 - (1 - CHOSEN / experts) ** tokens)
    return Workload(
        f"Expert layer, {tokens:,} tokens",
        inputs,
        expert_layer,
        partial(layer_in_torch, product=exact_grouped),
        {"Inductor": inductor(layer_in_torch)},
        2 * tokens * CHOSEN * 3 * width * hidden,
        moved=round(used * 3 * width * hidden + 2 * tokens * width) * BF16.itemsize,
        max_error=8e-3,
    )


def running_sum(shape, axis, dtype=BF16):
    """The terms are mostly zeros, since eager PyTorch rounds each partial sum to bfloat16."""

    def inputs():
        return (torch.randint(-1, 2, shape, dtype=dtype) * (torch.rand(shape) < 256 / shape[axis]),)

    return Workload(
        f"`cumulative_sum` of {list(shape)} along axis {axis}{_unless_bfloat16(dtype)}",
        inputs,
        lambda x: hs.cumulative_sum(x, axis=axis),
        lambda x: x.double().cumsum(axis),
        {"eager": eager(lambda x: x.cumsum(axis))},
    )


def sorting(shape, dtype=BF16):
    """Both the values and the indices, as PyTorch returns."""
    return Workload(
        f"`sort` of {list(shape)}{_unless_bfloat16(dtype)}",
        lambda: ((torch.randn(shape) * 1000).to(dtype),),
        lambda x: (hs.sort(x), hs.argsort(x)),
        lambda x: tuple(x.sort(stable=True)),
        {"eager": eager(lambda x: tuple(x.sort(stable=True)))},
        max_error=0,
    )


def top(shape, k, dtype=BF16):
    """The greatest elements differ, since PyTorch takes any of equals."""

    def inputs():
        places = torch.rand(shape).topk(k).indices
        return (
            torch.randn(shape, dtype=dtype).scatter(
                -1, places, 8 + torch.arange(k).to(dtype).expand_as(places)
            ),
        )

    return Workload(
        f"`top_k` {k} of {list(shape)}{_unless_bfloat16(dtype)}",
        inputs,
        lambda x: hs.top_k(x, k),
        lambda x: tuple(x.topk(k)),
        {"eager": eager(lambda x: tuple(x.topk(k)))},
        max_error=0,
    )


def router(tokens, experts=128, k=8):
    def ours(logits):
        weights, chosen = hs.top_k(hs.softmax(logits, axis=-1), k)
        return weights / hs.sum(weights, axis=-1, keepdims=True), chosen

    def theirs(logits):
        weights, chosen = logits.softmax(-1).topk(k)
        return weights / weights.sum(-1, keepdim=True), chosen

    return Workload(
        f"Router, top {k} of {experts}, {tokens:,} tokens, float32",
        lambda: (torch.rand(tokens, experts).argsort() / 16,),
        ours,
        theirs,
        {"eager": eager(theirs), "Inductor": inductor(theirs)},
    )


def by_expert(count, experts=128):
    return Workload(
        f"`argsort` of {count:,} numbers of {experts} experts, int64",
        lambda: (torch.randint(experts, (count,)),),
        lambda x: hs.argsort(x & experts - 1),
        lambda x: x.argsort(stable=True),
        {"eager": eager(lambda x: x.argsort(stable=True))},
        max_error=0,
    )


def _unless_bfloat16(dtype):
    return "" if dtype is BF16 else f", {str(dtype).removeprefix('torch.')}"


GROUPS = {
    "scatter": {"cache-update": cache_update(), "scatter-add": embedding_gradient(2**20, 32768, 128)},
    "grouped": {
        "grouped-65536": grouped(65536, 128, 1536, 2048),
        "grouped-1024": grouped(1024, 128, 1536, 2048),
        "grouped-8192": grouped(8192, 8, 14336, 4096),
    },
    "layer": {"layer-16": layer(16), "layer-8192": layer(8192)},
    "scans": {
        "scan-rows": running_sum((8192, 8192), 1),
        "scan-rows-float32": running_sum((8192, 8192), 1, torch.float32),
        "scan-rows-int32": running_sum((8192, 8192), 1, torch.int32),
        "scan-columns": running_sum((8192, 8192), 0),
        "scan-long": running_sum((2**26,), 0),
        "scan-long-float32": running_sum((2**26,), 0, torch.float32),
        "scan-long-int64": running_sum((2**26,), 0, torch.int64),
        "top-k": top((16, 128256), 50),
        "top-k-float32": top((16, 128256), 50, torch.float32),
        "sort-rows": sorting((4096, 1024)),
        "sort-rows-float32": sorting((4096, 1024), torch.float32),
        "sort-rows-int64": sorting((4096, 1024), torch.int64),
        "sort-long-float32": sorting((2**22,), torch.float32),
        "router-16": router(16),
        "router-8192": router(8192),
        "by-expert-128": by_expert(128),
        "by-expert-65536": by_expert(65536),
    },
}
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}
