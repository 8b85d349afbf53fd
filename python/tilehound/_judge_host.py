"""What the referee needs of PyTorch to judge a callable: memory, calls on tensors, and graphs."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

Kernel: TypeAlias = Callable[..., Tensor]
Views: TypeAlias = list[tuple[int, list[int], list[int]]]  # TensorViews, of src/ops/trial.hpp.


class WrongResult(Exception):
    """The callable returned something that cannot be compared."""


class Host:
    """Its methods serve `Loan::arena`, `Track::capture` and `Callable`, and work on the current stream."""

    def __init__(self, fn: Kernel, baseline: Kernel, dtype: torch.dtype, device: str) -> None:
        self._fn, self._baseline = fn, baseline
        self._arena = torch.empty(0, dtype=dtype, device=device)
        self._timed_results: dict[int, Tensor] = {}

    def reserve(self, size: float) -> int:
        # PyTorch owns the operands, so those that a traceback or the callable keeps stay readable.
        if size > self._arena.nbytes:
            self._arena = self._arena.new_empty(int(size) // self._arena.itemsize + 1)
        return self._arena.data_ptr()

    def _tensors(self, views: Views) -> list[Tensor]:
        start, unit = self._arena.data_ptr(), self._arena.itemsize
        return [self._arena.as_strided(sizes, strides, (at - start) // unit) for at, sizes, strides in views]

    def run(self, views: Views) -> None:
        *inputs, output = self._tensors(views)
        # The allocator gives this block to the next tensor of its size, which is likely the result.
        torch.full_like(output, torch.nan)
        result = self._fn(*inputs)
        if _kind(result) != _kind(output):
            raise WrongResult(f"it returned {_kind(result)}; expected a tensor of {_kind(output)}")
        output.copy_(result)

    def timed_calls(self, sets: list[Views]) -> tuple[Callable[[int], None], Callable[[int], None]]:
        inputs = [self._tensors(views[:-1]) for views in sets]

        def timed(fn: Kernel, results: dict[int, Tensor]) -> Callable[[int], None]:
            def call(index: int) -> None:
                results[index] = fn(*inputs[index])  # Kept, so that each call writes to its own memory.

            for each in inputs:
                fn(*each)  # Compiles, autotunes and loads, which a capture forbids.
            return call

        return timed(self._fn, self._timed_results), timed(self._baseline, {})

    def copy_timed_result(self, views: Views) -> None:
        self._tensors(views)[-1].copy_(self._timed_results[0])

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            enqueue()
        return graph.replay


def _kind(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{tuple(value.shape)} {value.dtype} on {value.device}"
    return type(value).__name__
