"""Puts all that it can of a model, or of a pipeline's models, on tilehound."""

import warnings
from typing import Literal, TypeVar

from torch import nn

from ._coverage import models_of, warn_if_most_is_left
from ._decode import take_generate
from ._diffusers import take_processors
from ._experts import take_experts
from ._layer import OptimizedLinear
from ._library_layers import take_layer
from ._patch import take_linear_layers
from ._quantized.taking import pack_losslessly, take_quantised_layers
from ._transformers import take_attention

Target = TypeVar("Target")


def optimize(model: Target, *, pack: Literal["lossless"] | None = None) -> Target:
    """Changes a torch.nn.Module or a diffusers pipeline in place, and returns it.

    It needs no tuning, and does not call torch.compile. A product that would not gain stays PyTorch's.
    Quantised layers are repacked, and with `pack` so are 16-bit ones, whose weights then cannot be trained.
    No other parameter is touched, and the state dict stays the same.
    """
    if pack not in (None, "lossless"):
        raise ValueError(f"pack is {pack!r}; expected 'lossless', or None")
    parts = models_of(model)
    for part in parts:
        take_quantised_layers(part)
    # Together, since a pipeline's models may share weights.
    if pack is not None and not pack_losslessly(nn.ModuleList(parts)):
        warnings.warn(
            f"tilehound.optimize packed nothing: {type(model).__name__} has no plain torch.nn.Linear with a "
            "16-bit weight of its own; load it with dtype=torch.bfloat16",
            RuntimeWarning,
            stacklevel=2,
        )
    for part in parts:
        take_linear_layers(part, OptimizedLinear, fuse=True)
        for module in part.modules():
            take_layer(module)
            take_generate(module)
        take_attention(part)
        take_experts(part)
        take_processors(part)
    warn_if_most_is_left("optimize", model)
    return model
