#!/usr/bin/env python3
"""Draws docs/search.svg from data/search/curves.csv and learning.csv. Needs matplotlib."""

import csv
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parent.parent
STYLES = {
    "policy": ("policy", "#0072b2"),
    "refine": ("cost model, refined", "#009e73"),
    "model": ("cost model", "#e69f00"),
    "given": ("NVIDIA's heuristics, mapped", "#cc79a7"),
    "random": ("random", "#777777"),
}


def rows_of(name: str) -> list[dict[str, str]]:
    with (ROOT / "data" / "search" / name).open() as file:
        return list(csv.DictReader(file))


def draw_curves(axes: Any, least: float, title: str) -> None:
    shares: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows_of("curves.csv"):
        shares[row["strategy"]][int(row["candidates"])].append(float(row["share"]))
    for strategy, (label, colour) in STYLES.items():
        widths, seeds = list(shares[strategy]), shares[strategy].values()
        axes.plot(widths, list(map(geometric_mean, seeds)), "o-", color=colour, label=label, markersize=3)
        axes.fill_between(
            widths, list(map(min, seeds)), list(map(max, seeds)), color=colour, alpha=0.25, lw=0
        )
    axes.set_xscale("log", base=2)
    axes.set_xticks(widths, map(str, widths))
    axes.set(ylim=(least, 1.003), xlabel="candidates measured", title=title)


def draw_learning(axes: Any) -> None:
    rows = rows_of("learning.csv")
    shares = [float(row["first_guess"]) for row in rows]
    axes.plot(
        [int(row["measurements"]) for row in rows], shares, "o-", color=STYLES["policy"][1], markersize=3
    )
    axes.set(xlabel="measurements", title="First guess, learning online from nothing")


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9, "axes.grid": True})
    plt.rcParams.update({"grid.alpha": 0.3, "axes.titlesize": 10})
    figure, (whole, top, learning) = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
    draw_curves(whole, 0.35, "200 unseen problems")
    whole.set_ylabel("share of the wide search's speed")
    figure.legend(*whole.get_legend_handles_labels(), loc="outside lower center", ncols=len(STYLES))
    draw_curves(top, 0.95, "The same, enlarged")
    draw_learning(learning)
    figure.savefig(ROOT / "docs" / "search.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
