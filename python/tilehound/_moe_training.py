"""A mixture of experts with gradients, on grouped products. It never waits for the GPU.

A pair is a token and one of its experts. Rows of pairs are sorted by expert, with those of no expert last.
Those last rows hold arbitrary values, and are dropped wherever rows turn into tokens again. That is always a
gather and a sum, never a scatter, so the bits repeat. Nothing as large as the pairs' rows of `x` is kept.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from . import _gpus
from ._launch import Call, remember, supported_call
from ._moe_formula import Gate, Layer, apply_gate
from ._product import read_product
from ._product_operators import bias_gradient, grouped_product, weight_gradient
from ._weight_gradient import read_weight_gradient


def _takes_sizes(dtype: torch.dtype, experts: int, hidden: int, inner: int) -> bool:
    if (key := (read_weight_gradient, dtype, experts, hidden, inner)) not in _gpus.plans:
        shapes = (1, inner), (1, hidden), (experts, hidden, inner)
        rows, grad, down = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
        ends = torch.empty(experts, dtype=torch.int32, device="meta")
        calls = (
            supported_call(read_product, (), (rows, down, None, None, None, None, ends)),
            supported_call(read_weight_gradient, (), (grad, rows, ends)),
        )
        remember(key, all(isinstance(each, Call) for each in calls))
    return bool(_gpus.plans.get(key))


torch.compiler.assume_constant_result(_takes_sizes)  # The compiler calls it once, while it traces.


def can_train(down: Tensor, ids: Tensor) -> bool:
    """Whether Hopper's kernels take all the products of a layer with this weight, which is not packed."""
    experts, hidden, inner = (int(guard_scalar(each)) for each in down.shape)
    return down.itemsize == 2 and ids.numel() > 0 and _takes_sizes(down.dtype, experts, hidden, inner)


class _Routing(NamedTuple):
    experts: Tensor  # Of each row. The last rows have the last expert.
    pairs: Tensor  # Of each row.
    rows: Tensor  # Of each pair, [tokens, top].
    counted: Tensor  # Whether a pair has an expert.
    ends: Tensor  # Of each expert's rows.

    def spread(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self.pairs // self.rows.shape[1])

    def multiply(self, rows: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        product = grouped_product(rows, w, self.ends, bias)
        if torch.compiler.is_compiling() or not torch.is_anomaly_enabled():
            return product
        # That mode would take the last rows' NaN for a fault.
        return product.masked_fill_(~self.counted.flatten()[self.pairs, None], 0)

    def collect(self, rows: Tensor) -> Tensor:
        """By token and pair."""
        found = rows.index_select(0, self.rows.flatten()).view(*self.rows.shape, rows.shape[1])
        return found.masked_fill_(~self.counted.unsqueeze(2), 0)

    def add_up(self, rows: Tensor, shares: Tensor | None = None) -> Tensor:
        """Each token's rows, times their shares."""
        if not torch.compiler.is_compiling():
            found = self.collect(rows)
            return (found if shares is None else found.mul_(shares.unsqueeze(2))).sum(1, dtype=rows.dtype)
        # Inductor's reduction over gathered rows takes five times as long as this sum of terms.
        total = rows.new_zeros((), dtype=torch.float32)
        for rank in range(self.rows.shape[1]):
            term = rows.index_select(0, self.rows[:, rank])
            term = term if shares is None else term.mul_(shares[:, rank, None])
            total = total + torch.where(self.counted[:, rank, None], term.float(), 0)
        return total.to(rows.dtype)


def _route(ids: Tensor, count: int) -> _Routing:
    counted = (ids >= 0) & (ids < count)
    experts, pairs = torch.where(counted, ids, count).int().flatten().sort(stable=True)
    rows = torch.empty_like(pairs).index_copy_(0, pairs, torch.arange(len(pairs), device=ids.device))
    each = torch.arange(count, dtype=torch.int32, device=ids.device)
    ends = torch.searchsorted(experts, each, right=True, out_int32=True)
    return _Routing(experts.clamp(max=count - 1), pairs, rows.view(ids.shape), counted, ends)


def _dots(a: Tensor, b: Tensor) -> Tensor:
    """Of each row, in fp32. A term could leave the range of f16."""
    return ((a.float() if a.dtype == torch.float16 else a) * b).sum(1, keepdim=True, dtype=torch.float32)


class _Up(torch.autograd.Function):
    """From tokens to the rows of the first product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, *tables: Tensor) -> Tensor:
        routing = _Routing(*tables)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, w, *tables)
        ctx.is_transposed = w.stride(1) == 1
        return routing.multiply(routing.spread(x), w, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, w, *tables = ctx.saved_tensors
        routing, grad_x, grad_w, grad_bias = _Routing(*tables), None, None, None
        if ctx.needs_input_grad[0]:
            grad_x = routing.add_up(routing.multiply(grad, w.mT))
        if ctx.needs_input_grad[1]:
            grad_w = weight_gradient(grad, routing.spread(x), routing.ends, ctx.is_transposed)
        if ctx.needs_input_grad[2]:
            grad_bias = bias_gradient(grad, routing.ends)
        return grad_x, grad_w, grad_bias, *[None] * len(tables)


class _Down(torch.autograd.Function):
    """From the rows of the activation to tokens. `shares` are the router's weights, in fp32."""

    @staticmethod
    def forward(
        ctx: Any, inner: Tensor, w: Tensor, bias: Tensor | None, shares: Tensor, *tables: Tensor
    ) -> Tensor:
        routing = _Routing(*tables)
        ctx.save_for_backward(inner, w, bias, shares, *tables)
        ctx.is_transposed = w.stride(1) == 1
        # Compiled, PyTorch 2.11 gives zero gradients if a last step, such as `to`, returns its own input.
        return routing.add_up(routing.multiply(inner, w, bias), shares)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The shares are applied on the inner side, where their own gradient needs no expert's result.

        They take the rows' type: rows in fp32 would make this the peak of a step's memory.
        """
        inner, w, bias, shares, *tables = ctx.saved_tensors
        routing, grad_inner, grad_w, grad_bias, grad_shares = _Routing(*tables), None, None, None, None
        grad, shares = routing.spread(grad), shares.flatten().index_select(0, routing.pairs).to(grad.dtype)
        needs_inner, needs_w, needs_bias, needs_shares = ctx.needs_input_grad[:4]
        if needs_w:
            grad_w = weight_gradient(grad, inner * shares.unsqueeze(1), routing.ends, ctx.is_transposed)
        if needs_bias:
            grad_bias = bias_gradient(grad, routing.ends, shares)
        if needs_shares:
            sums = 0 if bias is None else _dots(grad, bias.index_select(0, routing.experts))
        if needs_inner or needs_shares:
            grad = routing.multiply(grad, w.mT)
        if needs_shares:
            grad_shares = routing.collect(sums + _dots(grad, inner)).squeeze(2)
        if needs_inner:
            grad_inner = grad * shares.unsqueeze(1)
        return grad_inner, grad_w, grad_bias, grad_shares, *[None] * len(tables)


def train(layer: Layer, gate: Gate) -> Tensor:
    """For a layer that can_train."""
    routing = _route(layer.expert_ids, layer.down.shape[0])
    product = _Up.apply(layer.x, layer.gate_up, layer.gate_up_bias, *routing)  # type: ignore[no-untyped-call]
    inner = apply_gate(product, gate).to(product.dtype)  # Autocast squares in fp32.
    shares = torch.where(routing.counted, layer.expert_weights, 0).float()
    result: Tensor = _Down.apply(inner, layer.down, layer.down_bias, shares, *routing)  # type: ignore[no-untyped-call]
    return result
