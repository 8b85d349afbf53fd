"""Gives a transformers model that has no weights yet a place for each tensor of a quantised checkpoint.

The files' headers say which layers are quantised, so no config's patterns need be matched.
"""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from .._classes import give_forward
from .._experts import is_experts, stack_names
from .experts import pack_experts
from .formats import is_about_activations, is_quantised
from .layer import pack_layer
from .record import Plan
from .scheme import Scheme

_EXPERT_LAYER = re.compile(r"(.*)\.(\d+)\.(\w+)")


def _stand_in(module: nn.Module, name: str) -> None:
    """For a parameter. It is not loaded or saved, and transformers does not initialise it."""
    weight: Any = module._parameters.pop(name)
    vars(module)[name] = weight.detach()
    vars(module)[name]._is_hf_initialized = vars(module)["_is_hf_initialized"] = True


def _add_buffers(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if module._parameters.get(name) is None:
            vars(module).pop(name, None)
            module._parameters.pop(name, None)
            module.register_buffer(name, tensor)


def _child(module: nn.Module, name: str) -> nn.Module:
    if name not in module._modules:
        module.add_module(name, nn.Module())
    return module.get_submodule(name)


def _scaled_forward(base: Any) -> Callable[..., Any]:
    """Where AWQ cannot move a layer's scales into the weight before it, it divides the activation by them."""

    def forward(self: Any, input: Tensor) -> Any:
        return (base.forward(self, input) / self.scales).to(input.dtype)

    return forward


class Placing:
    def __init__(
        self, model: Any, scheme: Scheme, headers: Mapping[str, Tensor], conversions: list[Any]
    ) -> None:
        self._model, self._scheme, self._modules = model, scheme, dict(model.named_modules())
        self._keys = model.state_dict()
        self._layers: dict[str, tuple[int, ...]] = {}
        self._experts: dict[str, None] = {}  # A set, in order.
        own = copy.deepcopy(conversions)  # Each notes whether it was used.
        self._renamings = [each for each in own if isinstance(each, WeightRenaming)]
        self._converters = [each for each in own if isinstance(each, WeightConverter)]
        self._merges: set[str] = set()

        owners: dict[str, dict[str, Tensor]] = {}
        for key, tensor in headers.items():
            owner, _, leaf = key.rpartition(".")
            owners.setdefault(owner, {})[leaf] = tensor
        marked = {owner for owner, tensors in owners.items() if is_quantised(tensors)}
        names = {owner: self._name(owner, next(iter(tensors))) for owner, tensors in owners.items()}
        takes_experts = any(self._experts_of(names[owner]) for owner in marked)
        for owner, tensors in owners.items():
            if takes_experts and self._experts_of(names[owner]):
                self._place_expert(owner, names[owner], tensors)
            elif owner in marked:
                self._place(owner, names[owner], tensors)
            elif (module := self._modules.get(names[owner])) is not None:
                self._place_extras(module, tensors)
        # transformers would merge the experts' tensors as though they were dense.
        self.conversions = [
            each
            for each in conversions
            if not (isinstance(each, WeightConverter) and self._merges.intersection(each.source_patterns))
        ]

    def _name(self, owner: str, leaf: str) -> str:
        """The model's, for what the checkpoint calls `owner`."""
        name: str = rename_source_key(f"{owner}.{leaf}", self._renamings, [])[0].rpartition(".")[0]
        base = f"{self._model.base_model_prefix}."
        names = (name, name.removeprefix(base), base + name)
        return next((each for each in names if each in self._modules or self._experts_of(each)), name)

    def _experts_of(self, name: str) -> str | None:
        match = _EXPERT_LAYER.fullmatch(name)
        return (
            match[1] if match and match[1] in self._modules and is_experts(self._modules[match[1]]) else None
        )

    def _dense_target(self, owner: str) -> Any:
        """Where a dense weight would go, and the pattern of the converter that it would go through."""
        prefix = self._model.base_model_prefix
        return rename_source_key(f"{owner}.weight", self._renamings, self._converters, prefix, self._keys)

    def _take_experts(self, name: str) -> nn.Module:
        experts: nn.Module = self._modules[name]
        if name not in self._experts:
            self._experts[name] = None
            for stack in stack_names(experts):
                _stand_in(experts, stack)
        return experts

    def _place_expert(self, owner: str, name: str, tensors: Mapping[str, Tensor]) -> None:
        experts, number, layer = name.rsplit(".", 2)
        _add_buffers(_child(_child(self._take_experts(experts), number), layer), tensors)
        if pattern := self._dense_target(owner)[1]:
            self._merges.add(pattern)

    def _place(self, owner: str, name: str, tensors: Mapping[str, Tensor]) -> None:
        module, (target, pattern) = self._modules.get(name), self._dense_target(owner)
        if module is not None and is_experts(module) and any(leaf.endswith("_blocks") for leaf in tensors):
            _add_buffers(self._take_experts(name), tensors)
        elif type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear":
            assert module is not None
            if pattern is not None:
                raise NotImplementedError(
                    f"{owner} is quantised, and transformers rearranges it as it loads it"
                )
            shape = tuple(self._keys[f"{name}.weight"].shape)
            self._layers[name] = shape[::-1] if isinstance(module, Conv1D) else shape
            _stand_in(module, "weight")
            _add_buffers(module, tensors)
            self._model.all_tied_weights_keys.pop(f"{name}.weight", None)
        elif module is not None or target in self._keys or self._is_inside_weights(name):
            kind = (
                "stored in another shape than the model's" if module is None else f"a {type(module).__name__}"
            )
            raise NotImplementedError(f"{owner} is quantised, but it is {kind}, and not a linear layer")

    def _is_inside_weights(self, name: str) -> bool:
        match = _EXPERT_LAYER.fullmatch(name)
        return bool(match and match[1] in self._modules and self._modules[match[1]]._parameters)

    def _place_extras(self, module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
        extras = {name: each for name, each in tensors.items() if not hasattr(module, name)}
        if self._scheme.method == "awq" and extras.keys() == {"scales"}:
            module.register_buffer("scales", extras["scales"])
            give_forward(module, _scaled_forward)
        _add_buffers(module, {name: each for name, each in extras.items() if is_about_activations(name)})

    def pack(self, dtype: torch.dtype) -> None:
        """Once the tensors are loaded. Each layer's are freed before the next is packed."""
        if not self._layers and not self._experts and not self._scheme.is_sparse:
            raise ValueError(
                f"the config says {self._scheme.method}, but the checkpoint has no quantised layer"
            )
        for name in (*self._layers, *self._experts):
            module = self._modules[name]
            try:
                if name in self._experts:
                    pack_experts(module, self._scheme, dtype)
                else:
                    plan = Plan(self._scheme, self._layers[name])
                    pack_layer(module, dict(module._buffers), plan, dtype, module._parameters.get("bias"))
            except ValueError as error:
                raise ValueError(f"cannot pack {name}: {error}") from error
