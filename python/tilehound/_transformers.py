"""tilehound as an attention implementation of Hugging Face's transformers.

The masks are those of its "sdpa", so whatever tilehound cannot take goes there unchanged.
"""

import functools
import inspect
import re
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._attention import varlen_attention
from ._classes import own_class
from ._dispatch import autocast, count_fallback
from ._hopper import why_not_attention
from ._masks import Band, Pattern, attend_by_pattern, find_pattern, key_ranges

NAME = "tilehound"

_IS_RANGE = "tilehound_is_range"  # Of a mask for one query: each sequence's keys had no gap when it was made.
_WAY_OUT = 'use attn_implementation="eager"'
_SPARSE = ("indices", "block_indices")  # Arguments that change the result, and that "sdpa" would drop.
_CAPS_OR_SINKS = ("gemma2", "gpt_oss")  # Models that lack "sdpa" for no other reason.
# Code that does one thing under "sdpa" and another under any other name, or that passes one of _SPARSE or a
# bias.
_ASKS_FOR_SDPA = re.compile(
    rf"""_attn_implementation\b.*["']sdpa["']|\n +({"|".join(_SPARSE)}|position_bias)="""
)


class _Packed(NamedTuple):
    """Causal sequences that lie end to end in the rows of a batch."""

    starts: Tensor
    longest: int
    window: int


@dataclass
class _Reading:
    """Goes with a mask, for the layers of one forward pass. A mask that a model derives has none."""

    window: int
    readers: set[int] = field(default_factory=set)  # One that comes again begins another forward pass.
    version: int = 0
    pattern: Pattern | _Packed | None = None


def _make_mask(**given: Any) -> Tensor | None:
    from transformers.masking_utils import sdpa_mask
    from transformers.utils.import_utils import is_tracing

    # Gemma 4 drops queries before the layers that share keys. It keeps them causal only if there is a mask,
    # or if the implementation's name is "sdpa".
    if getattr(given.get("config"), "num_kv_shared_layers", 0) and given["q_length"] > 1:
        given["allow_is_causal_skip"] = False
    # Under a compiler "sdpa" spells out even a plain causal or full mask.
    is_causal = given.get("allow_is_causal_skip") and given["q_length"] == given["kv_length"]
    is_plain = given.get("attention_mask") is None and given.get("local_size") is None
    if is_plain and (is_causal or given.get("allow_is_bidirectional_skip")):
        return None
    mask: Tensor | None = sdpa_mask(**given)
    if mask is None:
        return None
    if not is_tracing(mask):
        mask = mask.contiguous()  # `generate` would otherwise make a copy, which has no reading.
        vars(mask)[NAME] = _Reading(given.get("local_size") or 0)
    # A step on a static cache may be compiled, and then cannot read its mask. `generate` makes that outside.
    if given["q_length"] == 1 and not given.get("allow_is_causal_skip"):
        has_no_gaps = given.get("attention_mask") is None and not given.get("use_vmap")
        if has_no_gaps or (not is_tracing(mask) and key_ranges(mask[:, 0, 0])[1]):
            setattr(mask, _IS_RANGE, True)
    return mask


def _find_packed(mask: Tensor, window: int) -> _Packed | None:
    """What gives exactly this [batch, 1, query, key] mask. It waits for the GPU."""
    batch, _, length, keys = mask.shape
    if mask.dtype != torch.bool or length != keys or mask.numel() == 0:
        return None
    # A sequence's first token does not see the one before it.
    begins = torch.cat((mask.new_ones((batch, 1)), ~mask[:, 0].diagonal(-1, 1, 2)), 1)
    sequences = begins.cumsum(1)
    expected = (sequences[:, :, None] == sequences[:, None, :]).tril_()
    if not torch.equal(mask[:, 0], expected.triu_(1 - window) if window else expected):
        return None
    starts = torch.cat((begins.flatten(), mask.new_ones(1))).nonzero().flatten().int()
    # Rounded up, since each hint is planned afresh.
    return _Packed(starts, 1 << (int(starts.diff().max()) - 1).bit_length(), window)


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, packed: _Packed, **logits: Any
) -> Tensor:
    starts, longest, window = packed
    queries, keys, values = (each.transpose(1, 2).flatten(0, 1) for each in (q, k, v))
    options = {"causal": True, "softmax_scale": scale, "window": window or None, **logits}
    result = varlen_attention(queries, keys, values, starts, starts, longest, longest, **options)
    return result.view(q.shape[0], -1, *result.shape[1:])


def _pattern_of(
    module: nn.Module, mask: Tensor | None, q: Tensor, k: Tensor, causal: bool
) -> Pattern | _Packed | None:
    from transformers.utils.import_utils import is_tracing

    if mask is None:  # A single query follows all its keys. More queries begin where the keys do.
        return Pattern(Band(bool(causal and q.shape[2] > 1), False, 0), slice(None))
    if mask.shape != (q.shape[0], 1, q.shape[2], k.shape[2]):
        return None
    if is_tracing(mask):
        if not getattr(mask, _IS_RANGE, False):
            return None
        ranges, exact = key_ranges(mask[:, 0, 0])
        torch._assert_async(exact, "tilehound: keys were hidden in this mask after it was made; pass a copy")
        return Pattern(Band(False, False, 0), ranges)
    reading: _Reading | None = vars(mask).get(NAME)
    if reading is None:
        return None
    # The mask may have been edited since. A tensor's version misses edits in inference mode or through
    # `data`.
    version = 0 if mask.is_inference() else mask._version
    if not reading.readers or id(module) in reading.readers or version != reading.version:
        reading.pattern = find_pattern(mask, reading.window) or _find_packed(mask, reading.window)
        reading.version = version
        reading.readers.clear()
    reading.readers.add(id(module))
    return reading.pattern


def _gives_weights(module: nn.Module, given: dict[str, Any]) -> bool:
    """Whether they are asked of a model that runs on "eager" by default, and so would have given them."""
    config: Any = getattr(module, "config", None)
    is_eager = getattr(config, "model_type", None) in _CAPS_OR_SINKS
    return is_eager and bool(given.get("output_attentions", config.output_attentions))


def _by_stock(module: nn.Module, tensors: tuple[Any, ...], causal: bool, given: dict[str, Any]) -> Any:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if all(each is None for each in _logits(given).values()) and not _gives_weights(module, given):
        return sdpa_attention_forward(module, *tensors, **given)
    # Only the function beside the model's class has its cap and its sinks. It adds the mask to the logits.
    q, k, v, mask = tensors
    if mask is None and causal and q.shape[2] > 1:
        mask = q.new_ones((1, 1, q.shape[2], k.shape[2]), dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, q.new_zeros(()), torch.finfo(q.dtype).min)
    for kind in type(module).__mro__:
        if eager := getattr(sys.modules[kind.__module__], "eager_attention_forward", None):
            return eager(module, q, k, v, mask, **given)
    raise NotImplementedError(f"tilehound cannot take this call of {type(module).__name__}; {_WAY_OUT}")


def _logits(given: dict[str, Any]) -> dict[str, Any]:
    """What "sdpa" lacks."""
    return {"softcap": given.get("softcap"), "sinks": given.get("s_aux", given.get("sinks"))}


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **given: Any
) -> Any:
    if any(given.get(name) is not None for name in _SPARSE):
        raise NotImplementedError(
            f"tilehound has no sparse attention, which {type(module).__name__} needs; {_WAY_OUT}"
        )
    causal = given.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    logits, pattern = _logits(given), None
    reason = why_not_attention(query, key, value)
    if _gives_weights(module, given):
        reason = "tensor"
    plain = not given.get("dropout") and given.get("position_bias") is None
    if reason is None and plain and query.shape[0] == key.shape[0] == value.shape[0]:
        pattern = _pattern_of(module, attention_mask, query, key, causal)
    if pattern is None:
        count_fallback(reason or "mask")
        return _by_stock(module, (query, key, value, attention_mask), causal, given)
    q, k, v = (autocast(each) for each in (query, key, value))
    if isinstance(pattern, _Packed):
        return _attend_packed(q, k, v, given.get("scaling"), pattern, **logits), None
    return attend_by_pattern(q, k, v, given.get("scaling"), pattern, **logits), None


def _can_run(model: Any) -> bool:
    """Whether it leaves its mask to the attention function."""
    return bool(model._supports_sdpa or model.config.model_type in _CAPS_OR_SINKS)


@functools.cache
def _refuse_models_without_sdpa() -> None:
    """They add the mask to their own logits, so one for "sdpa" would silently mask nothing.

    transformers checks for that only if an implementation has "sdpa" in its name.
    """
    from transformers import PreTrainedModel

    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_or_refuse(model: Any, *arguments: Any, **options: Any) -> Any:
        name = choose(model, *arguments, **options)
        if name == NAME and not _can_run(model):
            raise NotImplementedError(
                f'tilehound takes only models that can run on "sdpa", and {type(model).__name__} cannot; '
                + _WAY_OUT
            )
        return name

    PreTrainedModel.get_correct_attn_implementation = choose_or_refuse


def register_transformers() -> str:
    """Lets transformers take attn_implementation="tilehound", and returns that name."""
    from transformers import AttentionInterface, AttentionMaskInterface

    _refuse_models_without_sdpa()
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _make_mask)
    return NAME


@functools.cache
def _asks_for_sdpa(module_name: str) -> bool:
    try:
        return _ASKS_FOR_SDPA.search(inspect.getsource(sys.modules[module_name])) is not None
    except (KeyError, OSError, TypeError):
        return False


def _parts(model: nn.Module) -> list[Any]:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, base)]


def _why_left(part: Any) -> str | None:
    name = part.config._attn_implementation
    if name not in ("sdpa", NAME) and not (name == "eager" and not part._supports_sdpa and _can_run(part)):
        return f'it runs on "{name}"'
    sources = {own_class(module).__module__ for module in part.modules()}
    if not part._can_set_attn_implementation() or any(map(_asks_for_sdpa, sources)):
        return "its code is written for one attention, or one that is sparse or has a bias"
    return None


def take_attention(model: nn.Module) -> None:
    """Of the models in it that run on the default of transformers. Those that share a config go together."""
    parts = _parts(model)
    kept = {id(part.config) for part in parts if _why_left(part)}
    for part in parts:
        if id(part.config) not in kept:
            # set_attn_implementation would also change the configs of the parts that are to be kept.
            part.config._attn_implementation_internal = register_transformers()


def attention_left(model: nn.Module) -> set[str]:
    return {
        f"{part.config.model_type} keeps its attention: {_why_left(part) or 'it was not optimized'}"
        for part in _parts(model)
        if part.config._attn_implementation != NAME
    }
