"""Puts all that it can of a model, or of a pipeline's models, on tilehound."""

from typing import TypeVar

from ._coverage import models_of, warn_if_most_is_left
from ._decode import take_generate
from ._diffusers import take_processors
from ._experts import take_experts
from ._layer import OptimizedLinear
from ._library_layers import take_layer
from ._patch import take_linear_layers
from ._transformers import take_attention

Target = TypeVar("Target")


def optimize(model: Target) -> Target:
    """Changes a torch.nn.Module or a diffusers pipeline in place, and returns it. No parameter is touched.

    It needs no tuning, and does not call torch.compile. A product that would not gain stays PyTorch's.
    """
    for part in models_of(model):
        take_linear_layers(part, OptimizedLinear, fuse=True)
        for module in part.modules():
            take_layer(module)
            take_generate(module)
        take_attention(part)
        take_experts(part)
        take_processors(part)
    warn_if_most_is_left("optimize", model)
    return model
