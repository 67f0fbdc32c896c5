"""Schedules a product whose rows go through a softmax or a `logsumexp`, and perhaps a second product, as one kernel.

`chain` finds such stages, and `results` what their kernel stores. `tiling` chooses, `scheduler` applies
that with primitives, and `merge` adds up the parts if the keys were split over blocks.
"""

from hopsack.scheduler.families.attention.family import Attention
from hopsack.scheduler.families.attention.sums_family import WeightedSums

__all__ = ["Attention", "WeightedSums"]
