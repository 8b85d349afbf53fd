"""The custom operator tilehound::attention, through which tracers and compilers see every attention.

Its tensors are [batch, head, token, element]. With variable lengths the batch is 1, and the starts cut the
tokens into sequences. The other arguments are those of tilehound_attention_args. With `by_token`, the result
lies in memory as [batch, token, head, element].
"""

import math
from itertools import pairwise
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


def _check(call: Attention) -> None:
    """Keeps a kernel inside its operands."""
    q, k, v = call.q, call.k, call.v
    if (
        not q.dim() == k.dim() == v.dim() == 4
        or (k.shape[0], k.shape[3]) != (q.shape[0], q.shape[3])
        or k.shape[:3] != v.shape[:3]
        or (q.shape[1] if k.shape[1] == 0 else q.shape[1] % k.shape[1]) != 0
        or not q.dtype == k.dtype == v.dtype
        or not on_one_device(q, k, v)
    ):
        raise ValueError(
            f"tilehound::attention: as [batch, head, token, element], q is {_described(q)}, "
            f"k {_described(k)} and v {_described(v)}; expected one type, device and batch, "
            "as many values as keys, keys of the queries' size, and heads of k that divide those of q"
        )
    _check_starts(call)


def _allocate(call: Attention, device: torch.device | str) -> Tensor:
    _check(call)
    q, v = call.q, call.v
    batch, heads, queries, _ = q.shape
    if call.by_token:
        return q.new_empty((batch, queries, heads, v.shape[3]), device=device).transpose(1, 2)
    return q.new_empty((batch, heads, queries, v.shape[3]), device=device)


def read_attention(options: tuple[Any, ...], tensors: Any) -> Call | str | None:
    """A Reader, for an Attention's five tensors and the rest of it."""
    q, k, v, query_starts, key_starts = tensors
    scale, causal, bottom_right, window, by_token, *longest = options
    o = _allocate(Attention(q, k, v, scale, causal, bottom_right, window, by_token, *tensors[3:]), "meta")
    if q.dtype not in DTYPES:
        return "dtype"
    if v.shape[3] != q.shape[3]:
        return "shape"
    if any(each is not None and each.stride(-1) != 1 for each in tensors):
        return None
    (batch, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
    fields: dict[str, object] = {
        "type": DTYPES[q.dtype], "head_size": size, "batch": batch, "heads": heads, "kv_heads": kv_heads,
        "queries": queries, "keys": keys, "scale": 0 if scale is None else max(scale, _LEAST_SCALE),
        "causal": int(causal), "window": min(window, _MAX_WINDOW),
        "alignment": _native.BOTTOM_RIGHT if bottom_right else _native.TOP_LEFT,
        **{f"{name}_strides": each.stride()[:3] for name, each in zip("qkvo", (q, k, v, o), strict=True)},
    }  # fmt: skip
    places = {"q": 0, "k": 1, "v": 2, "o": len(tensors)}
    if query_starts is not None:
        places |= {"query_starts": 3, "key_starts": 4}
        fields["batch"] = sequences = key_starts.shape[0] - 1
        for name, total, hint in zip(("queries", "keys"), (queries, keys), longest, strict=True):
            fields[f"total_{name}"] = total
            fields[name] = min(hint, total) or -(-total // max(sequences, 1))
    return Call("attention", fields, places, (Output(tuple(o.shape), o.stride(), o.dtype),))


def _launch(call: Attention, eager: bool) -> Tensor | str | None:
    q, scale = call.q, call.scale
    if scale is not None and not 0 <= scale < math.inf:
        if eager:
            return None
        if not math.isfinite(scale):
            raise ValueError(f"the scale is {scale}; expected a finite number")
        q, scale = -q, -scale
    result: Tensor | str | None = launch(
        read_attention, (scale, *call[4:8], *call[10:]), (q, *call[1:3], *call[8:10]), eager
    )
    return result


def visible(distance: Tensor, causal: bool, window: int) -> Tensor:
    """Whether a query sees a key that lies `distance` past its diagonal."""
    seen = distance.abs() < window if window else torch.ones_like(distance, dtype=torch.bool)
    return seen & (distance <= 0) if causal else seen


def _by_pytorch(q: Tensor, k: Tensor, v: Tensor, call: Attention) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if queries == 0 or keys == 0:
        return q.new_zeros((*q.shape[:3], v.shape[3]))
    shift = keys - queries if call.bottom_right else 0
    if call.causal and not shift:  # A NaN in a value that no query sees would survive its weight of 0.
        k, v, keys = k[:, :, :queries], v[:, :, :queries], min(keys, queries)
    grouped = q.shape[1] != k.shape[1]
    # The wrappers have applied autocast already.
    with torch._C._DisableAutocast():
        if not call.window and not (call.causal and shift):
            return functional.scaled_dot_product_attention(
                q, k, v, is_causal=call.causal, scale=call.scale, enable_gqa=grouped
            )
        diagonal = torch.arange(shift, shift + queries, device=q.device)[:, None]
        mask = visible(torch.arange(keys, device=q.device) - diagonal, call.causal, call.window)
        result = functional.scaled_dot_product_attention(q, k, v, mask, scale=call.scale, enable_gqa=grouped)
        return result.masked_fill(~mask.any(1, keepdim=True), 0)


def _each_by_pytorch(call: Attention) -> Tensor:
    """With variable lengths it waits for the GPU, and rows past the last sequence are 0."""
    if call.query_starts is None or call.key_starts is None:
        return _by_pytorch(call.q, call.k, call.v, call)
    o = _allocate(call, call.q.device).zero_()
    for queries, keys in zip(
        pairwise(call.query_starts.tolist()), pairwise(call.key_starts.tolist()), strict=True
    ):
        rows, cache = slice(*queries), slice(*keys)
        o[:, :, rows] = _by_pytorch(call.q[:, :, rows], call.k[:, :, cache], call.v[:, :, cache], call)
    return o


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


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3], *inputs[8:10])
    ctx.options = inputs[3:8]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, *starts = ctx.saved_tensors
    gradients = _attention_backward(grad, q, k, v, *ctx.options, *starts)
    return *gradients, *[None] * (len(Attention._fields) - 3)


def _gradients(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """PyTorch's, for which it repeats the forward pass."""
    call = Attention(*arguments)
    _, backward = torch.func.vjp(lambda q, k, v: _each_by_pytorch(call._replace(q=q, k=k, v=v)), *call[:3])[
        :2
    ]
    return tuple(each.contiguous() for each in backward(grad))


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, float? scale, bool causal, bool bottom_right, int window, bool by_token, "
    "Tensor? query_starts, Tensor? key_starts"
)
_operator = define(
    f"attention({_ARGUMENTS}, SymInt longest_queries, SymInt longest_keys) -> Tensor",
    _compute,
    lambda *arguments: _allocate(Attention(*arguments), arguments[0].device),
    gradient=(_save, _backward),
)
_attention_backward = define(
    f"attention_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _gradients,
    lambda grad, *arguments: tuple(each.new_empty(each.shape) for each in arguments[:3]),
    waits=True,
)
