"""Shows how the speed-ups of `benchmarks.run` changed: `python -m benchmarks.compare OLD.json [NEW.json]`."""

import argparse
from pathlib import Path
from statistics import geometric_mean

from benchmarks import results, tables


def run_in(path):
    """The `run` section of a file that is named on a command line."""
    try:
        return results.load(Path(path))["run"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{path} holds no results of benchmarks.run: {error!r}") from error


def changes(old, new):
    """A table of the groups in `new`. A group's means cover the workloads that both sides measured."""

    def change(before, after):
        return f"{before:.2f}", f"{after:.2f}", f"{after / before - 1:+.1%}"

    rows = []
    for name, group in new.items():
        earlier = {row["name"]: row for row in old.get(name, {"rows": []})["rows"] if "failure" not in row}
        pairs = []
        for row in group["rows"]:
            if "failure" in row:
                rows.append((row["name"], "", "", "", "", "**failed**"))
            elif before := earlier.get(row["name"]):
                pairs.append((before["speedup"], row["speedup"]))
                noise = before["half_range"] + row["half_range"]
                remark = "**slower**" if row["speedup"] < before["speedup"] * (1 - noise) else ""
                if before["microseconds"].keys() != row["microseconds"].keys():
                    remark = "other peers"
                rows.append((row["name"], *change(*pairs[-1]), f"{noise:.1%}", remark))
            else:
                rows.append((row["name"], "", f"{row['speedup']:.2f}", "", "", "new"))
        if pairs:
            means = map(geometric_mean, zip(*pairs, strict=True))
            rows.append((f"**{name}, geometric mean**", *change(*means), "", ""))
    return tables.table(("Workload", "Old speed-up", "New", "Change", "± of both", "Remark"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=run_in)
    parser.add_argument(
        "new", type=run_in, nargs="?", default=str(results.PUBLISHED), help="by default the published results"
    )
    options = parser.parse_args()
    print(changes(options.old, options.new))


if __name__ == "__main__":
    main()
