"""The custom operator tilehound::gemm, through which autograd, tracers and compilers see every product.

It computes alpha * a @ b + beta * c + bias. `a` and `b` are two matrices or two batches of one size, `c` has
the result's shape, and `bias` is one row. Broadcasting and transposing are views made outside it, whose
gradients PyTorch knows. With `tuned_only`, PyTorch computes what no good winner takes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _cuda, _gpus
from ._calls import DTYPES, allows_tf32, translate

_library = torch.library.Library("tilehound", "DEF")
_library.define(
    "gemm(Tensor a, Tensor b, Tensor? c, Tensor? bias, float alpha, float beta, bool tuned_only) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
gemm: Callable[[Tensor, Tensor, Tensor | None, Tensor | None, float, float, bool], Tensor]
gemm = torch.ops.tilehound.gemm.default


def _allocate(a: Tensor, b: Tensor, c: Tensor | None, bias: Tensor | None, *_: object) -> Tensor:
    """The result's memory, after the checks that keep a kernel inside its operands."""
    shape = (*a.shape[:-1], *b.shape[-1:])
    if a.dim() not in (2, 3) or b.shape[:-1] != (*a.shape[:-2], a.shape[-1]):
        raise RuntimeError(f"tilehound::gemm cannot multiply {tuple(a.shape)} by {tuple(b.shape)}")
    for name, tensor, expected in (("b", b, b.shape), ("c", c, shape), ("bias", bias, shape[-1:])):
        if tensor is not None and (
            tensor.shape != expected or tensor.dtype != a.dtype or tensor.device != a.device
        ):
            raise RuntimeError(
                f"tilehound::gemm: {name} is {tuple(tensor.shape)}, {tensor.dtype} on {tensor.device}; "
                f"expected {tuple(expected)}, {a.dtype} on {a.device}"
            )
    return a.new_empty(shape)


def _launch(
    d: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    alpha: float,
    beta: float,
    tuned_only: bool,
) -> str | None:
    """None once the product is on the stream, or else the reason to leave it to PyTorch."""
    if a.device.type != _cuda.DEVICE_TYPE:
        return "device"
    if a.dtype not in DTYPES or (a.dtype == torch.float32 and allows_tf32()):
        return "dtype"
    if a.numel() == 0 or b.numel() == 0:
        return "shape"
    ordinal = a.get_device()
    translation = translate(a, b, c, bias, alpha, beta)
    addresses = translation.addresses._replace(d=d.data_ptr())
    prepared = _gpus.prepare(ordinal, translation.call, addresses, tuned_only)
    if isinstance(prepared, str):
        return prepared
    gpu, scratch_bytes = prepared
    # Freeing it at once is safe: the allocator reuses it only for later work on this stream.
    scratch = a.new_empty(scratch_bytes, dtype=torch.uint8) if scratch_bytes else None
    scratch_address = 0 if scratch is None else scratch.data_ptr()
    gpu.launch(translation.call, *addresses, scratch_address, scratch_bytes, _cuda.current_stream(ordinal))
    return None


def gemm_into(
    d: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    alpha: float,
    beta: float,
    tuned_only: bool,
) -> Tensor:
    """The operator's work, for checked operands and a contiguous `d` that overlaps none of them."""
    reason = _launch(d, a, b, c, bias, alpha, beta, tuned_only)
    if reason is None:
        return d
    _gpus.fallbacks[reason] += 1
    # Autocast leaves calls with `out` alone.
    add = torch.addmm if a.dim() == 2 else torch.baddbmm
    if c is None:
        return add(d if bias is None else bias, a, b, beta=int(bias is not None), alpha=alpha, out=d)
    add(c, a, b, beta=beta, alpha=alpha, out=d)
    return d if bias is None else d.add_(bias)


def _compute(a: Tensor, b: Tensor, c: Tensor | None, bias: Tensor | None, *scalars: Any) -> Tensor:
    return gemm_into(_allocate(a, b, c, bias), a, b, c, bias, *scalars)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _, _, ctx.alpha, ctx.beta, ctx.tuned_only = inputs
    ctx.b_is_transposed = b.stride(-2) == 1
    ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    def product(left: Tensor, right: Tensor) -> Tensor:
        return gemm(left, right, None, None, ctx.alpha, 0.0, ctx.tuned_only)

    a, b = ctx.saved_tensors
    needs_a, needs_b, needs_c, needs_bias = ctx.needs_input_grad[:4]
    grad_a = product(grad, b.mT) if needs_a else None
    grad_b = None
    if needs_b:  # In a weight's own layout, which saves a copy when it is accumulated.
        grad_b = product(grad.mT, a).mT if ctx.b_is_transposed else product(a.mT, grad)
    grad_c = (grad if ctx.beta == 1 else grad * ctx.beta) if needs_c else None
    grad_bias = grad.flatten(end_dim=-2).sum(0) if needs_bias else None
    return grad_a, grad_b, grad_c, grad_bias, None, None, None


# An uncompiled frame inside a compiled function may call the operator, and its work must not be traced.
_library.impl("gemm", torch.compiler.disable(_compute), "CompositeExplicitAutograd")
torch.library.register_fake("tilehound::gemm", _allocate, lib=_library)
torch.library.register_autograd("tilehound::gemm", _backward, setup_context=_save, lib=_library)
