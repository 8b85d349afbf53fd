"""The `weight` of a packed layer, for code that reads it. Its shape, type and device cost nothing."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves, tree_map_only

from .._packed import PackedWeight
from .._packed_layouts import expand_operator


def dense(packed: PackedWeight, dtype: torch.dtype) -> Tensor:
    """As `unpack`, also under a compiler."""
    if packed.is_dense or not is_dynamo_compiling():
        return packed.unpack(dtype)
    weight = expand_operator(packed.data, packed.layout, packed.form().shape, packed.dtype).to(dtype)
    if packed.order is None:
        return weight
    return weight.new_zeros(packed.shape).index_add(-1, packed.order, weight)  # Padding is 0.


def refuse_change(*_: object) -> NoReturn:
    raise RuntimeError(
        "this layer's weight is packed, and cannot be changed in place; use load_state_dict, or change it "
        "before tilehound.optimize"
    )


class DenseView(Tensor):
    """Each operator that reads it unpacks the weight."""

    packed: PackedWeight

    def __new__(cls, packed: PackedWeight, dtype: torch.dtype) -> "DenseView":
        view = Tensor._make_wrapper_subclass(cls, packed.shape, dtype=dtype, device=packed.device)
        view.packed = packed
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DenseView({self.packed})"

    def data_ptr(self) -> NoReturn:
        raise RuntimeError("this layer's weight is packed, so it has no address; use weight.clone()")

    __setitem__ = refuse_change
    data = property(lambda self: self, refuse_change)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """PyTorch's fused transformer layers see that there is one, and call their linear layers instead."""
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].packed, args[0].dtype)
        for place, argument in enumerate(func._schema.arguments):
            given = args[place] if place < len(args) else kwargs.get(argument.name)
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written and any(isinstance(each, cls) for each in tree_leaves(given)):
                refuse_change()
        args, kwargs = tree_map_only(cls, lambda view: view.packed.unpack(view.dtype), (args, kwargs))
        return func(*args, **kwargs)
