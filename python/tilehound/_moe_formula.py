"""A mixture of experts in PyTorch's own operators, for what no kernel takes and for gradients."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ._epilogues import FUNCTIONS, GATED_PAIRS
from ._launch import PLAIN_TYPES, is_watched
from ._product import BLOCK


class Layer(NamedTuple):
    """By the names of the C API's operands."""

    x: Tensor
    gate_up: Tensor
    down: Tensor
    expert_ids: Tensor
    expert_weights: Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    gate_up_scales: Tensor | None = None
    down_scales: Tensor | None = None


class Gate(NamedTuple):
    activation: str = "swiglu"
    interleaved: bool = False
    limit: float | None = None
    gate_scale: float = 1.0
    up_offset: float = 0.0


class Pairs(NamedTuple):
    """Each is a token and one of its experts. They are sorted by expert, and those of no expert come last."""

    counted: Tensor  # [tokens, top]: whether the id is an expert's.
    experts: Tensor  # Of each sorted pair.
    order: Tensor

    def gather(self, x: Tensor) -> Tensor:
        return functional.embedding(self.order // self.counted.shape[1], x)

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum. The row and the weight of a pair that is not counted may hold NaN."""
        results = rows[self.order.argsort()].view(*self.counted.shape, rows.shape[1])
        weights = torch.where(self.counted, weights, 0).to(torch.promote_types(rows.dtype, torch.float32))
        return (torch.where(self.counted[..., None], results, 0) * weights[..., None]).sum(1).to(rows.dtype)


def sort_pairs(ids: Tensor, experts: int) -> Pairs:
    counted = (ids >= 0) & (ids < experts)
    chosen, order = torch.where(counted, ids, experts).long().flatten().sort(stable=True)
    return Pairs(counted, chosen, order)


def apply_gate(product: Tensor, options: Gate) -> Tensor:
    if options.activation == "relu2":
        return product.relu().square()
    gate, up = product.unflatten(-1, (-1, 2)).unbind(-1) if options.interleaved else product.chunk(2, -1)
    if options.limit is not None:
        gate, up = gate.clamp(max=options.limit), up.clamp(-options.limit, options.limit)
    if options.up_offset:
        up = up + options.up_offset
    if options.gate_scale != 1:
        return gate * torch.sigmoid(gate * options.gate_scale) * up
    return FUNCTIONS[GATED_PAIRS[options.activation]](gate) * up


def _widened(weight: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    if scales is None:
        return weight
    n, k = weight.shape[-2:]
    of_rows = scales.repeat_interleave(BLOCK, -2)[..., :n, :, None]
    wide = functional.pad(weight.float(), (0, -k % BLOCK)) if k % BLOCK else weight.float()
    return (torch.unflatten(wide, -1, (-1, BLOCK)) * of_rows).flatten(-2)[..., :k].to(dtype)


def _project(rows: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None) -> Tensor:
    weight = _widened(weight, scales, rows.dtype)
    product = rows @ weight.mT
    return product if bias is None else product + bias.unsqueeze(-2)


def _through(rows: Tensor, experts: Layer, gate: Gate) -> Tensor:
    """`experts` has the weights of one, or of one for each matrix of `rows`."""
    inner = apply_gate(_project(rows, experts.gate_up, experts.gate_up_bias, experts.gate_up_scales), gate)
    return _project(inner, experts.down, experts.down_bias, experts.down_scales)


_OF_EXPERTS = ("gate_up", "down", "gate_up_bias", "down_bias", "gate_up_scales", "down_scales")


def _of_experts(layer: Layer) -> dict[str, Tensor]:
    return {name: getattr(layer, name) for name in _OF_EXPERTS if getattr(layer, name) is not None}


def _by_experts(layer: Layer, gate: Gate, rows: Tensor, counts: Tensor) -> Tensor:
    """It waits for the GPU."""
    # One index for each expert would give each a gradient as large as all of them.
    apart = {name: tensor.unbind() for name, tensor in _of_experts(layer).items()}
    *groups, skipped = rows.split(counts.tolist())
    results = [
        _through(group, layer._replace(**{name: each[expert] for name, each in apart.items()}), gate)
        for expert, group in enumerate(groups)
        if len(group) or expert == 0
    ]
    return torch.cat([*results, torch.zeros_like(skipped, dtype=results[0].dtype)])


def _by_blocks(layer: Layer, gate: Gate, rows: Tensor, counts: Tensor, chosen: Tensor) -> Tensor:
    """In sizes that do not depend on the routing. Each block of an expert's rows gets a copy of its
    weights."""
    pairs, experts = rows.shape[0], layer.gate_up.shape[0]
    layer = layer._replace(
        gate_up=_widened(layer.gate_up, layer.gate_up_scales, rows.dtype),
        down=_widened(layer.down, layer.down_scales, rows.dtype),
        gate_up_scales=None,
        down_scales=None,
    )
    height = pairs // experts + 1
    blocks = min(pairs, 2 * experts) + 1
    padded = (counts + height - 1) // height * height
    padding = (padded - counts).cumsum(0) - (padded - counts)
    places = torch.arange(pairs, device=rows.device) + padding[chosen]
    starts = torch.arange(blocks, device=rows.device) * height
    owners = (starts[:, None] >= padded.cumsum(0)[: experts - 1]).sum(1)
    copies = layer._replace(**{name: tensor[owners] for name, tensor in _of_experts(layer).items()})
    rows = torch.where((chosen < experts)[:, None], rows, 0)
    spread = rows.new_zeros(blocks * height, rows.shape[1]).index_copy(0, places, rows)
    return _through(spread.unflatten(0, (blocks, height)), copies, gate).flatten(0, 1)[places]


def _may_wait(ids: Tensor) -> bool:
    if is_watched() or type(ids) not in PLAIN_TYPES or ids.is_meta:
        return False
    return not (ids.is_cuda and torch.cuda.is_current_stream_capturing())


def compute_with_pytorch(layer: Layer, gate: Gate) -> Tensor:
    """FP8 weights are widened to the type of x."""
    ids, experts = layer.expert_ids, layer.gate_up.shape[0]
    pairs = sort_pairs(ids, experts)
    counts = pairs.experts.new_zeros(experts + 1).index_add(0, pairs.experts, torch.ones_like(pairs.experts))
    if _may_wait(ids):
        rows = _by_experts(layer, gate, pairs.gather(layer.x), counts)
    else:
        rows = _by_blocks(layer, gate, pairs.gather(layer.x), counts, pairs.experts)
    return pairs.combine(rows, layer.expert_weights)
