"""The custom operator tilehound::fused_gemm, and the way round the dispatcher for eager inference.

Its arguments are Operands and a Recipe. Only a plain grouped product has a gradient: that of an activation
needs the product before it, which a fused kernel does not keep.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled

from . import _cuda, _gpus
from ._calls import allows_tf32
from ._fused_calls import (
    Operands,
    Recipe,
    checked_shape,
    compute_with_pytorch,
    group_rows,
    objection,
    translate_fused,
)
from ._native import Call, Gpu
from ._short_path import PLAIN_TYPES, is_watched

_library = torch.library.Library("tilehound", "FRAGMENT")
_library.define(
    "fused_gemm(Tensor a, Tensor b, Tensor? c, Tensor? bias, Tensor? scale_a, Tensor? scale_b, "
    "Tensor? offsets, str? activation, ScalarType out_dtype, bool fast_accumulation) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.define(
    "grouped_weight_gradient(Tensor a, Tensor grad, Tensor offsets) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
fused_gemm: Callable[..., Tensor] = torch.ops.tilehound.fused_gemm.default


class Plan(NamedTuple):
    gpu: Gpu
    call: Call
    ordinal: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    scratch_bytes: int


def addresses_of(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if each is None else each.data_ptr() for each in tensors]


def make_plan(call: Call, addresses: list[int], ordinal: int, shape: tuple[int, ...]) -> Plan | str:
    """Or the reason to leave the call to PyTorch."""
    prepared = _gpus.prepare(ordinal, call, _gpus.Addresses(*addresses[:4]), False)
    if isinstance(prepared, str):
        return prepared
    return Plan(prepared[0], call, ordinal, shape, torch.empty(shape, device="meta").stride(), prepared[1])


def _launch(plan: Plan, addresses: list[int], d: Tensor) -> Tensor:
    gpu, call, ordinal, _, _, scratch_bytes = plan
    scratch = d.new_empty(scratch_bytes, dtype=torch.uint8) if scratch_bytes else None
    scratch_address = 0 if scratch is None else scratch.data_ptr()
    addresses.insert(4, d.data_ptr())
    gpu.launch_fused(call, addresses, scratch_address, scratch_bytes, _cuda.current_stream(ordinal))
    return d


def plan_product(operands: Operands, recipe: Recipe, shape: tuple[int, ...] | None = None) -> Plan | None:
    """None unless a kernel takes the operands as they lie. The result may be given another `shape`."""
    try:
        matrix = checked_shape(operands, recipe)
    except ValueError:
        return None
    if objection(operands, recipe) is not None:
        return None
    call, tensors = translate_fused(operands, recipe)
    addresses = addresses_of(operands)
    if addresses_of(tensors) != addresses:
        return None
    plan = make_plan(call, addresses, operands.a.get_device(), shape or matrix)
    return None if isinstance(plan, str) else plan


def by_plan(
    operands: Operands, recipe: Recipe, planner: Callable[[Operands, Recipe], Plan | None]
) -> Tensor | None:
    """None if the call must go through the operator. `planner` sees each kind of operands once."""
    if is_watched():
        return None
    a = operands.a
    key: list[object] = [planner, recipe]
    addresses = []
    learns = is_grad_enabled()
    try:
        for tensor in operands:
            if tensor is None:
                key.append(None)
                addresses.append(0)
            elif type(tensor) not in PLAIN_TYPES or tensor.is_neg() or (learns and tensor.requires_grad):
                return None
            else:
                key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
                addresses.append(tensor.data_ptr())
    except RuntimeError:  # Sparse and nested tensors have no strides or address.
        return None
    if (addresses[0] | addresses[1] | addresses[2]) & 15:  # A plan holds for the best alignment.
        return None
    casts = operands.scale_a is None and _is_any_autocast_enabled()
    if casts and a.dtype != torch.get_autocast_dtype(_cuda.DEVICE_TYPE):
        return None
    if a.dtype is torch.float32 and allows_tf32():
        return None

    plan: Plan | bool | None = _gpus.plans.get(tuple(key))
    if plan is None:
        plan = a.device.type == _cuda.DEVICE_TYPE and (planner(operands, recipe) or False)
        _gpus.remember(tuple(key), plan)
    if not isinstance(plan, Plan) or plan.ordinal != _cuda.current_device():
        return None
    return _launch(plan, addresses, _cuda.empty(plan.shape, plan.strides, recipe.out_dtype))


def _split(arguments: Sequence[Any]) -> tuple[Operands, Recipe]:
    count = len(Operands._fields)
    return Operands(*arguments[:count]), Recipe(*arguments[count:])


def _allocate(*arguments: Any) -> Tensor:
    operands, recipe = _split(arguments)
    return operands.a.new_empty(checked_shape(operands, recipe), dtype=recipe.out_dtype)


def _compute(*arguments: Any) -> Tensor:
    d, (operands, recipe) = _allocate(*arguments), _split(arguments)
    reason = objection(operands, recipe) if d.device.type == _cuda.DEVICE_TYPE else "device"
    if reason is None:
        call, tensors = translate_fused(operands, recipe)
        addresses = addresses_of(tensors)
        plan = make_plan(call, addresses, d.get_device(), d.shape)
        if isinstance(plan, Plan):
            return _launch(plan, addresses, d)
        reason = plan
    _gpus.fallbacks[reason] += 1
    return compute_with_pytorch(d, operands, recipe)


def _allocate_weight_gradient(a: Tensor, grad: Tensor, offsets: Tensor) -> Tensor:
    return a.new_empty(offsets.shape[0], a.shape[1], grad.shape[1])


def _weight_gradient(a: Tensor, grad: Tensor, offsets: Tensor) -> Tensor:
    """These groups divide K, for which tilehound has no kernel."""
    gradient = _allocate_weight_gradient(a, grad, offsets)
    for group, rows in enumerate(group_rows(offsets, a.shape[0])):
        torch.mm(a[rows].T, grad[rows], out=gradient[group])
    return gradient


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    operands, recipe = _split(inputs)
    extras = (operands.c, operands.bias, operands.scale_a, recipe.activation)
    ctx.has_gradient = operands.offsets is not None and all(each is None for each in extras)
    if ctx.has_gradient:
        ctx.save_for_backward(operands.a, operands.b, operands.offsets)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if not ctx.has_gradient:
        raise RuntimeError(
            "tilehound has no gradient for FP8 products or fused epilogues; use torch.no_grad(), "
            "or write the gradient's products in a torch.autograd.Function"
        )
    a, b, offsets = ctx.saved_tensors
    grad_a = grad_b = None
    if ctx.needs_input_grad[0]:
        grad_a = fused_gemm(*Operands(grad, b.mT, offsets=offsets), *Recipe(None, grad.dtype))
        in_a_group = torch.arange(a.shape[0], device=a.device).unsqueeze(1) < offsets.max()
        grad_a = torch.where(in_a_group, grad_a, 0)
    if ctx.needs_input_grad[1]:
        grad_b = torch.ops.tilehound.grouped_weight_gradient(a, grad, offsets)
    return grad_a, grad_b, *[None] * 8


_library.impl("fused_gemm", torch.compiler.disable(_compute), "CompositeExplicitAutograd")
torch.library.register_fake("tilehound::fused_gemm", _allocate, lib=_library)
torch.library.register_autograd("tilehound::fused_gemm", _backward, setup_context=_save, lib=_library)
_library.impl(
    "grouped_weight_gradient", torch.compiler.disable(_weight_gradient), "CompositeExplicitAutograd"
)
torch.library.register_fake("tilehound::grouped_weight_gradient", _allocate_weight_gradient, lib=_library)
