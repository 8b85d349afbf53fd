"""tilehound as an experts implementation of transformers: two grouped products over the sorted tokens."""

from typing import Any

import torch
from torch import Tensor, nn

from ._dispatch import count_fallback, dtype_of, needs_gradient
from ._fp8 import as_operand, has_block_scales
from ._functions import grouped_matmul
from ._hopper import why_not_hopper
from ._mlp_form import gated_pair_of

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


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    x, (up, down) = hidden_states, _projections(experts)
    reason = why_not_hopper(x, *up, *down)
    types = _HALF_TYPES if up[2] is not None else (up[0].dtype,)
    if not _has_kernels(experts) or x.dtype not in types or dtype_of(x) != x.dtype:
        reason = "dtype"
    elif needs_gradient(x, top_k_weights, *up, *down):
        reason = "tensor"
    if reason is not None:
        count_fallback(reason)
        return _by_default(experts, x, top_k_index, top_k_weights)

    count, (tokens, top) = up[0].shape[0], top_k_index.shape
    chosen, order = top_k_index.flatten().sort()
    each = torch.arange(count, device=x.device, dtype=chosen.dtype)
    ends = torch.searchsorted(chosen, each, right=True, out_int32=True)

    def project(rows: Tensor, weight: Tensor, bias: Any, scales: Any, activation: Any = None) -> Tensor:
        if scales is None:
            b = weight if experts.is_transposed else weight.mT
            return grouped_matmul(rows, b, ends, bias=bias, activation=activation)
        rows, row_scales = as_operand(rows)
        return grouped_matmul(rows, weight.mT, ends, scale_a=row_scales, scale_b=scales.mT, out_dtype=x.dtype)

    noted = getattr(experts, "_tilehound_pair", None)
    pair = noted[1] if noted is not None and noted[0] is type(experts.act_fn) else None
    inner = project(x[order // top], *up, pair)
    if pair is None:
        inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    rows = project(inner, *down)
    rows = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top, rows.shape[1])
    # Expert parallelism gives another GPU's experts a number past the last, and their rows are unset.
    rows = torch.where((top_k_index < count)[..., None], rows, 0)
    return (rows * top_k_weights[..., None]).sum(1).to(x.dtype)


def take_experts(model: nn.Module) -> None:
    """Those that run on the default of transformers. Those that share a config go together."""
    found: list[Any] = [module for module in model.modules() if is_experts(module)]
    if not found:
        return
    from transformers.integrations import finegrained_fp8, moe

    moe.ALL_EXPERTS_FUNCTIONS.register(NAME, _forward)
    finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _forward)
    for experts in found:
        config = experts.config
        if config._experts_implementation in _DEFAULTS and all(
            _has_kernels(other) for other in found if other.config is config
        ):
            config._experts_implementation_internal = NAME
        is_plain = getattr(experts._apply_gate, "__func__", None) is moe._default_apply_gate
        if (
            is_plain
            and experts.has_gate
            and not experts.is_transposed
            and isinstance(experts.act_fn, nn.Module)
        ):
            experts._tilehound_pair = type(experts.act_fn), gated_pair_of(experts.act_fn)


def is_taken_experts(module: Any) -> bool:
    return is_experts(module) and module.config._experts_implementation == NAME
