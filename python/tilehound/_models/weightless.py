"""Runs a model whose weights are on the meta device, with the control flow of a real run.

Whatever is computed from a weight is a meta tensor, and costs nothing. Token ids, positions, masks and grids
stay real, because a model branches on them. Where it asks a meta tensor for its values, it gets zeros.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

_FILLS = {aten.new_zeros, aten.new_ones, aten.new_full, aten.zeros_like, aten.ones_like, aten.full_like}


class Observer(Protocol):
    def replace(self, func: Any, args: Sequence[Any]) -> Any:
        """Sees each operator before it is decomposed. Returns its result, or None to let it run."""

    def note(self, inputs: list[torch.Tensor], result: Any) -> None:
        """Sees what each basic operator made of meta tensors."""


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _as_meta(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("meta")


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _with_plausible_values(func: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """Makes real those results of a meta kernel for which zeros would mislead the model."""
    if func is aten.topk.default:  # Distinct choices, so that a token reaches as many experts as it should.
        axis = (args[2] if len(args) > 2 else -1) % result[1].dim()
        choices = torch.arange(args[1]).view(-1, *[1] * (result[1].dim() - 1 - axis))
        return result[0], choices.expand(result[1].shape).clone()
    if func is aten.max.dim:
        return result[0], _as_real(result[1])
    if func is aten.argmax.default:
        return _as_real(result)
    if func in (aten.all.default, aten._is_all_true.default):  # A model's checks of its values pass.
        return torch.tensor(True)
    if func.overloadpacket in _FILLS and not result.is_floating_point():
        return func(_as_real(args[0]), *args[1:], **kwargs)
    return result


class _ClaimsCpu(TorchFunctionMode):
    """Keeps real what a model makes on, or moves to, the device of its weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.device:
            return torch.device("cpu")
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            args = (_as_real(args[0]), *args[1:])
        return func(*args, **kwargs or {})


class _Weightless(TorchDispatchMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observer = observer
        self._results: dict[Any, Any] = {}  # Most meta kernels are slow Python, and a model repeats itself.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (result := self._observer.replace(func, args)) is not None:
            return result
        if func._can_decompose() and func is not aten.cdist.default:  # That one compares devices first.
            with self:
                return func.decompose(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        if func.is_view or torch.Tag.inplace_view in func.tags or not any(one.is_meta for one in inputs):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        try:
            result = self._on_meta(func, args, kwargs)
            self._observer.note(inputs, result)
            return _with_plausible_values(func, args, kwargs, result)
        except RuntimeError:
            if not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags):
                raise
        if func is aten.index.Tensor:
            return func(_as_meta(args[0]), tree_map_only(torch.Tensor, _as_real, args[1]))
        args, kwargs = tree_map_only(torch.Tensor, _as_real, (args, kwargs))
        return func(*args, **kwargs)

    def _on_meta(self, func: Any, args: Any, kwargs: Any) -> Any:
        key = func, _signature(args), _signature(list(kwargs.items()))
        if key not in self._results:
            args, kwargs = tree_map_only(torch.Tensor, _as_meta, (args, kwargs))
            self._results[key] = func(*args, **{**kwargs, "device": "meta"} if "device" in kwargs else kwargs)
        return tree_map_only(
            torch.Tensor, lambda like: like.new_empty_strided(like.shape, like.stride()), self._results[key]
        )


@contextmanager
def weightless(observer: Observer) -> Iterator[None]:
    # Inference mode is what lets an observer see `linear` and attention whole.
    with torch.inference_mode(), _ClaimsCpu(), _Weightless(observer):
        yield
