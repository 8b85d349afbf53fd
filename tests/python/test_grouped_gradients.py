"""The gradients of grouped products come from own kernels, and no group's rows reach another's."""

import math
from itertools import accumulate, pairwise

import pytest
import torch
from checks import assert_exact, counting, whole_numbers
from torch import Tensor

import tilehound

ROWS = [1, 0, 15, 16, 17, 0, 0, 64, 65, 130, 0]


def make_inputs(device, transposed=False, dtype=torch.bfloat16, k=72, n=264, rows=ROWS):
    """With five rows of no group."""
    shapes = (sum(rows) + 5, k), (len(rows), n, k) if transposed else (len(rows), k, n), (len(rows), n)
    a, b, bias = (whole_numbers(*shape, device=device, dtype=dtype) for shape in shapes)
    ends = torch.tensor(list(accumulate(rows)), dtype=torch.int32, device=device)
    return [each.requires_grad_() for each in (a, b.mT if transposed else b, bias)], ends


def own(a, b, bias, ends):
    return tilehound.grouped_matmul(a, b, ends, bias=bias)


def plain(a, b, bias, ends):
    starts = [0, *ends.tolist()]
    products = [a[first:end] @ b[group] + bias[group] for group, (first, end) in enumerate(pairwise(starts))]
    return torch.cat([*products, a.new_zeros(len(a) - starts[-1], b.shape[2])])


def assert_right(function, inputs: list[Tensor], ends: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    found = torch.autograd.grad(function(*inputs, ends), inputs, grad)
    exact = [each.detach().double().requires_grad_() for each in inputs]
    for each, right in zip(
        found, torch.autograd.grad(plain(*exact, ends), exact, grad.double()), strict=True
    ):
        torch.testing.assert_close(each, right.to(each.dtype), rtol=0, atol=0, equal_nan=True)
    return found


@pytest.mark.parametrize(("transposed", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_nan_stays_in_its_group_and_a_gradient_lies_as_its_weight(device, transposed, dtype):
    inputs, ends = make_inputs(device, transposed, dtype)
    grad = whole_numbers(len(inputs[0]), 264, device=device, dtype=dtype)
    for rows in (slice(16, 32), slice(-5, None)):
        inputs[0].detach()[rows] = grad[rows] = math.nan
    with counting(own=4):
        _, of_b, _ = assert_right(own, inputs, ends, grad)
    assert of_b.stride() == inputs[1].stride()
    assert of_b.isnan().flatten(1).any(1).nonzero().tolist() == [[3]]


def test_a_gradient_may_lie_in_any_way(device):
    inputs, ends = make_inputs(device, n=16)
    rows, wide = len(inputs[0]), whole_numbers(400, 400, device=device)
    grads = wide[:rows, 8:24], wide[:rows, 1:17], wide[:16, :rows].T, wide[0, :16], wide[0, 0]
    for grad in grads:
        with counting(own=4):
            assert_right(own, inputs, ends, grad.expand(rows, 16))


def test_what_no_kernel_takes_is_still_right(device):
    for options in ({"dtype": torch.float32}, {"k": 12}, {"rows": [0, 0]}):
        inputs, ends = make_inputs(device, n=16, **options)
        assert_right(own, inputs, ends, whole_numbers(len(inputs[0]), 16, device=device).to(inputs[0].dtype))
    (a, b, bias), ends = make_inputs(device, n=16, rows=[0, 0])
    assert_right(own, [a[:0], b, bias], ends, a.new_empty(0, 16))


def test_second_derivatives_are_right():
    inputs, ends = make_inputs("cpu", dtype=torch.float64, k=3, n=2, rows=[2, 0, 3])
    assert torch.autograd.gradgradcheck(lambda *each: own(*each, ends)[:5], inputs)


def test_it_compiles_whole(device):
    inputs, ends = make_inputs(device, True, n=16)
    compiled = torch.compile(own, backend="aot_eager", fullgraph=True, dynamic=True)
    with counting(own=4):
        assert_right(compiled, inputs, ends, whole_numbers(len(inputs[0]), 16, device=device))


@pytest.mark.parametrize("constraints", [{"sms": 3}, {"batch_invariant": True}])
def test_constraints_are_kept_on_own_kernels(cuda, constraints):
    tilehound.constrain(**constraints)
    inputs, ends = make_inputs(cuda, True)
    with counting(own=4):
        assert_right(own, inputs, ends, whole_numbers(len(inputs[0]), 264, device=cuda))


def test_a_captured_backward_pass_follows_new_group_sizes(cuda):
    inputs, ends = make_inputs(cuda, True)
    grad, graph = whole_numbers(len(inputs[0]), 264, device=cuda), torch.cuda.CUDAGraph()
    assert_right(own, inputs, ends, grad)
    with torch.cuda.graph(graph):
        leaves = [each.detach().requires_grad_() for each in inputs]
        found = torch.autograd.grad(own(*leaves, ends), leaves, grad)
    ends.copy_(torch.tensor(list(accumulate(reversed(ROWS)))))
    graph.replay()
    for each, right in zip(found, assert_right(own, inputs, ends, grad), strict=True):
        assert_exact(each, right)
