"""Runs the gate, the up projection and the activation of a gated MLP as one kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from . import _cuda, _gpus
from ._calls import dense_linear
from ._epilogues import FUNCTIONS, GATED_PAIRS, epilogue_text
from ._fused_calls import Operands, Recipe
from ._fused_operator import Plan, addresses_of, by_plan, make_plan
from ._layer import STOCK_FORWARD, TunedLinear
from ._mlp_form import GatedMlp, own_class
from ._native import Call

_TYPES = (torch.float16, torch.bfloat16)


def _are_alike(first: Tensor | None, second: Tensor | None) -> bool:
    """Whether a kernel could take them as the halves of one weight or bias."""
    if first is None or second is None:
        return first is second
    return (
        type(first) is type(second) is nn.Parameter
        and (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
        and first.is_contiguous()
        and second.is_contiguous()
    )


def _are_joined(first: Tensor | None, second: Tensor | None) -> bool:
    if not _are_alike(first, second):
        return False
    return first is None or second is None or second.data_ptr() == first.data_ptr() + first.nbytes


def _can_move(parameter: Tensor) -> bool:
    """Whether no other tensor shares its memory. Its storage is counted once more for being asked."""
    storage = parameter.untyped_storage()
    return storage.nbytes() == parameter.nbytes and torch._C._storage_Use_Count(storage._cdata) == 2


def _join(first: Tensor | None, second: Tensor | None) -> None:
    """Moves the two parameters' values side by side.

    Each still has a storage of its own, because code that saves a model takes tensors with one storage for
    tied weights, and drops or refuses them.
    """
    if first is None or second is None or first is second or not _are_alike(first, second):
        return
    if first.device.type != _cuda.DEVICE_TYPE or first.dtype not in _TYPES or _are_joined(first, second):
        return
    if not (_can_move(first) and _can_move(second)):
        return
    with torch.inference_mode(first.is_inference()), torch.no_grad():
        both, size = torch.cat([first, second]).untyped_storage(), first.nbytes
        for parameter, half in ((first, both[:size]), (second, both[size:])):
            parameter.data = parameter.new_empty(0).set_(half, 0, parameter.shape, parameter.stride())
    torch.cuda.empty_cache()  # The old halves are too small for the next layer's pair.


def _join_halves(module: nn.Module, parts: GatedMlp) -> None:
    gate, up = module._modules.get(parts.gate), module._modules.get(parts.up)
    if gate is not None and up is not None:
        for name in ("weight", "bias"):
            _join(gate._parameters.get(name), up._parameters.get(name))


def _pair_call(operands: Operands, activation: str | None) -> Call | None:
    """`b` and `bias` are the gate's, and the up projection's follow them in memory."""
    x, w, _, bias = operands[:4]
    if x.dtype not in _TYPES or x.device.type != _cuda.DEVICE_TYPE or x.numel() == 0 or w.numel() == 0:
        return None
    if (x.shape[-1:], x.dtype, x.device) != (w.shape[1:], w.dtype, w.device):
        return None
    if bias is not None and (bias.shape, bias.dtype, bias.device) != (w.shape[:1], w.dtype, w.device):
        return None
    call = dense_linear(x.dtype, math.prod(x.shape[:-1]), 2 * w.shape[0], w.shape[1])
    call.set_epilogue(epilogue_text(bias is not None, activation, False), w.shape[0])
    return call


def _plan_pair(operands: Operands, recipe: Recipe) -> Plan | None:
    x, call = operands.a, _pair_call(operands, recipe.activation)
    if call is None or not x.is_contiguous():
        return None
    plan = make_plan(call, addresses_of(operands), x.get_device(), (*x.shape[:-1], call.ldd))
    return None if isinstance(plan, str) else plan


def _verdict(operands: Operands, activation: str) -> str:
    """Why no good winner takes the pair; "" if one does."""
    call = _pair_call(operands, activation)
    # The two forms round differently, and a row's bits must not depend on which one its batch gets.
    if call is None or any(_gpus.constraints()):
        return "no_kernel"
    bias = 0 if operands.bias is None else 256
    return _gpus.why_no_winner(operands.a.get_device(), call, _gpus.Addresses(bias=bias)) or ""


def _fused_pair(x: Tensor, gate: TunedLinear, up: TunedLinear, activation: str) -> Tensor | None:
    key = (x.numel(), _is_any_autocast_enabled())
    reason = gate._verdicts.get(key)
    if reason:
        return None
    weight, bias = gate.weight, gate.bias
    if not (_are_joined(weight, up.weight) and _are_joined(bias, up.bias)):
        return None
    operands = Operands(x, weight, None, bias)
    if reason is None and gate.note(key, _verdict(operands, activation)):
        return None
    return by_plan(operands, Recipe(activation, x.dtype), _plan_pair)


def _fused_forward(base: Any, parts: GatedMlp) -> Callable[..., Any]:
    function, recognised = FUNCTIONS[GATED_PAIRS[parts.activation]], base.forward

    @functools.wraps(recognised)
    def forward(self: nn.Module, *inputs: Any, **options: Any) -> Any:
        unfused = base.forward
        if is_dynamo_compiling() or is_grad_enabled() or _global_forward_hooks or _global_forward_pre_hooks:
            return unfused(self, *inputs, **options)
        if options or len(inputs) != 1 or type(inputs[0]) is not Tensor or inputs[0].is_nested:
            return unfused(self, *inputs, **options)
        if unfused is not recognised or nn.Linear.forward is not STOCK_FORWARD:
            return unfused(self, *inputs)
        modules: dict[str, Any] = self._modules
        for name, expected in parts.inner:
            child: Any = modules.get(name)
            if (
                type(child) is not expected
                or child._forward_hooks
                or child._forward_pre_hooks
                or "forward" in child.__dict__
            ):
                return unfused(self, *inputs)
        x, gate, up = inputs[0], modules[parts.gate], modules[parts.up]
        inner = _fused_pair(x, gate, up, parts.activation)
        if inner is None:  # Going round Module.__call__ pays for the checks above.
            inner = function(gate.forward(x)) * up.forward(x)
        return modules[parts.down](inner)

    return forward


def _new_module(base: Any, parts: GatedMlp) -> nn.Module:
    return object.__new__(_fused_class(base, parts))


@functools.cache
def _fused_class(base: Any, parts: GatedMlp) -> type[nn.Module]:
    """It has its base's name, by which frameworks choose the modules to wrap or to keep on one GPU."""

    def apply(self: nn.Module, *arguments: Any, **options: Any) -> nn.Module:
        base._apply(self, *arguments, **options)
        _join_halves(self, parts)
        return self

    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        base.__setstate__(self, state)
        _join_halves(self, parts)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_module, (base, parts), *base.__reduce_ex__(self, max(protocol, 2))[2:]

    members = {
        "_unfused_class": base,
        "forward": _fused_forward(base, parts),
        "_apply": apply,
        "__setstate__": set_state,
        "__reduce_ex__": reduce,
    }
    return type(base.__name__, (base,), members)


def fuse(module: nn.Module, parts: GatedMlp) -> None:
    module.__class__ = _fused_class(own_class(module), parts)
    _join_halves(module, parts)
