"""What the package needs of PyTorch's CUDA state.

These are the functions that Inductor's generated code calls. Their public forms build Python objects, and
together cost more than a launch.
"""

import functools
from collections.abc import Callable

import torch

DEVICE_TYPE = "cuda"

# A PyTorch without CUDA lacks the first two, and has no tensor for which they would be called.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream
)

# From sizes, strides and a type, on the current device.
empty: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


@functools.cache
def is_hopper(ordinal: int) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(ordinal) == (9, 0)
