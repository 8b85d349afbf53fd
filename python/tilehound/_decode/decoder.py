"""Reads a transformers model as the decoder that tilehound_decode computes, or says why it is not one."""

import json
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._launch import DTYPES, PLAIN_TYPES
from .._transformers import NAME
from .stock import GATES, UnfusedError, require, stock_modules

_ATTENTIONS = (NAME, "sdpa", "eager", "flex_attention", *(f"flash_attention_{each}" for each in (2, 3, 4)))


class Decoder(NamedTuple):
    # Those of tilehound_decode_args that the model decides, as JSON. Each step looks its plan up by them,
    # and a string keeps its hash.
    fields: str
    tensors: list[Tensor]  # Those whose addresses it has.
    embed: nn.Module
    head: Tensor
    cap: float | None  # Of the logits.
    kv_heads: int
    head_size: int
    windows: list[int]
    frequencies: Tensor
    steps: int  # After so many, the rotation changes.


def _one(values: list[Any], what: str) -> Any:
    require(len(set(values)) == 1, f"the layers differ in {what}")
    return values[0]


def _layer_tensors(layer: Any, key_width: int) -> dict[str, Tensor | None]:
    attention, mlp = layer.self_attn, layer.mlp
    tensors = {"attention_norm": layer.input_layernorm.weight, "o": attention.o_proj.weight}
    plain = [attention.o_proj, mlp.down_proj]
    if "qkv_proj" in attention._modules:
        plain += [attention.qkv_proj, mlp.gate_up_proj]
        qkv = attention.qkv_proj.weight
        tensors |= zip("qkv", qkv.split([len(qkv) - 2 * key_width, key_width, key_width]), strict=True)
        tensors |= zip(("gate", "up"), mlp.gate_up_proj.weight.chunk(2), strict=True)
    else:
        plain += [mlp.gate_proj, mlp.up_proj]
        for name in "qkv":
            linear = attention._modules[f"{name}_proj"]
            tensors |= {name: linear.weight, f"{name}_bias": linear.bias}
        tensors |= {"gate": mlp.gate_proj.weight, "up": mlp.up_proj.weight}
    require(all(linear.bias is None for linear in plain), "only q, k and v may have a bias")
    if "q_norm" in attention._modules:
        tensors |= {"q_norm": attention.q_norm.weight, "k_norm": attention.k_norm.weight}
    if "pre_feedforward_layernorm" in layer._modules:
        tensors["attention_output_norm"] = layer.post_attention_layernorm.weight
        tensors["mlp_output_norm"] = layer.post_feedforward_layernorm.weight
    mlp_norm = layer._modules.get("pre_feedforward_layernorm", layer.post_attention_layernorm)
    return tensors | {"mlp_norm": mlp_norm.weight, "down": mlp.down_proj.weight}


def _window(attention: Any) -> int:
    config = attention.config
    if config.model_type in ("mistral", "phi3"):
        return int(config.sliding_window or 0)
    if "sliding_window" not in vars(attention):
        return 0
    # Masks go by the config, and FlashAttention by the layer.
    slides = config.layer_types[attention.layer_idx] == "sliding_attention"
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


def read_decoder(model: Any, position: int = 0, length: int = 0) -> Decoder:
    """After a prefill of `length` tokens, which the next follows at `position`. Raises UnfusedError."""
    modules = stock_modules(model)
    body = model.model._modules.get("language_model", model.model)
    config, layers, head = body.config, list(body.layers), model.lm_head.weight
    attentions = [layer.self_attn for layer in layers]
    numbers = [attention.layer_idx for attention in attentions]
    require(numbers == list(range(config.num_hidden_layers)), "layers have been moved or removed")
    require(config._attn_implementation in _ATTENTIONS, f'its attention is "{config._attn_implementation}"')
    is_causal = getattr(config, "is_causal", True) and all(each.is_causal for each in attentions)
    require(is_causal, "it is not causal")
    require(model.lm_head.bias is None, "only q, k and v may have a bias")

    size = _one([attention.head_dim for attention in attentions], "their head size")
    key_width = attentions[0].config.num_key_value_heads * size
    of_layers = [_layer_tensors(layer, key_width) for layer in layers]
    _one([tuple([each is None or each.shape for each in layer.values()]) for layer in of_layers], "shape")
    first: dict[str, Any] = of_layers[0]
    of_model = {"final_norm": body.norm.weight, "head": head}
    tensors = [each for named in (*of_layers, of_model) for each in named.values() if each is not None]
    require(head.dtype in DTYPES, f"its weights are {head.dtype}")
    kinds = {
        (type(each) in PLAIN_TYPES and each.is_contiguous(), each.dtype, each.device)
        for each in (*tensors, body.embed_tokens.weight)
    }
    require(
        kinds == {(True, head.dtype, head.device)}, "its weights are not all dense, of one type on one GPU"
    )

    rotary, windows = body.rotary_emb, [_window(attention) for attention in attentions]
    layer_types = config.layer_types if isinstance(rotary.rope_type, dict) else [None] * len(layers)
    rotations = {each: _rotation(rotary, each, position, length) for each in set(layer_types)}
    frequencies, scales, steps = zip(*(rotations[layer_types[number]] for number in numbers), strict=True)
    is_gemma = config.model_type.startswith("gemma")
    norms = [module for module in modules if type(module).__name__.endswith("RMSNorm")]
    gates = [GATES[name] for module in modules if (name := type(module).__name__) in GATES]
    caps = [each.attn_logit_softcapping for each in attentions] if config.model_type == "gemma2" else [None]
    fields = {
        "type": DTYPES[head.dtype],
        "hidden": head.shape[1],
        "vocabulary": head.shape[0],
        "intermediate": len(first["gate"]),
        "head_size": size,
        "heads": len(first["q"]) // size,
        "kv_heads": len(first["k"]) // size,
        "activation": _one(gates, "their activation"),
        "norm_offset": int(is_gemma),
        "epsilon": _one([norm.eps if is_gemma else norm.variance_epsilon for norm in norms], "their epsilon"),
        "scale": _one([attention.scaling for attention in attentions], "their scale"),
        "softcap": _one(caps, "their cap") or 0.0,
        "rotary_size": 2 * _one([len(each) for each, *_ in rotations.values()], "what they rotate"),
        "rotary_scale": _one(list(scales), "the scale of their rotation"),
        "layers": [
            _addresses(each) | {"window": window} for each, window in zip(of_layers, windows, strict=True)
        ],
    }
    return Decoder(
        json.dumps(fields | _addresses(of_model), default=float),
        tensors,
        body.embed_tokens,
        head,
        # Gemma3ForConditionalGeneration applies none.
        getattr(config, "final_logit_softcapping", None) if is_gemma and body is model.model else None,
        fields["kv_heads"],
        size,
        windows,
        torch.stack(frequencies).to(head.device, torch.float32),
        min(steps),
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
