"""The experts of a transformers model, with packed weights."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from .._dispatch import dtype_of, needs_gradient
from .._experts import (
    Projection,
    activate,
    bias_of,
    by_grouped_products,
    by_kernels,
    note_experts,
    stack_names,
)
from .._hopper import why_not_hopper
from .._moe_packed import as_stored, is_one_layer
from .._packed import PackedWeight
from .holder import Holder
from .layer import change_class, pack_layer
from .record import Plan, pack
from .scheme import Scheme, UnpackableError

# The names that checkpoints give an expert's gate, up projection and down projection.
_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class PackedExperts(Holder):
    """Each projection is one weight [experts, N, K]."""

    packed_up: PackedWeight
    packed_down: PackedWeight
    stock: Any  # The module that it was, without weights, for its activation and biases.

    def projections(self) -> list[Projection]:
        pairs = zip((self.packed_up, self.packed_down), stack_names(self.stock), strict=True)
        return [Projection(as_stored(packed), bias_of(self.stock, name)) for packed, name in pairs]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, (up, down) = hidden_states, self.projections()
        has_kernel = (
            dtype_of(x) == x.dtype
            and is_one_layer(up.weight, down.weight, x.dtype)
            and why_not_hopper(x, self.packed_down.data) is None
            and not needs_gradient(x, top_k_weights, up.bias, down.bias)
        )
        compute = by_kernels if has_kernel else by_grouped_products
        return compute(self.stock, x, top_k_index, top_k_weights, up, down)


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
                rows = down(activate(self.stock, torch.cat([up(rows) for up in ups], -1)))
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
    note_experts(experts.stock, held[0][0].shape[1])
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
