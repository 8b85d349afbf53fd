"""tilehound as an attention implementation of Hugging Face's transformers.

The masks are those of its "sdpa", so whatever tilehound cannot take goes there unchanged.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ._dispatch import autocast, count_fallback, is_ordinary
from ._masks import Band, Pattern, attend_by_pattern, find_pattern

NAME = "tilehound"

# Arguments that change the result, and that "sdpa" would drop without a word.
_LACKING = {
    "softcap": "soft-capped logits",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}


@dataclass
class _Reading:
    """Goes with a mask, for the layers of one forward pass. A mask that a model derives has none."""

    window: int
    readers: set[int] = field(default_factory=set)  # One that comes again begins another forward pass.
    version: int = 0
    pattern: Pattern | None = None


def _make_mask(**given: Any) -> Tensor | None:
    from transformers.masking_utils import sdpa_mask
    from transformers.utils.import_utils import is_tracing

    # Gemma 4 drops queries before the layers that share keys. It keeps them causal only if there is a mask,
    # or if the implementation's name is "sdpa".
    if getattr(given.get("config"), "num_kv_shared_layers", 0) and given["q_length"] > 1:
        given["allow_is_causal_skip"] = False
    # Under a compiler "sdpa" spells out even a plain causal mask.
    plain = given.get("allow_is_causal_skip") and given.get("attention_mask") is None
    if plain and given.get("local_size") is None and given["q_length"] == given["kv_length"]:
        return None
    mask: Tensor | None = sdpa_mask(**given)
    if mask is not None and not is_tracing(mask):
        mask = mask.contiguous()  # `generate` would otherwise make a copy, which has no reading.
        vars(mask)[NAME] = _Reading(given.get("local_size") or 0)
    return mask


def _pattern_of(module: nn.Module, mask: Tensor | None, q: Tensor, k: Tensor, causal: bool) -> Pattern | None:
    from transformers.utils.import_utils import is_tracing

    if mask is None:  # A single query follows all its keys. More queries begin where the keys do.
        return Pattern(Band(bool(causal and q.shape[2] > 1), False, 0), slice(None))
    if is_tracing(mask) or mask.shape != (q.shape[0], 1, q.shape[2], k.shape[2]):
        return None
    reading: _Reading | None = vars(mask).get(NAME)
    if reading is None:
        return None
    # The mask may have been edited since. A tensor's version misses edits in inference mode or through
    # `data`.
    version = 0 if mask.is_inference() else mask._version
    if not reading.readers or id(module) in reading.readers or version != reading.version:
        reading.pattern, reading.version = find_pattern(mask, reading.window), version
        reading.readers.clear()
    reading.readers.add(id(module))
    return reading.pattern


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    for name, feature in _LACKING.items():
        if given.get(name) is not None:
            raise NotImplementedError(
                f"tilehound has no {feature}, which {type(module).__name__} needs; "
                'use attn_implementation="eager"'
            )
    causal = given.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    pattern = None
    plain = not given.get("dropout") and given.get("position_bias") is None
    if plain and is_ordinary(query, key, value) and query.shape[0] == key.shape[0] == value.shape[0]:
        pattern = _pattern_of(module, attention_mask, query, key, causal)
    if pattern is None:
        count_fallback("mask")
        return sdpa_attention_forward(module, query, key, value, attention_mask, **given)[0], None
    scale = given.get("scaling")
    return attend_by_pattern(autocast(query), autocast(key), autocast(value), scale, pattern), None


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
        if name == NAME and not model._supports_sdpa:
            raise NotImplementedError(
                f'tilehound takes only models that can run on "sdpa", and {type(model).__name__} cannot; '
                'use attn_implementation="eager"'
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
