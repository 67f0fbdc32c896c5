"""Proves which of the loads that `load_early` asks for may start while the launch before is still running.

    launch 1: h = f(x)
    launch 2: y = h @ w.T      =>      w's tiles load at once, and h's after the wait for launch 1

A launch lets the next one start only after its own wait, so at most the one just before is still running.
What that one does not write is final. Names tell this, although arrays share memory: an output overwrites
only an input that no later kernel reads, and a temporary keeps its bytes from its first use to its last.

The launch just before may be skipped, so the proof goes back to one that is sure to run. If there is none,
anything may be running, and every load waits.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from hopsack.ir.index import ZERO, Index, product, symbol
from hopsack.scheduler.primitives.queries import is_input, updated_input
from hopsack.scheduler.primitives.stage import Stage, decisions_of, home_of, schedule_of, sharing_of


def prove_early_loads(
    launches: Iterable[Sequence[Stage]],
    kernels: Mapping[Stage, Sequence[Sequence[Stage]]],
    root_of: Mapping[Stage, Stage],
) -> frozenset[Stage]:
    """The stages that may load early. The arguments are as in `Placement`, with the roots of each launch."""
    proved, before = set(), list[tuple[Sequence[Stage], set[Stage]]]()
    for roots in launches:
        stages = [stage for root in roots for nest in kernels[root] for stage in nest]
        for tile in (stage for stage in stages if decisions_of(stage).loads_early):
            read, sizes = set(_arrays_read(tile, root_of)), _sizes_while_loading(tile, root_of[tile])
            for earlier, written in reversed(before):
                if read & written:
                    break
                if any(_is_sure_to_run(root, sizes) for root in earlier):
                    proved.add(tile)
                    break
        before.append((roots, set(map(_array_written, stages))))
    return frozenset(proved)


def _arrays_read(tile: Stage, root_of: Mapping[Stage, Stage]) -> Iterator[Stage]:
    """The inputs and the other kernels' arrays that `tile` is made from."""
    pending, seen = [tile], {tile}
    while pending:
        stage = pending.pop()
        if is_input(stage) or root_of.get(stage, root_of[tile]) is not root_of[tile]:
            yield home_of(stage)
        else:
            pending += set(stage.producers) - seen
            seen.update(stage.producers)


def _array_written(stage: Stage) -> Stage:
    destination = sharing_of(stage).destination
    return home_of(destination.array if destination else stage)


def _sizes_while_loading(tile: Stage, root: Stage) -> dict[str, Index]:
    """The sizes that cannot be 0 if the kernel of `root` loads `tile`, each as a symbol that says so."""
    points = product(map(schedule_of(root).facts.knowledge.resolve, tile.shape + root.shape))
    needed = (name for name in points.symbols if points.substitute({name: 0}) is ZERO)
    return {name: symbol(name, 1) for name in needed}


def _is_sure_to_run(root: Stage, sizes: Mapping[str, Index]) -> bool:
    """A kernel is skipped if it has no block, or if it would copy an input onto itself."""
    resolve = schedule_of(root).facts.knowledge.resolve
    extents = (resolve(axis.extent).substitute(sizes) for axis in root.axes + root.reduce_axes)
    return not updated_input(root) and all(extent.lo > 0 for extent in extents)
