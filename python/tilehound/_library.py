"""Registers operators as torch.ops.tilehound.NAME."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("tilehound", "DEF")


def define(
    schema: str,
    compute: Callable[..., Any],
    allocate: Callable[..., Any],
    gradient: tuple[Callable[..., None], Callable[..., Any]] | None = None,
    waits: bool = False,
) -> Callable[..., Tensor]:
    """`gradient` is what to save, and the backward pass. One that `waits` for the GPU cannot be captured."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *[torch.Tag.cudagraph_unsafe] * waits))
    # An uncompiled frame inside a compiled function may call the operator, and its work must not be traced.
    _library.impl(name, torch.compiler.disable(compute), "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilehound::{name}", allocate, lib=_library)
    if gradient is not None:
        save, backward = gradient
        torch.library.register_autograd(f"tilehound::{name}", backward, setup_context=save, lib=_library)
    operator: Callable[..., Tensor] = getattr(torch.ops.tilehound, name).default
    return operator
