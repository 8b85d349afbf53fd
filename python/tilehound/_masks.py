"""Runs an attention whose mask is a tensor, if that mask is padding and a band around a diagonal."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ._attention_operator import Attention, attend
from ._gpus import fallbacks
from ._library import define


class Band(NamedTuple):
    causal: bool
    bottom_right: bool
    window: int


class Ragged(NamedTuple):
    """Each sequence's own keys, one after another."""

    sequences: Tensor
    tokens: Tensor
    query_starts: Tensor
    key_starts: Tensor
    longest_keys: int


class Pattern(NamedTuple):
    band: Band  # Over the keys that some query sees.
    keys: slice | Tensor | Ragged  # A tensor has each sequence's first key and its end.


def _bands(window: Any) -> list[Band]:
    """Padding on the left and a cache give the first, and padding on the right gives the second."""
    return [Band(True, True, window), Band(True, False, window)]


_FULL = Band(False, False, 0)


def _matches(mask: Tensor, used: Tensor, band: Band) -> bool:
    place = used.cumsum(1)[:, None, :] - 1
    diagonal = torch.arange(mask.shape[1], device=mask.device)[None, :, None]
    if band.bottom_right:
        diagonal = diagonal + place[:, :, -1:] + 1 - mask.shape[1]
    # Only booleans are as large as the mask.
    expected = used[:, None, :].expand(mask.shape)
    if band.causal:
        expected = expected & (place <= diagonal)
    if band.window:
        expected = expected & (place > diagonal - band.window)
    return torch.equal(mask, expected)


def key_ranges(used: Tensor) -> tuple[Tensor, Tensor]:
    """Of the keys that are `used` [batch, key], and whether they have no gap. Their lengths always hold."""
    tokens = torch.arange(used.shape[1], device=used.device)
    end = torch.where(used, tokens + 1, 0).amax(1)
    first = end - used.sum(1)
    exact = (used | (tokens < first[:, None]) | (tokens >= end[:, None])).all()
    return torch.stack([first, end], 1).int(), exact


def _keys(used: Tensor, queries: int, band: Band) -> slice | Tensor | Ragged:
    ranges, exact = key_ranges(used)
    are_ranges, *bounds = torch.cat([exact[None], ranges.flatten()]).tolist()
    if are_ranges and bounds == bounds[:2] * len(used):
        return slice(*bounds[:2])
    # A top-left diagonal begins at key 0, whatever the range.
    if are_ranges and (band.bottom_right or not band.causal or not any(bounds[::2])):
        return ranges
    query_starts = torch.arange(len(used) + 1, dtype=torch.int32, device=used.device) * queries
    key_starts = functional.pad(used.sum(1).cumsum(0, dtype=torch.int32), (1, 0))
    sequences, tokens = used.nonzero(as_tuple=True)
    longest = max(end - first for first, end in zip(bounds[::2], bounds[1::2], strict=True))
    return Ragged(sequences, tokens, query_starts, key_starts, longest)


def find_pattern(mask: Tensor, window: int) -> Pattern | None:
    """What gives exactly this [batch, 1, query, key] mask, perhaps with `window`. It waits for the GPU."""
    if mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[1] != 1 or mask.numel() == 0:
        return None
    mask = mask[:, 0]
    used = mask.any(1)
    queries = mask.shape[1]
    if queries == 1:
        return Pattern(_FULL, _keys(used, queries, _FULL))
    for band in (*_bands(window), _FULL):
        if _matches(mask, used, band):
            return Pattern(band, _keys(used, queries, band))
    return None


def attend_by_pattern(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, pattern: Pattern, **logits: Any
) -> Tensor:
    """From [batch, head, token, element] to a contiguous [batch, token, head, element].

    `logits` are `softcap` and `sinks`.
    """
    band, keys = pattern
    if isinstance(keys, slice):
        return attend(Attention(q, k[:, :, keys], v[:, :, keys], scale, *band, True, **logits)).transpose(
            1, 2
        )
    if isinstance(keys, Tensor):
        return attend(Attention(q, k, v, scale, *band, True, key_ranges=keys, **logits)).transpose(1, 2)
    batch, heads, queries, size = q.shape
    packed = (
        q.transpose(1, 2).reshape(-1, heads, size),
        k[keys.sequences, :, keys.tokens],
        v[keys.sequences, :, keys.tokens],
    )
    q, k, v = (each.transpose(0, 1).unsqueeze(0) for each in packed)
    call = Attention(
        q, k, v, scale, *band, True, keys.query_starts, keys.key_starts, queries, keys.longest_keys, **logits
    )
    return attend(call).transpose(1, 2).view(batch, queries, heads, -1)


def _all_bands(widest: Any) -> list[Band]:
    return [_FULL, *_bands(0), *_bands(widest)]


def summarise(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The key ranges of a mask without gaps, and the verdicts. It is for a compiler to fuse into one pass.

    A sequence's verdicts are the most keys that any query sees, and whether each of _all_bands fits it.
    """
    batch, _, queries, keys = mask.shape
    tokens = torch.arange(keys, dtype=torch.int32, device=mask.device)
    firsts, ends = (
        torch.where(mask[:, 0], tokens, keys).amin(2),
        torch.where(mask[:, 0], tokens + 1, 0).amax(2),
    )
    counts = mask[:, 0].sum(2)
    end = ends.amax(1, keepdim=True)
    first, widest = firsts.amin(1, keepdim=True).minimum(end), counts.amax()

    def fits(band: Band) -> Tensor:
        past_diagonal = torch.arange(1, queries + 1, device=mask.device) + (end - queries) * band.bottom_right
        high = end.minimum(past_diagonal) if band.causal else end
        low = first.maximum(past_diagonal - widest) if isinstance(band.window, Tensor) else first
        return ((counts == (high - low).clamp_min(0)) & (firsts >= low) & (ends <= high.clamp_min(0))).all(1)

    verdicts = [widest.expand(batch), *(fits(band).long() for band in _all_bands(widest))]
    return torch.cat([first, end], 1), torch.stack(verdicts, 1)


def _fetch(verdicts: Tensor) -> Tensor:
    """Nothing can be read during a capture, where the mask may be another at each replay."""
    if verdicts.is_cuda and torch.cuda.is_current_stream_capturing():
        return torch.zeros_like(verdicts, device="cpu")
    return verdicts.to("cpu", copy=True)


def _allocate(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    batch, heads, queries = q.shape[:3]
    return q.new_empty((batch, queries, heads, v.shape[3])).transpose(1, 2)


def _attend_by_verdicts(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor, ranges: Tensor, verdicts: Tensor
) -> Tensor:
    widest, *fits = verdicts.amin(0).tolist()
    if any(fits):
        pattern = Pattern(_all_bands(widest)[fits.index(1)], ranges)
        return attend_by_pattern(q, k, v, scale, pattern).transpose(1, 2)
    fallbacks["mask"] += 1
    if k.shape[1] != q.shape[1]:  # Not every fused kernel of PyTorch's takes both a mask and fewer heads.
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    with torch._C._DisableAutocast():
        result = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    expected = _allocate(q, k, v)
    return result if result.stride() == expected.stride() else expected.copy_(result)


fetch_verdicts = define(
    "fetch_verdicts(Tensor verdicts) -> Tensor",
    _fetch,
    lambda verdicts: torch.empty_like(verdicts, device="cpu"),
    waits=True,
)
# Which kernel it launches depends on the verdicts, so a CUDA graph cannot hold it.
masked_attention = define(
    "masked_attention(Tensor q, Tensor k, Tensor v, float? scale, Tensor mask, Tensor key_ranges, "
    "Tensor verdicts) -> Tensor",
    _attend_by_verdicts,
    _allocate,
    waits=True,
)
