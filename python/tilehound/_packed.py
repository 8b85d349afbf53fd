"""Packed weights: making one, and taking it apart again."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from . import _native
from . import _packed_layouts as layouts
from ._packed_layouts import DEFAULT_ZERO, INT4_LAYOUTS, PARTS, Arrays, Form
from ._packed_order import arrange

Format = Literal["int4", "mxfp4", "nvfp4", "fp8", "lossless", "2:4"]

HALF_TYPES = (torch.bfloat16, torch.float16)
_FP8_LAYOUTS = {torch.float8_e4m3fn: _native.PACKED_E4M3, torch.float8_e5m2: _native.PACKED_E5M2}
# The types of `w`, and the other arguments that it takes.
_FORMATS: dict[str, tuple[tuple[torch.dtype, ...], tuple[str, ...]]] = {
    "int4": ((torch.uint8,), ("scales", "zeros", "g_idx")),
    "mxfp4": ((torch.uint8,), ("scales",)),
    "nvfp4": ((torch.uint8,), ("scales", "global_scale")),
    "fp8": (tuple(_FP8_LAYOUTS), ("scales",)),
    "lossless": (HALF_TYPES, ()),
    "2:4": ((*HALF_TYPES, *_FP8_LAYOUTS), ()),
}


class Sources(NamedTuple):
    """The arguments of pack_weight."""

    w: Tensor
    format: Format
    scales: Tensor | None = None
    zeros: Tensor | None = None
    global_scale: Tensor | None = None
    g_idx: Tensor | None = None


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """A weight that pack_weight made. It stands for `w` in linear, and for `b` in the other products."""

    format: Format
    shape: tuple[int, ...]
    # Of an int4, lossless or 2:4 weight. The others take either 16-bit type, and have bfloat16 here.
    dtype: torch.dtype
    data: Tensor  # Bytes; or a lossless weight that did not shrink, as it was.
    layout: int  # The C API's constant. A layout never changes, so this is also the version of `data`.
    group: int = 0  # The columns of `data` that share one of int4's scales.
    global_scale: Tensor | None = None
    g_idx: Tensor | None = None
    g_groups: int = 0  # How many groups g_idx chooses among.
    order: Tensor | None = None  # If the columns of `data` are not the weight's, the one that each reads.

    def __post_init__(self) -> None:
        if self.is_dense:
            return
        if self.layout not in PARTS:
            raise ValueError(f"the packed layout {self.layout} is unknown; upgrade tilehound")
        least = layouts.matrix_bytes(self.form()) * (self.shape[0] if self.ndim == 3 else 1)
        if self.data.dtype != torch.uint8 or self.data.stride() != (1,) or self.data.numel() < least:
            raise ValueError(
                f"data is {tuple(self.data.shape)} of {self.data.dtype}; "
                f"this {self.format} weight has at least {least} bytes in a row"
            )

    def __repr__(self) -> str:
        return (
            f"PackedWeight({self.format!r}, {self.shape}, {self.dtype}, {self.nbytes} bytes on {self.device})"
        )

    @property
    def is_dense(self) -> bool:
        return self.layout == _native.PACKED_NONE

    @property
    def takes_either_type(self) -> bool:
        return self.format in ("mxfp4", "nvfp4", "fp8")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.data, self.g_idx, self.order) if each is not None)

    def form(self) -> Form:
        k = self.shape[-1] if self.order is None else self.order.shape[0]
        return Form(self.layout, (*self.shape[:-1], k), self.dtype, self.group)

    def to(self, device: torch.device | str) -> "PackedWeight":
        tensors = {name: each.to(device) for name, each in vars(self).items() if isinstance(each, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]

    def unpack(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense weight, rounded once to `dtype`, by default its own."""
        dtype = dtype or self.dtype
        if self.is_dense:
            return self.data.to(dtype, copy=True)
        weight = layouts.expand_operator(self.data, self.layout, self.form().shape, self.dtype, dtype)
        # Padding is zero, so it may be added to the column that it reads.
        return (
            weight if self.order is None else weight.new_zeros(self.shape).index_add_(-1, self.order, weight)
        )

    def sources(self) -> Sources:
        """What it was packed from: `pack_weight(**packed.sources()._asdict())` makes it again.

        Zero points come as uint8, and FP8's row scales as one for each row.
        """
        if self.is_dense:
            return Sources(self.data, self.format)
        codes, scales, zeros, row_scales = layouts.unpack(self.form(), self.data)
        if self.g_idx is not None and scales is not None:
            arranged = arrange(self.g_idx, self.g_groups)
            codes, scales = codes[..., arranged.places], scales[..., arranged.first_blocks]
            zeros = None if zeros is None else zeros[..., arranged.first_blocks]
        scales = row_scales if scales is None else scales
        return Sources(codes, self.format, scales, zeros, self.global_scale, self.g_idx)


def multiplies(packed: PackedWeight, dtype: torch.dtype) -> bool:
    """Whether a product takes it with an input of this type."""
    return dtype in HALF_TYPES and (dtype == packed.dtype or packed.takes_either_type)


def _check(name: str, tensor: Tensor, w: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in dtypes or tensor.device != w.device:
        expected = " or ".join(map(str, dtypes))
        raise ValueError(f"{name} is {tensor.dtype} on {tensor.device}; expected {expected} on {w.device}")


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], w: Tensor) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"{name} is {tuple(tensor.shape)}; expected {shape} for a weight of {tuple(w.shape)}"
        )


def _packed(format: Format, form: Form, arrays: Arrays) -> PackedWeight:
    data = layouts.pack(form, arrays)
    if data is None:
        return PackedWeight(format, form.shape, form.dtype, arrays.codes.detach(), _native.PACKED_NONE)
    return PackedWeight(format, form.shape, form.dtype, data, form.layout, form.group)


def int4_group(k: int, groups: int) -> int | None:
    """The columns of a group, where no g_idx says otherwise."""
    if groups == 1:
        return k + -k % 128
    even = [k // groups] if groups > 0 and k % (32 * groups) == 0 else []
    return next((group for group in (*even, 128, 64, 32) if -(-k // group) == groups), None)


def _whole_zeros(zeros: Tensor, scales: Tensor, w: Tensor) -> Tensor:
    _check_shape("zeros", zeros, tuple(scales.shape), w)
    _check("zeros", zeros, w, (zeros.dtype,))
    if zeros.dtype != torch.uint8 and len(wrong := ((zeros < 0) | (zeros > 15) | (zeros % 1 != 0)).nonzero()):
        place = wrong[0].tolist()
        raise ValueError(
            f"the zero point at {place} is {zeros[tuple(place)].item()}; expected a whole number from 0 to 15"
        )
    return zeros.to(torch.uint8)


def _pack_int4(w: Tensor, scales: Tensor, zeros: Tensor | None, g_idx: Tensor | None) -> PackedWeight:
    _check("scales", scales, w, HALF_TYPES)
    groups = scales.shape[-1] if scales.dim() == w.dim() else 1
    _check_shape("scales", scales, (*w.shape[:-1], max(groups, 1)), w)
    zeros = None if zeros is None else _whole_zeros(zeros, scales, w)

    def packed(codes: Tensor, scales: Tensor, zeros: Tensor | None, group: int) -> PackedWeight:
        layout = INT4_LAYOUTS[next(size for size in (128, 64, 32) if group % size == 0), zeros is not None]
        return _packed(
            "int4", Form(layout, tuple(codes.shape), scales.dtype, group), Arrays(codes, scales, zeros)
        )

    if g_idx is None:
        if (group := int4_group(w.shape[-1], groups)) is None:
            raise ValueError(
                f"scales has {groups} groups for a K of {w.shape[-1]}; "
                "a group is a multiple of 32 or a whole row"
            )
        return packed(w, scales, zeros, group)
    _check("g_idx", g_idx, w, (torch.int32, torch.int64))
    _check_shape("g_idx", g_idx, (w.shape[-1],), w)
    arranged = arrange(g_idx, groups)
    if len(wrong := (w > 15).nonzero()):  # Once they are sorted, the library would name another place.
        raise ValueError(f"the code at {wrong[0].tolist()} is above 15; expected one 4-bit code in each byte")
    column_groups = arranged.block_groups.repeat_interleave(arranged.grain)[: len(arranged.order)]
    codes = (
        w.new_full((*w.shape[:-1], len(column_groups)), DEFAULT_ZERO)
        if zeros is None
        else zeros[..., column_groups]
    )
    codes[..., arranged.places] = w
    blocks = arranged.block_groups
    made = packed(codes, scales[..., blocks], None if zeros is None else zeros[..., blocks], arranged.grain)
    in_order = torch.equal(arranged.order, torch.arange(w.shape[-1], device=w.device))
    return replace(
        made,
        shape=tuple(w.shape),
        g_idx=g_idx.clone(),
        g_groups=groups,
        order=None if in_order else arranged.order,
    )


def _for_each_row(name: str, scales: Tensor, w: Tensor) -> Tensor:
    """From one value, one for each expert, or one for each row."""
    rows = w.shape[:-1]
    if scales.numel() == 1 or scales.shape == rows[:-1]:
        return scales.reshape(-1, *[1] * (len(rows) - 1)).expand(rows)
    _check_shape(name, scales.squeeze(-1) if scales.dim() == w.dim() else scales, tuple(rows), w)
    return scales.reshape(rows)


def _pack_fp4(w: Tensor, format: Format, scales: Tensor, global_scale: Tensor | float | None) -> PackedWeight:
    is_mx = format == "mxfp4"
    form = Form(_native.PACKED_MXFP4 if is_mx else _native.PACKED_NVFP4, tuple(w.shape), torch.bfloat16)
    _check("scales", scales, w, (torch.uint8, torch.float8_e8m0fnu if is_mx else torch.float8_e4m3fn))
    _check_shape("scales", scales, form.scales_shape(), w)
    if is_mx:
        is_wide = int(scales.view(torch.uint8).max()) > 128
        return _packed(
            format, form._replace(layout=_native.PACKED_MXFP4_WIDE) if is_wide else form, Arrays(w, scales)
        )
    given = torch.as_tensor(1.0 if global_scale is None else global_scale).to(
        w.device, torch.float32, copy=True
    )
    made = _packed(format, form, Arrays(w, scales, None, _for_each_row("global_scale", given, w)))
    return made if global_scale is None else replace(made, global_scale=given.detach())


def _pack_fp8(w: Tensor, scales: Tensor) -> PackedWeight:
    _check("scales", scales, w, (torch.float32, *HALF_TYPES))
    squares = Form(_native.PACKED_E4M3_BLOCKS, tuple(w.shape), torch.bfloat16)
    if scales.shape == squares.scales_shape() and scales.numel() > 1:
        _check("a weight with a scale for each square", w, w, (torch.float8_e4m3fn,))
        return _packed("fp8", squares, Arrays(w, scales.float()))
    rows = _for_each_row("scales", scales.float(), w)
    return _packed("fp8", squares._replace(layout=_FP8_LAYOUTS[w.dtype]), Arrays(w, row_scales=rows))


def pack_weight(
    w: Tensor,
    format: Format,
    scales: Tensor | None = None,
    zeros: Tensor | None = None,
    *,
    global_scale: Tensor | float | None = None,
    g_idx: Tensor | None = None,
) -> PackedWeight:
    """Packs `w` [N, K] or [experts, N, K] on its device, and waits for that.

    int4      uint8 codes from 0 to 15. A weight is (code - zero) * scale, with `scales` and `zeros`
              [N, K / group]. Zeros are 8 by default, and `g_idx` [K] gives each column's group.
    mxfp4     uint8 e2m1 codes, and uint8 E8M0 `scales` [N, K / 32].
    nvfp4     The same codes, e4m3 `scales` [N, K / 16], and a `global_scale` that multiplies them.
    fp8       FP8 values, and float32 `scales` [N] or [N / 128, K / 128].
    lossless  Any 16-bit values. A weight that would not shrink stays dense.
    2:4       16-bit or FP8 values, with at least two zeros in every four.
    """
    if format not in _FORMATS:
        raise ValueError(f"format is {format!r}; expected one of {', '.join(_FORMATS)}")
    dtypes, takes = _FORMATS[format]
    for name, value in {
        "scales": scales,
        "zeros": zeros,
        "global_scale": global_scale,
        "g_idx": g_idx,
    }.items():
        if value is not None and name not in takes:
            raise ValueError(f"{name} is given, but {format} has none")
    if w.dim() not in (2, 3) or w.numel() == 0:
        raise ValueError(f"w is {tuple(w.shape)}; expected [N, K] or [experts, N, K], with no size of 0")
    _check("w", w, w, dtypes)
    if "scales" not in takes:
        sparse = _native.PACKED_SPARSE if w.dtype in HALF_TYPES else _native.PACKED_SPARSE_FP8
        layout = _native.PACKED_LOSSLESS if format == "lossless" else sparse
        return _packed(format, Form(layout, tuple(w.shape), w.dtype), Arrays(w))
    if scales is None:
        raise ValueError(f"{format} needs scales")
    if format == "int4":
        return _pack_int4(w, scales, zeros, g_idx)
    return _pack_fp8(w, scales) if format == "fp8" else _pack_fp4(w, format, scales, global_scale)
