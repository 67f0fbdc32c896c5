"""One of the processes of `test_ranks_on_gpu.py`: `python -m tests.runtime.gpu.ranks RANK COUNT STORE`.

All use GPU 0, and take turns on it. Each case makes hundreds of calls with no wait on the host between them,
on inputs that change from call to call, and compares every result with gloo's.
"""

import faulthandler
import os
import sys
import time
import traceback
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

import hopsack as hs
from examples import kernel_all_reduce, row_parallel
from tests.support import parallel

GPU = torch.device("cuda", 0)
CALLS, LENGTH, BLOCKS, THREADS = 200, 2**20, 128, 256
TOKENS, HIDDEN, K = 200, 4096, 512
SECONDS = 110
"""A process that is still running after so long shows where it is, and ends."""
shards, handles = [], []
"""All are kept, so that the ranks cannot differ in which memory is used again."""


def allocate(*shape, dtype=torch.float32):
    shards.append(shard := symmetric.empty(*shape, dtype=dtype, device=GPU))
    handles.append(symmetric.rendezvous(shard, dist.group.WORLD))
    return shard, handles[-1]


def integers(*shape, most=9):
    """On the host, and different on each rank."""
    return torch.randint(-most, most + 1, shape).float()


def summed_by_gloo(x):
    dist.all_reduce(total := x.clone())
    return total.to(GPU)


def check_every_call(call, calls=CALLS):
    """`call` takes a step, and says of each element whether it is right."""
    wrong = torch.stack([(~call(step)).sum() for step in range(calls)]).tolist()
    assert not any(wrong), f"wrong elements, by call: { {at: n for at, n in enumerate(wrong) if n} }"


def check_sum(x, out, run):
    """`run` must leave in `out` the sum of `x` over the ranks."""
    first = integers(len(x))
    total, first = summed_by_gloo(first), first.to(GPU)

    def call(step):
        x.copy_(first + step % 50)
        run()
        return out == total + step % 50 * dist.get_world_size()

    check_every_call(call)


def captured(run):
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


def all_reduce():
    """Of a view with a ragged end, between PyTorch's barriers, and while one of its signals is raised."""
    whole, handle = allocate(LENGTH + 16, dtype=torch.bfloat16)
    x, other = hs.ParallelArray(whole[8:-5], handle), 1 - handle.rank
    out = torch.empty_like(x.shard)

    def run():
        handle.put_signal(other, 1)
        kernel_all_reduce.all_reduce(x, out)
        handle.wait_signal(other, 1)
        handle.barrier()

    check_sum(x.shard, out, run)


def all_reduce_in_a_graph():
    x = hs.ParallelArray(*allocate(LENGTH))
    out = torch.empty_like(x.shard)
    check_sum(x.shard, out, captured(lambda: kernel_all_reduce.all_reduce(x, out)))


def row_parallel_layer(in_a_graph):
    """The products are integers below 256, so only the norm is rounded."""
    xs, w, first = integers(3, TOKENS, K, most=1), integers(HIDDEN, K, most=1), integers(TOKENS, HIDDEN)
    totals, first, gain = summed_by_gloo(xs @ w.T), first.to(GPU), torch.rand(HIDDEN).bfloat16().to(GPU)
    totals += first
    assert totals.abs().max() < 256
    normed = torch.nn.functional.rms_norm(totals.double(), (HIDDEN,), gain.double(), 1e-6)
    xs, w = xs.bfloat16().to(GPU), w.bfloat16().to(GPU)
    x, residual, y = xs[0].clone(), first.bfloat16(), first.bfloat16()
    product = hs.ParallelArray(*allocate(TOKENS, HIDDEN, dtype=torch.bfloat16))
    run = partial(row_parallel.layer, x, w, product, residual, gain, y)
    run = captured(run) if in_a_graph else run

    def call(step):
        x.copy_(xs[step % 3])
        residual.copy_(first)
        run()
        return (residual == totals[step % 3]) & y.double().isclose(normed[step % 3], 2**-8 + 2**-16, 0)

    check_every_call(call)


def sum_by(name, *, debug=False):
    function, constants, cluster = parallel.SUMS[name]
    kernel, buffer = hs.kernel(function, debug=debug), hs.ParallelArray(*allocate(LENGTH))
    x, out = torch.empty_like(buffer.shard), torch.empty_like(buffer.shard)
    run = partial(kernel, buffer, x, out, *constants, grid=BLOCKS, block=THREADS, cluster=cluster)
    check_sum(x, out, run)


def collectives():
    kernel, buffer = hs.kernel(parallel.collectives), hs.ParallelArray(*allocate(4))
    xs = integers(3, BLOCKS * THREADS)
    dist.all_gather(gathered := [torch.empty_like(xs) for _ in range(dist.get_world_size())], xs)
    expected = [parallel.expected_collectives(x, THREADS) for x in torch.stack(gathered, 1).numpy()]
    xs, expected = xs.to(GPU), torch.from_numpy(np.stack(expected)).to(GPU)
    out = torch.empty_like(expected[0])

    def call(step):
        kernel(buffer, xs[step % 3], out, grid=BLOCKS, block=THREADS)
        return out == expected[step % 3]

    check_every_call(call, CALLS // 4)  # each has eight exchanges


def refusals():
    (shard, handle), (small, small_handle) = allocate(LENGTH), allocate(16)
    for message, arguments, options in [
        ("not the handle's own buffer", (small, handle), {}),
        ("spans 4,194,304 bytes, but the handle's buffer has", (shard, small_handle), {}),
        ("The shard is on the host", (shard.cpu(), handle), {}),
        ("no multicast pointer", (shard, handle), {"multicast": True}),
    ]:
        with pytest.raises(hs.LaunchError, match=message):
            hs.ParallelArray(*arguments, **options)


def different_views():
    """Each rank must tell, under debug, that the other's shard is of another length."""
    whole, handle = allocate(4096)
    x = hs.ParallelArray(whole[: 4096 - 8 * handle.rank], handle)
    kernel = hs.kernel(kernel_all_reduce.one_shot.__wrapped__, debug=True)
    with pytest.raises(hs.LaunchError, match=f"The shards of rank {x.rank} and rank {1 - x.rank} differ"):
        kernel(x, torch.empty_like(x.shard), grid=2, block=THREADS)


def time_out():
    """Rank 1 never launches, and rank 0 must say so. With its flags cleared, the array then serves again."""
    x = hs.ParallelArray(*allocate(4096))
    out = torch.zeros_like(x.shard.fill_(1))
    if x.rank == 0:
        with (
            mock.patch("hopsack.codegen.instrument.RANK_TIMEOUT_SECONDS", 1),
            pytest.raises(hs.LaunchError, match="Rank 0 timed out after 1 s: rank 1 did not signal"),
        ):
            hs.kernel(kernel_all_reduce.one_shot.__wrapped__, debug=True)(x, out, grid=2, block=THREADS)
    dist.barrier()
    handles[-1].get_signal_pad(x.rank, dtype=torch.int32).zero_()
    torch.cuda.synchronize()
    dist.barrier()
    kernel_all_reduce.all_reduce(x, out)
    assert (out == 2).all()


CASES = {
    "refusals": refusals,
    "all-reduce": all_reduce,
    "row-parallel layer": partial(row_parallel_layer, False),
    **{name: partial(sum_by, name) for name in parallel.SUMS},
    "collectives": collectives,
    "ring under debug": partial(sum_by, "ring", debug=True),
    "all-reduce in a graph": all_reduce_in_a_graph,
    "row-parallel layer in a graph": partial(row_parallel_layer, True),
    "different views": different_views,
    "time-out": time_out,
}


def passes(name, case):
    """Runs a case, which must also leave every flag down."""
    print(f"{name}: ", end="", flush=True)
    start = time.perf_counter()
    try:
        case()
        torch.cuda.synchronize()
        dist.barrier()
        pad = handles[-1].get_signal_pad(dist.get_rank(), dtype=torch.int32).cpu()
        assert not pad.any(), f"raised flags: {pad.nonzero().flatten().tolist()}"
    except (Exception, pytest.fail.Exception):
        traceback.print_exc()
        names = "rank world_size device buffer_ptrs buffer_size offset multicast_ptr signal_pad_ptrs"
        for handle in handles[-1:]:
            print({x: getattr(handle, x, None) for x in [*names.split(), "signal_pad_size"]}, flush=True)
        return False
    print(f"passed in {time.perf_counter() - start:.1f} s", flush=True)
    return True


def main(rank, count, store):
    faulthandler.dump_traceback_later(SECONDS, exit=True)
    torch.cuda.set_device(GPU)
    torch.manual_seed(rank)
    torch.set_num_threads(2)
    backend = "gloo" if count > 1 else "nccl"  # which takes no two ranks on one GPU
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=count)
    if count > 1:
        return all([passes(name, case) for name, case in CASES.items()])  # noqa: C419, to run them all
    from benchmarks.collectives import table

    print(*table([2**12], [(16, 4096, 512)]), sep="\n")
    return True


if __name__ == "__main__":
    is_right = main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    sys.stdout.flush()
    os._exit(0 if is_right else 1)  # PyTorch's clean-up would wait for the other rank
