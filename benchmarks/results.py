#!/usr/bin/env python3
"""Runs the benchmarks, stores their rows, and writes a results page for each GPU from the stored rows alone.

A run that is stored for this GPU is not repeated, so the same command resumes. One that failed is tried
again.
"""

import argparse
import datetime
import fnmatch
import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import results_page
import rows

ROOT = Path(__file__).resolve().parents[1]
NOT_BASELINES = ("tilehound_us", "limit_us", "predicted_us", "gap_us")


class Run(NamedTuple):
    name: str  # Those that begin with "program-" are whole programs.
    title: str
    command: str
    needs: str = "torch"  # Modules. Without one, a peer would be missing.


def _script(name: str, title: str, words: str, needs: str = "") -> Run:
    return Run(name, title, f"python benchmarks/{words}", f"torch {needs}".strip())


def _bench(name: str, title: str, words: str) -> Run:
    return Run(name, title, f"tilehound bench {words}", "")


def _generate(model: str, batch: int) -> Run:
    words = f"decode.py {model} --batch {batch}"
    return _script(f"program-generate-{model}-{batch}", "`generate()`", words, "transformers")


def _vllm(name: str, words: str) -> Run:
    return _script(f"program-vllm-{name}", f"vLLM, {name}", f"vllm_serving.py speed {words}", "vllm")


RUNS = [
    _generate("llama-3.1-8b", 1),
    _generate("llama-3.1-8b", 16),
    _generate("llama-3.2-1b", 1),
    _generate("qwen3-1.7b", 4),
    _generate("qwen3-30b-a3b", 1),
    _vllm("llama-3.1-8b", "llama-3.1-8b"),
    _vllm("llama-3.1-8b-int4", "llama-3.1-8b --quantisation int4"),
    _vllm("qwen3-30b-a3b", "qwen3-30b-a3b --works 1 64"),
    _script(
        "program-large", "Large models, compiled", "programs.py table --jobs 1", "transformers diffusers"
    ),
    _script("program-seeded", "Seeded models, compiled", "programs.py seeded", "transformers timm"),
    _script("program-patch", "`patch`, tuned, on Llama 3.1 8B", "llama.py", "transformers"),
    _script("program-training", "Training", "training.py llama_4k llama_16k wan"),
    _bench("gemm-llm", "GEMM, `suite:llm`", "suite:llm"),
    _bench("gemm-grid", "GEMM, `suite:grid`", "suite:grid"),
    _bench("gemm-training", "GEMM, `suite:training`", "suite:training"),
    _bench("gemm-ragged", "GEMM, `suite:ragged`", "suite:ragged"),
    _bench("gemm-swiglu", "GEMM with SwiGLU", "suite:llm --epilogue swiglu"),
    _script("gemm-fp8", "FP8 with block scales", "fp8_blocks.py", "deep_gemm"),
    _script("gemm-grouped", "Grouped GEMM, tuned", "grouped.py --budget 30s", "triton"),
    _script("gemm-packed", "Packed weights", "packed.py", "vllm"),
    _bench("attention-prefill", "Attention", "suite:attention"),
    _bench("attention-decode", "Attention, decoding", "suite:attention-decode"),
    _script("attention-paged", "Paged attention", "paged.py", "vllm"),
    _script("attention-backward", "Attention's backward pass", "training.py attention"),
    _script("cross-entropy", "Cross-entropy", "training.py cross_entropy", "liger_kernel"),
    _script("moe", "Mixture of experts", "moe.py", "vllm"),
]


def describe_machine() -> tuple[str, dict[str, str]]:
    """The GPU's name, and the versions of all that every run depends on."""
    try:
        doctor = subprocess.run(["tilehound", "doctor", "--json"], capture_output=True, text=True).stdout
    except OSError as error:
        raise SystemExit(f"tilehound is not on PATH ({error.strerror}); --page-only needs none") from None
    items = {row["item"]: row for row in json.loads(doctor)}
    if items["gpu"]["status"] != "ok":
        raise SystemExit(f"there is no GPU ({items['gpu']['detail']}); --page-only needs none")
    versions = {name: items[name]["detail"] for name in ("tilehound", "driver")}
    for item in (items[name] for name in ("compiler", "baselines", "attention baseline")):
        if item["status"] == "ok":
            library, _, version = item["detail"].split(", ")[0].partition(" ")
            versions[library] = version
    return items["gpu"]["detail"].split(":")[0], versions | _commit()


def _commit() -> dict[str, str]:
    try:
        found = subprocess.run(
            ["git", "-C", ROOT, "rev-parse", "--short", "HEAD"], capture_output=True, text=True
        )
    except OSError:
        return {}
    return {"commit": found.stdout.strip()} if found.returncode == 0 else {}


def _version(module: str) -> str:
    try:
        return importlib.metadata.version(module)
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def row_of_bench(printed: dict[str, Any]) -> dict[str, Any]:
    """As rows.report() writes one, with all that `tilehound bench` said of it."""
    problem = {key: printed[key] for key in list(printed)[1 : list(printed).index("calls")]}
    if printed["op"] == "gemm":
        case = "{m}x{n}x{k} {dtype} {layout}".format(**problem)
    else:
        case = " ".join(f"{key}={value}" for key, value in problem.items() if value)
    peers = {
        key.removesuffix("_us"): [us]
        for key, us in printed.items()
        if key.endswith("_us") and key not in NOT_BASELINES and us is not None
    }
    own = [printed["tilehound_us"]] if printed["status"] == "measured" else []
    return {"group": "", "case": case, "unit": "µs", "own": own, "peers": peers, "printed": printed}


def missing_modules(run: Run) -> list[str]:
    return [name for name in run.needs.split() if importlib.util.find_spec(name) is None]


def measure(run: Run) -> tuple[list[dict[str, Any]], str]:
    """Its rows, and why they do not count; empty if they do. It starts from an empty database."""
    if missing := missing_modules(run):
        return [], f"it needs {' and '.join(missing)}"
    program, *words = shlex.split(run.command)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.jsonl")
        file.touch()
        variables = os.environ | {rows.VARIABLE: str(file), "TILEHOUND_DB": str(Path(folder, "empty.db"))}
        if program == "python":
            ended = subprocess.run([sys.executable, *words], cwd=ROOT, env=variables, text=True)
            lines = file.read_text(encoding="utf-8").split("\n")[:-1]  # A killed one may leave half a line.
            found = [json.loads(line) for line in lines]
        else:
            command = [program, *words, "--json"]
            ended = subprocess.run(command, cwd=ROOT, env=variables, text=True, stdout=subprocess.PIPE)
            is_whole = ended.stdout.rstrip().endswith("]")
            found = [row_of_bench(row) for row in json.loads(ended.stdout)] if is_whole else []
    return found, f"it ended with status {ended.returncode}" if ended.returncode else results_page.flaw(found)


def store(run: Run, path: Path, gpu: str, versions: dict[str, str]) -> bool:
    """Measures it, and says whether that worked."""
    print(f"== {run.name}: {run.command}", file=sys.stderr, flush=True)
    found, failure = measure(run)
    record = {
        "format": results_page.FORMAT,
        "title": run.title,
        "command": run.command,
        "gpu": gpu,
        "date": datetime.date.today().isoformat(),
        "versions": versions | {name: _version(name) for name in run.needs.split()},
        "variables": {
            name: value
            for name, value in os.environ.items()
            if name.startswith("TILEHOUND_") and name != "TILEHOUND_DB"
        },
        "failure": failure,
    }
    # A line for each row keeps the differences between two measurements readable.
    listed = ",\n".join(json.dumps(row, ensure_ascii=False) for row in found)
    draft = path.with_suffix(".draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.write_text(f'{json.dumps(record)[:-1]}, "rows": [\n{listed}\n]}}\n', encoding="utf-8")
    draft.replace(path)
    if failure:
        print(f"{run.name} is left out: {failure}", file=sys.stderr)
    return not failure


def is_stored(run: Run, path: Path) -> bool:
    record = results_page.read(path) if path.exists() else None
    return record is not None and record["command"] == run.command and not record["failure"]


def write_pages(data: Path, pages: Path) -> None:
    order = [run.name for run in RUNS]
    folders = sorted({path.parent for path in data.glob("*/*.json")})
    if not folders:
        raise SystemExit(f"{data} has no stored run, so there is no page to write")
    for folder in folders:
        records = {path.stem: results_page.read(path) for path in sorted(folder.glob("*.json"))}
        ordered = {name: records[name] for name in order if name in records} | records
        page = pages / f"results-{folder.name}.md"
        results_page.write(page, ordered, [name for name in order if name not in records], folder)
        print(f"wrote {page}", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", metavar="RUN", help="names or patterns such as 'gemm-*'; all by default"
    )
    parser.add_argument("--list", action="store_true", help="print the runs' names and commands")
    parser.add_argument("--again", action="store_true", help="repeat the runs that are stored too")
    parser.add_argument("--page-only", action="store_true", help="measure nothing")
    parser.add_argument("--data", type=Path, default=ROOT / "data/results", help="the folder of stored runs")
    parser.add_argument("--pages", type=Path, default=ROOT / "docs", help="the folder for the pages")
    arguments = parser.parse_args()
    names = [run.name for run in RUNS]
    for pattern in arguments.patterns:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no run is called {pattern}; --list names them")
    chosen = [
        run for run in RUNS if any(fnmatch.fnmatch(run.name, each) for each in arguments.patterns or ["*"])
    ]
    if arguments.list:
        print(*(f"{run.name:<38}{run.command}" for run in chosen), sep="\n")
        return 0

    passed = True
    if not arguments.page_only:
        gpu, versions = describe_machine()
        folder = arguments.data / re.sub(r"\W+", "-", gpu.lower().removeprefix("nvidia "))
        for run in chosen:
            path = folder / f"{run.name}.json"
            # What another environment has measured is not replaced by one that cannot.
            if (arguments.again and not missing_modules(run)) or not is_stored(run, path):
                passed &= store(run, path, gpu, versions)
    write_pages(arguments.data, arguments.pages)
    return int(not passed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("interrupted; the same command resumes")
