"""Turn kernel IR into PTX, by way of LLVM IR.

`control` walks the statements and `expressions` the values, both writing LLVM IR as text through
a `writer.Writer`. `backend` hands that text to LLVM.
"""

from __future__ import annotations

from hopsack.codegen.emit.backend import TRIPLE, compile_llvm
from hopsack.codegen.emit.control import write_kernel
from hopsack.ir.kernel.statements import Kernel

__all__ = ["emit_llvm", "emit_ptx"]


def emit_llvm(kernel: Kernel, *, lines: bool = False) -> str:
    """The LLVM IR of one kernel, before libdevice is linked and any pass runs. Does not load LLVM."""
    return f'target triple = "{TRIPLE}"\n{write_kernel(kernel, lines=lines)[0]}'


def emit_ptx(kernel: Kernel, *, lines: bool = False) -> str:
    """The PTX of one kernel. With `lines`, it tells a profiler where each statement comes from."""
    return compile_llvm(*write_kernel(kernel, lines=lines))
