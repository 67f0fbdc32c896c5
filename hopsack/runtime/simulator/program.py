"""Flattens a kernel into a list of instructions, each a closure over its compiled operands.

Branches and loops become jumps that narrow the group's active threads, and restore them from its
stack. A group's whole state is then plain data, which the machine can split and merge.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, assert_never

import numpy as np

from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import ENDLESS, Value
from hopsack.ir.target import WARP, WARPGROUP
from hopsack.runtime.simulator import accesses, barriers, cooperation, flags, mbarriers, registers, tma, wgmma
from hopsack.runtime.simulator.bitsets import span
from hopsack.runtime.simulator.expressions import compile_values
from hopsack.runtime.simulator.reports import Fault, Site
from hopsack.runtime.simulator.state import Group

Action: TypeAlias = Callable[[Group], None]

_SPIN_PERIOD = 256
"""How many iterations of an endless loop pass between two checks that it still gets anywhere."""
_COLLECTIVES: dict[type[st.Statement], int] = {
    **dict.fromkeys((st.Shuffle, st.Ballot, st.Stmatrix, st.Ldmatrix), WARP),
    **dict.fromkeys((st.Barrier, st.WarpBarrier, st.GridBarrier), WARP),
    **dict.fromkeys((st.Wgmma, st.WgmmaFence, st.WgmmaCommit, st.WgmmaWait, st.SetMaxRegisters), WARPGROUP),
}


@dataclass(slots=True)
class Instruction:
    site: Site
    run: Action
    together: int = 0
    """If the instruction is a collective, the size of the unit whose threads must all run it."""
    forks: int = 0
    """If the instruction opens a role, the threads that go on as a group of their own."""
    idle_at: int = 0
    """Where a group with no active thread goes instead: the end of the innermost body."""


class _Spin:
    """Finds a loop with no bound that has stopped getting anywhere, by comparing two iterations."""

    def __init__(self, counters: set[str]) -> None:
        self._counters = counters
        self._last: object = None

    def check(self, group: Group, iteration: int) -> None:
        if iteration < _SPIN_PERIOD or iteration % _SPIN_PERIOD > 1:
            return
        held = {
            name: value.tobytes() for name, value in group.registers.items() if name not in self._counters
        }
        state = id(group), group.active, group.block.timeline.changes, held
        if iteration % _SPIN_PERIOD and state == self._last:
            raise Fault(
                "This loop never ends: an iteration changes no variable and no memory. A thread may wait "
                "for another only at a barrier, since nothing else makes the other run."
            )
        self._last = state


class Program:
    def __init__(self, body: st.Body, *, first_site: int = 0) -> None:
        self._first_site = first_site
        self.instructions: list[Instruction] = []
        self.sites: list[Site] = []
        self._registers = registers.Registers(body)
        self._body(body, None)

    def _body(self, body: st.Body, role: str | None) -> int:
        """Compiles a body.

        Returns the position after it, where the caller puts the instruction that ends it.
        """
        own: list[Instruction] = []
        for statement in body:
            number = self._first_site + len(self.sites)
            site = Site(number, statement, statement.name if isinstance(statement, st.Role) else role)
            self.sites.append(site)
            first = len(self.instructions)
            match statement:
                case st.If():
                    self._branch(site, statement)
                case st.For():
                    self._loop(site, statement)
                case st.Role():
                    self._role(site, statement)
                case _:
                    together = _COLLECTIVES.get(type(statement), 0)
                    self.instructions.append(Instruction(site, self._action(site), together))
                    if isinstance(statement, st.Flag):  # whose result is known only once its wait is over
                        self._add(site, partial(flags.collect, statement=statement))
            own.append(self.instructions[first])
        for instruction in own:
            instruction.idle_at = len(self.instructions)
        return len(self.instructions)

    def _add(self, site: Site, action: Action) -> None:
        self.instructions.append(Instruction(site, action, idle_at=len(self.instructions)))

    def _branch(self, site: Site, statement: st.If) -> None:
        condition = compile_values([statement.condition], self._registers)

        def enter(group: Group) -> None:
            taken = group.where(*condition(group))
            group.stack += group.active, group.active & ~taken
            group.active = taken

        def resume(group: Group) -> None:
            group.active = group.stack.pop()

        self._add(site, enter)
        for body in statement.body, statement.otherwise:
            self._body(body, site.role)
            self._add(site, resume)

    def _loop(self, site: Site, statement: st.For) -> None:
        bounds = compile_values([statement.start, statement.stop, statement.step], self._registers)
        name, dtype = statement.counter.name, statement.counter.dtype.numpy
        wide, stop, step = (f"{name}.{part}" for part in ("wide", "stop", "step"))
        until = statement.until and compile_values([statement.until], self._registers)
        spin = _Spin({name, wide}) if statement.stop is ENDLESS else None

        def test(group: Group) -> None:
            values = group.registers
            group.active = group.where(values[wide] < values[stop])
            values[name] = values[wide].astype(dtype)

        def enter(group: Group) -> None:
            values = group.registers
            values[wide], values[stop], values[step] = (bound.astype(np.int64) for bound in bounds(group))
            if group.where(values[step] <= 0):
                raise Fault(f"Loop {name} has a step of {values[step].min()}; it must be positive.")
            group.stack.append(group.active)
            test(group)

        def repeat(group: Group) -> None:
            if until and group.active:
                group.active &= ~group.where(*until(group))
            if spin and group.active:
                spin.check(group, group.registers[wide].item(0))
            values = group.registers
            following = values[wide] + values[step]
            values[wide] = np.where(following < values[wide], values[stop], following)  # it may have wrapped
            test(group)
            if group.active:
                group.position = top
            else:
                group.active = group.stack.pop()

        self._add(site, enter)
        top = len(self.instructions)
        self._body(statement.body, site.role)
        self._add(site, repeat)

    def _role(self, site: Site, statement: st.Role) -> None:
        threads = sum(span(warp * WARP, WARP) for warp in statement.warps)

        def enter(group: Group) -> None:
            if not group.threads & threads:
                group.position = end

        self.instructions.append(Instruction(site, enter, forks=threads))
        end = self._body(statement.body, statement.name)

    def _action(self, site: Site) -> Action:
        statement = site.statement
        model, operands = _model(statement)
        evaluate = compile_values(operands, self._registers)
        written = getattr(statement, "result", None) or getattr(statement, "register", None)
        check = written and self._registers.before_write(written, getattr(statement, "elements", None))

        def run(group: Group) -> None:
            values = evaluate(group)
            if check:
                check(group)
            model(group, site, statement, *values)

        if not isinstance(statement, st.Load | st.Store | st.Atomic) or statement.index is None:
            return run
        element = compile_values([statement.index, statement.shape], self._registers)

        def run_checked(group: Group) -> None:
            accesses.check_index(group, statement, *element(group))
            run(group)

        return run_checked


def _model(s: st.Statement) -> tuple[Callable[..., None], list[Value | None]]:
    """The function that carries out a statement, and the values that it takes."""
    match s:
        case st.Let():
            return registers.let, [s.value]
        case st.Declare():
            return registers.declare, []
        case st.Assign():
            return registers.assign_elements, [s.value]
        case st.Shuffle():
            return registers.shuffle, [s.value, s.lane]
        case st.Load():
            return accesses.load, [s.offset, s.mask, s.rank]
        case st.Store():
            return accesses.store, [s.offset, s.value, s.mask, s.rank]
        case st.Atomic():
            return cooperation.atomic, [s.offset, s.value, s.expected, s.mask, s.rank]
        case st.Ballot():
            return cooperation.ballot, [s.condition]
        case st.GridBarrier():
            return cooperation.grid_barrier, []
        case st.Abort():
            return cooperation.abort, []
        case st.InlinePtx():
            return cooperation.inline_ptx, [*s.args]
        case st.Stmatrix():
            return accesses.stmatrix, [s.offset, s.value]
        case st.Ldmatrix():
            return accesses.ldmatrix, [s.offset]
        case st.CpAsync():
            return accesses.cp_async, [s.offset, s.source_offset, s.valid, s.mask]
        case st.Barrier() | st.BarrierArrive():
            return barriers.barrier, [s.name]
        case st.WarpBarrier():
            return barriers.warp_barrier, []
        case st.ClusterArrive():
            return barriers.cluster_arrive, []
        case st.ClusterWait():
            return barriers.cluster_wait, []
        case st.Fence():
            return barriers.fence, []
        case st.SetMaxRegisters():
            return barriers.set_max_registers, []
        case st.GridDependency():
            return barriers.grid_dependency, []
        case st.MbarrierInit():
            return mbarriers.init, [s.barrier.slot]
        case st.MbarrierArrive():
            return mbarriers.arrive, [s.barrier.slot, s.rank]
        case st.MbarrierWait() | st.TimedWait():
            return mbarriers.wait, [s.barrier.slot, s.parity]
        case st.RankSignal():
            return flags.use_flag, [s.rank, s.number, s.value]
        case st.RankWait():
            return flags.use_flag, [s.rank, s.number]
        case st.CpAsyncArrive():
            return mbarriers.arrive_after_copies, [s.barrier.slot]
        case st.PrefetchTensorMap():
            return tma.prefetch, []
        case st.TmaLoad():
            return tma.load, [s.offset, s.barrier.slot, s.multicast, *s.coordinates]
        case st.TmaStore():
            return tma.store, [s.offset, *s.coordinates]
        case st.BulkCommit():
            return tma.commit, []
        case st.BulkWait():
            return tma.wait, []
        case st.Wgmma():
            return wgmma.multiply, [s.accumulate, s.b, *(() if registers.fragment(s) else (s.a,))]
        case st.WgmmaFence():
            return wgmma.fence, []
        case st.WgmmaCommit():
            return wgmma.commit, []
        case st.WgmmaWait():
            return wgmma.wait, []
        case st.If() | st.For() | st.Role():
            raise TypeError(f"A {type(s).__name__} becomes jumps, and has no model.")
        case _:
            assert_never(s)
