"""The automatic scheduler, written with the public primitives.

`unflatten`, `split_sums` and `segmentation` cut a fusion into kernels, within the `rules`. `driver` then
hands each to one of the families that `registry` lists.
"""

from hopsack.scheduler.automatic.driver import auto_schedule
from hopsack.scheduler.automatic.one_matmul import schedule_matmul

__all__ = ["auto_schedule", "schedule_matmul"]
