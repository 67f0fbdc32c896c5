"""Makes the tables of the README and the manual from results.json: `python -m benchmarks.publish`.

A table's place in a page is between the lines `<!-- figures: NAME -->` and `<!-- end of figures -->`.
"""

import argparse
import re
from pathlib import Path

from benchmarks import results, tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/benchmarks.md", ROOT / "docs/lessons.md"]
TABLES = {
    "headlines": ("run", tables.headlines),
    "groups": ("run", tables.groups),
    "workloads": ("run", tables.workloads),
    "attention": ("attention", tables.attention),
    "indices": ("indices", tables.indices),
    "tuned": ("tuned", tables.tuned),
    "calibrate": ("calibrate", tables.calibrate),
    "llama": ("llama", tables.llama),
    "kernels": ("kernels", tables.kernels),
    "host": ("host", tables.host),
    "sizes": ("sizes", tables.sizes),
    "lengths": ("lengths", tables.lengths),
    "lessons": ("lessons", tables.lessons),
    "attention lesson": ("attention lesson", tables.attention_lesson),
}
"""For each name, the section of the results that it shows and the function that makes it."""
START, END = re.compile(r"<!-- figures: (.*) -->\n"), "<!-- end of figures -->"


def with_tables(page, recorded):
    """The text of a page with each of its tables made anew."""
    text, *pieces = START.split(page)
    for name, rest in zip(pieces[::2], pieces[1::2], strict=True):
        if name not in TABLES:
            raise SystemExit(f"There is no table named {name}; there are {', '.join(TABLES)}.")
        if rest.count(END) != 1:
            raise SystemExit(f"The table {name} must be closed by one line {END}.")
        section, make = TABLES[name]
        figures = make(recorded[section]) if section in recorded else "This has not been measured yet."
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
