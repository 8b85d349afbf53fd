"""`tilehound tune` from Python. It is another process, so a faulty candidate cannot harm this one."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _gpus
from ._program import PROGRAM, program_environment

if TYPE_CHECKING:
    import torch

Source: TypeAlias = "str | os.PathLike[str]"

_DTYPE_NAMES = {"torch.float16": "f16", "torch.bfloat16": "bf16", "torch.float32": "f32"}


class TuneError(RuntimeError):
    """Some of the work failed. `rows` has what was reported all the same, and its winners are served."""

    def __init__(self, message: str, rows: Iterable[dict[str, Any]] = ()) -> None:
        super().__init__(message)
        self.rows = list(rows)


def _text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(map(_text, value))
    return _DTYPE_NAMES.get(str(value), str(value))


def _source_words(source: object) -> list[str]:
    if isinstance(source, Iterable) and not isinstance(source, str):
        return [_text(each) for each in source]
    return [_text(source)]


def _flags(options: dict[str, object]) -> Iterator[str]:
    for name, value in options.items():
        flag = "--" + name.removesuffix("_").replace("_", "-")
        if value is True:
            yield flag
        elif value is not None and value is not False:
            text = _text(value)
            if not text:
                raise ValueError(f"{name} is empty; give it a value, or leave it out")
            yield f"{flag}={text}"


def _layer_table(model: "torch.nn.Module", dtype: object, fuse: bool) -> str:
    """A row without M for each layer that `patch` takes or fuses. Equal rows add up to a problem's calls."""
    from ._epilogues import epilogue_text
    from ._layer import is_plain_linear
    from ._patch import gated_mlps, linear_layers

    def row(layer: Any, halves: int = 1, activation: str | None = None) -> str:
        epilogue = epilogue_text(layer.bias is not None, activation, False)
        return _text([halves * layer.out_features, layer.in_features, dtype or layer.weight.dtype, epilogue])

    rows = [row(layer) for layer in linear_layers(model)]
    for module, parts in gated_mlps(model) if fuse else ():
        gate: Any = module.get_submodule(parts.gate)
        if is_plain_linear(gate) and _text(dtype or gate.weight.dtype) in ("f16", "bf16"):
            rows.append(row(gate, 2, parts.activation))
    return "\n".join(["n,k,dtype,epilogue", *rows, ""]) if rows else ""


def _other_layers(model: "torch.nn.Module", tokens: object, fuse: bool) -> list[str]:
    from ._packed_problems import problems_of

    if not problems_of(model, [1], fuse):
        return []
    # The program knows the default token counts, and what "serving" means.
    command = [str(PROGRAM), "shapes", "--json", *_flags({"tokens": tokens}), "gemm:n=8,k=8"]
    ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode != 0:
        raise ValueError(ended.stderr.strip())
    return problems_of(model, [row["m"] for row in json.loads(ended.stdout)], fuse)


def _run(arguments: list[str], table: str) -> tuple[int, str, str]:
    """The exit status, the output and the messages. The messages also go to sys.stderr as they come."""
    import tempfile  # It takes longer to import than the rest of the package.

    messages = []
    with tempfile.TemporaryFile("w+") as given, tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        given.write(table)
        given.seek(0)
        with subprocess.Popen(
            [PROGRAM, *arguments],
            stdin=given,
            stdout=output,
            stderr=subprocess.PIPE,
            errors="replace",
            env=program_environment(),
        ) as process:
            try:
                for line in process.stderr or ():
                    messages.append(line)
                    sys.stderr.write(line)
            except BaseException:
                process.terminate()  # A notebook interrupts only Python. Finished rounds are stored already.
                raise
        output.seek(0)
        return process.returncode, output.read(), "".join(messages[-10:]).strip()


def tune(source: "Source | Iterable[Source] | torch.nn.Module", **options: object) -> list[dict[str, Any]]:
    """Searches for kernels, stores the winners, and serves them from the next call on.

    `source` is a source of the command line, several of them, or a model, whose linear layers are read.
    `options` are those of `tilehound tune`, such as `dtype="bf16"`, `tokens=[1, 16]` or `force=True`.
    Returns the rows of `--json`. Raises ValueError for bad input, and TuneError if anything else fails.
    """
    table = ""
    pytorch = sys.modules.get("torch")
    if pytorch is not None and isinstance(source, pytorch.nn.Module):
        # A call that needs gradients, or is under constraints, is never fused.
        fuse = not any([*_gpus.constraints(), *map(options.get, ("training", "sms", "batch_invariant"))])
        table = _layer_table(source, options.pop("dtype", None), fuse)
        sources = ["-"] * bool(table) + _other_layers(source, options.get("tokens"), fuse)
        if not sources:
            raise ValueError(f"{type(source).__name__} has no torch.nn.Linear to tune")
    else:
        sources = _source_words(source)

    database = options.get("db")
    mode = _text(options.get("mode") or "mixed").lower()
    if mode not in _gpus.MODES:
        raise ValueError(f"mode is {mode!r}; expected one of {', '.join(_gpus.MODES)}")
    # Tuning must not lift a constraint that the program has set, nor find winners that it would not use.
    in_force = _gpus.constraints()
    options = {"sms": in_force.sms or None, "batch_invariant": in_force.batch_invariant, **options}
    status, output, messages = _run(["tune", "--json", *_flags(options), "--", *sources], table)
    rows: list[dict[str, Any]] = json.loads(output) if output and status >= 0 else []
    if rows:
        _gpus.serve(None if database is None else Path(_text(database)), rows[0].get("mode", mode))
        _gpus.constrain(sms=rows[0]["sms"], batch_invariant=bool(rows[0]["batch_invariant"]))
    if status == 2:
        raise ValueError(messages)
    if status != 0:
        reasons = {row["reason"] for row in rows if row.get("reason")}
        raise TuneError("\n".join([f"tuning ended with status {status}:", messages, *sorted(reasons)]), rows)
    return rows
