"""Times attention beside its peers: `python -m benchmarks.attention [workload ...] [--peers ...]`."""

from benchmarks import suite, tables
from benchmarks.measured import measure

SUITE = suite.Suite(
    "attention",
    compiling_peers=("Flex",),
    measure=measure,
    columns=tables.ATTENTION_COLUMNS,
    cells=tables.attention_cells,
    times_compiles=True,
)

if __name__ == "__main__":
    suite.main(SUITE, __doc__)
