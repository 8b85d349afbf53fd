"""Attention is right when its error against float64 is at most twice the plain formula's in the same type."""

import random
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import pytest
import torch
from checks import counting, plain_attention
from torch import Tensor
from torch.nn import functional

import tilehound
from tilehound import scaled_dot_product_attention, varlen_attention


def normal(*shape: int, device: str, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=device).to(dtype)


def assert_right(result: Tensor, formula: Callable[..., Tensor], *inputs: Tensor, about: object = "") -> None:
    exact = formula(*(each.double() for each in inputs))
    assert (result.shape, result.dtype) == (exact.shape, inputs[0].dtype), about
    plain_error = (formula(*inputs) - exact).abs().max()
    # Where a few elements happen to round well, the plain formula's error can be less than any kernel's.
    rounding = torch.finfo(result.dtype).eps / 2 * exact.abs().max()
    error = (result - exact).abs()
    worst = [int(at) for at in torch.unravel_index(error.nan_to_num(torch.inf).argmax(), error.shape)]
    assert error.max() <= 2 * max(plain_error, rounding), f"{about}: {error.max()} at {worst}; {plain_error=}"


def check(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with counting(own=1):
        result = scaled_dot_product_attention(q, k, v, **options)

    def formula(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.dtype == torch.float64 and options.get("scale", 1) > 0:
            return functional.scaled_dot_product_attention(q, k, v, **options)
        return plain_attention(q, k, v, options.get("is_causal", False), scale=options.get("scale"))

    assert_right(result, formula, q, k, v, about=(q.shape, q.stride(), k.shape, k.stride(), options))
    return result


def starts_of(lengths: list[int], device: str) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def by_sequence(queries: list[int], keys: list[int], causal: bool, window: int = 0) -> Callable[..., Tensor]:
    def formula(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (each.transpose(0, 1) for each in (q, k, v))
        pieces = zip(q.split(queries, 1), k.split(keys, 1), v.split(keys, 1), strict=True)
        return torch.cat([plain_attention(*each, causal, True, window) for each in pieces], 1).transpose(0, 1)

    return formula


def check_varlen(
    queries: list[int],
    keys: list[int],
    device: str,
    causal: bool = False,
    window: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    q = normal(sum(queries), 4, 64, device=device, dtype=dtype)
    k, v = normal(sum(keys), 2, 2, 64, device=device, dtype=dtype).unbind(1)
    starts = starts_of(queries, device), starts_of(keys, device)
    with counting(**{"fallback" if dtype == torch.float32 else "own": 1}):
        result = varlen_attention(q, k, v, *starts, max(queries), max(keys), causal=causal, window=window)
    formula = by_sequence(queries, keys, causal, window or 0)
    if dtype == torch.float32:
        torch.testing.assert_close(result, formula(q, k, v))
    else:
        assert_right(result, formula, q, k, v, about=(queries, keys, causal, window))
    assert result.is_contiguous()
    return result


@pytest.mark.parametrize("size", [40, 64, 128, 256])
def test_seeded_random_problems_match_pytorch(device: str, size: int) -> None:
    draw, dtype = random.Random(size), torch.float16 if size in (40, 128) else torch.bfloat16
    one_query = (1, 1 if size == 64 else draw.randint(500, 900))
    for queries, keys in (one_query, (draw.randint(2, 300), draw.randint(2, 300))):
        batch, kv_heads, group = draw.randint(1, 3), draw.randint(1, 2), draw.choice([1, 3, 4])
        q = normal(batch, kv_heads * group, queries, size, device=device, dtype=dtype)
        k, v = normal(2, batch, kv_heads, keys, size, device=device, dtype=dtype)
        check(q, k, v, is_causal=queries > 1 and draw.random() < 0.5, enable_gqa=True)


def test_each_call_aligns_a_causal_mask_as_its_model_does(device: str) -> None:
    q, k, v = (normal(1, 2, length, 64, device=device) for length in (3, 200, 200))
    assert torch.equal(check(q, k, v, is_causal=True)[:, :, 0], v[:, :, 0])
    check_varlen([3, 130], [200, 131], device, causal=True)


def test_a_sequence_without_queries_or_keys_leaves_the_others_right(device: str) -> None:
    for causal in (False, True):
        result = check_varlen([5, 0, 130, 7, 1], [9, 40, 257, 0, 1], device, causal)
        assert not result[135:142].any()


def test_a_query_that_sees_no_key_gives_zeros(device: str) -> None:
    result = check_varlen([200, 3], [10, 3], device, causal=True)
    assert not result[:190].any() and result[190:].any(2).all()
    q, none = normal(1, 2, 3, 64, device=device), normal(1, 2, 0, 64, device=device)
    assert torch.equal(scaled_dot_product_attention(q, none, none), torch.zeros_like(q))
    assert scaled_dot_product_attention(none, q, q).shape == none.shape


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_window_hides_distant_keys(device: str, dtype: torch.dtype) -> None:
    for causal in (False, True):
        check_varlen([300, 1, 0, 20], [300, 500, 3, 4], device, causal, window=37, dtype=dtype)


def test_any_scale_works_and_large_logits_do_not_overflow(device: str) -> None:
    q, k, v = normal(3, 1, 2, 130, 64, device=device)
    for scale in (50.0, 0.0, -0.25):
        check(q, k, v, scale=scale)
    with pytest.raises(ValueError, match="scale is nan"):
        scaled_dot_product_attention(q, k, v, scale=float("nan"))


def test_any_strides_and_leading_dimensions_work(device: str) -> None:
    fused = normal(2, 130, 3, 4, 64, device=device)
    q, k, v = fused.permute(2, 0, 3, 1, 4)
    assert check(q, k, v, is_causal=True).transpose(1, 2).is_contiguous()
    check(q, k[:1], v[:1])
    check(q, k[:, :1], v[:, :1])
    check(q, k[:, :1].expand_as(q), v[:, :, :1].expand_as(q))
    check(q[0], k[0], v[0])
    check(*(each.unflatten(1, (2, 2)) for each in (q, k, v)))
    check(fused.flatten()[1 : 1 + q.numel()].view(q.shape), k.mT.contiguous().mT, v)
    with counting(own=1):
        assert scaled_dot_product_attention(q[0, 0], k[0, 0], v[0, 0]).shape == (130, 64)


def test_what_no_kernel_takes_goes_to_pytorch(device: str) -> None:
    q = normal(1, 4, 9, 64, device=device)
    for reason, inputs in [
        ("dtype", (q.float(),) * 3),
        ("shape", (q[..., :20],) * 3),
        ("shape", (q, q, q[..., :32])),
        ("shape", (q, q.expand(2, -1, -1, -1), q)),
    ]:
        with counting(fallback=1, **{f"fallback_{reason}": 1}):
            result = scaled_dot_product_attention(*inputs, is_causal=True)
        torch.testing.assert_close(result, functional.scaled_dot_product_attention(*inputs, is_causal=True))


def test_a_malformed_call_is_refused(device: str) -> None:
    q, starts = normal(8, 4, 64, device=device), starts_of([8], device)
    with pytest.raises(RuntimeError):
        scaled_dot_product_attention(q, q[:2], q[:2])  # Shared heads need enable_gqa.
    for message, arguments in [
        ("torch.int32", (q, q, q, starts.long(), starts, 8, 8)),
        (r"\(sequences \+ 1,\)", (q, q, q, starts, starts[:1], 8, 8)),
        ("heads of k that divide", (q, q[:, :3], q[:, :3], starts, starts, 8, 8)),
        ("as many values as keys", (q, q, q[:7], starts, starts, 8, 8)),
        ("one type", (q, q.half(), q, starts, starts, 8, 8)),
        (r"\[token, head, element\]", (q[None], q, q, starts, starts, 8, 8)),
        ("max_seqlen", (q, q, q, starts, starts, 8, -1)),
    ]:
        with counting(), pytest.raises((RuntimeError, ValueError), match=message):
            varlen_attention(*arguments)


def test_autocast_casts_the_inputs(device: str) -> None:
    q = torch.randn(1, 2, 130, 64, device=device)
    with torch.autocast(device, torch.bfloat16), counting(own=1):
        result = scaled_dot_product_attention(q, q, q)
    assert_right(result, plain_attention, *[q.bfloat16()] * 3)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_of_two_calls_add_up(device: str, compiled: bool) -> None:
    def both(q, k, v, starts):
        packed = varlen_attention(
            *(each[0].transpose(0, 1) for each in (q, k, v)), starts, starts, 130, 130, causal=True
        )
        return scaled_dot_product_attention(q, k, v, enable_gqa=True) + packed.transpose(0, 1)

    inputs = [normal(1, heads, 130, 64, device=device).requires_grad_() for heads in (4, 2, 2)]
    attend = torch.compile(both, backend="aot_eager", fullgraph=True, disable=not compiled)
    with counting(own=2):
        result = attend(*inputs, starts_of([130], device))
    doubles = [each.detach().double().requires_grad_() for each in inputs]
    expected = plain_attention(*doubles) + plain_attention(*doubles, causal=True)
    grad = torch.randn_like(result)
    for own, exact in zip(
        torch.autograd.grad(result, inputs, grad),
        torch.autograd.grad(expected, doubles, grad.double()),
        strict=True,
    ):
        assert (own - exact).norm() <= 0.01 * exact.norm()


def test_a_scale_and_lengths_that_are_tensors_break_no_graph(device: str) -> None:
    def both(q, starts, longest, scale):
        heads = q.transpose(0, 1)[None]
        dense = scaled_dot_product_attention(heads, heads, heads, None, 0.0, True, scale=scale)
        packed = varlen_attention(q, q, q, starts, starts, longest, longest, softmax_scale=scale)
        return dense[0].transpose(0, 1) + packed

    compiled = torch.compile(both, backend="aot_eager", fullgraph=True, dynamic=True)
    for scale in (0.1, 0.3):
        inputs = (
            normal(130, 2, 64, device=device),
            starts_of([30, 100], device),
            torch.tensor(100, device=device),
        )
        with counting(own=4):
            torch.testing.assert_close(compiled(*inputs, scale), both(*inputs, scale))


def test_one_compiled_graph_serves_every_length(device: str) -> None:
    def both(q: Tensor, starts: Tensor, longest: int) -> Tensor:
        heads = q.transpose(0, 1)[None]
        dense = scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return dense[0].transpose(0, 1) + varlen_attention(q, q, q, starts, starts, longest, longest)

    compiled = torch.compile(both, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, lengths in [("default", [30, 100]), ("fail_on_recompile", [50, 7, 90])]:
        inputs = normal(sum(lengths), 2, 64, device=device), starts_of(lengths, device), max(lengths)
        with counting(own=4), torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*inputs), both(*inputs))


def test_the_fake_result_lies_as_the_real_one(device: str) -> None:
    q = normal(2, 2, 130, 64, device=device)
    for by_token in (False, True):
        arguments = (q, q, q, 0.1, True, False, 0, by_token, None, None, 0, 0)
        utilities = ("test_schema", "test_faketensor")
        torch.library.opcheck(torch.ops.tilehound.attention.default, arguments, test_utils=utilities)


def test_a_graph_captures_a_first_call_and_replays_it_with_other_lengths(cuda: str) -> None:
    """Few queries and many keys, so that the kernel needs scratch memory."""
    q, (k, v) = normal(2, 8, 128, device=cuda), normal(2, 6000, 2, 128, device=cuda)
    query_starts, key_starts, graph = starts_of([1, 1], cuda), starts_of([1, 1], cuda), torch.cuda.CUDAGraph()
    with counting(own=1), torch.cuda.graph(graph):
        result = varlen_attention(q, k, v, query_starts, key_starts, 1, 6000, causal=True)
    for keys in ([3000, 3000], [1, 5999]):
        key_starts.copy_(starts_of(keys, cuda))
        graph.replay()
        assert_right(result, by_sequence([1, 1], keys, True), q, k, v, about=keys)


def test_under_constraints_attention_is_pytorchs_or_an_error(cuda: str) -> None:
    q = normal(1, 2, 130, 64, device=cuda)
    tilehound.constrain(sms=8)
    with pytest.warns(RuntimeWarning, match="constraints"), counting(fallback=1):
        scaled_dot_product_attention(q, q, q)
    tilehound.constrain(batch_invariant=True)
    with pytest.raises(RuntimeError, match="constraints"):
        scaled_dot_product_attention(q, q, q)
