"""The custom operators through which autograd, tracers and compilers see every product.

tilehound::gemm computes alpha * a @ b + beta * c + bias. `a` and `b` are two matrices or two batches of one
size, `c` has the result's shape, and `bias` is one row. Broadcasting and transposing are views made outside
it, whose gradients PyTorch knows. With `tuned_only`, PyTorch computes what no good winner takes.

tilehound::fused_gemm adds activations, FP8 and groups. Only a plain grouped product has a gradient: that of
an activation needs the product before it, which a fused kernel does not keep.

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
from ._product_fallback import compute_with_pytorch, group_rows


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
    grad_bias = grad.flatten(end_dim=-2).sum(0) if needs_bias else None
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


def _allocate_weight_gradient(a: Tensor, grad: Tensor, offsets: Tensor) -> Tensor:
    return a.new_empty(offsets.shape[0], a.shape[1], grad.shape[1])


def _weight_gradient(a: Tensor, grad: Tensor, offsets: Tensor) -> Tensor:
    """These groups divide K, for which tilehound has no kernel."""
    gradient = _allocate_weight_gradient(a, grad, offsets)
    for group, rows in enumerate(group_rows(offsets, a.shape[0])):
        torch.mm(a[rows].T, grad[rows], out=gradient[group])
    return gradient


def _save_groups(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    operands, recipe = _fused(*inputs)
    extras = (operands.c, operands.bias, operands.scale_b, recipe.activation)
    ctx.has_gradient = operands.offsets is not None and all(each is None for each in extras)
    if ctx.has_gradient:
        ctx.save_for_backward(operands.a, inputs[1], operands.offsets)


def _backward_of_groups(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if not ctx.has_gradient:
        raise RuntimeError(
            "tilehound has no gradient for FP8 products or fused epilogues; use torch.no_grad(), "
            "or write the gradient's products in a torch.autograd.Function"
        )
    a, b, offsets = ctx.saved_tensors
    grad_a = grad_b = None
    if ctx.needs_input_grad[0]:
        grad_a = fused_product(Operands(grad, b, offsets=offsets), Recipe())
        in_a_group = torch.arange(a.shape[0], device=a.device).unsqueeze(1) < offsets.max()
        grad_a = torch.where(in_a_group, grad_a, 0)
    if ctx.needs_input_grad[1]:
        grad_b = _grouped_weight_gradient(a, grad, offsets)
    return grad_a, grad_b, *[None] * 8


_fused_gemm = define(
    "fused_gemm(Tensor a, Tensor b, Tensor? c, Tensor? bias, Tensor? scale_a, Tensor? scale_b, "
    "Tensor? offsets, str? activation, ScalarType out_dtype, bool fast_accumulation) -> Tensor",
    lambda *arguments: _run(*_fused(*arguments), compute_with_pytorch),
    lambda *arguments: _allocate(*_fused(*arguments)),
    gradient=(_save_groups, _backward_of_groups),
)
_grouped_weight_gradient = define(
    "grouped_weight_gradient(Tensor a, Tensor grad, Tensor offsets) -> Tensor",
    _weight_gradient,
    _allocate_weight_gradient,
    waits=True,
)


def read_arguments(*arguments: Any) -> tuple[Operands, Recipe]:
    """Those of tilehound::product."""
    return Operands(*arguments[:-3]), Recipe(arguments[-3], False, *arguments[-2:])


whole_product = define(
    "product(Tensor a, Tensor w, Tensor? c, Tensor? bias, Tensor? scale_a, Tensor? scale_b, Tensor? offsets, "
    "Tensor? w_up, Tensor? bias_up, Tensor? column_scale, str? activation, ScalarType out_dtype, "
    "bool fast_accumulation) -> Tensor",
    lambda *arguments: _run(*read_arguments(*arguments), compute_with_pytorch),
    lambda *arguments: _allocate(*read_arguments(*arguments)),
)
