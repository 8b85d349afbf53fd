#!/usr/bin/env python3
"""tilehound.paged_attention, untuned, beside vLLM's FlashAttention-3, in bf16 with 32/8 heads of 128.

Pages lie in random order. FlashAttention-3 gets its schedule ahead of time, as in vLLM, and the faster of its
own choice of splits and vLLM's. It needs vllm.
"""

import argparse
import statistics
from functools import partial
from typing import Any, NamedTuple

import torch
from rows import report
from timing import cold_sets, compare
from torch import Tensor

import tilehound

HEADS, KV_HEADS, SIZE = 32, 8, 128


class Row(NamedTuple):
    batch: int
    keys: int
    queries: int = 1
    page: int = 16


ROWS = [
    *(Row(1, 1024), Row(1, 16384), Row(16, 1024), Row(16, 8192), Row(128, 2048), Row(16, 8192, 4)),
    *(Row(1, 16384, 2048), Row(1, 16384, 2048, 128), Row(4, 2048, 2048)),
]


def integers(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def flash_attention(row: Row, starts: Tensor, lengths: Tensor, splits: int) -> Any:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    both = {"causal": True, "num_splits": splits, "cu_seqlens_q": starts}
    schedule = get_scheduler_metadata(
        row.batch, row.queries, row.keys, HEADS, KV_HEADS, SIZE, lengths, page_size=row.page, **both
    )
    sizes = {"max_seqlen_q": row.queries, "max_seqlen_k": row.keys, "seqused_k": lengths}
    return lambda q, k, v, table: flash_attn_varlen_func(
        q, k, v, block_table=table, scheduler_metadata=schedule, fa_version=3, **sizes, **both
    )


def speedup(row: Row) -> float:
    starts, lengths = (
        integers(range(0, (row.batch + 1) * row.queries, row.queries)),
        integers([row.keys] * row.batch),
    )
    sets = cold_sets(4 * row.batch * row.keys * KV_HEADS * SIZE)
    pages = sets * row.batch * -(-row.keys // row.page)
    k, v = torch.randn(2, pages, row.page, KV_HEADS, SIZE, device="cuda", dtype=torch.bfloat16)
    tables = torch.randperm(pages, device="cuda", dtype=torch.int32).view(sets, row.batch, -1)
    q = torch.randn(row.batch * row.queries, HEADS, SIZE, device="cuda", dtype=torch.bfloat16)
    functions = {
        "own": lambda q, k, v, table: tilehound.paged_attention(q, k, v, table, starts, lengths, row.queries),
        **{f"{splits} splits": flash_attention(row, starts, lengths, splits) for splits in (0, 32)},
    }
    own, *others = (function(q, k, v, tables[0]).float() for function in functions.values())
    if not all(torch.dist(own, other) < 0.01 * other.norm() for other in others):
        raise SystemExit(f"the results differ for {row}")
    calls = {
        name: [partial(each, q, k, v, table) for table in tables] * -(-8 // sets)
        for name, each in functions.items()
    }
    own_us, *others_us = compare(calls).values()
    print(*(f"{each:8}" for each in row), f"{min(others_us):9.1f}{own_us:9.1f}{min(others_us) / own_us:9.3f}")
    case = " ".join(f"{name}={size}" for name, size in row._asdict().items())
    report(case, own_us, {"FlashAttention-3": min(others_us)})
    return min(others_us) / own_us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="each as BATCH,KEYS[,QUERIES[,PAGE]]")
    rows = [Row(*map(int, each.split(","))) for each in parser.parse_args().rows] or ROWS
    print(torch.cuda.get_device_name())
    print(*(f"{each:>8}" for each in Row._fields), f"{'FA3, us':>9}{'own':>9}{'speedup':>9}")
    speedups = [speedup(row) for row in rows]
    print(f"geometric mean {statistics.geometric_mean(speedups):.3f}, least {min(speedups):.3f}")


if __name__ == "__main__":
    main()
