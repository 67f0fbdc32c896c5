"""Turns tile IR into per-thread kernel IR: `kernel` and `role` walk it, the rest write its statements."""

from hopsack.codegen.distribute.kernel import distribute

__all__ = ["distribute"]
