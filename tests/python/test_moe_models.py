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
# The real widths, with fewer experts.
REAL = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 16},
    "deepseek_v3": DEEPSEEK,
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def block_of(kind, device, **sizes):
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=1, experts_implementation="grouped_mm", **sizes
    )
    with torch.device("meta"):
        block = transformers.AutoModel.from_config(config).layers[0].mlp.bfloat16()
    for name, tensor in block.to_empty(device=device).state_dict().items():
        tensor.normal_(0, 0.1 if name.endswith("bias") else 2 * config.hidden_size**-0.5)
    return block.eval()


def first(result):
    return (result[0] if isinstance(result, tuple) else result)[0].float()


def assert_as_good_as_stock(block, tokens):
    """On the tokens that have the same experts in both types."""
    router = block.router if hasattr(block, "router") else block.gate
    x = torch.randn(1, tokens, router.weight.shape[1], device=router.weight.device).bfloat16()
    exact = copy.deepcopy(block).float()
    exact.experts.config._experts_implementation_internal = "eager"
    chosen = []
    for each in (router, exact.router if hasattr(block, "router") else exact.gate):
        each.register_forward_hook(lambda _, __, result: chosen.append(result[2].sort().values))
    expected, stock = first(exact(x.float())), first(block(x))
    tilehound.optimize(block)
    before = tilehound.stats()["own"]
    result = first(block(x))
    assert tilehound.stats()["own"] >= before + 2
    clear = ((chosen[0] == chosen[1]) & (chosen[0] == chosen[2])).all(1)
    assert clear.float().mean() > 0.7
    assert (result - expected)[clear].norm() <= 2 * (stock - expected)[clear].norm()


@pytest.mark.parametrize("kind", KINDS)
def test_a_block_is_routed_and_computed_by_one_call_each(simulated, kind):
    assert_as_good_as_stock(block_of(kind, "cpu", **SMALL, **KINDS[kind]), 40)
    routing, layer = (call for call in simulated.launches if hasattr(call, "expert_ids"))
    assert (routing.sigmoid, layer.transposed) == (kind == "deepseek_v3", kind == "gpt_oss")


@pytest.mark.parametrize("kind", REAL)
def test_a_block_of_the_real_widths_is_as_good_as_stock(cuda, kind):
    assert_as_good_as_stock(block_of(kind, cuda, **REAL[kind]), 200)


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


def test_a_router_that_computes_something_else_is_left_alone(simulated, monkeypatch):
    block = block_of("mixtral", "cpu", **SMALL)
    kind, stock_forward = type(block.gate), type(block.gate).forward

    def halved(self, hidden_states):
        logits, weights, ids = stock_forward(self, hidden_states)
        return logits, weights / 2, ids

    halved.__module__ = kind.__module__
    monkeypatch.setattr(kind, "forward", halved)
    assert type(tilehound.optimize(block).gate) is kind
