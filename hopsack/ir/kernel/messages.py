"""Writes the code with which a kernel sends messages to the host, through `launch.LOG`.

    word  PRINTED   how many words of printed records were asked for, kept or not
          FAULTS    how many faults were reported
          ALARM     not 0 once a wait has timed out
          FAULT     the record of the first fault
          PRINTS    printed records, end to end

A record is the message's number plus 1, the block, the thread, and then a word for each value.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from hopsack.ir.dtypes import float64, int32, int64
from hopsack.ir.errors import DefinitionError
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import BLOCK, THREAD, Call, Value, constant, join
from hopsack.ir.launch import LOG, Message

PRINTED, FAULTS, ALARM, FAULT = range(4)
RECORD_HEAD = 3
MAX_VALUES = 64
PRINTS = FAULT + RECORD_HEAD + MAX_VALUES
LOG_WORDS = 2**17


def send(b: KernelBuilder, kind: Literal["fault", "print"], text: str, values: Sequence[Value] = ()) -> None:
    """Each thread that runs this sends `text`, a format string with a field for each element of `values`."""
    dtypes = tuple(value.dtype for value in values for _ in range(value.width))
    if len(dtypes) > MAX_VALUES:
        raise DefinitionError(f"A message holds {len(dtypes)} run-time numbers; the most is {MAX_VALUES}.")
    message = Message(text, dtypes, b.location and tuple(b.location))
    number = b.messages.setdefault(message, len(b.messages))
    record = join(constant(int64, number + 1), *map(_word, (BLOCK, THREAD, *values)))
    log, words = b.argument(LOG), constant(int32, *range(record.width))
    if kind == "fault":
        b.store(log, words + FAULT, record, mask=b.atomic(log, FAULTS, "add", 1).equals(0))
    else:
        start = b.atomic(log, PRINTED, "add", record.width) + PRINTS
        b.store(log, start + words.astype(int64), record, mask=start < LOG_WORDS - record.width + 1)


def _word(value: Value) -> Value:
    if value.dtype.is_float:
        return Call(int64, value.width, "bitcast", (value.astype(value.dtype.computed).astype(float64),))
    return value.astype(int64)
