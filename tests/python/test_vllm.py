"""The vLLM plugin against the real vLLM package, without a GPU. The expected logits are transformers'."""

import importlib
import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from tilehound import _vllm
from tilehound._program import PROGRAM

PACKAGES = Path(__file__).resolve().parents[2] / "build/vllm"  # Made by scripts/fetch-vllm.sh.
STOCK_WORKER = "vllm.v1.worker.gpu_worker.Worker"
ROUNDING = 0.025  # Three layers in bf16 give about half of it. A wrong window or rotation gives 0.1 or more.
FP8_ROUNDING = 0.25
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
MIXED_WINDOWS = {
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
LONGROPE = {
    "rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 512, "factor": 1.0,
    "short_factor": [1.0] * 16, "long_factor": [2.0] * 16,
}  # fmt: skip
# A convolution's weight, which vLLM keeps in a linear layer, has three dimensions.
HYBRID = {
    "kind": "lfm2", "num_hidden_layers": 2, "full_attn_idxs": [1], "conv_dim": 128, "block_dim": 128,
}  # fmt: skip
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def _call(name, *arguments, **options):
    try:
        return getattr(importlib.import_module("vllm_cases"), name)(*arguments, **options)
    except ValueError as error:  # pydantic's cannot be pickled.
        raise ValueError(str(error)) from error


@pytest.fixture(scope="module")
def in_vllm():
    """Calls a function of vllm_cases.py in the process that has vLLM."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(PACKAGES)
        if find_spec("vllm") is None:
            pytest.skip("needs vLLM")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            yield lambda *arguments, **options: process.submit(_call, *arguments, **options).result()


def steps(result):
    return [each["step"] for each in result.launches]


@pytest.mark.parametrize(
    ("value", "version", "has_gpu", "warning"),
    [
        (None, "0.36.0", True, ""),
        ("0", "0.36.0", True, ""),
        ("1", "0.37.0", True, "it knows vLLM 0.36, and this is 0.37.0"),
        ("1", "0.36.1", False, "there is no NVIDIA GPU"),
    ],
)
def test_the_entry_point_is_inert_unless_it_is_asked_for_and_fits(
    monkeypatch, caplog, value, version, has_gpu, warning
):
    monkeypatch.setitem(sys.modules, "vllm.version", SimpleNamespace(__version__=version))
    monkeypatch.setitem(
        sys.modules, "vllm.platforms", SimpleNamespace(cuda_platform_plugin=lambda: has_gpu or None)
    )
    monkeypatch.delenv("TILEHOUND_VLLM", raising=False)
    if value is not None:
        monkeypatch.setenv("TILEHOUND_VLLM", value)
    assert _vllm.choose_platform() is _vllm.choose_platform() is None
    assert caplog.messages == [f"tilehound leaves everything to vLLM: {warning}."] * bool(warning)


def test_vllm_finds_the_platform_and_the_worker_through_the_entry_point(in_vllm):
    assert in_vllm("resolved") == ["tilehound._vllm.platform.Platform", "tilehound._vllm.worker.Worker"]


def test_graphs_made_with_other_parts_or_none_have_other_cache_keys(in_vllm):
    whole, again, part = (
        in_vllm("configured", each, compilation_config={"cache_dir": "/c"}) for each in ("1", "1", "step")
    )
    stock = in_vllm("configured", "1", capability=(8, 9), compilation_config={"cache_dir": "/c"})
    offloaded = in_vllm("configured", "1", compilation_config={"cache_dir": "/c"}, cpu_offload_gb=1)
    assert whole == again
    assert len({each.key for each in (whole, part, offloaded, stock)}) == 4
    assert len({each.folder for each in (whole, part, offloaded, stock)}) == 4
    assert (stock.worker, stock.folder, Path(whole.folder).parent) == (STOCK_WORKER, "/c", Path("/c"))


def test_a_worker_class_of_the_users_stays(in_vllm):
    assert in_vllm("configured", "1", worker_cls="mine.Worker").worker == "mine.Worker"


@pytest.mark.parametrize("variable", ["VLLM_BATCH_INVARIANT", "TILEHOUND_BATCH_INVARIANT", "TILEHOUND_SMS"])
def test_a_promise_that_the_plugin_would_break_leaves_everything_to_vllm(in_vllm, variable):
    assert in_vllm("configured", "1", environment={variable: "1"}).worker == STOCK_WORKER


def test_a_worker_that_has_shut_down_holds_no_model(in_vllm):
    assert in_vllm("is_freed_at_shutdown")


def test_an_unknown_part_is_an_error(in_vllm):
    with pytest.raises(ValueError, match="TILEHOUND_VLLM is 'yes'; expected 0, 1, or some of step,"):
        in_vllm("configured", "yes")


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("llama", {}, {"compilation_config": {"mode": 3, "backend": "eager"}}),
        ("qwen2", {}, {}),
        ("phi3", {"partial_rotary_factor": 0.5}, {}),
        ("qwen3", {"rope_parameters": YARN}, {}),
        ("mistral", {"sliding_window": 16}, {}),
        ("gemma3_text", MIXED_WINDOWS, {"disable_hybrid_kv_cache_manager": True}),
    ],
)
def test_full_graphs_of_one_token_a_request_are_one_kernel(in_vllm, kind, settings, options):
    result = in_vllm("serve", kind, settings, options)
    assert max(result.errors) < ROUNDING
    assert steps(result) == [0, 1, 0, 0, 1, 0, 1]
    assert [each["attention"] for each in result.launches] == [3, 0, 3, 3, 0, 3, 0]
    assert result.launches[0]["swiglu"] + result.launches[0]["geglu_tanh"] == (0 if kind == "phi3" else 3)
    assert not result.wrote_null_page
    assert (
        "step: one kernel, in the graphs of up to 4 requests\n  attention: 3 on tilehound\n" in result.report
    )


@pytest.mark.parametrize(
    ("kind", "settings", "options", "reason"),
    [
        ("gemma2", MIXED_WINDOWS, {}, "its layers have several page tables"),
        ("qwen3", {}, {"attention_backend": "FLASH_ATTN"}, "the cache's layout is not LBHNC"),
        (
            "granite",
            {"residual_multiplier": 0.5, "attention_multiplier": 0.2},
            {"model_impl": "transformers"},
            "there is no fused step for transformers.models.granite",
        ),
    ],
)
def test_what_the_step_does_not_compute_runs_layer_by_layer(in_vllm, kind, settings, options, reason):
    result = in_vllm("serve", kind, settings, options)
    assert max(result.errors) < ROUNDING
    assert not any(steps(result))
    assert f"step: layer by layer, as {reason}" in result.report


def test_an_fp8_cache_is_read_by_tilehound_for_few_queries_and_by_vllm_for_many(in_vllm):
    result = in_vllm("serve", "qwen3", {}, {"kv_cache_dtype": "fp8"})
    assert max(result.errors) < FP8_ROUNDING / 2
    assert [each["stock"] for each in result.launches] == [3, 0, 3, 0, 0, 0, 0]
    assert [each["attention"] for each in result.launches] == [0, 3, 0, 3, 3, 3, 3]


def test_queries_that_a_model_has_rounded_to_fp8_go_to_vllm_as_they_are(in_vllm):
    assert list(map(str, in_vllm("attention_of_rounded_queries"))) == ["torch.float8_e4m3fn"]


def test_a_prompts_last_token_does_not_join_a_step_that_may_write_its_prefix(in_vllm):
    """The first request completes a page, which vLLM's prefix cache already offers to the second."""
    assert in_vllm("tokens_of_graphs", [(15, 9), (16, 17)], [(15, 9), (16, 16)]) == [None, 1]


@pytest.mark.parametrize(("kind", "method"), [("qwen2", "fp8"), ("qwen3", "fp8-block")])
def test_fp8_weights_are_multiplied_with_their_scales(in_vllm, kind, method):
    result = in_vllm("serve", kind, {"head_dim": 64}, {}, method, batches=2)
    assert max(result.errors) < FP8_ROUNDING
    assert result.launches[0]["product"] == 13
    assert steps(result) == [0, 1]


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
def test_a_4_bit_checkpoint_is_packed_as_it_loads(in_vllm, method):
    result = in_vllm("serve", "qwen2", {}, {}, method, batches=2)
    assert max(result.errors) < ROUNDING
    assert result.launches[:2] == [{"product": 10, "swiglu": 3, "attention": 3}, {"step": 1, "product": 1}]


@pytest.mark.parametrize(
    ("method", "change", "is_fused"),
    [("auto-round", None, True), ("rounded", None, False), ("compressed-tensors", "rotations", False)],
)
def test_4_bit_layers_are_fused_only_if_they_are_plain_products(in_vllm, method, change, is_fused):
    result = in_vllm("taken", change, quantisation=method)
    assert "products: 5 on tilehound" in result.report
    assert result.gates == is_fused
    assert ("as its layers rotate or round what they multiply" in result.report) != is_fused
    assert result.first_int4_kernel.startswith("vllm.")


@pytest.mark.parametrize(
    ("kind", "method", "mode"),
    [
        ("qwen3", None, "direct"),
        ("qwen3", "awq", "direct"),
        ("qwen3", "gptq", "layerwise"),
        ("mixtral", None, "direct"),
        ("mixtral", None, "layerwise"),
    ],
)
def test_reloaded_weights_take_effect_where_the_graphs_read_them(in_vllm, kind, method, mode):
    settings = {"num_hidden_layers": 1, "num_local_experts": 2}  # Both are chosen, whatever the rounding.
    result, have_stayed = in_vllm("serve_reloaded", kind, settings, method, mode)
    assert max(result.errors) < ROUNDING
    assert steps(result) == [0, 1]
    assert have_stayed


@pytest.mark.parametrize(
    ("model", "line"),
    [
        (HYBRID, "; 1 left to vLLM, as its weight is not a matrix on the GPU"),
        (
            {"change": "no weight", "parts": "products"},
            "products: 4 on tilehound; 1 left to vLLM, as its weight",
        ),
        ({"change": "f32 bias"}, "products: 4 on tilehound; 1 left to vLLM, as no kernel takes such"),
        ({"change": "no language model"}, "step: "),
        ({"change": "tower"}, "products: 3 on tilehound"),
        ({"draft": "gptq"}, "products: 9 on tilehound"),
        ({"kind": "mistral", "rope_parameters": LONGROPE}, "as its rotation is a Phi3LongRoPE"),
        ({"options": {"cpu_offload_gb": 1}}, "products: 5 left to vLLM, as weights are offloaded"),
        ({"options": {"enable_lora": True}}, "products: 5 left to vLLM, as LoRA is on"),
    ],
)
def test_an_unusual_model_starts_and_its_log_says_what_is_left(in_vllm, model, line):
    assert line in in_vllm("taken", **model).report


def test_vllm_chooses_the_kernel_of_experts_that_stay_its_own(in_vllm):
    options = {}, {"dtype": "float32"}, {"cpu_offload_gb": 1}, {"hf_overrides": {"num_experts": 1024}}
    assert [in_vllm("experts_backend", each) for each in options] == ["triton", "auto", "auto", "auto"]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mixtral", {"num_local_experts": 5, "sliding_window": 16}),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}),
    ],
)
def test_experts_are_in_the_step_up_to_16_requests_and_one_call_a_layer_above(in_vllm, kind, settings):
    """In f16, whose rounding changes no token's experts here."""
    batches = ((21, 5), 0, "NONE"), ((1, 1), 0, "FULL"), ((1, 1), 30, "FULL"), ((1, 1), 14, "FULL")
    options = {"dtype": "float16", "max_num_seqs": 32}
    result = in_vllm("serve", kind, settings, options, batches=batches)
    assert max(result.errors) < ROUNDING / 4
    assert steps(result) == [0, 1, 0, 1]
    assert [each["experts"] for each in result.launches] == [3, 0, 3, 0]
    assert not result.wrote_null_page
    assert "step: one kernel, in the graphs of up to 16 requests" in result.report


def test_rows_of_padding_all_choose_the_same_experts(in_vllm):
    assert in_vllm("rows_of_padded_step", kind="qwen3_moe", **EXPERTS) == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("model", "reason", "is_whole_layer_left"),
    [
        ({"change": "interleaved experts"}, "the experts run on FlashInferCuteDSLSm90Experts; try", True),
        ({"change": "substitution"}, "constants stand in for pruned experts", True),
        ({"change": "sliced experts"}, "the experts are spread over several GPUs", False),
        ({"change": "scaled experts"}, "its experts have a bias, a scale", False),
        ({"change": "balancing"}, "the experts' load is balanced", False),
        ({"change": "sigmoid"}, "its router's scores are sigmoid", False),
        ({"change": "groups"}, "its router is a GroupedTopKRouter", False),
        ({"change": "f32 router"}, "its router is in torch.float32", False),
        ({"shared_expert_intermediate_size": 128}, "it has shared experts", False),
        ({"num_hidden_layers": 2, "mlp_only_layers": [0]}, "the layers differ in shape: only some", False),
        ({"options": {"enable_return_routed_experts": True}}, "each token's experts are to be", False),
        ({"options": {"model_impl": "transformers"}}, "there is no fused step for vllm.", False),
        ({"architectures": ["TransformersForCausalLM"]}, "its experts are a Qwen3MoeExperts", False),
        ({"quantisation": "fp8-block", "head_dim": 64}, "its experts are quantised", False),
    ],
)
def test_experts_that_the_step_would_get_wrong_run_layer_by_layer(
    in_vllm, model, reason, is_whole_layer_left
):
    report = in_vllm("taken", **{"kind": "qwen3_moe", "parts": "step,experts"} | EXPERTS | model).report
    assert f"step: layer by layer, as {reason}" in report
    assert (f"experts: 1 left to vLLM, as {reason}" in report) == is_whole_layer_left


def test_the_benchmarks_requests_for_accuracy_hit_the_prefix_cache_and_are_preempted(in_vllm):
    hits, preemptions = in_vllm("rehearsed_accuracy")
    assert hits == 36 * 128  # All but the first of every four.
    assert preemptions > 0


def test_products_that_no_guess_would_win_stay_vllms(in_vllm):
    result = in_vllm("serve", "qwen3", {}, {}, is_worthwhile=False, batches=1)
    assert max(result.errors) < ROUNDING
    assert result.launches[0] == {"attention": 3}


def test_only_an_activation_that_alone_reads_its_layer_is_fused(in_vllm):
    assert in_vllm("fused_gates") == {"plain": "swiglu", "twice": None, "scaled": None, "branching": None}


@pytest.mark.parametrize(
    ("model", "step", "expected"),
    [
        ({}, "dense", {"n": 512, "dtype": "bf16", "epilogue": "swiglu"}),
        ({"quantisation": "awq"}, "int4_zeros", {"n": 512, "weights": "int4_zeros", "epilogue": "swiglu"}),
        (
            {"quantisation": "fp8-block", "head_dim": 64},
            "dense",
            {"n": 512, "dtype": "e4m3", "scales": "block"},
        ),
        ({"kind": "qwen3_moe", **EXPERTS}, "dense", {"op": "moe", "experts": 4, "intermediate": 128}),
    ],
)
def test_tune_reads_the_recorded_problems(in_vllm, tmp_path, model, step, expected):
    in_vllm("taken", record=tmp_path / "problems.txt", **model)
    listed = subprocess.run(
        [PROGRAM, "shapes", "--json", tmp_path / "problems.txt"], capture_output=True, text=True, check=True
    )
    rows = json.loads(listed.stdout)
    assert listed.stderr == ""
    assert {row.get("m") or row["tokens"] for row in rows if row.items() >= expected.items()} >= {1, 48, 256}
    of_steps = {(row["tokens"], row["weights"]) for row in rows if row.get("paged")}
    assert of_steps == {(tokens, step) for tokens in (1, 2, 4)}
    assert {row.get("scales") or None for row in rows if row.get("paged")} == {expected.get("scales")}
    assert {row.get("experts") or None for row in rows if row.get("paged")} <= {expected.get("experts")}
