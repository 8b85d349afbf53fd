"""The decoding steps that follow one prefill, on a cache of their own."""

import json
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .. import _gpus, _launch
from .._launch import Call, Output, Tensors
from .decoder import Decoder
from .stock import UnfusedError, require

_PLACES = {
    name: place
    for place, name in enumerate(("x", "cursors", "frequencies", "k_cache", "v_cache", "y", "logits"))
}
_CACHES = {
    *("DynamicCache", "DynamicLayer", "DynamicSlidingWindowLayer"),
    *("StaticCache", "StaticLayer", "StaticSlidingWindowLayer"),
}
_LEAST_ROOM = 256  # Keys. Capacities are multiples of it, so that few plans serve all lengths.
# Up to this hidden size, a layer is read twice in less time than eager PyTorch takes to launch it once.
_WIDEST_TO_SPLIT = 4096
# Each half also reads most of the experts. Those of Qwen3-30B-A3B are within this, and Mixtral's are not.
_MOST_EXPERT_BYTES_TO_SPLIT = 1.5e9


def read_step(model_fields: str, tensors: Tensors) -> Call:
    x, _, _, cache, _ = tensors
    assert x is not None and cache is not None
    fields = dict(json.loads(model_fields), tokens=len(x), capacity=cache.shape[3])
    fields |= zip(("layer_stride", "sequence_stride", "head_stride"), cache.stride(), strict=False)
    outputs = tuple(
        Output((len(x), fields[size]), (fields[size], 1), x.dtype) for size in ("hidden", "vocabulary")
    )
    return Call("decode", fields, _PLACES, outputs)


def require_kernel(decoder: Decoder, batch: int, compiles: bool = True) -> None:
    if (key := (read_step, decoder.fields, batch)) not in _gpus.plans:
        like = decoder.like
        shape = (len(decoder.windows), batch, decoder.kv_heads, _LEAST_ROOM, decoder.head_size)
        x, cache = (like.new_empty(each, device="meta") for each in ((batch, like.shape[1]), shape))
        tensors = (x, None, None, cache, cache)
        try:
            _launch.check(read_step(decoder.fields, tensors), tensors)
        except RuntimeError as refusal:
            raise UnfusedError(str(refusal)) from refusal
        if not compiles:
            return
        _launch.remember(key, _launch.plan(read_step, decoder.fields, tensors, like.get_device()))
    require(isinstance(_gpus.plans.get(key), tuple), "its kernel cannot run on this GPU")


def _is_quick_to_read(decoder: Decoder) -> bool:
    fields = json.loads(decoder.fields)
    of_experts = (
        3 * fields.get("experts", 0) * fields["intermediate"] * fields["hidden"] * decoder.like.itemsize
    )
    return bool(fields["hidden"] <= _WIDEST_TO_SPLIT and of_experts <= _MOST_EXPERT_BYTES_TO_SPLIT)


def _parts(decoder: Decoder, batch: int, is_eager: bool) -> list[slice]:
    """The sequences of each launch. Too many for one may take two, if stock's loop `is_eager`."""
    try:
        require_kernel(decoder, batch)
        return [slice(None)]
    except UnfusedError:
        if batch > 1 and is_eager and _is_quick_to_read(decoder):
            with suppress(UnfusedError):
                require_kernel(decoder, batch - batch // 2)
                require_kernel(decoder, batch // 2)
                return [slice(batch // 2), slice(batch // 2, None)]
        raise


def _held(layer: Any, length: int) -> int:
    """How many of the last keys a layer of transformers' cache has, from its start on."""
    return int(min(length, layer.keys.shape[2]))


def _room(decoder: Decoder, cache: Any, batch: int, length: int) -> int:
    """For how many steps transformers' cache would keep every key that the model sees."""
    require(
        {type(each).__name__ for each in (cache, *cache.layers)} <= _CACHES
        and len(cache.layers) == len(decoder.windows)
        and not cache.offloading,
        "the cache is of another kind",
    )
    room, expected = decoder.steps, (batch, decoder.kv_heads, decoder.head_size, decoder.like.dtype)
    for layer, window in zip(cache.layers, decoder.windows, strict=True):
        keys = layer.keys
        require((*keys.shape[:2], keys.shape[3], keys.dtype) == expected, "the cache is of another shape")
        require(
            _held(layer, length) >= (min(length, window - 1) if window else length), "the cache lacks keys"
        )
        size = getattr(layer, "max_cache_len", None) or getattr(layer, "sliding_window", None)
        if size and not (layer.is_sliding and 0 < window <= size):
            room = min(room, size - length)
    return room


class Steps:
    def __init__(self, decoder: Decoder, cache: Any, cursors: Tensor, length: int, most: int) -> None:
        """`cache` is transformers', with `length` tokens. At `most` so many steps follow, and `count` of them
        can be taken here. Raises UnfusedError."""
        batch, like = len(cursors), decoder.like
        self.count = min(most, _room(decoder, cache, batch, length))
        require(self.count > 0, "its rotation changes with each token, or its cache is full")
        self._parts = _parts(decoder, batch, not cache.is_compileable)
        self._decoder, self._stock = decoder, cache
        self._start = self._length = length
        self._cursors = cursors.to(like.device, torch.int32)
        self._advance = torch.arange(3, dtype=torch.int32, device=like.device).clamp(max=1)
        shape = (len(decoder.windows), batch, decoder.kv_heads, self._capacity(), decoder.head_size)
        try:
            self._keys, self._values = like.new_empty(shape), like.new_empty(shape)
        except torch.OutOfMemoryError as error:
            raise UnfusedError("the GPU has no room for a second cache") from error

    def _capacity(self) -> int:
        wanted = min(self._start + self.count, self._length + max(self._length // 2, 4 * _LEAST_ROOM))
        return -(-wanted // _LEAST_ROOM) * _LEAST_ROOM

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

    def _launch(self, x: Tensor, cursors: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        tensors = x, cursors, self._decoder.frequencies, keys, values
        result = _launch.launch(read_step, self._decoder.fields, tensors, eager=False)
        if isinstance(result, str):
            raise RuntimeError(f"tilehound has lost its kernel in the middle of generate(): {result}")
        logits: Tensor = result[1]
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        """Their logits."""
        if self._length == self._keys.shape[3]:
            self._keys = self._grown(self._keys)
            self._values = self._grown(self._values)
        cursors, keys, values, cap = self._cursors, self._keys, self._values, self._decoder.cap
        x = self._decoder.embed.forward(tokens.to(keys.device))
        if len(self._parts) == 1:
            logits = self._launch(x, cursors, keys, values)
        else:
            logits = torch.cat(
                [self._launch(x[at], cursors[at], keys[:, at], values[:, at]) for at in self._parts]
            )
        cursors += self._advance
        self._length += 1
        return logits if cap is None else torch.tanh(logits / cap) * cap

    def give_cache_back(self, most: int) -> int:
        """Moves the keys and values of at `most` so many steps to transformers' cache, and says how many."""
        count = min(most, self._length - self._start)
        if count <= 0:
            return 0
        new, self._length = slice(self._start, self._start + count), self._start
        for number in range(len(self._keys)):
            self._stock.update(self._keys[number, :, :, new], self._values[number, :, :, new], number)
        del self._keys, self._values
        return count
