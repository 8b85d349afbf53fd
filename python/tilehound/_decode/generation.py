"""Greedy search and sampling, with each step's launch enqueued before the host looks at the last token."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from .. import _cuda, _gpus
from .._classes import give_methods, own_class
from .._launch import is_watched
from .decoder import MODELS, UnfusedError, read_decoder, require
from .steps import Steps

_log = logging.getLogger("tilehound")

_CACHE_NAMES = ("cache", "past_key_values")
_KNOWN_INPUTS = {
    *_CACHE_NAMES,
    "attention_mask",
    "position_ids",
    "inputs_embeds",
    "use_cache",
    "logits_to_keep",
}
_PREFILLED = "tilehound_prefilled"
# The loop below stands in for theirs, and so goes only with the releases that it has been compared with.
_VERSIONS = ((5, 17), (6, 0))


def _require_plain_call(model: Any, config: Any, synced_gpus: bool, inputs: dict[str, Any]) -> None:
    require(model.device.type == _cuda.DEVICE_TYPE, "the model is not on a GPU")
    require(not synced_gpus and not config.is_assistant, "it runs in step with another model")
    require(
        not config.output_attentions and not config.output_hidden_states, "it returns what the layers hold"
    )
    require(config.prefill_chunk_size is None, "its prefill is chunked")
    require(inputs.get("use_cache") and inputs.get("position_ids") is not None, "it has no cache")
    unknown = [name for name, value in inputs.items() if value is not None and name not in _KNOWN_INPUTS]
    require(not unknown, f"it has the inputs {unknown}")
    require(not any(_gpus.constraints()), "tilehound is constrained")
    require(not is_watched() and not torch.is_autocast_enabled(_cuda.DEVICE_TYPE), "a mode or autocast is on")


def _first_keys(mask: Tensor | None, positions: Tensor) -> Tensor:
    if mask is None:
        return torch.zeros_like(positions)
    seen = mask.to(positions.device) != 0
    require((seen[:, 1:] >= seen[:, :-1]).all(), "its padding is not all on the left")
    return (~seen).sum(1)


class _Outcome:
    """Brings a step's tokens to the host, and waits only for the work that was enqueued before them."""

    def __init__(self, like: Tensor) -> None:
        self._event = torch.cuda.Event() if like.is_cuda else None
        self._host = torch.empty(2, len(like), dtype=torch.long, pin_memory=like.is_cuda)
        self._tokens, self._finished = self._host

    def send(self, tokens: Tensor, finished: Tensor) -> None:
        self._host.copy_(torch.stack([tokens, finished]), non_blocking=True)
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(tokens.device))

    def receive(self, streamer: Any) -> bool:
        """Whether all sequences have finished."""
        if self._event is not None:
            self._event.synchronize()
        if streamer is not None:
            streamer.put(self._tokens.clone())
        return all(self._finished.tolist())


def _decode(
    steps: Steps,
    logits: Tensor,
    cache: Any,
    ids: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
) -> Any:
    from transformers.generation import GenerateDecoderOnlyOutput

    as_dict = config.return_dict_in_generate
    keeps_cache = as_dict or getattr(cache, "_is_user_defined", False)
    scores: Any = () if as_dict and config.output_scores else None
    raw: Any = () if as_dict and config.output_logits else None
    pads = len(ids) > 1 and any(hasattr(each, "eos_token_id") for each in criteria)
    pad = config._pad_token_tensor.to(ids.device) if pads else None
    finished = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    outcome = _Outcome(ids)
    prompt = ids.shape[1]
    while True:
        logits = logits.to(ids.device, torch.float32, copy=True)
        processed = processors(ids, logits)
        scores = None if scores is None else (*scores, processed)
        raw = None if raw is None else (*raw, logits)
        tokens = (
            torch.multinomial(processed.softmax(-1), 1).squeeze(1)
            if config.do_sample
            else processed.argmax(-1)
        )
        if pad is not None:
            tokens = torch.where(finished, pad, tokens)
        ids = torch.cat([ids, tokens[:, None]], 1)
        finished = finished | criteria(ids, scores)
        outcome.send(tokens, finished)

        # A step that turns out to be one too many changes nothing that the caller sees.
        is_first = ids.shape[1] == prompt + 1
        if is_first and outcome.receive(streamer):
            break
        if is_first:
            steps.take_cache(keeps_cache)
        if ids.shape[1] < criteria.max_length:
            logits = steps.step(tokens)
        if not is_first and outcome.receive(streamer):
            break

    if streamer is not None:
        streamer.end()
    if keeps_cache:
        steps.give_cache_back(ids.shape[1] - prompt - 1)
    if not as_dict:
        return ids
    name = next(name for name in _CACHE_NAMES if name in GenerateDecoderOnlyOutput.__dataclass_fields__)
    return GenerateDecoderOnlyOutput(sequences=ids, scores=scores, logits=raw, **{name: cache})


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
        given = (input_ids, logits_processor, stopping_criteria, generation_config)
        try:
            _require_plain_call(self, generation_config, synced_gpus, inputs)
            require(stopping_criteria.max_length is not None, "its length has no limit")
            most = stopping_criteria.max_length - input_ids.shape[1] - 1
            require(most > 0, "it makes one token")
            positions = inputs["position_ids"][:, -1].expand(len(input_ids)) + 1
            first_keys = _first_keys(inputs.get("attention_mask"), positions)
            furthest = max(int(positions.max()), input_ids.shape[1]) + most
            outputs = base._prefill(self, input_ids, generation_config, inputs, is_first_iteration=True)
            inputs[_PREFILLED] = outputs
            cache = next(outputs[name] for name in _CACHE_NAMES if name in outputs)
            steps = Steps(self, read_decoder(self, furthest), cache, first_keys, positions, most)
        except UnfusedError as reason:
            _log.info("generate() is left to transformers: %s", reason)
        else:
            return _decode(steps, outputs.logits[:, -1], cache, *given, streamer)
        return base._sample(self, *given, synced_gpus, streamer, **inputs)

    def prefill(
        self: Any, input_ids: Tensor, config: Any, inputs: dict[str, Any], *rest: Any, **options: Any
    ) -> Any:
        if _PREFILLED in inputs:
            return inputs.pop(_PREFILLED)
        return base._prefill(self, input_ids, config, inputs, *rest, **options)

    return {"_sample": sample, "_prefill": prefill}


def take_generate(model: nn.Module) -> None:
    """Leaves a module of any other class as it is. Each call checks the rest for itself."""
    base = own_class(model)
    if MODELS.get(base.__name__) != base.__module__:
        return
    import transformers

    version = tuple(map(int, transformers.__version__.split(".")[:2]))
    if _VERSIONS[0] <= version < _VERSIONS[1]:
        give_methods(model, _methods)
