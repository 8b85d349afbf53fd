"""The custom operators through which tracers and compilers see every attention, and its gradients."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _gpus
from ._attention_call import (
    TENSORS,
    Attention,
    allocate,
    allocate_gradients,
    allocate_lse,
    joined,
    learning,
    options_of,
    read_attention,
    read_gradients,
    read_with_lse,
    tensors_of,
)
from ._attention_fallback import each_by_pytorch, gradients_by_pytorch
from ._dispatch import needs_gradient
from ._first_order import first_order
from ._launch import PLAIN_TYPES, Reader, is_watched, launch
from ._library import define

__all__ = [
    "Attention",
    "attend",
    "attention_lse",
    "attention_lse_backward",
    "options_of",
    "read_attention",
    "tensors_of",
]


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
    o = allocate(call, call.q.device)
    if _is_empty(call):
        return o.zero_()
    _gpus.fallbacks[reason or "tensor"] += 1
    return o.copy_(each_by_pytorch(call))


def _compute(*arguments: Any) -> Tensor:
    call = Attention(*arguments)
    result = None if _is_empty(call) else _launch(read_attention, call, eager=False)
    return result if isinstance(result, Tensor) else _by_pytorch(call, result)


# The kinds of call for which PyTorch has computed a forward pass. That leaves no log-sum-exp, and a compiled
# graph cannot tell its backward pass so.
_without_lse: set[object] = set()


def _kind_of(call: Attention) -> object:
    return call.q.device, call.q.dtype, call.q.shape[-1]


def _compute_with_lse(*arguments: Any) -> tuple[Tensor, ...]:
    call = Attention(*arguments)
    result = None if _is_empty(call) else _launch(read_with_lse, call, eager=False)
    if isinstance(result, list):
        return tuple(result)
    if not _is_empty(call):
        _without_lse.add(_kind_of(call))
    return _by_pytorch(call, result), allocate_lse(call.q, call.q.device).fill_(math.nan)


def attend(call: Attention) -> Tensor:
    if call.block_table is None and needs_gradient(call.q, call.k, call.v, call.sinks):
        if is_watched() or any(type(each) not in PLAIN_TYPES for each in call[:3]):
            return attention_lse(*call)[0]
        o: Tensor = _Unwatched.apply(call, *call[:3], call.sinks)  # type: ignore[no-untyped-call]
        return o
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


def _compute_gradients(grad: Tensor, o: Tensor, lse: Tensor | None, call: Attention) -> list[Tensor]:
    if not _is_empty(call):
        found = "shape"
        if lse is not None and (call.scale or 0) >= 0 and _kind_of(call) not in _without_lse:
            tensors = (*tensors_of(call._replace(sinks=None)), o, lse, grad)
            found = launch(read_gradients, options_of(call), tensors, eager=False)
        if lse is not None and isinstance(found, list):
            return found + ([] if call.sinks is None else [_sink_gradient(call, call.sinks, grad, o, lse)])
        _gpus.fallbacks[found] += 1
    made = allocate_gradients(call, call.q.device)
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
    call, outputs = joined(ctx.options, saved[: len(TENSORS)]), saved[len(TENSORS) :]
    if grad is None:
        return (None,) * len(call)
    operator = attention_lse_backward if outputs else _attention_backward
    arguments = grad, *call[:3], *outputs, *call[3:]
    found = first_order("attention", lambda: list(operator(*arguments)), grad, *tensors_of(call))
    gradients = dict(zip(learning(call), found, strict=True))
    return tuple(gradients.get(name) for name in Attention._fields)


class _Unwatched(torch.autograd.Function):
    """attention_lse without the dispatcher, which takes the host longer than short sequences take the GPU."""

    @staticmethod
    def forward(ctx: Any, call: Attention, *_: Tensor | None) -> Tensor:
        found = None if _is_empty(call) else _launch(read_with_lse, call, eager=False)
        o, lse = found if isinstance(found, list) else (_by_pytorch(call, found), None)
        ctx.save_for_backward(*tensors_of(call), o, lse)
        ctx.options = options_of(call)
        return o

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, o, lse = ctx.saved_tensors
        call = joined(ctx.options, tensors)

        def compute() -> list[Tensor]:
            if lse is not None and is_watched():
                return list(attention_lse_backward(grad, *call[:3], o, lse, *call[3:]))
            return _compute_gradients(grad, o, lse, call)

        return (None, *first_order("attention", compute, grad, *tensors), None)[:5]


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
    lambda *arguments: allocate(Attention(*arguments), arguments[0].device),
    gradient=(_save, _backward),
)
_attention_backward = define(
    f"attention_backward(Tensor grad, {_QKV}, {_REST}) -> Tensor[]",
    lambda grad, *arguments: [
        each.contiguous() for each in gradients_by_pytorch(Attention(*arguments), grad)
    ],
    lambda grad, *arguments: [
        each.new_empty(each.shape) for each in learning(Attention(*arguments)).values()
    ],
    waits=True,
)
# For training. Its second result is only for the backward pass.
attention_lse = define(
    f"attention_lse({_QKV}, {_REST}) -> (Tensor, Tensor)",
    _compute_with_lse,
    lambda q, *rest: (allocate(Attention(q, *rest), q.device), allocate_lse(q, q.device)),
    gradient=(_save, _backward),
)
attention_lse_backward = define(
    f"attention_lse_backward(Tensor grad, {_QKV}, Tensor o, Tensor lse, {_REST}) -> Tensor[]",
    lambda grad, q, k, v, o, lse, *rest: _compute_gradients(grad, o, lse, Attention(q, k, v, *rest)),
    lambda grad, q, k, v, o, lse, *rest: allocate_gradients(Attention(q, k, v, *rest), q.device),
)
