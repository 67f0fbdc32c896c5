"""Writes one function of LLVM IR as text, which is several times faster than through `llvmlite.ir`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from hopsack.ir.errors import Location

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "ptr": "l", "float": "f", "double": "d"}


class Operand(NamedTuple):
    """An SSA value or a literal. Formats as `i32 %v7`."""

    type: str
    text: str

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def literal(self) -> int | None:
        """The value, read as signed, if this is an integer literal."""
        return int(self.text) if self.type[0] == "i" and self.text.lstrip("-").isdigit() else None

    @property
    def bits(self) -> int:
        """The width of an integer type."""
        return int(self.type[1:])


def integer(number: int, type: str = "i32") -> Operand:
    """A literal, wrapped into the type."""
    half = 1 << (int(type[1:]) - 1)
    return Operand(type, str((number + half) % (2 * half) - half))


class Writer:
    """Appends instructions to the current block. A pure one that is already in scope is reused."""

    def __init__(self) -> None:
        self.block = "start"
        self.sums: dict[Operand, tuple[Operand, int]] = {}
        """The integers that are known to be another plus a constant."""
        self.libdevice: set[str] = set()
        self._lines = ["start:"]
        self._entry = ["entry:"]
        self._globals: dict[str, None] = {}
        self._metadata: dict[str, str] = {}
        self._known: dict[str, Operand] = {}
        self._known_at_entry: dict[str, Operand] = {}
        self._numbers = count()
        self._subprogram = ""
        self._debug_suffix = ""

    # Instructions

    def fresh(self, type: str) -> Operand:
        return Operand(type, f"%v{next(self._numbers)}")

    def line(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}{self._debug_suffix}")

    def define(self, type: str, instruction: str) -> Operand:
        result = self.fresh(type)
        self.line(f"{result.text} = {instruction}")
        return result

    def pure(self, type: str, instruction: str) -> Operand:
        if instruction not in self._known:
            self._known[instruction] = self.define(type, instruction)
        return self._known[instruction]

    def at_entry(self, type: str, instruction: str) -> Operand:
        """An instruction that runs once, at the start, where all threads are still together."""
        if instruction not in self._known_at_entry:
            result = self._known_at_entry[instruction] = self.fresh(type)
            self._entry.append(f"  {result.text} = {instruction}")
        return self._known_at_entry[instruction]

    def binary(self, opcode: str, a: Operand, b: Operand | int) -> Operand:
        return self.pure(a.type, f"{opcode} {a}, {_like(a, b).text}")

    def compare(self, predicate: str, a: Operand, b: Operand | int) -> Operand:
        opcode = "icmp" if a.type[0] == "i" else "fcmp"
        return self.pure("i1", f"{opcode} {predicate} {a}, {_like(a, b).text}")

    def select(self, condition: Operand, a: Operand, b: Operand | int) -> Operand:
        return self.pure(a.type, f"select {condition}, {a}, {_like(a, b)}")

    def convert(self, opcode: str, a: Operand, type: str) -> Operand:
        return a if a.type == type else self.pure(type, f"{opcode} {a} to {type}")

    def resize(self, a: Operand, type: str, *, signed: bool) -> Operand:
        widen = "sext" if signed else "zext"
        return self.convert("trunc" if int(type[1:]) < a.bits else widen, a, type)

    def call(self, type: str, function: str, *args: Operand) -> Operand:
        """Calls a pure function, declaring it if need be."""
        self.add_global(f"declare {type} @{function}({', '.join(arg.type for arg in args)})")
        return self.pure(type, f"call {type} @{function}({_listed(args)})")

    def intrinsic(self, name: str, *args: Operand) -> Operand:
        """Calls an LLVM intrinsic whose result has the type of its first argument."""
        return self.call(args[0].type, f"llvm.{name}.{mangled(args[0].type)}", *args)

    def pure_ptx(self, type: str, template: str, *args: Operand) -> Operand:
        """Inline PTX that only computes `$0` from `$1` onwards."""
        constraints = ",".join(["=" + _CONSTRAINTS[type], *(_CONSTRAINTS[arg.type] for arg in args)])
        return self.pure(type, f'call {type} asm "{template}", "{constraints}"({_listed(args)}) #1')

    def ptx(
        self, template: str, *args: Operand, results: Sequence[str] = (), tied: Sequence[Operand] = ()
    ) -> list[Operand]:
        """Inline PTX that stays in program order.

        It gives new values of the types `results`, or else updates those in `tied`. They are
        numbered from `$0`, and `args` after them.
        """
        types = list(results) or [operand.type for operand in tied]
        constraints = ["=" + _CONSTRAINTS[type] for type in types]
        constraints += [*(_CONSTRAINTS[arg.type] for arg in args), *map(str, range(len(tied))), "~{memory}"]
        type = "void" if not types else types[0] if len(types) == 1 else f"{{{', '.join(types)}}}"
        operands = _listed([*args, *tied])
        call = f'call {type} asm sideeffect "{template}", "{",".join(constraints)}"({operands}) #2'
        if not types:
            self.line(call)
            return []
        result = self.define(type, call)
        if len(types) == 1:
            return [result]
        return [self.define(each, f"extractvalue {result}, {i}") for i, each in enumerate(types)]

    def masked_ptx(
        self, template: str, *args: Operand, mask: Operand | None, results: Sequence[str]
    ) -> list[Operand]:
        """One instruction, whose results are zero where `mask` is false."""
        if mask is None:
            return self.ptx(template, *args, results=results)
        zeros = [Operand(type, "0" if type[0] == "i" else "zeroinitializer") for type in results]
        return self.ptx(f"@${len(results) + len(args)} {template}", *args, mask, tied=zeros)

    # Control flow

    def label(self, hint: str) -> str:
        return f"{hint}{next(self._numbers)}"

    def start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.block = label

    def reserve_phis(self) -> int:
        """A place for `set_phis`, since a loop's phis name values that are not yet written."""
        self._lines.append("")
        return len(self._lines) - 1

    def set_phis(self, place: int, phis: Sequence[Operand], incoming: dict[str, list[Operand]]) -> None:
        edges = [[f"[{value.text}, %{block}]" for value in values] for block, values in incoming.items()]
        self._lines[place] = "\n".join(
            f"  {phi.text} = phi {phi.type} {', '.join(sources)}"
            for phi, *sources in zip(phis, *edges, strict=True)
        )

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forgets, at its end, the instructions of blocks that do not dominate what follows."""
        known = len(self._known)
        yield
        while len(self._known) > known:
            self._known.popitem()

    # The module

    def add_global(self, text: str) -> None:
        self._globals[text] = None

    def metadata(self, text: str) -> str:
        """The name of a metadata node, in whose text `!self` stands for that name."""
        return self._metadata.setdefault(text, f"!{len(self._metadata)}")

    def enable_lines(self, name: str) -> None:
        file = self.metadata(f'!DIFile(filename: "{escaped(name)}", directory: "")')
        unit = self.metadata(
            f"distinct !DICompileUnit(language: DW_LANG_Python, file: {file}, isOptimized: true, "
            "emissionKind: DebugDirectivesOnly)"
        )
        self._subprogram = self.metadata(
            f'distinct !DISubprogram(name: "{escaped(name)}", file: {file}, '
            f"type: !DISubroutineType(types: !{{}}), spFlags: DISPFlagDefinition, unit: {unit})"
        )
        version = self.metadata('!{i32 2, !"Debug Info Version", i32 3}')
        self.add_global(f"!llvm.dbg.cu = !{{{unit}}}\n!llvm.module.flags = !{{{version}}}")

    def locate(self, location: Location | None) -> None:
        """Sets the source line of what is written next, if lines are enabled."""
        if self._subprogram:
            scope, line = self._subprogram, 0
            if location is not None:
                file = self.metadata(f'!DIFile(filename: "{escaped(location.file)}", directory: "")')
                scope = self.metadata(f"!DILexicalBlockFile(scope: {scope}, file: {file}, discriminator: 0)")
                line = location.line
            self._debug_suffix = ", !dbg " + self.metadata(f"!DILocation(line: {line}, scope: {scope})")

    def finish(self, name: str, parameters: Sequence[str], attributes: str) -> str:
        debug = f" !dbg {self._subprogram}" if self._subprogram else ""
        return "\n".join(
            [
                f'define ptx_kernel void @"{escaped(name)}"({", ".join(parameters)}) #0{debug} {{',
                *self._entry,
                "  br label %start",
                *self._lines,
                "  ret void\n}",
                *self._globals,
                f"attributes #0 = {{ convergent nounwind {attributes} }}",
                "attributes #1 = { nounwind willreturn memory(none) }",
                "attributes #2 = { convergent nounwind }",
                *(f"{node} = {text.replace('!self', node)}" for text, node in self._metadata.items()),
            ]
        )


def mangled(type: str) -> str:
    """A type as the names of intrinsics spell it."""
    return {"float": "f32", "double": "f64"}.get(type, type)


def placeholders(start: int, length: int) -> str:
    """A vector operand of inline PTX: `{$2, $3}`."""
    return "{" + ", ".join(f"${start + i}" for i in range(length)) + "}"


def _like(model: Operand, operand: Operand | int) -> Operand:
    return integer(operand, model.type) if isinstance(operand, int) else operand


def _listed(operands: Sequence[Operand]) -> str:
    return ", ".join(map(str, operands))


def escaped(text: str) -> str:
    raw = text.encode(errors="replace")
    return "".join(chr(byte) if 32 <= byte < 127 and byte not in b'"\\!' else f"\\{byte:02X}" for byte in raw)
