#!/usr/bin/env python3
"""Plots the speedups of `tilehound bench --csv` against problem size. Needs matplotlib."""

import argparse
import csv
import statistics
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

TICKS = [0.9, 1, 1.1, 1.25, 1.5, 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    with arguments.results.open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["speedup"]]
    if not rows:
        parser.error(f"{arguments.results} has no speedups")
    sizes = [int(row["m"]) * int(row["n"]) * int(row["k"]) for row in rows]
    speedups = [float(row["speedup"]) for row in rows]
    octaves = defaultdict(list)
    for size, speedup in sorted(zip(sizes, speedups, strict=True)):
        octaves[2 ** (size.bit_length() - 1)].append(speedup)

    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    axes.scatter(sizes, speedups, s=8, alpha=0.35, linewidths=0, label="one shape")
    means = [statistics.geometric_mean(octave) for octave in octaves.values()]
    axes.plot(list(octaves), means, color="black", label="geometric mean")
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.set_yticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.minorticks_off()
    axes.set(
        xlabel="M·N·K", ylabel="speedup over the best baseline", title=f"{rows[0]['gpu']}, {rows[0]['mode']}"
    )
    axes.legend(frameon=False)
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
