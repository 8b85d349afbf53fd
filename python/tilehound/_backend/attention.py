"""Finds PyTorch's fused attention in an ATen graph, and the copies around it that tilehound does not need."""

import math
import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from .._attention_call import Attention, options_of, read_attention, read_gradients, read_with_lse, tensors_of
from .._attention_operator import attention_lse, attention_lse_backward
from .._masks import fetch_verdicts, masked_attention, summarise
from .._worth import LEAST_MASK_TO_READ
from .graph import (
    RESHAPES,
    Rewrite,
    Unsupported,
    are_equal,
    arguments,
    aten,
    insert,
    insert_traced,
    is_call,
    is_own,
    only_user,
    replace,
    sample,
    value,
)

_CUDNN = aten._scaled_dot_product_cudnn_attention.default
_FLASH = aten._scaled_dot_product_flash_attention.default
_OPERATOR = torch.ops.tilehound.attention.default
_FLASH_BACKWARD = aten._scaled_dot_product_flash_attention_backward.default
# The log-sum-exp of these is tilehound's, so either pass may be replaced without the other.
_TRAINABLE = (_CUDNN, _FLASH, aten._scaled_dot_product_flash_attention_for_cpu.default)
_BACKWARDS = (
    aten._scaled_dot_product_cudnn_attention_backward.default,
    _FLASH_BACKWARD,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
)
ATTENTIONS = (_OPERATOR, aten._scaled_dot_product_efficient_attention.default, *_TRAINABLE, *_BACKWARDS)
_BY_TOKEN = [0, 2, 1, 3]
# What PyTorch gives cuDNN for a hidden key, before and after it is rounded to bfloat16.
_CUDNN_HIDDEN = (-65504.0, -65536.0)

# What a graph has computed from each mask, at each size that it is broadcast to.
Readings = dict[tuple[Node, str], list[Node]]


def _uncopied(node: Any) -> Any:
    """What it is a copy of, if the kernel can read that where it lies."""
    while is_call(node, aten.clone.default):
        *strides, last = sample(node.args[0]).stride()
        if last != 1 or any(stride % 8 for stride in strides):
            break
        node = node.args[0]
    return node


def _unrepeated(node: Any) -> Node | None:
    """The tensor whose heads it repeats, as `repeat_interleave` would."""
    steps = [node]
    for targets in (RESHAPES, [aten.clone.default], [aten.expand.default], [aten.unsqueeze.default]):
        if not is_call(steps[-1], *targets):
            return None
        steps.append(steps[-1].args[0])
    repeated, _, expanded, spread, source = (value(step).shape for step in steps)
    if len(source) != 4 or len(expanded) != 5:
        return None
    (batch, heads, *rest), copies = source, expanded[2]
    expected = [batch, heads, 1, *rest, batch, heads, copies, *rest, batch, heads * copies, *rest]
    return steps[-1] if are_equal([*spread, *expanded, *repeated], expected) else None


def _without_copies(call: Any) -> Any:
    k, v = _unrepeated(call.k), _unrepeated(call.v)
    if k is None or v is None or not are_equal(value(k).shape, value(v).shape):
        k, v = call.k, call.v
    return call._replace(q=_uncopied(call.q), k=_uncopied(k), v=_uncopied(v))


def _number(node: Any) -> Any:
    if is_call(node, aten.scalar_tensor.default):
        return node.args[0]
    return node.args[1] if is_call(node, aten.full.default) and not node.args[0] else None


def _boolean_mask(bias: Any, hidden: tuple[float, ...]) -> Node:
    """The one from which scaled_dot_product_attention made this bias."""
    while is_call(bias, aten.expand.default):
        bias = bias.args[0]
    if is_call(bias, aten.slice.Tensor) and is_call(padded := bias.args[0], aten.constant_pad_nd.default):
        # Its rows were aligned by padding at their ends.
        unpadded, (before, *after) = padded.args[:2]
        starts_at_0 = before == 0 and len(after) == 1 and bias.args[2:3] == (0,) and len(bias.args) == 4
        if starts_at_0 and are_equal(value(unpadded).shape, value(bias).shape):
            bias = unpadded
    if is_call(bias, aten.where.self) and _number(bias.args[1]) == 0 and _number(bias.args[2]) in hidden:
        mask: Node = bias.args[0]
        if value(mask).dim() < 3 or are_equal(value(mask).shape[-3:-2], [1]):
            return mask
    raise Unsupported("attention has a bias, or a mask that is not boolean and the same for every head")


def _mask_and_summary(mask: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
    mask = mask.expand(q.shape[0], 1, q.shape[2], k.shape[2])
    ranges, verdicts = summarise(mask)
    return mask, ranges, fetch_verdicts(verdicts)


def _read_once(mask: Node, call: Any, before: Node, readings: Readings) -> list[Node]:
    """Layers share a mask, and reading it waits for the GPU."""
    q, k = value(call.q), value(call.k)
    key = mask, str((q.shape[0], q.shape[2], k.shape[2]))
    if key not in readings:
        readings[key] = insert_traced(before, _mask_and_summary, mask, call.q, call.k)
    return readings[key]


def _order(node: Node) -> list[int]:
    """Of its dimensions in memory, the outermost first. Those of one element are left out."""
    tensor = sample(node)
    return sorted((at for at, size in enumerate(tensor.shape) if size > 1), key=lambda at: -tensor.stride(at))


def _insert_own(before: Node, target: Any, *inputs: Any) -> Node:
    new = insert(before, target, *inputs)
    # Inductor then lays out the inputs as they were traced, with their heads contiguous.
    new.meta["eager_input_vals"] = map_arg(new.args, value), {}
    return new


def _laid_out_as(old: Node, new: Node, before: Node) -> Node:
    """What follows may depend on the strides."""
    if _order(new) == _order(old):
        return new
    dimensions = range(value(old).dim())
    order = [at for at in dimensions if at not in _order(old)] + _order(old)
    new = insert(before, aten.permute.default, new, order)
    new = insert(before, aten.clone.default, new, memory_format=torch.contiguous_format)
    return insert(before, aten.permute.default, new, [order.index(at) for at in dimensions])


def _apply(node: Node, result: Node, call: Any, mask: Node | None, readings: Readings) -> None:
    # A model's transpose and copy of the result are free if it is made by token.
    turned = only_user(result, aten.permute.default)
    copied = turned and turned.args[1] == _BY_TOKEN and only_user(turned, aten.clone.default)
    last = copied or result
    if mask is None:
        by_token = bool(copied) or not sample(result).is_contiguous()
        new = _insert_own(node, _OPERATOR, *call._replace(by_token=by_token))
    else:
        new = _insert_own(node, masked_attention, *call[:4], *_read_once(mask, call, node, readings))
    if copied:
        new = insert(node, aten.permute.default, new, _BY_TOKEN)
    replace(last, _laid_out_as(last, new, node))


def _replace_results(node: Node, new: Node, count: int) -> None:
    """Those after the first `count` serve only dropout."""
    pairs = []
    for old in node.users:
        like, index = value(old), old.args[1]
        if index in range(count):
            own = insert(node, operator.getitem, new, index)
            if value(own).dim() < like.dim():  # cuDNN's log-sum-exp.
                own = insert(node, aten.unsqueeze.default, own, -1)
            pairs.append((old, _laid_out_as(old, own, node)))
        else:
            options = {"dtype": like.dtype, "device": like.device}
            pairs.append((old, insert(node, aten.empty.memory_format, list(like.shape), **options)))
    for old, own in pairs:
        replace(old, own)


def _apply_with_lse(node: Node, result: Node, call: Any) -> None:
    call = call._replace(by_token=not sample(result).is_contiguous())
    _replace_results(node, _insert_own(node, attention_lse, *call), 2)


def _apply_backward(node: Node, call: Any, o: Node, lse: Node, grad: Node) -> None:
    if value(lse).dim() == 4:
        lse = insert(node, aten.squeeze.dim, lse, 3)
    _replace_results(node, _insert_own(node, attention_lse_backward, grad, *call[:3], o, lse, *call[3:]), 3)


def _read_stock(node: Node) -> tuple[Any, Node | None]:
    """Its Attention of nodes, and its mask."""
    given = arguments(node)
    if given["dropout_p"] != 0:
        raise Unsupported("attention has dropout")
    q, k, v, scale, causal = (given[name] for name in ("query", "key", "value", "scale", "is_causal"))
    if isinstance(scale, Node) or not 0 <= (scale or 0) < math.inf:
        raise Unsupported("attention's scale is negative or not a constant")
    mask = None
    if bias := given.get("attn_bias") or given.get("attn_mask"):
        mask = _boolean_mask(bias, (-math.inf, *(_CUDNN_HIDDEN if node.target is _CUDNN else ())))
        if causal:
            raise Unsupported("attention has both a mask and is_causal")
        if sample(q)[:, 0, :, 0].numel() * sample(k).shape[2] < LEAST_MASK_TO_READ:
            raise Unsupported("attention's mask is too small to repay reading it")
    # Only FlashAttention's operator aligns the last query with the last key.
    bottom_right = (
        causal
        and node.target in (_FLASH, _FLASH_BACKWARD)
        and not are_equal(value(q).shape[2:3], value(k).shape[2:3])
    )
    return Attention(q, k, v, scale, causal, bottom_right, 0, True), mask


def _training_rewrite(node: Node) -> Rewrite:
    """Of a forward pass whose log-sum-exp is kept, or of a backward pass."""
    given, (call, mask) = arguments(node), _read_stock(node)
    if mask is not None or node.target not in (*_TRAINABLE, *_BACKWARDS):
        raise Unsupported("attention with a gradient has a mask, or is PyTorch's memory-efficient form")
    if not all(is_call(each, operator.getitem) and isinstance(value(each), Tensor) for each in node.users):
        raise Unsupported("attention's results are not all tensors")
    first = min(node.users, key=lambda each: each.args[1])  # type: ignore[arg-type, return-value]
    if node.target in _BACKWARDS:
        extras = [given[name] for name in ("out", "logsumexp", "grad_out")]
        like, (o, lse, grad) = map_arg(call, sample), map(sample, extras)
        # The operator copies a gradient that is broadcast, as that of a sum is.
        tensors = (*tensors_of(like), o, lse.flatten(2), grad if grad.stride(3) == 1 else o)
        apply = partial(_apply_backward, node, call, *extras)
        return Rewrite(first, read_gradients, options_of(like), tensors, apply)
    if first.args[1] != 0:
        raise Unsupported("only attention's log-sum-exp is used")
    call = _without_copies(call)
    like, apply = map_arg(call, sample), partial(_apply_with_lse, node, first, call)
    return Rewrite(first, read_with_lse, options_of(like), tensors_of(like), apply)


def attention_rewrites(node: Node, readings: Readings) -> list[Rewrite]:
    """One that is tilehound's already still loses its copies."""
    result = node if is_own(node) else only_user(node, operator.getitem)
    if result is None or node.target in _BACKWARDS or (result is not node and result.args[1] != 0):
        return [_training_rewrite(node)]
    call, mask = (Attention(**arguments(node)), None) if is_own(node) else _read_stock(node)
    call = _without_copies(call)
    like = map_arg(call, sample)
    apply = partial(_apply, node, result, call, mask, readings)
    return [Rewrite(result, read_attention, options_of(like), tensors_of(like), apply)]
