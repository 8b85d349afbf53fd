"""FP8 weights with a scale for each square of 128, as transformers keeps them."""

from typing import Any

import torch
from torch import Tensor

from ._product import BLOCK

FP8 = torch.float8_e4m3fn


def has_block_scales(module: Any, weight: Tensor, scales: Tensor) -> bool:
    """Whether a kernel takes this weight of an FP8Linear or FP8Experts."""
    return (
        (weight.dtype, scales.dtype, module.activation_scheme) == (FP8, torch.float32, "dynamic")
        and tuple(module.block_size or ()) == (BLOCK, BLOCK)
        and weight.shape[-1] % BLOCK == 0
    )


def quantise(rows: Tensor) -> tuple[Tensor, Tensor]:
    """In FP8, and the scale of each block of each row."""
    blocks = rows.unflatten(1, (-1, BLOCK))
    largest = torch.linalg.vector_norm(blocks, torch.inf, 2, keepdim=True, dtype=torch.float32)
    scales = largest.clamp_min(1e-20) / torch.finfo(FP8).max
    return (blocks / scales).to(FP8).flatten(1), scales[..., 0]
