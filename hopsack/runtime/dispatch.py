"""Takes a call from its arguments to a device: describe, choose kernels, check, run.

Which kernels suit a signature is a subclass's business. The answer is kept for each signature,
and calls on PyTorch's CUDA tensors take a shortcut past most of this (`gpu/shortcuts.py`).
"""

from __future__ import annotations

import inspect
import logging
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from hopsack.ir.arrays import dlpack
from hopsack.ir.arrays.views import View, kind_of, view_of
from hopsack.ir.errors import LaunchError
from hopsack.ir.specs import Spec
from hopsack.ir.target import Target
from hopsack.runtime import gpu, host
from hopsack.runtime.bounded import BoundedCache
from hopsack.runtime.call import (
    CONSTANT_TYPES,
    Arguments,
    Choice,
    Executable,
    Signature,
    constant_key,
    entries,
)
from hopsack.runtime.checks import check_no_gradient, check_outputs, overwrites_an_input
from hopsack.runtime.parallel import ParallelCall
from hopsack.runtime.untraced import break_graphs_at, check_new_output, check_not_traced

if TYPE_CHECKING:
    from hopsack.runtime.gpu.device import Device
    from hopsack.runtime.gpu.launcher import Launcher
    from hopsack.runtime.gpu.shortcuts import Shortcuts

SIGNATURES = 1024
"""How many signatures one program keeps ready to launch."""
SIMULATOR_SECONDS = 60
"""The most estimated seconds of work that go to the simulator without `device="sim"`."""


class Dispatcher(ABC):
    _has_constants: ClassVar[bool] = False
    """Whether arguments of `CONSTANT_TYPES` select kernels instead of being passed to them."""
    _tunes = False
    """Whether `_choose` times kernels, which it must not do while a graph is being captured."""

    def __init__(self, name: str, device: Literal["cuda", "sim"] | None) -> None:
        if not (device is None or (isinstance(device, str) and device in ("cuda", "sim"))):
            raise LaunchError(f'device is {device!r}; expected "cuda", "sim" or None.')
        self._name, self._device = name, device
        self._prepared = BoundedCache[tuple[Choice, "Launcher | None"]](SIGNATURES)
        self._tunings = 0
        """How many signatures were tuned. What was chosen during capture serves only until the next is."""
        self._shortcuts: Shortcuts | None = None
        self._choosing = threading.RLock()
        break_graphs_at(type(self).__call__)

    @abstractmethod
    def _argument_names(self, count: int, keywords: Sequence[str]) -> Sequence[str]:
        """What to call each argument in errors. Refuses too many, too few or unknown ones."""

    @abstractmethod
    def _choose(self, signature: Signature) -> Choice:
        """Kernels for a signature, or a `LaunchError` if its arrays do not fit."""

    def __call__(self, /, *args: Any, out: Any = None, stream: Any = None, **kwargs: Any) -> Any:
        """Runs the program. Returns arrays of the inputs' kind, nested as a `jit` function has them.

        `out` gives arrays to write the outputs into, with None for those that are to be new.
        `stream` replaces the current stream of the arrays' library.
        """
        if self._shortcuts and stream is None:
            try:
                if (result := self._shortcuts.call(args, kwargs, out)) is not None:
                    return result
            except LaunchError:
                with self._named_in_errors():  # which would cost each call a microsecond
                    raise
        return self._call(args, kwargs, out, stream)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, stream: Any) -> Any:
        with self._named_in_errors():
            given = (*args, *kwargs.values(), *entries(out))
            shortcuts = self._start_shortcuts(given) if stream is None else None
            if shortcuts and (result := shortcuts.call(args, kwargs, out)) is not None:
                return result
            if any(map(gpu.holds, given)):
                return self._call_on_gpu_arrays(args, kwargs, out, stream)
            if stream is not None:
                raise LaunchError(
                    "Got stream= with no array on a GPU; a call on host arrays ends before it returns."
                )
            return self._call_on_host_arrays(self._describe(args, kwargs, out))

    def __deepcopy__(self, memo: object) -> Self:
        """Like a function, a program is shared by the copies of a model that holds it."""
        return self

    def _start_shortcuts(self, given: Sequence[Any]) -> Shortcuts | None:
        """Makes them at the first call on PyTorch's CUDA tensors, and returns them only then."""
        if (
            self._shortcuts
            or self._device == "sim"
            or not any(kind_of(x) == "torch" and x.is_cuda for x in given)
        ):
            return None
        gpu.require_driver()
        from hopsack.runtime.gpu.shortcuts import Shortcuts

        self._shortcuts = Shortcuts(SIGNATURES, self._has_constants, self._prepare_shortcut)
        return self._shortcuts

    def _prepare_shortcut(self, signature: Signature, device: Device) -> tuple[Choice, Launcher] | None:
        self._argument_names(len(signature.args), tuple(signature.kwargs))
        if self._tunes and self._shortcuts and self._shortcuts.is_captured(device):
            return None
        choice, launcher = self._prepare(signature, device)
        assert launcher
        return None if choice.check else (choice, launcher)

    def _call_on_host_arrays(self, arguments: Arguments) -> Any:
        device = None if self._device == "sim" else gpu.hopper() if self._device else gpu.find_hopper()
        choice, launcher = self._prepare_arrays(arguments, device)
        _before_launch(choice, arguments, None)
        outputs, views = host_outputs(choice, arguments)
        if launcher:
            from hopsack.runtime.gpu.staging import run_on_copies

            run_on_copies(launcher, arguments.inputs, views, arguments.mutated(choice.executable.spec))
        else:
            host.run_in_simulator(choice.executable, arguments.inputs, views)
        return choice.result(finished(arguments, outputs))

    def _simulate_ranks(self, call: ParallelCall, stream: Any) -> None:
        """Runs every rank of a call whose parallel arrays are lists."""
        if self._device == "cuda" or stream is not None:
            given = "stream=" if stream is not None else 'device="cuda"'
            raise LaunchError(f"Got {given}, but a parallel array that is a list runs only in the simulator.")
        ranks = []
        for rank in range(call.world_size):
            arguments = self._describe(*call.of_rank(rank), None)
            for name, _, view in arguments.arrays:
                if view.gpu is not None:
                    raise LaunchError(f"{name} is on a GPU, but the simulator takes host arrays only.")
            choice = self._choose(arguments.signature(Target()))
            check_outputs(choice.executable.spec, arguments.inputs, ())
            ranks.append((choice, arguments))
        for choice, arguments in ranks:
            _before_launch(choice, arguments, None)
        host.run_ranks_in_simulator([(choice, x.inputs) for choice, x in ranks], call.between_barriers)

    def _call_on_gpu_arrays(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, stream: Any
    ) -> Any:
        if self._device == "sim":
            raise LaunchError('Got an array on a GPU, but device="sim" takes host arrays only.')
        gpu.require_driver()
        from hopsack.runtime.gpu import interchange

        given = (*args, *kwargs.values(), *entries(out))
        handle = interchange.choose_stream(given, stream)
        arguments = self._describe(args, kwargs, out, interchange.dlpack_stream(given, handle))
        device = interchange.common_device(arguments)
        provisional = self._tunes and interchange.is_captured(device, handle)
        choice, launcher = self._prepare_arrays(arguments, device, provisional)
        assert launcher
        _before_launch(choice, arguments, stream)
        outputs = interchange.run_in_place(launcher, choice, arguments, handle, explicit=stream is not None)
        return choice.result(finished(arguments, outputs))

    def _describe(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], out: Any, stream: int = dlpack.NO_SYNC
    ) -> Arguments:
        if any(kind_of(x) == "torch" for x in (*args, *kwargs.values(), *entries(out))):
            check_not_traced()
        arrays = []

        def view(name: str, array: Any) -> View:
            described = view_of(array, name, stream)
            check_no_gradient(name, described)
            arrays.append((name, array, described))
            return described

        named = zip(self._argument_names(len(args), tuple(kwargs)), (*args, *kwargs.values()), strict=True)
        values = [view(name, x) if kind_of(x) or isinstance(x, Spec) else x for name, x in named]
        inputs = [x for x in values if not self._is_constant(x)]
        given = () if out is None else entries(out)
        names = [f"out[{i}]" for i in range(len(given))] if isinstance(out, tuple | list) else ["out"]
        views = [
            None if array is None else view(name, array) for name, array in zip(names, given, strict=False)
        ]
        return Arguments(values, tuple(kwargs), inputs, None if out is None else views, given, arrays)

    def _is_constant(self, value: object) -> bool:
        return self._has_constants and isinstance(value, CONSTANT_TYPES)

    def _prepare(
        self, signature: Signature, device: Device | None, provisional: bool = False
    ) -> tuple[Choice, Launcher | None]:
        """Checks a signature, and gets its kernels ready on `device` or else for the simulator."""

        def prepare() -> tuple[Choice, Launcher | None]:
            is_timed = device and self._tunes and not provisional
            with self._choosing:
                choice = self._choose(replace(signature, bench=device) if is_timed else signature)
                self._tunings += bool(is_timed)
            if device:
                from hopsack.runtime.gpu.launcher import Launcher

                return choice, Launcher(device, choice.executable, choice.values)
            if self._device is None:
                check_simulator_time(choice.executable, choice.values)
                _give_notice()
            return choice, None

        key: list[object] = [
            device,
            self._tunings if provisional else None,
            signature.out,
            signature.keeps_apart,
            tuple(signature.kwargs),
        ]
        for x in (*signature.args, *signature.kwargs.values()):
            if type(x) is Spec:
                key += x.shape, x.dtype, x.strides, x.offset  # these hash much faster than it does
            else:
                key.append(constant_key(x) if self._is_constant(x) else type(x))
        return self._prepared.get(tuple(key), prepare)

    def _prepare_arrays(
        self, arguments: Arguments, device: Device | None, provisional: bool = False
    ) -> tuple[Choice, Launcher | None]:
        signature = arguments.signature(device.target if device else Target())
        choice, launcher = self._prepare(signature, device, provisional)
        inputs, out = arguments.inputs, arguments.out or ()
        try:
            check_outputs(choice.executable.spec, inputs, out)
        except LaunchError:
            if not overwrites_an_input(inputs, out):
                raise
            choice, launcher = self._prepare(replace(signature, keeps_apart=True), device, provisional)
            check_outputs(choice.executable.spec, inputs, out)
        return choice, launcher

    @contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except LaunchError as error:
            error.message += f"\n  in program {self._name}"
            error.args = (error.message, error.location)
            raise


def importable_name(program: Any) -> str | None:
    """The name under which a decorated function's module holds it, by which `pickle` can refer to it."""
    name, found = getattr(program, "__qualname__", ""), sys.modules.get(program.__module__)
    for part in name.split("."):
        found = inspect.getattr_static(found, part, None)
    return name if getattr(found, "__func__", found) is program else None


def _before_launch(choice: Choice, arguments: Arguments, stream: Any) -> None:
    if choice.check:
        choice.check(list(map(arguments.own, arguments.inputs)), stream)
    for view in arguments.mutated(choice.executable.spec):
        if view.kind == "torch":
            sys.modules["torch"].autograd.graph.increment_version(arguments.own(view))


def host_outputs(choice: Choice, arguments: Arguments) -> tuple[list[Any], list[View]]:
    """An array for each output of a call on host arrays, the caller's or a new one; and their views."""
    given = arguments.given or (None,) * len(choice.outputs)
    outputs = [
        host.new_output(arguments.like, spec) if array is None else array
        for array, spec in zip(given, choice.outputs, strict=True)
    ]
    views = [
        check_new_output(array, spec, None) if own is None and kind_of(array) == "torch" else view_of(array)
        for own, array, spec in zip(given, outputs, choice.outputs, strict=True)
    ]
    return outputs, views


def finished(arguments: Arguments, outputs: Sequence[Any]) -> tuple[Any, ...]:
    """The outputs as the caller gets them."""
    for array in arguments.given:
        if kind_of(array) == "torch":  # so that autograd notices if it had saved the old contents
            sys.modules["torch"].autograd.graph.increment_version(array)
    return tuple(
        array if any(array is own for own in arguments.given) else host.as_callers_kind(arguments.like, array)
        for array in outputs
    )


def check_simulator_time(executable: Executable, values: Mapping[str, int]) -> None:
    """Refuses work that is too slow to go to the simulator unasked."""
    from hopsack.runtime.simulator import estimate_seconds

    seconds = estimate_seconds(executable.module(), values)
    if seconds > SIMULATOR_SECONDS:
        raise LaunchError(
            f"There is no Hopper GPU, and this call would keep the simulator busy for {seconds:,.0f} s; "
            f'the limit is {SIMULATOR_SECONDS} s. Use smaller arrays, or pass device="sim" to run it anyway.'
        )


@cache
def _give_notice() -> None:
    logging.getLogger("hopsack").warning(
        'Hopsack found no Hopper GPU, and runs kernels in its simulator. Pass device="sim" to silence this.'
    )
