"""A schedule: how a fusion's stages are cut into loops, placed in kernels and mapped to the GPU."""

from __future__ import annotations

import copy
import hashlib
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hopsack.ir.arrays.binding import spec_of
from hopsack.ir.collector import collector_paused
from hopsack.ir.errors import ScheduleError, caller
from hopsack.ir.graph.fusion import Fusion
from hopsack.ir.graph.nodes import Graph
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.index import Condition, Index, index, remembered
from hopsack.ir.instructions import Memory
from hopsack.ir.launch import Array, address_symbol, stride_symbol
from hopsack.ir.specs import Spec
from hopsack.ir.target import RESIDENT_CLUSTERS, ROLE_REGISTERS, Target
from hopsack.ir.tile.statements import RegisterBudget
from hopsack.scheduler.primitives import staging
from hopsack.scheduler.primitives.arguments import check_condition, check_count, check_list
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.facts import Answer as Answer
from hopsack.scheduler.primitives.facts import Facts
from hopsack.scheduler.primitives.from_graph import define_stages
from hopsack.scheduler.primitives.online import online
from hopsack.scheduler.primitives.queries import is_input, is_shared
from hopsack.scheduler.primitives.region import Observation, exactly, is_not_negative, is_zero
from hopsack.scheduler.primitives.row_groups import RowGroups
from hopsack.scheduler.primitives.stage import Stage, decisions_of, is_output, schedule_of
from hopsack.scheduler.primitives.stage_list import Order, StageList
from hopsack.scheduler.primitives.takeover import settle_scatters
from hopsack.scheduler.primitives.trace import Ring, Trace, primitive

StageLike: TypeAlias = Stage | Tensor | str
MAX_SLOTS = 32
"""The most slots that a ring may have."""
_RESERVED = re.compile(rf"{RESIDENT_CLUSTERS.name}|(rank|t)\d+x\d+")
"""The symbols that lowering names for what they stand for, and so cannot rename."""


class Tunable(NamedTuple):
    """The candidates for one kernel, which tuning times."""

    pins_type: type[Any]
    best: Callable[[int], list[Any]]
    """Returns the pins of so many of the best candidates, starting with the one in use."""


class Schedule:
    """How a fusion runs: its kernels, loops, memories and instructions. `s[tensor]` gives a stage.

    It starts with one kernel for each output, and every other stage computed where it is read.

    `examples`, an array or a `Spec` for each input, and `out`, one or None for each output, say
    which strides are 1 or 0 and how arrays are aligned. The kernels rely on that, but on no size.
    `target` is the GPU to schedule for, by default an H100 SXM.
    """

    _axes_to_reuse: Sequence[Axis] = ()
    """The axes that were unpickled with the schedule, which may also be in the user's hands."""

    @collector_paused()
    def __init__(
        self,
        fusion: Fusion | Graph,
        *examples: Any,
        target: Target | None = None,
        out: Sequence[Any] | None = None,
    ) -> None:
        if not isinstance(fusion, Fusion | Graph):
            raise ScheduleError(f"Schedule takes a Fusion, not {type(fusion).__name__}.")
        if not isinstance(target, Target | None):
            raise ScheduleError(f"target must be an hs.Target, not {target!r}.")
        self.graph = fusion.graph() if isinstance(fusion, Fusion) else fusion
        self.target = target or Target()
        """The GPU that the schedule is for."""

        # What automatic schedulers leave for `explain` and for tuning. The schedule only carries it.
        self.notes: list[str] = []
        """Each choice, with its reason."""
        self.choices: dict[str, object] = {}
        """For each kernel that takes pins, by its root's name: the pins that would choose it again."""
        self.tunable: dict[str, Tunable] = {}
        """The kernels whose choices can be pinned, each by a name that a dict of pins may use."""
        self.automatic: tuple[range, Any] | None = None
        """The steps of the trace that `auto_schedule` took, and the pins that it was given."""

        self.region: list[Observation] = []
        """All that was asked of the examples, in order."""

        self.rings: list[Ring] = []
        self._in_rings: set[Stage] = set()
        self.specialized: dict[Ring, RegisterBudget | None] = {}
        """The rings that warps of their own fill, each with the registers that the schedule asks for."""
        self.row_groups: list[RowGroups] = []
        self.all_axes: list[Axis] = []
        self.owners: dict[Axis, Stage] = {}
        self.trace = Trace(self)
        self.stage_list = StageList()
        self._by_node = define_stages(self)
        self.inputs = tuple(self._by_node[node] for node in self.graph.inputs)
        """The stage of each of the fusion's inputs, in order."""
        self.outputs = tuple(self._by_node[node] for node in self.graph.outputs)
        """The stage of each of the fusion's outputs, in order."""
        self.stage_list.count_uses(self.outputs, 1)

        arrays = [stage for stage in (*self.inputs, *self.outputs) if is_input(stage) or is_output(stage)]
        self.symbols = {
            name: leaf for t in arrays for size in t.shape for name, leaf in size.leaves().items()
        }
        """The sizes by name, and "x.strides[0]" and "x.address" (modulo 16) of each array, for `assume`."""
        for name in filter(_RESERVED.fullmatch, self.symbols):
            raise ScheduleError(f"A size cannot be named {name!r}, which kernels use. Choose another name.")
        for stage in arrays:
            layout = [stride_symbol(stage.name, axis) for axis in range(len(stage.shape))]
            self.symbols |= {leaf.name: leaf for leaf in (*layout, address_symbol(stage.name))}
        self._examples = self._describe(examples, out)
        described = [(Array(t.name, t.dtype, t.shape), spec) for t, spec in self._examples.items()]
        self.facts = Facts(described, self.region)
        self.scatter_stages = list(filter(is_shared, self.stages))
        """The result and the updates of each scatter."""
        settle_scatters(self.scatter_stages)

    def _describe(self, examples: Sequence[Any], out: Sequence[Any] | None) -> dict[Stage, Spec | None]:
        if not examples and out is None and any(is_input(stage) for stage in self.inputs):
            return {}
        out = [None] * len(self.outputs) if out is None else out if isinstance(out, list | tuple) else [out]
        for given, stages, what in ((examples, self.inputs, "inputs"), (out, self.outputs, "outputs")):
            if len(given) != len(stages):
                raise ScheduleError(f"Got {len(given)} examples for the {len(stages)} {what} {list(stages)}.")
        specs = {t: spec_of(x) for t, x in zip(self.inputs, examples, strict=True) if is_input(t)}
        return specs | {t: None if x is None else spec_of(x) for t, x in zip(self.outputs, out, strict=True)}

    def _tracer(self) -> tuple[Trace, None]:
        return self.trace, None

    @property
    def stages(self) -> tuple[Stage, ...]:
        """Every stage, each after those that it reads."""
        return self.stage_list.in_order()

    def order_of(self, stage: Stage) -> Order:
        """A key that sorts stages as they stand in `stages`."""
        return self.stage_list.places[stage]

    def readers_of(self, stage: Stage) -> list[Stage]:
        """The stages that have `stage` among their producers, in the order of `stages`."""
        return sorted(self.stage_list.readers.get(stage, ()), key=self.stage_list.places.__getitem__)

    def __getitem__(self, tensor: StageLike) -> Stage:
        """The stage of a tensor of the fusion, or the one with this name."""
        stage = self.find(tensor)
        if stage is None:
            names = ", ".join(stage.name for stage in self.stages[:40]) + ", ..." * (len(self.stages) > 40)
            raise ScheduleError(f"{tensor!r} is not a stage of this schedule. Its stages are {names}.")
        return stage

    def find(self, tensor: object) -> Stage | None:
        """The stage of a tensor or a name, or None if this schedule has no such stage."""
        if isinstance(tensor, Stage):
            return tensor if schedule_of(tensor) is self else None
        if isinstance(tensor, Tensor):
            return self._by_node.get(tensor.node)
        return self.stage_list.by_name.get(tensor) if isinstance(tensor, str) else None

    def example(self, size: Index | int, /) -> int:
        """The value of a size or a stride for the example arrays. It records no fact."""
        if not isinstance(size, Index | int | np.integer):
            raise ScheduleError(f'example takes a size, such as s.symbols["N"] or an extent, not {size!r}.')
        return self.ask(exactly, size)

    def holds(self, condition: Condition | bool) -> bool:
        """Whether a condition is true of the example arrays. The answer joins the region, but is no fact."""
        check_condition(condition, "holds", sys._getframe(1))
        if isinstance(condition, bool):
            return condition
        return self.ask(is_zero if condition.op == "==" else is_not_negative, condition.index)

    def ask(self, question: Callable[..., Answer], *sizes: Index | int) -> Answer:
        """Calls `question` on the examples' values of `sizes`, and records the answer in the region."""
        asked = [self.facts.knowledge.restore(index(size)) for size in sizes]
        for size in asked:
            if size not in self.facts.evaluated:
                self._check_has_example(size)
        return self.facts.ask(question, *asked)

    def _check_has_example(self, value: Index) -> None:
        if RESIDENT_CLUSTERS.name in value.symbols:
            raise ScheduleError(f"{value} is known only at launch. Use s.target.multiprocessors to guess it.")
        if not value.symbols <= self.facts.values.keys():
            raise ScheduleError(f"The value of {value} is needed. Pass example arrays or specs to Schedule.")

    # Primitives

    @primitive
    def cache_read(
        self,
        tensor: StageLike,
        memory: Memory,
        *,
        readers: Sequence[StageLike] | None = None,
        name: str | None = None,
    ) -> Stage:
        """Returns a copy of `tensor` in `memory`, which `readers`, or all its readers, now read instead.

        y[i] = f(x[i])  =>  copy[i] = x[i]; y[i] = f(copy[i])

        The memories are "register", "shared" and "global".
        """
        check_list(readers, "readers")
        chosen = None if readers is None else [self[reader] for reader in readers]
        return staging.cache_read(self[tensor], memory, chosen, name)

    @primitive
    def cache_write(
        self, tensor: StageLike, memory: Memory, *, readers: Sequence[StageLike] = (), name: str | None = None
    ) -> Stage:
        """Returns a stage that computes `tensor` into `memory`; `tensor` becomes a copy of it.

        y[i] = f(x[i])  =>  cache[i] = f(x[i]); y[i] = cache[i]

        `readers` of the tensor then read the new stage directly.
        """
        check_list(readers, "readers")
        return staging.cache_write(self[tensor], memory, [self[reader] for reader in readers or ()], name)

    @primitive
    def recompute(self, tensor: StageLike, *, readers: Sequence[StageLike], name: str | None = None) -> Stage:
        """Returns a second stage that computes `tensor` afresh, for `readers` alone.

        a = f(x); y = g(a); z = h(a)  =>  a = f(x); again = f(x); y = g(a); z = h(again)

        The copy of a map includes the maps that would be inlined into it.
        """
        if not isinstance(readers, list | tuple):
            raise ScheduleError(f"readers must be a list, not {readers!r}.")
        return staging.recompute(self[tensor], [self[reader] for reader in readers], name)

    @primitive
    def online(self, tensor: StageLike, members: Sequence[StageLike]) -> Stage:
        """Folds a sum in one pass with the maximum that it depends on, and returns the stage of that pass.

        for n: top = max(top, x[n])         =>  for n: new = max(top, x[n])
        for n: total += exp(x[n] - top)             total = total * exp(top - new) + exp(x[n] - new)
                                                    top = new

        `members` are that maximum, and then any other reductions over the same axis that are to share the
        pass. Each becomes a map of its result. The terms of the maximum get the stage `<tensor>_scores`.
        """
        if not isinstance(members, list | tuple) or not members:
            raise ScheduleError(f"online takes a list of reductions, a maximum first, not {members!r}.")
        lead, *others = (self[member] for member in members)
        return online(self[tensor], lead, others)

    @primitive
    def circular_buffer(self, tensors: Sequence[StageLike], *, stages: int, in_flight: int = 0) -> Ring:
        """Gives shared tiles, all computed at one loop, a ring of `stages` slots so that copies run ahead.

        for k:                =>  fill the slots of the first `stages` iterations
            fill tile(k)          for k:
            use tile                  use slot k % stages; fill it with tile(k + stages)

        A slot is released `in_flight` iterations late, so that its wgmma overlaps the next.
        """
        check_count(stages, "stages", MAX_SLOTS)
        check_count(in_flight, f"in_flight, with {stages} stages,", stages - 1, least=0)
        if not isinstance(tensors, list | tuple) or not tensors:
            raise ScheduleError(f"circular_buffer takes a list of tensors, not {tensors!r}.")
        members = tuple(dict.fromkeys(self[tensor] for tensor in tensors))
        for member in members:
            if (memory := decisions_of(member).memory) == "register":
                raise ScheduleError(
                    f'{member} is in registers, so it has no ring. Make it a cache in "shared" memory.'
                )
            if memory != "shared":
                raise ScheduleError(
                    f'{member} is not in shared memory; ring a cache_read("{member}", "shared").'
                )
            if member in self._in_rings:
                raise ScheduleError(f"{member} is already in a circular buffer.")
        self._in_rings.update(members)
        self.rings.append(Ring(len(self.rings), members, stages, in_flight, self.trace.location or caller()))
        return self.rings[-1]

    @primitive
    def warp_specialize(self, ring: Ring, *, registers: tuple[int, int] | None = None) -> None:
        """Moves the filling of a ring to warps of its own.

            for k: fill slot; use slot  =>  producer: for k: fill slot
                                            consumer: for k: use slot

        `registers` is how many each thread of the producer and of the consumer has, such as (40, 232).
        By default the producer gives up what it can if the consumer uses wgmma and has too few.
        """
        if not isinstance(ring, Ring) or ring not in self.rings[ring.number : ring.number + 1]:
            raise ScheduleError(f"warp_specialize takes what circular_buffer returned, not {ring!r}.")
        if registers is not None and not (
            isinstance(registers, list | tuple)
            and len(registers) == 2
            and all(isinstance(count, int | np.integer) and count in ROLE_REGISTERS for count in registers)
        ):
            raise ScheduleError(
                f"registers must be a pair (producer, consumer) of multiples of {ROLE_REGISTERS.step} from "
                f"{ROLE_REGISTERS[0]} to {ROLE_REGISTERS[-1]}, not {registers!r}."
            )
        budget = RegisterBudget(*map(int, registers)) if registers else None
        if self.specialized.get(ring) not in (None, budget):
            raise ScheduleError(f"This ring is already warp-specialised with {self.specialized[ring]}.")
        self.specialized[ring] = budget

    @primitive
    def assume(self, condition: Condition | bool) -> None:
        """Records a fact such as `n <= 8192` or `n % 8 == 0`, which every launch then checks.

        for io: for ii < 8:                =>  for io: for ii < 8:
            if io * 8 + ii < n: y[..] = ...        y[..] = ...

        It takes one comparison of sizes, other than `!=`. One of fixed sizes that is true needs no record.
        """
        check_condition(condition, "assume", sys._getframe(2))  # past the wrapper of a primitive
        if condition is False:
            raise ScheduleError("assume takes a comparison of sizes that can hold, not False.")
        if isinstance(condition, Condition):
            self.check_symbols(condition.index)
            self.facts.add(condition, f"what the schedule assumed at {self.trace.location or caller()}")

    # The schedule as a whole

    def copy(self) -> Schedule:
        """An independent schedule that has had the same primitives."""
        other = self.rewound(len(self.trace.steps))
        other.notes, other.choices, other.automatic = list(self.notes), dict(self.choices), self.automatic
        other.tunable, other.region[:] = dict(self.tunable), self.region
        return other

    def rewound(self, steps: int) -> Schedule:
        """A new schedule with only the first so many of the primitives that this one has had."""
        examples, out = self._given()
        other = Schedule(self.graph, *examples, target=self.target, out=out)
        other.trace.take(self.trace.steps[:steps])
        return other

    def __getstate__(self) -> tuple[Any, ...]:
        """Leaves out the region and the candidates for tuning, which serve only the call that scheduled."""
        carried = {"notes": self.notes, "choices": self.choices, "automatic": self.automatic}
        return self.graph, self._given(), self.target, self.trace.steps, self.all_axes, carried

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        graph, (examples, out), target, steps, self._axes_to_reuse, carried = state
        Schedule.__init__(self, graph, *examples, target=target, out=out)
        self.trace.take(steps)
        vars(self).update(carried)

    def __deepcopy__(self, memo: dict[int, Any]) -> Schedule:
        """The copy knows each tensor both as it is and by the copy that is made of it along with this."""
        other = memo[id(self)] = Schedule.__new__(Schedule)
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        stages = other._by_node  # noqa: SLF001
        stages |= {node: stages[memo[id(node)]] for node in self._by_node if memo.get(id(node)) in stages}
        return other

    def _given(self) -> tuple[list[Spec | None], list[Spec | None] | None]:
        """The examples and the `out` that this schedule started from."""
        examples = [self._examples.get(stage) for stage in self.inputs] if self._examples else []
        return examples, [self._examples[x] for x in self.outputs] if self._examples else None

    def replay(self) -> str:
        """The primitives called so far, as Python that calls them on a fresh schedule `s`."""
        return "\n".join(self.trace.lines)

    def key(self) -> str:
        """A digest of all that the schedule adds to its fusion: primitives, facts and shared memory."""
        text = f"{self.replay()}\n{list(self.facts.recorded)}\n{self.target.shared_bytes}"
        return hashlib.sha256(text.encode()).hexdigest()

    # For stages and primitives

    def new_axis(self, owner: Stage, name: str, extent: Index, is_reduction: bool) -> Axis:
        number, reused = len(self.all_axes), self._axes_to_reuse
        axis = reused[number] if number < len(reused) else Axis(name, extent, is_reduction, number)
        self.all_axes.append(axis)
        self.owners[axis] = owner
        return axis

    def new_axes(self, owner: Stage, sizes: Sequence[Index], *, is_reduction: bool) -> tuple[Axis, ...]:
        """Axes named after their sizes, where those have names."""
        named = zip(_axis_names(tuple(sizes), is_reduction), sizes, strict=True)
        return tuple([self.new_axis(owner, name, size, is_reduction) for name, size in named])

    def check_symbols(self, value: Index, *also: Index) -> None:
        """Refuses a size with a symbol that is neither one of `symbols` nor among those `also` allowed."""
        for name, leaf in value.leaves().items():
            if not any(leaf is known for known in (self.symbols.get(name), *also)):
                raise ScheduleError(f"{name} is not known to this schedule, which has {list(self.symbols)}.")


@remembered
def _axis_names(sizes: tuple[Index, ...], is_reduction: bool) -> tuple[str, ...]:
    names = [str(size).lower() for size in sizes]
    letters = "rstuvwxyz" if is_reduction else "ijklpqgh" + "abcde" * len(sizes)
    return tuple(n if n.isidentifier() and names.count(n) == 1 else letters[at] for at, n in enumerate(names))
