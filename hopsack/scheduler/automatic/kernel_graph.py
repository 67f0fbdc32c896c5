"""Which kernels read what others store, while segmentation still adds and merges them."""

from __future__ import annotations

from collections.abc import Iterable

import networkx as nx

from hopsack.scheduler.analysis.segment import Segment
from hopsack.scheduler.primitives.stage import Stage


class KernelGraph:
    """Each kernel is higher than all that read it, so a search for a path stays between its two ends."""

    def __init__(self) -> None:
        self.cuts: dict[Stage, list[Segment]] = {}
        """The stages that only segmentation has decided to store, each with the kernels that load it."""
        self.edges: nx.DiGraph[Segment] = nx.DiGraph()
        self._heights: dict[Segment, int] = {}

    def add(self, storer: Segment, readers: Iterable[Segment]) -> None:
        self.edges.add_node(storer)
        self._heights.setdefault(storer, 0)
        for reader in readers:
            if reader is not storer:
                self.edges.add_edge(storer, reader)
                self._raise(storer, self._heights[reader] + 1)

    def merge(self, kept: Segment, merged: Segment) -> None:
        self.add(kept, list(self.edges.successors(merged)))
        for source in list(self.edges.predecessors(merged)):
            self.add(source, [kept])
        self.edges.remove_node(merged)

    def leads_to(self, first: Segment, last: Segment) -> bool:
        """Whether `last` needs, directly or not, something that `first` stores."""
        seen, pending = {first}, [first]
        while pending and last not in seen:
            if self._heights[segment := pending.pop()] > self._heights[last]:
                readers = [reader for reader in self.edges.successors(segment) if reader not in seen]
                seen.update(readers)
                pending += readers
        return last in seen

    def _raise(self, segment: Segment, height: int) -> None:
        pending = [(segment, height)]
        while pending:
            segment, height = pending.pop()
            if self._heights[segment] < height:
                self._heights[segment] = height
                pending += ((source, height + 1) for source in self.edges.predecessors(segment))
