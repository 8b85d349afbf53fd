#!/usr/bin/env python3
"""tilehound.linear with packed weights, against the fastest other kernels for each format.

int4, in groups of 128, meets vLLM's Marlin and Machete, and PyTorch's own kernel. 2:4 meets the best
algorithm of cuSPARSELt. The other formats meet tilehound's bf16 kernel. All are timed in turn under CUDA
graphs, on weights that are not in L2, with a small kernel before each call, whose time is subtracted.
"""

import argparse
import dataclasses
import importlib
import itertools
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import timing
import torch
from rows import report
from torch import Tensor

import tilehound

SHAPES = {
    "llama": ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),  # Llama 3.1 8B
    "others": ((4608, 3584), (3584, 18944), (10240, 8192), (5120, 13824)),  # Qwen2.5 7B and 14B, Llama 70B
}
TOKENS = {
    "int4": (1, 16, 64, 256, 2048),
    "mxfp4": (1, 16),
    "nvfp4": (1, 16),
    "fp8": (1, 16),
    "lossless": (1, 16, 2048),
    "2:4": (16, 4096),
}
GROUP = 128
UINT4B8 = 4 << 8 | 8 << 17 | 1 << 50  # vLLM's number for a 4-bit code with a zero point of 8.


class Contestant(NamedTuple):
    weight: Tensor
    prepare: Callable[
        [Tensor], Callable[[Tensor], Tensor]
    ]  # From an input, its product with a copy of `weight`.


def random_weight(format: str, n: int, k: int) -> tilehound.PackedWeight:
    def integers(low: int, high: int, columns: int) -> Tensor:
        return torch.randint(low, high, (n, columns), device="cuda", dtype=torch.uint8)

    if format == "int4":
        scales = (1 + torch.rand(n, k // GROUP, device="cuda")).bfloat16() / 256
        return tilehound.pack_weight(integers(0, 16, k), "int4", scales)
    if format == "mxfp4":
        return tilehound.pack_weight(integers(0, 16, k), "mxfp4", integers(119, 122, k // 32))
    if format == "nvfp4":
        return tilehound.pack_weight(
            integers(0, 16, k), "nvfp4", integers(96, 120, k // 16), global_scale=1e-4
        )
    w = torch.randn(n, k, device="cuda")
    if format == "fp8":
        return tilehound.pack_weight((64 * w).to(torch.float8_e4m3fn), "fp8", 1e-3 * w[:, 0].abs())
    if format == "lossless":
        return tilehound.pack_weight((0.02 * w).bfloat16(), "lossless")
    kept = torch.rand(n, k // 4, 4, device="cuda").argsort(-1).flatten(1) < 2
    return tilehound.pack_weight((0.02 * w * kept).bfloat16(), "2:4")


def as_words(codes: Tensor) -> Tensor:
    """Eight in each, the first lowest."""
    pairs = codes.contiguous().view(-1, 2)
    return (pairs[:, 0] | pairs[:, 1] << 4).view(torch.int32)


def int4_peers(packed: tilehound.PackedWeight) -> dict[str, Contestant]:
    codes, _, scales, *_ = packed.sources()
    assert scales is not None
    n, k = codes.shape
    scales = scales.T.contiguous()
    with_offsets = torch.stack([scales, torch.zeros_like(scales)], -1)
    peers = {
        "pytorch": Contestant(
            torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8),
            lambda x: lambda w: torch._weight_int4pack_mm(x, w, GROUP, with_offsets),
        )
    }
    vllm = torch.ops._C
    if not hasattr(vllm, "marlin_gemm"):
        return peers
    tiled = codes.view(n // 64, 4, 2, 8, k // 16, 2, 4, 2).permute(4, 0, 3, 6, 1, 7, 2, 5)
    shuffled = scales.view(-1, 8, 8).mT.reshape(-1, n)
    locks = codes.new_zeros(torch.cuda.get_device_properties().multi_processor_count, dtype=torch.int32)
    peers["marlin"] = Contestant(
        as_words(tiled).view(k // 16, 2 * n),
        lambda x: (
            lambda w: vllm.marlin_gemm(
                x, None, w, None, shuffled, None, None, locks, UINT4B8, len(x), n, k, False, True, False
            )
        ),
    )
    peers["machete"] = Contestant(
        vllm.machete_prepack_B(as_words(codes).view(n, k // 8).T, torch.bfloat16, UINT4B8, torch.bfloat16),
        lambda x: lambda w: vllm.machete_mm(x, w, UINT4B8, None, scales, None, GROUP, None, None, None),
    )
    return peers


def cusparselt(dense: Tensor) -> Contestant:
    """Its result is transposed, which spares it work."""
    compressed = torch._cslt_compress(dense)

    def prepare(x: Tensor) -> Callable[[Tensor], Tensor]:
        search = importlib.import_module("torch._C._cusparselt").mm_search
        algorithm, splits, mode, _ = search(compressed, x.T, None, None, None, False)
        return lambda w: torch._cslt_sparse_mm(w, x.T, alg_id=algorithm, split_k=splits, split_k_mode=mode).T

    return Contestant(compressed, prepare)


def compare(format: str, n: int, k: int, token_counts: list[int], rounds: int) -> list[float]:
    """Prints the medians, and returns tilehound's speedups."""
    packed = random_weight(format, n, k)
    dense = packed.unpack()
    own = {
        "packed": Contestant(
            packed.data, lambda x: lambda w: tilehound.linear(x, dataclasses.replace(packed, data=w))
        ),
        "bf16": Contestant(dense, lambda x: lambda w: tilehound.linear(x, w)),
    }
    peers = (
        int4_peers(packed)
        if format == "int4"
        else {"cusparselt": cusparselt(dense)}
        if format == "2:4"
        else {}
    )
    contestants = own | peers
    sets = timing.cold_sets(packed.nbytes)
    copies = {name: [each.weight.clone() for _ in range(sets)] for name, each in contestants.items()}
    speedups = []
    for tokens in token_counts:
        x = torch.randn(tokens, k, device="cuda", dtype=torch.bfloat16)
        expected = (x @ dense.T).float()
        calls = {}
        for name, each in contestants.items():
            if name == "pytorch" and tokens > 16:
                continue  # It takes several times as long as the others.
            product = each.prepare(x)
            error = float(torch.dist(product(each.weight), expected) / expected.norm())
            if not error < 2**-7:
                raise SystemExit(f"{name} differs from the unpacked weight's product by {error:.3g}")
            calls[name] = [partial(product, w) for w in copies[name][: sets if tokens <= 256 else 4]]
        us = timing.compare(calls, rounds)
        speedups.append(min([us[name] for name in peers if name in us] or [us["bf16"]]) / us["packed"])
        rivals = {name: us[name] for name in peers if name in us} or {"tilehound in bf16": us["bf16"]}
        report(f"{tokens}x{n}x{k}", us["packed"], rivals, group=format)
        columns = "".join(f"  {name} {each:.2f}" for name, each in us.items())
        print(f"{format:<9}{f'{tokens}x{n}x{k}':<18}{speedups[-1]:.3f}{columns}", flush=True)
    return speedups


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--formats", nargs="+", choices=TOKENS, default=list(TOKENS), help="formats")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="sets of weights")
    parser.add_argument("--tokens", type=int, nargs="+", help="token counts, in place of each format's own")
    parser.add_argument("--budget", default="none", help="the time to tune for, or none")
    parser.add_argument("--rounds", type=int, default=7, help="timings of each contestant in a case")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and a PyTorch built for CUDA")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    if "int4" in arguments.formats and not hasattr(torch.ops._C, "marlin_gemm"):
        try:
            importlib.import_module("vllm._custom_ops")
        except ImportError:
            print("vLLM is not installed, so Marlin and Machete are left out")
    shapes = [shape for name in arguments.shapes for shape in SHAPES[name]]
    tokens = {format: list(arguments.tokens or TOKENS[format]) for format in arguments.formats}
    if arguments.budget != "none":
        problems = [
            f"gemm:m={m},n={n},k={k},dtype=bf16,weights={weights}"
            for format, counts in tokens.items()
            for m, (n, k), weights in itertools.product(counts, shapes, (format, "dense"))
        ]
        tilehound.tune(problems, budget=arguments.budget)

    print("format, M x N x K, speedup over the fastest peer or else over bf16, and microseconds")
    for format, counts in tokens.items():
        speedups = [compare(format, n, k, counts, arguments.rounds) for n, k in shapes]
        for count, each in zip(counts, zip(*speedups, strict=True), strict=True):
            print(
                f"{format} at {count} tokens: {statistics.geometric_mean(each):.3f} (geometric mean)",
                flush=True,
            )


if __name__ == "__main__":
    main()
