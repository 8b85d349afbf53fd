"""Gives a module another `forward` by changing its class, so its parameters and hooks stay as they are."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

# From the module's own class and any details, the new `forward`.
MakeForward = Callable[..., Callable[..., Any]]


def own_class(module: nn.Module) -> Any:
    """The one that it had at first."""
    return vars(type(module)).get("_own_class", type(module))


def _new_module(*recipe: Any) -> nn.Module:
    return object.__new__(_derived_class(*recipe))


@functools.cache
def _derived_class(base: Any, make: MakeForward, *details: Hashable) -> type[nn.Module]:
    """It has its base's name, by which frameworks choose the modules to wrap or to keep on one GPU."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_module, (base, make, *details), *base.__reduce_ex__(self, max(protocol, 2))[2:]

    forward = functools.wraps(base.forward)(make(base, *details))
    return type(base.__name__, (base,), {"_own_class": base, "forward": forward, "__reduce_ex__": reduce})


def give_forward(module: nn.Module, make: MakeForward, *details: Hashable) -> None:
    module.__class__ = _derived_class(own_class(module), make, *details)
