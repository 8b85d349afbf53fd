"""Runs the real vLLM package's configs, models, caches and metadata on the CPU, as its GPU worker would.

Only what needs a GPU is stood in for: vLLM's compiled libraries here, and tilehound's kernels in
simulation.py. Importing vLLM changes PyTorch's settings, so test_vllm.py gives this a process of its own.
"""

# ruff: noqa: E402

import gc
import os
import sys
import tempfile
from itertools import accumulate, pairwise
from types import ModuleType
from unittest import mock

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo", "VLLM_LOGGING_LEVEL": "ERROR", "TILEHOUND_VLLM": "1",
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
}  # fmt: skip
for library in ("_C_stable_libtorch", "_moe_C_stable_libtorch", "vllm_flash_attn._vllm_fa3_C"):
    sys.modules[f"vllm.{library}"] = ModuleType(library)

import pytest
import torch
import vllm.platforms
from checks import plain_activation, plain_attention
from conftest import simulate

from tilehound._vllm.platform import Platform

PAGE = 16
gpu = simulate(pytest.MonkeyPatch())
stock_attentions = []


class Host(Platform):
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    capability = (9, 0)

    @classmethod
    def get_device_capability(cls, device_id=0):
        return vllm.platforms.interface.DeviceCapability(*cls.capability)

    @classmethod
    def get_device_name(cls, device_id=0):
        return "a simulated GPU"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 80 << 30

    @classmethod
    def device_count(cls):
        return 1

    @classmethod
    def is_pin_memory_available(cls):
        return False


vllm.platforms.current_platform = Host()
for name in ("empty_cache", "max_memory_allocated", "memory_reserved", "synchronize"):
    setattr(torch.accelerator, name, lambda *_: 0)


def _gate(activation):
    def compute(out, x):
        out.copy_(plain_activation(x.float(), activation))

    return compute


def _write_cache(key, value, key_cache, value_cache, slots, kind, k_scale, v_scale):
    for new, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        rows, at = new[: len(slots)][slots >= 0], slots[slots >= 0]
        rows = (rows / scale).to(torch.float8_e4m3fn).view(torch.uint8) if kind == "fp8" else rows
        cache[at // cache.shape[1], at % cache.shape[1]] = rows


def _round_to_fp8(out, x, scale, group_shape):
    out.copy_(x / scale)


def _round_rows_to_fp8(out, x, scales, _):
    out.copy_(x / scales.copy_(x.abs().amax(-1, keepdim=True) / 448))


def _round_blocks_to_fp8(x, out, scales, size, *_):
    _round_rows_to_fp8(out.unflatten(-1, (-1, size)), x.unflatten(-1, (-1, size)), scales.unsqueeze(-1), None)


def _scaled_product(out, a, b, scale_a, scale_b, bias):
    def scaled(matrix, scales):
        for dim, count in enumerate((scales := torch.atleast_2d(scales)).shape):
            scales = scales.repeat_interleave(matrix.shape[dim] // count, dim)
        return matrix.float() * scales

    by_column = scale_b.T if scale_b.shape == (b.shape[1], 1) else scale_b
    out.copy_(scaled(a, scale_a) @ scaled(b, by_column) + (0 if bias is None else bias))


def _route(weights, ids, _, logits, renormalise, *__):
    best, ids[:] = logits.float().softmax(-1).topk(ids.shape[1])
    weights[:] = best / best.sum(-1, keepdim=True) if renormalise else best


def _flash_attention(*, q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **options):
    stock_attentions.append(q.dtype)
    assert q.dtype == k.dtype
    scales = [1 if (each := options[f"{name}_descale"]) is None else each[0, 0] for name in "qkv"]
    for (first, end), length, pages in zip(pairwise(cu_seqlens_q), seqused_k, block_table, strict=True):
        heads = (q[first:end].double(), *(each.double()[pages].flatten(0, 1)[:length] for each in (k, v)))
        scaled = [each.transpose(0, 1) * scale for each, scale in zip(heads, scales, strict=True)]
        mask = True, 1, options["window_size"][0] + 1
        out[first:end] = plain_attention(*scaled, *mask, softmax_scale, options["softcap"]).transpose(0, 1)


_GATES = {"silu_and_mul": "swiglu", "gelu_and_mul": "geglu", "gelu_tanh_and_mul": "geglu_tanh"}
_KERNELS = {
    **{f"_C::{name}(Tensor! out, Tensor x)": _gate(activation) for name, activation in _GATES.items()},
    "_C::static_scaled_fp8_quant(Tensor! out, Tensor x, Tensor scale, int[]? group_shape)": _round_to_fp8,
    "_C::dynamic_per_token_scaled_fp8_quant(Tensor! out, Tensor x, Tensor! scales, Tensor? most)": (
        _round_rows_to_fp8
    ),
    "_C::cutlass_scaled_mm(Tensor! out, Tensor a, Tensor b, Tensor sa, Tensor sb, Tensor? bias)": (
        _scaled_product
    ),
    "_C_cache_ops::reshape_and_cache_flash(Tensor key, Tensor value, Tensor! key_cache, Tensor! value_cache, "
    "Tensor slots, str kind, Tensor k_scale, Tensor v_scale)": _write_cache,
}
for schema, kernel in _KERNELS.items():
    name, _, arguments = schema.partition("(")
    torch.library.define(name, f"({arguments} -> ()")
    torch.library.impl(name, "CPU", kernel)
torch.ops._C.per_token_group_fp8_quant = _round_blocks_to_fp8.default = _round_blocks_to_fp8
torch.ops._moe_C.topk_softmax = _route
for question in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8"):
    setattr(torch.ops._C, f"cutlass_{question}", lambda capability: True)

from vllm import distributed, forward_context
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import ModelRegistry
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends import utils as layouts
from vllm.v1.core import kv_cache_config_builder, kv_cache_planning
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from tilehound._vllm.worker import Worker

# vLLM's compiler names these as it is imported, for fusions that are off here.
for name in (
    "rotary_embedding",
    "dynamic_scaled_fp8_quant",
    "fused_add_rms_norm",
    "rms_norm_static_fp8_quant",
    "fused_add_rms_norm_static_fp8_quant",
    "rms_norm_dynamic_per_token_quant",
    "fused_qk_norm_rope",
    "silu_and_mul_quant",
    "silu_and_mul_per_block_quant",
):
    setattr(torch.ops._C, name, torch.ops.aten.alias)
flash_attn.flash_attn_varlen_func = _flash_attention
flash_attn.get_scheduler_metadata = lambda **_: None
gc.freeze()  # As vLLM's worker does. Each load collects garbage twice.


def make_config(folder, architecture, **options):
    # Given the class, vLLM starts no process to look at it.
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    compilation = {"mode": 0, "custom_ops": ["none"], "cudagraph_mode": "FULL_DECODE_ONLY"}
    compilation["pass_config"] = {"fuse_norm_quant": False, "fuse_act_quant": False}
    defaults = {
        "max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 256, "block_size": PAGE,
        "dtype": "bfloat16", "compilation_config": compilation | options.pop("compilation_config", {}),
    }  # fmt: skip
    return EngineArgs(str(folder), skip_tokenizer_init=True, **defaults | options).create_engine_config()


def loaded(config, change=lambda model: None, draft_config=None):
    """tilehound's worker, after it has loaded the model and `change` has had it. Its runner has no
    buffers."""
    worker, runner = Worker.__new__(Worker), GPUModelRunner.__new__(GPUModelRunner)
    worker.vllm_config, worker.rank, worker.model_runner = config, 0, runner

    def load_model(_):
        runner.model, draft = (each and get_model(vllm_config=each) for each in (config, draft_config))
        runner.get_draft_model = lambda: draft
        change(runner.model)

    with set_current_vllm_config(config), mock.patch.object(gpu_worker.Worker, "load_model", load_model):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        distributed.destroy_model_parallel()  # Only a model with experts gets a group for them.
        distributed.initialize_model_parallel()
        worker.load_model()
    return worker


class Engine:
    """Sequence n owns the pages n + 1, n + 5, n + 9 and so on, of the first page table."""

    def __init__(self, config, **options):
        self.config, self.worker, device = config, loaded(config, **options), torch.device("cpu")
        self.model = self.worker.get_model()
        with set_current_vllm_config(config):
            layers = config.compilation_config.static_forward_context
            of_layers = attn_utils.get_kv_cache_layer_configs(config)
            known = layouts.get_supported_kv_cache_layouts({layers[name].attn_backend for name in of_layers})
            layouts.resolve_kv_cache_layout(config, [[each.name for each in known]], of_layers.values())
            builder = kv_cache_config_builder.get_kv_cache_config_builder(config)
            groups = kv_cache_planning.get_kv_cache_groups_from_builder(builder, config, of_layers)
            self.caches = builder.get_kv_cache_config_from_groups(config, groups, num_blocks=65 * len(groups))
            self.groups, _, page_sizes = attn_utils.init_attn_backend(self.caches, config, device)
            attn_utils.init_kv_cache(layers, self.caches, device, page_sizes, config)
        with mock.patch.object(gpu_worker.Worker, "compile_or_warm_up_model"):
            self.worker.compile_or_warm_up_model()
        self.lengths = [0] * 4

    @torch.inference_mode()
    def logits(self, new_tokens, padding=0, mode="NONE"):
        """Of each sequence's last token, after one step on its new ones. A padding row has none."""
        counts = [len(each) for each in new_tokens]
        spans = [range(length, length + count) for length, count in zip(self.lengths, counts, strict=False)]
        self.lengths[: len(spans)] = [each.stop for each in spans]
        positions = torch.tensor([at for span in spans for at in span] + [7] * padding)
        owners = torch.arange(len(spans)).repeat_interleave(torch.tensor(counts))
        first_table = (
            torch.arange(1, 65, dtype=torch.int32)
            .view(16, 4)
            .T[torch.arange(len(spans) + padding) % 4]
            .contiguous()
        )
        tables = [first_table + 65 * group for group in range(len(self.groups))]
        real = positions[: len(owners)]
        slots = torch.stack([table[owners, real // PAGE].long() * PAGE + real % PAGE for table in tables])
        slots = torch.nn.functional.pad(slots, (0, padding), value=-1)
        starts = torch.tensor([0, *accumulate(counts + [0] * padding)], dtype=torch.int32)
        lengths = torch.tensor([each.stop for each in spans] + [0] * padding, dtype=torch.int32)
        metadata = attn_utils.build_attn_metadata(
            self.groups, len(lengths), len(positions), starts, starts, max(counts), lengths, 256, tables,
            slots, self.caches,
        )  # fmt: skip
        ids = torch.tensor([token for each in new_tokens for token in each] + list(range(padding)))
        with forward_context.set_forward_context(
            metadata,
            self.config,
            len(ids),
            cudagraph_runtime_mode=CUDAGraphMode[mode],
            slot_mapping=attn_utils.build_slot_mappings_by_layer(slots, self.caches),
        ):
            hidden = self.model(
                input_ids=ids, positions=positions, inputs_embeds=None, intermediate_tensors=None
            )
        return self.model.compute_logits(hidden[starts[1 : len(spans) + 1] - 1]).float()
