"""Times Hopsack beside PyTorch: `python -m benchmarks.run [group ...] [--compile] [--out FOLDER]`."""

import argparse
import json
import statistics
from pathlib import Path

import torch

import hopsack as hs
from benchmarks import timing
from benchmarks.workloads import GROUPS, matmul
from examples import matmul_by_hand

MAX_ERROR = 3e-3
SHORT_MICROSECONDS = 50
WORKLOADS = {**GROUPS, "by-hand": [matmul(size, size, size) for size in (4096, 8192)]}


def tensors(result):
    return result if isinstance(result, tuple) else (result,)


def error_of(workload, inputs, result):
    exact = (workload.exact or workload.eager)(*(x.double() for x in inputs))
    pairs = zip(tensors(result), tensors(exact), strict=True)
    return max(((found.double() - wanted).norm() / wanted.norm()).item() for found, wanted in pairs)


def inductor(group, workload):
    torch._dynamo.reset()
    mode = None if group == "memory" else "max-autotune-no-cudagraphs"
    return torch.compile(workload.eager, mode=mode, dynamic=False)


def measure(group, workload, with_compile, quick):
    inputs = [workload.make()]
    program = ours = hs.jit(workload.ours, device="cuda")
    peers = {"eager": workload.eager, **workload.peers}
    if group == "by-hand":
        program = hs.compile(matmul_by_hand.define(), schedule=matmul_by_hand.schedule, device="cuda")
        ours, peers = (lambda a, b: program(a, b.T)), {**peers, "automatic": ours}
    if with_compile and workload.compiled:
        peers["compile"] = inductor(group, workload)
    result = ours(*inputs[0])
    error = error_of(workload, inputs[0], result)
    if not error < MAX_ERROR:
        raise SystemExit(f"{workload.name} is wrong: its relative error is {error:.2e}.")
    moved = sum(x.numel() * x.element_size() for x in (*inputs[0], *tensors(result)))
    inputs += [workload.make() for _ in range(timing.sets_for(moved) - 1)]

    def sample(functions):
        calls = {name: lambda at, f=f: f(*inputs[at]) for name, f in functions.items()}
        return timing.samples(calls, len(inputs), **({"rounds": 3, "milliseconds": 8} if quick else {}))

    times = sample({"ours": ours, **peers})
    medians = {name: statistics.median(found) for name, found in times.items()}
    kernels = () if group == "by-hand" else program.lower(*inputs[0]).kernels
    params = next((kernel.params for kernel in kernels if kernel.params), None)
    row = {
        "group": group,
        "name": workload.name,
        "microseconds": medians,
        "spread": (max(times["ours"]) - min(times["ours"])) / medians["ours"],
        "speedup": min(medians[name] for name in peers if name != "automatic") / medians["ours"],
        "error": error,
        "tflops": workload.flops / medians["ours"] / 1e6,
        "terabytes_per_second": moved / medians["ours"] / 1e6,
        "params": params and repr(params),
        "spill_bytes": sum(kernel.spill_bytes for kernel in kernels),
    }
    if params and medians["ours"] < SHORT_MICROSECONDS and not quick:
        late = hs.jit(workload.ours, schedule=hs.MatmulParams(launch_early=False), device="cuda")
        row["without_dependent_launch"] = statistics.median(sample({"ours": late})["ours"])
    return row


def copy_bandwidth():
    arrays = [torch.randn(2**26, device="cuda") for _ in range(2)]
    return 2 * 4 * 2**26 / timing.microseconds({"copy": lambda at: arrays[at].clone()}, 2)["copy"] / 1e6


def line(row):
    times = row["microseconds"]
    peers = ", ".join(f"{name} {time:.1f}" for name, time in times.items() if name != "ours")
    rate = (
        f"{row['tflops']:.0f} TFLOP/s" if row["tflops"] > 100 else f"{row['terabytes_per_second']:.2f} TB/s"
    )
    late = f" ({row['without_dependent_launch']:.1f})" if "without_dependent_launch" in row else ""
    ours = f"{times['ours']:.1f}{late} ± {row['spread'] / 2:.0%}"
    return f"| {row['name']} | {ours} | {peers} | {rate} | {row['speedup']:.2f} |"


def chart(rows, title, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 1 + 0.2 * len(rows)), layout="constrained")
    colours = ["tab:blue" if row["speedup"] >= 1 else "tab:red" for row in rows]
    bars = axes.barh(
        [f"{row['group']}: {row['name']}" for row in rows], [r["speedup"] for r in rows], color=colours
    )
    axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.axvline(1, color="black", linewidth=0.7)
    axes.set(title=title, xlabel="fastest peer's time over Hopsack's", ylim=(len(rows), -1))
    axes.tick_params(labelsize=7)
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups", nargs="*", metavar="group", help=f"any of {', '.join(WORKLOADS)}; all by default"
    )
    parser.add_argument("--compile", action="store_true", help="add torch.compile, which takes minutes")
    parser.add_argument("--quick", action="store_true", help="three short rounds rather than seven")
    parser.add_argument("--out", type=Path, help="a folder for results.json and results.png")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(WORKLOADS):
        parser.error(f"no such group: {', '.join(unknown)}")
    groups = options.groups or list(WORKLOADS)

    title = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    report = {"device": title, "copy_terabytes_per_second": copy_bandwidth(), "rows": []}
    print(f"{title}; a copy moves {report['copy_terabytes_per_second']:.2f} TB/s\n")
    print("| Workload | Hopsack, µs | Peers, µs | Rate | Speed-up |\n|---|---|---|---|---|")
    for group in groups:
        rows = []
        for workload in WORKLOADS[group]:
            rows.append(measure(group, workload, options.compile, options.quick))
            print(line(rows[-1]), flush=True)
            torch.cuda.empty_cache()
        mean = statistics.geometric_mean(row["speedup"] for row in rows)
        print(f"| **{group}, geometric mean** | | | | **{mean:.2f}** |")
        report["rows"] += rows
        if options.out:
            options.out.mkdir(parents=True, exist_ok=True)
            (options.out / "results.json").write_text(json.dumps(report, indent=1))
    if options.out:
        chart(report["rows"], title, options.out / "results.png")


if __name__ == "__main__":
    main()
