"""Runs an attention whose mask is a tensor, if that mask is padding and a band around a diagonal."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ._attention_operator import Attention, attend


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
    keys: slice | Ragged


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
        expected = expected & (place > diagonal - band.window) & (place < diagonal + band.window)
    return torch.equal(mask, expected)


def _keys(used: Tensor, queries: int) -> slice | Ragged:
    lengths = used.sum(1)
    first = used[0].int().argmax()
    tokens = torch.arange(used.shape[1], device=used.device)
    alike = (used == ((tokens >= first) & (tokens < first + lengths[0]))).all()
    is_one_range, start, longest = torch.stack([alike, first, lengths.max()]).tolist()
    if is_one_range:
        return slice(start, start + longest)
    query_starts = torch.arange(len(used) + 1, dtype=torch.int32, device=used.device) * queries
    key_starts = functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    sequences, tokens = used.nonzero(as_tuple=True)
    return Ragged(sequences, tokens, query_starts, key_starts, longest)


def find_pattern(mask: Tensor, window: int) -> Pattern | None:
    """What gives exactly this [batch, 1, query, key] mask, perhaps with `window`. It waits for the GPU."""
    if mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[1] != 1 or mask.numel() == 0:
        return None
    mask = mask[:, 0]
    used = mask.any(1)
    queries = mask.shape[1]
    if queries == 1:
        return Pattern(Band(False, False, 0), _keys(used, queries))
    # Padding on the left and a cache give the first, and padding on the right gives the second.
    for band in (Band(True, True, window), Band(True, False, window), Band(False, False, 0)):
        if _matches(mask, used, band):
            return Pattern(band, _keys(used, queries))
    return None


def attend_by_pattern(q: Tensor, k: Tensor, v: Tensor, scale: float | None, pattern: Pattern) -> Tensor:
    """From [batch, head, token, element] to a contiguous [batch, token, head, element]."""
    band, keys = pattern
    if isinstance(keys, slice):
        return attend(Attention(q, k[:, :, keys], v[:, :, keys], scale, *band, True)).transpose(1, 2)
    batch, heads, queries, size = q.shape
    packed = (
        q.transpose(1, 2).reshape(-1, heads, size),
        k[keys.sequences, :, keys.tokens],
        v[keys.sequences, :, keys.tokens],
    )
    q, k, v = (each.transpose(0, 1).unsqueeze(0) for each in packed)
    call = Attention(
        q, k, v, scale, *band, True, keys.query_starts, keys.key_starts, queries, keys.longest_keys
    )
    return attend(call).transpose(1, 2).view(batch, queries, heads, -1)
