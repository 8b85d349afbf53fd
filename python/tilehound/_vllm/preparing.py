"""Compiles kernels while the server starts, so that no request waits for one."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from .. import _launch, _native
from .._launch import Call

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


def in_place(call: Call, tensors: Sequence[Tensor | None]) -> Call | str:
    """For a Reader whose tensors must never be copied to make them fit: a cache, or an output."""
    try:
        _launch.check(call, tensors)
    except _native.Unsupported:
        return "shape"
    return call
