"""vLLM's FP8 linear layers. It keeps their weights as they are, and outside the step still rounds their
inputs."""

from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.kernels.linear.fp8.cutlass import CutlassFp8BlockLinearKernel, CutlassFp8LinearKernel
from vllm.model_executor.kernels.linear.fp8.deep_gemm import DeepGemmFp8BlockLinearKernel

from .. import _native
from .._decode.matrices import Matrix, fp8_matrix
from .._decode.stock import require
from .._library import define
from .._product import BLOCK, Recipe, read_product
from . import preparing
from .preparing import TYPE_NAMES, bias_of, call_of, plain, weight_of
from .products import plan_product, try_product

SCALINGS = {_native.SCALING_TENSOR: "tensor", _native.SCALING_ROW: "row", _native.SCALING_BLOCK: "block"}
_LIKE_DEEP_GEMM = "FlashInferFp8DeepGemmDynamicBlockLinearKernel"  # In how it keeps its weights.
# vLLM's methods and schemes that only call their kernel.
_BARE = {
    "Fp8LinearMethod",
    "FBGEMMFp8LinearMethod",
    "CompressedTensorsLinearMethod",
    "CompressedTensorsW8A8Fp8",
    *(f"Fp8{each}OnlineLinearMethod" for each in ("PerTensor", "PerBlock", "Ptpc")),
}


def _compute(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    deep_gemm_e8m0: bool | None,
) -> Tensor:
    """As scaled_matmul. What tilehound leaves goes to CUTLASS, or with `deep_gemm_e8m0` to DeepGEMM."""
    b, scale_a, scale_b, bias = map(plain, (b, scale_a, scale_b, bias))
    by_column = scale_b.T if scale_b.shape == (b.shape[1], 1) else scale_b
    result = try_product(Recipe(None, True, out_dtype), (a, b.T, None, bias, scale_a, by_column))
    if result is None and deep_gemm_e8m0 is None:
        result = _custom_ops.cutlass_scaled_mm(a, b, scale_a, scale_b, out_dtype, bias)
    if result is None:
        result = a.new_empty(len(a), b.shape[1], dtype=out_dtype)
        torch.ops.vllm.fp8_gemm_nt_op(a, scale_a, b.T, scale_b.T, result, deep_gemm_e8m0)
    return result


_product = define(
    "vllm_fp8_product(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, "
    "ScalarType out_dtype, bool? deep_gemm_e8m0) -> Tensor",
    _compute,
    lambda a, b, scale_a, scale_b, bias, out_dtype, _: a.new_empty(a.shape[0], b.shape[1], dtype=out_dtype),
)


class _Rows(CutlassFp8LinearKernel):  # type: ignore[misc]
    def apply_scaled_mm(self, *, out_dtype: torch.dtype, output_shape: list[int], **operands: Any) -> Tensor:
        tensors = [operands[name] for name in ("A", "B", "As", "Bs", "bias")]
        return _product(*tensors, out_dtype, None).view(output_shape)


def _apply_blocks(kernel: Any, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
    return _product(
        A, B.T, As, Bs.T, None, kernel.config.out_dtype, getattr(kernel, "use_deep_gemm_e8m0", None)
    )


class _CutlassBlocks(CutlassFp8BlockLinearKernel):  # type: ignore[misc]
    apply_block_scaled_mm = _apply_blocks


class _DeepGemmBlocks(DeepGemmFp8BlockLinearKernel):  # type: ignore[misc]
    apply_block_scaled_mm = _apply_blocks


_KERNELS = {
    CutlassFp8LinearKernel: _Rows,
    CutlassFp8BlockLinearKernel: _CutlassBlocks,
    DeepGemmFp8BlockLinearKernel: _DeepGemmBlocks,
}


def kernel_of(layer: Any) -> Any:
    """None unless it is an FP8 layer. compressed-tensors keeps the kernel in a scheme."""
    return getattr(getattr(layer, "scheme", layer.quant_method), "fp8_linear", None)


def matrix_of(layer: Any, dtype: torch.dtype) -> Matrix:
    """As the step reads it. Raises UnfusedError."""
    kernel, weight = kernel_of(layer), weight_of(layer)
    name = type(kernel).__name__
    is_plain = type(kernel) in (*_KERNELS, *_KERNELS.values()) or name == _LIKE_DEEP_GEMM
    require(is_plain, f"its FP8 layers run on {name}")
    require(preparing.methods_of(layer) <= _BARE, "its layers may rotate what they multiply")
    if not isinstance(kernel, CutlassFp8LinearKernel):
        return fp8_matrix(weight, plain(kernel._get_layer_params(layer).block_scale), dtype)
    require(weight.T.shape == tuple(kernel.config.weight_shape), "vLLM has padded its weights")
    return fp8_matrix(weight.T, plain(layer.weight_scale), dtype)


def _sample(layer: Any, tokens: int) -> tuple[Recipe, tuple[Any, ...]]:
    kernel, weight, bias = kernel_of(layer), weight_of(layer), None
    if isinstance(kernel, CutlassFp8LinearKernel):
        weight, bias, scale_b = weight.T, bias_of(layer), plain(layer.weight_scale).reshape(1, -1)
        is_by_row = kernel.config.activation_quant_key.scale.group_shape.is_per_token()
        scale_a = scale_b.new_empty(tokens if is_by_row else 1, 1, device="meta")
    else:
        scale_b = plain(kernel._get_layer_params(layer).block_scale).T
        scale_a = scale_b.new_empty(len(scale_b), tokens, device="meta").T
    a = weight.new_empty(tokens, weight.shape[1], device="meta")
    recipe = Recipe(None, True, kernel.config.out_dtype or layer.params_dtype)
    return recipe, (a, weight, None, bias, scale_a, scale_b)


def problem(layer: Any, tokens: int) -> str:
    """As `tune` reads it. Raises UnfusedError."""
    call: Any = call_of(read_product, *_sample(layer, tokens))
    return (
        "gemm:m={m},n={n},k={k},dtype=e4m3,".format(**call.fields)
        + f"out={TYPE_NAMES[call.fields['d_type']]},scales={SCALINGS[call.fields['scaling']]},"
        + f"epilogue={'bias' if 'bias' in call.places else 'none'}"
    )


def take(layer: Any, config: Any) -> None:
    """Raises UnfusedError."""
    kernel = kernel_of(layer)
    require(type(kernel) in _KERNELS, f"it runs on {type(kernel).__name__}")
    shape = weight_of(layer).shape
    if type(kernel) is CutlassFp8LinearKernel:
        require(shape[::-1] == tuple(kernel.config.weight_shape), "vLLM has padded its weight")
    else:
        scales = kernel._get_layer_params(layer).block_scale
        require(
            (scales.shape, scales.dtype) == (tuple(-(-size // BLOCK) for size in shape), torch.float32),
            "its scales are not f32 for each 128 x 128",
        )
    problem(layer, config.scheduler_config.max_num_batched_tokens)
    kernel.__class__ = _KERNELS[type(kernel)]


def prepare(layer: Any, tokens: int) -> None:
    preparing.start(plan_product, *_sample(layer, tokens))
