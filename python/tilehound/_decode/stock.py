"""Whether a model still is the one that transformers built, and so computes what its class is known to."""

import inspect
import sys
from typing import Any

from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from .. import _native
from .._classes import own_class
from .._layer import is_plain_linear
from .._library_layers import is_fp8_layer
from .._quantized.layer import is_packed_linear

# The classes whose every line is known.
MODELS = {
    *(f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Phi3", "Mixtral", "Qwen3Moe")),
    *("GemmaForCausalLM", "Gemma2ForCausalLM", "Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
}
GATES = {
    "SiLU": _native.GATE_SILU,
    "SiLUActivation": _native.GATE_SILU,
    "GELUTanh": _native.GATE_GELU_TANH,
    "NewGELUActivation": _native.GATE_GELU_TANH,
}
# The releases with whose models and loop these have been compared.
_VERSIONS = ((5, 17), (6, 0))
# What transformers calls for each step. PEFT's prompt tuning replaces one.
_STEP_METHODS = ("forward", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_LIBRARIES = ("transformers", "torch", "kernels")
# Without these, training mode computes the same.
_TRAINING_SETTINGS = ("p", "attention_dropout", "gradient_checkpointing", "jitter_noise")


class UnfusedError(Exception):
    """Why a call of `generate()` is left to transformers."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnfusedError(reason)


def require_transformers_version() -> None:
    version = sys.modules["transformers"].__version__
    is_compared = _VERSIONS[0] <= tuple(map(int, version.split(".")[:2])) < _VERSIONS[1]
    require(is_compared, f"there is no fused step for transformers {version}")


def require_known_class(model: nn.Module) -> None:
    own = own_class(model)
    is_known = own.__name__ in MODELS and own.__module__.startswith("transformers.models.")
    require(is_known, f"there is no fused step for {own.__module__}.{own.__name__}")
    require_transformers_version()


def _is_replaced(module: nn.Module, method: str) -> bool:
    """Compiling it does not count, and neither does setting it back."""
    found = getattr(module, method)
    found = getattr(found, "_torchdynamo_orig_callable", found)
    own = getattr(type(module), method)
    return getattr(found, "__self__", None) is not module or getattr(found, "__func__", None) is not own


def _is_idle_adapter(module: Any) -> bool:
    kind = type(module)
    is_lora = kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer"
    return is_lora and bool(module.merged or module.disable_adapters)


def _is_patched(function: Any, name: str, source: str) -> bool:
    """Whether it, or a function of its own file that it calls, is not the one that its library named so."""
    if isinstance(function, nn.Module):  # Where it is installed, `kernels` puts some functions in modules.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    # A wrapper copies a function's name and module, but not its globals.
    if getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] not in _LIBRARIES:
        return True
    if hasattr(function, "__wrapped__"):
        return _is_patched(function.__wrapped__, name, source)
    if function.__qualname__ != name:
        return True
    if not function.__module__.startswith("transformers.models."):
        return False
    called = {each: function.__globals__.get(each) for each in function.__code__.co_names if each != name}
    return function.__module__ != source or any(
        _is_patched(found, each, source)
        for each, found in called.items()
        if callable(found) and not isinstance(found, type)
    )


def _require_own_code(kind: type) -> None:
    for name in vars(kind).keys() & ("forward", "_norm"):
        whole_name = f"{kind.__name__}.{name}"
        require(
            not _is_patched(vars(kind)[name], whole_name, kind.__module__),
            f"{whole_name}, or a function that it calls, is patched",
        )


def _is_stock(module: nn.Module, source: str) -> bool:
    if is_plain_linear(module) or is_packed_linear(module) or is_fp8_layer(module):
        return True
    own = own_class(module)
    if own.__name__ in GATES:
        return own.__module__ in ("transformers.activations", nn.SiLU.__module__)
    return (
        own.__module__ == source
        or own in (nn.Embedding, nn.ModuleList, nn.Dropout)
        or _is_idle_adapter(module)
    )


def has_hook(module: nn.Module) -> bool:
    if not module._forward_hooks and not module._forward_pre_hooks:
        return False
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    # transformers leaves its own in place, for the calls that ask for hidden states.
    return any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks)


def _fault(module: nn.Module, source: str) -> str | None:
    state = vars(module)
    if has_hook(module):
        return "has a hook"
    if module.training and any(map(state.get, _TRAINING_SETTINGS)):
        return "is in training mode"
    for method in _STEP_METHODS:
        if method in state and _is_replaced(module, method):
            return f"has had its {method} replaced"
    if not _is_stock(module, source):
        return f"is a {type(module).__module__}.{type(module).__name__}"
    return None


def stock_modules(model: Any) -> list[Any]:
    """All that a decoding step would call: no idle adapter's matrices, and no vision tower."""
    require(not _global_forward_hooks and not _global_forward_pre_hooks, "all modules have hooks")
    source, modules = own_class(model).__module__, [model]
    for module in modules:
        if fault := _fault(module, source):
            name = next(name for name, each in model.named_modules() if each is module)
            raise UnfusedError(f"{name or 'the model'} {fault}")
        if children := module._modules:
            names = children.keys() & ("base_layer", "language_model") or children
            modules += [children[name] for name in names if children[name] is not None]
    for kind in set(map(own_class, modules)):
        if kind.__module__ == source or kind.__name__ in GATES:
            _require_own_code(kind)
    return modules
