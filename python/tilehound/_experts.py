"""tilehound as an experts implementation of transformers."""

from typing import Any

import torch
from torch import Tensor, nn

from . import _gpus
from ._dispatch import count_fallback, dtype_of, needs_gradient
from ._fp8 import as_operand, has_block_scales
from ._functions import grouped_matmul
from ._hopper import why_not_hopper
from ._moe import moe
from ._moe_gate import note_gate, noted_gate
from ._moe_routers import take_router
from ._moe_training import can_train

NAME = "tilehound"
_DEFAULTS = ("auto", "grouped_mm")  # Those that it stands in for.
_HALF_TYPES = (torch.float16, torch.bfloat16)


def is_experts(module: nn.Module) -> bool:
    """Whether it has what `use_experts_implementation` gives."""
    return all(hasattr(module, name) for name in ("config", "has_gate", "is_transposed", "_apply_gate"))


def _projections(experts: Any) -> list[tuple[Tensor, Any, Any]]:
    """The weight, the bias and the scales of each."""
    return [
        (
            getattr(experts, name),
            getattr(experts, f"{name}_bias") if experts.has_bias else None,
            getattr(experts, f"{name}_scale_inv", None),
        )
        for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")
    ]


def _has_kernels(experts: Any) -> bool:
    return not getattr(experts, "has_post_expert_norm", False) and all(
        weight.dtype in _HALF_TYPES if scales is None else has_block_scales(experts, weight, scales)
        for weight, _, scales in _projections(experts)
    )


def _by_default(experts: Any, *inputs: Tensor) -> Any:
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    functions = ALL_EXPERTS_FUNCTIONS if _projections(experts)[0][2] is None else ALL_FP8_EXPERTS_FUNCTIONS
    return functions["auto" if "auto" in functions else "grouped_mm"](experts, *inputs)


def _by_grouped_products(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """With the module's own activation between them."""
    up, down = _projections(experts)
    count, (tokens, top) = up[0].shape[0], ids.shape
    counted = (ids >= 0) & (ids < count)
    chosen, order = torch.where(counted, ids, count).flatten().sort()
    each = torch.arange(count, device=x.device, dtype=chosen.dtype)
    ends = torch.searchsorted(chosen, each, right=True, out_int32=True)

    def project(rows: Tensor, weight: Tensor, bias: Any, scales: Any) -> Tensor:
        if scales is None:
            return grouped_matmul(rows, weight if experts.is_transposed else weight.mT, ends, bias=bias)
        rows, row_scales = as_operand(rows)
        return grouped_matmul(rows, weight.mT, ends, scale_a=row_scales, scale_b=scales.mT, out_dtype=x.dtype)

    inner = project(x[order // top], *up)
    rows = project(experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner), *down)
    rows = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top, rows.shape[1])
    # The rows of another GPU's experts are unset.
    return torch.where(counted[..., None], rows * weights[..., None], 0).sum(1).to(x.dtype)


def _ranks(experts: Any, count: int) -> int:
    """Of expert parallelism."""
    for name in ("num_local_experts", "num_experts", "n_routed_experts"):
        if isinstance(total := getattr(experts.config, name, None), int):
            return max(total // count, 1)
    return 1


def as_one_layer(
    experts: Any, inputs: tuple[Tensor, Tensor, Tensor], up: tuple[Any, ...], down: tuple[Any, ...]
) -> Tensor | None:
    """`up` and `down` are each a weight [experts, N, K], its bias and its scales.

    None if `moe` lacks the activation that note_gate found, or would not keep the constraints.
    """
    gate: Any = noted_gate(experts)
    if gate is None or _gpus.constraints().sms:
        return None
    x, ids, weights = inputs
    options = {"gate_up_bias": up[1], "down_bias": down[1], "gate_up_scales": up[2], "down_scales": down[2]}
    options |= dict(zip(gate._fields, gate, strict=True))
    return moe(x, up[0], down[0], ids, weights, ranks=_ranks(experts, up[0].shape[0]), **options)


def _can_train(experts: Any, ids: Tensor, down: Tensor) -> bool:
    """Else the stock code is faster than what `moe` falls back on."""
    is_one_layer = noted_gate(experts) is not None and not _gpus.constraints().sms
    return is_one_layer and can_train(down.mT if experts.is_transposed else down, ids)


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    x, (up, down) = hidden_states, _projections(experts)
    reason = why_not_hopper(x, *up, *down)
    types = _HALF_TYPES if up[2] is not None else (up[0].dtype,)
    if not _has_kernels(experts) or x.dtype not in types or dtype_of(x) != x.dtype:
        reason = "dtype"
    elif needs_gradient(x, top_k_weights, *up, *down) and not _can_train(experts, top_k_index, down[0]):
        reason = "tensor"
    if reason is not None:
        count_fallback(reason)
        return _by_default(experts, x, top_k_index, top_k_weights)

    inputs = x, top_k_index, top_k_weights
    result = as_one_layer(
        experts, inputs, *((each[0].mT, *each[1:]) if experts.is_transposed else each for each in (up, down))
    )
    return _by_grouped_products(experts, *inputs) if result is None else result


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
            _has_kernels(other) for other in found if other.config is config
        ):
            config._experts_implementation_internal = NAME
        note_gate(experts, _projections(experts)[0][0].shape[2 if experts.is_transposed else 1])


def is_taken_experts(module: Any) -> bool:
    return is_experts(module) and module.config._experts_implementation == NAME
