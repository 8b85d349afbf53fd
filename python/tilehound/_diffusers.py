"""tilehound as an attention backend of diffusers. What it cannot take goes to the native one."""

import functools
from typing import Any

from torch import Tensor, nn

from ._attention import scaled_dot_product_attention
from ._dispatch import count_fallback, has_function_mode
from ._hopper import why_not_attention

NAME = "tilehound"


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    """On [batch, token, head, element]. diffusers passes only the arguments that this signature names."""
    from diffusers.models.attention_dispatch import _native_attention

    reason = "mask" if attn_mask is not None or dropout_p else why_not_attention(query, key, value)
    # Guidance that skips attention watches for PyTorch's function, with a mode.
    if has_function_mode() or return_lse or _parallel_config is not None:
        reason = "tensor"
    if reason is not None:
        count_fallback(reason)
        options = (dropout_p, is_causal, scale, enable_gqa, return_lse, _parallel_config)
        return _native_attention(query, key, value, attn_mask, *options)
    q, k, v = (each.transpose(1, 2) for each in (query, key, value))
    result = scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)
    return result.transpose(1, 2)


@functools.cache
def _register() -> Any:
    """The registry's keys are members of a closed enumeration, so that gets one more."""
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    name: Any = str.__new__(AttentionBackendName, NAME)
    name._name_, name._value_ = NAME.upper(), NAME
    type.__setattr__(AttentionBackendName, name._name_, name)
    AttentionBackendName._member_map_[name._name_] = AttentionBackendName._value2member_map_[NAME] = name
    _AttentionBackendRegistry.register(name, supports_context_parallel=True)(_attention)
    return name


def _processors(model: nn.Module) -> list[Any]:
    found = [getattr(module, "processor", None) for module in model.modules()]
    return [each for each in found if type(each).__module__.startswith("diffusers.")]


def take_processors(model: nn.Module) -> None:
    """Those that have a backend, unless the user has chosen it."""
    for processor in _processors(model):
        from diffusers.models.attention_dispatch import _AttentionBackendRegistry

        chosen = (
            getattr(processor, "_attention_backend", "") or _AttentionBackendRegistry.get_active_backend()[0]
        )
        if hasattr(processor, "_attention_backend") and chosen == "native":
            processor._attention_backend = _register()


def processors_left(model: nn.Module) -> set[str]:
    return {
        f'{type(each).__name__} keeps its attention; torch.compile(backend="tilehound") may reach it'
        for each in _processors(model)
        if getattr(each, "_attention_backend", None) != NAME
    }
