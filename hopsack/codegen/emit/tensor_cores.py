"""`wgmma`, with its fence and wait.

LLVM takes a wgmma to be over when its statement is. So the registers that a fence or a wait names
pass through it as tied operands, which keeps their other uses on the right side of it.
"""

from __future__ import annotations

from hopsack.codegen.emit.elements import (
    PTX_NAMES,
    Element,
    from_registers,
    llvm_type,
    to_registers,
    to_words,
)
from hopsack.codegen.emit.expressions import Evaluator
from hopsack.codegen.emit.writer import Operand, placeholders
from hopsack.ir.dtypes import float32, int8, uint8, uint64
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import Register
from hopsack.ir.target import WGMMA_K_BYTES, WGMMA_M

_OPERAND_NAMES = {**PTX_NAMES, float32: "tf32", int8: "s8", uint8: "u8"}


def wgmma(e: Evaluator, s: st.Wgmma) -> None:
    w, count = e.writer, s.n // 2
    from_shared = s.a.dtype is uint64
    a = [e.scalar(s.a)] if from_shared else to_words(w, e.elements(s.a), s.a.dtype)
    options = [1, 1] if s.a_dtype.is_float else []  # neither operand is negated
    if s.a_dtype.itemsize == 2:
        options += [s.transpose_a, s.transpose_b] if from_shared else [s.transpose_b]
    operands = [
        placeholders(0, count),
        f"${count + 2}" if from_shared else placeholders(count + 2, len(a)),
        f"${count}",
        f"${count + 1}",
        *(str(int(option)) for option in options),
    ]
    shape = f"m{WGMMA_M}n{s.n}k{WGMMA_K_BYTES // s.a_dtype.itemsize}"
    types = (
        f"{'f32' if s.a_dtype.is_float else 's32'}.{_OPERAND_NAMES[s.a_dtype]}.{_OPERAND_NAMES[s.b_dtype]}"
    )
    text = f"wgmma.mma_async.sync.aligned.{shape}.{types} {', '.join(operands)};"
    elements, span = list(e.registers[s.accumulator]), slice(s.first, s.first + count)
    before = to_registers(w, elements[span], s.accumulator.dtype)
    elements[span] = w.ptx(text, e.scalar(s.b), e.scalar(s.accumulate), *a, tied=before)
    e.registers[s.accumulator] = elements


def fence(e: Evaluator, s: st.WgmmaFence) -> None:
    _pass_through(e, "wgmma.fence.sync.aligned;", s.registers)


def wait(e: Evaluator, s: st.WgmmaWait) -> None:
    _pass_through(e, f"wgmma.wait_group.sync.aligned {s.pending};", s.registers)


def declare(e: Evaluator, accumulator: Register) -> None:
    """Starts an accumulator's life here, at no cost.

    ptxas counts a wgmma as reading its accumulator even when it only overwrites it. With no definition
    in sight it would keep the registers all round an outer loop, and so deny them to the epilogue.
    """
    text, type = "{ .reg .b32 undefined; mov.b32 $0, undefined; }", llvm_type(accumulator.dtype)
    e.registers[accumulator] = [e.writer.ptx(text, results=[type])[0] for _ in range(accumulator.width)]


def overwrite(e: Evaluator, old: Element, new: Element) -> Element:
    """Assigns an element of an accumulator in its own register.

    Left to itself, LLVM sets up the new values before a branch that assigns them, which takes twice
    the registers.
    """
    assert isinstance(old, Operand) and isinstance(new, Operand)
    return e.writer.ptx("mov.b32 $0, $1;", new, tied=[old])[0]


def _pass_through(e: Evaluator, text: str, registers: tuple[Register, ...]) -> None:
    before = {each: to_registers(e.writer, e.registers[each], each.dtype) for each in registers}
    after = iter(e.writer.ptx(text, tied=[operand for group in before.values() for operand in group]))
    for register, group in before.items():
        e.registers[register] = from_registers([next(after) for _ in group], register.dtype, register.width)
