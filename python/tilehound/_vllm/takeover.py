"""What the plugin does to a loaded model, and its account of that."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from .._decode.stock import UnfusedError, require
from . import VARIABLE, attention, experts, fp8, int4, preparing, products
from .gates import fuse_gate
from .models import PACKAGE
from .platform import why_left
from .step import Step

RECORD = f"{VARIABLE}_RECORD"
_OWN = "on tilehound"


def _kind(layer: Any) -> Any:
    """The module that serves it. Raises UnfusedError."""
    if isinstance(layer, AttentionLayerBase):
        return attention
    if isinstance(layer, RoutedExperts):
        return experts
    if products.is_dense(layer):
        return products
    if int4.kernel_of(layer) is not None:
        return int4
    require(fp8.kernel_of(layer) is not None, f"it runs on {type(layer.quant_method).__name__}")
    return fp8


def _require_part(config: Any, part: str) -> None:
    if reason := why_left(config, part):
        raise UnfusedError(reason)


def _language_modules(model: Any) -> list[Any]:
    """Not those of an encoder of images or sound, which sees more tokens than the scheduler's limit."""
    try:
        language = model.get_language_model() if hasattr(model, "get_language_model") else model
    except NotImplementedError:
        return []
    # On transformers' classes, vLLM's language model has all modules of the whole.
    names = getattr(model, "_tower_model_names", ())
    towers = {each for name, tower in model.named_modules() if name in names for each in tower.modules()}
    return [each for each in language.modules() if each not in towers]


def _calls_mlps_whole(model: Any) -> bool:
    """The models in vllm.models, and those of other plugins, may call an MLP's layers from outside it."""
    kinds = {kind for each in model.modules() for kind in type(each).__mro__}
    return type(model).__module__.startswith(PACKAGE) and not any(
        kind.__module__.startswith("vllm.models.") for kind in kinds
    )


def loading(config: Any) -> AbstractContextManager[None]:
    """Offers what vLLM chooses as it builds its layers."""
    attention.register(config)
    return nullcontext() if why_left(config, "products") else int4.offered()


class Takeover:
    def __init__(self, model: Any, draft: Any, config: Any) -> None:
        """After the weights are loaded, and before anything is compiled. `draft` may be None."""
        self._model, self._config = model, config
        self._fates: dict[str, Counter[str]] = {}
        self._step: Step | None = None
        self._why_no_step = "vLLM captured no graph that it could serve"
        self._problems: list[str] = []
        try:
            _require_part(config, "step")
            self._step = Step(model, config)
            self._problems += self._step.problems()
        except UnfusedError as reason:
            self._why_no_step = str(reason)
        attention.Backend.serves_step = self._step is not None

        modules = _language_modules(model)
        attentions = [each for each in modules if isinstance(each, AttentionLayerBase)]
        self._take("attention", [each for each in attentions if hasattr(each, "impl")])

        linears = [each for each in modules if isinstance(each, LinearBase | ParallelLMHead)]
        # A draft's and an encoder's 4-bit layers have been packed too.
        linears += filter(int4.kernel_of, [*model.modules(), *(() if draft is None else draft.modules())])
        taken = self._take(
            "products", dict.fromkeys(each for each in linears if hasattr(each, "quant_method"))
        )
        if _calls_mlps_whole(model):
            able = {each for each in taken if products.is_dense(each) or int4.is_bare(each)}
            for module in modules:
                fuse_gate(module, able)
        self._prepare(taken)
        self._prepare(self._take("experts", [each for each in modules if isinstance(each, RoutedExperts)]))

    def _take(self, part: str, layers: Iterable[Any]) -> list[Any]:
        fates, taken = self._fates.setdefault(part, Counter()), []
        for layer in layers:
            try:
                _require_part(self._config, part)
                _kind(layer).take(layer, self._config)
            except UnfusedError as reason:
                fates[f"left to vLLM, as {reason}"] += 1
            else:
                fates[_OWN] += 1
                taken.append(layer)
        return taken

    def _prepare(self, layers: list[Any]) -> None:
        """Layers with the same problem share their kernels."""
        sizes = preparing.sizes_up_to(self._config.scheduler_config.max_num_batched_tokens)
        for layer in {_kind(each).problem(each, sizes[-1]): each for each in layers}.values():
            self._problems += [_kind(layer).problem(layer, size) for size in sizes]
            # A winner that serves the top of a range may not reach its bottom.
            for size in dict.fromkeys([*sizes, *(size + 1 for size in sizes[:-1])]):
                _kind(layer).prepare(layer, size)

    def before_capture(self, runner: Any) -> None:
        """The layers now have their caches."""
        preparing.finish()
        if self._step is not None:
            try:
                self._step.attach(self._model, runner)
            except UnfusedError as reason:
                self._step, self._why_no_step = None, str(reason)

    def record(self) -> None:
        if path := os.environ.get(RECORD):
            Path(path).write_text("".join(f"{each}\n" for each in self._problems))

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
