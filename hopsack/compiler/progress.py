"""Shows on a terminal how far a long compile has come."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.2
_ERASE = "\r\x1b[K"
_line = threading.Lock()
"""Held by the one compile that shows its progress, of several that are nested or in threads."""


@contextmanager
def progress(describe: Callable[[], str]) -> Iterator[None]:
    """Keeps one line on stderr up to date once the block has run for a while, and erases it at the end."""
    stream, finished = sys.stderr, threading.Event()
    if not _is_terminal(stream):
        yield
        return

    def show() -> None:
        if finished.wait(QUIET_SECONDS) or not _line.acquire(blocking=False):
            return
        try:
            print(_ERASE + describe(), end="", file=stream, flush=True)
            while not finished.wait(_REFRESH_SECONDS):
                print(_ERASE + describe(), end="", file=stream, flush=True)
            print(_ERASE, end="", file=stream, flush=True)
        finally:
            _line.release()

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty()
    except (AttributeError, ValueError):  # servers replace stderr with a logger or None, or close it
        return False
