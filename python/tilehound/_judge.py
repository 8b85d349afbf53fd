"""The referee's method, for a callable that launches its own kernels: Triton, CuTe DSL, cuTile or PyTorch."""

import json
from collections.abc import Iterable
from typing import Any

import torch

from . import _gpus, _stopwatch
from ._trials import Kernel, Trial, trial_of
from ._tune import Source, _flags, _run, _source_words


def _problems(source: "Source | Iterable[Source]", options: dict[str, object]) -> list[dict[str, Any]]:
    status, output, messages = _run(["shapes", "--json", *_flags(options), "--", *_source_words(source)], "")
    if status != 0:
        raise ValueError(messages)
    rows: list[dict[str, Any]] = json.loads(output)
    return rows


def _verdict(fn: Kernel, trial: Trial, mode: str) -> dict[str, Any]:
    fault, error = trial.check(fn)
    if not fault:
        race = _stopwatch.Race(fn, trial, mode)
        times = race.times()
        fault = race.check_afterwards()
    if fault:
        return {"status": "failed", "reason": f"wrong: {fault}"}
    return {
        "status": "measured",
        "us": times.us,
        "torch_us": times.baseline_us,
        "speedup": times.baseline_us / times.us,
        "noise": times.noise,
        "error": error,
    }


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
    rows = _problems(source, options)
    trials = [trial_of(row, "cuda") for row in rows]
    if not torch.cuda.is_available():
        raise RuntimeError("tilehound.judge needs a GPU, and PyTorch sees none")
    blank = dict.fromkeys(("status", "reason", "us", "torch_us", "speedup", "noise", "error"))
    target = {"mode": mode, "gpu": torch.cuda.get_device_name()}
    with torch.no_grad():
        return [
            row | target | blank | _verdict(fn, trial, mode) for row, trial in zip(rows, trials, strict=True)
        ]
