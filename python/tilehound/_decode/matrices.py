"""The weights of linear layers as a decoding step takes them: dense, packed, or in FP8."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._fp8 import FP8
from .._library_layers import is_fp8_layer
from .._moe_formula import Gate
from .._moe_gate import noted_gate
from .._packed_layouts import Form, matrix_bytes
from .._product import BLOCK
from .._quantized.layer import is_packed_linear, multiplies
from .._transformers import NAME
from .stock import require

_MXFP4 = {_native.PACKED_MXFP4, _native.PACKED_MXFP4_WIDE}  # The second reads the bytes of both.
_EXPERTS = (NAME, "eager", "auto", "grouped_mm", "batched_mm")
_NOT_HERE = "its experts are not all here"


class Matrix(NamedTuple):
    data: Tensor  # From its first byte on.
    shape: tuple[int, ...]
    dtype: torch.dtype  # Of its inputs.
    layout: int = _native.PACKED_NONE
    scaling: int = _native.SCALING_NONE
    scales: Tensor | None = None

    def split(self, heights: list[int]) -> list["Matrix"]:
        """Packed, each must be whole strips, and with block scales whole blocks."""
        parts, data, scales, k = [], self.data, self.scales, self.shape[1]
        for rows in heights:
            parts.append(self._replace(data=data, shape=(rows, k), scales=scales))
            if scales is not None and self.scaling != _native.SCALING_TENSOR:
                scales = scales[rows // BLOCK if self.scaling == _native.SCALING_BLOCK else rows :]
            data = data[matrix_bytes(Form(self.layout, (rows, k), self.dtype)) if self.layout else rows :]
        return parts


class Experts(NamedTuple):
    router: Tensor
    pair: Tensor  # Each expert's gate is before its up.
    down: Tensor
    top: int
    renormalise: bool

    def fields(self) -> dict[str, int]:
        return {"experts": len(self.router), "top": self.top, "renormalise": int(self.renormalise)}

    def matrices(self) -> dict[str, Matrix]:
        """The router, and the first of the experts, which the others follow. Raises UnfusedError."""
        (count, hidden), inner = self.router.shape, self.down.shape[-1]
        whole = (count, 2 * inner, hidden), (count, hidden, inner)
        require((self.pair.shape, self.down.shape) == whole, _NOT_HERE)
        shapes = {"router": (count, hidden), "gate": (inner, hidden), "down": (hidden, inner)}
        return {
            name: Matrix(each, shapes[name], each.dtype)
            for name, each in zip(shapes, (self.router, self.pair, self.down), strict=True)
        }


def fp8_matrix(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Matrix:
    """The shape of its scales tells what each is for. Raises UnfusedError."""
    n, k = weight.shape
    scalings = {
        (n,): _native.SCALING_ROW,
        (n, 1): _native.SCALING_ROW,
        (n / BLOCK, k / BLOCK): _native.SCALING_BLOCK,
    }
    scaling = (
        _native.SCALING_TENSOR
        if scales.numel() == 1 and (n, k) != (BLOCK, BLOCK)
        else scalings.get(tuple(scales.shape))
    )
    require(
        (weight.dtype, scales.dtype) == (FP8, torch.float32) and scaling,
        f"its FP8 weights are not e4m3 with an f32 scale for the whole, each row or each {BLOCK} x {BLOCK}",
    )
    return Matrix(weight, (n, k), dtype, scaling=scaling or 0, scales=scales)


def matrix_of(linear: Any, dtype: torch.dtype | None = None) -> Matrix:
    """An FP8 layer takes inputs of any type, and gets `dtype`. Raises UnfusedError."""
    while "base_layer" in linear._modules:  # Of an adapter that is idle.
        linear = linear.base_layer
    if dtype is not None and is_fp8_layer(linear):
        return fp8_matrix(linear.weight, linear.weight_scale_inv, dtype)
    if not is_packed_linear(linear):
        return Matrix(linear.weight, tuple(linear.weight.shape), linear.weight.dtype)
    packed = linear.packed
    require(packed.order is None, "a layer reads its input in another order, as GPTQ's may")
    require(multiplies(packed, linear.compute_dtype), f"its packed weights take no {linear.compute_dtype}")
    return Matrix(packed.data, packed.shape, linear.compute_dtype, packed.layout)


def experts_of(block: Any) -> Experts:
    """Raises UnfusedError."""
    experts, router = block.experts, block.gate
    implementation = experts.config._experts_implementation
    require(implementation in _EXPERTS, f'its experts are "{implementation}"')
    pair, down = map(experts._parameters.get, ("gate_up_proj", "down_proj"))
    require(pair is not None and down is not None, "its experts are packed")
    require(noted_gate(experts) in (Gate(), Gate("geglu_tanh")), "its experts have another activation")
    require(not getattr(experts, "_is_expert_parallel", False), _NOT_HERE)
    return Experts(router.weight, pair, down, router.top_k, bool(getattr(router, "norm_topk_prob", True)))


def format_fields(matrices: Sequence[Matrix]) -> dict[str, int]:
    """Those of tilehound_decode_args. Raises UnfusedError."""
    layouts, scalings = {each.layout for each in matrices}, {each.scaling for each in matrices}
    if layouts == _MXFP4:
        layouts = {_native.PACKED_MXFP4_WIDE}
    require(len(layouts) == len(scalings) == 1, "its weights are not all of one format")
    return {"weight_format": layouts.pop(), "scaling": scalings.pop()}
