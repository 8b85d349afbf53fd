"""Runs the gate, the up projection and the activation of a gated MLP as one kernel, on weights where they
lie."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from ._classes import give_forward
from ._dispatch import dtype_of
from ._epilogues import FUNCTIONS, GATED_PAIRS
from ._functions import linear
from ._layer import STOCK_FORWARD, try_product
from ._mlp_form import GatedMlp
from ._quantized.layer import PackedLinear, multiplies


def _fused_forward(base: Any, parts: GatedMlp) -> Callable[..., Any]:
    function, recognised = FUNCTIONS[GATED_PAIRS[parts.activation]], base.forward
    kinds = [kind is PackedLinear for name, kind, _ in parts.inner if name in (parts.gate, parts.up)]
    # The backend cannot join packed products, so a compiler is shown the fused one.
    is_packed, is_mixed = all(kinds), any(kinds) and not all(kinds)

    def forward(self: nn.Module, *inputs: Any, **options: Any) -> Any:
        unfused = base.forward
        if is_mixed or (is_dynamo_compiling() and not is_packed):
            return unfused(self, *inputs, **options)
        if is_grad_enabled() or _global_forward_hooks or _global_forward_pre_hooks:
            return unfused(self, *inputs, **options)
        if options or len(inputs) != 1 or type(inputs[0]) is not Tensor or inputs[0].is_nested:
            return unfused(self, *inputs, **options)
        if unfused is not recognised or nn.Linear.forward is not STOCK_FORWARD:
            return unfused(self, *inputs)
        modules: dict[str, Any] = self._modules
        for name, expected, its_forward in parts.inner:
            child: Any = modules.get(name)
            if (
                type(child) is not expected
                or expected.forward is not its_forward
                or child._forward_hooks
                or child._forward_pre_hooks
                or "forward" in child.__dict__
            ):
                return unfused(self, *inputs)
        x, gate, up = inputs[0], modules[parts.gate], modules[parts.up]
        inner: Any = None
        if not is_packed:
            halves = (x, gate.weight, None, gate.bias, None, None, None, up.weight, up.bias)
            inner = try_product(parts.activation, halves, gate.guesses)
        elif multiplies(gate.packed, dtype := dtype_of(x)) and multiplies(up.packed, dtype):
            inner = linear(x, (gate.packed, up.packed), (gate.bias, up.bias), activation=parts.activation)  # type: ignore[arg-type]
        if not isinstance(inner, Tensor):  # Going round Module.__call__ pays for the checks above.
            inner = function(gate.forward(x)) * up.forward(x)
        return modules[parts.down](inner)

    return forward


def fuse(module: nn.Module, parts: GatedMlp) -> None:
    give_forward(module, _fused_forward, parts)
