"""Puts a model's linear layers on tilehound."""

import warnings
from typing import TypeVar

from torch import Tensor, nn

from ._functions import linear_by_operator
from ._short_path import product

Model = TypeVar("Model", bound=nn.Module)


class TunedLinear(nn.Linear):
    """A linear layer that uses a winner where it has a good one, and PyTorch elsewhere."""

    def forward(self, input: Tensor) -> Tensor:
        # Module.__getattr__ is slow enough to pay for the look-up of a plan. Pruning and sharding move
        # parameters out of this dictionary.
        parameters = self._parameters
        weight: Tensor | None = parameters.get("weight")
        if weight is None:
            weight = self.weight
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        result = product(input, weight, bias, True, True)
        return linear_by_operator(input, weight, bias, None, True) if result is None else result


def linear_layers(model: nn.Module) -> list[nn.Linear]:
    """Those that are known to compute a plain product: no subclass, and no replaced `forward`."""
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.Linear)
        and type(module) in (nn.Linear, TunedLinear)
        and "forward" not in vars(module)
    ]


def patch(model: Model) -> Model:
    """Changes the class of each torch.nn.Linear in `model`, and nothing else. Returns `model`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module, not {type(model).__name__}")
    layers = linear_layers(model)
    for layer in layers:
        layer.__class__ = TunedLinear
    if not layers:
        warnings.warn(
            f"tilehound.patch replaced nothing: {type(model).__name__} has no plain torch.nn.Linear; "
            "`tilehound run` reaches other layers that call cuBLAS",
            RuntimeWarning,
            stacklevel=2,
        )
    return model
