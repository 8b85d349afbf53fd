"""What the plugin does to a loaded model, and its account of that."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from .._backend import problem_text
from .._decode.stock import UnfusedError, require
from .._launch import Call
from . import VARIABLE, attention, experts, fp8, int4, preparing, products
from .gates import fuse_gate, fused_gate
from .models import PACKAGE
from .platform import KEY
from .step import Step

RECORD = f"{VARIABLE}_RECORD"
_OWN = "on tilehound"


def _kind(layer: Any) -> Any:
    """The module that serves it. Raises UnfusedError."""
    if products.is_dense(layer):
        return products
    if int4.kernel_of(layer) is not None:
        return int4
    require(fp8.kernel_of(layer) is not None, f"it runs on {type(layer.quant_method).__name__}")
    return fp8


def _take_linear(layer: Any, config: Any) -> None:
    _kind(layer).take(layer)


def _distinct(layers: list[Any]) -> Iterable[Any]:
    """One of each set of layers that share their kernels."""

    def signature(layer: Any) -> object:
        parameters = [(name, each.shape, each.dtype) for name, each in layer.named_parameters()]
        return fused_gate(layer), getattr(layer, "output_size", None), *parameters

    return {signature(each): each for each in layers}.values()


def _require_part(config: Any, part: str) -> None:
    require(part in config.additional_config[KEY]["parts"], f"{VARIABLE} does not name it")
    require(part == "attention" or config.lora_config is None, "LoRA is on")
    require(part != "products" or config.kernel_config.linear_backend == "auto", "--linear-backend is given")


def before_loading(config: Any) -> None:
    """Registers what vLLM chooses as it builds its layers."""
    attention.register(config)
    try:
        _require_part(config, "products")
    except UnfusedError:
        int4.register(is_wanted=False)
    else:
        int4.register(is_wanted=True)


class Takeover:
    def __init__(self, model: Any, config: Any) -> None:
        """After the weights are loaded, and before anything is compiled."""
        self._model, self._config = model, config
        self._fates: dict[str, Counter[str]] = {}
        self._step: Step | None = None
        self._why_no_step = "vLLM captured no graph that it could serve"
        self._problems: list[str | None] = []
        try:
            _require_part(config, "step")
            self._step = Step(model, config)
            self._problems += self._step.problems()
        except UnfusedError as reason:
            self._why_no_step = str(reason)
        attention.Backend.serves_step = self._step is not None

        # An encoder of images or sound sees more tokens than the scheduler's limit.
        is_multimodal = config.model_config.is_multimodal_model and hasattr(model, "get_language_model")
        modules = list((model.get_language_model() if is_multimodal else model).modules())
        attentions = [
            each for each in modules if isinstance(each, AttentionLayerBase) and hasattr(each, "impl")
        ]
        self._take("attention", attentions, attention.take)
        self._sizes = preparing.sizes_up_to(config.scheduler_config.max_num_batched_tokens)
        self._take_products(modules)
        routed = self._take(
            "experts", [each for each in modules if isinstance(each, RoutedExperts)], experts.take
        )
        for layer in _distinct(routed):
            for size in self._sizes:
                experts.prepare(layer, size)

    def _take_products(self, modules: list[Any]) -> None:
        linears = [each for each in modules if isinstance(each, LinearBase | ParallelLMHead)]
        taken = self._take(
            "products", [each for each in linears if hasattr(each, "quant_method")], _take_linear
        )
        able = {each for each in taken if _kind(each) is not fp8}
        # The models in vllm.models, and those of other plugins, may call an MLP's layers from outside it.
        if type(self._model).__module__.startswith(PACKAGE):
            for module in modules:
                fuse_gate(module, able)
        for layer in _distinct(taken):
            for size in self._sizes:
                call = _kind(layer).prepare(layer, size)
                self._problems.append(problem_text(call) if isinstance(call, Call) else None)
            for size in self._sizes[:-1]:  # A winner that serves the top of a range may not reach its bottom.
                _kind(layer).prepare(layer, size + 1)

    def _take(self, part: str, layers: Iterable[Any], take: Callable[[Any, Any], None]) -> list[Any]:
        fates, taken = self._fates.setdefault(part, Counter()), []
        for layer in layers:
            try:
                _require_part(self._config, part)
                take(layer, self._config)
            except UnfusedError as reason:
                fates[f"left to vLLM, as {reason}"] += 1
            else:
                fates[_OWN] += 1
                taken.append(layer)
        return taken

    def before_capture(self) -> None:
        """The layers now have their caches."""
        preparing.finish()
        if self._step is not None:
            try:
                self._step.attach(self._model)
            except UnfusedError as reason:
                self._step, self._why_no_step = None, str(reason)

    def record(self) -> None:
        if path := os.environ.get(RECORD):
            Path(path).write_text("".join(f"{each}\n" for each in self._problems if each is not None))

    def report(self) -> str:
        if self._step is not None and self._step.captured:
            step = f"one kernel, in the graphs of up to {max(self._step.captured)} requests"
        else:
            step = f"layer by layer, as {self._why_no_step}"
        lines = [
            f"{part}: " + "; ".join(f"{count} {fate}" for fate, count in fates.most_common())
            for part, fates in self._fates.items()
            if fates
        ]
        return "\n  ".join(["tilehound, by part and number of layers:", f"step: {step}", *lines])
