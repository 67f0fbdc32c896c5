"""A graph as a program sees it: its key in the caches, and the arguments that it takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hopsack.ir.graph import printer as graph_printer
from hopsack.ir.graph.nodes import Graph, ScalarInput, names
from hopsack.ir.launch import Array, ProgramSpec, Scalar
from hopsack.ir.specs import Spec
from hopsack.runtime.checks import bind_call, bind_inputs, check_facts


@dataclass(frozen=True)
class Definition:
    graph: Graph
    key: str
    interface: ProgramSpec
    """Its inputs and outputs, with its requirements as facts, and no launches yet."""
    single: bool
    """Whether a call returns one array, and not a tuple."""
    build: Callable[[Sequence[Any]], Any] = tuple
    """Makes what a call returns of its outputs, unless that is a `single` one."""

    @staticmethod
    def of(graph: Graph, single: bool | None = None) -> Definition:
        name = names(graph)
        inputs = tuple(
            Scalar(name[node], node.dtype)
            if isinstance(node.operation, ScalarInput)
            else Array(name[node], node.dtype, node.shape)
            for node in graph.inputs
        )
        outputs = tuple(Array(name[node], node.dtype, node.shape) for node in graph.outputs)
        interface = ProgramSpec(inputs, outputs, (), facts=graph.requirements)
        return Definition(
            graph, graph_printer.key(graph), interface, len(outputs) == 1 if single is None else single
        )

    def bind(self, inputs: Sequence[Any], out: Sequence[Spec | None] | None) -> dict[str, int]:
        """The launch symbols of a call, or a `LaunchError` if the maths makes no sense for its arrays."""
        # An output's size means nothing unless the requirements hold, so those come first.
        if self.interface.facts:
            check_facts(self.interface, bind_inputs(self.interface, inputs))
        return bind_call(self.interface, inputs, out)
