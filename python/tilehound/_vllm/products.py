"""vLLM's 16-bit linear layers, with a gated pair's activation fused.

vLLM compiles one graph for any number of tokens, so an operator chooses the kernel at each call.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from .._backend import problem_text
from .._decode.stock import require
from .._epilogues import output_columns
from .._gpus import fallbacks
from .._launch import Call, launch, plan
from .._library import define
from .._packed import HALF_TYPES
from .._product import Recipe, read_product
from .._worth import UNTUNED, is_worthwhile
from . import preparing
from .gates import fused_gate
from .preparing import bias_of, call_of, plain, weight_of

_STOCK_KERNELS = {"swiglu": "silu_and_mul", "geglu": "gelu_and_mul", "geglu_tanh": "gelu_tanh_and_mul"}
_RECIPES = {activation: Recipe(activation, tuned_only=True) for activation in (None, *_STOCK_KERNELS)}


def _read_guess(recipe: Recipe, tensors: Any) -> Call | str:
    """A Reader, for the calls on which a first guess is expected to beat vLLM."""
    call = read_product(recipe._replace(tuned_only=False), tensors)
    if isinstance(call, Call) and is_worthwhile(call, "graph", saves_pass=recipe.activation is not None):
        return call
    return "untuned"


def try_product(recipe: Recipe, tensors: tuple[Any, ...]) -> Tensor | None:
    """On a good winner, or on a first guess that is expected to win. `recipe` is tuned_only."""
    result: Tensor | str = launch(read_product, recipe, tensors, eager=False)
    if isinstance(result, str) and result in UNTUNED:
        result = launch(_read_guess, recipe, tensors, eager=False)
    if isinstance(result, str):
        fallbacks[result] += 1
        return None
    return result


def plan_product(recipe: Recipe, tensors: tuple[Any, ...]) -> None:
    """Compiles what try_product would run."""
    ordinal = tensors[1].get_device()
    if plan(read_product, recipe, tensors, ordinal) in UNTUNED:
        plan(_read_guess, recipe, tensors, ordinal)


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], output_columns(weight.shape[0], activation))


def _compute(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    weight, bias = plain(weight), plain(bias)
    if (result := try_product(_RECIPES[activation], (x, weight, None, bias))) is not None:
        return result
    product = functional.linear(x, weight, bias)
    if activation is None:
        return product
    output = _allocate(x, weight, bias, activation)
    getattr(torch.ops._C, _STOCK_KERNELS[activation])(output, product)
    return output


_linear = define(
    "vllm_linear(Tensor x, Tensor weight, Tensor? bias, str? activation) -> Tensor", _compute, _allocate
)


class _Product:
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _linear(x, layer.weight, bias, fused_gate(layer))


class LinearMethod(_Product, UnquantizedLinearMethod):  # type: ignore[misc]
    pass


class HeadMethod(_Product, UnquantizedEmbeddingMethod):  # type: ignore[misc]
    pass


_METHODS = {UnquantizedLinearMethod: LinearMethod, UnquantizedEmbeddingMethod: HeadMethod}


def is_dense(layer: Any) -> bool:
    return type(layer.quant_method) in (*_METHODS, *_METHODS.values())


def _sample(layer: Any, tokens: int) -> tuple[Recipe, tuple[Any, ...]]:
    weight = weight_of(layer)
    x = weight.new_empty(tokens, weight.shape[1], device="meta")
    return _RECIPES[fused_gate(layer)], (x, weight, None, bias_of(layer))


def problem(layer: Any, tokens: int) -> str:
    """As `tune` reads it. Raises UnfusedError."""
    require(weight_of(layer).dtype in HALF_TYPES, f"its weights are {layer.weight.dtype}")
    return str(problem_text(call_of(read_product, *_sample(layer, tokens))))


def take(layer: Any, config: Any) -> None:
    """Raises UnfusedError."""
    problem(layer, config.scheduler_config.max_num_batched_tokens)
    require(not getattr(layer, "use_skinny_gemm", False), "vLLM has a tuned kernel for it")
    method = type(layer.quant_method)
    layer.quant_method = _METHODS.get(method, method)()


def prepare(layer: Any, tokens: int) -> None:
    preparing.start(plan_product, *_sample(layer, tokens))
