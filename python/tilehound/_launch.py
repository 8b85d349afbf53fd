"""The one route from a function on tensors to a native plan.

What types, sizes, strides and devices decide is planned once, and looked up. Eager inference comes here
directly, since PyTorch's dispatcher costs a Python operator several launches' time. Whatever the dispatcher
would act on sends a call through its operator, which comes here too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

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

from . import _cuda, _gpus, _native
from ._gpus import plans

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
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
_TENSORS = _native.Tensors(*PLAIN_TYPES)

Tensors: TypeAlias = tuple[Tensor | None, ...]


class Output(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Call(NamedTuple):
    """A call of the C API."""

    operation: str
    fields: dict[str, object]  # Of its struct, but for the pointers.
    places: dict[str, int]  # Of each operand, among the tensors and then the output.
    output: Output | None  # None if it is one of the tensors.
    tuned_only: bool = False


# From options and tensors to their call; or the reason to leave them to PyTorch; or None if the API cannot
# say how one of them lies. It looks only at types, sizes and strides, and raises ValueError for a malformed
# call.
Reader: TypeAlias = Callable[[Any, Tensors], Call | str | None]


class _Plan(NamedTuple):
    native: _native.Plan
    ordinal: int
    output: Output | None
    scratch: Output | None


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


def on_one_device(*tensors: Tensor) -> bool:
    """A meta tensor stands for one that is yet to be allocated."""
    devices = [each.device for each in tensors if each.device.type != "meta"]
    return all(each == devices[0] for each in devices)


def _with_addresses(call: Call, tensors: Sequence[Tensor | None]) -> dict[str, object]:
    """A tensor that is yet to be allocated gets one that is aligned, and its own."""
    addresses = [
        (place + 1) << 20 if each is None or each.is_meta else each.data_ptr()
        for place, each in enumerate((*tensors, None))
    ]
    return call.fields | {name: addresses[place] for name, place in call.places.items()}


def _supported_call(read: Reader, options: object, tensors: Sequence[Tensor | None]) -> Call | str | None:
    call = read(options, tuple(tensors))
    if isinstance(call, Call):
        try:
            _native.check(call.operation, _with_addresses(call, tensors))
        except _native.Unsupported:
            return None
    return call


def _copies(read: Reader, options: object, tensors: Tensors) -> list[int] | str:
    """The places of those tensors that have to be dense, or why that would not help."""
    tried = [None if each is None else each.new_empty(each.shape, device="meta") for each in tensors]
    if not isinstance(_supported_call(read, options, tried), Call):
        return "dtype" if tensors[0] is not None and tensors[0].dtype == torch.float32 else "shape"
    for place, tensor in enumerate(tensors):
        dense, tried[place] = tried[place], tensor
        if tensor is not None and not isinstance(_supported_call(read, options, tried), Call):
            tried[place] = dense
    return [place for place, tensor in enumerate(tensors) if tried[place] is not tensor]


def plan(read: Reader, options: object, tensors: Tensors, ordinal: int) -> _Plan | list[int] | str:
    """Or the places of the tensors to copy first, or the reason to leave such calls to PyTorch."""
    call = _supported_call(read, options, tensors)
    if not isinstance(call, Call):
        return call or _copies(read, options, tensors)
    native = _gpus.plan(ordinal, call.operation, _with_addresses(call, tensors), call.places, call.tuned_only)
    if isinstance(native, str):
        return native
    scratch = Output((native.scratch_bytes,), (1,), torch.uint8) if native.scratch_bytes else None
    return _Plan(native, ordinal, call.output, scratch)


def remember(key: tuple[object, ...], found: object) -> None:
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plans[key] = found


def launch(read: Reader, options: object, tensors: Any, eager: bool = True) -> Tensor | str | None:
    """The result, or the reason to leave the call to PyTorch, which is not yet counted.

    If `eager`, None for a call that must go through its operator. `options` are hashable. It is one function
    because every further Python call adds to the host time of each launch.
    """
    if eager and is_dynamo_compiling():
        return None
    layout = _TENSORS.layout(tensors)
    if layout is None:
        return (
            None if eager else "shape"
        )  # An operator sees only plain tensors, but an empty one has no memory.
    first = tensors[0]
    dtype = first.dtype
    if eager and (
        is_watched()
        or (
            _is_any_autocast_enabled()
            and dtype in SETTINGS
            and dtype != torch.get_autocast_dtype(_cuda.DEVICE_TYPE)
        )
    ):
        return None

    learns = eager and is_grad_enabled() and _TENSORS.any_requires_grad(tensors)
    key = (read, options, layout, SETTINGS.get(dtype, tuple)())
    found = plans.get(key)
    if found is None:
        if learns and not getattr(options, "tuned_only", False):
            return None  # Planning might compile a kernel that the operator has no use for.
        try:
            on_gpu = first.device.type == _cuda.DEVICE_TYPE
            found = plan(read, options, tensors, first.get_device()) if on_gpu else "device"
        except ValueError:
            if eager:
                return None
            raise
        remember(key, found)
    if type(found) is str:
        return found
    if learns:
        return None
    if type(found) is list:
        dense = (
            each.new_empty(each.shape).copy_(each) if at in found else each for at, each in enumerate(tensors)
        )
        return launch(read, options, tuple(dense), eager)

    native, ordinal, output, scratch = found
    empty = _cuda.empty if ordinal == _cuda.current_device() else partial(_empty_beside, first)
    result: Tensor = empty(*output) if output else tensors[-1]
    # Freeing the scratch memory at once is safe: the allocator reuses it only for later work on this stream.
    try:
        native.run(_TENSORS, (*tensors, result, scratch and empty(*scratch)), _cuda.current_stream(ordinal))
    except _native.Refusal:
        if _gpus.constraints().batch_invariant:
            raise
        return "no_kernel"
    return result


def _empty_beside(
    other: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    return other.new_empty_strided(shape, strides, dtype=dtype)
