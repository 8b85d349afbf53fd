"""The custom operator tilehound::attention, through which tracers and compilers see every attention.

Its tensors are [batch, head, token, element]. With variable lengths the batch is 1, and the starts cut the
tokens into sequences. With a block table, k and v are [page, head, slot, element]. The other arguments are
those of tilehound_attention_args. With `by_token`, the result lies in memory as
[batch, token, head, element].
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from . import _gpus, _native
from ._launch import DTYPES, Call, Output, launch, on_one_device
from ._library import define

_MAX_WINDOW = 2**31 - 1
_LEAST_SCALE = 1e-30  # Stands for 0, which to the C API means the default.


class Attention(NamedTuple):
    """The operator's arguments."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None
    causal: bool
    bottom_right: bool
    window: int
    by_token: bool
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    longest_queries: int = 0  # Hints for speed. 0 if they are not known.
    longest_keys: int = 0
    key_ranges: Tensor | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    block_table: Tensor | None = None
    key_lengths: Tensor | None = None
    v_scale: float = 1.0
    k_factor: Tensor | None = None
    v_factor: Tensor | None = None


# The fields that are tensors, which have the names of the C API's operands, and the others.
_TENSORS = (
    *("q", "k", "v", "query_starts", "key_starts", "key_ranges", "sinks"),
    *("block_table", "key_lengths", "k_factor", "v_factor"),
)
_OPTIONS = tuple(name for name in Attention._fields if name not in _TENSORS)
tensors_of, options_of = attrgetter(*_TENSORS), attrgetter(*_OPTIONS)
NO_EXTRAS = (None,) * (len(_TENSORS) - 3)  # What follows q, k and v in a plain call.


def _joined(options: Sequence[Any], tensors: Sequence[Any]) -> Attention:
    return Attention(**dict(zip((*_OPTIONS, *_TENSORS), (*options, *tensors), strict=True)))


def _described(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)}, {tensor.dtype} on {tensor.device}"


def _check_starts(call: Attention) -> None:
    first, second = call.query_starts, call.key_starts
    if first is None and second is None:
        return
    if first is None or second is None or call.q.shape[0] != 1:
        raise ValueError("tilehound::attention: variable lengths need both starts, and a batch of 1")
    for starts in (first, second):
        if (
            (starts.dim(), starts.dtype) != (1, torch.int32)
            or not on_one_device(starts, call.q)
            or starts.shape != first.shape
            or starts.shape[0] == 0
        ):
            raise ValueError(
                f"tilehound::attention: cu_seqlens are {_described(first)} and {_described(second)}; "
                f"expected (sequences + 1,), torch.int32 on {call.q.device} for both"
            )


def _check_table(
    name: str, table: Tensor, shape: tuple[int, ...], q: Tensor, dtype: torch.dtype = torch.int32
) -> None:
    if (table.shape, table.dtype) != (shape, dtype) or not on_one_device(table, q):
        raise ValueError(f"{name} is {_described(table)}; expected {shape}, {dtype} on {q.device}")


def _check_pages(call: Attention, table: Tensor) -> None:
    q, starts, lengths = call.q, call.query_starts, call.key_lengths
    if (
        starts is None
        or lengths is None
        or call.key_starts is not None
        or not call.bottom_right
        or q.shape[0] != 1
    ):
        raise ValueError(
            "tilehound::attention: a block table needs query_starts, key_lengths, bottom_right and a batch "
            "of 1, and no key_starts"
        )
    sequences = max(starts.numel() - 1, 0)
    _check_table("cu_seqlens_q", starts, (sequences + 1,), q)
    _check_table("seq_lens", lengths, (sequences,), q)
    _check_table("block_table", table, (sequences, table.shape[-1] if table.dim() else 1), q)
    for name, factor in (("k_scale", call.k_factor), ("v_scale", call.v_factor)):
        if factor is not None:
            _check_table(name, factor, (1,), q, torch.float32)


def check_logits(q: Tensor, softcap: float | None, sinks: Tensor | None) -> None:
    if softcap is not None and not 0 <= softcap < math.inf:
        raise ValueError(f"softcap is {softcap}; expected a finite number above 0, or None")
    heads = (q.shape[-3] if q.dim() > 2 else 1,)
    if sinks is not None and not (
        sinks.shape == heads and sinks.is_floating_point() and on_one_device(sinks, q)
    ):
        raise ValueError(
            f"sinks is {_described(sinks)}; expected {heads}, one float for each head, on {q.device}"
        )


def _check(call: Attention) -> None:
    """Keeps a kernel inside its operands."""
    q, k, v, paged = call.q, call.k, call.v, call.block_table is not None
    if (
        not q.dim() == k.dim() == v.dim() == 4
        or (k.shape[0] != q.shape[0] and not paged)
        or k.shape[3] != q.shape[3]
        or k.shape[:3] != v.shape[:3]
        or (q.shape[1] if k.shape[1] == 0 else q.shape[1] % k.shape[1]) != 0
        or k.dtype != v.dtype
        or k.dtype not in (q.dtype, torch.float8_e4m3fn if paged else None)
        or not on_one_device(q, k, v)
    ):
        raise ValueError(
            f"tilehound::attention: as [batch, head, token, element], q is {_described(q)}, "
            f"k {_described(k)} and v {_described(v)}; expected one type, device and batch, "
            "as many values as keys, keys of the queries' size, and heads of k that divide those of q"
            + "; a paged cache has any number of pages, and may be torch.float8_e4m3fn"
            * paged
        )
    if call.block_table is not None:
        _check_pages(call, call.block_table)
    elif call.v_scale != 1 or any(
        each is not None for each in (call.key_lengths, call.k_factor, call.v_factor)
    ):
        raise ValueError("tilehound::attention: key_lengths, v_scale and the factors need a block table")
    else:
        _check_starts(call)
    check_logits(q, call.softcap, call.sinks)
    if call.key_ranges is not None:
        if call.query_starts is not None:
            raise ValueError("tilehound::attention: key_ranges do not go with variable lengths")
        _check_table("key_ranges", call.key_ranges, (q.shape[0], 2), q)


def _allocate(call: Attention, device: torch.device | str) -> Tensor:
    _check(call)
    q, v = call.q, call.v
    batch, heads, queries, _ = q.shape
    if call.by_token:
        return q.new_empty((batch, queries, heads, v.shape[3]), device=device).transpose(1, 2)
    return q.new_empty((batch, heads, queries, v.shape[3]), device=device)


def read_attention(options: tuple[Any, ...], tensors: Any) -> Call | str | None:
    """A Reader, for options_of and tensors_of an Attention."""
    call = _joined(options, tensors)
    q, k, v, scale = call[:4]
    o = _allocate(call, "meta")
    if q.dtype not in DTYPES:
        return "dtype"
    if v.shape[3] != q.shape[3]:
        return "shape"
    if any(each is not None and each.stride(-1) != 1 for each in tensors):
        return None
    if call.key_ranges is not None and not call.key_ranges.is_contiguous():
        return None
    (batch, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
    fields: dict[str, object] = {
        "type": DTYPES[q.dtype], "head_size": size, "batch": batch, "heads": heads, "kv_heads": kv_heads,
        "queries": queries, "keys": keys, "scale": 0 if scale is None else max(scale, _LEAST_SCALE),
        "causal": int(call.causal), "window": min(call.window, _MAX_WINDOW), "softcap": call.softcap or 0,
        "alignment": _native.BOTTOM_RIGHT if call.bottom_right else _native.TOP_LEFT,
        **{f"{name}_strides": each.stride()[:3] for name, each in zip("qkvo", (q, k, v, o), strict=True)},
    }  # fmt: skip
    places = {name: at for at, name in enumerate((*_TENSORS, "o")) if name == "o" or tensors[at] is not None}
    if call.sinks is not None:
        fields["sinks_type"] = DTYPES[call.sinks.dtype]
    if call.block_table is not None:
        stride, width = call.block_table.stride(0), call.block_table.shape[1]
        fields |= {
            "block_table_stride": stride, "block_table_width": width, "pages": k.shape[0], "page_size": keys,
            "cache_type": DTYPES[k.dtype], "v_scale": call.v_scale,
        }  # fmt: skip
        keys *= width
    if call.query_starts is not None:
        fields["batch"] = sequences = call.query_starts.shape[0] - 1
        longest = call.longest_queries, call.longest_keys if call.block_table is None else keys
        for name, total, hint in zip(("queries", "keys"), (queries, keys), longest, strict=True):
            fields[f"total_{name}"] = total
            fields[name] = min(hint, total) or -(-total // max(sequences, 1))
    return Call("attention", fields, places, (Output(tuple(o.shape), o.stride(), o.dtype),))


def _launch(call: Attention, eager: bool) -> Tensor | str | None:
    q, scale, sinks = call.q, call.scale, call.sinks
    if scale is not None and not 0 <= scale < math.inf:
        if eager:
            return None
        if not math.isfinite(scale):
            raise ValueError(f"the scale is {scale}; expected a finite number")
        call = call._replace(q=-q, scale=-scale)
    if sinks is not None and sinks.dtype not in (q.dtype, torch.float32) and sinks.is_floating_point():
        call = call._replace(sinks=sinks.float())
    result: Tensor | str | None = launch(read_attention, options_of(call), tensors_of(call), eager)
    return result


def visible(distance: Tensor, causal: bool, window: int) -> Tensor:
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
    return visible(key - diagonal, call.causal, call.window) & (key >= first) & (key < end)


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


def _each_by_pytorch(call: Attention) -> Tensor:
    """With variable lengths it waits for the GPU, and rows past the last sequence are 0."""
    if call.query_starts is None:
        return _by_pytorch(call.q, call.k, call.v, call)
    o, ranges = _allocate(call, call.q.device).zero_(), pairwise(call.query_starts.tolist())
    if call.k_factor is not None:
        call = call._replace(scale=scaled(call.scale, call.q, call.k_factor.item()))
    caches = (_keys_by_sequence(call, each) for each in (call.k, call.v))
    for (first, end), k, v in zip(ranges, *caches, strict=True):
        o[:, :, first:end] = _by_pytorch(call.q[:, :, first:end], k, v, call)
    v_scale = call.v_scale * (1 if call.v_factor is None else call.v_factor.item())
    return o if v_scale == 1 else o * v_scale


def _compute(*arguments: Any) -> Tensor:
    call = Attention(*arguments)
    if call.q.numel() == 0 or call.v.numel() == 0:
        return _allocate(call, call.q.device).zero_()
    result = _launch(call, eager=False)
    if isinstance(result, Tensor):
        return result
    o = _allocate(call, call.q.device)
    _gpus.fallbacks[result or "tensor"] += 1
    return o.copy_(_each_by_pytorch(call))


def attend(call: Attention) -> Tensor:
    result = None if is_dynamo_compiling() else _launch(call, eager=True)
    return result if isinstance(result, Tensor) else _operator(*call)


def _learning(call: Attention) -> dict[str, Tensor]:
    """The arguments that have gradients. An FP8 cache has none."""
    given = {"q": call.q, "k": call.k, "v": call.v, "sinks": call.sinks}
    return {
        name: each for name, each in given.items() if each is not None and each.dtype != torch.float8_e4m3fn
    }


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    call = Attention(*inputs)._replace(longest_queries=0, longest_keys=0)
    ctx.save_for_backward(*tensors_of(call))
    ctx.options = options_of(call)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    call = _joined(ctx.options, ctx.saved_tensors)
    gradients = dict(zip(_learning(call), _attention_backward(grad, *call), strict=True))
    return tuple(gradients.get(name) for name in Attention._fields)


def _gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    """PyTorch's, for which it repeats the forward pass."""
    call = Attention(*arguments)
    backward = torch.func.vjp(lambda given: _each_by_pytorch(call._replace(**given)), _learning(call))[1]
    return [each.contiguous() for each in backward(grad)[0].values()]


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, float? scale, bool causal, bool bottom_right, int window, bool by_token, "
    "Tensor? query_starts, Tensor? key_starts, SymInt longest_queries, SymInt longest_keys, "
    "Tensor? key_ranges=None, float? softcap=None, Tensor? sinks=None, "
    "Tensor? block_table=None, Tensor? key_lengths=None, float v_scale=1.0, "
    "Tensor? k_factor=None, Tensor? v_factor=None"
)
_operator = define(
    f"attention({_ARGUMENTS}) -> Tensor",
    _compute,
    lambda *arguments: _allocate(Attention(*arguments), arguments[0].device),
    gradient=(_save, _backward),
)
_attention_backward = define(
    f"attention_backward(Tensor grad, {_ARGUMENTS}) -> Tensor[]",
    _gradients,
    lambda grad, *arguments: [
        each.new_empty(each.shape) for each in _learning(Attention(*arguments)).values()
    ],
    waits=True,
)
