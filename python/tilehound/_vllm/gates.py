"""Moves a gated MLP's activation into the product before it."""

import copy
from collections.abc import Container
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.linear import MergedColumnParallelLinear


def gate_of(module: Any) -> str | None:
    """The gated pair that one of vLLM's activations computes."""
    if type(module) is GeluAndMul:
        return "geglu_tanh" if module.approximate == "tanh" else "geglu"
    return "swiglu" if type(module) is SiluAndMul else None


class Fused(nn.Identity):
    """Stands where an activation did that the layer before it now applies."""

    def __init__(self, gate: str) -> None:
        super().__init__()
        self.gate = gate


class _Tracer(torch.fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return type(module).__name__ != "ActAndMulQuant"  # It only passes its input on to an activation.


def _sole_reader(node: torch.fx.Node) -> torch.fx.Node | None:
    """A layer may return its bias as a second result, which is None unless it was told to skip it."""
    readers = [each for each in node.users if each.users or each.op != "call_function"]
    if len(readers) != 1:
        return None
    is_first_result = getattr(readers[0].target, "__name__", "") == "getitem" and readers[0].args[1] == 0
    return _sole_reader(readers[0]) if is_first_result else readers[0]


def _activation_after(mlp: Any) -> str | None:
    """The name of the module that alone reads what `gate_up_proj` gives."""
    try:
        # A tracer reads a class's forward, and vLLM gives each of transformers' modules one of its own.
        stand_in = copy.copy(mlp)
        stand_in.__class__ = type("Traced", (type(mlp),), {"forward": mlp.forward.__func__})
        graph = _Tracer().trace(stand_in)
    except Exception:  # Its forward may do anything, and then keeps its activation.
        return None
    pairs = graph.find_nodes(op="call_module", target="gate_up_proj")
    reader = _sole_reader(pairs[0]) if len(pairs) == 1 else None
    if reader is None or reader.op != "call_module":
        return None
    return str(reader.target) if len(graph.find_nodes(op="call_module", target=reader.target)) == 1 else None


def fuse_gate(mlp: Any, able: Container[nn.Module]) -> None:
    """If it is a gated MLP whose first layer is one of those that are `able` to apply a gate."""
    pair = mlp._modules.get("gate_up_proj")
    if type(pair) is not MergedColumnParallelLinear or pair not in able:
        return
    if pair.gather_output or pair.skip_bias_add or (name := _activation_after(mlp)) is None:
        return
    if gate := gate_of(mlp.get_submodule(name)):
        pair.tilehound_gate = gate
        mlp.set_submodule(name, Fused(gate))


def fused_gate(layer: Any) -> str | None:
    return getattr(layer, "tilehound_gate", None)
