"""The plan for a matmul that is given by its sizes, type and order. Needs no GPU and no NVIDIA package."""

from __future__ import annotations

from hopsack.compiler.program import compile
from hopsack.ir.dtypes import DType
from hopsack.ir.graph.fusion import Fusion
from hopsack.ir.specs import Spec


def explain(
    sizes: tuple[int, int, int], dtype: DType, order: str, batch: int | None, report: str | None
) -> None:
    """`order` has a letter for each operand: T if it is row-major, and N if it is column-major."""
    m, n, k = sizes
    f, batches = Fusion(), ("B",) if batch else ()
    f.output(
        (f.input("a", (*batches, "M", "K"), dtype) @ f.input("b", (*batches, "K", "N"), dtype)).named("c")
    )
    plan = compile(f).lower(_operand(m, k, dtype, order[0], batch), _operand(k, n, dtype, order[1], batch))

    each = f"B={batch}, " if batch else ""
    print(f"a @ b in {dtype} with {each}M={m}, N={n}, K={k}, in order {order}, for an H100\n")
    print(plan.explain())
    if report is not None:
        plan.report(report)
        print(f"\nWrote {report}")


def _operand(rows: int, columns: int, dtype: DType, order: str, batch: int | None) -> Spec:
    strides = (columns, 1) if order == "T" else (1, rows)
    if batch:
        return Spec((batch, rows, columns), dtype, (rows * columns, *strides))
    return Spec((rows, columns), dtype, strides)
