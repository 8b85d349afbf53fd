"""Answers one request of the program (src/sources/traced_model.cpp) with a JSON object."""

import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from . import Refusal, summary


def _fetch(model_id: str, trust_remote_code: bool) -> dict[str, Any]:
    from huggingface_hub import snapshot_download

    wanted = ["config.json", "hf_quant_config.json", "model_index.json", "*/config.json"]
    return {"folder": snapshot_download(model_id, allow_patterns=wanted + ["*.py"] * trust_remote_code)}


def _trace(file: str, trust_remote_code: bool) -> dict[str, Any]:
    # transformers would download kernels from the Hub and run them, and some backbones their weights.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    if not trust_remote_code:
        os.environ["HF_HUB_OFFLINE"] = "1"
    from .building import build
    from .layers import describe
    from .passes import find_passes

    model = build(Path(file), trust_remote_code)
    return describe(model, find_passes(model))


def main() -> None:
    request, subject, trust = sys.argv[1:]
    warnings.simplefilter("ignore")
    os.environ.update(
        TRANSFORMERS_VERBOSITY="error", DIFFUSERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1"
    )
    # What a library prints must not get into the answer.
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        try:
            answer = {"fetch": _fetch, "trace": _trace}[request](subject, trust == "trust")
        except Refusal as refusal:
            answer = {"refusal": str(refusal)}
        except ModuleNotFoundError as error:
            answer = {
                "refusal": f"reading it needs a package; pip install {str(error.name).partition('.')[0]}"
            }
        except Exception as error:  # A library may refuse a config in any way.
            failed = (
                "no such file, and the Hub does not give it"
                if request == "fetch"
                else "its library fails on it"
            )
            answer = {"refusal": f"{failed} ({summary(error)})"}
        json.dump(answer, output)
