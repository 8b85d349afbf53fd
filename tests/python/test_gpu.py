"""What the simulation cannot show: streams, graphs, devices and real winners."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from checks import assert_exact, counting, whole_numbers

import tilehound
from tilehound._program import PROGRAM


def test_a_call_waits_for_the_current_stream(cuda: str) -> None:
    source, w = whole_numbers(64, 64, device=cuda), whole_numbers(64, 64, device=cuda)
    for weight in (w, w.clone().requires_grad_()):  # The short path, and the operator.
        x, stream = torch.zeros_like(source), torch.cuda.Stream()
        tilehound.linear(x, weight)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), counting(own=1):
            torch.cuda._sleep(100_000_000)
            result = tilehound.linear(x.copy_(source), weight)
        torch.cuda.synchronize()
        assert_exact(result, source.double() @ w.double().T)


def test_a_graph_captures_first_calls_and_outlives_a_change_of_winners(cuda: str) -> None:
    """K is long and N short, so that the kernel splits K and needs scratch memory."""
    x, w = whole_numbers(16, 8192, device=cuda), whole_numbers(128, 8192, device=cuda)
    residual, graph = whole_numbers(16, 128, device=cuda), torch.cuda.CUDAGraph()
    with counting(own=2), torch.cuda.graph(graph):
        short, long = tilehound.linear(x, w), tilehound.linear(x, w, residual=residual)
    tilehound._gpus.serve(None, "mixed")
    for _ in range(2):
        x.copy_(whole_numbers(16, 8192, device=cuda))
        graph.replay()
        assert_exact(short, x.double() @ w.double().T)
        assert_exact(long, x.double() @ w.double().T + residual)


def test_a_call_runs_on_its_tensors_gpu(cuda: str) -> None:
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = whole_numbers(64, 64, device=f"{cuda}:1")
    with counting(own=1):
        assert_exact(tilehound.linear(x, x), x.double() @ x.double().T)
    assert torch.cuda.current_device() == 0


def test_a_winner_is_served_without_restarting(cuda: str, tmp_path: Path) -> None:
    layer = tilehound.patch(torch.nn.Linear(1024, 1024, False, cuda, torch.bfloat16)).requires_grad_(False)
    x = whole_numbers(16, 1024, device=cuda)
    expected = x.double() @ layer.weight.copy_(whole_numbers(1024, 1024)).double().T
    with counting(fallback=1, fallback_untuned=1):
        layer(x)

    database = tmp_path / "winners.db"
    tilehound.tune(layer, tokens=16, candidates=2, mode="offline", db=database)
    with counting(own=2, winner=1, range=1):
        assert_exact(tilehound.linear(x, layer.weight), expected)
        assert_exact(tilehound.linear(x[:9], layer.weight), expected[:9])

    [row] = json.loads(subprocess.check_output([PROGRAM, "db", "list", "--json", "--db", database]))
    slower = row["cublas_us"] / row["tilehound_us"] < 1 - row["noise"]
    with counting(fallback=1, fallback_slower=1) if slower else counting(own=1):
        assert_exact(layer(x), expected)
