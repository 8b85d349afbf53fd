"""Compares state dicts."""

import torch
from torch import Tensor


def assert_same_tensors(result: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    """Bit for bit, on any devices."""
    assert result.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (result[key].dtype, result[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(*(each.cpu().reshape(-1).view(torch.uint8) for each in (result[key], tensor))), key
