"""Puts a Triton kernel before the referee:  python examples/judge_triton.py [SOURCE...]"""

import sys

import torch
import triton
import triton.language as tl

import tilehound


@triton.jit  # type: ignore[untyped-decorator]
def multiply(
    a: tl.tensor, b: tl.tensor, d: tl.tensor, m: int, n: int, k: int, side: tl.constexpr, depth: tl.constexpr
) -> None:
    """For the layout `tn`, in which A and B are both contiguous in K."""
    rows = tl.program_id(0) * side + tl.arange(0, side)[:, None]
    columns = tl.program_id(1) * side + tl.arange(0, side)[None, :]
    acc = tl.zeros((side, side), tl.float32)
    for first in range(0, k, depth):
        ks = first + tl.arange(0, depth)
        a_tile = tl.load(a + rows * k + ks[None, :], (rows < m) & (ks[None, :] < k), 0.0)
        b_tile = tl.load(b + columns * k + ks[:, None], (columns < n) & (ks[:, None] < k), 0.0)
        acc = tl.dot(a_tile, b_tile, acc)
    tl.store(d + rows * n + columns, acc.to(d.dtype.element_ty), (rows < m) & (columns < n))


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n, side = a.shape, b.shape[1], 128
    d = a.new_empty(m, n)
    multiply[triton.cdiv(m, side), triton.cdiv(n, side)](a, b, d, m, n, k, side, 64, num_warps=8)
    return d


if __name__ == "__main__":
    for row in tilehound.judge(matmul, sys.argv[1:] or "2048x2048x2048"):
        shape = f"{row['m']}x{row['n']}x{row['k']}"
        print(shape, row["reason"] or f"{row['us']:.1f} us, {row['speedup']:.2f}x PyTorch")
