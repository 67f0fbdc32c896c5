"""How far the cost model's pick is from the tuned one: `python -m benchmarks.tuned [group ...]`.

Both times are the tuner's own, from one run. The least of several noisy times is a little too low,
so a gap of a percent or two means a tie.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

import torch

import hopsack as hs
from benchmarks.workloads import GROUPS


def trials_of(workload):
    """The candidates of the workload's first product, as stored. The cost model's pick is the first."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HOPSACK_CACHE_DIR"] = folder  # so that nothing comes from an earlier run
        hs.jit(workload.ours, device="cuda", tune=True)(*workload.inputs())
        for file in Path(folder, "tuning").glob("*.json"):
            return next(iter(json.loads(file.read_text())["products"].values()))
    raise SystemExit(f"{workload.name} was not tuned.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="group", help="by default awkward and decode")
    parser.add_argument("--out", type=Path, metavar="FILE", help="a JSON file for every candidate's time")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")

    print(f"{torch.cuda.get_device_name()}\n")
    print("| Workload | Model's pick, µs | Tuned, µs | Ratio | What tuning changed |\n|---|---|---|---|---|")
    report, ratios = {}, []
    for workload in (
        workload for group in options.groups or ("awkward", "decode") for workload in GROUPS[group]
    ):
        trials = report[workload.name] = trials_of(workload)
        pick, best = trials[0], min((x for x in trials if x["microseconds"]), key=lambda x: x["microseconds"])
        if not pick["microseconds"]:
            raise SystemExit(f"The cost model's pick for {workload.name} could not run: {pick['params']}")
        ratios.append(pick["microseconds"] / best["microseconds"])
        changed = [
            f"{name}={value}" for name, value in best["params"].items() if pick["params"].get(name) != value
        ]
        print(
            f"| {workload.name} | {pick['microseconds']:.1f} | {best['microseconds']:.1f} | {ratios[-1]:.2f} "
            f"| {', '.join(changed)} |",
            flush=True,
        )
    print(f"| **Geometric mean** | | | **{statistics.geometric_mean(ratios):.2f}** | |")
    if options.out:
        options.out.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
