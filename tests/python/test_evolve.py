"""The MCP server under the official client, and the rewards for TRL."""

import asyncio
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tilehound._program import PROGRAM
from tilehound.grpo import Bench, EditReward, KnobReward, Penalties, Recorded, Result

FAMILY = Path(__file__).resolve().parents[2] / "examples" / "family"
NO_PENALTIES = Penalties(error=0, length=0)


@pytest.fixture
def workspace(tmp_path: Path) -> Path:
    folder = tmp_path / "workspace"
    subprocess.run([PROGRAM, "evolve", "init", "64x64x64", "--family", FAMILY, "-w", folder], check=True)
    return folder


def edit(new: str) -> str:
    return f"A change.\nkernel.cuh\n<<<<<<< SEARCH\n    float sum = 0;\n=======\n{new}\n>>>>>>> REPLACE\n"


@pytest.mark.parametrize(("mode", "revision"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
def test_the_official_client_lists_and_calls_every_tool(workspace: Path, mode: str, revision: str) -> None:
    mcp = pytest.importorskip("mcp")
    calls: list[tuple[str, dict[str, object], str]] = [
        ("task", {}, "64x64x64"),
        ("list", {}, "notes/hopper.md"),
        ("read", {"path": "kernel.cuh", "lines": 1}, "textbook"),
        ("search", {"text": "float sum = 0"}, "kernel.cuh:"),
        ("write", {"path": "zero.h", "text": "constexpr float kZero = 0;\n"}, "Wrote"),
        ("edit", {"path": "kernel.cuh", "old": "#pragma once", "new": '#include "zero.h"'}, "1 edit"),
        ("patch", {"edits": edit("float sum = kZero;")}, "1 edit"),
        ("diff", {}, "+float sum = kZero;"),
        ("compile", {}, "registers"),
        ("sass", {"text": "FFMA"}, "FFMA"),
        ("score", {"note": "name the zero"}, "try 1 (from 0): waiting"),
        ("profile", {}, "The next batch profiles try 1"),
        ("checkout", {}, "try 0"),
        ("merge", {"try": 1}, "Merged try 1."),
        ("lineage", {}, "name the zero"),
    ]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    server = mcp.StdioServerParameters(
        command=str(PROGRAM), args=["mcp", "-w", str(workspace)], env=environment
    )

    async def use_them() -> None:
        async with mcp.Client(server, mode=mode) as client:
            assert client.protocol_version == revision
            assert {tool.name for tool in (await client.list_tools()).tools} == {name for name, _, _ in calls}
            for name, arguments, expected in calls:
                result = await client.call_tool(name, arguments)
                text = result.content[0].text
                if name == "sass" and shutil.which("nvdisasm") is None and result.is_error:
                    assert "nvdisasm is not installed" in text
                else:
                    assert not result.is_error and expected in text, (name, text)
            assert (await client.call_tool("read", {"path": "../workspace.json"})).is_error

    asyncio.run(use_them())


def test_a_reward_is_the_speedup_less_penalties_and_never_below_a_wrong_kernels() -> None:
    penalties = Penalties(error=0.2, length=0.1)
    assert penalties.reward(Result(1.5, error=0.5), "x" * 2000) == pytest.approx(1.5 - 0.1 - 0.2)
    assert penalties.reward(Result(0.1), "x" * 2000) == penalties.reward(None, "") == 0


def test_knobs_earn_what_was_recorded(tmp_path: Path) -> None:
    def row(config: str, us: float | None, mode: str = "mixed") -> dict[str, object]:
        outcome = "timed" if us else "wrong"
        return {"m": 1, "n": 2, "k": 3, "mode": mode, "config": f"f:{config}", "outcome": outcome, "us": us}

    path = tmp_path / "rows.json"
    rows = [
        row("a=1,b=1", 2),
        row("a=2,b=1", 8),
        row("a=2,b=2", 4),
        row("a=3,b=1", None),
        row("a=1", 1, "server"),
    ]
    path.write_text(json.dumps(rows))
    with pytest.raises(ValueError, match="2 values of mode"):
        Recorded(path)

    recorded = Recorded(path, mode="mixed")
    chat = [{"role": "assistant", "content": "a = 2, b=1"}]
    rewards = KnobReward(recorded, penalties=NO_PENALTIES)(
        None, ["a=2", chat, "a=3", "c=1", "?"], ["1x2x3"] * 5, x=1
    )
    assert rewards == [0.5, 0.25, 0, 0, 0]
    assert KnobReward(recorded, ("a", "b"), NO_PENALTIES)(None, [" 1x1, or 2", "1"], ["1x2x3"] * 2) == [1, 0]


def test_edits_earn_their_gain_and_nothing_if_they_fail(workspace: Path) -> None:
    def score_elsewhere(path: Path) -> None:
        batch = json.loads(path.read_text())
        for tried in batch["tries"]:
            wrong = "sum = 1" in tried["files"]["kernel.cuh"]
            gain = 0 if wrong else 1.25 if tried["id"] else 1
            tried["score"] = dict.fromkeys(("gpu", "software"), "") | {"refusal": "wrong" * wrong, "rival": 0}
            tried["score"] |= {
                "gain": gain,
                "total_gain": gain,
                "noise": 0,
                "speedup": 0,
                "timings": [],
                "remarks": [],
            }
        path.write_text(json.dumps(batch))

    good = edit("float sum = 0.0F;")
    completions = [
        good,
        edit("float sum = 1;"),
        edit("syntax error"),
        "No edit.",
        edit("    float sum = 0;"),
        good,
    ]
    assert EditReward(workspace, score_elsewhere, NO_PENALTIES)(None, completions) == [1.25, 0, 0, 0, 0, 1.25]


def test_the_referee_rewards_right_knobs_and_edits_only(cuda: str, workspace: Path) -> None:
    knobs = KnobReward(Bench("tiled", [f"--family={FAMILY}"]), penalties=NO_PENALTIES)
    right, undeclared = knobs(None, ["side=8", "side=9"], ["64x64x64"] * 2)
    assert right > 0 == undeclared
    right, wrong = EditReward(workspace)(None, [edit("float sum = 0.0F;"), edit("float sum = 1;")])
    assert right > 0 == wrong
