"""Puts a model's linear layers on tilehound."""

import warnings
from typing import TypeVar

from torch import nn

from . import _mlp
from ._coverage import warn_if_most_is_left
from ._layer import TunedLinear, is_plain_linear
from ._mlp_form import GatedMlp, recognise

Model = TypeVar("Model", bound=nn.Module)


def linear_layers(model: nn.Module) -> list[nn.Linear]:
    return [module for module in model.modules() if is_plain_linear(module)]


def gated_mlps(model: nn.Module) -> list[tuple[nn.Module, GatedMlp]]:
    return [(module, parts) for module in model.modules() if (parts := recognise(module))]


def take_linear_layers(model: nn.Module, kind: type[TunedLinear], fuse: bool) -> None:
    for layer in linear_layers(model):
        if not isinstance(layer, kind):
            layer.__class__ = kind
    for module, parts in gated_mlps(model) if fuse else ():
        _mlp.fuse(module, parts)


def patch(model: Model, *, fuse: bool = True) -> Model:
    """Changes the class of each torch.nn.Linear in `model`. Returns `model`.

    With `fuse`, it also changes that of each gated MLP. No parameter is touched.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module, not {type(model).__name__}")
    take_linear_layers(model, TunedLinear, fuse)
    if linear_layers(model):
        warn_if_most_is_left("patch", model)
    else:
        warnings.warn(
            f"tilehound.patch replaced nothing: {type(model).__name__} has no plain torch.nn.Linear; "
            "`tilehound run` reaches other layers that call cuBLAS",
            RuntimeWarning,
            stacklevel=2,
        )
    return model
