import pytest

import hopsack as hs
from hopsack.scheduler.analysis.swizzle import bank_conflicts, swizzle_for
from tests.support.matmuls import operands, product


@pytest.mark.parametrize(
    ("columns", "itemsize", "ways", "swizzle"),
    [
        (64, 2, 8, 128),
        (256, 2, 8, 128),
        (96, 2, 4, 64),
        (48, 2, 2, 32),
        (104, 2, 1, 0),
        (32, 4, 8, 128),
        (32, 1, 2, 32),
    ],
)
def test_the_widest_swizzle_that_divides_a_row_is_chosen(columns, itemsize, ways, swizzle):
    assert bank_conflicts((64, columns), itemsize) == ways
    assert swizzle_for(ways) == swizzle


@pytest.mark.parametrize("width", [8, 16, 32, 64])
def test_the_simulator_counts_the_conflicts_that_the_analysis_predicts(width):
    inputs = operands(64, width, 64)

    def conflicts(swizzle):
        pins = hs.MatmulParams(
            tile=(64, width, 64), swap=False, split_k=1, cluster=(1, 1), smem_swizzle=swizzle
        )
        return sum(hs.jit(product, schedule=pins).lower(*inputs).simulate(*inputs).bank_conflicts.values())

    matrices = 64 * width // 64
    assert conflicts(None) == 0
    assert conflicts(0) == matrices * (bank_conflicts((64, width), 2) - 1)


def test_rows_and_ways_that_no_matrix_access_has_are_refused():
    with pytest.raises(hs.ScheduleError, match="rows of 120 bytes"):
        bank_conflicts((64, 60), 2)
    with pytest.raises(hs.ScheduleError, match="1, 2, 4 or 8 ways, not 3"):
        swizzle_for(3)
