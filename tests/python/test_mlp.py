"""patch's fusing of gated MLPs."""

import copy
import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from checks import assert_exact, counting, whole_numbers
from simulation import SimulatedGpu
from torch import Tensor, nn
from torch.nn import functional

import tilehound
from tilehound import _tune
from tilehound._mlp_form import recognise


class Mlp(nn.Module):
    """Its fused problem is Mx64x16. Its values are small enough for every step to be exact."""

    def __init__(self, bias: bool = False, act: nn.Module | None = None) -> None:
        super().__init__()
        self.w3, self.w1 = nn.Linear(16, 32, bias), nn.Linear(16, 32, bias)
        self.w2, self.act = nn.Linear(32, 16, bias), act or nn.ReLU()
        for parameter in self.parameters():
            parameter.data = whole_numbers(*parameter.shape).sign()

    def forward(self, x: Tensor) -> Any:
        return self.w2(self.act(self.w1(x)) * self.w3(x))


@pytest.fixture
def x(simulated: SimulatedGpu) -> Tensor:
    simulated.speedups = {(4, 64, 16): 1.1}
    return whole_numbers(2, 2, 16).sign()


@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_a_gated_mlp_is_fused_and_keeps_its_parameters(x: Tensor, bias: bool) -> None:
    model = Mlp(bias)
    parameters, state, expected = list(model.parameters()), copy.deepcopy(model.state_dict()), model(x)
    tilehound.patch(tilehound.patch(model))
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert isinstance(model, Mlp) and type(model).__name__ == "Mlp"
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in parameters)
    with counting(own=2, fallback=2):
        assert_exact(model(x), expected)
        model.w3.weight.neg_()
        model.load_state_dict(state)
        assert_exact(model(x), expected)
    with counting(fallback=6):
        assert_exact(model(x[0]), expected[0])
        assert_exact(model(x=x), expected)


def places_of(model):
    return [(each.data_ptr(), each.untyped_storage()._cdata) for each in model.parameters()]


@torch.no_grad()
def test_no_parameter_ever_moves(device):
    model = Mlp(True).to(device)
    before = places_of(model)
    assert places_of(tilehound.patch(model).to(device)) == before
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    del state
    before = places_of(model)
    assert places_of(model.to(device)) == before


@torch.no_grad()
def test_a_graph_that_was_captured_before_the_patch_stays_right(cuda):
    model, x = Mlp().to(cuda), whole_numbers(4, 16, device=cuda).sign()
    expected, graph = model(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = model(x)
    tilehound.patch(model)
    litter = [torch.full_like(each, 100) for each in 4 * list(model.parameters())]
    graph.replay()
    assert_exact(result, expected)
    del litter


@pytest.mark.parametrize("up_first", [False, True])
@torch.no_grad()
def test_the_fused_kernel_takes_its_weights_in_either_order(cuda, tmp_path_factory, up_first):
    model = Mlp(True).to(cuda)
    for name in ("weight", "bias"):
        gate, up = getattr(model.w1, name), getattr(model.w3, name)
        memory = torch.stack([up, gate * 0, gate] if up_first else [gate, gate * 0, up])
        gate.data, up.data = (memory[2], memory[0]) if up_first else (memory[0], memory[2])
    x = whole_numbers(4, 16, device=cuda).sign()
    expected = model(x)
    database = tmp_path_factory.getbasetemp() / "pairs.db"
    tilehound.tune("4x64x16", dtype="bf16", epilogue="bias+reglu", candidates=2, db=database)
    with counting(own=1, fallback=1):
        assert_exact(tilehound.patch(model)(x), expected)


@torch.no_grad()
def test_copied_saved_and_converted_models_are_fused_again(x: Tensor) -> None:
    model, file = tilehound.patch(Mlp(True)), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    expected = Mlp.forward(model, x)
    for twin in (
        copy.deepcopy(model),
        tilehound.patch(pickle.loads(pickle.dumps(model))),
        tilehound.patch(torch.load(file, weights_only=False)),
        model.float().bfloat16(),
    ):
        with counting(own=1, fallback=1):
            assert_exact(twin(x), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.w1.register_forward_hook(lambda _, inputs, output: -output),
        lambda model: model.act.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
        lambda model: setattr(model, "act", nn.Identity()),
        lambda model: setattr(model.w3, "weight", nn.Parameter(-model.w3.weight)),
        lambda model: setattr(model.w3, "bias", nn.Parameter(model.w3.weight[:, 0])),
        lambda model: vars(model.w3).update(forward=model.w1.forward),
    ],
)
@torch.no_grad()
def test_hooks_and_later_changes_take_effect(x: Tensor, change: Callable[[Mlp], object]) -> None:
    model = tilehound.patch(Mlp())
    before = model(x)
    change(model)
    assert_exact(model(x), Mlp.forward(model, x))
    assert not torch.equal(model(x), before)


def test_gradients_and_the_compiler_keep_the_layers_apart(x: Tensor) -> None:
    model = tilehound.patch(Mlp())
    with counting(fallback=3):
        model(x).sum().backward()
    assert model.w1.weight.grad is not None
    with torch.no_grad(), counting(fallback=3):
        tilehound.patch(Mlp(), fuse=False)(x)
    with torch.no_grad():
        assert_exact(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@pytest.mark.parametrize("replaced", [Mlp, nn.Linear])
@pytest.mark.filterwarnings("ignore:tilehound.patch replaced nothing")
@torch.no_grad()
def test_a_forward_replaced_on_its_class_takes_effect(
    x: Tensor, replaced: Any, monkeypatch: pytest.MonkeyPatch
) -> None:
    stock, forward = Mlp(), replaced.forward
    early = tilehound.patch(copy.deepcopy(stock))
    monkeypatch.setattr(replaced, "forward", lambda self, x: forward(self, x) + 1)
    assert_exact(early(x), stock(x))
    assert_exact(tilehound.patch(copy.deepcopy(stock))(x), stock(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_a_nested_tensor_and_a_function_for_the_activation_are_taken(x: Tensor) -> None:
    model = tilehound.patch(Mlp())
    expected = model(x)
    assert_exact(model(torch.nested.nested_tensor([x[0], x[1, :1]])).unbind()[0], expected[0])
    del model.act
    vars(model)["act"] = functional.relu
    assert_exact(model(x), expected)


def test_an_activation_of_the_users_is_taken_only_without_state() -> None:
    def with_activation(forward: Any) -> Mlp:
        return Mlp(act=type("Own", (nn.Module,), {"forward": forward})())

    assert recognise(with_activation(lambda self, x: functional.silu(x)))
    assert not recognise(with_activation(lambda self, x: x if hasattr(self, "off") else functional.silu(x)))
    recording = with_activation(lambda self, x: self.__dict__.update(last=x) or functional.silu(x))
    assert not recognise(recording) and not hasattr(recording.act, "last")


SKIPPED = False


def in_full_precision(self: Any, x: Tensor) -> Any:
    with torch.autocast("cpu", enabled=False):
        return self.w2(self.act(self.w1(x)) * self.w3(x))


@pytest.mark.parametrize(
    ("forward", "activation"),
    [
        (lambda self, x: self.w2(self.w3(x) * functional.silu(self.w1(x))), "swiglu"),
        (lambda self, x: self.w2(self.act(self.w1(x)) * self.w3(x)), "geglu_tanh"),
        (lambda self, x: self.w2(functional.gelu(self.w1(x)) * self.w3(x)), "geglu"),
        (lambda self, x: self.w2(self.act(self.w1(x)) + self.w3(x)), None),
        (lambda self, x: self.w2(self.act(self.w1(x) * self.w3(x))), None),
        (lambda self, x: self.w2(self.act(self.w1(x)) * self.w1(x)), None),
        (lambda self, x: self.w2(self.w1(x).tanh() * self.w3(x)), None),
        (lambda self, x: self.w2(self.act(self.w1(x)) * self.w3(x)) + x, None),
        (lambda self, x: (self.w2(self.act(self.w1(x)) * self.w3(x)), None), None),
        (lambda self, x: x if self.training else self.w2(self.act(self.w1(x)) * self.w3(x)), None),
        (lambda self, x: self.__dict__.update(last=x) or self.w2(self.act(self.w1(x)) * self.w3(x)), None),
        (lambda self, x: x if hasattr(self, "off") else self.w2(self.act(self.w1(x)) * self.w3(x)), None),
        (lambda self, x: x if SKIPPED else self.w2(self.act(self.w1(x)) * self.w3(x)), None),
        (torch.autocast("cpu")(Mlp.forward), None),
        (in_full_precision, None),
    ],
)
def test_a_module_is_known_by_what_it_computes(forward: Any, activation: str | None) -> None:
    parts = recognise(type("Other", (Mlp,), {"forward": forward})(act=nn.GELU("tanh")).eval())
    assert (parts and parts[:4]) == (activation and ("w1", "w3", "w2", activation))


@pytest.mark.parametrize(
    ("name", "activation"), [("silu", "swiglu"), ("gelu", "geglu"), ("gelu_pytorch_tanh", "geglu_tanh")]
)
def test_the_mlp_of_transformers_is_recognised(name: str, activation: str) -> None:
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    parts = recognise(llama.LlamaMLP(llama.LlamaConfig(hidden_size=32, intermediate_size=8, hidden_act=name)))
    assert parts and parts[:4] == ("gate_proj", "up_proj", "down_proj", activation)


def test_tuning_a_model_includes_its_fused_problem() -> None:
    model = Mlp(True, nn.SiLU())
    assert "64,16,bf16,bias+swiglu" in _tune._layer_table(model, None, True).split()
    assert "glu" not in _tune._layer_table(model, torch.float32, True)


@torch.no_grad()
def test_a_transformers_mlp_is_fused_and_saved_whole(cuda: str, tmp_path: Path) -> None:
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 64}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))
    model.save_pretrained(tmp_path / "stock")
    model = tilehound.patch(
        transformers.LlamaForCausalLM.from_pretrained(tmp_path / "stock", dtype=torch.bfloat16)
    )
    mlp, x = model.to(cuda).model.layers[0].mlp, torch.randn(5, 128, device=cuda, dtype=torch.bfloat16)
    tilehound.tune("5x512x128", dtype="bf16", epilogue="swiglu", candidates=2, db=tmp_path / "winners.db")
    with counting(own=1, fallback=1):
        result = mlp(x)
    torch.testing.assert_close(result, mlp(x=x), rtol=0, atol=0.02 * float(result.abs().max()))
    model.save_pretrained(tmp_path / "patched")
    loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "patched").to(cuda)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
