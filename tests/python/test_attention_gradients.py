"""Gradients are right when their error against float64 is at most twice the plain formula's in the same
type."""

import math
import random
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import pytest
import torch
from checks import counting, plain_attention
from torch import Tensor
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import tilehound
from tilehound import _attention_operator, scaled_dot_product_attention, varlen_attention
from tilehound._attention_operator import Attention, attention_lse


def normal(*shape: int, device: str, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=device).to(dtype)


def gradients(function: Any, grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    leaves = [each.detach().requires_grad_() for each in inputs]
    return torch.autograd.grad(function(*leaves), leaves, grad)


def check(function: Any, formula: Any, grad: Tensor, *inputs: Tensor, about: object = "") -> None:
    with counting(own=2):
        found = gradients(function, grad, *inputs)
    exact = gradients(formula, grad.double(), *(each.double() for each in inputs))
    for name, own, plain, truth in zip("qkvs", found, gradients(formula, grad, *inputs), exact, strict=False):
        # Where a few elements happen to round well, the plain formula's error can be less than any kernel's.
        rounding = torch.finfo(grad.dtype).eps / 2 * truth.abs().max()
        error, plain_error = (own - truth).abs().max(), (plain - truth).abs().max()
        assert error <= 2 * max(plain_error, rounding), f"d{name} of {about}: {error}; {plain_error=}"


@pytest.mark.parametrize(
    ("size", "dtype"), [(40, torch.float16), (128, torch.bfloat16), (256, torch.bfloat16)]
)
def test_batches_in_any_layout(device: str, size: int, dtype: torch.dtype) -> None:
    choose = random.Random(size).choice
    lengths = [3, 70, 129] + [500, 1100] * (device == "cuda")
    for _ in range(4):
        batch, kv_heads, group, causal = choose([1, 3]), choose([1, 2]), choose([1, 3]), choose([False, True])

        def tensor(heads: int, length: int, batch: int = batch) -> Tensor:
            if choose([False, True]):
                return normal(batch, length, 2, heads, size, device=device, dtype=dtype)[:, :, 1].transpose(
                    1, 2
                )
            return normal(batch, heads, length, size, device=device, dtype=dtype)

        queries, keys = choose(lengths), choose(lengths)
        grad, q, k, v = (tensor(*each) for each in [(kv_heads * group, queries)] * 2 + [(kv_heads, keys)] * 2)
        own = partial(scaled_dot_product_attention, is_causal=causal, enable_gqa=True)
        check(own, partial(plain_attention, causal=causal), grad, q, k, v, about=(q.shape, k.shape, causal))


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 90}, {"causal": True, "window": 40}])
def test_packed_sequences_and_the_rows_past_them(device: str, options: dict[str, Any]) -> None:
    lengths = [[150, 0, 3, 70, 9], [150, 5, 200, 30, 0]]
    query_starts, key_starts = ([0, *accumulate(each)] for each in lengths)
    starts = [torch.tensor(each, dtype=torch.int32, device=device) for each in (query_starts, key_starts)]
    grad, q = normal(2, query_starts[-1] + 80, 4, 128, device=device)
    k, v = normal(2, key_starts[-1] + 140, 2, 128, device=device)
    for each, end in (
        (grad, query_starts[-1]),
        (q, query_starts[-1]),
        (k, key_starts[-1]),
        (v, key_starts[-1]),
    ):
        each[end:] = math.nan

    def formula(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        o = torch.zeros_like(q)
        for (first, end), keys in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
            # Queries that see no key would make NaN of the formula's gradients.
            count = keys[1] - keys[0]
            blind = end - first - count - (0 if "causal" in options else options.get("window", 999) - 1)
            rows = slice(first + max(blind, 0), end)
            parts = (each.transpose(0, 1) for each in (q[rows], k[slice(*keys)], v[slice(*keys)]))
            if count and rows.start < end:
                o[rows] = plain_attention(*parts, bottom_right=True, **options).transpose(0, 1)
        return o

    def own(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result = varlen_attention(q, k, v, *starts, 150, 200, **options)
        torch.full((1 << 20,), math.nan, device=device)  # What the gradients' memory is likely to hold.
        return result

    check(own, formula, grad, q, k, v)


def test_starts_that_do_not_ascend_hang_nothing(cuda: str) -> None:
    grad, q, k, v = normal(4, 3000, 2, 64, device=cuda)
    starts = torch.tensor([0, 2000, 500, 3000, 0], dtype=torch.int32, device=cuda)
    with counting(own=2):
        gradients(lambda *qkv: varlen_attention(*qkv, starts, starts, 2500, 2500), grad, q, k, v)
    torch.cuda.synchronize()


def test_a_soft_cap_and_sinks(device: str) -> None:
    grad, q, k, v = normal(4, 2, 4, 150, 64, device=device)

    def attend(function: Any, causal: str) -> Any:
        return lambda q, k, v, sinks: function(q, k, v, softcap=3.0, sinks=sinks, **{causal: True})

    own, formula = attend(scaled_dot_product_attention, "is_causal"), attend(plain_attention, "causal")
    check(own, formula, grad, q, k, v, normal(4, device=device))


def test_a_lone_key_with_a_very_low_logit_gives_exact_zeros(device: str) -> None:
    q, (grad, v) = (
        torch.full((1, 1, 1, 16), 6.0, device=device).half(),
        normal(2, 1, 1, 1, 16, device=device).half(),
    )
    with counting(own=2):
        dq, dk, dv = gradients(scaled_dot_product_attention, grad, q, -q, v)
    assert not dq.any()
    assert not dk.any()
    assert torch.equal(dv, grad)


def test_a_broadcast_gradient_and_shared_keys(device: str) -> None:
    q, (k, v) = normal(3, 2, 70, 64, device=device), normal(2, 1, 1, 140, 64, device=device)
    check(scaled_dot_product_attention, plain_attention, normal(1, device=device).expand(q.shape), q, k, v)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 0.1), (torch.bfloat16, -0.1)])
def test_what_no_kernel_takes_gets_pytorchs_gradients(device: str, dtype: torch.dtype, scale: float) -> None:
    grad, *inputs = normal(4, 1, 2, 20, 64, device=device, dtype=dtype)
    found = gradients(partial(scaled_dot_product_attention, scale=scale), grad, *inputs)
    exact = gradients(
        partial(plain_attention, scale=scale), grad.double(), *(each.double() for each in inputs)
    )
    torch.testing.assert_close([each.double() for each in found], exact, rtol=0, atol=0.03)


@pytest.mark.parametrize("by_operator", [False, True])
def test_a_gradient_penalty_is_refused(device: str, by_operator: bool) -> None:
    q = torch.randn(1, 2, 8, 64, device=device).bfloat16().requires_grad_()
    with FlopCounterMode(display=False) if by_operator else nullcontext():
        loss = tilehound.scaled_dot_product_attention(q, q, q).sum()
    (gradient,) = torch.autograd.grad(loss, q, create_graph=True)
    with pytest.raises(RuntimeError, match="attention has no second derivatives"):
        torch.autograd.grad(loss + gradient.square().sum(), q)


def test_the_operator_keeps_pytorchs_rules(device: str) -> None:
    q, k, v = (normal(1, 9, 2, 64, device=device).transpose(1, 2).requires_grad_() for _ in range(3))
    torch.library.opcheck(attention_lse, tuple(Attention(q, k, v, None, True, False, 0, True)))  # type: ignore[arg-type]


def test_gradients_repeat_bit_for_bit_in_less_memory_than_pytorchs(cuda: str) -> None:
    (grad, q), (k, v) = normal(2, 4, 16, 4096, 128, device=cuda), normal(2, 4, 16, 4096, 128, device=cuda)

    def measure(function: Any) -> tuple[tuple[Tensor, ...], int]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        found = gradients(partial(function, is_causal=True, enable_gqa=True), grad, q, k, v)
        return found, torch.cuda.max_memory_allocated() - before

    (first, own_bytes), (_, stock_bytes) = map(
        measure, (scaled_dot_product_attention, functional.scaled_dot_product_attention)
    )
    assert own_bytes <= stock_bytes
    torch.use_deterministic_algorithms(True)
    try:
        with counting(own=20):
            for _ in range(10):
                assert all(map(torch.equal, measure(scaled_dot_product_attention)[0], first))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_backend_takes_both_passes(device: str, dynamic: bool, request: pytest.FixtureRequest) -> None:
    if device == "cpu":
        request.getfixturevalue("uncompiled")

    def layer(attend: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result: Tensor = attend(*(each.transpose(1, 2) for each in (q, k, v)))
        return result.transpose(1, 2).flatten(2)

    stock = partial(functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    compiled = torch.compile(partial(layer, stock), backend="tilehound", fullgraph=True, dynamic=dynamic)
    q, (k, v) = normal(2, 130, 4, 64, device=device), normal(2, 2, 130, 2, 64, device=device)
    check(
        compiled,
        partial(layer, partial(plain_attention, causal=True)),
        torch.randn_like(q).flatten(2),
        q,
        k,
        v,
    )
    assert not tilehound.coverage().left


@pytest.mark.parametrize("batch", ["plain", "padded", "packed"])
def test_a_model_of_transformers_learns_as_with_sdpa(device: str, batch: str) -> None:
    transformers = pytest.importorskip("transformers", minversion="5")
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 64}
    config = transformers.LlamaConfig(
        vocab_size=50, num_hidden_layers=2, initializer_range=0.1, use_cache=False, **sizes
    )
    model = transformers.LlamaForCausalLM(config).to(device, torch.float16)
    model.gradient_checkpointing_enable()
    tokens, places = torch.randint(50, (2, 40), device=device), torch.arange(40, device=device)
    extras = {
        "plain": {},
        "padded": {"attention_mask": torch.stack((places < 40, places < 25))},
        "packed": {"position_ids": torch.stack((places % 17, places % 30))},
    }[batch]

    def learn(attention: str) -> Tensor:
        model.set_attn_implementation(attention)
        model.zero_grad()
        model(tokens, labels=tokens, **extras).loss.backward()
        return torch.cat([each.grad.flatten().float() for each in model.parameters()])

    expected = learn("sdpa")
    with counting(own=6):
        assert (learn(tilehound.register_transformers()) - expected).norm() < 0.01 * expected.norm()


def test_a_forward_pass_that_fell_back_keeps_its_gradients_from_the_kernel(simulated, monkeypatch):
    q, k, v = (torch.randn(1, 2, 8, 64).bfloat16().requires_grad_() for _ in range(3))
    with monkeypatch.context() as patch:
        patch.setattr(_attention_operator, "_launch", lambda *_, **__: "no_kernel")
        patch.setattr(_attention_operator, "is_watched", lambda: True)
        o = tilehound.scaled_dot_product_attention(q, k, v)
    (found,) = torch.autograd.grad(o.sum(), v)
    (expected,) = torch.autograd.grad(torch.nn.functional.scaled_dot_product_attention(q, k, v).sum(), v)
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)
