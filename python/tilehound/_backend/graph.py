"""Reads and edits an ATen graph, without adding a guard on any symbolic size."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .._launch import Reader, Tensors

aten: Any = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
KEEP_ORDER = (*RESHAPES, aten.unsqueeze.default, aten.squeeze.dim, aten.clone.default)


class Unsupported(Exception):
    """Its text says why a node stays as it is."""


class Rewrite(NamedTuple):
    """One way to put an operator of tilehound's in the place of `last` and what leads up to it."""

    last: Node
    read: Reader
    options: Any
    tensors: Tensors  # Samples.
    apply: Callable[[], None]
    saves_pass: bool = False


def value(node: Any) -> Any:
    """The fake tensor that it was traced with."""
    return node.meta.get("val")


def _hint(size: int | SymInt) -> int:
    hint = size if isinstance(size, int) else size.node.hint
    if hint is None:
        raise Unsupported("a size depends on data")
    return int(hint)


def sample(node: Node) -> Any:
    """A meta tensor, or a number, with the sizes of the call that is being compiled."""
    fake = value(node)
    if not isinstance(fake, Tensor):
        return _hint(fake)
    sizes, strides = ([_hint(each) for each in numbers] for numbers in (fake.shape, fake.stride()))
    return torch.empty_strided(sizes, strides, dtype=fake.dtype, device="meta")


def on_samples(target: Any, *inputs: Any, **options: Any) -> Any:
    return target(*map_arg(inputs, sample), **options)


def are_equal(sizes: Any, others: Any) -> bool:
    """For every call of the graph."""
    return len(sizes) == len(others) and statically_known_true(sym_eq(tuple(sizes), tuple(others)))


def is_call(node: object, *targets: object) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or is_call(node, operator.getitem, *RESHAPES)


def unshaped(node: Any) -> Any:
    """The earliest node that has the same elements in the same order."""
    while is_call(node, *KEEP_ORDER):
        node = node.args[0]
    return node


def is_own(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "tilehound"


def only_user(node: Node, *targets: object) -> Node | None:
    user = next(iter(node.users), None)
    return user if len(node.users) == 1 and is_call(user, *targets) else None


def arguments(node: Any) -> dict[str, Any]:
    """By their names in the operator's schema, with its defaults."""
    defaults = {each.name: each.default_value for each in node.target._schema.arguments}
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def insert(before: Node, target: Any, *inputs: Any, **options: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, inputs, options)
    mode: Any = detect_fake_mode(map_arg((before, inputs), value))
    with mode, enable_python_dispatcher():
        node.meta["val"] = target(*map_arg(inputs, value), **options)
    return node


def insert_traced(before: Node, function: Callable[..., tuple[Tensor, ...]], *inputs: Node) -> Any:
    """The nodes of its results."""
    mode: Any = detect_fake_mode(value(inputs[0]))
    with mode, enable_python_dispatcher():
        traced = make_fx(function, select_decomp_table())(*map(value, inputs)).graph
    traced.eliminate_dead_code()
    with before.graph.inserting_before(before):
        places = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
        return before.graph.graph_copy(traced, places)


def replace(old: Node, new: Node) -> None:
    """Also erases whatever only `old` needed."""
    old.replace_all_uses_with(new)
    unused = {old}
    while unused:
        node = max(unused)
        unused.remove(node)
        if not node.users and node.op == "call_function" and not node.is_impure(impure_random=False):
            unused.update(node.all_input_nodes)
            node.graph.erase_node(node)
