"""Has the tables of a rotation computed once. Inductor would compute them anew for each head of each
layer."""

from torch._inductor.inductor_prims import force_stride_order
from torch.fx import Node

from .graph import CAST, are_equal, aten, insert, is_call, is_view, only_user, sample, value

TABLE_SOURCES = (aten.cos.default, aten.sin.default, aten.cat.default)
_LEAST_REPEATS = 8
_LEAST_PRODUCT = 1 << 22  # Elements. In a smaller one, the work that is saved would not pay for a launch.


def _is_repeated(node: Node) -> bool:
    """Whether a large pointwise product broadcasts it, or a view of it."""
    least = max(_LEAST_REPEATS * sample(node).numel(), _LEAST_PRODUCT)
    return any(
        sample(user).numel() >= least
        if is_call(user, aten.mul.Tensor)
        else is_view(user) and _is_repeated(user)
        for user in node.users
        if hasattr(value(user), "numel")
    )


def store_table(node: Node) -> None:
    """After the scales and casts that follow it."""
    while (user := only_user(node, CAST, aten.mul.Tensor)) and user.all_input_nodes == [node]:
        node = user
    # Naming a stride that is symbolic would tie the graph to this call's sizes.
    steps = [
        step
        for step, size in zip(value(node).stride(), value(node).shape, strict=True)
        if not are_equal([size], [1])
    ]
    if all(isinstance(step, int) for step in steps) and _is_repeated(node):
        stored = insert(node.next, force_stride_order, node, list(sample(node).stride()))
        node.replace_all_uses_with(stored, lambda user: user is not stored)
