"""Has PyTorch do an operation once where a graph repeats it, as each layer does with an attention mask.

PyTorch's own pass takes for pure whatever it does not list as random. This one lists what is pure.
"""

from __future__ import annotations

from torch.fx import Graph, Node

from hopsack.torch.examples import is_mutation, storage_of
from hopsack.torch.fills import EMPTIES
from hopsack.torch.translate import TRANSLATED

_PURE = TRANSLATED.difference(EMPTIES)


def drop_repeats(graph: Graph, source: Graph) -> None:
    """`graph` is `source` with its fusions as calls. What a caller may write to stays its own tensor."""
    returned = set(map(storage_of, source.output_node().all_input_nodes))
    first: dict[tuple[object, str], Node] = {}
    for node in graph.nodes:
        if is_mutation(node):
            first.clear()
        elif node.target in _PURE and (storage := storage_of(node)) and storage not in returned:
            # As text, since 0.0 equals -0.0 and 1 equals True.
            earlier = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)
