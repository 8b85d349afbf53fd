"""A call of the attention operators: its arguments, their checks, its results, and its form in the C API.

Its tensors are [batch, head, token, element]. With variable lengths the batch is 1, and the starts cut the
tokens into sequences. With a block table, k and v are [page, head, slot, element]. The other arguments are
those of tilehound_attention_args. With `by_token`, the result lies in memory as
[batch, token, head, element].
"""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native
from ._launch import DTYPES, Call, Output, on_one_device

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
TENSORS = (
    *("q", "k", "v", "query_starts", "key_starts", "key_ranges", "sinks"),
    *("block_table", "key_lengths", "k_factor", "v_factor"),
)
_OPTIONS = tuple(name for name in Attention._fields if name not in TENSORS)
tensors_of, options_of = attrgetter(*TENSORS), attrgetter(*_OPTIONS)
NO_EXTRAS = (None,) * (len(TENSORS) - 3)  # What follows q, k and v in a plain call.


def joined(options: Sequence[Any], tensors: Sequence[Any]) -> Attention:
    return Attention(**dict(zip((*_OPTIONS, *TENSORS), (*options, *tensors), strict=True)))


def learning(call: Attention) -> dict[str, Tensor]:
    """The arguments that have gradients. An FP8 cache has none."""
    given = {"q": call.q, "k": call.k, "v": call.v, "sinks": call.sinks}
    return {
        name: each for name, each in given.items() if each is not None and each.dtype != torch.float8_e4m3fn
    }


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


def allocate(call: Attention, device: torch.device | str) -> Tensor:
    _check(call)
    q, v = call.q, call.v
    batch, heads, queries, _ = q.shape
    if call.by_token:
        return q.new_empty((batch, queries, heads, v.shape[3]), device=device).transpose(1, 2)
    return q.new_empty((batch, heads, queries, v.shape[3]), device=device)


def allocate_lse(q: Tensor, device: torch.device | str) -> Tensor:
    return q.new_empty(q.shape[:3], dtype=torch.float32, device=device)


def allocate_gradients(call: Attention, device: torch.device | str) -> list[Tensor]:
    """Each lies as its tensor does, so that a model's transpose back is free."""
    made = []
    for each in learning(call).values():
        if each.dim() == 4 and each.stride(1) < each.stride(2):
            made.append(each.new_empty(each.transpose(1, 2).shape, device=device).transpose(1, 2))
        else:
            made.append(each.new_empty(each.shape, device=device))
    return made


def _output(like: Tensor) -> Output:
    return Output(tuple(like.shape), like.stride(), like.dtype)


def read_attention(options: tuple[Any, ...], tensors: Any) -> Call | str | None:
    """A Reader, for options_of and tensors_of an Attention."""
    call = joined(options, tensors)
    q, k, v, scale = call[:4]
    o = allocate(call, "meta")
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
    places = {name: at for at, name in enumerate((*TENSORS, "o")) if name == "o" or tensors[at] is not None}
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
    return Call("attention", fields, places, (_output(o),))


def read_with_lse(options: tuple[Any, ...], tensors: Any) -> Call | str | None:
    """The same, for a call that also gives the log-sum-exp."""
    call, lse = read_attention(options, tensors), allocate_lse(tensors[0], "meta")
    if not isinstance(call, Call):
        return call
    fields, places = call.fields | {"lse_strides": lse.stride()}, call.places | {"lse": len(tensors) + 1}
    return call._replace(fields=fields, places=places, outputs=(*call.outputs, _output(lse)))


def read_gradients(options: tuple[Any, ...], tensors: Any) -> Call | str | None:
    """A Reader, for those of an Attention without sinks, followed by its result, log-sum-exp and gradient."""
    *inputs, o, lse, grad = tensors
    forward, q = read_attention(options, inputs), inputs[0]
    if not isinstance(forward, Call):
        return forward
    _check_table("the result", o, q.shape, q, q.dtype)
    _check_table("the result's gradient", grad, q.shape, q, q.dtype)
    _check_table("the log-sum-exp", lse, q.shape[:3], q, torch.float32)
    if o.stride(3) != 1 or grad.stride(3) != 1:
        return None
    made = allocate_gradients(joined(options, inputs), "meta")
    named = dict(zip(("o", "lse", "d_o", "dq", "dk", "dv"), (o, lse, grad, *made), strict=True))
    fields = forward.fields | {f"{name}_strides": each.stride()[:3] for name, each in named.items()}
    places = forward.places | {name: at for at, name in enumerate(named, len(inputs))}
    return Call("attention_backward", fields, places, tuple(map(_output, made)))
