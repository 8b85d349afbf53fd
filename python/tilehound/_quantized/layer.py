"""The class of every linear layer whose weight is packed."""

from functools import partial
from types import MethodType
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from .._dispatch import count_fallback, dtype_of
from .._functions import linear
from .._packed import PackedWeight
from .._packed import multiplies as multiplies
from .._packed_product import recomputed
from .dense_view import DenseView, refuse_change
from .formats import PRE_SCALE, Tensors
from .holder import Holder
from .record import Plan, Record, pack

_MODULE_STATE = frozenset(vars(nn.Module()))
_ACCELERATE_STATE = frozenset(("_hf_hook", "_old_forward", "forward"))


def _dense(packed: PackedWeight, dtype: torch.dtype, pre_scale: Tensor | None) -> Tensor:
    weight = packed.unpack(dtype).contiguous()
    return weight if pre_scale is None else (weight * pre_scale).to(dtype)


class PackedLinear(Holder, nn.Linear):
    """It computes `tilehound.linear(input, self.packed, self.bias)`."""

    packed: PackedWeight

    def forward(self, input: Tensor) -> Tensor:
        packed, bias, dtype = self.packed, self.bias, dtype_of(input)
        if multiplies(packed, dtype):
            return linear(input, packed, bias)
        count_fallback("dtype")
        return recomputed(lambda x, bias: functional.linear(x, packed.unpack(dtype), bias), input, bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        packed, dtype = self.packed, self.compute_dtype
        read = partial(_dense, packed, dtype, self._buffers.get(PRE_SCALE))
        if is_dynamo_compiling():  # The compiler drops the unpacking if no element is read.
            return read()
        return DenseView(read, packed.shape, dtype=dtype, device=packed.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_change()
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.packed.format}"


class PrescaledLinear(PackedLinear):
    """Its input is first multiplied by a scale for each column, as in ModelOpt's AWQ."""

    pre_quant_scale: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return super().forward((input * self.pre_quant_scale).to(input.dtype))


def is_packed_linear(module: nn.Module) -> TypeGuard[PackedLinear]:
    """Whether it is known to compute the plain product with `module.packed`, and to add `module.bias`."""
    return type(module) is PackedLinear and "forward" not in vars(module)


def change_class(module: nn.Module, kind: type) -> None:
    """accelerate's hook, which moves the inputs between GPUs, goes on to the new `forward`."""
    module.__class__ = kind
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = MethodType(type(module).forward, module)


def become_packed(module: Any, packed: PackedWeight, record: Record, dtype: torch.dtype, bias: Any) -> None:
    """In place, so that its hooks stay, and every reference to it."""
    state = vars(module)
    staying = _MODULE_STATE | (_ACCELERATE_STATE if "_hf_hook" in state else set())
    for name in state.keys() - staying:
        del state[name]
    if bias is not None and not isinstance(bias, nn.Parameter):
        bias = nn.Parameter(bias.to(dtype), requires_grad=False)
    state.update(_parameters={"bias": bias}, _buffers={}, _modules={}, _non_persistent_buffers_set=set())
    change_class(module, PackedLinear)
    module.out_features, module.in_features = packed.shape
    module.compute_dtype, module._is_hf_initialized = dtype, True
    module.hold("packed", packed, record)


def pack_layer(module: Any, tensors: Tensors, plan: Plan, dtype: torch.dtype, bias: Tensor | None) -> None:
    """Raises ValueError, and then changes nothing."""
    pre_scale = tensors.get(PRE_SCALE)
    if pre_scale is not None and pre_scale.shape != plan.shape[1:]:
        raise ValueError(f"{PRE_SCALE} is {tuple(pre_scale.shape)}; expected {plan.shape[1:]}")
    others = {name: each for name, each in tensors.items() if name != PRE_SCALE}
    if "bias" in others and others["bias"].any():  # AutoGPTQ gives every layer one, which is usually 0.
        bias = others.pop("bias")
    become_packed(module, *pack(others, plan, dtype), dtype, bias)
    if pre_scale is not None:
        change_class(module, PrescaledLinear)
        module.register_buffer(PRE_SCALE, pre_scale.detach())
