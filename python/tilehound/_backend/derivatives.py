"""Recognises an activation's backward pass in an ATen graph, by what it computes on a sample."""

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from .._epilogues import FUNCTIONS, activation_gradient
from .graph import CAST, RESHAPES, are_equal, aten, is_call, value

_LONGEST = 32  # Nodes.
# All are analytic, so two formulas of them that agree on a sample agree everywhere.
_SMOOTH = (
    *(getattr(aten, name).Tensor for name in ("add", "sub", "mul", "div")),
    *(getattr(aten, name).default for name in ("neg", "exp", "erf", "tanh", "sigmoid", "reciprocal")),
    aten.mul.Scalar,
    aten.pow.Tensor_Scalar,
)


def _is_followed(node: Node, dtype: torch.dtype) -> bool:
    """Whether it works element by element, and rounds to nothing narrower than `dtype`."""
    if not is_call(node, CAST, *RESHAPES, *_SMOOTH) or node.kwargs:
        return False
    inputs = [value(each) for each in node.all_input_nodes[: 1 if node.target in RESHAPES else None]]
    if not all(getattr(each, "dtype", None) in (dtype, torch.float32) for each in (value(node), *inputs)):
        return False
    # Adding a large number may be a way to round.
    is_tame = all(abs(each) <= 3 for each in node.args if isinstance(each, int | float))
    return node.target in RESHAPES or (
        is_tame and all(are_equal(each.shape, value(node).shape) for each in inputs)
    )


def _derivative_at(end: Node, start: Node, dtype: torch.dtype) -> tuple[Node, str] | None:
    """The input and the name of the activation whose derivative, times `start`, is `end`."""
    nodes: set[Node] = set()
    leaves, waiting = set(), {end}
    while waiting and len(nodes) <= _LONGEST:
        if (node := waiting.pop()) is not start and _is_followed(node, dtype):
            nodes.add(node)
            waiting |= set(node.all_input_nodes[: 1 if node.target in RESHAPES else None]) - nodes
        elif node is not start:
            leaves.add(node)
    if waiting or len(leaves) != 1 or value(leaf := leaves.pop()).dtype != dtype:
        return None
    x = torch.linspace(-6, 5, 64, dtype=torch.float64, device="cpu")
    grad = 3 * (7 * x).cos()
    known: dict[Node, Tensor] = {start: grad, leaf: x}
    for node in sorted(nodes):
        if node.target in _SMOOTH:
            known[node] = node.target(*map_arg(node.args, known.__getitem__))  # type: ignore[operator]
        else:
            known[node] = known[node.all_input_nodes[0]]
    names = [
        name
        for name in FUNCTIONS
        if torch.allclose(known[end], activation_gradient(grad, x, name), rtol=1e-6, atol=1e-7)
    ]
    return (leaf, names[0]) if names else None


def find_derivative(start: Node, dtype: torch.dtype) -> tuple[Node, Node, str] | None:
    """If the only use of `start` is as an activation's gradient: the result, that one's input, and its
    name."""
    waiting = set(start.users)
    for _ in range(_LONGEST):
        if not waiting or not _is_followed(node := min(waiting), dtype):
            break
        waiting.remove(node)
        if not waiting and (found := _derivative_at(node, start, dtype)):
            return node, *found
        waiting.update(node.users)
    return None
