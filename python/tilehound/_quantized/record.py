"""Packs a checkpoint's tensors as one weight, and gives the same tensors back from it, bit for bit."""

import hashlib
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .. import _native
from .._packed import HALF_TYPES, PackedWeight, Sources, pack_weight
from .._packed_layouts import DEFAULT_ZERO, SQUARE
from .formats import FORMATS, FP8_TYPES, Layer, Tensors, as_integers, format_of
from .scheme import Scheme, UnpackableError

_orders: WeakValueDictionary[tuple[torch.device, bool, bytes], Tensor] = WeakValueDictionary()


class Plan(NamedTuple):
    """Which of a checkpoint's layers make a weight."""

    scheme: Scheme
    shape: tuple[int, ...]
    # What their tensors' names begin with: those of each expert in turn, and of its gate first.
    prefixes: tuple[str, ...] = ("",)

    def layer(self, dtype: torch.dtype) -> Layer:
        if len(self.prefixes) == 1:
            return Layer(self.scheme, self.shape, dtype)
        experts, n, k = self.shape
        return Layer(self.scheme, (n * experts // len(self.prefixes), k), dtype)


class _Piece(NamedTuple):
    format: str
    specs: dict[str, tuple[tuple[int, ...], torch.dtype]]
    kept: dict[str, Tensor]  # On the CPU: what the packed weight does not give back.


class Record(NamedTuple):
    """With its packed weight, all that the checkpoint held."""

    plan: Plan
    pieces: tuple[_Piece, ...]

    def specs(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        pairs = zip(self.plan.prefixes, self.pieces, strict=True)
        return {prefix + name: spec for prefix, piece in pairs for name, spec in piece.specs.items()}


def share_order(packed: PackedWeight) -> PackedWeight:
    """Layers with one input have one activation order. As one tensor, it shows that they can be fused."""
    if packed.order is None or packed.order.is_meta:
        return packed
    digest = hashlib.sha256(repr(packed.order.tolist()).encode()).digest()
    key = packed.device, packed.order.is_inference(), digest
    return replace(packed, order=_orders.setdefault(key, packed.order))


def _join(parts: list[Any], plan: Plan) -> Sources:
    first = parts[0]
    if len(parts) == 1:
        return first  # type: ignore[no-any-return]
    if any(each.format == "lossless" for each in parts) and all(each.scales is None for each in parts):
        parts = [each._replace(format="lossless") for each in parts]
    kinds = {(each.format, each.w.dtype, getattr(each.scales, "shape", None)) for each in parts}
    if len(kinds) > 1 or any(each.g_idx is not None for each in parts):
        raise UnpackableError("its experts differ in their formats, or have activation orders")
    rows = len(first.w)
    if first.format == "fp8" and first.scales.dim() == 2 and rows % SQUARE and rows != plan.shape[1]:
        raise UnpackableError(f"its experts have {rows} rows, which are not whole blocks of {SQUARE}")

    def stacked(tensors: list[Tensor]) -> Tensor:
        joined = torch.cat([as_integers(each) for each in tensors]).view(tensors[0].dtype)
        return torch.unflatten(joined, 0, (plan.shape[0], -1))

    joined = Sources(stacked([each.w for each in parts]), parts[0].format)
    if first.scales is not None:
        joined = joined._replace(scales=stacked([each.scales for each in parts]))
    if any(each.zeros is not None for each in parts):
        default = torch.full_like(first.scales, DEFAULT_ZERO, dtype=torch.uint8)
        zeros = [default if each.zeros is None else each.zeros.to(torch.uint8) for each in parts]
        joined = joined._replace(zeros=stacked(zeros))
    if first.global_scale is not None:
        scales = [each.global_scale.reshape(1).expand(rows) for each in parts]
        joined = joined._replace(global_scale=stacked(scales))
    return joined


def _split(packed: PackedWeight, count: int) -> list[Sources]:
    whole = packed.sources()
    if count == 1:
        return [whole]
    codes, scales, zeros = (
        [None] * count if each is None else each.flatten(0, 1).chunk(count)
        for each in (whole.w, whole.scales, whole.zeros)
    )
    return [Sources(w, whole.format, *rest) for w, *rest in zip(codes, scales, zeros, strict=True)]  # type: ignore[arg-type]


def _written(piece: _Piece, sources: Sources, scheme: Scheme) -> dict[str, Tensor]:
    """Each in memory of its own, as safetensors needs."""
    written = {}
    for name, tensor in FORMATS[piece.format].write(sources, piece.kept, scheme).items():
        if name in piece.specs and tensor.numel() == torch.Size(piece.specs[name][0]).numel():
            shape, dtype = piece.specs[name]
            tensor = tensor.view(dtype) if dtype == torch.float8_e8m0fnu else tensor
            written[name] = tensor.new_empty(shape, dtype=dtype).copy_(tensor.reshape(shape))
    return written


def _piece(tensors: Tensors, format: str, sources: Sources, scheme: Scheme) -> _Piece:
    specs = {name: (tuple(each.shape), each.dtype) for name, each in tensors.items()}
    written = _written(_Piece(format, specs, dict(tensors)), sources, scheme)
    kept = {
        name: each.to("cpu", copy=True)
        for name, each in tensors.items()
        if name not in written or not torch.equal(as_integers(written[name]), as_integers(each))
    }
    return _Piece(format, specs, kept)


def _in_type(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight that is not quantised takes the model's type, as a parameter would."""
    is_plain = (
        name in ("weight", "compressed") and tensor.is_floating_point() and tensor.dtype not in FP8_TYPES
    )
    return tensor.detach().to(dtype) if is_plain else tensor.detach()


def _by_prefix(tensors: Tensors, plan: Plan, dtype: torch.dtype) -> list[dict[str, Tensor]]:
    found: dict[str, dict[str, Tensor]] = {prefix: {} for prefix in plan.prefixes}
    for key, tensor in tensors.items():
        prefix = plan.prefixes[0] if len(found) == 1 else key[: key.rfind(".") + 1]
        if prefix in found and key.startswith(prefix):
            name = key.removeprefix(prefix)
            found[prefix][name] = _in_type(name, tensor, dtype)
    return list(found.values())


def pack(tensors: Tensors, plan: Plan, dtype: torch.dtype) -> tuple[PackedWeight, Record]:
    """For a model of this type. Raises ValueError for tensors that are malformed, or have no packed form."""
    layer, layers = plan.layer(dtype), _by_prefix(tensors, plan, dtype)
    formats = [format_of(each, layer) for each in layers]
    sources = _join(
        [FORMATS[name].read(each, layer) for name, each in zip(formats, layers, strict=True)], plan
    )
    # Only `pack="lossless"` asks for that format. Experts that a checkpoint exempts are faster dense.
    is_exempt = sources.format == "lossless" and plan.scheme.method != "lossless"
    if is_exempt or (sources.scales is None and dtype not in HALF_TYPES):
        packed = PackedWeight("lossless", plan.shape, dtype, sources.w, _native.PACKED_NONE)
    else:
        packed = share_order(pack_weight(**sources._asdict()))
    del sources
    parts = zip(layers, formats, _split(packed, len(layers)), strict=True)
    return packed, Record(plan, tuple(_piece(*each, plan.scheme) for each in parts))


def restore(packed: PackedWeight, record: Record) -> dict[str, Tensor]:
    """Copies of the checkpoint's tensors, on the weight's device."""
    if packed.data.is_meta:
        return {key: packed.data.new_empty(shape, dtype=of) for key, (shape, of) in record.specs().items()}
    plan, tensors = record.plan, {}
    for prefix, piece, sources in zip(
        plan.prefixes, record.pieces, _split(packed, len(record.pieces)), strict=True
    ):
        written = _written(piece, sources, plan.scheme)
        for name in piece.specs:
            kept = piece.kept.get(name)
            tensors[prefix + name] = written[name] if kept is None else kept.to(packed.device, copy=True)
    return tensors
