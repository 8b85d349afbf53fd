"""Writes the tiny checkpoints in this folder, each with its format's own tool, on the CPU.

    python make.py TOOL

| TOOL | Install beside PyTorch and transformers |
| autoawq | autoawq==0.2.9 |
| autogptq | auto-gptq==0.7.1, with BUILD_CUDA_EXT=0 |
| gptqmodel | gptqmodel==7.7.0 |
| compressed | compressed-tensors==0.21.0 |
| compressed_legacy | compressed-tensors==0.11.0, the last kind with 2:4 and activation order |
| modelopt | nvidia-modelopt==0.49.0 |

Each folder's logits.json has what a float32 model gives for TOKENS with the weights as that tool dequantises
them. The AWQ and GPTQ tools' model classes need an older transformers or a GPU, so only their quantisers and
layers are used.
"""

import copy
import importlib.util
import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

HERE = Path(__file__).parent
TOKENS = torch.tensor([[3, 14, 1, 5]])
SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 16, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}


def tiny(dtype: torch.dtype, kind: str = "llama", intermediate: int = 64) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **HEADS, intermediate_size=intermediate)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            bias.normal_(std=0.2)
    return model


def layers(model: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if name.endswith("_proj")}


def finish(name: str, dense: Any, weights: dict[str, Tensor]) -> None:
    dense = dense.float()
    for layer, weight in weights.items():
        dense.get_submodule(layer).weight.copy_(weight)
    logits = [float(f"{each:.5g}") for each in dense(TOKENS).logits.flatten()]
    (HERE / name / "logits.json").write_text(json.dumps(logits) + "\n")
    (HERE / name / "generation_config.json").unlink(missing_ok=True)


def save(name: str, model: Any, stated: dict[str, Any] | None, tensors: dict[str, Tensor]) -> None:
    model.config.architectures = [type(model).__name__]
    if stated is not None:
        model.config.quantization_config = stated
    model.config.save_pretrained(HERE / name)
    tensors = {key: each.contiguous() for key, each in tensors.items()}
    save_file(tensors, HERE / name / "model.safetensors", {"format": "pt"})


def without_init(*packages: str) -> None:
    """Their modules can then be imported one by one."""
    for package in packages:
        spec: Any = importlib.util.find_spec(package)
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = spec.submodule_search_locations


def autoawq() -> None:
    without_init("awq")
    sys.modules["awq.utils.calib_data"] = sys.modules["awq.quantize.scale"] = mock.Mock()
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model = tiny(torch.float16, "qwen2")
    dense, quantizer = copy.deepcopy(model), object.__new__(AwqQuantizer)
    vars(quantizer).update(w_bit=4, group_size=32, zero_point=True, version="gemm")
    quantizer._apply_quant(model, layers(model))
    stated = {"quant_method": "awq", "zero_point": True, "group_size": 32, "bits": 4, "version": "gemm"}
    save("awq", model, stated | {"modules_to_not_convert": None}, model.state_dict())
    weights = {
        name: dequantize_gemm(each.qweight, each.qzeros, each.scales.float(), 4, 32).T
        for name, each in layers(model).items()
    }
    finish("awq", dense, weights)


def autogptq() -> None:
    without_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    for name, group, is_ordered in (("gptq", -1, False), ("gptq_act_order", 32, True)):
        model = tiny(torch.float16)
        dense, solvers = copy.deepcopy(model), {key: GPTQ(each) for key, each in layers(model).items()}
        for solver in solvers.values():
            solver.quantizer.configure(4, perchannel=True, sym=not is_ordered, mse=False)
            solver.layer.register_forward_hook(lambda _, x, y, solver=solver: solver.add_batch(x[0], y))
        model(torch.randint(16, (8, 32)))
        for key, solver in solvers.items():
            with mock.patch("torch.cuda.synchronize"):
                found = solver.fasterquant(group_size=group, actorder=is_ordered)
            layer = QuantLinear(4, group, solver.columns, solver.rows, bias=True)  # As its models make them.
            layer.pack(solver.layer, *found)
            model.set_submodule(key, layer)
        stated = {"quant_method": "gptq", "bits": 4, "group_size": group}
        save(name, model, stated | {"desc_act": is_ordered, "sym": not is_ordered}, model.state_dict())
        finish(
            name,
            dense,
            {key: each.float()(torch.eye(each.infeatures)).T for key, each in layers(model).items()},
        )


def gptqmodel() -> None:
    without_init("gptqmodel", "gptqmodel.models")
    vars(sys.modules["gptqmodel"]).update(DEBUG_ON=False, DEVICE_THREAD_POOL=None)
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    model = tiny(torch.float16)
    dense, weights = copy.deepcopy(model), {}
    for key, linear in layers(model).items():
        n, k = linear.weight.shape
        linear.weight[::5].abs_()  # These rows have a zero point of 0, which its first format cannot hold.
        groups = linear.weight.float().view(n, -1, 32)
        low = groups.amin(-1).clamp(max=0)
        scales = ((groups.amax(-1) - low) / 15).half().float()
        zeros = (-low / scales).round()
        codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
        linear.weight.copy_(((codes - zeros[..., None]) * scales[..., None]).view(n, k))
        layer = TorchLinear(bits=4, group_size=32, sym=False, desc_act=False, in_features=k, out_features=n)
        layer.pack_original(linear, scales, zeros, torch.arange(k, dtype=torch.int32) // 32)
        with mock.patch.object(TorchLinear, "optimize"):
            layer.post_init()
        weights[key] = layer.dequantize_weight().T
        convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=4, pack_dtype=torch.int32))
        model.set_submodule(key, layer)
    stated = {"quant_method": "gptq", "checkpoint_format": "gptq", "bits": 4, "group_size": 32, "sym": False}
    stated |= {"desc_act": False, "pack_dtype": "int32", "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
    save("gptqmodel", model, stated, model.state_dict())
    finish("gptqmodel", dense, weights)


def calibrate(model: nn.Module, groups: dict[str, Any], ignored: list[str]) -> dict[str, Tensor]:
    """With each group's least and greatest value, as LLM Compressor's default. Gives the rounded weights."""
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head", *ignored]))
    weights = {}
    for name, layer in layers(model).items():
        if not hasattr(layer, "quantization_scheme"):
            continue
        arguments, weight, whole = layer.quantization_scheme.weights, layer.weight.data, {}
        for key, each in layer.named_parameters():
            if key.startswith("input_"):
                each.fill_(0.25 if "scale" in key else 0)
        if hasattr(layer, "weight_global_scale"):
            whole["global_scale"] = layer.weight_global_scale.copy_(
                generate_gparam(weight.min(), weight.max())
            )
        order, ordered = torch.arange(weight.shape[1]), {}
        if hasattr(layer, "weight_g_idx"):
            order = torch.randperm(len(order), generator=torch.Generator().manual_seed(0))
            ordered["g_idx"] = layer.weight_g_idx.copy_(order.argsort() // arguments.group_size)
        if arguments.strategy == "block":
            squares = [[part.flatten() for part in rows.split(128, 1)] for rows in weight.split(128)]
            high = torch.tensor([[each.abs().max() for each in row] for row in squares])
            low = -high
        else:
            low, high = weight[:, order].reshape(*layer.weight_scale.shape, -1).aminmax(dim=-1)
        scale, zero = calculate_qparams(low, high, arguments, **whole)
        layer.weight_scale.copy_(scale)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zero)
        weights[name] = fake_quantize(weight, layer.weight_scale, zero, arguments, **whole, **ordered)
    return weights


def preset(name: str, **weights: Any) -> dict[str, Any]:
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(name, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | weights)
    return {"group_0": scheme}


def compressed() -> None:
    from compressed_tensors import ModelCompressor

    for name, groups in {
        "compressed_int4": preset("W4A16", group_size=32),
        "compressed_int4_zeros": preset("W4A16_ASYM", group_size=32),
        "compressed_fp8": preset("FP8_DYNAMIC"),
        "compressed_fp8_block": preset("FP8_BLOCK"),
        "compressed_nvfp4": preset("NVFP4"),
        "compressed_mxfp4": preset("MXFP4A16"),
    }.items():
        model = tiny(torch.bfloat16, intermediate=256 if "block" in name else 64)
        dense = copy.deepcopy(model)
        weights = calibrate(model, groups, ["re:.*o_proj"] if name == "compressed_int4" else [])
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(HERE / name)
        compressor.update_config(HERE / name)
        finish(name, dense, weights)


def compressed_legacy() -> None:
    from compressed_tensors import ModelCompressor, Sparse24BitMaskConfig

    for name, groups, format in (
        ("compressed_act_order", preset("W4A16", group_size=32, actorder="group"), "pack-quantized"),
        ("compressed_2of4", None, None),
        ("compressed_2of4_fp8", preset("FP8"), "float-quantized"),
    ):
        model, sparsity = tiny(torch.bfloat16), None
        if "2of4" in name:
            sparsity = Sparse24BitMaskConfig(targets=["Linear"], ignore=["lm_head"], global_sparsity=0.5)
            for layer in layers(model).values():
                fours = layer.weight.view(-1, 4)
                fours.scatter_(1, fours.abs().topk(2, largest=False).indices, 0)
                layer.weight[0, :7] = 0  # Some of the values that it keeps are zeros.
        dense = copy.deepcopy(model)
        weights = calibrate(model, groups, []) if groups else {}
        compressor = ModelCompressor.from_pretrained_model(model, sparsity, format)
        save(name, model, None, compressor.compress(model))
        compressor.update_config(HERE / name)
        finish(name, dense, weights)


def modelopt() -> None:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    int4 = copy.deepcopy(mtq.INT4_AWQ_CFG)
    for entry in int4["quant_cfg"]:
        if "block_sizes" in (entry.get("cfg") or {}):
            entry["cfg"]["block_sizes"][-1] = 32
    for name, recipe in {
        "fp8": mtq.FP8_DEFAULT_CFG,
        "nvfp4": mtq.NVFP4_DEFAULT_CFG,
        "int4_awq": int4,
    }.items():
        name, model = f"modelopt_{name}", tiny(torch.bfloat16)
        dense = copy.deepcopy(model)
        model.config.architectures = [type(model).__name__]
        mtq.quantize(model, recipe, lambda model: model(torch.arange(16)[None]))
        weights = {}
        if name == "modelopt_int4_awq":  # As exporting does, this moves most input scales into the norms.
            requantize_resmooth_fused_llm_layers(model)
            dense.load_state_dict(model.state_dict(), strict=False)
            for key, each in layers(model).items():
                weights[key] = each.weight_quantizer(each.weight) * each.input_quantizer(
                    torch.ones(each.in_features)
                )
        export_hf_checkpoint(model, export_dir=HERE / name)
        for key, each in layers(model).items():
            if name == "modelopt_fp8":
                weights[key] = each.weight.float() * each.weight_scale
            elif name == "modelopt_nvfp4":
                codes = NVFP4QTensor(dense.get_submodule(key).weight.shape, torch.float32, each.weight.data)
                weights[key] = codes.dequantize(
                    scale=each.weight_scale, double_scale=each.weight_scale_2, block_sizes={-1: 16}
                )
        finish(name, dense, weights)


if __name__ == "__main__":
    with torch.no_grad():
        globals()[sys.argv[1]]()
