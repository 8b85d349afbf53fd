"""optimize on the blocks of experts that transformers builds."""

import copy

import pytest
import torch
from checks import counting
from torch import nn

import tilehound

transformers = pytest.importorskip("transformers", minversion="5.17")

SMALL = {"hidden_size": 64, "intermediate_size": 40, "moe_intermediate_size": 24, "num_experts_per_tok": 2}
DEEPSEEK = {"first_k_dense_replace": 0, "n_routed_experts": 16, "n_group": 4, "topk_group": 2}
KINDS = {
    "mixtral": {},
    "qwen3_moe": {"num_experts": 12},
    "gpt_oss": {"num_local_experts": 6},
    "deepseek_v3": DEEPSEEK,
}
# The defaults of these configs are Mixtral 8x7B's, Qwen3-30B-A3B's, gpt-oss's and DeepSeek-V3's.
REAL = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"norm_topk_prob": True, "head_dim": 128},
    "gpt_oss": {"num_local_experts": 16},
    "deepseek_v3": DEEPSEEK,
}
SMALL_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
VOCABULARY = 512


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def model_of(kind, device, **sizes):
    """With one layer, so that a token's logits depend on no other token's routing."""
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=1, vocab_size=VOCABULARY, experts_implementation="grouped_mm", **sizes
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # The experts are most of what the logits are made of.
    for name, tensor in model.state_dict().items():
        if "norm" not in name:
            gain = 2 if ".mlp." in name and "shared" not in name else 0.5
            tensor.normal_(0, 0.1 if name.endswith(("bias", "sinks")) else gain * config.hidden_size**-0.5)
    model.get_input_embeddings().weight.detach().normal_()
    return model.eval()


def block_of(kind, device, **sizes):
    return model_of(kind, device, **sizes, **SMALL_HEADS).model.layers[0].mlp


def router_of(block):
    return block.router if hasattr(block, "router") else block.gate


def logits_and_experts(model, calls):
    router, chosen = router_of(model.model.layers[0].mlp), []
    with router.register_forward_hook(lambda _, __, result: chosen.append(result[2].sort().values)):
        logits = [model(tokens[None], use_cache=False).logits[0].float() for tokens in calls]
    return torch.cat(logits), torch.cat(chosen)


def assert_as_good_as_stock(model, prompt, steps):
    """On a prompt, and on single tokens. A near tie shows as other experts than float32's, and is left
    out."""
    tokens = torch.randperm(VOCABULARY, device=model.device)
    passes = [tokens[:prompt]], tokens[:steps].split(1)
    exact = copy.deepcopy(model).float()
    exact.set_attn_implementation("eager")
    exact.config._experts_implementation_internal = "eager"
    references = [[logits_and_experts(each, calls) for each in (exact, model)] for calls in passes]
    block = tilehound.optimize(model).model.layers[0].mlp
    for calls, ((expected, right), (stock, of_stock)) in zip(passes, references, strict=True):
        result, own = logits_and_experts(model, calls)
        x = model.get_input_embeddings()(calls[0])
        with counting(own=2):  # The routing, and the whole layer.
            _, weights, ids = router_of(block)(x)
            block.experts(x, ids, weights)
        stock_ties, own_ties = ((each != right).any(1) for each in (of_stock, own))
        assert own_ties.sum() <= 2 * stock_ties.sum() + 4
        clear = ~(stock_ties | own_ties)
        assert clear.float().mean() > 0.5
        assert (result - expected)[clear].norm() <= 2 * (stock - expected)[clear].norm()


@pytest.mark.parametrize("kind", KINDS)
def test_a_block_is_routed_and_computed_by_one_call_each(simulated, kind):
    model = model_of(kind, "cpu", **SMALL, **SMALL_HEADS, **KINDS[kind])
    assert_as_good_as_stock(model, 40, 4)
    routing, layer = [call for call in simulated.launches if hasattr(call, "expert_ids")][-2:]
    assert (routing.sigmoid, layer.transposed) == (kind == "deepseek_v3", kind == "gpt_oss")


@pytest.mark.parametrize("kind", REAL)
def test_a_model_of_the_real_widths_gives_logits_as_good_as_stocks(cuda, kind):
    assert_as_good_as_stock(model_of(kind, cuda, **REAL[kind]), 200, 24)


def test_a_compiled_block_is_one_graph(simulated):
    block, x = (
        tilehound.optimize(block_of("gpt_oss", "cpu", **SMALL, **KINDS["gpt_oss"])),
        torch.randn(1, 3, 64).bfloat16(),
    )
    with counting(own=4):
        assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(x)[0], block(x)[0])


@pytest.mark.parametrize("changed_later", [False, True])
def test_an_activation_that_no_kernel_has_runs_between_two_products(simulated, changed_later):
    block, x = block_of("mixtral", "cpu", **SMALL), torch.randn(1, 9, 64).bfloat16()
    stock = copy.deepcopy(block)
    if changed_later:
        tilehound.optimize(block)
    block.experts.act_fn = stock.experts.act_fn = nn.Mish()
    if not changed_later:
        tilehound.optimize(block)
    with counting(own=3):
        torch.testing.assert_close(block(x), stock(x), atol=0.1, rtol=0.05)


def test_biases_of_another_type_are_left_to_the_stock_code(simulated):
    block, x = block_of("gpt_oss", "cpu", **SMALL, **KINDS["gpt_oss"]), torch.randn(5, 64).bfloat16()
    block.experts.down_proj_bias.data = block.experts.down_proj_bias.float()
    _, weights, ids = block.router(x)
    expected = block.experts(x, ids, weights)
    assert torch.equal(tilehound.optimize(block).experts(x, ids, weights), expected)


def test_experts_on_another_gpu_keep_the_default_that_generate_looks_for(simulated, monkeypatch):
    monkeypatch.setattr(tilehound._cuda, "is_hopper", lambda _: False)
    with pytest.warns(RuntimeWarning, match="MixtralExperts layers were not replaced"):
        block = tilehound.optimize(block_of("mixtral", "cpu", **SMALL))
    assert block.experts.config._experts_implementation == "grouped_mm"


def test_experts_that_have_become_float32_do_not_count_as_covered(simulated):
    experts = tilehound.optimize(block_of("mixtral", "cpu", **SMALL)).experts
    assert (tilehound.coverage(experts).own, tilehound.coverage(experts.float()).own) == (1, 0)


def test_a_config_may_give_each_layers_experts_per_token(simulated):
    sizes = {"hidden_size": 64, "intermediate_size": 40, "head_dim": 32, "num_experts": 4}
    block = tilehound.optimize(block_of("hunyuan_v1_moe", "cpu", **sizes, moe_topk=[2]))
    routed, shared, router = 2 * 3 * 40, 3 * 40, 4  # Weights for each input. The router's are float32.
    assert tilehound.coverage(block).own == pytest.approx((routed + shared) / (routed + shared + router))


def test_a_router_that_computes_something_else_is_left_alone(simulated, monkeypatch):
    block = block_of("mixtral", "cpu", **SMALL)
    kind, stock_forward = type(block.gate), type(block.gate).forward

    def halved(self, hidden_states):
        logits, weights, ids = stock_forward(self, hidden_states)
        return logits, weights / 2, ids

    halved.__module__ = kind.__module__
    monkeypatch.setattr(kind, "forward", halved)
    assert type(tilehound.optimize(block).gate) is kind
