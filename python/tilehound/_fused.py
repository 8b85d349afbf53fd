"""linear, scaled_matmul and grouped_matmul: products with more to them than PyTorch's."""

import torch
from torch import Tensor

from ._epilogues import Activation, activate, check_activation, output_columns
from ._functions import as_rows, autocast, is_ordinary, linear_by_operator, objection_to_linear
from ._fused_calls import Operands, Recipe, checked_shape
from ._fused_operator import Plan, by_plan, fused_gemm, plan_product
from ._short_path import product


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def _plan_linear(operands: Operands, recipe: Recipe) -> Plan | None:
    """`a` and `c` have any number of dimensions, and `b` is the weight."""
    x, w, residual, bias = operands[:4]
    if x.dim() == 0 or w.dim() != 2:
        return None
    shape = (*x.shape[:-1], output_columns(w.shape[0], recipe.activation))
    if residual is not None and residual.shape != shape:
        return None
    matrices = Operands(as_rows(x), w.mT, None if residual is None else as_rows(residual), bias)
    copied = matrices.a.data_ptr() != x.data_ptr() or (
        residual is not None and matrices.c is not None and matrices.c.data_ptr() != residual.data_ptr()
    )
    return None if copied else plan_product(matrices, recipe, shape)


def linear(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(x @ w.T + bias) + residual, in one kernel unless the activation needs a gradient.

    For a gated activation such as "swiglu", `w` and `bias` hold the gate's half and then the up projection's.
    """
    if activation is None and residual is None:
        result = product(x, w, bias, True, False)
    else:
        check_activation(activation)
        result = by_plan(Operands(x, w, residual, bias), Recipe(activation, x.dtype), _plan_linear)
    if result is not None:
        return result
    if activation is None:
        return linear_by_operator(x, w, bias, residual, False)

    if _needs_gradient(x, w, bias, residual) or objection_to_linear(x, w, bias, False) is not None:
        result = activate(linear(x, w, bias), activation)
        return result if residual is None else result + residual
    x, w, bias = autocast(x), autocast(w), None if bias is None else autocast(bias)
    shape = (*x.shape[:-1], output_columns(w.shape[0], activation))
    c = None
    if (
        residual is not None
        and is_ordinary(residual)
        and (residual.shape, residual.dtype, residual.device) == (shape, x.dtype, x.device)
    ):
        c, residual = as_rows(residual), None
    result = fused_gemm(*Operands(as_rows(x), w.mT, c, bias), *Recipe(activation, x.dtype)).view(shape)
    return result if residual is None else result + residual


def _run(operands: Operands, recipe: Recipe) -> Tensor:
    if not is_ordinary(*operands):
        raise RuntimeError(
            "tilehound's FP8 and grouped products take plain strided tensors, and do not work under "
            "torch.func, forward-mode derivatives or torch.jit.trace"
        )
    return fused_gemm(*operands, *recipe)


def scaled_matmul(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    fast_accumulation: bool = False,
) -> Tensor:
    """activation((a * scale_a) @ (b * scale_b) + bias), for FP8 `a` [M, K] and `b` [K, N].

    The scales are float32: one value each; [M, 1] and [1, N]; or [M, K/128] and [K/128, N/128], rounded up.
    `b` should be a transposed weight, since one that is not contiguous in K is copied. There is no gradient.
    """
    operands = Operands(a, b, None, bias, scale_a, scale_b)
    recipe = Recipe(activation, out_dtype, fast_accumulation)
    result = by_plan(operands, recipe, plan_product)
    return _run(operands, recipe) if result is None else result


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accumulation: bool = False,
) -> Tensor:
    """Multiplies the rows of `a` [T, K] from offsets[g - 1], or 0, up to offsets[g] by b[g] [K, N].

    `offsets` is int32, on the GPU. Rows after the last offset hold arbitrary values. `bias` is [G, N]. FP8
    operands take the options of scaled_matmul, with a `scale_b` for each group.
    """
    if scale_a is None:
        a, b, bias = autocast(a), autocast(b), None if bias is None else autocast(bias)
    operands = Operands(a, b, None, bias, scale_a, scale_b, offsets)
    recipe = Recipe(
        activation, out_dtype or (a.dtype if scale_a is None else torch.bfloat16), fast_accumulation
    )
    result = by_plan(operands, recipe, plan_product)
    if result is not None:
        return result
    if scale_a is not None or not _needs_gradient(a, b, bias):
        return _run(operands, recipe)

    checked_shape(operands, recipe)
    result = _run(operands._replace(bias=None), recipe._replace(activation=None))
    if bias is not None:
        rows = torch.arange(a.shape[0], device=a.device, dtype=torch.int32)
        groups = torch.searchsorted(offsets.cummax(0).values, rows, right=True)
        result = result + torch.cat([bias, bias.new_zeros(1, bias.shape[1])])[groups]
    return activate(result, activation)
