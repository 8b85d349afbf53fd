"""A kernel for vLLM's 4-bit linear layers (GPTQ, AWQ and compressed-tensors), which packs them as they
load."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear as registry
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types

from .._backend import problem_text
from .._epilogues import output_columns
from .._launch import launch, plan
from .._library import define
from .._packed import HALF_TYPES, pack_weight
from .._packed_layouts import INT4_LAYOUTS, Form
from .._packed_product import read_packed
from .._product import Recipe
from . import VARIABLE, preparing
from .gates import fused_gate
from .preparing import bias_of, call_of, plain

_MULTIPLE = 32  # Of a group's columns, and of the rows, so that a gated pair can be fused.
# vLLM's methods and schemes that only call their kernel. Others rotate or round what goes in or comes out.
_BARE = {
    *("AutoGPTQLinearMethod", "AutoAWQMarlinLinearMethod", "INCLinearMethod"),
    *("CompressedTensorsLinearMethod", "CompressedTensorsWNA16", "QuarkLinearMethod", "QuarkW4A16Int4"),
}
FORMAT_NAMES = {  # In a problem.
    layout: "int4" + f"_g{group}" * (group != 128) + "_zeros" * has_zeros
    for (group, has_zeros), layout in INT4_LAYOUTS.items()
}


def _options(x: Tensor, layout: int, rows: int, activation: str | None) -> tuple[Form, Recipe]:
    return Form(layout, (rows, x.shape[-1]), x.dtype), Recipe(activation)


def _compute(x: Tensor, data: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
    if x.numel() == 0:
        return _allocate(x, data, bias, *weight)
    tensors = x, plain(data), None, plain(bias)
    result: Tensor | str = launch(read_packed, _options(x, *weight), tensors, eager=False)
    if isinstance(result, str):  # vLLM's own kernels cannot read the packed weight.
        raise RuntimeError(
            f"tilehound cannot multiply a 4-bit layer ({result}); leave products out of {VARIABLE}"
        )
    return result


def _allocate(x: Tensor, data: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], output_columns(*weight[1:]))


_linear = define(
    "vllm_packed_linear(Tensor x, Tensor data, Tensor? bias, int layout, int rows, str? gate) -> Tensor",
    _compute,
    _allocate,
)


def _by_output(parameter: Any) -> Tensor:
    """Checkpoints differ in which dimension has the layer's outputs."""
    data: Tensor = plain(parameter)
    return data if parameter.output_dim == 0 else data.T


def _codes(words: Tensor) -> Tensor:
    """Each int32 of a row has eight, the first in its lowest bits."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)


class TilehoundKernel(MPLinearKernel):  # type: ignore[misc]
    @classmethod
    def get_min_capability(cls) -> int:
        return 90

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        columns, rows = config.partition_weight_shape
        group = columns if config.group_size == -1 else config.group_size
        if config.weight_type != (scalar_types.uint4 if config.zero_points else scalar_types.uint4b8):
            return False, "its weights are not int4"
        if config.act_type not in HALF_TYPES or config.out_type not in (None, config.act_type):
            return False, "its inputs and outputs are not of one 16-bit type"
        if rows % _MULTIPLE or group % _MULTIPLE or columns % group:
            return False, f"its rows and groups are not multiples of {_MULTIPLE}"
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        weight, scales, zeros = self._get_weight_params(layer)
        packed = pack_weight(
            _codes(_by_output(weight)),
            "int4",
            _by_output(scales).to(self.config.act_type),
            _codes(_by_output(zeros).T).T if self.config.zero_points else None,
        )
        self.layout, layer.tilehound_kernel = packed.layout, self
        replace_parameter(layer, self.w_q_name, packed.data)
        for name in (self.w_s_name, *[self.w_zp_name] * self.config.zero_points):  # It holds them too.
            replace_parameter(layer, name, packed.data.new_empty(0))

    def weight(self, layer: Any) -> tuple[int, int, str | None]:
        return self.layout, self.config.partition_weight_shape[1], fused_gate(layer)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _linear(x, getattr(layer, self.w_q_name), bias, *self.weight(layer))


@contextmanager
def offered() -> Iterator[None]:
    """While a model is built. register_linear_kernel would put it behind kernels that take every layer."""
    kernels = registry._POSSIBLE_KERNELS[PlatformEnum.CUDA]
    kernels.insert(0, TilehoundKernel)
    try:
        yield
    finally:
        kernels.remove(TilehoundKernel)


def kernel_of(layer: Any) -> Any:
    """None unless it was packed here."""
    return getattr(layer, "tilehound_kernel", None)


def is_bare(layer: Any) -> bool:
    """Whether it was packed here, and computes nothing but its product."""
    return kernel_of(layer) is not None and preparing.methods_of(layer) <= _BARE


def _sample(layer: Any, tokens: int) -> tuple[tuple[Form, Recipe], tuple[Any, ...]]:
    kernel = kernel_of(layer)
    data, config = plain(getattr(layer, kernel.w_q_name)), kernel.config
    x = torch.empty(tokens, config.partition_weight_shape[0], dtype=config.act_type, device="meta")
    return _options(x, *kernel.weight(layer)), (x, data, None, bias_of(layer))


def problem(layer: Any, tokens: int) -> str:
    """As `tune` reads it."""
    dense = problem_text(call_of(read_packed, *_sample(layer, tokens)))
    return f"{dense},weights={FORMAT_NAMES[kernel_of(layer).layout]}"


def take(layer: Any, config: Any) -> None:
    """It was taken as it loaded."""


def prepare(layer: Any, tokens: int) -> None:
    options, tensors = _sample(layer, tokens)
    preparing.start(plan, read_packed, options, tensors, tensors[1].get_device())
