"""vLLM's GPU worker, which hands its model to the plugin while it starts."""

from typing import Any

from vllm.config import set_current_vllm_config
from vllm.v1.worker import gpu_worker

from . import log, preparing
from .takeover import Takeover, loading


class Worker(gpu_worker.Worker):  # type: ignore[misc]
    def load_model(self, **options: Any) -> None:
        with loading(self.vllm_config):
            super().load_model(**options)
        with set_current_vllm_config(self.vllm_config):
            self.tilehound = Takeover(self.get_model(), self.get_draft_model(), self.vllm_config)
        if self.rank == 0:
            self.tilehound.record()

    def determine_available_memory(self) -> Any:
        cache = self.vllm_config.cache_config
        if not cache.enable_extensible_kv_cache and not cache.kv_cache_memory_bytes:
            preparing.finish()  # vLLM then captures graphs, to measure them.
        return super().determine_available_memory()

    def compile_or_warm_up_model(self) -> Any:
        self.tilehound.before_capture(self.model_runner)
        times = super().compile_or_warm_up_model()
        if self.rank == 0:
            log.info("%s", self.tilehound.report())
        return times

    def shutdown(self) -> None:
        self.__dict__.pop("tilehound", None)  # It would keep the weights on the GPU.
        super().shutdown()
