"""Masks that are tensors, and the models of transformers, where it is installed."""

import random
from typing import Any

import pytest
import torch
from checks import counting
from simulation import SimulatedGpu
from torch import Tensor
from torch.nn import functional

import tilehound
from tilehound._masks import attend_by_pattern, find_pattern, masked_attention, summarise
from tilehound._transformers import _attention


def causal_mask(kept: Tensor, queries: int, offset: int, window: int) -> Tensor:
    """`kept` is [batch, key], and the first query follows `offset` keys."""
    band = torch.ones(queries, kept.shape[1], dtype=torch.bool, device=kept.device).tril(offset)
    return ((band.triu(offset - window + 1) if window else band) & kept[:, None])[:, None]


def assert_same_attention(mask: Tensor, window: int) -> bool:
    """Whether a pattern was found. If so, it must give what the mask does."""
    pattern = find_pattern(mask, window)
    if pattern is None:
        return False
    batch, _, queries, keys = mask.shape
    q = torch.randn(batch, 4, queries, 64, device=mask.device).half()
    k, v = torch.randn(2, batch, 2, keys, 64, device=mask.device).half()
    expected = functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask, enable_gqa=True
    )
    result = attend_by_pattern(q, k, v, 0.125, pattern)
    assert result.is_contiguous()
    torch.testing.assert_close(result.transpose(1, 2).double(), expected.nan_to_num(0), rtol=0, atol=0.005)
    return True


def test_padding_caches_and_windows_are_recognised(device: str) -> None:
    tokens = torch.arange(12, device=device)
    left, right = (
        tokens >= torch.tensor([[0], [5]], device=device),
        tokens < torch.tensor([[12], [3]], device=device),
    )
    for window in (0, 4):
        for kept, queries, offset in [
            (left, 12, 0),
            (right, 12, 0),
            (left, 3, 9),
            (left, 3, 6),
            (right, 1, 11),
        ]:
            assert assert_same_attention(causal_mask(kept, queries, offset, window), window), (
                queries,
                offset,
            )
        assert assert_same_attention(causal_mask(left[:1], 3, 6, window), window)
    assert assert_same_attention(right[:, None, None].expand(-1, 1, 5, -1), 0)


def test_no_mask_is_taken_for_another(simulated: object) -> None:
    draw, found = random.Random(1), []
    for _ in range(100):
        queries, keys, window = draw.randint(1, 4), draw.randint(1, 6), draw.choice([0, 2])
        mask = causal_mask(torch.rand(2, keys) < 0.8, queries, draw.randint(-1, keys), window)
        found.append(assert_same_attention(mask ^ (torch.rand(mask.shape) < 0.05), window))
    assert 20 < sum(found) < 80


def test_no_mask_is_summarised_as_another(simulated: SimulatedGpu) -> None:
    draw = random.Random(1)
    for _ in range(300):
        queries, keys = draw.randint(1, 4), draw.randint(1, 6)
        first, end = torch.randint(keys + 1, (2, 2, 1)).sort(0).values
        kept = (torch.arange(keys) >= first * draw.randint(0, 1)) & (torch.arange(keys) < end)
        mask = causal_mask(kept, queries, draw.choice([0, keys - queries, keys]), draw.choice([0, 2]))
        mask = mask ^ (torch.rand(mask.shape) < 0.02)
        q, (k, v) = torch.randn(2, 1, queries, 64).half(), torch.randn(2, 2, 1, keys, 64).half()
        expected = functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask)
        result = masked_attention(q, k, v, None, mask, *summarise(mask))
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=0.005)
    assert 100 < len(simulated.launches) < 280


def small_model(kind: str, device: str, **options: Any) -> Any:
    transformers = pytest.importorskip("transformers", minversion="5")
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=100,
        intermediate_size=256,
        num_hidden_layers=2,
        initializer_range=0.1,
        **sizes,
        **options,
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=tilehound.register_transformers(), dtype=torch.float16
    )
    return model.to(device).eval()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_model_generates_as_with_sdpa(device: str, kind: str, cache: str) -> None:
    model = small_model(kind, device, **({"sliding_window": 6} if kind == "mistral" else {}))
    prompts = torch.randint(3, 100, (2, 9), device=device)
    for padding in (0, 4):
        kept = torch.arange(9, device=device) >= torch.tensor([[0], [padding]], device=device)
        logits = {}
        for name, own in (("sdpa", 0), ("tilehound", 6)):
            model.set_attn_implementation(name)
            with counting(own=own):
                output = model.generate(
                    prompts,
                    attention_mask=kept.long(),
                    max_new_tokens=3,
                    prefix_allowed_tokens_fn=lambda *_: [7],
                    cache_implementation=cache,
                    disable_compile=True,
                    pad_token_id=0,
                    output_logits=True,
                    return_dict_in_generate=True,
                )
            logits[name] = torch.stack(output.logits)
        torch.testing.assert_close(logits["tilehound"], logits["sdpa"], rtol=0, atol=0.05)


@torch.no_grad()
def test_a_compiled_model_keeps_the_kernel_and_other_masks_go_to_sdpa(device: str) -> None:
    model, prompt = small_model("llama", device), torch.randint(3, 100, (1, 8), device=device)
    with counting(own=2):
        torch.compile(model, backend="eager", fullgraph=True)(prompt)
    two_documents = torch.arange(8, device=device)[None] % 4
    with counting(fallback=2, fallback_mask=2):
        model(prompt, attention_mask=torch.rand(1, 1, 8, 8, device=device) < 0.9)
    with counting(own=2):
        packed = model(prompt, position_ids=two_documents, use_cache=False).logits
    torch.testing.assert_close(packed[:, 4:], model(prompt[:, 4:]).logits, rtol=0, atol=0.05)


def test_what_sdpa_would_drop_is_refused() -> None:
    pytest.importorskip("transformers", minversion="5")
    q = torch.ones(1, 2, 3, 64)
    with pytest.raises(NotImplementedError, match="sparse"):
        _attention(torch.nn.Module(), q, q, q, None, indices=torch.ones(2))


def test_a_model_that_adds_its_mask_to_the_logits_is_refused() -> None:
    transformers = pytest.importorskip("transformers", minversion="5")
    config = transformers.AutoConfig.for_model("bloom", vocab_size=100, hidden_size=64, n_head=4, n_layer=1)
    name = tilehound.register_transformers()
    assert transformers.AutoModel.from_config(config).config._attn_implementation == "eager"
    with pytest.raises(NotImplementedError, match="BloomModel cannot"):
        transformers.AutoModel.from_config(config, attn_implementation=name)


@torch.no_grad()
def test_queries_that_a_model_drops_midway_stay_causal(device: str) -> None:
    if not hasattr(pytest.importorskip("transformers", minversion="5"), "Gemma4TextConfig"):
        pytest.skip("this transformers has no Gemma 4")
    model = small_model(
        "gemma4_text",
        device,
        global_head_dim=64,
        vocab_size_per_layer_input=100,
        hidden_size_per_layer_input=8,
        num_kv_shared_layers=1,
        layer_types=["full_attention"] * 2,
    )
    prompt = torch.randint(3, 100, (1, 9), device=device)
    expected = model(prompt).logits[:, -3:]
    torch.testing.assert_close(model(prompt, logits_to_keep=3).logits, expected, rtol=0, atol=0.25)


def test_queries_shared_by_a_batch_go_to_sdpa(device: str) -> None:
    pytest.importorskip("transformers", minversion="5")
    q, k = torch.randn(1, 2, 3, 64, device=device).half(), torch.randn(4, 2, 5, 64, device=device).half()
    with counting(fallback=1, fallback_mask=1):
        result, _ = _attention(torch.nn.Module(), q, k, k, None, is_causal=False)
    torch.testing.assert_close(result.transpose(1, 2), functional.scaled_dot_product_attention(q, k, k))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_edited_between_two_passes_is_read_again(device, mode):
    transformers = pytest.importorskip("transformers")
    from transformers.masking_utils import AttentionMaskInterface

    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, attn_implementation=tilehound.register_transformers()
    )
    model = transformers.LlamaModel(config).to(device, torch.bfloat16)
    tokens = torch.randint(64, (2, 12), device=device)
    kept = torch.arange(12, device=device) >= torch.tensor([[0], [2]], device=device)
    with mode():
        make = AttentionMaskInterface()["tilehound"]
        mask = make(batch_size=2, q_length=12, kv_length=12, attention_mask=kept, device=device)
        before = model(tokens, attention_mask=mask).last_hidden_state
        mask.data[1, :, :, :6] = False
        with counting(own=2):
            after = model(tokens, attention_mask=mask).last_hidden_state
        expected = model(tokens, attention_mask=mask.clone()).last_hidden_state  # It goes to "sdpa".
    assert not torch.equal(before[1, 6:], after[1, 6:])
    torch.testing.assert_close(after[:, 6:], expected[:, 6:], rtol=0.03, atol=0.03)
