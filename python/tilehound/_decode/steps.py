"""The decoding steps that follow one prefill, on a cache of their own."""

from typing import Any

import torch
from torch import Tensor

from .. import _launch
from .._launch import Call, Output, Tensors
from .decoder import Decoder, UnfusedError, Weights, require

_PLACES = {
    name: place
    for place, name in enumerate(("x", "cursors", "frequencies", "k_cache", "v_cache", "y", "logits"))
}
_CACHE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")
_LEAST_ROOM = 256  # Keys. Capacities are multiples of it, so that few plans serve all lengths.


def read_step(weights: Weights, tensors: Tensors) -> Call:
    x, _, _, cache, _ = tensors
    assert x is not None and cache is not None
    fields = dict(
        weights.fields,
        layers=[dict(layer) for layer in weights.layers],
        tokens=len(x),
        capacity=cache.shape[3],
    )
    fields |= zip(("layer_stride", "sequence_stride", "head_stride"), cache.stride(), strict=False)
    outputs = tuple(
        Output((len(x), fields[size]), (fields[size], 1), x.dtype) for size in ("hidden", "vocabulary")
    )
    return Call("decode", fields, _PLACES, outputs)


def _held(layer: Any, length: int) -> int:
    """How many of the last keys a layer of transformers' cache has, from its start on."""
    return int(min(length, layer.keys.shape[2]))


class Steps:
    def __init__(
        self, model: Any, decoder: Decoder, cache: Any, first_keys: Tensor, positions: Tensor, most: int
    ) -> None:
        """`cache` is transformers', after the prefill. At `most` so many steps follow. Raises
        UnfusedError."""
        self._embed = model.model.embed_tokens
        self._cap = (
            getattr(model.config, "final_logit_softcapping", None)
            if model.config.model_type.startswith("gemma")
            else None
        )
        self._decoder, self._stock = decoder, cache
        self._start = self._length = int(cache.get_seq_length())
        self._end = self._start + most
        fields = dict(decoder.weights.fields)
        like = decoder.tensors[0]
        heads = (len(first_keys), fields["kv_heads"], fields["head_size"])
        require(
            len(cache.layers) == len(decoder.windows) and not cache.offloading, "the cache is of another kind"
        )
        for layer, window in zip(cache.layers, decoder.windows, strict=True):
            require(
                type(layer).__name__ in _CACHE_LAYERS and (window or not layer.is_sliding),
                "the cache is of another kind",
            )
            keys = layer.keys
            require(
                (*keys.shape[:2], keys.shape[3]) == heads and keys.dtype == like.dtype,
                "the cache is of another shape",
            )
            require(
                _held(layer, self._start) >= min(self._start, window - 1 if window else self._start),
                "the cache lacks keys",
            )

        slots = torch.full_like(positions, self._start)
        self._cursors = torch.stack([first_keys, slots, positions], 1).to(like.device, torch.int32)
        self._advance = torch.arange(3, dtype=torch.int32, device=like.device).clamp(max=1)
        try:
            self._keys, self._values = (
                like.new_empty(len(decoder.windows), *heads[:2], self._capacity(), heads[2]) for _ in "kv"
            )
        except torch.OutOfMemoryError as error:
            raise UnfusedError("the GPU has no room for a second cache") from error
        key = (read_step, decoder.weights, self._keys.shape)
        if key not in _launch.plans:
            x = like.new_empty(heads[0], fields["hidden"])
            _launch.plan_once(key, self._tensors(x), eager=False, learns=False)
        require(isinstance(_launch.plans[key], tuple), f"no kernel takes {heads[0]} sequences of this model")

    def _capacity(self) -> int:
        wanted = min(self._end, self._length + max(self._length // 2, 4 * _LEAST_ROOM))
        return -(-wanted // _LEAST_ROOM) * _LEAST_ROOM

    def _tensors(self, x: Tensor) -> Tensors:
        return x, self._cursors, self._decoder.frequencies, self._keys, self._values

    def take_cache(self, keeps_stock: bool) -> None:
        for number, layer in enumerate(self._stock.layers):
            held = _held(layer, self._start)
            self._keys[number, :, :, self._start - held : self._start] = layer.keys[:, :, :held]
            self._values[number, :, :, self._start - held : self._start] = layer.values[:, :, :held]
            if not keeps_stock and not layer.is_compileable:
                layer.keys = layer.values = None

    def _grown(self, cache: Tensor) -> Tensor:
        larger = cache.new_empty(*cache.shape[:3], self._capacity(), cache.shape[4])
        larger[:, :, :, : self._length] = cache
        return larger

    def step(self, tokens: Tensor) -> Tensor:
        """Their logits."""
        if self._length == self._keys.shape[3]:
            self._keys = self._grown(self._keys)
            self._values = self._grown(self._values)
        x = self._embed(tokens.to(self._keys.device))
        result = _launch.launch(read_step, self._decoder.weights, self._tensors(x), eager=False)
        if isinstance(result, str):
            raise RuntimeError(f"tilehound has lost its kernel in the middle of generate(): {result}")
        self._cursors += self._advance
        self._length += 1
        logits: Tensor = result[1]
        return logits if self._cap is None else torch.tanh(logits / self._cap) * self._cap

    def give_cache_back(self, steps: int) -> None:
        """transformers' cache gets the keys and values of the first so many steps."""
        new = slice(self._start, self._start + steps)
        for number in range(len(self._keys) if steps else 0):
            self._stock.update(self._keys[number, :, :, new], self._values[number, :, :, new], number)
