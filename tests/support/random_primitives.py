"""Random sequences of primitives.

Primitives drawn blindly are nearly always refused. So a schedule follows a sensible outline with
every choice drawn at random, and blind steps come after that.
"""

import hopsack as hs
from hopsack.codegen.lower import lower
from hopsack.ir.index import product
from hopsack.ir.tile.expressions import RunningSum
from hopsack.scheduler.primitives.queries import (
    body_of,
    is_contraction,
    is_input,
    is_reduction,
    is_scan,
    scan_of,
)
from hopsack.scheduler.primitives.stage import decisions_of, definition_of, is_output, leader_of
from hopsack.scheduler.primitives.windows import window_of

_FACTORS = (1, 2, 2, 3, 4, 4, 5, 8, 8, 16, 32)
_UNITS = ("block", "cluster_rank", "warpgroup", "warp", "lane", "thread")
_INSTRUCTIONS = (hs.wgmma, hs.tma_load, hs.tma_store, hs.cp_async, hs.stmatrix, hs.ldmatrix)


def state_of(schedule):
    """All that a primitive can change."""
    stages = [(definition_of(stage), repr(decisions_of(stage))) for stage in schedule.stages]
    return schedule.key(), len(schedule.all_axes), len(schedule.rings), dict(schedule.specialized), stages


def _is_accepted(schedule):
    try:
        return bool(lower(schedule))
    except hs.ScheduleError:
        return False


class RandomScheduler:
    def __init__(self, dice, schedule, *, peels=False):
        self.dice, self.s, self.peels = dice, schedule, peels

    def attempt(self, primitive, *args, **kwargs):
        """The primitive's result; or None if it refuses, which must change nothing."""
        before = state_of(self.s)
        try:
            return primitive(*args, **kwargs)
        except hs.ScheduleError:
            assert state_of(self.s) == before, f"A refused {primitive.__name__}{args} changed the schedule."
            return None

    def general(self):
        dice, s = self.dice, self.s
        for symbol in (size for stage in s.inputs for size in stage.shape if size.terms):
            if dice.chance(0.7):
                s.assume(symbol <= max(s.example(symbol), 1) + dice.pick(0, 0, 3, 24))
        if len(s.outputs) > 1 and dice.chance(0.5):
            self.attempt(s.outputs[0].compute_with, s.outputs[1])
        inner = [stage for stage in s.stages if body_of(stage) and not is_output(stage)]
        twins = [(a, b) for a in inner for b in inner if a is not b and a.shape == b.shape]
        if twins and dice.chance(0.15):
            follower, leader = dice.choice(twins)
            self.attempt(follower.compute_with, leader)
        if shared := [stage for stage in inner if s.readers_of(stage)[1:] and dice.chance(0.3)]:
            self.attempt(s.recompute, shared[0], readers=s.readers_of(shared[0])[1:])
        self.hosts, done = [], set()
        while waiting := [stage for stage in s.stages if body_of(stage) and stage not in done]:
            done.add(stage := waiting[-1])
            if leader_of(stage) is stage and "compute_at" not in decisions_of(stage).applied:
                self.stage(stage, [x for x in self.hosts if stage in self.upstream(x)])

    def masked(self):
        self.folded(self.s["fold"])

    def online(self):
        s = self.s
        self.folded(s.online(s.find("fold") or "total", ["top", "total"]))

    def folded(self, acc):
        """Shapes a reduction at random, with all that share its loops, and skips what a mask rules out."""
        dice, s, root = self.dice, self.s, self.s.outputs[0]
        scores = [stage for stage in s.stages if stage.name.endswith("_scores")]
        for size in (size for stage in s.inputs for size in stage.shape if size.terms):
            s.assume(size <= s.example(size) + dice.pick(0, 3))
        if len(s.outputs) > 1:
            self.attempt(s.outputs[1].compute_with, root)
        while dice.chance(0.25):
            loop = dice.choice([loop for loop in acc.loops if loop.is_reduction])
            parts = acc.split(loop, **{dice.pick("factor", "parts"): dice.pick(2, 3, 8)})
            acc = acc.rfactor(dice.pick(parts[0], *parts)).compute_root()
        if acc is not root:
            self.nest(root, is_root=True)
        is_root = acc is root or decisions_of(acc).placement or dice.chance(0.3)
        if is_root and dice.chance(0.3):
            self.nest(root := acc.compute_root(), is_root=True, leaves_sums=True)
            acc, is_root = s.cache_write(root, "register"), False
        acc.compute_root() if is_root else acc.compute_at(root, dice.choice(root.loops))
        self.nest(acc, is_root)
        sums = [loop for loop in acc.loops if loop.is_reduction]
        for loop in sums[: dice.pick(1, 1, 2)]:
            if loop not in decisions_of(acc).bindings:
                self.attempt(acc.skip, loop)
        for stage in scores if dice.chance(0.7) else ():
            stage.compute_at(acc, dice.choice(sums))

    def scanned(self):
        for symbol in (size for stage in self.s.inputs for size in stage.shape if size.terms):
            self.s.assume(symbol <= self.s.example(symbol) + self.dice.pick(0, 0, 3))
        for scan in filter(is_scan, self.s.stages):
            if isinstance(scan_of(scan).scanned, RunningSum) and self.dice.chance(0.3):
                scan.decompose(self.dice.pick(4, 8, 32))
        self.general()

    def sequences(self, stage, is_root):
        """Cuts a scan's axis into parts, in any order, of which some go to threads."""
        dice, along = self.dice, stage.axes[scan_of(stage).axis]
        rows, parts = [loop for loop in stage.loops if loop is not along], [along]
        for _ in range(dice.pick(0, 1, 2, 2)):
            parts[:1] = stage.split(parts[0], dice.pick(2, 2, 4, 8, 3))
        bound = dice.sample(parts[1:], dice.randint(0, len(parts) - 1))
        stage.reorder(*rows, *bound, *dice.shuffled([loop for loop in parts if loop not in bound]))
        for loop, unit in zip(bound, dice.pick(("thread", "thread"), ("warp", "lane")), strict=False):
            stage.bind(loop, unit)
        if rows and is_root and dice.chance(0.7):
            stage.bind(rows[0], dice.pick("block", "block", "thread"))

    def upstream(self, stage):
        """The stages that `stage` reads, directly or through those that are inlined so far."""
        inlined = [x for x in stage.producers if x not in self.hosts]
        return {*stage.producers, *(x for producer in inlined for x in self.upstream(producer))}

    def stage(self, stage, readers):
        dice, s = self.dice, self.s
        leads = any(leader_of(other) is stage for other in s.stages if other is not stage)
        if not is_scan(stage) and not (
            is_output(stage) or is_reduction(stage) or decisions_of(stage).memory or leads or dice.chance(0.4)
        ):
            return
        keeps_root = decisions_of(stage).memory == "global" or dice.chance(0.4 if is_output(stage) else 0.2)
        is_root = not readers or (keeps_root and decisions_of(stage).memory in (None, "global"))
        if is_root:
            if not is_output(stage):
                self.attempt(stage.compute_root)
            if not is_output(stage) and dice.chance(0.3):
                self.attempt(stage.set_layout, order=dice.shuffled(stage.axes), align=dice.pick(1, 8))
            if dice.chance(0.1):
                stage.launch_early()
        elif len(readers) == 1 and (places := self.places(readers[0], stage)) and dice.chance(0.8):
            self.attempt(stage.compute_at, readers[0], dice.choice(places))
        elif readers and decisions_of(stage).memory is None and dice.chance(0.7):
            self.attempt(stage.compute_at, readers[0], dice.choice(readers[0].loops[:2] or (None,)))
        if is_reduction(stage) and dice.chance(0.25):
            axis = dice.choice([loop for loop in stage.loops if loop.is_reduction])
            parts = self.attempt(stage.split, axis, parts=dice.pick(2, 3, 4)) or [axis]
            self.attempt(stage.rfactor, parts[0])
        if dice.chance(0.25):
            self.attempt(s.cache_write, stage, dice.pick("register", "shared", "shared", "global"))
        if is_scan(stage):
            self.sequences(stage, is_root)
        elif is_root or is_reduction(stage) or dice.chance(0.25):
            self.nest(stage, is_root)
        self.hosts.append(stage)
        self.stage_inputs(stage)

    def places(self, host, stage):
        loops = [loop for loop in host.loops if decisions_of(host).marks.get(loop) != "vectorize"]
        return loops[-3:] if any(size.hi > 100 for size in stage.shape) else loops

    def nest(self, stage, is_root, leaves_sums=False):
        dice = self.dice
        spatial = [loop for loop in stage.loops if not loop.is_reduction]
        if is_root and len(spatial) > 1 and dice.chance(0.2):
            self.attempt(stage.fuse, *dice.sample(spatial, 2))
        outer, inner = [], []
        for loop in (loop for loop in stage.loops if not (leaves_sums and loop.is_reduction)):
            loop = (dice.chance(0.08) and self.attempt(stage.reverse, loop)) or loop
            if (is_root or loop.is_reduction) and self.peels and dice.chance(0.5):
                loop = self.attempt(self.peel, stage, loop) or loop
            wanted = 0.85 if is_root or loop.is_reduction else 0.3
            parts = dice.chance(wanted) and self.attempt(stage.split, loop, dice.choice(_FACTORS))
            if parts and (is_root or loop.is_reduction) and self.peels and dice.chance(0.2):
                parts = parts[0], self.attempt(self.peel, stage, parts[1]) or parts[1]
            outer.append(parts[0] if parts else loop)
            if parts and dice.chance(0.25):
                inner += stage.split(parts[1], **{dice.pick("factor", "parts"): dice.pick(2, 3, 4)})
            elif parts:
                inner.append(parts[1])
        grid = [loop for loop in outer if not loop.is_reduction]
        sums = [loop for loop in outer if loop.is_reduction]
        order = grid + sums + (dice.shuffled(inner) if dice.chance(0.3) else inner)
        stage.reorder(*(dice.shuffled(order) if dice.chance(0.1) else order))
        if is_root and len(grid) > 1 and dice.chance(0.3):
            grid = [stage.fuse(*grid)]
            if dice.chance(0.4):
                stage.remap(grid[0], group=dice.pick(2, 3))
        if is_root and grid and dice.chance(0.2):
            wave, grid[0] = stage.split(grid[0], self.s.target.resident_clusters)
            stage.reorder(grid[0], wave)
            if dice.chance(0.3):
                stage.alternate(wave, ways=dice.pick(2, 3))
        for loop in grid[: dice.pick(0, 1, 1, 2, 3)] if is_root else ():
            stage.bind(loop, "block")
        units = dice.pick(
            [], [], ["thread"], ["thread"], ["thread", "thread"], ["warp"], ["warp", "lane"], ["warpgroup"],
            ["cluster_rank"], ["cluster_rank", "thread"],
        )  # fmt: skip
        free = [
            loop for loop in inner if is_root or loop.is_reduction or decisions_of(stage).memory == "shared"
        ]
        for at, unit in zip(sorted(dice.sample(range(len(free)), min(len(free), 2))), units, strict=False):
            if free[at].extent.hi <= (4 if unit in ("warpgroup", "cluster_rank") else 32):
                stage.bind(free[at], unit)
        if inner and dice.chance(0.2):
            self.attempt(stage.vectorize, stage.loops[-1] if stage.loops[-1] in inner else inner[-1])
        if inner and dice.chance(0.15):
            self.attempt(stage.unroll, dice.choice(inner))

    def peel(self, stage, loop):
        """Peels for dense rows, or for strides that no array has, which must be just as right."""
        dice, axes = self.dice, stage.axes + stage.reduce_axes
        along = loop if loop in axes else dice.choice(axes or (None,))
        strides = [1 if x is along else dice.pick(axes[-1].extent, axes[-1].extent, 0, 3, -2) for x in axes]
        return stage.peel(loop, dice.pick(2, 3, 4, 4, 8, 8), strides=strides, offset=dice.pick(0, 0, 1, 6))

    def stage_inputs(self, stage):
        dice, s = self.dice, self.s
        places, tiles = self.places(stage, s.inputs[0]), []
        place = dice.choice(places) if places else None
        for source in stage.producers:
            if source.shape and place and (is_input(source) or dice.chance(0.5)) and dice.chance(0.45):
                tile = s.cache_read(source, dice.pick("shared", "shared", "register"), readers=[stage])
                tile.compute_at(stage, place if dice.chance(0.8) else dice.choice(places))
                if dice.chance(0.25):
                    self.nest(tile, is_root=False)
                self.hosts += [tile] * (not is_input(source))
                if decisions_of(tile).memory == "shared":
                    tiles += [tile] * (decisions_of(tile).placement.axis is place)
                    self.shared(tile, is_input(source))
        if tiles and dice.chance(0.5):
            self.ring(tiles)

    def shared(self, tile, is_copy):
        dice = self.dice
        if is_copy and dice.chance(0.12):
            self.attempt(tile.tensorize, tile.loops, dice.pick(hs.tma_load, hs.cp_async, hs.cp_async)())
        elif dice.chance(0.25):
            tile.set_layout(order=dice.shuffled(tile.axes), padding=dice.pick(0, 1, 4))
        if dice.chance(0.1):
            tile.store_at(decisions_of(tile).placement.stage, decisions_of(tile).placement.stage.loops[0])

    def ring(self, tiles):
        stages = self.dice.randint(1, 4)
        ring = self.s.circular_buffer(
            tiles, stages=stages, in_flight=self.dice.pick(0, self.dice.randrange(stages))
        )
        if self.dice.chance(0.5):
            self.s.warp_specialize(ring)

    def loads(self, tiles, rank=None):
        """Gives shared copies their instructions and rings."""
        dice = self.dice
        for tile in tiles:
            load = dice.pick(hs.tma_load, hs.tma_load, hs.tma_load, hs.cp_async, None)
            if load and (window_of(tile) or dice.chance(0.1)):
                tile.tensorize(tile.axes[-2:], load())
                if load is hs.tma_load and rank and tile is tiles[-1] and dice.chance(0.7):
                    tile.multicast(rank)
            if dice.chance(0.2):
                tile.set_layout(swizzle=dice.pick(0, 0, 0, 32, 32, 32, 64, 128))
        for group in dice.pick([tiles], [tiles], [tiles], [], [tiles[:1]], [[tile] for tile in tiles]):
            self.ring(group)

    def grid(self, root, loops):
        dice, tile = self.dice, root.fuse(*loops)
        if len(loops) > 1 and dice.chance(0.3):
            root.remap(tile, group=2)
        if dice.chance(0.6):
            wave, tile = root.split(tile, self.s.target.resident_clusters)
            tile = root.reverse(tile, every_other=wave) if dice.chance(0.3) else tile
            root.reorder(tile, wave)
            if dice.chance(0.25):
                root.alternate(wave)
        root.bind(tile, "block")

    def stores(self, root, place, axes, may_use_stmatrix):
        dice, s = self.dice, self.s
        staged = s.cache_write(root, "shared").compute_at(root, place)
        if may_use_stmatrix and root.dtype.itemsize == 2 and dice.chance(0.6):
            staged.tensorize(staged.axes, hs.stmatrix())
        if dice.chance(0.6):
            root.tensorize(axes, hs.tma_store())
            if dice.chance(0.6):
                s.circular_buffer([staged], stages=dice.randint(1, 3))

    def matmul(self):
        dice, s = self.dice, self.s
        (root,), acc = s.outputs, s["product"]
        acc = s.cache_write(root, "register") if acc is root else acc
        (*batch, m, n), (k,) = root.axes, acc.reduce_axes
        operands = [s.cache_read(source, "shared", readers=[acc]) for source in acc.producers]
        rows, width, groups = dice.pick(64, 64, 64, 128), dice.pick(8, 16, 24, 32, 32, 64), dice.pick(1, 1, 2)
        cluster, pieces = dice.pick(1, 1, 2), dice.pick(1, 1, 2)
        mo, mi = root.split(m, rows * groups * cluster)
        rank, mi = root.split(mi, rows * groups)
        wg, mi = root.split(mi, rows)
        no, ni = root.split(n, width * pieces)
        piece, ni = root.split(ni, width)
        root.reorder(mo, no, rank, wg, piece, mi, ni).bind(rank, "cluster_rank").bind(wg, "warpgroup")
        self.grid(root, [*batch, mo, no])
        depth = 32 // operands[0].dtype.itemsize
        ko, ki = acc.split(k, depth * dice.pick(1, 2, 4))
        if cluster == 1 and dice.chance(0.15):  # the blocks of a cluster share K
            ko, part = acc.split(ko, dice.pick(2, 3))
            acc.bind(part, "cluster_rank").compute_at(root, wg)
            acc.reorder(part, *acc.axes)
        elif dice.chance(0.15):  # as for fp8, whose sums are promoted every few steps
            period, ko = acc.split(ko, 2)
            total, acc = acc, acc.rfactor(period)
            total.compute_at(root, wg).reorder(period, *total.axes)
            acc.compute_at(total, period)
        else:
            acc.compute_at(root, dice.pick(wg, wg, wg, piece))
        steps = list(acc.split(ki, depth)) if dice.chance(0.3) else [ki]
        acc.reorder(ko, *steps[:-1], *acc.axes, steps[-1])
        acc.tensorize((*acc.axes[-2:], steps[-1]), hs.wgmma())
        for operand in operands:
            operand.compute_at(acc, ko)
        if dice.chance(0.2):
            fragment = s.cache_read(operands[0], "register").compute_at(acc, dice.choice([ko, *steps[:-1]]))
            if fragment.dtype.itemsize == 2 and dice.chance(0.5):
                fragment.tensorize(fragment.axes, hs.ldmatrix())
        self.loads(operands, rank)
        if dice.chance(0.1):
            acc.lag(ko)
        if dice.chance(0.3) and not decisions_of(root).alternation:
            root.stagger(wg, ko)
        for extra in (x for x in s.inputs[2:] if x.shape and acc is not root and dice.chance(0.5)):
            self.loads([s.cache_read(extra, "shared").compute_at(root, dice.pick(wg, piece))])
        if dice.chance(0.5):
            self.stores(root, piece, (mi, ni), may_use_stmatrix=True)

    def chained(self):
        dice, s = self.dice, self.s
        (root,), first = s.outputs, s["first"]
        acc = s.cache_write(root, "register")
        x, w = (s.cache_read(source, "shared") for source in first.producers)
        v = s.cache_read(acc.producers[1], "shared")
        groups = dice.pick(1, 2, 2, 3)
        mo, mi = root.split(root.axes[0], 64 * groups)
        wg, mi = root.split(mi, 64)
        self.grid(root.bind(wg, "warpgroup"), [root.reverse(mo) if dice.chance(0.3) else mo])
        ko, ki = acc.split(acc.reduce_axes[0], dice.pick(16, 32))
        ko = acc.reverse(ko) if dice.chance(0.2) else ko
        outer = []
        if dice.chance(0.25):
            *outer, ko = acc.split(ko, **{dice.pick("factor", "parts"): dice.pick(2, 3)})
        acc.compute_at(root, wg).reorder(*outer, ko, *acc.axes, ki).tensorize((*acc.axes, ki), hs.wgmma())
        first.compute_at(acc, ko).tensorize((*first.axes, *first.reduce_axes), hs.wgmma())
        for name in dice.pick(["rounded"], ["hidden", "rounded"]):
            s[name].compute_at(acc, ko)
        if dice.chance(0.15):
            s.cache_read("rounded", "shared").compute_at(acc, ko)
        lags = dice.chance(0.7)
        x.compute_at(root, wg)
        for tile in (x, w.compute_at(acc, ko), v.compute_at(acc, ko)):
            if load := dice.pick(hs.tma_load, hs.tma_load, hs.tma_load, hs.cp_async, None):
                tile.tensorize(tile.axes, load())
            if not lags:
                self.ring([tile])
            elif load is hs.tma_load and dice.chance(0.8):
                s.warp_specialize(s.circular_buffer([tile], stages=dice.randint(1, 3)))
        if lags:
            acc.lag(ko)
        if dice.chance(0.7) and not decisions_of(root).alternation:
            root.stagger(wg, ko)
        if dice.chance(0.3):
            self.stores(root, wg, (mi, root.axes[1]), may_use_stmatrix=True)

    def streamed(self):
        dice, s = self.dice, self.s
        root = s.outputs[-1]
        if len(root.axes) != 2 or is_reduction(root):
            return self.general()
        mo, mi = root.split(root.axes[0], dice.pick(8, 16, 24, 32))
        no, ni = root.split(root.axes[1], dice.pick(16, 32, 48, 128))
        rank, mi = root.split(mi, parts=dice.pick(1, 1, 2))
        root.reorder(mo, no, rank, mi, ni).bind(rank, "cluster_rank")
        if dice.chance(0.5):
            self.grid(root, [mo, no])
        else:
            root.bind(mo, "block")
        self.hosts = []
        sources = [x for x in s.inputs if x in self.upstream(root) and x.shape][:3]
        if tiles := [s.cache_read(source, "shared").compute_at(root, rank) for source in sources]:
            self.loads(tiles, rank if len(sources[-1].shape) == 1 else None)
        if dice.chance(0.4):
            self.stores(root, rank, (mi, ni), may_use_stmatrix=False)
        elif dice.chance(0.8):
            self.read_early(root, rank, mi, [tile for tile in tiles if tile.shape == root.shape])
        return None

    def read_early(self, root, place, rows, tiles):
        """Threads load tiles to registers and use them only after the release, with loads still under way."""
        by_rows = self.dice.chance(0.7)  # whose bank conflicts make the loads slow
        if by_rows:
            root.bind(rows, "thread")
        for tile in tiles:
            held = self.s.cache_read(tile, "register").compute_at(root, place)
            if by_rows:
                held.bind(held.axes[0], "thread")

    def wander(self, steps):
        """Keeps those blind steps that lowering accepts, which leads to odd but legal schedules."""
        for _ in range(steps if _is_accepted(self.s) else 0):
            before = self.s.copy()
            while self.s.key() == before.key():
                self.blind_step()
            self.s = self.s if _is_accepted(self.s) else before

    def blind_step(self):
        dice, s = self.dice, self.s
        busy = [stage for stage in s.stages if decisions_of(stage).applied or decisions_of(stage).memory]
        stage, other = (dice.choice(busy if busy and dice.chance(0.7) else s.stages) for _ in range(2))
        loop, second, theirs = (dice.choice(x.loops or (None,)) for x in (stage, stage, other))
        memory = dice.pick("register", "shared", "global")
        steps = [
            lambda: stage.split(loop, **{dice.pick("factor", "parts"): dice.choice(_FACTORS)}),
            lambda: stage.fuse(loop, second),
            lambda: stage.reorder(loop, second),
            lambda: stage.remap(loop, group=2),
            lambda: stage.reverse(loop, every_other=dice.pick(None, second)),
            lambda: self.peel(stage, loop),
            lambda: stage.lag(loop),
            lambda: stage.stagger(loop, theirs),
            lambda: stage.unroll(loop),
            lambda: stage.vectorize(loop),
            lambda: stage.bind(loop, dice.choice(_UNITS)),
            lambda: stage.tensorize(stage.loops[-dice.randint(1, 3) :], dice.choice(_INSTRUCTIONS)()),
            lambda: stage.compute_root(),
            lambda: stage.compute_inline(),
            lambda: stage.compute_at(other, theirs),
            lambda: stage.store_at(other, theirs),
            lambda: stage.compute_with(other),
            lambda: stage.set_layout(order=dice.shuffled(stage.axes), swizzle=dice.pick(None, 0, 32)),
            lambda: stage.rfactor(loop),
            lambda: stage.stream_k(loop, tile=[dice.pick(1, 4)] * len(stage.axes), blocks=5, parts=3),
            lambda: stage.walk_parts(),
            lambda: stage.absorb(),
            lambda: stage.reshape(dice.pick([product(stage.shape)], [*stage.shape, 1])),
            lambda: stage.join_products([x for x in s.stages if is_contraction(x)], align=dice.pick(1, 8)),
            lambda: stage.skip(loop),
            lambda: s.online(stage, [other]),
            lambda: s.recompute(stage, readers=s.readers_of(stage)[-1:]),
            lambda: stage.multicast(theirs),
            lambda: stage.alternate(loop),
            lambda: stage.launch_early(),
            lambda: stage.load_early(),
            lambda: stage.launch_with(other),
            lambda: stage.resolve_duplicates(dice.pick("distinct", "compare", "atomic")),
            lambda: s.cache_read(stage, memory),
            lambda: s.cache_write(stage, memory),
            lambda: s.circular_buffer([stage], stages=2, in_flight=dice.pick(0, 1)),
            lambda: s.warp_specialize(
                dice.choice(s.rings or [None]),
                registers=dice.pick(None, None, (40, 232), (32, 160), (40, 20)),
            ),
            lambda: s.assume(dice.choice(list(s.symbols.values())) % dice.pick(2, 4) == 0),
        ]
        result = self.attempt(dice.choice(steps))
        # What a step makes is of little interest until it is put to use.
        if isinstance(result, tuple) and dice.chance(0.7):
            self.attempt(stage.bind, dice.choice(result), dice.choice(_UNITS))
        elif result in s.stages and result is not stage and dice.chance(0.7):
            reader = next(x for x in s.stages if result in x.producers)
            self.attempt(result.compute_at, reader, dice.choice(reader.loops or (None,)))
