"""Recognises a gated MLP by what its `forward` computes."""

import functools
import operator
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from ._classes import own_class
from ._layer import is_plain_linear
from ._quantized.layer import is_packed_linear

_FUNCTION_PATHS = {"nn", "functional", "silu", "gelu", "relu", "mul"}
# Their activations read settings, which do not change once they are made.
_ACTIVATION_LIBRARIES = ("torch.nn.modules.activation", "transformers.activations")


class GatedMlp(NamedTuple):
    """A module that computes down(activation(gate(x)) * up(x)), by the names of its children."""

    gate: str
    up: str
    down: str
    activation: str  # Among GATED_PAIRS.
    inner: tuple[tuple[str, Any, Any], ...]  # Name, class and `forward` of each child that is passed over.


def _is_linear(module: nn.Module) -> bool:
    return is_plain_linear(module) or is_packed_linear(module)


def _gated_pair(node: Any) -> str | None:
    if node.target is functional.gelu:
        return {"none": "geglu", "tanh": "geglu_tanh"}.get(node.kwargs.get("approximate", "none"))
    return {functional.silu: "swiglu", functional.relu: "reglu", torch.relu: "reglu"}.get(node.target)


def _names_only(forward: Any, children: Iterable[str] = ()) -> bool:
    """Whether its code names nothing but the children and an MLP's functions.

    A trace cannot see a decorator, a context manager, or a branch on state that it did not take.
    """
    if not isinstance(forward, FunctionType):
        return False
    code = forward.__code__
    return (
        not code.co_freevars
        and not any(isinstance(constant, CodeType) for constant in code.co_consts)
        and all(
            isinstance(forward.__globals__.get(name), ModuleType)
            for name in set(code.co_names) - _FUNCTION_PATHS - set(children)
        )
    )


def _may_be_activation(child: nn.Module) -> bool:
    if child._modules or child._parameters or child._buffers or "forward" in vars(child):
        return False
    forward = type(child).forward
    return getattr(forward, "__globals__", {}).get("__name__") in _ACTIVATION_LIBRARIES or _names_only(
        forward
    )


def gated_pair_of(activation: nn.Module) -> str | None:
    """The one among GATED_PAIRS whose function this module computes."""
    if not _may_be_activation(activation):
        return None
    x = fx.Proxy(fx.Graph().placeholder("x"))
    try:
        node = activation.forward(x).node
    except Exception:  # Whatever the cause, it is some other function.
        return None
    return _gated_pair(node) if node.args == (x.node,) else None


def _steps(module: nn.Module) -> list[Any]:
    """What `forward` does, from its input to its result. Empty if that is unclear."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def note(name: str, x: fx.Proxy) -> fx.Proxy:
        return tracer.create_proxy("call_module", name, (x,), {})

    children = {
        name: functools.partial(note, name) if _is_linear(child) else child.forward
        for name, child in module.named_children()
    }
    stand_in: Any = SimpleNamespace(**children)
    forward = own_class(module).forward
    try:
        result = forward(stand_in, fx.Proxy(graph.placeholder("x"), tracer))
    except Exception:  # Whatever the cause, it is some other module.
        return []
    steps = list(graph.nodes)
    return (
        steps
        if isinstance(result, fx.Proxy) and result.node is steps[-1] and vars(stand_in) == children
        else []
    )


def recognise(module: nn.Module) -> GatedMlp | None:
    children = dict(module.named_children())
    others = [child for child in children.values() if not _is_linear(child)]
    if len(children) - len(others) != 3 or len(others) > 1 or "forward" in vars(module):
        return None
    if not (all(map(_may_be_activation, others)) and _names_only(own_class(module).forward, children)):
        return None
    steps = _steps(module)
    if len(steps) != 6:
        return None
    x, *first, both, down = steps
    if down.op != "call_module" or down.args != (both,) or both.target not in (operator.mul, torch.mul):
        return None
    for gate, up in ((one, other) for one in first for other in first if one.target != other.target):
        activated = next(node for node in first if node not in (gate, up))
        if (
            gate.op == up.op == "call_module"
            and gate.args == up.args == (x,)
            and activated.args == (gate,)
            and set(both.args) == {activated, up}
            and down.target not in (gate.target, up.target)
            and (activation := _gated_pair(activated))
        ):
            inner = tuple(
                (name, type(child), type(child).forward)
                for name, child in children.items()
                if name != down.target
            )
            return GatedMlp(gate.target, up.target, down.target, activation, inner)
    return None
