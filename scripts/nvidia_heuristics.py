#!/usr/bin/env python3
"""Maps the choices of NVIDIA's heuristics for CUTLASS to tilehound's nearest configs, for `study --given`.

    pip install nvidia-matmul-heuristics
    nvidia_heuristics.py build/bin/tilehound data/search/held-out.csv h200 > given.json

The problems are f16 in the layout tn. NVIDIA's choice decides tile, cluster and split; the other knobs are
those that tilehound's cost model gives that geometry.
"""

import csv
import io
import json
import math
import os
import subprocess
import sys
from collections import defaultdict
from typing import Any

import nvMatmulHeuristics as nv

CHOICES = 64


def knobs_of(config: str) -> dict[str, int]:
    return {name: int(value) for name, value in (each.split("=") for each in config.split(":")[1].split(","))}


def distance(theirs: Any, ours: dict[str, int]) -> float:
    def apart(left: float, right: float) -> float:
        return abs(math.log2(left / right))

    # A cut through scratch takes as many parts as fill the GPU, so it can stand for any split.
    split = 1.5 * max(theirs.split_k, 2) if ours["parts"] > 1 else ours["split_k"]
    return (
        4 * (apart(theirs.cta_tile_m, ours["tile_m"]) + apart(theirs.cta_tile_n, ours["tile_n"]))
        + 2 * apart(max(theirs.split_k, 1), split)
        + apart(theirs.cluster_m, ours["cluster_m"])
        + apart(theirs.cluster_n, ours["cluster_n"])
    )


def main() -> None:
    program, source, gpu = sys.argv[1:]
    command = [program, "plan", source, "--gpu", gpu, "--strategy", "model", "--top", "4096", "--csv"]
    ranked: dict[tuple[int, ...], dict[str, dict[str, int]]] = defaultdict(dict)
    for row in csv.DictReader(io.StringIO(subprocess.check_output(command, text=True))):
        if row["config"].startswith("hopper:"):
            ranked[tuple(int(row[side]) for side in "mnk")][row["config"]] = knobs_of(row["config"])

    heuristics = nv.NvMatmulHeuristicsInterface(
        nv.NvMatmulHeuristicsTarget.CUTLASS3,
        precision="HSH",
        flags=nv.NvMatmulHeuristicsFlags.PERF_MODEL_BASED_AUTO_TUNING,
    )
    hardware = heuristics.createHardwareDescriptor()
    heuristics.setHardwarePredefinedGpu(hardware, nv.NvMatmulHeuristicsNvidiaGpu[f"{gpu.upper()}_SXM"])
    layout = nv.NvMatmulHeuristicsMatmulLayout.NT_ROW_MAJOR
    if not heuristics.loadInternalDiscoverySet(layout, hardware):
        print(f"the package has no measurements of its own for the {gpu}", file=sys.stderr)

    given = {}
    for (m, n, k), configs in ranked.items():
        choices = sorted(
            heuristics.get_with_mnk(m, n, k, layout, CHOICES, hardware), key=lambda c: c["runtime"]
        )
        nearest = []
        for choice in choices:
            distances = {config: distance(choice["kernel"], knobs) for config, knobs in configs.items()}
            nearest.append(min(distances, key=distances.__getitem__))
        problem = f"gemm:m={m},n={n},k={k},batch=1,dtype=f16,out=f16,layout=tn,epilogue=none"
        given[problem] = list(dict.fromkeys(nearest))
    print(json.dumps(given, indent=0), flush=True)
    os._exit(0)  # The package crashes when Python cleans it up.


if __name__ == "__main__":
    main()
