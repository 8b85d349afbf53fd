"""Quantised checkpoints, from loading to saving. checkpoints/make.py says how each was written."""

import copy
import json
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from checkpoint_cases import (
    FOLDER,
    TOKENS,
    assert_close,
    assert_same_tensors,
    config_of,
    load,
    shapes_kept_by_training,
    tensors_of,
)
from checks import counting
from torch import Tensor

import tilehound
from tilehound._quantized.layer import PackedLinear

transformers = pytest.importorskip("transformers", minversion="5")
safetensors = pytest.importorskip("safetensors.torch")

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


def edited(name: str, folder: Path, tensors: dict[str, Tensor] | None = None, **stated: Any) -> Path:
    folder = Path(shutil.copytree(FOLDER / name, folder / name))
    config = config_of(folder)
    config["quantization_config"] |= stated
    (folder / "config.json").write_text(json.dumps(config))
    if tensors is not None:
        safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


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

    on_meta = copy.deepcopy(model.model.layers[0].mlp).to("meta")
    on_meta.load_state_dict(model.model.layers[0].mlp.state_dict(), assign=True)
    assert torch.equal(on_meta.up_proj.weight, model.model.layers[0].mlp.up_proj.weight)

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
    ("name", "stated"),
    [
        ("awq", {"bits": None, "group_size": None, "w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        (
            "modelopt_int4_awq",
            {
                "quant_algo": "MIXED_PRECISION",
                "group_size": None,
                "quantized_layers": {
                    "model.layers.0.mlp.up_proj": {"quant_algo": "W4A16_AWQ", "group_size": 32}
                },
            },
        ),
    ],
)
def test_a_group_size_is_found_wherever_its_tool_puts_it(name, stated, tmp_path):
    assert_as_its_tool(load(edited(name, tmp_path, **stated)), name)


@pytest.mark.parametrize(
    ("name", "leaf", "tensor"),
    [
        ("modelopt_fp8", "k_bias", torch.ones(1, 1, 1, 32)),
        ("compressed_fp8", "weight_zero_point", torch.zeros(32, 1, dtype=torch.float8_e4m3fn)),
    ],
)
def test_a_tensor_that_changes_no_weight_is_kept(name, leaf, tensor, tmp_path):
    tensors = tensors_of(FOLDER / name) | {f"model.layers.0.self_attn.k_proj.{leaf}": tensor}
    model = load(edited(name, tmp_path, tensors))
    assert_as_its_tool(model, name)
    assert_same_tensors(model.state_dict(), tensors)


def test_int4_with_a_byte_for_each_value(tmp_path):
    tensors = tensors_of(FOLDER / "compressed_int4")
    for name in [key.removesuffix("_packed") for key in tensors if key.endswith("_packed")]:
        codes = tensors.pop(f"{name}_packed")[..., None] >> torch.arange(0, 32, 4) & 15
        tensors[name] = (codes.flatten(1) - 8).to(torch.int8)
        del tensors[f"{name}_shape"]
    model = load(edited("compressed_int4", tmp_path, tensors, format="int-quantized"))
    assert_as_its_tool(model, "compressed_int4")
    assert_same_tensors(model.state_dict(), tensors)


def test_codes_are_never_loaded_without_their_scales(tmp_path):
    tensors, key = tensors_of(FOLDER / "modelopt_fp8"), "model.layers.0.mlp.up_proj.weight_scale"
    tensors[f"{key}_inv"] = tensors.pop(key)
    with pytest.raises(ValueError, match="up_proj: it has a weight_scale_inv"):
        load(edited("modelopt_fp8", tmp_path, tensors))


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_lora_trains_over_packed_layers_and_no_dense_weight_is_kept(dtype, device):
    peft = pytest.importorskip("peft")
    model = load(FOLDER / "awq", device, dtype=dtype)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    assert (64, 64) not in shapes_kept_by_training(model)
    assert all(each.grad.any() for name, each in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("name", ["awq", "modelopt_int4_awq"])
def test_an_adapter_is_not_lost_by_merging_it(name):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(load(FOLDER / name), peft.LoraConfig(target_modules=["down_proj"]))
    with pytest.raises(RuntimeError, match="weight is packed, and cannot be changed"):
        model.merge_and_unload()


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


def library_layer(kind: str, stored: dict[str, Tensor]) -> Any:
    layer = type(kind, (torch.nn.Module,), {"__module__": "gptqmodel.nn_modules"})()
    vars(layer).update(bits=4, group_size=32, in_features=64, out_features=64, bias=None)
    for leaf, tensor in stored.items():
        layer.register_buffer(leaf, tensor)
    return layer


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
def test_gptqmodels_layers_hold_plain_zero_points_and_are_saved_as_their_config_says(layout):
    layer = load(FOLDER / "gptqmodel").model.layers[0].mlp.up_proj
    first = layer.state_dict()
    second = first | {"qzeros": first["qzeros"] + 0x11111111}
    model = torch.nn.ModuleList([library_layer("TorchLinear", second) for _ in range(2)])
    model.config = SimpleNamespace(quantization_config={"checkpoint_format": layout})
    model[1].online_full_had = True
    tilehound.optimize(model)
    assert torch.equal(model[0].weight, layer.weight)
    assert_same_tensors(model[0].state_dict(), first if layout == "gptq" else second)
    assert "its inputs are rotated" in str(tilehound.coverage(model))


def test_optimize_repacks_a_librarys_layer_only_if_it_has_the_checkpoints_layout(device):
    name = "model.layers.0.mlp.up_proj"
    stored = {leaf: tensors_of(FOLDER / "awq")[f"{name}.{leaf}"] for leaf in ("qweight", "qzeros", "scales")}
    model = torch.nn.ModuleList(library_layer(kind, stored) for kind in ("AwqGEMMLinear", "AwqMarlinLinear"))
    tilehound.optimize(model.to(device))
    assert torch.equal(model[0].weight.cpu(), load(FOLDER / "awq").get_submodule(name).weight)
    assert_same_tensors(model[1].state_dict(), stored)
    ((reason, share),) = tilehound.coverage(model).left.items()
    assert share == 0.5
    assert reason.startswith(
        "AwqMarlinLinear layers were not packed: it has a layout or an adapter of its own"
    )
