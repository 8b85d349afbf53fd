import math

import pytest
import torch
from checks import counting
from simulated_moe import plain_moe
from torch import Tensor

import tilehound

GPT_OSS = {"interleaved": True, "limit": 1.5, "gate_scale": 1.702, "up_offset": 1.0}


def make_layer(device, tokens=5, experts=4, top=2, hidden=72, inner=40, dtype=torch.bfloat16, gated=True):
    def weight(n, k):
        return (torch.randn(experts, n, k, device=device) / math.sqrt(k)).to(dtype)

    x = torch.randn(tokens, hidden, device=device).to(dtype)
    ids = torch.randint(-1, experts, (tokens, top), device=device)
    weights = torch.rand(tokens, top, device=device)
    return [x, weight(inner * (1 + gated), hidden), weight(hidden, inner), ids, weights]


def make_biases(layer):
    return {
        "gate_up_bias": torch.randn_like(layer[1][..., 0]).contiguous(),
        "down_bias": torch.randn_like(layer[2][..., 0]).contiguous(),
    }


def make_fp8(layer):
    scales = {}
    for place, name in ((1, "gate_up_scales"), (2, "down_scales")):
        scales[name] = (
            0.5 + torch.rand_like(layer[place][:, ::128, ::128], dtype=torch.float32)
        ).contiguous() / 512
        layer[place] = (512 * layer[place]).to(torch.float8_e4m3fn)
    return scales


def assert_near(result: Tensor, expected: Tensor, units: float = 2) -> None:
    """Each token by itself, in units of its type's last place."""
    assert result.shape == expected.shape
    errors = (result.double() - expected).norm(dim=1)
    assert (errors <= units * torch.finfo(result.dtype).eps * expected.norm(dim=1)).all(), errors


@pytest.mark.parametrize(
    ("activation", "dtype"),
    [
        ("swiglu", torch.bfloat16),
        ("geglu", torch.float16),
        ("geglu_tanh", torch.bfloat16),
        ("relu2", torch.float16),
    ],
)
def test_each_activation_gives_the_formula(device, activation, dtype):
    layer = make_layer(device, dtype=dtype, gated=activation != "relu2")
    with counting(own=1):
        result = tilehound.moe(*layer, activation=activation)
    assert result.dtype == dtype
    assert_near(result, plain_moe(*layer, activation))


@pytest.mark.parametrize(
    ("tokens", "experts", "top"), [(1, 512, 10), (70, 3, 9), (700, 512, 8), (3000, 2, 1)]
)
def test_any_routing_gives_the_formula_and_the_same_bits_again(cuda, tokens, experts, top):
    layer = make_layer(cuda, tokens, experts, top)
    layer[3], layer[4] = layer[3].int(), layer[4].bfloat16()
    result = tilehound.moe(*layer)
    assert_near(result, plain_moe(*layer), 3)
    assert all(torch.equal(tilehound.moe(*layer), result) for _ in range(5))
    # A token's bits depend neither on the others nor on the kernel that their number calls for.
    tilehound.constrain(batch_invariant=True)
    x, gate_up, down, ids, weights = layer
    assert torch.equal(
        tilehound.moe(x[-1:], gate_up, down, ids[-1:], weights[-1:]), tilehound.moe(*layer)[-1:]
    )


def test_experts_of_other_ranks_add_nothing(device):
    layer = make_layer(device, tokens=4)
    layer[3] = torch.tensor([[0, -1], [-1, -1], [3, 1], [4, 2**32]], device=device)
    layer[4][(layer[3] < 0) | (layer[3] > 3)] = math.nan
    result = tilehound.moe(*layer, **make_biases(layer), ranks=2)
    assert not result[1::2].any()
    assert result[::2].isfinite().all()
    assert_near(tilehound.moe(*layer), plain_moe(*layer))


def test_a_padding_token_of_nan_leaves_the_others_alone(device):
    layer = make_layer(device)
    layer[3] = layer[3].abs()
    before = tilehound.moe(*layer)
    layer[0][2] = layer[4][2] = math.nan
    assert torch.equal(tilehound.moe(*layer)[[0, 1, 3, 4]], before[[0, 1, 3, 4]])


def test_gpt_oss_has_its_gate_and_biases_with_the_weights_where_they_lie(device):
    layer = make_layer(device)
    layer[1:3] = (weight.mT.contiguous().mT for weight in layer[1:3])
    options = GPT_OSS | make_biases(layer)
    with counting(own=1):
        assert_near(tilehound.moe(*layer, **options), plain_moe(*layer, **options))


def test_slices_are_read_in_place_and_other_layouts_are_copied(simulated):
    x, gate_up, down, ids, weights = make_layer("cpu", experts=8, top=4, hidden=144)
    layer = [x[:, 72:], gate_up[::2, :, :72], down[4:, 72:], ids[:, :2] // 2, weights[:, 2:]]
    assert_near(tilehound.moe(*layer), plain_moe(*layer))
    call = simulated.launches[-1]
    assert [call.x, call.gate_up, call.down] == [each.data_ptr() for each in layer[:3]]
    layer[:2] = x[:1, 1:73].expand(5, -1), layer[1].mT.contiguous().mT
    assert_near(tilehound.moe(*layer), plain_moe(*layer))


@pytest.mark.parametrize("tokens", [3, 600])
def test_fp8_experts_are_within_the_rounding_of_their_inputs(device, tokens):
    layer = make_layer(device, tokens, hidden=256, inner=128)
    scales = make_fp8(layer)
    with counting(own=1):
        assert_near(tilehound.moe(*layer, **scales), plain_moe(*layer, **scales), 12)


def make_packed(weight: Tensor, format: str, largest_scale: int = 124):
    """With the dense weight that it stands for, by the formats' definitions."""
    codes = torch.randint(16, weight.shape, device=weight.device)
    groups = (*weight.shape[:2], -(-weight.shape[2] // 32))
    if format == "int4":
        scales = (torch.rand(groups, device=weight.device) / 16).to(weight.dtype)
        values, factors = codes - 8.0, scales
    else:
        scales = torch.randint(120, 124, groups, device=weight.device, dtype=torch.uint8)
        scales[0, 0, 0] = largest_scale
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=weight.device)
        values, factors = magnitudes[codes % 8] * (1 - codes // 8 * 2), 2 ** (scales - 127.0)
    dense = values * factors.repeat_interleave(32, 2)[..., : weight.shape[2]]
    return tilehound.pack_weight(codes.byte(), format, scales), dense.to(weight.dtype)


@pytest.mark.parametrize(
    ("format", "largest_scale", "tokens"), [("mxfp4", 124, 3), ("mxfp4", 129, 600), ("int4", 0, 40)]
)
def test_packed_experts_give_the_formula_of_their_weights(device, format, largest_scale, tokens):
    x, gate_up, down, *routing = layer = make_layer(device, tokens, hidden=192, inner=96)
    packed, dense = zip(make_packed(gate_up, format), make_packed(down, format, largest_scale), strict=True)
    options = GPT_OSS | make_biases(layer)
    compiled = torch.compile(tilehound.moe, fullgraph=True, backend="aot_eager")
    with counting(own=2):
        result = tilehound.moe(x, *packed, *routing, **options)
        assert torch.equal(compiled(x, *packed, *routing, **options), result)
    assert_near(result, plain_moe(x, *dense, *routing, **options), 3)


def test_packed_experts_that_no_kernel_takes_are_unpacked(simulated):
    for inner, formats, gradient in (
        (32, ("mxfp4", "int4"), False),
        (40, ("mxfp4",) * 2, False),
        (32, ("int4",) * 2, True),
    ):
        x, *weights, ids, shares = make_layer("cpu", hidden=64, inner=inner)
        packed, dense = zip(*map(make_packed, weights, formats), strict=True)
        with counting(fallback=1):
            result = tilehound.moe(x.requires_grad_(gradient), *packed, ids, shares)
        assert result.requires_grad == gradient
        assert_near(result, plain_moe(x, *dense, ids, shares), 8)


@pytest.mark.parametrize("format", ["mxfp4", "fp8"])
def test_a_gradient_keeps_no_widened_weights_and_compiles_whole(simulated, format):
    layer = make_layer("cpu", hidden=128, inner=128)
    scales = make_fp8(layer) if format == "fp8" else {}
    x, *weights, ids, shares = layer
    dense = weights
    if not scales:
        weights, dense = zip(*(make_packed(each, format) for each in weights), strict=True)
    x.requires_grad_()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        eager = tilehound.moe(x, *weights, ids, shares, **scales)
    assert not any(each.dtype == x.dtype and each.numel() > x.numel() and not each.is_meta for each in kept)
    compiled = torch.compile(tilehound.moe, fullgraph=True, backend="eager")(
        x, *weights, ids, shares, **scales
    )
    (expected,) = torch.autograd.grad(plain_moe(x, *dense, ids, shares, **scales).sum(), x)
    for result in (eager, compiled):
        assert_near(torch.autograd.grad(result.sum(), x)[0], expected.double(), 8)


def test_one_captured_graph_follows_new_routing(cuda):
    layer, graph = make_layer(cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = tilehound.moe(*layer)
    for ids in (torch.full_like(layer[3], 3), torch.full_like(layer[3], -1), torch.randint_like(layer[3], 4)):
        layer[3].copy_(ids)
        graph.replay()
        assert_near(result, plain_moe(*layer))


def test_a_compiled_layer_is_one_graph_for_any_tokens(device):
    def block(x, gate_up, down, router):
        ids, weights = tilehound.route(x @ router, 2)
        return tilehound.moe(x, gate_up, down, ids, weights, limit=3.0)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 6):
        x, gate_up, down = make_layer(device, tokens)[:3]
        inputs = x, gate_up, down, down[0, :, :4].contiguous()
        with counting(own=4):
            assert torch.equal(compiled(*inputs), block(*inputs))


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_come_from_the_formula(simulated, compiled):
    layer = make_layer("cpu", tokens=9, dtype=torch.float64)
    options = GPT_OSS | make_biases(layer)
    leaves = [
        each.requires_grad_()
        for each in (*layer[:3], layer[4], options["gate_up_bias"], options["down_bias"])
    ]
    function = torch.compile(tilehound.moe, fullgraph=True, backend="eager") if compiled else tilehound.moe
    results = function(*layer, **options), plain_moe(*layer, **options)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), leaves) for each in results))


def test_what_no_kernel_takes_is_computed_and_counted(device):
    for reason, layer in (
        ("dtype", make_layer(device, dtype=torch.float32)),
        ("shape", make_layer(device, inner=12)),
        ("shape", make_layer(device, experts=513, hidden=8, inner=8)),
        ("tensor", [each.requires_grad_(each.is_floating_point()) for each in make_layer(device, inner=12)]),
    ):
        with counting(fallback=1, **{f"fallback_{reason}": 1}):
            assert_near(tilehound.moe(*layer), plain_moe(*layer), 8)
    assert tilehound.moe(*make_layer(device, tokens=0)).shape == (0, 72)


def test_the_formula_takes_fp8_and_autocast_on_any_device():
    layer = make_layer("cpu", hidden=256, inner=128, dtype=torch.float32)
    with torch.autocast("cpu"):
        assert tilehound.moe(*layer).dtype == torch.bfloat16
    scales = make_fp8(layer)
    with counting(fallback=1, fallback_device=1):
        assert_near(tilehound.moe(*layer, **scales), plain_moe(*layer, **scales), 16)


@pytest.mark.parametrize(
    ("place", "change", "options", "message"),
    [
        (0, lambda x: x[None], {}, r"x is \(1, 5, 72\)"),
        (1, lambda w: w[:, :40], {}, r"gate_up is \(4, 40, 72\); expected \(4, 80, 72\)"),
        (2, Tensor.half, {}, "down is torch.float16; expected torch.bfloat16"),
        (1, lambda w: w.to(torch.float8_e4m3fn), {}, "or else scales"),
        (3, Tensor.float, {}, "expert_ids is torch.float32"),
        (4, lambda w: w[:, :1], {}, r"expert_weights is \(5, 1\); expected \(5, 2\)"),
        (0, Tensor.clone, {"activation": "relu"}, "activation is 'relu'; expected one of swiglu"),
        (0, Tensor.clone, {"limit": 0}, "limit is 0"),
        (0, Tensor.clone, {"activation": "geglu", "gate_scale": 2.0}, "gate_scale is 2.0"),
    ],
)
def test_a_malformed_call_names_its_fault(simulated, place, change, options, message):
    layer = make_layer("cpu")
    layer[place] = change(layer[place])
    with pytest.raises(ValueError, match=message):
        tilehound.moe(*layer, **options)
