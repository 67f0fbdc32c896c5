"""Times the matmuls of models beside their peers: `python -m benchmarks.matmuls [workload ...]`."""

from benchmarks import measured, suite, tables
from benchmarks.timing import copy_bandwidth


def measure(workload, peers, quick):
    """A workload without a product is bound by memory, so a plain copy is measured beside it."""
    row = measured.measure(workload, peers, quick)
    return row if workload.flops else row | {"copy_terabytes_per_second": copy_bandwidth()}


SUITE = suite.Suite(
    "matmuls",
    compiling_peers=("Humming", "Inductor"),
    measure=measure,
    columns=tables.MATMULS_COLUMNS,
    cells=tables.matmuls_cells,
)

if __name__ == "__main__":
    suite.main(SUITE, __doc__)
