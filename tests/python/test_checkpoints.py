"""Quantised checkpoints, from loading to saving. checkpoints/make.py says how each was written."""

import copy
import json
import pickle
import shutil
from pathlib import Path
from typing import Any

import pytest
import torch
from checks import counting
from state_checks import assert_same_tensors
from torch import Tensor

import tilehound
from tilehound._quantized.layer import PackedLinear

transformers = pytest.importorskip("transformers", minversion="5")
safetensors = pytest.importorskip("safetensors.torch")

FOLDER = Path(__file__).parent / "checkpoints"
TOKENS = torch.tensor([[3, 14, 1, 5]])
FORMATS = {
    **dict.fromkeys(("awq", "gptq", "gptq_act_order", "gptqmodel", "modelopt_int4_awq"), "int4"),
    **dict.fromkeys(("compressed_int4", "compressed_int4_zeros", "compressed_act_order"), "int4"),
    **dict.fromkeys(("compressed_fp8", "compressed_fp8_block", "compressed_2of4_fp8", "modelopt_fp8"), "fp8"),
    **dict.fromkeys(("compressed_nvfp4", "modelopt_nvfp4"), "nvfp4"),
    **{"compressed_mxfp4": "mxfp4", "compressed_2of4": "2:4"},
}


@pytest.fixture(autouse=True)
def registered():
    tilehound.register_checkpoints()
    with torch.no_grad():
        yield


def load(folder: Path, device: str = "cpu", **options: Any) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map=device, output_loading_info=True, **options
    )
    assert not any(report.values())
    return model


def tensors_of(folder: Path) -> dict[str, Tensor]:
    return safetensors.load_file(folder / "model.safetensors")


def config_of(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_text())


def edited(name: str, folder: Path, tensors: dict[str, Tensor] | None = None, **stated: Any) -> Path:
    folder = Path(shutil.copytree(FOLDER / name, folder / name))
    config = config_of(folder)
    config["quantization_config"] |= stated
    (folder / "config.json").write_text(json.dumps(config))
    if tensors is not None:
        safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_close(result: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    error = (
        result.float().cpu().flatten() - expected.float().cpu().flatten()
    ).norm() / expected.float().norm().cpu()
    assert error < (0.004 if dtype == torch.float16 else 0.03)


def assert_as_its_tool(model: Any, name: str, dtype: torch.dtype | None = None) -> None:
    expected = torch.tensor(json.loads((FOLDER / name / "logits.json").read_text()))
    assert_close(model(TOKENS.to(model.device)).logits, expected, dtype or model.dtype)


@pytest.mark.parametrize("name", FORMATS)
def test_a_checkpoint_computes_what_its_tool_does_and_is_saved_as_it_was(name, device, tmp_path):
    model = tilehound.optimize(load(FOLDER / name, device))
    layer = model.model.layers[0].mlp.down_proj
    assert isinstance(layer, PackedLinear)
    assert (layer.packed.format, layer.packed.device.type) == (FORMATS[name], device)
    assert not [key for key, _ in layer.named_parameters()]
    assert tilehound.coverage(model).own == 1
    assert_as_its_tool(model, name)

    model.save_pretrained(tmp_path)
    assert_same_tensors(tensors_of(tmp_path), tensors_of(FOLDER / name))
    assert config_of(tmp_path)["quantization_config"] == config_of(FOLDER / name)["quantization_config"]


@pytest.mark.parametrize("name", ["awq", "gptq_act_order", "compressed_nvfp4"])
def test_a_gated_pair_is_one_launch(name, device):
    model = load(FOLDER / name).to(device)
    mlp, x = model.model.layers[0].mlp, torch.randn(3, 64, dtype=model.dtype, device=device)
    with counting(own=3):
        expected = mlp(x)
    tilehound.optimize(model)
    with counting(own=2):
        assert_close(mlp(x), expected, model.dtype)


def test_a_compiled_model_has_one_graph_with_the_fused_pair(device):
    model, products = tilehound.optimize(load(FOLDER / "gptq_act_order", device)), []

    def backend(graph, _):
        products.extend(node for node in graph.graph.nodes if "packed_product" in str(node.target))
        return graph

    mlp, x = model.model.layers[0].mlp, torch.randn(3, 64, dtype=model.dtype, device=device)
    assert torch.equal(torch.compile(mlp, backend=backend, fullgraph=True)(x), mlp(x))
    assert len(products) == 2


def test_cuda_graphs_replay_a_model_and_see_a_state_that_is_loaded_later(cuda):
    model = tilehound.optimize(load(FOLDER / "awq", cuda))
    mlp, x = model.model.layers[0].mlp, torch.randn(3, 64, dtype=model.dtype, device=cuda)
    before, graph = mlp(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = mlp(x)
    mlp.down_proj.load_state_dict({"scales": 2 * mlp.down_proj.state_dict()["scales"]}, strict=False)
    graph.replay()
    assert_close(y, 2 * before, model.dtype)


@pytest.mark.parametrize("name", ["gptq_act_order", "modelopt_int4_awq"])
def test_copies_and_pickles_are_whole_models(name, device):
    model = tilehound.optimize(load(FOLDER / name, device))
    for twin in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model).cpu().to(device),
    ):
        assert_as_its_tool(twin, name)
        assert_same_tensors(twin.state_dict(), tensors_of(FOLDER / name))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_another_type_changes_no_quantised_tensor(dtype, device):
    stored = {key: each for key, each in tensors_of(FOLDER / "gptq").items() if "_proj" in key}
    for model in (load(FOLDER / "gptq", device, dtype=dtype), load(FOLDER / "gptq", device).to(dtype)):
        assert_as_its_tool(model, "gptq", dtype)
        assert_same_tensors({key: model.state_dict()[key] for key in stored}, stored)
    assert ("packed layers need a 16-bit type" in tilehound.coverage(model).left) == (dtype == torch.float32)


def test_a_state_dict_loads_in_the_checkpoints_format():
    model, stored = load(FOLDER / "awq"), tensors_of(FOLDER / "awq")
    model.load_state_dict({key: torch.zeros_like(each) for key, each in stored.items()})
    assert not model.model.layers[0].mlp.up_proj.weight.any()
    model.load_state_dict(stored)
    assert_as_its_tool(model, "awq")

    key = "model.layers.0.mlp.up_proj.qzeros"
    with pytest.raises(RuntimeError, match=r"up_proj: qzeros is \(1, 8\); expected \(2, 8\)"):
        model.load_state_dict(stored | {key: stored[key][:1]})
    del stored[key]
    with pytest.raises(RuntimeError, match=f"Missing key.*{key}"):
        model.load_state_dict(stored)


def test_gptqs_second_layout_holds_the_zero_points_themselves(tmp_path):
    tensors = tensors_of(FOLDER / "gptqmodel")
    tensors |= {key: each + 0x11111111 for key, each in tensors.items() if key.endswith("qzeros")}
    model = load(edited("gptqmodel", tmp_path, tensors, checkpoint_format="gptq_v2"))
    assert_as_its_tool(model, "gptqmodel")
    assert_same_tensors(model.state_dict(), tensors)


def test_a_model_without_a_head_loads_the_layers_that_it_has():
    body = transformers.AutoModel.from_pretrained(FOLDER / "awq")
    assert torch.equal(body(TOKENS).last_hidden_state, load(FOLDER / "awq").model(TOKENS).last_hidden_state)


def test_modelopts_own_file_is_read_where_the_config_says_nothing(tmp_path):
    folder = edited("modelopt_fp8", tmp_path)
    config = config_of(folder)
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_as_its_tool(transformers.LlamaForCausalLM.from_pretrained(folder), "modelopt_fp8")


def test_two_of_four_weights_that_are_stored_whole_are_found(tmp_path):
    sparse = load(FOLDER / "compressed_2of4")
    tensors = {key: each for key, each in sparse.state_dict().items() if "_proj" not in key}
    tensors |= {
        f"{key}.weight": each.weight.clone() for key, each in sparse.named_modules() if "_proj" in key
    }
    sparsity = {"format": "dense", "sparsity_structure": "2:4"}
    model = load(edited("compressed_2of4", tmp_path, tensors, sparsity_config=sparsity))
    assert model.model.layers[0].mlp.up_proj.packed.format == "2:4"
    assert not isinstance(model.lm_head, PackedLinear)
    assert_as_its_tool(model, "compressed_2of4")


def test_awqs_scales_of_an_activation_divide_it(tmp_path):
    tensors, name = tensors_of(FOLDER / "awq"), "model.layers.0.mlp"
    tensors[f"{name}.act_fn.scales"] = torch.full((64,), 4, dtype=torch.float16)
    tensors[f"{name}.down_proj.scales"] *= 4
    model = tilehound.optimize(load(edited("awq", tmp_path, tensors)))
    assert_as_its_tool(model, "awq")
    assert_same_tensors(model.state_dict(), tensors)


def test_a_bias_that_only_the_checkpoint_has_is_added(tmp_path):
    tensors, name = tensors_of(FOLDER / "gptq"), "model.layers.0.mlp.down_proj"
    tensors[f"{name}.bias"] += 3
    model = load(edited("gptq", tmp_path, tensors))
    assert model.get_submodule(name)(torch.zeros(64, dtype=torch.float16)).tolist() == [3] * 64
    assert_same_tensors(model.state_dict(), tensors)


@pytest.mark.parametrize(
    ("leaf", "tensor", "message"),
    [
        (
            "qweight",
            torch.zeros(4, 64, dtype=torch.int32),
            r"up_proj: qweight is \(4, 64\) .* expected \(8, 64\)",
        ),
        ("g_idx", torch.full((64,), 2, dtype=torch.int32), r"up_proj: g_idx\[0\] is 2"),
        ("lora_a", torch.zeros(2), "up_proj: it has a lora_a, which tilehound cannot apply"),
        ("qzeros", None, "up_proj: it has no qzeros"),
    ],
)
def test_a_malformed_layer_is_named(leaf, tensor, message, tmp_path):
    tensors = tensors_of(FOLDER / "gptq_act_order") | {f"model.layers.0.mlp.up_proj.{leaf}": tensor}
    tensors = {key: each for key, each in tensors.items() if each is not None}
    with pytest.raises(ValueError, match=message):
        load(edited("gptq_act_order", tmp_path, tensors))


def test_other_checkpoints_are_left_to_transformers_or_refused(tmp_path, monkeypatch):
    def stock(*_, **__):
        raise LookupError

    monkeypatch.setattr("transformers.quantizers.quantizer_gptq.GptqHfQuantizer.__init__", stock)
    with pytest.raises(LookupError):
        load(edited("gptq", tmp_path, bits=8))
    with pytest.raises(LookupError), pytest.warns(UserWarning, match="already has a `quantization_config`"):
        load(FOLDER / "gptq", quantization_config=transformers.GPTQConfig(bits=4))
    with pytest.raises(NotImplementedError, match="its algorithm is W8A8_SQ_PER_CHANNEL"):
        load(edited("modelopt_fp8", tmp_path, quant_algo="W8A8_SQ_PER_CHANNEL"))
    with pytest.raises(ValueError, match="cannot be offloaded"):
        load(FOLDER / "awq", {"model": "cpu", "lm_head": "disk"})


def test_lora_trains_over_packed_layers(device):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(load(FOLDER / "awq", device), peft.LoraConfig(target_modules=["q_proj"]))
    with torch.enable_grad():
        model(TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
    assert all(each.grad.any() for name, each in model.named_parameters() if "lora_B" in name)


def with_experts(name: str, kind: str, folder: Path) -> tuple[Path, Any]:
    """A checkpoint whose two experts are made of this one's MLP, and the same model with dense weights."""
    small, stored, mlp = load(FOLDER / name), tensors_of(FOLDER / name), "model.layers.0.mlp"
    block, layers = ("block_sparse_moe", ("w1", "w3", "w2")) if kind == "mixtral" else ("mlp", None)
    sources = [("gate_proj", "up_proj", "down_proj"), ("up_proj", "gate_proj", "down_proj")]
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "head_dim")
    config = transformers.AutoConfig.for_model(
        kind,
        **{
            size: getattr(small.config, size)
            for size in (*sizes, "num_attention_heads", "num_key_value_heads")
        },
        **{"num_local_experts": 2, "num_experts_per_tok": 2, "initializer_range": 0.2},
        moe_intermediate_size=small.config.intermediate_size,
    )
    dense = transformers.AutoModelForCausalLM.from_config(config, dtype=small.dtype)
    experts = dense.get_submodule(f"{mlp}.experts")
    for number, names in enumerate(sources):
        gate, up, down = (small.get_submodule(f"{mlp}.{each}").weight for each in names)
        experts.gate_up_proj[number], experts.down_proj[number] = torch.cat([gate, up]), down
    dense.save_pretrained(folder)
    tensors = {key: each for key, each in tensors_of(folder).items() if ".experts." not in key}
    for number, names in enumerate(sources):
        for source, target in zip(names, layers or sources[0], strict=True):
            prefix = f"model.layers.0.{block}.experts.{number}.{target}."
            found = {key: each for key, each in stored.items() if key.startswith(f"{mlp}.{source}.")}
            tensors |= {prefix + key.rpartition(".")[2]: each.clone() for key, each in found.items()}
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    stated = {"quantization_config": config_of(FOLDER / name)["quantization_config"]}
    (folder / "config.json").write_text(json.dumps(config_of(folder) | stated))
    return folder, dense


@pytest.mark.parametrize(
    ("name", "kind", "holder"),
    [
        ("awq", "qwen3_moe", "PackedExperts"),
        ("gptq", "mixtral", "PackedExperts"),
        ("gptq_act_order", "mixtral", "SeparateExperts"),
        ("modelopt_nvfp4", "qwen3_moe", "PackedExperts"),
        ("compressed_fp8", "mixtral", "PackedExperts"),
        ("compressed_fp8_block", "qwen3_moe", "PackedExperts"),
    ],
)
def test_experts_that_are_stored_one_by_one(name, kind, holder, device, tmp_path):
    folder, dense = with_experts(name, kind, tmp_path / "given")
    model = copy.deepcopy(tilehound.optimize(load(folder, device)))
    assert type(model.model.layers[0].mlp.experts).__name__ == holder
    assert tilehound.coverage(model).own > 0.95
    assert_close(model(TOKENS.to(device)).logits, dense.float()(TOKENS).logits, model.dtype)
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(tensors_of(tmp_path / "saved"), tensors_of(folder))


def test_gpt_oss_is_as_transformers_dequantises_it(device, tmp_path):
    config = transformers.GptOssConfig(
        **{"hidden_size": 96, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 16},
        **{
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "num_local_experts": 3,
            "num_experts_per_tok": 2,
        },
        initializer_range=0.2,
    )
    tensors = transformers.GptOssForCausalLM(config).bfloat16().state_dict()
    for key in [key for key in tensors if key.endswith("_proj")]:
        count, k, n = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(121, 126, (count, n, k // 32), dtype=torch.uint8)
        tensors[f"{key}_bias"].normal_()
    config.quantization_config, config.dtype = {"quant_method": "mxfp4"}, torch.bfloat16
    config.save_pretrained(tmp_path)
    safetensors.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})

    dense = load(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    model = tilehound.optimize(load(tmp_path, device))
    mlp, x = model.model.layers[0].mlp, torch.randn(1, 5, 96, dtype=torch.bfloat16)
    assert mlp.experts.packed_up.format == "mxfp4"
    assert_close(mlp(x.to(device))[0], dense.model.layers[0].mlp(x)[0], torch.bfloat16)
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(tensors_of(tmp_path / "saved"), tensors)


@pytest.mark.parametrize(
    "name", ["compressed_int4_zeros", "compressed_fp8", "compressed_nvfp4", "compressed_mxfp4"]
)
def test_optimize_repacks_what_compressed_tensors_loaded(name, device):
    pytest.importorskip("compressed_tensors")
    stated = transformers.CompressedTensorsConfig(**config_of(FOLDER / name)["quantization_config"])
    model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / name, quantization_config=stated)
    before = {key: each.clone() for key, each in model.state_dict().items()}
    tilehound.optimize(model.to(device))
    assert model.model.layers[0].mlp.up_proj.packed.format == FORMATS[name]
    assert_as_its_tool(model, name)
    assert_same_tensors(model.state_dict(), before)
