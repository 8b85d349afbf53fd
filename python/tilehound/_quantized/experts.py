"""The experts of a transformers model, with packed weights."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from .._dispatch import count_fallback, dtype_of
from .._experts import as_one_layer
from .._functions import grouped_matmul
from .._moe_gate import note_gate
from .._moe_packed import has_packed_kernel
from .._packed import PackedWeight
from .dense_view import dense
from .holder import Holder
from .layer import change_class, multiplies, pack_layer
from .record import Plan, pack
from .scheme import Scheme, UnpackableError

# The names that checkpoints give an expert's gate, up projection and down projection.
_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def stack_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _activate(stock: Any, inner: Tensor) -> Any:
    return stock._apply_gate(inner) if stock.has_gate else stock.act_fn(inner)


class PackedExperts(Holder):
    """Each projection is one weight [experts, N, K]."""

    packed_up: PackedWeight
    packed_down: PackedWeight
    stock: Any  # The module that it was, without weights, for its activation and biases.

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        stock, count, (tokens, top) = self.stock, self.packed_up.shape[0], top_k_index.shape
        inputs, weights = (hidden_states, top_k_index, top_k_weights), (self.packed_up, self.packed_down)
        if has_packed_kernel(hidden_states, top_k_weights, *weights):
            biases = [
                getattr(stock, f"{name}_bias").detach() if stock.has_bias else None
                for name in stack_names(stock)
            ]
            if (
                result := as_one_layer(stock, inputs, *zip(weights, biases, (None, None), strict=True))
            ) is not None:
                return result

        is_here = (top_k_index >= 0) & (top_k_index < count)
        chosen, order = torch.where(is_here, top_k_index, count).flatten().sort()
        each = torch.arange(count, device=chosen.device, dtype=chosen.dtype)
        ends = torch.searchsorted(chosen, each, right=True, out_int32=True)

        def project(rows: Tensor, packed: PackedWeight, name: str) -> Tensor:
            bias, dtype = self._parameters[f"{name}_bias"] if stock.has_bias else None, dtype_of(rows)
            if multiplies(packed, dtype) and not (torch.is_grad_enabled() and rows.requires_grad):
                return grouped_matmul(rows, packed, ends, bias=None if bias is None else bias.detach())
            count_fallback("tensor" if multiplies(packed, dtype) else "dtype")
            return grouped_matmul(rows, dense(packed, dtype).mT, ends, bias=bias)

        up, down = stack_names(stock)
        inner = _activate(stock, project(hidden_states[order // top], self.packed_up, up))
        rows = project(inner, self.packed_down, down)
        rows = rows[torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))]
        weighted = rows.view(tokens, top, rows.shape[1]) * top_k_weights[..., None]
        return torch.where(is_here[..., None], weighted, 0).sum(1).to(hidden_states.dtype)


class SeparateExperts(nn.Module):
    """Those that cannot be one weight, such as GPTQ's with an activation order each. It waits for the GPU."""

    stock: Any
    names: tuple[str, ...]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for number in top_k_index.unique().tolist():
            if (expert := self._modules.get(str(number))) is not None:
                *ups, down = (getattr(expert, name) for name in self.names)
                tokens, places = torch.where(top_k_index == number)
                rows = hidden_states[tokens]
                rows = down(_activate(self.stock, torch.cat([up(rows) for up in ups], -1)))
                total.index_add_(0, tokens, rows.float() * top_k_weights[tokens, places, None].float())
        return total.to(hidden_states.dtype)


def _shapes(experts: Any) -> list[tuple[int, ...]]:
    stacks = [getattr(experts, name) for name in stack_names(experts)]
    return [tuple((each.mT if experts.is_transposed else each).shape) for each in stacks]


def _names(experts: Any) -> tuple[str, ...]:
    """Of each expert's layers."""
    count = _shapes(experts)[0][0]
    for names in _NAMES:
        names = names if experts.has_gate else names[1:]  # type: ignore[assignment]
        if all(
            set(getattr(experts._modules.get(str(at)), "_modules", ())) == set(names) for at in range(count)
        ):
            return names
    raise UnpackableError(
        f"the checkpoint does not have {count} experts with the layers {' or '.join(map(str, _NAMES))}"
    )


def _become(experts: Any, kind: type) -> None:
    for name in stack_names(experts):
        delattr(experts, name)
    stock = copy.copy(experts)  # The two share their dictionaries of parameters and children.
    for name in ("forward", "_old_forward", "_hf_hook"):
        vars(stock).pop(name, None)
    vars(experts)["stock"] = stock
    change_class(experts, kind)


def _hold(experts: Any, tensors: dict[str, Tensor], plans: list[Plan], dtype: torch.dtype) -> None:
    held = [pack(tensors, plan, dtype) for plan in plans]
    _become(experts, PackedExperts)
    note_gate(experts.stock, held[0][0].shape[1])
    experts.compute_dtype = dtype
    for name, (packed, record) in zip(("packed_up", "packed_down"), held, strict=True):
        experts.hold(name, packed, record)


def pack_experts(experts: Any, scheme: Scheme, dtype: torch.dtype) -> None:
    """The checkpoint's tensors are its buffers, or those of children such as `3.up_proj`. Its own weights
    are stand-ins, which give the shapes."""
    if getattr(experts, "has_post_expert_norm", False):
        raise UnpackableError("each of its experts ends in a norm")
    tensors, shapes = dict(experts.named_buffers()), _shapes(experts)
    if "0" not in experts._modules:
        prefixes: list[tuple[str, ...]] = [(f"{name}_",) for name in stack_names(experts)]
        _hold(experts, tensors, [Plan(scheme, *each) for each in zip(shapes, prefixes, strict=True)], dtype)
        for name in tensors:
            if name.startswith((*prefixes[0], *prefixes[1])):
                delattr(experts, name)
        return

    if experts.has_bias or not getattr(experts, "is_concatenated", True):
        raise UnpackableError("its experts are stored one by one, and have biases or interleaved gates")
    names, numbers = _names(experts), [str(number) for number in range(shapes[0][0])]
    prefixes = [
        tuple(f"{at}.{name}." for at in numbers for name in some) for some in (names[:-1], names[-1:])
    ]
    plans = [Plan(scheme, *each) for each in zip(shapes, prefixes, strict=True)]
    try:
        _hold(experts, tensors, plans, dtype)
    except UnpackableError:  # If a layer is malformed, the error comes again.
        for plan in plans:
            for prefix in plan.prefixes:
                layer = experts.get_submodule(prefix[:-1])
                pack_layer(layer, dict(layer._buffers), Plan(scheme, plan.layer(dtype).shape), dtype, None)
        _become(experts, SeparateExperts)
        experts.names = names
    else:
        for number in numbers:
            delattr(experts, number)
