"""Greedy search and sampling, with each step's launch enqueued before the host looks at the last token."""

import logging
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from .. import _cuda
from .._classes import give_methods, own_class
from .._dispatch import dtype_of, has_function_mode
from .._launch import is_constrained, is_watched
from .decoder import Watch, read_decoder
from .steps import Steps, require_kernel
from .stock import UnfusedError, require, require_known_class
from .stopping import Stopping

_log = logging.getLogger("tilehound")

_CACHE_NAMES = ("cache", "past_key_values")
_KNOWN_INPUTS = {
    *(*_CACHE_NAMES, "attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer"),
    *("inputs_embeds", "token_type_ids", "pixel_values", "mm_encoder_outputs"),  # Only a prefill reads these.
}
_PREFILLED = "tilehound_prefilled"


def _require_gpu(model: Any) -> None:
    first = next(model.parameters())
    is_on_gpu = first.device.type == _cuda.DEVICE_TYPE
    require(is_on_gpu and _cuda.is_hopper(first.get_device()), "it is not on a Hopper GPU")
    require(not is_constrained(first.dtype), "tilehound is constrained, or split-K is forbidden")
    require(dtype_of(first) == first.dtype, "autocast changes its type")


def _require_plain_call(config: Any, synced_gpus: bool, inputs: dict[str, Any]) -> None:
    with torch._C.DisableTorchFunction():
        is_traced = is_watched()
    require(not is_traced and not has_function_mode(), "a compiler or a mode watches it")
    require(not synced_gpus and not config.is_assistant, "it runs in step with another model")
    require(
        not config.output_attentions and not config.output_hidden_states, "it returns what the layers hold"
    )
    require(config.prefill_chunk_size is None, "its prefill is chunked")
    require(inputs.get("use_cache") and inputs.get("position_ids") is not None, "it has no cache")
    unknown = [name for name, value in inputs.items() if value is not None and name not in _KNOWN_INPUTS]
    require(not unknown, f"it has the inputs {unknown}")


def _cache_name(outputs: Any) -> str:
    name = next((name for name in _CACHE_NAMES if name in outputs), "")
    require(name, "it has no cache")
    return name


def _first_keys(mask: Tensor | None, positions: Tensor) -> Tensor:
    if mask is None:
        return torch.zeros_like(positions)
    seen = mask.to(positions.device) != 0
    require(seen.dim() == 2 and (seen[:, 1:] >= seen[:, :-1]).all(), "its padding is not all on the left")
    return (~seen).sum(1)


def _prefill(model: Any, ids: Tensor, config: Any, inputs: dict[str, Any], most: int) -> Steps:
    """Leaves its outputs among the inputs, where transformers' loop finds them after an UnfusedError."""
    require(most > 0, "it makes one token, or has no limit")
    # What waits for the GPU comes before the prefill, and the model is read while that runs.
    mask, positions = inputs.get("attention_mask"), inputs["position_ids"][:, -1].expand(len(ids)) + 1
    first_keys, furthest = _first_keys(mask, positions), int(positions.max())
    outputs = inputs[_PREFILLED] = model._prefill(ids, config, inputs, is_first_iteration=True)
    cache = outputs[_cache_name(outputs)]
    decoder = read_decoder(model, furthest, ids.shape[1])
    length = int(cache.get_seq_length())
    require(mask is None or mask.shape == (len(ids), length), "its mask does not fit its cache")
    cursors = torch.stack([first_keys, torch.full_like(positions, length), positions], 1)
    return Steps(decoder, cache, cursors, length, most)


def _stock_step(model: Any, inputs: dict[str, Any], ids: Tensor, outputs: Any, new_tokens: int) -> Any:
    """`inputs` gave `outputs`, and `ids` have got so many `new_tokens` since."""
    inputs |= model._update_model_kwargs_for_generation(outputs, inputs, num_new_tokens=new_tokens)
    prepared = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **inputs)
    return model(**prepared, return_dict=True)


def _choose(ids: Tensor, logits: Tensor, processors: Any, samples: bool) -> tuple[Tensor, Tensor]:
    """The scores, and the next tokens."""
    for processor in processors:
        logits = processor(ids, logits)
    return logits, torch.multinomial(logits.softmax(-1), 1).squeeze(1) if samples else logits.argmax(-1)


def _calls_back(*helpers: Any) -> bool:
    """Whether any is the caller's own code, or holds a function of it."""
    return any(
        not type(each).__module__.startswith("transformers.") or hasattr(each, "_prefix_allowed_tokens_fn")
        for each in helpers
        if each is not None
    )


def _decode(
    steps: Steps,
    model: Any,
    inputs: dict[str, Any],
    ids: Tensor,
    processors: Any,
    stopping: Stopping,
    config: Any,
    streamer: Any,
) -> Any:
    from transformers.generation import GenerateDecoderOnlyOutput

    outputs = inputs.pop(_PREFILLED)
    watch = Watch(model) if _calls_back(*processors, *stopping.others, streamer) else None
    as_dict, cache_name = config.return_dict_in_generate, _cache_name(outputs)
    keeps_cache = as_dict or getattr(outputs[cache_name], "_is_user_defined", False)
    scores: Any = () if as_dict and config.output_scores else None
    raw: Any = () if as_dict and config.output_logits else None
    logits, made = outputs.logits[:, -1], 0
    dtype = torch.float32 if processors or config.do_sample or as_dict else logits.dtype
    try:
        while True:
            logits = logits.to(ids.device, dtype)
            # Their list inspects each one's signature at every call, and once is enough.
            processed, tokens = _choose(ids, logits, processors if made else [processors], config.do_sample)
            scores = None if scores is None else (*scores, processed)
            raw = None if raw is None else (*raw, logits)
            tokens = stopping.padded(tokens)
            ids, made = torch.cat([ids, tokens[:, None]], 1), made + 1
            stopping.send(ids, tokens, scores)

            # A step that turns out to be one too many changes nothing that the caller sees.
            if 1 < made <= steps.count:
                logits = steps.step(tokens)
            if stopping.receive(ids, streamer):
                break
            if watch and made <= steps.count and watch.sees_change():
                steps.count = made - 1
            if made > steps.count:
                outputs = _stock_step(model, inputs, ids, outputs, 1 + steps.give_cache_back(steps.count))
                logits = outputs.logits[:, -1]
            elif made == 1:  # The first token does not wait for this.
                steps.take_cache(
                    keeps_cache or watch is not None or ids.shape[1] + steps.count < stopping.max_length
                )
                logits = steps.step(tokens)
    finally:
        if keeps_cache:
            steps.give_cache_back(made - 1)

    if streamer is not None:
        streamer.end()
    if not as_dict:
        return ids
    cache = {cache_name: outputs[cache_name]}
    return GenerateDecoderOnlyOutput(sequences=ids, scores=scores, logits=raw, **cache)


def _methods(base: Any) -> dict[str, Any]:
    def sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        ids, config = input_ids, generation_config
        try:
            _require_plain_call(config, synced_gpus, inputs)
            _require_gpu(self)
            stopping = Stopping(stopping_criteria, config._pad_token_tensor, ids)
            steps = _prefill(self, ids, config, inputs, stopping.max_length - ids.shape[1] - 1)
        except UnfusedError as reason:
            _log.info("generate() is left to transformers: %s", reason)
        else:
            return _decode(steps, self, inputs, ids, logits_processor, stopping, config, streamer)
        return base._sample(
            self, ids, logits_processor, stopping_criteria, config, synced_gpus, streamer, **inputs
        )

    def prefill(
        self: Any, input_ids: Tensor, config: Any, inputs: dict[str, Any], *rest: Any, **options: Any
    ) -> Any:
        if _PREFILLED in inputs:
            return inputs.pop(_PREFILLED)
        return base._prefill(self, input_ids, config, inputs, *rest, **options)

    return {"_sample": sample, "_prefill": prefill}


def take_generate(model: nn.Module) -> None:
    """Leaves a module of any other class as it is. Each call checks the rest for itself."""
    with suppress(UnfusedError):
        require_known_class(model)
        give_methods(model, _methods)


def _note(model: nn.Module, adapter: Any) -> str:
    try:
        require_known_class(model)
        require(own_class(model) is not type(model), "it was not optimized")
        require(not getattr(adapter, "is_prompt_learning", False), "PEFT prepares its inputs")
        _require_gpu(model)
        require_kernel(read_decoder(model), 1, compiles=False)
    except UnfusedError as reason:
        return f"generate() is left to transformers: {reason}"
    return "generate() is fused"


def generate_notes(model: nn.Module) -> set[str]:
    """For each model in it that generates text."""
    adapter = getattr(model, "active_peft_config", None)
    return {
        _note(each, adapter)
        for each in model.modules()
        if hasattr(type(each), "_sample") and hasattr(each, "generation_config")
    }
