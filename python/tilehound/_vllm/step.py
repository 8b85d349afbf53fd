"""All layers in one kernel, in those of vLLM's full CUDA graphs in which every request has one new token."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

from .. import _launch
from .._classes import give_forward
from .._decode.stock import UnfusedError, require
from .._launch import Call, Output
from . import preparing
from .attention import require_plain_mask
from .fp8 import SCALINGS
from .int4 import FORMAT_NAMES
from .models import read_layers

_PLACES = {
    name: place for place, name in enumerate(("x", "cursors", "frequencies", "k_cache", "page_table", "y"))
}
_PAGE = 64  # For the plans that are made before there is a cache.


def _call(options: tuple[str, int], tensors: Any) -> Call:
    """The cache is the first layer's, and the options are the model's fields and the layers' stride."""
    x, _, _, cache, table = tensors
    pages, _, page_size, _ = cache.shape
    fields = json.loads(options[0]) | {
        "tokens": len(x), "pages": pages, "page_size": page_size, "capacity": table.shape[1] * page_size,
        "layer_stride": options[1], "sequence_stride": cache.stride(0), "head_stride": cache.stride(1),
        "page_table_stride": table.stride(0),
    }  # fmt: skip
    return Call("decode", fields, _PLACES, (Output(tuple(x.shape), (x.shape[1], 1), x.dtype),))


def _read(options: tuple[str, int], tensors: Any) -> Call | str:
    return preparing.in_place(_call(options, tensors), tensors)


def _require_config(config: Any) -> None:
    compilation, parallel, speculation = (
        config.compilation_config,
        config.parallel_config,
        config.speculative_config,
    )
    require(compilation.cudagraph_mode.has_full_cudagraphs(), "full CUDA graphs are off")
    require(compilation.mode != CompilationMode.STOCK_TORCH_COMPILE, "the whole model is compiled")
    require(parallel.world_size == 1 and not parallel.use_ubatching, "the model is on several GPUs")
    require(config.kv_transfer_config is None, "a KV connector may act between layers")
    require(not config.aux_output_config.enabled, "each token's experts are to be returned")
    require(
        speculation is None or not speculation.uses_aux_hidden_states,
        "speculation needs the layers' hidden states",
    )


def _forward(base: Any) -> Callable[..., Any]:
    def forward(self: Any, *arguments: Any, **inputs: Any) -> Any:
        result = None if arguments else self._tilehound_step.run(self, **inputs)
        return base.forward(self, *arguments, **inputs) if result is None else result

    return forward


def _without_prefills(gather: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a prompt's last token out of the kernel's graphs, where vLLM would treat it as decoding.

    Its cached prefix may end with a key that another request makes in the same batch. vLLM writes a layer's
    new keys before it reads any, but the kernel reads ahead.
    """

    def gather_batch_req_state(*arguments: Any, **options: Any) -> Any:
        batch, tokens_each = gather(*arguments, **options)
        if tokens_each == 1 and batch is not None and batch.has_prefill:
            return batch._replace(decode_graph_eligible=False), None
        return batch, tokens_each

    return gather_batch_req_state


class Step:
    def __init__(self, model: Any, config: Any) -> None:
        """Starts to compile. Raises UnfusedError."""
        _require_config(config)
        self._layers = layers = read_layers(model)
        require(
            all(isinstance(each.impl, FlashAttentionImpl) for each in layers.attentions),
            f"attention runs on {layers.attentions[0].attn_backend.get_name()}",
        )
        for each in layers.attentions:
            require_plain_mask(each, config.model_config)
        self._fields, self._stride = json.dumps(layers.fields), 0
        self.captured: set[int] = set()  # The batch sizes whose graphs have the kernel.
        self._sizes: list[int] = []
        most = config.scheduler_config.max_num_seqs
        sizes = config.compilation_config.decode_cudagraph_capture_request_sizes or []
        refusals = [self._prepare(size) for size in sorted({1, *(min(size, most) for size in sizes)})]
        require(self._sizes, str(refusals[0]))
        self._cursors = layers.frequencies.new_zeros((max(self._sizes), 3), dtype=torch.int32)

    def _prepare(self, tokens: int) -> str | None:
        """Or why no kernel takes so many."""
        fields, weight = self._layers.fields, self._layers.final_norm.weight.data
        shapes = (tokens, fields["hidden"]), (1, fields["kv_heads"], _PAGE, 2 * fields["head_size"])
        x, cache = (weight.new_empty(shape, device="meta") for shape in shapes)
        table = torch.empty(tokens, 1, dtype=torch.int32, device="meta")
        options, tensors = (self._fields, cache.numel()), (x, None, None, cache, table)
        try:
            _launch.check(_call(options, tensors), tensors)
        except RuntimeError as refusal:
            return str(refusal)
        preparing.start(_launch.plan, _read, options, tensors, weight.get_device())
        self._sizes.append(tokens)
        return None

    def problems(self) -> list[str]:
        """As `tune` reads them."""
        fields = self._layers.fields
        text = "hidden={hidden},intermediate={intermediate},heads={heads},kv_heads={kv_heads},d={head_size}"
        flags = ",activation=gelu_tanh" * fields["activation"]
        flags += ",output_norms" * ("mlp_output_norm" in fields["layers"][0])
        flags += f",weights={FORMAT_NAMES[fields['weight_format']]}" if fields["weight_format"] else ""
        flags += f",scales={SCALINGS[fields['scaling']]}" if fields["scaling"] else ""
        flags += ",experts={experts},top={top}".format(**fields) if "experts" in fields else ""
        dtype = preparing.TYPE_NAMES[fields["type"]]
        return [
            f"decode:tokens={size},{text.format(**fields)},dtype={dtype},paged{flags}" for size in self._sizes
        ]

    def attach(self, model: Any, runner: Any) -> None:
        """Once the layers have their caches. Raises UnfusedError."""
        first, *others = [each.kv_cache for each in self._layers.attentions]
        if not first[:1, :1].is_contiguous():
            raise UnfusedError("the cache's layout is not LBHNC")
        distance = others[0].data_ptr() - first.data_ptr() if others else first.nbytes
        require(
            distance > 0
            and all(
                (each.shape, each.stride(), each.data_ptr())
                == (first.shape, first.stride(), first.data_ptr() + number * distance)
                for number, each in enumerate(others, 1)
            ),
            "its layers have several page tables; try --disable-hybrid-kv-cache-manager",
        )
        require(read_layers(model).fields == self._layers.fields, "its weights have moved")
        self._stride = distance // first.itemsize
        model._tilehound_step = self
        give_forward(model, _forward)
        runner.gather_batch_req_state = _without_prefills(runner.gather_batch_req_state)

    def _metadata(self, tokens: int) -> Any:
        """None unless a full graph is being captured for a batch that the kernel takes."""
        if tokens not in self._sizes or not is_forward_context_available():
            return None
        context = get_forward_context()
        if context.cudagraph_runtime_mode != CUDAGraphMode.FULL or not isinstance(
            context.attn_metadata, dict
        ):
            return None
        first, *others = [context.attn_metadata[each.layer_name] for each in self._layers.attentions]
        is_step = first.max_query_len == 1 and len(first.block_table) == tokens and first.causal is True
        has_one_table = all(each.block_table.data_ptr() == first.block_table.data_ptr() for each in others)
        return first if is_step and has_one_table else None

    def run(
        self,
        model: Any,
        input_ids: Tensor | None,
        positions: Tensor,
        inputs_embeds: Tensor | None = None,
        **others: object,
    ) -> Tensor | None:
        """The hidden states after the final norm, or None for a call that is vLLM's."""
        tokens, layers = positions.shape[-1], self._layers
        if positions.dim() != 1 or any(each is not None for each in others.values()):
            return None
        if (metadata := self._metadata(tokens)) is None:
            return None
        x = model.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        # A token's slot is its position. vLLM maps a padding row to -1, whose sign makes both -1.
        cursors, signs = self._cursors[:tokens], metadata.slot_mapping[:tokens] >> 63
        torch.bitwise_or(signs.unsqueeze(1), positions.unsqueeze(1).expand(-1, 2), out=cursors[:, 1:])
        if "experts" in layers.fields and tokens > 1:
            # Each padding row would have experts of its own read. These all choose the same.
            x = torch.where(cursors[:, 1:2] < 0, x[:1], x)
        tensors = (
            x.contiguous(),
            cursors,
            layers.frequencies,
            layers.attentions[0].kv_cache,
            metadata.block_table,
        )
        y = _launch.launch(_read, (self._fields, self._stride), tensors, eager=False)
        if isinstance(y, str):
            return None
        self.captured.add(tokens)
        norm = layers.final_norm
        # Outside a compiled graph, vLLM's norm takes several launches.
        result: Tensor = (
            norm(y)
            if layers.fields["norm_offset"]
            else functional.rms_norm(y, y.shape[1:], norm.weight.data, norm.variance_epsilon)
        )
        return result
