"""Compiles the values that a statement uses into one function of the running group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from hopsack.ir.dtypes import float64
from hopsack.ir.kernel import values as v
from hopsack.ir.kernel.traversal import operands
from hopsack.ir.order import operands_first
from hopsack.ir.target import WARP
from hopsack.runtime.simulator.bitsets import Array
from hopsack.runtime.simulator.functions import cast, implementation
from hopsack.runtime.simulator.memory import SHARED_BASE
from hopsack.runtime.simulator.registers import Registers
from hopsack.runtime.simulator.state import Group

Evaluator: TypeAlias = Callable[[Group], list[Array]]

_RANK_SHIFT = 24
"""A shared address carries its block's rank from this bit up, which a descriptor must mask off."""


def _scalar(number: int) -> Array:
    return np.array([[number]], np.int32)


_SPECIALS: dict[str, Callable[[Group], Array]] = {
    "thread": lambda group: group.ids.astype(np.int32)[None],
    "warp": lambda group: group.ids.astype(np.int32)[None] // WARP,
    "lane": lambda group: group.ids.astype(np.int32)[None] % WARP,
    "block": lambda group: _scalar(group.block.number),
    "blocks": lambda group: _scalar(group.block.grid.blocks),
    "cluster_rank": lambda group: _scalar(group.block.rank),
}


def compile_values(roots: Sequence[v.Value | None], registers: Registers) -> Evaluator:
    """Compiles `roots` to one function that evaluates them for a group of threads.

    Each node is evaluated once, and constants are folded. A root of None gives None.
    """
    slots: dict[v.Value | None, int] = {None: 0}
    initial: list[Array] = [None]  # type: ignore[list-item]
    leaves: list[tuple[int, Callable[[Group], Array]]] = []
    steps: list[tuple[int, Callable[..., Array], list[int]]] = []
    for node in operands_first((root for root in roots if root is not None), _children):
        slot = slots[node] = len(initial)
        initial.append(initial[0])
        arguments = [slots[child] for child in _children(node)]
        if isinstance(node, v.Constant):
            initial[slot] = constant(node)
        elif not arguments:
            leaves.append((slot, _leaf(node, registers)))
        elif all(initial[argument] is not None for argument in arguments):
            initial[slot] = _operation(node)(*[initial[argument] for argument in arguments])
        else:
            steps.append((slot, _operation(node), arguments))
    results = [slots[root] for root in roots]

    def evaluate(group: Group) -> list[Array]:
        values = initial.copy()
        for slot, leaf in leaves:
            values[slot] = leaf(group)
        for slot, operation, arguments in steps:
            if len(arguments) == 2:  # the common case, spelt out for speed
                values[slot] = operation(values[arguments[0]], values[arguments[1]])
            else:
                values[slot] = operation(*[values[argument] for argument in arguments])
        return [values[slot] for slot in results]

    return evaluate


def constant(node: v.Constant) -> Array:
    if node.dtype.is_integer and not any(isinstance(number, float) for number in node.numbers):
        wrapped = np.array([int(number) % 2**64 for number in node.numbers], np.uint64)
        return wrapped.astype(node.dtype.numpy)[:, None]
    return cast(np.array(node.numbers, np.float64)[:, None], float64, node.dtype)


def _children(node: v.Value) -> Sequence[v.Value]:
    """The operands to evaluate first. A pick of a register has none, since it reads only what is picked."""
    return () if isinstance(node, v.Pick) and isinstance(node.source, v.Register) else operands(node)


def _leaf(node: v.Value, registers: Registers) -> Callable[[Group], Array]:
    match node:
        case v.Register():
            return registers.reader(node, None)
        case v.Pick(source=v.Register() as register):
            return registers.reader(register, node.elements)
        case v.Special():
            return _SPECIALS[node.name]
        case v.Parameter(argument=argument):
            return lambda group: group.block.grid.parameters[argument]
        case v.SharedAddress(buffer=buffer):
            return lambda group: _scalar((group.block.rank << _RANK_SHIFT) + SHARED_BASE + buffer.start)
        case _:
            raise TypeError(f"{type(node).__name__} is not a value of kernel IR.")


def _operation(node: v.Value) -> Callable[..., Array]:
    if isinstance(node, v.Call):
        return implementation(node.function, node.args[0].dtype, node.dtype)
    if isinstance(node, v.Pick):
        elements = np.array(node.elements)
        return lambda source: source.take(elements, axis=0)
    assert isinstance(node, v.Join)
    return _join


def _join(*parts: Array) -> Array:
    columns = max(part.shape[1] for part in parts)
    return np.concatenate([part if part.shape[1] == columns else part.repeat(columns, 1) for part in parts])
