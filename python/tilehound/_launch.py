"""The one route from a function on tensors to a native plan.

What types, sizes, strides and devices decide is planned once, and looked up. Eager inference comes here
directly, since PyTorch's dispatcher costs a Python operator several launches' time. Whatever the dispatcher
would act on sends a call through its operator, which comes here too.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from . import _cuda, _gpus, _native
from ._gpus import plans

PLAIN_TYPES = (Tensor, Parameter)
DTYPES = {
    torch.float16: _native.F16,
    torch.bfloat16: _native.BF16,
    torch.float32: _native.F32,
    torch.float8_e4m3fn: _native.E4M3,
    torch.float8_e5m2: _native.E5M2,
}
# PyTorch's settings that bear on a product of each type.
SETTINGS: dict[torch.dtype, Callable[[], Any]] = {
    torch.float16: torch._C._get_cublas_allow_fp16_reduced_precision_reduction,
    torch.bfloat16: torch._C._get_cublas_allow_bf16_reduced_precision_reduction,
    torch.float32: partial(torch._C._get_fp32_precision_getter, "cuda", "matmul"),
}
_MAX_PLANS = 8192  # About 10 MB. With more, all are forgotten, and made again as needed.

# What ../route.hpp asks at each call. The tensors of a torch.func transform have no memory, and so no plan.
WATCHERS = (
    torch._C._is_torch_function_mode_enabled,
    torch._C._len_torch_dispatch_stack,
    torch._C._is_tracing,
)
forward_ad = torch.autograd.forward_ad
is_grad_enabled = torch.is_grad_enabled
is_autocast_enabled = torch._C._is_any_autocast_enabled
_ROUTE = _native.Route(sys.modules[__name__])

Tensors: TypeAlias = tuple[Tensor | None, ...]


class Output(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Call(NamedTuple):
    """A call of the C API."""

    operation: str
    fields: dict[str, object]  # Of its struct, but for the pointers.
    places: dict[str, int]  # Of each operand, among the tensors and then the outputs.
    outputs: tuple[Output, ...]  # Without any, the result is the last of the tensors.
    tuned_only: bool = False


# From options and tensors to their call; or the reason to leave them to PyTorch; or None if the API cannot
# say how one of them lies. It looks only at types, sizes and strides, and raises ValueError for a malformed
# call.
Reader: TypeAlias = Callable[[Any, Tensors], Call | str | None]


class _Plan(NamedTuple):
    native: _native.Plan
    ordinal: int
    made: tuple[Output, ...]  # The outputs, and then any scratch memory.
    outputs: int


def is_watched() -> bool:
    """Whether a compiler, tracer, mode or transform must see the operators that run."""
    return is_dynamo_compiling() or _ROUTE.is_watched() or torch._C._are_functorch_transforms_active()


def is_cast(dtype: torch.dtype) -> bool:
    return dtype in SETTINGS and dtype != torch.get_autocast_dtype(_cuda.DEVICE_TYPE)


def forbids_split_k(dtype: torch.dtype) -> bool:
    return bool(SETTINGS.get(dtype, tuple)() == (False, False))


def is_constrained(dtype: torch.dtype) -> bool:
    """If so, whether a product is fused or left to PyTorch must not depend on its rows."""
    return any(_gpus.constraints()) or forbids_split_k(dtype)


def on_one_device(*tensors: Tensor) -> bool:
    """A meta tensor stands for one that is yet to be allocated."""
    devices = [each.device for each in tensors if each.device.type != "meta"]
    return all(each == devices[0] for each in devices)


def _with_addresses(call: Call, tensors: Sequence[Tensor | None]) -> dict[str, object]:
    """A tensor that is yet to be allocated gets one that is aligned, and its own."""
    addresses = [
        (place + 1) << 20 if each is None or each.is_meta else each.data_ptr()
        for place, each in enumerate((*tensors, *[None] * len(call.outputs)))
    ]
    return call.fields | {name: addresses[place] for name, place in call.places.items()}


def check(call: Call, tensors: Sequence[Tensor | None]) -> None:
    """Raises _native.Unsupported if no kernel takes it. Nothing is compiled."""
    _native.check(call.operation, _with_addresses(call, tensors))


def supported_call(read: Reader, options: object, tensors: Sequence[Tensor | None]) -> Call | str | None:
    call = read(options, tuple(tensors))
    if isinstance(call, Call):
        try:
            check(call, tensors)
        except _native.Unsupported:
            return None
    return call


def _copies(read: Reader, options: object, tensors: Tensors) -> list[int] | str:
    """The places of those tensors that have to be dense, or why that would not help."""
    tried = [None if each is None else each.new_empty(each.shape, device="meta") for each in tensors]
    if not isinstance(supported_call(read, options, tried), Call):
        return "dtype" if tensors[0] is not None and tensors[0].dtype == torch.float32 else "shape"
    for place, tensor in enumerate(tensors):
        dense, tried[place] = tried[place], tensor
        if tensor is not None and not isinstance(supported_call(read, options, tried), Call):
            tried[place] = dense
    return [place for place, tensor in enumerate(tensors) if tried[place] is not tensor]


def plan(read: Reader, options: object, tensors: Tensors, ordinal: int) -> _Plan | list[int] | str:
    """Or the places of the tensors to copy first, or the reason to leave such calls to PyTorch."""
    call = supported_call(read, options, tensors)
    if not isinstance(call, Call):
        return call or _copies(read, options, tensors)
    native = _gpus.plan(ordinal, call.operation, _with_addresses(call, tensors), call.places, call.tuned_only)
    if isinstance(native, str):
        return native
    scratch = [Output((native.scratch_bytes,), (1,), torch.uint8)] if native.scratch_bytes else []
    return _Plan(native, ordinal, (*call.outputs, *scratch), len(call.outputs))


def remember(key: tuple[object, ...], found: object) -> None:
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plans[key] = found


def plan_once(key: tuple[Any, ...], tensors: Any, eager: bool, learns: bool) -> object:
    """None if the call must go through its operator."""
    read, options = key[:2]
    if learns and not getattr(options, "tuned_only", False):
        return None  # Planning might compile a kernel that the operator has no use for.
    try:
        on_gpu = tensors[0].device.type == _cuda.DEVICE_TYPE
        found = plan(read, options, tensors, tensors[0].get_device()) if on_gpu else "device"
    except ValueError:
        if eager:
            return None
        raise
    remember(key, found)
    return found


def with_copies(tensors: Any, places: list[int]) -> Tensors:
    # Unlike contiguous(), this also sets the strides of sizes of 1, and moves a misplaced tensor.
    return tuple(
        each.new_empty(each.shape).copy_(each) if at in places else each for at, each in enumerate(tensors)
    )


def launch(read: Reader, options: object, tensors: Tensors, eager: bool = True) -> Any:
    """The result, a list of several, or the reason to leave the call to PyTorch, which is not yet counted.

    If `eager`, None for a call that must go through its operator. `options` are hashable.
    """
    return None if eager and is_dynamo_compiling() else _ROUTE.launch(read, options, tensors, eager)
