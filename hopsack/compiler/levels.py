"""Every level of a compile as text, for `HOPSACK_DUMP` and for a plan's report.

fusion, schedule  ->  tile IR after each pass, kernel IR  ->  LLVM IR, PTX, ptxas's summary
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hopsack.codegen.assemble import Binary
from hopsack.codegen.lower import lower
from hopsack.compiler.compiled import Kernels
from hopsack.ir.arrays.binding import bind
from hopsack.ir.errors import Error
from hopsack.ir.graph.printer import replay
from hopsack.ir.index import index
from hopsack.ir.kernel import printer
from hopsack.ir.launch import Array, address_symbol, stride_symbol
from hopsack.ir.target import Target
from hopsack.scheduler.primitives.queries import is_input
from hopsack.scheduler.primitives.schedule import Schedule
from hopsack.scheduler.primitives.stage import Stage


@dataclass(frozen=True)
class Level:
    name: str
    text: str
    suffix: str = "txt"
    kernel: str = ""
    is_absent: bool = False
    """Whether `text` only says why the level could not be made."""
    binary: Binary | None = None
    """The assembled kernel, if this level is ptxas's summary of it."""


def source_levels(schedule: Schedule) -> list[Level]:
    """Python that builds the fusion, and Python that then schedules it."""
    return [Level("fusion", replay(schedule.graph), "py"), Level("schedule", schedule_source(schedule), "py")]


def lowering_levels(schedule: Schedule, wide: bool, note: Callable[[int, Level], object]) -> None:
    """Lowers afresh, and gives `note` a kernel's number and each level as it is made, up to any refusal."""

    def after(number: int, kernel: str, name: str, text: str) -> None:
        note(number, Level(name, text, kernel=kernel))

    lower(schedule, wide=wide, dump=after)


def machine_levels(kernels: Kernels, number: int, first: str | None) -> Iterator[Level]:
    """One kernel from kernel IR down. `first` names its kernel IR, unless lowering has shown that already."""
    kernel = kernels.module().kernels[number]
    name = kernel.launch.name
    if first:
        yield Level(first, printer.show(kernel), kernel=name)
    yield Level("llvm", kernels.llvm(number), "ll", name)
    left = ["ptx", "ptxas"]
    try:
        yield Level("ptx", kernels.ptx(number), "ptx", name)
        left.remove("ptx")
        binary = kernels.binary(number)
        yield Level("ptxas", _summary(binary), kernel=name, binary=binary)
    except Error as error:  # the simulator needs none of NVIDIA's tools, so to lack them is no fault
        yield from (Level(level, error.message, kernel=name, is_absent=True) for level in left)


def schedule_source(schedule: Schedule) -> str:
    """Python that makes a schedule `s` of the fusion `f`, with examples like this one's, and replays it."""
    values = schedule.facts.values

    def example(stage: Stage, if_plain: str | None = None) -> str:
        shape = tuple(size.evaluate(values) for size in stage.shape)
        plain = bind([(Array(stage.name, stage.dtype, tuple(map(index, shape))), None)])
        if plain.items() <= values.items():
            return if_plain or f"hs.Spec({shape}, hs.{stage.dtype})"
        strides = tuple(values[stride_symbol(stage.name, axis).name] for axis in range(len(shape)))
        offset = values[address_symbol(stage.name).name] // stage.dtype.itemsize
        return f"hs.Spec({shape}, hs.{stage.dtype}, strides={strides}, offset={offset})"

    arguments = ["f"]
    if values:
        arguments += [example(stage) if is_input(stage) else "None" for stage in schedule.inputs]
        out = [example(stage, "None") for stage in schedule.outputs]
        if set(out) != {"None"}:
            arguments.append(f"out=[{', '.join(out)}]")
    if schedule.target != Target():
        arguments.append(f"target=hs.{schedule.target}")
    return f"s = hs.Schedule({', '.join(arguments)})\n{schedule.replay()}"


def _summary(binary: Binary) -> str:
    counts = {
        "registers": binary.registers,
        "spill bytes": binary.spill_bytes,
        "cubin bytes": len(binary.cubin),
    }
    return "\n".join([*(f"{what}: {count}" for what, count in counts.items()), *binary.messages])
