"""Joins the kernels that share a launch into one, in which each has a run of the blocks.

    a: 8 blocks of 192 threads            10 blocks of 192 threads:
    b: 2 blocks of 160 threads     =>       if block < 8: a
                                            else: if warp < 5: b, as block - 8

A block runs only one part, so all parts lay out the same shared memory, and use the same barriers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hopsack.codegen.requirements import Requirements
from hopsack.ir.dtypes import int32
from hopsack.ir.errors import Location, ScheduleError
from hopsack.ir.index import total
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import BLOCK, WARP_INDEX, Parameter
from hopsack.ir.launch import Computed
from hopsack.ir.target import MAX_BLOCKS, RESIDENT_CLUSTERS, WARP


def blocks_of(parts: Sequence[st.Kernel]) -> Computed:
    """How many blocks these parts take, which is the number of the next part's first."""
    return Computed(f"first_block_{len(parts)}", int32, total(part.launch.grid for part in parts))


def join_parts(
    parts: Sequence[st.Kernel], requirements: Requirements, location: Location | None
) -> st.Kernel:
    """Each of `parts` must have been distributed with those before it. A refusal points at `location`."""
    leader, launches = parts[0].launch, [part.launch for part in parts]
    threads = max(launch.block for launch in launches)
    for objection in _objections(parts, threads):
        names = ", ".join(launch.name for launch in launches)
        raise ScheduleError(f"The kernels {names} cannot share a launch: {objection}.", location)

    def on_its_warps(part: st.Kernel) -> st.Body:
        """Spare warps end at once. No barrier awaits them, since each names its count of threads."""
        if part.launch.block == threads:
            return part.body
        return (st.If(part.launch.block // WARP > WARP_INDEX, part.body, location=location),)

    # No path leads through two parts, so that none limits another's registers.
    body = on_its_warps(parts[-1])
    for at in reversed(range(len(parts) - 1)):
        is_own = Parameter(int32, 1, blocks_of(parts[: at + 1])) > BLOCK
        body = (st.If(is_own, on_its_warps(parts[at]), body, location=location),)
    grid = blocks_of(parts).value
    if RESIDENT_CLUSTERS.name not in grid.symbols:
        fits = requirements.knowledge.resolve(grid) <= MAX_BLOCKS
        requirements.require(fits, f"the grid of {leader.name}", location)
    launch = replace(
        leader,
        arguments=tuple(dict.fromkeys(argument for launch in launches for argument in launch.arguments)),
        grid=grid,
        block=threads,
        shared_bytes=max(launch.shared_bytes for launch in launches),
    )
    return st.Kernel(launch, tuple(buffer for part in parts for buffer in part.buffers), body)


def _objections(parts: Sequence[st.Kernel], threads: int) -> Iterator[str]:
    launches = [part.launch for part in parts]
    if len({launch.cluster for launch in launches}) > 1:
        yield f"their clusters have {[launch.cluster for launch in launches]} blocks, and must be of one size"
    if len({launch.dependent for launch in launches}) > 1:
        yield "launch_early must be called on all of them, or on none"
    moving = [any(isinstance(s, st.SetMaxRegisters) for s in st.walk(part.body)) for part in parts]
    if any(moving) and (not all(moving) or any(launch.block != threads for launch in launches)):
        yield (
            f"{launches[moving.index(True)].name} moves registers between its roles, so all must do that, "
            f"with one number of threads. They have {[launch.block for launch in launches]}"
        )
