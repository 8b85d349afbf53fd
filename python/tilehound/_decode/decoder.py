"""Reads a transformers model as the decoder that tilehound_decode computes, or says why it is not one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from .. import _native
from .._classes import own_class
from .._launch import DTYPES, PLAIN_TYPES
from .._layer import is_plain_linear

# The classes whose every line is known, each with the file that it comes from.
MODELS = {
    f"{name}ForCausalLM": f"transformers.models.{name.lower()}.modeling_{name.lower()}"
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Phi3", "Gemma", "Gemma2", "Gemma3")
}
_GATES = {
    "SiLU": _native.GATE_SILU,
    "SiLUActivation": _native.GATE_SILU,
    "GELUTanh": _native.GATE_GELU_TANH,
    "NewGELUActivation": _native.GATE_GELU_TANH,
}

Fields = tuple[tuple[str, Any], ...]


class UnfusedError(Exception):
    """Why a call of `generate()` is left to transformers."""


class Weights(NamedTuple):
    """The fields of tilehound_decode_args that the model decides."""

    fields: Fields
    layers: tuple[Fields, ...]


class Decoder(NamedTuple):
    weights: Weights
    tensors: list[Tensor]  # Those whose addresses it has.
    frequencies: Tensor
    windows: list[int]


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnfusedError(reason)


def _has_stock_forward(module: nn.Module, source: str) -> bool:
    own = own_class(module)
    if (replaced := vars(module).get("forward")) is not None:
        compiled = getattr(replaced, "_torchdynamo_orig_callable", None)
        if getattr(compiled, "__func__", None) is not type(module).forward:
            return False
    if own.__name__ in _GATES:
        return own.__module__ in ("transformers.activations", nn.SiLU.__module__)
    if own in (nn.Embedding, nn.ModuleList, nn.Dropout):
        return True
    return own.__module__ == own.forward.__module__ == source or is_plain_linear(module)


def _require_stock(model: nn.Module) -> None:
    require(not _global_forward_hooks and not _global_forward_pre_hooks, "all modules have hooks")
    source = own_class(model).__module__
    for name, module in model.named_modules():
        if module._forward_hooks or module._forward_pre_hooks:
            hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
            # transformers leaves its own in place, for the calls that ask for hidden states.
            ours = all(
                getattr(hook, "__module__", "") == "transformers.utils.output_capturing" for hook in hooks
            )
            require(ours, f"{name or 'the model'} has a hook")
        if module.training or not _has_stock_forward(module, source):
            state = "in training mode" if module.training else "not transformers' own"
            raise UnfusedError(f"{name or 'the model'} is {state}")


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
    everywhere = config.sliding_window if config.model_type in ("mistral", "phi3") else None
    return int(getattr(attention, "sliding_window", everywhere) or 0)


def _rotation(model: Any, layer: int, last_position: int) -> tuple[Tensor, float]:
    """Its frequencies and its scale."""
    rotary, config = model.model.rotary_emb, model.config
    kind, prefix, parameters = rotary.rope_type, "", config.rope_parameters
    if isinstance(kind, dict):
        layer_type = config.layer_types[layer]
        kind, prefix, parameters = kind[layer_type], f"{layer_type}_", parameters[layer_type]
    name = "inv_freq"
    if kind == "longrope" or "dynamic" in kind:
        limit = (
            parameters["original_max_position_embeddings"]
            if kind == "longrope"
            else rotary.original_max_seq_len
        )
        require(last_position + 1 < limit, f"the rotation changes after {limit} positions")
        name = "original_inv_freq"
    return getattr(rotary, prefix + name), getattr(rotary, f"{prefix}attention_scaling")


def read_decoder(model: Any, last_position: int) -> Decoder:
    """Raises UnfusedError. `last_position` is the furthest that a token may get to."""
    _require_stock(model)
    layers = list(model.model.layers)
    attentions = [layer.self_attn for layer in layers]
    numbers = [attention.layer_idx for attention in attentions]
    require(numbers == list(range(model.config.num_hidden_layers)), "layers have been moved or removed")
    require(
        all(each.is_causal for each in attentions) and getattr(model.config, "is_causal", True),
        "it is not causal",
    )
    require(model.lm_head.bias is None, "only q, k and v may have a bias")

    head = model.lm_head.weight
    size = _one([attention.head_dim for attention in attentions], "their head size")
    key_width = model.config.num_key_value_heads * size
    of_layers = [_layer_tensors(layer, key_width) for layer in layers]
    _one(
        [tuple(None if each is None else each.shape for each in layer.values()) for layer in of_layers],
        "shape",
    )
    first: dict[str, Any] = of_layers[0]
    of_model = {"final_norm": model.model.norm.weight, "head": head}
    tensors = [each for named in (*of_layers, of_model) for each in named.values() if each is not None]
    place = (head.dtype, head.device)
    require(head.dtype in DTYPES, f"its weights are {head.dtype}")
    require(
        all(
            type(each) in PLAIN_TYPES and (each.dtype, each.device) == place and each.is_contiguous()
            for each in tensors
        ),
        "its weights are not all dense tensors of one type on one GPU",
    )

    is_gemma = model.config.model_type.startswith("gemma")
    norms = [module for module in model.modules() if type(module).__name__.endswith("RMSNorm")]
    gates = [type(getattr(layer.mlp, "act_fn", None) or layer.mlp.activation_fn).__name__ for layer in layers]
    frequencies, scales = zip(*(_rotation(model, number, last_position) for number in numbers), strict=True)
    windows = [_window(attention) for attention in attentions]
    fields = {
        "type": DTYPES[head.dtype],
        "hidden": head.shape[1],
        "vocabulary": head.shape[0],
        "intermediate": len(first["gate"]),
        "head_size": size,
        "heads": len(first["q"]) // size,
        "kv_heads": len(first["k"]) // size,
        "activation": _GATES[_one(gates, "their activation")],
        "norm_offset": int(is_gemma),
        "epsilon": _one([norm.eps if is_gemma else norm.variance_epsilon for norm in norms], "their epsilon"),
        "scale": _one([attention.scaling for attention in attentions], "their scale"),
        "softcap": (
            model.config.model_type == "gemma2"
            and _one([each.attn_logit_softcapping for each in attentions], "their cap")
        )
        or 0.0,
        "rotary_size": 2 * _one([len(each) for each in frequencies], "what they rotate"),
        "rotary_scale": _one(list(scales), "the scale of their rotation"),
    }

    def addresses(named: dict[str, Tensor | None]) -> Fields:
        return tuple((name, each.data_ptr()) for name, each in named.items() if each is not None)

    weights = Weights(
        (*fields.items(), *addresses(of_model)),
        tuple(
            (*addresses(layer), ("window", window)) for layer, window in zip(of_layers, windows, strict=True)
        ),
    )
    return Decoder(weights, tensors, torch.stack(frequencies).to(head.device, torch.float32), windows)
