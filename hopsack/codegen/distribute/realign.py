"""Loads a run of narrow elements that is not aligned, as the two aligned vectors that it lies in.

    memory    |a b c d e f g h|i j k l m n o p|        the run is d..k, so its shift is 3
    words     (ab cd ef gh ij kl mn op)  =>  (cd ef gh ij kl)  =>  (de fg hi jk)

Selects move whole words, by one bit of the shift at a time, and `prmt` then moves the bytes that are left.
"""

from __future__ import annotations

from hopsack.ir.dtypes import uint32
from hopsack.ir.kernel.values import Value, bitcast, call, pick
from hopsack.ir.target import BANK_BYTES

_SAME_BYTES = 0x3210
"""The selector with which `prmt` returns its first word."""
_NEXT_BYTE = 0x1111
"""Adding this to a selector moves each of its four bytes on by one."""


def shifted(pair: Value, shift: Value) -> Value:
    """Half as many elements as `pair` has, starting from the one at `shift`, which is in the first half."""
    words, distance = bitcast(pair, uint32), shift.astype(uint32) * pair.dtype.itemsize
    step = words.width // 4
    while step:
        kept, stays = words.width - step, (distance & step * BANK_BYTES).equals(0)
        words = call("where", stays, pick(words, range(kept)), pick(words, range(step, step + kept)))
        step //= 2
    selector = (distance & BANK_BYTES - 1) * _NEXT_BYTE + _SAME_BYTES
    low, high = pick(words, range(words.width - 1)), pick(words, range(1, words.width))
    return bitcast(call("byte_permute", low, high, selector), pair.dtype)
