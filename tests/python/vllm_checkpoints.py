"""Small random models for vllm_cases.py, and their checkpoints in the formats that vLLM loads."""

import json
import tempfile
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
import transformers

SIZES = {
    "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 192, "max_position_embeddings": 512,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip


def saved_model(kind, **settings):
    """In fp32, with weights that bf16 holds, and the folder that it is in."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        centre = float(name.endswith("norm.weight") and not kind.startswith("gemma"))
        weight.data = (centre + torch.randn_like(weight) / weight.shape[-1] ** 0.5).bfloat16()
    folder = tempfile.mkdtemp()
    model.save_pretrained(folder)
    for weight in model.parameters():
        weight.data = weight.data.float()
    return model.eval(), folder


def in_fp8(weight, block):
    """The checkpoint's tensors for it, and the weight that they stand for."""
    rows, columns = block or weight.shape
    squares = weight.view(-1, rows, weight.shape[1] // columns, columns)
    scales = squares.abs().amax((1, 3), keepdim=True) / 448
    codes = (squares / scales).to(torch.float8_e4m3fn)
    scale = {"weight_scale_inv": scales[:, 0, :, 0]} if block else {"weight_scale": scales.view(())}
    return {"weight": codes.view_as(weight)} | scale, (codes.float() * scales).view_as(weight)


def _words(codes, order=range(8)):
    """Eight of a row in each int32."""
    eights = codes.long().unflatten(1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def in_int4(weight, method):
    groups = weight.unflatten(1, (-1, 128))
    scales = (groups.abs().amax(-1, keepdim=True) / 6).bfloat16().float()
    zeros = torch.full_like(scales, 8) if method == "gptq" else torch.randint_like(scales, 6, 10)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    rounded = ((codes - zeros) * scales).flatten(1)
    codes, scales, zeros = codes.flatten(1), scales[..., 0].bfloat16(), zeros[..., 0]
    if method == "gptq":
        return {"qweight": _words(codes).T, "scales": scales.T, "qzeros": _words(zeros.T - 1)}, rounded
    if method == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {
            "qweight": _words(codes.T, order),
            "scales": scales.T,
            "qzeros": _words(zeros.T, order),
        }, rounded
    stored = {
        "packed": _words(codes),
        "scale": scales,
        "zero_point": _words(zeros.T).T,
        "shape": torch.tensor(weight.shape),
    }
    return {f"weight_{name}": each for name, each in stored.items()}, rounded


def quantise(model, folder, method):
    """Rewrites the checkpoint, and gives the model the same rounded weights."""
    config, convert = QUANTISATIONS[method]
    tensors = safetensors.torch.load_file(path := f"{folder}/model.safetensors")
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            del tensors[f"{name}.weight"]
            stored, layer.weight.data = convert(layer.weight.data)
            tensors |= {f"{name}.{key}": each.contiguous() for key, each in stored.items()}
    safetensors.torch.save_file(tensors, path)
    Path(folder, "config.json").write_text(
        json.dumps(model.config.to_dict() | {"quantization_config": config})
    )


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
INT4 = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 128}
COMPRESSED = {
    "quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"],
    "config_groups": {"all": {"targets": ["Linear"], "weights": INT4}},
}  # fmt: skip
QUANTISATIONS = {
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
        partial(in_int4, method="gptq"),
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
        partial(in_int4, method="awq"),
    ),
    "compressed-tensors": (COMPRESSED, partial(in_int4, method="compressed-tensors")),
    "fp8": (_FP8, partial(in_fp8, block=None)),
    "fp8-block": (_FP8 | {"weight_block_size": [128, 128]}, partial(in_fp8, block=(128, 128))),
}


def checkpoint(kind, settings, quantisation):
    reference, folder = saved_model(kind, **settings)
    if quantisation is not None:
        quantise(reference, folder, quantisation)
    return reference, folder
