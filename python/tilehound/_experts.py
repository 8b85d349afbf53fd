"""tilehound as an experts implementation of transformers."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import _gpus
from ._dispatch import count_fallback, dtype_of, needs_gradient
from ._fp8 import as_operand, has_block_scales
from ._functions import grouped_matmul
from ._hopper import why_not_hopper
from ._moe import moe
from ._moe_formula import sort_pairs
from ._moe_gate import note_gate, noted_gate
from ._moe_routers import take_router
from ._moe_training import can_train
from ._packed import HALF_TYPES, PackedWeight, multiplies
from ._packed_product import recomputed

NAME = "tilehound"
_DEFAULTS = ("auto", "grouped_mm")  # Those that it stands in for.
# Multiply-adds of the second product. With fewer, training waits for the host, where stock makes fewer calls.
_LEAST_EAGER_WORK = 5e10


class Projection(NamedTuple):
    weight: Any  # [experts, N, K], dense or packed.
    bias: Tensor | None = None
    scales: Tensor | None = None  # Of dense FP8.


def is_experts(module: nn.Module) -> bool:
    """Whether it has what `use_experts_implementation` gives."""
    return all(hasattr(module, name) for name in ("config", "has_gate", "is_transposed", "_apply_gate"))


def stack_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def activate(experts: Any, product: Tensor) -> Any:
    return experts._apply_gate(product) if experts.has_gate else experts.act_fn(product)


def bias_of(experts: Any, name: str) -> Tensor | None:
    return getattr(experts, f"{name}_bias") if experts.has_bias else None


def projections(experts: Any) -> list[Projection]:
    found = []
    for name in stack_names(experts):
        weight = getattr(experts, name)
        scales = getattr(experts, f"{name}_scale_inv", None) if weight.dtype.itemsize == 1 else None
        found.append(
            Projection(weight.mT if experts.is_transposed else weight, bias_of(experts, name), scales)
        )
    return found


def _has_kernels(experts: Any, both: list[Projection]) -> bool:
    return not experts.__dict__.get("has_post_expert_norm") and all(
        weight.dtype in HALF_TYPES if scales is None else has_block_scales(experts, weight, scales)
        for weight, _, scales in both
    )


def _have_its_type(x: Tensor, both: list[Projection]) -> bool:
    """The stock code also takes a mixture, such as biases that are trained in float32."""
    types = [weight.dtype for weight, _, scales in both if scales is None]
    types += [bias.dtype for _, bias, _ in both if bias is not None]
    return x.dtype in HALF_TYPES and all(each == x.dtype for each in (dtype_of(x), *types))


def _by_default(experts: Any, *inputs: Tensor) -> Any:
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    is_fp8 = hasattr(experts, "down_proj_scale_inv")
    functions = ALL_FP8_EXPERTS_FUNCTIONS if is_fp8 else ALL_EXPERTS_FUNCTIONS
    return functions["auto" if "auto" in functions else "grouped_mm"](experts, *inputs)


def _by_unpacked(packed: PackedWeight, ends: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
    return grouped_matmul(rows, packed.unpack(dtype_of(rows)).mT, ends, bias=bias)


def _project(rows: Tensor, projection: Projection, ends: Tensor) -> Tensor:
    (weight, bias, scales), dtype = projection, dtype_of(rows)
    if scales is not None:
        rows, row_scales = as_operand(rows)
        return grouped_matmul(rows, weight.mT, ends, scale_a=row_scales, scale_b=scales.mT, out_dtype=dtype)
    if not isinstance(weight, PackedWeight):
        return grouped_matmul(rows, weight.mT, ends, bias=bias)
    if multiplies(weight, dtype) and not needs_gradient(rows, bias):
        return grouped_matmul(rows, weight, ends, bias=bias)
    count_fallback("tensor" if multiplies(weight, dtype) else "dtype")
    return recomputed(partial(_by_unpacked, weight, ends), rows, bias)


def by_grouped_products(
    experts: Any, x: Tensor, ids: Tensor, weights: Tensor, up: Projection, down: Projection
) -> Tensor:
    """With the module's own activation between them."""
    count = up.weight.shape[0]
    pairs = sort_pairs(ids, count)
    ends = torch.searchsorted(pairs.experts, torch.arange(count, device=x.device), right=True, out_int32=True)
    inner = activate(experts, _project(pairs.gather(x), up, ends))
    return pairs.combine(_project(inner, down, ends), weights).to(x.dtype)


def _setting(config: Any, *names: str) -> int:
    """The first that the config has, or 0. Of one for each layer, as Hunyuan's may be, the largest."""
    found = next(filter(None, (getattr(config, name, None) for name in names)), 0)
    return int(max(found) if isinstance(found, list | tuple) else found)


def experts_per_token(config: Any) -> int:
    """0 if the config does not say."""
    return _setting(config, "num_experts_per_tok", "top_k_experts", "moe_topk")


def note_experts(experts: Any, width: int) -> None:
    """What would be slow to find out at each call. `width` is that of the first product."""
    note_gate(experts, width)
    experts._tilehound_total = _setting(
        experts.config, "num_local_experts", "num_experts", "n_routed_experts"
    )


def ranks_of(experts: Any, count: int) -> int:
    """Of expert parallelism, if so many experts are here."""
    return max(int(experts._tilehound_total) // count, 1)


def by_kernels(
    experts: Any, x: Tensor, ids: Tensor, weights: Tensor, up: Projection, down: Projection
) -> Tensor:
    """As one layer, unless `moe` lacks the activation, or would not keep the constraints."""
    gate: Any = noted_gate(experts)
    if gate is None or _gpus.constraints().sms:
        return by_grouped_products(experts, x, ids, weights, up, down)
    return moe(
        *(x, up.weight, down.weight, ids, weights),
        activation=gate.activation,
        gate_up_bias=up.bias,
        down_bias=down.bias,
        gate_up_scales=up.scales,
        down_scales=down.scales,
        interleaved=gate.interleaved,
        limit=gate.limit,
        gate_scale=gate.gate_scale,
        up_offset=gate.up_offset,
        ranks=ranks_of(experts, up.weight.shape[0]),
    )


def _can_train(experts: Any, ids: Tensor, down: Tensor) -> bool:
    """Else the stock code is faster."""
    is_one_layer = noted_gate(experts) is not None and not _gpus.constraints().sms
    hides_host = torch.compiler.is_compiling() or ids.numel() * down.shape[1:].numel() >= _LEAST_EAGER_WORK
    return is_one_layer and hides_host and can_train(down, ids)


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    x, both = hidden_states, projections(experts)
    up, down = both
    reason = why_not_hopper(x, *up, *down)
    if not _has_kernels(experts, both) or not _have_its_type(x, both):
        reason = "dtype"
    elif needs_gradient(x, top_k_weights, *up, *down) and not _can_train(experts, top_k_index, down.weight):
        reason = "tensor"
    if reason is None:
        return by_kernels(experts, x, top_k_index, top_k_weights, up, down)
    count_fallback(reason)
    return _by_default(experts, x, top_k_index, top_k_weights)


def _is_worth_taking(experts: Any) -> bool:
    """On another GPU it would lose: generate() may decode on "batched_mm" only if it finds the default."""
    both = projections(experts)
    return _has_kernels(experts, both) and why_not_hopper(both[0].weight) != "no_kernel"


def take_experts(model: nn.Module) -> None:
    """Those that run on the default of transformers. Those that share a config go together."""
    for module in model.modules():
        take_router(module)
    found: list[Any] = [module for module in model.modules() if is_experts(module)]
    if not found:
        return
    from transformers.integrations import finegrained_fp8
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(NAME, _forward)
    finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _forward)
    for experts in found:
        config = experts.config
        if config._experts_implementation in _DEFAULTS and all(
            _is_worth_taking(other) for other in found if other.config is config
        ):
            config._experts_implementation_internal = NAME
        note_experts(experts, projections(experts)[0].weight.shape[1])


def is_taken_experts(module: Any) -> bool:
    is_taken = is_experts(module) and module.config._experts_implementation == NAME
    return is_taken and _has_kernels(module, projections(module))
