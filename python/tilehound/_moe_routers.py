"""Puts the routers of transformers' experts on tilehound.route. They are recognised by what they compute."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import _gpus
from ._classes import give_forward, own_class
from ._dispatch import dtype_of, needs_gradient
from ._hopper import why_not_hopper
from ._moe_routing import Choice, choose_with_pytorch, route

_BIAS = "e_score_correction_bias"


def _choice(router: Any, logits: Tensor, wide_weights: bool) -> Choice:
    """Mixtral's, Qwen's and gpt-oss's; or with a bias for the choice, DeepSeek-V3's."""
    dtype, renormalise = (
        torch.float32 if wide_weights else logits.dtype,
        getattr(router, "norm_topk_prob", True),
    )
    if not hasattr(router, _BIAS):
        return Choice(router.top_k, "softmax", renormalise, 1.0, 1, 1, 1, dtype, torch.int64)
    groups = router.num_group, router.topk_group, 2
    return Choice(
        router.top_k, "sigmoid", renormalise, router.routed_scaling_factor, *groups, dtype, torch.int64
    )


def _logits(router: Any, x: Tensor, wide_logits: bool) -> Tensor:
    x, weight = x.reshape(-1, x.shape[-1]), router.weight
    if wide_logits:
        x, weight = x.float(), weight.float()
    return functional.linear(x, weight, getattr(router, "bias", None))


def _forward(base: Any, wide_logits: bool, wide_weights: bool) -> Callable[..., Any]:
    def forward(self: Any, hidden_states: Tensor) -> Any:
        x, bias = hidden_states, getattr(self, _BIAS, None)
        if (
            self.training
            or x.dtype not in (torch.float16, torch.bfloat16)
            or dtype_of(self.weight) != self.weight.dtype
            or why_not_hopper(x, self.weight, bias)
            or needs_gradient(x, self.weight, getattr(self, "bias", None))
            or any(_gpus.constraints())
        ):
            return base.forward(self, hidden_states)
        logits = _logits(self, x, wide_logits)
        ids, weights = route(logits, bias=bias, **_choice(self, logits, wide_weights)._asdict())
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


def _recognise(router: nn.Module) -> tuple[bool, bool] | None:
    """Whether its logits, and its weights, are float32 for a 16-bit input."""
    generator, forward = torch.Generator().manual_seed(0), own_class(router).forward

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    other, x = _stand_in(router, draw), draw(16, 8) * draw(16, 1)
    wide_logits, wide_weights = (each.dtype == torch.float32 for each in forward(other, x.bfloat16())[:2])
    logits, weights, ids = forward(other.float(), x)
    own_ids, own_weights = choose_with_pytorch(
        logits, getattr(other, _BIAS, None), _choice(other, logits, True)
    )
    spread = (torch.zeros_like(logits).scatter(1, *each) for each in ((ids, weights), (own_ids, own_weights)))
    is_same = torch.allclose(next(spread), next(spread), rtol=1e-4, atol=1e-12)
    return (wide_logits, wide_weights) if is_same and torch.equal(logits, _logits(other, x, False)) else None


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
        give_forward(module, _forward, *found)
