"""Finite inputs at the ends of their range, and contexts, on which PyTorch is right."""

import math

import pytest
import torch
from checks import assert_exact, counting, plain_attention
from torch.nn import functional

import tilehound


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float16, 12_000), (torch.bfloat16, 1e5), (torch.bfloat16, 1e15), (torch.float16, 800)],
)
@pytest.mark.parametrize(
    ("queries", "keys", "causal"), [(1024, 1024, False), (300, 300, True), (2, 8192, False)]
)
def test_attention_has_no_limit_on_finite_logits(cuda, dtype, size, queries, keys, causal):
    q, k, v = (torch.randn(1, 2, tokens, 64, device=cuda).clamp(-5, 5) for tokens in (queries, keys, keys))
    q, k, v = (q * size).to(dtype), (k * size).to(dtype), v.to(dtype)
    with counting(own=1):
        result = tilehound.scaled_dot_product_attention(q, k, v, is_causal=causal)
    expected = plain_attention(q.double(), k.double(), v.double(), causal)
    torch.testing.assert_close(result.double(), expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("sign", [1, -1])
def test_equal_huge_logits_give_the_mean_even_where_the_keys_are_split(cuda, sign):
    q, k = (torch.full((1, 1, tokens, 64), 3e4, device=cuda, dtype=torch.float16) for tokens in (1, 5000))
    v = torch.linspace(0, 1, 5000, device=cuda).view(1, 1, -1, 1).expand(1, 1, 5000, 64).half()
    result = tilehound.scaled_dot_product_attention(q, sign * k, v)
    torch.testing.assert_close(result, torch.full_like(result, 0.5), rtol=0, atol=1e-3)


@pytest.mark.parametrize("hints", [(300, 256), (1, 1), (0, 0), (10**6, 10**6)])
@pytest.mark.parametrize(("queries", "window"), [((300, 7), None), ((300, 7), 400), ((5, 40), None)])
def test_the_longest_lengths_are_only_hints(device, hints, queries, window):
    keys = (600, 3000)
    q, k, v = (torch.randn(sum(each), 2, 64, device=device).bfloat16() for each in (queries, keys, keys))
    starts = [torch.tensor([0, each[0], sum(each)], device=device).int() for each in (queries, keys)]
    with counting(own=1):
        result = tilehound.varlen_attention(q, k, v, *starts, *hints, causal=True, window=window)
    for own, *parts in zip(
        result.split(queries), q.split(queries), k.split(keys), v.split(keys), strict=True
    ):
        expected = plain_attention(
            *(each.double().transpose(0, 1) for each in parts), True, True, window or 0
        )
        torch.testing.assert_close(own.double(), expected.transpose(0, 1), rtol=0.01, atol=0.004)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_key_that_no_query_sees_has_no_effect(device, dtype):
    q, k, v = (torch.randn(2, 2, tokens, 64, device=device, dtype=dtype) for tokens in (100, 512, 512))
    expected = tilehound.scaled_dot_product_attention(q, k, v, is_causal=True)
    k[:, :, 100:] = v[:, :, 100:] = math.nan
    assert_exact(tilehound.scaled_dot_product_attention(q, k, v, is_causal=True), expected)


EXACT = {
    "silu": lambda x: x * torch.sigmoid(x),
    "gelu": lambda x: x * torch.special.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
}


@pytest.mark.parametrize(
    ("dtype", "units"), [(torch.bfloat16, 1.2), (torch.float16, 2.5), (torch.float32, 8)]
)
@pytest.mark.parametrize("name", EXACT)
def test_activations_are_within_a_few_units_in_the_last_place_everywhere(cuda, dtype, units, name):
    every_bit_pattern = torch.arange(-(2**15), 2**15, device=cuda).short()
    x = every_bit_pattern.view(torch.bfloat16 if dtype == torch.float32 else dtype).to(dtype)
    x = (
        torch.cat([x, torch.linspace(-110, 20, 2**16, device=cuda).to(dtype)])
        .nan_to_num(0, 0, 0)
        .view(-1, 64)
    )
    with counting(own=1):
        result = tilehound.linear(x, torch.eye(64, device=cuda, dtype=dtype), activation=name)
    expected, number = EXACT[name](x.double()), torch.finfo(dtype)
    unit = number.eps * expected.abs().clamp(min=number.smallest_normal).log2().floor().exp2()
    errors = (result - expected).abs() / unit
    assert errors.max() <= units, x.flatten()[errors.argmax()]


@pytest.mark.parametrize("tokens", [16, 512])
def test_a_call_in_a_green_context_follows_that_contexts_work(cuda, tokens):
    from torch.cuda.green_contexts import GreenContext

    x = torch.ones(tokens, 4096, device=cuda, dtype=torch.bfloat16)
    identity = torch.eye(4096, device=cuda, dtype=torch.bfloat16)
    heads = x.view(1, 32, tokens, 128)
    tilehound.linear(x, identity), tilehound.scaled_dot_product_attention(heads, heads, heads)
    torch.cuda.synchronize()
    context = GreenContext.create(num_sms=16, device_id=0)
    context.set_context()
    try:
        for value in (2, 3):  # The first loads the kernels there, which may wait for the GPU.
            torch.cuda._sleep(50_000_000)
            x.fill_(value)
            with counting(own=2):
                results = (
                    tilehound.linear(x, identity),
                    tilehound.scaled_dot_product_attention(heads, heads, heads),
                )
            torch.cuda.current_stream().synchronize()
            assert [each.float().mean().round().item() for each in results] == [value, value]
    finally:
        context.pop_context()
    assert_exact(functional.linear(x, identity), tilehound.linear(x, identity))
