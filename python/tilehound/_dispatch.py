"""What PyTorch's dispatcher would do before a product: autocast, and the tensors that are not ordinary."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from . import _cuda, _gpus
from ._launch import PLAIN_TYPES, SETTINGS

# Any other subclass, such as a distributed or quantised tensor, has its own idea of a product.
_KNOWN_TYPES = (*PLAIN_TYPES, FakeTensor, FunctionalTensor)


def dtype_of(tensor: Tensor) -> torch.dtype:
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
    return tensor.to(dtype_of(tensor))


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


def has_function_mode() -> bool:
    """A default device is a mode too, but one that only makes tensors."""
    return any(not isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def why_not_taken(first: Tensor, *others: Tensor | None) -> str | None:
    """Why tilehound cannot take these tensors, whatever their sizes."""
    if not is_ordinary(first, *others):
        return "tensor"
    for tensor in (first, *others):
        if tensor is None:
            continue
        if tensor.device.type != _cuda.DEVICE_TYPE or tensor.device != first.device:
            return "device"
        if dtype_of(tensor) not in SETTINGS or dtype_of(tensor) != dtype_of(first):
            return "dtype"
    return None


def count_fallback(reason: str) -> None:
    # A compiled graph that read the count would be compiled again whenever the count changed.
    if not torch.compiler.is_compiling():
        _gpus.fallbacks[reason] += 1


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
