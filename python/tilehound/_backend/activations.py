"""Recognises an activation in an ATen graph by its formula, however a model or a decomposition spells it."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
from torch.fx import Node

from .graph import aten, is_call

_LONGEST = 12  # Nodes of one activation.
_X, _RELU = sympy.Symbol("x"), sympy.Function("relu")


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + sympy.exp(-x))


_FUNCTIONS: dict[object, Callable[..., Any]] = {
    aten.add.Tensor: operator.add,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
    aten.pow.Tensor_Scalar: lambda x, _: x**3,
    aten.neg.default: operator.neg,
    aten.exp.default: sympy.exp,
    aten.erf.default: sympy.erf,
    aten.tanh.default: sympy.tanh,
    aten.sigmoid.default: _sigmoid,
    aten.relu.default: _RELU,
}
# Adding any other number may be a way to round, which algebra would cancel.
_ONLY_NUMBER = {aten.add.Tensor: 1, aten.pow.Tensor_Scalar: 3}


@functools.lru_cache(maxsize=256)
def _normal_form(formula: Any) -> Any:
    """Its numbers have the digits that float32 can tell apart."""
    expanded = sympy.expand(formula)
    numbers = expanded.atoms(sympy.Float)
    return expanded.xreplace({each: sympy.Rational(f"{float(each):.8g}") for each in numbers})


_ACTIVATIONS = {
    _normal_form(formula): name
    for name, formula in {
        "relu": _RELU(_X),
        "silu": _X * _sigmoid(_X),
        "gelu": 0.5 * _X * (1 + sympy.erf(_X * math.sqrt(0.5))),
        "gelu_tanh": 0.5 * _X * (1 + sympy.tanh(math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3))),
    }.items()
}


def _formula(node: Node, known: dict[Node, Any]) -> Any:
    """None unless it is a function of known nodes alone."""
    if not is_call(node, *_FUNCTIONS) or node.kwargs:
        return None
    inputs = []
    for each in node.args:
        if isinstance(each, Node) and each in known:
            inputs.append(known[each])
        elif isinstance(each, int | float) and each == _ONLY_NUMBER.get(node.target, each):
            inputs.append(int(each) if each == 1 else float(each))
        else:
            return None
    return _FUNCTIONS[node.target](*inputs)


def find_activation(start: Node) -> tuple[Node, str] | None:
    """The node and the name of the activation that is the only use of `start`."""
    known, waiting = {start: _X}, set(start.users)
    while waiting and len(known) <= _LONGEST:
        node = min(waiting)
        waiting.remove(node)
        known[node] = _formula(node, known)
        if known[node] is None:
            return None
        if not waiting and (name := _ACTIVATIONS.get(_normal_form(known[node]))):
            return node, name
        waiting.update(node.users)
    return None
