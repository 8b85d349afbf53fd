"""Tuned GEMM and attention for NVIDIA GPUs. `tune` and `stats` work without PyTorch; the rest imports it."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from ._gpus import constrain, stats
from ._tune import TuneError, tune

__all__ = [
    "PackedWeight",
    "TuneError",
    "addmm",
    "constrain",
    "coverage",
    "grouped_matmul",
    "judge",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "moe",
    "optimize",
    "pack_weight",
    "paged_attention",
    "patch",
    "register_checkpoints",
    "register_transformers",
    "route",
    "scaled_dot_product_attention",
    "scaled_matmul",
    "stats",
    "tune",
    "varlen_attention",
]

# Importing PyTorch takes seconds, which the console command must not pay.
if TYPE_CHECKING or sys.modules.get("torch") is not None:
    from . import _backend as _backend
    from ._attention import paged_attention, scaled_dot_product_attention, varlen_attention
    from ._coverage import coverage
    from ._cross_entropy import linear_cross_entropy
    from ._functions import addmm, grouped_matmul, linear, matmul, scaled_matmul
    from ._judge import judge
    from ._moe import moe
    from ._moe_routing import route
    from ._optimize import optimize
    from ._packed import PackedWeight, pack_weight
    from ._patch import patch
    from ._quantized import register_checkpoints
    from ._transformers import register_transformers
else:
    _MODULES = {
        "coverage": "._coverage",
        "judge": "._judge",
        "moe": "._moe",
        "linear_cross_entropy": "._cross_entropy",
        "optimize": "._optimize",
        "pack_weight": "._packed",
        "paged_attention": "._attention",
        "patch": "._patch",
        "register_checkpoints": "._quantized",
        "register_transformers": "._transformers",
        "route": "._moe_routing",
        "scaled_dot_product_attention": "._attention",
        "varlen_attention": "._attention",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            import_module("torch")
        except ImportError as error:
            raise ImportError(f"tilehound.{name} needs PyTorch; pip install torch") from error
        globals()[name] = getattr(import_module(_MODULES.get(name, "._functions"), __name__), name)
        return globals()[name]
