"""Rounding to powers of two, the coarse buckets in which nearby sizes get the same kernel."""


def power_below(number: int) -> int:
    """The largest power of two that is at most `number`, or 1."""
    return 1 << max(number, 1).bit_length() - 1


def power_above(number: int) -> int:
    """The smallest power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
