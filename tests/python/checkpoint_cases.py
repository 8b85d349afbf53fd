"""Loads the checkpoints in checkpoints/, and compares what models give."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import tilehound

FOLDER = Path(__file__).parent / "checkpoints"
TOKENS = torch.tensor([[3, 14, 1, 5]])


def load(folder: Path, device: str = "cpu", **options: Any) -> Any:
    from transformers import AutoModelForCausalLM

    tilehound.register_checkpoints()
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, device_map=device, output_loading_info=True, **options
    )
    assert not any(report.values())
    return model


def shapes_kept_by_training(model: Any) -> set[tuple[int, ...]]:
    """Of the tensors that a step keeps for its backward pass, which it then runs."""
    shapes, tokens = set(), TOKENS.to(model.device)
    hooks = (lambda each: shapes.add(tuple(each.shape)) or each), (lambda each: each)
    with torch.enable_grad():
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
    return shapes


def tensors_of(folder: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    return load_file(folder / "model.safetensors")


def config_of(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_text())


def assert_close(result: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    error = (
        result.float().cpu().flatten() - expected.float().cpu().flatten()
    ).norm() / expected.float().norm().cpu()
    assert error < (0.004 if dtype == torch.float16 else 0.03)


def assert_same_tensors(result: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    """Bit for bit, on any devices."""
    assert result.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (result[key].dtype, result[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(*(each.cpu().reshape(-1).view(torch.uint8) for each in (result[key], tensor))), key
