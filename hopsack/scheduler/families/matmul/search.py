"""Finds the fastest geometries for each of many sizes, while pricing only a small part of all pairs.

rough estimate      every geometry at every size
cost model          at each size, the best of those by the rough estimate
cost model          at each size, the best of those again, with multicast in each shape of cluster
"""

from __future__ import annotations

from typing import Any

import numpy as np

from hopsack.scheduler.families.matmul.cost import SHARED_LOADS, Model
from hopsack.scheduler.families.matmul.geometry import Geometries
from hopsack.scheduler.families.matmul.listing import has_steps_to_split, legal_geometries, with_multicast
from hopsack.scheduler.families.matmul.params import MatmulParams
from hopsack.scheduler.families.matmul.traits import Sizes, Traits

_PRICED = 32
"""How many geometries the cost model prices at each size."""
_HOPEFUL = 5
"""Multicast is tried on so many of the best as they are, and of the best if their loads were cheaper."""
_FINALISTS = 3
"""How many geometries each size puts forward."""
_RANKED = 96
"""In a ranking for one size, this takes the place of `_HOPEFUL`."""
_UNPROMISING = 1000
"""The factor on the time of a geometry at a size for which it would not have been listed."""


def finalists(traits: Traits, pins: MatmulParams, sizes: Sizes) -> Geometries:
    """The geometries that are among the very best at one or more of `sizes`."""
    n = range(int(np.min(sizes.n)), int(np.max(sizes.n)) + 1)
    g = legal_geometries(traits, pins, n, int(np.max(sizes.k)), sizes.batch)
    model = Model(g)
    rows = _least(_if_promising(model.rough_microseconds(sizes), model, pins, sizes), _PRICED)
    model = model[rows]
    times = price(model, pins, sizes)
    if not pins.cluster:
        rankings = times, _if_promising(model.microseconds(sizes, SHARED_LOADS), model, pins, sizes)
        hopeful = np.concatenate([_take(rows, _least(x, _HOPEFUL)) for x in rankings])
        kept, places = np.unique(hopeful, return_inverse=True)
        shared, variants = with_multicast(g[kept])
        # A cluster that a geometry cannot have is stood in for by the geometry itself.
        variants = np.where(variants < 0, kept[:, None], len(g) + variants)
        g, rows = (
            g + shared,
            variants[places.reshape(hopeful.shape)].transpose(2, 0, 1).reshape(-1, rows.shape[1]),
        )
        rows = np.concatenate([hopeful, rows])
        used, places = np.unique(rows, return_inverse=True)
        times = price(Model(g[used])[places.reshape(rows.shape)], pins, sizes)
    return g[np.unique(_take(rows, _least_distinct(times, _FINALISTS)))]


def ranking(traits: Traits, pins: MatmulParams, sizes: Sizes) -> tuple[Geometries, list[float]]:
    """All promising geometries for one problem, the best first, and their estimated microseconds."""
    g = legal_geometries(traits, pins, range(sizes.n, sizes.n + 1), sizes.k, sizes.batch)
    if not pins.cluster:
        model = Model(g)
        hopeful = [
            _least(x, _RANKED) for x in (model.microseconds(sizes), model.microseconds(sizes, SHARED_LOADS))
        ]
        g += with_multicast(g[np.unique(hopeful)])[0]
    times = Model(g).microseconds(sizes)[:, 0]
    order = np.argsort(times, kind="stable")
    return g[order], times[order].tolist()


def price(model: Model, pins: MatmulParams, sizes: Sizes) -> Any:
    return _if_promising(model.microseconds(sizes), model, pins, sizes)


def _if_promising(times: Any, model: Model, pins: MatmulParams, sizes: Sizes) -> Any:
    """Geometries are listed for the longest K, so a split may have too few steps at another."""
    if pins.split_k or np.ndim(sizes.k) == 0:
        return times
    return np.where(has_steps_to_split(model.split, model.k, sizes.k), times, times * _UNPROMISING)


def _least(times: Any, count: int) -> Any:
    """For each column, the rows of its `count` least times. Of equal times, the first rows are taken."""
    # Positive floats are ordered as their bits are, so one integer holds a time and then its row.
    keys = np.ascontiguousarray(times.T).view(np.int32).astype(np.int64) << 32 | np.arange(len(times))
    count = min(count, len(times))
    return np.sort(np.partition(keys, count - 1)[:, :count]).T & 0xFFFFFFFF


def _least_distinct(times: Any, count: int) -> Any:
    found, times = [], times.copy()
    for _ in range(count):
        found.append(times.argmin(axis=0))
        times[times == times.min(axis=0)] = np.inf
    return np.array(found)


def _take(rows: Any, places: Any) -> Any:
    return np.take_along_axis(rows, places, axis=0)
