"""The attention operators' calls in PyTorch's own functions, for what no kernel takes."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ._attention_call import Attention, learning


def _visible(distance: Tensor, causal: bool, window: int) -> Tensor:
    """Whether a query sees a key that lies `distance` past its diagonal."""
    seen = distance.abs() < window if window else torch.ones_like(distance, dtype=torch.bool)
    return seen & (distance <= 0) if causal else seen


def _mask(call: Attention, queries: int, keys: int) -> Tensor:
    """[queries, keys], or with key ranges [batch, 1, queries, keys]."""
    key, query = (torch.arange(count, device=call.q.device) for count in (keys, queries))
    first, end = (
        (0, keys) if call.key_ranges is None else call.key_ranges.clamp(0, keys).T[..., None, None, None]
    )
    diagonal = query[:, None] + (end - queries if call.bottom_right else 0)
    return _visible(key - diagonal, call.causal, call.window) & (key >= first) & (key < end)


def by_formula(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    dropout_p: float = 0,
) -> Tensor:
    """With what PyTorch's own attention lacks. A mask is boolean, or is added to the capped logits."""
    wide = torch.promote_types(q.dtype, torch.float32)
    if k.dim() > 2 and q.dim() > 2 and 1 < k.shape[-3] < q.shape[-3]:
        k, v = (each.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for each in (k, v))
    with torch.autocast(q.device.type, enabled=False):
        logits = q.to(wide) @ k.to(wide).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        if softcap:
            logits = softcap * torch.tanh(logits / softcap)
        if mask is not None:
            logits = logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask
        # A row that sees no key needs somewhere to put its weight, even if there is no sink.
        lowest = logits.new_full((*logits.shape[:-1], 1), torch.finfo(wide).min)
        if sinks is not None:
            lowest = lowest.maximum(sinks.to(wide).view(-1, *[1] * min(logits.dim() - 1, 2)))
        weights = torch.cat((logits, lowest), -1).softmax(-1)[..., :-1]
        return (functional.dropout(weights, dropout_p) @ v.to(wide)).to(q.dtype)


def _by_pytorch(q: Tensor, k: Tensor, v: Tensor, call: Attention) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if queries == 0 or keys == 0:
        return q.new_zeros((*q.shape[:3], v.shape[3]))
    if call.scale is not None and call.scale <= 0:  # PyTorch's kernels would scale the mask's -inf too.
        q, call = q * (-1 if call.scale else 0), call._replace(scale=-call.scale or 1)
    grouped, plain = q.shape[1] != k.shape[1], not call.softcap and call.sinks is None
    shifted = call.causal and call.bottom_right and keys != queries
    # The wrappers have applied autocast already.
    with torch._C._DisableAutocast():
        # A NaN in a value that no query sees would survive its weight of 0, so both ways leave those out.
        if plain and not call.window and not shifted and call.key_ranges is None:
            k, v = (each[:, :, : queries if call.causal else keys] for each in (k, v))
            return functional.scaled_dot_product_attention(
                q, k, v, is_causal=call.causal, scale=call.scale, enable_gqa=grouped
            )
        mask = _mask(call, queries, keys)
        k, v = (each.masked_fill(~mask.any(-2).unsqueeze(-1), 0) for each in (k, v))
        if not plain:
            return by_formula(q, k, v, mask, call.scale, call.softcap, call.sinks)
        result = functional.scaled_dot_product_attention(q, k, v, mask, scale=call.scale, enable_gqa=grouped)
        return result.masked_fill(~mask.any(-1, keepdim=True), 0)


def _keys_by_sequence(call: Attention, cache: Tensor) -> Iterator[Tensor]:
    """From k or v, a batch of 1 for each sequence."""
    if call.key_starts is not None:
        yield from (cache[:, :, first:end] for first, end in pairwise(call.key_starts.tolist()))
    elif call.block_table is not None and call.key_lengths is not None:
        pages, _, page_size, _ = cache.shape
        for row, length in zip(call.block_table, call.key_lengths.clamp(min=0).tolist(), strict=True):
            own = cache[row[: -(-length // page_size)].clamp(0, pages - 1)]
            yield own.to(call.q.dtype).transpose(0, 1).flatten(1, 2)[None, :, :length]


def scaled(scale: float | None, q: Tensor, factor: float) -> float:
    return float(factor * (q.shape[-1] ** -0.5 if scale is None else scale))


def each_by_pytorch(call: Attention) -> Tensor:
    """With variable lengths it waits for the GPU, and rows past the last sequence are 0."""
    if call.query_starts is None:
        return _by_pytorch(call.q, call.k, call.v, call)
    o, ranges = call.q.new_zeros((*call.q.shape[:3], call.v.shape[3])), pairwise(call.query_starts.tolist())
    if call.k_factor is not None:
        call = call._replace(scale=scaled(call.scale, call.q, call.k_factor.item()))
    caches = (_keys_by_sequence(call, each) for each in (call.k, call.v))
    for (first, end), k, v in zip(ranges, *caches, strict=True):
        o[:, :, first:end] = _by_pytorch(call.q[:, :, first:end], k, v, call)
    v_scale = call.v_scale * (1 if call.v_factor is None else call.v_factor.item())
    return o if v_scale == 1 else o * v_scale


def gradients_by_pytorch(call: Attention, grad: Tensor) -> list[Tensor]:
    """Of what is `learning`. It repeats the forward pass."""
    backward = torch.func.vjp(lambda given: each_by_pytorch(call._replace(**given)), learning(call))[1]
    return list(backward(grad)[0].values())
