"""A kernel from outside the checkout, from tuning to serving."""

import json
import shutil
import subprocess
from pathlib import Path

from checks import assert_exact, counting, whole_numbers

import tilehound
from tilehound._program import PROGRAM

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "family"


def test_it_is_tuned_packed_and_served_without_its_source(cuda: str, tmp_path: Path) -> None:
    family, database, pack = tmp_path / "mine", tmp_path / "winners.db", tmp_path / "serving.pack"
    shutil.copytree(EXAMPLE, family)
    tilehound.tune("48x80x200", dtype="bf16", family=family, candidates=4, db=database)
    shutil.rmtree(family)

    [row] = json.loads(subprocess.check_output([PROGRAM, "db", "export", pack, "--json", "--db", database]))
    assert row["config"].startswith("tiled:")
    tilehound._gpus.serve(pack, "mixed")
    x, w = whole_numbers(48, 200, device=cuda), whole_numbers(80, 200, device=cuda)
    with counting(own=1, winner=1, kernels_compiled=0):
        assert_exact(tilehound.linear(x, w), x.double() @ w.double().T)
