"""The `weight` of a packed layer, for code that reads it. Its shape, type and device cost nothing."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def refuse_change(*_: object) -> NoReturn:
    raise RuntimeError(
        "this layer's weight is packed, and cannot be changed in place; use load_state_dict, or change it "
        "before tilehound.optimize"
    )


class DenseView(Tensor):
    """Each operator that reads it unpacks the weight. A write to it, or to a part of it, would be lost."""

    read: Callable[[], Tensor]

    def __new__(cls, read: Callable[[], Tensor], shape: Sequence[int], **options: Any) -> "DenseView":
        view = Tensor._make_wrapper_subclass(cls, shape, **options)
        view.read = read
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DenseView({self.read()})"

    def data_ptr(self) -> NoReturn:
        raise RuntimeError("this layer's weight is packed, so it has no address; use weight.clone()")

    __setitem__ = refuse_change
    data = property(lambda self: self, refuse_change)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """PyTorch's fused transformer layers see that there is one, and call their linear layers instead."""
        if func in (Tensor.tolist, Tensor.numpy):
            args = (args[0].read(), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return _like(args[0], args[0].read)
        for place, argument in enumerate(func._schema.arguments):
            given = args[place] if place < len(args) else kwargs.get(argument.name)
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written and any(isinstance(each, cls) for each in tree_leaves(given)):
                refuse_change()
        may_be_part = func.is_view and isinstance(args[0], cls)
        args, kwargs = tree_map_only(cls, lambda view: view.read(), (args, kwargs))

        def guarded(result: Tensor) -> Tensor:
            is_part = may_be_part and result.untyped_storage() is args[0].untyped_storage()
            return _like(result, lambda: result) if is_part else result

        return tree_map_only(Tensor, guarded, func(*args, **kwargs))


def _like(tensor: Tensor, read: Callable[[], Tensor]) -> DenseView:
    return DenseView(read, tensor.shape, strides=tensor.stride(), dtype=tensor.dtype, device=tensor.device)
