"""How a benchmark gives its figures to results.py, beside whatever it prints."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

VARIABLE = "TILEHOUND_ROWS"  # A file that gets a line of JSON for each row.

Figure = float | Sequence[float]  # A median, or the figure of each round.


def report(case: str, own: Figure, peers: Mapping[str, Figure], unit: str = "µs", group: str = "") -> None:
    """One case whose result was right. `unit` is a time, or a rate if it ends in "/s". A benchmark's cases
    with the same `group` share a mean."""
    if not (path := os.environ.get(VARIABLE)):
        return
    row = {
        "group": group,
        "case": case,
        "unit": unit,
        "own": _rounds(own),
        "peers": {name: _rounds(figure) for name, figure in peers.items()},
    }
    with Path(path).open("a", encoding="utf-8") as file:
        print(json.dumps(row), file=file)


def _rounds(figure: Figure) -> list[float]:
    return [float(each) for each in figure] if isinstance(figure, Sequence) else [float(figure)]
