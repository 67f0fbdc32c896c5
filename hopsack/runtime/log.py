"""Reads what a kernel left in its log, on either device: prints its lines, and raises its first fault."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopsack.ir.dtypes import DType, bool_, float64
from hopsack.ir.errors import LaunchError, Location
from hopsack.ir.kernel.messages import FAULT, FAULTS, LOG_WORDS, PRINTED, PRINTS, RECORD_HEAD
from hopsack.ir.launch import Launch


def used_words(header: NDArray[np.int64]) -> int:
    return min(PRINTS + int(header[PRINTED]), LOG_WORDS)


def read_log(launch: Launch, log: NDArray[np.int64], *, rank: int | None = None) -> None:
    """`rank` is for the simulator, in which one call stands for several."""
    at, end = PRINTS, used_words(log)
    while at < end and log[at]:  # a record that did not fit was not written
        print(_text(launch, log[at:]), end="")
        at += RECORD_HEAD + len(launch.messages[log[at] - 1].dtypes)
    if at - PRINTS < log[PRINTED]:
        logging.getLogger("hopsack").warning(
            f"Kernel {launch.name} printed more than its log of {log.itemsize * LOG_WORDS:,} bytes holds; "
            "the rest is lost."
        )
    if faults := int(log[FAULTS]):
        number, block, thread = log[FAULT : FAULT + RECORD_HEAD].tolist()
        where = launch.messages[number - 1].location
        others = f", the first of {faults:,} reports" if faults > 1 else ""
        of_rank = "" if rank is None else f" of rank {rank}"
        raise LaunchError(
            f"{_text(launch, log[FAULT:])}\n"
            f"  in kernel {launch.name}, thread {thread} of block {block}{of_rank}{others}",
            Location(*where) if where else None,
        )


def _text(launch: Launch, record: NDArray[np.int64]) -> str:
    message = launch.messages[int(record[0]) - 1]
    return message.text.format(*map(_number, record[RECORD_HEAD:], message.dtypes))


def _number(word: Any, dtype: DType) -> bool | int | float:
    if not dtype.is_float:
        return bool(word) if dtype is bool_ else int(word.astype(dtype.numpy))
    number = word.view(np.float64)
    # By way of its shortest digits, so that a float32 tenth prints as 0.1.
    return float(number if dtype is float64 else str(np.float32(number)))
