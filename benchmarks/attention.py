"""Times attention beside its peers: `python -m benchmarks.attention [workload ...] [--peers ...]`.

Hopsack's kernels and FlexAttention's are first compiled side by side. Then one process times the workloads
in turn. A workload that fails is reported, the others go on, and the exit status is then 1.
"""

import argparse
import os
import statistics
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import torch

from benchmarks import results, tables, timing
from benchmarks.attention_workloads import GROUPS, PEERS, WORKLOADS
from benchmarks.contenders import import_inductor, tensors
from benchmarks.run import PROCESSES, Timer, run_job

MAX_ERROR = 6e-3
"""Of the norm. Rounding the weights and the result to bfloat16 costs about 2.4e-3."""
LONG_FLOPS = 2e11
"""A call with so much work takes hundreds of microseconds, so its CUDA graph needs only one for each set."""


def use_own_cache(name, caches):
    """Gives the workload a disk cache of its own, so that no other has made its kernels before it."""
    os.environ["HOPSACK_CACHE_DIR"] = str(Path(caches, name))


def compile_ours(name, caches):
    """The seconds from tracing to assembled kernels."""
    use_own_cache(name, caches)
    program, inputs = WORKLOADS[name].program(), WORKLOADS[name].make()
    start = time.perf_counter()
    binaries_of(program.lower(*inputs))
    return time.perf_counter() - start


def compile_flex(name):
    """Fills Inductor's caches."""
    from torch._inductor import config

    config.compile_threads = 1  # the other cores have jobs of their own
    WORKLOADS[name].peers["Flex"](*WORKLOADS[name].make())()


def compile_all(names, with_flex, caches, seconds):
    """Returns Hopsack's compile times. What fails here or is late is compiled again when it is timed."""
    slow = [name for name in names if with_flex and "Flex" in WORKLOADS[name].peers]
    jobs = {("Flex", name): (compile_flex, name) for name in slow}
    jobs |= {("Hopsack", name): (compile_ours, name, caches) for name in names}
    start, count, done = time.monotonic(), min(len(os.sched_getaffinity(0)), len(jobs)), {}
    with PROCESSES.Pool(count, maxtasksperchild=1) as pool:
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


def distance(found, wanted):
    """The largest relative error, in norm, among pairs of arrays. It is NaN if any is."""
    pairs = zip(found, wanted, strict=True)
    return torch.stack([(x.double() - y).norm() / y.double().norm() for x, y in pairs]).max().item()


def checker(workload, inputs):
    """A function that gives a result's error against float64 on three heads, and raises if it is wrong."""
    batch, heads = inputs[0].shape[:2]
    sample = [(0, 0), (batch // 2, heads // 2 - 1), (batch - 1, heads - 1)]
    exact = [torch.stack(x) for x in zip(*(workload.exact(*head, *inputs) for head in sample), strict=True)]

    def error_of(result):
        error = distance([torch.stack([x[head] for head in sample]) for x in tensors(result)], exact)
        if not error < MAX_ERROR:
            raise ArithmeticError(f"The result is wrong: its relative error is {error:.2e}.")
        return error

    return error_of


def workspace_of(call):
    """The bytes that a call allocates and frees again."""
    torch.cuda.reset_peak_memory_stats()
    _kept = call()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def measure(workload, peers=PEERS, quick=False, program=None):
    """The figures of a workload. `program` takes the place of its own."""
    program, inputs = program or workload.program(), workload.make()
    error_of, result = checker(workload, inputs), tensors(program(*inputs))
    errors, calls, left_out = {"ours": error_of(result)}, {"ours": [partial(program, *inputs)]}, {}
    for name in (name for name in workload.peers if name in peers):
        try:
            theirs = (call := workload.peers[name](*inputs))()
            errors[name], calls[name] = error_of(theirs), [call]
        except Exception as error:
            traceback.print_exc()
            left_out[name] = reason_for(error)
            continue
        if not (apart := distance(result, tensors(theirs))) < 2 * MAX_ERROR:
            raise ArithmeticError(f"Over all heads, the result is {apart:.2e} from that of {name}.")

    moved = sum(x.nbytes for x in (*inputs, *result))
    sets = timing.sets_for(moved)
    for others in (workload.make() for _ in range(sets - 1)):
        for name, made in calls.items():
            made.append(partial(program, *others) if name == "ours" else workload.peers[name](*others))
            made[-1]()  # nothing may compile while a CUDA graph is captured
    options = {"calls": sets} if workload.flops > LONG_FLOPS else {}
    options |= {"rounds": 3, "milliseconds": 8} if quick else {}
    times = timing.samples({name: lambda at, x=x: x[at]() for name, x in calls.items()}, sets, **options)
    medians = {name: statistics.median(found) for name, found in times.items()}
    binaries = binaries_of(program.lower(*inputs))
    row = {
        "name": workload.title,
        "microseconds": medians,
        "half_range": (max(times["ours"]) - min(times["ours"])) / 2 / medians["ours"],
        "tflops": workload.flops / medians["ours"] / 1e6,
        "terabytes_per_second": moved / medians["ours"] / 1e6,
        "errors": errors,
        "kernels": len(binaries),
        "spill_bytes": sum(binary.spill_bytes for binary in binaries),
        "ptxas_warnings": sorted({warning for binary in binaries for warning in binary.messages}),
        "workspace_bytes": workspace_of(calls["ours"][0]),
        "left_out": left_out,
    }
    if others := [time for name, time in medians.items() if name != "ours"]:
        row["speedup"] = min(others) / medians["ours"]
    return row


def reason_for(error):
    return f"{type(error).__name__}: {error}".splitlines()[0]


def row_of(name, peers, quick, caches):
    """The workload's figures, or why there are none. It raises only if this process's GPU is unusable."""
    use_own_cache(name, caches)
    try:
        row = measure(WORKLOADS[name], peers, quick)
    except Exception as error:
        traceback.print_exc()
        row = {"name": WORKLOADS[name].title, "failure": reason_for(error)}
    torch.cuda.synchronize()  # after a kernel's fault, every CUDA call fails
    torch.cuda.empty_cache()
    return row


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    known = "; ".join(f"{group} ({', '.join(names)})" for group, names in GROUPS.items())
    parser.add_argument(
        "names", nargs="*", metavar="workload", help=f"groups or workloads, by default all: {known}"
    )
    spellings = {peer.lower(): peer for peer in PEERS}
    parser.add_argument(
        "--peers",
        nargs="*",
        type=lambda peer: spellings.get(peer.lower(), peer),
        choices=PEERS,
        default=PEERS,
        help="by default all",
    )
    parser.add_argument("--quick", action="store_true", help="three short rounds rather than seven")
    parser.add_argument(
        "--compile-seconds", type=float, default=90, help="start timing after this long at the latest"
    )
    results.add_option(parser)
    options = parser.parse_args()
    if unknown := set(options.names) - {*GROUPS, *WORKLOADS}:
        parser.error(f"no such group or workload: {', '.join(unknown)}")
    options.names = list(
        dict.fromkeys(x for name in options.names or GROUPS for x in GROUPS.get(name, [name]))
    )
    return options


def main():
    options, timer, rows = parse_options(), Timer(), {}
    group_of = {name: group for group, names in GROUPS.items() for name in names}
    if "Flex" in options.peers:
        timer.pool.apply_async(run_job, [import_inductor])
    machine = results.machine()
    with tempfile.TemporaryDirectory(prefix="hopsack-attention-") as caches:
        seconds = compile_all(options.names, "Flex" in options.peers, caches, options.compile_seconds)
        print(f"\n{tables.table(tables.ATTENTION_COLUMNS, [])}")
        for name in options.names:
            try:
                row = timer.call(row_of, name, options.peers, options.quick, caches)
            except Exception as error:
                timer.restart()
                row = {"name": WORKLOADS[name].title, "failure": reason_for(error)}
            rows[name] = {
                "machine": machine,
                "group": group_of[name],
                "compile_seconds": seconds[name],
                **row,
            }
            print(tables.line(*tables.attention_cells(rows[name])), flush=True)
            is_standard = not options.quick and set(WORKLOADS[name].peers) <= set(options.peers)
            if options.out or is_standard:
                results.record(options.out, "attention", name, figures=rows[name])
        timer.pool.terminate()
    print(f"\n{tables.attention_notes(rows)}")
    raise SystemExit(any("failure" in row for row in rows.values()))


if __name__ == "__main__":
    main()
