"""Finds linear layers that share their input, such as Q, K and V, so that they become one launch."""

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from .._siblings import MOST_SIBLINGS, read_siblings, siblings, tensors_of
from .graph import CAST, RESHAPES, Rewrite, aten, insert, is_call, is_own, is_view, replace, sample, value
from .products import are_the_same, plain_layer

_WIDTH_MULTIPLE = 64


def _products_of(node: Node) -> list[Node]:
    """Those that use it, or a reshape or cast of it."""
    later = [each for user in node.users if is_call(user, CAST, *RESHAPES) for each in _products_of(user)]
    return [user for user in node.users if is_call(user, aten.mm.default, aten.addmm.default)] + later


def _prepared_after(operand: Node | None, first: Node) -> list[Node] | None:
    """The views and casts that make it and follow `first`, in order. None if it needs other later work."""
    if operand is None or operand < first:
        return []
    if not is_call(operand, CAST, aten.permute.default) or not isinstance(operand.args[0], Node):
        return None
    earlier = _prepared_after(operand.args[0], first)
    return None if earlier is None else [*earlier, operand]


def _is_opaque(node: Node) -> bool:
    """The output, or such as a Triton kernel or a custom operator, which may keep the traced strides."""
    namespace = getattr(node.target, "namespace", None)
    return not is_view(node) and not is_own(node) and namespace not in ("aten", "prims")


def _shows_its_strides(node: Node) -> bool:
    return any(
        _is_opaque(user)
        or "as_strided" in str(user.target)
        or is_call(user, aten.view.dtype, aten.view_as_complex.default)
        or (is_view(user) and _shows_its_strides(user))
        for user in node.users
    )


def _apply(a: Node, layers: dict[Node, tuple[Node, Node | None]]) -> None:
    first = min(layers)
    for operand in (each for layer in layers.values() for each in layer):
        for step in _prepared_after(operand, first) or ():
            first.prepend(step)
    call = partial(insert, first)
    weights = [call(aten.permute.default, b, [1, 0]) for b, _ in layers.values()]
    whole, start = call(siblings, a, weights, [bias for _, bias in layers.values()]), 0
    parts = []
    for node in layers:
        part = call(aten.slice.Tensor, whole, 1, start, start := start + value(node).shape[1])
        dense = _shows_its_strides(node)
        parts.append(call(aten.clone.default, part, memory_format=torch.contiguous_format) if dense else part)
    for node, part in zip(layers, parts, strict=True):
        replace(node, part)


def sibling_rewrites(node: Node) -> list[Rewrite]:
    """For this product and the next ones of its input."""
    if (own := plain_layer(node)) is None:
        return []
    source: Any = own[0]
    while is_call(source, CAST, *RESHAPES):
        source = source.args[0]
    layers: dict[Node, tuple[Node, Node | None]] = {}
    for other in sorted(each for each in set(_products_of(source)) if each >= node):
        a, b, bias = plain_layer(other) or (None, None, None)
        if b is None or not are_the_same(a, own[0]) or value(other).shape[1] % _WIDTH_MULTIPLE:
            continue
        is_ready = _prepared_after(b, node) is not None and _prepared_after(bias, node) is not None
        if is_ready and sample(b).stride() == sample(own[1]).stride() and len(layers) < MOST_SIBLINGS:
            layers[other] = b, bias
    if node not in layers or len(layers) < 2:
        return []
    biases = [None if bias is None else sample(bias) for _, bias in layers.values()]
    tensors = tensors_of(sample(own[0]), [sample(b).T for b, _ in layers.values()], biases)
    return [Rewrite(max(layers), read_siblings, (), tensors, partial(_apply, own[0], layers))]
