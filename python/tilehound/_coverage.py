"""How much of a model's matrix work is on tilehound's kernels, and why the rest is not."""

import warnings
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import nn

from ._decode import generate_notes
from ._diffusers import processors_left
from ._experts import experts_per_token, is_experts, is_taken_experts
from ._layer import OptimizedLinear, TunedLinear, is_plain_linear
from ._library_layers import is_taken_layer
from ._packed import HALF_TYPES
from ._quantized.experts import PackedExperts
from ._quantized.holder import Holder
from ._quantized.taking import why_unpacked
from ._transformers import attention_left

OWN = "own"
AS_FAST = "the stock kernel is expected to be as fast"
_LEAST_TO_JUDGE = 10**9  # Multiply-adds. A program's first graphs may be scraps between graph breaks.

_compiled: Counter[str] = Counter()
_has_warned = False


class Coverage(NamedTuple):
    """Shares of the multiply-adds, which add up to 1 if there are any."""

    own: float
    left: dict[str, float]  # By reason, the largest first.
    notes: list[str]  # On attention that was left, where that has no share, and on `generate()`.

    def __str__(self) -> str:
        left = [f"{share:6.1%} left: {reason}" for reason, share in self.left.items()]
        return "\n".join([f"{self.own:6.1%} on tilehound", *left, *self.notes])

    @property
    def is_mostly_out_of_reach(self) -> bool:
        return sum(share for reason, share in self.left.items() if reason != AS_FAST) > 0.5


def _shares(work: Counter[str], notes: list[str]) -> Coverage:
    shares = {reason: amount / work.total() for reason, amount in (+work).most_common()}
    return Coverage(shares.pop(OWN, 0.0), shares, notes)


def models_of(model: object) -> list[nn.Module]:
    """Itself, or a pipeline's."""
    if isinstance(model, nn.Module):
        return [model]
    if not isinstance(components := getattr(model, "components", None), dict):
        raise TypeError(f"expected a torch.nn.Module or a diffusers pipeline, not {type(model).__name__}")
    return [each for each in components.values() if isinstance(each, nn.Module)]


def _weights(module: Any) -> int:
    """Those that one token is multiplied by."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return 0
    if not module._modules and hasattr(module, "in_features") and hasattr(module, "out_features"):
        return int(module.in_features * module.out_features)  # Packed weights have other shapes.
    if isinstance(module, PackedExperts):
        top = experts_per_token(module.stock.config)
        shapes = module.packed_up.shape, module.packed_down.shape
        return sum(n * k * (top or count) for count, n, k in shapes)
    tensors = {name: each for name, each in module.named_parameters(recurse=False) if each.dim() > 1}
    if is_experts(module):
        top = experts_per_token(module.config)
        stacks = [each for name, each in tensors.items() if name.endswith("proj")]
        return sum(each.numel() // len(each) * (top or len(each)) for each in stacks)
    return sum(each.numel() for name, each in tensors.items() if "weight" in name or "proj" in name)


def _fate(module: nn.Module) -> str:
    if isinstance(module, Holder):
        return OWN if module.compute_dtype in HALF_TYPES else "packed layers need a 16-bit type"
    if reason := why_unpacked(module):
        return reason
    is_taken = is_taken_layer(module) or (is_plain_linear(module) and isinstance(module, TunedLinear))
    if not is_taken and not is_taken_experts(module):
        return f"{type(module).__name__} layers were not replaced"
    is_untuned = isinstance(module, OptimizedLinear) or is_taken_layer(module)
    if is_untuned and getattr(module.weight, "dtype", None) == torch.float32:
        return "float32 layers need tuning, or a 16-bit type"
    return OWN


def coverage(model: object = None) -> Coverage:
    """Of a model or a pipeline after `optimize` or `patch`: the work that can run on own kernels.

    Without one, or for a compiled one: the work that does, in all the graphs that the backend has compiled.
    """
    if model is None or isinstance(model, torch._dynamo.OptimizedModule):
        return _shares(_compiled, [])
    return _of_layers(model)


def _of_layers(model: object) -> Coverage:
    work: Counter[str] = Counter()
    notes: set[str] = set()
    for part in models_of(model):
        notes |= attention_left(part) | processors_left(part) | generate_notes(part)
        for module in part.modules():
            work[_fate(module)] += _weights(module)
    return _shares(work, sorted(notes))


def _warn(door: str, report: Coverage) -> None:
    warnings.warn(f"{door} left most of the matrix work to PyTorch:\n{report}", RuntimeWarning, stacklevel=4)


def warn_if_most_is_left(function: str, model: object) -> None:
    if (report := _of_layers(model)).is_mostly_out_of_reach:
        _warn(f"tilehound.{function}", report)


def add_compiled(work: Counter[str]) -> None:
    global _has_warned
    _compiled.update(work)
    if not _has_warned and _compiled.total() >= _LEAST_TO_JUDGE and coverage().is_mostly_out_of_reach:
        _has_warned = True
        _warn("tilehound's backend", coverage())


def forget_compiled() -> None:
    global _has_warned
    _compiled.clear()
    _has_warned = False
