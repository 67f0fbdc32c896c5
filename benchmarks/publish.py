"""Makes the tables of the README and the manual from results.json: `python -m benchmarks.publish`.

A table's place in a page is between the lines `<!-- figures: NAME -->` and `<!-- end of figures -->`.
"""

import argparse
import re
from pathlib import Path

from benchmarks import models_tables, results, tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/benchmarks.md", ROOT / "docs/lessons.md"]
TABLES = {
    "headlines": (tables.headlines, "run", "attention", "indices", "matmuls", "models"),
    "groups": (tables.groups, "run"),
    "workloads": (tables.workloads, "run"),
    "matmuls": (tables.matmuls, "matmuls"),
    "attention": (tables.attention, "attention"),
    "indices": (tables.indices, "indices"),
    "tuned": (tables.tuned, "tuned"),
    "calibrate": (tables.calibrate, "calibrate"),
    "models": (models_tables.models, "models"),
    "llama": (tables.llama, "llama"),
    "kernels": (tables.kernels, "kernels"),
    "host": (tables.host, "host"),
    "sizes": (tables.sizes, "sizes"),
    "lengths": (tables.lengths, "lengths"),
    "lessons": (tables.lessons, "lessons"),
    "attention lesson": (tables.attention_lesson, "attention lesson"),
}
"""For each name, the function that makes the table, and the sections of the results that it takes.
A table is made if the first of those was measured."""
START, END = re.compile(r"<!-- figures: (.*) -->\n"), "<!-- end of figures -->"


def with_tables(page, recorded):
    """The text of a page with each of its tables made anew."""
    text, *pieces = START.split(page)
    for name, rest in zip(pieces[::2], pieces[1::2], strict=True):
        if name not in TABLES:
            raise SystemExit(f"There is no table named {name}; there are {', '.join(TABLES)}.")
        if rest.count(END) != 1:
            raise SystemExit(f"The table {name} must be closed by one line {END}.")
        make, *sections = TABLES[name]
        is_measured = sections[0] in recorded
        figures = make(*map(recorded.get, sections)) if is_measured else "This has not been measured yet."
        text += f"<!-- figures: {name} -->\n\n{figures}\n\n{rest[rest.index(END) :]}"
    return text


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    recorded = results.load()
    for path in PAGES:
        old = path.read_text(encoding="utf-8")
        if (new := with_tables(old, recorded)) != old:
            path.write_text(new, encoding="utf-8")
            print(f"Rewrote {path.relative_to(ROOT)}.")


if __name__ == "__main__":
    main()
