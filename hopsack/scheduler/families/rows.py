"""Schedules reductions and normalisations: kernels that sweep along each row, once for each reduction.

    for block, row:
      x_register = x[row, :]                     if it is swept again and fits; a long one in shared memory
      for each reduction, and then for the result:
        for rank (of the cluster), serial, thread, step (unrolled), element (a vector): ...

Every sweep deals a row out in the same way, so each thread finds its elements in its own registers.
Where memory runs across the rows instead, as in a column sum, lanes and vectors lie across them too.
Rows that are not aligned are peeled, all sweeps alike.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from hopsack.ir.index import ZERO, Index
from hopsack.ir.instructions import Memory
from hopsack.ir.target import BANK_BYTES, PORTABLE_CLUSTER, VECTOR_BYTES, WARP
from hopsack.scheduler.analysis.accesses import (
    Access,
    accesses_of,
    assume,
    assume_exactly,
    assume_whole,
    largest_accesses,
    vector_width,
)
from hopsack.scheduler.analysis.groups import group_of, run_online
from hopsack.scheduler.analysis.operands import Operand, operands_of
from hopsack.scheduler.analysis.peeling import Peeling, peeling_for
from hopsack.scheduler.analysis.powers import ceil_div, power_above, power_below
from hopsack.scheduler.analysis.segment import Position, Segment, is_unit, loops_along
from hopsack.scheduler.analysis.sizes import is_empty, is_length
from hopsack.scheduler.families.family import Candidate, Delegate, Family, Spread, chunk_for
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.expansion import is_untouched
from hopsack.scheduler.primitives.followers import Group
from hopsack.scheduler.primitives.queries import fold_conditions, is_reduction, lead_among, nest_of
from hopsack.scheduler.primitives.region import Partial
from hopsack.scheduler.primitives.stage import Stage

BLOCK_THREADS = 128
"""Short rows share a block of this many threads."""
ROW_THREADS = 256
MOST_ROW_THREADS = 512
FEWEST_ROW_THREADS = 8
ELEMENTS = 32
"""How much of a row a thread should hold. With so many float32s, 1,024 threads fit a multiprocessor."""
SHARED_BYTES = 32_768
"""How much of a longer row a block should hold."""
MOST_CLUSTER = PORTABLE_CLUSTER
STEPS = 8
"""How many loads each thread has in flight, where nothing is held."""
ONLINE_STEPS = (4, 5)
"""How many vectors a thread may load before it looks at their maximum, where reductions run online."""
COLUMN_LANES = 8
"""Threads side by side across the rows: with 16 bytes each, a whole cache line."""
COLUMN_THREADS = 128
TOTAL_BYTES = 32
"""A vector across the rows needs a running total for each element, and those may take this much."""
RESIDENT_THREADS = 512
"""With fewer threads on a multiprocessor, loads cannot keep the memory busy, so rows get more threads."""
_FEWEST_BLOCKS = 3
"""With this many blocks for each multiprocessor, counting clusters, a reduction is left whole."""
_SHORTEST_PART = 16_384
"""The fewest elements that are worth a block of their own."""
_LONGEST_NORMALISED = 2**19
"""Splitting a softmax or a norm adds a kernel for each sum and for each sweep, so longer rows stay whole."""
_COARSE_LENGTH = 8192
"""Up to this, lengths within a factor of four share a kernel, and beyond it those within a factor of two."""
_FEW_ROWS = 16_384
"""With no more rows than this, all short lengths share a kernel, whose idle threads then cost little."""
_SHORT_ALONG, _SHORT_ACROSS = 512, 128
_LOOK_AHEAD = 64
"""How many stages to search for the array that a reduction mostly reads."""


@dataclass(frozen=True)
class Sweep:
    """How a kernel deals out its rows, and each row."""

    rows: int
    """How many rows a block takes side by side."""
    threads: int
    """How many threads of one block share a row."""
    steps: int
    width: int
    is_across: bool
    """Whether vectors lie across the rows."""
    cluster: int = 1
    memory: Memory | None = None
    """Where the row is held, if it is. One round of steps then covers it."""
    peeling: Peeling | None = None
    """What aligns the vectors of rows that are not aligned themselves."""
    planes: int = 1
    """Across the rows: how many places along their outer axes a block takes, if one would not fill it."""

    @property
    def covered(self) -> int:
        """The longest row that one round of steps takes."""
        slots = self.cluster * self.threads * self.steps
        return (
            slots
            if self.is_across
            else slots * self.width - (self.peeling.longest_head if self.peeling else 0)
        )


@dataclass(frozen=True, eq=False)
class RowsParams:
    rows: Sequence[Index]
    folded: Sequence[Index]
    """These two list the segment's axes from the longest stride to the shortest."""
    sweep: Sweep
    held: Sequence[Operand]
    """The operands whose rows stay on chip between sweeps."""
    group: Group | None = None
    """All the reductions, if they share one sweep online."""


class Rows(Family[RowsParams]):
    def spread(self, segment: Segment, *, is_normalising: bool) -> Spread | None:
        folded, visits = segment.folded or (), islice(segment.reach(), 1, _LOOK_AHEAD)
        read = [(stage, at) for stage, at in visits if segment.loads(stage) or is_reduction(stage)]
        largest = largest_accesses(segment, [Access.of(segment, *x) for x in read or segment.roots.items()])[
            0
        ]
        s, fastest = segment.schedule, largest.order(segment.sizes)[-1]
        most_side = 1 if fastest in folded else COLUMN_LANES * VECTOR_BYTES // largest.array.dtype.itemsize
        question = Partial(_chunk, (s.target.multiprocessors, most_side, is_normalising))
        chunk = s.ask(question, segment.count(segment.rows), segment.sizes[fastest], segment.count(folded))
        return Spread(largest.order(folded), chunk) if chunk else None

    def accepts(self, segment: Segment) -> bool:
        return bool(segment.reductions)

    def objection(self, segment: Segment) -> str | None:
        return super().objection(segment) or _of_reductions(segment)

    def light_block(self, params: RowsParams) -> int | None:
        sweep = params.sweep
        is_light = sweep.cluster == 1 and sweep.memory != "shared"
        return sweep.planes * sweep.rows * sweep.threads if is_light else None

    def suits(self, segment: Segment) -> bool:
        """With no rows, or with at most one term in each, there is nothing to sweep."""
        return bool(segment.folded) and not is_empty(segment.schedule, segment.sizes.values())

    def candidates(self, segment: Segment, pins: None) -> Iterator[Candidate[RowsParams]]:
        accesses = accesses_of(segment)
        largest = largest_accesses(segment, accesses)[0]
        rows, folded = largest.order(segment.rows), largest.order(segment.folded or ())
        kept = [x for x in operands_of(segment) if x.sweeps > 1 and segment.is_filled_by(x.stage, x.at)]
        sweep = _choose(segment, accesses, rows, folded, _room(segment, kept))
        if group := _online_group(segment, sweep):
            head = sweep.peeling.longest_head if sweep.peeling else 0
            question = Partial(
                _online, (RESIDENT_THREADS * segment.schedule.target.multiprocessors, sweep.width)
            )
            streamed = segment.schedule.ask(question, segment.count(rows), segment.count(folded) + head)
            sweep = replace(streamed, peeling=sweep.peeling)
        elif sweep.memory:
            _bound(segment, folded, sweep)
        elif len(folded) == 1 and not sweep.peeling:
            assume_whole(segment, segment.sizes[folded[0]], sweep.covered)
        params = RowsParams(rows, folded, sweep, held=kept if sweep.memory else (), group=group)
        yield Candidate(params, [_explain(segment, params, bool(kept))])

    def schedule(self, segment: Segment, params: RowsParams, delegate: Delegate) -> Stage:
        s, leader = segment.schedule, segment.leader
        rows, folded, sweep = params.rows, params.folded, params.sweep
        place = _deal_rows(leader, segment.roots[leader], rows, folded, sweep, is_leader=True)
        if params.group:
            assert place
            _deal_online(segment, params, params.group, place)
            return leader
        # Across the rows, a placed stage starts where the leader does.
        folding = replace(sweep, peeling=None) if sweep.is_across else sweep
        inside = [(stage, at, folding) for stage, at in segment.reductions.items()]
        for operand in params.held:
            cache = s.cache_read(operand.stage, sweep.memory or "register", readers=operand.readers)
            # A shared tile that binds no rank is the piece that its own block reads.
            cluster = 1 if sweep.memory == "shared" else sweep.cluster
            inside.append((cache, operand.at, replace(sweep, cluster=cluster, peeling=None)))
        for stage, at, own in inside:
            _deal_rows(stage, at, rows, folded, own, is_leader=False)
            if place:
                stage.compute_at(leader, place)
        return leader


def _chunk(
    multiprocessors: int, most_side: int, is_normalising: bool, count: int, fastest: int, length: int
) -> int | None:
    """How many terms each part of a split sum takes. A block has up to `most_side` rows side by side."""
    side = min(power_above(fastest), most_side)
    blocks, shortest = ceil_div(count, side), _SHORTEST_PART // side
    # What one cluster can hold, it also reads in about the time that a second launch would take.
    if (
        blocks * PORTABLE_CLUSTER >= _FEWEST_BLOCKS * multiprocessors
        or length <= shortest * PORTABLE_CLUSTER
        or (is_normalising and side == 1 and length <= _LONGEST_NORMALISED)
    ):
        return None
    return max(chunk_for(length, blocks, multiprocessors), shortest)


def _of_reductions(segment: Segment) -> str | None:
    """Every reduction has one result for each row, and sweeps the folded axes in the same order."""
    folded = segment.folded or ()
    for stage, at in segment.reductions.items():
        axes = segment.axes_of(stage, at)
        if axes is None or set(axes) != set(segment.rows):
            return f"{stage} does not have one result for each of its rows"
        lengths = [axis.extent for axis in stage.reduce_axes if not is_unit(segment.schedule, axis.extent)]
        terms = tuple(value for value in at[len(stage.axes) :] if value is not ZERO)
        if terms != folded or lengths != [segment.sizes[axis] for axis in folded]:
            return f"{stage} does not fold the whole of each of its rows"
        is_alone = len(segment.reductions) == 1 and not set(folded) & set(segment.roots[segment.leader])
        if not is_alone and is_empty(segment.schedule, lengths):
            return f"{stage} has no terms, so it has no sweep to share"
        if fold_conditions(stage) and not (is_alone and list(segment.roots) == [stage]):
            return f"{stage} is one part of a split sum"
    return None


@dataclass(frozen=True)
class _Room:
    """How many elements of a row can be held: by a thread in registers, and by a block in shared memory."""

    thread: int
    block: int


def _room(segment: Segment, kept: Sequence[Operand]) -> _Room | None:
    if not kept:
        return None
    # An integer's 64 bits are mostly those of a sum or an index, not those of the elements.
    words = max(x.dtype.itemsize // BANK_BYTES if x.dtype.is_float else 1 for x in segment.reductions)
    thread = ELEMENTS // max(power_above(ceil_div(len(kept), 2)), words)
    block = power_below(SHARED_BYTES // sum(x.stage.dtype.itemsize for x in kept))
    return _Room(max(thread, 1), block if len(segment.folded or ()) == 1 else 0)


def _choose(
    segment: Segment,
    accesses: Sequence[Access],
    rows: Sequence[Index],
    folded: Sequence[Index],
    room: _Room | None,
) -> Sweep:
    s, largest = segment.schedule, largest_accesses(segment, accesses)[0]
    count, length = segment.count(rows), segment.count(folded)
    varies = is_length(s, length) and (room is None or _can_bound(length))
    settings = room, RESIDENT_THREADS * s.target.multiprocessors, varies
    if largest.order(segment.sizes)[-1] in folded:
        width = vector_width(segment, accesses, [rows, folded])
        if len(folded) == 1 and (peeling := peeling_for(segment, accesses, folded)):
            sweep = s.ask(Partial(_along, (*settings, peeling.width)), count, length + peeling.longest_head)
            return replace(sweep, peeling=peeling)
        return s.ask(Partial(_along, (*settings, width)), count, length)
    if len(rows) > 1 and s.holds(segment.sizes[rows[-1]] * length < BLOCK_THREADS):
        vector_width(segment, accesses, [rows, folded])
        return s.ask(Partial(_alone, (room,)), length)
    total_bytes = max(BANK_BYTES, *(stage.dtype.itemsize for stage in segment.reductions))
    width = vector_width(segment, accesses, [folded, rows[-1:]])
    # A thread keeps its columns from term to term, so only a result that lacks the terms can set the head.
    can_peel = largest.array.dtype.itemsize < BANK_BYTES and not _sweeps_result(segment)
    peeling = peeling_for(segment, accesses, rows[-1:], main=accesses[0]) if can_peel else None
    width = min(peeling.width if peeling else width, TOTAL_BYTES // total_bytes)
    sweep = s.ask(Partial(_across, (*settings, width)), count, segment.sizes[rows[-1]], length)
    if peeling and not sweep.memory:  # each term then takes two loads, and twice the registers
        sweep = replace(sweep, steps=min(sweep.steps, STEPS // 2))
    planes = max(BLOCK_THREADS // (sweep.rows * sweep.threads), 1) if rows[:-1] and sweep.cluster == 1 else 1
    return replace(sweep, peeling=peeling, planes=planes)


def _sweeps_result(segment: Segment) -> bool:
    """Whether some result lies along the folded axes, as that of a norm does."""
    return not set(segment.folded or ()).isdisjoint(segment.roots[segment.leader])


def _online_group(segment: Segment, sweep: Sweep) -> Group | None:
    """The reductions as a group, if the row is too long for registers and nothing else sweeps it.

    Two sweeps of such a row cannot keep up with memory, least of all if each tests every vector for a cut.
    A single row gives the leader no loop in which to place the fold.
    """
    is_long = sweep.memory != "register" and sweep.threads >= ROW_THREADS and len(segment.folded or ()) == 1
    if not (is_long and segment.rows) or sweep.is_across or _sweeps_result(segment):
        return None
    return group_of(segment.reductions) if len(set(segment.reductions.values())) == 1 else None


def _online(resident: int, width: int, count: int, length: int) -> Sweep:
    """The last round costs as much as a full one, so the steps are those that leave the least of it empty."""
    vectors = ceil_div(length, width)
    steps = min(ONLINE_STEPS, key=lambda steps: -vectors % (ROW_THREADS * steps))
    return _with_cluster(Sweep(1, ROW_THREADS, steps, width, is_across=False), count, vectors, resident)


def _longest_like(length: int, count: int, short: int) -> int:
    """The longest of the lengths that share this one's kernel, which is chosen for that."""
    longest = power_above(length)
    if longest < _COARSE_LENGTH and (_COARSE_LENGTH // longest).bit_length() % 2 == 0:
        longest *= 2
    return max(longest, short) if count <= _FEW_ROWS else longest


def _alone(room: _Room | None, length: int) -> Sweep:
    """Too little lies side by side to fill a block, so each thread takes a row of its own."""
    sweep = Sweep(BLOCK_THREADS, 1, min(length, STEPS), 1, is_across=False)
    return replace(sweep, steps=length, memory="register") if room and length <= room.thread else sweep


def _along(room: _Room | None, resident: int, varies: bool, width: int, count: int, length: int) -> Sweep:
    vectors = ceil_div(_longest_like(length, count, _SHORT_ALONG) if varies else length, width)
    in_flight = min(STEPS, 2 * ELEMENTS // width)
    steps = max(room.thread // width, 1) if room else in_flight
    wanted = max(power_above(ceil_div(vectors, steps)), FEWEST_ROW_THREADS)
    # Few rows get all the threads that they can use. Steps in between would each be one more kernel.
    are_few = 2 * count * wanted <= resident
    threads = min(MOST_ROW_THREADS if are_few else wanted, power_above(vectors), MOST_ROW_THREADS)
    sweep = Sweep(
        max(BLOCK_THREADS // threads, 1), threads, ceil_div(vectors, threads), width, is_across=False
    )
    if sweep.steps <= steps:
        return replace(sweep, memory="register" if room else None)
    # Shared memory holds more than registers do, so more blocks fit, to load while others wait on a cluster.
    places: list[tuple[Memory, int, int]] = []
    if room and room.block >= ROW_THREADS * width:
        places += [("shared", ROW_THREADS, room.block), ("shared", MOST_ROW_THREADS, 2 * room.block)]
        if room.block < vectors * width <= 2 * room.block:  # one large block beats a cluster of two
            places.reverse()
    elif room:
        places += [("register", n, n * steps * width) for n in (ROW_THREADS, MOST_ROW_THREADS)]
    for memory, threads, capacity in places:
        cluster = power_above(ceil_div(vectors * width, capacity))
        if cluster <= MOST_CLUSTER:
            return Sweep(
                1,
                threads,
                ceil_div(vectors, threads * cluster),
                width,
                is_across=False,
                cluster=cluster,
                memory=memory,
            )
    return _with_cluster(replace(sweep, steps=in_flight), count, vectors, resident)


def _across(
    room: _Room | None, resident: int, varies: bool, width: int, count: int, columns: int, length: int
) -> Sweep:
    """Of all `count` rows, so many `columns` lie side by side."""
    side, length = ceil_div(columns, width), _longest_like(length, count, _SHORT_ACROSS) if varies else length
    lanes = min(COLUMN_LANES if width > 1 else WARP, power_above(side))
    steps = max(room.thread // width, 1) if room else STEPS
    threads = min(
        power_above(ceil_div(length, steps)), (MOST_ROW_THREADS if room else COLUMN_THREADS) // lanes
    )
    lanes = min(max(lanes, BLOCK_THREADS // threads), power_above(side))
    cluster = power_above(ceil_div(length, threads * steps))
    sweep = Sweep(lanes, threads, ceil_div(length, threads * cluster), width, is_across=True, cluster=cluster)
    if room and cluster <= MOST_CLUSTER:
        return replace(sweep, memory="register")
    return (
        sweep
        if cluster == 1
        else _with_cluster(replace(sweep, steps=STEPS), ceil_div(count, width), length, resident)
    )


def _with_cluster(sweep: Sweep, count: int, length: int, resident: int) -> Sweep:
    """Adds a cluster if there are too few rows to fill the GPU."""
    wanted = power_above(ceil_div(2 * resident, count * sweep.threads))
    rounds = power_below(length // (sweep.threads * sweep.steps))
    return replace(sweep, cluster=min(wanted, rounds, MOST_CLUSTER))


def _bound(segment: Segment, folded: Sequence[Index], sweep: Sweep) -> None:
    """Room on chip is set aside when a kernel is compiled, so a row that stays there needs a bound."""
    s, length = segment.schedule, segment.count(folded)
    if _can_bound(length) and (is_length(s, length) or s.holds(length < sweep.covered)):
        assume(s, length <= sweep.covered)
    else:
        assume_exactly(s, length)


def _can_bound(length: Index) -> bool:
    """Facts bound single sizes, and so also one with a number added, such as a cache and its new token."""
    atom = (length - length.constant).atom
    return atom is not None and not atom.args


def _deal_rows(
    stage: Stage,
    at: Position,
    rows: Sequence[Index],
    folded: Sequence[Index],
    sweep: Sweep,
    *,
    is_leader: bool,
) -> Axis | None:
    """Shapes the loops of one sweep. For the leader, returns the loop in which the other sweeps stand."""
    own = loops_along(stage, at, rows)
    blocks: list[Axis] = []
    outer: list[Axis] = []
    lanes: list[Axis] = []
    vector: list[Axis] = []
    if sweep.is_across:
        columns = sweep.peeling.apply(stage, at, own[-1]) if sweep.peeling else own[-1]
        vectors, element = stage.split(columns, sweep.width)
        block, lane = stage.split(vectors, sweep.rows)
        blocks, lanes, vector = [*own[:-1], block], [lane], [element]
        if is_leader and sweep.planes > 1:
            group, plane = stage.split(stage.fuse(*own[:-1]), sweep.planes)
            blocks, outer = [group, block], [plane]
    elif own and is_leader:
        block, row = stage.split(stage.fuse(*own), sweep.rows)
        blocks, outer = [block], [row]

    ranks, serial, threads, steps = [], [], [], []
    if terms := loops_along(stage, at, folded):
        peeling = None if sweep.is_across else sweep.peeling
        rest = peeling.apply(stage, at, terms[0]) if peeling else stage.fuse(*terms)
        if not sweep.is_across:
            rest, element = stage.split(rest, sweep.width)
            vector = [element]
        rest, thread = stage.split(rest, sweep.threads)
        rest, step = stage.split(rest, sweep.steps)
        if sweep.cluster > 1:
            rest, rank = stage.split(rest, sweep.cluster)
            ranks = [rank]
        serial, threads, steps = [rest], [thread], [step]

    shaped = [*blocks, *outer, *ranks, *serial, *threads, *lanes, *steps, *vector]
    stage.reorder(*(loop for loop in stage.loops if loop not in shaped), *shaped)
    for loop in blocks if is_leader else ():
        stage.bind(loop, "block")
    for loop in ranks:
        stage.bind(loop, "cluster_rank")
    for loop in (*outer, *threads, *lanes):
        stage.bind(loop, "thread")
    for loop in steps:
        stage.unroll(loop)
    for loop in vector:
        stage.vectorize(loop)
    return next(reversed([*blocks, *outer]), None)


def _deal_online(segment: Segment, params: RowsParams, group: Group, place: Axis) -> None:
    """Folds all the reductions in one sweep, with the scores of one round in each thread's registers."""
    at, folding = segment.reductions[group.parent], run_online(group)
    _deal_rows(folding, at, params.rows, params.folded, params.sweep, is_leader=False)
    # Each member is now a map. One that is kept, as an output's copy is, must stand beside the fold.
    for stage in (*(x for x in group.stages if not is_untouched(x)), folding):
        stage.compute_at(segment.leader, place)
    lead, (*_, thread, _step, _element) = lead_among(nest_of(folding)), folding.loops
    assert lead
    lead.producers[0].compute_at(folding, thread)


def _explain(segment: Segment, params: RowsParams, is_swept_again: bool) -> str:
    sweep = params.sweep
    direction = "across" if sweep.is_across else "along"
    sharing = f"{sweep.threads} threads" + f" in each of {sweep.cluster} blocks" * (sweep.cluster > 1)
    if sweep.memory:
        keeping = f"A row fits in their {sweep.memory} memory, so it is read once."
    elif params.group:
        keeping = "They fold it online, so it is read once."
    elif is_swept_again:
        keeping = "A row is too long to hold, so each sweep reads it again."
    else:
        keeping = "No element is needed twice, so none is kept."
    return (
        f"{segment.leader} folds {list(segment.reductions)} in its own kernel, with vectors of {sweep.width} "
        f"{direction} the rows, as memory runs. {sharing} share a row, {sweep.steps} loads at a time. "
        f"{keeping}{' Rows are peeled, since they are not aligned.' * bool(sweep.peeling)}"
    )
