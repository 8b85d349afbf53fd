"""PyTorch's and FlashAttention's rules for shapes and masks, around tilehound::attention."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from ._attention_call import (
    NO_EXTRAS,
    Attention,
    check_logits,
    options_of,
    read_attention,
    tensors_of,
)
from ._attention_fallback import by_formula, scaled
from ._attention_operator import attend
from ._dispatch import autocast, count_fallback, dtype_of, is_ordinary
from ._launch import Call, launch, on_one_device


def _fits_operator(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    """PyTorch also broadcasts in ways that no model uses, and has its own errors for malformed calls."""
    if not dtype_of(q) == dtype_of(k) == dtype_of(v) or not on_one_device(q, k, v):
        return False
    if not q.dim() == k.dim() == v.dim() >= 2 or k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1]:
        return False
    if q.dim() == 2:
        return not enable_gqa
    heads, kv_heads = q.shape[-3], k.shape[-3]
    shares_heads = kv_heads == 1 or (enable_gqa and kv_heads > 0 and heads % kv_heads == 0)
    shares_batch = all(theirs in (own, 1) for own, theirs in zip(q.shape[:-3], k.shape[:-3], strict=True))
    return (heads == kv_heads or shares_heads) and shares_batch


def _as_batch(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    if tensor.dim() == 4 and tensor.shape[0] == batch[0]:
        return tensor
    inner = tensor.shape[-3:] if tensor.dim() > 2 else (1, *tensor.shape)
    return tensor.expand(*batch, *inner).reshape(math.prod(batch), *inner)


def _by_token(q: Tensor) -> bool:
    """As in PyTorch, the result lies as the queries do, so that a model's transpose back is free."""
    return bool(q.dim() == 4 and q.stride(1) < q.stride(2))


def _read_batches(options: tuple[Any, ...], tensors: Any) -> Call | str | None:
    """A Reader, for calls that need nothing done to their arguments."""
    (scale, causal, enable_gqa), (q, k, v) = options, tensors[:3]
    if q.dim() != 4 or not _fits_operator(q, k, v, enable_gqa) or not 0 <= (scale or 0) < math.inf:
        return "shape"
    call = Attention(q, k, v, scale, causal, False, 0, _by_token(q))
    return read_attention(options_of(call), tensors_of(call))


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """As torch.nn.functional's, on [..., head, token, element].

    Under `is_causal`, query i sees the keys up to key i, however many more there are. With `softcap`, a
    logit becomes softcap * tanh(logit / softcap) before it is masked. `sinks` has one more logit for each
    head, which takes its share of the weight and has no value.
    """
    q, k, v = query, key, value
    reason = "mask" if attn_mask is not None or dropout_p != 0 else None
    plain = softcap is None and sinks is None
    if reason is None and plain:
        result = launch(_read_batches, (scale, bool(is_causal), enable_gqa), (q, k, v, *NO_EXTRAS))
        if type(result) is Tensor:
            return result
    reason = reason or ("tensor" if not is_ordinary(q, k, v, sinks) else None)
    if reason is not None or not _fits_operator(q, k, v, enable_gqa):
        count_fallback(reason or "shape")
        if plain:
            return functional.scaled_dot_product_attention(
                q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        check_logits(q, softcap, sinks)
        if is_causal:
            if attn_mask is not None:
                raise ValueError("attn_mask is given with is_causal; put the causal mask into it")
            attn_mask = q.new_ones((q.shape[-2], k.shape[-2]), dtype=torch.bool).tril()
        return by_formula(autocast(q), k, v, attn_mask, scale, softcap, sinks, dropout_p)
    queries, keys, values = (_as_batch(autocast(each), q.shape[:-3]) for each in (q, k, v))
    result = attend(
        Attention(
            queries,
            keys,
            values,
            scale,
            bool(is_causal),
            False,
            0,
            _by_token(q),
            softcap=softcap,
            sinks=sinks,
        )
    )
    return result if q.dim() == 4 else result.view(*q.shape[:-1], v.shape[-1])


def _hint(name: str, length: int | Tensor) -> int:
    """0 for one that could be read only by waiting for the GPU, or by breaking a graph."""
    if isinstance(length, Tensor):
        length = int(length) if length.is_cpu and not is_compiling() else 0
    if length < 0:
        raise ValueError(f"{name} is {length}; expected the longest sequence's length")
    return length


def _window(window: int | None) -> int:
    if window is not None and window < 1:
        raise ValueError(f"window is {window}; expected 1 or more, or None")
    return window or 0


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """As FlashAttention's flash_attn_varlen_func, on [token, head, element].

    Sequence b has the tokens from cu_seqlens[b] up to cu_seqlens[b + 1]; max_seqlen is a hint for speed.
    Its last query lies on the diagonal with its last key. A query sees only keys that are less than `window`
    from its diagonal, and under `causal` none past it. One that sees no key gives zeros. `softcap` and
    `sinks` are as in scaled_dot_product_attention.
    """
    if not q.dim() == k.dim() == v.dim() == 3:
        raise ValueError(
            f"q, k and v are {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}; "
            "expected [token, head, element] for each"
        )
    longest = [
        _hint(name, each) for name, each in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k))
    ]
    queries, keys, values = (autocast(each).transpose(0, 1).unsqueeze(0) for each in (q, k, v))
    call = Attention(
        queries,
        keys,
        values,
        softmax_scale,
        bool(causal),
        bottom_right=True,
        window=_window(window),
        by_token=True,
        query_starts=cu_seqlens_q,
        key_starts=cu_seqlens_k,
        longest_queries=longest[0],
        longest_keys=longest[1],
        softcap=softcap,
        sinks=sinks,
    )
    return attend(call).squeeze(0).transpose(0, 1)


def _cache_scale(name: str, scale: float | Tensor | None, q: Tensor) -> tuple[float, Tensor | None]:
    """As a number, or as a tensor for the kernel to read."""
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"{name} is {tuple(scale.shape)}; expected one number")
        if scale.device == q.device or torch.compiler.is_compiling():
            return 1.0, scale.detach().to(q.device, torch.float32).flatten()
        scale = scale.item()  # A copy from the CPU could not be captured.
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"{name} is {scale}; expected a finite number above 0, or None")
    return 1.0 if scale is None else scale, None


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int | Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> Tensor:
    """As varlen_attention, with keys and values in caches of [page, slot, head, element].

    Sequence b has seq_lens[b] keys, those of its queries included. Its key j is in slot j % page_size of the
    page block_table[b, j // page_size]. K and V are what the caches hold, times `k_scale` and `v_scale`.
    """
    if q.dim() != 3 or not k_cache.dim() == v_cache.dim() == 4:
        raise ValueError(
            f"q and the caches are {tuple(q.shape)}, {tuple(k_cache.shape)} and {tuple(v_cache.shape)}; "
            "expected [token, head, element], and twice [page, slot, head, element]"
        )
    k_number, k_tensor = _cache_scale("k_scale", k_scale, q)
    v_number, v_tensor = _cache_scale("v_scale", v_scale, q)
    if k_number != 1:
        softmax_scale = scaled(softmax_scale, q, k_number)
    call = Attention(
        q.transpose(0, 1).unsqueeze(0),
        k_cache.transpose(1, 2),
        v_cache.transpose(1, 2),
        softmax_scale,
        bool(causal),
        bottom_right=True,
        window=_window(window),
        by_token=True,
        query_starts=cu_seqlens_q,
        longest_queries=_hint("max_seqlen_q", max_seqlen_q),
        softcap=softcap,
        sinks=sinks,
        block_table=block_table,
        key_lengths=seq_lens,
        v_scale=v_number,
        k_factor=k_tensor,
        v_factor=v_tensor,
    )
    return attend(call).squeeze(0).transpose(0, 1)
