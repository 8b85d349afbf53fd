"""A whole mixture-of-experts layer, and the operator tilehound::moe, through which compilers see it."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from . import _gpus, _native
from ._dispatch import autocast, count_fallback, dtype_of, needs_gradient
from ._fp8 import FP8
from ._hopper import why_not_hopper
from ._launch import DTYPES, Call, Output, launch, on_one_device
from ._library import define
from ._moe_formula import Gate, Layer, compute_with_pytorch
from ._moe_packed import Packing, as_stored, expanded, packing_of, stand_in, unpacked, with_stand_ins
from ._moe_training import can_train, train
from ._packed import HALF_TYPES, PackedWeight
from ._packed_product import recomputed
from ._product import BLOCK

ACTIVATIONS = {
    "swiglu": _native.MOE_SWIGLU,
    "geglu": _native.MOE_GEGLU,
    "geglu_tanh": _native.MOE_GEGLU_TANH,
    "relu2": _native.MOE_RELU2,
}
_GATE_FIELDS = len(Gate._fields)


def _check_gate(gate: Gate, ranks: int) -> None:
    if gate.activation not in ACTIVATIONS:
        raise ValueError(f"activation is {gate.activation!r}; expected one of {', '.join(ACTIVATIONS)}")
    if gate.activation == "relu2" and (gate.interleaved or gate.limit is not None or gate.up_offset != 0):
        raise ValueError("interleaved, limit and up_offset need an activation with a gate")
    if gate.limit is not None and not gate.limit > 0:
        raise ValueError(f"limit is {gate.limit}; expected a positive number, or None")
    if not 0 < gate.gate_scale < math.inf or (gate.gate_scale != 1 and gate.activation != "swiglu"):
        raise ValueError(
            f"gate_scale is {gate.gate_scale}; expected a positive number for swiglu, and else 1"
        )
    if not -math.inf < gate.up_offset < math.inf:
        raise ValueError(f"up_offset is {gate.up_offset}; expected a finite number")
    if ranks < 1:
        raise ValueError(f"ranks is {ranks}; expected at least 1")


def _check_shapes(layer: Layer, gate: Gate) -> None:
    x, down, ids = layer.x, layer.down, layer.expert_ids
    if (x.dim(), down.dim(), ids.dim()) != (2, 3, 2) or down.shape[0] == 0:
        raise ValueError(
            f"x is {tuple(x.shape)}, down is {tuple(down.shape)} and expert_ids is {tuple(ids.shape)}; "
            "expected [tokens, hidden], [experts, hidden, intermediate] and [tokens, top]"
        )
    (tokens, hidden), experts, inner = x.shape, down.shape[0], down.shape[2]
    ups = inner if gate.activation == "relu2" else 2 * inner
    hidden_blocks = (hidden + BLOCK - 1) // BLOCK
    expected = (
        *((tokens, hidden), (experts, ups, hidden), (experts, hidden, inner)),
        *((tokens, ids.shape[1]), (tokens, ids.shape[1]), (experts, ups), (experts, hidden)),
        (experts, (ups + BLOCK - 1) // BLOCK, hidden_blocks),
        (experts, hidden_blocks, (inner + BLOCK - 1) // BLOCK),
    )
    for name, tensor, shape in zip(Layer._fields, layer, expected, strict=True):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(
                f"{name} is {tuple(tensor.shape)}; expected {shape}, since x is {tuple(x.shape)} and down "
                f"has {experts} experts with {inner} inputs"
            )
        if tensor is not None and not on_one_device(x, tensor):
            raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}")


def _check_types(layer: Layer) -> None:
    if layer.expert_ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"expert_ids is {layer.expert_ids.dtype}; expected torch.int32 or torch.int64")
    for name, tensor in (("x", layer.x), ("expert_weights", layer.expert_weights)):
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            raise ValueError(f"{name} is {tensor.dtype}; expected a floating-point type of at least 16 bits")
    scaled = layer.gate_up_scales is not None
    if scaled != (layer.down_scales is not None):
        raise ValueError("FP8 experts need both gate_up_scales and down_scales")
    for name in ("gate_up", "down"):
        for part, dtype in (
            ("", FP8 if scaled else layer.x.dtype),
            ("_bias", layer.x.dtype),
            ("_scales", torch.float32),
        ):
            tensor = getattr(layer, name + part)
            if tensor is not None and tensor.dtype != dtype:
                way_out = ", or else scales" if tensor.dtype == FP8 and not part else ""
                raise ValueError(f"{name}{part} is {tensor.dtype}; expected {dtype}{way_out}")


def _check(layer: Layer, gate: Gate, ranks: int) -> None:
    _check_gate(gate, ranks)
    _check_shapes(layer, gate)
    _check_types(layer)


def _strides(tensor: Tensor) -> list[int] | None:
    """All but the last, as the C API takes them. None if it cannot say them."""
    strides = [
        stride if size > 1 else None for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return None if strides[-1] not in (1, None) or 0 in strides else [each or 0 for each in strides[:-1]]


def _why_not_types(layer: Layer) -> str | None:
    return None if layer.x.dtype in HALF_TYPES and layer.expert_weights.dtype in DTYPES else "dtype"


def read_moe(options: tuple[Any, ...], tensors: Any) -> Call | str | None:
    """`options` are a Gate's, the ranks, and any Packing's."""
    gate, ranks, packing = (
        Gate(*options[:_GATE_FIELDS]),
        options[_GATE_FIELDS],
        Packing(*options[_GATE_FIELDS + 1 :]),
    )
    layer = with_stand_ins(Layer(*tensors), packing)
    _check(layer, gate, ranks)
    if reason := _why_not_types(layer):
        return reason
    x, gate_up, down, ids, weights = layer[:5]
    transposed = gate_up.stride(2) != 1 and gate_up.stride(1) == 1
    of_x, of_up, of_down = (
        _strides(each.mT if transposed and each is not x else each) for each in (x, gate_up, down)
    )
    if of_x is None or of_up is None or of_down is None:
        return None
    if not all(each is None or each.is_contiguous() for each in layer[3:]):
        return None
    fields = {
        **{"type": DTYPES[x.dtype], "tokens": x.shape[0], "hidden": x.shape[1], "x_stride": of_x[0]},
        **{"experts": down.shape[0], "intermediate": down.shape[2], "top": ids.shape[1], "ranks": ranks},
        **{"gate_up.expert_stride": of_up[0], "gate_up.row_stride": of_up[1]},
        **{"down.expert_stride": of_down[0], "down.row_stride": of_down[1], "transposed": int(transposed)},
        **{"wide_ids": int(ids.dtype == torch.int64), "weight_type": DTYPES[weights.dtype]},
        "format": _native.EXPERTS_PLAIN if layer.down_scales is None else _native.EXPERTS_FP8,
        **{"activation": ACTIVATIONS[gate.activation], "interleaved": int(gate.interleaved)},
        **{"limit": gate.limit or 0, "gate_scale": gate.gate_scale, "up_offset": gate.up_offset},
    }
    if packing.layout:
        fields = {name: each for name, each in fields.items() if "." not in name} | {"packed": packing.layout}
    places = {name: place for place, name in enumerate(Layer._fields) if layer[place] is not None}
    return Call(
        "moe", fields, places | {"y": len(layer)}, (Output(tuple(x.shape), (x.shape[1], 1), x.dtype),)
    )


def _run(*arguments: Any) -> Tensor:
    tensors = arguments[: len(Layer._fields)]
    options: Any = *arguments[len(tensors) : -1], tuple(arguments[-1])
    result = launch(read_moe, options, tensors, eager=False)
    if isinstance(result, Tensor):
        return result
    _gpus.fallbacks[result or "tensor"] += 1
    with torch.autocast(tensors[0].device.type, enabled=False):
        return compute_with_pytorch(
            expanded(Layer(*tensors), Packing(*options[_GATE_FIELDS + 1 :])), Gate(*options[:_GATE_FIELDS])
        )


_operator = define(
    "moe(Tensor x, Tensor gate_up, Tensor down, Tensor expert_ids, Tensor expert_weights, "
    "Tensor? gate_up_bias, Tensor? down_bias, Tensor? gate_up_scales, Tensor? down_scales, "
    "str activation, bool interleaved, float? limit, float gate_scale, float up_offset, int ranks, "
    "int layout, SymInt[] shapes) -> Tensor",
    _run,
    lambda x, *_: x.new_empty(x.shape),
)


def _cast(layer: Layer) -> Layer:
    """As autocast would for the products."""
    names = ("x", "gate_up_bias", "down_bias", *(("gate_up", "down") if layer.down.dtype != FP8 else ()))
    tensors = {name: getattr(layer, name) for name in names if getattr(layer, name) is not None}
    return layer._replace(
        **{name: autocast(each) for name, each in tensors.items() if dtype_of(each) != each.dtype}
    )


def moe(
    x: Tensor,
    gate_up: Tensor | PackedWeight,
    down: Tensor | PackedWeight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: Literal["swiglu", "geglu", "geglu_tanh", "relu2"] = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    interleaved: bool = False,
    limit: float | None = None,
    gate_scale: float = 1.0,
    up_offset: float = 0.0,
    ranks: int = 1,
) -> Tensor:
    """Sends each token of `x` [T, H] through its experts, and adds their results, times `expert_weights`.

    `gate_up` is [E, 2I, H], with the gates first unless `interleaved`; for "relu2", which has no gate, it is
    [E, I, H]. `down` is [E, H, I]. `expert_ids` and `expert_weights` are [T, top], and an id that is no
    expert's, such as -1, adds nothing. FP8 weights have float32 scales, one for each 128 x 128. Both weights
    may also come from pack_weight.

    gpt-oss's gate has limit=7, gate_scale=1.702 and up_offset=1. `ranks` is a hint for speed: only one id in
    so many is of an expert here.
    """
    weights: Any = as_stored(gate_up), as_stored(down)
    gate_up, down = weights
    packing: Packing | None = Packing()
    if isinstance(gate_up, PackedWeight) or isinstance(down, PackedWeight):
        packing = packing_of(gate_up, down, dtype_of(x))
        weights = [each.data if packing else stand_in(each, dtype_of(x)) for each in weights]
    tensors: Any = (
        x,
        *weights,
        expert_ids,
        expert_weights,
        gate_up_bias,
        down_bias,
        gate_up_scales,
        down_scales,
    )
    options: Any = activation, interleaved, limit, gate_scale, up_offset, ranks, *(packing or Packing())
    result = launch(read_moe, options, tensors) if packing else None
    if type(result) is Tensor:
        return result
    layer, gate = _cast(Layer(*tensors)), Gate(*options[:_GATE_FIELDS])
    _check(with_stand_ins(layer, packing or Packing()), gate, ranks)
    reason = why_not_hopper(*layer) or _why_not_types(layer)
    is_packed = packing is None or packing.layout != _native.PACKED_NONE
    if reason is None and needs_gradient(*layer):
        if not is_packed and can_train(layer.down, expert_ids):
            return train(layer, gate)
        reason = "tensor"
    if packing and reason is None:
        return _operator(*layer, *options)
    count_fallback(reason if packing and reason else "dtype")

    def formula(*operands: Any) -> Tensor:
        own = Layer(*operands)
        if is_packed:
            own = _cast(
                own._replace(gate_up=unpacked(gate_up, own.x.dtype), down=unpacked(down, own.x.dtype))
            )
        return compute_with_pytorch(own, gate)

    return recomputed(formula, *layer) if is_packed or down_scales is not None else formula(*layer)
