#!/usr/bin/env python3
"""Stock PyTorch against tilehound.patch and `tilehound run`, on a transformers model of Llama 3.1 8B's shape.

The weights are random, in bf16. Stock and patched share them; `run` is a second process with equal ones. They
take turns on the GPU. `unfused` is patch without its fusing of gated MLPs. It needs about 55 GB of GPU
memory, most of it for the fp32 reference.
"""

import argparse
import copy
import ctypes
import pickle
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from rows import report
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
NAMES = ("stock", "unfused", "patch", "run")


def make_model(layers: int) -> Any:
    # Under a name that transformers does not know, attention gets no mask, and a step needs no host work.
    transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
    config = transformers.LlamaConfig(**SHAPE, num_hidden_layers=layers, max_position_embeddings=131072)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="unmasked"
        )
    return model.eval()


def patched_twin(model: nn.Module, fuse: bool = True) -> Any:
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    return tilehound.patch(twin, fuse=fuse)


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


# Each gives the process's GEMMs so far: those on own kernels, and all.
def patch_counts() -> tuple[int, int]:
    stats = tilehound.stats()
    return stats["own"], stats["own"] + stats["fallback"]


def drop_in_counts() -> tuple[int, int]:
    own, total = ctypes.c_uint64(), ctypes.c_uint64()
    ctypes.CDLL(None).tilehound_dropin_counts(ctypes.byref(own), ctypes.byref(total))
    return own.value, total.value


class Case(NamedTuple):
    kind: str  # A method of Contestant.
    tokens: int
    graph: bool = False
    calls: int = 1  # In one timing.
    wait: bool = True  # Otherwise only the host is timed.


class Contestant:
    """One way to run the model, with one case loaded at a time."""

    def __init__(
        self,
        model: Any,
        context: int,
        counts: Callable[[], tuple[int, int]] = patch_counts,
        linear: Callable[..., Tensor] = nn.functional.linear,
    ) -> None:
        self.model, self.context, self.counts, self.linear = model, context, counts, linear
        self.work: Work = tuple
        self.graph: torch.cuda.CUDAGraph | None = None

    def step(self, batch: int) -> Callable[[], Tensor]:
        return decode_step(self.model, batch, self.context)

    def layers(self, batch: int) -> Work:
        return linear_layers_of(self.model, self.step(batch))

    def prefill(self, tokens: int) -> Work:
        return partial(self.model, token_ids(1, tokens), use_cache=False, logits_to_keep=1)

    def one_linear(self, batch: int) -> Work:
        weight = self.model.model.layers[0].self_attn.o_proj.weight
        return partial(self.linear, weight[:batch].clone(), weight)

    def training(self, tokens: int) -> Work:
        compiled: Any = torch.compile(self.model, fullgraph=True)
        ids = token_ids(1, tokens)

        def step() -> None:
            compiled.zero_grad()
            with torch.enable_grad():
                compiled(ids, use_cache=False).last_hidden_state.sum().backward()

        return step

    def logits(self, batch: int) -> Tensor:
        return self.step(batch)().float().cpu()

    def load(self, case: Case) -> str:
        """Returns how many of its GEMMs are on own kernels. For a graph, those are the captured ones."""
        self.graph, self.work = None, getattr(self, case.kind)(case.tokens)
        self.work()
        before = self.counts()
        if case.graph:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.work()
        else:
            self.work()
        own, total = (now - then for now, then in zip(self.counts(), before, strict=True))
        torch.cuda.synchronize()
        return f"{own}/{total}"

    def microseconds(self, case: Case) -> float:
        work = self.work if self.graph is None else self.graph.replay
        work()  # Untimed, because the GPU may have to change over from the other process.
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(case.calls):
            work()
        if case.wait:
            torch.cuda.synchronize()
        elapsed = time.perf_counter() - start
        torch.cuda.synchronize()
        return elapsed * 1e6 / case.calls


class Remote:
    """A Contestant in another process, which is idle but for the calls that it gets."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.replies = connection, connection.makefile("rb")

    def __getattr__(self, method: str) -> Callable[[object], Any]:
        def call(argument: object) -> Any:
            try:
                self.connection.sendall(pickle.dumps((method, argument)))
                return pickle.load(self.replies)
            except (EOFError, ConnectionError):
                raise SystemExit("the process under `tilehound run` has ended; its error is above") from None

        return call


def answer(connection: socket.socket, layers: int, context: int) -> None:
    """The other end of a Remote. It leaves the GPU alone until the first call."""
    requests, contestant = connection.makefile("rb"), None
    while requests.peek(1):
        method, argument = pickle.load(requests)
        contestant = contestant or Contestant(make_model(layers), context, drop_in_counts)
        connection.sendall(pickle.dumps(getattr(contestant, method)(argument)))


@contextmanager
def under_run(mode: str) -> Iterator[Remote]:
    ours, theirs = socket.socketpair()
    program = [sys.executable, *sys.argv, "--answer", str(theirs.fileno())]
    command = [sys.executable, "-m", "tilehound", "run", "--mode", mode, "--", *program]
    with subprocess.Popen(command, pass_fds=[theirs.fileno()]), ours:
        theirs.close()
        try:
            yield Remote(ours)
        finally:
            ours.shutdown(socket.SHUT_RDWR)


def compare(name: str, contestants: list[Any], case: Case, rounds: int) -> None:
    """Prints medians over rounds that rotate the order. The first contestant is stock PyTorch."""
    shares = [each.load(case) for each in contestants]
    times: list[list[float]] = [[] for _ in contestants]
    for turn in range(rounds):
        for place in range(len(contestants)):
            side = (turn + place) % len(contestants)
            times[side].append(contestants[side].microseconds(case))
    line = f"{name:<44}{statistics.median(times[0]):>10.1f}"
    for share, own in zip(shares[1:], times[1:], strict=True):
        low, middle, high = statistics.quantiles([x / y for x, y in zip(times[0], own, strict=True)])
        line += f"  |{statistics.median(own):>10.1f}{middle:>8.3f}  {low:.3f} to {high:.3f}{share:>10}"
    print(line, flush=True)
    if case.kind in ("step", "prefill"):
        report(name, times[NAMES.index("patch")], {"stock PyTorch": times[0]})


def compare_logits(contestants: list[Any], batches: list[int], context: int) -> None:
    reference = Contestant(copy.deepcopy(contestants[0].model).float(), context)
    exact = {batch: reference.logits(batch) for batch in batches}
    del reference
    torch.cuda.empty_cache()  # The other process needs the room.
    for batch, truth in exact.items():
        errors = [(each.logits(batch) - truth).norm() / truth.norm() for each in contestants]
        text = ", ".join(f"{name} {error:.5f}" for name, error in zip(NAMES, errors, strict=True))
        print(f"batch {batch}, logits' relative error against fp32: {text}", flush=True)


def inference_cases(arguments: argparse.Namespace) -> Iterator[tuple[str, Case]]:
    for batch in arguments.batches:
        yield f"batch {batch}, graph, linear layers", Case("layers", batch, True, 4)
    for batch in (*arguments.batches, *arguments.untuned):
        label = f"batch {batch}" + (" (not tuned)" if batch in arguments.untuned else "")
        yield f"{label}, graph, whole step", Case("step", batch, True, 3)
        yield f"{label}, eager, whole step", Case("step", batch)
    yield f"prefill of {arguments.prefill} tokens, eager", Case("prefill", arguments.prefill)
    # The calls of a timing fit the stream's queue, so the host never waits for the GPU.
    for batch in (*arguments.batches, *arguments.untuned[-1:]):
        yield f"batch {batch}, host time of one linear", Case("one_linear", batch, calls=200, wait=False)


def print_heading(names: tuple[str, ...]) -> None:
    columns = "".join(f"  |{name + ' us':>10} speedup  {'quartiles':<14} own GEMMs" for name in names)
    print(f"{'':<44}{'stock us':>10}{columns}")


def compare_inference(remote: Remote, arguments: argparse.Namespace) -> None:
    model = make_model(arguments.layers)
    if arguments.tokens != "none":
        tune(model, tokens=arguments.tokens, mode=arguments.mode)
    twins = (patched_twin(model, fuse) for fuse in (False, True))
    patched = (Contestant(twin, arguments.context, linear=tilehound.linear) for twin in twins)
    contestants = [Contestant(model, arguments.context), *patched, remote]
    compare_logits(contestants, arguments.batches, arguments.context)
    print_heading(NAMES[1:])
    for name, case in inference_cases(arguments):
        if re.search(arguments.only, name):
            bound_by_host = case.kind == "step" and not case.graph
            compare(name, contestants, case, arguments.eager_rounds if bound_by_host else arguments.rounds)


def compare_training(arguments: argparse.Namespace) -> None:
    layers, tokens = arguments.training_layers, arguments.prefill
    model = make_model(layers).model.train()
    if arguments.tokens != "none":
        tune(model, tokens=tokens, mode=arguments.mode, training=True)
    contestants = [Contestant(model, 0), Contestant(patched_twin(model), 0)]
    print_heading(("patch",))
    name = f"compiled training, {layers} layers, {tokens} tokens"
    compare(name, contestants, Case("training", tokens, calls=2), arguments.rounds)


def tune(model: nn.Module, **options: object) -> None:
    start = time.perf_counter()
    rows = tilehound.tune(model, **options)
    print(f"tuned {len(rows)} problems in {time.perf_counter() - start:.0f} s")
    for row in rows:
        text = (
            "  {m}x{n}x{k} {layout} {epilogue}: {tilehound_us:.1f} us, {speedup:.3f} times as fast as cuBLAS"
        )
        print(text.format(**row), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=32, help="decoder layers")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16], help="sequences to decode at once")
    parser.add_argument("--untuned", type=int, nargs="*", default=[5, 24], help="batches not among --tokens")
    parser.add_argument("--context", type=int, default=512, help="tokens in each sequence's cache")
    parser.add_argument("--prefill", type=int, default=2048, help="tokens of the prefill and of training")
    parser.add_argument("--tokens", default="1,16", help="token counts to tune first, or none")
    parser.add_argument("--mode", default="mixed", help="the timing mode to tune in")
    parser.add_argument("--only", default="", help="a regular expression that picks inference cases by name")
    parser.add_argument("--rounds", type=int, default=15, help="timings of each contestant in a case")
    parser.add_argument(
        "--eager-rounds", type=int, default=48, help="the same in eager decoding, which is noisy"
    )
    parser.add_argument("--training-layers", type=int, default=0, help="also time a compiled training step")
    parser.add_argument(
        "--answer", type=int, help=argparse.SUPPRESS
    )  # The socket of the process under `run`.
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    if arguments.answer is not None:
        return answer(socket.socket(fileno=arguments.answer), arguments.layers, arguments.context)
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and a PyTorch built for CUDA")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {arguments.layers} layers")
    with under_run(arguments.mode) as remote:
        compare_inference(remote, arguments)
    if arguments.training_layers:
        compare_training(arguments)


if __name__ == "__main__":
    main()
