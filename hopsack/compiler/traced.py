"""`jit`, and the program of a function, which is traced for each new signature."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, overload

from hopsack.compiler.coverage import at_point
from hopsack.compiler.debugging import Debug
from hopsack.compiler.definition import Definition
from hopsack.compiler.plan import Plan
from hopsack.compiler.program import Call, Device, Program, Scheduling
from hopsack.compiler.tracing.nested_call import NestedCall
from hopsack.compiler.tracing.results import Results, Unfinished
from hopsack.compiler.tracing.structure import Structure, is_flat
from hopsack.compiler.tracing.trace import Traced, Tracer, is_input
from hopsack.ir.arrays.binding import spec_of
from hopsack.ir.arrays.views import kind_of
from hopsack.ir.errors import DefinitionError, LaunchError
from hopsack.ir.graph.fusion import Fusion
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.specs import Spec, dims_of
from hopsack.ir.target import Target
from hopsack.runtime.bounded import BoundedCache
from hopsack.runtime.call import Choice, Signature, constant_key, entries
from hopsack.runtime.dispatch import SIGNATURES, importable_name
from hopsack.runtime.untraced import break_graphs_at
from hopsack.scheduler.primitives.schedule import Schedule

if TYPE_CHECKING:
    from hopsack.compiler.timing.table import Timing
    from hopsack.runtime.gpu.device import Device as Gpu
    from hopsack.runtime.gpu.launcher import Launcher


class _TracedProgram(Program):
    _has_constants = True

    def __init__(
        self, function: Callable[..., Any], scheduling: Scheduling, device: Device, debug: Debug, tune: bool
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(
            getattr(function, "__name__", type(function).__name__), scheduling, device, debug, tune
        )
        self._function, self._tracer = function, Tracer(function)
        try:
            self._takes = inspect.signature(function)
        except ValueError:  # a built-in that does not say
            self._takes = inspect.signature(lambda *args, **kwargs: None)
        parameters = self._takes.parameters.values()
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._nested_calls = BoundedCache[tuple[NestedCall, list[str]]](SIGNATURES)
        self._results = BoundedCache[Results](SIGNATURES)
        self._nests_results = False
        """Whether some call with `out` has had results that are not flat, so that `out` must mirror them."""
        break_graphs_at(Method.__call__)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Only a function that is written as a method binds, so a class can hold other programs too."""
        is_method = self._positional[:1] in (["self"], ["cls"])
        return Method(self, instance) if is_method and instance is not None else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        options = self._scheduling, self._device, self._debug, self._tunes
        return importable_name(self) or (_TracedProgram, (self._function, *options))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, stream: Any) -> Any:
        structure, leaves = _taken_apart(given := [*args, *kwargs.values()])
        if any(isinstance(x, Tensor) for x in (leaves if structure else given)):
            if self._scheduling is not None or out is not None or stream is not None:
                raise DefinitionError(
                    f"{self._name} is called on tensors, so it becomes part of their fusion; expected no "
                    "schedule=, out= or stream= of its own."
                )
            return self._function(*args, **kwargs)
        if structure is None and (out is None or not (self._nests_results or _is_nested(out))):
            with suppress(_NestedResults):
                return super()._call(args, kwargs, out, stream)
        with self._named_in_errors():
            args, kwargs, out = self._flatten_with(structure, leaves, (args, kwargs, out))
            result = self._shortcuts.call(args, kwargs, out) if self._shortcuts and stream is None else None
        result = super()._call(args, kwargs, out, stream) if result is None else result
        return result.finish(list(kwargs.values())) if isinstance(result, Unfinished) else result

    def _prepare_shortcut(self, signature: Signature, device: Gpu) -> tuple[Choice, Launcher] | None:
        with suppress(_NestedResults):
            if not (self._nests_results and _has_callers_out(signature)):
                return super()._prepare_shortcut(signature, device)
        return None

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Call:
        structure, leaves = _taken_apart([*args, *kwargs.values()])
        return self._flatten_with(structure, leaves, (args, kwargs, out))

    def _flatten_with(self, structure: Structure | None, leaves: list[Any], call: Call) -> Call:
        """`structure` is that of the call's arguments, or None if they are flat already."""
        args, kwargs, out = call
        flat = self._nested_call(structure, leaves, args, kwargs) if structure else (args, kwargs)
        if out is None or ((results := self._results_of(*flat)).is_flat and not _is_nested(out)):
            return *flat, out
        if structure is None:  # a `NestedCall` also tells the layers below that `out` has been put in order
            structure = Structure([*args, *kwargs.values()], leaves, takes_numbers=True)
            return self._flatten_with(structure, leaves, call)
        return *flat, results.flat_out(out)

    def _nested_call(
        self, structure: Structure, leaves: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The flat args and kwargs of a call whose arguments have this structure and these leaves."""
        keywords = tuple(kwargs)

        def check() -> tuple[NestedCall, list[str]]:
            self._check_fit(args, kwargs)
            positional = self._argument_names(len(args), ())
            named = (x if x.isidentifier() and x not in positional else f"keyword {x!r}" for x in keywords)
            names = [*positional, *named]
            call = NestedCall(structure, keywords, names)
            return call, call.leaf_names()

        call, names = self._nested_calls.get((structure, keywords), check)
        return (call,), dict(zip(names, leaves, strict=True))

    def _results_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Results:
        """The form of a flat call's result, which only a trace can tell."""
        values = [*args, *kwargs.values()]

        def trace() -> Results:
            described = [_least(x) if kind_of(x) or isinstance(x, Spec) else x for x in values]
            return self._trace(Signature.of(described, kwargs, None, Target())).results

        return self._results.get((tuple(kwargs), *map(self._as_traced, values)), trace)

    def _as_traced(self, argument: Any) -> object:
        """All that a trace sees of a flat argument."""
        if self._is_constant(argument):
            return constant_key(argument)
        if kind_of(argument) in ("dlpack", "interface"):
            argument = spec_of(argument)
        return (argument.shape, argument.dtype) if hasattr(argument, "shape") else type(argument)

    def _argument_names(self, count: int, keywords: Sequence[str]) -> Sequence[str]:
        unnamed = (f"argument {at}" for at in range(len(self._positional), count))
        return [*self._positional[:count], *unnamed, *keywords]

    def _define(self, signature: Signature) -> tuple[Definition, Sequence[Any]]:
        given = (*signature.args, *signature.kwargs.values())
        traced = self._trace(signature)
        if _has_callers_out(signature) and not traced.results.is_flat:
            self._nests_results = True
            raise _NestedResults
        return traced.definition, list(filter(is_input, given))

    def _trace(self, signature: Signature) -> Traced:
        if not _is_nested_call(signature):
            self._check_fit(signature.args, signature.kwargs)
        return self._tracer.trace(signature.args, signature.kwargs)

    def _check_fit(self, args: Sequence[Any], kwargs: Any) -> None:
        try:
            self._takes.bind(*args, **kwargs)
        except TypeError as error:
            raise LaunchError(f"The arguments do not fit {self._name}{self._takes}: {error}.") from None


class _NestedResults(Exception):
    """A call was taken as flat, but its `out` mirrors results that are not. It must start again."""


def _taken_apart(arguments: list[Any]) -> tuple[Structure | None, list[Any]]:
    """The structure and the leaves of a call's arguments; or None and no leaves, if they are flat already."""
    leaves: list[Any] = []
    structure = None if all(map(is_flat, arguments)) else Structure(arguments, leaves, takes_numbers=True)
    return structure, leaves


def _is_nested_call(signature: Signature) -> bool:
    return bool(signature.args) and isinstance(signature.args[0], NestedCall)


def _has_callers_out(signature: Signature) -> bool:
    """Whether the signature has an `out` that was not compared with the form of the results."""
    return signature.out is not None and not _is_nested_call(signature)


def _is_nested(out: object) -> bool:
    return any(isinstance(x, tuple) or not is_flat(x) for x in entries(out))


def _least(array: object) -> Spec:
    """The spec of an array, with the least size in place of each `Dim`."""
    spec = spec_of(array)
    least: Spec = at_point(spec, {dim.name: dim.min for dim in dims_of(spec).values()})
    return least


class Method:
    """A `jit` method of one object, which it passes as the first argument of all that it is asked."""

    def __init__(self, program: Program, instance: object) -> None:
        self.__func__, self.__self__, self.__name__ = program, instance, program._name

    def __call__(self, /, *args: Any, out: Any = None, stream: Any = None, **kwargs: Any) -> Any:
        return self.__func__._call((self.__self__, *args), kwargs, out, stream)

    def lower(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Plan:
        return self.__func__._lower((self.__self__,), args, kwargs, out)

    def time(self, /, *args: Any, **kwargs: Any) -> Timing:
        return self.__func__.time(self.__self__, *args, **kwargs)

    def prepare(self, /, *specs: Any, **kwargs: Any) -> None:
        self.__func__.prepare(self.__self__, *specs, **kwargs)

    def save(self, path: str | os.PathLike[str], /, *specs: Any, **kwargs: Any) -> None:
        self.__func__.save(path, self.__self__, *specs, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.__name__)

    def __repr__(self) -> str:
        return f"<hopsack method {self.__name__} of a {type(self.__self__).__name__}>"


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
    Arguments and results may be nested in tuples, lists, dicts and objects. A function whose first parameter
    is `self` binds as a method. The options are those of `compile`.
    """
    if function is None:
        return lambda function: jit(function, schedule=schedule, device=device, debug=debug, tune=tune)
    if not callable(function):
        advice = (
            " For a Fusion or a Schedule, use compile." if isinstance(function, Fusion | Schedule) else ""
        )
        raise DefinitionError(f"jit got a {type(function).__name__}; expected a function.{advice}")
    return _TracedProgram(function, schedule, device, debug, tune)
