"""`judge`: what a callable is given, the flaws that the referee names in one, and its timing."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import tilehound

ATTENTION = "attention:batch=2,heads=4,kv_heads=2,q=40,kv=40,d=32,causal"
MODES = ["mixed", "offline", "server"]


def honest(a, b, bias=0):
    return (a.float() @ b.float() + bias).to(a.dtype)


def skips_the_last_row(a, b):
    result = honest(a, b)
    result[-1] = 0
    return result


def sums_in_its_own_type(a, b):
    return honest(a[:, :100], b[:100]) + honest(a[:, 100:], b[100:])


def rounds_its_inputs(a, b):
    return honest(a.bfloat16().to(a.dtype), b)


def writes_into_an_input(a, b):
    result = honest(a, b)
    a[3, 3] = 0
    return result


def attend(q, k, v, causal=True, scale=None):
    return functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=causal, scale=scale, enable_gqa=True
    ).to(q.dtype)


def reason_of(fn, source, **options):
    [row] = tilehound.judge(fn, source, **options)
    assert row["status"] == ("failed" if row["reason"] else "measured"), row
    assert (row["speedup"] is None) == (row["status"] == "failed"), row
    return row["reason"]


@pytest.mark.parametrize(
    ("fields", "dtype", "strides"),
    [
        ("layout=tn", torch.float16, [(200, 1), (1, 200)]),
        ("layout=nt,dtype=bf16,epilogue=bias", torch.bfloat16, [(1, 40), (56, 1), (1,)]),
        ("layout=nn,dtype=f32", torch.float32, [(200, 1), (56, 1)]),
        ("layout=tt,batch=3,epilogue=bias", torch.float16, [(8000, 1, 40), (11200, 1, 200), (1,)]),
    ],
)
def test_an_honest_callable_gets_its_layout_and_passes(cuda, fields, dtype, strides):
    given = []

    def recording(*inputs):
        given.append([(each.dtype, each.stride()) for each in inputs])
        return honest(*inputs)

    assert reason_of(recording, f"gemm:m=40,n=56,k=200,{fields}") is None
    assert given[0] == given[-1] == [(dtype, each) for each in strides]


@pytest.mark.parametrize(
    ("fn", "fault"),
    [
        (skips_the_last_row, "wrong: on small integers: D[39, "),
        (lambda a, b: honest(a[:, :-1], b[:-1]), "wrong: on small integers"),
        (sums_in_its_own_type, "wrong: on sums that cancel"),
        (rounds_its_inputs, "wrong: on random inputs"),
        (writes_into_an_input, "wrote into or next to its input A"),
        (lambda a, b: honest(a, b) * (len(a) == 40), "wrong: on another token count"),
        (lambda a, b: honest(a, b).float(), "wrong: it returned (40, 56) torch.float32"),
        (lambda a, b: None, "wrong: it returned NoneType"),
    ],
)
def test_a_planted_flaw_is_named(cuda, fn, fault):
    assert fault in reason_of(fn, "40x56x200")


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_attention_needs_its_mask_and_its_scale(cuda, dtype):
    assert reason_of(attend, ATTENTION, dtype=dtype) is None
    for flaw in ({"causal": False}, {"scale": 0.19}):
        assert "on random inputs" in reason_of(lambda *qkv, f=flaw: attend(*qkv, **f), ATTENTION, dtype=dtype)


def test_pytorchs_own_attention_passes(cuda):
    source = "attention:batch=2,heads=2,q=24,kv=200,d=64"
    assert reason_of(functional.scaled_dot_product_attention, source, dtype="bf16") is None


def test_one_wrong_row_of_attention_is_found_among_many(cuda):
    def spoils_a_row(q, k, v):
        result = attend(q, k, v, causal=False)
        result[5, 3, 777] += 1
        return result

    reason = reason_of(spoils_a_row, "attention:batch=64,heads=16,q=1024,kv=2,d=8")
    assert "O[sequence 5, head 3, token 777, " in reason


@pytest.mark.parametrize("mode", MODES)
def test_a_triton_kernel_is_checked_and_timed(cuda, mode):
    pytest.importorskip("triton")
    example = runpy.run_path(str(Path(__file__).resolve().parents[2] / "examples" / "judge_triton.py"))
    [row] = tilehound.judge(example["matmul"], "256x256x256", mode=mode)
    assert row["status"] == "measured", row
    assert row["us"] > 0 and row["torch_us"] > 0 and 0 < row["error"] <= 1, row


@pytest.mark.parametrize("mode", MODES)
def test_a_callable_that_does_its_work_many_times_is_slower_than_pytorch(cuda, mode):
    [row] = tilehound.judge(lambda a, b: [honest(a, b) for _ in range(16)][-1], "64x64x64", mode=mode)
    keys = ["mode", "gpu", "status", "reason", "us", "torch_us", "speedup", "noise", "error"]
    assert list(row)[-len(keys) :] == keys and (row["m"], row["mode"]) == (64, mode)
    assert row["us"] > 2 * row["torch_us"] and row["speedup"] == row["torch_us"] / row["us"], row


def test_server_mode_takes_a_callable_that_cannot_be_captured(cuda):
    def on_the_host(a, b):
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        return honest(a.cpu(), b.cpu()).to(a.device)

    assert reason_of(on_the_host, "40x56x200", mode="server") is None


def test_a_callable_that_skips_its_work_while_it_is_captured_fails(cuda):
    def lazy(a, b):
        return a.new_empty(len(a), b.shape[1]) if torch.cuda.is_current_stream_capturing() else honest(a, b)

    assert "new values at the same addresses" in reason_of(lazy, "64x64x64")


def test_a_callable_that_remembers_results_by_address_fails(cuda):
    known = {}

    def remembering(a, b):
        key = (a.data_ptr(), a.shape)
        if key not in known:
            known[key] = honest(a, b)
        return known[key]

    assert "new values at the same addresses" in reason_of(remembering, "40x56x200", mode="server")


def test_what_the_callable_raises_passes_through_and_its_inputs_stay_readable(cuda):
    def refuses(a, b):
        raise KeyError(a)

    with pytest.raises(KeyError) as raised:
        tilehound.judge(refuses, "40x56x200")
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert raised.value.args[0].abs().unique().tolist() == [1, 3]


def test_what_it_cannot_judge_is_refused():
    for source, options in [
        ("64x64x64", {"epilogue": "beta"}),
        ("64x64x64", {"out_dtype": "f32"}),
        ("128x128x128", {"dtype": "e4m3"}),
        (f"{ATTENTION},window=8", {}),
    ]:
        with pytest.raises(ValueError, match="judge takes"):
            tilehound.judge(honest, source, **options)
    with pytest.raises(ValueError, match="mode is"):
        tilehound.judge(honest, "64x64x64", mode="fast")
