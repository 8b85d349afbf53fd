#!/usr/bin/env python3
"""Training against stock PyTorch with cuDNN attention: backward kernels, cross-entropy, and whole steps.

Everything is random bf16, and nothing is tuned. The sides take turns in CUDA graphs, and a time is the median
of theirs. A step is the forward and backward pass of a model's first layers under torch.compile, without an
optimizer: by Inductor, and by tilehound's `optimize` and backend. Steps need transformers and diffusers.
"""

import argparse
import copy
import gc
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import programs
import rows
import timing
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import sdpa_kernel
from torch.overrides import TorchFunctionMode

import tilehound

TOKENS = 32768
# Heads, those of the keys, their size, and whether they are causal.
HEADS = [(16, 16, 128, False), (16, 16, 128, True), (32, 8, 128, True)]
HEADS += [(heads, heads, size, causal) for heads, size in ((32, 64), (8, 256)) for causal in (False, True)]
# Their number, how many a token takes, the hidden size, and their own.
EXPERTS = {"Qwen3-30B-A3B": (128, 8, 2048, 768), "Mixtral": (8, 2, 4096, 14336)}

Gradients = Callable[[], Sequence[Tensor]]


class Contest(NamedTuple):
    name: str
    group: str
    sides: dict[str, Gradients]  # Stock is the first, and tilehound the last.
    flops: float = 0
    exact: Gradients | None = None
    captured: bool = True


def normal(*shape: int, scale: float = 1) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(scale).requires_grad_()


def with_cudnn(function: Callable[..., Tensor], *inputs: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(programs.ATTENTIONS, set_priority=True):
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
    """Llama 3.1 8B's head. Liger takes part if it is installed. It waits for the GPU, so no side is
    captured."""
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
    yield Contest(
        "16384 x 128256 x 4096", "cross-entropy", dict(sides), 6 * len(x) * w.numel(), captured=False
    )


def grouped() -> Iterator[Contest]:
    """The gradients of experts' weights. The experts' popularity spans a factor of seven."""
    for model, (experts, top, hidden, inner) in EXPERTS.items():
        for tokens in (1024, 8192):
            popularity = torch.linspace(0, 2, experts).exp()[torch.randperm(experts)]
            counts = torch.multinomial(popularity, tokens * top, True).bincount(minlength=experts)
            ends = counts.cumsum(0).to("cuda", torch.int32)
            for name, n, k in (("gate and up", 2 * inner, hidden), ("down", hidden, inner)):
                grad, x = (normal(tokens * top, each).detach() for each in (n, k))
                own = torch.ops.tilehound.grouped_weight_gradient
                sides: dict[str, Gradients] = {
                    "_grouped_mm": partial(alone, torch._grouped_mm, grad.T, x, ends),
                    "tilehound": partial(alone, own, grad, x, ends),
                }
                yield Contest(f"{model}, {name}, {tokens}", "weight gradients", sides, 2 * grad.numel() * k)


def alone(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    return [function(*inputs)]


def of_tokens(model: Any, batch: int, length: int) -> programs.Program:
    ids = torch.randint(model.config.vocab_size, (batch, length))
    return programs.Program(model, {"input_ids": ids, "use_cache": False})


def llama(batch: int, length: int, layers: int) -> programs.Program:
    return of_tokens(programs.llama(layers).model.model, batch, length)


def qwen(layers: int) -> programs.Program:
    """Qwen3-30B-A3B, on torch._grouped_mm. The routers' scales make the routing uneven."""
    from transformers import AutoConfig, AutoModel

    experts, top, hidden, inner = EXPERTS["Qwen3-30B-A3B"]
    sizes = {"num_experts": experts, "num_experts_per_tok": top, "moe_intermediate_size": inner}
    sizes |= {"hidden_size": hidden, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    config = AutoConfig.for_model("qwen3_moe", **sizes, num_hidden_layers=layers, norm_topk_prob=True)
    model = AutoModel.from_config(config, experts_implementation="grouped_mm")
    for layer in model.layers:
        layer.mlp.gate.weight.detach().mul_(torch.linspace(0.7, 1.3, experts)[torch.randperm(experts), None])
    return of_tokens(model, 2, 4096)


class Layers(nn.Module):
    """A model's layers alone, with what the model gives them."""

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        super().__init__()
        self.layers = model.blocks if hasattr(model, "blocks") else model.layers
        seen = []
        hook = self.layers[0].register_forward_pre_hook(
            lambda _, *given: seen.append(given), with_kwargs=True
        )
        with hook, torch.no_grad():
            model(**inputs)
        (self.x, *self.others), self.options = seen[0]

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = programs.first_tensor(layer(x, *self.others, **self.options))
        return x


class UngroupedHeads(TorchFunctionMode):
    """In fp32, PyTorch would hold all the scores of grouped heads."""

    def __torch_function__(self, function: Any, types: Any, inputs: Any = (), options: Any = None) -> Any:
        if function is functional.scaled_dot_product_attention and options.pop("enable_gqa", False):
            q, k, v = inputs
            inputs = q, *(each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        return function(*inputs, **options or {})


def step(name: str, build: Callable[[int], programs.Program], depth: int) -> Iterator[Contest]:
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model, inputs = build(depth)[:2]
    torch.set_default_dtype(torch.float32)
    stock = Layers(model.train(), inputs)
    own = Layers(tilehound.optimize(copy.deepcopy(model)), inputs)
    grad = torch.randn_like(stock.x)

    def gradients(layers: Any, dtype: torch.dtype = torch.bfloat16) -> tuple[Tensor, ...]:
        x = stock.x.detach().to(dtype).requires_grad_()
        return torch.autograd.grad(with_cudnn(layers, x), (x, *layers.parameters()), grad.to(dtype))

    def exact() -> tuple[Tensor, ...]:
        wide = copy.deepcopy(model).float()
        if hasattr(wide.config, "num_experts"):
            wide.set_experts_implementation("eager")
        with UngroupedHeads():
            return gradients(Layers(wide, programs.cast(inputs, torch.float32)), torch.float32)

    torch.compiler.reset()
    # By default, Inductor leaves a part of Wan's gradients unwritten.
    mended: dict[str, Any] = {"triton.mix_order_reduction": False} if build is programs.wan else {}
    sides: dict[str, Gradients] = {
        backend: partial(gradients, torch.compile(layers, backend=backend, dynamic=False, options=options))
        for backend, layers, options in (("inductor", stock, mended), ("tilehound", own, {}))
    }
    yield Contest(name, name, sides, exact=exact)


KERNELS = {"attention": attention, "cross_entropy": cross_entropy, "grouped": grouped}
STEPS: dict[str, tuple[str, Callable[[int], programs.Program]]] = {
    "llama_4k": ("Llama 3.1 8B, 4 x 4096", partial(llama, 4, 4096)),
    "llama_16k": ("Llama 3.1 8B, 1 x 16384", partial(llama, 1, 16384)),
    "wan": ("Wan 2.1 1.3B, 32760", programs.wan),
    "qwen": ("Qwen3-30B-A3B, 2 x 4096", qwen),
}


def peak_megabytes(work: Gradients) -> float:
    """Beyond what is held before the call."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def distance(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Relative, over all the gradients together."""
    pairs = zip(found, expected, strict=True)
    errors, sizes = zip(
        *((torch.dist(x.float(), y.float()), y.float().norm()) for x, y in pairs), strict=True
    )
    return float(torch.stack(errors).norm() / torch.stack(sizes).norm())


def accuracy(contest: Contest) -> tuple[str, bool]:
    """tilehound's error may be twice stock's. Without a reference, the two only have to be near."""
    stock, *_, own = contest.sides.values()
    if contest.exact is None:
        difference = distance(own(), stock())
        return f"gradients differ by {difference:.1e}", difference < 0.02
    exact = contest.exact()
    errors = [distance(work(), exact) for work in (stock, own)]
    return f"error against fp32 {errors[1]:.2e}, stock {errors[0]:.2e}", errors[1] <= 2 * errors[0]


def report(contest: Contest, turns: int) -> tuple[float, bool]:
    """Returns the speedup over the fastest other side, and whether the gradients are right."""
    verdict, is_right = accuracy(contest)
    for work in contest.sides.values():
        work()  # Whatever is still to compile.
    megabytes = {name: peak_megabytes(work) for name, work in contest.sides.items()}
    gc.collect()
    torch.cuda.empty_cache()  # Each graph has memory of its own.
    times = timing.compare(
        {name: [work] * 3 for name, work in contest.sides.items()}, turns, contest.captured
    )
    print(f"{contest.name}:", end="")
    for name, time in times.items():
        rate = f", {contest.flops / time / 1e6:.0f} TFLOP/s" if contest.flops else ""
        print(f" {name} {time / 1e3:.3f} ms{rate}, {megabytes[name]:.0f} MB;", end="")
    *others, own = times.values()
    if is_right:
        rows.report(contest.name, own, dict(list(times.items())[:-1]), group=contest.group)
    print(f" speedup {min(others) / own:.3f}; {verdict}{'' if is_right else '  WRONG'}", flush=True)
    return min(others) / own, is_right


def main() -> None:
    parts = [*KERNELS, *STEPS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--turns", type=int, default=7, help="timings of each side")
    parser.add_argument("--layers", type=int, default=2, help="of each step")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    if options.turns < 1 or options.layers < 1:
        parser.error("--turns and --layers must be at least 1")
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and a PyTorch built for CUDA")
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    )
    speedups: dict[str, list[float]] = {}
    passed = True
    # A backward pass runs on its forward pass's stream, and a graph cannot capture the default one.
    with torch.cuda.stream(torch.cuda.Stream()):
        for part in options.parts or parts:
            torch.manual_seed(0)
            for contest in KERNELS[part]() if part in KERNELS else step(*STEPS[part], options.layers):
                speedup, is_right = report(contest, options.turns)
                speedups.setdefault(contest.group, []).append(speedup)
                passed &= is_right
    for group, found in speedups.items():
        print(f"{group}: geometric mean {statistics.geometric_mean(found):.3f}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
