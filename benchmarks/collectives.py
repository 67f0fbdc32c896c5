"""Times kernels for several GPUs against NCCL: `torchrun --nproc-per-node 8 -m benchmarks.collectives`.

Each contender is checked, captured in a CUDA graph and replayed. A time is that of the slowest rank, and the
median of some rounds. The arrays stay in the L2 cache for all alike, as a layer's fresh results would.
"""

import argparse
import os
import statistics

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

import hopsack as hs
from examples import kernel_all_reduce, row_parallel

LENGTHS = (2**12, 2**15, 2**18, 2**21)
"""The elements of each all-reduce."""
LAYERS = ((1, 4096, 2048), (16, 4096, 2048), (128, 8192, 3584))
"""The tokens, the hidden size, and each rank's share of K."""
CALLS, REPLAYS, ROUNDS = 20, 10, 7
"""These are fixed, and not fitted to the time taken, because every rank must make the same calls."""
DTYPE = torch.bfloat16
MAX_ERROR = 2e-2


def parallel_array(*shape):
    shard = symmetric.empty(*shape, dtype=DTYPE, device=torch.device("cuda", torch.cuda.current_device()))
    return hs.ParallelArray(shard, symmetric.rendezvous(shard, dist.group.WORLD))


def random(*shape):
    return torch.randn(shape, dtype=DTYPE, device="cuda")


def summed(x):
    dist.all_reduce(total := x.to(torch.float64, copy=True))
    return total


def all_reduces(length):
    """The right result, and by name a function that computes it."""
    x, out = parallel_array(length), random(length)
    in_place = x.shard.copy_(random(length)).clone()

    def ours():
        kernel_all_reduce.all_reduce(x, out)
        return out

    def nccl():
        dist.all_reduce(in_place)
        return in_place

    return summed(x.shard), {"hopsack": ours, "nccl": nccl}


def layers(tokens, hidden, k):
    x, w, gain = random(tokens, k), random(hidden, k) / k**0.5, random(hidden)
    partial, residual, y = parallel_array(tokens, hidden), random(tokens, hidden), random(tokens, hidden)
    their_residual = residual.clone()

    def ours():
        row_parallel.layer(x, w, partial, residual, gain, y)
        return y

    def nccl():
        dist.all_reduce(product := x @ w.T)
        return torch.nn.functional.rms_norm(their_residual.add_(product), (hidden,), gain, 1e-6)

    total = summed(x.double() @ w.double().T) + residual
    return torch.nn.functional.rms_norm(total, (hidden,), gain.double(), 1e-6), {
        "hopsack": ours,
        "nccl": nccl,
    }


def over_ranks(number):
    """The greatest of the ranks' numbers."""
    dist.all_reduce(greatest := torch.tensor(number, device="cuda"), dist.ReduceOp.MAX)
    return greatest.item()


def captured(function):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        for _ in range(CALLS):
            function()
    return graph


def microseconds(graph):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # brings the ranks into step, and keeps the GPU busy while the rest is queued
    start.record()
    for _ in range(REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return over_ranks(start.elapsed_time(end) * 1000 / (REPLAYS * CALLS))


def measure(expected, contenders):
    for name, function in contenders.items():
        error = ((function() - expected).norm() / expected.norm()).nan_to_num(1.0).item()
        if (error := over_ranks(error)) > MAX_ERROR:
            raise SystemExit(f"{name} is wrong: its relative error is {error:.2e}.")
    graphs = {name: captured(function) for name, function in contenders.items()}
    rounds = [{name: microseconds(graph) for name, graph in graphs.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in graphs}


def table(lengths=LENGTHS, sizes=LAYERS):
    """The lines of a table of times. Every rank must take them all."""
    torch.manual_seed(dist.get_rank())
    multicast = "with" if parallel_array(8).has_multicast else "without"
    yield f"{dist.get_world_size()} x {torch.cuda.get_device_name()}, {multicast} multicast\n"
    yield "| Workload, in bfloat16 | Hopsack, us | NCCL, us | Speed-up |\n|---|---|---|---|"
    workloads = [(f"All-reduce of {length:,}", all_reduces, (length,)) for length in lengths]
    workloads += [(f"Row-parallel layer, {'x'.join(map(str, size))}", layers, size) for size in sizes]
    for name, make, size in workloads:
        ours, nccl = measure(*make(*size)).values()
        yield f"| {name} | {ours:.1f} | {nccl:.1f} | {nccl / ours:.2f} |"


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this with torchrun: torchrun --nproc-per-node GPUS -m benchmarks.collectives")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl", device_id=device)
    for line in table():
        if dist.get_rank() == 0:
            print(line, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
