"""`tilehound tune` on a Ray cluster. Each task tunes one shard into its own database, and sends that back."""

import ctypes
import json
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ._program import PROGRAM, share_cuda_libraries
from ._tune import Source, TuneError, _flags, _run, _source_words, _text

try:
    import ray
except ImportError as error:
    raise ImportError("tilehound.cluster needs Ray; pip install ray") from error

__all__ = ["tune"]

_FILE_OPTIONS = ("reward", "policy", "replay")  # Their content travels, so hosts need share no folder.
_REFUSED_OPTIONS = ("shard", "device", "devices", "report", "csv", "json")
_SHARDS_FOR_EACH_WORKER = 2
_PR_SET_PDEATHSIG = 1


class _Job(NamedTuple):
    program: str | None
    problems: str  # As CSV.
    flags: list[str]
    files: dict[str, bytes]  # By option.


class _Result(NamedTuple):
    status: int
    rows: list[dict[str, Any]]
    messages: str
    database: bytes


def _tune_shard(job: _Job, shard: str) -> _Result:
    share_cuda_libraries()
    prctl = ctypes.CDLL(None).prctl
    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder, "shard.db")
        command = [job.program or str(PROGRAM), "tune", "--json", f"--db={database}", f"--shard={shard}"]
        for option, content in job.files.items():
            Path(folder, option).write_bytes(content)
            command.append(f"--{option}={Path(folder, option)}")
        ended = subprocess.run(
            [*command, *job.flags, "--", "-"],
            input=job.problems,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            # If it outlived a lost worker, it would spoil the times of the next on that GPU.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        if ended.returncode < 0:
            raise ChildProcessError(f"tilehound was ended by signal {-ended.returncode}")
        messages = "\n".join(ended.stderr.splitlines()[-10:])
        stored = database.read_bytes() if database.exists() else b""
        return _Result(ended.returncode, json.loads(ended.stdout or "[]"), messages, stored)


def _locally(*arguments: str) -> str:
    status, output, messages = _run(list(arguments), "")
    if status != 0:
        raise ValueError(messages) if status == 2 else TuneError(messages)
    return output


def _read_problems(sources: list[str], options: dict[str, object]) -> str:
    """Takes the options that concern sources out of `options`."""
    names = {flag.replace("-", "_") for flag in re.findall(r"--([a-z-]+)", _locally("shapes", "--help"))}
    taken = {name: options.pop(name) for name in names & set(options)}
    return _locally("shapes", "--csv", *_flags(taken), "--", *sources)


def _merge(stored: bytes, database: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "shard.db").write_bytes(stored)
        _locally("db", "merge", "--json", *database, str(Path(folder, "shard.db")))


def tune(
    source: "Source | Iterable[Source]",
    *,
    shards: int | None = None,
    retries: int = 3,
    program: str | None = None,
    **options: object,
) -> list[dict[str, Any]]:
    """As `tilehound.tune`, on every GPU of the cluster that `ray.init` has connected to.

    `shards` is how many tasks there are, by default two for each GPU. A task whose worker is lost is tried
    again, `retries` times. `program` is the path of `tilehound` on the workers, if not their package's own.
    Results are merged into `db` as they arrive, so an error loses none of the other shards'.
    """
    if not ray.is_initialized():
        raise RuntimeError("call ray.init() first; tilehound does not start a cluster")
    if refused := [name for name in _REFUSED_OPTIONS if name in options]:
        raise ValueError(f"{refused[0]} cannot be used on a cluster")
    if retries < 0 or (shards is not None and shards < 1):
        raise ValueError(f"shards is {shards} and retries is {retries}; expected at least 1 and 0")

    resources = ray.cluster_resources()
    gpus_each = 0 if options.get("replay") else 1
    workers = int(resources.get("GPU" if gpus_each else "CPU", 0))
    if workers == 0:
        raise TuneError("the cluster has no GPU")
    # Ray shows a task only its own GPU, but all of its host's cores.
    options.setdefault("jobs", max(1, int(resources.get("CPU", 0)) // workers - 2))

    database = list(_flags({"db": options.pop("db", None)}))
    _locally("db", "list", "--json", *database, "1x1x1")  # One that cannot be used is refused now.
    problems = _read_problems(_source_words(source), options)
    files = {
        name: Path(_text(path)).read_bytes() for name in _FILE_OPTIONS if (path := options.pop(name, None))
    }
    job = ray.put(_Job(program, problems, list(_flags(options)), files))

    count = min(shards or _SHARDS_FOR_EACH_WORKER * workers, len(problems.splitlines()) - 1)
    task = ray.remote(num_gpus=gpus_each, max_retries=retries, retry_exceptions=[ChildProcessError])(
        _tune_shard
    )
    pending = {task.remote(job, f"{index}/{count}"): index for index in range(count)}
    results: dict[int, _Result] = {}
    try:
        while pending:
            [ready], _ = ray.wait(list(pending))
            index = pending.pop(ready)
            try:
                results[index] = ray.get(ready)
            except ray.exceptions.RayError as error:
                results[index] = _Result(1, [], f"it was lost: {error}", b"")
            if results[index].status == 2:
                raise ValueError(results[index].messages)
            if results[index].database and (database or "replay" not in files):
                _merge(results[index].database, database)
    finally:
        for unfinished in pending:
            ray.cancel(unfinished, force=True)

    rows = [row for index in range(count) for row in results[index].rows]
    failures = [f"shard {index}: {each.messages}" for index, each in sorted(results.items()) if each.status]
    if failures:
        raise TuneError("\n".join([f"{len(failures)} of {count} shards failed", *failures]), rows)
    return rows
