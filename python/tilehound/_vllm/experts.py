"""vLLM's experts, from the router's choice to their weighted sum. Only the step also does their routing."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig
from vllm.model_executor.layers.fused_moe.expert_substitution import SubstitutedRoutedExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from .._classes import give_methods, own_class
from .._decode.matrices import Experts
from .._decode.stock import require
from .._fp8 import FP8
from .._gpus import fallbacks
from .._launch import launch, plan
from .._moe import read_moe
from .._moe_formula import Gate, Layer
from .._product import BLOCK
from . import preparing
from .preparing import TYPE_NAMES, call_of, plain
from .products import is_dense

_ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu2_no_mul": "relu2"}
_OPTIONS = {name: (*Gate(activation), 1) for name, activation in _ACTIVATIONS.items()}
_SPREAD = "the experts are spread over several GPUs"


def _tensors(layer: Any, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Any, ...]:
    own = layer.quant_method.moe_kernel.fused_experts.quant_config
    extras = map(plain, (own.w1_bias, own.w2_bias, own.w1_scale, own.w2_scale))
    return tuple(Layer(x, plain(layer.w13_weight), plain(layer.w2_weight), ids, weights, *extras))


def _methods(base: Any) -> dict[str, Any]:
    def forward_modular(self: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Any:
        tensors = _tensors(self, x, topk_ids, topk_weights)
        result = launch(read_moe, _OPTIONS[self.activation.value], tensors, eager=False)
        if not isinstance(result, str):
            return result
        fallbacks[result] += 1
        return base.forward_modular(self, x, topk_weights, topk_ids, **shared)

    return {"forward_modular": forward_modular}


def _sample(layer: Any, tokens: int) -> tuple[Any, ...]:
    config = layer.moe_config
    x = torch.empty(tokens, layer.w2_weight.shape[1], dtype=config.in_dtype, device="meta")
    ids, weights = (
        x.new_empty(tokens, config.experts_per_token, dtype=each) for each in (torch.int32, torch.float32)
    )
    return _tensors(layer, x, ids, weights)


def problem(layer: Any, tokens: int) -> str:
    """As `tune` reads it. Raises UnfusedError."""
    activation = layer.activation.value
    fields: dict[str, Any] = call_of(read_moe, _OPTIONS[activation], _sample(layer, tokens)).fields
    sizes = [f"{name}={fields[name]}" for name in ("tokens", "experts", "top", "hidden", "intermediate")]
    text = f"moe:{','.join(sizes)},dtype={TYPE_NAMES[fields['type']]},activation={_ACTIVATIONS[activation]}"
    return f"{text},format=fp8" if layer.w2_weight.dtype == FP8 else text


def _require_plain(layer: Any) -> None:
    """That the weights lie as they were loaded, and that the layer is their weighted sum and no more."""
    kernel: Any = getattr(layer.quant_method, "moe_kernel", None)
    require(kernel is not None, f"the experts run on {type(layer.quant_method).__name__}")
    stock = kernel.fused_experts
    # The other kernels swap, interleave or tile the weights, mostly without changing their shape.
    require(
        type(stock) is TritonExperts, f"the experts run on {type(stock).__name__}; try --moe-backend triton"
    )
    require(
        type(kernel.prepare_finalize) is MoEPrepareAndFinalizeNoDPEPModular and layer.expert_map is None,
        _SPREAD,
    )
    require(
        layer.activation.value in _OPTIONS and stock.activation_config == ApplyMoEActivationConfig(),
        f"the experts' activation is {layer.activation.value}, or has a limit",
    )
    require(not isinstance(layer, SubstitutedRoutedExperts), "constants stand in for pruned experts")
    require(
        own_class(layer).forward_modular is RoutedExperts.forward_modular
        and not layer.apply_router_weight_on_input
        and not stock.defer_finalize
        and stock.post_gemm2_hook is None,
        "the model routes, weighs or sums in its own way",
    )


def take(layer: Any, config: Any) -> None:
    """Raises UnfusedError."""
    _require_plain(layer)
    own = layer.quant_method.moe_kernel.fused_experts.quant_config
    types = own.quant_dtype, layer.w2_weight.dtype, own.block_shape
    require(
        types in ((None, layer.moe_config.in_dtype, None), (FP8, FP8, [BLOCK, BLOCK])),
        "they are neither 16-bit nor FP8 with a scale for each 128 x 128",
    )
    problem(layer, config.scheduler_config.max_num_batched_tokens)
    give_methods(layer, _methods)


def _require_softmax(router: Any, gate: Any, dtype: torch.dtype) -> None:
    require(router.eplb_state is None, "the experts' load is balanced")
    # Groups, biases and simulated routing each have a class of their own.
    require(type(router) is FusedTopKRouter, f"its router is a {type(router).__name__}")
    require(router.scoring_func == "softmax", f"its router's scores are {router.scoring_func}")
    require(is_dense(gate) and gate.bias is None, "its router is quantised, or has a bias")
    for each in (gate.weight.dtype, gate.out_dtype or dtype):
        require(each == dtype, f"its router is in {each}")


def for_step(block: Any) -> Experts:
    """A block of vLLM's Mixtral or Qwen3-MoE. Raises UnfusedError."""
    runner = block.experts
    require(type(runner) is MoERunner, f"its experts are a {type(runner).__name__}")
    layer, router, config = runner.routed_experts, runner.router, runner.moe_config
    require(type(layer.quant_method) is UnquantizedFusedMoEMethod, "its experts are quantised")
    # Under data parallelism each GPU has a slice of every expert, which looks like a whole narrower one.
    require(config.tp_size == config.ep_size == config.dp_size == 1, _SPREAD)
    _require_plain(layer)
    require(runner.shared_experts is None, "it has shared experts")
    require(
        layer.activation.value == "silu" and not config.has_bias and runner.routed_scaling_factor == 1,
        "its experts have a bias, a scale or another activation",
    )
    _require_softmax(router, block.gate, config.in_dtype)
    router_weight, pair, down = map(plain, (block.gate.weight, layer.w13_weight, layer.w2_weight))
    return Experts(router_weight, pair, down, router.top_k, router.renormalize)


def prepare(layer: Any, tokens: int) -> None:
    ordinal = layer.w2_weight.get_device()
    preparing.start(plan, read_moe, _OPTIONS[layer.activation.value], _sample(layer, tokens), ordinal)
