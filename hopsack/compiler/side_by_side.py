"""Compiles kernels on all of the machine's cores.

Lowering holds Python's lock and llvmlite has one of its own, so PTX is made by worker processes, and by
the calling thread meanwhile. ptxas is a process already, so threads run it. Workers only ever save time:
whatever one fails to do, the calling thread does itself, and so raises any error where the user can see it.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from queue import Empty, SimpleQueue

from hopsack.codegen.assemble import tool_paths
from hopsack.compiler.progress import progress
from hopsack.compiler.unit import Unit, load_emitter
from hopsack.compiler.workers import Worker

_WITHOUT_WORKERS = 2
"""The calling thread makes the PTX of about so many kernels in the time that a worker takes to start."""
_MOST_WORKERS = 31
"""Each takes over 100 MB, and more would only wait for the scheduler."""


def assemble_units(units: Iterable[Unit]) -> None:
    """Assembles those that are not yet. Workers start on the first ones while `units` yields the others."""
    batch = _Batch()
    with progress(batch.describe), closing(batch):
        for unit in units:
            batch.add(unit)
        batch.finish()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Batch:
    def __init__(self) -> None:
        self._units: dict[Unit, None] = {}
        self._waiting: SimpleQueue[Unit | None] = SimpleQueue()
        """The units that lack PTX and that nobody has taken. None tells a worker's thread to end."""
        self._handed_back: SimpleQueue[Unit] = SimpleQueue()
        """Each unit that a worker took, once it has succeeded or failed."""
        self._to_emit = 0
        self._ptxas = ThreadPoolExecutor(cores())
        self._assembling: dict[Unit, Future[object]] = {}
        self._threads: list[threading.Thread] = []
        self._workers: list[Worker] = []
        self._is_closed = False

    def describe(self) -> str:
        units = list(self._units)
        return f"Hopsack is compiling: {sum(bool(unit.assembled) for unit in units)} of {len(units)} kernels"

    def add(self, unit: Unit) -> None:
        if unit.assembled or unit in self._units:
            return
        if not self._units:
            self._ptxas.submit(tool_paths)  # the search can run while LLVM does, and is remembered
        self._units[unit] = None
        if unit.ptx:
            self._assembling[unit] = self._ptxas.submit(unit.assemble)
            return
        self._to_emit += 1
        self._waiting.put(unit)
        if len(self._threads) < min(self._waiting.qsize() - _WITHOUT_WORKERS, cores() - 1, _MOST_WORKERS):
            thread = threading.Thread(target=self._feed_worker, daemon=True)
            thread.start()
            self._threads.append(thread)

    def finish(self) -> None:
        for _ in range(self._to_emit):
            try:
                unit = self._waiting.get_nowait()
            except Empty:
                unit = self._handed_back.get()
            assert unit
            unit.emit()
            if unit not in self._assembling:
                self._assembling[unit] = self._ptxas.submit(unit.assemble)
        self._end_workers()
        for future in self._assembling.values():
            future.result()

    def close(self) -> None:
        self._end_workers()
        self._ptxas.shutdown(cancel_futures=True)

    def _end_workers(self) -> None:
        self._is_closed = True
        for worker in list(self._workers):
            worker.kill()
        for _ in self._threads:
            self._waiting.put(None)
        for thread in self._threads:
            thread.join()

    def _feed_worker(self) -> None:
        with suppress(Exception), closing(Worker()) as worker:
            self._workers.append(worker)
            if not self._is_closed:
                worker.call(load_emitter)  # until then, the calling thread is the quicker way
            while not self._is_closed and (unit := self._waiting.get()):
                try:
                    unit.ptx = unit.ptx or worker.call(unit.job())
                    self._assembling[unit] = self._ptxas.submit(unit.assemble)
                finally:
                    self._handed_back.put(unit)
