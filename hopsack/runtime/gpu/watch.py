"""Launches a kernel that has something to say: alone, between two waits, and then reads its log."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from hopsack.ir.errors import LaunchError
from hopsack.ir.kernel.messages import LOG_WORDS, PRINTS
from hopsack.ir.launch import Launch
from hopsack.runtime.gpu.driver import call, cu, is_capturing
from hopsack.runtime.log import read_log, used_words

LOG_BYTES = LOG_WORDS * np.dtype(np.int64).itemsize
_one_at_a_time = threading.Lock()
"""Kernels that write to the log run one at a time, since a device has only one log."""


@contextmanager
def watching(launch: Launch, log: int, stream: int) -> Iterator[None]:
    """Surrounds the launch of one kernel, whose `LOG` is at the address `log`."""
    kernel = f"kernel {launch.name}"
    if is_capturing(stream):
        raise LaunchError(
            f"The stream is being captured, but the host must wait for the {kernel}, which asserts, prints "
            "or was compiled with debug. Capture a kernel that does none of these."
        )
    words = np.zeros(LOG_WORDS, np.int64)
    with _one_at_a_time:
        call(cu.cuMemsetD32Async, log, 0, LOG_BYTES // 4, stream)
        call(cu.cuStreamSynchronize, stream, about=f"the work ahead of {kernel}")
        yield
        call(cu.cuStreamSynchronize, stream, about=kernel)
        call(cu.cuMemcpyDtoH, words.ctypes.data, log, PRINTS * words.itemsize)
        if used_words(words) > PRINTS:
            call(cu.cuMemcpyDtoH, words.ctypes.data, log, used_words(words) * words.itemsize)
    read_log(launch, words)
