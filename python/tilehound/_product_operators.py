"""The custom operators through which autograd, tracers and compilers see every product.

tilehound::gemm computes alpha * a @ b + beta * c + bias. `a` and `b` are two matrices or two batches of one
size, `c` has the result's shape, and `bias` is one row. Broadcasting and transposing are views made outside
it, whose gradients PyTorch knows. With `tuned_only`, PyTorch computes what no good winner takes.

tilehound::fused_gemm adds activations, FP8 and groups. Only a grouped product with at most a bias has a
gradient: that of an activation needs the product before it, which a fused kernel does not keep.

tilehound::product takes every operand. The compiler backend calls it once the gradients have been traced.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._gpus import fallbacks
from ._launch import launch
from ._library import define
from ._product import Operands, Recipe, checked_shape, read_product, transposed
from ._product_fallback import compute_with_pytorch
from ._weight_gradient import allocate_weight_gradient, compute_weight_gradient


def _allocate(operands: Operands, recipe: Recipe) -> Tensor:
    return operands.a.new_empty(checked_shape(operands, recipe), dtype=recipe.out_dtype)


def _run(
    operands: Operands, recipe: Recipe, by_pytorch: Callable[[Tensor, Operands, Recipe], Tensor]
) -> Tensor:
    result = launch(read_product, recipe, tuple(operands), eager=False)
    if isinstance(result, Tensor):
        return result
    d = _allocate(operands, recipe)
    fallbacks[result or "tensor"] += 1
    return by_pytorch(d, operands, recipe)


def _plain(
    a: Tensor, b: Tensor, c: Tensor | None, bias: Tensor | None, alpha: float, beta: float, tuned_only: bool
) -> tuple[Operands, Recipe]:
    return Operands(a, transposed(b), c, bias), Recipe(tuned_only=tuned_only, alpha=alpha, beta=beta)


def _add_with_pytorch(d: Tensor, operands: Operands, recipe: Recipe) -> Tensor:
    a, w, c, bias = operands[:4]
    # Autocast leaves calls with `out` alone.
    add = torch.addmm if a.dim() == 2 else torch.baddbmm
    if c is None:
        return add(
            d if bias is None else bias, a, w.mT, beta=int(bias is not None), alpha=recipe.alpha, out=d
        )
    add(c, a, w.mT, beta=recipe.beta, alpha=recipe.alpha, out=d)
    return d if bias is None else d.add_(bias)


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
    grad_bias = grad.sum(tuple(range(grad.dim() - 1))) if needs_bias else None
    return grad_a, grad_b, grad_c, grad_bias, None, None, None


gemm = define(
    "gemm(Tensor a, Tensor b, Tensor? c, Tensor? bias, float alpha, float beta, bool tuned_only) -> Tensor",
    lambda *arguments: _run(*_plain(*arguments), _add_with_pytorch),
    lambda *arguments: _allocate(*_plain(*arguments)),
    gradient=(_save, _backward),
)


def _fused(a: Tensor, b: Tensor, *rest: Any) -> tuple[Operands, Recipe]:
    *tensors, activation, out_dtype, fast_accumulation = rest
    return Operands(a, transposed(b), *tensors), Recipe(activation, False, out_dtype, fast_accumulation)


def fused_product(operands: Operands, recipe: Recipe) -> Tensor:
    a, _, *others = operands[:7]
    out_dtype = recipe.out_dtype or operands.a.dtype
    return _fused_gemm(
        a, transposed(operands.w), *others, recipe.activation, out_dtype, recipe.fast_accumulation
    )


def grouped_product(a: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
    """With weights [G, N, K]. Rows after the last group hold arbitrary values."""
    return fused_product(Operands(a, w, bias=bias, offsets=offsets), Recipe())


def _input_gradient(grad: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    in_a_group = torch.arange(grad.shape[0], device=grad.device).unsqueeze(1) < offsets.max()
    return torch.where(in_a_group, grouped_product(grad, b, offsets), 0)


def weight_gradient(grad: Tensor, a: Tensor, offsets: Tensor, is_transposed: bool) -> Tensor:
    """Of weights [G, N, K], in their own layout, which saves a copy when it is accumulated."""
    return _weight_gradient(a, grad, offsets).mT if is_transposed else _weight_gradient(grad, a, offsets)


def bias_gradient(grad: Tensor, offsets: Tensor, factors: Tensor | None = None) -> Tensor:
    """The sum of each group's rows, each times its factor. A scatter would add them in no fixed order."""
    column = grad.new_ones(grad.shape[0]) if factors is None else factors.to(grad.dtype)
    return _weight_gradient(column.unsqueeze(1).repeat(1, 8), grad, offsets)[
        :, 0
    ]  # The kernel's least height.


def _save_groups(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    operands, recipe = _fused(*inputs)
    extras = (operands.c, operands.scale_b, recipe.activation)
    ctx.has_gradient = operands.offsets is not None and all(each is None for each in extras)
    if ctx.has_gradient:
        a, b = inputs[:2]
        ctx.is_transposed = b.stride(2) == 1
        needs_a, needs_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None, operands.offsets)


def _backward_of_groups(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if not ctx.has_gradient:
        raise RuntimeError(
            "tilehound has no gradient for FP8 products or fused epilogues; use torch.no_grad(), "
            "or write the gradient's products in a torch.autograd.Function"
        )
    a, b, offsets = ctx.saved_tensors
    needs_a, needs_b, _, needs_bias = ctx.needs_input_grad[:4]
    grad_a = _input_gradient(grad, b, offsets) if needs_a else None
    grad_b = weight_gradient(grad, a, offsets, ctx.is_transposed).mT if needs_b else None
    return grad_a, grad_b, None, bias_gradient(grad, offsets) if needs_bias else None, *[None] * 6


def _backward_of_weight_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, offsets = ctx.saved_tensors
    grad_a = _input_gradient(b, grad, offsets) if ctx.needs_input_grad[0] else None
    grad_b = _input_gradient(a, grad.mT, offsets) if ctx.needs_input_grad[1] else None
    return grad_a, grad_b, None


_fused_gemm = define(
    "fused_gemm(Tensor a, Tensor b, Tensor? c, Tensor? bias, Tensor? scale_a, Tensor? scale_b, "
    "Tensor? offsets, str? activation, ScalarType out_dtype, bool fast_accumulation) -> Tensor",
    lambda *arguments: _run(*_fused(*arguments), compute_with_pytorch),
    lambda *arguments: _allocate(*_fused(*arguments)),
    gradient=(_save_groups, _backward_of_groups),
)
_weight_gradient = define(
    "grouped_weight_gradient(Tensor a, Tensor b, Tensor offsets) -> Tensor",
    compute_weight_gradient,
    allocate_weight_gradient,
    gradient=(lambda ctx, inputs, output: ctx.save_for_backward(*inputs), _backward_of_weight_gradient),
)


def read_arguments(*arguments: Any) -> tuple[Operands, Recipe]:
    """Those of tilehound::product."""
    *tensors, activation, out_dtype, fast_accumulation, is_backward = arguments
    return Operands(*tensors), Recipe(
        activation, False, out_dtype, fast_accumulation, is_backward=is_backward
    )


whole_product = define(
    "product(Tensor a, Tensor w, Tensor? c, Tensor? bias, Tensor? scale_a, Tensor? scale_b, Tensor? offsets, "
    "Tensor? w_up, Tensor? bias_up, Tensor? column_scale, str? activation, ScalarType out_dtype, "
    "bool fast_accumulation, bool is_backward) -> Tensor",
    lambda *arguments: _run(*read_arguments(*arguments), compute_with_pytorch),
    lambda *arguments: _allocate(*read_arguments(*arguments)),
)
