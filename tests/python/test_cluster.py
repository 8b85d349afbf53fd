"""A real Ray cluster on this machine, whose workers replay recorded measurements."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from tilehound import TuneError
from tilehound._program import PROGRAM

ROOT = Path(__file__).resolve().parents[2]
TABLE = ROOT / "data" / "search" / "wide.json.gz"
PROBLEMS = [
    row.replace(",", "x") for row in (ROOT / "data" / "search" / "held-out.csv").read_text().split()[1:13]
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Any]:
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        # Without the first, Ray looks for this machine's outward address, and listens there.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Without this file, Ray's API server asks the clouds' metadata services where it is, with or without
        # a dashboard or usage statistics. Nothing here needs that server, so it is not started either.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        patch.setenv("HOME", str(home))
        ray = pytest.importorskip("ray")
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was confined"
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},  # Finding one would lead to a metadata service too.
            include_dashboard=False,
            object_store_memory=100 << 20,
            _system_config={"enable_metrics_collection": False},
        )
        try:
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
            from tilehound import cluster

            yield cluster
        finally:
            ray.shutdown()


def program_that_kills_its_worker(folder: Path, condition: str) -> str:
    script = folder / "tilehound"
    script.write_text(f'#!/bin/sh\nif {condition}; then kill -9 $PPID; exit 1; fi\nexec "{PROGRAM}" "$@"\n')
    script.chmod(0o755)
    return str(script)


def winners(database: Path) -> set[tuple[object, ...]]:
    rows = json.loads(subprocess.check_output([PROGRAM, "db", "list", "--json", "--db", database]))
    return {(row["m"], row["n"], row["k"], row["config"], row["tilehound_us"]) for row in rows}


def test_a_killed_worker_changes_no_winner(cluster: Any, tmp_path: Path) -> None:
    alone: list[str | Path] = [
        PROGRAM,
        "tune",
        *PROBLEMS,
        "--replay",
        TABLE,
        "--candidates",
        "16",
        "--db",
        tmp_path / "alone.db",
    ]
    subprocess.run(alone, check=True, capture_output=True)
    program = program_that_kills_its_worker(tmp_path, f'mkdir "{tmp_path}/killed" 2>/dev/null')

    rows = cluster.tune(
        PROBLEMS, replay=TABLE, candidates=16, shards=3, program=program, db=tmp_path / "all.db"
    )

    assert (tmp_path / "killed").exists()
    assert len(rows) == len(winners(tmp_path / "alone.db")) == len(PROBLEMS)
    assert winners(tmp_path / "all.db") == winners(tmp_path / "alone.db")


def test_a_shard_that_is_always_lost_costs_only_its_own_problems(cluster: Any, tmp_path: Path) -> None:
    program = program_that_kills_its_worker(tmp_path, '[ "$4" = --shard=1/2 ]')
    with pytest.raises(TuneError, match="shard 1: it was lost") as caught:
        cluster.tune(PROBLEMS, replay=TABLE, shards=2, retries=0, program=program, db=tmp_path / "half.db")
    assert len(caught.value.rows) == len(winners(tmp_path / "half.db")) == len(PROBLEMS) // 2


def test_mistakes_are_named(cluster: Any, tmp_path: Path) -> None:
    with pytest.raises(TuneError, match="no GPU"):
        cluster.tune("8x8x8")
    with pytest.raises(ValueError, match="f17"):
        cluster.tune("8x8x8", dtype="f17", replay=TABLE, db=tmp_path / "none.db")
    with pytest.raises(ValueError, match="the strategy is"):
        cluster.tune("8x8x8", strategy="best", replay=TABLE, db=tmp_path / "none.db")
