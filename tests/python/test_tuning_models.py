"""What is tuned for a model, from its folder or from the model itself, is what it calls after optimize."""

import copy
import json
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest
import torch
from checkpoint_cases import FOLDER, TOKENS, config_of, load, tensors_of
from checks import counting
from test_checkpoint_experts import with_experts

import tilehound
from tilehound import _tune
from tilehound._fp8 import as_operand
from tilehound._program import PROGRAM

transformers = pytest.importorskip("transformers", minversion="5.17")
safetensors = pytest.importorskip("safetensors.torch")

# In the order of the C API's constants.
TYPES = (None, "f16", "bf16", "f32", "tf32", "e4m3")
SCALES = ("", "tensor", "row", "block", "dynamic")
WEIGHTS = (
    *("dense", "int4_g32", "int4_g64", "int4", "int4_g32_zeros", "int4_g64_zeros", "int4_zeros"),
    *("mxfp4", "nvfp4", "fp8", "fp8_e5m2", "fp8_block", "lossless", "2:4", "2:4", "mxfp4_wide"),
)
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 16}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "pad_token_id": 0}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def shapes(*arguments: object, table: str = "") -> list[dict[str, Any]]:
    command = [PROGRAM, "shapes", "--json", *map(str, arguments)]
    return json.loads(subprocess.run(command, input=table, capture_output=True, text=True, check=True).stdout)


def problems(rows: list[dict[str, Any]]) -> set[str]:
    """Without what does not tell one from another."""
    others = ("calls", "layers", "context")
    return {str({name: each for name, each in row.items() if each and name not in others}) for row in rows}


def text_of(launch: Any) -> str | None:
    call = {"scaling": 0, "b_format": 0, "packed": 0} | vars(launch)
    if "hidden" in call and "top" in call:
        return (
            "moe:tokens={tokens},experts={experts},top={top},hidden={hidden},intermediate={intermediate},"
            "ranks={ranks},interleaved={interleaved},transposed={transposed},".format(**call)
            + f"dtype={TYPES[call['type']]},format={('plain', 'fp8')[call['format']]},"
            + f"weights={WEIGHTS[call['packed']]},"
            + f"activation={('swiglu', 'geglu', 'geglu_tanh', 'relu2')[call['activation']]}"
        )
    if "top_groups" in call:
        sizes = ",".join(
            f"{name}={call[name]}" for name in ("tokens", "experts", "top", "groups", "top_groups")
        )
        return f"route:{sizes},sigmoid={call['sigmoid']},dtype={TYPES[call['type']]}"
    if "ldd" not in call:
        return None
    epilogue = call.get("epilogue", "bias" if "bias" in call else "none")
    return (
        "gemm:m={m},n={n},k={k},".format(**call)
        + f"groups={call['batch']}," * ("group_ends" in call)
        + f"scales={SCALES[call['scaling']]}," * (call["scaling"] > 0)
        + f"dtype={TYPES[call['b_type']]},out={TYPES[call['d_type']]},layout={('tn', 'nn')[call['layout']]},"
        + f"weights={WEIGHTS[call['b_format']]},epilogue={epilogue}"
    )


def called_by(model: Any, gpu: Any) -> set[str]:
    model(TOKENS)
    return problems(shapes(*set(filter(None, map(text_of, gpu.launches)))))


def found_in(model: Any) -> set[str]:
    def list_instead(arguments: list[str], table: str) -> Any:
        found.update(problems(shapes(*arguments[2:], table=table)))
        raise InterruptedError

    found: set[str] = set()
    with pytest.MonkeyPatch.context() as patch, suppress(InterruptedError):
        patch.setattr(_tune, "_run", list_instead)
        tilehound.tune(model, tokens=TOKENS.numel())
    return found


def assert_tuned_as_called(folder: Path, model: Any, gpu: Any) -> None:
    called = called_by(tilehound.optimize(model), gpu)
    assert problems(shapes(folder, "--for=optimize", f"--tokens={TOKENS.numel()}")) == called
    assert found_in(model) == called


@pytest.mark.parametrize("name", sorted(each.parent.name for each in FOLDER.glob("*/config.json")))
def test_each_format(name, simulated):
    assert_tuned_as_called(FOLDER / name, load(FOLDER / name), simulated)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("awq", "qwen3_moe"),
        ("gptq_act_order", "mixtral"),
        ("modelopt_nvfp4", "qwen3_moe"),
        ("compressed_fp8", "mixtral"),
        ("compressed_fp8_block", "qwen3_moe"),
    ],
)
def test_packed_experts(name, kind, simulated, tmp_path):
    folder, _ = with_experts(name, kind, tmp_path)
    config = config_of(folder)
    config["quantization_config"]["ignore"] = ["lm_head", "re:.*self_attn"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_tuned_as_called(folder, load(folder), simulated)


def built(kind: str, folder: Path, stated: dict[str, Any] | None = None, **options: Any) -> Any:
    config = transformers.AutoConfig.for_model(kind, **SIZES, **HEADS, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    (folder / "config.json").write_text(json.dumps(config.to_dict() | {"quantization_config": stated}))
    return model


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_moe", EXPERTS),
        ("gpt_oss", EXPERTS),
        ("mixtral", EXPERTS | {"hidden_act": "mish"}),
        ("phi3", {}),
    ],
)
def test_dense_models(kind, options, simulated, tmp_path):
    assert_tuned_as_called(tmp_path, built(kind, tmp_path, **options), simulated)


def test_a_router_with_groups(simulated, tmp_path):
    sizes = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}
    model = tilehound.optimize(built("deepseek_v3", tmp_path, **EXPERTS, **sizes))
    model.model.layers[0].mlp(torch.ones(1, TOKENS.numel(), 128, dtype=torch.bfloat16))
    called = problems(
        shapes(*(each for each in map(text_of, simulated.launches) if each and "route" in each))
    )
    listed = problems(shapes(tmp_path, "--for=optimize", f"--tokens={TOKENS.numel()}"))
    assert called <= listed & found_in(model)


@pytest.mark.parametrize(("kind", "options"), [("llama", {"mlp_bias": True}), ("gemma2", {})])
def test_a_dense_gated_pair(kind, options, simulated, tmp_path):
    """From the model itself, `tune` also takes its halves, which run where the pair's winner is slower."""
    called = called_by(tilehound.optimize(built(kind, tmp_path, **options)), simulated)
    assert problems(shapes(tmp_path, "--for=optimize", f"--tokens={TOKENS.numel()}")) == called


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("qwen3_moe", EXPERTS)])
def test_block_scaled_fp8(kind, options, simulated, tmp_path):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    model = built(kind, tmp_path, BLOCK_FP8, **options)
    replace_with_fp8_linear(model, ["lm_head"], transformers.FineGrainedFP8Config(), pre_quantized=True)
    for module in model.modules():
        if any(each.is_meta for each in module.parameters(recurse=False)):
            for each in module.to_empty(device="cpu").parameters():
                each.fill_(2**-6)
    assert_tuned_as_called(tmp_path, model, simulated)


def test_a_large_fp8_input_is_quantised_before_its_product(tmp_path):
    built("llama", tmp_path, BLOCK_FP8)
    rows = shapes(tmp_path, "--for=optimize", "--tokens=163840,163841")
    found = {(row["m"], row["k"], row["scales"]) for row in rows if row["dtype"] == "e4m3"}
    assert {scales for *_, scales in found} == {"dynamic", "block"}
    for m, k, scales in found:
        assert (as_operand(torch.empty(m, k, device="meta"))[1] is None) == (scales == "dynamic")


def test_a_losslessly_packed_model(simulated, tmp_path):
    model = tilehound.optimize(built("llama", tmp_path), pack="lossless")
    assert found_in(model) == called_by(model, simulated)


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("gptqmodel", "int4_g32_zeros"),
        ("modelopt_fp8", "fp8"),
        ("compressed_nvfp4", "nvfp4"),
        *((name, None) for name in ("gptq_act_order", "modelopt_int4_awq", "compressed_2of4")),
    ],
)
def test_a_decoding_step_is_listed_where_generate_takes_one(name, weights, simulated, tmp_path):
    # The checkpoints' one head is too narrow for a step, so attention gets the down projection's tensors.
    stored = {key: each for key, each in tensors_of(FOLDER / name).items() if "self_attn" not in key}
    for key in [key for key in stored if "down_proj" in key]:
        stored |= {key.replace("mlp.down", f"self_attn.{each}"): stored[key].clone() for each in "qkvo"}
    safetensors.save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps(config_of(FOLDER / name) | {"head_dim": 64}))
    model = copy.deepcopy(load(tmp_path))  # On the CPU, its tensors would lie unaligned in the file.
    tilehound.optimize(model).generate(TOKENS, min_new_tokens=2, max_new_tokens=2)
    called = [WEIGHTS[each.weight_format] for each in simulated.launches if hasattr(each, "weight_format")]
    rows = shapes(tmp_path, "--decode", "--tokens=1")
    assert [row["weights"] for row in rows if row["op"] == "decode" and row.get("weights")] == called
    assert called == [weights] * bool(weights)


def test_a_tuned_model_runs_on_its_winners(cuda, tmp_path):
    from transformers.integrations.finegrained_fp8 import FP8Linear

    block = load(with_experts("awq", "qwen3_moe", tmp_path)[0], cuda).model.layers[0].mlp
    mlp, fp8 = load(FOLDER / "awq", cuda).model.layers[0].mlp, FP8Linear(128, 128, (128, 128)).to(cuda)
    for each in fp8.parameters():
        each.fill_(1)
    model = tilehound.optimize(torch.nn.ModuleList([block, mlp, fp8]))
    tilehound.tune(model, tokens=4, candidates=1, mode="offline", db=tmp_path / "winners.db")
    x = torch.randn(4, 64, dtype=torch.float16, device=cuda)
    _, weights, ids = block.gate(x)
    with counting(own=4, winner=4):
        fp8(torch.cat([block.experts(x, ids, weights), mlp(x)], 1))
