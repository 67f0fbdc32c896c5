"""Runs a suite of workloads that are chosen by name, for `benchmarks.attention`, `indices` and `matmuls`.

Hopsack's kernels, and those of a peer that compiles, are first made side by side. Then one process times the
workloads in turn. A workload that fails is reported, the others go on, and the exit status is then 1.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import torch

from benchmarks import results, tables, timing
from benchmarks.contenders import import_inductor
from benchmarks.processes import Timer, compile_side_by_side

LONG_FLOPS = 2e11
"""A call with so much work takes hundreds of microseconds, so its CUDA graph needs only one for each set."""


@dataclass(frozen=True)
class Suite:
    name: str
    """Its section of the results. The module `benchmarks.workloads.NAME` has GROUPS, WORKLOADS and PEERS."""
    compiling_peers: tuple[str, ...]
    """The peers that compile at their first call, and keep their kernels on disk."""
    measure: Callable
    """Takes a workload, the names of the peers and whether to be quick, and gives its figures."""
    columns: tuple[str, ...]
    cells: Callable
    """Takes a workload's figures, and gives its row of the table."""
    times_compiles: bool = False
    """Whether each workload compiles in a new process with empty caches, and that time is recorded."""

    @property
    def module(self):
        return import_module(f"benchmarks.workloads.{self.name}")


def use_cache(suite, name, caches):
    """A compile that is timed has a disk cache of its own, so that no other has made its kernels before."""
    os.environ["HOPSACK_CACHE_DIR"] = str(Path(caches, name if suite.times_compiles else "all"))


def compile_ours(suite, name, caches):
    """The seconds from tracing to assembled kernels."""
    use_cache(suite, name, caches)
    workload = suite.module.WORKLOADS[name]
    inputs, start = workload.make(), time.perf_counter()
    if workload.compile:
        binaries_of(workload.program().lower(*inputs))
    else:
        workload.ours(*inputs)
    return time.perf_counter() - start


def compile_peer(suite, name, peer):
    """Fills the peer's caches."""
    from torch._inductor import config

    config.compile_threads = 1  # the other cores have jobs of their own
    workload = suite.module.WORKLOADS[name]
    workload.peers[peer](*workload.make())()


def compile_all(suite, names, peers, caches, seconds):
    """Returns Hopsack's compile time for each workload, or None where it did not finish."""
    jobs = {
        f"{name} with {peer}": (compile_peer, suite, name, peer)
        for peer in suite.compiling_peers
        for name in names
        if peer in peers and peer in suite.module.WORKLOADS[name].peers
    }
    jobs |= {name: (compile_ours, suite, name, caches) for name in names}
    done = compile_side_by_side(jobs, seconds, maxtasksperchild=1 if suite.times_compiles else None)
    return {name: done.get(name) for name in names}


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
    options |= timing.QUICK if quick else {}
    times = timing.samples({name: lambda at, x=x: x[at]() for name, x in calls.items()}, sets, **options)
    row = {"name": workload.title, **timing.figures_of(times, workload.flops, moved)}
    medians = row["microseconds"]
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


def measure(suite, name, peers, quick, caches):
    use_cache(suite, name, caches)
    return suite.measure(suite.module.WORKLOADS[name], peers, quick)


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
        timer.start(import_inductor)
    machine = results.machine()
    with tempfile.TemporaryDirectory(prefix=f"hopsack-{suite.name}-") as caches:
        seconds = compile_all(suite, options.names, options.peers, caches, options.compile_seconds)
        print(f"\n{tables.table(suite.columns, [])}")
        for name in options.names:
            workload = module.WORKLOADS[name]
            row = timer.row_of(workload.title, measure, suite, name, options.peers, options.quick, caches)
            compiling = {"compile_seconds": seconds[name]} if suite.times_compiles else {}
            rows[name] = {"machine": machine, "group": group_of[name], **compiling, **row}
            print(tables.line(*suite.cells(rows[name])), flush=True)
            is_standard = not options.quick and set(workload.peers) <= set(options.peers)
            if options.out or is_standard:
                results.record(options.out, suite.name, name, figures=rows[name])
        timer.close()
    print(f"\n{tables.suite_groups(rows)}\n\n{tables.suite_notes(rows)}")
    raise SystemExit(any("failure" in row for row in rows.values()))
