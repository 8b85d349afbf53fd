"""What `tune` is given for the layers of a model that are no plain torch.nn.Linear."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ._epilogues import epilogue_text
from ._experts import Projection, experts_per_token, is_taken_experts, projections, ranks_of
from ._fp8 import FP8, quantises_itself
from ._library_layers import is_taken_layer
from ._moe_gate import noted_gate
from ._moe_packed import as_stored, is_one_layer, packing_of
from ._moe_routers import routing_of
from ._packed import PackedWeight, multiplies
from ._packed_layouts import PARTS
from ._packed_product import are_a_pair
from ._patch import gated_mlps
from ._quantized.experts import PackedExperts
from ._quantized.layer import PackedLinear

_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}


def _product(
    rows: int, projection: Projection, dtype: torch.dtype, activation: str | None = None
) -> Iterator[str]:
    """With an activation, the weight is one half of a gated pair."""
    weight, bias, scales = projection
    *groups, n, k = weight.form().shape if isinstance(weight, PackedWeight) else weight.shape
    if scales is not None:
        kind = f"dtype=e4m3,out={_TYPES[dtype]},scales={'dynamic' if quantises_itself(rows, k) else 'block'}"
    elif not isinstance(weight, PackedWeight):
        kind = f"dtype={_TYPES[dtype]},layout={'tn' if weight.stride(-1) == 1 else 'nn'}"
    elif multiplies(weight, dtype):
        kind, k = f"dtype={_TYPES[dtype]},weights={PARTS[weight.layout].name}", k + -k % 8
    else:
        return
    sizes = f"m={rows},n={2 * n if activation else n},k={k}" + "".join(f",groups={each}" for each in groups)
    yield f"gemm:{sizes},{kind},epilogue={epilogue_text(bias is not None, activation, False)}"


def _experts(tokens: int, experts: Any, both: list[Projection], dtype: torch.dtype) -> Iterator[str]:
    (up, down), gate = both, noted_gate(experts)
    if not (top := experts_per_token(experts.config)):
        return
    if gate is None or not (up.scales is not None or is_one_layer(up.weight, down.weight, dtype)):
        yield from (problem for each in both for problem in _product(tokens * top, each, dtype))
        return
    count, hidden, inner = down.weight.shape
    if packing := packing_of(up.weight, down.weight, dtype):
        kind = f"weights={PARTS[packing.layout].name}"
    else:
        kind = "format=fp8" if up.scales is not None else f"transposed={int(up.weight.stride(2) != 1)}"
    yield (
        f"moe:tokens={tokens},experts={count},top={top},hidden={hidden},intermediate={inner},"
        f"ranks={ranks_of(experts, count)},dtype={_TYPES[dtype]},{kind},"
        f"activation={gate.activation},interleaved={int(gate.interleaved)}"
    )


def _of_layer(tokens: int, layer: Any, dtype: torch.dtype) -> Iterator[str]:
    """`dtype` is that of the inputs of an FP8 layer."""
    if isinstance(layer, PackedLinear | PackedExperts) and layer.compute_dtype not in _TYPES:
        return
    if isinstance(layer, PackedLinear):
        yield from _product(tokens, Projection(as_stored(layer.packed), layer.bias), layer.compute_dtype)
    elif isinstance(layer, PackedExperts):
        yield from _experts(tokens, layer.stock, layer.projections(), layer.compute_dtype)
    elif is_taken_experts(layer):
        both = projections(layer)
        own = dtype if both[0].scales is not None else both[0].weight.dtype
        yield from _experts(tokens, layer, both, own) if own in _TYPES else ()
    elif is_taken_layer(layer) and layer.weight.dtype == FP8 and dtype in _TYPES:
        yield from _product(tokens, Projection(layer.weight, layer.bias, layer.weight_scale_inv), dtype)


def _routing(token_counts: list[int], router: Any, dtype: torch.dtype) -> Iterator[str]:
    if found := routing_of(router, dtype):
        choice, logits = found
        for tokens in token_counts:
            yield (
                f"route:tokens={tokens},experts={len(router.weight)},top={choice.top},groups={choice.groups},"
                f"top_groups={choice.top_groups},sigmoid={int(choice.scoring == 'sigmoid')},"
                f"dtype={_TYPES.get(logits, 'f32')}"
            )


def problems_of(model: nn.Module, token_counts: list[int], fuse: bool) -> list[str]:
    """Of its packed layers, and of the FP8 layers, experts and routers that `optimize` has taken."""
    problems: Counter[str] = Counter()
    paired = set()
    for module, parts in gated_mlps(model) if fuse else ():
        halves: Any = map(module.get_submodule, (parts.gate, parts.up))
        gate, up = halves
        is_packed = isinstance(gate, PackedLinear) and isinstance(up, PackedLinear)
        if (
            is_packed
            and gate.compute_dtype in _TYPES
            and are_a_pair(gate.packed, up.packed, (gate.bias, up.bias))
        ):
            paired |= {gate, up}
            half = Projection(gate.packed, gate.bias)
            for tokens in token_counts:
                problems.update(_product(tokens, half, gate.compute_dtype, parts.activation))
    dtype = next((each.dtype for each in model.parameters() if each.dtype in _TYPES), torch.bfloat16)
    for layer in model.modules():
        for tokens in token_counts if layer not in paired else ():
            problems.update(_of_layer(tokens, layer, dtype))
        if fuse:
            problems.update(_routing(token_counts, layer, dtype))
    return [f"{problem},calls={calls}" for problem, calls in problems.items()]
