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
    assert whole == again
    assert len({whole.key, part.key, stock.key}) == len({whole.folder, part.folder, stock.folder}) == 3
    assert (stock.worker, stock.folder, Path(whole.folder).parent) == (STOCK_WORKER, "/c", Path("/c"))


def test_a_worker_class_of_the_users_stays(in_vllm):
    assert in_vllm("configured", "1", worker_cls="mine.Worker").worker == "mine.Worker"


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


@pytest.mark.parametrize(("kind", "method"), [("qwen2", "fp8"), ("qwen3", "fp8-block")])
def test_fp8_weights_are_multiplied_with_their_scales(in_vllm, kind, method):
    result = in_vllm("serve", kind, {"head_dim": 64}, {}, method)
    assert max(result.errors) < FP8_ROUNDING
    assert result.launches[1]["product"] == 13


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
def test_a_4_bit_checkpoint_is_packed_as_it_loads(in_vllm, method):
    result = in_vllm("serve", "qwen2", {}, {}, method)
    assert max(result.errors) < ROUNDING
    assert result.launches[:2] == [{"product": 10, "swiglu": 3, "attention": 3}, {"step": 1, "product": 1}]


def test_experts_are_one_call(in_vllm):
    """Every token goes to all of them, so that rounding cannot change its routing."""
    settings = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
    result = in_vllm("serve", "qwen3_moe", settings, {})
    assert max(result.errors) < ROUNDING
    assert all(each["experts"] == 3 for each in result.launches)


def test_products_that_no_guess_would_win_stay_vllms(in_vllm):
    result = in_vllm("serve", "qwen3", {}, {}, is_worthwhile=False)
    assert max(result.errors) < ROUNDING
    assert result.launches[0] == {"attention": 3}


def test_only_an_activation_that_alone_reads_its_layer_is_fused(in_vllm):
    assert in_vllm("fused_gates") == {"plain": "swiglu", "twice": None, "scaled": None, "branching": None}


@pytest.mark.parametrize(("method", "weights"), [(None, "dense"), ("awq", "int4_zeros")])
def test_tune_reads_the_recorded_problems(in_vllm, tmp_path, method, weights):
    in_vllm("record", tmp_path / "problems.txt", method)
    listed = subprocess.run(
        [PROGRAM, "shapes", "--json", tmp_path / "problems.txt"], capture_output=True, text=True, check=True
    )
    rows = json.loads(listed.stdout)
    assert listed.stderr == ""
    assert {row["m"] for row in rows if row.get("n") == 192} >= {1, 48, 256}
    assert {(row["tokens"], row["weights"]) for row in rows if row.get("paged")} == {
        (n, weights) for n in (1, 2, 4)
    }
    assert any(row.get("epilogue") == "swiglu" for row in rows) == (method is None)
