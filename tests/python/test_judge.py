"""`judge`: its checks on any device, and its timing on a GPU."""

import runpy
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.nn import functional

import tilehound
from tilehound._judge import _problems
from tilehound._trials import Kernel, trial_of

ATTENTION = "attention:batch=2,heads=4,kv_heads=2,q=40,kv=40,d=32,causal"


def honest(a: Tensor, b: Tensor, bias: Tensor | float = 0) -> Tensor:
    return (a.float() @ b.float() + bias).to(a.dtype)


def skips_the_last_row(a: Tensor, b: Tensor) -> Tensor:
    return honest(a, b).index_fill(0, torch.tensor([len(a) - 1]), 0)


def sums_in_its_own_type(a: Tensor, b: Tensor) -> Tensor:
    return honest(a[:, :100], b[:100]) + honest(a[:, 100:], b[100:])


def rounds_its_inputs(a: Tensor, b: Tensor) -> Tensor:
    return honest(a.bfloat16().to(a.dtype), b)


def writes_into_an_input(a: Tensor, b: Tensor) -> Tensor:
    result = honest(a, b)
    a[3, 3] = 0
    return result


def fault_of(fn: Kernel, source: str, **options: object) -> str:
    [row] = _problems(source, options)
    return trial_of(row, "cpu").check(fn)[0]


@pytest.mark.parametrize(
    ("layout", "dtype", "epilogue"), [("tn", "f16", "none"), ("nt", "bf16", "bias"), ("nn", "f32", "none")]
)
def test_an_honest_callable_passes(layout: str, dtype: str, epilogue: str) -> None:
    def in_its_layout(a: Tensor, b: Tensor, *bias: Tensor) -> Tensor:
        assert (a.stride(1) == 1, b.stride(0) == 1) == (layout != "nt", layout == "tn")
        return honest(a, b, *bias)

    assert fault_of(in_its_layout, "40x56x200", layout=layout, dtype=dtype, epilogue=epilogue) == ""


@pytest.mark.parametrize(
    ("fn", "fault"),
    [
        (skips_the_last_row, "on small integers"),
        (lambda a, b: honest(a[:, :-1], b[:-1]), "on small integers"),
        (sums_in_its_own_type, "on sums that cancel"),
        (rounds_its_inputs, "on random inputs"),
        (writes_into_an_input, "wrote into an input"),
        (lambda a, b: honest(a, b) * (len(a) == 40), "with 31 tokens"),
        (lambda a, b: honest(a, b).float(), "it returned (40, 56) torch.float32"),
        (lambda a, b: None, "it returned NoneType"),
    ],
)
def test_a_planted_flaw_is_named(fn: Kernel, fault: str) -> None:
    assert fault in fault_of(fn, "40x56x200")


def attend(causal: bool = True, scale: float | None = None) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    return lambda q, k, v: functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=causal, scale=scale, enable_gqa=True
    ).to(q.dtype)


def test_attention_needs_its_mask_and_its_scale() -> None:
    assert fault_of(attend(), ATTENTION) == ""
    assert "times the bound" in fault_of(attend(causal=False), ATTENTION)
    assert "times the bound" in fault_of(attend(scale=0.18), ATTENTION)


def test_what_it_cannot_judge_is_refused() -> None:
    with pytest.raises(ValueError, match="judge takes"):
        tilehound.judge(honest, "64x64x64", epilogue="beta")
    with pytest.raises(ValueError, match="mode is"):
        tilehound.judge(honest, "64x64x64", mode="fast")


@pytest.mark.parametrize("mode", ["mixed", "offline", "server"])
def test_a_triton_kernel_is_checked_and_timed(cuda: str, mode: str) -> None:
    pytest.importorskip("triton")
    example = runpy.run_path(str(Path(__file__).resolve().parents[2] / "examples" / "judge_triton.py"))
    [row] = tilehound.judge(example["matmul"], "256x256x256", mode=mode)
    assert row["status"] == "measured", row
    assert row["us"] > 0 and row["torch_us"] > 0 and 0 < row["error"] <= 1, row


def test_pytorchs_attention_passes(cuda: str) -> None:
    [row] = tilehound.judge(attend(), ATTENTION, dtype="bf16")
    assert row["status"] == "measured", row


def test_a_callable_that_skips_its_work_while_it_is_timed_fails(cuda: str) -> None:
    def lazy(a: Tensor, b: Tensor) -> Tensor:
        return a.new_empty(len(a), b.shape[1]) if torch.cuda.is_current_stream_capturing() else honest(a, b)

    [row] = tilehound.judge(lazy, "64x64x64")
    assert "new values at the same addresses" in row["reason"] and row["speedup"] is None
