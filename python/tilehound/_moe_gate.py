"""Recognises the activation of a transformers experts module by what it computes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ._moe_formula import Gate, apply_gate

_LIMITS = ("limit", "swiglu_limit")
_SCALES = ("alpha", "swiglu_alpha")
_SETTINGS = (*_LIMITS, *_SCALES, "limit_after_act", "gate_softcap", "up_softcap")


def _state(experts: Any) -> tuple[Any, ...]:
    """What its activation is known to depend on. Each call reads it, and a getattr that fails is slow."""
    own, activation = experts.__dict__, experts._modules.get("act_fn")
    return (
        own.get("act_fn") if activation is None else type(activation),
        type(experts)._apply_gate,
        *[own.get(name) for name in ("_apply_gate", *_SETTINGS)],
    )


def _candidates(experts: Any) -> Iterator[Gate]:
    def numbers(names: tuple[str, ...]) -> list[float]:
        values = (getattr(experts, name, None) for name in names)
        return [float(value) for value in values if isinstance(value, int | float) and value > 0]

    if not experts.has_gate:
        yield Gate("relu2")
        return
    for limit in (None, *numbers(_LIMITS)):
        for interleaved in (False, True):
            yield from (Gate(name, interleaved, limit) for name in ("swiglu", "geglu", "geglu_tanh"))
            yield from (Gate("swiglu", interleaved, limit, scale, 1.0) for scale in numbers(_SCALES))


def _recognise(experts: Any, width: int) -> Gate | None:
    activation = getattr(experts, "act_fn", None)
    if isinstance(activation, nn.Module) and (activation.state_dict() or activation._forward_hooks):
        return None
    sizes = torch.tensor([0.1, 1, 3, 10, 100, 3e4], dtype=torch.float32, device="cpu")
    normal = torch.randn(
        6, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
    )
    probe = sizes[:, None] * normal
    try:
        result = (experts._apply_gate if experts.has_gate else experts.act_fn)(probe.clone())
    except Exception:  # Whatever the cause, it is some other function.
        return None
    for gate in _candidates(experts):
        expected = apply_gate(probe, gate)
        if result.shape == expected.shape and torch.allclose(result.float(), expected, rtol=1e-5, atol=1e-5):
            return gate
    return None


def note_gate(experts: Any, width: int) -> None:
    """`width` is that of the first product."""
    if not any(isinstance(getattr(experts, name, None), torch.Tensor) for name in _SETTINGS):
        experts._tilehound_gate = _state(experts), _recognise(experts, width)


def noted_gate(experts: Any) -> Gate | None:
    """None if no kernel has its activation, or if that has changed."""
    state, gate = getattr(experts, "_tilehound_gate", (None, None))
    return gate if state == _state(experts) else None
