"""tilehound as a quantizer of transformers, which stands in for those that need another package's kernels."""

import copy
import functools
import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, modeling_utils
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from .placing import Placing
from .scheme import UnpackableError, method_of, read_scheme
from .taking import pack_dense_layers

NAME = "tilehound"
_MODELOPT_FILE = "hf_quant_config.json"
_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "proxies",
    "local_files_only",
    "token",
    "revision",
    "subfolder",
)


class StatedConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """It is saved as the checkpoint stated it."""

    def __init__(self, quant_method: Any, stated: dict[str, Any]) -> None:
        self.quant_method, self.stated = quant_method, stated

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.stated)


class Quantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True
    is_trainable = True  # With adapters: a packed product has a gradient for its input.
    is_compileable = True

    _loading: Any = None  # The model and its files, and then its Placing.

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = {str(each) for each in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "packed weights cannot be offloaded; give a device_map of GPUs, or the CPU alone"
            )

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        if not given.get("checkpoint_files"):
            raise ValueError("a quantised model is loaded from its files, not from a state_dict")
        if getattr(model.config, "distributed_config", None) is not None:
            raise NotImplementedError("packed weights cannot be sharded; use a device_map")
        self._loading = model, given["checkpoint_files"]

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """Only now is it known how the checkpoint's names become the model's."""
        if not isinstance(self._loading, tuple):  # An adapter is being loaded.
            return weight_conversions
        model, files = self._loading
        headers = {
            key: tensor
            for file in files
            for key, tensor in modeling_utils.load_state_dict(file, map_location="meta").items()
        }
        self._loading = Placing(model, self._scheme(), headers, weight_conversions)
        return self._loading.conversions  # type: ignore[no-any-return]

    def _scheme(self) -> Any:
        return read_scheme(self.quantization_config.to_dict())

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self._loading.pack(model.config.dtype)
        self._loading = None
        if (scheme := self._scheme()).is_sparse:
            pack_dense_layers(model, scheme, "2:4")


def _choose_for_quantised_checkpoints() -> None:
    """transformers lets no quantizer be registered for a method that it knows, so this renames the method."""
    stock = modeling_utils.get_hf_quantizer

    @functools.wraps(stock)
    def choose(config: Any, quantization_config: Any, *arguments: Any, **options: Any) -> Any:
        text = config.get_text_config(decoder=True)
        stated = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None)
        stated = stated.to_dict() if isinstance(stated, StatedConfig) else stated
        if isinstance(stated, dict) and quantization_config is None:
            try:
                read_scheme(stated)
                if text.model_type == "llama4_text":
                    raise UnpackableError("Llama 4's experts are a kind of their own")
                config.quantization_config = {"quant_method": NAME, "stated": stated}
            except UnpackableError as error:
                if method_of(stated) == "modelopt":  # transformers would load it without its scales.
                    raise NotImplementedError(
                        f"tilehound cannot load this ModelOpt checkpoint: {error}"
                    ) from None
        return stock(config, quantization_config, *arguments, **options)

    modeling_utils.get_hf_quantizer = choose


def _modelopt_settings(model: Any, options: dict[str, Any]) -> dict[str, Any] | None:
    if Path(model).is_file():
        return None
    file = cached_file(
        model,
        _MODELOPT_FILE,
        _raise_exceptions_for_gated_repo=False,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **options,
    )
    try:
        whole = json.loads(Path(file).read_bytes()) if file else {}
        settings = whole.get("quantization", whole)
        return {**settings, "quant_method": "modelopt"} if settings.get("quant_algo") else None
    except (ValueError, AttributeError) as error:
        raise ValueError(f"{file} is not ModelOpt's JSON: {error}") from error


def _read_modelopt_files() -> None:
    """Its older checkpoints say that they are quantised only in a file of their own."""
    stock: Any = vars(PreTrainedConfig)["get_config_dict"].__func__

    @functools.wraps(stock)
    def read(cls: type, pretrained_model_name_or_path: Any, **options: Any) -> Any:
        hub = {name: options[name] for name in _HUB_OPTIONS if options.get(name) is not None}
        config, others = stock(cls, pretrained_model_name_or_path, **options)
        may_have_one = config and "quantization_config" not in config and not options.get("gguf_file")
        if may_have_one and (settings := _modelopt_settings(pretrained_model_name_or_path, hub)):
            config["quantization_config"] = settings
        return config, others

    PreTrainedConfig.get_config_dict = classmethod(read)  # type: ignore[arg-type]


@functools.cache
def register() -> None:
    register_quantization_config(NAME)(StatedConfig)
    register_quantizer(NAME)(Quantizer)
    _choose_for_quantised_checkpoints()
    _read_modelopt_files()
