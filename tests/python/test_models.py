"""`tilehound shapes` on models that transformers or diffusers build. Sizes are worked out by hand."""

import json
import os
import shlex
import subprocess
import sys

import pytest
import torch

import tilehound
from tilehound import _native
from tilehound._decode import decoder, stock
from tilehound._launch import DTYPES
from tilehound._models import Refusal
from tilehound._models.building import build
from tilehound._models.layers import describe
from tilehound._models.passes import find_passes
from tilehound._program import PROGRAM

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
LANGUAGE = {**SMALL, "vocab_size": 99, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}


def run(command, **options):
    ended = subprocess.run([*map(str, command), "--json"], capture_output=True, text=True, **options)
    return json.loads(ended.stdout or "[]"), ended.stderr


def products(rows):
    return {(row["m"], row["n"], row["k"]): row["calls"] for row in rows if row["op"] == "gemm"}


def attention(rows):
    keys = ("batch", "heads", "kv_heads", "q", "kv", "d", "mask")
    return {tuple(row.get(key) for key in keys): row["calls"] for row in rows if row["op"] == "attention"}


@pytest.fixture
def shapes(tmp_path):
    """The program's rows for a config. The reader runs in this process, which has imported the libraries."""

    def read(config, *options, known=True):
        file = tmp_path / "config.json"
        file.write_text(json.dumps(config))
        model = build(file, trust_remote_code=False)
        (tmp_path / "answer").write_text(json.dumps(describe(model, find_passes(model))))
        if not known:
            file.write_text('{"model_type": "any"}')
        reader = {"TILEHOUND_MODEL_READER": f"cat {shlex.quote(str(tmp_path))}/answer #"}
        typed = [] if "dtype" in config else ["--dtype=bf16"]
        rows, messages = run([PROGRAM, "shapes", tmp_path, *typed, *options], env=os.environ | reader)
        assert rows, messages
        return rows

    return read


def test_a_gate_in_the_queries_and_linear_attention_are_read(shapes):
    sizes = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    config = {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]}
    assert products(shapes(config | LANGUAGE | sizes | {"intermediate_size": 88}, "--tokens=5")) == {
        (5, 2 * 16 + 48, 64): 1,  # Linear attention's Q, K and V,
        (5, 48, 64): 1,  # its gate,
        (5, 6, 64): 2,  # its two rates,
        (5, 64, 48): 1,  # and its output.
        (5, 2 * 64 + 2 * 32, 64): 1,  # Q with its gate, K and V.
        (5, 64, 64): 1,
        (5, 176, 64): 2,
        (5, 64, 88): 2,
        (5, 99, 64): 1,
    }


def test_experts_beside_a_dense_mlp_and_two_kinds_of_head_are_read(shapes):
    config: dict[str, object] = {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention", "full_attention"],
    }
    config |= {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 24}
    config |= {"global_head_dim": 32, "sliding_window": 128, "hidden_size_per_layer_input": 0}
    rows = shapes(config | LANGUAGE, "--tokens=5,600", "--context=1000")
    assert {(15, 48, 64): 2, (15, 64, 24): 2, (5, 192, 64): 2, (5, 64, 96): 2}.items() <= products(
        rows
    ).items()
    assert {row["groups"] for row in rows if row.get("m") == 15} == {8}
    assert attention(rows) == {
        (5, 4, 2, 1, 128, 16, ""): 1,
        (1, 4, 2, 600, 600, 16, "causal window=128"): 1,
        (5, 4, 2, 1, 1000, 32, ""): 1,
        (1, 4, 2, 600, 600, 32, "causal"): 1,
    }


def test_low_rank_queries_and_outputs_and_four_bit_experts_are_read(shapes):
    config = {"model_type": "deepseek_v4", "dtype": "bfloat16", "num_hidden_layers": 1, "expert_dtype": "fp4"}
    config |= {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    config |= {"q_lora_rank": 768, "o_lora_rank": 384, "o_groups": 4, "num_attention_heads": 16}
    config |= {"hidden_size": 2048, "head_dim": 512}
    products = [row for row in shapes(config, "--tokens=1") if row["op"] == "gemm"]
    rows = {(row["n"], row["k"], row["batch"], row["dtype"]) for row in products}
    assert {(8192, 768, 1, "e4m3"), (384, 2048, 4, "e4m3"), (2048, 1536, 1, "e4m3")} <= rows
    experts = {(row["n"], row["k"], row["weights"]) for row in products if row.get("groups")}
    assert experts == {(4096, 2048, "mxfp4"), (2048, 2048, "mxfp4")}


def test_a_vision_transformer_takes_whole_images(shapes):
    rows = shapes(
        {"model_type": "vit", "architectures": ["ViTModel"], **SMALL}, "--tokens=1,197,300", "--attention"
    )
    assert {row["epilogue"] for row in rows if row["op"] == "gemm"} == {"bias"}
    assert {size for size in products(rows) if size[1] == 192} == {(197, 192, 64), (394, 192, 64)}
    assert attention(rows) == {(1, 4, 4, 197, 197, 16, ""): 2, (2, 4, 4, 197, 197, 16, ""): 2}


def test_a_classifier_has_its_own_head_and_no_vocabulary(shapes):
    config = {"model_type": "distilbert", "architectures": ["DistilBertForSequenceClassification"]}
    rows = shapes(config | {"dim": 64, "n_layers": 3, "n_heads": 4, "hidden_dim": 96}, "--tokens=5")
    blocks = {(5, 192, 64): 3, (5, 64, 64): 3, (5, 96, 64): 3, (5, 64, 96): 3}
    assert products(rows) == blocks | {(1, 64, 64): 1, (1, 2, 64): 1}


def test_cross_attention_keeps_its_queries_apart_from_its_keys(shapes):
    config = {"model_type": "t5", "d_model": 64, "d_kv": 8, "num_heads": 4, "d_ff": 80, "num_layers": 2}
    rows = shapes(config | {"vocab_size": 99, "feed_forward_proj": "gated-gelu"}, "--tokens=5")
    self_and_cross = {(5, 96, 64): 4, (5, 32, 64): 2, (5, 64, 64): 2, (5, 64, 32): 6}
    assert products(rows) == self_and_cross | {(5, 160, 64): 4, (5, 64, 80): 4, (5, 99, 64): 1}


def test_whispers_encoder_has_its_own_length(shapes):
    config = {"model_type": "whisper", "d_model": 96, "encoder_layers": 2, "decoder_layers": 3}
    rows = shapes(config, "--tokens=5", "--context=100")
    assert {(1500, 288, 96): 2, (5, 288, 96): 3, (1500, 192, 96): 3}.items() <= products(rows).items()
    expected = {(1, 6, 6, 1500, 1500, 16, ""): 2, (5, 6, 6, 1, 100, 16, ""): 3, (1, 6, 6, 5, 1500, 16, ""): 3}
    assert attention(rows) == expected


def test_a_layer_that_blocks_share_counts_for_each(shapes):
    config = {"model_type": "albert", **SMALL, "num_hidden_layers": 7}
    assert products(shapes(config, "--tokens=5"))[5, 96, 64] == 7


def test_a_vision_tower_is_read_beside_the_language_model(shapes):
    vision = {
        "model_type": "clip_vision_model",
        **SMALL,
        "hidden_size": 32,
        "image_size": 64,
        "patch_size": 16,
    }
    config = {
        "model_type": "llava",
        "text_config": {"model_type": "llama", **LANGUAGE},
        "vision_config": vision,
    }
    expected = {(5, 128, 64): 2, (17, 32, 96): 2, (16, 64, 32): 1}  # The projector gets no class token.
    assert expected.items() <= products(shapes(config, "--tokens=5")).items()


def test_an_image_size_that_the_model_refuses_is_replaced(tmp_path):
    vision = {**SMALL, "hidden_size": 32, "image_size": 224, "patch_size": 32}  # 7 patches do not pair up.
    config = {"model_type": "idefics3", "text_config": LANGUAGE, "vision_config": vision, "scale_factor": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = build(tmp_path / "config.json", trust_remote_code=False)
    answer = describe(model, find_passes(model))
    assert answer["remarks"] == ["it takes no image of 224 by 224, so 448 by 448 is assumed"]
    (connector,) = (layer for layer in answer["layers"] if "connector" in layer["name"])
    assert connector["rows"] == [7 * 7, 0, 14 * 14]


def test_an_image_in_tiles_reaches_the_cross_attention(shapes):
    vision = {"hidden_size": 32, "attention_heads": 4, "intermediate_size": 40, "image_size": 28}
    vision |= {"num_hidden_layers": 1, "num_global_layers": 1, "vision_output_dim": 64}
    config = {
        "model_type": "mllama",
        "text_config": LANGUAGE | {"cross_attention_layers": [1], "num_key_value_heads": 4},
        "vision_config": vision | {"intermediate_layers_indices": [0]},
    }
    # Each of four tiles has 5 tokens, which the tower pads to 8. The projector, and K with V, take 4 * 5.
    expected = {(32, 40, 32): 2, (20, 64, 64): 1, (20, 128, 64): 1}
    assert expected.items() <= products(shapes(config, "--tokens=5")).items()


def test_patches_in_a_strip_are_merged_on_the_way(shapes):
    config = {"model_type": "minicpmv4_7_vision", **SMALL, "insert_layer_id": 0, "num_hidden_layers": 3}
    rows = products(shapes(config, "--tokens=36"))
    assert {(4 * 36, 96, 64): 1, (36, 96, 64): 2}.items() <= rows.items()


def test_a_part_of_a_model_takes_features(shapes):
    config = {"model_type": "blip_2_qformer", **SMALL, "encoder_hidden_size": 40}
    assert {(5, 128, 40): 1, (5, 96, 64): 2}.items() <= products(shapes(config, "--tokens=5")).items()


def test_a_token_of_speech_has_several_codes(shapes):
    sizes = {**LANGUAGE, "num_hidden_layers": 1}
    decoder = sizes | {"num_channels": 3, "cross_hidden_size": 64}
    config = {
        "model_type": "dia",
        "encoder_config": sizes,
        "decoder_config": decoder,
        "delay_pattern": [0] * 3,
    }
    assert products(shapes(config, "--tokens=5"))[5, 3 * 99, 64] == 1


def test_a_transducer_joins_each_token_to_each_frame(shapes):
    config = {"model_type": "parakeet_rnnt", "architectures": ["ParakeetForRNNT"], "decoder_hidden_size": 24}
    config |= {"encoder_config": SMALL, "vocab_size": 99, "blank_token_id": 98}
    rows = products(shapes(config, "--tokens=5"))
    assert {(5, 24, 24): 1, (5 * 200, 99, 24): 1}.items() <= rows.items()  # 1,600 spectra are 200 frames.
    assert not any(n == 4 * 24 for _, n, k in rows if k == 24)  # The LSTM's gates.


def test_a_codec_gets_a_sound_of_whole_frames(shapes):
    config = {"model_type": "vibevoice_acoustic_tokenizer_encoder", "num_filters": 8}
    rows = products(shapes(config | {"downsampling_ratios": [7], "depths": [1, 2]}, "--tokens=5"))
    assert rows == {(35, 32, 8): 1, (35, 8, 32): 1, (5, 64, 16): 2, (5, 16, 64): 2}


def test_a_window_may_differ_between_layers(shapes):
    assert attention(shapes({"model_type": "neomme"}, "--tokens=5", "--attention"))


def test_flux_and_wan_are_read(shapes):
    pytest.importorskip("diffusers")
    heads = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2}
    flux = {"_class_name": "FluxTransformer2DModel", "num_single_layers": 3, "axes_dims_rope": [8, 12, 12]}
    rows = shapes(flux | heads, "--tokens=1024", "--attention")
    assert {(1024, 192, 64): 2, (512, 192, 64): 2, (1536, 64, 320): 3}.items() <= products(rows).items()
    assert attention(rows) == {(1, 2, 2, 1536, 1536, 32, ""): 5}

    rows = shapes(
        {"_class_name": "WanTransformer3DModel", "ffn_dim": 80} | heads, "--tokens=1024", "--attention"
    )
    assert {(1024, 192, 64): 2, (512, 128, 64): 2, (1024, 80, 64): 2}.items() <= products(rows).items()
    assert attention(rows) == {(1, 2, 2, 1024, 1024, 32, ""): 2, (1, 2, 2, 1024, 512, 32, ""): 2}


@pytest.mark.parametrize("options", [["--separate-layers"], ["--tp=4", "--attention"], ["--epilogue=swiglu"]])
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "mixtral", "gemma2"])
def test_the_program_alone_reads_a_known_type_as_the_model_runs(shapes, model_type, options):
    config = transformers.CONFIG_MAPPING[model_type](**LANGUAGE).to_dict()
    del config["dtype"]
    alone, traced = (shapes(config, "--tokens=3,700", *options, known=known) for known in (True, False))
    assert sorted(map(str, alone)) == sorted(map(str, traced))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": "float16", "hidden_act": "gelu_new", "hidden_activation": "swish"},
        {"hidden_act": "gelu", "hidden_activation": "gelu"},
        {"is_causal": False},
    ],
)
@pytest.mark.parametrize("architecture", sorted(each for each in stock.MODELS if "Causal" in each))
def test_a_decoding_step_is_the_one_that_generate_asks_for(tmp_path, architecture, changes):
    model_class = getattr(transformers, architecture)
    config = LANGUAGE | {"model_type": model_class.config_class.model_type, "architectures": [architecture]}
    config |= {"head_dim": 32, "hidden_size": 192, "dtype": "bfloat16"} | changes
    if hasattr(model_class.config_class(), "num_experts_per_tok"):
        config |= {"num_local_experts": 6, "num_experts_per_tok": 2}
        config |= {"moe_intermediate_size": 64} if architecture == "Qwen3MoeForCausalLM" else {}
    (tmp_path / "config.json").write_text(json.dumps(config))
    rows, _ = run([PROGRAM, "shapes", tmp_path, "--decode", "--tokens=3,65", "--context=100"])
    (step,) = (row for row in rows if row["op"] not in ("gemm", "moe", "route"))

    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    try:
        fields = json.loads(decoder.read_decoder(tilehound.optimize(model.eval()), 100).fields)
    except stock.UnfusedError:
        assert changes and "unsupported" in step
        return
    assert step == {
        "op": "decode",
        "tokens": 3,
        **{name: fields[name] for name in ("hidden", "intermediate", "heads", "kv_heads")},
        "d": fields["head_size"],
        "context": 100,
        "layers": len(fields["layers"]),
        "dtype": {DTYPES[torch.float16]: "f16", DTYPES[torch.bfloat16]: "bf16"}[fields["type"]],
        "activation": "silu" if fields["activation"] == _native.GATE_SILU else "gelu_tanh",
        "output_norms": int("mlp_output_norm" in fields["layers"][0]),
        "paged": 0,
        "weights": "dense",
        "packed_head": 0,
        **{name: fields[name] for name in ("experts", "top") if name in fields},
        "calls": 1,
    }


def test_the_head_of_a_masked_language_model_takes_every_token(tmp_path):
    config = {"model_type": "flaubert", "architectures": ["FlaubertWithLMHeadModel"], "vocab_size": 99}
    (tmp_path / "config.json").write_text(json.dumps(config | {"emb_dim": 64, "n_layers": 1, "n_heads": 4}))
    rows, _ = run([sys.executable, "-m", "tilehound", "shapes", tmp_path, "--tokens=2048"])
    assert [row["m"] for row in rows if row["n"] == 99] == [2048]


def test_a_model_whose_layers_do_not_run_is_refused(shapes):
    with pytest.raises(Refusal, match="main layers do not run"):
        shapes({"model_type": "patchtst"})


def test_a_models_own_code_runs_only_on_request(tmp_path):
    code = f"""
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path({str(tmp_path / "ran")!r}).touch()
class NovelConfig(LlamaConfig): model_type = "novel"
class NovelForCausalLM(LlamaForCausalLM): config_class = NovelConfig
"""
    folder = tmp_path / "someone's model"
    folder.mkdir()
    (folder / "novel.py").write_text(code)
    auto_map = {"AutoConfig": "novel.NovelConfig", "AutoModelForCausalLM": "novel.NovelForCausalLM"}
    config = {"model_type": "novel", "architectures": ["NovelForCausalLM"], "auto_map": auto_map}
    (folder / "config.json").write_text(json.dumps(config | LANGUAGE))
    command = [sys.executable, "-m", "tilehound", "shapes", folder, "--tokens=5"]
    environment = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}

    rows, messages = run(command, env=environment)
    assert not rows and '"novel" is not read' in messages and "--trust-remote-code" in messages
    assert not (tmp_path / "ran").exists()
    rows, messages = run([*command, "--trust-remote-code"], env=environment)
    assert products(rows).get((5, 128, 64)) == 2, messages


def test_a_hub_id_is_looked_up_through_the_hubs_client(tmp_path):
    stored = tmp_path / "models--owner--name"
    snapshot = stored / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (stored / "refs").mkdir()
    (stored / "refs" / "main").write_text(snapshot.name)
    (snapshot / "config.json").write_text(json.dumps({"model_type": "llama", **LANGUAGE}))
    command = [sys.executable, "-m", "tilehound", "shapes", "owner/name", "owner/other", "--tokens=5"]
    rows, messages = run(command, env=os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"})
    assert products(rows)[5, 128, 64] == 2
    assert "owner/other: no such file, and the Hub does not give it" in messages
