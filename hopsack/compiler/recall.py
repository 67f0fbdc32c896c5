"""Lets a later process skip the automatic scheduler, which costs about as much as the rest of a compile.

The scheduler's result depends only on the graph, the arrays' sizes and layouts, the target and the
pinned parameters. So its kernels are kept on disk a second time, under those.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache

from hopsack.compiler.cache import disk_cache
from hopsack.compiler.compiled import Compiled
from hopsack.ir.kernel.statements import Module
from hopsack.ir.target import Target

SIGNATURES = 16
"""Of one program, the first so many are kept. Shapes that never repeat would only flush the cache."""


class Recalled:
    """Kernels that are scheduled only if the disk does not have them, or the simulator wants their IR."""

    def __init__(
        self,
        graph_key: str,
        values: Mapping[str, int],
        target: Target,
        pins: object,
        schedule: Callable[[], Compiled],
    ) -> None:
        self._key = f"{graph_key} for {sorted(values.items())} on {target!r} with {pins!r}"
        self._kernels = cache(schedule)
        self._assembled = disk_cache.load(self._key)
        self.spec = (self._assembled or self._kernels()).spec

    def module(self) -> Module:
        return self._kernels().module()

    def cubins(self) -> list[bytes]:
        if self._assembled is None:
            self._assembled = self._kernels().assembled()
            disk_cache.store(self._key, self._assembled)
        return self._assembled.cubins()
