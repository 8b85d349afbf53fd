"""A linear layer and its cross-entropy, on a few thousand tokens' logits at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import _gpus
from ._dispatch import autocast, count_fallback, is_ordinary, needs_gradient
from ._first_order import first_order
from ._hopper import why_not_hopper
from ._launch import DTYPES, Call, Output, launch, on_one_device
from ._library import define
from ._product import Operands
from ._product_operators import whole_product

_NAME = "linear_cross_entropy"
_LOGIT_BYTES = 900_000_000
_WAVE_ROWS = 1024  # Chunks of a multiple of this fill the last wave of the input's gradient.
_SPAN = 128
_LEAST_TO_MULTIPLY = 1 << 25  # Elements of a gradient. With fewer, compiling a kernel would not pay.


def _scale(dtype: torch.dtype) -> float:
    """Of the logits' gradients. Most probabilities would otherwise be subnormal in f16."""
    return 2.0**14 if dtype == torch.float16 else 1.0


def _read(options: tuple[int, bool], tensors: Any) -> Call | str:
    """A Reader, for logits that become their gradients if those are wanted."""
    (ignore_index, wants_gradients), (logits, _, weights) = options, tensors
    if logits.dtype not in (torch.float16, torch.bfloat16):
        return "dtype"
    rows, classes = logits.shape
    fields: dict[str, object] = {
        "type": DTYPES[logits.dtype], "rows": rows, "classes": classes, "stride": logits.stride(0),
        "ignore_index": ignore_index, "scale": _scale(logits.dtype),
    }  # fmt: skip
    places = {"logits": 0, "labels": 1, "losses": 3}
    places |= ({"gradients": 0} if wants_gradients else {}) | ({} if weights is None else {"weights": 2})
    return Call("cross_entropy", fields, places, (Output((rows,), (1,), torch.float32),))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _losses(
    logits: Tensor, labels: Tensor, weights: Tensor | None, ignore_index: int, learns: bool
) -> Tensor:
    """If it `learns`, the logits become their gradients."""
    result = launch(_read, (ignore_index, learns), (logits, labels, weights), eager=False)
    if isinstance(result, Tensor):
        return result
    _gpus.fallbacks[result] += 1
    logs = logits.log_softmax(1, _wide(logits.dtype))
    losses = functional.nll_loss(logs, labels, ignore_index=ignore_index, reduction="none")
    if learns:
        counts = (labels != ignore_index).unsqueeze(1)
        logs.exp_().scatter_add_(1, labels.unsqueeze(1) * counts, -counts.to(logs.dtype))
        factors = counts * _scale(logits.dtype) * (1 if weights is None else weights.unsqueeze(1))
        logits.copy_(logs.mul_(factors))
    return losses


def _multiply(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
    """`out` may be wider than the factors."""
    if out.dtype != a.dtype and a.is_cuda:
        torch.addmm(out, a, b, out.dtype, beta=int(add), out=out)
    else:
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(add))


def _gradient_type(dtype: torch.dtype) -> torch.dtype:
    return dtype if _scale(dtype) == 1 else _wide(dtype)


def _allocate(x: Tensor, w: Tensor, wants_dx: bool, wants_dw: bool) -> tuple[Tensor, Tensor, Tensor]:
    dtype = _gradient_type(x.dtype)
    return (
        x.new_empty(x.shape[0], dtype=_wide(x.dtype)),
        x.new_empty(x.shape if wants_dx else 0, dtype=dtype),
        w.new_empty(w.shape if wants_dw else 0, dtype=dtype),
    )


def _divide(tokens: int, row_bytes: int, w: Tensor, wants_dw: bool) -> tuple[int, torch.dtype]:
    """The rows of a chunk, and the type in which the weight's gradient is added up.

    Each chunk costs a pass over that sum, so the logits borrow the room that the rounded gradient takes
    later. Two chunks can be added up in bf16, and then also have the room of an fp32 sum.
    """
    if tokens * row_bytes <= _LOGIT_BYTES:
        return tokens, _gradient_type(w.dtype)
    spare, half = w.nbytes if wants_dw and w.itemsize == 2 else 0, -(-tokens // 2)
    if w.dtype == torch.bfloat16 and half * row_bytes <= _LOGIT_BYTES + 2 * spare:
        return half, w.dtype
    rows = max((_LOGIT_BYTES + spare) // row_bytes, 1)
    return min(rows // _WAVE_ROWS * _WAVE_ROWS or rows, half), _wide(w.dtype)


def _compute(
    x: Tensor,
    w: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    ignore_index: int,
    wants_dx: bool,
    wants_dw: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, and _scale times the gradients of their weighted sum."""
    losses, dx, _ = _allocate(x, w, wants_dx, False)
    tokens, classes, shape = len(x), len(w), w.shape if wants_dw else 0
    if tokens == 0:
        return losses, dx, w.new_zeros(shape, dtype=dx.dtype)
    stride = -(-classes // 8) * 8
    rows, sum_type = _divide(tokens, stride * x.itemsize, w, wants_dw)
    total, room, labels = w.new_empty(shape, dtype=sum_type), x.new_empty((rows, stride)), labels.contiguous()
    with torch._C._DisableAutocast():
        for first in range(0, tokens, rows):
            chunk = slice(first, first + rows)
            logits = room[: len(x[chunk]), :classes]
            _multiply(x[chunk], w.T, logits)
            factors = None if weights is None else weights[chunk].contiguous()
            losses[chunk] = _losses(logits, labels[chunk], factors, ignore_index, wants_dx or wants_dw)
            if wants_dx:
                _multiply(logits, w, dx[chunk])
            if wants_dw:
                _multiply(logits.T, x[chunk], total, add=first > 0)
    del room, logits
    return losses, dx, total.to(dx.dtype)


_operator: Any = define(
    "linear_cross_entropy(Tensor x, Tensor w, Tensor labels, Tensor? weights, int ignore_index, "
    "bool wants_dx, bool wants_dw) -> (Tensor, Tensor, Tensor)",
    _compute,
    lambda x, w, labels, weights, ignore_index, *wanted: _allocate(x, w, *wanted),
)


def _rounded(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    factor = factor.view(1, 1) / _scale(dtype)  # Without dimensions, it would be rounded to bf16 first.
    if torch.compiler.is_compiling():
        return (gradient * factor).to(dtype)
    is_large = gradient.numel() >= _LEAST_TO_MULTIPLY and gradient.numel() % _SPAN == 0
    if is_large and gradient.dtype == torch.bfloat16 and not why_not_hopper(gradient):
        # PyTorch's kernel for operands of two types takes several times as long as this product's epilogue.
        identity = torch.eye(_SPAN, dtype=dtype, device=gradient.device)
        operands = Operands(gradient.view(-1, _SPAN), identity, column_scale=factor.flatten().repeat(_SPAN))
        return whole_product(*operands[:-1], None, dtype, False, False).view(gradient.shape)
    return torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=dtype))  # In one pass.


class _Summed(torch.autograd.Function):
    """The gradients of a sum are known up to a factor, so the forward pass computes them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: Tensor,
        labels: Tensor,
        ignore_index: int,
        averages: bool,
        wanted: tuple[bool, bool],
    ) -> Tensor:
        losses, dx, dw = _operator(x, w, labels, None, ignore_index, *wanted)
        count = (labels != ignore_index).sum() if averages else labels.new_ones(())
        ctx.save_for_backward(x, w, dx, dw, count)
        ctx.wanted, ctx.dtype = wanted, x.dtype
        total: Tensor = losses.sum() / count
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, w, dx, dw, count = ctx.saved_tensors
        found = first_order(_NAME, lambda: _finished(ctx, dx, dw, grad / count.clamp(min=1)), x, w, grad)
        return *found, None, None, None, None


class _Each(torch.autograd.Function):
    """The backward pass computes the logits again, once it knows each loss's weight."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, labels: Tensor, ignore_index: int, wanted: tuple[bool, bool]
    ) -> Tensor:
        ctx.save_for_backward(x, w, labels)
        ctx.wanted, ctx.dtype, ctx.ignore_index = wanted, x.dtype, ignore_index
        losses: Tensor = _operator(x, w, labels, None, ignore_index, False, False)[0]
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, w, labels = ctx.saved_tensors

        def compute() -> list[Tensor | None]:
            weights = grad.masked_fill(labels == ctx.ignore_index, 0)
            # Weights of at most 1 keep the logits' gradients in range.
            largest = functional.pad(weights.abs(), (0, 1), value=torch.finfo(grad.dtype).tiny).max()
            _, dx, dw = _operator(x, w, labels, weights / largest, ctx.ignore_index, *ctx.wanted)
            return _finished(ctx, dx, dw, largest)

        return *first_order(_NAME, compute, x, w, grad), None, None, None


def _finished(ctx: Any, dx: Tensor, dw: Tensor, factor: Tensor) -> list[Tensor | None]:
    return [
        _rounded(each, factor, ctx.dtype) if wanted else None
        for each, wanted in zip((dx, dw), ctx.wanted, strict=True)
    ]


def linear_cross_entropy(
    x: Tensor, w: Tensor, labels: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """cross_entropy(linear(x, w).float(), labels), without all the logits at a time.

    x is [..., hidden], w is [classes, hidden], and labels are [...]. It has first derivatives.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction is {reduction!r}; expected "mean", "sum" or "none"')
    if w.dim() != 2 or len(w) == 0 or x.shape != (*labels.shape, w.shape[1]):
        raise ValueError(
            f"x, w and labels are {tuple(x.shape)}, {tuple(w.shape)} and {tuple(labels.shape)}; "
            "expected [..., hidden], [classes, hidden] and [...]"
        )
    x, w = autocast(x).reshape(labels.numel(), w.shape[1]), autocast(w)
    if x.dtype != w.dtype or not x.is_floating_point() or labels.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"x, w and labels are {x.dtype}, {w.dtype} and {labels.dtype}; "
            "expected one floating-point type twice, and torch.int64 or torch.int32"
        )
    if not on_one_device(x, w, labels):
        raise ValueError(
            f"x, w and labels are on {x.device}, {w.device} and {labels.device}; expected one device"
        )
    flat, wanted = labels.flatten().long(), (needs_gradient(x), needs_gradient(w))
    if not is_ordinary(x, w, labels):
        count_fallback("tensor")
        logits = functional.linear(x, w).to(_wide(x.dtype))
        result = functional.cross_entropy(logits, flat, ignore_index=ignore_index, reduction=reduction)
    elif reduction == "none":
        result = _Each.apply(x, w, flat, ignore_index, wanted)  # type: ignore[no-untyped-call]
    else:
        result = _Summed.apply(x, w, flat, ignore_index, reduction == "mean", wanted)  # type: ignore[no-untyped-call]
    return result.view(labels.shape) if reduction == "none" else result
