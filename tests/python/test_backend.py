"""torch.compile(backend="tilehound"): what it rewrites, what it leaves, and that results stay right.

Most tests run the rewritten graph as it is, since Inductor takes seconds to compile one for the CPU.
"""

import math
from functools import partial
from typing import Any

import pytest
import torch
from checks import counting
from simulation import SimulatedGpu
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

import tilehound
from tilehound import _backend, _worth
from tilehound._backend import attention, products, rewriter, tables
from tilehound._coverage import AS_FAST

GRAPHS = {"mode": "reduce-overhead"}
sdpa = functional.scaled_dot_product_attention


@pytest.fixture
def gpu(simulated: SimulatedGpu, uncompiled: None) -> SimulatedGpu:
    return simulated


def normal(*shape: int, device: str = "cpu") -> Tensor:
    return torch.randn(shape, device=device).bfloat16()


def assert_right(result: Any, function: Any, *inputs: Any) -> None:
    exact = function(*tree_map_only(Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs))
    for own, stock, truth in zip(*map(tree_leaves, (result, function(*inputs), exact)), strict=True):
        assert (own.dtype, own.shape) == (stock.dtype, stock.shape)
        assert (own - truth).norm() <= 2 * (stock - truth).norm() + 1e-3 * truth.norm()


def check(function: Any, *inputs: Any, **options: Any) -> Any:
    compiled = torch.compile(function, backend="tilehound", fullgraph=True, **options)
    assert_right(compiled(*inputs), function, *inputs)
    return compiled


def epilogues(gpu: SimulatedGpu) -> list[str]:
    return [getattr(call, "epilogue", "") for call in gpu.launches]


def spelled_gelu(x: Tensor, cubic: float = 0.044715) -> Tensor:
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


def up_first(y: Tensor) -> Tensor:
    up, gate = y.chunk(2, -1)
    return up * functional.gelu(gate)


@pytest.mark.parametrize(
    ("after", "epilogue"),
    [
        (lambda y, *_: functional.gelu(y), "bias+gelu"),
        (lambda y, *_: functional.gelu(y, approximate="tanh"), "bias+gelu_tanh"),
        (lambda y, *_: spelled_gelu(y), "bias+gelu_tanh"),
        (lambda y, *_: y * y.sigmoid(), "bias+silu"),
        (lambda y, *_: up_first(y), "bias+geglu"),
        (lambda y, *_: y * 0.3, "bias+column_scale"),
        (lambda y, r, g: r + functional.relu(y), "bias+relu+residual"),
        (lambda y, r, g: (r.float() + y * g.float()).to(y.dtype), "bias+column_scale+residual"),
        # These only look alike.
        (lambda y, *_: spelled_gelu(y, 0.0447), ""),
        (lambda y, *_: y * (1.702 * y).sigmoid(), ""),
        (lambda y, *_: (y, functional.relu(y)), ""),
        (lambda y, *_: functional.relu(y.flatten()[:, None] * y.flatten()[:9]), ""),
        (lambda y, r, g: torch.add(y, r, alpha=2), ""),
        (lambda y, r, g: y + r[:1], ""),
        (lambda y, r, g: y * r[..., :1], ""),
        (lambda y, r, g: functional.relu(y) + r.float(), ""),
        (lambda y, *_: y.chunk(2, 1)[0].relu() * y.chunk(2, 1)[1], ""),
        # Inductor fuses these into the norm.
        (lambda y, r, g: functional.layer_norm(functional.gelu(y) + r, [32]), ""),
    ],
)
def test_an_epilogue_is_fused_only_if_it_is_exact_and_saves_a_pass(gpu, after, epilogue):
    def layer(x, w, bias, residual, gate):
        return after(functional.linear(x, w, bias), residual, gate)

    check(
        layer, normal(2, 4, 16), normal(32, 16) / 4, normal(32), normal(2, 4, 32), normal(1, 1, 32), **GRAPHS
    )
    assert epilogues(gpu) == [epilogue]


@pytest.mark.parametrize("shared", [True, False])
def test_a_gated_pair_takes_its_weights_where_they_lie(gpu, shared):
    def mlp(x, other, gate, up, down):
        return ((x if shared else other) @ up.T * functional.silu(x @ gate.T)) @ down.T

    inputs = normal(2, 4, 16), normal(2, 4, 16), normal(32, 16), normal(32, 16), normal(16, 32)
    check(mlp, *inputs, **GRAPHS)
    assert epilogues(gpu) == (["swiglu", ""] if shared else ["", "", ""])
    if shared:
        assert (gpu.launches[0].b, gpu.launches[0].b_up) == (inputs[2].data_ptr(), inputs[3].data_ptr())


def test_two_products_that_are_added_are_each_computed_once(gpu):
    check(lambda a, b: a @ b + b @ a, normal(16, 16), normal(16, 16), **GRAPHS)
    assert sorted(call.beta for call in gpu.launches) == [0, 1]


def test_a_product_of_a_concatenation_is_split_so_that_an_activation_fuses(gpu, monkeypatch):
    def layer(x, w, out, bias):
        return functional.linear(torch.cat([x, functional.gelu(x @ w.T)], -1), out, bias)

    monkeypatch.setattr(products, "is_worth_splitting", lambda *_: True)
    check(layer, normal(2, 4, 16), normal(32, 16), normal(8, 48), normal(8), **GRAPHS)
    assert [(call.n, call.k) for call in gpu.launches] == [(32, 16), (8, 32), (8, 16)]
    assert epilogues(gpu)[0] == "gelu"


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("window", "options", "k"),
    [
        ((3, 4, 4), {"stride": 4}, 48),
        ((3, 2, 7), {"stride": (2, 7)}, 48),
        ((3, 4, 4), {"stride": 2}, None),
        ((3, 4, 4), {"stride": 4, "padding": 1}, None),
        ((3, 4, 4), {"stride": 4, "dilation": 2}, None),
        ((8, 4, 4), {"stride": 4}, None),
    ],
)
def test_a_patch_embedding_becomes_a_product(gpu, layout, window, options, k):
    def embed(x, w, bias):
        return functional.conv2d(x, w, bias, **options), functional.conv2d(x, w, **options).flatten(2)

    x, w = normal(2, window[0], 13, 16).contiguous(memory_format=layout), normal(16, *window)
    torch._dynamo.mark_dynamic(x, 0)
    compiled = check(embed, x, w, bias := normal(16), **GRAPHS)
    assert [call.k for call in gpu.launches] == ([k, k] if k else [])
    inputs = normal(5, *x.shape[1:]).contiguous(memory_format=layout), w, bias
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_right(compiled(*inputs), embed, *inputs)
    assert compiled(*inputs)[0].stride() == embed(*inputs)[0].stride()


def test_one_graph_serves_every_size_under_autocast(gpu):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    compiled = torch.compile(model, backend="tilehound", dynamic=True, **GRAPHS)
    with torch.no_grad(), torch.autocast("cpu"), torch._dynamo.config.patch(error_on_recompile=True):
        for x in (torch.randn(2, 3, 16), torch.randn(5, 70, 16)):
            torch.testing.assert_close(compiled(x), model(x), rtol=0.02, atol=0.02)
    assert epilogues(gpu) == ["bias+gelu", ""] * 2


def gradients(function, *inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    return torch.autograd.grad(function(*inputs), inputs)


def test_gradients_stay_right_through_products_and_attention(gpu):
    def loss(x, w):
        q = functional.gelu(x @ w.T).view(1, 128, 1, 64).transpose(1, 2)
        return sdpa(q, q, q).square().sum()

    inputs = normal(128, 16), normal(64, 16) / 4
    result = gradients(torch.compile(loss, backend="tilehound", **GRAPHS), *inputs)
    assert_right(result, partial(gradients, loss), *inputs)
    assert [getattr(call, "n", "attention") for call in gpu.launches] == [64, "attention", "attention", 16]


@pytest.mark.parametrize(("speedup", "own"), [(None, 0), (0.9, 0), (1.2, 1)])
def test_what_is_not_expected_to_win_needs_a_winner(gpu, speedup, own):
    gpu.speedups = {} if speedup is None else {(8, 8, 16): speedup}
    check(torch.bmm, normal(3, 8, 16), normal(3, 16, 8), **GRAPHS)
    assert len(gpu.launches) == own
    assert tilehound.coverage()[:2] == ((1, {}) if own else (0, {AS_FAST: 1}))


@pytest.mark.parametrize(
    ("n", "forecast", "own"),
    [
        (9, (0, 0), 0),
        (9, (1.0, 1.6), 0),
        (9, (1.2, 1.6), 1),
        (8, (0, 0), 1),
        (8, (0.9, 1.2), 1),
        (8, (0.8, 1.0), 0),
    ],
)
def test_a_policy_that_is_sure_overrules_what_is_usual_for_a_kind_of_product(gpu, n, forecast, own):
    gpu.forecasts = {(8, n, 16): forecast}
    check(lambda x, w: x @ w.T, normal(8, 16), normal(n, 16), **GRAPHS)
    assert len(gpu.launches) == own


def test_without_cuda_graphs_a_small_product_does_not_repay_its_call(gpu):
    check(lambda a, b: (a @ b).relu(), normal(8, 16), normal(16, 8))
    assert not gpu.launches


def test_without_split_k_a_rewrite_does_not_depend_on_the_rows(gpu, request):
    settings, name = torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"
    request.addfinalizer(lambda: setattr(settings, name, True))
    setattr(settings, name, (False, False))
    x, w = normal(4096, 16), normal(4096, 16)
    compiled = torch.compile(lambda x: functional.gelu(x @ w.T), backend="tilehound", dynamic=False)
    assert torch.equal(compiled(x[:16]), compiled(x)[:16])
    assert epilogues(gpu) == ["gelu"] * 2


def test_grouped_products_are_taken(gpu):
    a, b, ends = normal(16, 32), normal(2, 16, 32), torch.tensor([5, 16], dtype=torch.int32)
    with counting(own=1):
        result = torch.compile(lambda: torch._grouped_mm(a, b.mT, ends), backend="tilehound", **GRAPHS)()
    torch.testing.assert_close(result, torch.cat([a[:5] @ b[0].T, a[5:] @ b[1].T]))


def test_fp8_products_are_taken(gpu):
    a, w = (normal(rows, 32).to(torch.float8_e4m3fn) for rows in (8, 16))
    rows, columns = torch.rand(8, 1), torch.rand(1, 16)
    compiled = torch.compile(torch._scaled_mm, backend="tilehound", **GRAPHS)
    with counting(own=1):
        result = compiled(a, w.T, rows, columns, out_dtype=torch.bfloat16)
    torch.testing.assert_close(result, (a.float() @ w.float().T * rows * columns).bfloat16())


@pytest.mark.parametrize("first", [sdpa, tilehound.scaled_dot_product_attention])
def test_attention_reads_its_inputs_uncopied_and_keeps_its_strides(gpu, first):
    def layer(q, k, v):
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        k, v = (each[:, :, None].expand(-1, -1, 2, -1, -1).reshape(q.shape) for each in (k, v))
        turned = first(q.contiguous(), k, v, is_causal=True).transpose(1, 2).contiguous()
        return turned, sdpa(q.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3), k, v, scale=0.2)

    inputs = normal(2, 128, 4, 64), normal(2, 128, 2, 64), normal(2, 128, 2, 64)
    results = check(layer, *inputs)(*inputs)
    assert [each.stride() for each in results] == [each.stride() for each in layer(*inputs)]
    call = gpu.launches[0]
    assert (call.kv_heads, call.q, call.k, call.v) == (2, *(each.data_ptr() for each in inputs))


def test_heads_that_are_tiled_are_not_taken_for_repeated_ones(gpu):
    def layer(q, k):
        k = k[:, None].expand(-1, 2, -1, -1, -1).reshape(q.shape)
        return sdpa(q, k, k)

    check(layer, normal(1, 4, 128, 64), normal(1, 2, 128, 64))
    assert gpu.launches[0].kv_heads == 4


def masks(device: str) -> list[tuple[Tensor, bool]]:
    """Each is [2, 1, 128, 128], and comes with whether a kernel takes it."""
    tokens = torch.arange(128, device=device)
    right = (tokens < torch.tensor([[128], [70]], device=device))[:, None, None].expand(2, 1, 128, 128)
    causal = tokens <= tokens[:, None]
    return [
        (right.contiguous(), True),
        (right & causal, True),
        ((right | True) & causal & (tokens > tokens[:, None] - 9), True),
        (right & (tokens != 5), False),
        (right & causal | (tokens < 3), False),
    ]


def two_layers(q: Tensor, mask: Tensor) -> Tensor:
    return sdpa(sdpa(q, q, q, mask), q, q, mask)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mask_is_read_at_each_call(gpu, monkeypatch, dynamic):
    monkeypatch.setattr(attention, "LEAST_MASK_TO_READ", 0)
    compiled, q = torch.compile(two_layers, backend="tilehound", dynamic=dynamic), normal(2, 3, 128, 64)
    for mask, taken in masks("cpu"):
        with counting(**{"own" if taken else "fallback": 2}):
            result = compiled(q, mask)
        assert_right(result, two_layers, q, mask)


def test_a_bias_and_a_mask_for_each_head_stay_stock(gpu, monkeypatch):
    monkeypatch.setattr(attention, "LEAST_MASK_TO_READ", 0)
    for mask in (normal(1, 1, 128, 128), normal(1, 3, 128, 128) > -1):
        with counting():
            check(two_layers, normal(1, 3, 128, 64), mask)


@pytest.mark.parametrize("kernel", ["cudnn", "efficient", "flash"])
def test_the_operators_that_pytorch_has_for_gpus_are_read(gpu, monkeypatch, kernel):
    """They are traced and never run."""

    def layer(q, k, mask):
        if kernel == "flash":
            return torch.ops.aten._scaled_dot_product_flash_attention(q, k, k, 0.0, True, scale=0.1)[0]
        bias = torch.where(mask, 0.0, torch.scalar_tensor(hidden, dtype=q.dtype))
        if kernel == "efficient":
            bias = functional.pad(bias, (0, 5))[..., :131].expand(2, 2, 128, 131)
        operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")
        return operator(q, k, k, bias, False, scale=0.1)[0]

    monkeypatch.setattr(attention, "LEAST_MASK_TO_READ", 0)
    hidden = -65504.0 if kernel == "cudnn" else -math.inf
    q, k, mask = normal(2, 2, 128, 64), normal(2, 2, 131, 64), torch.ones(128, 131, dtype=torch.bool).tril(3)
    with counting(own=1):
        result = torch.compile(layer, backend="tilehound", fullgraph=True)(q, k, mask)
    assert_right(result, partial(sdpa, scale=0.1), q, k, k, mask)


def test_a_product_is_not_moved_past_a_write(gpu):
    def freeing(x, w):
        y = x @ w
        torch.ops.aten.zero_.default(w)
        return y.relu()

    graph = torch.fx.experimental.proxy_tensor.make_fx(freeing, tracing_mode="fake")(
        normal(8, 8), normal(8, 8)
    )
    assert [each.saves_pass for each in rewriter.Rewriter(graph.graph).rewrite("graph")] == [False]


def test_a_distributed_tensors_shards_are_multiplied(gpu):
    from torch.distributed import tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh, x, w = tensor.init_device_mesh("cpu", (2,)), normal(8, 16), normal(32, 16)
        whole = tensor.DTensor.from_local(x, mesh, [tensor.Replicate()])
        shard = tensor.DTensor.from_local(w, mesh, [tensor.Shard(0)])
        result = torch.compile(lambda x, w: (x @ w.T).relu(), backend="tilehound", **GRAPHS)(whole, shard)
    finally:
        torch.distributed.destroy_process_group()
    assert (result.shape, result.placements, epilogues(gpu)) == ((8, 64), (tensor.Shard(1),), ["relu"])
    assert_right(result.to_local(), lambda x, w: (x @ w.T).relu(), x, w)


def test_tuning_gets_the_problems_that_the_graph_has(gpu, monkeypatch):
    def layer(x, w, bias):
        q = functional.linear(functional.linear(x, w, bias).relu(), w, bias).view(1, 1, 128, 64)
        return sdpa(q, q, q, is_causal=True)

    rows = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # Tuning then only predicts.
    monkeypatch.setattr(
        _backend, "tune", lambda *given, **options: rows.extend(tilehound.tune(*given, **options))
    )
    check(layer, normal(128, 64), normal(64, 64) / 8, normal(64), options={"tune": {"candidates": 1}})
    assert sorted(row.get("epilogue") or row["mask"] for row in rows) == ["bias", "bias+relu", "causal"]


def test_the_backend_warns_once_if_most_is_out_of_reach(gpu, monkeypatch):
    monkeypatch.setattr("tilehound._coverage._LEAST_TO_JUDGE", 0)
    with pytest.warns(RuntimeWarning, match="100.0% left: there are no kernels for convolutions") as caught:
        for size in (1, 3):
            check(functional.conv1d, normal(1, 2, 8), normal(2, 2, size), dynamic=False)
    assert sum("left most" in str(each.message) for each in caught) == 1


def block(x: Tensor, mask: Tensor, gate: Tensor, up: Tensor, down: Tensor, scale: Tensor) -> Tensor:
    q = x.view(2, 128, 2, 64).transpose(1, 2)
    x = (sdpa(q, q, q, mask) + sdpa(q, q, q, is_causal=True)).transpose(1, 2).reshape(x.shape)
    return x + (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T * scale


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_compiles_the_rest(device, monkeypatch, mode):
    if device == "cpu" and mode == "default":
        pytest.skip("only a GPU runs the two modes differently")
    monkeypatch.setattr(attention, "LEAST_MASK_TO_READ", 0)
    monkeypatch.setattr(_worth, "_OPERATOR_US", 0)
    x, scale = normal(2, 128, 128, device=device), normal(128, device=device)
    weights = [normal(128, 128, device=device) / 11 for _ in range(3)]
    compiled = torch.compile(block, backend="tilehound", fullgraph=True, mode=mode)
    for mask, _ in masks(device):
        assert_right(compiled(x, mask, *weights, scale).clone(), block, x, mask, *weights, scale)
    assert tilehound.coverage().own == 1


@pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_each_of_pytorchs_attention_kernels_is_replaced(cuda, monkeypatch, kernel):
    def layer(q, k, mask):
        masked = sdpa(q, k, k, None if kernel == "FLASH_ATTENTION" else mask)
        return masked, sdpa(q, q, q, is_causal=True)

    monkeypatch.setattr(attention, "LEAST_MASK_TO_READ", 0)
    q, k = normal(2, 2, 128, 64, device=cuda), normal(2, 2, 77, 64, device=cuda)
    mask = masks(cuda)[0][0][:, :, :1, :77].contiguous()
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, kernel)), counting(own=2):
        result = torch.compile(layer, backend="tilehound", fullgraph=True)(q, k, mask)
    assert_right(result, layer, q, k, mask)


@pytest.mark.parametrize(("heads", "stored"), [(16, 2), (2, 0)])
def test_a_rotations_tables_are_computed_once_for_all_heads(gpu, monkeypatch, heads, stored):
    def rotate(x, angles):
        cos, sin = ((each * 1.5).to(x.dtype)[:, None] for each in (angles.cos(), angles.sin()))
        return x * cos + x.flip(-1) * sin

    monkeypatch.setattr(tables, "_LEAST_PRODUCT", 0)
    compiled, inputs = (
        check(rotate, normal(4, heads, 8), torch.randn(4, 8)),
        (normal(4, heads, 8), torch.randn(4, 8)),
    )
    with torch.profiler.profile() as profile:
        compiled(*inputs)
    assert sum("force_stride" in each.name for each in profile.events()) == stored


def test_a_table_does_not_fix_a_dynamic_length(gpu, monkeypatch):
    def rotate(x, angles):
        return x * angles.cos().unsqueeze(1)

    monkeypatch.setattr(tables, "_LEAST_PRODUCT", 0)
    compiled = check(rotate, torch.randn(2, 16, 5, 8), torch.randn(2, 5, 8), dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(torch.randn(2, 16, 7, 8), torch.randn(2, 7, 8))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.out = nn.Linear(64, 128), nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        return x + self.out(self.q(x) * self.k(x))


def test_a_sharded_model_trains_as_stock_does(device, request, monkeypatch):
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if device == "cpu":
        request.getfixturevalue("uncompiled")

    monkeypatch.setattr(_worth, "_OPERATOR_US", 0)

    def gradients(backend, dtype):
        torch.manual_seed(2)
        blocks = [Block() for _ in range(2)]
        model, x = nn.Sequential(*blocks).to(device).bfloat16().to(dtype), normal(16, 64, device=device)
        for block in blocks if backend else ():
            block.compile(backend=backend)
            fully_shard(block, mesh=mesh)
        model(x.to(dtype)).square().sum().backward()
        return [each.grad.to_local() if backend else each.grad for each in model.parameters()]

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        mesh, before = torch.distributed.init_device_mesh(device, (1,)), tilehound.stats()["own"]
        own = gradients("tilehound", torch.bfloat16)
    finally:
        torch.distributed.destroy_process_group()
    assert tilehound.stats()["own"] > before
    for found, stock, exact in zip(
        own, gradients(None, torch.bfloat16), gradients(None, torch.float64), strict=True
    ):
        assert (found - exact).norm() <= 2 * (stock - exact).norm()
