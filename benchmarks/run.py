"""Times Hopsack beside PyTorch: `python -m benchmarks.run [group ...] [--compile] [--out FOLDER]`.

A process for each core first fills the compilers' disk caches. When all have ended, one process times
the workloads in turn. A workload that fails is reported, and the exit status is then 1.
"""

import argparse
import multiprocessing
import os
import time
from importlib.util import find_spec

from benchmarks import compare, contenders, results, tables
from benchmarks.contenders import WORKLOADS

PROCESSES = multiprocessing.get_context("spawn")
"""A forked process cannot use CUDA if its parent has."""
JOB_SECONDS = 90
"""The timing process is given up, as hung or dead, if one workload takes longer than this."""


def run_job(function, *arguments):
    """Some exceptions cannot be unpickled, which would hang a pool, so only their text is sent back."""
    try:
        return function(*arguments)
    except Exception as error:
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


def compile_all(groups, with_compile, seconds):
    """Whatever fails here or is not ready in time is compiled again when its turn comes to be timed."""
    places = [(group, at) for group in groups for at in range(len(WORKLOADS[group]))]
    slow = [(group, at) for group, at in places if with_compile and WORKLOADS[group][at].compiled]
    jobs = [(contenders.compile_inductor, x) for x in slow] + [(contenders.compile_ours, x) for x in places]
    start, count = time.monotonic(), min(len(os.sched_getaffinity(0)), len(jobs))
    with PROCESSES.Pool(count, contenders.start_compiler, [PROCESSES.RLock()]) as pool:
        pending = [pool.apply_async(run_job, (function, *place)) for function, place in jobs]
        for (function, (group, at)), result in zip(jobs, pending, strict=True):
            try:
                result.get(max(0, start + seconds - time.monotonic()))
            except Exception as error:
                print(f"{function.__name__} did not finish {WORKLOADS[group][at].name}: {error!r}")
    print(f"Compiling in {count} processes took {time.monotonic() - start:.0f} s.", flush=True)


class Timer:
    """The process that times. It is replaced if it fails, since a kernel's fault ends its use of CUDA."""

    def __init__(self):
        self.pool = PROCESSES.Pool(1)

    def call(self, function, *arguments):
        return self.pool.apply_async(run_job, (function, *arguments)).get(JOB_SECONDS)

    def restart(self):
        self.pool.terminate()
        self.pool = PROCESSES.Pool(1)

    def row_of(self, group, at, with_compile, quick):
        try:
            return self.call(contenders.row_of, group, at, with_compile, quick)
        except Exception as error:
            self.restart()
            return contenders.failed(WORKLOADS[group][at], error)


def measure_group(timer, group, with_compile, quick):
    rows = []
    print(tables.line(f"**{group}**", "", "", "", ""))
    for at in range(len(WORKLOADS[group])):
        rows.append(timer.row_of(group, at, with_compile, quick))
        print(tables.line(*tables.workload_cells(rows[-1])), flush=True)
    return {"error_at_most": max(row.get("error", 0) for row in rows), "rows": rows}


def chart(run, title, path):
    import matplotlib.pyplot as plt

    speedups = {f"{group}: {name}": x for group in run for name, x in tables.speedups(run[group]).items()}
    figure, axes = plt.subplots(figsize=(8, 1 + 0.2 * len(speedups)), layout="constrained")
    colours = ["tab:blue" if speedup >= 1 else "tab:red" for speedup in speedups.values()]
    axes.bar_label(axes.barh(list(speedups), list(speedups.values()), color=colours), fmt="%.2f", fontsize=7)
    axes.axvline(1, color="black", linewidth=0.7)
    axes.set(title=title, xlabel="fastest peer's time over Hopsack's", ylim=(len(speedups), -1))
    axes.tick_params(labelsize=7)
    figure.savefig(path, dpi=130)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups", nargs="*", metavar="group", help=f"any of {', '.join(WORKLOADS)}; all by default"
    )
    parser.add_argument("--compile", action="store_true", help="add torch.compile as a peer")
    parser.add_argument("--quick", action="store_true", help="three short rounds rather than seven")
    parser.add_argument(
        "--compile-seconds", type=float, default=150, help="start timing after this long at the latest"
    )
    parser.add_argument(
        "--against", type=compare.run_in, metavar="OLD.json", help="show how the speed-ups differ from those"
    )
    results.add_option(parser)
    options = parser.parse_args()
    if unknown := set(options.groups) - set(WORKLOADS):
        parser.error(f"no such group: {', '.join(unknown)}")
    return options


def main():
    options, timer, run = parse_options(), Timer(), {}
    groups = options.groups or list(WORKLOADS)
    machine = results.machine()
    if options.compile:
        timer.pool.apply_async(run_job, [contenders.import_inductor])
    compile_all(groups, options.compile, options.compile_seconds)

    copy = {"copy_terabytes_per_second": timer.call(contenders.copy_bandwidth)}
    print(f"\n{tables.table(tables.WORKLOAD_COLUMNS, [])}")
    for group in groups:
        run[group] = {"machine": machine, **(copy if group == "memory" else {})}
        run[group] |= measure_group(timer, group, options.compile, options.quick)
        has_all_peers = options.compile or not any(workload.compiled for workload in WORKLOADS[group])
        results.record(
            options.out, "run", group, figures=run[group], is_standard=has_all_peers and not options.quick
        )
    timer.pool.terminate()

    if options.against:
        print(f"\n{compare.changes(options.against, run)}")
    print(f"\n{tables.groups(run)}", flush=True)
    failures = [row for group in run.values() for row in group["rows"] if "failure" in row]
    for row in failures:
        print(f"FAILED: {row['name']}: {row['failure']}")
    if options.out and find_spec("matplotlib"):
        chart(run, machine["card"], options.out.with_suffix(".png"))
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
