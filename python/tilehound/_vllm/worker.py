"""vLLM's GPU worker, which hands its model to the plugin while it starts."""

from typing import Any

from vllm.config import set_current_vllm_config
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker import gpu_worker

from . import attention, log, preparing
from .takeover import Takeover

_BACKEND = f"{attention.__name__}.{attention.Backend.__name__}"


def register_attention(config: Any) -> None:
    """A backend that the user has named, or that another plugin has replaced, stays what it is."""
    stock = AttentionBackendEnum.FLASH_ATTN
    if stock.get_path() == _BACKEND:  # From an earlier engine in this process.
        stock.clear_override()
    if config.attention_config.backend is None and not stock.is_overridden():
        register_backend(stock, _BACKEND)


class Worker(gpu_worker.Worker):  # type: ignore[misc]
    def load_model(self, **options: Any) -> None:
        register_attention(self.vllm_config)
        super().load_model(**options)
        with set_current_vllm_config(self.vllm_config):
            self.tilehound = Takeover(self.get_model(), self.vllm_config)
        if self.rank == 0:
            self.tilehound.record()

    def determine_available_memory(self) -> Any:
        cache = self.vllm_config.cache_config
        if not cache.enable_extensible_kv_cache and not cache.kv_cache_memory_bytes:
            preparing.finish()  # vLLM then captures graphs, to measure them.
        return super().determine_available_memory()

    def compile_or_warm_up_model(self) -> Any:
        self.tilehound.before_capture()
        times = super().compile_or_warm_up_model()
        if self.rank == 0:
            log.info("%s", self.tilehound.report())
        return times
