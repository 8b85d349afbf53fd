#!/usr/bin/env python3
"""Stock PyTorch against tilehound.patch, on a transformers model of Llama 3.1 8B's shape.

The weights are random, in bf16, and shared by the two models. It needs about 50 GB of GPU memory, most of it
for the fp32 reference.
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
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import tilehound

Work = Callable[[], object]

DEVICE = "cuda"
SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
ROUNDS = 21


def make_model(layers: int) -> Any:
    # Under a name that transformers does not know, attention gets no mask, and a step needs no host work.
    transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
    config = transformers.LlamaConfig(**SHAPE, num_hidden_layers=layers, max_position_embeddings=131072)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="unmasked"
        )
    return model.eval()


def patched_twin(model: nn.Module) -> Any:
    return tilehound.patch(copy.deepcopy(model, {id(weight): weight for weight in model.parameters()}))


class FixedCache:
    """A random past, whose last place each step overwrites: every step is then the same work."""

    def __init__(self, model: Any, batch: int, context: int) -> None:
        config, generator = model.config, torch.Generator(DEVICE).manual_seed(1)
        shape = (config.num_hidden_layers, 2, batch, config.num_key_value_heads, context, config.head_dim)
        self.past = torch.randn(shape, device=DEVICE, dtype=torch.bfloat16, generator=generator).to(
            model.dtype
        )

    def update(self, key: Tensor, value: Tensor, layer: int, *_: object) -> tuple[Tensor, Tensor]:
        keys, values = self.past[layer]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values

    def get_seq_length(self) -> int:
        return self.past.shape[-2] - 1


def token_ids(batch: int, length: int) -> Tensor:
    return torch.arange(batch * length, device=DEVICE).view(batch, length) * 7919 % SHAPE["vocab_size"]


def decode_step(model: Any, batch: int, context: int) -> Callable[[], Tensor]:
    ids, cache = token_ids(batch, 1), FixedCache(model, batch, context)
    positions = torch.full_like(ids, context - 1)
    return lambda: model(ids, position_ids=positions, past_key_values=cache).logits


def linear_layers_of(model: nn.Module, step: Work) -> Work:
    """The step's linear layers alone, in order, on the inputs that they get in it."""
    calls: list[tuple[nn.Module, Tensor]] = []
    hooks = [
        layer.register_forward_pre_hook(lambda layer, inputs: calls.append((layer, inputs[0])))
        for layer in model.modules()
        if isinstance(layer, nn.Linear)
    ]
    step()
    for hook in hooks:
        hook.remove()
    return lambda: [layer(x) for layer, x in calls]


def captured(work: Work) -> Work:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return lambda keep_its_tensors_alive=work: graph.replay()  # type: ignore[misc]


def own_share(work: Work) -> str:
    before = tilehound.stats()
    work()
    grown = {name: count - before[name] for name, count in tilehound.stats().items()}
    reasons = [f", {count} {name}" for name, count in grown.items() if count and name.startswith("fallback_")]
    return f"{grown['own']} of {grown['own'] + grown['fallback']} GEMMs on own kernels{''.join(reasons)}"


def compare(name: str, stock: Work, patched: Work, calls: int = 5, wait: bool = True) -> None:
    """Prints medians over rounds that alternate the order. Without `wait`, only the host is timed."""

    def microseconds(work: Work) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if wait:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / calls

    works = [stock, patched]
    times: list[list[float]] = [[], []]
    for turn in range(2 + ROUNDS):
        for side in (turn % 2, 1 - turn % 2):
            times[side].append(microseconds(works[side]))
    before, after = times[0][2:], times[1][2:]
    low, middle, high = statistics.quantiles([x / y for x, y in zip(before, after, strict=True)])
    print(
        f"{name:<42}{statistics.median(before):>10.1f}{statistics.median(after):>11.1f}"
        f"{middle:>9.3f}  {low:.3f} to {high:.3f}",
        flush=True,
    )


def compare_decoding(models: list[Any], batch: int, context: int) -> None:
    steps = [decode_step(model, batch, context) for model in models]
    layers = [linear_layers_of(model, step) for model, step in zip(models, steps, strict=True)]
    compare(f"batch {batch}, graph, linear layers", captured(layers[0]), captured(layers[1]))
    compare(f"batch {batch}, graph, whole step", captured(steps[0]), captured(steps[1]))
    compare(f"batch {batch}, eager, whole step", steps[0], steps[1], calls=1)
    print(f"  {own_share(steps[1])}")


def compare_host_time(batch: int) -> None:
    """The calls of a round fit the stream's queue, so the host never waits for the GPU."""
    hidden = SHAPE["hidden_size"]
    x, w = (torch.randn(rows, hidden, device=DEVICE, dtype=torch.bfloat16) for rows in (batch, hidden))
    for name, bias in (("", None), (" with bias", w[0])):
        stock, own = partial(nn.functional.linear, x, w, bias), partial(tilehound.linear, x, w, bias)
        compare(f"batch {batch}, host time of linear{name}", stock, own, calls=200, wait=False)


def compare_logits(models: list[Any], batches: list[int], context: int) -> None:
    reference = copy.deepcopy(models[0]).float()
    for batch in batches:
        exact = decode_step(reference, batch, context)()
        stock, patched = (
            (decode_step(model, batch, context)() - exact).norm() / exact.norm() for model in models
        )
        print(f"batch {batch}, logits' relative error against fp32: stock {stock:.5f}, patched {patched:.5f}")


def compare_training(layers: int, tokens: int) -> None:
    def step(compiled: Any) -> None:
        compiled.zero_grad()
        compiled(ids, use_cache=False).last_hidden_state.sum().backward()

    model, ids = make_model(layers).model.train(), token_ids(1, tokens)
    stock, patched = (
        partial(step, torch.compile(each, fullgraph=True)) for each in (model, patched_twin(model))
    )
    compare(f"compiled training, {layers} layers, {tokens} tokens", stock, patched, calls=2)
    print(f"  {own_share(patched)}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=32, help="decoder layers")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16], help="sequences to decode at once")
    parser.add_argument("--context", type=int, default=512, help="tokens in each sequence's cache")
    parser.add_argument("--prefill", type=int, default=2048, help="tokens of the prefill and of training")
    parser.add_argument("--tokens", default="1,16", help="token counts to tune first, or none")
    parser.add_argument("--mode", default="mixed", help="the timing mode to tune in")
    parser.add_argument("--training-layers", type=int, default=0, help="also time a compiled training step")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and a PyTorch built for CUDA")
    torch.manual_seed(0)
    stock = make_model(arguments.layers)
    models = [stock, patched_twin(stock)]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {arguments.layers} layers")
    if arguments.tokens != "none":
        start = time.perf_counter()
        rows = tilehound.tune(stock, tokens=arguments.tokens, mode=arguments.mode)
        print(f"tuned {len(rows)} problems in {time.perf_counter() - start:.0f} s")
        for row in rows:
            print("  {m}x{n}x{k}: {tilehound_us:.1f} us, cuBLAS {cublas_us:.1f} us".format(**row))

    print(f"{'':<42}{'stock us':>10}{'patched us':>11}{'speedup':>9}  quartiles")
    with torch.no_grad():
        for batch in arguments.batches:
            compare_host_time(batch)
            compare_decoding(models, batch, arguments.context)
        ids = token_ids(1, arguments.prefill)
        prefills = [partial(model, ids, use_cache=False, logits_to_keep=1) for model in models]
        compare(f"prefill of {arguments.prefill} tokens, eager", prefills[0], prefills[1], calls=1)
        print(f"  {own_share(prefills[1])}")
        compare_logits(models, arguments.batches, arguments.context)
    if arguments.training_layers:
        compare_training(arguments.training_layers, arguments.prefill)


if __name__ == "__main__":
    main()
