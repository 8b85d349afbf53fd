"""The epilogues that the backend finds in a backward pass."""

from functools import partial

import pytest
import torch
from test_backend import GRAPHS, assert_right, gradients, normal, spelled_gelu
from torch.nn import functional

from tilehound import _backend


@pytest.fixture
def problems(device, request, monkeypatch):
    """Those of the products that are rewritten."""
    if device == "cpu":
        request.getfixturevalue("uncompiled")
    found, plan = [], _backend.plan

    def noted(read, options, tensors, ordinal):
        found.append(_backend.problem_text(read(options, tensors)))
        return plan(read, options, tensors, ordinal)

    monkeypatch.setattr(_backend, "plan", noted)
    torch.compiler.reset()
    return found


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (functional.gelu, "gelu"),
        (partial(functional.gelu, approximate="tanh"), "gelu_tanh"),
        (spelled_gelu, "gelu_tanh"),
        (functional.silu, "silu"),
        (partial(spelled_gelu, cubic=0.0447), None),
        (lambda y: y * (1.702 * y).sigmoid(), None),
        (lambda y: functional.silu(y) * y.roll(1, 0), None),
    ],
)
def test_an_activations_derivative_is_fused_into_the_product_before_it(device, problems, activation, name):
    def loss(x, up, bias, down):
        return (activation(functional.linear(x, up, bias)) @ down.T).square().sum()

    inputs = [normal(*each, device=device) / 2 for each in ((2, 20, 16), (48, 16), (48,), (24, 48))]
    result = gradients(torch.compile(loss, backend="tilehound", **GRAPHS), *inputs)
    assert_right(result, partial(gradients, loss), *inputs)
    fused = [each.partition("epilogue=")[2] for each in problems if "_backward" in each]
    assert fused == [f"{name}_backward(acc,residual)"] * bool(name)


def test_a_weights_gradient_is_not_rounded_on_its_way_to_fp32(device, problems):
    def loss(x, w, factors):
        return (functional.linear(x, w.to(x.dtype)) * factors).sum()

    x, w, factors = (
        normal(64, 16, device=device),
        torch.randn(24, 16, device=device),
        normal(64, 24, device=device),
    )
    result = gradients(torch.compile(loss, backend="tilehound", **GRAPHS), x, w, factors)[1]
    torch.testing.assert_close(result, (factors.double().T @ x.double()).float(), rtol=1e-4, atol=1e-4)
    assert sum("out=f32,layout=nt" in each for each in problems) == 1


def test_a_product_is_added_into_fp32(device, problems):
    def accumulate(total, grad, x):
        return total + (grad.T @ x).float()

    inputs = torch.randn(24, 16, device=device), normal(64, 24, device=device), normal(64, 16, device=device)
    result = torch.compile(accumulate, backend="tilehound", **GRAPHS)(*inputs)
    torch.testing.assert_close(
        result, accumulate(*(each.cpu().float() for each in inputs)).to(device), rtol=1e-4, atol=1e-4
    )
    assert problems == ["gemm:m=24,n=16,k=64,batch=1,dtype=bf16,out=f32,layout=nt,epilogue=beta"]


def modulated(x, *parts):
    """Twice, as a block of Wan does."""
    for shift, scale in (parts[:2], parts[2:]):
        x = functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift
    return x.sin().sum()


def modulated_by_table(x, table):
    return modulated(x, *table.chunk(4, 1))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("loss", "rows"), [(modulated, [1] * 4), (modulated_by_table, [4])])
def test_inductor_fuses_no_sums_of_mixed_order_where_they_are_concatenated(
    uncompiled, monkeypatch, loss, rows, dynamic
):
    fusing, inner = [], torch._inductor.compile_fx.compile_fx_inner

    def noted(*arguments, **options):
        fusing.append(torch._inductor.config.triton.mix_order_reduction)
        return inner(*arguments, **options)

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx_inner", noted)
    inputs = [torch.randn(1, each, 16) for each in (24, *rows)]
    gradients(torch.compile(loss, backend="tilehound", dynamic=dynamic), *inputs)
    assert fusing == [True, loss is modulated]


def test_every_part_of_a_modulation_tables_gradient_is_written(cuda):
    """It is large enough for Inductor to fuse the sums."""
    inputs = [torch.randn(1, each, 1536, device=cuda) for each in (32760, 4)]
    _, result = gradients(torch.compile(modulated_by_table, backend="tilehound"), *inputs)
    _, expected = gradients(modulated_by_table, *inputs)
    assert torch.dist(result, expected) < 1e-3 * expected.norm()
