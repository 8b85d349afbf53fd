import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

import tilehound


def whole_numbers(*shape: int, device: str = "cpu", dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Their sums are exact in fp32, so a right result equals float64's once that is rounded."""
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def assert_exact(result: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(result, expected.to(result.dtype), rtol=0, atol=0)


def plain_activation(x: Tensor, name: str | None) -> Tensor:
    """By the textbook formulas."""
    if name is None:
        return x
    if "glu" in name:
        gate, up = x.chunk(2, -1)
        return plain_activation(gate, name.replace("swi", "si").replace("glu", "lu")) * up
    return (
        x
        * {
            "relu": x > 0,
            "silu": 1 / (1 + torch.exp(-x)),
            "gelu": (1 + torch.erf(x / math.sqrt(2))) / 2,
            "gelu_tanh": (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
        }[name]
    )


def plain_derivative(x: Tensor, name: str) -> Tensor:
    """As a difference quotient, for float64."""
    return (plain_activation(x + 1e-6, name) - plain_activation(x - 1e-6, name)) / 2e-6


def plain_logits(
    q: Tensor,
    k: Tensor,
    causal: bool,
    bottom_right: bool,
    window: int,
    scale: float | None,
    softcap: float | None,
    key_range: Sequence[int] | None,
) -> Tensor:
    """Minus infinity where a query does not see a key."""
    first, end = key_range or (0, k.shape[-2])
    outside = first, k.shape[-2] - min(end, k.shape[-2])
    k = k.repeat_interleave(q.shape[-3] // k.shape[-3], -3)[..., first:end, :]
    queries, keys = q.shape[-2], k.shape[-2]
    shift = keys - queries if bottom_right else -first
    seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
    if causal:
        seen = seen.tril(shift)
    if window:
        seen = seen.tril(shift + window - 1).triu(shift - window + 1)
    logits = (q * (q.shape[-1] ** -0.5 if scale is None else scale)) @ k.mT
    logits = (softcap * (logits / softcap).tanh() if softcap else logits).masked_fill(~seen, -torch.inf)
    return torch.nn.functional.pad(logits, outside, value=-torch.inf)


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    bottom_right: bool = False,
    window: int = 0,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_range: Sequence[int] | None = None,
) -> Tensor:
    """The formula as it is written, on [..., head, token, element], in the tensors' own type."""
    within = slice(*key_range or (None,))
    logits = plain_logits(q, k, causal, bottom_right, window, scale, softcap, key_range)[..., within]
    v = v.repeat_interleave(q.shape[-3] // v.shape[-3], -3)[..., within, :]
    if sinks is not None:
        logits = torch.cat((logits, sinks.to(q.dtype)[:, None, None].expand(*logits.shape[:-1], 1)), -1)
    return logits.softmax(-1)[..., : v.shape[-2]].nan_to_num(0) @ v


@contextmanager
def counting(**expected: int) -> Iterator[None]:
    """The named counts must grow by so much, and `own` and `fallback` not at all unless they are named."""
    before = tilehound.stats()
    yield
    grown = {name: count - before[name] for name, count in tilehound.stats().items()}
    expected = {"own": 0, "fallback": 0, **expected}
    assert {name: grown[name] for name in expected} == expected, grown
