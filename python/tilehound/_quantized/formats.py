"""How each tool stores one layer: from its tensors to the arguments of pack_weight, and back.

Writing gives only what takes room. A tensor that it leaves out, or gets wrong, is kept by whoever read it.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._packed import HALF_TYPES, Sources, int4_group
from .._packed_layouts import DEFAULT_ZERO, SQUARE
from .scheme import Scheme, UnpackableError

Tensors = Mapping[str, Tensor]

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
PRE_SCALE = "pre_quant_scale"  # ModelOpt's AWQ multiplies the input by it.
# They quantise activations or the cache, which stay in 16 bits here.
_ACTIVATION_NAMES = frozenset(
    f"{of}_{what}"
    for of in ("input", "output", "q", "k", "v", "kv")
    for what in ("scale", "global_scale", "zero_point")
) | {"k_bias", "v_bias"}  # ModelOpt's zero points of the cache.
_IDLE_IF_ZERO = ("bias", "weight_zero_point")
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # The columns of a word, from its lowest nibble.
_AWQ_PLACES = [_AWQ_ORDER.index(column) for column in range(8)]
ONE_IN_EACH_NIBBLE = 0x11111111


class Layer(NamedTuple):
    """What is known of a weight beside its tensors."""

    scheme: Scheme
    shape: tuple[int, ...]  # [N, K], or [experts, N, K].
    dtype: torch.dtype  # The model's.


class Format(NamedTuple):
    needs: tuple[str, ...]
    may_have: tuple[str, ...]
    read: Callable[[Tensors, Layer], Sources]
    write: Callable[[Sources, Tensors, Scheme], dict[str, Tensor]]  # It is also given the kept tensors.


def is_about_activations(name: str) -> bool:
    return name in _ACTIVATION_NAMES


def _nibbles(words: Tensor) -> Tensor:
    """Along the last dimension, each word's lowest first."""
    octets = words.contiguous().unsqueeze(-1).view(torch.uint8)
    return torch.stack((octets & 15, octets >> 4), -1).flatten(-3)


def _words(nibbles: Tensor, dtype: torch.dtype) -> Tensor:
    nibbles = functional.pad(nibbles, (0, -nibbles.shape[-1] % (2 * dtype.itemsize)))
    octets = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).flatten()
    return octets.view(dtype).view(*nibbles.shape[:-1], -1)


def _expect(tensors: Tensors, name: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
    tensor = tensors[name]
    if tensor.shape != shape or (dtypes and tensor.dtype not in dtypes):
        of_type = f" of {' or '.join(map(str, dtypes))}" if dtypes else ""
        raise UnpackableError(f"{name} is {tuple(tensor.shape)} of {tensor.dtype}; expected {shape}{of_type}")
    return tensor


def _ceil(count: int, each: int) -> int:
    return -(-count // each)


def _int4(codes: Tensor, scales: Tensor, zeros: Tensor | None, g_idx: Tensor | None, layer: Layer) -> Sources:
    k, groups = layer.shape[-1], scales.shape[-1]
    columns = torch.arange(k, device=codes.device, dtype=torch.int32)
    if g_idx is None:
        sizes = [size for size in (*layer.scheme.groups, k) if size > 0 and _ceil(k, size) == groups]
        if not sizes:
            raise UnpackableError(f"it has {groups} groups for {k} columns, which is not the config's size")
        g_idx = columns // sizes[0]
    if (group := int4_group(k, groups)) and torch.equal(g_idx.int(), columns // group):
        g_idx = None
    if zeros is not None and bool((zeros == DEFAULT_ZERO).all()):
        zeros = None
    dtype = next(each for each in (layer.dtype, scales.dtype, torch.bfloat16) if each in HALF_TYPES)
    return Sources(codes, "int4", scales.to(dtype), zeros, g_idx=g_idx)


def _int4_parts(sources: Sources) -> tuple[Tensor, Tensor, Tensor]:
    codes, _, scales, zeros = sources[:4]
    assert scales is not None
    return codes, scales, torch.full_like(scales, DEFAULT_ZERO, dtype=torch.uint8) if zeros is None else zeros


def _read_gptq(tensors: Tensors, layer: Layer) -> Sources:
    (n, k), groups = layer.shape, len(tensors["scales"])
    codes = _nibbles(_expect(tensors, "qweight", (_ceil(k, 8), n), torch.int32).T)[:, :k]
    words = _expect(tensors, "qzeros", (groups, _ceil(n, 8)), torch.int32)
    if layer.scheme.zeros == "less_one_with_borrows":
        words = words + ONE_IN_EACH_NIBBLE
    zeros = (_nibbles(words)[:, :n] + (layer.scheme.zeros == "less_one")) & 15
    g_idx = _expect(tensors, "g_idx", (k,)) if "g_idx" in tensors else None
    return _int4(codes, _expect(tensors, "scales", (groups, n)).T, zeros.T, g_idx, layer)


def _write_gptq(sources: Sources, _: Tensors, scheme: Scheme) -> dict[str, Tensor]:
    codes, scales, zeros = _int4_parts(sources)
    words = _words((zeros.T + 15 * (scheme.zeros == "less_one")) & 15, torch.int32)
    if scheme.zeros == "less_one_with_borrows":
        words = words - ONE_IN_EACH_NIBBLE
    return {"qweight": _words(codes, torch.int32).T, "qzeros": words, "scales": scales.T}


def _shuffled(nibbles: Tensor, order: list[int]) -> Tensor:
    return torch.unflatten(nibbles, -1, (-1, 8))[..., order].flatten(-2)


def _read_awq(tensors: Tensors, layer: Layer) -> Sources:
    (n, k), groups = layer.shape, len(tensors["scales"])
    codes, zeros = (
        _shuffled(_nibbles(_expect(tensors, name, (rows, n // 8), torch.int32)), _AWQ_PLACES).T
        for name, rows in (("qweight", k), ("qzeros", groups))
    )
    return _int4(codes, _expect(tensors, "scales", (groups, n)).T, zeros, None, layer)


def _write_awq(sources: Sources, *_: object) -> dict[str, Tensor]:
    codes, scales, zeros = _int4_parts(sources)
    qweight, qzeros = (_words(_shuffled(each.T, _AWQ_ORDER), torch.int32) for each in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}


def _read_compressed_int4(tensors: Tensors, layer: Layer) -> Sources:
    n, k = layer.shape
    if "weight_packed" in tensors:
        codes = _nibbles(_expect(tensors, "weight_packed", (n, _ceil(k, 8))))[:, :k]
    else:  # Beside 8-bit inputs, each signed value has a byte.
        codes = (_expect(tensors, "weight", (n, k)) + DEFAULT_ZERO).view(torch.uint8)
    scales, zeros, g_idx = (
        tensors["weight_scale"],
        tensors.get("weight_zero_point"),
        tensors.get("weight_g_idx"),
    )
    is_single = scales.numel() == 1
    scales = scales.reshape(1, 1).expand(n, 1) if is_single else scales
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _nibbles(_expect(tensors, "weight_zero_point", (_ceil(n, 8), scales.shape[-1])).T)[:, :n].T
    elif zeros is not None:  # They are signed where they are not packed.
        zeros = (zeros + DEFAULT_ZERO).expand(n, 1) if is_single else zeros + DEFAULT_ZERO
    if g_idx is not None and bool((g_idx == -1).all()):  # The order was never set.
        g_idx = None
    return _int4(codes, scales, zeros, g_idx, layer)


def _write_compressed_int4(sources: Sources, *_: object) -> dict[str, Tensor]:
    codes, scales, zeros = _int4_parts(sources)
    words = {"weight_packed": _words(codes, torch.int32), "weight_zero_point": _words(zeros.T, torch.int32).T}
    return words | {"weight": codes.view(torch.int8) - DEFAULT_ZERO, "weight_scale": scales}


def _read_modelopt_int4(tensors: Tensors, layer: Layer) -> Sources:
    """A byte holds the signed values of two rows."""
    n, k = layer.shape
    codes = _nibbles(_expect(tensors, "weight", (n // 2, k)).T).T ^ DEFAULT_ZERO
    return _int4(codes, tensors["weight_scale"], None, None, layer)


def _write_modelopt_int4(sources: Sources, *_: object) -> dict[str, Tensor]:
    codes, scales, _zeros = _int4_parts(sources)
    return {"weight": _words(codes.T ^ DEFAULT_ZERO, torch.uint8).T, "weight_scale": scales}


def _fp4(codes_name: str, scales_name: str, *may_have: str) -> Format:
    def read(tensors: Tensors, layer: Layer) -> Sources:
        *rows, k = layer.shape
        shape = (*rows, k // 32, 16) if codes_name == "blocks" else (*rows, k // 2)
        codes, scales = _nibbles(_expect(tensors, codes_name, shape)).view(layer.shape), tensors[scales_name]
        if scales.dtype != torch.float8_e4m3fn:
            scales = _expect(tensors, scales_name, (*rows, _ceil(k, 32)), torch.uint8, torch.float8_e8m0fnu)
            return Sources(codes, "mxfp4", scales.view(torch.uint8))
        if "weight_global_scale" in tensors:  # compressed-tensors divides by it.
            return Sources(codes, "nvfp4", scales, global_scale=1 / tensors["weight_global_scale"].float())
        if "weight_scale_2" not in tensors:
            raise UnpackableError("it has NVFP4 scales, and no scale for the whole weight")
        return Sources(codes, "nvfp4", scales, global_scale=tensors["weight_scale_2"].float())

    def write(sources: Sources, *_: object) -> dict[str, Tensor]:
        assert sources.scales is not None
        return {codes_name: _words(sources.w, torch.uint8), scales_name: sources.scales}

    return Format((codes_name, scales_name), may_have, read, write)


def _of_values(values: Tensor, tensors: Tensors, layer: Layer) -> Sources:
    if values.dtype not in FP8_TYPES:
        if "weight_scale" in tensors or not values.is_floating_point():
            raise UnpackableError(f"its quantised values are held as {values.dtype}")
        is_sparse = layer.scheme.is_sparse and values.shape[-1] % 4 == 0
        if is_sparse and int(values.unflatten(-1, (-1, 4)).count_nonzero(-1).max()) <= 2:
            return Sources(values, "2:4")
        return Sources(values, "lossless")
    if "weight_scale" not in tensors:
        raise UnpackableError("its FP8 weight has no weight_scale")
    (n, k), scales = layer.shape, tensors["weight_scale"].float()
    if scales.numel() == 1 or scales.shape in ((n,), (n, 1)):
        return Sources(values, "fp8", scales.flatten().expand(n))
    squares = (_ceil(n, SQUARE), _ceil(k, SQUARE))
    _expect(tensors, "weight_scale", (squares[0], 1, squares[1], 1) if scales.dim() == 4 else squares)
    return Sources(values, "fp8", scales.view(squares))


def _read_values(tensors: Tensors, layer: Layer) -> Sources:
    return _of_values(_expect(tensors, "weight", layer.shape), tensors, layer)


def as_integers(values: Tensor) -> Tensor:
    """The same bits. FP8 has few operators, and a NaN differs from itself."""
    return values.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[values.itemsize])


def _mask(bitmask: Tensor, k: int) -> Tensor:
    bits = torch.arange(8, device=bitmask.device, dtype=torch.uint8)
    return (bitmask[..., None] >> bits & 1).flatten(-2)[..., :k].bool()


def _read_bitmask(tensors: Tensors, layer: Layer) -> Sources:
    n, k = layer.shape
    values = _expect(tensors, "compressed", (n, k // 2))
    mask = _mask(_expect(tensors, "bitmask", (n, _ceil(k, 8)), torch.uint8), k)
    if len(wrong := (mask.view(n, -1, 4).sum(-1, dtype=torch.uint8) != 2).nonzero()):
        row, four = wrong[0].tolist()
        raise UnpackableError(f"bitmask does not keep two of the four columns from {4 * four} in row {row}")
    whole = as_integers(values).new_zeros(n, k).masked_scatter_(mask, as_integers(values))
    return _of_values(whole.view(values.dtype), tensors, layer)


def _write_bitmask(sources: Sources, kept: Tensors, _: Scheme) -> dict[str, Tensor]:
    whole = sources.w
    mask = _mask(kept["bitmask"].to(whole.device), whole.shape[1])
    return {"compressed": as_integers(whole)[mask].view(whole.dtype)}


FORMATS = {
    "gptq": Format(("qweight", "qzeros", "scales"), ("g_idx",), _read_gptq, _write_gptq),
    "awq": Format(("qweight", "qzeros", "scales"), (), _read_awq, _write_awq),
    "compressed_int4": Format(
        ("weight_packed", "weight_scale"),
        ("weight_shape", "weight_zero_point", "weight_g_idx"),
        _read_compressed_int4,
        _write_compressed_int4,
    ),
    "compressed_int4_bytes": Format(
        ("weight", "weight_scale"),
        ("weight_zero_point", "weight_g_idx"),
        _read_compressed_int4,
        _write_compressed_int4,
    ),
    "compressed_fp4": _fp4("weight_packed", "weight_scale", "weight_global_scale"),
    "modelopt_int4": Format(("weight", "weight_scale"), (), _read_modelopt_int4, _write_modelopt_int4),
    "modelopt_fp4": _fp4("weight", "weight_scale", "weight_scale_2"),
    "blocks": _fp4("blocks", "scales"),
    "bitmask": Format(("compressed", "bitmask"), ("shape", "weight_scale"), _read_bitmask, _write_bitmask),
    "values": Format(("weight",), ("weight_scale",), _read_values, lambda sources, *_: {"weight": sources.w}),
}
_MARKS = ("qweight", "weight_packed", "weight_scale", "compressed", "blocks")


def is_quantised(tensors: Tensors) -> bool:
    """Of one module's. Codes under unknown names count too, or they would be loaded without their scales."""
    return any(
        name.endswith(_MARKS) or (name.endswith(("weight", "_proj")) and tensor.itemsize == 1)
        for name, tensor in tensors.items()
    )


def _format_name(tensors: Tensors, layer: Layer) -> str:
    if "qweight" in tensors:
        return "awq" if layer.scheme.method == "awq" else "gptq"
    if "weight_packed" in tensors:
        return "compressed_int4" if tensors["weight_packed"].dtype == torch.int32 else "compressed_fp4"
    dtype = tensors["weight"].dtype if "weight" in tensors else None
    if dtype == torch.int8 and layer.scheme.method == "compressed-tensors":
        return "compressed_int4_bytes"
    if dtype == torch.uint8:
        return "modelopt_int4" if tensors["weight"].shape[-1] == layer.shape[-1] else "modelopt_fp4"
    return "bitmask" if "compressed" in tensors else "blocks" if "blocks" in tensors else "values"


def format_of(tensors: Tensors, layer: Layer) -> str:
    """Its key in FORMATS. An unknown tensor may change what the layer computes, so it is refused."""
    name = _format_name(tensors, layer)
    needs, may_have = FORMATS[name][:2]
    if missing := [each for each in needs if each not in tensors]:
        raise UnpackableError(f"it has no {missing[0]}")
    for each in sorted(tensors.keys() - {*needs, *may_have}):
        if not is_about_activations(each) and (each not in _IDLE_IF_ZERO or tensors[each].float().any()):
            raise UnpackableError(f"it has a {each}, which tilehound cannot apply")
    return name
