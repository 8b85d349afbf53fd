"""The class that `patch` gives to linear layers."""

from typing import Any, TypeGuard

from torch import Tensor, nn
from torch.nn import functional

from ._functions import linear_by_operator
from ._gpus import fallbacks
from ._launch import launch
from ._product import Recipe, read_product

_TUNED_ONLY = Recipe(tuned_only=True)

# Some loaders of adapters replace nn.Linear.forward for the whole process, before or after this import.
_is_stock = getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
STOCK_FORWARD = nn.Linear.forward if _is_stock else None


class TunedLinear(nn.Linear):
    """A linear layer that uses a winner where it has a good one, and PyTorch elsewhere."""

    def forward(self, input: Tensor) -> Tensor:
        if nn.Linear.forward is not STOCK_FORWARD:
            return super().forward(input)
        # Module.__getattr__ is slow enough to pay for the look-up of a plan.
        parameters: dict[str, Any] = self._parameters
        try:
            weight, bias = parameters["weight"], parameters["bias"]
        except KeyError:  # Pruning and sharding move parameters out of that dictionary.
            weight, bias = self.weight, self.bias
        result = launch(read_product, _TUNED_ONLY, (input, weight, None, bias))
        if type(result) is Tensor:
            return result
        if type(result) is str:
            fallbacks[result] += 1
            return functional.linear(input, weight, bias)
        return linear_by_operator(input, weight, bias, None, _TUNED_ONLY)


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether it is known to compute a plain product: no subclass, and no replaced `forward`."""
    return (
        type(module) in (nn.Linear, TunedLinear)
        and "forward" not in vars(module)
        and nn.Linear.forward is STOCK_FORWARD
    )
