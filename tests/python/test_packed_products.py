"""Products with packed weights, against the weight in float64."""

import math

import pytest
import torch
from checks import assert_exact, plain_activation, whole_numbers
from packed_cases import VARIANTS, random_case, two_of_four

import tilehound


def packed_case(variant, shape, device, dtype=torch.bfloat16):
    """A group's scale is applied to each weight, which is then rounded. A row's is applied to the sum."""
    given, weight = random_case(variant, shape, device, dtype)
    is_rounded = variant.startswith("int4") or variant == "fp8 block"
    return tilehound.pack_weight(**given), weight.to(dtype).double() if is_rounded else weight


def assert_rounded(result, expected, roundings=1):
    error = roundings * torch.finfo(result.dtype).eps / 2
    torch.testing.assert_close(result.double(), expected, rtol=error, atol=2e-5 * float(expected.abs().max()))


@pytest.fixture(autouse=True)
def nothing_falls_back(request):
    before = tilehound.stats()["fallback"]
    yield
    assert tilehound.stats()["fallback"] == before or "pytorch" in request.node.name


@pytest.mark.parametrize("variant", VARIANTS)
def test_linear_is_the_product_with_the_weight(device, variant):
    for m, n, k, dtype in ((3, 48, 384, torch.bfloat16), (70, 21, 480, torch.float16)):
        packed, weight = packed_case(variant, (n, k), device, dtype)
        x = torch.randn(m, k, device=device, dtype=dtype)
        assert_rounded(tilehound.linear(x, packed), x.double() @ weight.T)


def test_neighbouring_zero_points_are_kept_apart(device):
    zeros = torch.tensor([[0], [15], [8]], device=device)
    codes = torch.full((3, 128), 3, device=device, dtype=torch.uint8)
    packed = tilehound.pack_weight(codes, "int4", torch.ones(3, 1, device=device).half(), zeros)
    assert tilehound.linear(torch.eye(128, device=device).half()[5:6], packed).tolist() == [[3, -12, -5]]


@pytest.mark.parametrize("variant", ["int4 32 zeros", "int4 64"])
def test_the_identity_gives_the_weight_itself(device, variant):
    packed, weight = packed_case(variant, (64, 128), device)
    assert_exact(tilehound.linear(torch.eye(128, device=device).bfloat16(), packed), weight.T)


@pytest.mark.parametrize("columns", [slice(None), slice(100, 203)], ids=["whole", "split"])
def test_activation_order(device, columns):
    given, weight = random_case("int4 32 zeros", (48, 384), device)
    shuffled = torch.randperm(384, device=device)[columns]
    packed = tilehound.pack_weight(**given | {"w": given["w"][:, shuffled]}, g_idx=shuffled // 32)
    x = torch.randn(3, len(shuffled), device=device).bfloat16()
    assert_rounded(tilehound.linear(x, packed), x.double() @ weight.bfloat16().double()[:, shuffled].T)


def test_mxfp4_scales_reach_from_subnormal_to_nan(device):
    scales = torch.tensor([0, 108, 255, 254], device=device, dtype=torch.uint8).view(4, 1).expand(4, 4)
    packed = tilehound.pack_weight(torch.full((4, 128), 2, device=device, dtype=torch.uint8), "mxfp4", scales)
    x = (
        torch.eye(128, device=device).bfloat16()[:2]
        * torch.tensor([[1], [2.0**100]], device=device).bfloat16()
    )
    expected = torch.tensor(
        [[2.0**-127, 2.0**-19, math.nan, 2.0**127], [2.0**-27, 2.0**81, math.nan, math.inf]]
    )
    torch.testing.assert_close(
        tilehound.linear(x, packed).float().cpu(), expected, rtol=0, atol=0, equal_nan=True
    )


def test_two_sparse_layers_take_batches_and_transposed_views(device):
    up, down = (two_of_four(whole_numbers(*shape, device=device)) for shape in ((1024, 256), (256, 1024)))
    first, second = (tilehound.pack_weight(w, "2:4") for w in (up, down))
    for x in (whole_numbers(2, 64, 256, device=device), whole_numbers(256, 128, device=device).T):
        hidden = (x.double() @ up.double().T).bfloat16()
        assert_exact(tilehound.linear(tilehound.linear(x, first), second), hidden.double() @ down.double().T)


def test_a_sparse_tile_is_not_overwritten_while_it_is_multiplied(cuda):
    """Only a GPU full of long pipelines lets a load overtake a product."""
    w = two_of_four(whole_numbers(1024, 4096, device=cuda))
    packed = tilehound.pack_weight(w.repeat(28, 1), "2:4")
    x = whole_numbers(16, 4096, device=cuda)
    expected = (x.double() @ w.double().T).repeat(1, 28)
    for _ in range(10):
        assert_exact(tilehound.linear(x, packed), expected)


@pytest.mark.parametrize("variant", ["int4", "nvfp4"])
def test_a_gated_pair_from_one_weight_or_two(device, variant):
    given, _ = random_case(variant, (96, 256), device)
    halves = [
        tilehound.pack_weight(**given | {"w": w, "scales": scales})
        for w, scales in zip(given["w"].chunk(2), given["scales"].chunk(2), strict=True)
    ]
    whole = tilehound.pack_weight(**given)
    weight = whole.unpack(torch.float64 if variant == "nvfp4" else None).double()
    x, bias, residual = (torch.randn(shape, device=device).bfloat16() for shape in ((5, 256), (96,), (5, 48)))
    expected = plain_activation(x.double() @ weight.T + bias.double(), "swiglu")
    assert_rounded(
        tilehound.linear(x, whole, bias, activation="swiglu", residual=residual), expected + residual, 2
    )
    before = tilehound.stats()["own"]
    assert_rounded(tilehound.linear(x, tuple(halves), bias.chunk(2), activation="swiglu"), expected, 2)
    assert tilehound.stats()["own"] == before + 1


@pytest.mark.parametrize("variant", ["mxfp4", "lossless"])
def test_groups(device, variant):
    packed, weight = packed_case(variant, (4, 32, 128), device)
    x = torch.randn(50, 128, device=device).bfloat16()
    ends = [7, 7, 30, 50]
    result = tilehound.grouped_matmul(x, packed, torch.tensor(ends, device=device, dtype=torch.int32))
    parts = zip(x.double().tensor_split(ends[:-1]), weight, strict=True)
    assert_rounded(result, torch.cat([rows @ matrix.T for rows, matrix in parts]))


@pytest.mark.parametrize("fast", [False, True])
def test_sparse_fp8(device, fast):
    x, w = whole_numbers(20, 400, device=device), two_of_four(whole_numbers(40, 400, device=device))
    scale_x, scale_w = (
        torch.exp2(whole_numbers(*shape, device=device).float()) for shape in ((20, 1), (1, 40))
    )
    packed = tilehound.pack_weight(w.to(torch.float8_e4m3fn), "2:4")
    result = tilehound.scaled_matmul(
        x.to(torch.float8_e4m3fn), packed, scale_x, scale_w, fast_accumulation=fast
    )
    assert_exact(result, x.double() @ w.double().T * scale_x * scale_w)


def test_the_input_has_a_gradient(device):
    packed, weight = packed_case("int4", (48, 384), device)
    x = torch.randn(3, 384, device=device).bfloat16().requires_grad_()
    bias = torch.zeros(48, device=device).bfloat16().requires_grad_()
    result = tilehound.linear(x, packed, bias, activation="relu")
    result.sum().backward()
    torch.testing.assert_close(x.grad.double(), (result > 0).double() @ weight, rtol=0.02, atol=0.1)
    assert_exact(bias.grad, (result > 0).sum(0))


@pytest.mark.usefixtures("uncompiled")
def test_compiled_with_any_number_of_tokens(device):
    given, _ = random_case("int4 32 zeros", (48, 384), device)
    packed = tilehound.pack_weight(**given, g_idx=torch.randperm(384, device=device) // 32)

    def layer(x):
        return tilehound.linear(x, packed) + 1

    compiled = torch.compile(layer, backend="tilehound", fullgraph=True, dynamic=True)
    for tokens in (3, 5):
        x = torch.randn(tokens, 384, device=device).bfloat16()
        assert torch.equal(compiled(x), layer(x))


def test_with_batch_invariance_a_row_keeps_its_bits(cuda):
    packed, _ = packed_case("int4", (512, 2048), cuda)
    x = torch.randn(300, 2048, device=cuda).bfloat16()
    tilehound.constrain(batch_invariant=True)
    assert torch.equal(tilehound.linear(x[299:], packed), tilehound.linear(x, packed)[299:])


def test_a_cuda_graph_reads_new_inputs(cuda):
    packed, weight = packed_case("int4", (48, 384), cuda)
    x = torch.zeros(3, 384, device=cuda).bfloat16()
    tilehound.linear(x, packed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = tilehound.linear(x, packed)
    x.normal_()
    graph.replay()
    assert_rounded(result, x.double() @ weight.T)


def test_pytorch_multiplies_by_the_unpacked_weight_without_a_gpu():
    packed, weight = packed_case("int4 32 zeros", (20, 100), "cpu")
    x = torch.randn(3, 100).bfloat16()
    assert_rounded(tilehound.linear(x, packed), x.double() @ weight.T, 2)


def test_autocast_to_the_other_type_casts_the_result(device):
    packed, weight = packed_case("int4", (48, 384), device)
    experts, weights = packed_case("int4", (1, 48, 384), device)
    x = torch.randn(3, 384, device=device).bfloat16()
    with torch.autocast(device, torch.float16):
        plain, gated = tilehound.linear(x, packed), tilehound.linear(x, (packed, packed), activation="reglu")
        grouped = tilehound.grouped_matmul(x, experts, torch.tensor([3], device=device, dtype=torch.int32))
    assert plain.dtype == gated.dtype == grouped.dtype == torch.float16
    expected = x.double() @ weight.T
    assert_rounded(plain.bfloat16(), expected)
    assert_rounded(gated.bfloat16(), expected.relu() * expected, 2)
    assert_rounded(grouped.bfloat16(), x.double() @ weights[0].T)


def test_unpacking_can_be_compiled(device):
    given, _ = random_case("int4 64 zeros", (16, 256), device)
    packed = tilehound.pack_weight(**given, g_idx=torch.randint(4, (256,), device=device))
    compiled = torch.compile(lambda: packed.unpack(torch.float32), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(), packed.unpack(torch.float32))


def test_no_tokens_give_an_empty_result(device):
    packed, _ = packed_case("int4", (16, 128), device)
    assert tilehound.linear(torch.zeros(2, 0, 128, device=device).bfloat16(), packed).shape == (2, 0, 16)


def test_an_input_that_does_not_fit_is_refused(device):
    packed, _ = packed_case("int4", (16, 128), device)
    with pytest.raises(ValueError, match=r"the input is \(2, 120\) and the packed weight \(16, 128\)"):
        tilehound.linear(torch.zeros(2, 120, device=device).bfloat16(), packed)
    with pytest.raises(ValueError, match=r"bias is \(16,\) of torch.float32"):
        tilehound.linear(
            torch.zeros(2, 128, device=device).bfloat16(),
            packed,
            torch.zeros(16, device=device, requires_grad=True),
        )
    with pytest.raises(ValueError, match=r"a is torch.float16, b is torch.bfloat16"):
        tilehound.linear(torch.zeros(2, 128, device=device).half(), packed)
