import copy
import pickle

import pytest
import torch
from checks import assert_exact, counting, whole_numbers
from simulation import SimulatedGpu
from torch import Tensor, nn
from torch.nn.utils import prune

import tilehound
from tilehound import _gpus


def two_layers() -> nn.Sequential:
    """The first layer's problem is Mx16x8, and the second's Mx8x16."""
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8, bias=False)).bfloat16()
    for parameter in model.parameters():
        parameter.data = whole_numbers(*parameter.shape)
    return model


def test_parameters_hooks_and_state_dict_are_kept(simulated: SimulatedGpu) -> None:
    simulated.speedups = {(4, 16, 8): 1.1, (4, 8, 16): 1.1}
    model, x = two_layers(), whole_numbers(4, 8)
    model[0].register_forward_hook(lambda module, inputs, output: -output)
    parameters, names, expected = list(map(id, model.parameters())), list(model.state_dict()), model(x)

    assert tilehound.patch(tilehound.patch(model)) is model
    assert (list(map(id, model.parameters())), list(model.state_dict())) == (parameters, names)
    with counting(own=4):
        assert_exact(model(x), expected)
        with torch.inference_mode():
            assert_exact(model(x), expected)


def test_a_result_may_be_detached_in_place(simulated: SimulatedGpu) -> None:
    simulated.speedups = {(4, 16, 8): 1.1}
    with counting(own=1):
        assert not tilehound.patch(two_layers())[0](whole_numbers(4, 8)).detach_().requires_grad


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("speedup", "counts"),
    [
        (1.2, {"own": 1}),
        (0.995, {"own": 1}),  # A tie.
        (0.9, {"fallback": 1, "fallback_slower": 1}),
        (None, {"fallback": 1, "fallback_untuned": 1}),
    ],
)
def test_only_a_winner_that_is_not_slower_runs(
    simulated: SimulatedGpu, speedup: float | None, counts: dict[str, int], grad: bool
) -> None:
    simulated.speedups = {} if speedup is None else {(4, 16, 8): speedup}
    layer, x = two_layers()[0], whole_numbers(2, 2, 8)
    expected = layer(x)
    with counting(**counts), torch.set_grad_enabled(grad):
        result = tilehound.patch(layer)(x)
    assert_exact(result, expected)
    assert result.requires_grad == grad


def test_a_declined_size_is_remembered_until_something_changes(simulated: SimulatedGpu) -> None:
    layer, x = tilehound.patch(two_layers()[0]).requires_grad_(False), whole_numbers(4, 8)
    with counting(fallback=1, fallback_untuned=1):
        layer(x)
    simulated.speedups = {(4, 16, 8): 1.1, (2, 16, 8): 1.1}
    with counting(fallback=1, fallback_untuned=1):
        layer(x)
    with counting(own=2):
        layer(x[:2])
        layer.half()(x.half())
    with counting(fallback=1):
        layer.bfloat16()(x)
    _gpus.serve(None, "mixed")
    layer(x)
    layer(x[:3])
    tilehound.constrain(batch_invariant=True)
    layer(x[:3])
    assert [call.m for call in simulated.launches] == [2, 4, 4, 3]


def test_autocast_has_verdicts_of_its_own(simulated: SimulatedGpu) -> None:
    layer, x = tilehound.patch(two_layers()[0]).float(), whole_numbers(4, 8).float()
    with counting(own=1, fallback=2):
        layer(x)
        simulated.speedups = {(4, 16, 8): 1.1}
        with torch.autocast("cpu", torch.bfloat16):
            layer(x)
        layer(x)


def test_operands_that_the_winner_cannot_take_go_to_pytorch(simulated: SimulatedGpu) -> None:
    simulated.speedups = {(4, 16, 8): 1.1}
    layer, memory = tilehound.patch(two_layers()[0]).requires_grad_(False), whole_numbers(33)
    with counting(own=1, fallback=1, fallback_operands=1):
        layer(memory[:32].view(4, 8))
        result = layer(memory[1:].view(4, 8))
    assert_exact(result, nn.Linear.forward(layer, memory[1:].view(4, 8)))  # type: ignore[arg-type]


def test_untuned_gradients_go_to_pytorch(simulated: SimulatedGpu) -> None:
    simulated.speedups = {(4, 16, 8): 1.1}
    stock, x = two_layers()[0], whole_numbers(4, 8)
    layer = tilehound.patch(copy.deepcopy(stock))
    with counting(own=1, fallback=1):
        grads = torch.autograd.grad(layer(x).sum(), list(layer.parameters()))
    torch.testing.assert_close(grads, torch.autograd.grad(stock(x).sum(), list(stock.parameters())))


@pytest.mark.parametrize(("dynamic", "fallback"), [(False, 0), (True, 1)])
def test_a_patched_model_compiles_whole(simulated: SimulatedGpu, dynamic: bool, fallback: int) -> None:
    """With fixed sizes the untuned layer is not tilehound's call at all, so it is not counted."""
    simulated.speedups = {(4, 16, 8): 1.1}
    model, x = two_layers(), whole_numbers(4, 8)
    expected = model(x)
    compiled = torch.compile(tilehound.patch(model), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    with counting(own=1, fallback=fallback):
        assert_exact(compiled(x), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_copied_traced_and_pruned_models_work(simulated: SimulatedGpu) -> None:
    simulated.speedups = {(4, 16, 8): 1.1}
    model, x = tilehound.patch(two_layers()).requires_grad_(False), whole_numbers(4, 8)
    expected = model(-x)
    for twin in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        torch.fx.symbolic_trace(model),
        torch.jit.trace(model, x),
        torch.export.export(model, (x,)).module(),
    ):
        assert_exact(twin(-x), expected)
    prune.l1_unstructured(model[0], "weight", amount=1.0)
    assert_exact(model[0](x), model.get_parameter("0.bias").expand(4, 16))


def test_layers_with_a_forward_of_their_own_are_left_with_a_warning() -> None:
    class Doubling(nn.Linear):
        def forward(self, input: Tensor) -> Tensor:
            return 2 * super().forward(input)

    wrapped = nn.Linear(2, 2)
    vars(wrapped)["forward"] = wrapped.forward
    with pytest.warns(RuntimeWarning, match="replaced nothing"):
        model = tilehound.patch(nn.Sequential(Doubling(2, 2), wrapped))
    assert [type(layer) for layer in model] == [Doubling, nn.Linear]
