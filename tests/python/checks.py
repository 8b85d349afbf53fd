from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

import tilehound


def whole_numbers(*shape: int, device: str = "cpu", dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Their sums are exact in fp32, so a right result equals float64's once that is rounded."""
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def assert_exact(result: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(result, expected.to(result.dtype), rtol=0, atol=0)


@contextmanager
def counting(**expected: int) -> Iterator[None]:
    """The named counts must grow by so much, and `own` and `fallback` not at all unless they are named."""
    before = tilehound.stats()
    yield
    grown = {name: count - before[name] for name, count in tilehound.stats().items()}
    expected = {"own": 0, "fallback": 0, **expected}
    assert {name: grown[name] for name in expected} == expected, grown
