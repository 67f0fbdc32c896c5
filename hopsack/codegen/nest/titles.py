"""Names a kernel for what it computes, such as "hs_matmul_tanh". Profilers show that name."""

from __future__ import annotations

from hopsack.codegen.nest.tree import Tree
from hopsack.ir.graph.nodes import REDUCTION_NAMES
from hopsack.ir.tile.expressions import Apply, Ranking, in_order
from hopsack.scheduler.primitives.queries import is_contraction, is_reduction, is_scan, reduction_of, scan_of

_MOST_WORDS = 4
_COMMON = frozenset({"add", "subtract", "multiply", "divide", "negative", "fma", "where"})
"""Functions that say little of a kernel, and so name only one that does nothing else."""


def title_of(tree: Tree) -> str:
    words = []
    for nest in reversed(tree.nests):
        for stage, body in nest.bodies.items():
            words += [x.function for x in in_order([body]) if isinstance(x, Apply) and x.function != "cast"]
            if is_scan(stage):
                words.insert(0, "sort" if isinstance(scan_of(stage).scanned, Ranking) else "scan")
            if is_reduction(stage):
                words.append(
                    "matmul" if is_contraction(stage) else REDUCTION_NAMES[reduction_of(stage).reducer]
                )
    telling = [word for word in words if word not in _COMMON] or words or ["copy"]
    # The prefix keeps the name apart from PTX's instructions and from the C functions that LLVM knows.
    return "_".join(["hs", *list(dict.fromkeys(telling))[:_MOST_WORDS]])
