"""`moe` with gradients runs on own kernels, and is as accurate as the plain formula."""

import copy
import math
from functools import partial

import pytest
import torch
from checks import counting
from simulated_moe import plain_moe
from test_moe import GPT_OSS, make_biases, make_layer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tilehound
from tilehound._moe_formula import Gate, Layer, compute_with_pytorch


def formula(*layer, gate_up_bias=None, down_bias=None, **gate):
    return compute_with_pytorch(Layer(*layer, gate_up_bias, down_bias), Gate(**gate))


def gradient_of(result):
    """Tokens with equal rows would have equal rounding errors, which a bias's gradient adds up."""
    generator = torch.Generator(result.device).manual_seed(0)
    return torch.randint(-3, 4, result.shape, generator=generator, device=result.device).to(result)


def with_gradients(function, layer, dtype=None, **options):
    def leaf(each):
        is_float = isinstance(each, torch.Tensor) and each.is_floating_point()
        return each.detach().to(dtype or each.dtype).requires_grad_() if is_float else each

    layer, options = [leaf(each) for each in layer], {name: leaf(each) for name, each in options.items()}
    leaves = [each for each in (*layer, *options.values()) if getattr(each, "requires_grad", False)]
    result = function(*layer, **options)
    return [result, *torch.autograd.grad(result, leaves, gradient_of(result))]


def assert_right(function, layer, **options):
    exact = with_gradients(plain_moe, layer, torch.float64, **options)
    found = with_gradients(function, layer, **options)
    for own, plain, truth in zip(found, with_gradients(formula, layer, **options), exact, strict=True):
        assert (own.shape, own.dtype) == (plain.shape, plain.dtype)
        assert (own - truth).norm() <= 2 * (plain - truth).norm()
    return found


@pytest.mark.parametrize(
    ("activation", "dtype"),
    [("swiglu", torch.bfloat16), ("geglu_tanh", torch.float16), ("relu2", torch.bfloat16)],
)
def test_each_activation_has_its_gradients(device, activation, dtype):
    layer = make_layer(device, tokens=40, top=3, dtype=dtype, gated=activation != "relu2")
    with counting(own=6):
        assert_right(tilehound.moe, layer, activation=activation)


def test_transposed_weights_with_biases_get_gradients_that_lie_as_they_do(device):
    layer = make_layer(device, tokens=40)
    layer[1:3] = (each.mT.contiguous().mT for each in layer[1:3])
    layer[3], layer[4] = layer[3].int(), layer[4].bfloat16()
    with counting(own=8):
        found = assert_right(tilehound.moe, layer, **GPT_OSS, **make_biases(layer))
    assert [each.stride() for each in found[2:4]] == [each.stride() for each in layer[1:3]]


def test_nan_in_skipped_pairs_and_unused_experts_reaches_no_gradient(device):
    layer = make_layer(device, tokens=4)
    layer[3] = torch.tensor([[0, -1], [-1, -1], [2, 0], [4, 2**32]], device=device)
    biases = make_biases(layer)
    before = with_gradients(tilehound.moe, layer, **biases)
    layer[4][(layer[3] < 0) | (layer[3] > 3)] = math.nan
    for each in (*layer[:3], *biases.values()):
        each[1::2] = math.nan
    found = with_gradients(tilehound.moe, layer, **biases)
    torch.testing.assert_close(found, before, rtol=0, atol=0)
    assert not any(each[1::2].any() for each in found)
    with torch.autograd.set_detect_anomaly(True):
        torch.testing.assert_close(with_gradients(tilehound.moe, layer, **biases), before, rtol=0, atol=0)


@pytest.mark.parametrize(("place", "launches"), [(0, 4), (1, 4), (2, 3), (4, 3)])
def test_only_the_gradients_that_are_needed_are_computed(simulated, place, launches):
    layer = make_layer("cpu")
    expected = with_gradients(tilehound.moe, layer)[min(place + 1, 4)]
    layer[place].requires_grad_()
    with counting(own=launches):
        result = tilehound.moe(*layer)
        result.backward(gradient_of(result))
    assert torch.equal(layer[place].grad, expected)


def test_compiling_and_checkpointing_keep_the_bits_and_autocast_its_rounding(device):
    layer = make_layer(device, tokens=9)
    expected = with_gradients(tilehound.moe, layer)
    for function in (
        torch.compile(tilehound.moe, backend="aot_eager", fullgraph=True, dynamic=True),
        partial(checkpoint, tilehound.moe, use_reentrant=False),
    ):
        torch.testing.assert_close(with_gradients(function, layer), expected, rtol=0, atol=0)
    with counting(own=6):
        found = with_gradients(torch.autocast(device, torch.bfloat16)(tilehound.moe), layer, torch.float32)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_dtype=False)


def test_second_derivatives_are_near_the_formulas(device):
    def penalty(function, *layer):
        leaves = [*layer[:3], layer[4]]
        first = torch.autograd.grad(function(*layer).square().sum(), leaves, create_graph=True)
        return sum(each.square().sum() for each in first)

    layer = make_layer(device, tokens=12)
    exact = with_gradients(partial(penalty, plain_moe), layer, torch.float64)
    for own, truth in zip(with_gradients(partial(penalty, tilehound.moe), layer), exact, strict=True):
        assert (own - truth).norm() < 0.03 * truth.norm()


@pytest.mark.parametrize("inner", [24, 224])
def test_a_step_in_bfloat16_makes_no_rows_in_float32(simulated, inner):
    """They would take more memory than all that the stock code holds."""
    layer, sizes = make_layer("cpu", tokens=40, inner=inner), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            result = operator(*arguments, **options or {})
            if getattr(result, "dtype", None) == torch.float32:
                sizes.append(result.numel())
            return result

    biases = make_biases(layer)
    with Watch(), counting(own=8):
        with_gradients(tilehound.moe, layer, **biases)
    assert max(sizes) == layer[3].numel()


def test_a_step_never_waits_and_repeats_its_bits(cuda):
    layer = make_layer(cuda, tokens=2000, experts=16, top=8, hidden=512, inner=264)
    biases = make_biases(layer)
    expected = assert_right(tilehound.moe, layer, **biases)
    torch.cuda.set_sync_debug_mode("error")
    try:
        repeats = [with_gradients(tilehound.moe, layer, **biases) for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(repeats, [expected] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_an_optimised_block_trains_on_own_kernels_unless_it_is_small(device, kind, monkeypatch):
    pytest.importorskip("transformers")
    from test_moe_models import KINDS, SMALL, block_of

    stock, x = (
        block_of(kind, device, **SMALL, **KINDS[kind]),
        torch.randn(1, 40, 64, device=device).bfloat16(),
    )
    block = tilehound.optimize(copy.deepcopy(stock))
    with counting(own=0, fallback=1):
        block(x)
    monkeypatch.setattr("tilehound._experts._LEAST_EAGER_WORK", 40 * 2 * 64 * 24)
    with counting(own=8 if kind == "gpt_oss" else 6):
        for each in (block, stock):
            result = each(x.requires_grad_())
            (result[0] if kind == "gpt_oss" else result).square().sum().backward()
    for own, plain in zip(block.parameters(), stock.parameters(), strict=True):
        assert (own.grad - plain.grad).norm() < 0.03 * plain.grad.norm()
