"""Soft caps, sinks and key ranges. The tests share their sizes, so that they compile few kernels."""

import math
from functools import partial
from typing import Any

import pytest
import torch
from checks import counting, plain_attention
from test_attention import assert_right, normal, starts_of
from torch import Tensor

from tilehound import scaled_dot_product_attention, varlen_attention

RANGES = [(0, 300), (17, 300), (0, 129), (131, 140), (50, 50)]


def attend(
    q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, bottom_right: bool, window: int = 0, **extras: Any
) -> Tensor:
    return torch.ops.tilehound.attention(
        q, k, v, None, True, bottom_right, window, False, None, None, 0, 0, ranges, **extras
    )


def by_range(ranges: list[tuple[int, int]], *mask: Any, **extras: Any) -> Any:
    def formula(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        each = zip(q, k, v, ranges, strict=True)
        return torch.stack(
            [plain_attention(*qkv, True, *mask, key_range=keys, **extras) for *qkv, keys in each]
        )

    return formula


def padded(queries: int, device: str, dtype: torch.dtype = torch.bfloat16) -> tuple[Tensor, ...]:
    """With NaN outside RANGES, and K and V laid out differently."""
    q = normal(len(RANGES), 4, queries, 64, device=device, dtype=dtype)
    k = normal(len(RANGES), 2, 300, 64, device=device, dtype=dtype)
    v = normal(len(RANGES), 300, 2, 64, device=device, dtype=dtype).transpose(1, 2)
    for sequence, (first, end) in enumerate(RANGES):
        for cache in (k, v):
            cache[sequence, :, :first] = cache[sequence, :, end:] = math.nan
    return q, k, v, torch.tensor(RANGES, dtype=torch.int32, device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("queries", [1, 300])
def test_keys_outside_a_range_are_hidden(device: str, queries: int, dtype: torch.dtype) -> None:
    *inputs, ranges = padded(queries, device, dtype)
    for mask in [(True, 0), (False, 0), (True, 40)]:
        with counting(**{"fallback" if dtype == torch.float32 else "own": 1}):
            result = attend(*inputs, ranges, *mask)
        if dtype == torch.float32:
            torch.testing.assert_close(result, by_range(RANGES, *mask)(*inputs))
        else:
            assert_right(result, by_range(RANGES, *mask), *inputs, about=mask)


def test_a_range_is_clipped_to_the_tensor(device: str) -> None:
    q, (k, v) = normal(3, 4, 1, 64, device=device), normal(2, 3, 2, 300, 64, device=device)
    ranges = torch.tensor([(-(2**31), 2**31 - 1), (200, 100), (-5, 70)], dtype=torch.int32, device=device)
    assert_right(attend(q, k, v, ranges, True), by_range([(0, 300), (0, 0), (0, 70)], True), q, k, v)


def test_a_graph_replays_with_other_ranges(cuda: str) -> None:
    q, (k, v) = normal(1, 4, 1, 64, device=cuda), normal(2, 1, 2, 6000, 64, device=cuda)
    ranges, graph = torch.zeros(1, 2, dtype=torch.int32, device=cuda), torch.cuda.CUDAGraph()
    with counting(own=1), torch.cuda.graph(graph):
        result = attend(q, k, v, ranges, True)
    for keys in [(0, 6000), (3, 70), (2999, 5001)]:
        ranges.copy_(torch.tensor([keys]))
        graph.replay()
        assert_right(result, by_range([keys], True), q, k, v, about=keys)


@pytest.mark.parametrize("keys", [4096, 4095, 128])
def test_a_sink_counts_once_however_the_keys_are_split(device: str, keys: int) -> None:
    q, v = torch.zeros(1, 4, 64, device=device).bfloat16(), torch.ones(keys, 2, 64, device=device).bfloat16()
    starts = starts_of([1], device), starts_of([keys], device)
    for window in (128, keys):
        sinks = torch.full((4,), math.log(window), device=device)
        with counting(own=1):
            result = varlen_attention(q, v, v, *starts, 1, keys, causal=True, window=window, sinks=sinks)
        assert (result == 0.5).all()


@pytest.mark.parametrize("keys", [63, 64, 65, 129])
def test_the_cap_comes_before_the_mask(device: str, keys: int) -> None:
    q, v = torch.zeros(1, 4, 1, 64, device=device), torch.ones(1, 2, keys, 64, device=device)
    q, v = q.bfloat16(), v.bfloat16()
    with counting(own=1):
        assert (scaled_dot_product_attention(q, v, v, enable_gqa=True, softcap=2.0) == 1).all()


def test_caps_and_sinks_are_right_in_the_kernel_and_in_pytorch(device: str) -> None:
    q, (k, v) = normal(2, 4, 130, 64, device=device), normal(2, 2, 2, 130, 64, device=device)
    causal = torch.ones(130, 130, dtype=torch.bool, device=device).tril()
    bias = torch.zeros_like(causal, dtype=q.dtype).masked_fill(~causal, -math.inf)
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        sinks = torch.tensor([3, -math.inf, 0.5, 200], dtype=dtype, device=device)
        extras = {"scale": 0.5, "softcap": 3.0, "sinks": sinks}
        for mask, way in [
            ({"is_causal": True}, "own"),
            *(({"attn_mask": m}, "fallback") for m in (causal, bias)),
        ]:
            with counting(**{way: 1}):
                result = scaled_dot_product_attention(q, k, v, enable_gqa=True, **mask, **extras)
            assert_right(result, partial(plain_attention, causal=True, **extras), q, k, v, about=(dtype, way))


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_reach_the_sinks_and_no_hidden_key(device: str, compiled: bool) -> None:
    *inputs, ranges = padded(3, device)
    inputs = [each.requires_grad_() for each in (*inputs, torch.randn(4, device=device))]
    doubles = [each.detach().double().requires_grad_() for each in inputs]
    run = torch.compile(attend, backend="aot_eager", fullgraph=True, disable=not compiled)
    with counting(own=1):
        result = run(*inputs[:3], ranges, True, softcap=2.0, sinks=inputs[3])
    expected = by_range(RANGES, True, softcap=2.0, sinks=doubles[3])(*doubles[:3])
    grad = torch.randn_like(result)
    found = torch.autograd.grad(result, inputs, grad)
    for own, exact in zip(
        (result, *found), (expected, *torch.autograd.grad(expected, doubles, grad.double())), strict=True
    ):
        assert (own - exact).norm() <= 0.01 * exact.norm()


def test_malformed_features_are_refused(device: str) -> None:
    *inputs, ranges = padded(1, device)
    for message, given, extras in [
        (r"key_ranges is .* expected \(5, 2\)", ranges[:4], {}),
        ("torch.int32", ranges.long(), {}),
        ("softcap is -1", ranges, {"softcap": -1.0}),
        (r"sinks is .* expected \(4,\)", ranges, {"sinks": torch.zeros(2, device=device)}),
    ]:
        with counting(), pytest.raises(ValueError, match=message):
            attend(*inputs, given, True, **extras)
