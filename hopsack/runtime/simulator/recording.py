"""Records what the first cluster of a kernel does, and in which order, to draw it.

Global memory is blank, so a problem of any size takes no room. An event's `step` comes from the
clocks that find races: it is the first that lies after every event which must precede it. So events
that may overlap share steps, whichever of them the machine happened to run first.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hopsack.ir.dtypes import DType
from hopsack.ir.errors import SimulationError
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import Shared, Value, as_value
from hopsack.ir.launch import Pointer, Scalar, TensorMap, address_symbol
from hopsack.runtime.simulator.bitsets import Array, members, span
from hopsack.runtime.simulator.clocks import ORDER
from hopsack.runtime.simulator.counters import Counters
from hopsack.runtime.simulator.expressions import compile_values
from hopsack.runtime.simulator.launch import make_grid, with_residents
from hopsack.runtime.simulator.machine import Machine
from hopsack.runtime.simulator.memory import GlobalArray
from hopsack.runtime.simulator.program import Action, Program
from hopsack.runtime.simulator.reports import Fault, Site
from hopsack.runtime.simulator.shadow import Access
from hopsack.runtime.simulator.state import Block, Cluster, Group, Predecessor, Wait

Work: TypeAlias = Literal[
    "TMA load", "cp.async", "global load", "wgmma", "shuffle", "shared read", "shared write", "TMA store",
    "global store",
]  # fmt: skip
Signal: TypeAlias = Literal["wait", "arrive", "barrier", "commit", "wgmma wait", "bulk commit", "bulk wait"]

_SIGNALS: dict[type[st.Statement], Signal] = {
    **dict.fromkeys((st.MbarrierWait, st.TimedWait), "wait"),
    **dict.fromkeys((st.MbarrierArrive, st.CpAsyncArrive), "arrive"),
    **dict.fromkeys((st.Barrier, st.ClusterWait), "barrier"),
    st.WgmmaCommit: "commit",
    st.WgmmaWait: "wgmma wait",
    st.BulkCommit: "bulk commit",
    st.BulkWait: "bulk wait",
}
_WORK: dict[type[st.Statement], Work] = {
    st.TmaLoad: "TMA load",
    st.CpAsync: "cp.async",
    st.Wgmma: "wgmma",
    st.Shuffle: "shuffle",
    st.Ldmatrix: "shared read",
    st.Stmatrix: "shared write",
    st.TmaStore: "TMA store",
}
_ANY_POSITION = 2**59
"""The length of a blank array, which is more than any kernel can index."""


@dataclass
class Event:
    """One entry of a lane: a run of like statements, which takes a step, or a signal, which takes none."""

    kind: Work | Signal
    step: int
    time: int
    """The time at which the event began, on the simulator's clock."""
    buffers: dict[str, int]
    """The buffers that the event touches, each with its first element or the slot of its mbarrier.

    A wgmma has its accumulator here, and a hardware barrier its number, under the name "barrier".
    """
    pending: int = 0
    """How many groups the event leaves running, if it is a wait for wgmmas or for bulk copies."""
    count: int = 1

    @property
    def is_work(self) -> bool:
        return self.kind in get_args(Work)

    @property
    def end(self) -> int:
        return self.step + self.is_work


@dataclass(frozen=True)
class Recording:
    lanes: tuple[list[Event], ...]
    """The events of the first block, for each set of threads that was asked for."""
    is_whole: bool
    """Whether the cluster ran to its end."""
    counters: Counters


def record(
    kernel: st.Kernel,
    values: Mapping[str, int],
    lanes: Sequence[range],
    *,
    multiprocessors: int,
    steps: int,
    statements: int,
    integers: int = 0,
) -> Recording:
    """Runs the first cluster of `kernel` without data, and records what each lane of threads does.

    It stops once a lane is `steps` long or so many `statements` have run. `values` are the launch's
    symbols. Integer arrays and scalars hold `integers`, or the most that they can, and all others zeros.
    """
    recorder, counters, arguments = _Recorder(lanes, steps, statements), Counters(), kernel.launch.arguments
    program = _RecordedProgram(kernel.body, recorder)
    memory = {
        a.array: _Blank(a.array, a.dtype, values, integers) for a in arguments if isinstance(a, TensorMap)
    }
    memory |= {a.name: _Blank(a.name, a.dtype, values, integers) for a in arguments if isinstance(a, Pointer)}
    scalars = {a.name: _content(a.dtype, integers) for a in arguments if isinstance(a, Scalar)}
    is_whole = True
    with np.errstate(all="ignore"):
        symbols = with_residents(values, kernel, multiprocessors)
        try:
            grid = make_grid(
                kernel, program, memory, scalars, symbols, counters, Predecessor("the launch before", ())
            )
            if grid.blocks:
                Machine(program, Cluster(grid, 0), "eager", Random(0)).run()
        except _Enough:
            is_whole = False
        except Fault as fault:
            raise SimulationError(f"Kernel {kernel.launch.name}: {fault}") from None
    recorder.settle()
    found = (recorder.lanes.get((0, threads)) for threads in recorder.threads)
    return Recording(tuple(lane.events if lane else [] for lane in found), is_whole, counters)


class _Enough(Exception):
    pass


def _content(dtype: DType, integers: int) -> int:
    return min(integers, int(np.iinfo(dtype.numpy).max)) if dtype.is_integer else 0


class _Blank(GlobalArray):
    """An array of any size, which holds one value throughout and forgets what is written."""

    def __init__(self, name: str, dtype: DType, values: Mapping[str, int], integers: int) -> None:
        super().__init__(name, np.zeros(0, dtype.numpy), written=True)
        self.address = values.get(address_symbol(name).name, 0)
        self.data = as_strided(np.full(1, _content(dtype, integers), self.data.dtype), (_ANY_POSITION,), (0,))

    def read(self, firsts: Array, count: int, access: Access) -> Array:
        return np.full(len(firsts) * count, self.data[0])

    def write(self, firsts: Array, count: int, bits: Array, access: Access) -> None:
        """Does nothing, since the array keeps no data."""

    def update(self, positions: Array, access: Access) -> None:
        """Accepts an atomic at any position, since the array has no bounds."""


@dataclass
class _Lane:
    agents: Array
    events: list[Event] = field(default_factory=list)

    def end_by(self, time: int) -> int:
        known = bisect_right(self.events, time, key=lambda event: event.time)
        return self.events[known - 1].end if known else 0


class _Recorder:
    def __init__(self, lanes: Sequence[range], steps: int, statements: int) -> None:
        self.threads = [span(lane.start, len(lane)) for lane in lanes]
        self.lanes: dict[tuple[int, int], _Lane] = {}
        """The recorded lanes, keyed by the block's rank and the set of threads."""
        self._steps, self._left = steps, statements
        self._waiting: list[tuple[list[Wait], Block, int, Signal, dict[str, int]]] = []

    def before_statement(self) -> None:
        self._left -= 1
        if self._left < 0:
            raise _Enough
        if self._waiting:
            self.settle()

    def settle(self) -> None:
        """Notes the waits that are over, now that their threads know what they waited for."""
        waiting, self._waiting = self._waiting, []
        for entry in waiting:
            if all(wait.over for wait in entry[0]):
                self.note(*entry[1:])
            else:
                self._waiting.append(entry)

    def note_later(self, group: Group, threads: int, kind: Signal, buffers: dict[str, int]) -> None:
        waits = [wait for wait in group.waits if wait.threads & threads]
        self._waiting.append((waits, group.block, threads, kind, buffers))

    def note(
        self, block: Block, threads: int, kind: Work | Signal, buffers: dict[str, int], pending: int = 0
    ) -> None:
        """Adds an event to the lane that holds `threads`."""
        own, time = next(own for own in self.threads if own & threads), block.timeline.tick()
        lane = self.lanes.setdefault((block.rank, own), _Lane(members(own) + block.knowledge.first))
        known = block.knowledge.release(threads)[ORDER]
        step = max(other.end_by(known[other.agents].max()) for other in self.lanes.values())
        event, last = Event(kind, step, time, buffers, pending), lane.events[-1] if lane.events else None
        if event.is_work and last and last.kind == kind:
            last.count, last.buffers = last.count + 1, buffers | last.buffers
        elif event.is_work and step >= self._steps:
            raise _Enough
        else:
            lane.events.append(event)


class _RecordedProgram(Program):
    """A program that notes each event. It is a class apart, so that an ordinary run pays nothing for it."""

    def __init__(self, body: st.Body, recorder: _Recorder) -> None:
        self._recorder = recorder
        super().__init__(body)

    def _add(self, site: Site, action: Action) -> None:
        """Adds an instruction that counts itself.

        Branches and loops count too, so that even an idle loop is cut short.
        """

        def run(group: Group) -> None:
            self._recorder.before_statement()
            action(group)

        super()._add(site, run)

    def _action(self, site: Site) -> Action:
        action, statement, recorder = super()._action(site), site.statement, self._recorder
        kind = _kind(statement)
        places = _places(statement) if kind else {}
        locate = compile_values(list(places.values()), self._registers)
        pending = statement.pending if isinstance(statement, st.BulkWait | st.WgmmaWait) else 0

        def by_lane(group: Group) -> Iterator[tuple[int, dict[str, int]]]:
            found = dict(zip(places, locate(group), strict=True))
            for threads in filter(None, (own & group.active for own in recorder.threads)):
                yield threads, {name: int(group.columns(at, threads)[0, 0]) for name, at in found.items()}

        def run(group: Group) -> None:
            recorder.before_statement()
            if kind == "wait" or kind == "barrier":
                action(group)
                for threads, buffers in by_lane(group):
                    recorder.note_later(group, threads, kind, buffers)
                return
            if kind:
                for threads, buffers in by_lane(group):
                    recorder.note(group.block, threads, kind, buffers, pending)
            action(group)

        return run


def _places(statement: st.Statement) -> dict[str, Value]:
    """What goes into `Event.buffers` for a statement."""
    if isinstance(statement, st.Barrier):
        return {"barrier": statement.name}
    if isinstance(statement, st.Wgmma):
        return {statement.accumulator.name: as_value(statement.first)}
    fields = vars(statement)
    places = {fields["buffer"].name: fields["offset"]} if "buffer" in fields else {}
    return places | ({fields["barrier"].buffer.name: fields["barrier"].slot} if "barrier" in fields else {})


def _kind(statement: st.Statement) -> Work | Signal | None:
    if isinstance(statement, st.Load):
        return "shared read" if isinstance(statement.buffer, Shared) else "global load"
    if isinstance(statement, st.Store | st.Atomic):
        return "shared write" if isinstance(statement.buffer, Shared) else "global store"
    return _WORK.get(type(statement)) or _SIGNALS.get(type(statement))
