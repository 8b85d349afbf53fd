"""Puts the routers of transformers' experts on tilehound.route. They are recognised by what they compute."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import _gpus
from ._classes import give_forward, own_class
from ._dispatch import dtype_of, needs_gradient
from ._functions import as_rows
from ._hopper import why_not_hopper
from ._moe_routing import Choice, choose, choose_with_pytorch
from ._packed import HALF_TYPES

_BIAS = "e_score_correction_bias"


def _choice(router: Any, has_choice_bias: bool, dtype: torch.dtype) -> Choice:
    """Mixtral's, Qwen's and gpt-oss's; or with a bias for the choice, DeepSeek-V3's."""
    renormalise = getattr(router, "norm_topk_prob", True)
    if not has_choice_bias:
        return Choice(router.top_k, "softmax", renormalise, 1.0, 1, 1, 1, dtype, torch.int64)
    groups = router.num_group, router.topk_group, 2
    return Choice(
        router.top_k, "sigmoid", renormalise, router.routed_scaling_factor, *groups, dtype, torch.int64
    )


class _Form(NamedTuple):
    """Of a class of routers. The logits and the weights are wide if they are float32 for a 16-bit input."""

    wide_logits: bool
    wide_weights: bool
    has_bias: bool
    has_choice_bias: bool


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, is_wide: bool) -> Tensor:
    if is_wide:
        x, weight, bias = x.float(), weight.float(), None if bias is None else bias.float()
    return functional.linear(as_rows(x), weight, bias)


def _forward(base: Any, form: _Form) -> Callable[..., Any]:
    wide_logits, wide_weights, has_bias, has_choice_bias = form

    def forward(self: Any, hidden_states: Tensor) -> Any:
        x, weight, bias = hidden_states, self.weight, self.bias if has_bias else None
        choice_bias = getattr(self, _BIAS) if has_choice_bias else None
        if (
            self.training
            or x.dtype not in HALF_TYPES
            or dtype_of(weight) != weight.dtype
            or why_not_hopper(x, weight, choice_bias)
            or needs_gradient(x, weight, bias)
            or any(_gpus.constraints())
        ):
            return base.forward(self, hidden_states)
        logits = _logits(x, weight, bias, wide_logits)
        choice = _choice(self, has_choice_bias, torch.float32 if wide_weights else logits.dtype)
        ids, weights = choose(logits, choice_bias, choice)
        return logits, weights, ids

    return forward


def _stand_in(router: nn.Module, draw: Callable[..., Tensor]) -> Any:
    """With random parameters in host memory, and few inputs."""
    experts, other = len(router._parameters["weight"]), copy.copy(router)  # type: ignore[arg-type]
    made = {"weight": draw(experts, 8).bfloat16(), "bias": draw(experts).bfloat16(), _BIAS: draw(experts) / 4}
    vars(other).update(
        {kind: {name: made[name] for name in getattr(router, kind)} for kind in ("_parameters", "_buffers")},
        hidden_dim=8,
        training=False,
    )
    return other


def _recognise(router: nn.Module) -> _Form | None:
    generator, forward = torch.Generator().manual_seed(0), own_class(router).forward

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    other, x = _stand_in(router, draw), draw(16, 8) * draw(16, 1)
    wide_logits, wide_weights = (each.dtype == torch.float32 for each in forward(other, x.bfloat16())[:2])
    logits, weights, ids = forward(other.float(), x)
    bias, choice_bias = (getattr(other, name, None) for name in ("bias", _BIAS))
    form = _Form(wide_logits, wide_weights, bias is not None, choice_bias is not None)
    own_ids, own_weights = choose_with_pytorch(
        logits, choice_bias, _choice(other, form.has_choice_bias, torch.float32)
    )
    spread = (torch.zeros_like(logits).scatter(1, *each) for each in ((ids, weights), (own_ids, own_weights)))
    is_same = torch.allclose(next(spread), next(spread), rtol=1e-4, atol=1e-12)
    return form if is_same and torch.equal(logits, _logits(x, other.weight, bias, False)) else None


def routing_of(module: nn.Module, dtype: torch.dtype) -> tuple[Choice, torch.dtype] | None:
    """Of a router that has been taken, with the type of its logits for inputs of `dtype`."""
    if own_class(module) is type(module) or not type(module).__name__.endswith("Router"):
        return None
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        form = _recognise(module)
    return form and (
        _choice(module, form.has_choice_bias, dtype),
        torch.float32 if form.wide_logits else dtype,
    )


def take_router(module: nn.Module) -> None:
    base = own_class(module)
    if not (base.__module__.startswith("transformers.models.") and base.__name__.endswith("Router")):
        return
    if module._modules or "forward" in vars(module) or base.forward.__module__ != base.__module__:
        return
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            found = _recognise(module) if base.forward.__code__.co_argcount == 2 else None
    except Exception:  # Whatever the cause, it is some other router.
        return
    if found is not None:
        give_forward(module, _forward, found)
