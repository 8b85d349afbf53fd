"""FP8 weights with a scale for each square of 128, as transformers keeps them."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _gpus
from ._product import BLOCK

FP8 = torch.float8_e4m3fn
_FEW_TOKENS = 8  # For which a product quantises in its one launch, and needs no scratch memory.
_MOST_IN_SCRATCH = 40 << 20  # Elements. A kernel is chosen for up to half as many more, and may use 64 MiB.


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
    largest = torch.linalg.vector_norm(blocks, torch.inf, 2, keepdim=True, dtype=torch.float32).clamp_min(
        1e-20
    )
    # A number on either side of / would be made a reciprocal, which rounds otherwise than the kernels do.
    most = torch.full_like(largest, torch.finfo(FP8).max)
    return (blocks * (most / largest)).to(FP8).flatten(1), (largest / most)[..., 0]


def quantises_itself(m: int, k: int) -> bool:
    """Whether the product of so large an input does, outside a compiler."""
    return m <= _FEW_TOKENS or (m * k <= _MOST_IN_SCRATCH and not _gpus.constraints().sms)


def as_operand(rows: Tensor) -> tuple[Tensor, Tensor | None]:
    """The `a` and `scale_a` of a product. Without scales, the product quantises the rows itself."""
    if is_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # It is slow to import.

        # Inductor quantises in the kernel that makes the rows, and once for all the layers that read them.
        by_product = statically_known_true(rows.shape[0] <= _FEW_TOKENS)
    else:
        by_product = quantises_itself(*rows.shape)
    return (rows, None) if by_product else quantise(rows)
