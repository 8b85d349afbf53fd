"""What every module with packed weights does: moving, casting, saving and loading."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._packed import PackedWeight
from .record import Record, pack, restore, share_order

# The memory that unpacking a weight may take, in bytes for each element, with a margin.
_ROOM_TO_UNPACK = 16


def _is_short_of_memory(packed: PackedWeight) -> bool:
    if not packed.data.is_cuda:
        return False
    cached = torch.cuda.memory_reserved(packed.device) - torch.cuda.memory_allocated(packed.device)
    free = torch.cuda.mem_get_info(packed.device)[0] + cached
    return bool(free < _ROOM_TO_UNPACK * torch.Size(packed.shape).numel())


def _buffer_name(name: str) -> str:
    return f"_{name}_data"


class Holder(nn.Module):
    """Its state dict has the checkpoint's tensors in place of the packed weights."""

    compute_dtype: torch.dtype  # The model's.
    _records: dict[str, Record]  # By the attribute that holds the PackedWeight.

    def hold(self, name: str, packed: PackedWeight, record: Record) -> None:
        self._records = vars(self).get("_records", {}) | {name: record}
        setattr(self, name, packed)
        # As a buffer, its bytes count in the model's size.
        self.register_buffer(_buffer_name(name), packed.data, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtype = self.compute_dtype
        for name, record in self._records.items():
            packed: PackedWeight = getattr(self, name)
            target = fn(packed.data.new_empty(0, dtype=self.compute_dtype))
            packed, dtype = share_order(packed.to(target.device)), target.dtype
            if dtype != self.compute_dtype:
                packed, record = pack(restore(packed, record), record.plan, dtype)
            self.hold(name, packed, record)
        self.compute_dtype = dtype
        held = {each: self._buffers.pop(each) for each in map(_buffer_name, self._records)}
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]
        finally:
            self._buffers.update(held)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, record in self._records.items():
            packed = getattr(self, name)
            # A model that fills its GPU has no room there for a second copy.
            device = "cpu" if _is_short_of_memory(packed) else packed.device
            destination.update(
                {prefix + key: each.to(device) for key, each in restore(packed, record).items()}
            )
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load(self, name: str, given: dict[str, Tensor]) -> None:
        old, record = getattr(self, name), self._records[name]
        specs = record.specs()
        for key, each in given.items():
            if each.shape != specs[key][0]:
                raise ValueError(f"{key} is {tuple(each.shape)}; expected {specs[key][0]}")
        # A layer on the meta device has no memory to fill, as for load_state_dict(assign=True).
        device = next(iter(given.values())).device if old.data.is_meta else old.device
        tensors = {key: each.to(device, copy=True) for key, each in given.items()}
        if len(tensors) < len(specs):
            if old.data.is_meta:
                raise ValueError("it is on the meta device, so it needs all of its tensors")
            tensors = restore(old, record) | tensors
        new, record = pack(tensors, record.plan, self.compute_dtype)
        # A CUDA graph that was captured before goes on reading the same memory.
        is_alike = (new.layout, new.data.shape, new.device) == (old.layout, old.data.shape, old.device)
        if is_alike and new.order is old.order and not old.data.is_inference():
            new = replace(new, data=old.data.copy_(new.data))
        self.hold(name, new, record)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        _metadata, _strict, missing, _unexpected, errors = arguments
        others = dict(state_dict)
        for name, record in self._records.items():
            keys = record.specs()
            missing += [prefix + key for key in keys if prefix + key not in others]
            if given := {key: others.pop(prefix + key) for key in keys if prefix + key in others}:
                try:
                    self._load(name, given)
                except ValueError as error:
                    errors.append(f"cannot pack {prefix.rstrip('.') or 'the layer'}: {error}")
        super()._load_from_state_dict(others, prefix, *arguments)
