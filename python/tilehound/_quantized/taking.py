"""Packs the layers of a model that is already loaded."""

from collections import Counter
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from .._layer import OptimizedLinear, TunedLinear, is_plain_linear
from .._packed import HALF_TYPES
from .formats import ONE_IN_EACH_NIBBLE
from .holder import Holder
from .layer import become_packed, pack_layer
from .record import Plan, pack
from .scheme import Scheme, UnpackableError, compressed_groups, gptq_layout

_WHY_LEFT = "_tilehound_why_unpacked"
_WAY_OUT = "call tilehound.register_checkpoints() before from_pretrained"
# The layers of GPTQModel and AutoAWQ that keep a checkpoint's layout. The others repack it for their kernels.
_GPTQ_CLASSES = ("TorchLinear", "TritonV2Linear", "TorchQuantLinear", "TritonV2QuantLinear")
_AWQ_CLASSES = ("AwqTorchLinear", "AwqGEMMLinear", "AwqGEMMTritonLinear", "WQLinear_GEMM")


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    named = (*module._parameters.items(), *module._buffers.items())
    hidden = {"bias", *module._non_persistent_buffers_set}
    return {name: each for name, each in named if each is not None and name not in hidden}


def _is_offloaded(module: nn.Module) -> bool:
    is_meta = any(each.is_meta for each in _own_tensors(module).values())
    return is_meta or type(module._parameters) is not dict


def _scheme_of(module: Any, config: dict[str, Any]) -> Scheme | None:
    """None unless one of the quantisation libraries made it."""
    stated: Any = getattr(module, "quantization_scheme", None)
    if stated is not None and isinstance(module, nn.Linear):
        if module._modules:
            raise UnpackableError("it has transforms or observers")
        weights = stated.weights
        groups = compressed_groups(weights and weights.model_dump())
        if getattr(module, "quantization_status", None) != "compressed":
            raise UnpackableError(f"compressed-tensors holds its weight decompressed; {_WAY_OUT}")
        return Scheme("compressed-tensors", groups)
    name, library = type(module).__name__, type(module).__module__.partition(".")[0]
    if name == "Mxfp4GptOssExperts":
        raise UnpackableError(f"it has a layout of its own; {_WAY_OUT}")
    if library not in ("gptqmodel", "awq") or not hasattr(module, "qweight"):
        return None
    if (bits := getattr(module, "bits", 4)) != 4:
        raise UnpackableError(f"its weights have {bits} bits, not 4")
    if name not in (*_GPTQ_CLASSES, *_AWQ_CLASSES) or getattr(module, "adapter", None) is not None:
        raise UnpackableError(f"it has a layout or an adapter of its own; {_WAY_OUT}")
    if getattr(module, "online_full_had", False) or getattr(module, "online_partial_had", False):
        raise UnpackableError("its inputs are rotated")
    if name in _AWQ_CLASSES:
        return Scheme("awq", (module.group_size,))
    # A saved copy will be read as its config says.
    layout = gptq_layout(config or {"format": getattr(module, "format", None) or "gptq_v2"})
    return Scheme("gptq", (module.group_size,), "less_one_with_borrows" if layout == "gptq" else "plain")


def _stated_by(model: nn.Module) -> dict[str, Any]:
    stated = getattr(getattr(model, "config", None), "quantization_config", None)
    return stated if isinstance(stated, dict) else getattr(stated, "__dict__", {})


def _as_saved(module: nn.Module, scheme: Scheme) -> dict[str, Tensor]:
    tensors = _own_tensors(module)
    if scheme.method == "awq":
        tensors.pop("g_idx", None)
    # GPTQModel's layers hold the zero points themselves, whatever the file did and their qzero_format says.
    if scheme.zeros == "less_one_with_borrows":
        tensors["qzeros"] = tensors["qzeros"] - ONE_IN_EACH_NIBBLE
    return tensors


def _main_dtype(model: nn.Module) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for each in model.parameters():
        if each.dtype in (*HALF_TYPES, torch.float32) and each.requires_grad:
            sizes[each.dtype] += each.numel()
    stated = getattr(getattr(model, "config", None), "dtype", None)
    return (
        stated
        if not sizes and isinstance(stated, torch.dtype)
        else max(sizes, key=sizes.__getitem__, default=torch.float16)
    )


def take_quantised_layers(model: nn.Module) -> None:
    """Those that compressed-tensors, GPTQModel or AutoAWQ loaded."""
    dtype, config = _main_dtype(model), _stated_by(model)
    layers: list[Any] = list(model.modules())
    for module in layers:
        try:
            if (scheme := _scheme_of(module, config)) is None:
                continue
            if _is_offloaded(module):
                raise UnpackableError("its weight is offloaded")
            plan = Plan(scheme, (module.out_features, module.in_features))
            pack_layer(module, _as_saved(module, scheme), plan, dtype, module.bias)
        except ValueError as error:
            setattr(module, _WHY_LEFT, f"{type(module).__name__} layers were not packed: {error}")
    # On the first call, compressed-tensors decompresses the layers that it has left, and edits the config.
    if not any(hasattr(module, "quantization_scheme") for module in layers):
        for module in layers:
            if hook := vars(module).pop("ct_decompress_hook", None):
                hook.remove()


def why_unpacked(module: nn.Module) -> str | None:
    return vars(module).get(_WHY_LEFT)


def _address(tensor: Tensor) -> tuple[torch.device, int] | None:
    is_plain = type(tensor) is nn.Parameter and not tensor.is_meta and tensor.layout == torch.strided
    return (tensor.device, tensor.untyped_storage().data_ptr()) if is_plain else None


def _is_dense_layer(module: nn.Module) -> TypeGuard[nn.Linear]:
    is_dispatched = type(module) in (nn.Linear, TunedLinear, OptimizedLinear) and "_hf_hook" in vars(module)
    return (is_plain_linear(module) or is_dispatched) and _own_tensors(module).keys() == {"weight"}


def _adapters(model: nn.Module) -> set[nn.Module]:
    """PEFT's. They are there to be trained and swapped, which a packed weight cannot be."""
    return {
        each
        for module in model.modules()
        for name in getattr(module, "adapter_layer_names", ())
        if name in module._modules
        for each in module.get_submodule(name).modules()
    }


def pack_dense_layers(model: nn.Module, scheme: Scheme, format: str) -> bool:
    """Those that come out in this format, one at a time. False if there was none to try.

    A weight that another module shares, such as a tied head, would not be freed, and so stays.
    """
    users = Counter(_address(each) for module in model.modules() for each in module.parameters(recurse=False))
    has_tried, adapters = False, _adapters(model)
    for module in model.modules():
        if module in adapters or not _is_dense_layer(module):
            continue
        dtype, address = module.weight.dtype, _address(module.weight)
        if dtype in HALF_TYPES and address is not None and users[address] == 1 and module.weight.numel() > 0:
            has_tried = True
            packed, record = pack({"weight": module.weight}, Plan(scheme, tuple(module.weight.shape)), dtype)
            if not packed.is_dense and packed.format == format:
                become_packed(module, packed, record, dtype, module.bias)
    return has_tried


def pack_losslessly(model: nn.Module) -> bool:
    """False if it has nothing to pack, and nothing packed."""
    has_tried = pack_dense_layers(model, Scheme("lossless"), "lossless")
    return has_tried or any(isinstance(module, Holder) for module in model.modules())
