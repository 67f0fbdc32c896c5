"""Refuses a kernel whose unrolled loops multiply up to more code than can be compiled in seconds.

Runs after `assign_layouts`, which marks the loops that must be unrolled because they pick registers.
"""

from __future__ import annotations

from hopsack.ir import tile as t
from hopsack.ir.errors import ScheduleError

MAX_COPIES = 1024


def check_unrolling(kernel: t.TileKernel) -> t.TileKernel:
    def visit(body: t.Body, around: tuple[t.Loop, ...], copies: int) -> None:
        for statement in body:
            if isinstance(statement, t.Loop) and statement.unrolled:
                visit(statement.body, (*around, statement), copies * statement.extent.hi)
            elif isinstance(statement, t.Block):
                visit(statement.body, around, copies)
            elif isinstance(statement, t.Compute) and copies > MAX_COPIES:
                raise ScheduleError(
                    f"Unrolling the loops {[loop.symbol for loop in around]} makes {copies:,} copies of "
                    f"{statement.tile.stage}; the limit is {MAX_COPIES:,}. A loop that picks registers is "
                    "always unrolled, so place the stages that are in registers further in.",
                    kernel.location,
                )

    visit(kernel.body, (), 1)
    return kernel
