"""The choice of each token's experts, and the operator tilehound::route, through which compilers see it."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from . import _cuda, _gpus
from ._dispatch import count_fallback, is_ordinary, needs_gradient
from ._launch import DTYPES, Call, Output, launch, on_one_device
from ._library import define

_TYPES = (torch.float16, torch.bfloat16, torch.float32)


class Choice(NamedTuple):
    top: int
    scoring: str
    renormalise: bool
    scale: float
    groups: int
    top_groups: int
    group_top: int
    dtype: torch.dtype
    id_dtype: torch.dtype


def _check(logits: Tensor, bias: Tensor | None, choice: Choice) -> None:
    if logits.dim() != 2 or not logits.is_floating_point():
        raise ValueError(
            f"logits is {tuple(logits.shape)}, {logits.dtype}; expected [tokens, experts] of floats"
        )
    experts = logits.shape[1]
    if bias is not None and (bias.shape != (experts,) or not on_one_device(logits, bias)):
        raise ValueError(
            f"bias is {tuple(bias.shape)} on {bias.device}; expected ({experts},) on {logits.device}"
        )
    if choice.scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring is {choice.scoring!r}; expected 'softmax' or 'sigmoid'")
    if choice.groups < 1 or experts % choice.groups:
        raise ValueError(f"groups is {choice.groups}; expected a divisor of the {experts} experts")
    size = experts // choice.groups
    limits = ("top_groups", choice.groups), ("top", size * choice.top_groups), ("group_top", min(size, 2))
    for name, most in limits:
        if not 1 <= getattr(choice, name) <= most:
            raise ValueError(f"{name} is {getattr(choice, name)}; expected 1 to {most}")
    if not 0 < choice.scale < math.inf:
        raise ValueError(f"scale is {choice.scale}; expected a positive number")
    if not choice.dtype.is_floating_point or choice.id_dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"dtype is {choice.dtype} and id_dtype is {choice.id_dtype}; "
            "expected a floating-point type, and torch.int32 or torch.int64"
        )


def _best(merits: Tensor, count: int) -> Tensor:
    """As the kernel has them: NaN comes last, and a tie goes to the lowest index."""
    return (-merits).argsort(dim=-1, stable=True)[..., :count]


def choose_with_pytorch(logits: Tensor, bias: Tensor | None, choice: Choice) -> tuple[Tensor, Tensor]:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    scores = logits.sigmoid() if choice.scoring == "sigmoid" else logits.softmax(-1)
    merits = (scores + bias if bias is not None else scores if choice.groups > 1 else logits).detach()
    if choice.groups > 1:
        grouped = merits.unflatten(1, (choice.groups, -1))
        kept = _best(grouped.topk(choice.group_top).values.sum(-1), choice.top_groups).sort().values
        members = torch.arange(grouped.shape[2], device=logits.device)
        candidates = (kept[..., None] * grouped.shape[2] + members).flatten(1)
        ids = candidates.gather(1, _best(merits.gather(1, candidates), choice.top))
    else:
        ids = _best(merits, choice.top)
    weights = scores.gather(1, ids)
    if choice.renormalise:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return ids.to(choice.id_dtype).contiguous(), (weights * choice.scale).to(choice.dtype)


def _outputs(logits: Tensor, choice: Choice) -> tuple[Output, ...]:
    shape = (logits.shape[0], choice.top)
    return tuple(Output(shape, (choice.top, 1), dtype) for dtype in (choice.id_dtype, choice.dtype))


def _read(options: tuple[Any, ...], tensors: Any) -> Call | str | None:
    (logits, bias), choice = tensors, Choice(*options)
    _check(logits, bias, choice)
    if (
        logits.dtype not in _TYPES
        or choice.dtype not in _TYPES
        or (bias is not None and bias.dtype != torch.float32)
    ):
        return "dtype"
    if _gpus.constraints().batch_invariant:
        return "no_kernel"  # PyTorch's operators take each row by itself too.
    if logits.stride(1) != 1 or logits.stride(0) == 0 or (bias is not None and not bias.is_contiguous()):
        return None
    fields: dict[str, object] = {
        **{"type": DTYPES[logits.dtype], "tokens": logits.shape[0], "experts": logits.shape[1]},
        **{"logits_stride": logits.stride(0), "sigmoid": int(choice.scoring == "sigmoid")},
        **{"wide_ids": int(choice.id_dtype == torch.int64), "weight_type": DTYPES[choice.dtype]},
        **{name: getattr(choice, name) for name in ("top", "scale", "groups", "top_groups", "group_top")},
        "renormalise": int(choice.renormalise),
    }
    places = {"logits": 0, "expert_ids": 2, "expert_weights": 3} | ({} if bias is None else {"bias": 1})
    return Call("route", fields, places, _outputs(logits, choice))


def _run(logits: Tensor, bias: Tensor | None, *options: Any) -> tuple[Tensor, ...]:
    result = launch(_read, options, (logits, bias), eager=False)
    if isinstance(result, list):
        return tuple(result)
    _gpus.fallbacks[result or "tensor"] += 1
    return choose_with_pytorch(logits, bias, Choice(*options))


def _allocate(logits: Tensor, _: Tensor | None, *options: Any) -> tuple[Tensor, ...]:
    return tuple(
        logits.new_empty(each.shape, dtype=each.dtype) for each in _outputs(logits, Choice(*options))
    )


_operator: Any = define(
    "route(Tensor logits, Tensor? bias, int top, str scoring, bool renormalise, float scale, int groups, "
    "int top_groups, int group_top, ScalarType dtype, ScalarType id_dtype) -> (Tensor, Tensor)",
    _run,
    _allocate,
)


def choose(logits: Tensor, bias: Tensor | None, choice: Choice) -> tuple[Tensor, Tensor]:
    result = launch(_read, choice, (logits, bias))
    if type(result) is not list:
        _check(logits, bias, choice)
        if not is_ordinary(logits, bias) or needs_gradient(logits) or logits.device.type != _cuda.DEVICE_TYPE:
            count_fallback("tensor" if logits.device.type == _cuda.DEVICE_TYPE else "device")
            return choose_with_pytorch(logits, bias, choice)
        result = _operator(logits, None if bias is None else bias.detach().float(), *choice)
    return result[0], result[1]


def route(
    logits: Tensor,
    top: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    renormalise: bool = True,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    group_top: int = 1,
    dtype: torch.dtype = torch.float32,
    id_dtype: torch.dtype = torch.int32,
) -> tuple[Tensor, Tensor]:
    """The ids and weights [T, top] of each token's best experts by `logits` [T, E], as `moe` takes them.

    The weights are the scores, divided by their sum if `renormalise`, times `scale`. `bias` [E] is added to
    the scores for the choice alone. With `groups` of neighbouring experts, only those of the best
    `top_groups` are chosen; a group's score is the sum of its best `group_top`, which is 1 or 2.
    """
    top_groups = groups if top_groups is None else top_groups
    choice = Choice(top, scoring, renormalise, scale, groups, top_groups, group_top, dtype, id_dtype)
    return choose(logits, bias, choice)
