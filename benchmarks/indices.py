"""Times work whose indices come from memory: `python -m benchmarks.indices [workload ...] [--peers ...]`."""

from benchmarks import suite, tables
from benchmarks.measured import measure

SUITE = suite.Suite(
    "indices",
    compiling_peers=("Inductor",),
    measure=measure,
    columns=tables.INDICES_COLUMNS,
    cells=tables.indices_cells,
)

if __name__ == "__main__":
    suite.main(SUITE, __doc__)
