"""The tests share their heads, so that they compile few kernels."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest
import torch
from checks import counting, plain_attention
from test_attention import assert_right, normal, starts_of
from torch import Tensor

from tilehound import paged_attention

FP8 = torch.float8_e4m3fn
HEADS, KV_HEADS, SIZE = 8, 2, 128


class Batch(NamedTuple):
    """Sequences end to end, and the same keys in shuffled pages with NaN and garbage wherever none is."""

    queries: list[int]
    keys: list[int]
    dense: tuple[Tensor, ...]
    arguments: tuple[Any, ...]

    def formula(
        self, causal: bool = True, window: int = 0, k_scale: float = 1, v_scale: float = 1, **extras: Any
    ) -> Callable[..., Tensor]:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k, v = (each.transpose(0, 1) for each in (q, k * k_scale, v * v_scale))
            pieces = zip(q.split(self.queries, 1), k.split(self.keys, 1), v.split(self.keys, 1), strict=True)
            results = [plain_attention(*each, causal, True, window, **extras) for each in pieces]
            return torch.cat(results, 1).transpose(0, 1)

        return attend

    def check(self, way: str = "own", **options: Any) -> Tensor:
        with counting(**{way: 1}):
            result = paged_attention(*self.arguments, **options)
        assert_right(result, self.formula(**options), *self.dense, about=(self.queries, self.keys, options))
        return result


def paged(
    queries: list[int],
    keys: list[int],
    device: str,
    page: int = 16,
    cache: torch.dtype = torch.bfloat16,
    width: int = 0,
) -> Batch:
    """K and V are views of one buffer, side by side in its last dimension."""
    q = normal(sum(queries), HEADS, SIZE, device=device)
    both = normal(sum(keys), KV_HEADS, 2 * SIZE, device=device).to(cache).to(q.dtype)
    width = width or math.ceil(max(keys) / page) + 2
    pages = torch.randperm(len(keys) * width, dtype=torch.int32).view(-1, width)
    table = torch.tensor([-1, 2**31 - 1, pages.numel()], dtype=torch.int32)[pages % 3]
    buffer = q.new_full((pages.numel(), page, KV_HEADS, 2 * SIZE), math.nan)
    for sequence, own in enumerate(both.split(keys)):
        key = torch.arange(len(own))
        table[sequence, key // page] = pages[sequence, key // page]
        buffer[pages[sequence, key // page].to(device), (key % page).to(device)] = own
    lengths = torch.tensor(keys, dtype=torch.int32, device=device)
    tables = table.to(device), starts_of(queries, device), lengths, max(queries)
    return Batch(queries, keys, (q, *both.chunk(2, -1)), (q, *buffer.to(cache).chunk(2, -1), *tables))


@pytest.mark.parametrize("cache", [torch.bfloat16, FP8])
@pytest.mark.parametrize("page", [16, 48, 256])
def test_slots_past_the_end_and_unused_entries_have_no_effect(
    device: str, page: int, cache: torch.dtype
) -> None:
    keys = [1, 15, 16, 17, page - 1, page + 1, 63, 64, 65, 1000]
    paged([1] * len(keys), keys, device, page, cache).check()


@pytest.mark.parametrize("cache", [torch.bfloat16, FP8])
def test_prompts_drafts_single_tokens_and_padding_share_a_batch(device: str, cache: torch.dtype) -> None:
    prompt = 2200 if device == "cuda" else 20  # More tiles than a GPU has SMs.
    batch = paged(
        [1, 0, prompt, 4, 1, 40, 2, 9], [3000, 50, prompt + 100, 777, 0, 2000, 0, 5], device, cache=cache
    )
    for options in ({}, {"causal": False}, {"window": 100}):
        result = batch.check(**options)
        assert not result[prompt + 5].any() and not result[prompt + 46 : prompt + 48].any()


def test_pages_before_the_window_may_be_gone(device: str) -> None:
    batch = paged([1, 3], [1000, 146], device)
    table = batch.arguments[3]
    table[0, : (1000 - 128) // 16], table[1, 0] = -1, 2**30
    batch.check(window=128)


@pytest.mark.parametrize("cache", [torch.bfloat16, FP8])
@pytest.mark.parametrize("window", [1, 4, 16, 100])
def test_slots_before_the_window_may_be_nan(device: str, window: int, cache: torch.dtype) -> None:
    batch = paged([1, 3, 1, 2], [30, 146, 32, 1000], device, cache=cache)
    _, k, v, table, *_ = batch.arguments
    for row, queries, keys in zip(table, batch.queries, batch.keys, strict=True):
        early = torch.arange(max(keys - queries - window + 1, 0), device=device)
        for each in (k, v):
            each.view(torch.int8)[row[early // 16], early % 16] = -1
    batch.check(window=window)


def test_caps_and_sinks_work_on_pages(device: str) -> None:
    sinks = torch.linspace(-2, 9, HEADS, device=device)
    paged([1, 4, 1], [5000, 65, 0], device).check(softcap=2.0, sinks=sinks)


@pytest.mark.parametrize("cache", [torch.bfloat16, FP8])
def test_scales_multiply_the_cache(device: str, cache: torch.dtype) -> None:
    batch = paged([1, 2], [3000, 17], device, cache=cache)
    result = batch.check(k_scale=0.25, v_scale=0.5)
    scales = {"k_scale": torch.tensor([0.25], device=device), "v_scale": torch.tensor(0.5, device=device)}
    assert torch.equal(paged_attention(*batch.arguments, **scales), result)


@pytest.mark.parametrize(("page", "way"), [(16, "own"), (8, "fallback")])
@pytest.mark.parametrize("size", [300.0, 1e-3])
def test_a_scale_in_a_tensor_keeps_f16_queries_in_range(
    device: str, page: int, way: str, size: float
) -> None:
    q, *others = paged([1, 2], [300, 17], device, page, FP8).arguments
    arguments, options = ((q * size).half(), *others), {"softmax_scale": 0.1 / size**2}
    with counting(**{way: 2}):
        expected = paged_attention(*arguments, k_scale=size, **options)
        result = paged_attention(*arguments, k_scale=torch.tensor(size, device=device), **options)
    torch.testing.assert_close(result, expected, rtol=2e-3, atol=1e-3)


def ones(keys: int, cache: torch.dtype, device: str) -> tuple[Any, ...]:
    """One query whose logits are all 0, and values of 1, in one page that the whole table points to."""
    q = torch.zeros(1, HEADS, SIZE, device=device).bfloat16()
    page = torch.ones(1, 16, KV_HEADS, SIZE, device=device).to(cache)
    table, lengths = torch.zeros(1, 8192, dtype=torch.int32, device=device), starts_of([keys], device)[1:]
    return q, page, page, table, starts_of([1], device), lengths, 1


@pytest.mark.parametrize("keys", [131072, 131071, 200])
def test_equal_logits_average_an_fp8_cache_whether_or_not_it_is_split(cuda: str, keys: int) -> None:
    assert (paged_attention(*ones(keys, FP8, cuda)) == 1).all()


@pytest.mark.parametrize("window", [128, 4096])
def test_a_sink_counts_once(device: str, window: int) -> None:
    sinks = torch.full((HEADS,), math.log(window), device=device)
    result = paged_attention(*ones(4096, torch.bfloat16, device), window=window, softcap=2.0, sinks=sinks)
    assert (result == 0.5).all()


def test_a_page_may_lie_far_into_a_cache_of_any_layout(cuda: str) -> None:
    """Pages from 2^32 elements and from 2^34 bytes on, with K's heads outermost and V's innermost."""
    batch = paged([1], [47], cuda, width=3)
    q, k, v, *tables = batch.arguments
    stride = 2**32 + 2**20
    memory = torch.empty(2 * stride + 2 * k[0].numel(), dtype=q.dtype, device=cuda)
    far_k = memory.as_strided(k.shape, (stride, SIZE, 16 * SIZE, 1)).copy_(k)
    far_v = memory.as_strided(v.shape, (stride, KV_HEADS * SIZE, SIZE, 1), k[0].numel()).copy_(v)
    batch._replace(arguments=(q, far_k, far_v, *tables)).check()


@pytest.mark.parametrize("queries", [1, 300])
def test_garbage_in_every_table_neither_faults_nor_hangs(cuda: str, queries: int) -> None:
    batch = paged([queries] * 40, [500] * 40, cuda)
    for bound in (50, 5000, 2**31 - 1):
        for kept in range(3):
            tables = [
                each if at == kept else torch.randint_like(each, -bound // 8, bound)
                for at, each in enumerate(batch.arguments[3:6])
            ]
            paged_attention(*batch.arguments[:3], *tables, queries)
    batch.check()


def test_a_graph_replays_with_other_lengths(cuda: str) -> None:
    first, graph = paged([1] * 40, [1] * 40, cuda, width=300), torch.cuda.CUDAGraph()
    with counting(own=1), torch.cuda.graph(graph):
        result = paged_attention(*first.arguments)
    for queries, keys in [
        ([1] * 40, [4800, *range(39)]),
        ([1] * 40, [0] * 37 + [900, 0, 4000]),
        ([0] * 38 + [33, 7], [9] * 38 + [700, 4800]),
    ]:
        batch = paged(queries, keys, cuda, width=300)
        for captured, new in zip(first.arguments[:6], batch.arguments, strict=False):
            captured.copy_(new)
        graph.replay()
        assert_right(result, batch.formula(), *batch.dense, about=keys)


@pytest.mark.parametrize("cache", [torch.bfloat16, FP8])
def test_what_no_kernel_takes_goes_to_pytorch(device: str, cache: torch.dtype) -> None:
    batch = paged([1, 0, 20, 2], [100, 7, 20, 0], device, page=8, cache=cache)
    batch.check("fallback", window=30, k_scale=0.25, v_scale=0.5)


def test_it_compiles_whole_and_has_pytorchs_gradients(device: str) -> None:
    batch = paged([1, 3], [100, 17], device, cache=FP8)
    q, exact = (
        batch.dense[0].requires_grad_(),
        [each.detach().double().requires_grad_() for each in batch.dense],
    )
    compiled = torch.compile(paged_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    with counting(own=1):
        result = compiled(*batch.arguments, k_scale=0.25, v_scale=0.5)
    expected = batch.formula(k_scale=0.25, v_scale=0.5)(*exact)
    (found,), (right,) = torch.autograd.grad(result.sum(), q), torch.autograd.grad(expected.sum(), exact[0])
    assert (result - expected).norm() <= 0.01 * expected.norm() and (
        found - right
    ).norm() <= 0.02 * right.norm()


def test_a_malformed_call_is_refused(device: str) -> None:
    q, k, v, table, starts, lengths, _ = paged([1, 1], [20, 30], device).arguments
    for message, arguments, options in [
        ("block_table is", (q, k, v, table[:1], starts, lengths), {}),
        ("block_table is", (q, k, v, table.long(), starts, lengths), {}),
        ("seq_lens is", (q, k, v, table, starts, starts), {}),
        (r"\[page, slot, head, element\]", (q, k[0], v[0], table, starts, lengths), {}),
        ("may be torch.float8_e4m3fn", (q, *[k.to(torch.float8_e5m2)] * 2, table, starts, lengths), {}),
        ("v_scale is 0", (q, k, v, table, starts, lengths), {"v_scale": 0}),
    ]:
        with counting(), pytest.raises(ValueError, match=message):
            paged_attention(*arguments, 1, **options)


@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_a_scale_that_is_not_positive_keeps_the_mask_where_pytorch_computes(scale: float) -> None:
    batch = paged([20], [20], "cpu")
    result = paged_attention(*batch.arguments, softmax_scale=scale)
    assert_right(result, batch.formula(scale=scale), *batch.dense)
