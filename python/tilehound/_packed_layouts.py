"""The C API's packed layouts: from tensors of codes and scales to bytes, and back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import _cuda, _native
from ._launch import DTYPES
from ._library import define
from ._program import share_cuda_libraries

SQUARE = 128
STRIP_ROWS = 16
DEFAULT_ZERO = 8
# By the columns that share a scale, and whether there are zero points.
INT4_LAYOUTS = {
    (32, False): _native.PACKED_INT4_G32,
    (64, False): _native.PACKED_INT4_G64,
    (128, False): _native.PACKED_INT4_G128,
    (32, True): _native.PACKED_INT4_G32_ZEROS,
    (64, True): _native.PACKED_INT4_G64_ZEROS,
    (128, True): _native.PACKED_INT4_G128_ZEROS,
}
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Parts(NamedTuple):
    """What a layout is made of. None for the type of the weight."""

    name: str  # As a problem's `weights`.
    codes: torch.dtype | None
    group: int = 0
    scales: torch.dtype | None = None
    zeros: bool = False
    row_scales: bool = False


PARTS = {
    **{
        layout: Parts(
            f"int4{f'_g{group}' * (group < 128)}{'_zeros' * zeros}", torch.uint8, group, None, zeros
        )
        for (group, zeros), layout in INT4_LAYOUTS.items()
    },
    _native.PACKED_MXFP4: Parts("mxfp4", torch.uint8, 32, torch.uint8),
    _native.PACKED_MXFP4_WIDE: Parts("mxfp4_wide", torch.uint8, 32, torch.uint8),
    _native.PACKED_NVFP4: Parts("nvfp4", torch.uint8, 16, torch.float8_e4m3fn, row_scales=True),
    _native.PACKED_E4M3: Parts("fp8", torch.float8_e4m3fn, row_scales=True),
    _native.PACKED_E5M2: Parts("fp8_e5m2", torch.float8_e5m2, row_scales=True),
    _native.PACKED_E4M3_BLOCKS: Parts("fp8_block", torch.float8_e4m3fn, SQUARE, torch.float32),
    _native.PACKED_LOSSLESS: Parts("lossless", None),
    _native.PACKED_SPARSE: Parts("2:4", None),
    _native.PACKED_SPARSE_FP8: Parts("2:4", None),
}


class Form(NamedTuple):
    """All that says how to read a packed weight's bytes."""

    layout: int
    shape: tuple[int, ...]
    dtype: torch.dtype  # That it expands to.
    group: int = 0  # Of the scales outside it; 0 for the layout's own.

    def scales_shape(self) -> tuple[int, ...]:
        *experts, n, k = self.shape
        height = SQUARE if self.layout == _native.PACKED_E4M3_BLOCKS else 1
        return (*experts, -(-n // height), -(-k // self.group_size()))

    def group_size(self) -> int:
        return self.group or PARTS[self.layout].group


class Arrays(NamedTuple):
    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    row_scales: Tensor | None = None


def _fields(form: Form) -> dict[str, int]:
    *experts, n, k = form.shape
    return {
        "format": form.layout, "scale_type": DTYPES[form.dtype], "group": form.group_size(),
        "matrices": math.prod(experts), "n": n, "k": k, "gpu": -1,
    }  # fmt: skip


def _call(form: Form, arrays: Arrays, data: Tensor | None = None) -> tuple[dict[str, int], int]:
    """The fields and the stream."""
    codes = arrays.codes
    if not (codes.is_cuda or codes.is_cpu):
        raise ValueError(f"the weight is on {codes.device}; packing needs a CUDA GPU or the CPU")
    fields = _fields(form) | {"gpu": codes.get_device()}
    fields |= {name: each.data_ptr() for name, each in arrays._asdict().items() if each is not None}
    if data is not None:
        fields |= {"packed": data.data_ptr(), "packed_bytes": data.numel()}
    if not codes.is_cuda:
        return fields, 0
    share_cuda_libraries()
    return fields, _cuda.current_stream(codes.get_device())


def matrix_bytes(form: Form) -> int:
    return _native.measure_packed(_fields(form), 0)[1]


def pack(form: Form, arrays: Arrays) -> Tensor | None:
    """None for a lossless weight that would not shrink."""
    arrays = Arrays(*(each if each is None else each.detach().contiguous() for each in arrays))  # type: ignore[arg-type]
    size, _, shrinks = _native.measure_packed(*_call(form, arrays))
    if not shrinks:
        return None
    data = arrays.codes.new_zeros(size, dtype=torch.uint8)
    _native.pack(*_call(form, arrays, data))
    return data


def unpack(form: Form, data: Tensor) -> Arrays:
    parts = PARTS[form.layout]
    arrays = Arrays(
        data.new_empty(form.shape, dtype=parts.codes or form.dtype),
        data.new_empty(form.scales_shape(), dtype=parts.scales or form.dtype) if parts.group else None,
        data.new_empty(form.scales_shape(), dtype=torch.uint8) if parts.zeros else None,
        data.new_empty(form.shape[:-1], dtype=torch.float32) if parts.row_scales else None,
    )
    _native.unpack(*_call(form, arrays, data))
    return arrays


def expand(form: Form, data: Tensor, dtype: torch.dtype) -> Tensor:
    """The dense weight, rounded once."""
    codes, scales, zeros, row_scales = unpack(form, data)
    if scales is None and row_scales is None:
        return codes.to(dtype)
    wide = torch.float64 if dtype == torch.float64 else torch.float32

    def spread(values: Tensor) -> Tensor:
        if form.layout == _native.PACKED_E4M3_BLOCKS:
            values = values.repeat_interleave(SQUARE, -2)[..., : form.shape[-2], :]
        return values.repeat_interleave(form.group_size(), -1)[..., : form.shape[-1]]

    weight = codes.to(wide)
    if form.layout in INT4_LAYOUTS.values():
        weight -= DEFAULT_ZERO if zeros is None else spread(zeros)
    elif codes.dtype == torch.uint8:
        weight.zero_()
        for code, value in enumerate(_FP4_VALUES):
            weight.masked_fill_(codes % 8 == code, value)
        weight = torch.where(codes < 8, weight, -weight)
    if scales is not None:
        is_power = scales.dtype == torch.uint8
        weight *= spread((scales.view(torch.float8_e8m0fnu) if is_power else scales).to(wide))
    if row_scales is not None:
        weight *= row_scales.unsqueeze(-1)
    return weight.to(dtype)


def _expand_as(
    data: Tensor, layout: int, shape: list[int], dtype: torch.dtype, out_dtype: torch.dtype | None = None
) -> Tensor:
    return expand(Form(layout, tuple(shape), dtype), data, out_dtype or dtype)


expand_operator = define(
    "expand_packed(Tensor data, int layout, int[] shape, ScalarType dtype, ScalarType? out_dtype=None) "
    "-> Tensor",
    _expand_as,
    lambda data, layout, shape, dtype, out_dtype=None: data.new_empty(shape, dtype=out_dtype or dtype),
)
