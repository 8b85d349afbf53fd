"""vLLM's FlashAttention backend, with tilehound's paged attention for the layers and batches that it takes.

The metadata, the writes to the cache and every other call stay that backend's.
"""

from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.attention import Attention as Layer
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.kv_cache_layout import KVCacheLayout

from .._attention_operator import Attention, options_of, read_attention, tensors_of
from .._decode.stock import require
from .._fp8 import FP8
from .._gpus import fallbacks
from .._hopper import takes_heads
from .._launch import Call, launch, plan
from . import preparing

# Queries times the heads that share their keys. With more, the arithmetic counts, and vLLM's is in FP8.
_MOST_FP8_ROWS = 16

_prepared: set[tuple[object, ...]] = set()


def _read(options: tuple[Any, ...], tensors: Any) -> Call | str:
    """A Reader, for those of an Attention whose queries are [token, head, element], and then the output."""
    q, *others, output = tensors
    call = read_attention(options, (q.transpose(0, 1).unsqueeze(0), *others))
    if not isinstance(call, Call) or not output.is_contiguous() or output.dtype != q.dtype:
        return "shape"
    return preparing.in_place(call._replace(outputs=()), tensors)


def _prepare(call: Attention, most_sequences: int, most_queries: int) -> None:
    """Compiles the kernels for every batch on this cache."""
    q, table = call.q, call.block_table
    assert table is not None
    options = options_of(call._replace(longest_queries=0))
    key = (options, q.shape[1:], q.dtype, call.k.shape[1:], call.k.dtype, table.shape[1], call.sinks is None)
    if key in _prepared:
        return
    _prepared.add(key)
    for sequences in preparing.sizes_up_to(most_sequences):
        starts, lengths, rows = (
            table.new_empty(shape, device="meta")
            for shape in (sequences + 1, sequences, (sequences, table.shape[1]))
        )
        for queries in preparing.sizes_up_to(most_queries):
            x = q.new_empty(queries + sequences - 1, *q.shape[1:], device="meta")
            each = call._replace(
                q=x, query_starts=starts, key_lengths=lengths, block_table=rows, longest_queries=queries
            )
            preparing.start(plan, _read, options_of(each), (*tensors_of(each), x), q.get_device())
    preparing.finish()


class Impl(flash_attn.FlashAttentionImpl):  # type: ignore[misc]
    # Those of the batches that tilehound takes, once `take` has set them.
    most_sequences = 0
    most_queries = 0
    is_fp8 = False
    _table_width = 0

    def _call(self, layer: Any, query: Tensor, cache: Tensor, metadata: Any) -> Attention:
        k, v = (cache.view(FP8) if self.is_fp8 else cache).chunk(2, -1)
        return Attention(
            query,
            k,
            v,
            self.scale,
            causal=True,
            bottom_right=True,
            window=self.sliding_window[0] + 1,
            by_token=True,
            query_starts=metadata.query_start_loc,
            longest_queries=metadata.max_query_len,
            softcap=self.logits_soft_cap,
            sinks=preparing.plain(self.sinks),
            block_table=metadata.block_table,
            key_lengths=metadata.seq_lens,
            k_factor=layer._k_scale.view(1) if self.is_fp8 else None,
            v_factor=layer._v_scale.view(1) if self.is_fp8 else None,
        )

    def _try(self, layer: Any, query: Tensor, cache: Tensor, metadata: Any, output: Tensor) -> Tensor | str:
        sequences, width = metadata.block_table.shape
        call = self._call(layer, query, cache, metadata)
        if width != self._table_width:  # Only vLLM's first warm-up run shows the cache and its table.
            _prepare(call, self.most_sequences, self.most_queries)
            self._table_width = width
        if metadata.causal is not True:
            return "mask"
        if sequences > self.most_sequences or metadata.max_query_len > self.most_queries:
            return "slower"
        result: Tensor | str = launch(_read, options_of(call), (*tensors_of(call), output), eager=False)
        return result

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Any:
        # Some models round their queries for an FP8 cache by themselves.
        is_plain = query.dtype != FP8 and output_scale is output_block_scale is None
        if self.most_sequences and attn_metadata is not None and is_plain:
            result = self._try(layer, query, kv_cache, attn_metadata, output)
            if not isinstance(result, str):
                return result
            fallbacks[result] += 1
            if self.is_fp8:
                query = _custom_ops.scaled_fp8_quant(query.flatten(1), layer._q_scale)[0].view(query.shape)
        return super().forward(
            layer, query, key, value, kv_cache, attn_metadata, output, output_scale, output_block_scale
        )


class Builder(flash_attn.FlashAttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        impls = [getattr(layers.get(name), "impl", None) for name in layer_names]
        if all(isinstance(each, Impl) and each.most_sequences for each in impls):
            # FlashAttention's schedule takes three launches a step. Without one, it makes its own.
            self.aot_schedule = False


class Backend(flash_attn.FlashAttentionBackend):  # type: ignore[misc]
    serves_step = False  # The one-kernel step needs each head's part of a page to be contiguous.

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supported_kv_cache_layouts(cls) -> Any:
        """All of them, the preferred one first. None leaves the order to vLLM."""
        if not cls.serves_step:
            return None
        return tuple(sorted(KVCacheLayout, key=lambda layout: layout is not KVCacheLayout.LBHNC))


def register(config: Any) -> None:
    """A backend that the user has named, or that another plugin has replaced, stays what it is."""
    stock, path = AttentionBackendEnum.FLASH_ATTN, f"{__name__}.{Backend.__name__}"
    if stock.get_path() == path:  # From an earlier engine in this process.
        stock.clear_override()
    if config.attention_config.backend is None and not stock.is_overridden():
        register_backend(stock, path)


def require_plain_mask(layer: Any, model_config: Any) -> None:
    require(
        layer.attn_type == "decoder"
        and layer.impl.alibi_slopes is None
        and not model_config.is_mm_prefix_lm
        and model_config.rswa_window is None,
        "its mask is more than causal with a window",
    )


def take(layer: Any, config: Any) -> None:
    """Raises UnfusedError."""
    require(type(layer) is Layer, f"it is a {type(layer).__name__}")
    impl, model, parallel = layer.impl, config.model_config, config.parallel_config
    require(type(impl) is Impl, f"it runs on {layer.attn_backend.get_name()}")
    require_plain_mask(layer, model)
    require(
        parallel.decode_context_parallel_size == parallel.prefill_context_parallel_size == 1,
        "its keys are spread over several GPUs",
    )
    require(
        layer.head_size == layer.head_size_v and takes_heads(model.dtype, layer.head_size),
        f"no kernel takes heads of {layer.head_size} and {layer.head_size_v} in {model.dtype}",
    )
    most_queries = min(config.scheduler_config.max_num_batched_tokens, model.max_model_len)
    if layer.kv_cache_torch_dtype != model.dtype:
        scales = (layer._q_scale, layer._k_scale, layer._v_scale)
        require(
            layer.kv_cache_dtype in ("fp8", "fp8_e4m3")
            and layer.query_quant is not None
            and all((each.numel(), each.dtype) == (1, torch.float32) for each in scales),
            f"its cache is {layer.kv_cache_dtype}, and not e4m3 with one scale",
        )
        most_queries = _MOST_FP8_ROWS // impl.num_queries_per_kv
        require(most_queries, "its cache is FP8, and too many heads share their keys")
        impl.is_fp8, layer.query_quant = True, None  # Only the calls that are left to vLLM round the queries.
    impl.most_sequences, impl.most_queries = config.scheduler_config.max_num_seqs, most_queries
