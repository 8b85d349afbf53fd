"""Gives a module other methods by changing its class, so its parameters and hooks stay as they are."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

# From the module's own class and any details, the new `forward`, or new methods by name.
MakeForward = Callable[..., Callable[..., Any]]
MakeMethods = Callable[..., dict[str, Any]]


def own_class(module: nn.Module) -> Any:
    """The one that it had at first."""
    return vars(type(module)).get("_own_class", type(module))


def _new_module(*recipe: Any) -> nn.Module:
    return object.__new__(_derived_class(*recipe))


@functools.cache
def _derived_class(base: Any, make: MakeMethods, *details: Hashable) -> type[nn.Module]:
    """It has its base's name, by which frameworks choose the modules to wrap or to keep on one GPU."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_module, (base, make, *details), *base.__reduce_ex__(self, max(protocol, 2))[2:]

    members = {"_own_class": base, "__module__": base.__module__, "__reduce_ex__": reduce}
    return type(base.__name__, (base,), members | make(base, *details))


def give_methods(module: nn.Module, make: MakeMethods, *details: Hashable) -> None:
    module.__class__ = _derived_class(own_class(module), make, *details)


def _forward(base: Any, make: MakeForward, *details: Hashable) -> dict[str, Any]:
    return {"forward": functools.wraps(base.forward)(make(base, *details))}


def give_forward(module: nn.Module, make: MakeForward, *details: Hashable) -> None:
    give_methods(module, _forward, make, *details)
