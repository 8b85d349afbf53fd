"""What test_vllm.py runs in its second process: small random models, served by vLLM and by transformers."""

import copy
import gc
import importlib
import os
import sys
import tempfile
import weakref
from collections import Counter
from dataclasses import replace
from functools import cache
from importlib.metadata import EntryPoint
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import vllm_host as host  # isort: split

import numpy
import safetensors.torch
import tomllib
import torch
import transformers
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.config import set_current_vllm_config
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.expert_substitution import SubstitutedRoutedExperts
from vllm.model_executor.layers.fused_moe.experts.flashinfer_cutedsl_sm90_moe import (
    FlashInferCuteDSLSm90Experts,
)
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors as compressed
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.platforms import PlatformEnum, resolve_current_platform_cls_qualname
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm_checkpoints import COMPRESSED, INT4, QUANTISATIONS, SIZES, checkpoint, saved_model

from tilehound import _gpus
from tilehound._vllm import gates, preparing, products, step

# Each sequence's new tokens, the rows of padding, and the kind of graph.
BATCHES = (
    ((35, 14), 0, "NONE"),
    ((1, 1), 0, "FULL"),
    ((1, 3, 20), 1, "PIECEWISE"),
    ((1, 1, 1), 0, "PIECEWISE"),
    ((1, 1, 1), 1, "FULL"),
    ((2, 2), 0, "FULL"),
    ((1,), 0, "FULL"),
)


def serve(kind, settings, options, quantisation=None, is_worthwhile=True, batches=BATCHES):
    """The logits' relative error in each batch, its launches, and the plugin's report. `batches` are like
    BATCHES, or say how many of those."""
    reference, folder = checkpoint(kind, settings, quantisation)
    config = host.make_config(folder, type(reference).__name__, **options)
    _gpus.plans.clear()
    with mock.patch.object(products, "is_worthwhile", return_value=is_worthwhile):
        return _run_batches(host.Engine(config), reference, batches)


def serve_reloaded(kind, settings, quantisation, mode):
    """As in reinforcement learning: it starts on dummy weights. Also whether every weight has stayed in
    place."""
    reference, folder = checkpoint(kind, settings, quantisation)
    config = host.make_config(folder, type(reference).__name__, load_format="dummy")
    with mock.patch.dict(os.environ, VLLM_RELOAD_MODE=mode), set_current_vllm_config(config):
        engine = host.Engine(config)
        before = [each.data_ptr() for each in engine.model.parameters()]
        weights = safetensors.torch.load_file(f"{folder}/model.safetensors")
        reload_weights(config, engine.model, weights.items(), None, is_checkpoint_format=True)
    return _run_batches(engine, reference, 2), before == [
        each.data_ptr() for each in engine.model.parameters()
    ]


def _run_batches(engine, reference, batches):
    sequences, errors, launches = [[], [], []], [], []
    for counts, padding, graph in BATCHES[:batches] if isinstance(batches, int) else batches:
        new = [torch.randint(3, SIZES["vocab_size"], (count,)).tolist() for count in counts]
        host.gpu.launches.clear()
        host.stock_attentions.clear()
        logits = engine.logits(new, padding, graph)
        for sequence, tokens in zip(sequences, new, strict=False):
            sequence += tokens
        with torch.no_grad():
            expected = torch.cat(
                [reference(torch.tensor([each])).logits[:, -1] for each in sequences[: len(new)]]
            )
        errors.append(float((logits - expected).norm() / expected.norm()))
        launches.append(Counter(map(_name, host.gpu.launches)) + Counter(stock=len(host.stock_attentions)))
    caches = [
        each.kv_cache
        for each in engine.config.compilation_config.static_forward_context.values()
        if hasattr(each, "kv_cache")
    ]
    return SimpleNamespace(
        errors=errors,
        launches=launches,
        report=engine.worker.tilehound.report(),
        wrote_null_page=any(bool(each[0].any()) for each in caches),
    )


def _name(launch):
    fields = vars(launch)
    if "layers" in fields or "block_table" in fields:
        return "step" if "layers" in fields else "attention"
    return "experts" if "experts" in fields else fields.get("epilogue", "product")


@cache
def _qwen():
    return saved_model("qwen3")[1]


def configured(variable, capability=(9, 0), environment=(), **options):
    with (
        mock.patch.dict(os.environ, environment, TILEHOUND_VLLM=variable),
        mock.patch.object(host.Host, "capability", capability),
    ):
        config = host.make_config(_qwen(), "Qwen3ForCausalLM", **options)
        host.Host.check_and_update_config(config)  # As for a copy of it.
    return SimpleNamespace(
        worker=config.parallel_config.worker_cls,
        key=str(aot_compile_hash_factors(config)),
        folder=config.compilation_config.cache_dir,
    )


def resolved():
    """The classes that vLLM would use on an NVIDIA GPU, given the entry points in pyproject.toml."""
    project = tomllib.loads((Path(__file__).resolve().parents[2] / "pyproject.toml").read_text())["project"]

    def entry_points(group):
        return [EntryPoint(*each, group) for each in project["entry-points"].get(group, {}).items()]

    with (
        mock.patch("importlib.metadata.entry_points", entry_points),
        mock.patch("vllm.platforms.cuda_platform_plugin", return_value="vllm.platforms.cuda.CudaPlatform"),
    ):
        names = [resolve_current_platform_cls_qualname(), configured("1").worker]
    for own in map(resolve_obj_by_qualname, names):
        for name in filter(lambda name: callable(getattr(own, name, None)), vars(own)):
            assert hasattr(own.__base__, name), f"vLLM has no {name} to override"
    return names


def fused_gates():
    forwards = {
        "plain": lambda self, x: self.act_fn(self.gate_up_proj(x)[0]),
        "twice": lambda self, x: self.act_fn(pair := self.gate_up_proj(x)[0]) + pair[:, :256],
        "scaled": lambda self, x: self.act_fn(2 * self.gate_up_proj(x)[0]),
        "branching": lambda self, x: self.act_fn(self.gate_up_proj(x)[0]) if x.shape[0] > 1 else x,
    }
    with mock.patch.dict(os.environ, TILEHOUND_VLLM="attention"):
        stock = host.loaded(host.make_config(_qwen(), "Qwen3ForCausalLM")).get_model().model.layers[0].mlp
    found = {}
    for name, forward in forwards.items():
        mlp = type(name, (torch.nn.Module,), {"forward": forward})()
        mlp.gate_up_proj, mlp.act_fn = copy.copy(stock.gate_up_proj), stock.act_fn
        gates.fuse_gate(mlp, [mlp.gate_up_proj])
        found[name] = gates.fused_gate(mlp.gate_up_proj)
    return found


def _dummy(kind="qwen3", quantisation=None, options=None, **settings):
    """A config of vLLM's for one layer, and no checkpoint."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | {"num_hidden_layers": 1} | settings)
    config.architectures = config.architectures or [
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
    ]
    if quantisation is not None:
        config.quantization_config = _CONFIGS[quantisation]
    config.save_pretrained(folder := tempfile.mkdtemp())
    return host.make_config(folder, config.architectures[0], load_format="dummy", **options or {})


_INT8 = {"num_bits": 8, "type": "int", "strategy": "tensor", "dynamic": False}
_ROUNDED = {"weights": INT4 | {"symmetric": True}, "input_activations": _INT8, "output_activations": _INT8}
_CONFIGS = {name: config for name, (config, _) in QUANTISATIONS.items()} | {
    "rounded": COMPRESSED | {"config_groups": {"all": {"targets": ["Linear"], **_ROUNDED}}},
    "auto-round": {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True},
}


def _without_language_model(model):
    model.get_language_model = mock.Mock(side_effect=NotImplementedError)


def _with_f32_bias(model):
    model.model.layers[0].mlp.down_proj.bias = torch.nn.Parameter(torch.zeros(128, dtype=torch.float32))


def _with_rotations(model):
    for layer in model.model.modules():
        if hasattr(layer, "scheme"):
            layer.quant_method = compressed.CompressedTensorsLinearTransformMethod(layer.quant_method, {}, {})


def _of_experts(path, value):
    """Sets an attribute of the first layer's block of experts."""
    owner, _, name = f"mlp.{path}".rpartition(".")
    return lambda model: setattr(attrgetter(owner)(model.model.layers[0]), name, value)


_CHANGES = {
    None: lambda model: None,
    "no weight": lambda model: delattr(model.model.layers[0].mlp.down_proj, "weight"),
    "f32 bias": _with_f32_bias,
    "no language model": _without_language_model,
    "rotations": _with_rotations,
    "tower": lambda model: setattr(model, "_tower_model_names", ("model.layers.0.mlp",)),
    "substitution": _of_experts("experts.routed_experts.__class__", SubstitutedRoutedExperts),
    "interleaved experts": _of_experts(
        "experts.routed_experts.quant_method.moe_kernel.impl.fused_experts",
        object.__new__(FlashInferCuteDSLSm90Experts),
    ),
    "sliced experts": _of_experts("experts.moe_config.moe_parallel_config.tp_size", 2),
    "scaled experts": _of_experts("experts.routed_scaling_factor", 2.5),
    "balancing": _of_experts("experts.router.eplb_state", object()),
    "sigmoid": _of_experts("experts.router.scoring_func", "sigmoid"),
    "groups": _of_experts("experts.router.__class__", GroupedTopKRouter),
    "f32 router": _of_experts("gate.out_dtype", torch.float32),
}


def taken(change=None, draft=None, record=None, parts="1", **model):
    """What the plugin makes of a model on dummy weights. `draft` is the quantisation of another."""
    with mock.patch.dict(os.environ, TILEHOUND_VLLM=parts, TILEHOUND_VLLM_RECORD=str(record or "")):
        worker = host.loaded(_dummy(**model), _CHANGES[change], draft and _dummy(quantisation=draft))
    preparing.finish()
    return SimpleNamespace(
        report=worker.tilehound.report(),
        gates=sum(bool(gates.fused_gate(each)) for each in worker.get_model().modules()),
        first_int4_kernel=linear._POSSIBLE_KERNELS[PlatformEnum.CUDA][0].__module__,
    )


def is_freed_at_shutdown():
    worker = host.loaded(_dummy())
    model = weakref.ref(worker.get_model())
    with mock.patch.object(
        host.gpu_worker.Worker, "shutdown", lambda self: delattr(self.model_runner, "model")
    ):
        worker.shutdown()
    gc.collect()
    return model() is None


def experts_backend(options):
    return _dummy("qwen3_moe", options=options).kernel_config.moe_backend


def tokens_of_graphs(*batches):
    """Each request's new tokens in the graph that each batch gets, or None for one of any mix.

    A batch has each request's computed tokens and the length of its prompt, and makes one token of each.
    """
    runner, found = host.Engine(_dummy()).worker.model_runner, []
    runner.decode_query_len, runner.use_pp, runner.pcp_manager = 1, False, None
    for batch in batches:
        computed, prompts = numpy.array(batch).T
        places = {str(place): place for place in range(len(batch))}
        runner.req_states = SimpleNamespace(
            req_id_to_index=places,
            prefill_len=SimpleNamespace(np=prompts),
            num_computed_prefill_tokens=computed,
        )
        scheduled = SimpleNamespace(
            num_scheduled_tokens=dict.fromkeys(places, 1),
            total_num_scheduled_tokens=len(batch),
            scheduled_spec_decode_tokens={},
        )
        found.append(runner.gather_batch_req_state(scheduled, False)[1])
    return found


def rows_of_padded_step(**model):
    """For each row that the step gets, of two requests and two rows of padding, the first that is equal."""
    engine = host.Engine(_dummy(**model))
    with mock.patch.object(step._launch, "launch", wraps=step._launch.launch) as launch:
        engine.logits([[5], [6]], 2, "FULL")
    rows = launch.call_args_list[0].args[2][0].tolist()
    return [rows.index(each) for each in rows]


def rehearsed_accuracy():
    """The prompts' tokens from the prefix cache, and the preemptions, when vLLM's scheduler gets the requests
    of `vllm_serving.py accuracy`."""
    sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))
    benchmark = importlib.import_module("vllm_serving")
    config = _dummy(options=benchmark.ACCURACY_OPTIONS | {"async_scheduling": False})
    caches = replace(host.Engine(config).caches, num_blocks=config.cache_config.num_gpu_blocks_override)
    config.cache_config.num_gpu_blocks, page = caches.num_blocks, config.cache_config.block_size
    scheduler = Scheduler(config, caches, StructuredOutputManager(config), page, collect_stats=True)
    init_none_hash(sha256)
    greedy = SamplingParams(temperature=0, max_tokens=benchmark.ACCURACY_TOKENS, ignore_eos=True, logprobs=0)
    hasher = get_request_block_hasher(page, sha256)
    requests = [
        Request(str(at), prompt, greedy, None, block_hasher=hasher)
        for at, prompt in enumerate(benchmark.shared_prompts(list(range(20000))))
    ]
    for request in requests:
        scheduler.add_request(request)
    hits = 0
    while scheduler.has_unfinished_requests():
        names = list((batch := scheduler.schedule()).num_scheduled_tokens)
        new = [[] if requests[int(each)].is_prefill_chunk else [5] for each in names]
        hits += scheduler.kv_cache_manager.prefix_cache_stats.hits
        scheduler.update_from_output(batch, ModelRunnerOutput(names, new))
    return hits, sum(each.num_preemptions for each in requests)


def attention_of_rounded_queries():
    """The types in which vLLM's kernel gets the queries of a model that rounds them by itself."""
    engine = host.Engine(_dummy(options={"kv_cache_dtype": "fp8"}))
    engine.model.model.layers[0].self_attn.attn.register_forward_pre_hook(
        lambda _, inputs: (inputs[0].to(torch.float8_e4m3fn), *inputs[1:], None, torch.bfloat16)
    )
    host.stock_attentions.clear()
    engine.logits([[5]])
    return host.stock_attentions
