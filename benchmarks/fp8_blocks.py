#!/usr/bin/env python3
"""tilehound.scaled_matmul with block scales against DeepGEMM, on three layers of DeepSeek-V3.

Both get the same operands, which are normal values quantised by blocks, in DeepGEMM's layout. The error is
relative to the dequantised product in FP64.
"""

import argparse
import statistics
from functools import partial
from typing import NamedTuple

import deep_gemm
import timing
import torch
from rows import report
from torch import Tensor

import tilehound

BLOCK = 128
LAYERS = ("7168x2048", "4096x7168", "24576x1536")


class Quantised(NamedTuple):
    values: Tensor
    scales: Tensor

    def dense(self) -> Tensor:
        height = self.values.shape[0] // self.scales.shape[0]
        return self.values.double() * self.scales.repeat_interleave(height, 0).repeat_interleave(BLOCK, 1)


def quantised_normal(rows: int, k: int, height: int) -> Quantised:
    blocks = torch.randn(rows // height, height, k // BLOCK, BLOCK, device="cuda")
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    return Quantised((blocks / scales).to(torch.float8_e4m3fn).view(rows, k), scales[:, 0, :, 0])


def with_tilehound(a: Quantised, w: Quantised) -> Tensor:
    return tilehound.scaled_matmul(a.values, w.values.T, a.scales, w.scales.T)


def with_deep_gemm(a: Quantised, w: Quantised) -> Tensor:
    d = torch.empty(a.values.shape[0], w.values.shape[0], device="cuda", dtype=torch.bfloat16)
    deep_gemm.fp8_gemm_nt(tuple(a), tuple(w), d)
    return d


def compare(m: int, n: int, k: int, rounds: int) -> float:
    """Prints the medians and errors, and returns tilehound's speedup."""
    sets = []
    for _ in range(timing.cold_sets((m + n) * k)):
        values, scales = quantised_normal(m, k, 1)
        a = Quantised(values, deep_gemm.get_mn_major_tma_aligned_tensor(scales))
        sets.append((a, quantised_normal(n, k, BLOCK)))
    expected = sets[0][0].dense() @ sets[0][1].dense().T

    products = {"tilehound": with_tilehound, "DeepGEMM": with_deep_gemm}
    errors = [
        float(torch.dist(each(*sets[0]).double(), expected) / expected.norm()) for each in products.values()
    ]
    if not all(error < 2**-8 for error in errors):
        raise SystemExit(f"tilehound and DeepGEMM differ from FP64 by {errors}")

    calls = {name: [partial(product, *operands) for operands in sets] for name, product in products.items()}
    own, peer = timing.compare(calls, rounds).values()
    speedup = peer / own
    report(f"{m}x{n}x{k}", own, {"DeepGEMM": peer})
    print(f"{m:>6}{n:>7}{k:>7}{own:>11.2f}{peer:>10.2f}{speedup:>9.3f}{errors[0]:>11.3e}{errors[1]:>11.3e}")
    return speedup


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 128, 4096], help="token counts")
    parser.add_argument("--layers", nargs="+", default=LAYERS, metavar="NxK", help="multiples of 128")
    parser.add_argument("--budget", default="none", help="the time to tune for, or none")
    parser.add_argument("--rounds", type=int, default=15, help="timings of each contestant in a case")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and a PyTorch built for CUDA")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, DeepGEMM {deep_gemm.__version__}")
    layers = [[int(size) for size in layer.split("x")] for layer in arguments.layers]
    if arguments.budget != "none":
        sizes = [f"m={m},n={n},k={k}" for m in arguments.tokens for n, k in layers]
        tilehound.tune([f"gemm:{each},dtype=e4m3,scales=block" for each in sizes], budget=arguments.budget)

    print("     M      N      K  tilehound  DeepGEMM  speedup  own error  its error")
    for m in arguments.tokens:
        speedups = [compare(m, n, k, arguments.rounds) for n, k in layers]
        print(f"speedup at {m} tokens: {statistics.geometric_mean(speedups):.3f} (geometric mean)")


if __name__ == "__main__":
    main()
