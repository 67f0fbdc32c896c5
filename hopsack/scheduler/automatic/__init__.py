"""The automatic scheduler, written with the public primitives.

`split_sums` and `segmentation` cut a fusion into kernels, within the `rules`. `driver` then hands each to
`pointwise`, `transpose`, `rows`, `plain_matmul`, or the tensor cores' scheduler in `scheduler.matmul`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hopsack.scheduler.families.matmul import MatmulParams
    from hopsack.scheduler.primitives.schedule import Schedule

__all__ = ["auto_schedule"]


def auto_schedule(s: Schedule, params: MatmulParams | Mapping[str, MatmulParams] | None = None) -> None:
    """Schedules every stage of `s` for arrays like its examples, and says why in `s.notes`.

    `params` pins choices for every tensor-core product, or for each by its name or that of its result.
    """
    from hopsack.scheduler.automatic.driver import schedule_all  # `scheduler.matmul` imports this package

    schedule_all(s, params)
