"""GPTQ's activation order. A group's columns must be neighbours, so they are sorted, and the inputs with
them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Arrangement(NamedTuple):
    """The packed columns are blocks of `grain`, each of one group. Padding fills a group's last block."""

    grain: int
    places: Tensor  # Of each of the weight's columns, among the packed ones.
    order: Tensor  # The reverse. Padding reads column 0.
    block_groups: Tensor
    first_blocks: Tensor  # Of each group.


def arrange(g_idx: Tensor, groups: int) -> Arrangement:
    """Groups are uneven in a weight that is a share of a larger one's K."""
    g_idx = g_idx.long()
    wrong = ((g_idx < 0) | (g_idx >= groups)).nonzero()
    if len(wrong):
        place = int(wrong[0])
        raise ValueError(
            f"g_idx[{place}] is {int(g_idx[place])}; the scales have the groups 0 to {groups - 1}"
        )
    counts = torch.bincount(g_idx, minlength=groups)
    grain = next((size for size in (128, 64) if not (counts[:-1] % size).any()), 32)
    blocks = ((counts + grain - 1) // grain).clamp(min=1)  # An empty group keeps its scales too.
    first_blocks = blocks.cumsum(0) - blocks
    sorted_groups, columns = g_idx.sort(stable=True)
    shifts = first_blocks * grain - (counts.cumsum(0) - counts)
    positions = torch.arange(len(g_idx), device=g_idx.device) + shifts[sorted_groups]
    order = g_idx.new_zeros(int(first_blocks[-1]) * grain + (int(counts[-1]) or grain))
    order[positions] = columns
    places = torch.empty_like(g_idx).scatter_(0, columns, positions)
    return Arrangement(grain, places, order, torch.repeat_interleave(blocks), first_blocks)
