"""Activations, FP8 and groups."""

import pytest
import torch
from checks import assert_exact, counting, plain_activation, whole_numbers
from torch import Tensor

import tilehound

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ROWS = [162, 0, 277, 46, 0, 83]


def assert_near(result: Tensor, expected: Tensor) -> None:
    """Within a rounding to bf16, and the error of the GPU's tanh."""
    torch.testing.assert_close(
        result.double(), expected, rtol=2**-7, atol=2**-9 * float(expected.abs().max())
    )


def powers_of_two(*shape: int, device: str) -> Tensor:
    return 2.0 ** torch.randint(-2, 2, shape, device=device)


def spread(scales: Tensor, shape: torch.Size, blocks: tuple[int, int]) -> Tensor:
    rows, columns = (torch.arange(size, device=scales.device) for size in shape[-2:])
    return scales.double()[..., rows[:, None] // blocks[0], columns // blocks[1]]


def ends_of(rows: list[int], device: str) -> Tensor:
    return torch.tensor(rows, device=device).cumsum(0).int()


def by_groups(a: Tensor, b: Tensor, rows: list[int], bias: Tensor | None = None) -> Tensor:
    parts = a[: sum(rows)].double().split(rows)
    return torch.cat([x @ b[g].double() + (0 if bias is None else bias[g]) for g, x in enumerate(parts)])


@pytest.mark.parametrize("activation", ["relu", "gelu_tanh", "swiglu", "geglu", "reglu"])
@pytest.mark.parametrize("offset", [0, 1])
def test_an_activation_and_a_residual_are_one_kernel(device: str, activation: str, offset: int) -> None:
    x = (whole_numbers(6 * 64 + 1, device=device) / 8)[offset:][: 6 * 64].view(2, 3, 64)
    w, bias = whole_numbers(96, 64, device=device), whole_numbers(96, device=device)
    expected = plain_activation(x.double() @ w.double().T + bias, activation)
    residual = whole_numbers(*expected.shape, device=device)
    with counting(own=3):
        for added in (residual, residual, residual[0, 0]):
            result = tilehound.linear(x, w, bias, activation=activation, residual=added)  # type: ignore[arg-type]
            assert_near(result, expected + added)


def test_a_gated_pair_has_gradients_and_needs_an_even_width(device: str) -> None:
    x, w = whole_numbers(8, 32, device=device), whole_numbers(16, 32, device=device).requires_grad_()
    exact = w.detach().double().requires_grad_()
    tilehound.linear(x, w, activation="reglu").sum().backward()
    plain_activation(x.double() @ exact.T, "reglu").sum().backward()
    assert w.grad is not None and exact.grad is not None
    assert_near(w.grad, exact.grad)
    with pytest.raises(ValueError, match="15 columns"):
        tilehound.linear(x, w.detach()[:15], activation="swiglu")


@pytest.mark.parametrize(
    ("m", "n", "k", "a_blocks", "b_blocks", "b_type", "out_dtype"),
    [
        (16, 32, 32, (16, 32), (32, 32), E4M3, torch.bfloat16),
        (1, 72, 144, (1, 144), (144, 1), E5M2, torch.float32),
        (37, 72, 144, (1, 144), (144, 72), E4M3, torch.float16),
        (37, 264, 272, (1, 128), (128, 128), E4M3, torch.float32),
    ],
)
def test_scales_follow_their_shapes_and_strides(
    device: str,
    m: int,
    n: int,
    k: int,
    a_blocks: tuple[int, int],
    b_blocks: tuple[int, int],
    b_type: torch.dtype,
    out_dtype: torch.dtype,
) -> None:
    a, b = whole_numbers(m, k, device=device, dtype=E4M3), whole_numbers(n, k, device=device, dtype=b_type).T
    scale_a = powers_of_two(-(-m // a_blocks[0]), -(-k // a_blocks[1]), device=device)
    scale_b = powers_of_two(-(-k // b_blocks[0]), -(-n // b_blocks[1]), device=device)
    expected = (a.double() * spread(scale_a, a.shape, a_blocks)) @ (
        b.double() * spread(scale_b, b.shape, b_blocks)
    )
    with counting(own=2):
        assert_exact(tilehound.scaled_matmul(a, b, scale_a, scale_b, out_dtype=out_dtype), expected)
        transposed = (each.T.contiguous().T for each in (a, b.T, scale_a, scale_b))
        a_by_columns, w_by_columns, *scales = transposed
        result = tilehound.scaled_matmul(
            a_by_columns, w_by_columns.T, scales[0], scales[1], out_dtype=out_dtype
        )
        assert_exact(result, expected)


def test_fp8_that_no_kernel_takes_is_multiplied_by_pytorch(device: str) -> None:
    a, b = (
        whole_numbers(5, 200, device=device, dtype=E4M3),
        whole_numbers(200, 130, device=device, dtype=E5M2),
    )
    scale_a, scale_b = powers_of_two(5, 2, device=device), powers_of_two(2, 2, device=device)
    bias = whole_numbers(130, device=device)
    expected = (a.double() * spread(scale_a, a.shape, (1, 128))) @ (
        b.double() * spread(scale_b, b.shape, (128, 128))
    )
    with counting(fallback=1, fallback_shape=1):
        result = tilehound.scaled_matmul(a, b, scale_a, scale_b, bias=bias, activation="relu")
    assert_exact(result, (expected + bias).relu())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_each_group_gets_its_weight_and_bias(device: str, transposed: bool, dtype: torch.dtype) -> None:
    a, bias = (
        whole_numbers(600, 64, device=device, dtype=dtype),
        whole_numbers(6, 48, device=device, dtype=dtype),
    )
    b = whole_numbers(6, 48, 64, device=device, dtype=dtype).mT
    b = b if transposed else b.contiguous()
    with counting(**{"own" if dtype == torch.bfloat16 else "fallback": 2}):
        plain = tilehound.grouped_matmul(a, b, ends_of(ROWS, device))
        gated = tilehound.grouped_matmul(a, b, ends_of(ROWS, device), bias=bias, activation="reglu")
    assert_exact(plain[: sum(ROWS)], by_groups(a, b, ROWS))
    assert_exact(gated[: sum(ROWS)], plain_activation(by_groups(a, b, ROWS, bias), "reglu"))


@pytest.mark.parametrize(
    ("a_blocks", "b_blocks"), [((568, 256), (256, 256)), ((1, 256), (256, 1)), ((1, 128), (128, 128))]
)
def test_each_group_gets_its_scales(
    device: str, a_blocks: tuple[int, int], b_blocks: tuple[int, int]
) -> None:
    a, b = (
        whole_numbers(568, 256, device=device, dtype=E4M3),
        whole_numbers(6, 256, 256, device=device, dtype=E4M3).mT,
    )
    scale_a = powers_of_two(568 // a_blocks[0], 256 // a_blocks[1], device=device)
    scale_b = powers_of_two(6, 256 // b_blocks[0], 256 // b_blocks[1], device=device)
    scaled = a.double() * spread(scale_a, a.shape, a_blocks), b.double() * spread(scale_b, b.shape, b_blocks)
    with counting(own=1):
        result = tilehound.grouped_matmul(
            a, b, ends_of(ROWS, device), scale_a=scale_a, scale_b=scale_b.squeeze()
        )
    assert_exact(result, by_groups(*scaled, ROWS))


def test_grouped_gradients_leave_out_the_rows_after_the_last_group(device: str) -> None:
    rows = [9, 0, 14]
    inputs = [
        whole_numbers(*shape, device=device).requires_grad_() for shape in ((30, 16), (3, 16, 24), (3, 24))
    ]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    grad = whole_numbers(23, 24, device=device)
    result = tilehound.grouped_matmul(
        inputs[0], inputs[1], ends_of(rows, device), bias=inputs[2], activation="relu"
    )
    expected = by_groups(exact[0], exact[1], rows, exact[2]).relu()
    found = torch.autograd.grad(result[:23], inputs, grad)
    for own, right in zip(found, torch.autograd.grad(expected, exact, grad.double()), strict=True):
        assert_exact(own, right)


def test_mistakes_are_named(device: str) -> None:
    a, b, ends = (
        whole_numbers(8, 32, device=device),
        whole_numbers(2, 32, 16, device=device),
        ends_of([3, 5], device),
    )
    a8, b8, one = a.to(E4M3), b[0].to(E4M3), torch.ones((), device=device)
    for call, message in (
        (lambda: tilehound.grouped_matmul(a, b, ends.long()), "offsets is torch.int64"),
        (lambda: tilehound.grouped_matmul(a, b, ends[:1]), r"offsets is \(1,\); expected \(2,\)"),
        (lambda: tilehound.grouped_matmul(a, b.mT, ends), r"expected \[T, K\] and \[G, K, N\]"),
        (lambda: tilehound.grouped_matmul(a, b.half(), ends), "of one floating type"),
        (lambda: tilehound.grouped_matmul(a, b, ends, bias=b[0, 0]), r"bias is \(16,\)"),
        (lambda: tilehound.grouped_matmul(a8, b.to(E4M3), ends), "need scale_a and scale_b"),
        (lambda: tilehound.scaled_matmul(a, b8, one, one), "scales are for float8"),
        (lambda: tilehound.scaled_matmul(a8, b8, one.expand(7), one), r"\(8, 1\) and \(1, 16\) for rows"),
        (lambda: tilehound.scaled_matmul(a8, b8, one, one.double()), "scale_b is torch.float64"),
        (lambda: tilehound.scaled_matmul(a8, b8, one, one, out_dtype=E4M3), "out_dtype is"),
    ):
        with pytest.raises(ValueError, match=message), counting():
            call()  # type: ignore[no-untyped-call]
    result = tilehound.scaled_matmul(a8, b8, one.requires_grad_(), one)
    with pytest.raises(RuntimeError, match="no gradient for FP8"):
        result.sum().backward()


def expert_layer(x: Tensor, w: Tensor, experts: Tensor, ends: Tensor, head: Tensor, scale: Tensor) -> Tensor:
    hidden = tilehound.grouped_matmul(tilehound.linear(x, w, activation="reglu", residual=x), experts, ends)
    return tilehound.scaled_matmul(hidden.clamp(-3, 3).to(E4M3), head, scale, scale)


def expert_inputs(device: str) -> list[Tensor]:
    x, w, experts = (whole_numbers(*shape, device=device) for shape in ((24, 32), (64, 32), (3, 32, 48)))
    head, scale = whole_numbers(16, 48, device=device, dtype=E4M3).T, torch.full((), 0.5, device=device)
    return [x, w, experts, ends_of([5, 0, 19], device), head, scale]


@pytest.mark.parametrize("dynamic", [False, True])
def test_all_three_compile_whole(device: str, dynamic: bool) -> None:
    inputs = expert_inputs(device)
    compiled = torch.compile(expert_layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    with counting(own=6):
        assert_exact(compiled(*inputs), expert_layer(*inputs))


def test_the_operator_passes_opcheck(device: str) -> None:
    x, w, experts, ends, _, _ = expert_inputs(device)
    for arguments in (
        (x, w.T, x, w[:, 0], None, None, None, "reglu"),
        (x.clone().requires_grad_(), experts.requires_grad_(), None, None, None, None, ends, None),
    ):
        torch.library.opcheck(torch.ops.tilehound.fused_gemm.default, (*arguments, torch.bfloat16, False))


def test_a_graph_follows_new_group_sizes(cuda: str) -> None:
    inputs, graph = expert_inputs(cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = expert_layer(*inputs)
    before = expert_layer(*inputs)
    inputs[3].copy_(ends_of([0, 23, 1], cuda))
    graph.replay()
    assert_exact(result, expert_layer(*inputs))
    assert not torch.equal(result, before)
