"""Finds PyTorch's fused attention in an ATen graph, and the copies around it that tilehound does not need."""

import math
import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from .._attention_operator import Attention, options_of, read_attention, tensors_of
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
ATTENTIONS = (
    _OPERATOR,
    _CUDNN,
    _FLASH,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)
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
    return sorted((at for at in range(4) if tensor.shape[at] > 1), key=lambda at: -tensor.stride(at))


def _apply(node: Node, result: Node, call: Any, mask: Node | None, readings: Readings) -> None:
    # A model's transpose and copy of the result are free if it is made by token.
    turned = only_user(result, aten.permute.default)
    copied = turned and turned.args[1] == _BY_TOKEN and only_user(turned, aten.clone.default)
    last = copied or result
    if mask is None:
        by_token = bool(copied) or not sample(result).is_contiguous()
        new = insert(node, _OPERATOR, *call._replace(by_token=by_token))
    else:
        new = insert(node, masked_attention, *call[:4], *_read_once(mask, call, node, readings))
    # Inductor then lays out the inputs as they were traced, with their heads contiguous.
    new.meta["eager_input_vals"] = map_arg(new.args, value), {}
    if copied:
        new = insert(node, aten.permute.default, new, _BY_TOKEN)
    if _order(new) != _order(last):  # What follows may depend on the strides.
        order = [at for at in range(4) if at not in _order(last)] + _order(last)
        new = insert(node, aten.permute.default, new, order)
        new = insert(node, aten.clone.default, new, memory_format=torch.contiguous_format)
        new = insert(node, aten.permute.default, new, [order.index(at) for at in range(4)])
    replace(last, new)


def _read_stock(node: Node) -> tuple[Node, Any, Node | None]:
    """Its result, its Attention of nodes, and its mask."""
    given, result = arguments(node), only_user(node, operator.getitem)
    if result is None or result.args[1] != 0:
        raise Unsupported("attention's gradient needs PyTorch's forward pass")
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
        causal and node.target is _FLASH and not are_equal(value(q).shape[2:3], value(k).shape[2:3])
    )
    return result, Attention(q, k, v, scale, causal, bottom_right, 0, True), mask


def attention_rewrites(node: Node, readings: Readings) -> list[Rewrite]:
    """One that is tilehound's already still loses its copies."""
    result, call, mask = (node, Attention(**arguments(node)), None) if is_own(node) else _read_stock(node)
    call = _without_copies(call)
    like = map_arg(call, sample)
    apply = partial(_apply, node, result, call, mask, readings)
    return [Rewrite(result, read_attention, options_of(like), tensors_of(like), apply)]
