"""Whether the kernels that only Hopper has take a layer's tensors, asked in a way that a compiler can trace.

A layer that asks first keeps its stock code where they do not, which is faster than an operator's fallback.
"""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from . import _cuda, _gpus
from ._attention_operator import Attention, options_of, read_attention, tensors_of
from ._dispatch import dtype_of, is_ordinary, why_not_taken
from ._launch import Call, remember, supported_call


def _is_hopper(ordinal: int) -> bool:
    return _cuda.is_hopper(ordinal)


def takes_heads(dtype: torch.dtype, size: int) -> bool:
    if (key := (read_attention, dtype, size)) not in _gpus.plans:
        q = torch.empty((1, 1, 1, size), dtype=dtype, device="meta")
        call = Attention(q, q, q, None, False, False, 0, False)
        remember(key, isinstance(supported_call(read_attention, options_of(call), tensors_of(call)), Call))
    return bool(_gpus.plans.get(key))


for _constant in (_is_hopper, takes_heads):
    torch.compiler.assume_constant_result(_constant)  # The compiler calls it once, while it traces.


def why_not_hopper(first: Tensor, *others: Tensor | None) -> str | None:
    """Why the kernels that only that GPU has cannot take these tensors, whatever their types and sizes."""
    if not is_ordinary(first, *others):
        return "tensor"
    if first.device.type != _cuda.DEVICE_TYPE or any(
        each is not None and each.device != first.device for each in others
    ):
        return "device"
    return None if _is_hopper(first.get_device()) else "no_kernel"


def why_not_attention(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    reason = why_not_hopper(q, k, v) or why_not_taken(q, k, v)
    if reason is None and (
        v.shape[-1] != q.shape[-1] or not takes_heads(dtype_of(q), int(guard_scalar(q.shape[-1])))
    ):
        return "dtype" if dtype_of(q) == torch.float32 else "shape"
    return reason
