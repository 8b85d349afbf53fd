"""The custom operators through which tracers and compilers see every attention, and its gradients.

Their tensors are [batch, head, token, element]. With variable lengths the batch is 1, and the starts cut the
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
from torch.autograd.function import once_differentiable
from torch.compiler import is_dynamo_compiling

from . import _gpus, _native
from ._attention_fallback import each_by_pytorch, gradients_by_pytorch, learning
from ._dispatch import needs_gradient
from ._launch import DTYPES, PLAIN_TYPES, Call, Output, Reader, is_watched, launch, on_one_device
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


def _allocate_lse(q: Tensor, device: torch.device | str) -> Tensor:
    return q.new_empty(q.shape[:3], dtype=torch.float32, device=device)


def _allocate_gradients(call: Attention, device: torch.device | str) -> list[Tensor]:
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
    return Call("attention", fields, places, (_output(o),))


def read_with_lse(options: tuple[Any, ...], tensors: Any) -> Call | str | None:
    """The same, for a call that also gives the log-sum-exp."""
    call, lse = read_attention(options, tensors), _allocate_lse(tensors[0], "meta")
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
    made = _allocate_gradients(_joined(options, inputs), "meta")
    named = dict(zip(("o", "lse", "d_o", "dq", "dk", "dv"), (o, lse, grad, *made), strict=True))
    fields = forward.fields | {f"{name}_strides": each.stride()[:3] for name, each in named.items()}
    places = forward.places | {name: at for at, name in enumerate(named, len(inputs))}
    return Call("attention_backward", fields, places, tuple(map(_output, made)))


def _is_empty(call: Attention) -> bool:
    return call.q.numel() == 0 or call.v.numel() == 0


def _launch(read: Reader, call: Attention, eager: bool) -> Any:
    q, scale, sinks = call.q, call.scale, call.sinks
    if scale is not None and not 0 <= scale < math.inf:
        if eager:
            return None
        if not math.isfinite(scale):
            raise ValueError(f"the scale is {scale}; expected a finite number")
        call = call._replace(q=-q, scale=-scale)
    if sinks is not None and sinks.dtype not in (q.dtype, torch.float32) and sinks.is_floating_point():
        call = call._replace(sinks=sinks.float())
    return launch(read, options_of(call), tensors_of(call), eager)


def _by_pytorch(call: Attention, reason: str | None) -> Tensor:
    o = _allocate(call, call.q.device)
    if _is_empty(call):
        return o.zero_()
    _gpus.fallbacks[reason or "tensor"] += 1
    return o.copy_(each_by_pytorch(call))


def _compute(*arguments: Any) -> Tensor:
    call = Attention(*arguments)
    result = None if _is_empty(call) else _launch(read_attention, call, eager=False)
    return result if isinstance(result, Tensor) else _by_pytorch(call, result)


def _compute_with_lse(*arguments: Any) -> tuple[Tensor, ...]:
    call = Attention(*arguments)
    result = None if _is_empty(call) else _launch(read_with_lse, call, eager=False)
    if isinstance(result, list):
        return tuple(result)
    # What keeps a call from this kernel also keeps it from the backward one, which alone reads the values.
    return _by_pytorch(call, result), _allocate_lse(call.q, call.q.device).fill_(math.nan)


def attend(call: Attention) -> Tensor:
    if call.block_table is None and needs_gradient(call.q, call.k, call.v, call.sinks):
        plain = not is_watched() and all(type(each) in PLAIN_TYPES for each in call[:3])
        return _Unwatched.apply(call, *call[:3], call.sinks) if plain else attention_lse(*call)[0]  # type: ignore[no-any-return]
    result = None if is_dynamo_compiling() else _launch(read_attention, call, eager=True)
    return result if isinstance(result, Tensor) else _operator(*call)


def _sink_gradient(call: Attention, sinks: Tensor, grad: Tensor, o: Tensor, lse: Tensor) -> Tensor:
    """A sink is a logit whose value is 0."""
    weights = (sinks.float()[:, None] - lse).exp().masked_fill(lse == -math.inf, 0)
    terms = weights * (grad.float() * o).sum(-1)
    if (starts := call.query_starts) is not None:
        tokens = torch.arange(terms.shape[2], device=terms.device)
        terms = terms.masked_fill((tokens < starts[0]) | (tokens >= starts[-1]), 0)
    return -terms.sum((0, 2)).to(sinks.dtype)


def _compute_gradients(grad: Tensor, o: Tensor, lse: Tensor, call: Attention) -> list[Tensor]:
    if not _is_empty(call):
        found = "shape"
        if (call.scale or 0) >= 0:
            tensors = (*tensors_of(call._replace(sinks=None)), o, lse, grad)
            found = launch(read_gradients, options_of(call), tensors, eager=False)
        if isinstance(found, list):
            return found + ([] if call.sinks is None else [_sink_gradient(call, call.sinks, grad, o, lse)])
        _gpus.fallbacks[found] += 1
    made = _allocate_gradients(call, call.q.device)
    if _is_empty(call):
        return [each.zero_() for each in made]
    return [place.copy_(each) for place, each in zip(made, gradients_by_pytorch(call, grad), strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, Tensor]) -> None:
    call, outputs = Attention(*inputs), () if isinstance(output, Tensor) else output
    ctx.save_for_backward(*tensors_of(call), *outputs)
    ctx.options = options_of(call)
    if outputs:
        ctx.mark_non_differentiable(outputs[1])
        ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    call, outputs = _joined(ctx.options, saved[: len(_TENSORS)]), saved[len(_TENSORS) :]
    if grad is None:
        return (None,) * len(call)
    if outputs:
        found = attention_lse_backward(grad, *call[:3], *outputs, *call[3:])
    else:
        found = _attention_backward(grad, *call)
    gradients = dict(zip(learning(call), found, strict=True))
    return tuple(gradients.get(name) for name in Attention._fields)


class _Unwatched(torch.autograd.Function):
    """attention_lse without the dispatcher, which takes the host longer than short sequences take the GPU."""

    @staticmethod
    def forward(ctx: Any, call: Attention, *_: Tensor | None) -> Tensor:
        o, lse = _compute_with_lse(*call)
        ctx.save_for_backward(*tensors_of(call), o, lse)
        ctx.options = options_of(call)
        return o

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, o, lse = ctx.saved_tensors
        call = _joined(ctx.options, tensors)
        if is_watched():
            return (None, *attention_lse_backward(grad, *call[:3], o, lse, *call[3:]), None)[:5]
        return (None, *_compute_gradients(grad, o, lse, call), None)[:5]


_QKV = "Tensor q, Tensor k, Tensor v"
_REST = (
    "float? scale, bool causal, bool bottom_right, int window, bool by_token, "
    "Tensor? query_starts, Tensor? key_starts, SymInt longest_queries, SymInt longest_keys, "
    "Tensor? key_ranges=None, float? softcap=None, Tensor? sinks=None, "
    "Tensor? block_table=None, Tensor? key_lengths=None, float v_scale=1.0, "
    "Tensor? k_factor=None, Tensor? v_factor=None"
)
_operator = define(
    f"attention({_QKV}, {_REST}) -> Tensor",
    _compute,
    lambda *arguments: _allocate(Attention(*arguments), arguments[0].device),
    gradient=(_save, _backward),
)
_attention_backward = define(
    f"attention_backward(Tensor grad, {_QKV}, {_REST}) -> Tensor[]",
    lambda grad, *arguments: [each.contiguous() for each in gradients_by_pytorch(Attention(*arguments), grad)],
    lambda grad, *arguments: [
        each.new_empty(each.shape) for each in learning(Attention(*arguments)).values()
    ],
    waits=True,
)
# For training. Its second result is only for the backward pass.
attention_lse = define(
    f"attention_lse({_QKV}, {_REST}) -> (Tensor, Tensor)",
    _compute_with_lse,
    lambda q, *rest: (_allocate(Attention(q, *rest), q.device), _allocate_lse(q, q.device)),
    gradient=(_save, _backward),
)
attention_lse_backward = define(
    f"attention_lse_backward(Tensor grad, {_QKV}, Tensor o, Tensor lse, {_REST}) -> Tensor[]",
    lambda grad, q, k, v, o, lse, *rest: _compute_gradients(grad, o, lse, Attention(q, k, v, *rest)),
    lambda grad, q, k, v, o, lse, *rest: _allocate_gradients(Attention(q, k, v, *rest), q.device),
)
