"""The class that `patch` gives to linear layers."""

from typing import Any, TypeGuard

from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from ._functions import lasting_objection, linear_by_operator
from ._gpus import Verdicts, fallbacks
from ._short_path import is_watched, product

_MAX_VERDICTS = 256  # For each layer.

# Some loaders of adapters replace nn.Linear.forward for the whole process, before or after this import.
_is_stock = getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
STOCK_FORWARD = nn.Linear.forward if _is_stock else None


class TunedLinear(nn.Linear):
    """A linear layer that uses a winner where it has a good one, and PyTorch elsewhere."""

    # By the input's size, which is negative under autocast. A layer gets its own at its first call.
    _verdicts = Verdicts()

    def forward(self, input: Tensor) -> Tensor:
        if nn.Linear.forward is not STOCK_FORWARD:
            return super().forward(input)
        # A call that PyTorch gets must cost no more than without the patch. Module.__getattr__ is slow enough
        # to pay for the look-up of a verdict, but for no further function call.
        parameters: dict[str, Any] = self._parameters
        try:
            weight, bias = parameters["weight"], parameters["bias"]
        except KeyError:  # Pruning and sharding move parameters out of that dictionary.
            weight, bias = self.weight, self.bias
        if not is_dynamo_compiling() and type(input) is Tensor:
            size = -input.numel() if _is_any_autocast_enabled() else input.numel()
            reason = self._verdicts.get(size)
            if reason is None and not is_watched():
                reason = self.note(size, lasting_objection(input, weight, bias))
            if reason:
                fallbacks[reason] += 1
                return functional.linear(input, weight, bias)
        result = product(input, weight, bias, True, True)
        return linear_by_operator(input, weight, bias, None, True) if result is None else result

    def note(self, size: object, reason: str) -> str:
        if self._verdicts is TunedLinear._verdicts or len(self._verdicts) >= _MAX_VERDICTS:
            vars(self)["_verdicts"] = Verdicts()
        self._verdicts[size] = reason
        return reason

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """Behind `to` and its like. Another type or device has other winners."""
        self._verdicts.clear()
        return super()._apply(*arguments, **options)  # type: ignore[no-untyped-call]


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether it is known to compute a plain product: no subclass, and no replaced `forward`."""
    return (
        type(module) in (nn.Linear, TunedLinear)
        and "forward" not in vars(module)
        and nn.Linear.forward is STOCK_FORWARD
    )
