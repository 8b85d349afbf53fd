"""The classes that `patch` and `optimize` give to linear layers."""

from typing import Any, TypeGuard

from torch import Tensor, nn
from torch.nn import functional

from . import _cuda
from ._epilogues import GATED_PAIRS
from ._functions import linear_by_operator
from ._gpus import fallbacks
from ._launch import Call, launch
from ._product import Recipe, read_product
from ._worth import UNTUNED, is_worthwhile

_TUNED_ONLY = {activation: Recipe(activation, tuned_only=True) for activation in (None, *GATED_PAIRS)}

# Some loaders of adapters replace nn.Linear.forward for the whole process, before or after this import.
_is_stock = getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
STOCK_FORWARD = nn.Linear.forward if _is_stock else None


def _read_guess(options: tuple[str | None], tensors: Any) -> Call | str | None:
    """A Reader, for the calls on which a first guess is expected to beat PyTorch."""
    call, x = read_product(options, tensors), tensors[0]
    if not isinstance(call, Call) or x.is_meta or not _cuda.is_hopper(ordinal := x.get_device()):
        return "untuned"
    return call if is_worthwhile(call, "eager", options[0] is not None, ordinal=ordinal) else "untuned"


def try_product(activation: str | None, tensors: tuple[Any, ...], guesses: bool) -> Tensor | str | None:
    """As `launch`, on a good winner or, if it `guesses`, on a first guess. A reason is counted."""
    result: Tensor | str | None = launch(read_product, _TUNED_ONLY[activation], tensors)
    if type(result) is str:
        if guesses and result in UNTUNED:
            guessed = launch(_read_guess, (activation,), tensors)
            if type(guessed) is Tensor:
                return guessed
        if activation is None:  # The layers of a gated pair count for themselves.
            fallbacks[result] += 1
    return result


class TunedLinear(nn.Linear):
    """A linear layer that uses a winner where it has a good one, and PyTorch elsewhere."""

    guesses = False

    def forward(self, input: Tensor) -> Tensor:
        if nn.Linear.forward is not STOCK_FORWARD:
            return super().forward(input)
        # Module.__getattr__ is slow enough to pay for the look-up of a plan.
        parameters: dict[str, Any] = self._parameters
        try:
            weight, bias = parameters["weight"], parameters["bias"]
        except KeyError:  # Pruning and sharding move parameters out of that dictionary.
            weight, bias = self.weight, self.bias
        result = try_product(None, (input, weight, None, bias), self.guesses)
        if type(result) is Tensor:
            return result
        if type(result) is str or self.guesses:
            return functional.linear(input, weight, bias)
        return linear_by_operator(input, weight, bias, None, _TUNED_ONLY[None])


class OptimizedLinear(TunedLinear):
    """It also uses a first guess where that is expected to win.

    It never calls an operator, which would cost the host more than a guess gains, and hide the product from
    a compiler.
    """

    guesses = True


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether it is known to compute a plain product: no subclass, and no replaced `forward`."""
    return (
        type(module) in (nn.Linear, TunedLinear, OptimizedLinear)
        and "forward" not in vars(module)
        and nn.Linear.forward is STOCK_FORWARD
    )
