"""From tensors and their strides to a call of the C API."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._gpus import Addresses, constraints
from ._native import Call

DTYPES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3}  # TILEHOUND_F16, _BF16 and _F32.
FP8_TYPES = {torch.float8_e4m3fn: 5, torch.float8_e5m2: 6}

# TILEHOUND_LAYOUT_..., by whether A and B are contiguous in K.
_LAYOUTS = {(True, True): 0, (True, False): 1, (False, False): 2, (False, True): 3}


def allows_tf32() -> bool:
    """If so, PyTorch's own float32 products are several times faster than exact ones, and are left to it."""
    settings = torch.backends.cuda.matmul
    # Once a program has used the newer setting, reading the older one raises.
    return (
        settings.fp32_precision == "tf32"
        if hasattr(settings, "fp32_precision")
        else bool(settings.allow_tf32)
    )


class Matrix(NamedTuple):
    """A matrix, or a batch of them, as the C API can address it."""

    tensor: Tensor  # The caller's, or a copy that must live until the launch.
    by_rows: bool
    ld: int
    stride: int


def _matrix(tensor: Tensor, may_be_by_columns: bool) -> Matrix:
    """A stride that is never stepped over means nothing, so a single row or column fits either way."""
    rows, columns = tensor.shape[-2:]
    row_step, column_step = tensor.stride()[-2:]
    stride = tensor.stride(0) if tensor.dim() == 3 else 0
    if (column_step == 1 or columns == 1) and (row_step >= columns or rows == 1):
        return Matrix(tensor, True, row_step, stride)
    if may_be_by_columns and row_step == 1 and column_step >= rows:
        return Matrix(tensor, False, column_step, stride)
    return Matrix(tensor.contiguous(), True, columns, rows * columns)


class Translation(NamedTuple):
    call: Call
    addresses: Addresses
    tensors: tuple[Tensor | None, ...]  # Behind the addresses.


def translate(
    a: Tensor, b: Tensor, c: Tensor | None, bias: Tensor | None, alpha: float, beta: float
) -> Translation:
    """For the operands of tilehound::gemm, none of them empty. It copies what the API cannot address."""
    left = _matrix(a, may_be_by_columns=True)
    # The layout decides the order of the sums, and whether a tensor is by columns can depend on its rows.
    if not left.by_rows and constraints().batch_invariant:
        left = _matrix(a, may_be_by_columns=False)
    right = _matrix(b.mT, may_be_by_columns=True)
    addend = None if c is None or beta == 0 else _matrix(c, may_be_by_columns=False)
    call = Call(
        dtype=DTYPES.get(a.dtype) or FP8_TYPES[a.dtype],
        layout=_LAYOUTS[left.by_rows, right.by_rows],
        batch=a.shape[0] if a.dim() == 3 else 1,
        m=a.shape[-2],
        n=b.shape[-1],
        k=a.shape[-1],
        lda=left.ld,
        ldb=right.ld,
        ldc=addend.ld if addend else 0,
        stride_a=left.stride,
        stride_b=right.stride,
        stride_c=addend.stride if addend else 0,
        alpha=alpha,
        beta=beta if addend else 0,
    )
    tensors = (
        left.tensor,
        right.tensor,
        addend.tensor if addend else None,
        None if bias is None else bias.contiguous(),
    )
    return Translation(
        call, Addresses(*(0 if each is None else each.data_ptr() for each in tensors)), tensors
    )


def dense_linear(dtype: torch.dtype, m: int, n: int, k: int) -> Call:
    """The call of a linear layer on contiguous tensors."""
    return Call(
        dtype=DTYPES[dtype],
        layout=_LAYOUTS[True, True],
        batch=1,
        m=m,
        n=n,
        k=k,
        lda=k,
        ldb=k,
        ldc=0,
        stride_a=0,
        stride_b=0,
        stride_c=0,
        alpha=1,
        beta=0,
    )
