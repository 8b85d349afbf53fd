"""Keeps a graph away from a fault in Inductor's fusion of sums over rows with sums over columns.

In PyTorch 2.10 to 2.13, such a sum that is a part of a concatenation is never written into it, which leaves
stale memory there: https://github.com/pytorch/pytorch/issues/193061. Wan's modulation tables have such
gradients.
"""

from torch import Tensor
from torch.fx import Graph, Node

from .graph import aten, is_call, value

_FUSED = (aten.sum.dim_IntList, aten.prod.dim_int)


def _follows_sum(node: Node) -> bool:
    """Through all operators of one tensor, since Inductor may find that they do nothing."""
    while not is_call(node, *_FUSED):
        sources = [each for each in node.all_input_nodes if isinstance(value(each), Tensor)]
        if len(sources) != 1:
            return False
        [node] = sources
    return True


def concatenates_sums(graph: Graph) -> bool:
    joins = graph.find_nodes(op="call_function", target=aten.cat.default)
    return any(_follows_sum(part) for each in joins for part in each.all_input_nodes)
