"""Reads and writes registers, checking that they are defined and that no wgmma owns them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import Pick, Register, Value
from hopsack.ir.target import WARP
from hopsack.runtime.simulator.bitsets import Array, flags, lowest, span
from hopsack.runtime.simulator.reports import Fault, Site
from hopsack.runtime.simulator.state import Group, Warpgroup

READ, WRITE = range(2)


def element_set(register: Register, elements: Iterable[int] | None) -> int:
    return span(0, register.width) if elements is None else sum({1 << element for element in elements})


def fragment(statement: st.Wgmma) -> tuple[Register, tuple[int, ...] | None] | None:
    """The register and elements that hold a wgmma's A operand, unless that is in shared memory."""
    a: Value = statement.a
    if a.width == 1:
        return None
    register, elements = (a.source, a.elements) if isinstance(a, Pick) else (a, None)
    assert isinstance(register, Register)
    return register, elements


class Registers:
    """Makes the accessors of one kernel's registers, with only the checks that each can need."""

    def __init__(self, body: st.Body) -> None:
        self._declared = {s.register.name for s in st.walk(body) if isinstance(s, st.Declare)}
        self._in_wgmma: set[str] = set()
        for statement in st.walk(body):
            if isinstance(statement, st.Wgmma):
                self._in_wgmma.add(statement.accumulator.name)
                if a := fragment(statement):
                    self._in_wgmma.add(a[0].name)

    def reader(self, register: Register, elements: tuple[int, ...] | None) -> Callable[[Group], Array]:
        name = register.name
        if elements is None and name not in self._declared and name not in self._in_wgmma:
            return lambda group: group.registers[name]
        rows = slice(None) if elements is None else np.array(elements)
        touched = element_set(register, elements) if name in self._in_wgmma else 0

        def read(group: Group) -> Array:
            if touched:
                _touch(group, name, touched, READ)
            if name in group.undefined:
                check_defined(group, name, rows, group.active)
            return group.registers[name][rows]

        return read

    def before_write(
        self, register: Register, elements: tuple[int, ...] | None
    ) -> Callable[[Group], None] | None:
        if register.name not in self._in_wgmma:
            return None
        touched = element_set(register, elements)
        return lambda group: _touch(group, register.name, touched, WRITE)


def check_defined(group: Group, name: str, rows: slice | Array, threads: int) -> None:
    if name not in group.undefined:
        return
    undefined = group.undefined[name][rows]
    if undefined.any() and (undefined := undefined & flags(threads, group.threads)).any():
        row, column = np.argwhere(undefined)[0]
        element = np.arange(len(group.undefined[name]))[rows][row]
        raise Fault(f"Read of register {name}[{element}], which is undefined in thread {group.ids[column]}.")


def check_free(warpgroup: Warpgroup, name: str, elements: int) -> None:
    """Checks that no running wgmma accumulates into these elements."""
    for (owned, first, count), product in warpgroup.products.items():
        if owned == name and elements & span(first, count):
            element = lowest(elements & span(first, count))
            raise _too_early(warpgroup, f"Accumulator {name}[{element}]", product.time, product.site)


def _touch(group: Group, name: str, elements: int, how: int) -> None:
    for warpgroup in group.active_warpgroups():
        check_free(warpgroup, name, elements)
        for (owned, used), (time, site) in warpgroup.fragments.items():
            if owned == name and elements & used:
                raise _too_early(warpgroup, f"A fragment {name}[{lowest(elements & used)}]", time, site)
        warpgroup.unfenced[name][how] |= elements


def _too_early(warpgroup: Warpgroup, what: str, time: int, site: Site) -> Fault:
    if time > warpgroup.committed:
        why = "no WgmmaCommit follows"
    elif time > warpgroup.retired:
        why = "no WgmmaWait has retired"
    else:
        why = "it is not among the registers of the WgmmaWait that retired"
    return Fault(f"{what} is touched before its wait: {why} {site}.")


def assign(group: Group, name: str, rows: slice | Array | None, value: Array, threads: int) -> None:
    """Sets some rows, or all, of a declared register in some threads."""
    old = group.registers[name]
    if rows is None and threads == group.threads:
        group.registers[name] = value if len(value) == len(old) else value.repeat(len(old), axis=0)
        group.undefined.pop(name, None)
        return
    mask = None if threads == group.threads else flags(threads, group.threads)
    group.registers[name] = _updated(old, rows, value, mask)
    if name in group.undefined:
        group.undefined[name] = _updated(group.undefined[name], rows, np.zeros((1, 1), bool), mask)
        if not group.undefined[name].any():
            del group.undefined[name]


def _updated(old: Array, rows: slice | Array | None, value: Array, mask: Array | None) -> Array:
    rows = slice(None) if rows is None else rows
    if mask is not None:
        value = np.where(mask, value, old[rows])
    new = old.repeat(value.shape[1], axis=1) if old.shape[1] < value.shape[1] else old.copy()
    new[rows] = value
    return new


def let(group: Group, site: Site, statement: st.Let, value: Array) -> None:
    group.registers[statement.result.name] = value


def declare(group: Group, site: Site, statement: st.Declare) -> None:
    register = statement.register
    group.registers[register.name] = np.zeros((register.width, 1), register.dtype.numpy)
    group.undefined[register.name] = np.ones((register.width, 1), bool)


def assign_elements(group: Group, site: Site, statement: st.Assign, value: Array) -> None:
    rows = None if statement.elements is None else np.array(statement.elements)
    assign(group, statement.register.name, rows, value, group.active)


def shuffle(group: Group, site: Site, statement: st.Shuffle, value: Array, lane: Array) -> None:
    if value.shape[1] > 1:
        own = group.ids % WARP
        source = (own ^ lane[0] if statement.mode == "bfly" else lane[0]) % WARP
        # A lane past the end of the block gives an unspecified value.
        value = value.take(np.searchsorted(group.ids, group.ids - own + source), axis=1, mode="clip")
    group.registers[statement.result.name] = value
