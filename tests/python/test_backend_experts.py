"""torch.compile(backend="tilehound") on mixtures of experts that `optimize` has not seen."""

import copy

import pytest
import torch
from simulated_moe import plain_moe
from torch.nn import functional

import tilehound
from tilehound import _backend

transformers = pytest.importorskip("transformers", minversion="5.17")

SIZES = {"hidden_size": 64, "intermediate_size": 40, "moe_intermediate_size": 24, "num_hidden_layers": 1}


def experts_of(kind, implementation, device="cpu"):
    config = transformers.AutoConfig.for_model(kind, **SIZES, num_local_experts=6, num_experts=6)
    with torch.device("meta"):
        experts = transformers.AutoModel.from_config(config).layers[0].mlp.experts.bfloat16()
    experts.config._experts_implementation_internal = implementation
    for tensor in experts.to_empty(device=device).requires_grad_(False).parameters():
        tensor.normal_(0, 0.5)
    return experts


def routed(tokens, top=3, device="cpu", dtype=torch.bfloat16, experts=6):
    weights, ids = torch.rand(tokens, experts, device=device).topk(top)
    return torch.randn(tokens, 64, device=device).bfloat16(), ids, weights.to(dtype)


def assert_as_good_as_stock(result, experts, x, ids, weights):
    exact = copy.deepcopy(experts).double()
    exact.config._experts_implementation_internal = "batched_mm"
    truth = exact(x.double(), ids, weights.double())
    assert result.dtype == x.dtype
    assert (result - truth).norm() <= 2 * (experts(x, ids, weights) - truth).norm()


def layers(gpu):
    return [call for call in gpu.launches if hasattr(call, "expert_ids")]


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize(
    ("kind", "tokens", "top", "dtype"),
    [
        ("qwen3_moe", 10, 3, torch.bfloat16),
        ("mixtral", 1, 2, torch.float32),
        ("gpt_oss", 7, 1, torch.bfloat16),
    ],
)
def test_a_layer_of_transformers_is_one_call(simulated, uncompiled, kind, tokens, top, dtype, implementation):
    experts, inputs = experts_of(kind, implementation), routed(tokens, top, dtype=dtype)
    assert_as_good_as_stock(torch.compile(experts, backend="tilehound")(*inputs), experts, *inputs)
    assert len(layers(simulated)) == len(simulated.launches) == 1
    assert tilehound.coverage().own == 1


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_another_gpus_experts_add_nothing(simulated, uncompiled, implementation):
    experts, (x, ids, weights) = experts_of("gpt_oss", implementation), routed(9, experts=12)
    experts._is_expert_parallel = True
    inputs = x, ids.clamp(max=6), weights * (ids < 6)
    assert_as_good_as_stock(torch.compile(experts, backend="tilehound")(*inputs), experts, *inputs)
    assert len(layers(simulated)) == 1


@pytest.mark.parametrize(("kind", "implementation"), [("gpt_oss", "grouped_mm"), ("qwen3_moe", "batched_mm")])
def test_inductor_compiles_two_layers_for_any_number_of_tokens(device, kind, implementation):
    experts = experts_of(kind, implementation, device)

    def twice(x, scores):
        weights, ids = (scores + 0 * x[:, :1]).topk(3)
        inner = experts(x, ids, weights) / 16
        return experts(inner, ids, weights), inner, ids, weights

    compiled = torch.compile(twice, backend="tilehound", fullgraph=True)
    for tokens in (10, 33):
        inputs = torch.randn(tokens, 64, device=device).bfloat16(), torch.rand(tokens, 6, device=device)
        for each in inputs:
            torch._dynamo.mark_dynamic(each, 0)
        before = tilehound.stats()["own"]
        result, *operands = compiled(*inputs)
        assert tilehound.stats()["own"] == before + 2
        assert_as_good_as_stock(result, experts, *operands)


def test_a_layer_that_learns_keeps_what_its_gradients_need(simulated, uncompiled):
    experts, inputs = experts_of("qwen3_moe", "grouped_mm").requires_grad_(), routed(16)
    torch.compile(experts, backend="tilehound")(*inputs)
    assert not layers(simulated)


def by_hand(x, gate_up, down, ids, weights, flaw=None):
    chosen, order = ids.flatten().sort(descending=flaw == "descending")
    ends = chosen.float().histc(6, 0, 6 if flaw == "bins" else 5).cumsum(0, dtype=torch.int32)
    rows = x[order % len(x) if flaw == "tokens" else order // 3]
    product = torch._grouped_mm(rows, gate_up.mT, ends)
    gate, up = product[:, :24], product[:, 24:]
    if flaw == "halves":
        gate, up = up, gate
    if flaw == "limits":
        gate, up = gate.clamp(max=1), up.clamp(-2, 2)
    rows = torch._grouped_mm(functional.gelu(gate) * up, down.mT, ends)
    if flaw == "mask":
        rows = rows.masked_fill((chosen >= 4)[:, None], 0)
    rows = rows * weights.flatten()[chosen if flaw == "weights" else order, None]
    rows = rows[order] if flaw == "order" else torch.empty_like(rows).index_copy(0, order, rows)
    return (rows.view(3, -1, 64).sum(0) if flaw == "sum" else rows.view(-1, 3, 64).sum(1)), (
        product if flaw == "kept" else None
    )


@pytest.mark.parametrize(
    "flaw", ["descending", "bins", "tokens", "halves", "limits", "mask", "weights", "order", "sum", "kept"]
)
def test_what_only_looks_like_a_layer_is_left(simulated, uncompiled, flaw):
    experts, (x, ids, weights) = experts_of("qwen3_moe", "grouped_mm"), routed(10)
    torch.compile(by_hand, backend="tilehound")(
        x, experts.gate_up_proj, experts.down_proj, ids, weights, flaw
    )
    assert not layers(simulated)


@pytest.mark.parametrize("flaw", [None, "any number of experts", "a sum of integers"])
def test_a_batched_layer_by_hand_is_taken_unless_it_differs(simulated, uncompiled, flaw):
    def batched(x, gate_up, down, ids, weights):
        gate, up = (gate_up[ids].bmm(x[..., None]).squeeze(2)).chunk(2, 1)
        rows = down[ids].bmm((functional.silu(gate) * up)[..., None]).view(-1, 1, 64) * weights[..., None]
        return rows.sum(1, dtype=torch.int32 if flaw == "a sum of integers" else None).to(x.dtype)

    experts, (x, ids, weights) = experts_of("qwen3_moe", "batched_mm"), routed(10, top=1)
    stacks = [each.detach() for each in experts.parameters()]
    for each in stacks * (flaw == "any number of experts"):
        torch._dynamo.mark_dynamic(each, 0)
    torch.compile(batched, backend="tilehound")(x, *stacks, ids.flatten(), weights)
    assert len(layers(simulated)) == (flaw is None)


def test_a_layer_by_hand_is_tuned_and_run(simulated, uncompiled, monkeypatch):
    experts, (x, ids, weights) = experts_of("qwen3_moe", "grouped_mm"), routed(10)
    operands, problems = (x, experts.gate_up_proj, experts.down_proj, ids, weights), []
    monkeypatch.setattr(_backend, "tune", problems.extend)
    result, _ = torch.compile(by_hand, backend="tilehound", options={"tune": True})(*operands)
    expected = plain_moe(*operands, "geglu")
    assert (result - expected).norm() < 0.01 * expected.norm()
    assert len(layers(simulated)) == 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # Tuning then only predicts.
    (row,) = tilehound.tune([each for each in problems if each.startswith("moe")], candidates=1)
    assert (row["tokens"], row["top"], row["intermediate"], row["activation"]) == (10, 3, 24, "geglu")
