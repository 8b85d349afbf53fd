"""linear_cross_entropy gives PyTorch's losses and gradients, without all the logits."""

from functools import partial
from typing import Any

import pytest
import torch
from checks import counting
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tilehound import _cross_entropy, linear_cross_entropy


def stock(x: Tensor, w: Tensor, labels: Tensor, **options: Any) -> Tensor:
    logits = functional.linear(x, w).flatten(0, -2)
    losses = functional.cross_entropy(
        logits.to(torch.promote_types(x.dtype, torch.float32)), labels.flatten(), **options
    )
    return losses.view(labels.shape) if losses.dim() else losses


def inputs(
    device: str, dtype: torch.dtype = torch.bfloat16, classes: int = 1003, tokens: int = 25
) -> tuple[Tensor, ...]:
    labels = torch.randint(classes, (2, tokens), device=device)
    labels[0, 3], labels[1, 0] = -100, classes - 1
    return (
        torch.randn(2, tokens, 32, device=device).to(dtype),
        torch.randn(classes, 32, device=device).to(dtype) / 3,
        labels,
    )


def with_gradients(function: Any, x: Tensor, w: Tensor, labels: Tensor, **options: Any) -> list[Tensor]:
    """The losses are weighted by 0, 1, 2..., or a single one by 3."""
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    loss = function(x, w, labels, **options)
    weights = torch.arange(loss.numel(), device=x.device).view(loss.shape) if loss.dim() else 3
    return [loss, *torch.autograd.grad((loss * weights).sum(), (x, w))]


def assert_right(function: Any, x: Tensor, w: Tensor, labels: Tensor, **options: Any) -> None:
    exact = with_gradients(stock, x.double(), w.double(), labels, **options)
    found = (with_gradients(each, x, w, labels, **options) for each in (function, stock))
    for own, plain, truth in zip(*found, exact, strict=True):
        assert (own.shape, own.dtype) == (plain.shape, plain.dtype)
        assert (own - truth).norm() <= 2 * (plain - truth).norm() + 1e-5 * truth.norm()


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_cross_entropy, "_LOGIT_BYTES", 21 * 1008 * 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses_and_gradients_are_pytorchs(device: str, dtype: torch.dtype, reduction: str) -> None:
    with counting(own=5 if reduction == "none" else 2):
        assert_right(linear_cross_entropy, *inputs(device, dtype), reduction=reduction)


@pytest.mark.parametrize(("tokens", "chunks"), [(21, 1), (22, 2), (168, 2), (170, 4), (400, 8)])
def test_more_than_two_chunks_are_added_up_in_fp32(device: str, tokens: int, chunks: int) -> None:
    """The weight's gradient has the room of 31 rows of logits."""
    x, w, labels = inputs(device, tokens=tokens)
    with counting(own=chunks):
        assert_right(linear_cross_entropy, x[0], w, labels[0])


def test_a_large_gradient_is_scaled_exactly_by_a_product(
    device: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    x, w, labels = inputs(device, classes=1000)
    expected = with_gradients(linear_cross_entropy, x, w, labels)
    monkeypatch.setattr(_cross_entropy, "_LEAST_TO_MULTIPLY", w.numel())
    with counting(own=3):
        torch.testing.assert_close(
            with_gradients(linear_cross_entropy, x, w, labels), expected, rtol=0, atol=0
        )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_labels_that_are_all_ignored_give_no_gradient(device: str, reduction: str) -> None:
    x, w, labels = inputs(device)
    options = {"reduction": reduction, "ignore_index": 7}
    found = (
        with_gradients(each, x, w, torch.full_like(labels, 7), **options)
        for each in (linear_cross_entropy, stock)
    )
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)


def test_the_gradient_of_an_ignored_loss_is_dropped(device: str) -> None:
    x, w, labels = inputs(device)
    losses = linear_cross_entropy(x.requires_grad_(), w, labels, reduction="none")
    assert torch.autograd.grad(losses, x, torch.where(labels < 0, torch.nan, 1))[0].isfinite().all()


def test_a_label_that_is_no_class_gives_nan(device: str) -> None:
    x, w, labels = inputs(device)
    labels[1, 4], labels[1, 6] = len(w), -1
    assert linear_cross_entropy(x, w, labels, reduction="none").isnan().nonzero().tolist() == [[1, 4], [1, 6]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_what_no_kernel_takes_is_still_right(dtype: torch.dtype, reduction: str) -> None:
    assert_right(linear_cross_entropy, *inputs("cpu", dtype), reduction=reduction)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_compiles_whole(device: str, reduction: str) -> None:
    compiled = torch.compile(linear_cross_entropy, backend="aot_eager", fullgraph=True)
    assert_right(compiled, *inputs(device), reduction=reduction)


def test_a_frozen_weight_autocast_and_no_tokens(device: str) -> None:
    x, w, labels = inputs(device, torch.float32)
    with torch.autocast(device, torch.bfloat16), counting(own=3):
        loss = linear_cross_entropy(x.requires_grad_(), w, labels.int())
    expected = with_gradients(stock, x.bfloat16(), w.bfloat16(), labels)
    torch.testing.assert_close(loss, expected[0])
    torch.testing.assert_close(torch.autograd.grad(3 * loss, x)[0], expected[1].float(), rtol=0.02, atol=1e-3)
    for reduction in ("sum", "none"):
        assert not with_gradients(linear_cross_entropy, x[:0], w, labels[:0], reduction=reduction)[2].any()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_gradient_penalty_is_refused_even_through_a_checkpoint(device: str, reduction: str) -> None:
    x, w, labels = inputs(device)
    function = partial(checkpoint, linear_cross_entropy, use_reentrant=False)
    assert_right(function, x, w, labels, reduction=reduction)
    loss = function(x.requires_grad_(), w, labels, reduction=reduction).sum()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="linear_cross_entropy has no second derivatives"):
        torch.autograd.grad(loss + gradient.square().sum(), x)


def test_malformed_calls_are_refused() -> None:
    x, w, labels = inputs("cpu")
    for arguments, message in [
        ((x, w.T, labels), r"\(2, 25, 32\), \(32, 1003\) and \(2, 25\)"),
        ((x, w, labels.T), r"expected \[..., hidden\]"),
        ((x, w.half(), labels), "torch.bfloat16, torch.float16"),
        ((x, w, labels.float()), "torch.int64 or torch.int32"),
    ]:
        with pytest.raises(ValueError, match=message):
            linear_cross_entropy(*arguments)
    with pytest.raises(ValueError, match="reduction is 'max'"):
        linear_cross_entropy(x, w, labels, reduction="max")


def test_it_never_holds_all_the_logits(cuda: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.undo()
    x, w = (torch.randn(rows, 16, device=cuda, dtype=torch.bfloat16) for rows in (16384, 128256))
    labels = torch.randint(len(w), (len(x),), device=cuda)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with_gradients(linear_cross_entropy, x, w, labels)
    assert torch.cuda.max_memory_allocated() - before < 1e9
