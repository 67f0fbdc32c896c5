"""Runs a suite of workloads that are chosen by name, for `benchmarks.attention`, `indices` and `matmuls`.

Hopsack's kernels, and those of a peer that compiles, are first made side by side. Then one process times the
workloads in turn. A workload that fails is reported, the others go on, and the exit status is then 1.
"""

import argparse
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import torch

from benchmarks import results, tables, timing
from benchmarks.contenders import import_inductor
from benchmarks.run import PROCESSES, Timer, run_job

LONG_FLOPS = 2e11
"""A call with so much work takes hundreds of microseconds, so its CUDA graph needs only one for each set."""


@dataclass(frozen=True)
class Suite:
    name: str
    """Its section of the results. The module `benchmarks.NAME_workloads` has GROUPS, WORKLOADS and PEERS."""
    compiling_peers: tuple[str, ...]
    """The peers that compile at their first call, and keep their kernels on disk."""
    compile_ours: Callable
    """Takes a workload and its inputs, and gives the plan of Hopsack's program, if there is one."""
    measure: Callable
    """Takes a workload, the names of the peers and whether to be quick, and gives its figures."""
    columns: tuple[str, ...]
    cells: Callable
    times_compiles: bool = False
    """Whether each workload compiles in a new process with empty caches, and that time is recorded."""

    @property
    def module(self):
        return import_module(f"benchmarks.{self.name}_workloads")


def use_cache(suite, name, caches):
    """A compile that is timed has a disk cache of its own, so that no other has made its kernels before."""
    os.environ["HOPSACK_CACHE_DIR"] = str(Path(caches, name if suite.times_compiles else "all"))


def compile_ours(suite, name, caches):
    """The seconds from tracing to assembled kernels."""
    use_cache(suite, name, caches)
    workload = suite.module.WORKLOADS[name]
    inputs, start = workload.make(), time.perf_counter()
    if plan := suite.compile_ours(workload, inputs):
        binaries_of(plan)
    return time.perf_counter() - start


def compile_peer(suite, name, peer):
    """Fills the peer's caches."""
    from torch._inductor import config

    config.compile_threads = 1  # the other cores have jobs of their own
    workload = suite.module.WORKLOADS[name]
    workload.peers[peer](*workload.make())()


def compile_all(suite, names, peers, caches, seconds):
    """Returns Hopsack's compile times. What fails here or is late is compiled again when it is timed."""
    jobs = {
        (peer, name): (compile_peer, suite, name, peer)
        for peer in suite.compiling_peers
        for name in names
        if peer in peers and peer in suite.module.WORKLOADS[name].peers
    }
    jobs |= {("Hopsack", name): (compile_ours, suite, name, caches) for name in names}
    start, count, done = time.monotonic(), min(len(os.sched_getaffinity(0)), len(jobs)), {}
    with PROCESSES.Pool(count, maxtasksperchild=1 if suite.times_compiles else None) as pool:
        pending = {key: pool.apply_async(run_job, job) for key, job in jobs.items()}
        for key, result in pending.items():
            try:
                done[key] = result.get(max(0, start + seconds - time.monotonic()))
            except Exception as error:
                print(f"{key[0]} did not compile {key[1]}: {error!r}")
    print(f"Compiling in {count} processes took {time.monotonic() - start:.0f} s.", flush=True)
    return {name: done.get(("Hopsack", name)) for name in names}


def binaries_of(plan):
    return plan._compiled.assembled().binaries


def time_beside_peers(workload, calls, ours_for, moved, quick):
    """Times `calls`, which have a call for "ours" and for each peer, on further sets of inputs too.

    `ours_for` is like a peer: it takes a set of inputs, and returns a call. A call moves `moved` bytes.
    """
    sets, calls = timing.sets_for(moved), {name: [call] for name, call in calls.items()}
    for others in (workload.make() for _ in range(sets - 1)):
        for name, made in calls.items():
            made.append((ours_for if name == "ours" else workload.peers[name])(*others))
            made[-1]()  # nothing may compile while a CUDA graph is captured
    options = {"calls": sets} if workload.flops > LONG_FLOPS else {}
    options |= {"rounds": 3, "milliseconds": 8} if quick else {}
    times = timing.samples({name: lambda at, x=x: x[at]() for name, x in calls.items()}, sets, **options)
    medians = {name: statistics.median(found) for name, found in times.items()}
    row = {
        "name": workload.title,
        "microseconds": medians,
        "half_range": (max(times["ours"]) - min(times["ours"])) / 2 / medians["ours"],
        "tflops": workload.flops / medians["ours"] / 1e6,
        "terabytes_per_second": moved / medians["ours"] / 1e6,
    }
    if others := [time for name, time in medians.items() if name != "ours"]:
        row["speedup"] = min(others) / medians["ours"]
    return row


def kernel_figures(plan):
    binaries = binaries_of(plan)
    return {
        "kernels": len(binaries),
        "spill_bytes": sum(binary.spill_bytes for binary in binaries),
        "ptxas_warnings": sorted({warning for binary in binaries for warning in binary.messages}),
    }


def workspace_of(call):
    """The bytes that a call allocates and frees again."""
    torch.cuda.reset_peak_memory_stats()
    _kept = call()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def reason_for(error):
    return f"{type(error).__name__}: {error}".splitlines()[0]


def row_of(suite, name, peers, quick, caches):
    """The workload's figures, or why there are none. It raises only if this process's GPU is unusable."""
    use_cache(suite, name, caches)
    workload = suite.module.WORKLOADS[name]
    try:
        row = suite.measure(workload, peers, quick)
    except Exception as error:
        traceback.print_exc()
        row = {"name": workload.title, "failure": reason_for(error)}
    torch.cuda.synchronize()  # after a kernel's fault, every CUDA call fails
    torch.cuda.empty_cache()
    return row


def parse_options(suite, description):
    parser, module = argparse.ArgumentParser(description=description), suite.module
    known = "; ".join(f"{group} ({', '.join(names)})" for group, names in module.GROUPS.items())
    parser.add_argument(
        "names", nargs="*", metavar="workload", help=f"groups or workloads, by default all: {known}"
    )
    spellings = {peer.lower(): peer for peer in module.PEERS}
    parser.add_argument(
        "--peers",
        nargs="*",
        type=lambda peer: spellings.get(peer.lower(), peer),
        choices=module.PEERS,
        default=module.PEERS,
        help="by default all",
    )
    parser.add_argument("--quick", action="store_true", help="three short rounds rather than seven")
    parser.add_argument(
        "--compile-seconds", type=float, default=90, help="start timing after this long at the latest"
    )
    results.add_option(parser)
    options = parser.parse_args()
    if unknown := set(options.names) - {*module.GROUPS, *module.WORKLOADS}:
        parser.error(f"no such group or workload: {', '.join(unknown)}")
    options.names = list(
        dict.fromkeys(x for name in options.names or module.GROUPS for x in module.GROUPS.get(name, [name]))
    )
    return options


def main(suite, description):
    options, timer, rows = parse_options(suite, description), Timer(), {}
    module = suite.module
    group_of = {name: group for group, names in module.GROUPS.items() for name in names}
    if set(suite.compiling_peers) & set(options.peers):
        timer.pool.apply_async(run_job, [import_inductor])
    machine = results.machine()
    with tempfile.TemporaryDirectory(prefix=f"hopsack-{suite.name}-") as caches:
        seconds = compile_all(suite, options.names, options.peers, caches, options.compile_seconds)
        print(f"\n{tables.table(suite.columns, [])}")
        for name in options.names:
            try:
                row = timer.call(row_of, suite, name, options.peers, options.quick, caches)
            except Exception as error:
                timer.restart()
                row = {"name": module.WORKLOADS[name].title, "failure": reason_for(error)}
            compiling = {"compile_seconds": seconds[name]} if suite.times_compiles else {}
            rows[name] = {"machine": machine, "group": group_of[name], **compiling, **row}
            print(tables.line(*suite.cells(rows[name])), flush=True)
            is_standard = not options.quick and set(module.WORKLOADS[name].peers) <= set(options.peers)
            if options.out or is_standard:
                results.record(options.out, suite.name, name, figures=rows[name])
        timer.pool.terminate()
    print(f"\n{tables.suite_groups(rows)}\n\n{tables.suite_notes(rows)}")
    raise SystemExit(any("failure" in row for row in rows.values()))
