"""Names a kernel for what it computes, such as "hs_matmul_tanh". Profilers show that name."""

from __future__ import annotations

from collections.abc import Sequence

from hopsack.codegen.nest.tree import Tree
from hopsack.ir.graph.nodes import REDUCTION_NAMES
from hopsack.ir.maths import FUNCTIONS
from hopsack.ir.tile.expressions import Apply, Expr, Ranking, Weight, in_order
from hopsack.scheduler.primitives.queries import (
    is_contraction,
    is_reduction,
    is_scan,
    lead_among,
    reduction_of,
    scan_of,
)
from hopsack.scheduler.primitives.stage import sharing_of

_MOST_WORDS = 4
_COMMON = frozenset({"add", "subtract", "multiply", "divide", "negative", "fma", "where"})
"""Functions that say little of a kernel, and so name only one that does nothing else."""
_AROUND_SOFTMAX = frozenset(
    {"maximum", "minimum", "abs", "floor", *(name for name, x in FUNCTIONS.items() if x.gives_bool)}
)
"""In a kernel with a maximum and an exponential, these make masks, or the repairs that `online` adds."""


def title_of(parts: Sequence[Tree]) -> str:
    """The name of the launch of one or more kernels."""
    words = [word for tree in parts for word in _words_of(tree)]
    dull = _COMMON | _AROUND_SOFTMAX if "exp" in words and {"max", "min"} & {*words} else _COMMON
    telling = [word for word in words if word not in dull] or words or ["copy"]
    # The prefix keeps the name apart from PTX's instructions and from the C functions that LLVM knows.
    return "_".join(["hs", *list(dict.fromkeys(telling))[:_MOST_WORDS]])


def _words_of(tree: Tree) -> list[str]:
    scans = [scan_of(nest.leader) for nest in tree.nests if is_scan(nest.leader)]
    words = ["sort" if isinstance(scan.scanned, Ranking) else "scan" for scan in scans]
    for nest in reversed(tree.nests):
        lead = lead_among(nest.stages)
        for stage in sorted(nest.bodies, key=lambda stage: stage is not lead):
            words += filter(None, map(_word_for, in_order([nest.bodies[stage]])))
            if is_reduction(stage):
                words.append(
                    "matmul" if is_contraction(stage) else REDUCTION_NAMES[reduction_of(stage).reducer]
                )
    return words + ["scatter" for stage in tree.nests[0].stages if sharing_of(stage).destination]


def _word_for(node: Expr) -> str | None:
    function = node.function if isinstance(node, Apply) and node.function != "cast" else None
    return "exp" if isinstance(node, Weight) or function == "flushed_exp2" else function
