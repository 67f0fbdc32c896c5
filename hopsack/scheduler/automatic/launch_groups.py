"""Finds the segments that might share a launch: those that need nothing of each other, and that their family
gives the same `launch_key`. The family later decides whether they do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import networkx as nx

from hopsack.scheduler.analysis.segment import Segment
from hopsack.scheduler.automatic.kernel_graph import KernelGraph
from hopsack.scheduler.automatic.registry import accepting_family

MOST_SEGMENTS = 4
"""Each adds its code to the kernel, and takes its time to compile."""


def launch_groups(graph: KernelGraph, most: int) -> list[list[Segment]]:
    """All segments in groups of up to `most`, each after those that it reads. This uses up `graph`."""

    def order(segment: Segment) -> object:
        return segment.schedule.order_of(segment.leader)

    groups: dict[Segment, list[Segment]] = {}
    leaders: dict[Hashable, list[Segment]] = defaultdict(list)
    for segment in list(nx.lexicographical_topological_sort(graph.edges, key=order)):
        family = accepting_family(segment)
        key = family.launch_key(segment)
        recent = [] if key is None else leaders[family, key][-MOST_SEGMENTS:]
        for leader in (x for x in recent if len(groups[x]) < most):
            if not graph.leads_to(leader, segment) and not graph.leads_to(segment, leader):
                graph.merge(leader, segment)
                groups[leader].append(segment)
                break
        else:
            groups[segment] = [segment]
            leaders[family, key].append(segment)
    return [groups[leader] for leader in nx.lexicographical_topological_sort(graph.edges, key=order)]
