"""The custom operator tilehound::attention, through which tracers and compilers see every attention.

Its tensors are [batch, head, token, element]. With variable lengths the batch is 1, and the starts cut the
tokens into sequences. The other arguments are those of tilehound_attention_args. With `by_token`, the result
lies in memory as [batch, token, head, element].
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import _cuda, _gpus, _native
from ._calls import DTYPES
from ._short_path import PLAIN_TYPES, is_watched

_MAX_HEAD_SIZE = 256
_MAX_WINDOW = 2**31 - 1
_LEAST_SCALE = 1e-30  # Stands for 0, which to the C API means the default.


class Attention(NamedTuple):
    """The operator's arguments."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool
    bottom_right: bool
    window: int
    by_token: bool
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    longest_queries: int = 0
    longest_keys: int = 0


_library = torch.library.Library("tilehound", "FRAGMENT")
_library.define(
    "attention(Tensor q, Tensor k, Tensor v, float scale, bool causal, bool bottom_right, int window, "
    "bool by_token, Tensor? query_starts, Tensor? key_starts, SymInt longest_queries, SymInt longest_keys) "
    "-> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.define("refuse_gradient(Tensor grad, SymInt[] shape) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_operator: Callable[..., Tensor] = torch.ops.tilehound.attention.default


def _described(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)}, {tensor.dtype} on {tensor.device}"


def _check_starts(call: Attention) -> None:
    first, second = call.query_starts, call.key_starts
    if first is None and second is None:
        return
    if first is None or second is None or call.q.shape[0] != 1:
        raise RuntimeError("tilehound::attention: variable lengths need both starts, and a batch of 1")
    for starts in (first, second):
        if (
            (starts.dim(), starts.dtype, starts.device) != (1, torch.int32, call.q.device)
            or starts.shape != first.shape
            or starts.shape[0] == 0
        ):
            raise RuntimeError(
                f"tilehound::attention: cu_seqlens are {_described(first)} and {_described(second)}; "
                f"expected (sequences + 1,), torch.int32 on {call.q.device} for both"
            )


def _allocate(call: Attention) -> Tensor:
    """The result's memory, after the checks that keep a kernel inside its operands."""
    q, k, v = call.q, call.k, call.v
    if (
        not q.dim() == k.dim() == v.dim() == 4
        or (k.shape[0], k.shape[3]) != (q.shape[0], q.shape[3])
        or k.shape[:3] != v.shape[:3]
        or (q.shape[1] if k.shape[1] == 0 else q.shape[1] % k.shape[1]) != 0
        or not q.dtype == k.dtype == v.dtype
        or not q.device == k.device == v.device
    ):
        raise RuntimeError(
            f"tilehound::attention: as [batch, head, token, element], q is {_described(q)}, "
            f"k {_described(k)} and v {_described(v)}; expected one type, device and batch, "
            "as many values as keys, keys of the queries' size, and heads of k that divide those of q"
        )
    _check_starts(call)
    batch, heads, queries, _ = q.shape
    if call.by_token:
        return q.new_empty((batch, queries, heads, v.shape[3])).transpose(1, 2)
    return q.new_empty((batch, heads, queries, v.shape[3]))


def _addressable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its rows are not contiguous and aligned to 16 bytes."""
    batch, head, token, element = tensor.stride()
    if element == 1 and (batch | head | token) % 8 == 0 and tensor.data_ptr() % 16 == 0:
        return tensor
    # Unlike contiguous(), this also sets the strides of sizes of 1, and moves a misplaced tensor.
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _launch(o: Tensor, call: Attention) -> str | None:
    """None once the attention is on the stream, or else the reason to leave it to PyTorch."""
    if o.device.type != _cuda.DEVICE_TYPE:
        return "device"
    if o.dtype not in (torch.float16, torch.bfloat16):
        return "dtype"
    size = o.shape[3]
    if size != call.q.shape[3] or size % 8 != 0 or size > _MAX_HEAD_SIZE:
        return "shape"

    q = _addressable(-call.q if call.scale < 0 else call.q)
    k, v = _addressable(call.k), _addressable(call.v)
    (batch, heads, queries, _), (_, kv_heads, keys, _) = q.shape, k.shape
    args = _native.Attention(
        DTYPES[o.dtype],
        (batch, heads, kv_heads, queries, keys, size),
        [(each.data_ptr(), *each.stride()[:3]) for each in (q, k, v, o)],
        max(abs(call.scale), _LEAST_SCALE),
        call.causal,
        call.bottom_right,
        min(call.window, _MAX_WINDOW),
    )
    if call.query_starts is not None and call.key_starts is not None:
        starts = call.query_starts.contiguous(), call.key_starts.contiguous()
        args.cut(
            starts[0].shape[0] - 1,
            starts[0].data_ptr(),
            starts[1].data_ptr(),
            min(call.longest_queries, queries),
            min(call.longest_keys, keys),
        )

    ordinal = o.get_device()
    prepared = _gpus.prepare_attention(ordinal, args)
    if isinstance(prepared, str):
        return prepared
    gpu, scratch_bytes = prepared
    # Freeing it at once is safe: the allocator reuses it only for later work on this stream.
    scratch = o.new_empty(scratch_bytes, dtype=torch.uint8) if scratch_bytes else None
    scratch_address = 0 if scratch is None else scratch.data_ptr()
    gpu.attend(args, scratch_address, scratch_bytes, _cuda.current_stream(ordinal))
    return None


def visible(distance: Tensor, causal: bool, window: int) -> Tensor:
    """Whether a query sees a key that lies `distance` past its diagonal."""
    seen = distance.abs() < window if window else torch.ones_like(distance, dtype=torch.bool)
    return seen & (distance <= 0) if causal else seen


def _by_pytorch(q: Tensor, k: Tensor, v: Tensor, call: Attention) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if queries == 0 or keys == 0:
        return q.new_zeros((*q.shape[:3], v.shape[3]))
    shift = keys - queries if call.bottom_right else 0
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


def _compute(call: Attention) -> Tensor:
    o = _allocate(call)
    no_keys = call.k.shape[2] == 0 or (call.key_starts is not None and call.longest_keys == 0)
    if o.numel() == 0 or no_keys:
        return o.zero_()
    reason = _launch(o, call)
    if reason is None:
        return o
    _gpus.fallbacks[reason] += 1
    if call.query_starts is None or call.key_starts is None:
        return o.copy_(_by_pytorch(call.q, call.k, call.v, call))
    for queries, keys in zip(
        pairwise(call.query_starts.tolist()), pairwise(call.key_starts.tolist()), strict=True
    ):
        rows, cache = slice(*queries), slice(*keys)
        o[:, :, rows] = _by_pytorch(call.q[:, :, rows], call.k[:, :, cache], call.v[:, :, cache], call)
    return o


def attend(call: Attention) -> Tensor:
    """The operator's result. Eager inference skips the dispatcher, which costs several launches' time."""
    if is_watched():
        return _operator(*call)
    for tensor in (call.q, call.k, call.v):
        if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
            return _operator(*call)
        if tensor.requires_grad and torch.is_grad_enabled():
            return _operator(*call)
    return _compute(call)


def _save_shapes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shapes = [tensor.shape for tensor in inputs[:3]]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """A compiler traces this whether or not it will run, so the error is an operator's."""
    gradients = [torch.ops.tilehound.refuse_gradient(grad, shape) for shape in ctx.shapes]
    return *gradients, *[None] * (len(Attention._fields) - len(gradients))


def _refuse_gradient(grad: Tensor, shape: list[int]) -> Tensor:
    raise NotImplementedError(
        "tilehound's attention is forward only, and has no gradient; "
        "train with torch.nn.functional.scaled_dot_product_attention"
    )


# An uncompiled frame inside a compiled function may call the operator, and its work must not be traced.
_library.impl(
    "attention", torch.compiler.disable(lambda *each: _compute(Attention(*each))), "CompositeExplicitAutograd"
)
torch.library.register_fake("tilehound::attention", lambda *each: _allocate(Attention(*each)), lib=_library)
torch.library.register_autograd("tilehound::attention", _backward, setup_context=_save_shapes, lib=_library)
_library.impl("refuse_gradient", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    "tilehound::refuse_gradient", lambda grad, shape: grad.new_empty(shape), lib=_library
)
