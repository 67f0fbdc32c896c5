"""What the shortcuts ask of PyTorch, each in its quickest form. Many of these forms are private to it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from hopsack.ir.arrays.views import dense_strides
from hopsack.ir.dtypes import DTYPES
from hopsack.ir.specs import Spec, spec_of_ints
from hopsack.ir.target import VECTOR_BYTES

_TYPES = {getattr(torch, name): dtype for name, dtype in DTYPES.items()}
dispatch_modes, _jit_is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_is_transformed = torch._C._are_functorch_transforms_active
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_pre_dispatch = partial(torch._C._dispatch_tls_is_dispatch_key_included, torch._C.DispatchKey.PreDispatch)
_guards = torch._C._dynamo.guards


def is_watched() -> object:
    """Whether a mode, a tracer or a transform sees this thread's operations."""
    # Tracing before dispatch always comes with a function mode, which is the quicker to ask for.
    return (
        dispatch_modes()
        or _jit_is_tracing()
        or _is_transformed()
        or (_has_function_mode() and _is_pre_dispatch())
    )


def plain_spec(tensor: Any) -> Spec | None:
    """The spec of an ordinary CUDA tensor; None for one that the dispatcher must look at, and may refuse."""
    address, dtype = tensor.data_ptr(), _TYPES.get(tensor.dtype)
    if tensor.is_neg() or not (dtype and tensor.is_cuda and (address or not tensor.numel())):
        return None
    offset, rest = divmod(address % VECTOR_BYTES, dtype.itemsize)
    return None if rest else spec_of_ints(tuple(tensor.shape), dtype, tensor.stride(), offset)


def guard_for(tensors: Sequence[Any]) -> Any:
    """The guard of `torch.compile`: a function that says whether its arguments are tensors like these.

    It compares classes, types, devices, shapes, strides, `requires_grad` and the dispatch keys of the tensors
    and the thread. Those show lazy negation, and all that `is_watched` sees except for `dispatch_modes`.
    One guard says no to a tensor that is given twice, so then each gets its own.
    """
    if len({*map(id, tensors)}) < len(tensors):
        guards = [guard_for([tensor]) for tensor in tensors]
        return lambda *given: all(map(operator.call, guards, given))
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def stream_getter() -> Callable[[int], int]:
    """The function from a GPU's ordinal to the handle of its current stream. The public one is slow."""
    return getattr(
        torch._C, "_cuda_getCurrentRawStream", lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream
    )


def maker(shape: tuple[int, ...], type_name: str, ordinal: int) -> Callable[[], Any]:
    """A function that allocates a dense tensor."""
    dtype = getattr(torch, type_name)
    # The allocator behind torch.compile skips the dispatcher, but knows only the current device.
    if torch.cuda.device_count() == 1 and 0 not in shape:
        return partial(_guards._empty_strided_cuda, shape, dense_strides(shape), dtype)
    return partial(_empty, shape, dtype, torch.device("cuda", ordinal))


def _empty(shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    if not _has_function_mode():
        return torch.empty(shape, dtype=dtype, device=device)
    with torch._C.DisableTorchFunction():  # a mode could put another tensor in its place
        return torch.empty(shape, dtype=dtype, device=device)
