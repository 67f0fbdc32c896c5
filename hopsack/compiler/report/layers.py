"""Lays a graph without cycles out in layers, after Sugiyama.

An edge that skips layers gets a bend in each, which is ordered and spaced like any other node. So no
edge passes through a box.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import networkx as nx

_SWEEPS = 4


@dataclass(frozen=True)
class Layers:
    """Boxes are numbered from 0, and bends after them."""

    layers: list[list[int]]
    routes: list[list[int]]
    """For each edge, its two ends with its bends between."""
    graph: nx.DiGraph[int]

    def spread(self, size: Callable[[int], float]) -> dict[int, float]:
        """The middle of each node along its layer, as near as can be to those of its neighbours."""
        middles: dict[int, float] = {}
        for layer in self.layers:
            middles |= _packed(layer, [0.0] * len(layer), size)
        for _ in range(_SWEEPS):
            for layers, beside in (self.layers[::-1], self.graph.succ), (self.layers, self.graph.pred):
                for layer in layers:
                    wanted = [fmean(middles[other] for other in beside[node] or [node]) for node in layer]
                    middles |= _packed(layer, wanted, size)
        edge = min(middle - size(node) / 2 for node, middle in middles.items())
        return {node: middle - edge for node, middle in middles.items()}


def arrange(boxes: int, edges: Sequence[tuple[int, int]]) -> Layers:
    graph: nx.DiGraph[int] = nx.DiGraph(edges)
    graph.add_nodes_from(range(boxes))
    # Counted from the outputs, so that an input stands just before its first reader.
    generations = list(nx.topological_generations(graph.reverse()))
    layers = [sorted(generation) for generation in reversed(generations)]
    depth = {node: at for at, layer in enumerate(layers) for node in layer}
    routes, nodes = [], boxes
    for source, reader in edges:
        skipped = layers[depth[source] + 1 : depth[reader]]
        bends = range(nodes, nodes + len(skipped))
        for layer, bend in zip(skipped, bends, strict=True):
            layer.append(bend)
        routes.append([source, *bends, reader])
        nodes += len(bends)
    bent: nx.DiGraph[int] = nx.DiGraph([pair for route in routes for pair in pairwise(route)])
    bent.add_nodes_from(range(boxes))
    for _ in range(_SWEEPS):
        for order, beside in (layers, bent.pred), (layers[::-1], bent.succ):
            for fixed, layer in pairwise(order):
                place = {
                    node: (at + 0.5) / len(nodes) for nodes in (fixed, layer) for at, node in enumerate(nodes)
                }
                layer.sort(key={n: fmean(place[x] for x in beside[n] or [n]) for n in layer}.__getitem__)
    return Layers(layers, routes, bent)


def _packed(layer: Sequence[int], wanted: Sequence[float], size: Callable[[int], float]) -> dict[int, float]:
    """The mean of pushing overlaps apart to either side, which has no overlap either."""
    gaps = [(size(a) + size(b)) / 2 for a, b in pairwise(layer)]
    ahead, behind = list(wanted), list(wanted)
    for at, gap in enumerate(gaps):
        ahead[at + 1] = max(ahead[at + 1], ahead[at] + gap)
    for at, gap in reversed(list(enumerate(gaps))):
        behind[at] = min(behind[at], behind[at + 1] - gap)
    return {node: (a + b) / 2 for node, a, b in zip(layer, ahead, behind, strict=True)}
