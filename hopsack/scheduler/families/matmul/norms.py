"""With few rows, each block computes a product's first operand itself, reductions and all: a norm, say.

    h = x * rsqrt(sum(x * x))          for tile:
    y = h @ w.T                  =>      sum_shared = the sums of the tile's rows
                                         for chunk of K:
                                           h_shared = x * rsqrt(sum_shared)
                                           for step: wait for w_shared in the ring; multiply

The weights stream into their ring meanwhile. A chunk takes only shared memory that the operand's tiles would
have had in that ring, so the geometry is the one that a stored operand gets.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from hopsack.ir.index import symbols_in, total
from hopsack.ir.target import WARP, WARPGROUP
from hopsack.scheduler.analysis.accesses import assume_multiple
from hopsack.scheduler.analysis.costs import PER_THREAD, arithmetic_cost
from hopsack.scheduler.analysis.powers import ceil_div, power_above, power_below
from hopsack.scheduler.analysis.segment import Position, Segment, is_unit
from hopsack.scheduler.analysis.subgraphs import Backwards, own_positions, subgraph_of
from hopsack.scheduler.families.matmul.cost import Rates
from hopsack.scheduler.families.matmul.geometry import Geometry
from hopsack.scheduler.families.matmul.on_chip import VECTOR, Sweep, fold_by_warps, warps_of
from hopsack.scheduler.families.matmul.operands import Loads, is_k_major
from hopsack.scheduler.families.matmul.problem import Problem
from hopsack.scheduler.families.matmul.traits import Traits
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.queries import is_reduction
from hopsack.scheduler.primitives.stage import Stage, schedule_of
from hopsack.scheduler.primitives.windows import is_stored

MOST_ROWS = 32
"""With more rows, in the product or in its tile, a norm is work enough for a kernel of its own."""
_BYTES_IN_FLIGHT = 256
"""What a lane loads of a row before it waits."""
# These three rates are estimates from the H100's data sheet, and not fitted to timings.
_LOAD_MICROSECONDS = 0.4
"""The time until a load from the L2 arrives."""
_INSTRUCTION_MICROSECONDS = 0.001
"""The time that a warp takes for an instruction, with no other warp to hide its latency."""
_L2_BYTES_A_MICROSECOND = 5.5e6


@dataclass(frozen=True, eq=False)
class Norm:
    """A kernel before a product, which each of the product's blocks computes again."""

    segment: Segment
    steps: int
    """How many vectors of a row a lane loads before it waits."""


def chunk_steps(geometry: Geometry) -> int:
    """How many steps of the operand a team computes at a time. One slot's room is left for the reductions."""
    return power_below((geometry.stages - 1) // (1 + geometry.pingpong))


def norm_before(
    readers: Collection[Segment], parts: Sequence[tuple[Problem, Loads, Traits, Geometry]]
) -> Norm | None:
    """The neighbour that the `parts` of one launch should compute, if any. `readers` are their segments."""
    neighbours = next(iter(readers)).neighbours
    segment = neighbours.before
    if segment is None or neighbours.readers != set(readers) or not all(_suits(segment, *x) for x in parts):
        return None
    (problem, _, traits, _), s = parts[0], segment.schedule
    geometry = min((part[-1] for part in parts), key=lambda geometry: geometry.stages)
    sweeps = tuple(_work_of(segment, fold) for fold in segment.reductions)
    question = _Question(traits, geometry, sweeps, _work_of(segment, segment.leader))
    tiles = total((part[0].n + (geometry.tile[1] - 1)) // geometry.tile[1] for part in parts)
    if not (steps := s.ask(question, problem.m, problem.k, tiles)):
        return None
    assume_multiple(s, problem.k, VECTOR)
    return Norm(segment, steps)


def _suits(segment: Segment, problem: Problem, loads: Loads, traits: Traits, geometry: Geometry) -> bool:
    """Whether the first operand is the segment's root, with its rows along M, in a plain ring of few rows."""
    (operand, *others), s = (x for x in problem.operands if x.side == "m"), problem.schedule
    if others or problem.grouped or traits.promotes or not is_unit(s, problem.batch):
        return False
    is_plain = geometry.warp_specialized and not geometry.streams and geometry.stages > 1 + geometry.pingpong
    if not is_plain or geometry.tile[0] > MOST_ROWS or traits.sums_several_axes:
        return False
    if loads.paths[operand] != "tma" or operand.has_seams or not is_k_major(operand, "tma"):
        return False
    root, views = segment.leader, subgraph_of({operand.stage: own_positions(operand.stage)})
    if list(views.sources) != [root] or is_reduction(root) or (axes := views.axes_of(root)) is None:
        return False
    along = dict(zip(axes, segment.roots[root], strict=True))
    return segment.folded == (along.get(operand.k),) and {*segment.rows} <= {along.get(operand.long)}


def _work_of(segment: Segment, stage: Stage) -> tuple[int, int]:
    """The bytes that are loaded and the instructions that run, for one element or term of a stage."""
    found = subgraph_of({x: own_positions(x) for x in stage.producers})
    at = dict(segment.reach())
    loaded = [x for x in found.sources if segment.loads(x) and _varies(segment, at[x])]
    computed = [stage, *(x for x in found.inside if _varies(segment, at[x]))]
    operations = sum(arithmetic_cost(x, PER_THREAD) for x in computed) + 1
    return max(sum(x.dtype.itemsize for x in loaded), 1), operations


def _varies(segment: Segment, at: Position) -> bool:
    return not symbols_in(at).isdisjoint(symbols_in(segment.folded or ()))


@dataclass(frozen=True)
class _Question:
    """`Norm.steps`, or 0 if the weights would stand still for longer than the norm's own launch takes."""

    traits: Traits
    geometry: Geometry
    sweeps: tuple[tuple[int, int], ...]
    operand: tuple[int, int]
    """These two are as from `_work_of`: for each reduction, and for the operand."""

    def __call__(self, m: int, k: int, tiles: int) -> int:
        geometry, target, weights = self.geometry, self.traits.target, self.traits.operand("n")
        (rows, width, depth), split = geometry.tile, geometry.split_k
        blocks = tiles * ceil_div(m, rows) * split
        if m > MOST_ROWS or blocks > target.multiprocessors:
            return 0
        m = min(m, rows)
        most = power_below(_BYTES_IN_FLIGHT // VECTOR // max(loaded for loaded, _ in self.sweeps))
        steps = min(power_above(ceil_div(k, WARP * VECTOR)), most)
        rounds = ceil_div(m, warps_of(geometry)) * ceil_div(k, WARP * VECTOR * steps)
        sweeping = sum(
            rounds * (_LOAD_MICROSECONDS + steps * VECTOR * operations * _INSTRUCTION_MICROSECONDS)
            + blocks * m * k * loaded / _L2_BYTES_A_MICROSECOND
            for loaded, operations in self.sweeps
        )
        elements = rows * chunk_steps(geometry) * depth / (geometry.warpgroups * WARPGROUP)
        chunk = _LOAD_MICROSECONDS + elements * self.operand[1] * _INSTRUCTION_MICROSECONDS
        # A ring hides a pause for as long as it takes to fill, unless the warps are busy unpacking weights.
        own_steps = ceil_div(k, depth * split)
        step = (
            blocks
            * width
            * depth
            * weights.bytes
            / target.memory_bandwidth
            * 1e6
            * (not weights.in_registers)
        )
        pauses = max(sweeping + chunk - min(geometry.stages, own_steps) * step, 0)
        pauses += (ceil_div(own_steps, chunk_steps(geometry)) - 1) * max(
            chunk - chunk_steps(geometry) * step / 2, 0
        )
        return steps if pauses <= Rates.launch else 0


def compute_in_block(norm: Norm, tile: Stage, geometry: Geometry, parent: Stage, loop: Axis) -> None:
    """Gives `tile`, the operand's cache, reductions of its own, which are computed at `loop` of `parent`."""
    s, own = schedule_of(tile), [tile]
    if is_stored(norm.segment.leader):  # an earlier part of the launch may have done this
        norm.segment.leader.compute_inline()
    stages = Backwards(tile.producers)
    for stage in stages:
        sources = subgraph_of({stage: own_positions(stage)}).sources
        if not is_stored(stage) and not norm.segment.reductions.keys().isdisjoint(sources):
            own.append(s.recompute(stage, readers=[x for x in own if stage in x.producers]))
            stages.add(own[-1].producers)
    for fold in filter(is_reduction, own):
        fold_by_warps(fold, Sweep(WARP, VECTOR, norm.steps), geometry, parent, loop)
