"""What a checkpoint's quantization_config says that its tensors do not."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"),
    *("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "W4A16_AWQ"),
)
_COMPRESSED_FORMATS = (
    *(None, "dense", "mixed-precision", "naive-quantized", "float-quantized", "int-quantized"),
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
_USUAL_GROUP = 128


class UnpackableError(ValueError):
    """Why a checkpoint, or one of its layers, has no packed form."""


class Scheme(NamedTuple):
    method: Literal["lossless", "awq", "gptq", "compressed-tensors", "modelopt", "mxfp4"]
    groups: tuple[int, ...] = ()  # The sizes that int4's groups may have.
    # GPTQ's first format stores each zero point less one. GPTQModel subtracts those from a whole word, so a
    # zero point of 0 borrows from its neighbour.
    zeros: Literal["plain", "less_one", "less_one_with_borrows"] = "plain"
    is_sparse: bool = False  # Weights that are stored whole may be 2:4.


def _word(value: object) -> str:
    return str(getattr(value, "value", value)).lower()


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise UnpackableError(reason)


def _first(stated: Mapping[str, Any], *names: str) -> Any:
    """Of a setting's spellings."""
    return next((stated[name] for name in names if stated.get(name) is not None), None)


def _int4_groups(stated: Mapping[str, Any]) -> tuple[int, ...]:
    overrides = [each for each in (stated.get("dynamic") or {}).values() if isinstance(each, Mapping)]
    for each in (stated, *overrides):
        bits = _first(each, "bits", "w_bit", "wbits")
        _require(bits in (None, 4), f"its weights have {bits!r} bits, not 4")
    words = _word(stated.get("pack_dtype") or "int32")
    _require(words.endswith("int32"), f"its codes are packed in {words}, not int32")
    _require(not stated.get("rotation"), "its inputs are rotated")
    sizes = [_first(each, "group_size", "q_group_size") for each in (stated, *overrides)]
    return sizes[0] or _USUAL_GROUP, *filter(None, sizes[1:])


def _awq(stated: Mapping[str, Any]) -> Scheme:
    layout = _word(_first(stated, "version", "format", "checkpoint_format") or "gemm")
    _require(layout == "gemm" and stated.get("backend") != "llm-awq", f"its layout is {layout}, not gemm")
    return Scheme("awq", _int4_groups(stated))


def gptq_layout(stated: Mapping[str, Any]) -> str:
    layout = _word(_first(stated, "checkpoint_format", "format") or "gptq")
    return "marlin" if stated.get("is_marlin_format") else layout


def _gptq(stated: Mapping[str, Any]) -> Scheme:
    layout = gptq_layout(stated)
    _require(layout in ("gptq", "gptq_v2"), f"its layout is {layout}, not gptq or gptq_v2")
    if layout == "gptq_v2":
        return Scheme("gptq", _int4_groups(stated))
    borrows = "gptqmodel" in str((stated.get("meta") or {}).get("quantizer"))
    return Scheme("gptq", _int4_groups(stated), "less_one_with_borrows" if borrows else "less_one")


def compressed_groups(weights: Mapping[str, Any] | None) -> tuple[int, ...]:
    """Checks the `weights` of one of compressed-tensors' config groups."""
    _require(weights, "only its activations are quantised")
    assert weights is not None
    kind, strategy = (
        f"{_word(weights.get('type', 'int'))}{weights.get('num_bits', 8)}",
        weights.get("strategy"),
    )
    _require(kind in ("int4", "float4", "float8"), f"its weights are {kind}, not int4, FP4 or FP8")
    strategies = ("none", "tensor", "channel", "block" if kind == "float8" else "group")
    _require(kind == "float4" or _word(strategy) in strategies, f"its {kind} scales are by {_word(strategy)}")
    blocks = weights.get("block_structure") or [128, 128]
    _require(list(blocks) == [128, 128], f"its blocks are {blocks}, not 128 by 128")
    _require(kind == "int4" or weights.get("symmetric", True), f"its {kind} weights have zero points")
    return (weights["group_size"],) if kind == "int4" and weights.get("group_size") else ()


def _compressed_tensors(stated: Mapping[str, Any]) -> Scheme:
    _require(not stated.get("transform_config"), "its inputs are rotated")
    sparsity = stated.get("sparsity_config") or {}
    storage = sparsity.get("format", "dense")
    _require(storage in ("dense", "sparse-24-bitmask"), f"its sparse format is {storage}")
    is_sparse = sparsity.get("sparsity_structure") == "2:4"
    configs = list((stated.get("config_groups") or {}).values())
    _require(configs or is_sparse, "none of its weights is quantised or 2:4")
    for each in (stated, *configs):
        _require(isinstance(each, Mapping), "its config groups are named presets")
        _require(each.get("format") in _COMPRESSED_FORMATS, f"its format is {each.get('format')}")
        _require("embed" not in _word(each.get("targets")), "its embeddings are quantised")
    status = _word(stated.get("quantization_status", "compressed"))
    is_compressed = status in ("compressed", "frozen") and stated.get("format") != "dense"
    _require(not configs or is_compressed, "its weights are stored uncompressed")
    groups = [size for each in configs for size in compressed_groups(each.get("weights"))]
    return Scheme("compressed-tensors", tuple(groups), is_sparse=is_sparse)


def _modelopt(stated: Mapping[str, Any]) -> Scheme:
    stated = stated.get("quantization", stated)
    is_mixed = stated.get("quant_algo") == "MIXED_PRECISION"
    layers = list(stated.get("quantized_layers", {}).values()) if is_mixed else [stated]
    for each in layers:
        _require(each.get("quant_algo") in _MODELOPT_ALGORITHMS, f"its algorithm is {each.get('quant_algo')}")
    int4_layers = [each for each in layers if each["quant_algo"] == "W4A16_AWQ"]
    return Scheme("modelopt", tuple(sorted({each.get("group_size") or _USUAL_GROUP for each in int4_layers})))


def method_of(stated: Mapping[str, Any]) -> str:
    method = _word(stated.get("quant_method") or stated.get("quant_library") or "")
    return "modelopt" if method.startswith("modelopt") or (not method and "quant_algo" in stated) else method


def read_scheme(stated: Mapping[str, Any]) -> Scheme:
    """Raises UnpackableError."""
    method = method_of(stated)
    if method == "mxfp4":
        _require(not stated.get("dequantize"), "its config asks for dense weights")
        return Scheme("mxfp4")
    readers = {"awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed_tensors, "modelopt": _modelopt}
    _require(method in readers, f"its method is {method!r}")
    return readers[method](stated)
