"""The gradient of a grouped product's weights, in which each group's rows are the K of its product."""

from typing import Any

import torch
from torch import Tensor

from ._gpus import fallbacks
from ._launch import DTYPES, Call, Output, launch, on_one_device
from ._product_fallback import group_rows


def _checked_shape(a: Tensor, b: Tensor, offsets: Tensor) -> tuple[int, int, int]:
    if (a.dim(), b.dim(), offsets.dim()) != (2, 2, 1) or a.shape[0] != b.shape[0]:
        raise ValueError(
            f"a, b and offsets are {tuple(a.shape)}, {tuple(b.shape)} and {tuple(offsets.shape)}; "
            "expected [T, M], [T, N] and [G]"
        )
    if a.dtype != b.dtype or offsets.dtype != torch.int32 or not on_one_device(a, b, offsets):
        found = ", ".join(f"{each.dtype} on {each.device}" for each in (a, b, offsets))
        raise ValueError(
            f"a, b and offsets are {found}; expected one type twice and torch.int32, on one device"
        )
    return offsets.shape[0], a.shape[1], b.shape[1]


def read_weight_gradient(options: tuple[()], tensors: Any) -> Call | str | None:
    """A Reader."""
    a, b, offsets = tensors
    groups, height, width = shape = _checked_shape(a, b, offsets)
    if a.dtype not in (torch.float16, torch.bfloat16):
        return "dtype"
    if 0 in (*shape, len(a)):
        return "shape"
    if not offsets.is_contiguous() or any(
        each.stride(1) != 1 or each.stride(0) < each.shape[1] for each in (a, b)
    ):
        return None
    fields: dict[str, object] = {
        "type": DTYPES[a.dtype], "rows": len(a), "groups": groups, "height": height, "width": width,
        "lda": a.stride(0), "ldb": b.stride(0),
    }  # fmt: skip
    places = {"a": 0, "b": 1, "group_ends": 2, "d": 3}
    return Call("weight_gradient", fields, places, (Output(shape, (height * width, width, 1), a.dtype),))


def allocate_weight_gradient(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return a.new_empty(_checked_shape(a, b, offsets))


def compute_weight_gradient(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """a[rows].T @ b[rows] for each group's rows. Where no kernel takes it, it waits for the GPU."""
    result = launch(read_weight_gradient, (), (a, b, offsets), eager=False)
    if isinstance(result, Tensor):
        return result
    fallbacks[result or "tensor"] += 1
    gradient = allocate_weight_gradient(a, b, offsets)
    if len(a) == 0:
        return gradient.zero_()
    for group, rows in enumerate(group_rows(offsets, len(a))):
        torch.mm(a[rows].T, b[rows], out=gradient[group])
    return gradient
