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

import hopsack as hs
from benchmarks import results, tables
from benchmarks.workloads import GROUPS

USUAL_GROUPS = ["awkward", "decode"]


def trials_of(workload):
    """The candidates of the workload's first product, as stored. The cost model's pick is the first."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HOPSACK_CACHE_DIR"] = folder  # so that nothing comes from an earlier run
        hs.jit(workload.ours, device="cuda", tune=True)(*workload.inputs())
        for file in Path(folder, "tuning").glob("*.json"):
            return next(iter(json.loads(file.read_text())["products"].values()))
    raise SystemExit(f"{workload.name} was not tuned.")


def row_of(name, trials):
    pick = trials[0]
    if not pick["microseconds"]:
        raise SystemExit(f"The cost model's pick for {name} could not run: {pick['params']}")
    best = min((x for x in trials if x["microseconds"]), key=lambda x: x["microseconds"])
    changed = [f"{key}={value}" for key, value in best["params"].items() if pick["params"].get(key) != value]
    times = {"pick": pick["microseconds"], "tuned": best["microseconds"]}
    return {"name": name, "microseconds": times, "changed": ", ".join(changed)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="group", help="by default awkward and decode")
    parser.add_argument("--trials", type=Path, metavar="FILE", help="a JSON file for every candidate's time")
    results.add_option(parser)
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")

    groups, machine = options.groups or USUAL_GROUPS, results.machine()
    print(tables.table(("Workload", "Model's pick, µs", "Tuned, µs", "Ratio", "What tuning changed"), []))
    trials, rows, ratios = {}, [], []
    for workload in (workload for group in groups for workload in GROUPS[group]):
        trials[workload.name] = trials_of(workload)
        rows.append(row := row_of(workload.name, trials[workload.name]))
        pick, tuned = row["microseconds"].values()
        ratios.append(pick / tuned)
        cells = row["name"], f"{pick:.1f}", f"{tuned:.1f}", f"{pick / tuned:.2f}", row["changed"]
        print(tables.line(*cells), flush=True)
    summary = {
        "workloads": len(rows),
        "geometric_mean": statistics.geometric_mean(ratios),
        "worst": max(ratios),
    }
    figures = {"machine": machine, **summary, "rows": rows}
    print(f"\n{tables.tuned(figures)}")
    results.record(options.out, "tuned", figures=figures, is_standard=groups == USUAL_GROUPS)
    if options.trials:
        options.trials.write_text(json.dumps(trials, indent=1))


if __name__ == "__main__":
    main()
