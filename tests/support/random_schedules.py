"""A random fusion with a random schedule, all decided by one seed, and its check against the reference."""

import hopsack as hs
from hopsack.codegen.lower import lower
from hopsack.ir.arrays.binding import spec_of
from hopsack.ir.graph.printer import replay
from hopsack.ir.tile import statements as t
from hopsack.runtime.checks import bind_call, broken_fact
from hopsack.runtime.simulator import estimate_seconds
from hopsack.scheduler.primitives.decisions import REWRITES
from hopsack.scheduler.primitives.stage import decisions_of, home_of
from tests.support.random_maths import Dice, RandomMaths
from tests.support.random_primitives import RandomScheduler
from tests.support.reference import evaluate
from tests.support.scheduled import assert_same, poisoned, run_module

_SLOWEST_SECONDS = 1
_OUTLINES = (*["general"] * 6, "matmul", "matmul", "streamed", "chained", "masked", "online", "online")
SMALL = {
    "matmul": {"M": (16, 72, 136, 264), "N": (8, 40, 72), "K": (16, 64, 80, 208), "B": (1, 2)},
    "chained": {"M": (16, 136, 392), "N": (16, 32), "K": (16, 40, 80, 144), "D": (16, 32)},
    "streamed": {"M": (8, 24, 40), "N": (16, 40, 104), "K": (8, 16)},
    "masked": {"M": (1, 5, 8, 13), "N": (2, 16, 24, 37), "K": (1, 3, 4)},
    "online": {"M": (1, 5, 8, 13), "N": (2, 16, 24, 37), "K": (1, 3, 4)},
    "scanned": {"M": (1, 3, 8), "N": (2, 16, 37, 64), "K": (4, 9)},
    "general": {"M": (1, 5, 8, 13, 20), "N": (2, 7, 16, 24, 37), "K": (0, 1, 3, 3, 4, 4, 9, 9, 12, 12)},
}
"""For each outline of a schedule, the sizes that each letter is drawn from."""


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
        assert (
            not (decisions_of(stage).applied - REWRITES or decisions_of(stage).memory)
            or home_of(stage).name in written
        ), f"{stage} was inlined."
        assert not decisions_of(stage).instruction or (stage.name, decisions_of(stage).instruction) in used, (
            f"{stage} is not tensorized."
        )
        assert (decisions_of(stage).memory == "shared") == (stage.name in shared), (
            f"{stage} is in the wrong memory."
        )
        assert (
            not decisions_of(stage).storage.swizzle
            or shared[stage.name].swizzle == decisions_of(stage).storage.swizzle
        )
    rings = {
        (x.buffers[0].name, x.stages, x.specialized, x.budget)
        for kernel in lowered.tiled
        for x in kernel.rings
    }
    for ring in schedule.rings:
        specialized = schedule.specialized
        assert (ring.members[0].name, ring.stages, ring in specialized, specialized.get(ring)) in rings


class Trial:
    """A fusion, a schedule of it, and data: the schedule's examples, and more of other sizes."""

    def __init__(self, seed, wandering=0.15, *, outline=None, sizes=SMALL, letters=None, peels=False):
        self.dice = dice = Dice(seed)
        self.outline = outline or dice.choice(_OUTLINES)
        options = sizes[self.outline]
        if self.outline == "matmul":
            dtype = dice.pick(hs.bfloat16, hs.bfloat16, hs.float16, hs.float32, hs.int8, hs.float8_e4m3fn)
            options = {letter: options[letter] for letter in dice.pick("MNK", "MNK", "MNK", "MNKB")}
        elif self.outline == "chained":
            dtype = dice.pick(hs.bfloat16, hs.float16)
        elif self.outline == "streamed":
            dtype = dice.pick(hs.float32, hs.float32, hs.bfloat16)
        elif self.outline in ("masked", "online"):
            dtype = dice.pick(hs.float32, hs.float32, hs.float64)
        else:
            dtype = dice.pick(hs.float32, hs.float32, hs.float32, hs.bfloat16, hs.int32, hs.float64)
        sizes = {letter: dice.choice(values) for letter, values in options.items()}
        maths = RandomMaths(dice, sizes, dtype)
        maths.general(letters) if self.outline in ("general", "streamed") else getattr(maths, self.outline)()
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
        scheduler = RandomScheduler(dice, self.schedule, peels=peels)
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
            for found, wanted in zip(outputs, expected, strict=True):
                tolerance = 2**-7 if found.itemsize == 2 else 2e-5
                assert_same([found], [wanted], tolerance * (self.outline == "online"))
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
