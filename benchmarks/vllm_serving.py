#!/usr/bin/env python3
"""vLLM with TILEHOUND_VLLM=1 against stock vLLM. Each engine has a process of its own.

`speed` uses dummy weights. A decoding step is the difference between two generation lengths, after prompts of
1,024 tokens that stay in the prefix cache. Times are medians of rounds in which the engines take turns. If
the GPU cannot hold both, one runs after the other.

`accuracy` takes a model's folder. It compares the log-probability of each generated token with that which
transformers gives it in fp32. It fails if the plugin's mean error is over twice stock's, or if a run had no
hit in the prefix cache, no preemption, or no accepted speculation where that is on.

`start-up` runs `vllm serve` on loopback from empty caches, and has it answer an OpenAI client. It needs the
GPU to itself.
"""

import argparse
import contextlib
import itertools
import json
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rows import report
from vllm_engines import (
    MODELS,
    QUANTISATIONS,
    Engine,
    Prompts,
    add_tokenizer,
    bytes_of,
    cold_start,
    dummy_model,
)

CONTEXT, PREFILL = 1024, 8192
CACHED_TOKENS = 80 << 10  # The prompts of batch 64 and their new tokens take 72 Ki.
OVERHEAD = 5 << 30  # An engine's bytes beside its weights and cache.
DUMMY_OPTIONS = {"load_format": "dummy", "max_model_len": PREFILL + 256}
SPEED_OPTIONS = DUMMY_OPTIONS | {
    "max_num_batched_tokens": PREFILL, "max_num_seqs": 256, "gpu_memory_utilization": 0.03,
}  # fmt: skip
PAGE = 64  # vLLM's, on Hopper. Only whole pages are shared.
ACCURACY_OPTIONS = {
    "max_model_len": 512, "max_num_batched_tokens": 256, "max_num_seqs": 64, "num_gpu_blocks_override": 32,
    "block_size": PAGE, "kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.03,
    "disable_log_stats": False,
}  # fmt: skip
ACCURACY_TOKENS = 48
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}


def random_prompts(lengths: Sequence[int], seed: object) -> Prompts:
    generator = random.Random(str(seed))
    return [generator.choices(range(1000, 30000), k=length) for length in lengths]


def mixed_requests(seed: int) -> tuple[Prompts, list[int]]:
    """256, with one of four prefixes of 128 tokens, 32 to 1,024 tokens of their own, and 16 to 256 new
    ones."""
    generator, prefixes = random.Random(0), random_prompts([128] * 4, ("prefixes", seed))

    def lengths(least: int, most: int) -> list[int]:
        return [round(math.exp(generator.uniform(math.log(least), math.log(most)))) for _ in range(256)]

    prompts = random_prompts(lengths(32, 1024), ("requests", seed))
    return [generator.choice(prefixes) + each for each in prompts], lengths(16, 256)


class Work(NamedTuple):
    rows: tuple[str, ...]
    measure: Callable[[Engine, int], Sequence[float]]  # In a given round, a figure for each row.


def _step(batch: int) -> Work:
    prompts = random_prompts([CONTEXT] * batch, "step")

    def measure(engine: Engine, turn: int) -> list[float]:
        if turn == 0:
            engine("milliseconds", prompts, 1)  # So that the warm-up, too, finds them cached.
        return [engine("step", prompts)]

    return Work((f"a step at batch {batch}, ms",), measure)


WORKS = {str(batch): _step(batch) for batch in (1, 16, 64)} | {
    "prefill": Work(
        (f"a prefill of {PREFILL:,} tokens, ms",),
        lambda engine, turn: [engine("milliseconds", random_prompts([PREFILL], turn), 1)],
    ),
    "mixed": Work(
        ("256 mixed requests, new tokens a second", "their 99th percentile to the first token, ms"),
        lambda engine, turn: engine("serve", *mixed_requests(turn)),
    ),
}


def _show(work: str, stock: Sequence[float], own: Sequence[float], more_is_better: bool = False) -> None:
    cells = [f"{statistics.median(each):.5g} ({min(each):.5g} to {max(each):.5g})" for each in (stock, own)]
    ratio = statistics.median(stock) / statistics.median(own)
    print(f"| {work} | {' | '.join(cells)} | {1 / ratio if more_is_better else ratio:.2f} |", flush=True)
    report(work.rpartition(", ")[0], own, {"stock vLLM": stock}, "tokens/s" if more_is_better else "ms")


def _started(stack: contextlib.ExitStack, model: str, plugin: str, options: dict[str, Any]) -> Engine:
    return stack.enter_context(contextlib.closing(Engine(model, plugin, options)))


def _gpu_bytes() -> int:
    import torch

    return int(torch.cuda.get_device_properties(0).total_memory)


def speed(arguments: argparse.Namespace) -> None:
    model = dummy_model(arguments.model, arguments.quantisation, arguments.layers)
    weights, of_token = bytes_of(model)
    options = SPEED_OPTIONS | {"kv_cache_memory_bytes": CACHED_TOKENS * of_token} | arguments.options
    sides = "0", arguments.parts
    fit_together = 2 * (weights + options["kv_cache_memory_bytes"] + OVERHEAD) <= _gpu_bytes()
    print("The engines take turns." if fit_together else "The engines run one after the other.")
    figures: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for plugins in [sides] if fit_together else [sides[:1], sides[1:]]:
        with contextlib.ExitStack() as stack:
            engines = [_started(stack, model, plugin, options) for plugin in plugins]
            for engine in engines:
                engine.facts()
            if has_both := plugins[-1] == arguments.parts:
                print("| Work | Stock | tilehound | Speedup |\n| --- | --- | --- | --- |")
            for work in (WORKS[name] for name in dict.fromkeys(arguments.works)):
                for turn, engine in itertools.product(range(arguments.rounds + 1), engines):
                    for row, figure in zip(work.rows, work.measure(engine, turn), strict=True):
                        figures[row, engine.plugin].append(figure)
                for row in work.rows if has_both else ():
                    # vLLM compiles some kernels at their first use, so the first round is a warm-up.
                    stock, own = (figures[row, each][1:] for each in sides)
                    _show(row, stock, own, more_is_better=row.endswith("a second"))
            engines[-1].facts()


def shared_prompts(tokens: list[int]) -> Prompts:
    """48 passages, of which every four share two pages. The last of them has only one token of its own."""
    return [
        tokens[at // 4 * 500 :][: 2 * PAGE] + tokens[at * 300 :][: 1 if at % 4 == 3 else 5 + 5 * at]
        for at in range(48)
    ]


def text_prompts(folder: str) -> Prompts:
    """From this project's documentation."""
    import transformers

    pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    text = " ".join(page.read_text(encoding="utf-8") for page in pages)
    return shared_prompts(transformers.AutoTokenizer.from_pretrained(folder).encode(text))


def errors(reference: Any, prompts: Prompts, continuations: list[list[tuple[int, float]]]) -> list[float]:
    """Of each new token's log-probability."""
    import torch

    found = []
    for prompt, continuation in zip(prompts, continuations, strict=True):
        tokens, theirs = (
            torch.tensor(each, device=reference.device) for each in zip(*continuation, strict=True)
        )
        with torch.no_grad():
            logits = reference(torch.cat([tokens.new_tensor(prompt), tokens])[None, :-1]).logits[
                0, -len(tokens) :
            ]
        found += (logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0] - theirs).abs().tolist()
    return found


def accuracy(arguments: argparse.Namespace) -> None:
    import torch
    import transformers

    lines, faults, counts = (
        [],
        [],
        ["prefix_cache_hits", "num_preemptions", "spec_decode_num_accepted_tokens"],
    )
    with contextlib.ExitStack() as stack:
        pairs = {
            label: [
                _started(stack, arguments.model, plugin, ACCURACY_OPTIONS | options | arguments.options)
                for plugin in ("0", arguments.parts)
            ]
            for label, options in (("", {}), (" with n-gram speculation", NGRAM))
        }
        prompts = text_prompts(arguments.model)
        reference = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        reference.cuda()
        for label, engines in pairs.items():
            means = []
            for name, engine in zip((f"stock{label}", f"tilehound{label}"), engines, strict=True):
                found = errors(reference, prompts, engine("continuations", prompts, ACCURACY_TOKENS))
                facts = engine.facts()
                means.append(statistics.fmean(found))
                cells = [
                    name,
                    f"{means[-1]:.5f}",
                    f"{max(found):.4f}",
                    *(f"{facts[each]:.0f}" for each in counts),
                ]
                lines.append(f"| {' | '.join(cells)} |")
                faults += [f"{name}: {each} is 0" for each in counts[: 2 + bool(label)] if not facts[each]]
            if not means[1] <= 2 * means[0]:
                faults.append(f"tilehound{label}: the mean error is over twice stock's")
    print("| Engine | Mean | Largest | Tokens from the prefix cache | Preemptions | Accepted drafts |")
    print("| --- " * 6 + "|", *lines, sep="\n")
    if faults:
        raise SystemExit("\n".join(faults))


def start_up(arguments: argparse.Namespace) -> None:
    add_tokenizer(model := dummy_model(arguments.model, arguments.quantisation, arguments.layers))
    # The first also waits for its files to be read from the disk, so that is the plugin.
    own, stock = (
        cold_start(model, each, DUMMY_OPTIONS | arguments.options) for each in (arguments.parts, "0")
    )
    print("Both answered an OpenAI client.\n| | Stock | tilehound | Change |\n| --- | --- | --- | --- |")
    print(f"| start-up, s | {stock[0]:.0f} | {own[0]:.0f} | {own[0] - stock[0]:+.0f} |")
    print(f"| KV cache, tokens | {stock[1]:,} | {own[1]:,} | {own[1] / stock[1] - 1:+.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    timed, checked, served = map(commands.add_parser, ("speed", "accuracy", "start-up"))
    for command in (timed, served):
        command.add_argument("model", choices=MODELS)
        command.add_argument("--quantisation", choices=QUANTISATIONS)
        command.add_argument("--layers", type=int, help="cuts the model")
    timed.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS), help="a number is a batch")
    timed.add_argument("--rounds", type=int, default=3)
    checked.add_argument("model", help="a folder")
    for command, run in ((timed, speed), (checked, accuracy), (served, start_up)):
        command.add_argument("--parts", default="1", help="the value of TILEHOUND_VLLM")
        command.add_argument("--options", type=json.loads, default={}, help="more of vllm.LLM's, as JSON")
        command.set_defaults(run=run)
    arguments = parser.parse_args()
    if arguments.parts == "0":
        parser.error("--parts 0 would compare stock vLLM with itself")
    arguments.run(arguments)


if __name__ == "__main__":
    main()
