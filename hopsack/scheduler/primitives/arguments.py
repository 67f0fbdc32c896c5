"""Checks of the plain arguments that primitives take."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hopsack.ir.errors import ScheduleError


def check_distinct(axes: Sequence[object], primitive: str) -> None:
    if len({id(axis) for axis in axes}) != len(axes):
        raise ScheduleError(f"{primitive} got an axis twice in {list(axes)}.")


def check_list(value: object, what: str) -> None:
    """Refuses an optional argument that is given, and is neither a list nor a tuple."""
    if value is not None and not isinstance(value, list | tuple):
        raise ScheduleError(f"{what} must be a list, not {value!r}.")


def check_count(value: object, what: str, most: int, *, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value <= most:
        raise ScheduleError(f"{what} must be a whole number from {least} to {most:,}, not {value!r}.")
