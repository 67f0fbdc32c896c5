"""Keeps `torch.compile` out of bare programs and kernels, or it would spend minutes tracing the compiler."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any


def break_graphs_at(call: Any) -> None:
    """Does what `torch.compiler.disable` does, with no import and no wrapper that would slow each launch."""
    with suppress(AttributeError, KeyError):  # PyTorch is not loaded, or has moved these private names
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(call.__code__, frames._FrameExecStrategy(skip, skip))
        call._torchdynamo_disable = True
        call._torchdynamo_disable_msg = "To keep it in the graph, use hopsack.torch.custom_op."
