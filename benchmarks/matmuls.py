"""Times the matmuls of models beside their peers: `python -m benchmarks.matmuls [workload ...]`."""

from benchmarks import measured, suite, tables
from benchmarks.contenders import copy_bandwidth


def measure(workload, peers, quick=False):
    """A workload without a product is bound by memory, so a plain copy is measured beside it."""
    row = measured.measure(workload, peers, quick)
    return row if workload.flops else row | {"copy_terabytes_per_second": copy_bandwidth()}


SUITE = suite.Suite(
    "matmuls",
    ("Humming", "Inductor"),
    measured.plan_of,
    measure,
    tables.MATMULS_COLUMNS,
    tables.matmuls_cells,
)

if __name__ == "__main__":
    suite.main(SUITE, __doc__)
