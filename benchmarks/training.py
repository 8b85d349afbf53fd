#!/usr/bin/env python3
"""Training against stock PyTorch with cuDNN attention: backward kernels, cross-entropy, and whole steps.

Everything is random bf16, and nothing is tuned. The sides take turns, and a time is the median of theirs.
A step is the forward and backward pass of one layer under torch.compile, without an optimizer.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilehound

TOKENS = 32768
# Heads, those of the keys, their size, and whether they are causal.
HEADS = [(16, 16, 128, False), (16, 16, 128, True), (32, 8, 128, True)]
HEADS += [(heads, heads, size, causal) for heads, size in ((32, 64), (8, 256)) for causal in (False, True)]


class Contest(NamedTuple):
    name: str
    group: str
    sides: dict[str, Callable[[], Any]]  # Each returns gradients. tilehound is the last.
    flops: float = 0


def normal(*shape: int, scale: float = 1) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(scale).requires_grad_()


def with_cudnn(function: Callable[..., Tensor], *inputs: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        return function(*inputs, **options)


def attention() -> Iterator[Contest]:
    """The backward pass alone. It counts as 2.5 forward passes, and a causal one as half."""
    functions: tuple[Callable[..., Tensor], ...] = (
        partial(with_cudnn, functional.scaled_dot_product_attention),
        tilehound.scaled_dot_product_attention,
    )
    for heads, kv_heads, size, causal in HEADS:
        for length in (1024, 4096, 16384):
            *inputs, grad = (
                normal(TOKENS // length, each, length, size) for each in (heads, kv_heads, kv_heads, heads)
            )
            stock, own = (each(*inputs, is_causal=causal, enable_gqa=True) for each in functions)
            peer = "cuDNN" if "Cudnn" in stock.grad_fn.name() else "FlashAttention-2"  # type: ignore[union-attr]
            sides = {
                name: partial(torch.autograd.grad, result, inputs, grad, retain_graph=True)
                for name, result in ((peer, stock), ("tilehound", own))
            }
            name = f"{TOKENS // length} x {length}, {heads}/{kv_heads} x {size}{', causal' * causal}"
            yield Contest(
                name, f"heads of {size}", dict(sides), 10 * TOKENS * length * heads * size / (1 + causal)
            )


def cross_entropy() -> Iterator[Contest]:
    """Llama 3.1 8B's head. Liger takes part if it is installed."""
    x, w = normal(16384, 4096), normal(128256, 4096, scale=1 / 64)
    labels = torch.randint(len(w), (len(x),), device="cuda")
    compiled = torch.compile(
        lambda x, w, labels: functional.cross_entropy(functional.linear(x, w).float(), labels)
    )
    losses: dict[str, Callable[..., Tensor]] = {"compiled": compiled}
    with suppress(ImportError):
        liger = import_module("liger_kernel.transformers.functional")
        losses["Liger"] = liger.liger_fused_linear_cross_entropy
    losses["tilehound"] = tilehound.linear_cross_entropy

    def gradients(loss: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss(x, w, labels), (x, w))

    sides = {name: partial(gradients, loss) for name, loss in losses.items()}
    yield Contest("16384 x 128256 x 4096", "cross-entropy", dict(sides), 6 * len(x) * w.numel())


class Attention(nn.Module):
    """Heads of 128. Wan's form has biases, and normalises its queries and keys."""

    def __init__(self, heads: int, kv_heads: int, is_wan: bool) -> None:
        super().__init__()
        widths = (128 * each for each in (heads, kv_heads, kv_heads, heads))
        self.q, self.k, self.v, self.o = (nn.Linear(128 * heads, width, bias=is_wan) for width in widths)
        self.q_norm, self.k_norm = (nn.RMSNorm(128 * heads) if is_wan else nn.Identity() for _ in range(2))
        self.causal = not is_wan

    def forward(self, x: Tensor, context: Tensor, turns: Tensor | None = None) -> Any:
        projected = self.q_norm(self.q(x)), self.k_norm(self.k(context)), self.v(context)
        q, k, v = (each.unflatten(2, (-1, 128)).transpose(1, 2) for each in projected)
        if turns is not None:
            q, k = (
                each * turns[0] + torch.cat((-each[..., 64:], each[..., :64]), -1) * turns[1]
                for each in (q, k)
            )
        o = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal, enable_gqa=True)
        return self.o(o.transpose(1, 2).flatten(2))


class LlamaLayer(nn.Module):
    """Of Llama 3.1 8B."""

    def __init__(self) -> None:
        super().__init__()
        self.attention, self.norms = (
            Attention(32, 8, False),
            nn.ModuleList(nn.RMSNorm(4096) for _ in range(2)),
        )
        self.gate, self.up = (nn.Linear(4096, 14336, bias=False) for _ in range(2))
        self.down = nn.Linear(14336, 4096, bias=False)

    def forward(self, x: Tensor, turns: Tensor) -> Any:
        y = self.norms[0](x)
        x = x + self.attention(y, y, turns)
        y = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


class WanBlock(nn.Module):
    """Of Wan 2.1 1.3B."""

    def __init__(self) -> None:
        super().__init__()
        self.attention, self.cross, self.norm = (
            Attention(12, 12, True),
            Attention(12, 12, True),
            nn.LayerNorm(1536),
        )
        self.mlp = nn.Sequential(nn.Linear(1536, 8960), nn.GELU("tanh"), nn.Linear(8960, 1536))
        self.modulation = nn.Parameter(torch.randn(2, 3, 1536) / 40)

    def forward(self, x: Tensor, turns: Tensor, text: Tensor) -> Any:
        shift, scale, gate = self.modulation[0]
        y = functional.layer_norm(x, (1536,)) * (1 + scale) + shift
        x = x + gate * self.attention(y, y, turns)
        x = x + self.cross(self.norm(x), text)
        shift, scale, gate = self.modulation[1]
        return x + gate * self.mlp(functional.layer_norm(x, (1536,)) * (1 + scale) + shift)


def step(name: str, layer: nn.Module, x: Tensor, *others: Tensor) -> Iterator[Contest]:
    layer.to("cuda", torch.bfloat16)
    angles = torch.outer(torch.arange(x.shape[1]), 1e4 ** -torch.linspace(0, 1, 64)).repeat(1, 2)
    turns, grad = torch.stack((angles.cos(), angles.sin())).to(x), torch.randn_like(x)

    def gradients(compiled: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(with_cudnn(compiled, x, turns, *others), (x, *layer.parameters()), grad)

    sides = {
        backend: partial(gradients, torch.compile(layer, backend=backend, dynamic=False, fullgraph=True))
        for backend in ("inductor", "tilehound")
    }
    yield Contest(name, name, dict(sides))


PARTS: dict[str, Callable[[], Iterator[Contest]]] = {
    "attention": attention,
    "cross_entropy": cross_entropy,
    "llama_4k": lambda: step("Llama 3.1 8B, 4 x 4096", LlamaLayer(), normal(4, 4096, 4096)),
    "llama_16k": lambda: step("Llama 3.1 8B, 1 x 16384", LlamaLayer(), normal(1, 16384, 4096)),
    "wan": lambda: step(
        "Wan 2.1 1.3B, 32760", WanBlock(), normal(1, 32760, 1536), normal(1, 512, 1536).detach()
    ),
}


def milliseconds(work: Callable[[], Any], calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(1_000_000)  # The host gets ahead meanwhile.
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end) / calls)


def first_gradient_and_megabytes(work: Callable[[], Any]) -> tuple[Tensor, float]:
    """At the peak, beyond what is held before the call."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradient = work()[0]
    return gradient, (torch.cuda.max_memory_allocated() - before) / 1e6


def report(contest: Contest, turns: int) -> float:
    """Returns the speedup over the fastest other side."""
    sides = contest.sides
    calls = max(round(10 / min(milliseconds(work, 1) for work in sides.values())), 1)
    gradients, megabytes = zip(*map(first_gradient_and_megabytes, sides.values()), strict=True)
    rounds = [[milliseconds(work, calls) for work in sides.values()] for _ in range(turns)]
    times = [statistics.median(each) for each in zip(*rounds, strict=True)]
    print(f"{contest.name}:", end="")
    for name, time, memory in zip(sides, times, megabytes, strict=True):
        rate = f", {contest.flops / time / 1e9:.0f} TFLOP/s" if contest.flops else ""
        print(f" {name} {time:.3f} ms{rate}, {memory:.0f} MB;", end="")
    speedup = float(min(times[:-1]) / times[-1])
    difference = (gradients[-1] - gradients[0]).float().norm() / gradients[0].float().norm()
    print(f" speedup {speedup:.3f}; gradients differ by {difference:.1e}", flush=True)
    return speedup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--turns", type=int, default=5, help="timings of each side")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    )
    speedups: dict[str, list[float]] = {}
    for contest in (each for part in options.parts or PARTS for each in PARTS[part]()):
        for work in contest.sides.values():
            work()  # This compiles it.
        speedups.setdefault(contest.group, []).append(report(contest, options.turns))
    for group, found in speedups.items():
        print(f"{group}: geometric mean {statistics.geometric_mean(found):.3f}")


if __name__ == "__main__":
    main()
