"""Writes a kernel's statements as one LLVM function, directly in SSA form.

The code is structured, so phis are easy to place: where branches meet and at the head of a loop,
for the registers that the bodies change. No variable is ever in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import assert_type

from hopsack.codegen.emit import cooperation, memory, ranks, tensor_cores
from hopsack.codegen.emit.elements import (
    from_registers,
    from_scalar,
    is_packed,
    llvm_type,
    register_count,
    to_registers,
)
from hopsack.codegen.emit.expressions import Evaluator
from hopsack.codegen.emit.synchronization import Synchronization, synchronize
from hopsack.codegen.emit.writer import Operand, Writer
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import WARP_INDEX, Register


def write_kernel(kernel: st.Kernel, *, lines: bool) -> tuple[str, frozenset[str]]:
    """The kernel as LLVM IR, and the functions of libdevice that it calls."""
    w, launch = Writer(), kernel.launch
    if lines:
        w.enable_lines(launch.name)
    e = Evaluator(w, kernel)
    _write_body(e, kernel.body)
    bounds = f'"nvvm.maxntid"="{launch.block}"'
    # Told that one block is enough, ptxas spends registers freely: right for tensor cores, but a kernel
    # that waits on memory then takes half as many again, and fewer of its blocks fit.
    if kernel.min_blocks > 1 or any(
        isinstance(s, st.Wgmma | st.SetMaxRegisters) for s in st.walk(kernel.body)
    ):
        bounds += f' "nvvm.minctasm"="{kernel.min_blocks}"'
    return w.finish(launch.name, e.parameters(), f'{bounds} "no-jump-tables"="true"'), frozenset(w.libdevice)


def _write_body(e: Evaluator, body: st.Body) -> None:
    for are_roles, statements in groupby(body, lambda statement: isinstance(statement, st.Role)):
        if are_roles:
            _write_roles(e, [role for role in statements if isinstance(role, st.Role)])
        else:
            for statement in statements:
                e.writer.locate(statement.location)
                _write_statement(e, statement)


def _write_statement(e: Evaluator, s: st.Statement) -> None:
    match s:
        case st.Let():
            e.registers[s.result] = e.elements(s.value)
        case st.Declare(register) if register in e.accumulators:
            tensor_cores.declare(e, register)
        case st.Declare(register):
            undefined = Operand("i32" if is_packed(register.dtype) else llvm_type(register.dtype), "undef")
            e.registers[register] = from_registers(
                [undefined] * register.width, register.dtype, register.width
            )
        case st.Assign():
            elements, new = list(e.registers[s.register]), e.elements(s.value)
            for i, place in enumerate(range(len(elements)) if s.elements is None else s.elements):
                element = new[i % len(new)]
                is_accumulator = s.register in e.accumulators
                elements[place] = (
                    tensor_cores.overwrite(e, elements[place], element) if is_accumulator else element
                )
            e.registers[s.register] = elements
        case st.If():
            arms = partial(_write_body, e, s.body), partial(_write_body, e, s.otherwise)
            _write_branch(e, e.scalar(s.condition), _changed(e, (s,)), *arms)
        case st.For():
            _write_loop(e, s)
        case st.Load() if s.multimem:
            ranks.load_reduce(e, s)
        case st.Load():
            memory.load(e, s)
        case st.Store():
            memory.store(e, s)
        case st.Atomic():
            cooperation.atomic(e, s)
        case st.Ballot():
            cooperation.ballot(e, s)
        case st.GridBarrier():
            cooperation.grid_barrier(e)
        case st.Abort():
            cooperation.abort(e)
        case st.TimedWait():
            cooperation.timed_wait(e, s)
        case st.RankSignal() | st.RankWait():
            ranks.flag(e, s)
        case st.InlinePtx():
            cooperation.inline_ptx(e, s)
        case st.Shuffle():
            memory.shuffle(e, s)
        case st.Stmatrix():
            memory.stmatrix(e, s)
        case st.Ldmatrix():
            memory.ldmatrix(e, s)
        case st.CpAsync():
            memory.cp_async(e, s)
        case st.TmaLoad():
            memory.tma_load(e, s)
        case st.TmaStore():
            memory.tma_store(e, s)
        case st.Wgmma():
            tensor_cores.wgmma(e, s)
        case st.WgmmaFence():
            tensor_cores.fence(e, s)
        case st.WgmmaWait():
            tensor_cores.wait(e, s)
        case st.Role():
            raise TypeError("Roles are written together, by `_write_roles`.")
        case _:  # mypy checks that only statements of `Synchronization` are left.
            synchronize(e, s)


def _write_roles(e: Evaluator, roles: Sequence[st.Role]) -> None:
    """Writes the roles as one chain of if and else.

    If a path led through two roles, each would limit the other's registers.
    """
    if not roles:
        return
    role = roles[0]
    e.writer.locate(role.location)
    warps = role.warps
    position = e.writer.binary("sub", e.scalar(WARP_INDEX), warps.start)
    condition = e.writer.compare("ult", position, len(warps))
    arms = partial(_write_body, e, role.body), partial(_write_roles, e, roles[1:])
    _write_branch(e, condition, _changed(e, tuple(roles)), *arms)


def _write_branch(
    e: Evaluator, condition: Operand, changed: list[Register], *arms: Callable[[], None]
) -> None:
    w, outside = e.writer, e.registers
    labels, end = (w.label("then"), w.label("else")), w.label("end")
    w.line(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
    incoming: dict[str, list[Operand]] = {}
    for label, write_arm in zip(labels, arms, strict=True):
        w.start(label)
        e.registers = dict(outside)
        with w.scope():
            write_arm()
            incoming[w.block] = state = _read(e, changed)
        w.line(f"br label %{end}")
    e.registers = outside
    w.start(end)
    phis = [w.fresh(operand.type) for operand in state]
    w.set_phis(w.reserve_phis(), phis, incoming)
    _write(e, changed, phis)


def _write_loop(e: Evaluator, loop: st.For) -> None:
    """Writes a loop that tests at its end, inside a guard, so that an iteration takes only one branch."""
    w, changed, dtype = e.writer, _changed(e, loop.body), loop.counter.dtype
    start, stop, step = map(e.scalar, (loop.start, loop.stop, loop.step))
    less = "slt" if dtype.kind == "int" else "ult"

    def write_iterations() -> None:
        incoming = {w.block: [start, *_read(e, changed)]}
        counter, *state = phis = [w.fresh(operand.type) for operand in incoming[w.block]]
        head, end = w.label("loop"), w.label("after")
        w.line(f"br label %{head}")
        w.start(head)
        place = w.reserve_phis()
        e.registers[loop.counter] = [from_scalar(w, counter, dtype)]
        _write(e, changed, state)
        _write_body(e, loop.body)
        w.locate(loop.location)
        following = w.binary("add", counter, step)
        if step.literal == 1:
            again = w.compare(less, following, stop)
        else:  # `following` may have wrapped
            again = w.compare("ugt", w.binary("sub", stop, counter), step)
        if loop.until is not None:
            again = w.binary("and", again, e.scalar(~loop.until))
        incoming[w.block] = [following, *_read(e, changed)]
        hints = ""
        if not loop.may_unroll:
            rolled = w.metadata('!{!"llvm.loop.unroll.disable"}')
            hints = ", !llvm.loop " + w.metadata(f"distinct !{{!self, {rolled}}}")
        w.line(f"br {again}, label %{head}, label %{end}{hints}")
        w.set_phis(place, phis, incoming)
        w.start(end)

    _write_branch(e, w.compare(less, start, stop), changed, write_iterations, lambda: None)


def _changed(e: Evaluator, body: st.Body) -> list[Register]:
    """The registers now in scope that `body` gives new values."""
    found: list[Register] = []
    for statement in st.walk(body):
        match statement:
            case st.Assign():
                found.append(statement.register)
            case st.Wgmma():
                found.append(statement.accumulator)
            case st.WgmmaFence() | st.WgmmaWait():
                found += statement.registers
            case st.Let() | st.Declare() | st.Load() | st.Atomic() | st.Ballot() | st.Shuffle():
                pass  # These define registers of their own, and change none.
            case st.Ldmatrix() | st.InlinePtx() | st.TimedWait() | st.RankSignal() | st.RankWait():
                pass  # So do these.
            case st.Store() | st.Stmatrix() | st.CpAsync() | st.TmaLoad() | st.TmaStore():
                pass
            case st.If() | st.For() | st.Role() | st.GridBarrier() | st.Abort():
                pass
            case _:
                assert_type(statement, Synchronization)
    return [register for register in dict.fromkeys(found) if register in e.registers]


def _read(e: Evaluator, registers: list[Register]) -> list[Operand]:
    return [word for each in registers for word in to_registers(e.writer, e.registers[each], each.dtype)]


def _write(e: Evaluator, registers: list[Register], operands: list[Operand]) -> None:
    """Gives `registers` these operands as their new values, in the order that `_read` lists them."""
    start = 0
    for register in registers:
        e.registers[register] = from_registers(operands[start:], register.dtype, register.width)
        start += register_count(register.dtype, register.width)
