"""Layers that share their input become one launch, on their weights where they lie."""

import random

import pytest
import torch
from checks import counting
from test_backend import GRAPHS, assert_right, check, normal
from torch.nn import functional

from tilehound._siblings import siblings


@pytest.fixture
def gpu(simulated, uncompiled):
    return simulated


def layers(x, weights, biases):
    return [functional.linear(x, w, bias) for w, bias in zip(weights, biases, strict=True)]


def summed(*arguments):
    return [each.float().cumsum(-1) for each in layers(*arguments)]


@pytest.mark.parametrize(
    ("widths", "launches"),
    [((128, 64, 64), [256]), ((64,) * 5, [192, 128]), ((64, 24, 128), [192, 24]), ((64,), [64])],
)
def test_up_to_three_are_one_launch(gpu, widths, launches):
    weights = [normal(n, 16) for n in widths]
    biases = [None if number == 0 else normal(n) for number, n in enumerate(widths)]
    check(summed, normal(2, 4, 16), weights, biases, **GRAPHS)
    assert [call.n for call in gpu.launches] == launches
    assert gpu.launches[0].b == weights[0].data_ptr()


def test_a_weight_that_depends_on_its_sibling_is_left_alone(gpu):
    check(lambda x, w: x @ (x @ w.T).T, normal(64, 64), normal(64, 64), **GRAPHS)
    assert [call.n for call in gpu.launches] == [64, 64]


def test_results_that_show_their_strides_stay_dense(gpu):
    def program(*arguments):
        q, k = layers(*arguments)
        return q, k.as_strided((4, 4), (64, 2)) + 1

    inputs = normal(4, 16), [normal(64, 16), normal(64, 16)], [None, None]
    assert check(program, *inputs, **GRAPHS)(*inputs)[0].is_contiguous()
    assert {call.n for call in gpu.launches} == {128}


@torch.library.custom_op("test_siblings::double", mutates_args=("x",))
def double(x: torch.Tensor) -> None:
    x.mul_(2)


def test_results_that_a_custom_operator_changes_in_place_stay_dense(gpu):
    def program(*arguments):
        q, k = layers(*arguments)
        double(q.view(-1, 2, 32)[1:, 1])  # The graph has this view as strides and an offset.
        return q * k

    check(program, normal(4, 16), [normal(64, 16), normal(64, 16)], [None, None], **GRAPHS)
    assert {call.n for call in gpu.launches} == {128}


def test_siblings_lie_anywhere_on_the_gpu(cuda):
    draw = random.Random(1)
    for rows in (1, 16, 200, 3000):
        k, widths = 8 * draw.randint(1, 200), [64 * draw.randint(1, 20) for _ in range(draw.randint(2, 3))]
        x = normal(rows, k, device="cuda")
        # The same plan serves other addresses, in another order and with another distance.
        for shift in (0, 8, 0):
            weights = [normal(n * k + shift, device="cuda")[shift:].view(n, k) for n in widths[::-1]][::-1]
            weights[0] = weights[0].clone()
            biases = [
                None if number == rows % 3 else normal(n, device="cuda") for number, n in enumerate(widths)
            ]
            with counting(own=1):
                result = siblings(x, weights, biases)
            assert_right(result, lambda *each: torch.cat(layers(*each), 1), x, weights, biases)
