"""What PyTorch computes of a fused product that no kernel takes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ._epilogues import activate, activation_gradient
from ._fp8 import quantise
from ._native import SCALING_BLOCK, SCALING_DYNAMIC
from ._product import BLOCK, Operands, Recipe, scales_of


def group_rows(offsets: Tensor, rows: int) -> Iterator[slice]:
    """Each group's, clamped as the kernels do. It waits for the GPU."""
    start = 0
    for stated in offsets.tolist():
        end = max(start, min(stated, rows))
        yield slice(start, end)
        start = end


def _spread(scales: Tensor, blocks: tuple[int, ...], shape: torch.Size) -> Tensor:
    """One for each element, or for each along which they vary."""
    for dim, block in enumerate(blocks):
        scales = scales.repeat_interleave(block, dim).narrow(dim, 0, shape[dim]) if block > 1 else scales
    return scales


def compute_with_pytorch(d: Tensor, operands: Operands, recipe: Recipe) -> Tensor:
    """Writes the result into `d`. FP8 is multiplied as float32."""
    a, w, c, bias, _, _, offsets = operands[:7]
    if operands.w_up is not None:
        w = torch.cat([w, operands.w_up])
    if bias is not None and operands.bias_up is not None:
        bias = torch.cat([bias, operands.bias_up])
    b = w.mT
    scales = scales_of(operands)
    if scales is not None and scales.scaling == SCALING_DYNAMIC:
        a, found = quantise(a)
        scales = scales._replace(scaling=SCALING_BLOCK, a=found)
    block = BLOCK if scales is not None and scales.scaling == SCALING_BLOCK else 1
    if scales is not None:
        a = a.float() * _spread(scales.a, (1, block), a.shape)
    for group, rows in enumerate([slice(None)] if offsets is None else group_rows(offsets, a.shape[0])):
        weight = b if offsets is None else b[group]
        if scales is not None:
            weight = weight.float() * _spread(scales.b[group], (block, block), weight.shape)
        product = torch.matmul(a[rows], weight, out=a.new_empty(0))  # Autocast leaves `out` calls alone.
        if bias is not None:
            product += bias if offsets is None else bias[group]
        if recipe.is_backward and c is not None:
            d[rows] = activation_gradient(product, c[rows], str(recipe.activation))
            continue
        product = activate(product, recipe.activation)
        if operands.column_scale is not None:
            product = product * operands.column_scale
        d[rows] = product if c is None else product + c[rows]
    return d
