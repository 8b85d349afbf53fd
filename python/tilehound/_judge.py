"""Puts a callable that launches its own kernels before the referee: Triton, CuTe DSL, cuTile or PyTorch."""

import json
from collections.abc import Iterable
from functools import cache, partial
from itertools import zip_longest
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from . import _gpus
from ._judge_host import Host, Kernel, WrongResult
from ._tune import Source, _flags, _run, _source_words

_DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
_KEYS = ("status", "reason", "us", "torch_us", "speedup", "noise", "error")
_capturable_stream = cache(torch.cuda.Stream)  # One for each GPU, since PyTorch keeps memory for each stream.


def _problems(source: "Source | Iterable[Source]", options: dict[str, object]) -> list[dict[str, Any]]:
    status, output, messages = _run(["shapes", "--json", *_flags(options), "--", *_source_words(source)], "")
    if status != 0:
        raise ValueError(messages)
    rows: list[dict[str, Any]] = json.loads(output)
    return rows


def _pytorchs_call(row: dict[str, Any]) -> Kernel:
    if row.get("dtype") in _DTYPES and not row.get("unsupported"):
        plain = row.get("lengths") == "equal" and not (row.get("softcap") or row.get("sinks"))
        if row["op"] == "attention" and row["mask"] in ("", None, "causal") and plain:
            grouped = row["heads"] != row["kv_heads"]
            return partial(scaled_dot_product_attention, is_causal=bool(row["mask"]), enable_gqa=grouped)
        if row["op"] == "gemm" and row["out_dtype"] == row["dtype"] and not row.get("groups"):
            if not row["epilogue"]:
                return torch.matmul
            if row["epilogue"] == "bias":
                return lambda a, b, bias: (torch.addmm if a.ndim == 2 else torch.baddbmm)(bias, a, b)
    raise ValueError(
        "judge takes f16, bf16 and f32 GEMMs with no epilogue or a bias, and attention of equal lengths "
        f"with no mask or a causal one, no cap and no sinks; not {row}"
    )


def _verdict(fn: Kernel, baseline: Kernel, row: dict[str, Any], mode: str) -> dict[str, Any]:
    from . import _referee  # A program that only serves never loads it.

    ordinal = torch.cuda.current_device()
    # Without graphs the stream stays, so that a callable may also launch on the default one.
    stream = torch.cuda.current_stream() if mode == "server" else _capturable_stream(ordinal)
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.stream(stream):
        host = Host(fn, baseline, _DTYPES[row["dtype"]], "cuda")
        try:
            values = _referee.judge(row, mode, ordinal, stream.cuda_stream, host)
        except WrongResult as wrong:
            values = ("failed", f"wrong: {wrong}")
    return dict(zip_longest(_KEYS, values))


def judge(
    fn: Kernel, source: "Source | Iterable[Source]", *, mode: str = "mixed", **options: object
) -> list[dict[str, Any]]:
    """Checks `fn` on each problem of `source`, and if it is right times it beside PyTorch's own call.

    `fn` returns its result, and gets `(a, b)` as torch.matmul does, `(a, b, bias)` with that epilogue, or
    `(q, k, v)` as scaled_dot_product_attention does. It runs in this process, so it must be trusted, and what
    it raises passes through. `options` fill in the source, as for `tune`. Returns a row for each problem.
    """
    if mode not in _gpus.MODES:
        raise ValueError(f"mode is {mode!r}; expected one of {', '.join(_gpus.MODES)}")
    problems = [(row, _pytorchs_call(row)) for row in _problems(source, options)]
    if not torch.cuda.is_available():
        raise RuntimeError("tilehound.judge needs a GPU, and PyTorch sees none")
    target = {"mode": mode, "gpu": torch.cuda.get_device_name()}
    return [row | target | _verdict(fn, baseline, row, mode) for row, baseline in problems]
