"""Recognises an activation in an ATen graph by its formula, however a model or a decomposition spells it."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import Node

from .._epilogues import GATED_PAIRS
from .._moe import ACTIVATIONS
from .._moe_formula import Gate
from .graph import CAST, are_equal, arguments, aten, is_call, unshaped, value

_LONGEST = 12  # Nodes of one activation.
_LONGEST_GATE = 24
_X, _UP = sympy.symbols("x up")
_RELU, _AT_MOST, _AT_LEAST = map(sympy.Function, ("relu", "at_most", "at_least"))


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
    aten.clamp_max.default: _AT_MOST,
    aten.clamp_min.default: _AT_LEAST,
}
# Adding any other number may be a way to round, which algebra would cancel.
_ONLY_NUMBER = {aten.add.Tensor: 1, aten.pow.Tensor_Scalar: 3}


@functools.lru_cache(maxsize=256)
def _normal_form(formula: Any) -> Any:
    """Its numbers have the digits that float32 can tell apart."""
    expanded = sympy.expand(formula)
    numbers = expanded.atoms(sympy.Float)
    return expanded.xreplace({each: sympy.Rational(f"{float(each):.8g}") for each in numbers})


_FORMULAS = {
    "relu": _RELU(_X),
    "silu": _X * _sigmoid(_X),
    "gelu": 0.5 * _X * (1 + sympy.erf(_X * math.sqrt(0.5))),
    "gelu_tanh": 0.5 * _X * (1 + sympy.tanh(math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3))),
}
_ACTIVATIONS = {_normal_form(formula): name for name, formula in _FORMULAS.items()}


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


def _gate_formula(gate: Gate) -> Any:
    x, up = _X, _UP
    if gate.limit is not None:
        x, up = _AT_MOST(x, gate.limit), _AT_MOST(_AT_LEAST(up, -gate.limit), gate.limit)
    function = _FORMULAS[GATED_PAIRS[gate.activation]]
    if gate.gate_scale != 1:
        function = _X * _sigmoid(gate.gate_scale * _X)
    return function.xreplace({_X: x}) * (up + int(gate.up_offset))


@functools.lru_cache(maxsize=16)
def _gate_with(formula: Any) -> Gate | None:
    limits = [each.args[1] for each in formula.atoms(_AT_MOST)]
    scales = [-each.args[0].as_coeff_Mul()[0] for each in formula.atoms(sympy.exp)]
    for name, limit, scale, offset in itertools.product(
        [each for each in ACTIVATIONS if each in GATED_PAIRS],
        [None, *(float(each) for each in limits if each.is_Number and each > 0)],
        [1.0, *(float(each) for each in scales if each > 0)],
        [0.0, 1.0],
    ):
        gate = Gate(name, False, limit, scale, offset)
        if (scale == 1 or name == "swiglu") and _normal_form(_gate_formula(gate)) == _normal_form(formula):
            return gate
    return None


def _half(node: Any) -> tuple[Node, bool, int] | None:
    """The matrix that it has half the columns of, whether the halves alternate, and which it is."""
    is_chunk = is_call(node, operator.getitem) and is_call(node.args[0], aten.split.Tensor)
    if not is_chunk and not is_call(node, aten.slice.Tensor):
        return None
    given, shape = arguments(node.args[0] if is_chunk else node), value(node).shape
    whole = given["self"]
    if len(shape) != 2 or not are_equal(value(whole).shape, [shape[0], 2 * shape[1]]):
        return None
    if is_chunk:
        return (whole, False, node.args[1] % 2) if len(value(node.args[0])) == 2 else None
    starts = (0, 1) if given["step"] == 2 else (0, shape[1]) if given["step"] == 1 else ()
    start = given["start"] or 0
    return (whole, given["step"] == 2, starts.index(start)) if start in starts else None


def find_gate(end: Node) -> tuple[Node, Gate] | None:
    """The matrix, before any reshapes, of whose halves this node is a gated activation, and which."""
    nodes: set[Node] = set()
    waiting = {end}
    while waiting and len(nodes) <= _LONGEST_GATE:
        nodes.add(node := waiting.pop())
        waiting |= set() if _half(node) else set(node.all_input_nodes) - nodes
    known: dict[Node, Any] = {}
    wholes = set()
    for node in sorted(nodes):
        if (half := _half(node)) and are_equal(value(node).shape, value(end).shape):
            wholes.add((unshaped(half[0]), half[1]))
            known[node] = (_X, _UP)[half[2]]
        elif is_call(node, CAST) and value(node).dtype in (value(end).dtype, torch.float32):
            known[node] = known.get(node.all_input_nodes[0])
        else:
            known[node] = _formula(node, known)
        if known[node] is None:
            return None
    (whole, interleaved), *others = wholes
    gate = None if others else _gate_with(known[end])
    return (whole, gate._replace(interleaved=interleaved)) if gate else None
