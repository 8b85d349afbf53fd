"""Reads a transformers model as the decoder that tilehound_decode computes, or says why it is not one.

The vLLM plugin reads its models' layers and rotations with the same functions.
"""

import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._launch import DTYPES, PLAIN_TYPES
from .._library_layers import is_fp8_layer
from .._transformers import NAME
from .matrices import Experts, Matrix, experts_of, format_fields, matrix_of
from .stock import GATES, UnfusedError, require, stock_modules

_ATTENTIONS = (NAME, "sdpa", "eager", "flex_attention", *(f"flash_attention_{each}" for each in (2, 3, 4)))
_NOT_DENSE = "its weights are not all dense, of one type on one GPU"


class Decoder(NamedTuple):
    # Those of tilehound_decode_args that the model decides, as JSON. Each step looks its plan up by them,
    # and a string keeps its hash.
    fields: str
    tensors: list[Tensor]  # Those whose addresses it has.
    embed: nn.Module
    like: Tensor  # Its embeddings, for their width, type and GPU.
    cap: float | None  # Of the logits.
    kv_heads: int
    head_size: int
    windows: list[int]
    frequencies: Tensor
    steps: int  # After so many, the rotation changes.


def one(values: list[Any], what: str) -> Any:
    require(len(set(values)) == 1, f"the layers differ in {what}")
    return values[0]


def mlp_of(layer: Any) -> Any:
    return layer._modules.get("mlp") or layer.block_sparse_moe  # In vLLM's Mixtral.


def _matrices(layer: Any, key_width: int, read: Callable[[Any], Matrix]) -> dict[str, Matrix]:
    """vLLM's layers have the same names as transformers', with Q, K and V joined, and gate and up too."""
    linears = layer.self_attn._modules | mlp_of(layer)._modules
    found = {
        name.removesuffix("_proj"): read(each) for name, each in linears.items() if name.endswith("_proj")
    }
    if qkv := found.pop("qkv", None):
        found |= zip("qkv", qkv.split([qkv.shape[0] - 2 * key_width, key_width, key_width]), strict=True)
    if pair := found.pop("gate_up", None):
        found |= zip(("gate", "up"), pair.split([pair.shape[0] // 2] * 2), strict=True)
    return found


def _vectors(layer: Any, key_width: int) -> dict[str, Tensor | None]:
    attention = layer.self_attn
    tensors = {"attention_norm": layer.input_layernorm.weight}
    if "qkv_proj" not in attention._modules:
        tensors |= {f"{name}_bias": attention._modules[f"{name}_proj"].bias for name in "qkv"}
    elif (bias := attention.qkv_proj.bias) is not None:
        parts = bias.split([len(bias) - 2 * key_width, key_width, key_width])
        tensors |= zip(("q_bias", "k_bias", "v_bias"), parts, strict=True)
    of_mlp = [each for name, each in mlp_of(layer)._modules.items() if name.endswith("_proj")]
    require(all(each.bias is None for each in (attention.o_proj, *of_mlp)), "only q, k and v may have a bias")
    if "q_norm" in attention._modules:
        tensors |= {"q_norm": attention.q_norm.weight, "k_norm": attention.k_norm.weight}
    if "pre_feedforward_layernorm" in layer._modules:
        tensors["attention_output_norm"] = layer.post_attention_layernorm.weight
        tensors["mlp_output_norm"] = layer.post_feedforward_layernorm.weight
    mlp_norm = layer._modules.get("pre_feedforward_layernorm", layer.post_attention_layernorm)
    return tensors | {"mlp_norm": mlp_norm.weight}


def _window(attention: Any) -> int:
    config = attention.config
    if config.model_type in ("mistral", "mixtral", "phi3"):
        return int(config.sliding_window or 0)
    if "sliding_window" not in vars(attention):
        return 0
    # Masks go by the config, and FlashAttention by the layer.
    slides = (
        config.model_type == "qwen3_moe" or config.layer_types[attention.layer_idx] == "sliding_attention"
    )
    window = config.sliding_window if slides else None
    require(window == attention.sliding_window, "the config's windows are not the layers'")
    return int(window or 0)


def _rotation(rotary: Any, layer_type: str | None, position: int, length: int) -> tuple[Tensor, float, int]:
    """Its frequencies, its scale, and for how many steps they hold."""
    kind, prefix, parameters = rotary.rope_type, "", rotary.config.rope_parameters
    if layer_type is not None:
        kind, prefix, parameters = kind[layer_type], f"{layer_type}_", parameters[layer_type]
    limit = None
    if "dynamic" in kind:
        limit = rotary.original_max_seq_len - 1
    elif kind == "longrope" and position <= parameters["original_max_position_embeddings"]:
        limit = parameters["original_max_position_embeddings"]  # A longer prompt has passed its one change.
    frequencies = getattr(rotary, prefix + ("inv_freq" if limit is None else "original_inv_freq"))
    # Phi-3 starts its cache anew by the length, which counts padding too.
    steps = sys.maxsize if limit is None else limit - max(position, length)
    return frequencies, getattr(rotary, f"{prefix}attention_scaling"), steps


def _addresses(named: dict[str, Tensor | None]) -> dict[str, int]:
    return {name: each.data_ptr() for name, each in named.items() if each is not None}


def transformers_rotations(
    body: Any, position: int = 0, length: int = 0
) -> tuple[list[tuple[Tensor, float]], int]:
    """Each layer's frequencies and scale, and for how many steps all of them hold."""
    rotary = body.rotary_emb
    layer_types = body.config.layer_types if isinstance(rotary.rope_type, dict) else [None] * len(body.layers)
    distinct = {each: _rotation(rotary, each, position, length) for each in set(layer_types)}
    of_layers = [distinct[layer_types[number]] for number in range(len(body.layers))]
    return [each[:2] for each in of_layers], min(steps for *_, steps in of_layers)


def rotation_fields(
    rotations: list[tuple[Tensor, float]], device: torch.device
) -> tuple[dict[str, Any], Tensor]:
    """Those of tilehound_decode_args, and its frequencies."""
    frequencies, scales = zip(*rotations, strict=True)
    fields = {
        "rotary_size": 2 * one([each.shape[0] for each in frequencies], "what they rotate"),
        "rotary_scale": float(one(list(scales), "the scale of their rotation")),
    }
    return fields, torch.stack(frequencies).to(device, torch.float32)


def layer_fields(
    layers: list[Any],
    head_size: int,
    kv_heads: int,
    windows: list[int],
    others: list[Tensor],
    read: Callable[[Any, torch.dtype], Matrix] = matrix_of,
    read_experts: Callable[[Any], Experts] = experts_of,
) -> tuple[dict[str, Any], list[Tensor]]:
    """Those of tilehound_decode_args that the weights decide, and the weights. `others` must be alike."""
    mixtures = [read_experts(mlp) for mlp in map(mlp_of, layers) if "experts" in mlp._modules]
    require(len(mixtures) in (0, len(layers)), "the layers differ in shape: only some have experts")
    dtype, device = others[0].dtype, others[0].device
    matrices = [_matrices(layer, kv_heads * head_size, lambda each: read(each, dtype)) for layer in layers]
    for named, mixture in zip(matrices, mixtures, strict=False):
        named |= mixture.matrices()
    vectors = [_vectors(layer, kv_heads * head_size) for layer in layers]
    for group in (matrices, vectors):
        one([tuple([each is None or each.shape for each in layer.values()]) for layer in group], "shape")
    all_matrices = [each for named in matrices for each in named.values()]
    all_vectors = [each for named in vectors for each in named.values() if each is not None]
    require(dtype in DTYPES, f"its weights are {dtype}")
    tensors = [*all_vectors, *(each.data for each in all_matrices)]
    tensors += [each.scales for each in all_matrices if each.scales is not None]
    types = {each.dtype for each in (*all_vectors, *others)} | {each.dtype for each in all_matrices}
    require(types == {dtype}, _NOT_DENSE)
    require(
        {(each.is_contiguous(), each.device) for each in (*tensors, *others)} == {(True, device)}, _NOT_DENSE
    )
    first = matrices[0]
    fields = {
        "type": DTYPES[dtype],
        **format_fields(all_matrices),
        "hidden": first["q"].shape[1],
        "intermediate": first["gate"].shape[0],
        "head_size": head_size,
        "heads": first["q"].shape[0] // head_size,
        "kv_heads": first["k"].shape[0] // head_size,
        "layers": [
            _addresses(of_vectors | {name: each.data for name, each in of_matrices.items()})
            | _addresses({f"{name}_scales": each.scales for name, each in of_matrices.items()})
            | {"window": window}
            for of_matrices, of_vectors, window in zip(matrices, vectors, windows, strict=True)
        ],
    }
    if mixtures:
        fields |= one([tuple(each.fields().items()) for each in mixtures], "their routing")
    return fields, tensors


def read_decoder(model: Any, position: int = 0, length: int = 0) -> Decoder:
    """After a prefill of `length` tokens, which the next follows at `position`. Raises UnfusedError."""
    modules = stock_modules(model)
    body = model.model._modules.get("language_model", model.model)
    config, layers, head = body.config, list(body.layers), matrix_of(model.lm_head)
    attentions = [layer.self_attn for layer in layers]
    numbers = [attention.layer_idx for attention in attentions]
    require(numbers == list(range(config.num_hidden_layers)), "layers have been moved or removed")
    require(config._attn_implementation in _ATTENTIONS, f'its attention is "{config._attn_implementation}"')
    is_causal = getattr(config, "is_causal", True) and all(each.is_causal for each in attentions)
    require(is_causal, "it is not causal")
    require(not is_fp8_layer(model.lm_head), "its head is in FP8")
    require(model.lm_head.bias is None, "only q, k and v may have a bias")

    size = one([attention.head_dim for attention in attentions], "their head size")
    windows = [_window(attention) for attention in attentions]
    of_model = {"final_norm": body.norm.weight, "head": head.data}
    others = [body.embed_tokens.weight, body.norm.weight, *[head.data] * (not head.layout)]
    # A subclass, such as a quantised tensor, may have no address to ask for.
    weights = [each for module in modules for each in module._parameters.values() if each is not None]
    require(all(type(each) in PLAIN_TYPES for each in (*weights, *others)), _NOT_DENSE)
    fields, tensors = layer_fields(layers, size, attentions[0].config.num_key_value_heads, windows, others)
    is_alike = (head.layout, head.dtype, head.data.device) == (
        fields["weight_format"],
        others[0].dtype,
        others[0].device,
    )
    require(not head.layout or is_alike, "its head is packed otherwise than its layers")
    rotations, steps = transformers_rotations(body, position, length)
    rotation, frequencies = rotation_fields(rotations, others[0].device)

    is_gemma = config.model_type.startswith("gemma")
    norms = [module for module in modules if type(module).__name__.endswith("RMSNorm")]
    gates = [GATES[name] for module in modules if (name := type(module).__name__) in GATES]
    caps = [each.attn_logit_softcapping for each in attentions] if config.model_type == "gemma2" else [None]
    fields |= rotation | {
        "vocabulary": head.shape[0],
        "packed_head": int(bool(head.layout)),
        "activation": one(gates, "their activation"),
        "norm_offset": int(is_gemma),
        "epsilon": one([norm.eps if is_gemma else norm.variance_epsilon for norm in norms], "their epsilon"),
        "scale": one([attention.scaling for attention in attentions], "their scale"),
        "softcap": one(caps, "their cap") or 0.0,
    }
    return Decoder(
        json.dumps(fields | _addresses(of_model), default=float),
        [*tensors, *of_model.values()],
        body.embed_tokens,
        others[0],
        # Gemma3ForConditionalGeneration applies none.
        getattr(config, "final_logit_softcapping", None) if is_gemma and body is model.model else None,
        fields["kv_heads"],
        size,
        windows,
        frequencies,
        steps,
    )


class Watch:
    """Notices that a model has changed in the middle of generate(), as code that steers it makes it do."""

    def __init__(self, model: Any) -> None:
        self._model, self._first = model, read_decoder(model)
        # A step may already have been launched on weights that the model has dropped.
        self._weights = [each.detach() for each in self._first.tensors]

    def sees_change(self) -> bool:
        try:
            first, now = self._first, read_decoder(self._model)
        except UnfusedError:
            return True
        is_same = (now.fields, now.embed, now.cap) == (first.fields, first.embed, first.cap)
        return not (is_same and torch.equal(now.frequencies, first.frequencies))
