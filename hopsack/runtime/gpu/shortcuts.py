"""The warm path for PyTorch's CUDA tensors, on which every tenth of a microsecond counts.

A call that has gone the long way leaves a record under a key that holds all that was checked of it.
A later call with the same key only allocates, patches addresses and launches. Whatever is unusual
about a call makes it miss, and the long way then deals with it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from hopsack.ir.arrays.views import View, dense_strides, span
from hopsack.ir.errors import LaunchError
from hopsack.ir.launch import Spec
from hopsack.ir.target import VECTOR_BYTES
from hopsack.runtime.call import CONSTANT_TYPES, Arguments, Choice, constant_key, entries
from hopsack.runtime.checks import same_elements
from hopsack.runtime.gpu.driver import cu
from hopsack.runtime.gpu.launcher import Launcher

_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))
_NEW = type("New", (), {})()
"""Stands for a None in `out`. Unlike a constant None, that has a place among the launcher's words."""
_OFFSET_BYTES = 1 << 40
"""More than any offset into a GPU's memory. Most addresses are above it, which spares them a check."""
_grad_enabled, _current_context = torch.is_grad_enabled, cu.cuCtxGetCurrent
_dispatch_modes, _jit_is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_is_transformed = torch._C._are_functorch_transforms_active
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_pre_dispatch = partial(torch._C._dispatch_tls_is_dispatch_key_included, torch._C.DispatchKey.PreDispatch)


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


@dataclass(frozen=True, slots=True)
class _Record:
    launcher: Launcher
    context: int
    ordinal: int
    makers: tuple[Callable[[], Any], ...]
    """For each output, what allocates it."""
    workspace: Callable[[], Any] | None
    single: bool
    hazards: tuple[_Hazard, ...]
    mutated: tuple[int, ...]
    """The positions of the arguments that the kernels write to."""


class Shortcuts:
    def __init__(self, capacity: int, has_constants: bool) -> None:
        self._capacity = capacity
        self._constant_types = frozenset(CONSTANT_TYPES if has_constants else ())
        self._records: dict[Hashable, _Record] = {}
        self._adding = threading.Lock()
        self._current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _current_stream)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        """The result of the call, or None if it must go the long way."""
        # Tracing before dispatch always comes with a function mode, which is the quicker to ask for.
        if (
            _dispatch_modes()
            or _jit_is_tracing()
            or _is_transformed()
            or (_has_function_mode() and _is_pre_dispatch())
        ):
            return None
        words: list[Any] = []
        try:
            record = self._records.get(self._key(args, kwargs, out, words))
            if record is None or forward_ad._current_level >= 0:
                return None
            status, context = _current_context()
            if status:
                return None
            if int(context) != record.context:
                with record.launcher.device.current():
                    return self.call(args, kwargs, out)
            outputs = []
            if out is None:
                for make in record.makers:
                    outputs.append(array := make())
                    words.append(array.data_ptr())
            elif not self._fill(record, entries(out), outputs, words):
                return None
            if record.workspace:
                workspace = record.workspace()  # freed on return, which orders it after the launch
                words.append(workspace.data_ptr())
        except (RuntimeError, LaunchError):  # such as no storage, or no memory
            return None
        if record.mutated:
            given = (*args, *kwargs.values())
            torch.autograd.graph.increment_version([given[at] for at in record.mutated])
        record.launcher.launch(words, self._current_stream(record.ordinal))
        return outputs[0] if record.single else tuple(outputs)

    def add(
        self,
        call: tuple[tuple[Any, ...], dict[str, Any], Any],
        arguments: Arguments,
        choice: Choice,
        launcher: Launcher,
    ) -> None:
        """Records a call, of args, kwargs and out, that has passed every check."""
        key = self._key(*call, [])
        if key is None:
            return
        device, size = launcher.device, launcher.workspace_bytes
        mutated = arguments.mutated(choice.executable.spec)
        record = _Record(
            launcher,
            device.context,
            device.ordinal,
            tuple(_maker(spec, device.ordinal) for spec in choice.outputs),
            _maker(Spec((size,), "uint8"), device.ordinal) if size else None,
            choice.single,
            _hazards(choice, arguments),
            tuple(at for at, x in enumerate(arguments.values) if any(x is view for view in mutated)),
        )
        with self._adding:
            self._records[key] = record
            if len(self._records) > self._capacity:
                del self._records[next(iter(self._records))]

    def _key(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, words: list[Any]) -> Hashable:
        """Also adds to `words` each input's address or number, and a word for each entry of `out`."""
        key: list[Any] = [len(args)]
        if kwargs:
            key.append(tuple(kwargs))
            args += tuple(kwargs.values())
        if out is not None:
            key.append(type(out))
            args += tuple(_NEW if array is None else array for array in entries(out))
        for x in args:
            kind = type(x)
            if kind in _PLAIN:
                address = x.data_ptr()
                if address < _OFFSET_BYTES and 0 < address <= x.storage_offset() * x.itemsize:
                    return None  # a view of no memory, as of a freed storage, has its offset for an address
                refused = (x.requires_grad and _grad_enabled()) or x.is_neg()
                alignment = address % VECTOR_BYTES if address else None
                key += x.shape, x.stride(), x.dtype, x.get_device(), alignment, refused
                words.append(address)
            elif kind in self._constant_types:
                key.append(constant_key(x))
            elif isinstance(x, torch.Tensor):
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


def _current_stream(ordinal: int) -> int:
    """Gets PyTorch's current stream through its public interface, which is much slower."""
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


def _maker(spec: Spec, ordinal: int) -> Callable[[], Any]:
    dtype = getattr(torch, spec.dtype.name)
    # The allocator behind torch.compile skips the dispatcher, but knows only the current device.
    direct = getattr(getattr(getattr(torch._C, "_dynamo", None), "guards", None), "_empty_strided_cuda", None)
    if direct and torch.cuda.device_count() == 1 and 0 not in spec.shape:
        return partial(direct, spec.shape, dense_strides(spec.shape), dtype)
    return partial(torch.empty, spec.shape, dtype=dtype, device=torch.device("cuda", ordinal))


def _hazards(choice: Choice, arguments: Arguments) -> tuple[_Hazard, ...]:
    spec = choice.executable.spec
    names = [parameter.name for parameter in (*spec.inputs, *spec.outputs)]
    views = [
        (at, x) for at, x in enumerate((*arguments.inputs, *(arguments.out or ()))) if isinstance(x, View)
    ]
    hazards = []
    for a, output in views:
        for b, other in views:
            if b < a and a >= len(spec.inputs):
                (a_low, a_high), (b_low, b_high) = span(output.spec), span(other.spec)
                may_be_same = (names[b], names[a]) in spec.in_place and same_elements(output.spec, other.spec)
                hazards.append(_Hazard(a, b, b_low - a_high, b_high - a_low, may_be_same))
    return tuple(hazards)
