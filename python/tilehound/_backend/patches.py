"""Turns a patch embedding into a product. cuDNN pads an image's 3 channels, and takes much longer."""

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from .graph import arguments, insert_traced, replace, sample, value

_ALIGNMENT = 8  # Elements in the 16 bytes that the fast kernels load at a time.


def _embed(is_contiguous: bool, x: Tensor, w: Tensor, bias: Tensor | None = None) -> tuple[Tensor]:
    _, channels, height, width = w.shape
    rows, columns = x.shape[2] // height, x.shape[3] // width
    x = x[:, :, : rows * height, : columns * width].unflatten(3, (-1, width)).unflatten(2, (-1, height))
    factors = x.permute(0, 2, 4, 1, 3, 5).reshape(-1, channels * height * width), w.flatten(1)
    padding = -factors[0].shape[1] % _ALIGNMENT
    patches, w = (functional.pad(each, (0, padding)) if padding else each for each in factors)
    y = functional.linear(patches, w, bias).unflatten(0, (-1, rows, columns)).permute(0, 3, 1, 2)
    return (y.contiguous() if is_contiguous else y,)


def unfold_patches(convolution: Node) -> None:
    """Leaves it as it is unless its windows lie side by side, on a 16-bit image of few channels."""
    given, y = arguments(convolution), sample(convolution)
    x, w = value(given["input"]), value(given["weight"])
    if not all(isinstance(size, int) for size in (*x.shape[1:], *w.shape)) or x.dim() != 4:
        return
    is_plain = not given["transposed"] and not any(given["padding"]) and given["groups"] == 1
    tiles_image = list(given["stride"]) == list(w.shape[2:]) and set(given["dilation"]) == {1}
    is_padded = x.shape[1] < _ALIGNMENT and y.dtype in (torch.float16, torch.bfloat16)
    if is_plain and tiles_image and is_padded and not len(w) % _ALIGNMENT:
        inputs = filter(None, (given["input"], given["weight"], given["bias"]))
        (embedded,) = insert_traced(convolution, lambda *each: _embed(y.is_contiguous(), *each), *inputs)
        replace(convolution, embedded)
