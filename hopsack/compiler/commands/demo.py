"""The whole compiler on one fused matmul: schedule it, say why, run it, check it, and on a GPU time it."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.random import default_rng  # loading it can swallow a Ctrl-C, so that is done before any output

from hopsack.codegen.lower import needs_wide
from hopsack.compiler.compiled import Compiled
from hopsack.compiler.definition import Definition
from hopsack.compiler.memory_cache import compiled
from hopsack.compiler.program import Device, compile
from hopsack.ir.dtypes import bfloat16
from hopsack.ir.errors import Error, LaunchError
from hopsack.ir.graph.fusion import Fusion
from hopsack.ir.graph.ops import gelu
from hopsack.ir.specs import Spec
from hopsack.ir.target import Target
from hopsack.runtime import gpu
from hopsack.runtime.dispatch import check_simulator_time
from hopsack.scheduler.automatic import auto_schedule
from hopsack.scheduler.primitives.schedule import Schedule

if TYPE_CHECKING:
    from hopsack.runtime.gpu.device import Device as Gpu

GPU_SIZE = (4096, 4096, 4096)
SIMULATOR_SIZE = (256, 384, 256)
MAX_ERROR = 3e-3
"""Rounding the exact result to bfloat16 alone costs about 1.7e-3."""
_WIDTH = 100


def demo(device: Device, size: Sequence[int] | None) -> None:
    """Prints as it goes, and raises `Error` if the result is wrong."""
    hopper = None if device == "sim" else gpu.hopper() if device else gpu.find_hopper()
    m, n, k = size or (GPU_SIZE if hopper else SIMULATOR_SIZE)
    where = f"on the {hopper.target.name}" if hopper else "in the simulator"
    why = "" if hopper or device else ", since there is no Hopper GPU"
    print(f"gelu(x @ w.T + b) in bfloat16 with M={m}, N={n}, K={k}, {where}{why}")

    specs = [Spec(shape, bfloat16) for shape in ((m, k), (n, k), (n,))]
    schedule = Schedule(_fusion(), *specs, target=hopper.target if hopper else Target())
    auto_schedule(schedule)
    program = compile(schedule, device=device)
    _print_list("Choices", schedule.notes)
    _print_list("Kernels", [str(kernel) for kernel in program.lower(*specs).kernels])

    if not (hopper or device):  # the call would refuse too, but only once its inputs had been made
        check_simulator_time(*_kernels(schedule, specs))
    try:
        inputs = _inputs(m, n, k)
        error = _relative_error(program(*inputs), *inputs)
    except MemoryError:
        raise LaunchError("The host is out of memory for these arrays; expected a smaller size.") from None
    print(f"\nRelative error against float64: {error:.2e}")
    if not error < MAX_ERROR:
        raise Error(f"The result is wrong: its relative error is {error:.2e}; expected under {MAX_ERROR}.")
    if hopper:
        microseconds = _microseconds(hopper, schedule, specs, Spec((m, n), bfloat16))
        print(
            f"Kernel time: {microseconds:.1f} us, which is {2 * m * n * k / microseconds / 1e6:.1f} TFLOP/s"
        )


def _fusion() -> Fusion:
    f = Fusion()
    x = f.input("x", ("M", "K"), bfloat16)
    w = f.input("w", ("N", "K"), bfloat16)
    b = f.input("b", ("N",), bfloat16)
    f.output(gelu((x @ w.T).named("product") + b, approximate="tanh").named("y"))
    return f


def _inputs(m: int, n: int, k: int) -> list[Any]:
    """The weights are scaled so that the product stays where GELU bends."""
    random = default_rng(0)
    try:
        x, w, b = (random.standard_normal(shape, np.float32) for shape in ((m, k), (n, k), (n,)))
    except ValueError as error:  # how NumPy refuses more bytes than an address can count
        raise MemoryError from error
    return [array.astype(bfloat16.numpy) for array in (x, w * k**-0.5, b)]


def _relative_error(found: Any, x: Any, w: Any, b: Any) -> float:
    z = x.astype(np.float64) @ w.astype(np.float64).T + b.astype(np.float64)
    exact = z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * z * (1 + 0.044715 * z * z)))
    return float(np.linalg.norm(found.astype(np.float64) - exact) / np.linalg.norm(exact))


def _microseconds(hopper: Gpu, schedule: Schedule, inputs: Sequence[Spec], output: Spec) -> float:
    from hopsack.runtime.gpu.launcher import Launcher
    from hopsack.runtime.gpu.stopwatch import microseconds

    return microseconds([Launcher(hopper, *_kernels(schedule, inputs))], [*inputs, output])[0]


def _kernels(schedule: Schedule, inputs: Sequence[Spec]) -> tuple[Compiled, dict[str, int]]:
    """The compiled kernels of a schedule, and the values of their launch symbols for these inputs."""
    definition = Definition.of(schedule.graph)
    values = definition.bind(inputs, None)
    return compiled(definition.key, schedule, needs_wide(schedule, values)), values


def _print_list(title: str, items: Sequence[str]) -> None:
    print(f"\n{title}")
    for item in items:
        print(textwrap.fill(item, _WIDTH, initial_indent="- ", subsequent_indent="  "), flush=True)
