"""Replaces each run of translatable operations in an ATen graph with a call of one program.

A fusion stays open until PyTorch needs one of its values. Operations that need none go before it.
Views of its values are read through inside it, and made again by PyTorch for readers outside.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

import hopsack as hs
from hopsack.ir.graph.ops.contraction import Precision
from hopsack.torch.examples import example
from hopsack.torch.numbers import as_number
from hopsack.torch.operations import VIEWS
from hopsack.torch.report import Entry
from hopsack.torch.strides import layout_of
from hopsack.torch.translate import obstacle, translate

MAX_NODES = 512
"""The most operations in one fusion, which bounds the time to schedule it."""


class Partition:
    """`graph` is the new graph, and `entries` says where each operation went."""

    def __init__(
        self, source: Graph, title: str, device: Any, precision: Precision, jit: Callable[..., hs.Program]
    ) -> None:
        self.graph = Graph()
        self.entries: list[Entry] = []
        self._title, self._device, self._precision, self._jit = title, device, precision, jit
        self._copies: dict[Node, Node] = {}
        self._open: dict[Node, None] = {}
        self._fusions = 0
        for node in source.nodes:
            reason = obstacle(node, device)
            reads_fusion = any(x in self._open for x in node.all_input_nodes)
            if reason is None and (reads_fusion or node.target not in VIEWS):
                self._open[node] = None
                if len(self._open) == MAX_NODES:
                    self._close()
            else:
                if reads_fusion or node.op == "output":
                    self._close()
                self._leave(node, reason)

    def _leave(self, node: Node, reason: str | None) -> None:
        self._copies[node] = self.graph.node_copy(node, self._copies.__getitem__)
        if isinstance(node.target, torch._ops.OperatorBase) and node.target not in VIEWS:
            self.entries.append(Entry(self._title, _name(node), None, reason))

    def _close(self) -> None:
        members, self._open = self._open, {}
        needed: set[Node] = set()
        for node in reversed(members):
            if any(user not in members or (user.target in VIEWS and user in needed) for user in node.users):
                needed.add(node)
        results = [node for node in members if node in needed and node.target not in VIEWS]
        inputs = list(dict.fromkeys(x for node in members for x in node.all_input_nodes if x not in members))
        tensors = [x for x in inputs if isinstance(example(x), torch.Tensor)]
        host_scalars = [x for x in tensors if example(x).device != self._device]
        if not results or len(tensors) == len(host_scalars):
            for node in members:
                self._leave(node, "made of constants")
            return

        program = self._jit(_fusion(list(members), inputs, results, self._precision))

        def run_fusion(*args: Any) -> Any:
            return program(*args)

        arguments = tuple(
            self.graph.call_function(as_number, (self._copies[x],)) if x in host_scalars else self._copies[x]
            for x in inputs
        )
        call = self.graph.call_function(run_fusion, arguments)
        for at, node in enumerate(results):
            self._copies[node] = self.graph.call_function(operator.getitem, (call, at))
            if not (layout := layout_of(example(node))).is_row_major:
                self._copies[node] = self.graph.call_function(layout.restore, (self._copies[node],))
        for node in members:
            if node.target not in VIEWS:
                self.entries.append(Entry(self._title, _name(node), self._fusions))
            elif node in needed:
                self._leave(node, None)
        self._fusions += 1


def _fusion(
    members: Sequence[Node], inputs: Sequence[Node], results: Sequence[Node], precision: Precision
) -> Callable[..., tuple[hs.Tensor, ...]]:
    """The function to trace. Its names are positional, so that a model's layers share kernels."""
    layouts = [layout_of(example(node)) for node in results]

    def fusion(*x: Any) -> tuple[hs.Tensor, ...]:
        values = dict(zip(inputs, x, strict=True))
        for node in members:
            values[node] = translate(node, values.__getitem__, precision)
        return tuple(
            hs.permute_dims(values[node], layout.order) if layout.is_permuted else values[node]
            for node, layout in zip(results, layouts, strict=True)
        )

    return fusion


def _name(node: Node) -> str:
    return str(getattr(node.target, "overloadpacket", node.target))
