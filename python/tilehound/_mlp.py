"""Runs the gate, the up projection and the activation of a gated MLP as one kernel, on weights where they
lie."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from ._epilogues import FUNCTIONS, GATED_PAIRS
from ._launch import launch
from ._layer import STOCK_FORWARD
from ._mlp_form import GatedMlp, own_class
from ._product import Recipe, read_product


def _fused_forward(base: Any, parts: GatedMlp) -> Callable[..., Any]:
    function, recognised = FUNCTIONS[GATED_PAIRS[parts.activation]], base.forward
    recipe = Recipe(parts.activation, tuned_only=True)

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
        halves = (x, gate.weight, None, gate.bias, None, None, None, up.weight, up.bias)
        inner = launch(read_product, recipe, halves)
        if type(inner) is not Tensor:  # Going round Module.__call__ pays for the checks above.
            inner = function(gate.forward(x)) * up.forward(x)
        return modules[parts.down](inner)

    return forward


def _new_module(base: Any, parts: GatedMlp) -> nn.Module:
    return object.__new__(_fused_class(base, parts))


@functools.cache
def _fused_class(base: Any, parts: GatedMlp) -> type[nn.Module]:
    """It has its base's name, by which frameworks choose the modules to wrap or to keep on one GPU."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_module, (base, parts), *base.__reduce_ex__(self, max(protocol, 2))[2:]

    members = {"_unfused_class": base, "forward": _fused_forward(base, parts), "__reduce_ex__": reduce}
    return type(base.__name__, (base,), members)


def fuse(module: nn.Module, parts: GatedMlp) -> None:
    module.__class__ = _fused_class(own_class(module), parts)
