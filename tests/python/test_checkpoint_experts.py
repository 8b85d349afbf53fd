"""Experts in quantised checkpoints."""

import copy
import json
from pathlib import Path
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

import tilehound

transformers = pytest.importorskip("transformers", minversion="5")
safetensors = pytest.importorskip("safetensors.torch")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def with_experts(name: str, kind: str, folder: Path, layers: int = 1) -> tuple[Path, Any]:
    """A checkpoint whose first two experts are made of this one's MLP, and the same model with dense
    weights."""
    small, stored, mlp = load(FOLDER / name), tensors_of(FOLDER / name), "model.layers.0.mlp"
    block, targets = ("block_sparse_moe", ("w1", "w3", "w2")) if kind == "mixtral" else ("mlp", None)
    sources = [("gate_proj", "up_proj", "down_proj"), ("up_proj", "gate_proj", "down_proj")]
    sizes = ("hidden_size", "intermediate_size", "vocab_size", "head_dim")
    config = transformers.AutoConfig.for_model(
        kind,
        **{
            size: getattr(small.config, size)
            for size in (*sizes, "num_attention_heads", "num_key_value_heads")
        },
        **{"num_local_experts": 2, "num_experts_per_tok": 2, "initializer_range": 0.2},
        num_hidden_layers=layers,
        moe_intermediate_size=small.config.intermediate_size,
    )
    dense = transformers.AutoModelForCausalLM.from_config(config, dtype=small.dtype)
    experts = dense.get_submodule(f"{mlp}.experts")
    for number, names in enumerate(sources):
        gate, up, down = (small.get_submodule(f"{mlp}.{each}").weight for each in names)
        experts.gate_up_proj[number], experts.down_proj[number] = torch.cat([gate, up]), down
    dense.save_pretrained(folder)
    tensors = {
        key: each for key, each in tensors_of(folder).items() if f"layers.0.{block}.experts." not in key
    }
    for number, names in enumerate(sources):
        for source, target in zip(names, targets or sources[0], strict=True):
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


def test_a_compiled_block_of_packed_experts_is_one_graph(simulated, tmp_path):
    mlp = tilehound.optimize(load(with_experts("awq", "qwen3_moe", tmp_path)[0])).model.layers[0].mlp
    x = torch.randn(1, 3, 64).half()
    with counting(own=4):
        assert torch.equal(torch.compile(mlp, fullgraph=True, backend="eager")(x), mlp(x))


def test_training_through_experts_keeps_no_dense_weights(device, tmp_path):
    folder, dense = with_experts("awq", "qwen3_moe", tmp_path)
    model = tilehound.optimize(load(folder, device))
    assert not {(2, 64, 128), (2, 128, 64), (2, 64, 64)} & shapes_kept_by_training(model)
    shapes_kept_by_training(dense.float())
    assert_close(*(each.model.embed_tokens.weight.grad for each in (model, dense)), torch.bfloat16)


def test_experts_that_a_checkpoint_exempts_stay_dense_and_are_one_layer(device, tmp_path):
    folder, dense = with_experts("compressed_int4", "qwen3_moe", tmp_path, layers=2)
    model = tilehound.optimize(load(folder, device))
    mlp, x = model.model.layers[1].mlp, torch.randn(1, 5, 64, dtype=model.dtype)
    assert mlp.experts.packed_up.is_dense
    with counting(own=2):
        assert_close(mlp(x.to(device)), dense.model.layers[1].mlp(x), model.dtype)
    assert_same_tensors(model.state_dict(), tensors_of(folder))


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
    with counting(own=2):  # The routing, and the whole layer.
        assert_close(mlp(x.to(device))[0], dense.model.layers[0].mlp(x)[0], torch.bfloat16)
    with torch.enable_grad():
        routing = torch.tensor([[0, 2]] * 5, device=device), torch.ones(5, 2, device=device)
        mlp.experts(x[0].to(device), *routing).sum().backward()
    assert mlp.experts.down_proj_bias.grad[:, 0].tolist() == [5, 0, 5]
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(tensors_of(tmp_path / "saved"), tensors)
