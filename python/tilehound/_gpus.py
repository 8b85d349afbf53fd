"""One context for each GPU, the decision whether it takes a call, and the counts. It needs no PyTorch."""

import os
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from . import _native
from ._program import share_cuda_libraries

MODES = {"mixed": _native.MODE_MIXED, "offline": _native.MODE_OFFLINE, "server": _native.MODE_SERVER}
_MISSES = {
    _native.MISS_UNTUNED: "untuned",
    _native.MISS_OUT_OF_RANGE: "out_of_range",
    _native.MISS_OPERANDS: "operands",
    _native.MISS_SLOWER: "slower",
}
_SOURCES = ("winner", "range", "first_choice", "stand_in")

# The calls that were left to PyTorch, by reason.
fallbacks = dict.fromkeys(("device", "dtype", "tensor", "shape", "mask", "no_kernel", *_MISSES.values()), 0)

# What has been decided under the present winners and constraints.
plans: dict[tuple[object, ...], Any] = {}


class Constraints(NamedTuple):
    sms: int = 0
    batch_invariant: bool = False


_lock = threading.Lock()
_database: str | None = None
_mode = "mixed"
_constraints = Constraints()
# For the present winners. None for a GPU that tilehound cannot use.
_open_gpus: dict[tuple[int, Constraints], _native.Gpu | None] = {}
_all: list[_native.Gpu] = []  # Replaced ones too, for their counts.


def serve(database: Path | None, mode: str) -> None:
    """Makes the next call on each GPU read the winners afresh."""
    global _database, _mode
    with _lock:
        _database = None if database is None else str(database.absolute())
        _mode = mode
        _open_gpus.clear()
        plans.clear()


def constrain(*, sms: int | None = None, batch_invariant: bool = False) -> None:
    """Sets what every product must keep to from the next call on, in place of any earlier constraints.

    With `sms`, a kernel occupies at most that many SMs. With `batch_invariant`, a row's bits depend neither
    on the number of rows nor on its place among them. What is left out comes from the environment.
    """
    global _constraints
    if sms is not None and (type(sms) is not int or not 1 <= sms <= _native.MAX_SMS):
        raise ValueError(f"sms is {sms!r}; expected a whole number from 1 to {_native.MAX_SMS}, or None")
    with _lock:
        _constraints = Constraints(sms or 0, bool(batch_invariant))
        plans.clear()


def constraints() -> Constraints:
    """Those in force. As in the C API, the environment stands in for what was not set."""
    return Constraints(
        _constraints.sms or int(os.environ.get("TILEHOUND_SMS") or 0),
        _constraints.batch_invariant or os.environ.get("TILEHOUND_BATCH_INVARIANT") == "1",
    )


def _warn(message: str) -> None:
    warnings.warn(f"tilehound: {message}", RuntimeWarning, stacklevel=1)


def _open(ordinal: int) -> _native.Gpu | None:
    share_cuda_libraries()
    path = _database or os.environ.get("TILEHOUND_DB") or None
    if path is not None and not Path(path).exists():
        _warn(f"{path} does not exist, so nothing counts as tuned")
        path = ""
    try:
        gpu = _native.open_gpu(ordinal, path, MODES[_mode], *_constraints)
    except _native.Refusal as refusal:
        if constraints().batch_invariant:
            raise
        _warn(f"PyTorch runs every call on GPU {ordinal}: {refusal}")
        return None
    _all.append(gpu)
    for message in gpu.take_warnings():
        _warn(message)
    return gpu


def _current(ordinal: int) -> tuple[_native.Gpu | None, Constraints]:
    with _lock:
        in_force = constraints()
        if (ordinal, in_force) not in _open_gpus:
            _open_gpus[ordinal, in_force] = _open(ordinal)
        return _open_gpus[ordinal, in_force], in_force


def forecast(ordinal: int, fields: Mapping[str, object]) -> tuple[float, float]:
    """The least and the most speedup to expect of a product's first guess; 0 if the policy cannot tell."""
    gpu = _current(ordinal)[0]
    return (0, 0) if gpu is None else gpu.forecast(fields)


def plan(
    ordinal: int, operation: str, fields: Mapping[str, object], places: Mapping[str, int], tuned_only: bool
) -> _native.Plan | str:
    """Or the reason to leave the call to PyTorch, which keeps no constraints."""
    gpu, in_force = _current(ordinal)
    if gpu is None:
        return "no_kernel"
    try:
        made = gpu.plan(operation, fields, places, tuned_only and not any(in_force))
        return _MISSES[made.miss] if made.miss else made
    except _native.Refusal as refusal:
        if in_force.batch_invariant:
            raise  # PyTorch's bits would differ.
        _warn(f"PyTorch runs this call: {refusal}")
        return "no_kernel"
    finally:
        for message in gpu.take_warnings():
            _warn(message)


def stats() -> dict[str, int]:
    """This process's calls so far: `own` by the kernel's source, and `fallback` to PyTorch by reason."""
    counts = dict.fromkeys((*_SOURCES, "kernels_compiled"), 0)
    for gpu in _all:
        for name, count in gpu.stats().items():
            counts[name] += count
    return {
        "own": sum(counts[source] for source in _SOURCES),
        "fallback": sum(fallbacks.values()),
        **counts,
        **{f"fallback_{reason}": count for reason, count in fallbacks.items()},
    }
