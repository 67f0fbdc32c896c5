"""Calls workloads of `benchmarks.matmuls` once for a profiler, each followed by its peers that are named.

ncu --profile-from-start off --clock-control none python -m benchmarks.once loss-200 fp8-rows --peers eager
"""

import argparse
from functools import partial

import torch

from benchmarks.workloads.matmuls import PEERS, WORKLOADS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=WORKLOADS, metavar="workload")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[])
    options = parser.parse_args()
    for workload in (WORKLOADS[name] for name in options.names):
        inputs = workload.make()
        peers = (workload.peers[name](*inputs) for name in options.peers if name in workload.peers)
        for call in (partial(workload.program(), *inputs), *peers):
            call()  # which compiles
            with torch.cuda.profiler.profile():
                call()
                torch.cuda.synchronize()


if __name__ == "__main__":
    main()
