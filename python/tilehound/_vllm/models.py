"""Reads one of vLLM's models as the layers that tilehound_decode computes, or says why it is not one."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from .. import _native
from .._classes import own_class
from .._decode.decoder import layer_fields, mlp_of, one, rotation_fields, transformers_rotations
from .._decode.matrices import Matrix, matrix_of
from .._decode.stock import GATES, MODELS, has_hook, require, require_transformers_version
from . import experts, fp8
from .gates import Fused, gate_of
from .int4 import is_bare, kernel_of
from .products import is_dense

PACKAGE = "vllm.model_executor.models"
# vLLM's own classes whose every line is known. It runs other architectures on transformers' classes.
_NATIVE = {
    f"{PACKAGE}.{name.lower().replace('moe', '_moe')}.{name}ForCausalLM"
    for name in ("Mistral", "Mixtral", "Qwen3", "Qwen3Moe", "Gemma2", "Gemma3")
}
_WRAPPER = f"{PACKAGE}.transformers.TransformersForCausalLM"
_GATES: dict[str | None, int] = {"swiglu": _native.GATE_SILU, "geglu_tanh": _native.GATE_GELU_TANH}
_POSITIONS_TO_CHECK = 64


class Layers(NamedTuple):
    fields: dict[str, Any]  # Those of tilehound_decode_args that the model decides.
    frequencies: Tensor
    attentions: list[Any]  # vLLM's, which hold the caches.
    final_norm: Any


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _require_known(model: Any) -> None:
    name, body = _name(own_class(model)), type(model._modules.get("model"))
    if name == _WRAPPER:
        is_known = body.__name__.removesuffix("Model").removesuffix("Text") + "ForCausalLM" in MODELS
        require(
            is_known and body.__module__.startswith("transformers.models.") and model.pre_head is None,
            f"there is no fused step for {_name(body)}",
        )
        require_transformers_version()
    else:
        require(name in _NATIVE, f"there is no fused step for {name}")
    for path, module in model.model.named_modules():
        kind = type(module)
        is_stock = kind is Fused or kind.__module__.partition(".")[0] in ("vllm", "transformers", "torch")
        require(is_stock, f"{path} is a {_name(kind)}")
        require(not has_hook(module), f"{path} has a hook")
        require(
            not getattr(module, "do_llama_4_scaling", False)
            and getattr(module, "ada_rms_norm_t_cond", None) is None,
            f"{path} has a scale that the step lacks",
        )


def _native_rotation(rotary: Any) -> tuple[Tensor, float]:
    """Each kind keeps its frequencies only in its table, whose row for position 1 gives them."""
    kind = type(rotary)
    require(
        getattr(kind, "forward_native", None) is RotaryEmbedding.forward_native and rotary.is_neox_style,
        f"its rotation is a {kind.__name__}",
    )
    with torch.device("cpu"):
        cos, sin = rotary._compute_cos_sin_cache()[1].double().chunk(2)
    frequencies, scale = torch.atan2(sin, cos), float(torch.hypot(sin, cos)[0])
    table = rotary.cos_sin_cache
    positions = torch.linspace(0, len(table) - 1, _POSITIONS_TO_CHECK, device="cpu").long()
    angles = positions.unsqueeze(1) * frequencies
    error = table[positions].cpu() / scale - torch.cat([angles.cos(), angles.sin()], 1)
    # The table is rounded to 16 bits, and its angles were to 32.
    require((error.abs() <= 2**-7 + 2**-21 * angles.repeat(1, 2)).all(), f"its {kind.__name__} is irregular")
    return frequencies.float(), round(scale, 6)


def _rotations(body: Any) -> list[tuple[Tensor, float]]:
    if "rotary_emb" in body._modules:
        rotations, steps = transformers_rotations(body)
        require(steps == sys.maxsize, "its rotation changes with the length")
        return rotations
    rotaries = [layer.self_attn.rotary_emb for layer in body.layers]
    distinct = {each: _native_rotation(each) for each in set(rotaries)}
    return [distinct[each] for each in rotaries]


def _gate(mlp: nn.Module) -> int:
    """vLLM leaves some of transformers' activations as they are."""
    if "experts" in mlp._modules:
        return int(_native.GATE_SILU)  # The step takes no other experts.
    gates = [
        _GATES.get(each.gate if isinstance(each, Fused) else gate_of(each), GATES.get(type(each).__name__))
        for each in mlp.modules()
    ]
    found = [each for each in gates if each is not None]
    require(len(found) == 1, "its activation is neither SiLU nor the tanh GELU")
    return found[0]


def _matrix_of(linear: Any, dtype: torch.dtype) -> Matrix:
    if is_dense(linear):
        return matrix_of(linear)
    if fp8.kernel_of(linear) is not None:
        return fp8.matrix_of(linear, dtype)
    kernel = kernel_of(linear)
    require(kernel is not None, "its weights are quantised, and not packed by tilehound")
    require(is_bare(linear), "its layers rotate or round what they multiply")
    shape = kernel.config.partition_weight_shape[::-1]
    return Matrix(getattr(linear, kernel.w_q_name).data, tuple(shape), kernel.config.act_type, kernel.layout)


def read_layers(model: Any) -> Layers:
    """Raises UnfusedError."""
    _require_known(model)
    body = model.model
    layers = list(body.layers)
    attentions = [layer.self_attn.attn for layer in layers]
    require(all(each.kv_cache_torch_dtype == each.dtype for each in attentions), "its cache is quantised")
    size, kv_heads = one([(each.head_size, each.num_kv_heads) for each in attentions], "their heads")
    norms = [each for name, each in body.named_modules() if name.endswith("norm")]
    require(all(isinstance(each, RMSNorm | GemmaRMSNorm) for each in norms), "it has a norm of another kind")
    windows = [each.sliding_window or 0 for each in attentions]
    others = [body.norm.weight.data]
    fields, _ = layer_fields(layers, size, kv_heads, windows, others, _matrix_of, experts.for_step)
    rotation, frequencies = rotation_fields(_rotations(body), body.norm.weight.device)
    fields |= rotation | {
        "activation": one([_gate(mlp_of(layer)) for layer in layers], "their activation"),
        "norm_offset": one([int(isinstance(each, GemmaRMSNorm)) for each in norms], "their norms"),
        "epsilon": one([each.variance_epsilon for each in norms], "their epsilon"),
        "scale": one([each.impl.scale for each in attentions], "their scale"),
        "softcap": one([getattr(each.impl, "logits_soft_cap", 0) or 0 for each in attentions], "their cap"),
    }
    return Layers(fields, frequencies, attentions, body.norm)
