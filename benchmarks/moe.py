#!/usr/bin/env python3
"""tilehound.moe against vLLM's Triton kernel, with the tuned tables that vLLM ships.

In FP8 the peer is the faster of that and vLLM's DeepGEMM path, which needs nvcc. For MXFP4 the peer is
instead tilehound itself, on the same weights in bf16.

Tokens are routed at random to experts of uneven popularity. Both are timed in turn under CUDA graphs, with a
small kernel before each call, whose time is subtracted. Each call of a graph takes other experts, so that
their weights are cold.
"""

import argparse
import os
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from rows import report
from timing import take_turns
from torch import Tensor
from vllm.model_executor.layers.fused_moe import config, modular_kernel
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.utils.deep_gemm import is_deep_gemm_supported
from vllm.v1.worker.workspace import init_workspace_manager

import tilehound

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]  # Of x, the ids and their weights.


class Model(NamedTuple):
    experts: int  # On this GPU.
    top: int
    hidden: int
    inner: int
    format: str = "bf16"
    ranks: int = 1


MODELS = {
    "qwen3": Model(128, 8, 2048, 768),
    "mixtral": Model(8, 2, 4096, 14336),
    "qwen3-fp8": Model(128, 8, 2048, 768, "FP8"),
    "deepseek-fp8": Model(32, 8, 7168, 2048, "FP8", 8),
    "gpt-oss-mxfp4": Model(32, 4, 2880, 2880, "MXFP4"),
}
FIELDS = {"bf16": "format=plain", "FP8": "format=fp8", "MXFP4": "weights=mxfp4,interleaved"}


def make_weight(model: Model, n: int, k: int) -> tuple[Tensor, Tensor | None]:
    weight = torch.randn(model.experts, n, k, device="cuda", dtype=torch.bfloat16)
    if model.format == "bf16":
        return weight.mul_(k**-0.5), None
    scales = (0.5 + torch.rand(model.experts, n // 128, k // 128, device="cuda")) * k**-0.5 / 64
    return weight.mul_(64).to(torch.float8_e4m3fn), scales


def make_packed_layers(model: Model) -> dict[str, Layer]:
    def pack(n: int, k: int) -> Any:
        draw = partial(torch.randint, device="cuda", dtype=torch.uint8)
        return tilehound.pack_weight(
            draw(16, (model.experts, n, k)), "mxfp4", draw(118, 122, (model.experts, n, k // 32))
        )

    def layer_of(gate_up: Any, down: Any) -> Layer:
        gate: dict[str, Any] = {"interleaved": True, "limit": 7.0, "gate_scale": 1.702, "up_offset": 1.0}
        return lambda x, ids, weights: tilehound.moe(x, gate_up, down, ids, weights, **gate)

    packed = pack(2 * model.inner, model.hidden), pack(model.hidden, model.inner)
    return {
        "tilehound": layer_of(*packed),
        "tilehound in bf16": layer_of(*(each.unpack() for each in packed)),
    }


def on_deep_gemm(model: Model, gate_up: Tensor, down: Tensor, options: dict[str, Any]) -> Layer:
    everywhere = model.experts * model.ranks
    described = config.FusedMoEConfig(
        num_experts=everywhere, experts_per_token=model.top, hidden_dim=model.hidden,
        intermediate_size=model.inner,
        num_local_experts=model.experts, num_logical_experts=everywhere, activation=MoEActivation.SILU,
        device=gate_up.device, routing_method=config.RoutingMethodType.Renormalize,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(), in_dtype=torch.bfloat16,
    )  # fmt: skip
    experts = DeepGemmExperts(described, options["quant_config"])
    kernel = modular_kernel.FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), experts)
    rest = MoEActivation.SILU, everywhere, options.get("expert_map"), False
    return lambda x, ids, weights: kernel.apply(x, gate_up, down, weights, ids, *rest)


def make_layers(model: Model) -> dict[str, Layer]:
    """tilehound's, and then the peers'. All take the ids of all ranks, of which this is the first."""
    if model.format == "MXFP4":
        return make_packed_layers(model)
    gate_up, up_scales = make_weight(model, 2 * model.inner, model.hidden)
    down, down_scales = make_weight(model, model.hidden, model.inner)
    options: dict[str, Any] = {}
    if model.format == "FP8":
        options["quant_config"] = config.fp8_w8a8_moe_quant_config(
            up_scales, down_scales, block_shape=[128, 128]
        )
    if model.ranks > 1:
        ids = torch.arange(model.experts * model.ranks, device="cuda", dtype=torch.int32)
        options |= {"global_num_experts": len(ids), "expert_map": torch.where(ids < model.experts, ids, -1)}
    own = partial(tilehound.moe, gate_up_scales=up_scales, down_scales=down_scales, ranks=model.ranks)
    layers: dict[str, Layer] = {
        "tilehound": lambda x, ids, weights: own(x, gate_up, down, ids, weights),
        "vLLM on Triton": lambda x, ids, weights: fused_experts(x, gate_up, down, weights, ids, **options),
    }
    if model.format == "FP8" and is_deep_gemm_supported():
        layers["vLLM on DeepGEMM"] = on_deep_gemm(model, gate_up, down, options)
    elif model.format == "FP8":
        print("vLLM finds no DeepGEMM, so that is left out")
    return layers


def route(model: Model, tokens: int, calls: int) -> list[Tensor]:
    """The ids of each call. The experts' popularity spans a factor of seven."""
    generator, everywhere = torch.Generator().manual_seed(tokens), model.experts * model.ranks
    popularity = torch.exp(2 * torch.rand(everywhere, generator=generator)).expand(tokens, -1)
    ids = torch.multinomial(popularity, model.top, generator=generator)
    if not (ids < model.experts).any():
        ids[0, 0] = 0
    is_here = ids < model.experts
    chosen, renumbered = ids[is_here].unique(return_inverse=True)
    return [
        ids.masked_scatter(is_here, (renumbered + call * len(chosen)) % model.experts).int().cuda()
        for call in range(calls)
    ]


def peak_kib(work: Callable[[], Tensor]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    work()
    return float(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before) / 2**10


def compare(name: str, layers: dict[str, Layer], tokens: int, rounds: int) -> float:
    """Prints the medians, and returns tilehound's speedup."""
    model, calls = MODELS[name], 16 if tokens < 16 else 4 if tokens <= 1024 else 2
    x = torch.randn(tokens, model.hidden, device="cuda", dtype=torch.bfloat16)
    routings, weights = route(model, tokens, calls), torch.rand(tokens, model.top, device="cuda")
    works = {side: [partial(layer, x, ids, weights) for ids in routings] for side, layer in layers.items()}
    own, *peers = (each[0]().float() for each in works.values())
    errors = [float(torch.dist(own, peer) / peer.norm()) for peer in peers]
    if not all(error < (2**-4 if model.format == "FP8" else 2**-6) for error in errors):
        raise SystemExit(f"on {name} with {tokens} tokens, the peers differ from tilehound by {errors}")
    # DeepGEMM's path keeps a workspace from call to call, so its peak says nothing.
    memory = "".join(f"{peak_kib(each[0]):>11.2f}" for each in list(works.values())[:2])

    times = take_turns(works, rounds)
    us = {side: statistics.median(each) for side, each in times.items()}
    own_us, best = us.pop("tilehound"), min(us, key=us.__getitem__)
    lower, _, upper = statistics.quantiles(
        b / a for a, b in zip(times["tilehound"], times[best], strict=True)
    )
    figures = f"{own_us:>11.1f}{us[best]:>11.1f}{us[best] / own_us:>9.3f}{(upper - lower) / lower:>8.1%}"
    each_peer = [f"{side} {time:.1f}" for side, time in us.items() if len(us) > 1]
    print(f"{name:<14}{tokens:>7}{figures}{memory}", *each_peer, sep="  ", flush=True)
    report(f"{name}, {tokens} tokens", own_us, us, group=model.format)
    return us[best] / own_us


def tune(arguments: argparse.Namespace) -> None:
    problems = [
        f"moe:tokens={tokens},experts={model.experts},top={model.top},hidden={model.hidden},"
        f"intermediate={model.inner},ranks={model.ranks},dtype=bf16,{FIELDS[model.format]}"
        for model in map(MODELS.__getitem__, arguments.models)
        for tokens in arguments.tokens
    ]
    tilehound.tune(problems, budget=arguments.budget)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=list(MODELS)[:-1], help="whose experts"
    )
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[1, 16, 128, 1024, 8192], help="token counts"
    )
    parser.add_argument("--budget", default="none", help="the time to tune for, such as 60s")
    parser.add_argument("--rounds", type=int, default=10, help="timings of each in a case, at least 2")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and a PyTorch built for CUDA")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"  # It then rounds activations as the others do.
    init_workspace_manager(torch.device("cuda"))
    if arguments.budget != "none":
        tune(arguments)

    print(f"{'':<21}{'microseconds':>22}{'':>17}{'KiB at most':>22}")
    print(
        f"{'':<14}{'tokens':>7}{'tilehound':>11}{'peer':>11}{'speedup':>9}{'spread':>8}{'tilehound':>11}{'peer':>11}"
    )
    speedups: dict[str, list[float]] = {}
    for name in arguments.models:
        layers = make_layers(MODELS[name])
        speedups.setdefault(MODELS[name].format, []).extend(
            compare(name, layers, tokens, arguments.rounds) for tokens in arguments.tokens
        )
    for kind, each in speedups.items():
        print(f"speedup in {kind}: {statistics.geometric_mean(each):.3f} (geometric mean)")
    if fallbacks := tilehound.stats()["fallback"]:
        raise SystemExit(f"{fallbacks} of tilehound's calls ran PyTorch's operators")


if __name__ == "__main__":
    main()
