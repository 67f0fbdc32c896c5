"""Guesses how long the simulator would take, from a kernel's loop bounds, without running it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel import values as v
from hopsack.ir.launch import Computed
from hopsack.ir.target import WARP, WARPGROUP, WGMMA_MAX_N
from hopsack.runtime.simulator.bitsets import Array
from hopsack.runtime.simulator.expressions import constant
from hopsack.runtime.simulator.functions import implementation
from hopsack.runtime.simulator.launch import with_residents

# Roughly how long the simulator itself takes for each of these, in Python and NumPy.
_BLOCK_SECONDS = 60e-6
_STATEMENT_SECONDS = 10e-6
_ACCESS_SECONDS = 80e-6
_ELEMENT_SECONDS = 10e-9
_WGMMA_SECONDS = 100e-6
_ACCESSES = (
    st.Load,
    st.Store,
    st.Atomic,
    st.Stmatrix,
    st.Ldmatrix,
    st.CpAsync,
    st.TmaLoad,
    st.TmaStore,
    st.MbarrierWait,
)


def estimate_seconds(module: st.Module, values: Mapping[str, int]) -> float:
    """Guesses how long `simulate` will take, to an order of magnitude. `values` are the launch's symbols."""
    seconds = 0.0
    with np.errstate(all="ignore"):
        for kernel in module.kernels:
            symbols = with_residents(values, kernel, None)
            blocks = int(kernel.launch.grid.evaluate(symbols))
            seconds += blocks * (
                _BLOCK_SECONDS + _FirstThread(symbols, blocks).cost(kernel.body, kernel.launch.block)
            )
    return seconds


class _FirstThread:
    """Follows the first thread of the first block through the first trip of each loop, into every branch."""

    def __init__(self, symbols: Mapping[str, int], blocks: int) -> None:
        self._symbols, self._blocks = symbols, blocks
        self._definitions: dict[str, v.Value] = {}
        self._known: dict[v.Value, Array] = {}

    def cost(self, body: st.Body, threads: int) -> float:
        seconds = 0.0
        for statement in body:
            seconds += _ACCESS_SECONDS if isinstance(statement, _ACCESSES) else _STATEMENT_SECONDS
            value = getattr(statement, "result", None) or getattr(statement, "value", None)
            seconds += value.width * threads * _ELEMENT_SECONDS if value else 0
            match statement:
                case st.Let():
                    self._definitions[statement.result.name] = statement.value
                case st.Wgmma():
                    seconds += threads / WARPGROUP * _WGMMA_SECONDS * (1 + statement.n / WGMMA_MAX_N)
                case st.If():
                    seconds += max(
                        self.cost(statement.body, threads), self.cost(statement.otherwise, threads)
                    )
                case st.Role():
                    seconds += self.cost(statement.body, len(statement.warps) * WARP)
                case st.For():
                    self._definitions[statement.counter.name] = statement.start
                    seconds += self._trips(statement) * self.cost(statement.body, threads)
                case _:
                    pass  # Any other statement takes only the time counted above.
        return seconds

    def _trips(self, loop: st.For) -> int:
        if loop.stop is v.ENDLESS:
            return 1
        with suppress(LookupError):
            start, stop, step = (
                int(self._value(bound).item()) for bound in (loop.start, loop.stop, loop.step)
            )
            return len(range(start, stop, max(step, 1)))
        return 1  # the bounds come from memory

    def _value(self, node: v.Value) -> Array:
        if node not in self._known:
            self._known[node] = self._evaluate(node)
        return self._known[node]

    def _evaluate(self, node: v.Value) -> Array:
        match node:
            case v.Constant():
                return constant(node)
            case v.Register():
                return self._value(self._definitions[node.name])
            case v.Special():
                return constant(v.constant(node.dtype, self._blocks if node.name == "blocks" else 0))
            case v.Parameter(argument=Computed(value=index)):
                return constant(v.constant(node.dtype, int(index.evaluate(self._symbols))))
            case v.Call():
                return implementation(node.function, node.args[0].dtype, node.dtype)(
                    *map(self._value, node.args)
                )
            case _:
                raise LookupError(node)
