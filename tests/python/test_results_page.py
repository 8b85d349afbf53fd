"""benchmarks/results.py, on stand-ins for the benchmarks and for tilehound. Every figure here is made up."""

import importlib
import json
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

DOCTOR = {
    "tilehound": "9.9.9",
    "driver": "600.1 (CUDA 14.0)",
    "gpu": "NVIDIA X1 80GB: sm_90a, 132 SMs",
    "compiler": "NVRTC 14.0, /lib/libnvrtc.so",
    "baselines": "cuBLAS 14.1.0",
    "attention baseline": "cuDNN 10.0",
}
PROBLEM = {"op": "gemm", "m": 1, "n": 2, "k": 3, "dtype": "f16", "layout": "tn", "calls": 1}
TIMES = {
    "tilehound_us": 4,
    "cublas_us": 8,
    "lt_tuned_us": 6,
    "limit_us": 1,
    "predicted_us": 2,
    "gap_us": None,
}


class Bench:
    """Runs the script's main() with runs of a test's own."""

    def __init__(self, folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.syspath_prepend(BENCHMARKS)
        monkeypatch.setenv("PYTHONPATH", str(BENCHMARKS))
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        self.folder, self.monkeypatch, self.results = folder, monkeypatch, importlib.import_module("results")
        self.listed_runs = self.results.RUNS
        monkeypatch.setattr(self.results, "RUNS", [])
        (folder / "tilehound").write_text(f"#!/bin/sh\ncat {folder}/$1.json\n")
        (folder / "tilehound").chmod(0o755)
        self.answer(
            "doctor", [{"item": item, "status": "ok", "detail": each} for item, each in DOCTOR.items()]
        )

    def answer(self, command: str, rows: list[dict[str, Any]]) -> None:
        (self.folder / f"{command}.json").write_text(json.dumps(rows))

    def add(self, name: str, code: str, needs: str = "") -> None:
        script = self.folder / f"{name}.py"
        log = f"print({name!r}, file=open({str(self.folder / 'started')!r}, 'a'), flush=True)"
        script.write_text(f"import os\nfrom rows import report\n{log}\n{code}\n")
        self.results.RUNS.append(self.results.Run(name, name.title(), f"python {script}", needs))

    def run(self, *words: str) -> int:
        places = ["--data", str(self.folder / "data"), "--pages", str(self.folder / "docs")]
        self.monkeypatch.setattr(sys, "argv", ["results.py", *places, *words])
        return int(self.results.main())

    def started(self) -> list[str]:
        return (self.folder / "started").read_text().split()

    def page(self) -> str:
        return (self.folder / "docs/results-x1-80gb.md").read_text()


@pytest.fixture
def bench(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Bench:
    return Bench(tmp_path, monkeypatch)


def test_programs_come_first_and_each_case_meets_its_strongest_peer(bench: Bench) -> None:
    bench.add("kernel", "report('a|b', 10, {'slow': 80, 'fast': 40}); report('c', 8, {'fast': 2})")
    bench.add(
        "program-serve", "report('rate', [30, 33, 36], {'x': [10, 11, 12], 'y': [21, 22, 23]}, 'tokens/s')"
    )
    bench.add("program-noisy", "report('step', [1, 2, 9], {'stock': [3, 4, 5]}, 'ms')")
    assert bench.run() == 0
    page = bench.page()
    assert page.index("| rate | y | 22.00 tokens/s | 33.00 tokens/s | 1.500 |") < page.index("## Operations")
    assert "| step | stock | 4.000 ms | 2.000 ms | 2.000, a tie |" in page
    assert "| Kernel | fast | 2 | 1 | 1.000 | 0.250 at c |" in page  # The root of 4 x 0.25.
    assert r"| a\|b | fast | 40.00 µs | 10.00 µs | 4.000 |" in page
    assert "| c | fast | 2.000 µs | 8.000 µs | 0.250, a loss |" in page
    assert "# Results on NVIDIA X1 80GB" in page
    assert "tilehound 9.9.9, driver 600.1 (CUDA 14.0), NVRTC 14.0, cuBLAS 14.1.0, cuDNN 10.0" in page

    dots = ElementTree.parse(bench.folder / "docs/results-x1-80gb.svg").findall("{*}circle")
    rate, step, win, loss = (float(dot.attrib["cx"]) for dot in dots)
    assert loss < rate < step < win
    assert win - step == pytest.approx((win - loss) / 4, abs=0.2)  # One doubling of four.


def test_the_rows_of_tilehound_bench_have_only_baselines_as_peers(bench: Bench) -> None:
    bench.results.RUNS.append(bench.results.Run("gemm", "GEMM", "tilehound bench suite:x", ""))
    shapes = [PROBLEM | {"m": m} | TIMES | {"tilehound_us": m, "status": "measured"} for m in range(1, 41)]
    bench.answer("bench", shapes)
    assert bench.run() == 0
    assert "| GEMM | lt_tuned | 40 | 34 |" in bench.page()
    assert re.findall(r"^\| (\d+)x2x3 f16 tn", bench.page(), re.M) == [str(m) for m in range(40, 30, -1)]

    bench.answer("bench", [shapes[0], shapes[1] | {"status": "predicted"}])
    assert bench.run("--again") == 1
    assert "| gemm | 2x2x3 f16 tn has a figure that is missing" in bench.page()


def test_a_run_that_is_not_whole_gives_no_figure_and_is_tried_again(bench: Bench) -> None:
    bench.add("good", "assert not os.path.exists(os.environ['TILEHOUND_DB']); report('a', 1, {'p': 2})")
    bench.add("crash", "report('flattering', 1, {'p': 9}); raise SystemExit(3)")
    bench.add("silent", "")
    bench.add("alone", "report('lonely', 1, {})")
    bench.add("negative", "report('odd', -1, {'p': 1})")
    bench.add("peerless", "", needs="json no_such_module")
    bench.add("later", "report('b', 1, {'p': 2})")
    assert bench.run("[!l]*") == 1
    page = bench.page()
    assert "flattering" not in page
    for line in (
        "crash | it ended with status 3",
        "silent | it reported no rows",
        "alone | lonely has no peer",
    ):
        assert line in page
    for line in (
        "negative | odd has a",
        "peerless | it needs no_such_module |",
        "later | it has not been run",
    ):
        assert line in page
    assert bench.run("good", "crash", "later") == 1
    assert bench.started() == ["good", "crash", "silent", "alone", "negative", "crash", "later"]


def test_a_stored_run_is_kept_where_its_peer_is_not_installed(bench: Bench) -> None:
    bench.add("kernel", "report('a', 1, {'p': 2})")
    bench.run()
    bench.results.RUNS[0] = bench.results.RUNS[0]._replace(needs="no_such_module")
    assert bench.run("--again") == 0
    assert "| 2.000 |" in bench.page()


def test_the_page_follows_from_the_stored_rows_alone(bench: Bench) -> None:
    bench.add("kernel", "report('a', 1, {'p': 2})")
    bench.run()
    before = bench.page()
    bench.answer("doctor", [{"item": "gpu", "status": "missing", "detail": "no driver"}])
    with pytest.raises(SystemExit, match=r"there is no GPU \(no driver\)"):
        bench.run()
    (bench.folder / "docs/results-x1-80gb.md").unlink()
    assert bench.run("--page-only") == 0
    assert bench.page() == before

    stored = bench.folder / "data/x1-80gb/kernel.json"
    stored.write_text(stored.read_text().replace("[2.0]", "[3.0]"))
    bench.run("--page-only")
    assert "| 3.000 |" in bench.page()
    stored.write_text("{")
    with pytest.raises(SystemExit, match=r"kernel\.json is not a stored run"):
        bench.run("--page-only")


def test_mistakes_are_named(bench: Bench, capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(SystemExit):
        bench.run("absent")
    assert "no run is called absent" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="has no stored run"):
        bench.run("--page-only")


def test_every_listed_run_has_its_own_name_and_a_script(bench: Bench) -> None:
    assert len({run.name for run in bench.listed_runs}) == len(bench.listed_runs)
    for run in bench.listed_runs:
        program, script, *_ = shlex.split(run.command)
        assert program == "tilehound" or (BENCHMARKS.parent / script).is_file()
