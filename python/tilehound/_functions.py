"""matmul, addmm and linear: PyTorch's rules for shapes and types, around tilehound::gemm.

What tilehound cannot take goes to PyTorch unchanged, and so does a malformed call, for PyTorch's own error.
"""

import math

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.nn import functional

from . import _cuda, _gpus
from ._calls import DTYPES, dense_linear
from ._operator import gemm, gemm_into
from ._short_path import PLAIN_TYPES, is_watched, product

# Any other subclass, such as a distributed or quantised tensor, has its own idea of a product.
_KNOWN_TYPES = (*PLAIN_TYPES, FakeTensor, FunctionalTensor)


def _dtype_of(tensor: Tensor) -> torch.dtype:
    """As a product sees it: under autocast, the type that it is cast to."""
    device_type = "cuda" if tensor.is_cuda else "cpu"
    if (
        torch.is_autocast_enabled(device_type)
        and tensor.is_floating_point()
        and tensor.dtype != torch.float64
    ):
        return torch.get_autocast_dtype(device_type)
    return tensor.dtype


def autocast(tensor: Tensor) -> Tensor:
    return tensor.to(_dtype_of(tensor))


def is_ordinary(*tensors: Tensor | None) -> bool:
    """Whether tilehound's operators may be called on these, here."""
    # They have no forward derivative or batching rule, and TorchScript could not load them elsewhere.
    if (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    ):
        return False
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _KNOWN_TYPES or tensor.layout != torch.strided or tensor.is_nested
        ):
            return False
    return True


def _objection(first: Tensor, *others: Tensor | None) -> str | None:
    """Why tilehound cannot take these tensors, whatever their sizes."""
    if not is_ordinary(first, *others):
        return "tensor"
    for tensor in (first, *others):
        if tensor is None:
            continue
        if tensor.device.type != _cuda.DEVICE_TYPE or tensor.device != first.device:
            return "device"
        if _dtype_of(tensor) not in DTYPES or _dtype_of(tensor) != _dtype_of(first):
            return "dtype"
    return None


def count_fallback(reason: str) -> None:
    # A compiled graph that read the count would be compiled again whenever the count changed.
    if not torch.compiler.is_compiling():
        _gpus.fallbacks[reason] += 1


def as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _as_factors(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """torch.matmul's operands as two matrices or two batches, and its result's shape."""
    if b.dim() <= 2:
        return as_rows(a), b if b.dim() == 2 else b.unsqueeze(1), (*a.shape[:-1], *b.shape[1:])
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], b.shape[-1])

    def as_batch(tensor: Tensor) -> Tensor:
        return tensor.expand(*batch, *tensor.shape[-2:]).reshape(math.prod(batch), *tensor.shape[-2:])

    return as_batch(a if a.dim() > 1 else a.unsqueeze(0)), as_batch(b), shape


def _can_multiply(a: Tensor, b: Tensor) -> bool:
    return a.dim() > 0 and b.dim() > 0 and a.shape[-1] == b.shape[-2 if b.dim() > 1 else 0]


def _matmul_into(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    reason = _objection(a, b, out) or (None if _can_multiply(a, b) else "shape")
    if reason is None and not a.dtype == b.dtype == out.dtype == _dtype_of(a):
        reason = "dtype"  # Autocast does not apply to a call with `out`.
    if (
        reason is None
        and torch.is_grad_enabled()
        and (a.requires_grad or b.requires_grad or out.requires_grad)
    ):
        reason = "tensor"
    if reason is not None:
        count_fallback(reason)
        return torch.matmul(a, b, out=out)

    left, right, shape = _as_factors(a, b)
    if out.shape != shape:
        out.resize_(shape)
    if not _can_write_directly(out, a, b):
        return out.copy_(gemm(left, right, None, None, 1.0, 0.0, False).view(shape))
    gemm_into(out.view(*left.shape[:-1], right.shape[-1]), left, right, None, None, 1.0, 0.0, False)
    torch.autograd.graph.increment_version(out)
    return out


def _can_write_directly(out: Tensor, a: Tensor, b: Tensor) -> bool:
    if is_watched() or any(type(tensor) not in PLAIN_TYPES or tensor.is_neg() for tensor in (out, a, b)):
        return False
    return out.is_contiguous() and out.untyped_storage().data_ptr() not in (
        a.untyped_storage().data_ptr(),
        b.untyped_storage().data_ptr(),
    )


def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """As torch.matmul."""
    if out is not None:
        return _matmul_into(a, b, out)
    result = product(a, b, None, False, False)
    if result is not None:
        return result
    reason = _objection(a, b) or (None if _can_multiply(a, b) else "shape")
    if reason is not None:
        count_fallback(reason)
        return torch.matmul(a, b)
    left, right, shape = _as_factors(autocast(a), autocast(b))
    return gemm(left, right, None, None, 1.0, 0.0, False).view(shape)


def addmm(c: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """As torch.addmm: beta * c + alpha * a @ b."""
    reason = _objection(a, b, c) or (None if a.dim() == b.dim() == 2 and _can_multiply(a, b) else "shape")
    if reason is not None:
        count_fallback(reason)
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    c, a, b = autocast(c), autocast(a), autocast(b)
    if beta == 1 and c.shape == b.shape[1:]:
        return gemm(a, b, None, c, float(alpha), 0.0, False)
    return gemm(a, b, c.expand(a.shape[0], b.shape[1]), None, float(alpha), float(beta), False)


def _why_no_winner(ordinal: int, dtype: torch.dtype, m: int, n: int, k: int, has_bias: bool) -> str | None:
    return _gpus.why_no_winner(
        ordinal, dense_linear(dtype, m, n, k), _gpus.Addresses(bias=256 if has_bias else 0)
    )


torch.compiler.assume_constant_result(_why_no_winner)  # The compiler calls it once, while it traces.


def objection_to_linear(x: Tensor, w: Tensor, bias: Tensor | None, tuned_only: bool) -> str | None:
    reason = _objection(x, w, bias)
    if reason is not None:
        return reason
    if (
        x.dim() == 0
        or w.dim() != 2
        or x.shape[-1] != w.shape[1]
        or (bias is not None and bias.shape != w.shape[:1])
    ):
        return "shape"
    # Deciding here leaves an untuned layer wholly to PyTorch, its compiler included. With symbolic sizes, the
    # operator decides at each call.
    m, n, k = math.prod(x.shape[:-1]), w.shape[0], w.shape[1]
    if tuned_only and has_static_value(m) and has_static_value(n) and has_static_value(k):
        return _why_no_winner(x.get_device(), _dtype_of(x), int(m), int(n), int(k), bias is not None)
    return None


def lasting_objection(x: Tensor, w: Tensor, bias: Tensor | None) -> str:
    """Why no good winner takes a linear layer's calls of this size. "" if one may."""
    key = (x.numel(), w.shape, _dtype_of(x), x.device, bias is None)
    reason: str | None = _gpus.plans.get(key)
    if reason is not None:
        return reason
    if objection_to_linear(x, w, bias, False) is not None:
        return ""
    return _gpus.remember(key, objection_to_linear(x, w, bias, True) or "")


def linear_by_operator(
    x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None, tuned_only: bool
) -> Tensor:
    """x @ w.T + bias + residual, the long way."""
    reason = objection_to_linear(x, w, bias, tuned_only)
    if reason is not None:
        count_fallback(reason)
        result = functional.linear(x, w, bias)
        return result if residual is None else result + residual

    x, w, bias = autocast(x), autocast(w), None if bias is None else autocast(bias)
    shape = (*x.shape[:-1], w.shape[0])
    if (
        residual is not None
        and _objection(x, residual) is None
        and residual.dtype == x.dtype
        and residual.shape == shape
    ):
        result, residual = gemm(as_rows(x), w.mT, as_rows(residual), bias, 1.0, 1.0, tuned_only), None
    else:
        result = gemm(as_rows(x), w.mT, None, bias, 1.0, 0.0, tuned_only)
    if x.dim() != 2:  # PyTorch's own result for a matrix is no view, and so may be detached in place.
        result = result.view(shape)
    return result if residual is None else result + residual
