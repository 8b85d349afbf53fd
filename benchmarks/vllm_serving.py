#!/usr/bin/env python3
"""vLLM with TILEHOUND_VLLM=1 against stock vLLM. Each engine has a process of its own, and they take turns.

`speed` uses dummy weights. A decoding step is the difference between two generation lengths, after prompts of
1,024 tokens that stay in the prefix cache. Times are medians of alternating rounds.

`accuracy` takes a model's folder. It compares the log-probability of each generated token with that which
transformers gives it in fp32. The prompts share prefixes, and the cache is so small that requests are
preempted.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rows import report

Prompts = list[list[int]]

_LLAMA: dict[str, Any] = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 128256}
_LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8}
MODELS: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "llama-3.2-1b": _LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "qwen3-30b-a3b": {
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151936,
        "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 4,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True,
    },
}  # fmt: skip
QUANTISATIONS: dict[str, dict[str, Any]] = {
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "fp8-block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}
CONTEXT, PREFILL = 1024, 8192
SHORT, LONG = 8, 72  # New tokens.
SPEED_OPTIONS = {
    "load_format": "dummy", "max_model_len": PREFILL + 256, "max_num_batched_tokens": PREFILL,
    "max_num_seqs": 256, "kv_cache_memory_bytes": 10 << 30, "gpu_memory_utilization": 0.2,
}  # fmt: skip
ACCURACY_OPTIONS = {
    "max_model_len": 512, "max_num_batched_tokens": 256, "max_num_seqs": 64, "num_gpu_blocks_override": 48,
    "kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.03, "disable_log_stats": False,
}  # fmt: skip
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}


class Counts:
    """vLLM adds this to its worker."""

    def tilehound_counts(self) -> dict[str, int]:
        import tilehound

        return {name: count for name, count in tilehound.stats().items() if count}


class Server:
    """What an engine's process can be asked for."""

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        start = time.perf_counter()
        import vllm

        extension = {"worker_extension_cls": f"{Path(__file__).stem}.Counts"}
        self._vllm, self.llm = vllm, vllm.LLM(model, skip_tokenizer_init=True, **extension | options)
        self._start_up = time.perf_counter() - start

    def close(self) -> None:
        """This process could not end before vLLM's own has."""
        self.llm.llm_engine.engine_core.shutdown()

    def facts(self) -> dict[str, Any]:
        cache = self.llm.llm_engine.vllm_config.cache_config
        facts = {"start-up, s": round(self._start_up), "cache pages": cache.num_gpu_blocks}
        if self.llm.llm_engine.log_stats:
            metrics = {each.name: each for each in self.llm.get_metrics()}
            for name in ("num_preemptions", "prefix_cache_hits", "spec_decode_num_accepted_tokens"):
                facts[name] = getattr(metrics.get(f"vllm:{name}"), "value", 0)
        return facts | dict(self.llm.collective_rpc("tilehound_counts")[0])

    def _greedy(self, tokens: int, **options: Any) -> Any:
        return self._vllm.SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options
        )

    def _generate(self, prompts: Prompts, parameters: Any) -> list[Any]:
        requests = [{"prompt_token_ids": each} for each in prompts]
        return [each.outputs[0] for each in self.llm.generate(requests, parameters, use_tqdm=False)]

    def milliseconds(self, prompts: Prompts, tokens: int) -> float:
        start = time.perf_counter()
        self._generate(prompts, self._greedy(tokens))
        return (time.perf_counter() - start) * 1e3

    def step(self, prompts: Prompts) -> float:
        short = self.milliseconds(prompts, SHORT)
        return (self.milliseconds(prompts, LONG) - short) / (LONG - SHORT)

    def serve(self, prompts: Prompts, lengths: Sequence[int]) -> tuple[float, float]:
        """All arrive at once. New tokens a second, and the 99th percentile of ms to the first token."""
        engine, start = self.llm.llm_engine, time.perf_counter()
        firsts: dict[str, float] = {}
        for number, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
            engine.add_request(f"{start}-{number}", {"prompt_token_ids": prompt}, self._greedy(length))
        while engine.has_unfinished_requests():
            for output in engine.step():
                firsts.setdefault(output.request_id, (time.perf_counter() - start) * 1e3)
        rate = sum(lengths) / (time.perf_counter() - start)
        return rate, statistics.quantiles(firsts.values(), n=100, method="inclusive")[-1]

    def continuations(self, prompts: Prompts, tokens: int) -> list[list[tuple[int, float]]]:
        """Each new token, and its log-probability."""
        return [
            [
                (token, of_token[token].logprob)
                for token, of_token in zip(each.token_ids, each.logprobs, strict=True)
            ]
            for each in self._generate(prompts, self._greedy(tokens, logprobs=0))
        ]


def _answer(pipe: Any, server: type[Server], model: str, plugin: str, options: dict[str, Any]) -> None:
    os.environ["TILEHOUND_VLLM"] = plugin
    try:
        with contextlib.closing(server(model, options)) as started:
            while (request := pipe.recv()) is not None:
                pipe.send(getattr(started, request[0])(*request[1:]))
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


class Engine:
    """A Server in another process, which starts while this one goes on."""

    def __init__(
        self, model: str, plugin: str, options: dict[str, Any], server: type[Server] = Server
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_answer, args=(theirs, server, model, plugin, options))
        self._process.start()
        theirs.close()

    def __call__(self, method: str, *arguments: object) -> Any:
        self._pipe.send((method, *arguments))
        if isinstance(result := self._pipe.recv(), RuntimeError):
            raise result
        return result

    def close(self) -> None:
        with contextlib.suppress(OSError):  # It has failed.
            self._pipe.send(None)
        self._process.join()


def dummy_model(name: str, quantisation: str | None = None, layers: int | None = None) -> str:
    """A folder with its config."""
    config = MODELS[name] | {"dtype": "bfloat16", "max_position_embeddings": 32768}
    config |= {"num_hidden_layers": layers} if layers else {}
    config |= {"quantization_config": QUANTISATIONS[quantisation]} if quantisation else {}
    folder = tempfile.mkdtemp(prefix=name)
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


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


def _show(work: str, stock: Sequence[float], own: Sequence[float], more_is_better: bool = False) -> None:
    cells = [f"{statistics.median(each):.5g} ({min(each):.5g} to {max(each):.5g})" for each in (stock, own)]
    ratio = statistics.median(stock) / statistics.median(own)
    print(f"| {work} | {' | '.join(cells)} | {1 / ratio if more_is_better else ratio:.2f} |", flush=True)
    report(work.rpartition(", ")[0], own, {"stock vLLM": stock}, "tokens/s" if more_is_better else "ms")


def _in_turn(engines: Sequence[Engine], rounds: int, work: Callable[[Engine, int], Any]) -> list[Any]:
    return list(zip(*([work(engine, turn) for engine in engines] for turn in range(rounds)), strict=True))


def compare_steps(engines: Sequence[Engine], batch: int, rounds: int) -> None:
    prompts = random_prompts([CONTEXT] * batch, "step")
    for engine in engines:
        engine("milliseconds", prompts, SHORT)
    _show(
        f"a step at batch {batch}, ms", *_in_turn(engines, rounds, lambda engine, _: engine("step", prompts))
    )


def compare_prefills(engines: Sequence[Engine], rounds: int) -> None:
    times = _in_turn(
        engines, rounds + 1, lambda engine, turn: engine("milliseconds", random_prompts([PREFILL], turn), 1)
    )
    _show(f"a prefill of {PREFILL:,} tokens, ms", times[0][1:], times[1][1:])


def compare_serving(engines: Sequence[Engine], rounds: int) -> None:
    results = _in_turn(engines, rounds, lambda engine, turn: engine("serve", *mixed_requests(turn)))
    (stock_rates, stock_waits), (rates, waits) = (zip(*each, strict=True) for each in results)
    _show("256 mixed requests, new tokens a second", stock_rates, rates, more_is_better=True)
    _show("their 99th percentile to the first token, ms", stock_waits, waits)


def text_prompts(folder: str) -> Prompts:
    """48 passages of this project's documentation, of which every four share their first page."""
    import transformers

    pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(" ".join(map(Path.read_text, pages)))
    return [tokens[at // 4 * 500 :][:80] + tokens[at * 300 :][: 5 + 5 * at] for at in range(48)]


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


def speed(arguments: argparse.Namespace) -> None:
    model = dummy_model(arguments.model, arguments.quantisation, arguments.layers)
    engines = [Engine(model, plugin, SPEED_OPTIONS | arguments.options) for plugin in ("0", arguments.parts)]
    try:
        print(*(engine("facts") for engine in engines), sep="\n")
        print("| Work | Stock | tilehound | Speedup |\n| --- | --- | --- | --- |")
        for batch in (1, 16, 64):
            compare_steps(engines, batch, arguments.rounds)
        compare_prefills(engines, arguments.rounds)
        compare_serving(engines, arguments.rounds)
        print(engines[1]("facts"))
    finally:
        for engine in engines:
            engine.close()


def accuracy(arguments: argparse.Namespace) -> None:
    import torch
    import transformers

    prompts = text_prompts(arguments.model)
    reference = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).cuda()
    for label, options in (("", {}), (", n-gram speculation", NGRAM)):
        for name, plugin in (("stock", "0"), ("tilehound", arguments.parts)):
            engine = Engine(arguments.model, plugin, ACCURACY_OPTIONS | options | arguments.options)
            try:
                found = errors(reference, prompts, engine("continuations", prompts, 48))
                print(
                    f"{name}{label}: mean {statistics.mean(found):.5f}, most {max(found):.4f}",
                    engine("facts"),
                )
            finally:
                engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    timed, checked = commands.add_parser("speed"), commands.add_parser("accuracy")
    timed.add_argument("model", choices=MODELS)
    timed.add_argument("--quantisation", choices=QUANTISATIONS)
    timed.add_argument("--layers", type=int, help="cuts the model, so that two fit the GPU")
    timed.add_argument("--rounds", type=int, default=3)
    checked.add_argument("model", help="a folder")
    for command, run in ((timed, speed), (checked, accuracy)):
        command.add_argument("--parts", default="1", help="the value of TILEHOUND_VLLM")
        command.add_argument("--options", type=json.loads, default={}, help="more of vllm.LLM's, as JSON")
        command.set_defaults(run=run)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
