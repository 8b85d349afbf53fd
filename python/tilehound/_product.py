"""A product of any kind: its checks, and its call of the C API."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import _gpus, _native
from ._epilogues import check_activation, epilogue_text, output_columns
from ._launch import DTYPES, SETTINGS, Call, Output, Tensors, forbids_split_k, is_constrained, on_one_device

BLOCK = 128
_FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# By whether A and B are contiguous in K.
_LAYOUTS = {
    (True, True): _native.LAYOUT_TN,
    (True, False): _native.LAYOUT_NN,
    (False, False): _native.LAYOUT_NT,
    (False, True): _native.LAYOUT_TT,
}


class Operands(NamedTuple):
    """Of activation(alpha * a @ w.mT + bias) * column_scale + beta * c.

    With one matrix `w`, `a` may have any number of dimensions. With `offsets`, `w`, `bias` and `scale_b`
    begin with the groups. With `w_up`, `w` and `bias` are only the gate's half.
    """

    a: Tensor
    w: Tensor
    c: Tensor | None = None
    bias: Tensor | None = None
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    offsets: Tensor | None = None
    w_up: Tensor | None = None
    bias_up: Tensor | None = None
    column_scale: Tensor | None = None
    out: Tensor | None = None


_NAMES = (
    "a",
    "b",
    "c",
    "bias",
    "a_scales",
    "b_scales",
    "group_ends",
    "b_up",
    "bias_up",
    "column_scale",
    "d",
)  # In the C API.


class Recipe(NamedTuple):
    activation: str | None = None
    tuned_only: bool = False  # PyTorch computes what no good winner takes.
    out_dtype: torch.dtype | None = None  # None for that of `a`.
    fast_accumulation: bool = False
    alpha: float = 1
    beta: float = 1
    is_backward: bool = False  # The product is multiplied by the activation's derivative at `c`, and no more.


def transposed(b: Tensor) -> Tensor:
    """The `w` of a `b`. What is no matrix is left to checked_shape."""
    return b.mT if b.dim() > 1 else b


class Scales(NamedTuple):
    scaling: int
    a: Tensor  # By row, and block of K.
    b: Tensor  # By group, block of K, and column or block of N.


def scales_of(operands: Operands) -> Scales | None:
    """Their shapes tell the scaling."""
    if operands.scale_b is None:
        return None
    (m, k), n = operands.a.shape, operands.w.shape[-2]
    groups = 1 if operands.offsets is None else operands.w.shape[0]
    dynamic = operands.scale_a is None
    a = torch.empty(m, k // BLOCK, device="meta") if operands.scale_a is None else operands.scale_a
    b, given = operands.scale_b, tuple(a.shape)
    if a.dim() < 2:
        a = a.reshape(-1, 1)
    if b.numel() == 1:
        b = b.reshape(1, 1, 1).expand(groups, 1, 1)
    elif operands.offsets is None:
        b = b.unsqueeze(0)
    while b.dim() < 3:
        b = b.unsqueeze(1)

    k_blocks, n_blocks = (k + BLOCK - 1) // BLOCK, (n + BLOCK - 1) // BLOCK
    if dynamic:
        if k % BLOCK != 0 or b.shape != (groups, k_blocks, n_blocks):
            raise ValueError(
                f"K is {k} and scale_b is {tuple(operands.scale_b.shape)}; without scale_a, K must be a "
                f"multiple of {BLOCK}, and b have a scale for each square of that side"
            )
        return Scales(_native.SCALING_DYNAMIC, a, b)
    if a.shape == (1, 1) and b.shape == (groups, 1, 1):
        return Scales(_native.SCALING_TENSOR, a, b)
    if a.shape in ((m, 1), (1, 1)) and b.shape in ((groups, 1, n), (groups, 1, 1)):
        return Scales(_native.SCALING_ROW, a.expand(m, 1), b.expand(groups, 1, n))
    if a.shape == (m, k_blocks) and b.shape == (groups, k_blocks, n_blocks):
        return Scales(_native.SCALING_BLOCK, a, b)
    each = "" if operands.offsets is None else f"{groups}, "
    raise ValueError(
        f"scale_a is {given} and scale_b is {tuple(operands.scale_b.shape)}; "
        f"expected one value each, ({m}, 1) and ({each}1, {n}) for rows, "
        f"or ({m}, {k_blocks}) and ({each}{k_blocks}, {n_blocks}) for blocks of {BLOCK}"
    )


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.itemsize == 2 else dtype


def _check_types(operands: Operands, recipe: Recipe, out_dtype: torch.dtype) -> None:
    a, b = operands.a, operands.w
    if operands.scale_a is None and operands.scale_b is None:
        if a.dtype in _FP8_TYPES or b.dtype in _FP8_TYPES:
            raise ValueError("FP8 operands need scale_a and scale_b")
        if a.dtype != b.dtype or out_dtype not in (a.dtype, _wide(a.dtype)) or not a.is_floating_point():
            raise ValueError(
                f"a is {a.dtype}, b is {b.dtype} and the result {out_dtype}; "
                "without scales they must be of one floating type"
            )
        if recipe.fast_accumulation:
            raise ValueError(f"fast_accumulation is for FP8 operands, not {a.dtype}")
    elif operands.scale_a is None and a.dtype in (torch.float16, torch.bfloat16):
        if (b.dtype, out_dtype) != (torch.float8_e4m3fn, a.dtype):
            raise ValueError(
                f"b is {b.dtype} and the result {out_dtype}; "
                f"without scale_a they must be float8_e4m3fn and {a.dtype}"
            )
    elif operands.scale_a is None or operands.scale_b is None:
        raise ValueError("only one of scale_a and scale_b is given; give both")
    elif a.dtype not in _FP8_TYPES or b.dtype not in _FP8_TYPES:
        raise ValueError(f"a is {a.dtype} and b is {b.dtype}; scales are for float8_e4m3fn and float8_e5m2")
    elif out_dtype not in DTYPES or out_dtype in _FP8_TYPES:
        raise ValueError(f"out_dtype is {out_dtype}; expected bfloat16, float16 or float32")


def checked_shape(operands: Operands, recipe: Recipe) -> tuple[int, ...]:
    """The result's, after the checks that keep a kernel inside its operands. Raises ValueError."""
    a, w, c, bias, scale_a, scale_b, offsets, w_up, bias_up, column_scale, out = operands
    if offsets is not None or scale_a is not None or scale_b is not None:
        fits = a.dim() == 2 and w.dim() == (2 if offsets is None else 3)
    else:
        fits = (a.dim() > 0 and w.dim() == 2) or (a.dim() == w.dim() == 3 and a.shape[0] == w.shape[0])
    if not fits or w.shape[-1] != a.shape[-1]:
        expected = "[M, K] and [K, N]" if offsets is None else "[T, K] and [G, K, N]"
        raise ValueError(f"a is {tuple(a.shape)} and b is {tuple(transposed(w).shape)}; expected {expected}")
    check_activation(recipe.activation)
    out_dtype = recipe.out_dtype or a.dtype
    _check_types(operands, recipe, out_dtype)
    n = w.shape[-2]
    shape = (*a.shape[:-1], n if w_up is not None else output_columns(n, recipe.activation))
    if w_up is not None and (bias is None) != (bias_up is None):
        raise ValueError("only one half of the gated pair has a bias")
    for name, tensor, sizes, dtype in (
        ("b", w, None, w.dtype),
        ("residual", c, shape, out_dtype),
        ("bias", bias, (n,) if offsets is None else (w.shape[0], n), out_dtype),
        ("scale_a", scale_a, None, torch.float32),
        ("scale_b", scale_b, None, torch.float32),
        ("offsets", offsets, tuple(w.shape[:1]), torch.int32),
        ("the up projection", w_up, tuple(w.shape), w.dtype),
        ("the up projection's bias", bias_up, (n,), out_dtype),
        ("the columns' scale", column_scale, shape[-1:], torch.float32),
        ("out", out, shape, out_dtype),
    ):
        if tensor is None:
            continue
        if sizes is not None and tensor.shape != sizes:
            raise ValueError(f"{name} is {tuple(tensor.shape)}; expected {sizes}")
        if tensor.dtype != dtype or not on_one_device(a, tensor):
            raise ValueError(f"{name} is {tensor.dtype} on {tensor.device}; expected {dtype} on {a.device}")
    scales = scales_of(operands)
    if scales is not None and scales.scaling >= _native.SCALING_BLOCK and recipe.fast_accumulation:
        raise ValueError("block scales always accumulate accurately; leave fast_accumulation out")
    return shape


class _Matrix(NamedTuple):
    """A matrix, or a batch of them, as the C API can address it."""

    by_rows: bool
    ld: int
    stride: int


def _matrix(tensor: Tensor, batched: bool, may_be_by_columns: bool) -> _Matrix | None:
    """A stride that is never stepped over means nothing, so a single row or column fits either way."""
    if not batched and tensor.dim() != 2:
        try:
            tensor = tensor.detach().view(-1, tensor.shape[-1])
        except RuntimeError:
            return None
    rows, columns = tensor.shape[-2:]
    row_step, column_step = tensor.stride()[-2:]
    stride = tensor.stride(0) if batched else 0
    if (column_step == 1 or columns == 1) and (row_step >= columns or rows == 1):
        return _Matrix(True, row_step, stride)
    if may_be_by_columns and row_step == 1 and column_step >= rows:
        return _Matrix(False, column_step, stride)
    return None


def read_product(options: tuple[object, ...], tensors: Tensors) -> Call | str | None:
    """A Reader. `options` begin a Recipe, and `tensors` begin Operands."""
    operands, recipe = Operands(*tensors), Recipe(*options)  # type: ignore[arg-type]
    a, w, c, bias, _, _, offsets, w_up, bias_up, column_scale, _ = operands
    shape = checked_shape(operands, recipe)
    # PyTorch's own TF32 products are several times faster than exact ones.
    if a.dtype not in DTYPES or SETTINGS.get(a.dtype, tuple)() == "tf32":
        return "dtype"
    if a.numel() == 0 or w.numel() == 0:
        return "shape"
    whole_k = forbids_split_k(a.dtype)
    invariant = whole_k or _gpus.constraints().batch_invariant
    # A fused pair rounds otherwise than its layers, and a row's bits must not depend on which its batch gets.
    if w_up is not None and is_constrained(a.dtype):
        return "no_kernel"

    batched = w.dim() == 3 and offsets is None
    # The layout decides the order of the sums, and whether a tensor is by columns can depend on its rows.
    left = _matrix(a, batched, may_be_by_columns=not invariant)
    right = _matrix(w, w.dim() == 3, may_be_by_columns=True)
    if recipe.beta == 0:
        c = None
    addend = _Matrix(True, 0, 0) if c is None else _matrix(c, batched, may_be_by_columns=False)
    if left is None or right is None or addend is None or (w_up is not None and w_up.stride() != w.stride()):
        return None
    if not all(each is None or each.is_contiguous() for each in (bias, bias_up, offsets, column_scale)):
        return None

    out_dtype = recipe.out_dtype or a.dtype
    m = a.shape[1] if batched else a.numel() // a.shape[-1]
    n = w.shape[-2] * (1 if w_up is None else 2)
    fields: dict[str, object] = {
        "a_type": DTYPES[a.dtype], "b_type": DTYPES[w.dtype], "d_type": DTYPES[out_dtype],
        "layout": _LAYOUTS[left.by_rows, right.by_rows],
        "batch": w.shape[0] if w.dim() == 3 else 1, "m": m, "n": n, "k": a.shape[-1],
        "lda": left.ld, "ldb": right.ld, "ldc": addend.ld, "ldd": shape[-1],
        "stride_a": left.stride, "stride_b": right.stride, "stride_c": addend.stride,
        "stride_d": m * shape[-1], "stride_bias": 0 if offsets is None else n,
        "alpha": recipe.alpha, "beta": 0 if c is None else recipe.beta,
        "fast_accumulation": int(recipe.fast_accumulation), "batch_invariant": int(whole_k),
    }  # fmt: skip
    scaled = column_scale is not None
    if recipe.is_backward:
        fields["epilogue"] = f"{recipe.activation}_backward(acc,residual)"
    elif recipe.activation is not None or scaled:
        fields["epilogue"] = epilogue_text(bias is not None, recipe.activation, c is not None, scaled)
    if (scales := scales_of(operands)) is not None:
        fields["scaling"] = scales.scaling
        fields["a_scales.line_stride"], fields["a_scales.block_stride"] = scales.a.stride()
        for name, stride in zip(("batch", "block", "line"), scales.b.stride(), strict=True):
            fields[f"b_scales.{name}_stride"] = stride

    places = {name: place for place, name in enumerate(_NAMES) if operands[place] is not None}
    outputs: tuple[Output, ...] = ()
    if operands.out is None:
        places["d"] = len(tensors)
        outputs = (Output(shape, torch.empty(shape, device="meta").stride(), out_dtype),)
    return Call("gemm", fields, places, outputs, recipe.tuned_only and not whole_k)
