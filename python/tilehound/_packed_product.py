"""Products with a packed weight, and the operators through which compilers and autograd see them.

tilehound::packed_product is tilehound::product with the bytes of a packed weight as `w`. What no kernel takes
is multiplied by the unpacked weight. Only the plain product has a gradient, for its input.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ._dispatch import autocast, dtype_of, is_ordinary, needs_gradient
from ._epilogues import GATED_PAIRS, activate, check_activation
from ._gpus import fallbacks
from ._launch import Call, Tensors, is_constrained, launch, on_one_device
from ._library import define
from ._packed import HALF_TYPES, PackedWeight, multiplies
from ._packed_layouts import STRIP_ROWS, Form, expand, expand_operator, matrix_bytes
from ._product import Operands, Recipe, checked_shape, read_product
from ._product_fallback import compute_with_pytorch

_ROW_BYTES = 16  # What an input's rows are multiples of.


def _as_dense(operands: Operands, form: Form) -> Operands:
    """With stand-ins for the weights, that have their shape and type."""
    for data in (operands.w, operands.w_up):
        if data is not None and not on_one_device(operands.a, data):
            raise ValueError(f"the input is on {operands.a.device}, and the packed weight on {data.device}")
    w = torch.empty(form.shape, dtype=form.dtype, device="meta")
    return operands._replace(w=w, w_up=None if operands.w_up is None else w)


def read_packed(options: tuple[Form, Recipe], tensors: Tensors) -> Call | str | None:
    form, recipe = options
    operands = Operands(*tensors)  # type: ignore[arg-type]
    call = read_product(recipe, _as_dense(operands, form)[: len(tensors)])
    if not isinstance(call, Call):
        return call
    if any(
        each is not None and (each.data_ptr() % 16 or each.stride() != (1,))
        for each in (operands.w, operands.w_up)
    ):
        return None
    return call._replace(fields=call.fields | {"b_format": form.layout, "stride_b": matrix_bytes(form)})


def _arguments(*arguments: Any) -> tuple[Operands, Form, Recipe]:
    *tensors, layout, shape, dtype, activation, out_dtype, fast_accumulation = arguments
    return (
        Operands(*tensors),
        Form(layout, tuple(shape), dtype),
        Recipe(activation, False, out_dtype, fast_accumulation),
    )


def _allocate(*arguments: Any) -> Tensor:
    operands, form, recipe = _arguments(*arguments)
    return operands.a.new_empty(checked_shape(_as_dense(operands, form), recipe), dtype=recipe.out_dtype)


def _run(*arguments: Any) -> Tensor:
    operands, form, recipe = _arguments(*arguments)
    result = launch(read_packed, (form, recipe), tuple(operands), eager=False)
    if isinstance(result, Tensor):
        return result
    d = _allocate(*arguments)
    if d.numel() == 0:
        return d
    fallbacks[result or "tensor"] += 1
    w, w_up = (
        None if data is None else expand(form, data, form.dtype) for data in (operands.w, operands.w_up)
    )
    return compute_with_pytorch(d, operands._replace(w=w, w_up=w_up), recipe)  # type: ignore[arg-type]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    operands, ctx.form, recipe = _arguments(*inputs)
    ctx.is_plain = recipe.activation is None and all(each is None for each in operands[2:])
    ctx.inputs = len(inputs)
    ctx.save_for_backward(operands.w)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if not ctx.is_plain:
        raise RuntimeError("tilehound has no gradient for grouped or FP8 products with a packed weight")
    layout, shape, dtype, _ = ctx.form
    return grad @ expand_operator(ctx.saved_tensors[0], layout, shape, dtype), *[None] * (ctx.inputs - 1)


_product = define(
    "packed_product(Tensor a, Tensor w, Tensor? c, Tensor? bias, Tensor? scale_a, Tensor? scale_b, "
    "Tensor? offsets, Tensor? w_up, Tensor? bias_up, int layout, int[] shape, ScalarType dtype, "
    "str? activation, ScalarType out_dtype, bool fast_accumulation) -> Tensor",
    _run,
    _allocate,
    gradient=(_save, _backward),
)


def recomputed(function: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
    """For one that widens a weight. Otherwise every layer would keep that until the backward pass."""
    if needs_gradient(*tensors) and is_ordinary(*tensors):
        return cast(Tensor, checkpoint(function, *tensors, use_reentrant=False, preserve_rng_state=False))
    return function(*tensors)


def autocast_for(packed: PackedWeight, tensor: Tensor) -> Tensor:
    """Autocast cannot change a weight that has a type of its own, so it casts the other operands to that."""
    is_on = torch.is_autocast_enabled("cuda" if tensor.is_cuda else "cpu")
    if (
        is_on
        and dtype_of(tensor) in HALF_TYPES
        and packed.dtype in HALF_TYPES
        and not packed.takes_either_type
    ):
        return tensor.to(packed.dtype)
    return autocast(tensor)


def packed_product(operands: Operands, packed: PackedWeight, recipe: Recipe) -> Tensor:
    """`operands.w` is its data, and any `w_up` that of a weight that is packed alike."""
    a, shape = operands.a, packed.shape
    if a.dim() == 0 or a.shape[-1] != shape[-1] or len(shape) != (2 if operands.offsets is None else 3):
        expected = "[..., K] and [N, K]" if operands.offsets is None else "[T, K] and [G, N, K]"
        raise ValueError(f"the input is {tuple(a.shape)} and the packed weight {shape}; expected {expected}")
    dtype = a.dtype if multiplies(packed, a.dtype) else packed.dtype
    if packed.order is not None:
        a = a.index_select(-1, packed.order)
    if padding := -a.shape[-1] % (_ROW_BYTES // dtype.itemsize):  # The last tile has room for it.
        a = functional.pad(a, (0, padding))
    shape = (*shape[:-1], shape[-1] + padding if packed.order is None else a.shape[-1])
    tensors = (a, *operands[1:9])
    result = launch(read_packed, (Form(packed.layout, shape, dtype), recipe), tensors)
    if type(result) is Tensor:
        return result
    return _product(
        *tensors,
        packed.layout,
        shape,
        dtype,
        recipe.activation,
        recipe.out_dtype or a.dtype,
        recipe.fast_accumulation,
    )


def packed_linear(
    x: Tensor, w: PackedWeight, bias: Tensor | None, activation: str | None, residual: Tensor | None
) -> Tensor:
    check_activation(activation)
    out_dtype = dtype_of(x)
    x, bias = autocast_for(w, x), None if bias is None else autocast_for(w, bias)
    if bias is not None and (bias.shape, bias.dtype) != (w.shape[-2:-1], x.dtype):
        raise ValueError(
            f"bias is {tuple(bias.shape)} of {bias.dtype}; expected {w.shape[-2:-1]} of {x.dtype}"
        )
    is_gated = activation in GATED_PAIRS
    if needs_gradient(x, bias, residual) or (is_gated and w.shape[-2] % (2 * STRIP_ROWS) != 0):
        result = packed_product(Operands(x, w.data), w, Recipe())
        result = activate(result if bias is None else result + bias, activation)
    else:
        c = None
        shape = (*x.shape[:-1], w.shape[-2] // (2 if is_gated else 1))
        if residual is not None and residual.shape == shape and residual.dtype == x.dtype == out_dtype:
            c, residual = residual, None
        result = packed_product(Operands(x, w.data, c, bias), w, Recipe(activation))
    result = result if result.dtype == out_dtype else result.to(out_dtype)
    return result if residual is None else result + residual


def are_a_pair(gate: PackedWeight, up: PackedWeight, biases: tuple[Tensor | None, ...]) -> bool:
    """Whether one kernel can take a gated pair whose halves were packed one by one."""
    return (
        (gate.layout, gate.shape, gate.dtype) == (up.layout, up.shape, up.dtype)
        and not gate.is_dense
        and gate.order is up.order
        and gate.shape[-2] % STRIP_ROWS == 0
        and (biases[0] is None) == (biases[1] is None)
    )


def can_fuse_pair(x: Tensor, gate: PackedWeight, up: PackedWeight, biases: tuple[Tensor | None, ...]) -> bool:
    return are_a_pair(gate, up, biases) and not needs_gradient(x, *biases) and not _is_constrained(x.dtype)


def _is_constrained(dtype: torch.dtype) -> bool:
    return is_constrained(dtype)


torch.compiler.assume_constant_result(_is_constrained)  # The compiler calls it once, while it traces.
