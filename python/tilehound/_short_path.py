"""Eager inference without PyTorch's dispatcher, which costs a Python operator several launches' time.

What sizes, strides, types and devices decide is planned once and looked up. Everything else that the
dispatcher would act on is checked at each call, and sends the call the long way.
"""

from typing import NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from . import _cuda, _gpus
from ._calls import DTYPES, allows_tf32, translate
from ._gpus import fallbacks, plans
from ._native import Call, Gpu

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_LONG_WAY = ""


class _Plan(NamedTuple):
    gpu: Gpu
    call: Call
    ordinal: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    scratch_bytes: int


def is_watched() -> bool:
    """Whether a compiler, tracer, mode or transform must see the operators that run."""
    return bool(
        is_dynamo_compiling()
        or _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def _plan(x: Tensor, w: Tensor, bias: Tensor | None, is_linear: bool, tuned_only: bool) -> _Plan | str:
    """A plan, or the reason to leave such calls to PyTorch, or _LONG_WAY."""
    if x.device.type != _cuda.DEVICE_TYPE or x.dtype not in DTYPES or x.dim() == 0 or w.dim() != 2:
        return _LONG_WAY
    b = w.detach().mT if is_linear else w.detach()
    if (
        (b.shape[0], b.dtype, b.device) != (x.shape[-1], x.dtype, x.device)
        or x.numel() == 0
        or b.numel() == 0
    ):
        return _LONG_WAY
    if bias is not None and (bias.shape, bias.dtype, bias.device) != (b.shape[1:], x.dtype, x.device):
        return _LONG_WAY
    call, addresses, _ = translate(x.detach().reshape(-1, x.shape[-1]), b, None, bias, 1, 0)
    if addresses != (x.data_ptr(), w.data_ptr(), 0, 0 if bias is None else bias.data_ptr(), 0):
        return _LONG_WAY  # Something had to be copied.
    prepared = _gpus.prepare(x.get_device(), call, addresses, tuned_only)
    if isinstance(prepared, str):
        return prepared
    shape = (*x.shape[:-1], call.n)
    strides = torch.empty(shape, device="meta").stride()
    return _Plan(prepared[0], call, x.get_device(), shape, strides, prepared[1])


def product(x: Tensor, w: Tensor, bias: Tensor | None, is_linear: bool, tuned_only: bool) -> Tensor | None:
    """x @ w.T + bias if `is_linear`, and otherwise x @ w. None if the call must go the long way.

    It is one function because every further Python call adds to the host time of each product.
    """
    if is_watched() or type(x) not in PLAIN_TYPES or type(w) not in PLAIN_TYPES:
        return None
    dtype = x.dtype
    if _is_any_autocast_enabled() and dtype != torch.get_autocast_dtype(_cuda.DEVICE_TYPE):
        return None
    if dtype is torch.float32 and allows_tf32():
        return None
    try:
        key: tuple[object, ...]
        key = (
            x.shape,
            x.stride(),
            dtype,
            x.device,
            w.shape,
            w.stride(),
            w.dtype,
            w.device,
            is_linear,
            tuned_only,
        )
        x_address, w_address, bias_address = x.data_ptr(), w.data_ptr(), 0
        if bias is not None:
            if type(bias) not in PLAIN_TYPES or bias.is_neg():
                return None
            key += (bias.shape, bias.stride(), bias.dtype, bias.device)
            bias_address = bias.data_ptr()
    except RuntimeError:  # Sparse and nested tensors have no strides or address.
        return None
    if (x_address | w_address | bias_address) & 15:  # A plan holds for the best alignment.
        return None

    plan = plans.get(key)
    if plan is None:
        plan = _gpus.remember(key, _plan(x, w, bias, is_linear, tuned_only))
    if isinstance(plan, str):
        if plan == _LONG_WAY:
            return None
        fallbacks[plan] += 1
        return functional.linear(x, w, bias) if is_linear else torch.matmul(x, w)

    gpu, call, ordinal, shape, strides, scratch_bytes = plan
    if is_grad_enabled() and (
        x.requires_grad or w.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return None
    if ordinal != _cuda.current_device() or x.is_neg() or w.is_neg():
        return None
    d = _cuda.empty(shape, strides, dtype)
    scratch_address = 0
    if scratch_bytes:
        scratch = _cuda.empty((scratch_bytes,), (1,), torch.uint8)
        scratch_address = scratch.data_ptr()
    stream = _cuda.current_stream(ordinal)
    gpu.launch(
        call, x_address, w_address, 0, bias_address, d.data_ptr(), scratch_address, scratch_bytes, stream
    )
    return d
