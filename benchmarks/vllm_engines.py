"""The engines that vllm_serving.py compares, each in a process of its own, and their dummy models."""

import contextlib
import json
import multiprocessing
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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
SHORT, LONG = 8, 72  # New tokens.
_LOOPBACK = "127.0.0.1"
# By default vLLM sends usage statistics, and listens on the address that it finds for this host.
_PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": _LOOPBACK,
    "MASTER_ADDR": _LOOPBACK, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "no_proxy": _LOOPBACK,
}  # fmt: skip
_CACHES = (
    "XDG_CACHE_HOME", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH",
    "FLASHINFER_WORKSPACE_BASE",
)  # fmt: skip
_LONGEST_START = 900  # Seconds.


class Counts:
    """vLLM adds this to its worker."""

    def tilehound_counts(self) -> dict[str, Any]:
        import tilehound

        counts = {name: count for name, count in tilehound.stats().items() if count}
        takeover = getattr(self, "tilehound", None)
        return counts if takeover is None else counts | {"report": takeover.report()}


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
    os.environ |= _PRIVATE | {"TILEHOUND_VLLM": plugin}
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
        self.plugin = plugin

    def __call__(self, method: str, *arguments: object) -> Any:
        self._pipe.send((method, *arguments))
        if isinstance(result := self._pipe.recv(), RuntimeError):
            raise result
        return result

    def facts(self) -> dict[str, Any]:
        """Prints them too, with the plugin's account of what runs where."""
        facts: dict[str, Any] = self("facts")
        report = facts.pop("report", "")
        print(f"TILEHOUND_VLLM={self.plugin}: {facts}", *[report] * bool(report), sep="\n", flush=True)
        if self.plugin != "0" and not report:
            raise SystemExit("vLLM runs without the plugin; is tilehound installed beside it?")
        return facts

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


def bytes_of(folder: str) -> tuple[int, int]:
    """About those of a dummy model's weights, before any quantisation, and those of a cached token."""
    config = json.loads(Path(folder, "config.json").read_text())
    hidden, layers, heads = (
        config[each] for each in ("hidden_size", "num_hidden_layers", "num_attention_heads")
    )
    size = config.get("head_dim", hidden // heads)
    keys = config["num_key_value_heads"] * size
    width = config.get("num_experts", 1) * config.get("moe_intermediate_size", config["intermediate_size"])
    rows = layers * (2 * heads * size + 2 * keys + 3 * width) + 2 * config["vocab_size"]
    return 2 * rows * hidden, 4 * layers * keys


def add_tokenizer(folder: str) -> None:
    """Its words are w0, w1 and so on."""
    import tokenizers
    import transformers

    count = json.loads(Path(folder, "config.json").read_text())["vocab_size"]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(count)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(folder)


def _wait_for(server: subprocess.Popen[bytes], url: str) -> None:
    deadline = time.monotonic() + _LONGEST_START
    while server.poll() is None and time.monotonic() < deadline:
        try:
            with urllib.request.urlopen(url, timeout=5):
                return
        except OSError:
            time.sleep(0.2)
    raise SystemExit("vllm serve has not started; its log is above")


def cold_start(model: str, plugin: str, options: dict[str, Any]) -> tuple[float, int]:
    """The seconds until `vllm serve` is ready, from empty caches, and the tokens that its KV cache holds.

    It must then answer an OpenAI client.
    """
    import openai  # type: ignore[import-not-found, unused-ignore]

    os.environ |= _PRIVATE
    with socket.create_server((_LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://{_LOOPBACK}:{port}"
    words = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    for name, value in (options | {"host": _LOOPBACK, "port": port}).items():
        flag = "no-" * (value is False) + name.replace("_", "-")
        text = value if isinstance(value, str) else json.dumps(value)
        words += [f"--{flag}"] if isinstance(value, bool) else [f"--{flag}", text]
    with tempfile.TemporaryDirectory() as empty:
        variables = os.environ | {name: f"{empty}/{name}" for name in _CACHES} | {"TILEHOUND_VLLM": plugin}
        start = time.perf_counter()
        with subprocess.Popen(words, env=variables) as server:
            try:
                _wait_for(server, f"{url}/health")
                seconds = time.perf_counter() - start
                answer = openai.OpenAI(base_url=f"{url}/v1", api_key="none").completions.create(
                    model=model,
                    prompt="w5 w6",
                    max_tokens=SHORT,
                    temperature=0,
                    extra_body={"ignore_eos": True},
                )
                with urllib.request.urlopen(f"{url}/metrics") as page:
                    labels = re.findall(r"^vllm:cache_config_info{(.*)}", page.read().decode(), re.MULTILINE)
            finally:
                server.terminate()
    if answer.usage is None or answer.usage.completion_tokens != SHORT:
        raise SystemExit(f"vllm serve was asked for {SHORT} tokens, and answered {answer}")
    cache = dict(re.findall(r'(\w+)="([^"]*)"', labels[0]))
    return seconds, int(cache["num_gpu_blocks"]) * int(cache["block_size"])
