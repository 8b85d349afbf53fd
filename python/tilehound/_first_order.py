"""Backward passes that have no derivative, and say so."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Gradients = Sequence[Tensor | None]


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], Gradients], *_: Tensor | None) -> Gradients:
        ctx.function_name = name
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(
            f"tilehound's {ctx.function_name} has no second derivatives; use PyTorch's for them"
        )


def first_order(name: str, compute: Callable[[], Gradients], *sources: Tensor | None) -> Gradients:
    """What `compute` gives, which depends on `sources`. Differentiating it raises.

    once_differentiable looks only at the incoming gradient, so a gradient penalty would silently lose a term.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return compute()
    gradients: Gradients = _Refusal.apply(name, compute, *sources)  # type: ignore[no-untyped-call]
    return gradients
