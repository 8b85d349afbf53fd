"""Rewards for TRL's GRPOTrainer, for completions that choose knobs or edit a kernel's source.

Each is called as `reward(prompts, completions, **columns)`. Neither TRL nor PyTorch is needed to import this.
"""

import json
import lzma
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ._program import PROGRAM, share_cuda_libraries

Completion: TypeAlias = str | Sequence[Mapping[str, Any]]
Knobs: TypeAlias = dict[str, int]


class Result(NamedTuple):
    """Of a kernel that is right. `error` is a share of the referee's bound, where that is known."""

    speedup: float
    error: float = 0.0


@dataclass(frozen=True)
class Penalties:
    error: float = 0.1  # At the bound.
    length: float = 0.01  # For each thousand characters of the completion.

    def reward(self, result: Result | None, completion: str) -> float:
        """A right kernel never earns less than a wrong one, which earns nothing."""
        if result is None:
            return 0.0
        return max(0.0, result.speedup - self.error * result.error - self.length * len(completion) / 1000)


def _text_of(completion: Completion) -> str:
    if isinstance(completion, str):
        return completion
    return "\n".join(message.get("content") or "" for message in completion if message["role"] == "assistant")


def _knobs_in(text: str) -> Knobs:
    return {name: int(value) for name, value in re.findall(r"\b([a-z][a-z0-9_]*) ?= ?([0-9]{1,9})\b", text)}


def _program(*words: object, given: str = "", gpu: bool = True) -> subprocess.CompletedProcess[str]:
    share_cuda_libraries()
    return subprocess.run(
        [PROGRAM, *map(str, words)],
        input=given,
        env=os.environ if gpu else {**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )


def _output(*words: object) -> str:
    done = _program(*words)
    if done.returncode != 0:
        raise RuntimeError(done.stderr.strip())
    return done.stdout


class Recorded:
    """Measures by look-up in the rows of `tilehound db list --measurements --json`, so it needs no GPU.

    Problems are "MxNxK", so the rows must be of one type, layout, mode and GPU: `where` selects them. Some
    knobs stand for the fastest recorded config that has them. The speedup is over the problem's fastest
    config, so it is at most 1. What was never recorded earns nothing.
    """

    def __init__(self, path: str | os.PathLike[str], **where: object) -> None:
        data = Path(path).read_bytes()
        rows = json.loads(lzma.decompress(data) if data.startswith(b"\xfd7zXZ") else data)
        rows = [row for row in rows if all(row.get(key) == value for key, value in where.items())]
        for key in ("op", "batch", "dtype", "out_dtype", "layout", "epilogue", "mode", "gpu"):
            if len(values := {row.get(key) for row in rows}) != 1:
                raise ValueError(
                    f"the rows of {path} have {len(values)} values of {key}; select one with {key}=..."
                )
        self.times: dict[str, list[tuple[Knobs, float]]] = {}
        for row in rows:
            if row["outcome"] == "timed":
                problem = f"{row['m']}x{row['n']}x{row['k']}"
                self.times.setdefault(problem, []).append((_knobs_in(row["config"]), row["us"]))

    def __call__(self, problem: str, knobs: Knobs) -> Result | None:
        matching = [us for config, us in self.times[problem] if knobs.items() <= config.items()]
        return Result(min(us for _, us in self.times[problem]) / min(matching)) if matching else None


class Bench:
    """Measures with the referee, on this machine's GPU. The speedup is over the best baseline.

    Knobs that are left out have their defaults. `flags` are those of `tilehound bench`.
    """

    def __init__(self, family: str, flags: Iterable[str] = ()) -> None:
        self.family, self.flags = family, list(flags)

    def __call__(self, problem: str, knobs: Knobs) -> Result | None:
        config = f"{self.family}:" + ",".join(f"{name}={value}" for name, value in knobs.items())
        done = _program("bench", "--json", f"--config={config}", *self.flags, "--", problem)
        if done.stdout and (rows := json.loads(done.stdout)):
            return Result(rows[0]["speedup"]) if rows[0]["status"] == "measured" else None
        if done.returncode == 2 and any(name in done.stderr for name in knobs):
            return None  # The model's mistake, where anything else is the caller's.
        raise RuntimeError(done.stderr.strip())


class KnobReward:
    """For completions such as "tile_m=128, stages=4". The data set needs a column `problem`.

    With `names`, a completion is only the values of those knobs, in order, as in "128x256".
    """

    __name__ = "knobs"  # For TRL's logs.

    def __init__(
        self,
        measure: Callable[[str, Knobs], Result | None],
        names: Sequence[str] = (),
        penalties: Penalties | None = None,
    ) -> None:
        self.measure, self.names, self.penalties = measure, names, penalties or Penalties()

    def knobs_of(self, text: str) -> Knobs:
        if not self.names:
            return _knobs_in(text)
        numbers = re.findall(r"[0-9]{1,9}", text)[: len(self.names)]
        return (
            dict(zip(self.names, map(int, numbers), strict=True)) if len(numbers) == len(self.names) else {}
        )

    def __call__(
        self, prompts: object, completions: Sequence[Completion], problem: Sequence[str], **columns: object
    ) -> list[float]:
        rewards = []
        for text, each in zip(map(_text_of, completions), problem, strict=True):
            knobs = self.knobs_of(text)
            rewards.append(self.penalties.reward(self.measure(each, knobs) if knobs else None, text))
        return rewards


def score_here(batch: Path) -> None:
    _output("evolve", "score", "--batch", batch)


class EditReward:
    """For completions that edit a workspace's kernel, as in the examples of `tilehound evolve export`.

    Each edits the try in the column `parent`, or else the first version, and is recorded in the lineage. The
    speedup is over the first version. `score` fills in a batch file, and may do that on another host. A
    workspace has one working copy, so each training process needs its own.
    """

    __name__ = "edits"

    def __init__(
        self,
        workspace: str | os.PathLike[str],
        score: Callable[[Path], None] = score_here,
        penalties: Penalties | None = None,
    ) -> None:
        self.place = f"--workspace={os.fspath(workspace)}"
        self.score, self.penalties = score, penalties or Penalties()

    def _propose(self, text: str, parent: int) -> int | None:
        """The try that the edits lead to, which may be an earlier one."""
        _output("evolve", "tool", self.place, "checkout", f"try={parent}")
        if _program("evolve", "tool", self.place, "patch", "edits@-", given=text).returncode != 0:
            return None
        note = text.strip().partition("\n")[0]
        done = _program("evolve", "tool", self.place, "score", "note@-", given=note, gpu=False)
        found = re.search(r"\btry ([0-9]+)", done.stdout or done.stderr)
        if found is None:
            raise RuntimeError(done.stderr.strip())
        return None if int(found[1]) == parent else int(found[1])

    def __call__(
        self,
        prompts: object,
        completions: Sequence[Completion],
        parent: Sequence[int] = (),
        **columns: object,
    ) -> list[float]:
        texts = [_text_of(completion) for completion in completions]
        tries = [self._propose(*each) for each in zip(texts, parent or [0] * len(texts), strict=True)]
        with tempfile.TemporaryDirectory() as folder:
            batch = Path(folder, "batch.json")
            _output("evolve", "batch", self.place, batch)
            self.score(batch)
            _output("evolve", "import", self.place, batch)
        rows = json.loads(_output("evolve", "log", self.place, "--json"))
        gains = {row["try"]: Result(row["total_gain"]) for row in rows if row["total_gain"]}
        return [self.penalties.reward(gains.get(each), text) for each, text in zip(tries, texts, strict=True)]
