"""The `torch.compile` backend: AOTAutograd makes ATen graphs, and each is cut into fusions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.fx import Graph, GraphModule

import hopsack as hs
from hopsack.compiler.language.program import Kernel
from hopsack.compiler.program import Program
from hopsack.ir.graph.ops.contraction import Precision
from hopsack.runtime.untraced import break_graphs_at
from hopsack.torch.attention import avoid_plans
from hopsack.torch.batches import restore_batches, share_sizes
from hopsack.torch.decompositions import decompositions
from hopsack.torch.examples import example
from hopsack.torch.partition import Partition
from hopsack.torch.repeats import drop_repeats
from hopsack.torch.report import Report
from hopsack.torch.views import VIEWS

_OPTIONS = ("device", "debug", "tune", "report")
_numbers = count()


for _callable in (Program, Kernel):  # those that were made before PyTorch was imported
    break_graphs_at(_callable.__call__)


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    /,
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """What `torch.compile(model, backend="hopsack")` calls.

    `options` may hold `device`, `debug` and `tune`, as for `hs.jit`, and a `Report` as `report`.
    """
    if mode not in (None, "default"):
        raise hs.DefinitionError(
            f"mode is {mode!r}, which is Inductor's; expected none. To tune, pass options={{'tune': True}}. "
            "For CUDA graphs, capture the compiled model with torch.cuda.graph."
        )
    chosen = dict(options or {})
    if unknown := [name for name in chosen if name not in _OPTIONS]:
        raise hs.DefinitionError(f"Got the option {unknown[0]!r}; expected one of {', '.join(_OPTIONS)}.")
    report = chosen.pop("report", Report())
    if not isinstance(report, Report):
        raise hs.DefinitionError(f"The option report is {report!r}; expected a hopsack.torch.Report.")
    # The backward graph is compiled later, when this setting may have changed.
    tf32, number = torch.backends.cuda.matmul.fp32_precision == "tf32", next(_numbers)

    def compiler(kind: str) -> Callable[[GraphModule, Any], Any]:
        return lambda aten, _: _compile(aten, f"{kind} {number}", tf32, chosen, report)

    avoid_plans(module)
    return aot_autograd(
        inference_compiler=compiler("inference"),
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
        partition_fn=min_cut_rematerialization_partition,
    )(module, inputs)


def _compile(module: GraphModule, title: str, tf32: bool, options: Mapping[str, Any], report: Report) -> Any:
    graph = Graph()  # AOTAutograd goes on reading its own
    graph.output(graph.graph_copy(module.graph, {}))
    device = _device(graph)
    precision: Precision = "tf32" if tf32 and device.type == "cuda" else None
    restore_batches(graph, device)
    share_sizes(graph)
    for node in reversed(graph.nodes):
        if node.target in VIEWS and not node.users:
            graph.erase_node(node)
    partition = Partition(graph, title, device, precision, options)
    drop_repeats(partition.graph, graph)
    report.entries += partition.entries
    return make_boxed_func(GraphModule(module, partition.graph).forward)


def _device(graph: Graph) -> Any:
    """Where the fusions run. What a GPU model does on the host is left to PyTorch."""
    devices = (x.device for x in map(example, graph.nodes) if isinstance(x, torch.Tensor))
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))
