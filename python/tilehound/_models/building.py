"""Builds a transformers or diffusers model from its config alone, with its weights on the meta device."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from . import Refusal

# For a config that names no architecture: the first of these that has its type.
_AUTO_CLASSES = ("ForSpeechSeq2Seq", "ForSeq2SeqLM", "ForImageTextToText", "ForMaskedLM", "ForCausalLM", "")
_LARGEST_REAL_TENSOR = 1 << 22


class _LargeOnMeta(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn) and args:
            shape = args[0] if isinstance(args[0], Sequence) else args
            if math.prod(shape) > _LARGEST_REAL_TENSOR:
                kwargs = {**kwargs, "device": "meta"}
        return func(*args, **kwargs)


@contextmanager
def _without_weights() -> Iterator[None]:
    """Unlike `torch.device("meta")`, this leaves small buffers real. Some hold a padding or a stride."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with _LargeOnMeta(), nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def build_transformers(config: Any, trust_remote_code: bool = False) -> Any:
    import transformers
    from transformers.initialization import no_init_weights

    vars(config).pop("quantization_config", None)  # The program reads that from the file.
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    named = (config.architectures or [""])[0]
    remote = [
        auto for auto, target in getattr(config, "auto_map", {}).items() if target.endswith("." + named)
    ]
    with _without_weights(), no_init_weights():
        if remote and trust_remote_code:
            model = getattr(transformers, remote[0]).from_config(config, trust_remote_code=True, **options)
        elif hasattr(transformers, named):
            model = getattr(transformers, named)._from_config(config, **options)
        elif named:
            raise Refusal(f"transformers {transformers.__version__} has no {named}")
        else:
            autos = [getattr(transformers, "AutoModel" + task) for task in _AUTO_CLASSES]
            auto = next((auto for auto in autos if type(config) in auto._model_mapping), autos[-1])
            model = auto.from_config(config, trust_remote_code=trust_remote_code, **options)
    model.config.get_text_config().use_cache = False
    return model.eval()


def build(file: Path, trust_remote_code: bool) -> Any:
    stated = json.loads(file.read_bytes())
    if name := stated.get("_class_name"):
        import diffusers

        if not hasattr(diffusers, name):
            raise Refusal(f"diffusers {diffusers.__version__} has no {name}")
        stated.pop("quantization_config", None)
        with _without_weights():
            return getattr(diffusers, name).from_config(stated).eval()

    import transformers

    if stated.get("model_type") not in transformers.CONFIG_MAPPING and not trust_remote_code:
        way_out = (
            "--trust-remote-code runs the code that comes with it" if "auto_map" in stated else "upgrade it"
        )
        raise Refusal(f"transformers {transformers.__version__} does not have it; {way_out}")
    place = file.parent if file.name == "config.json" else file
    config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=trust_remote_code)
    return build_transformers(config, trust_remote_code)
