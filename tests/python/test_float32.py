from collections.abc import Iterator

import pytest
import torch
from checks import assert_exact, counting, whole_numbers

import tilehound


@pytest.fixture
def tf32() -> Iterator[None]:
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_the_identity_keeps_every_bit(device: str) -> None:
    identity, x = torch.eye(46, device=device), torch.randn(46, 46, device=device)
    with counting(own=4):
        for operand in (x, x.T):
            assert torch.equal(tilehound.matmul(identity, operand), operand)
            assert torch.equal(tilehound.addmm(x, operand, identity, beta=0), operand)


def test_a_layer_and_its_gradients(device: str) -> None:
    x, w, bias = (
        whole_numbers(*shape, device=device, dtype=torch.float32).requires_grad_()
        for shape in [(33, 70), (45, 70), (45,)]
    )
    with counting(own=3):
        result = tilehound.linear(x, w, bias)
        gradients = torch.autograd.grad(result.sum(), (x, w))
    assert_exact(result, x.double() @ w.double().T + bias)
    assert_exact(gradients[0], w.double().sum(0).expand(33, 70))
    assert_exact(gradients[1], x.double().sum(0).expand(45, 70))


def test_a_program_that_allows_tf32_keeps_it(device: str, request: pytest.FixtureRequest) -> None:
    x = whole_numbers(64, 64, device=device, dtype=torch.float32)
    with counting(own=1):
        tilehound.matmul(x, x)
    request.getfixturevalue("tf32")
    with counting(fallback=1, fallback_dtype=1):
        assert_exact(tilehound.matmul(x, x), x.double() @ x.double())
