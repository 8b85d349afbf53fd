"""The activations that can be fused, and what each computes."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "reglu", "geglu", "geglu_tanh", "swiglu"]

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}

# The function of the product's first half, times its second half.
GATED_PAIRS = {"reglu": "relu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "swiglu": "silu"}


def check_activation(activation: str | None) -> None:
    if activation is not None and activation not in FUNCTIONS and activation not in GATED_PAIRS:
        names = ", ".join([*FUNCTIONS, *GATED_PAIRS])
        raise ValueError(f"activation is {activation!r}; expected one of {names}, or None")


def output_columns(n: int, activation: str | None) -> int:
    if activation not in GATED_PAIRS:
        return n
    if n % 2:
        raise ValueError(f"{activation} takes the two halves of the product, but that has {n} columns")
    return n // 2


def epilogue_text(bias: bool, activation: str | None, residual: bool, scaled: bool = False) -> str:
    steps = (bias and "bias", activation, scaled and "column_scale", residual and "residual")
    return "+".join(step for step in steps if step) or "none"


def activation_gradient(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    """With PyTorch's own operators."""
    aten: Any = torch.ops.aten
    operator = {
        "relu": partial(aten.threshold_backward, threshold=0),
        "gelu": aten.gelu_backward,
        "gelu_tanh": partial(aten.gelu_backward, approximate="tanh"),
        "silu": aten.silu_backward,
    }[activation]
    result: Tensor = operator(grad, x)
    return result


def activate(product: Tensor, activation: str | None) -> Tensor:
    """With PyTorch's own operators."""
    if activation is None:
        return product
    if activation not in GATED_PAIRS:
        return FUNCTIONS[activation](product)
    half = output_columns(product.shape[-1], activation)
    return FUNCTIONS[GATED_PAIRS[activation]](product[..., :half]) * product[..., half:]
