from pathlib import Path

import pytest
import torch
from checks import assert_exact, counting, whole_numbers
from simulation import SimulatedGpu

import tilehound
from tilehound import _gpus, _native


def patched_layer(inputs: int, outputs: int, device: str = "cpu") -> torch.nn.Linear:
    return tilehound.patch(torch.nn.Linear(inputs, outputs, True, device, torch.bfloat16)).requires_grad_(
        False
    )


def test_constraints_reach_the_library(simulated: SimulatedGpu, monkeypatch: pytest.MonkeyPatch) -> None:
    opened: list[tuple[object, ...]] = []

    def open_gpu(*arguments: object) -> SimulatedGpu:
        opened.append(arguments[3:])
        return simulated

    monkeypatch.setattr(_native, "open_gpu", open_gpu)
    x = whole_numbers(8, 8)
    tilehound.linear(x, x)
    tilehound.constrain(sms=100, batch_invariant=True)
    tilehound.linear(x, x)
    assert opened == [(0, False), (100, True)]


def test_returning_to_earlier_constraints_opens_no_further_context(simulated, monkeypatch):
    opened = []
    monkeypatch.setattr(_native, "open_gpu", lambda *arguments: opened.append(arguments) or simulated)
    x = whole_numbers(8, 8)
    for turn in range(200):
        tilehound.constrain(sms=100 if turn % 2 else None)
        tilehound.linear(x, x)
    assert len(opened) == 2


def test_changing_constraints_takes_no_memory(cuda):
    def resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) / 256

    x = whole_numbers(64, 64, device=cuda)
    for turn in range(210):
        if turn == 10:
            before = resident_mib()
        tilehound.constrain(sms=100 if turn % 2 else None)
        tilehound.linear(x, x)
    assert resident_mib() - before < 10


@pytest.mark.parametrize("patched", [False, True])
def test_a_program_that_forbids_split_k_gets_rows_that_do_not_depend_on_the_batch(device, request, patched):
    m, n, k = (2048, 2112, 7168) if device == "cuda" else (32, 8, 16)
    layer = torch.nn.Linear(k, n, False, device, torch.bfloat16).requires_grad_(False)
    run = tilehound.patch(layer) if patched else lambda x: tilehound.linear(x, layer.weight)
    x = torch.randn(m, k, device=device, dtype=torch.bfloat16)
    run(x[:16])  # Its plan must not outlive the setting.
    settings, name = torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"
    request.addfinalizer(lambda: setattr(settings, name, True))
    setattr(settings, name, (False, False))
    with counting(own=2):
        assert torch.equal(run(x[:16]), run(x)[:16])
    if device == "cpu":
        assert [call.batch_invariant for call in request.getfixturevalue("simulated").launches[-2:]] == [1, 1]


@pytest.mark.parametrize("variable", ["TILEHOUND_SMS", "TILEHOUND_BATCH_INVARIANT"])
@pytest.mark.parametrize("speedups", [{}, {(4, 16, 8): 0.5}])
def test_under_constraints_a_patched_layer_leaves_nothing_to_pytorch(
    simulated: SimulatedGpu,
    monkeypatch: pytest.MonkeyPatch,
    variable: str,
    speedups: dict[tuple[int, int, int], float],
) -> None:
    simulated.speedups = speedups
    monkeypatch.setenv(variable, "1")
    with counting(own=1):
        patched_layer(8, 16)(whole_numbers(4, 8))


def test_under_batch_invariance_the_layout_does_not_follow_the_batch(simulated: SimulatedGpu) -> None:
    tilehound.constrain(batch_invariant=True)
    w = whole_numbers(16, 8)
    for batch in (1, 2):
        x = whole_numbers(batch, 8, 24).mT
        assert_exact(tilehound.linear(x, w), x.double() @ w.double().T)
    assert {each.layout for each in simulated.launches} == {0}


def test_a_refused_call_is_an_error_only_under_batch_invariance(
    simulated: SimulatedGpu, monkeypatch: pytest.MonkeyPatch
) -> None:
    def refuse(*_: object) -> int:
        raise _native.Refusal("no kernel")

    monkeypatch.setattr(simulated, "plan", refuse)
    x = whole_numbers(8, 8)
    tilehound.constrain(sms=8)
    with pytest.warns(RuntimeWarning, match="no kernel"):
        assert_exact(tilehound.linear(x, x), x.double() @ x.double().T)
    tilehound.constrain(batch_invariant=True)
    with pytest.raises(RuntimeError, match="no kernel"):
        tilehound.linear(x, x)


@pytest.mark.parametrize("sms", [0, -1, 2**40, 1.5, "8", True])
def test_a_bad_limit_is_named(sms: int) -> None:
    with pytest.raises(ValueError, match="sms is"):
        tilehound.constrain(sms=sms)


def test_tuning_keeps_the_constraints_in_force_and_adds_its_own(tmp_path: Path) -> None:
    tilehound.constrain(batch_invariant=True)
    [row] = tilehound.tune("16x256x4096", sms=8, candidates=1, db=tmp_path / "winners.db")
    assert (row["sms"], row["batch_invariant"]) == (8, 1)
    assert _gpus.constraints() == (8, True)


def test_a_rows_bits_do_not_depend_on_its_batch(cuda: str, tmp_path: Path) -> None:
    layer, x = patched_layer(8192, 512, cuda), torch.randn(100, 8192, device=cuda, dtype=torch.bfloat16)
    tilehound.tune(layer, tokens=16, candidates=4, batch_invariant=True, db=tmp_path / "winners.db")
    everything = layer(x)
    with counting(own=4, winner=1, range=2):
        for first, rows in ((99, 1), (3, 7), (50, 16), (9, 33)):
            assert torch.equal(layer(x[first : first + rows]), everything[first : first + rows])
