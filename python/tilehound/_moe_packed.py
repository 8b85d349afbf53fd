"""Packed experts. An operator sees their bytes, and a Packing that says how to read those."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _native
from ._dispatch import dtype_of, needs_gradient
from ._hopper import why_not_hopper
from ._moe_formula import Layer
from ._packed import HALF_TYPES, PackedWeight
from ._packed_layouts import Form, expand

_STRIP_ROWS = 16
_MXFP4 = {_native.PACKED_MXFP4, _native.PACKED_MXFP4_WIDE}


class Packing(NamedTuple):
    layout: int = _native.PACKED_NONE
    shapes: Sequence[int] = ()  # Of gate_up, and then of down.

    def forms(self, dtype: torch.dtype) -> tuple[Form, Form]:
        return Form(self.layout, tuple(self.shapes[:3]), dtype), Form(
            self.layout, tuple(self.shapes[3:]), dtype
        )


def packing_of(
    gate_up: Tensor | PackedWeight, down: Tensor | PackedWeight, dtype: torch.dtype
) -> Packing | None:
    """None if no kernel multiplies tokens of this type by the two."""
    if not isinstance(gate_up, PackedWeight) or not isinstance(down, PackedWeight):
        return None
    for each in (gate_up, down):
        has_kernel = each.format in ("mxfp4", "nvfp4", "fp8") or (
            each.format == "int4" and each.dtype == dtype
        )
        if not has_kernel or each.ndim != 3 or each.order is not None:
            return None
    if gate_up.layout == down.layout:
        return Packing(down.layout, (*gate_up.shape, *down.shape))
    both_are_mxfp4 = gate_up.layout in _MXFP4 and down.layout in _MXFP4  # The wide layout includes the other.
    return Packing(_native.PACKED_MXFP4_WIDE, (*gate_up.shape, *down.shape)) if both_are_mxfp4 else None


def has_packed_kernel(x: Tensor, expert_weights: Tensor, gate_up: PackedWeight, down: PackedWeight) -> bool:
    """For those who have a better way than to unpack them."""
    return (
        x.dtype in HALF_TYPES
        and dtype_of(x) == x.dtype
        and packing_of(gate_up, down, x.dtype) is not None
        and down.shape[1] % _STRIP_ROWS == down.shape[2] % _STRIP_ROWS == 0
        and why_not_hopper(x, down.data) is None
        and not needs_gradient(x, expert_weights)
    )


def unpacked(weight: Tensor | PackedWeight, dtype: torch.dtype) -> Tensor:
    from ._quantized.dense_view import dense  # That package imports this module.

    return dense(weight, dtype) if isinstance(weight, PackedWeight) else weight


def stand_in(weight: Tensor | PackedWeight, dtype: torch.dtype) -> Tensor:
    """For a packed weight, one of its shape that has no memory."""
    return (
        torch.empty(weight.shape, dtype=dtype, device="meta") if isinstance(weight, PackedWeight) else weight
    )


def with_stand_ins(layer: Layer, packing: Packing) -> Layer:
    """With weights that have their shapes and the type of x, and no memory."""
    if not packing.layout:
        return layer
    for data in (layer.gate_up, layer.down):
        if not data.is_meta and not layer.x.is_meta and data.device != layer.x.device:
            raise ValueError(f"x is on {layer.x.device}, and a packed weight on {data.device}")
    shapes = packing.shapes[:3], packing.shapes[3:]
    gate_up, down = (torch.empty(tuple(shape), dtype=layer.x.dtype, device="meta") for shape in shapes)
    return layer._replace(gate_up=gate_up, down=down)


def expanded(layer: Layer, packing: Packing) -> Layer:
    if not packing.layout:
        return layer
    forms = packing.forms(layer.x.dtype)
    gate_up, down = (expand(form, data, form.dtype) for form, data in zip(forms, layer[1:3], strict=True))
    return layer._replace(gate_up=gate_up, down=down)
