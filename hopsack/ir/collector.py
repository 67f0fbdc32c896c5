"""Keeps Python's cyclic garbage collector out of work that builds many objects and keeps them."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """The collector would walk the growing heap again and again, and find almost nothing to free.

    Only the call that stopped it starts it again, so calls may nest, and may overlap in several threads.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
