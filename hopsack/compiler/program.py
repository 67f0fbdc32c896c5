"""`compile` and `jit`, and the programs that they return.

For each new signature, a program finds its graph, checks the arrays against it, schedules it, and
looks the result up in the caches. The three kinds of program differ in which steps were done once.
"""

from __future__ import annotations

import functools
import inspect
import os
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, overload

from hopsack.codegen.lower import lower, needs_wide
from hopsack.compiler import hooks, recall
from hopsack.compiler.compiled import Compiled, dump_folder
from hopsack.compiler.debugging import Debug, checking_gathers, debug_level
from hopsack.compiler.definition import Definition
from hopsack.compiler.memory_cache import compiled
from hopsack.compiler.plan import Plan
from hopsack.compiler.tracing.trace import Tracer, is_input
from hopsack.compiler.tuning import Tuner
from hopsack.ir.arrays.binding import spec_of
from hopsack.ir.arrays.views import kind_of, view_of
from hopsack.ir.errors import DefinitionError, LaunchError, ScheduleError
from hopsack.ir.graph.fusion import Fusion
from hopsack.ir.graph.nodes import Graph
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.target import Target
from hopsack.runtime import gpu
from hopsack.runtime.call import Arguments, Choice, Signature, constant_key, entries
from hopsack.runtime.checks import broken_fact, check_count, check_facts, check_outputs
from hopsack.runtime.dispatch import Dispatcher
from hopsack.scheduler.automatic import auto_schedule
from hopsack.scheduler.automatic.pins import Pinning, is_pinning, pins_types
from hopsack.scheduler.primitives.schedule import Schedule

Scheduling: TypeAlias = Pinning | Callable[[Schedule], object]
Device: TypeAlias = Literal["cuda", "sim"] | None

_FIXED = (
    "A hand-written schedule is not specialised again. Make it with examples like these arrays, "
    "or pass compile a function as schedule=."
)
_NOTHING_TO_TUNE = (
    "Got tune=True with a hand-written schedule, which leaves nothing to choose; expected a Fusion or "
    "a function of tensors, with schedule= None, a MatmulParams or a dict of them."
)


class Program(Dispatcher):
    """Call it with arrays to run it. Kernels are compiled when a call first needs them."""

    def __init__(self, name: str, scheduling: Scheduling, device: Device, debug: Debug, tune: bool) -> None:
        super().__init__(name, device)
        self._debug = debug_level(debug)
        if isinstance(scheduling, Schedule):
            raise ScheduleError(
                "schedule= is a Schedule, which has its fusion already; call compile(schedule)."
            )
        if not (callable(scheduling) or is_pinning(scheduling)):
            raise ScheduleError(
                f"schedule is {scheduling!r}; expected None, {pins_types()}, a dict of them by name, "
                "or a function that takes a Schedule."
            )
        self._scheduling = dict(scheduling) if isinstance(scheduling, Mapping) else scheduling
        if not isinstance(tune, bool):
            raise ScheduleError(f"tune is {tune!r}; expected True or False.")
        self._tunes, self._tuner = tune, None
        if tune:
            if callable(self._scheduling):
                raise ScheduleError(_NOTHING_TO_TUNE)
            self._tuner = Tuner(name, self._scheduling)
        is_plain = not (callable(scheduling) or tune or self._debug)
        self._to_recall = recall.SIGNATURES if is_plain else 0

    def lower(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Plan:
        """The kernels that a call would launch. Takes arrays or `Spec`s, and needs no GPU."""
        with self._named_in_errors():
            signature = self._signature(args, kwargs, out)
            definition, inputs, values = self._bind(signature)
            schedule, kernels = self._specialise(definition, inputs, values, signature)

        def accept(*call: Any) -> tuple[Arguments, Choice]:
            with self._named_in_errors():
                return self._accept(definition, kernels, self._describe(*call))

        return Plan(schedule, kernels, values, accept)

    def save(self, path: str | os.PathLike[str], /, *specs: Any, **kwargs: Any) -> None:
        """Compiles for these arguments, whose sizes may be `Dim`s, into a file for `load`. Needs no GPU."""
        from hopsack.compiler.saving import save

        def specialise(signature: Signature) -> Compiled:
            return self._specialise(*self._bind(signature), signature)[1]

        with self._named_in_errors():
            signature = self._signature(specs, kwargs, None)
            save(path, self._name, signature, self._define, specialise, traced=self._has_constants)

    def __repr__(self) -> str:
        return f"<hopsack.Program {self._name}>"

    @abstractmethod
    def _define(self, signature: Signature) -> tuple[Definition, Sequence[Any]]:
        """The graph for a signature, and the arguments that are its inputs."""

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, stream: Any) -> Any:
        if hook := hooks.hook_for((*args, *kwargs.values())):
            with self._named_in_errors():
                return hook(self, args, kwargs, out, stream)
        return super()._call(args, kwargs, out, stream)

    def _choose(self, signature: Signature) -> Choice:
        definition, inputs, values = self._bind(signature)

        def kernels() -> Compiled:
            return self._specialise(definition, inputs, values, signature)[1]

        if self._to_recall and not dump_folder():
            self._to_recall -= 1
            recalled = recall.Recalled(definition.key, values, signature.target, self._scheduling, kernels)
            return Choice(recalled, values, definition.single)
        choice = Choice(kernels(), values, definition.single)
        return checking_gathers(choice, definition.graph, self._helper) if self._debug else choice

    def _helper(self, graph: Graph) -> Program:
        return _FusionProgram(Definition.of(graph, single=False), None, self._device, debug=True, tune=False)

    def _bind(self, signature: Signature) -> tuple[Definition, Sequence[Any], dict[str, int]]:
        """The graph for a signature, the arguments that are its inputs, and its launch symbols' values."""
        definition, inputs = self._define(signature)
        return definition, inputs, definition.bind(inputs, signature.out)

    def _specialise(
        self, definition: Definition, inputs: Sequence[Any], values: Mapping[str, int], signature: Signature
    ) -> tuple[Schedule, Compiled]:
        schedule = Schedule(definition.graph, *inputs, target=signature.target, out=signature.out)
        if callable(self._scheduling):
            self._scheduling(schedule)
            schedule = schedule.copy()  # the function may have kept it
        elif self._tuner:
            schedule = self._tuner.schedule(definition, inputs, signature)
        else:
            auto_schedule(schedule, self._scheduling)
        wide = needs_wide(schedule, values)
        kernels = compiled(definition.key, schedule, wide, self._debug)
        if broken_fact(kernels.spec, values):
            lower(schedule, wide=wide)  # cached kernels were made for other examples; this says why not these
        check_facts(kernels.spec, values)
        return schedule, kernels

    def _signature(self, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any) -> Signature:
        """The signature of a call that is not made, whose arrays may therefore be specs."""
        names = self._argument_names(len(args), tuple(kwargs))
        given = (*args, *kwargs.values())
        values = [spec_of(x, name) if kind_of(x) else x for name, x in zip(names, given, strict=True)]
        outs = None if out is None else tuple(None if x is None else spec_of(x, "out") for x in entries(out))
        ordinal = next((view_of(x).gpu for x in given if gpu.holds(x)), None)
        # Host arrays name no GPU, but their plan should show what was measured for them.
        target = self._tuner.target if self._tuner and ordinal is None else gpu.target_of(ordinal)
        return Signature(
            tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True)), outs, target
        )

    def _accept(
        self, planned: Definition, kernels: Compiled, arguments: Arguments
    ) -> tuple[Arguments, Choice]:
        """Checks a call against kernels that were chosen for another."""
        signature = arguments.signature(Target())
        definition, inputs = self._define(signature)
        if definition.key != planned.key:
            raise LaunchError(
                "These arguments trace to another graph than the plan's; lower the program for them."
            )
        values = definition.bind(inputs, signature.out)
        check_facts(kernels.spec, values, "The plan was made for other arrays; lower the program for these.")
        check_outputs(kernels.spec, arguments.inputs, arguments.out or ())
        return arguments, Choice(kernels, values, definition.single)


class _FusionProgram(Program):
    def __init__(
        self, definition: Definition, scheduling: Scheduling, device: Device, debug: Debug, tune: bool
    ) -> None:
        super().__init__(definition.graph.name, scheduling, device, debug, tune)
        self._definition = definition
        self._inputs = [parameter.name for parameter in definition.interface.inputs]

    def _argument_names(self, count: int, keywords: Sequence[str]) -> Sequence[str]:
        check_count(self._inputs, count, keywords)
        return self._inputs

    def _define(self, signature: Signature) -> tuple[Definition, Sequence[Any]]:
        return self._definition, signature.args


class _ScheduledProgram(_FusionProgram):
    def __init__(self, schedule: Schedule, device: Device, debug: Debug) -> None:
        super().__init__(Definition.of(schedule.graph), None, device, debug, tune=False)
        self._schedule, self._to_recall = schedule.copy(), 0
        self._kernels: dict[bool, Compiled] = {}
        examples = schedule.facts.values
        self._of_width(bool(examples) and needs_wide(schedule, examples))  # so that a bad schedule fails here

    def _of_width(self, wide: bool) -> Compiled:
        if wide not in self._kernels:
            self._kernels[wide] = compiled(self._definition.key, self._schedule, wide, self._debug)
        return self._kernels[wide]

    def _specialise(
        self, definition: Definition, inputs: Sequence[Any], values: Mapping[str, int], signature: Signature
    ) -> tuple[Schedule, Compiled]:
        kernels = self._of_width(needs_wide(self._schedule, values))
        check_facts(kernels.spec, values, _FIXED)
        return self._schedule, kernels


class _TracedProgram(Program):
    _has_constants = True

    def __init__(
        self, function: Callable[..., Any], scheduling: Scheduling, device: Device, debug: Debug, tune: bool
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(
            getattr(function, "__name__", type(function).__name__), scheduling, device, debug, tune
        )
        self._function = function
        self._tracer = Tracer(function)
        try:
            self._takes = inspect.signature(function)
        except ValueError:  # a built-in that does not say
            self._takes = inspect.signature(lambda *args, **kwargs: None)
        parameters = self._takes.parameters.values()
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, stream: Any) -> Any:
        if not any(isinstance(x, Tensor) for x in (*args, *kwargs.values())):
            return super()._call(args, kwargs, out, stream)
        if self._scheduling is not None or out is not None or stream is not None:
            raise DefinitionError(
                f"{self._name} is called on tensors, so it becomes part of their fusion; expected no "
                "schedule=, out= or stream= of its own."
            )
        return self._function(*args, **kwargs)

    def _argument_names(self, count: int, keywords: Sequence[str]) -> Sequence[str]:
        unnamed = (f"argument {at}" for at in range(len(self._positional), count))
        return [*self._positional[:count], *unnamed, *keywords]

    def _define(self, signature: Signature) -> tuple[Definition, Sequence[Any]]:
        try:
            self._takes.bind(*signature.args, **signature.kwargs)
        except TypeError as error:
            raise LaunchError(f"The arguments do not fit {self._name}{self._takes}: {error}.") from None
        given = (*signature.args, *signature.kwargs.values())
        for name, value in zip(
            self._argument_names(len(signature.args), list(signature.kwargs)), given, strict=True
        ):
            if not is_input(value):
                constant_key(value, name)
        traced = self._tracer.trace(signature.args, signature.kwargs)
        return traced.definition, list(filter(is_input, given))


def compile(
    source: Fusion | Schedule,
    /,
    *,
    schedule: Scheduling = None,
    device: Device = None,
    debug: Debug = False,
    tune: bool = False,
) -> Program:
    """Makes a program of a fusion, or of a hand-written schedule, as it stands now.

    `schedule` is None for the automatic scheduler; a `MatmulParams`, or a dict of them by name, to
    pin some of its choices; or a function, which gets a fresh `Schedule` for each new signature.
    `device` is "cuda", "sim", or None for a Hopper GPU if there is one and else the simulator.
    `debug` makes kernels check their accesses and waits; "nan" also their results.
    `tune` times the best candidates for each matmul when a GPU first gets a signature.
    """
    if isinstance(source, Fusion):
        return _FusionProgram(Definition.of(source.graph()), schedule, device, debug, tune)
    if not isinstance(source, Schedule):
        advice = " For a function, use jit." if callable(source) else ""
        raise DefinitionError(
            f"compile got a {type(source).__name__}; expected a Fusion or a Schedule.{advice}"
        )
    if schedule is not None:
        raise ScheduleError("compile got a Schedule and also schedule=; expected only one of them.")
    if tune is not False:
        raise ScheduleError(_NOTHING_TO_TUNE)
    return _ScheduledProgram(source, device, debug)


@overload
def jit(
    function: Callable[..., Any],
    /,
    *,
    schedule: Scheduling = None,
    device: Device = None,
    debug: Debug = False,
    tune: bool = False,
) -> Program: ...
@overload
def jit(
    *, schedule: Scheduling = None, device: Device = None, debug: Debug = False, tune: bool = False
) -> Callable[[Callable[..., Any]], Program]: ...
def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    schedule: Scheduling = None,
    device: Device = None,
    debug: Debug = False,
    tune: bool = False,
) -> Program | Callable[[Callable[..., Any]], Program]:
    """Makes a program of a function of tensors, which is traced for each new signature. Also a decorator.

    Floats and NumPy scalars are run-time values; ints, bools, strings, tuples and None are constants.
    The options are those of `compile`.
    """
    if function is None:
        return lambda function: jit(function, schedule=schedule, device=device, debug=debug, tune=tune)
    if not callable(function):
        advice = (
            " For a Fusion or a Schedule, use compile." if isinstance(function, Fusion | Schedule) else ""
        )
        raise DefinitionError(f"jit got a {type(function).__name__}; expected a function.{advice}")
    return _TracedProgram(function, schedule, device, debug, tune)
