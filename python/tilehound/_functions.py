"""Products: PyTorch's rules for shapes and types, around tilehound's operators.

What tilehound cannot take goes to PyTorch unchanged, and so does a malformed call, for PyTorch's own error.
"""

import math
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.nn import functional

from ._dispatch import autocast, count_fallback, dtype_of, is_ordinary, needs_gradient, why_not_taken
from ._epilogues import FUNCTIONS, GATED_PAIRS, Activation, activate, check_activation, output_columns
from ._gpus import plans
from ._launch import PLAIN_TYPES, SETTINGS, Call, is_watched, launch, plan, remember
from ._packed import PackedWeight
from ._packed_product import autocast_for, can_fuse_pair, packed_linear, packed_product
from ._product import Operands, Recipe, checked_shape, read_product, transposed
from ._product_operators import fused_product, gemm


def as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _as_factors(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """torch.matmul's operands as two matrices or two batches, and its result's shape."""
    if b.dim() <= 2:
        return as_rows(a), b if b.dim() == 2 else b.unsqueeze(1), (*a.shape[:-1], *b.shape[1:])
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], b.shape[-1])

    def as_batch(tensor: Tensor) -> Tensor:
        return tensor.expand(*batch, *tensor.shape[-2:]).reshape(math.prod(batch), *tensor.shape[-2:])

    return as_batch(a if a.dim() > 1 else a.unsqueeze(0)), as_batch(b), shape


def _can_multiply(a: Tensor, b: Tensor) -> bool:
    return a.dim() > 0 and b.dim() > 0 and a.shape[-1] == b.shape[-2 if b.dim() > 1 else 0]


def _matmul_into(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    reason = why_not_taken(a, b, out) or (None if _can_multiply(a, b) else "shape")
    if reason is None and not a.dtype == b.dtype == out.dtype == dtype_of(a):
        reason = "dtype"  # Autocast does not apply to a call with `out`.
    if reason is None and needs_gradient(a, b, out):
        reason = "tensor"
    if reason is not None:
        count_fallback(reason)
        return torch.matmul(a, b, out=out)

    left, right, shape = _as_factors(a, b)
    if out.shape != shape:
        out.resize_(shape)
    if _lies_apart(out, a, b):
        written = Operands(left, right.mT, out=out.view(*left.shape[:-1], right.shape[-1]))
        if isinstance(launch(read_product, (), tuple(written)), Tensor):
            torch.autograd.graph.increment_version(out)
            return out
    return out.copy_(gemm(left, right, None, None, 1.0, 0.0, False).view(shape))


def _lies_apart(out: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether it is dense, and in other memory than the factors."""
    if is_watched() or any(type(tensor) not in PLAIN_TYPES for tensor in (out, a, b)):
        return False
    return out.is_contiguous() and out.untyped_storage().data_ptr() not in (
        a.untyped_storage().data_ptr(),
        b.untyped_storage().data_ptr(),
    )


def _read_matmul(options: tuple[()], tensors: Any) -> Call | str | None:
    a, b = tensors
    return read_product(options, (a, b.detach().mT)) if b.dim() == 2 or a.dim() == b.dim() == 3 else "shape"


def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """As torch.matmul."""
    if out is not None:
        return _matmul_into(a, b, out)
    result = launch(_read_matmul, (), (a, b))
    if type(result) is Tensor:
        return result
    reason = why_not_taken(a, b) or (None if _can_multiply(a, b) else "shape")
    if reason is not None:
        count_fallback(reason)
        return torch.matmul(a, b)
    left, right, shape = _as_factors(autocast(a), autocast(b))
    return gemm(left, right, None, None, 1.0, 0.0, False).view(shape)


def addmm(c: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """As torch.addmm: beta * c + alpha * a @ b."""
    reason = why_not_taken(a, b, c) or (None if a.dim() == b.dim() == 2 and _can_multiply(a, b) else "shape")
    if reason is not None:
        count_fallback(reason)
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    c, a, b = autocast(c), autocast(a), autocast(b)
    if beta == 1 and c.shape == b.shape[1:]:
        return gemm(a, b, None, c, float(alpha), 0.0, False)
    return gemm(a, b, c.expand(a.shape[0], b.shape[1]), None, float(alpha), float(beta), False)


def _why_no_winner(ordinal: int, dtype: torch.dtype, m: int, n: int, k: int, has_bias: bool) -> str | None:
    key = (ordinal, dtype, m, n, k, has_bias, SETTINGS[dtype]())
    found = plans.get(key)
    if found is None:
        x, w, bias = (torch.empty(shape, dtype=dtype, device="meta") for shape in ((m, k), (n, k), (n,)))
        found = plan(read_product, Recipe(tuned_only=True), (x, w, None, bias if has_bias else None), ordinal)
        remember(key, found)
    return found if isinstance(found, str) else None


torch.compiler.assume_constant_result(_why_no_winner)  # The compiler calls it once, while it traces.


def _why_not_linear(x: Tensor, w: Tensor, bias: Tensor | None, tuned_only: bool) -> str | None:
    reason = why_not_taken(x, w, bias)
    if reason is not None:
        return reason
    if (
        x.dim() == 0
        or w.dim() != 2
        or x.shape[-1] != w.shape[1]
        or (bias is not None and bias.shape != w.shape[:1])
    ):
        return "shape"
    # Deciding here leaves an untuned layer wholly to PyTorch, its compiler included. With symbolic sizes, the
    # operator decides at each call.
    m, n, k = math.prod(x.shape[:-1]), w.shape[0], w.shape[1]
    if tuned_only and has_static_value(m) and has_static_value(n) and has_static_value(k):
        return _why_no_winner(x.get_device(), dtype_of(x), int(m), int(n), int(k), bias is not None)
    return None


def linear_by_operator(
    x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None, recipe: Recipe
) -> Tensor:
    activation = recipe.activation
    check_activation(activation)
    reason = _why_not_linear(x, w, bias, recipe.tuned_only)
    if reason is not None:
        count_fallback(reason)
        result = activate(functional.linear(x, w, bias), activation)
    elif activation is not None and needs_gradient(x, w, bias, residual):
        result = activate(linear(x, w, bias), activation)
    else:
        x, w, bias = autocast(x), autocast(w), None if bias is None else autocast(bias)
        shape = (*x.shape[:-1], output_columns(w.shape[0], activation))
        c = None
        if (
            residual is not None
            and is_ordinary(residual)
            and (residual.shape, residual.dtype, residual.device) == (shape, x.dtype, x.device)
        ):
            c, residual = as_rows(residual), None
        if activation is None:
            result = gemm(as_rows(x), w.mT, c, bias, 1.0, 1.0, recipe.tuned_only)
        else:
            result = fused_product(Operands(as_rows(x), w, c, bias), recipe)
        if x.dim() != 2:  # PyTorch's own result for a matrix is no view, and so may be detached in place.
            result = result.view(shape)
    return result if residual is None else result + residual


Weight: TypeAlias = Tensor | PackedWeight


def _linear_of_pair(x: Tensor, pair: tuple[Weight, Weight], bias: Any, activation: str | None) -> Tensor:
    gate, up = pair
    if activation not in GATED_PAIRS:
        raise ValueError(
            f"activation is {activation!r}; a pair of weights needs one of {', '.join(GATED_PAIRS)}"
        )
    biases = bias if isinstance(bias, tuple) else (None, None) if bias is None else tuple(bias.chunk(2))
    if not (
        isinstance(gate, PackedWeight) and isinstance(up, PackedWeight) and can_fuse_pair(x, gate, up, biases)
    ):
        return FUNCTIONS[GATED_PAIRS[activation]](linear(x, gate, biases[0])) * linear(x, up, biases[1])
    first, second = (None if each is None else autocast_for(gate, each) for each in biases)
    operands = Operands(autocast_for(gate, x), gate.data, None, first, w_up=up.data, bias_up=second)
    return packed_product(operands, gate, Recipe(activation)).to(dtype_of(x))


def linear(
    x: Tensor,
    w: Weight | tuple[Weight, Weight],
    bias: Any = None,
    *,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(x @ w.T + bias) + residual, in one kernel unless the activation needs a gradient.

    For a gated activation such as "swiglu", `w` and `bias` hold the gate's half and then the up projection's.
    Each may also be a tuple of the two halves. `w` may be packed.
    """
    if not isinstance(w, Tensor):
        if isinstance(w, tuple):
            product = _linear_of_pair(x, w, bias, activation)
            return product if residual is None else product + residual
        if isinstance(w, PackedWeight) and not w.is_dense:
            return packed_linear(x, w, bias, activation, residual)
        w = w.data if isinstance(w, PackedWeight) else w
    result = launch(read_product, (activation,), (x, w, residual, bias)) if w.ndim == 2 else None
    if type(result) is Tensor:
        return result
    return linear_by_operator(x, w, bias, residual, Recipe(activation))


def _fused(operands: Operands, recipe: Recipe) -> Tensor:
    result = launch(read_product, recipe, tuple(operands))
    if isinstance(result, Tensor):
        return result
    if not is_ordinary(*operands):
        raise RuntimeError(
            "tilehound's FP8 and grouped products take plain strided tensors, and do not work under "
            "torch.func, forward-mode derivatives or torch.jit.trace"
        )
    return fused_product(operands, recipe)


def scaled_matmul(
    a: Tensor,
    b: Weight,
    scale_a: Tensor | None,
    scale_b: Tensor,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    fast_accumulation: bool = False,
) -> Tensor:
    """activation((a * scale_a) @ (b * scale_b) + bias), for FP8 `a` [M, K] and `b` [K, N].

    The scales are float32: one value each; [M, 1] and [1, N]; or [M, K/128] and [K/128, N/128], rounded up.
    With the last kind of `scale_b`, `scale_a` may be None: `a` then has the result's type, and is quantised
    here. `b` should be a transposed weight, since one that is not contiguous in K is copied. There is no
    gradient. `b` may also be a 2:4 weight [N, K].
    """
    recipe = Recipe(activation, False, out_dtype, fast_accumulation)
    if isinstance(b, PackedWeight):
        return packed_product(Operands(a, b.data, None, bias, scale_a, scale_b), b, recipe)
    return _fused(Operands(a, transposed(b), None, bias, scale_a, scale_b), recipe)


def grouped_matmul(
    a: Tensor,
    b: Weight,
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
    operands take the options of scaled_matmul, with a `scale_b` for each group. `b` may also be a packed
    weight [G, N, K].
    """
    if isinstance(b, PackedWeight) and not b.is_dense and scale_a is None and out_dtype is None:
        cast, bias = autocast_for(b, a), None if bias is None else autocast_for(b, bias)
        operands = Operands(cast, b.data, None, bias, None, scale_b, offsets)
        return packed_product(operands, b, Recipe(activation, fast_accumulation=fast_accumulation)).to(
            dtype_of(a)
        )
    if scale_b is None:
        a, bias = autocast(a), None if bias is None else autocast(bias)
    out_dtype = out_dtype or (a.dtype if scale_a is None else torch.bfloat16)
    recipe = Recipe(activation, False, out_dtype, fast_accumulation)
    if isinstance(b, PackedWeight):
        if not b.is_dense:
            return packed_product(Operands(a, b.data, None, bias, scale_a, scale_b, offsets), b, recipe)
        b = b.data.mT
    b = autocast(b) if scale_a is None else b
    operands = Operands(a, transposed(b), None, bias, scale_a, scale_b, offsets)
    if scale_b is not None or not needs_gradient(a, b, bias):
        return _fused(operands, recipe)

    checked_shape(operands, recipe)
    return activate(_fused(operands, recipe._replace(activation=None)), activation)
