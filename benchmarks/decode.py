#!/usr/bin/env python3
"""generate() after tilehound.optimize, against transformers with a static cache, torch.compile and CUDA
graphs.

The weights are random, in bf16, and both sides share them. A step's time is the difference between two
generation lengths, as the median of alternating rounds. The read rate is what a plain read gets in the same
run.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from rows import report

import tilehound
from tilehound._quantized.layer import become_packed

SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
)
MODELS = {
    "llama-3.1-8b": ("llama", 4096, 14336, 32, 32, 8, 128, 128256, False),
    "llama-3.2-1b": ("llama", 2048, 8192, 16, 32, 8, 64, 128256, True),
    "qwen3-1.7b": ("qwen3", 2048, 6144, 28, 16, 8, 128, 151936, True),
    "qwen2.5-7b": ("qwen2", 3584, 18944, 28, 28, 4, 128, 152064, False),
    "qwen2.5-0.5b": ("qwen2", 896, 4864, 24, 14, 2, 64, 151936, True),
    "gemma-3-1b": ("gemma3_text", 1152, 6912, 26, 4, 1, 256, 262144, True),
    "gemma-2-9b": ("gemma2", 3584, 14336, 42, 16, 8, 256, 256000, True),
    "phi-3-mini": ("phi3", 3072, 8192, 32, 32, 32, 96, 32064, False),
    "qwen3-30b-a3b": ("qwen3_moe", 2048, 768, 48, 32, 4, 128, 151936, False),
    "mixtral-8x7b": ("mixtral", 4096, 14336, 32, 32, 8, 128, 32000, False),
}
SHORT, LONG = 8, 208  # New tokens.
LEAST_CACHE = 256  # Keys.


def make_model(name: str) -> Any:
    kind, *sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(
        kind, **dict(zip(SIZES, sizes, strict=True)), eos_token_id=2, pad_token_id=0
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def packed_copy(model: Any, format: str) -> Any:
    """int4 is rounded to the nearest code, in groups of 128. Its head stays dense, as in checkpoints."""
    twin = copy.deepcopy(model, {id(each): each for each in model.parameters()})
    if format == "lossless":
        return tilehound.optimize(twin, pack="lossless")
    for layer in [each for each in twin.model.layers.modules() if isinstance(each, torch.nn.Linear)]:
        groups = layer.weight.detach().unflatten(1, (-1, 128))
        scales = groups.abs().amax(2) / 7
        codes = (groups / scales.unsqueeze(2) + 8).round().clamp(0, 15).flatten(1).byte()
        zeros = torch.full_like(scales, 8, dtype=torch.uint8) if format == "int4_zeros" else None
        packed = tilehound.pack_weight(codes, "int4", scales, zeros)
        unsaved: Any = None
        become_packed(layer, packed, unsaved, scales.dtype, layer.bias)
    return tilehound.optimize(twin)


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def read_rate() -> float:
    """In bytes a second."""
    memory = torch.randn(1 << 30, device="cuda")
    return 8 * memory.nbytes / min(seconds(lambda: [memory.sum() for _ in range(8)]) for _ in range(4))


def step_bytes(model: Any, batch: int, context: int) -> int:
    """The layers' weights, the head's, and the keys and values that a step sees. Only one token's experts
    count."""
    config = model.config
    weights = sum(
        each.nbytes // len(each) * config.num_experts_per_tok if each.dim() == 3 else each.nbytes
        for each in (*model.model.layers.parameters(), model.lm_head.weight)
    )
    windows = [getattr(layer.self_attn, "sliding_window", None) or context for layer in model.model.layers]
    return int(
        weights
        + 4
        * batch
        * config.num_key_value_heads
        * config.head_dim
        * sum(min(each, context) for each in windows)
    )


def extra_memory(model: Any, batch: int) -> int:
    """The most that the steps of a short generate() hold beside the model and their cache, in bytes."""
    ids, config = torch.full((batch, 1), 5, device="cuda"), model.config
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=LEAST_CACHE)
    cache = 4 * batch * LEAST_CACHE * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return int(torch.cuda.max_memory_allocated() - before - cache)


class Side:
    def __init__(self, model: Any, ids: torch.Tensor, **options: Any) -> None:
        self._generate = partial(
            model.generate, ids, attention_mask=torch.ones_like(ids), do_sample=False, **options
        )
        self._prompt = ids.shape[1]
        self.steps: list[float] = []
        self.first_tokens: list[float] = []
        self.first_call = self._time(LONG)
        self._time(SHORT)

    def _time(self, tokens: int) -> float:
        made: list[torch.Tensor] = []
        taken = seconds(lambda: made.append(self._generate(max_new_tokens=tokens)))
        if made[0].shape[1] != self._prompt + tokens:
            raise SystemExit("the random model ended its text early; run this again")
        return taken

    def measure(self) -> None:
        short, long = self._time(SHORT), self._time(LONG)
        self.steps.append((long - short) / (LONG - SHORT))
        self.first_tokens.append(short - (SHORT - 1) * self.steps[-1])

    def __str__(self) -> str:
        spread = (max(self.steps) - min(self.steps)) / statistics.median(self.steps)
        return (
            f"{1e3 * statistics.median(self.steps):.3f} ms a step (spread {spread:.1%}), "
            f"{1e3 * statistics.median(self.first_tokens):.1f} ms besides, first call {self.first_call:.1f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--packed",
        nargs="*",
        default=[],
        choices=("int4", "int4_zeros", "lossless"),
        help="time such copies too",
    )
    parser.add_argument("--alone", action="store_true", help="leave out stock, which compiles for a minute")
    parser.add_argument(
        "--pause", action="store_true", help="wait for a line of input between compiling and timing"
    )
    arguments = parser.parse_args()

    stock = make_model(arguments.model)
    if arguments.packed and hasattr(stock.config, "num_experts_per_tok"):
        parser.error("a step takes no packed experts")
    weights = torch.cuda.memory_allocated()
    optimized = tilehound.optimize(copy.deepcopy(stock, {id(each): each for each in stock.parameters()}))
    added = torch.cuda.memory_allocated() - weights + extra_memory(optimized, arguments.batch)
    ids = torch.randint(3, 30000, (arguments.batch, arguments.context), device="cuda")
    sides = {"tilehound": Side(optimized, ids)}
    sides |= {each: Side(packed_copy(stock, each), ids) for each in arguments.packed}
    if not arguments.alone:
        sides["stock"] = Side(
            stock, ids, cache_implementation="static", max_cache_len=arguments.context + LONG
        )
    if arguments.pause:
        input("compiled\n")
    for _ in range(arguments.rounds):
        for side in sides.values():
            side.measure()

    rate, step = read_rate(), statistics.median(sides["tilehound"].steps)
    gpu = torch.cuda.get_device_name()
    print(f"{arguments.model}, batch {arguments.batch}, context {arguments.context}, {gpu}")
    for name, side in sides.items():
        print(f"  {name}: {side}")
    share = step_bytes(stock, arguments.batch, arguments.context + (SHORT + LONG) // 2) / step / rate
    print(f"  tilehound's step reads at {share:.1%} of {rate / 1e12:.2f} TB/s")
    print(f"  it adds {added / 1e6:.0f} MB, {added / weights:.1%} of the model, beside its cache")
    for each in arguments.packed:
        print(f"  {each} over 16 bits {step / statistics.median(sides[each].steps):.2f}")
    if "stock" in sides:
        print(f"  speedup {statistics.median(sides['stock'].steps) / step:.2f}")
        own, peer = ([1e3 * each for each in sides[name].steps] for name in ("tilehound", "stock"))
        case = f"{arguments.model}, a step at batch {arguments.batch} after {arguments.context:,} tokens"
        report(case, own, {"transformers, compiled": peer}, "ms")


if __name__ == "__main__":
    main()
