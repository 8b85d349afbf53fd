"""Packed experts. An operator sees their bytes, and a Packing that says how to read those."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _native
from ._moe_formula import Layer
from ._packed import HALF_TYPES, PackedWeight, multiplies
from ._packed_layouts import STRIP_ROWS, Form, expand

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
        has_kernel = multiplies(each, dtype) and each.format not in ("lossless", "2:4")
        if not has_kernel or each.ndim != 3 or each.order is not None:
            return None
    if gate_up.layout == down.layout:
        return Packing(down.layout, (*gate_up.shape, *down.shape))
    both_are_mxfp4 = gate_up.layout in _MXFP4 and down.layout in _MXFP4  # The wide layout includes the other.
    return Packing(_native.PACKED_MXFP4_WIDE, (*gate_up.shape, *down.shape)) if both_are_mxfp4 else None


def is_one_layer(gate_up: Tensor | PackedWeight, down: Tensor | PackedWeight, dtype: torch.dtype) -> bool:
    """Whether the layer's kernels take these weights with tokens of this type."""
    if isinstance(gate_up, Tensor) and isinstance(down, Tensor):
        return dtype in HALF_TYPES and dtype == gate_up.dtype == down.dtype
    is_whole_strips = down.shape[1] % STRIP_ROWS == down.shape[2] % STRIP_ROWS == 0
    return is_whole_strips and packing_of(gate_up, down, dtype) is not None


def as_stored(weight: Tensor | PackedWeight) -> Tensor | PackedWeight:
    """One that stayed dense is an ordinary tensor."""
    return weight.data if isinstance(weight, PackedWeight) and weight.is_dense else weight


def unpacked(weight: Tensor | PackedWeight, dtype: torch.dtype) -> Tensor:
    return weight.unpack(dtype) if isinstance(weight, PackedWeight) else weight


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
