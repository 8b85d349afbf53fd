"""Shapes, strides and types, against float64."""

import random
from typing import Any

import pytest
import torch
from checks import assert_exact, counting, whole_numbers
from simulation import SimulatedGpu
from torch import Tensor
from torch.nn import functional

import tilehound


def scattered(generator: random.Random, *shape: int) -> Tensor:
    """With its dimensions in any order, padded, stepped, broadcast or overlapping, at any offset."""
    strides, span = [0] * len(shape), 1
    for dimension in generator.sample(range(len(shape)), len(shape)):
        strides[dimension] = generator.choice([span] * 5 + [span + 3, 2 * span, 0, 1])
        span += strides[dimension] * max(shape[dimension] - 1, 0)
    offset = generator.choice([0, 0, 1, 8])
    return whole_numbers(offset + span).as_strided(shape, strides, offset)


@pytest.mark.usefixtures("simulated")
def test_any_strides_and_broadcasting_give_float64s_result() -> None:
    generator = random.Random(1)
    for _ in range(400):
        m, n, k = (generator.choice([1, 2, 5, 8]) for _ in range(3))
        a = scattered(generator, *generator.choice([(k,), (m, k), (3, m, k), (2, 1, m, k)]))
        b = scattered(generator, *generator.choice([(k,), (k, n), (1, k, n), (3, k, n), (2, 3, k, n)]))
        w, bias = scattered(generator, n, k), scattered(generator, n)
        residual = scattered(generator, *a.shape[:-1], n)
        rows, c = (
            scattered(generator, m, k),
            scattered(generator, *generator.choice([(), (n,), (m, 1), (m, n)])),
        )
        beta = generator.choice([0, 1, -2])
        layer = functional.linear(a.double(), w.double(), bias.double())
        with counting(own=4):
            assert_exact(tilehound.matmul(a, b), a.double() @ b.double())
            assert_exact(tilehound.linear(a, w, bias), layer)
            assert_exact(tilehound.linear(a, w, bias, residual=residual), layer + residual)
            assert_exact(
                tilehound.addmm(c, rows, w.T, beta=beta, alpha=0.5),
                torch.addmm(c.double(), rows.double(), w.double().T, beta=beta, alpha=0.5),
            )


@pytest.mark.parametrize("layout", ["tn", "nn", "nt", "tt"])
def test_transposed_and_padded_operands_are_not_copied(simulated: SimulatedGpu, layout: str) -> None:
    a = whole_numbers(5, 16)[:, :7] if layout in ("tn", "nn") else whole_numbers(7, 16)[:, :5].T
    b = whole_numbers(7, 24)[:, :3] if layout in ("nn", "nt") else whole_numbers(3, 24)[:, :7].T
    tilehound.matmul(a, b)
    [call] = simulated.launches
    assert (("tn", "nn", "nt", "tt")[call.layout], call.lda, call.ldb) == (layout, 16, 24)
    assert (call.a, call.b) == (a.data_ptr(), b.data_ptr())


def test_layouts_batches_and_odd_sizes(device: str) -> None:
    a, b, square = (whole_numbers(*shape, device=device) for shape in [(64, 128), (128, 256), (3, 64, 64)])
    cases = [
        (a, b),
        (b.T, a.T),
        (a.T, a),
        (square[0], square),
        (a[:33, 1:78], b[:77, 3:50]),
        (a.half(), a.half().T),
    ]
    for left, right in cases:
        with counting(own=1):
            assert_exact(tilehound.matmul(left, right), left.double() @ right.double())


def test_rounding_stays_within_half_a_unit_and_the_sums_error(device: str) -> None:
    x, w, bias = (
        torch.randn(shape, device=device).bfloat16() for shape in [(2, 8, 4096), (256, 4096), (256,)]
    )
    with counting(own=1):
        result = tilehound.linear(x, w, bias)
    expected = functional.linear(x.double(), w.double(), bias.double())
    torch.testing.assert_close(result.double(), expected, rtol=2**-8, atol=0.01)


def test_activation_comes_before_the_residual(device: str) -> None:
    x, w, bias, residual = (
        whole_numbers(*shape, device=device) for shape in [(16, 64), (64, 64), (64,), (16, 64)]
    )
    exact = functional.linear(x.double(), w.double(), bias.double())
    with counting(own=2):
        assert_exact(tilehound.linear(x, w, bias, residual=residual), exact + residual)
        assert_exact(tilehound.linear(x, w, bias, residual=residual[0].float()), exact + residual[0])
    expected: dict[Any, Tensor] = {
        "relu": exact.clamp(min=0),
        "silu": exact * exact.sigmoid(),
        "gelu": exact * (1 + (exact / 2**0.5).erf()) / 2,
        "gelu_tanh": functional.gelu(exact, approximate="tanh"),
    }
    for name, values in expected.items():
        result = tilehound.linear(x, w, bias, activation=name, residual=residual)
        torch.testing.assert_close(result.double(), values + residual, rtol=2**-7, atol=0.02)
    with pytest.raises(ValueError, match="'tanh'; expected one of relu"):
        tilehound.linear(x, w, activation="tanh")  # type: ignore[arg-type]


def test_a_beta_of_zero_ignores_nan(device: str) -> None:
    a = whole_numbers(64, 64, device=device)
    assert_exact(tilehound.addmm(torch.full_like(a, torch.nan), a, a.T, beta=0), a.double() @ a.double().T)


def test_out_may_be_dense_strided_empty_or_an_operand(device: str) -> None:
    a, b = whole_numbers(64, 64, device=device), whole_numbers(64, 64, device=device).T
    expected = a.double() @ b.double()
    for out in (torch.empty_like(a), torch.empty_like(a).T, a.new_empty(0), a):
        version = out._version
        with counting(own=1):
            assert tilehound.matmul(a, b, out=out) is out
        assert_exact(out, expected)
        assert out._version > version


@pytest.mark.usefixtures("simulated")
def test_a_negated_view_is_read_as_negated() -> None:
    a = whole_numbers(8, 8)
    assert_exact(tilehound.linear(torch._neg_view(a), a), -a.double() @ a.double().T)


def test_cpu_tensors_go_to_pytorch_and_are_counted() -> None:
    a = whole_numbers(8, 8)
    with counting(fallback=3, fallback_device=3):
        assert_exact(tilehound.matmul(a, a), a @ a)
        assert_exact(tilehound.addmm(a, a, a, beta=2), 2 * a + a @ a)
        assert_exact(tilehound.linear(a, a, a[0], activation="relu", residual=a), (a @ a.T + a[0]).relu() + a)


def test_other_types_and_empty_and_sparse_tensors_go_to_pytorch(device: str) -> None:
    a = whole_numbers(8, 8, device=device)
    with counting(fallback=4, fallback_dtype=1, fallback_shape=2, fallback_tensor=1):
        assert_exact(tilehound.matmul(a.double(), a.double()), a @ a)
        assert tilehound.linear(a[:0], a).shape == (0, 8)
        assert_exact(tilehound.linear(a[:, :0], a[:, :0], a[0]), a[0].expand(8, 8))
        assert_exact(tilehound.matmul(a.float().to_sparse(), a.float()), a @ a)


@pytest.mark.usefixtures("simulated")
def test_malformed_calls_raise_and_launch_nothing() -> None:
    a = whole_numbers(4, 8)
    before = tilehound.stats()["own"]
    for call in (
        lambda: tilehound.matmul(a, a),
        lambda: tilehound.matmul(a, a.half().T),
        lambda: tilehound.matmul(a[0, 0], a),
        lambda: tilehound.matmul(a.expand(2, 4, 8), a.T.expand(3, 8, 4)),
        lambda: tilehound.matmul(a, a.T, out=torch.empty(4, 4)),
        lambda: tilehound.linear(a, a, a[0]),
        lambda: tilehound.addmm(a, a, a.T),
        lambda: torch.ops.tilehound.gemm(a, a, None, None, 1, 0, False),
        lambda: torch.ops.tilehound.gemm(a, a.T, a, None, 1, 1, False),
        lambda: torch.ops.tilehound.gemm(a, a.T, None, a[0, :4].float(), 1, 0, False),
    ):
        with pytest.raises((RuntimeError, ValueError)):
            call()
    assert tilehound.stats()["own"] == before
