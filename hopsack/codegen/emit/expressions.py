"""Evaluates the values of kernel IR, element by element."""

from __future__ import annotations

from hopsack.codegen.emit import casts, floats, integers
from hopsack.codegen.emit.approximations import APPROXIMATIONS
from hopsack.codegen.emit.elements import (
    PTX_NAMES,
    WORD_BYTES,
    Element,
    Part,
    from_registers,
    from_scalar,
    is_packed,
    llvm_type,
    to_registers,
    to_scalar,
)
from hopsack.codegen.emit.literals import literal
from hopsack.codegen.emit.writer import Operand, Writer, integer
from hopsack.ir.dtypes import bool_, float32
from hopsack.ir.kernel import values as v
from hopsack.ir.kernel.statements import Kernel, Wgmma, walk
from hopsack.ir.kernel.traversal import in_order, operands
from hopsack.ir.launch import Argument, Pointer, TensorMap
from hopsack.ir.target import MAX_BLOCKS, MAX_CLUSTER, WARP

_SHARED = '@"hopsack$shared"'
_TENSOR_MAP = 'byval([128 x i8]) align 64 "nvvm.grid_constant"'


class Evaluator:
    """Knows the kernel's arguments, and what each register in scope holds at this point."""

    def __init__(self, writer: Writer, kernel: Kernel) -> None:
        self.writer, self.launch, self.ranks = writer, kernel.launch, kernel.ranks
        self.accumulators = {each.accumulator for each in walk(kernel.body) if isinstance(each, Wgmma)}
        self.registers: dict[v.Register, list[Element]] = {}
        self.arguments = {
            argument: writer.fresh(_argument_type(argument)) for argument in self.launch.arguments
        }

    def parameters(self) -> list[str]:
        return [
            f"ptr {_TENSOR_MAP} {operand.text}" if isinstance(argument, TensorMap) else str(operand)
            for argument, operand in self.arguments.items()
        ]

    def shared_origin(self) -> Operand:
        self.writer.add_global(f"{_SHARED} = external addrspace(3) global [0 x i8], align 1024")
        return self.writer.at_entry("i32", f"ptrtoint ptr addrspace(3) {_SHARED} to i32")

    def elements(self, value: v.Value) -> list[Element]:
        done: dict[v.Value, list[Element]] = {}
        for node in in_order([value]):
            done[node] = self._evaluate(node, [done[operand] for operand in operands(node)])
        return done[value]

    def scalars(self, value: v.Value, count: int = 1) -> list[Operand]:
        """The elements of `value`, each as an operand by itself. A lone one is repeated `count` times."""
        scalars = [to_scalar(self.writer, element, value.dtype) for element in self.elements(value)]
        return scalars * count if value.width == 1 else scalars

    def scalar(self, value: v.Value) -> Operand:
        return self.scalars(value)[0]

    def _evaluate(self, value: v.Value, args: list[list[Element]]) -> list[Element]:
        w = self.writer
        match value:
            case v.Register():
                return self.registers[value]
            case v.Constant():
                return [from_scalar(w, literal(number, value.dtype), value.dtype) for number in value.numbers]
            case v.Special():
                return [self._special(value.name)]
            case v.Parameter():
                operand = self.arguments[value.argument]
                is_flag = value.dtype is bool_
                return [w.compare("ne", operand, 0) if is_flag else from_scalar(w, operand, value.dtype)]
            case v.SharedAddress():
                return [integers.add(w, self.shared_origin(), integer(value.buffer.start))]
            case v.Pick():
                return [args[0][i] for i in value.elements]
            case v.Join():
                return [element for part in args for element in part]
            case v.Call():
                width = max(map(len, args))
                result = _call(w, value, [arg * width if len(arg) == 1 else arg for arg in args])
                return result * (value.width // len(result))
            case _:
                raise TypeError(f"{type(value).__name__} is not a value of kernel IR.")

    def _special(self, name: str) -> Operand:
        w = self.writer
        if name == "lane":
            return w.binary("and", self._special("thread"), WARP - 1)
        if name == "warp":
            # ptxas keeps what derives from a broadcast in uniform registers, and branches on it cheaply.
            warp = w.at_entry("i32", f"lshr {self._special('thread')}, {WARP.bit_length() - 1}")
            shuffle = f'"shfl.sync.idx.b32 $0, $1, 0, {WARP - 1}, -1;", "=r,r"'
            return w.at_entry("i32", f"call i32 asm sideeffect {shuffle}({warp}) convergent")
        register, stop = {
            "thread": ("tid.x", self.launch.block),
            "block": ("ctaid.x", MAX_BLOCKS),
            "blocks": ("nctaid.x", -MAX_BLOCKS - 1),  # one past the largest, as an int32
            "cluster_rank": ("cluster.ctarank", MAX_CLUSTER),
        }[name]
        function = f"i32 @llvm.nvvm.read.ptx.sreg.{register}()"
        w.add_global(f"declare {function}")
        return w.at_entry("i32", f"call range(i32 0, {stop}) {function}")


def _argument_type(argument: Argument) -> str:
    if isinstance(argument, TensorMap):
        return "ptr"
    if isinstance(argument, Pointer):
        return "i64"
    return "i8" if argument.dtype is bool_ else llvm_type(argument.dtype)


def _call(w: Writer, call: v.Call, args: list[list[Element]]) -> list[Element]:
    function, dtype = call.function, call.args[-1].dtype
    if function in ("cast", "bitcast"):
        return (casts.cast if function == "cast" else casts.bitcast)(w, args[0], dtype, call.dtype)
    if is_packed(dtype) and function == "where":
        # Neighbours with the same condition share one select, and so stay packed.
        chosen, other = (to_registers(w, arg, dtype) for arg in args[1:])
        places = (divmod(i, WORD_BYTES // dtype.itemsize) for i in range(len(args[0])))
        return [
            Part(w.select(condition, chosen[word], other[word]), position)
            for condition, (word, position) in zip(to_registers(w, args[0], bool_), places, strict=True)
        ]
    if is_packed(dtype) and function in integers.BITWISE:
        pairs = zip(*(to_registers(w, arg, dtype) for arg in args), strict=True)
        return from_registers(
            [w.binary(integers.BITWISE[function], a, b) for a, b in pairs], dtype, len(args[0])
        )
    if dtype.is_narrow:
        text = f"{function[:3]}.rn.{PTX_NAMES[dtype]}x2 $0, $1, $2;"
        pairs = zip(*(to_registers(w, arg, dtype) for arg in args), strict=True)
        return from_registers([w.pure_ptx("i32", text, a, b) for a, b in pairs], dtype, len(args[0]))
    rows = ([to_scalar(w, element, dtype) for element in row] for row in zip(*args, strict=True))
    return [from_scalar(w, _apply(w, call, row), call.dtype) for row in rows]


def _apply(w: Writer, call: v.Call, args: list[Operand]) -> Operand:
    dtype = call.args[-1].dtype
    if call.function == "where":
        return w.select(*args)
    if call.function == "byte_permute":
        return w.pure_ptx("i32", "prmt.b32 $0, $1, $2, $3;", *args)
    if call.function == "and_xor":
        return casts.and_xor(w, *args)
    if call.fast and dtype is float32 and call.function in APPROXIMATIONS:
        return APPROXIMATIONS[call.function](w, *args)
    if dtype.is_float:
        return floats.apply(w, call.function, args)
    return integers.apply(w, call.function, args, signed=dtype.kind == "int")
