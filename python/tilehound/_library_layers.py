"""The linear layers that transformers defines for itself: GPT-2's, Falcon's and those in FP8."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ._classes import give_forward, own_class
from ._dispatch import needs_gradient
from ._fp8 import as_operand, has_block_scales
from ._functions import as_rows, scaled_matmul
from ._hopper import why_not_hopper
from ._launch import PLAIN_TYPES
from ._layer import try_product
from ._packed import HALF_TYPES


def _plain_forward(base: Any, transposed: bool) -> Callable[..., Any]:
    def forward(self: Any, input: Tensor) -> Any:
        if not is_dynamo_compiling() and type(weight := self.weight) in PLAIN_TYPES:
            result = try_product(None, (input, weight.T if transposed else weight, None, self.bias), True)
            if type(result) is Tensor:
                return result
        return base.forward(self, input)

    return forward


def _is_taken_fp8(layer: Any) -> bool:
    return has_block_scales(layer, layer.weight, layer.weight_scale_inv)


def _fp8_forward(base: Any) -> Callable[..., Any]:
    def forward(self: Any, input: Tensor) -> Any:
        weight, scales, bias = self.weight, self.weight_scale_inv, self.bias
        if (
            input.dtype not in HALF_TYPES
            or not _is_taken_fp8(self)
            or why_not_hopper(input, weight, scales, bias)
            or needs_gradient(input, weight, scales, bias)
        ):
            return base.forward(self, input)
        rows, row_scales = as_operand(as_rows(input))
        bias = None if bias is None else bias.to(input.dtype)
        result = scaled_matmul(rows, weight.T, row_scales, scales.T, out_dtype=input.dtype, bias=bias)
        return result.view(*input.shape[:-1], weight.shape[0])

    return forward


_FORWARDS: dict[str, tuple[Any, ...]] = {
    "transformers.pytorch_utils.Conv1D": (_plain_forward, True),
    "transformers.models.falcon.modeling_falcon.FalconLinear": (_plain_forward, False),
    "transformers.integrations.finegrained_fp8.FP8Linear": (_fp8_forward,),
}


def _forward_for(module: nn.Module) -> tuple[Any, ...] | None:
    base = own_class(module)
    found = _FORWARDS.get(f"{base.__module__}.{base.__qualname__}")
    if found is None or "forward" in vars(module) or base.forward.__module__ != base.__module__:
        return None
    return None if found[0] is _fp8_forward and not _is_taken_fp8(module) else found


def take_layer(module: nn.Module) -> None:
    if found := _forward_for(module):
        give_forward(module, *found)


def is_fp8_layer(module: nn.Module) -> bool:
    return _forward_for(module) == (_fp8_forward,)


def is_taken_layer(module: nn.Module) -> bool:
    return own_class(module) is not type(module) and _forward_for(module) is not None
