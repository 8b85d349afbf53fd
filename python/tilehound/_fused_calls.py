"""A product with an activation, FP8 scales or groups: its checks, its call of the C API, and its meaning."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ._calls import DTYPES, FP8_TYPES, allows_tf32, translate
from ._epilogues import GATED_PAIRS, activate, check_activation, epilogue_text, output_columns
from ._native import Call

_BLOCK = 128
_TENSOR, _ROW, _BY_BLOCKS = 1, 2, 3  # TILEHOUND_SCALING_...
_MAX_GROUPS = 512


class Operands(NamedTuple):
    """Of activation(a @ b + bias) + c. With `offsets`, `b`, `bias` and `scale_b` begin with the groups."""

    a: Tensor
    b: Tensor
    c: Tensor | None = None
    bias: Tensor | None = None
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    offsets: Tensor | None = None


class Recipe(NamedTuple):
    activation: str | None
    out_dtype: torch.dtype
    fast_accumulation: bool = False


class _Scales(NamedTuple):
    scaling: int
    a: Tensor  # By row, and block of K.
    b: Tensor  # By group, block of K, and column or block of N.


def _scales(operands: Operands) -> _Scales | None:
    """Their shapes tell the scaling."""
    if operands.scale_a is None or operands.scale_b is None:
        return None
    (m, k), n = operands.a.shape, operands.b.shape[-1]
    groups = 1 if operands.offsets is None else operands.b.shape[0]
    a, b = operands.scale_a, operands.scale_b
    if a.dim() < 2:
        a = a.reshape(-1, 1)
    if b.numel() == 1:
        b = b.reshape(1, 1, 1).expand(groups, 1, 1)
    elif operands.offsets is None:
        b = b.unsqueeze(0)
    while b.dim() < 3:
        b = b.unsqueeze(1)

    k_blocks, n_blocks = (k + _BLOCK - 1) // _BLOCK, (n + _BLOCK - 1) // _BLOCK
    if a.shape == (1, 1) and b.shape == (groups, 1, 1):
        return _Scales(_TENSOR, a, b)
    if a.shape in ((m, 1), (1, 1)) and b.shape in ((groups, 1, n), (groups, 1, 1)):
        return _Scales(_ROW, a.expand(m, 1), b.expand(groups, 1, n))
    if a.shape == (m, k_blocks) and b.shape == (groups, k_blocks, n_blocks):
        return _Scales(_BY_BLOCKS, a, b)
    each = "" if operands.offsets is None else f"{groups}, "
    raise ValueError(
        f"scale_a is {tuple(operands.scale_a.shape)} and scale_b is {tuple(operands.scale_b.shape)}; "
        f"expected one value each, ({m}, 1) and ({each}1, {n}) for rows, "
        f"or ({m}, {k_blocks}) and ({each}{k_blocks}, {n_blocks}) for blocks of {_BLOCK}"
    )


def _check_types(operands: Operands, recipe: Recipe) -> None:
    a, b = operands.a, operands.b
    if operands.scale_a is None and operands.scale_b is None:
        if a.dtype in FP8_TYPES or b.dtype in FP8_TYPES:
            raise ValueError("FP8 operands need scale_a and scale_b")
        if not a.dtype == b.dtype == recipe.out_dtype or not a.is_floating_point():
            raise ValueError(
                f"a is {a.dtype}, b is {b.dtype} and the result {recipe.out_dtype}; "
                "without scales they must be of one floating type"
            )
        if recipe.fast_accumulation:
            raise ValueError(f"fast_accumulation is for FP8 operands, not {a.dtype}")
    elif operands.scale_a is None or operands.scale_b is None:
        raise ValueError("only one of scale_a and scale_b is given; give both")
    elif a.dtype not in FP8_TYPES or b.dtype not in FP8_TYPES:
        raise ValueError(f"a is {a.dtype} and b is {b.dtype}; scales are for float8_e4m3fn and float8_e5m2")
    elif recipe.out_dtype not in DTYPES:
        raise ValueError(f"out_dtype is {recipe.out_dtype}; expected bfloat16, float16 or float32")


def checked_shape(operands: Operands, recipe: Recipe) -> tuple[int, int]:
    """The result's, after the checks that keep a kernel inside its operands. Raises ValueError."""
    a, b, c, bias, scale_a, scale_b, offsets = operands
    if a.dim() != 2 or b.dim() != (2 if offsets is None else 3) or b.shape[-2] != a.shape[1]:
        expected = "[M, K] and [K, N]" if offsets is None else "[T, K] and [G, K, N]"
        raise ValueError(f"a is {tuple(a.shape)} and b is {tuple(b.shape)}; expected {expected}")
    check_activation(recipe.activation)
    _check_types(operands, recipe)
    shape = (a.shape[0], output_columns(b.shape[-1], recipe.activation))
    for name, tensor, sizes, dtype in (
        ("b", b, None, b.dtype),
        ("residual", c, shape, recipe.out_dtype),
        ("bias", bias, (*b.shape[:-2], b.shape[-1]), recipe.out_dtype),
        ("scale_a", scale_a, None, torch.float32),
        ("scale_b", scale_b, None, torch.float32),
        ("offsets", offsets, tuple(b.shape[:1]), torch.int32),
    ):
        if tensor is None:
            continue
        if sizes is not None and tensor.shape != sizes:
            raise ValueError(f"{name} is {tuple(tensor.shape)}; expected {sizes}")
        if tensor.dtype != dtype or tensor.device != a.device:
            raise ValueError(f"{name} is {tensor.dtype} on {tensor.device}; expected {dtype} on {a.device}")
    scales = _scales(operands)
    if scales is not None and scales.scaling == _BY_BLOCKS and recipe.fast_accumulation:
        raise ValueError("block scales always accumulate accurately; leave fast_accumulation out")
    return shape


def objection(operands: Operands, recipe: Recipe) -> str | None:
    """Why tilehound has no kernel for checked operands on a GPU."""
    a, b = operands.a, operands.b
    if a.dtype == torch.float32:
        if allows_tf32() or operands.offsets is not None or recipe.activation in GATED_PAIRS:
            return "dtype"
    elif a.dtype not in DTYPES and a.dtype not in FP8_TYPES:
        return "dtype"
    if a.numel() == 0 or b.numel() == 0 or (b.dim() == 3 and b.shape[0] > _MAX_GROUPS):
        return "shape"
    return "shape" if a.dtype in FP8_TYPES and a.shape[1] % 16 else None


def _by_rows(tensor: Tensor, alignment: int) -> Tensor:
    """It, or a copy, with contiguous rows that start at multiples of `alignment` bytes."""
    *steps, last = tensor.stride()
    starts = (tensor.data_ptr(), *(step * tensor.itemsize for step in steps))
    if last == 1 and steps[-1] >= tensor.shape[-1] and not any(start % alignment for start in starts):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def translate_fused(operands: Operands, recipe: Recipe) -> tuple[Call, tuple[Tensor | None, ...]]:
    """For operands without objection. The tensors are theirs in order, or copies that the API can address."""
    a, b, c, bias, _, _, offsets = operands
    scales = _scales(operands)
    if scales is not None:
        a, b = _by_rows(a, 16), _by_rows(b.mT, 16).mT
    elif offsets is not None:
        a = _by_rows(a, 1)
    call, _, tensors = translate(a, b, c, bias, 1, 1)
    text = epilogue_text(bias is not None, recipe.activation, c is not None)
    call.set_epilogue(text, output_columns(call.n, recipe.activation))
    if offsets is not None:
        call.set_groups(b.shape[0], call.n)
        offsets = offsets.contiguous()
    if scales is None:
        return call, (*tensors, None, None, offsets)
    call.set_scales(
        FP8_TYPES[b.dtype],
        DTYPES[recipe.out_dtype],
        scales.scaling,
        recipe.fast_accumulation,
        (0, *scales.a.stride()),
        scales.b.mT.stride(),
    )
    return call, (*tensors, scales.a, scales.b, offsets)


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
    a, b, c, bias, _, _, offsets = operands
    scales = _scales(operands)
    block = _BLOCK if scales is not None and scales.scaling == _BY_BLOCKS else 1
    if scales is not None:
        a = a.float() * _spread(scales.a, (1, block), a.shape)
    for group, rows in enumerate([slice(None)] if offsets is None else group_rows(offsets, a.shape[0])):
        weight = b if offsets is None else b[group]
        if scales is not None:
            weight = weight.float() * _spread(scales.b[group], (block, block), weight.shape)
        product = torch.mm(a[rows], weight, out=a.new_empty(0))  # Autocast leaves calls with `out` alone.
        if bias is not None:
            product += bias if offsets is None else bias[group]
        product = activate(product, recipe.activation)
        d[rows] = product if c is None else product + c[rows]
    return d
