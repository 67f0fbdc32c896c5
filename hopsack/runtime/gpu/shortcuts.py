"""The warm path for PyTorch's CUDA tensors, on which every tenth of a microsecond counts.

A call that has passed every check leaves a record under a key that holds all that was checked of it.
A call with that key only allocates, patches addresses and launches. Whatever is unusual about a call
makes it miss, and the long way then deals with it.

Making the key is the dearest step. So a call of nothing but tensors is first compared with the last one,
by the guard that `torch.compile` uses. That compares their classes, types, devices, shapes, strides,
`requires_grad` and dispatch keys, which show lazy negation and each mode or tracer of the thread.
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
_guards = torch._C._dynamo.guards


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
    guarded: int
    """How many arguments the guard takes; -1 unless they are all aligned tensors, given by position."""
    guard: Any = None


class Shortcuts:
    def __init__(self, capacity: int, has_constants: bool) -> None:
        self._capacity = capacity
        self._constant_types = frozenset(CONSTANT_TYPES if has_constants else ())
        self._records: dict[Hashable, _Record] = {}
        self._last: _Record | None = None
        """The record with a guard that was used last."""
        self._adding = threading.Lock()
        self._current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _current_stream)
        self._has_one_gpu = torch.cuda.device_count() == 1

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        """The result of the call, or None if it must go the long way."""
        words: list[Any] = []
        try:
            record = self._last
            if record and out is None and not kwargs and len(args) == record.guarded and record.guard(*args):
                for x in args:
                    words.append(address := x.data_ptr())
                    if address % VECTOR_BYTES or address < _OFFSET_BYTES:
                        record = self._find(args, kwargs, out, words := [])
                        break
            else:
                record = self._find(args, kwargs, out, words)
            if not record or forward_ad._current_level >= 0 or (record.needs_no_grad and _grad_enabled()):
                return None
            status, context = _current_context()
            if status:
                return None
            if is_current := int(context) == record.context:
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
                else:
                    words.append(0)
        except (RuntimeError, LaunchError):  # such as no storage, or no memory
            return None
        if not is_current:
            with record.launcher.device.current():
                return self.call(args, kwargs, out)
        if record.mutated:
            given = (*args, *kwargs.values())
            torch.autograd.graph.increment_version([given[at] for at in record.mutated])
        record.launcher.launch(words, self._current_stream(record.ordinal))
        return outputs[0] if record.single else tuple(outputs)

    def first_call(
        self,
        call: tuple[tuple[Any, ...], dict[str, Any], Any],
        arguments: Arguments,
        choice: Choice,
        launcher: Launcher,
    ) -> Any:
        """Records a call, of args, kwargs and out, that has passed every check, and then tries `call`."""
        key = self._key(*call, [])
        if key is None:
            return None
        args, kwargs, out = call
        device, size = launcher.device, launcher.workspace_bytes
        mutated = arguments.mutated(choice.executable.spec)
        aligned = [view for _, _, view in arguments.arrays if view.address and not view.spec.offset]
        record = _Record(
            launcher,
            device.context,
            device.ordinal,
            [self._maker(spec.shape, spec.dtype.name, device.ordinal) for spec in choice.outputs],
            self._maker((size,), "uint8", device.ordinal) if size else None,
            choice.single,
            _hazards(choice, arguments) if arguments.out else [],
            [at for at, x in enumerate(arguments.values) if isinstance(x, View) and x in mutated],
            needs_no_grad=any(array.requires_grad for _, array, _ in arguments.arrays),
            guarded=len(args) if out is None and not kwargs and len(aligned) == len(args) else -1,
        )
        with self._adding:
            self._records[key] = record
            if len(self._records) > self._capacity:
                del self._records[next(iter(self._records))]
        try:
            return self.call(*call)
        except LaunchError:  # so that it is refused in the same words the next time
            with self._adding:
                self._records.pop(key, None)
                self._last = None
            raise

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, words: list[Any]) -> Any:
        # Tracing before dispatch always comes with a function mode, which is the quicker to ask for.
        if (
            _dispatch_modes()
            or _jit_is_tracing()
            or _is_transformed()
            or (_has_function_mode() and _is_pre_dispatch())
        ):
            return None
        record = self._records.get(self._key(args, kwargs, out, words))
        if record and record.guarded > 0:
            if not record.guard:  # it is made here, where the thread is known to be under no mode
                guard = _guards.TensorGuards(*args, dynamic_dims_sizes=None, dynamic_dims_strides=None)
                record.guard = guard.check
            self._last = record
        return record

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
                if address < _OFFSET_BYTES and 0 < address <= x.storage_offset() * x.itemsize:
                    return None  # a view of no memory, as of a freed storage, has its offset for an address
                alignment = address % VECTOR_BYTES if address else None
                key += x.shape, x.stride(), x.dtype, x.get_device(), alignment, x.requires_grad, x.is_neg()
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

    def _maker(self, shape: tuple[int, ...], type_name: str, ordinal: int) -> Callable[[], Any]:
        dtype = getattr(torch, type_name)
        # The allocator behind torch.compile skips the dispatcher, but knows only the current device.
        if self._has_one_gpu and 0 not in shape:
            return partial(_guards._empty_strided_cuda, shape, dense_strides(shape), dtype)
        return partial(_empty, shape, dtype, torch.device("cuda", ordinal))


def _current_stream(ordinal: int) -> int:
    """Gets PyTorch's current stream through its public interface, which is much slower."""
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


def _empty(shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    if not _has_function_mode():
        return torch.empty(shape, dtype=dtype, device=device)
    with torch._C.DisableTorchFunction():  # a mode could put another tensor in its place
        return torch.empty(shape, dtype=dtype, device=device)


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
