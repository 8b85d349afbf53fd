"""optimize and coverage, on tiny models of transformers, diffusers and PEFT."""

import copy
import pickle
from typing import Any

import pytest
import torch
from checks import counting
from torch import Tensor, nn

import tilehound

transformers = pytest.importorskip("transformers", minversion="5")

SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 96}
GROUPED = {"num_key_value_heads": 1, "head_dim": 64, "intermediate_size": 128}
# Every expert is chosen, since rounding may break a router's near tie either way.
EXPERTS = {**GROUPED, "num_local_experts": 4, "num_experts_per_tok": 4}
KINDS: dict[str, dict[str, Any]] = {
    "llama": GROUPED,
    "gpt2": {},
    "falcon": {},
    "bloom": {},
    "mixtral": EXPERTS,
    "gpt_oss": {**EXPERTS, "sliding_window": 4},
    "gemma2": {**GROUPED, "sliding_window": 4, "attn_logit_softcapping": 0.5},
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def decoder(kind: str, device: str, **options: Any) -> Any:
    config = transformers.AutoConfig.for_model(kind, **SIZES, **KINDS[kind], initializer_range=0.1, **options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()


def in_fp32(model: Any) -> Any:
    exact = copy.deepcopy(model).float()
    if hasattr(exact, "set_attn_implementation"):
        exact.set_attn_implementation("eager")  # "sdpa" may drop a cap.
    return exact


def assert_as_good(result: Tensor, stock: Tensor, exact: Tensor) -> None:
    assert (result.dtype, result.shape) == (stock.dtype, stock.shape)
    assert (result - exact).norm() <= 2 * (stock - exact).norm()


def padded(device: str) -> dict[str, Tensor]:
    kept = torch.arange(7, device=device) >= torch.tensor([[0], [3]], device=device)
    return {"input_ids": torch.randint(3, 96, (2, 7)).to(device), "attention_mask": kept.long()}


@pytest.mark.parametrize(
    ("kind", "own", "attention_is_left"),
    [
        ("llama", 15, False),
        ("gpt2", 11, False),
        ("falcon", 9, True),
        ("bloom", 9, True),
        ("mixtral", 15, False),
        ("gpt_oss", 15, False),
        ("gemma2", 15, False),
    ],
)
def test_a_decoder_stays_right_and_keeps_its_parameters(device, kind, own, attention_is_left):
    model, inputs = decoder(kind, device), padded(device)
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "bias")):
            parameter.normal_(0, 0.5)
    kept, exact = inputs["attention_mask"].bool(), in_fp32(model)
    stock = copy.deepcopy(exact).bfloat16()(**inputs).logits
    before = [(name, id(each), each.data_ptr()) for name, each in model.named_parameters()]

    assert tilehound.optimize(tilehound.optimize(model)) is model
    assert [(name, id(each), each.data_ptr()) for name, each in model.named_parameters()] == before
    with counting(own=own):
        result = model(**inputs).logits
    assert_as_good(result[kept], stock[kept], exact(**inputs).logits[kept])
    assert torch.equal(pickle.loads(pickle.dumps(model))(**inputs).logits, result)
    report = tilehound.coverage(model)
    assert report.own > 0.95
    assert any("keeps its attention" in note for note in report.notes) == attention_is_left


def test_attention_with_a_bias_stays_as_it_is():
    model = tilehound.optimize(
        transformers.T5Model(transformers.T5Config(num_layers=1, vocab_size=8)).bfloat16()
    )
    assert model.config._attn_implementation != "tilehound"


@pytest.mark.parametrize("kind", ["gemma2", "mixtral"])
def test_gradients_stay_right_and_attention_runs_both_its_passes(simulated, kind):
    stock, inputs = in_fp32(decoder(kind, "cpu")), {"input_ids": torch.randint(96, (2, 7))}
    model = tilehound.optimize(decoder(kind, "cpu"))
    model.load_state_dict(stock.state_dict())
    with torch.enable_grad():
        for each in (model, stock):
            each(**inputs, labels=inputs["input_ids"]).loss.backward()
    attentions = [call for call in simulated.launches if getattr(call, "lse", None)]
    assert [hasattr(call, "dq") for call in attentions] == [False, False, True, True]
    for own, exact in zip(model.parameters(), stock.parameters(), strict=True):
        assert (own.grad - exact.grad).norm() < 0.2 * exact.grad.norm()


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma2"])
def test_caps_and_sinks_survive_a_mask_that_a_compiler_hides(simulated, kind):
    model, inputs = tilehound.optimize(decoder(kind, "cpu")), padded("cpu")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    result, expected = (each(**inputs).logits[:, -1] for each in (compiled, model))
    assert (result - expected).norm() < 0.03 * expected.norm()


def test_a_model_that_gave_its_attention_weights_still_does(simulated):
    model, inputs = decoder("gpt_oss", "cpu"), padded("cpu")
    expected = model(**inputs, output_attentions=True).attentions
    result = tilehound.optimize(model)(**inputs, output_attentions=True).attentions
    torch.testing.assert_close(result, expected, atol=0.05, rtol=0)


def generated_logits(model: Any, inputs: dict[str, Tensor], **options: Any) -> Tensor:
    output = model.generate(
        **inputs,
        max_new_tokens=4,
        prefix_allowed_tokens_fn=lambda *_: [7],
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(output.logits)


@pytest.mark.parametrize("gap", [False, True])
def test_compiled_decoding_takes_a_static_cache_and_padding(device, gap, monkeypatch):
    monkeypatch.setattr("tilehound._decode.stock.MODELS", {})  # As for one without a fused step.
    model, inputs = decoder("llama", device), padded(device)
    inputs["attention_mask"][0, 2] = not gap
    stock, exact = (generated_logits(each, inputs) for each in (model, in_fp32(model)))
    graphs = []

    def backend(graph, inputs, **options):
        graphs.append(graph.code)
        return (
            torch._inductor.compile(graph, inputs, {"triton.cudagraphs": True}) if device == "cuda" else graph
        )

    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    result = generated_logits(
        tilehound.optimize(model), inputs, cache_implementation="static", compile_config=config
    )
    assert_as_good(result, stock, exact)
    assert [code.count("ops.tilehound.attention") for code in graphs] == [0 if gap else 2]


def test_a_long_prompt_leaves_plain_products_to_pytorch(simulated):
    model = tilehound.optimize(decoder("gpt2", "cpu"))
    with counting(own=2, fallback=9, fallback_untuned=9):
        model(torch.randint(96, (1, 40)))


def test_adapters_work_whether_they_come_before_or_after(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "gate_proj"], init_lora_weights=False)
    base, inputs = decoder("llama", device), {"input_ids": padded(device)["input_ids"]}
    stock = peft.get_peft_model(copy.deepcopy(base), config, autocast_adapter_dtype=False).eval()
    after = peft.get_peft_model(tilehound.optimize(base), config, autocast_adapter_dtype=False).eval()
    after.load_state_dict(stock.state_dict())
    for model in (tilehound.optimize(copy.deepcopy(stock)), after):
        assert_as_good(*(each(**inputs).logits for each in (model, stock, in_fp32(stock))))
        assert tilehound.coverage(model).own > 0.9


def fill_fp8(module: nn.Module, name: str) -> Tensor:
    """Returns the weight that it then stands for."""
    weight, scales = getattr(module, name), getattr(module, f"{name}_scale_inv")
    weight.copy_(torch.randn(weight.shape))
    scales.uniform_(0.02, 0.1)
    return weight.float() * scales.repeat_interleave(128, -1).repeat_interleave(128, -2)


def test_fp8_layers_and_experts_run_on_their_scales(device):
    from transformers.integrations import finegrained_fp8

    config = transformers.MixtralConfig(**SIZES, **EXPERTS, experts_implementation="grouped_mm")
    kind = transformers.integrations.use_experts_implementation(
        type("Experts", (finegrained_fp8.FP8Experts,), {}),
        experts_interface=finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS,
    )
    layer, experts = finegrained_fp8.FP8Linear(256, 128, (128, 128)), kind(config, (128, 128))
    weight, gate_up, down = (
        fill_fp8(layer, "weight"),
        *(fill_fp8(experts, f"{n}_proj") for n in ("gate_up", "down")),
    )
    assert tilehound.coverage(tilehound.optimize(nn.ModuleList([layer, experts]).to(device))).own == 1

    x, chosen, shares = torch.randn(5, 256).bfloat16(), torch.rand(5, 5).topk(2).indices, torch.rand(5, 2)
    x[0] = 0
    with counting(own=2):
        result = experts(layer(x.to(device)), chosen.to(device), shares.to(device)).cpu()
    gate, up = torch.einsum("tk,tenk->ten", x.float() @ weight.T, gate_up[chosen % 4]).chunk(2, -1)
    each = torch.einsum("tek,tenk->ten", nn.functional.silu(gate) * up, down[chosen % 4])
    exact = (each * (shares * (chosen < 4))[..., None]).sum(1)  # Expert 4 is another GPU's.
    assert (result - exact).norm() < 0.1 * exact.norm()


def test_a_pipelines_attention_is_taken_eager_and_compiled(device):
    diffusers = pytest.importorskip("diffusers")
    sizes = {
        "num_attention_heads": 1,
        "attention_head_dim": 64,
        "ffn_dim": 64,
        "text_dim": 32,
        "num_layers": 1,
    }
    model = diffusers.WanTransformer3DModel(**sizes).to(device, torch.bfloat16).eval()
    inputs = torch.randn(1, 16, 2, 8, 8), torch.tensor([500.0]), torch.randn(1, 20, 32)

    def run(model):
        return model(*(each.to(device, model.dtype) for each in inputs)).sample

    stock, exact = run(model), run(copy.deepcopy(model).float())
    pipeline = diffusers.WanPipeline(None, None, None, diffusers.FlowMatchEulerDiscreteScheduler(), model)
    assert tilehound.optimize(pipeline) is pipeline
    assert not tilehound.coverage(pipeline).notes
    assert_as_good(run(copy.deepcopy(model)), stock, exact)
    with counting(own=2):
        assert_as_good(run(torch.compile(model, backend="eager", fullgraph=True)), stock, exact)
    skipping = diffusers.hooks.layer_skip.AttentionScoreSkipFunctionMode()
    with counting(fallback=2), skipping:
        run(model)


def test_a_model_that_is_not_on_a_gpu_runs_as_before():
    for kind in ("llama", "mixtral", "gpt2"):
        model, inputs = decoder(kind, "cpu"), padded("cpu")
        expected = model(**inputs).logits
        torch.testing.assert_close(tilehound.optimize(model)(**inputs).logits, expected)


def test_what_was_left_is_named_and_warned_of():
    class Packed(nn.Module):
        in_features = out_features = 32

    model = nn.Sequential(nn.Linear(16, 16), Packed(), nn.Embedding(999, 16)).half()
    for door in (tilehound.patch, tilehound.optimize):
        with pytest.warns(RuntimeWarning, match="80.0% left: Packed layers were not replaced"):
            door(model)
    assert tilehound.coverage(model) == (0.2, {"Packed layers were not replaced": 0.8}, [])
    with pytest.raises(TypeError, match="not str"):
        tilehound.optimize("llama")
