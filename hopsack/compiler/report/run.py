"""The run of the simulator that a timeline is drawn from: its lanes, its sizes and its bounds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from hopsack.compiler.report.subject import Shown, Subject
from hopsack.ir.graph.nodes import sizes
from hopsack.ir.index import ZERO, Index
from hopsack.ir.loaded import arrays_in
from hopsack.ir.target import WARPGROUP
from hopsack.ir.tile import statements as t
from hopsack.runtime.checks import broken_fact
from hopsack.runtime.simulator.recording import Recording, record

STEPS = 50
"""The most steps that a timeline draws."""
_SLACK = 24
"""How many steps one lane may get ahead, in the simulator's own order, before the others catch up."""
_STATEMENTS = 32_000
"""How many statements the simulator may run for all the kernels of one page."""
_FEWEST_TRIPS = 10
"""A loop that is shortened for the timeline keeps at least this many iterations."""
_LENGTH = 512
"""What integers in memory hold if zeros would leave a ring unused, as they do when they are lengths."""


@dataclass(frozen=True)
class Run:
    recording: Recording
    lanes: list[tuple[str, range]]
    """The name and the threads of each lane, which is a row of the timeline."""
    cut: dict[str, int]
    """The sizes that were made smaller for this run, with their new values."""
    integers: int
    """What every integer in memory held."""


def run(subject: Subject, shown: Shown) -> Run:
    lanes, cut = list(_lanes(shown.tiled)), _shorter_loops(subject, shown.tiled)

    def run_with(integers: int) -> Run:
        recording = record(
            shown.kernel,
            {**subject.values, **cut},
            [threads for _, threads in lanes],
            multiprocessors=subject.schedule.target.multiprocessors,
            steps=STEPS + _SLACK,
            statements=_STATEMENTS // max(len(subject.shown), 2),
            integers=integers,
        )
        return Run(recording, lanes, cut, integers)

    found = run_with(0)
    used = {name for lane in found.recording.lanes for event in lane for name in event.buffers}
    is_idle = any(
        arrays_in(extent.symbols) and ring.buffers[0].name not in used
        for extent, ring in _ring_loops(shown.tiled.body, None)
    )
    return run_with(_LENGTH) if is_idle else found


def _lanes(kernel: t.TileKernel) -> Iterator[tuple[str, range]]:
    """Producers first. Warpgroups that multiply or take turns do not keep in step, so each has its own."""
    for role in (*kernel.roles[1:], kernel.roles[0]):
        multiplies = any(isinstance(statement, t.Mma) for statement in t.walk(role.body))
        size = WARPGROUP if multiplies else role.threads
        firsts = range(role.first, role.end, size)
        name = role.name if len(kernel.roles) > 1 else "warpgroup" if multiplies else "threads"
        if role is not kernel.roles[0]:
            ring = next(s.ring for s in t.walk(role.body) if isinstance(s, t.Fill))
            name = f"{'early ' * role.is_early}producer of {ring.name}"
        for at, first in enumerate(firsts):
            yield f"{name} {at}" if len(firsts) > 1 else name, range(first, first + size)


def _shorter_loops(subject: Subject, kernel: t.TileKernel) -> dict[str, int]:
    """Sizes at which each ring goes round only a few times in its loop, so that what follows is drawn too.

    Only a size that is free at run time can change, and only to one that the kernels' facts allow.
    """
    free, cut = sizes(subject.schedule.graph).keys(), dict[str, int]()
    counters = [x for x, _ in kernel.grid] + [s.symbol for s in t.walk(kernel.body) if isinstance(s, t.Loop)]
    first_tile = {name: ZERO for counter in counters for name in counter.symbols}
    for loop_extent, ring in _ring_loops(kernel.body, None):
        extent = subject.schedule.facts.knowledge.restore(loop_extent.substitute(first_tile))
        values = {**subject.values, **cut}
        wanted = max(ring.stages + 2, _FEWEST_TRIPS)
        is_free = extent.symbols and extent.symbols <= free
        if not is_free or (trips := int(extent.evaluate(values))) <= 2 * wanted:
            continue
        names = sorted(extent.symbols, key=lambda name: (-values[name], name))
        for name, multiple in product(names, (64, 256, 16, 1)):
            size = -(-values[name] * wanted // (trips * multiple)) * multiple
            smaller = {**values, name: size}
            if 0 < extent.evaluate(smaller) < trips and not broken_fact(subject.compiled.spec, smaller):
                cut[name] = size
                break
    return cut


def _ring_loops(body: t.Body, extent: Index | None) -> Iterator[tuple[Index, t.Ring]]:
    """The extent of the innermost loop around each wait on a ring."""
    for statement in body:
        if isinstance(statement, t.RingStep) and statement.action == "wait" and extent is not None:
            yield extent, statement.ring
        elif isinstance(statement, t.Block):
            yield from _ring_loops(
                statement.body, statement.extent if isinstance(statement, t.Loop) else extent
            )
