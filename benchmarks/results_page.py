"""A results page and its plot, from the runs that results.py has stored."""

import html
import json
import math
import os
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = 1
MOST_CASES_SHOWN = 30
WORST_CASES_SHOWN = 10

Record = dict[str, Any]


class Case(NamedTuple):
    name: str
    unit: str
    own: float
    peer_name: str  # The strongest.
    peer: float
    speedup: float
    overlaps: bool  # Both have several rounds, whose ranges meet.


Groups = dict[str, list[Case]]


def flaw(rows: Sequence[Record]) -> str:
    """Why no speedups follow from the rows; empty if they do."""
    for row in rows:
        if not row["peers"]:
            return f"{row['case']} has no peer"
        figures = (row["own"], *row["peers"].values())
        if not all(rounds and all(0 < each < math.inf for each in rounds) for rounds in figures):
            return f"{row['case']} has a figure that is missing or not positive"
    return "" if rows else "it reported no rows"


def read(path: Path) -> Record:
    try:
        record: Record = json.loads(path.read_text(encoding="utf-8"))
        if record["format"] != FORMAT:
            raise ValueError(f"its format is {record['format']}, and not {FORMAT}")
        record["failure"] = record["failure"] or flaw(record["rows"])
    except (ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{path} is not a stored run ({error}); remove it, and measure again") from None
    return record


def case_of(row: Record) -> Case:
    own = statistics.median(row["own"])
    peers = {name: statistics.median(rounds) for name, rounds in row["peers"].items()}
    speedups = {
        name: own / peer if row["unit"].endswith("/s") else peer / own for name, peer in peers.items()
    }
    name = min(speedups, key=speedups.__getitem__)
    both = (row["own"], row["peers"][name])
    overlaps = min(map(len, both)) > 1 and max(map(min, both)) <= min(map(max, both))
    return Case(row["case"], row["unit"], own, name, peers[name], speedups[name], overlaps)


def groups_of(records: Iterable[Record]) -> Groups:
    groups: Groups = {}
    for record in records:
        for row in record["rows"]:
            title = ", ".join(filter(None, (record["title"], row["group"])))
            groups.setdefault(title, []).append(case_of(row))
    return groups


def mean(cases: Sequence[Case]) -> float:
    return statistics.geometric_mean(case.speedup for case in cases)


def table(heads: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    every = (heads, ["---"] * len(heads), *lines)
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in every
    )


def figure(value: float, unit: str) -> str:
    return f"{value:,.{max(0, 3 - math.floor(math.log10(value)))}f} {unit}"


def cases_table(cases: Iterable[Case]) -> str:
    def line(case: Case) -> list[str]:
        remark = ", a tie" if case.overlaps else ", a loss" if case.speedup < 1 else ""
        figures = [figure(each, case.unit) for each in (case.peer, case.own)]
        return [case.name, case.peer_name, *figures, f"{case.speedup:.3f}{remark}"]

    return table(("Case", "Strongest peer", "Peer", "tilehound", "Speedup"), map(line, cases))


def summary_table(groups: Groups) -> str:
    def line(title: str, cases: list[Case]) -> list[object]:
        peers = ", ".join(name for name, _ in Counter(case.peer_name for case in cases).most_common())
        worst = min(cases, key=lambda case: case.speedup)
        losses = sum(case.speedup < 1 for case in cases)
        return [
            title,
            peers,
            len(cases),
            losses,
            f"{mean(cases):.3f}",
            f"{worst.speedup:.3f} at {worst.name}",
        ]

    heads = ("Operation", "Strongest peers", "Cases", "Under 1", "Mean speedup", "Worst")
    return table(heads, (line(*group) for group in groups.items()))


def details(groups: Groups) -> list[str]:
    blocks = []
    for title, cases in groups.items():
        blocks.append(f"### {title}")
        if len(cases) > MOST_CASES_SHOWN:
            blocks.append(f"The worst {WORST_CASES_SHOWN} of {len(cases):,} cases:")
            cases = sorted(cases, key=lambda case: case.speedup)[:WORST_CASES_SHOWN]
        blocks.append(cases_table(cases))
    return blocks


def runs_table(records: Iterable[Record]) -> str:
    def line(record: Record) -> list[str]:
        variables = "".join(f"{name}={value} " for name, value in record["variables"].items())
        versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
        return [f"`{variables}{record['command']}`", record["date"], versions]

    return table(("Command", "Date", "Versions"), map(line, records))


def plot(groups: Groups) -> str:
    """SVG: a line for each group, with a dot for each case on a logarithmic axis, and a bar at their mean."""
    left, width, pitch, top = 360, 520, 22, 12
    speedups = [case.speedup for cases in groups.values() for case in cases]
    low, high = math.log(min(*speedups, 0.9) / 1.03), math.log(max(*speedups, 1.25) * 1.03)
    bottom = top + pitch * len(groups)

    def place(speedup: float) -> float:
        return round(left + width * (math.log(speedup) - low) / (high - low), 1)

    shapes = []
    ticks = [1.0]
    for tick in (2, 0.5, 4, 0.25, 8, 1.5, 0.75, 3, 1.25, 0.9, 1.1):  # In this order, while there is room.
        if low <= math.log(tick) <= high and all(abs(place(tick) - place(other)) > 30 for other in ticks):
            ticks.append(tick)
    for tick in ticks:
        colour = "#000" if tick == 1 else "#ddd"
        shapes.append(f'<path d="M{place(tick)} {top}V{bottom}" stroke="{colour}"/>')
        shapes.append(f'<text x="{place(tick)}" y="{bottom + 16}" text-anchor="middle">{tick:g}</text>')
    for number, (title, cases) in enumerate(groups.items()):
        y = top + pitch * number + pitch // 2
        label = html.escape(title.replace("`", ""))
        shapes.append(f'<text x="{left - 8}" y="{y + 4}" text-anchor="end">{label}</text>')
        for case in cases:
            colour = "#d55e00" if case.speedup < 1 else "#0072b2"
            shapes.append(f'<circle cx="{place(case.speedup)}" cy="{y}" r="3" fill="{colour}" opacity=".5"/>')
        shapes.append(f'<rect x="{place(mean(cases)) - 1:g}" y="{y - 8}" width="2" height="16"/>')
    caption = "speedup over the strongest peer: each case, and the geometric mean"
    shapes.append(f'<text x="{left + width // 2}" y="{bottom + 36}" text-anchor="middle">{caption}</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {left + width + 20} {bottom + 46}" '
        'font-family="sans-serif" font-size="12">\n<path d="M0 0H9999V9999H0" fill="#fff"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )


def write(page: Path, records: Mapping[str, Record], never_run: Sequence[str], data: Path) -> None:
    """`records` are one GPU's, by their runs' names. A failed run gives no figure: its rows are not all."""
    sound = {name: record for name, record in records.items() if not record["failure"]}
    programs = groups_of(record for name, record in sound.items() if name.startswith("program-"))
    operations = groups_of(record for name, record in sound.items() if not name.startswith("program-"))
    picture = page.with_suffix(".svg")
    link = os.path.relpath(data, page.parent)
    blocks = [
        f"# Results on {next(iter(records.values()))['gpu']}",
        "```sh\npython benchmarks/results.py    # measures what is missing, and writes this page\n```",
        f"Every figure comes from [the stored rows]({link}).\n"
        "A speedup is over the strongest peer of its case, by their medians. A mean is geometric, losses\n"
        "included. A tie is a case whose rounds overlap the peer's. Each run starts from an empty database,\n"
        'so it has only the shipped winners and first guesses, unless its title says "tuned".',
    ]
    page.parent.mkdir(parents=True, exist_ok=True)
    picture.unlink(missing_ok=True)
    if sound:
        picture.write_text(plot(programs | operations), encoding="utf-8")
        blocks.append(f"![Each case's speedup]({picture.name})")
    if programs:
        blocks += ["## Whole programs", *details(programs)]
    if operations:
        blocks += ["## Operations", summary_table(operations), *details(operations)]
    absent = [(name, record["failure"]) for name, record in records.items() if record["failure"]]
    absent += [(name, "it has not been run") for name in never_run]
    if absent:
        blocks += ["## Not measured", table(("Run", "Why"), absent)]
    if sound:
        blocks += ["## Commands and versions", runs_table(sound.values())]
    page.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
