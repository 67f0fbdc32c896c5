"""Random fusions, and random sequences of primitives on them, each decided by one seed.

Primitives drawn blindly are nearly always refused. So a trial follows the outline of a sensible
schedule with every choice drawn at random, and then often adds a few blind steps. Data are small
integers and their growth is bounded, so that every order of summation gives the same bits.
"""

import math
from dataclasses import dataclass
from random import Random

import numpy as np

import hopsack as hs
from hopsack.codegen.lower import lower
from hopsack.ir import tile as t
from hopsack.ir.binding import spec_of
from hopsack.ir.graph_printer import replay
from hopsack.runtime.checks import bind_call, broken_fact
from hopsack.runtime.simulator import estimate_seconds
from hopsack.scheduler.views import window_of
from tests.support.reference import evaluate
from tests.support.scheduled import assert_same, poisoned, run_module

_EXACT = 2**23
_SLOWEST_SECONDS = 1
_FACTORS = (1, 2, 2, 3, 4, 4, 5, 8, 8, 16, 32)
_UNITS = ("block", "cluster_rank", "warpgroup", "warp", "lane", "thread")
_INSTRUCTIONS = (hs.wgmma, hs.tma_load, hs.tma_store, hs.cp_async, hs.stmatrix, hs.ldmatrix)


def state_of(schedule):
    """All that a primitive can change."""
    stages = [
        {key: value.copy() if isinstance(value, list | dict) else value for key, value in vars(stage).items()}
        for stage in schedule.stages
    ]
    return schedule.key(), len(schedule.all_axes), len(schedule.rings), len(schedule.specialized), stages


class _Dice(Random):
    def chance(self, probability):
        return self.random() < probability

    def pick(self, *options):
        return self.choice(options)

    def shuffled(self, items):
        return self.sample(list(items), len(items))


# Fusions


@dataclass(frozen=True)
class _Value:
    tensor: hs.Tensor
    letters: str
    """The size of each axis."""
    bound: int


class _Maths:
    def __init__(self, dice, sizes, dtype):
        self.dice, self.sizes, self.dtype = dice, sizes, dtype
        self.fixed = {letter for letter in sizes if dice.chance(0.4)}
        self.fusion, self.shapes = hs.Fusion(), []

    def input(self, letters):
        shape = tuple(self.sizes[n] if n in self.fixed else n for n in letters)
        self.shapes.append(letters)
        return _Value(self.fusion.input(f"x{len(self.shapes)}", shape, self.dtype), letters, 3)

    def aligned(self, value, letters):
        """`value` ready to broadcast against axes `letters`."""
        order = [value.letters.index(n) for n in letters if n in value.letters]
        moved = value.tensor if order == sorted(order) else hs.permute_dims(value.tensor, tuple(order))
        key = tuple(slice(None) if n in value.letters else None for n in letters)
        return moved[key] if None in key else moved

    def pointwise(self, value, others=()):
        dice = self.dice
        if dice.chance(0.3):
            return _Value(value.tensor + 1, value.letters, value.bound + 1)
        fitting = [other for other in others if set(other.letters) <= set(value.letters)]
        if fitting and dice.chance(0.6):
            other = dice.choice(fitting)
        else:
            letters = [n for n in value.letters if dice.chance(0.8)]
            other = self.input("".join(dice.shuffled(letters) if dice.chance(0.2) else letters))
        product = value.bound * other.bound
        function = dice.pick(hs.add, hs.subtract, hs.maximum, hs.multiply if product < 2**10 else hs.add)
        bound = product if function is hs.multiply else value.bound + other.bound
        return _Value(function(value.tensor, self.aligned(other, value.letters)), value.letters, bound)

    def reduced(self, value):
        count = min(self.dice.pick(1, 1, 1, 2), len(value.letters))
        gone = self.dice.sample(value.letters, count)
        function = self.dice.pick(hs.sum, hs.sum, hs.max, hs.min)
        function = function if all(self.sizes[n] for n in gone) else hs.sum
        tensor = function(value.tensor, axis=tuple(map(value.letters.index, gone)))
        growth = math.prod(self.sizes[n] for n in gone) if function is hs.sum else 1
        return _Value(tensor, "".join(n for n in value.letters if n not in gone), value.bound * growth)

    def multiplied(self, value):
        unused = [n for n in self.sizes if n not in value.letters]
        if len(value.letters) < 2 or not unused:
            return self.reduced(value)
        summed, new = value.letters[-1], self.dice.choice(unused)
        tensor = value.tensor @ self.aligned(
            self.input(self.dice.pick(summed + new, new + summed)), summed + new
        )
        return _Value(tensor, value.letters[:-1] + new, value.bound * 4 * self.sizes[summed])

    def moved(self, value):
        """The same shape, or a permutation of it, through a view, a join or a gather."""
        tensor, kind = value.tensor, self.dice.pick("permute", "flip", "shift", "reshape", "gather")
        if kind == "permute":
            letters = "".join(self.dice.shuffled(value.letters))
            return _Value(self.aligned(value, letters), letters, value.bound)
        if kind == "flip":
            tensor = tensor[..., ::-1]
        elif kind == "shift" and value.letters[-1] in self.fixed:
            tensor = hs.concat([tensor[..., 1:], tensor[..., :1]], axis=-1)
        elif kind == "reshape" and set(value.letters) <= self.fixed:
            tensor = hs.reshape(hs.reshape(tensor, (-1,))[::-1] + 0, tensor.shape)
        elif kind == "gather" and min(self.sizes.values()) > 3:
            tensor = hs.take(tensor, self.input(value.letters[0]).tensor.astype(hs.int32), axis=0)
        return _Value(tensor, value.letters, value.bound)

    def general(self):
        dice = self.dice
        values = [self.input("".join(dice.sample(list(self.sizes), dice.pick(1, 2, 2, 2, 2, 3))))]
        for _ in range(dice.randint(1, 4)):
            value = values[-1] if dice.chance(0.8) else dice.choice(values)
            step = dice.pick(None, None, None, self.reduced, self.reduced, self.multiplied, self.moved)
            result = step(value) if step and value.letters else self.pointwise(value, values)
            if step == self.reduced and dice.chance(0.4):  # as in a norm
                back = self.aligned(result, value.letters)
                result = _Value(value.tensor - back, value.letters, value.bound + result.bound)
            values += [result] * (result.bound < _EXACT)
        extra = [dice.choice(values[1:])] if values[2:] and dice.chance(0.3) else []
        for tensor in {id(value.tensor): value.tensor for value in (*extra, values[-1])}.values():
            self.fusion.output(tensor)

    def matmul(self):
        dice, batch = self.dice, "B" * ("B" in self.sizes)
        wide = self.dtype.itemsize == 2
        a = self.input(batch + (dice.pick("MK", "MK", "KM") if wide else "MK"))
        b = self.input(dice.pick(batch, "") + (dice.pick("NK", "NK", "KN") if wide else "NK"))
        a, b = (self.pointwise(x) if wide and dice.chance(0.1) else x for x in (a, b))
        left, right = self.aligned(a, batch + "MK"), self.aligned(b, b.letters[:-2] + "KN")
        precision = "tf32" if self.dtype is hs.float32 else None
        value = _Value(hs.matmul(left, right, precision=precision).named("product"), batch + "MN", 2**15)
        while self.dtype.itemsize > 1 and dice.chance(0.35):
            value = self.pointwise(value)
        self.fusion.output(value.tensor)

    def arrays(self, sizes, seed, layouts):
        random = np.random.default_rng(seed)
        arrays = []
        for letters, layout in zip(self.shapes, layouts, strict=True):
            shape = [sizes[n] for n in letters]
            row = {"padded": -(-shape[-1] // 16) * 16, "offset": shape[-1] + 1}.get(layout) if shape else None
            array = np.array(random.integers(-3, 4, [*shape[:-1], row] if row else shape), self.dtype.numpy)
            if row:
                array = array[..., 1:] if layout == "offset" else array[..., : shape[-1]]
            arrays.append(array.copy(order="F") if layout == "fortran" else array)
        return arrays


# Schedules


def _is_accepted(schedule):
    try:
        return bool(lower(schedule))
    except hs.ScheduleError:
        return False


class _Scheduler:
    def __init__(self, dice, schedule):
        self.dice, self.s = dice, schedule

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
        inner = [stage for stage in s.stages if stage.body and not stage.is_output]
        twins = [(a, b) for a in inner for b in inner if a is not b and a.shape == b.shape]
        if twins and dice.chance(0.15):
            follower, leader = dice.choice(twins)
            self.attempt(follower.compute_with, leader)
        self.hosts, done = [], set()
        while waiting := [stage for stage in s.stages if stage.body and stage not in done]:
            done.add(stage := waiting[-1])
            if stage.leader is stage and "compute_at" not in stage.lines:
                self.stage(stage, [x for x in self.hosts if stage in self.upstream(x)])

    def upstream(self, stage):
        """The stages that `stage` reads, directly or through those that are inlined so far."""
        inlined = [x for x in stage.producers if x not in self.hosts]
        return {*stage.producers, *(x for producer in inlined for x in self.upstream(producer))}

    def stage(self, stage, readers):
        dice, s = self.dice, self.s
        leads = any(other.leader is stage for other in s.stages if other is not stage)
        if not (stage.is_output or stage.reducer or stage.memory or leads or dice.chance(0.4)):
            return
        keeps_root = stage.memory == "global" or dice.chance(0.4 if stage.is_output else 0.2)
        is_root = not readers or (keeps_root and stage.memory in (None, "global"))
        if is_root:
            if not stage.is_output:
                self.attempt(stage.compute_root)
            if not stage.is_output and dice.chance(0.3):
                self.attempt(stage.set_layout, order=dice.shuffled(stage.axes), align=dice.pick(1, 8))
            if dice.chance(0.1):
                stage.launch_early()
        elif len(readers) == 1 and (places := self.places(readers[0], stage)) and dice.chance(0.8):
            self.attempt(stage.compute_at, readers[0], dice.choice(places))
        elif readers and stage.memory is None and dice.chance(0.7):
            self.attempt(stage.compute_at, readers[0], dice.choice(readers[0].loops[:2] or (None,)))
        if stage.reducer and dice.chance(0.25):
            axis = dice.choice([loop for loop in stage.loops if loop.is_reduction])
            parts = self.attempt(stage.split, axis, parts=dice.pick(2, 3, 4)) or [axis]
            self.attempt(stage.rfactor, parts[0])
        if dice.chance(0.25):
            self.attempt(s.cache_write, stage, dice.pick("register", "shared", "shared", "global"))
        if is_root or stage.reducer or dice.chance(0.25):
            self.nest(stage, is_root)
        self.hosts.append(stage)
        self.stage_inputs(stage)

    def places(self, host, stage):
        loops = [loop for loop in host.loops if host.marks.get(loop) != "vectorize"]
        return loops[-3:] if any(size.hi > 100 for size in stage.shape) else loops

    def nest(self, stage, is_root):
        dice = self.dice
        spatial = [loop for loop in stage.loops if not loop.is_reduction]
        if is_root and len(spatial) > 1 and dice.chance(0.2):
            self.attempt(stage.fuse, *dice.sample(spatial, 2))
        outer, inner = [], []
        for loop in stage.loops:
            wanted = 0.85 if is_root or loop.is_reduction else 0.3
            parts = dice.chance(wanted) and self.attempt(stage.split, loop, dice.choice(_FACTORS))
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
        free = [loop for loop in inner if is_root or loop.is_reduction or stage.memory == "shared"]
        for at, unit in zip(sorted(dice.sample(range(len(free)), min(len(free), 2))), units, strict=False):
            if free[at].extent.hi <= (4 if unit in ("warpgroup", "cluster_rank") else 32):
                stage.bind(free[at], unit)
        if inner and dice.chance(0.2):
            self.attempt(stage.vectorize, stage.loops[-1] if stage.loops[-1] in inner else inner[-1])
        if inner and dice.chance(0.15):
            self.attempt(stage.unroll, dice.choice(inner))

    def stage_inputs(self, stage):
        dice, s = self.dice, self.s
        places, tiles = self.places(stage, s.inputs[0]), []
        place = dice.choice(places) if places else None
        for source in stage.producers:
            if source.shape and place and (source.body is None or dice.chance(0.5)) and dice.chance(0.45):
                tile = s.cache_read(source, dice.pick("shared", "shared", "register"), readers=[stage])
                tile.compute_at(stage, place if dice.chance(0.8) else dice.choice(places))
                if dice.chance(0.25):
                    self.nest(tile, is_root=False)
                self.hosts += [tile] * (source.body is not None)
                if tile.memory == "shared":
                    tiles += [tile] * (tile.placement.axis is place)
                    self.shared(tile, source.body is None)
        if tiles and dice.chance(0.5):
            self.ring(tiles)

    def shared(self, tile, is_copy):
        dice = self.dice
        if is_copy and dice.chance(0.12):
            self.attempt(tile.tensorize, tile.loops, dice.pick(hs.tma_load, hs.cp_async, hs.cp_async)())
        elif dice.chance(0.25):
            tile.set_layout(order=dice.shuffled(tile.axes), padding=dice.pick(0, 1, 4))
        if dice.chance(0.1):
            tile.store_at(tile.placement.stage, tile.placement.stage.loops[0])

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
        for extra in (x for x in s.inputs[2:] if x.shape and acc is not root and dice.chance(0.5)):
            self.loads([s.cache_read(extra, "shared").compute_at(root, dice.pick(wg, piece))])
        if dice.chance(0.5):
            self.stores(root, piece, (mi, ni), may_use_stmatrix=True)

    def streamed(self):
        dice, s = self.dice, self.s
        root = s.outputs[-1]
        if len(root.axes) != 2 or root.reducer:
            return self.general()
        mo, mi = root.split(root.axes[0], dice.pick(8, 16, 24))
        no, ni = root.split(root.axes[1], dice.pick(16, 32, 48))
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
        if dice.chance(0.5):
            self.stores(root, rank, (mi, ni), may_use_stmatrix=False)
        return None

    def wander(self, steps):
        """Keeps those blind steps that lowering accepts, which leads to odd but legal schedules."""
        for _ in range(steps if _is_accepted(self.s) else 0):
            before = self.s.copy()
            while self.s.key() == before.key():
                self.blind_step()
            self.s = self.s if _is_accepted(self.s) else before

    def blind_step(self):
        dice, s = self.dice, self.s
        busy = [stage for stage in s.stages if stage.lines or stage.memory]
        stage, other = (dice.choice(busy if busy and dice.chance(0.7) else s.stages) for _ in range(2))
        loop, second, theirs = (dice.choice(x.loops or (None,)) for x in (stage, stage, other))
        memory = dice.pick("register", "shared", "global")
        steps = [
            lambda: stage.split(loop, **{dice.pick("factor", "parts"): dice.choice(_FACTORS)}),
            lambda: stage.fuse(loop, second),
            lambda: stage.reorder(loop, second),
            lambda: stage.remap(loop, group=2),
            lambda: stage.unroll(loop),
            lambda: stage.vectorize(loop),
            lambda: stage.bind(loop, dice.choice(_UNITS)),
            lambda: stage.tensorize(stage.loops[-dice.randint(1, 3) :], dice.choice(_INSTRUCTIONS)()),
            lambda: stage.compute_root(),
            lambda: stage.compute_at(other, theirs),
            lambda: stage.store_at(other, theirs),
            lambda: stage.compute_with(other),
            lambda: stage.set_layout(order=dice.shuffled(stage.axes), swizzle=dice.pick(None, 0, 32)),
            lambda: stage.rfactor(loop),
            lambda: stage.multicast(theirs),
            lambda: stage.alternate(loop),
            lambda: stage.launch_early(),
            lambda: s.cache_read(stage, memory),
            lambda: s.cache_write(stage, memory),
            lambda: s.circular_buffer([stage], stages=2, in_flight=dice.pick(0, 1)),
            lambda: s.warp_specialize(dice.choice(s.rings or [None])),
            lambda: s.assume(dice.choice(list(s.symbols.values())) % dice.pick(2, 4) == 0),
        ]
        result = self.attempt(dice.choice(steps))
        # What a step makes is of little interest until it is put to use.
        if isinstance(result, tuple) and dice.chance(0.7):
            self.attempt(stage.bind, dice.choice(result), dice.choice(_UNITS))
        elif result in s.stages and result is not stage and dice.chance(0.7):
            reader = next(x for x in s.stages if result in x.producers)
            self.attempt(result.compute_at, reader, dice.choice(reader.loops or (None,)))


# Trials


def _check_honoured(schedule, lowered):
    """What a schedule asks for shows in the kernels."""
    statements = [statement for kernel in lowered.tiled for statement in t.computes(kernel.body)]
    written = {buffer.name for buffer in t.buffers_written(statements)}
    shared = {tile.name: layout for kernel in lowered.tiled for tile, layout in kernel.shared.items()}
    used = {
        (x.tile.stage, hs.wgmma() if isinstance(x, t.Mma) else getattr(x, "instruction", None))
        for x in statements
    }
    for stage in schedule.stages:
        assert not (stage.lines or stage.memory) or stage.name in written, f"{stage} was inlined."
        assert not stage.instruction or (stage.name, stage.instruction) in used, f"{stage} is not tensorized."
        assert (stage.memory == "shared") == (stage.name in shared), f"{stage} is in the wrong memory."
        assert not stage.storage.swizzle or shared[stage.name].swizzle == stage.storage.swizzle
    rings = {(x.buffers[0].name, x.stages, x.specialized) for kernel in lowered.tiled for x in kernel.rings}
    for ring in schedule.rings:
        assert (ring.members[0].name, ring.stages, ring in schedule.specialized) in rings


class Trial:
    """A fusion, a schedule of it, and data: the schedule's examples, and more of other sizes."""

    def __init__(self, seed, wandering=0.15):
        self.dice = dice = _Dice(seed)
        self.outline = dice.pick(*["general"] * 6, "matmul", "matmul", "streamed")
        if self.outline == "matmul":
            dtype = dice.pick(hs.bfloat16, hs.bfloat16, hs.float16, hs.float32, hs.int8, hs.float8_e4m3fn)
            options = {"M": (16, 72, 136, 264), "N": (8, 40, 72), "K": (16, 64, 80, 208), "B": (1, 2)}
            options = {letter: options[letter] for letter in dice.pick("MNK", "MNK", "MNK", "MNKB")}
        elif self.outline == "streamed":
            dtype = dice.pick(hs.float32, hs.float32, hs.bfloat16)
            options = {"M": (8, 24, 40), "N": (16, 40, 104), "K": (8, 16)}
        else:
            dtype = dice.pick(hs.float32, hs.float32, hs.float32, hs.bfloat16, hs.int32, hs.float64)
            options = {"M": (1, 5, 8, 13, 20), "N": (2, 7, 16, 24, 37), "K": (0, 1, 3, 3, 4, 4, 9, 9, 12, 12)}
        sizes = {letter: dice.choice(values) for letter, values in options.items()}
        maths = _Maths(dice, sizes, dtype)
        maths.matmul() if self.outline == "matmul" else maths.general()
        odd = ("fortran", "offset") * (self.outline == "general")
        layouts = [dice.pick("dense", "padded", "padded", *odd) for _ in maths.shapes]
        smaller = {
            n: size if n in maths.fixed else dice.pick(size, dice.randint(0, size))
            for n, size in sizes.items()
        }
        self.calls = [maths.arrays(sizes, seed, layouts)]
        if smaller != sizes:
            self.calls.append(maths.arrays(smaller, seed + 1, layouts))
        self.schedule = hs.Schedule(maths.fusion, *self.calls[0])
        scheduler = _Scheduler(dice, self.schedule)
        getattr(scheduler, self.outline)()
        for _ in range(dice.pick(0, 0, 0, 0, 1, 1, 3)):
            scheduler.blind_step()
        if dice.chance(wandering):
            scheduler.wander(dice.randint(4, 16))
            self.schedule = scheduler.s

    def __repr__(self):
        shapes = [[f"{x.shape} by {spec_of(x).strides}" for x in inputs] for inputs in self.calls]
        return f"{replay(self.schedule.graph)}\n# called with {shapes}\n{self.schedule.replay()}"

    def lowered(self):
        """The module, or None if lowering refuses."""
        try:
            lowered = lower(self.schedule, wide=self.dice.chance(0.15))
        except hs.ScheduleError as error:
            self.refusal = error
            return None
        _check_honoured(self.schedule, lowered)
        return self._squeezed(lowered.module)

    def run(self, device="sim"):
        """Returns "refused", "right", or "too slow" to simulate. Anything else raises."""
        if (module := self.lowered()) is None:
            return "refused"
        outcome = "too slow"
        for inputs in self.calls:
            specs = list(map(spec_of, inputs))
            values = bind_call(module.spec, specs, None)
            if inputs is not self.calls[0] and broken_fact(module.spec, values):
                continue
            if estimate_seconds(module, values) > _SLOWEST_SECONDS:
                continue
            outcome = "right"
            expected = evaluate(self.schedule.graph, *inputs)
            outputs = [poisoned(array) for array in expected]
            if device == "sim":
                inputs = self._in_place(module.spec, list(inputs), outputs)
                landing, seed = self.dice.pick("late", "random"), self.dice.randrange(100)
                run_module(module, inputs, outputs, landing=landing, seed=seed)
            else:
                out = tuple(outputs) if outputs[1:] else outputs[0]
                hs.compile(self.schedule, device=device)(*inputs, out=out)
            assert_same(outputs, expected)
        return outcome

    def _squeezed(self, module):
        """The module for a GPU with a little less shared memory, if its tiles can share what there is."""
        needed, roomy = max(launch.shared_bytes for launch in module.spec.launches), self.schedule.target
        if needed and self.dice.chance(0.5):
            self.schedule.target = hs.Target(shared_bytes=needed - 1)
            try:
                return lower(self.schedule).module
            except hs.ScheduleError:
                self.schedule.target = roomy
        return module

    def _in_place(self, spec, inputs, outputs):
        """Makes an output the very array of an input, if the module allows that."""
        sources, results = ([array.name for array in arrays] for arrays in (spec.inputs, spec.outputs))
        for source, result in self.dice.shuffled(sorted(spec.in_place)):
            at, array = sources.index(source), outputs[results.index(result)]
            if (inputs[at].shape, inputs[at].strides) == (array.shape, array.strides):
                array[...] = inputs[at]
                inputs[at] = array
                break
        return inputs
