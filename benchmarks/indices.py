"""Times work whose indices come from memory: `python -m benchmarks.indices [workload ...] [--peers ...]`."""

from benchmarks import suite, tables
from benchmarks.measured import measure, plan_of

SUITE = suite.Suite("indices", ("Inductor",), plan_of, measure, tables.INDICES_COLUMNS, tables.indices_cells)

if __name__ == "__main__":
    suite.main(SUITE, __doc__)
