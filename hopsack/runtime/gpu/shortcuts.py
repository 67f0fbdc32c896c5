"""The warm path for PyTorch's CUDA tensors, on which every tenth of a microsecond counts.

A call that has passed every check leaves a record under a key that holds all that was checked of it.
A call with that key only allocates, patches addresses and launches. Whatever is unusual about a call
makes it miss, and the long way then deals with it.

Making the key is the dearest step, so a call first tries the last record's guard (`guarded.py`).
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import forward_ad

from hopsack.ir.arrays.binding import shape_of
from hopsack.ir.arrays.views import View, span
from hopsack.ir.errors import LaunchError
from hopsack.ir.target import VECTOR_BYTES
from hopsack.runtime.call import CONSTANT_TYPES, Arguments, Choice, constant_key, entries
from hopsack.runtime.checks import same_elements
from hopsack.runtime.gpu.device import Device, open_device
from hopsack.runtime.gpu.driver import cu
from hopsack.runtime.gpu.guarded import OFFSET_BYTES, Call, Outline, Role, binder
from hopsack.runtime.gpu.interchange import is_captured
from hopsack.runtime.gpu.launcher import Launcher
from hopsack.runtime.gpu.pytorch import guard_for, has_repeats, is_watched, maker, plain_view, stream_getter

_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))
_NO_ARRAYS = (float, np.generic, *CONSTANT_TYPES)
_NEW = type("New", (), {})()
"""Stands for a None in `out`. Unlike a constant None, that has a place among the launcher's words."""
_grad_enabled, _current_context = torch.is_grad_enabled, cu.cuCtxGetCurrent


class NewCall(NamedTuple):
    """A call that is to get a record."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Any
    key: Hashable
    words: list[Any]
    arguments: Arguments
    """Its arrays have no names, since nothing is wrong with any one of them."""
    device: Device


class _Hazard(NamedTuple):
    """An output that the caller gave and another array of the call, which must not overlap."""

    output: int
    other: int
    """These two are the positions of the arrays' addresses among the launcher's words."""
    low: int
    high: int
    """The arrays may overlap if the output's address less the other's lies strictly between these."""
    may_be_same: bool
    """Whether the kernels can work in place, so that equal addresses are safe."""


@dataclass(slots=True)
class _Record:
    launcher: Launcher
    context: int
    ordinal: int
    makers: list[Callable[[], Any]]
    """For each output, what allocates it."""
    workspace: Callable[[], Any] | None
    single: bool
    hazards: list[_Hazard]
    mutated: list[int]
    """The positions of the arguments that the kernels write to."""
    needs_no_grad: bool
    """Whether a tensor requires a gradient, so that the call is legal only while gradients are off."""
    is_simple: bool
    """Whether the call has an `Outline`, and so can be guarded."""
    guarded: Call | None = None
    takes_repeats: bool = False
    """Whether `guarded` lets a tensor be given twice, which costs it a little time."""


class Shortcuts:
    def __init__(self, capacity: int, has_constants: bool) -> None:
        self._capacity = capacity
        self._constant_types = CONSTANT_TYPES if has_constants else ()
        self._records: dict[Hashable, _Record] = {}
        self.call: Call = self._call_by_key
        """Is replaced by the guarded form of the simple record that was used last."""
        self._adding = threading.Lock()
        self._current_stream = stream_getter()

    def _call_by_key(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        words: list[Any] = []
        try:
            record = None if is_watched() else self._records.get(self._key(args, kwargs, out, words))
        except (RuntimeError, LaunchError):  # such as no storage
            return None
        if not record:
            return None
        if record.is_simple:
            if not record.guarded or self.call is record.guarded:  # which has just turned this call away
                self._guard(record, args)
            self.call = record.guarded or self.call
        return self._run(record, args, kwargs, out, words)

    def _guard(self, record: _Record, args: tuple[Any, ...]) -> None:
        """Gives a simple record a guarded form for calls like this one, unless it has one as good."""
        tensors = [x for x in args if type(x) in _PLAIN]
        repeats = has_repeats(tensors)
        if record.guarded and (record.takes_repeats or not repeats):
            return
        roles: list[Role] = []
        expected = []
        for x in args:
            if type(x) in _PLAIN:
                roles.append("tensor")
            else:
                is_constant = isinstance(x, self._constant_types)
                roles.append("constant" if is_constant else "scalar")
                expected.append(x if is_constant else type(x))
        outline = Outline(
            tuple(roles),
            len(record.makers),
            record.single,
            bool(record.workspace),
            record.needs_no_grad,
            record.launcher.aimed_words,
        )
        bind, guard = binder(outline), guard_for(tensors)
        record.guarded = bind(self._call_by_key, guard, record, self._current_stream, expected)
        record.takes_repeats = repeats

    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> NewCall | None:
        """A call of plain tensors on one GPU that has no record yet. Any other call gets None."""
        if is_watched() or forward_ad._current_level >= 0:
            return None
        words: list[Any] = []
        try:
            key = self._key(args, kwargs, out, words)
        except (RuntimeError, LaunchError):
            return None
        if key is None or key in self._records:
            return None
        given = () if out is None else entries(out)
        count, values, arrays = len(args) + len(kwargs), list[Any](), []
        for at, x in enumerate((*args, *kwargs.values(), *given)):
            if type(x) in _PLAIN and (view := plain_view(x)):
                arrays.append(("", x, view))
                values.append(view)
            elif x is None or (at < count and isinstance(x, _NO_ARRAYS)):
                values.append(x)
            else:
                return None
        if len(gpus := {view.gpu for _, _, view in arrays}) != 1:
            return None
        values, views = values[:count], None if out is None else values[count:]
        inputs = [x for x in values if not isinstance(x, self._constant_types)]
        arguments = Arguments(values, tuple(kwargs), inputs, views, given, arrays)
        return NewCall(args, kwargs, out, key, words, arguments, open_device(*gpus))

    def is_captured(self, call: NewCall) -> bool:
        return is_captured(call.device, self._current_stream(call.device.ordinal))

    def first_call(self, call: NewCall, choice: Choice, launcher: Launcher) -> Any:
        """Makes and records a call that has passed every check. It returns what `call` would."""
        args, kwargs, out, key, words, arguments, device = call
        size = launcher.workspace_bytes
        spec, values = choice.executable.spec, choice.values
        mutated = arguments.mutated(spec) if spec.mutated else []
        is_aligned = all(view.address and not view.spec.offset for _, _, view in arguments.arrays)
        # Equal tuples may hold numbers that differ in type or sign, and only the key tells those apart.
        is_plain = out is None and not kwargs and not any(isinstance(x, tuple) for x in args)
        record = _Record(
            launcher,
            device.context,
            device.ordinal,
            [maker(shape_of(array, values), array.dtype.name, device.ordinal) for array in spec.outputs],
            maker((size,), "uint8", device.ordinal) if size else None,
            choice.single,
            _hazards(choice, arguments) if arguments.out else [],
            [at for at, x in enumerate(arguments.values) if isinstance(x, View) and x in mutated],
            needs_no_grad=any(array.requires_grad for _, array, _ in arguments.arrays),
            is_simple=is_plain and is_aligned and not mutated and not launcher.needs_care,
        )
        result = self._run(record, args, kwargs, out, words)
        with self._adding:
            self._records[key] = record
            if len(self._records) > self._capacity:
                del self._records[next(iter(self._records))]
        return result

    def _run(
        self, record: _Record, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, words: list[Any]
    ) -> Any:
        status, context = _current_context()
        if status or forward_ad._current_level >= 0 or (record.needs_no_grad and _grad_enabled()):
            return None
        if int(context) != record.context:
            with record.launcher.device.current():
                return self._run(record, args, kwargs, out, words)
        outputs = []
        try:
            if out is None:
                for make in record.makers:
                    outputs.append(array := make())
                    words.append(array.data_ptr())
            elif not self._fill(record, entries(out), outputs, words):
                return None
            if record.workspace:
                workspace = record.workspace()  # freed on return, which orders it after the launch
                words.append(workspace.data_ptr())
            else:
                words.append(0)
        except RuntimeError:  # such as no memory
            return None
        if record.mutated:
            given = (*args, *kwargs.values())
            torch.autograd.graph.increment_version([given[at] for at in record.mutated])
        record.launcher.launch(words, self._current_stream(record.ordinal))
        return outputs[0] if record.single else tuple(outputs)

    def _key(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, words: list[Any]) -> Hashable:
        """Also adds to `words` each input's address or number, and a word for each entry of `out`."""
        key: list[Any] = [len(args)]
        if kwargs:
            key.append(tuple(kwargs))
            args += tuple(kwargs.values())
        if out is not None:
            key.append(type(out))
            args += tuple([_NEW if array is None else array for array in entries(out)])
        for x in args:
            kind = type(x)
            if kind in _PLAIN:
                address = x.data_ptr()
                if address < OFFSET_BYTES and 0 < address <= x.storage_offset() * x.itemsize:
                    return None  # a view of no memory, as of a freed storage, has its offset for an address
                alignment = address % VECTOR_BYTES if address else None
                key += x.shape, x.stride(), x.dtype, x.get_device(), alignment, x.requires_grad, x.is_neg()
                words.append(address)
            elif isinstance(x, self._constant_types):
                key.append(constant_key(x))
            elif kind is not float and isinstance(x, torch.Tensor):
                return None
            else:
                key.append(kind)
                words.append(x)
        return tuple(key)

    @staticmethod
    def _fill(record: _Record, given: tuple[Any, ...], outputs: list[Any], words: list[Any]) -> bool:
        """Completes a call that has `out`, unless its arrays are close enough to need an exact check."""
        for a, b, low, high, may_be_same in record.hazards:
            distance = words[a] - words[b]
            if low < distance < high and (distance or not may_be_same):
                return False
        for at, array in enumerate(given, -len(given)):
            if array is None:
                array = record.makers[at]()
                words[at] = array.data_ptr()
            else:
                torch.autograd.graph.increment_version(array)
            outputs.append(array)
        return True


def _hazards(choice: Choice, arguments: Arguments) -> list[_Hazard]:
    spec = choice.executable.spec
    names = [parameter.name for parameter in (*spec.inputs, *spec.outputs)]
    hazards, earlier = [], list[tuple[int, View, int, int]]()
    for a, view in enumerate((*arguments.inputs, *(arguments.out or ()))):
        if isinstance(view, View):
            low, high = span(view.spec)
            for b, other, other_low, other_high in earlier if a >= len(spec.inputs) else ():
                may_be_same = (names[b], names[a]) in spec.in_place and same_elements(view.spec, other.spec)
                hazards.append(_Hazard(a, b, other_low - high, other_high - low, may_be_same))
            earlier.append((a, view, low, high))
    return hazards
