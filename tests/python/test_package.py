"""tune, the console command, and life without PyTorch or a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checks import assert_exact, counting, whole_numbers
from simulation import SimulatedGpu

import tilehound
from tilehound import _cuda, _native


@pytest.fixture(autouse=True)
def hidden_gpu(monkeypatch: pytest.MonkeyPatch) -> None:
    """From the programs that a test starts, so that tuning only predicts."""
    torch.cuda.is_available()  # This process reads the variable once.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def python(*arguments: str) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "PYTHONPATH": str(Path(tilehound.__file__).parent.parent)}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)


def test_the_package_imports_and_tunes_without_pytorch() -> None:
    script = """import sys
sys.modules["torch"] = None
import tilehound
print(tilehound.stats()["own"], tilehound.tune("16x64x64")[0]["status"])
tilehound.matmul"""
    result = python("-c", script)
    assert result.stdout == "0 predicted\n", result.stderr
    assert "ImportError: tilehound.matmul needs PyTorch" in result.stderr


def test_pytorch_finds_the_backend_by_its_entry_point(tmp_path: Path) -> None:
    (folder := tmp_path / "tilehound-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: tilehound\n")
    (folder / "entry_points.txt").write_text(
        "[torch_dynamo_backends]\ntilehound = tilehound._backend:backend"
    )
    script = f"""import sys, torch
sys.path.append({str(tmp_path)!r})
print(torch._dynamo.lookup_backend("tilehound").__name__)"""
    result = python("-c", script)
    assert result.stdout == "tilehound\n", result.stderr


def test_the_command_passes_on_arguments_and_the_exit_status() -> None:
    assert json.loads(python("-m", "tilehound", "shapes", "12 x 34 x 56", "--json").stdout)[0]["n"] == 34
    assert python("-m", "tilehound", "shapes", "12x").returncode == 2


def test_tune_reads_a_models_layers() -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 128, bias) for bias in (True, True, False)))
    rows = tilehound.tune(model, dtype=torch.bfloat16, tokens=[8, 16], force=False)
    assert {(row["n"], row["k"], row["dtype"]) for row in rows} == {(128, 64, "bf16")}
    assert {(row["m"], row["epilogue"] == "bias", row["calls"]) for row in rows} == {
        (m, bias, 2 if bias else 1) for m in (8, 16) for bias in (True, False)
    }


def test_tune_makes_the_next_call_read_its_database(
    simulated: SimulatedGpu, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    layer, x = tilehound.patch(torch.nn.Linear(64, 64).half()), whole_numbers(16, 64).half()
    with counting(fallback=1):
        layer(x)
    database, tuned = tmp_path / "a b.db", SimulatedGpu()
    tuned.speedups = {(16, 64, 64): 1.1}
    monkeypatch.setattr(
        _native, "open_gpu", lambda _, *rest: tuned if rest[:2] == (str(database), 1) else simulated
    )
    tilehound.tune(["16x64x64"], db=database, mode="offline")
    database.touch()  # Predictions are not stored.
    with counting(own=1):
        layer(x)


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("--force", {}, "--force"),
        ("16x64x64", {"budget": "soon"}, "soon"),
        ("16x64x64", {"colour": "red"}, "--colour"),
        ("16x64x64", {"db": ""}, "db is empty"),
        (torch.nn.ReLU(), {}, "no torch.nn.Linear"),
    ],
)
def test_bad_input_to_tune_names_the_cause(source: str, options: dict[str, str], cause: str) -> None:
    with pytest.raises(ValueError, match=cause):
        tilehound.tune(source, **options)


def test_a_gpu_that_cannot_be_opened_is_left_to_pytorch(monkeypatch: pytest.MonkeyPatch) -> None:
    open_gpu = _native.open_gpu
    monkeypatch.setattr(_native, "open_gpu", lambda _, *rest: open_gpu(1000, *rest))
    monkeypatch.setattr(_cuda, "DEVICE_TYPE", "cpu")
    a = whole_numbers(8, 8)
    with (
        pytest.warns(RuntimeWarning, match="PyTorch runs every call"),
        counting(fallback=1, fallback_no_kernel=1),
    ):
        assert_exact(tilehound.linear(a, a), a @ a.T)


def test_a_damaged_database_is_an_error_that_names_it(tmp_path: Path) -> None:
    path = tmp_path / "damaged.db"
    path.write_text("not a database\n" * 100)
    with pytest.raises(RuntimeError, match=r"damaged\.db") as error:
        _native.open_gpu(0, str(path), 0, 0, False)
    assert not isinstance(error.value, _native.Refusal)
