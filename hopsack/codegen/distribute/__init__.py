"""Turns tile IR into per-thread kernel IR: `kernel` walks the program, and the rest each write one kind of statement."""

from hopsack.codegen.distribute.kernel import distribute

__all__ = ["distribute"]
