"""vLLM's CUDA platform, with tilehound's worker and a compile cache of its own."""

import hashlib
import os
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.platforms.cuda import CudaPlatform

from .. import _gpus
from . import VARIABLE, decline

PARTS = ("step", "attention", "products", "experts")
KEY = "tilehound"  # In vLLM's additional_config, which reaches every worker and is part of each cache key.
WORKER = f"{__package__}.worker.Worker"
_STOCK_WORKER = "vllm.v1.worker.gpu_worker.Worker"
_MOST_EXPERTS = 512  # It only steers vLLM's choice of a kernel. Each layer is checked once it has loaded.


def _chosen_parts() -> list[str]:
    text = os.environ.get(VARIABLE, "1")
    names = PARTS if text == "1" else [name.strip() for name in text.split(",")]
    if not set(names) <= set(PARTS):
        raise ValueError(f"{VARIABLE} is {text!r}; expected 0, 1, or some of {','.join(PARTS)}")
    return [name for name in PARTS if name in names]


def _source_hash() -> str:
    """These files decide what is in a graph. Tuning does not, as operators choose their kernels later."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:16]


def _why_not(platform: Any, config: Any) -> str | None:
    if not platform.is_device_capability(90):
        return f"it needs a Hopper GPU, and this is {platform.get_device_name()}"
    if config.parallel_config.worker_cls not in (_STOCK_WORKER, WORKER):
        return f"the worker class is {config.parallel_config.worker_cls}"
    if not isinstance(config.additional_config, dict):
        return "additional_config is not a dictionary, so the compile caches could not be kept apart"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    if any(_gpus.constraints()):
        return "its attention keeps neither TILEHOUND_SMS nor TILEHOUND_BATCH_INVARIANT"
    return None


def _why_left(config: Any, part: str) -> str | None:
    kernels, parallel, offload = config.kernel_config, config.parallel_config, config.offload_config
    if part not in _chosen_parts():
        return f"{VARIABLE} does not name it"
    if part == "attention":
        return None
    if config.lora_config is not None:
        return "LoRA is on"
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "weights are offloaded"
    if part == "products" and (kernels.linear_backend != "auto" or kernels.linear_backend_per_quant):
        return "--linear-backend is given"
    gathers_tokens = parallel.data_parallel_size * parallel.prefill_context_parallel_size > 1
    if part == "experts" and (parallel.enable_expert_parallel or gathers_tokens):
        return "they serve several GPUs' tokens"
    return None


def why_left(config: Any, part: str) -> str | None:
    """Why this part stays vLLM's, whatever the model's layers are."""
    reason: str | None = config.additional_config[KEY]["left"][part]
    return reason


def _has_plain_experts(config: Any) -> bool:
    """Whether the plugin expects to take a model's experts, and the user has chosen no kernel for them."""
    model = config.model_config
    return (
        model.is_moe
        and model.quantization is None
        and model.dtype != torch.float32
        and model.get_num_experts() <= _MOST_EXPERTS
        and getattr(model.hf_text_config, "hidden_act", None) == "silu"
        and not getattr(model.hf_text_config, "swiglu_limit", None)
        and config.kernel_config.moe_backend == "auto"
        and why_left(config, "experts") is None
    )


class Platform(CudaPlatform):  # type: ignore[misc]
    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """vLLM calls it again for each copy that it makes of a config."""
        super().check_and_update_config(vllm_config)
        if vllm_config.model_config is None:
            return
        if reason := _why_not(cls, vllm_config):
            decline(reason)
            return
        vllm_config.parallel_config.worker_cls = WORKER
        if KEY in vllm_config.additional_config:
            return
        source, compilation = _source_hash(), vllm_config.compilation_config
        left = {part: _why_left(vllm_config, part) for part in PARTS}
        vllm_config.additional_config = vllm_config.additional_config | {
            KEY: {"left": left, "source": source}
        }
        if _has_plain_experts(vllm_config):
            vllm_config.kernel_config.moe_backend = "triton"  # Only it leaves the weights in their order.
        if compilation.cache_dir:  # vLLM uses a folder that the user names without looking at any key.
            parts = [part for part in PARTS if left[part] is None]
            compilation.cache_dir = str(Path(compilation.cache_dir, "-".join([KEY, *parts, source])))
