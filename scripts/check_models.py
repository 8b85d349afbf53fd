#!/usr/bin/env python3
"""Holds `tilehound shapes` to real forward passes of the installed transformers' architectures.

Each is built from its default config and read. Then it runs on the CPU, with weights of zeros, on inputs of a
size that the reader has not seen. For each N and K, its products must have the rows that `shapes` lists.

usage: PYTHONPATH=build/python scripts/check_models.py [MODEL_TYPE...]
"""

import json
import math
import mmap
import os
import re
import shlex
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tilehound._models import Refusal, summary
from tilehound._models.building import build_transformers
from tilehound._models.layers import describe
from tilehound._models.passes import Pass, find_passes
from tilehound._models.recorder import weight_name
from tilehound._models.weightless import tensors_in
from tilehound._program import PROGRAM

aten = torch.ops.aten
PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1}
NEITHER_TEXT_NOR_IMAGES_NOR_SOUND = {"past_values", "states", "state", "grid_features"}
MAP_NORESERVE = 0x4000

Rows = Counter[tuple[int, int]]


def zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    """Its pages take no memory until they are written."""
    size = max(tensor.untyped_storage().nbytes(), 8)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


def address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class WeightProducts(TorchDispatchMode):
    """Counts the rows of PyTorch's basic products that have a weight. Long computations are left as zeros."""

    def __init__(self, model: torch.nn.Module, skipped: set[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rows: Rows = Counter()
        self.skipped = skipped
        self.weights: dict[int, tuple[str, torch.Tensor]] = {
            address(one): (weight_name(name), one) for name, one in model.named_parameters()
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs, tensors = func.overloadpacket, kwargs or {}, tensors_in(args)
        if operator in PRODUCTS:
            self.count(*args[PRODUCTS[operator] :][:2])
        sizes = [tensor.numel() for tensor in tensors]
        if operator is aten.mul:
            sizes.append(math.prod(torch.broadcast_shapes(*(tensor.shape for tensor in tensors))))
        is_long = operator in (*PRODUCTS, aten.convolution) or max(sizes, default=0) > 1 << 21
        if (
            is_long
            and not func.is_view
            and tensors[0].is_floating_point()
            and torch.Tag.dynamic_output_shape not in func.tags
        ):
            if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
                return args[0]
            on_meta = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args)
            result = func(*on_meta, **{**kwargs, "device": "meta"} if "device" in kwargs else kwargs)
            result = tree_map_only(torch.Tensor, zeros_like, result)
        else:
            result = func(*args, **kwargs)
        # What is computed from weights alone is a weight, unless it is itself a product.
        if (
            operator not in PRODUCTS
            and tensors
            and all(address(tensor) in self.weights for tensor in tensors)
        ):
            for made in tensors_in(result):
                self.weights.setdefault(
                    address(made), (self.weights[address(max(tensors, key=torch.numel))][0], made)
                )
        return result

    def count(self, left: torch.Tensor, right: torch.Tensor) -> None:
        if any(frame.f_code.co_name == "eager_attention_forward" for frame, _ in traceback.walk_stack(None)):
            return  # A learned query is no layer.
        for rows, weight in ((left, right), (right.mT, left.mT)):
            if address(weight) in self.weights:
                if self.weights[address(weight)][0] not in self.skipped:
                    self.rows[weight.shape[-1], weight.shape[-2]] += math.prod(rows.shape[:-1])
                return


def shapes(config: dict[str, Any], layers: dict[str, Any] | None, *options: str) -> list[dict[str, Any]]:
    """The program's reading of a config, where the package's reader would answer with `layers`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        Path(folder, "layers").write_text(json.dumps(layers))
        reader = f"cat {shlex.quote(folder)}/layers #" if layers else ""
        command = [str(PROGRAM), "shapes", folder, "--json", "--dtype=bf16", *options]
        ended = subprocess.run(
            command, env={"TILEHOUND_MODEL_READER": reader}, capture_output=True, text=True
        )
    return [] if ended.returncode != 0 else list(json.loads(ended.stdout))


def difference(model: Any, layers: dict[str, Any], one: Pass, earlier: set[str], times: int) -> str:
    """On an input that is so many `times` the pass's own."""
    tokens = one.tokens[0] + (times - 1) * (one.tokens[1] - one.tokens[0])
    own = {**layers, "layers": [call for call in one.calls if "n" in call]}
    listed: Rows = Counter()
    config = {"model_type": "traced", "architectures": ["Traced"]}  # As in the pass, a head takes all tokens.
    for row in shapes(config, own, "--separate-layers", f"--tokens={tokens}"):
        if row["op"] == "gemm":  # A layer of experts also has rows for its products.
            listed[row["n"], row["k"]] += row["m"] * row["batch"] * row["calls"]
    with torch.no_grad(), WeightProducts(model, earlier) as products:
        one.run(times * one.size)
    ran = +products.rows
    return (
        ""
        if listed == ran
        else f"{one.prefix}{one.method} lists {dict(listed - ran)}, runs {dict(ran - listed)}"
    )


def known_type_difference(model: Any, layers: dict[str, Any]) -> str:
    """The program reads some types without Python. Under another type's name, it asks the reader."""
    config = {**model.config.to_dict(), "architectures": [type(model).__name__]}
    text = json.dumps(config, default=str)
    configs = json.loads(text), json.loads(re.sub(r'"model_type": "[^"]*"', '"model_type": "traced"', text))
    for options in (["--separate-layers"], ["--attention", "--context=100000"]):
        readings = [shapes(each, layers, "--tokens=7,9000", *options) for each in configs]
        keys = ("m", "n", "k", "groups", "epilogue", "heads", "kv_heads", "q", "kv", "d", "mask", "calls")
        known, traced = (
            {
                str([row.get(key) for key in keys])
                for row in rows
                if row["op"] == "gemm" or not layers["attention_remark"]
            }
            for rows in readings
        )
        if known != traced:
            return f"the config gives {sorted(known - traced)}, the model {sorted(traced - known)}"
    return ""


def check(model: Any) -> tuple[str, str]:
    """A verdict and its reason."""
    search = find_passes(model)
    try:
        layers = describe(model, search)
    except Refusal as refusal:
        return "refused", str(refusal)
    if not layers["layers"]:
        return "right: it has no linear layer", ""
    for module in model.modules():
        # Parameters, buffers and a module's own caches are all in its dictionaries.
        for table in (vars(module), *(one for one in vars(module).values() if isinstance(one, dict))):
            on_meta = {name: one for name, one in table.items() if getattr(one, "is_meta", None) is True}
            table.update({name: zeros_like(one) for name, one in on_meta.items()})
    earlier: set[str] = set()
    if uneven := [name for one in search.passes for name in one.uneven]:
        return "read, with a warning that some rows are rough", uneven[0]
    for one in search.passes:
        try:
            wrong = difference(model, layers, one, earlier, 4)
        except Exception:  # That may be past its longest input.
            try:
                wrong = difference(model, layers, one, earlier, 1)
            except Exception as error:
                return "read, but does not run on the CPU", summary(error)
        if wrong := wrong or (known_type_difference(model, layers) if not earlier else ""):
            return "MISREAD", wrong
        earlier |= {call["name"] for call in one.calls}
    if search.unreached:
        return (
            "right, with a warning of layers that no input reaches",
            f"{len(search.unreached)}: {search.unreached[0]}",
        )
    return "right", ""


def default_model(model_type: str) -> Any:
    import transformers
    from transformers.models.auto import modeling_auto

    config = transformers.CONFIG_MAPPING[model_type]()
    if model_type not in modeling_auto.MODEL_MAPPING_NAMES:
        tables = [
            table
            for name, table in vars(modeling_auto).items()
            if name.endswith("_MAPPING_NAMES") and name.startswith("MODEL")
        ]
        name = next(table[model_type] for table in tables if model_type in table)
        config.architectures = [name if isinstance(name, str) else name[0]]
    return build_transformers(config)


def main() -> int:
    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="critical")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    warnings.simplefilter("ignore")
    import transformers

    verdicts: Counter[str] = Counter()
    for model_type in sys.argv[1:] or transformers.CONFIG_MAPPING.keys():
        try:
            model = default_model(model_type)
        except Exception:  # It is only a part of a model, or its defaults are incomplete.
            continue
        if NEITHER_TEXT_NOR_IMAGES_NOR_SOUND & {str(model.main_input_name), *model.forward.__annotations__}:
            continue
        verdict, reason = check(model)
        verdicts[verdict] += 1
        print(f"{model_type}: {verdict}{reason and ': ' + reason}", flush=True)
    print(f"\ntransformers {transformers.__version__}, {verdicts.total()} architectures")
    for verdict, count in verdicts.most_common():
        print(f"{count:5} {count / verdicts.total():6.1%} {verdict}")
    return int("MISREAD" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
