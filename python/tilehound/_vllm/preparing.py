"""Compiles kernels while the server starts, so that no request waits for one."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import RowParallelLinear

from .. import _cuda, _launch, _native
from .._decode.stock import UnfusedError
from .._launch import Call, Reader, Tensors

TYPE_NAMES = {_native.F16: "f16", _native.BF16: "bf16", _native.F32: "f32"}  # In a problem.

_compilers = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "tilehound")
_pending: list[Future[Any]] = []


def sizes_up_to(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on, and `most`. A first guess serves all sizes from one to the next."""
    rungs = {rung << shift for shift in range(most.bit_length()) for rung in (1, 3)}
    return sorted({size for size in rungs if size < most} | {most})


def start(work: Callable[..., Any], *arguments: Any) -> Future[Any]:
    _pending.append(_compilers.submit(work, *arguments))
    return _pending[-1]


def finish() -> None:
    """Before a capture, which another thread's calls of the driver could break."""
    while _pending:
        _pending.pop().result()


def plain(parameter: Tensor | None) -> Any:
    """vLLM's parameters are of subclasses, which a plan does not take."""
    with torch._C.DisableTorchFunctionSubclass():
        return None if parameter is None else parameter.data


def weight_of(layer: Any) -> Tensor:
    """Raises UnfusedError. A model may drop a weight of which it has made another."""
    weight: Tensor | None = plain(getattr(layer, "weight", None))
    if weight is None or weight.device.type != _cuda.DEVICE_TYPE or weight.dim() != 2:
        raise UnfusedError("its weight is not a matrix on the GPU")
    return weight


def methods_of(layer: Any) -> set[str]:
    """The names of the classes that lie around a quantised layer's kernel."""
    return {
        type(each).__name__ for each in (layer.quant_method, getattr(layer, "scheme", layer.quant_method))
    }


def bias_of(layer: Any) -> Any:
    """The one that a linear layer gives to its product."""
    if getattr(layer, "skip_bias_add", False) or (isinstance(layer, RowParallelLinear) and layer.tp_rank > 0):
        return None
    return plain(getattr(layer, "bias", None))


def call_of(read: Reader, options: object, tensors: Tensors) -> Call:
    """Raises UnfusedError."""
    try:
        call = _launch.supported_call(read, options, tensors)
    except ValueError:
        call = None
    if not isinstance(call, Call):
        raise UnfusedError("no kernel takes such sizes or types")
    return call


def in_place(call: Call, tensors: Sequence[Tensor | None]) -> Call | str:
    """For a Reader whose tensors must never be copied to make them fit: a cache, or an output."""
    try:
        _launch.check(call, tensors)
    except _native.Unsupported:
        return "shape"
    return call
