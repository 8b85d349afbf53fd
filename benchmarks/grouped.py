#!/usr/bin/env python3
"""tilehound.grouped_matmul against PyTorch's grouped product, a cuBLAS loop and an autotuned Triton kernel.

The products are the two of an expert layer of Qwen3-30B-A3B and of Mixtral, in bf16, with tokens routed at
random to experts of uneven popularity. All four are timed in turn under CUDA graphs, with a small kernel
before each call, whose time is subtracted. The loop and Triton know the groups' sizes on the host, which
spares them work that a server would have to do.
"""

import argparse
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from rows import report
from timing import Timer
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

import tilehound

Work = Callable[[], Tensor]


class Layer(NamedTuple):
    name: str
    experts: int
    per_token: int
    n: int
    k: int


LAYERS = (
    Layer("Qwen3 gate+up", 128, 8, 1536, 2048),
    Layer("Qwen3 down", 128, 8, 2048, 768),
    Layer("Mixtral gate+up", 8, 2, 28672, 4096),
    Layer("Mixtral down", 8, 2, 4096, 14336),
)
PEERS = ("pytorch", "loop", "triton")


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool


TILINGS = (
    Tiling(16, 64, 128, 4, 4, False),
    Tiling(16, 128, 128, 4, 3, False),
    Tiling(16, 64, 256, 4, 3, False),
    Tiling(32, 128, 128, 4, 3, False),
    Tiling(64, 64, 128, 4, 3, False),
    Tiling(64, 128, 64, 4, 4, False),
    Tiling(128, 256, 64, 8, 4, False),
    Tiling(64, 128, 64, 4, 4, True),
    Tiling(64, 256, 64, 4, 4, True),
    Tiling(128, 128, 64, 4, 3, True),
    Tiling(128, 256, 64, 8, 4, True),
)


@triton.jit(do_not_specialize=["row_tiles"])  # type: ignore[untyped-decorator]
def multiply_tile(
    a: tl.tensor,
    w: tl.tensor,
    d: tl.tensor,
    tiles: tl.tensor,
    row_tiles: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """`tiles` has the group, the first row and the group's end for each tile of rows. Raster swizzle of 8."""
    in_swizzle = 8 * (n // COLUMNS)
    swizzle_start = tl.program_id(0) // in_swizzle * 8
    height = tl.minimum(row_tiles - swizzle_start, 8)
    place = tl.program_id(0) % in_swizzle
    tile = tiles + 3 * (swizzle_start + place % height)
    group, first_row, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    first_column = place // height * COLUMNS
    rows = (first_row + tl.arange(0, ROWS)).to(tl.int64)
    columns = first_column + tl.arange(0, COLUMNS)

    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    if TMA:
        for step in range(0, k, DEPTH):
            acc = tl.dot(a.load([first_row, step]), w.load([group * n + first_column, step]).T, acc)
    else:
        left = a + tl.minimum(rows, end - 1)[:, None] * k + tl.arange(0, DEPTH)[None, :]
        right = w + (group * n + columns).to(tl.int64)[None, :] * k + tl.arange(0, DEPTH)[:, None]
        for _ in range(0, k, DEPTH):
            acc = tl.dot(tl.load(left), tl.load(right), acc)
            left += DEPTH
            right += DEPTH
    tl.store(d + rows[:, None] * n + columns[None, :], acc.to(tl.bfloat16), mask=rows[:, None] < end)


def with_triton(a: Tensor, w: Tensor, ends: list[int], tiling: Tiling, only_compile: bool = False) -> Work:
    n, k = w.shape[1:]
    tiles = [
        (group, row, end)
        for group, (start, end) in enumerate(pairwise([0, *ends]))
        for row in range(start, end, tiling.rows)
    ]
    table, d = torch.tensor(tiles, dtype=torch.int32, device=a.device), a.new_empty(a.shape[0], n)
    operands: tuple[Any, ...] = (a, w)
    if tiling.tma:
        operands = (
            TensorDescriptor.from_tensor(a, [tiling.rows, tiling.depth]),
            TensorDescriptor.from_tensor(w.view(-1, k), [tiling.columns, tiling.depth]),
        )

    def work() -> Tensor:
        multiply_tile.run(
            *(*operands, d, table, len(tiles), n, k, *tiling[:3], tiling.tma),
            grid=(len(tiles) * (n // tiling.columns),),
            warmup=only_compile,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        return d

    return work


def with_loop(a: Tensor, w: Tensor, ends: list[int]) -> Tensor:
    d = a.new_empty(a.shape[0], w.shape[1])
    for group, (start, end) in enumerate(pairwise([0, *ends])):
        if end > start:
            torch.mm(a[start:end], w[group].T, out=d[start:end])
    return d


def route(layer: Layer, tokens: int) -> list[int]:
    """The groups' ends. The experts' popularity spans a factor of seven."""
    generator = torch.Generator().manual_seed(tokens)
    popularity = torch.exp(2 * torch.rand(layer.experts, generator=generator)).expand(tokens, -1)
    chosen = torch.multinomial(popularity, layer.per_token, generator=generator)
    return chosen.flatten().bincount(minlength=layer.experts).cumsum(0).tolist()


def checked_timer(name: object, work: Work, expected: Tensor, calls: int) -> Timer:
    error = float(torch.dist(work(), expected) / expected.norm())
    if not error < 2**-7:
        raise SystemExit(f"{name} differs from the cuBLAS loop by {error:.3g}")
    return Timer([work] * calls)


def compare(layer: Layer, w: Tensor, tokens: int, rounds: int) -> float:
    """Prints the medians, and returns tilehound's speedup over the fastest of the others."""
    ends = route(layer, tokens)
    a = torch.randn(ends[-1], layer.k, device="cuda", dtype=torch.bfloat16)
    offsets = torch.tensor(ends, dtype=torch.int32, device="cuda")
    calls = 1 if ends[-1] * layer.n * layer.k > 2e11 else 4
    timer = partial(checked_timer, expected=with_loop(a, w, ends), calls=calls)

    tilings = {tiling: timer(tiling, with_triton(a, w, ends, tiling)) for tiling in TILINGS}
    best = min(tilings, key=lambda tiling: min(tilings[tiling].microseconds() for _ in range(2)))
    timers = {
        "tilehound": timer("tilehound", partial(tilehound.grouped_matmul, a, w.mT, offsets)),
        "pytorch": timer("PyTorch", partial(torch._grouped_mm, a, w.mT, offsets)),
        "loop": timer("the loop", partial(with_loop, a, w, ends)),
        "triton": tilings[best],
        "nothing": Timer([tuple] * calls),
    }
    names = list(timers)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(timers[name].microseconds())
    us = {name: statistics.median(times[name]) - statistics.median(times["nothing"]) for name in names[:-1]}
    speedup = min(us[name] for name in PEERS) / us["tilehound"]
    report(f"{layer.name}, {tokens} tokens", us["tilehound"], {name: us[name] for name in PEERS})
    columns = "".join(f"{each:>11.1f}" for each in us.values())
    tile = "x".join(map(str, best[:3])) + (" TMA" if best.tma else "")
    print(f"{layer.name:<16}{tokens:>7}{columns}{speedup:>9.3f}  {tile}", flush=True)
    return speedup


def prepare(arguments: argparse.Namespace) -> None:
    """Tunes tilehound, while other threads compile Triton's kernels."""
    sample = torch.empty(1, 256, 256, device="cuda", dtype=torch.bfloat16)
    compilations = [with_triton(sample[0], sample, [256], tiling, only_compile=True) for tiling in TILINGS]
    problems = [
        f"gemm:m={tokens * layer.per_token},n={layer.n},k={layer.k},dtype=bf16,groups={layer.experts}"
        for layer in LAYERS
        for tokens in arguments.tokens
    ]
    with ThreadPoolExecutor(4) as pool:
        compiled = pool.map(lambda work: work(), compilations)
        if arguments.budget != "none":
            tilehound.tune(problems, budget=arguments.budget)
        list(compiled)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 128, 1024, 8192], help="token counts")
    parser.add_argument("--budget", default="60s", help="the time to tune for, or none")
    parser.add_argument("--rounds", type=int, default=10, help="timings of each contestant in a case")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and a PyTorch built for CUDA")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    prepare(arguments)

    columns = "".join(f"{name:>11}" for name in ("tilehound", *PEERS))
    print(f"{'microseconds':<16}{'tokens':>7}{columns}{'speedup':>9}  Triton's tile")
    speedups = []
    with torch.cuda.stream(torch.cuda.Stream()):  # The default stream cannot be captured.
        for layer in LAYERS:
            w = torch.randn(layer.experts, layer.n, layer.k, device="cuda", dtype=torch.bfloat16)
            speedups += [compare(layer, w, tokens, arguments.rounds) for tokens in arguments.tokens]
    print(f"speedup over the fastest peer: {statistics.geometric_mean(speedups):.3f} (geometric mean)")
    counts = tilehound.stats()
    print(f"tilehound's calls: {counts['winner']} on winners, of {counts['own'] + counts['fallback']}")


if __name__ == "__main__":
    main()
