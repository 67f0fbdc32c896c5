"""Keeps PyTorch's tracers away from bare programs and kernels, whose launches they cannot see."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

from hopsack.ir.arrays.views import View, view_of
from hopsack.ir.errors import LaunchError
from hopsack.ir.specs import Spec


def break_graphs_at(call: Any) -> None:
    """Keeps `torch.compile` out of `call`, or it would spend minutes tracing the compiler.

    This is what `torch.compiler.disable` does, with no import and no wrapper that would slow each launch.
    """
    with suppress(AttributeError, KeyError):  # PyTorch is not loaded, or has moved these private names
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(call.__code__, frames._FrameExecStrategy(skip, skip))
        call._torchdynamo_disable = True
        call._torchdynamo_disable_msg = "To keep it in the graph, use hopsack.torch.custom_op."


def check_not_traced() -> None:
    """Refuses a call on PyTorch's tensors while PyTorch records or fakes their operations.

    A graph would hold the allocation of the outputs, and not the kernel that fills them. Modes that only
    watch, such as `FlopCounterMode`, do no harm; what they allocate is held to `check_new_output`.
    """
    torch = sys.modules["torch"]
    internals = torch._C
    modes, keys = internals._TorchDispatchModeKey, internals.DispatchKey
    included = internals._dispatch_tls_is_dispatch_key_included
    tracers = {
        "torch.jit.trace": internals._is_tracing(),
        "make_fx or torch.export": internals._get_dispatch_mode(modes.PROXY)
        or (included(keys.PreDispatch) and torch._ops._get_dispatch_mode_pre_dispatch(modes.PROXY)),
        "FakeTensorMode": internals._get_dispatch_mode(modes.FAKE),
        "functionalization": internals._get_dispatch_mode(modes.FUNCTIONAL),
    }
    for name, is_active in tracers.items():
        if is_active:
            raise LaunchError(
                f"The call is made under {name}, which cannot see a bare program's kernels. "
                "Make an operator of the program with hopsack.torch.custom_op."
            )


def check_new_output(tensor: Any, spec: Spec, gpu: int | None) -> View:
    """Describes a tensor that PyTorch allocated for `spec`, unless a mode has put another in its place."""
    view = view_of(tensor, "A new output")
    is_as_asked = (view.spec.shape, view.spec.dtype, view.gpu) == (spec.shape, spec.dtype, gpu)
    if not (is_as_asked and tensor.is_contiguous()):
        raise LaunchError(
            f"A PyTorch mode changed a new output into {view.spec} on {tensor.device}; expected {spec}. "
            "Call the program outside that mode, or pass out=."
        )
    return view
