"""Hopsack: a schedule-based tensor compiler for NVIDIA Hopper.

Everything public is here. The scheduler, the compiler and the runtime load when first used.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from hopsack._version import VERSION as _VERSION
from hopsack.compiler import hooks as _hooks
from hopsack.ir.dtypes import (
    DType,
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from hopsack.ir.dtypes import bool_ as bool
from hopsack.ir.errors import DefinitionError, Error, LaunchError, ScheduleError, SimulationError
from hopsack.ir.graph import ops as _ops
from hopsack.ir.graph.fusion import Fusion
from hopsack.ir.graph.ops import *  # noqa: F403
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.specs import Dim, Spec
from hopsack.ir.target import Target

__version__ = _VERSION

_LAZY = {
    "Axis": "hopsack.scheduler.primitives.axes",
    "Kernel": "hopsack.compiler.language.program",
    "MatmulParams": "hopsack.scheduler.families.matmul",
    "ParallelArray": "hopsack.runtime.parallel",
    "Plan": "hopsack.compiler.plan",
    "Program": "hopsack.compiler.program",
    "Ring": "hopsack.scheduler.primitives.trace",
    "Schedule": "hopsack.scheduler.primitives.schedule",
    "Stage": "hopsack.scheduler.primitives.stage",
    "auto_schedule": "hopsack.scheduler.automatic",
    "compile": "hopsack.compiler.program",
    "jit": "hopsack.compiler.traced",
    "kernel": "hopsack.compiler.language.program",
    "load": "hopsack.compiler.loading",
    "ptx": "hopsack.compiler.language.inline_ptx",
    "schedule_matmul": "hopsack.scheduler.automatic",
    "unroll": "hopsack.compiler.language.intrinsics",
    "world": "hopsack.compiler.language.world",
    **dict.fromkeys(("local", "shared"), "hopsack.compiler.language.arrays"),
    **dict.fromkeys(("block", "cluster", "grid", "warp"), "hopsack.compiler.language.groups"),
    **dict.fromkeys(
        ("cp_async", "ldmatrix", "stmatrix", "tma_load", "tma_store", "wgmma"), "hopsack.ir.instructions"
    ),
}

if _TYPE_CHECKING:
    from hopsack.compiler.language.arrays import local, shared
    from hopsack.compiler.language.groups import block, cluster, grid, warp
    from hopsack.compiler.language.inline_ptx import ptx
    from hopsack.compiler.language.intrinsics import unroll
    from hopsack.compiler.language.program import Kernel, kernel
    from hopsack.compiler.language.world import world
    from hopsack.compiler.loading import load
    from hopsack.compiler.plan import Plan
    from hopsack.compiler.program import Program, compile
    from hopsack.compiler.traced import jit
    from hopsack.ir.instructions import cp_async, ldmatrix, stmatrix, tma_load, tma_store, wgmma
    from hopsack.runtime.parallel import ParallelArray
    from hopsack.scheduler.automatic import auto_schedule, schedule_matmul
    from hopsack.scheduler.families.matmul import MatmulParams
    from hopsack.scheduler.primitives.axes import Axis
    from hopsack.scheduler.primitives.schedule import Schedule
    from hopsack.scheduler.primitives.stage import Stage
    from hopsack.scheduler.primitives.trace import Ring
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'hopsack' has no attribute {name!r}")
        globals()[name] = getattr(_import_module(_LAZY[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


def _call_on_dtensors(*call: _Any) -> _Any:
    from hopsack.torch import sharding

    return sharding.call(*call)


# This is done here, above every layer, because a caller need not have imported `hopsack.torch`.
_hooks.register("torch.distributed.tensor", "DTensor", _call_on_dtensors)

__all__ = [
    "Axis",
    "DType",
    "DefinitionError",
    "Dim",
    "Error",
    "Fusion",
    "Kernel",
    "LaunchError",
    "MatmulParams",
    "ParallelArray",
    "Plan",
    "Program",
    "Ring",
    "Schedule",
    "ScheduleError",
    "SimulationError",
    "Spec",
    "Stage",
    "Target",
    "Tensor",
    "auto_schedule",
    "bfloat16",
    "block",
    "bool",
    "cluster",
    "compile",
    "cp_async",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "float32",
    "float64",
    "grid",
    "int8",
    "int16",
    "int32",
    "int64",
    "jit",
    "kernel",
    "ldmatrix",
    "load",
    "local",
    "ptx",
    "schedule_matmul",
    "shared",
    "stmatrix",
    "tma_load",
    "tma_store",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unroll",
    "warp",
    "wgmma",
    "world",
]
__all__ += _ops.__all__
