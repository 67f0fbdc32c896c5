"""Keeps Dynamo out of bare programs and kernels, or it would spend minutes tracing the compiler itself."""

from __future__ import annotations

from typing import Any

from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy

from hopsack.compiler.language.program import Kernel
from hopsack.runtime.dispatch import Dispatcher


def break_graphs_at_programs() -> None:
    """Does what `torch.compiler.disable` does, without a wrapper that would slow every launch."""
    calls: tuple[Any, ...] = (Dispatcher.__call__, Kernel.__call__)
    for call in calls:
        call._torchdynamo_disable = True
        call._torchdynamo_disable_msg = "To keep it in the graph, use hopsack.torch.custom_op."
        set_code_exec_strategy(call.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
