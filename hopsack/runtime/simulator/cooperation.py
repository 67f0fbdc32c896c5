"""Atomics, votes, the grid's barrier, and the models that users give their own PTX."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import Register
from hopsack.ir.target import WARP
from hopsack.runtime.simulator import accesses
from hopsack.runtime.simulator.bitsets import Array
from hopsack.runtime.simulator.reports import Aborted, Fault, Site
from hopsack.runtime.simulator.state import Group, Wait

_UPDATES: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "exchange": lambda old, new: new,
    "compare_and_swap": lambda old, new: new,
}


def atomic(
    group: Group,
    site: Site,
    statement: st.Atomic,
    offset: Array,
    value: Array,
    expected: Array | None,
    mask: Array | None,
    rank: Array | None,
) -> None:
    result = group.registers[statement.result.name] = np.zeros((1, len(group.ids)), value.dtype)
    for bits, places, columns in accesses.updated_places(group, site, statement, offset, mask, rank):
        memory, wanted = bits.view(value.dtype), np.broadcast_to(value, result.shape)[0]
        before = bits[places]
        waiting = places
        while len(columns):  # in each turn, the first thread that is left at each place
            _, turn = np.unique(waiting, return_index=True)
            at, who = waiting[turn], columns[turn]
            old = result[0, who] = memory[at]
            new = _UPDATES[statement.operation](old, wanted[who])
            if expected is not None:
                new = np.where(
                    bits[at] == np.broadcast_to(expected.view(bits.dtype), result.shape)[0, who], new, old
                )
            memory[at] = new
            waiting, columns = np.delete(waiting, turn), np.delete(columns, turn)
        group.block.timeline.changes += bool((bits[places] != before).any())


def ballot(group: Group, site: Site, statement: st.Ballot, condition: Array) -> None:
    ayes = group.where(condition)
    words = np.frombuffer(ayes.to_bytes(4 * (int(group.ids[-1]) // WARP + 1), "little"), np.uint32)
    group.registers[statement.result.name] = words[group.ids // WARP][None]


def grid_barrier(group: Group, site: Site, statement: st.GridBarrier) -> None:
    cluster = group.block.cluster
    for _, other in cluster.grid_waits:
        if other.site is not site:
            raise Fault(f"Barrier in divergent code: other threads of the grid wait at {other.site}.")
    group.waits.append(Wait(group.active, site, lambda: "the rest of the grid: a barrier in divergent code"))
    cluster.grid_waits.append((group.block, group.waits[-1]))


def abort(group: Group, site: Site, statement: st.Abort) -> None:
    raise Aborted


def inline_ptx(group: Group, site: Site, statement: st.InlinePtx, *args: Array) -> None:
    if statement.model is None:
        raise Fault("The simulator cannot run PTX. Give it a NumPy function that does the same, as model=.")
    found = statement.model(*(group.columns(arg, group.active)[0].copy() for arg in args))
    given = found if isinstance(found, tuple) else () if found is None else (found,)
    if len(given) != len(statement.results):
        raise Fault(f"The model gave {len(given)} results; the PTX has {len(statement.results)}.")
    for register, numbers in zip(statement.results, given, strict=True):
        _define(group, register, np.asarray(numbers))


def _define(group: Group, register: Register, numbers: Array) -> None:
    count = group.active.bit_count()
    if numbers.shape not in ((), (count,)):
        raise Fault(f"The model gave shape {numbers.shape}; expected one number for each of {count} threads.")
    value = group.registers[register.name] = np.zeros((1, len(group.ids)), register.dtype.numpy)
    value[0, slice(None) if group.mask is None else group.mask] = numbers.astype(value.dtype)
