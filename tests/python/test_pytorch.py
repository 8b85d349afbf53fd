"""Autograd, autocast, compiling, modes and transforms."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from checks import assert_exact, counting, whole_numbers
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import tilehound

GEMM = torch.ops.tilehound.gemm.default


def leaves(device: str, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [whole_numbers(*shape, device=device).requires_grad_() for shape in shapes]


def test_opcheck(device: str) -> None:
    a, w, c, bias, batch = leaves(device, (64, 64), (64, 64), (64, 64), (64,), (3, 64, 64))
    torch.library.opcheck(GEMM, (a, w.detach().T.requires_grad_(), c, bias, 0.5, 2.0, False))
    torch.library.opcheck(GEMM, (batch, batch.detach(), None, None, 1.0, 0.0, True))


def test_first_and_second_derivatives_match_finite_differences() -> None:
    """The operator runs float64 on PyTorch, with the same derivatives."""
    for batch in [(), (2,)]:
        shapes = [(*batch, 3, 4), (*batch, 2, 4), (*batch, 3, 2), (2,)]
        inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
            assert check(lambda a, w, c, bias: GEMM(a, w.mT, c, bias, 0.5, 3.0, False), inputs)


def test_gradients_are_float64s(device: str) -> None:
    inputs = leaves(device, (2, 32, 64), (64, 64), (64,))
    x, w, bias = doubles = [each.detach().double().requires_grad_() for each in inputs]
    grad = whole_numbers(2, 32, 64, device=device)
    with torch.no_grad():
        tilehound.linear(*inputs)  # A plan from inference must not lose the gradients of a later call.
    with counting(own=3):
        results = torch.autograd.grad(tilehound.linear(*inputs), inputs, grad)
    expected = torch.autograd.grad(functional.linear(x, w, bias), doubles, grad.double())
    for result, values in zip(results, expected, strict=True):
        assert_exact(result, values)
    assert results[1].is_contiguous()


def test_autocast_casts_as_pytorch_does(device: str) -> None:
    x, w = (whole_numbers(64, 64, device=device, dtype=torch.float32).requires_grad_() for _ in range(2))
    expected = x.double() @ w.double().T
    with torch.autocast(device, torch.bfloat16):
        with counting(own=2):
            results = [tilehound.linear(x, w), tilehound.matmul(x.detach().half(), w.detach().half().T)]
        assert tilehound.linear(x.double(), w.double()).dtype == torch.float64
    for result in results:
        assert result.dtype == torch.bfloat16
        assert_exact(result, expected)
    assert torch.autograd.grad(results[0].sum(), w)[0].dtype == torch.float32


def block(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    hidden = tilehound.linear(x, w, bias, activation="relu")
    return tilehound.addmm(bias, tilehound.matmul(hidden, w).flatten(0, 1), w.T)


def test_compiling_needs_one_graph_for_any_token_count(device: str) -> None:
    w, bias = leaves(device, (64, 64), (64,))
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (32, 28):
        [x] = leaves(device, (2, tokens, 64))
        with counting(own=9), torch._dynamo.config.patch(error_on_recompile=True):
            result = compiled(x, w, bias)
            grads = torch.autograd.grad(result, [x, w], torch.ones_like(result))
        expected = block(x, w, bias)
        assert_exact(result, expected)
        # The weight's three gradients may be added in another order.
        for grad, eager in zip(grads, torch.autograd.grad(expected.sum(), [x, w]), strict=True):
            assert (grad - eager).norm() <= 0.01 * eager.norm()


def test_inductor_runs_the_operator(device: str) -> None:
    x, w = whole_numbers(2, 32, 64, device=device), whole_numbers(64, 64, device=device)
    compiled = torch.compile(lambda x, w: tilehound.linear(x, w), fullgraph=True)
    with counting(own=1):
        assert_exact(compiled(x, w), x.double() @ w.double().T)


def test_fake_tensors_of_a_gpu_need_no_gpu() -> None:
    with FakeTensorMode(), counting():
        x, w = (torch.empty(shape, device="cuda", dtype=torch.float16) for shape in [(5, 8), (8, 3)])
        result = GEMM(x, w, None, None, 1.0, 0.0, False)
    assert (result.shape, result.dtype, result.device.type) == ((5, 3), torch.float16, "cuda")


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize("tracing_mode", ["real", "fake", "symbolic"])
def test_tracers_see_a_call_that_has_a_plan(tracing_mode: Any) -> None:
    x, w = whole_numbers(4, 8), whole_numbers(6, 8)
    tilehound.linear(x, w)
    graph = make_fx(lambda x, w: tilehound.linear(x, w), tracing_mode=tracing_mode)(x, w)
    assert GEMM in [node.target for node in graph.graph.nodes]
    assert_exact(graph(-x, w), -x.double() @ w.double().T)


@pytest.mark.usefixtures("simulated")
def test_function_modes_and_subclasses_see_a_call_that_has_a_plan() -> None:
    seen = []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            seen.append(func)
            return func(*args, **kwargs or {})

    class Marked(Tensor):
        pass

    x = whole_numbers(8, 8)
    tilehound.linear(x, x)
    with Watcher():
        tilehound.linear(x, x)
    assert GEMM in seen
    with counting(fallback=1, fallback_tensor=1):
        assert type(tilehound.linear(x, x.as_subclass(Marked))) is Marked


@pytest.mark.usefixtures("simulated")
def test_transforms_and_forward_derivatives_are_right() -> None:
    x, w, tangent = whole_numbers(8, 8), whole_numbers(8, 8), whole_numbers(8, 8)
    tilehound.linear(x, w)
    assert_exact(torch.vmap(tilehound.linear, (0, None))(x, w), x @ w.T)
    assert_exact(torch.func.grad(lambda x: tilehound.linear(x, w).sum())(x), w.sum(0).expand(8, 8))
    with forward_ad.dual_level():
        result = forward_ad.unpack_dual(tilehound.linear(forward_ad.make_dual(x, tangent), w))
    assert result.tangent is not None
    assert_exact(result.tangent, tangent @ w.T)


def test_a_small_model_trains_to_the_same_loss_curve(device: str) -> None:
    def losses(linear: Callable[..., Tensor]) -> Tensor:
        torch.manual_seed(2)
        first, second = torch.nn.Linear(64, 64, device=device), torch.nn.Linear(64, 64, device=device)
        optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=4, momentum=0.5)
        x = torch.randn(64, 64, device=device)
        curve = []
        for _ in range(40):
            with torch.autocast(device, torch.bfloat16):
                y = linear(linear(x, first.weight, first.bias).tanh(), second.weight, second.bias)
            curve.append(functional.mse_loss(y.float(), x.sin()))
            optimizer.zero_grad()
            torch.autograd.backward(curve[-1])
            optimizer.step()
        return torch.stack(curve).detach()

    with counting(own=40 * 5):
        curve = losses(tilehound.linear)
    assert curve[-1] < curve[0] / 2
    torch.testing.assert_close(curve, losses(functional.linear), rtol=0.02, atol=0)
