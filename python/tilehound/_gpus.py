"""One context for each GPU, the decision whether it takes a call, and the counts. It needs no PyTorch."""

import os
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from . import _native
from ._program import share_cuda_libraries

Plan = TypeVar("Plan")

MODES = ("mixed", "offline", "server")  # In the order of TILEHOUND_MODE_...
_MISSES = {1: "untuned", 2: "out_of_range", 3: "operands"}  # By TILEHOUND_MISS_...
_MOST_SMS = 4096
_SOURCES = ("winner", "range", "first_choice", "stand_in")

# The calls that were left to PyTorch, by reason.
fallbacks = dict.fromkeys(
    ("device", "dtype", "tensor", "shape", "mask", "no_kernel", "slower", *_MISSES.values()), 0
)

# What the short path has decided under the present contexts.
plans: dict[tuple[object, ...], Any] = {}
_MAX_PLANS = 16384  # A few MB.


def remember(key: tuple[object, ...], plan: Plan) -> Plan:
    """With too many plans, all are forgotten, and made again as needed."""
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plans[key] = plan
    return plan


class Verdicts(dict[object, str]):
    """A layer's reasons to leave calls to PyTorch. They go when the plans do, and a copy has none."""

    def __init__(self) -> None:
        with _lock:
            _verdicts[id(self)] = self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Verdicts, ()


_verdicts: WeakValueDictionary[int, Verdicts] = WeakValueDictionary()


class Constraints(NamedTuple):
    sms: int = 0
    batch_invariant: bool = False


_lock = threading.Lock()
_database: str | None = None
_mode = MODES[0]
_constraints = Constraints()
_present: dict[int, _native.Gpu | None] = {}  # None for a GPU that tilehound cannot use.
_all: list[_native.Gpu] = []  # Replaced ones too, for their counts.


class Addresses(NamedTuple):
    """A query looks only at their alignment, and at whether there is a bias."""

    a: int = 0
    b: int = 0
    c: int = 0
    bias: int = 0
    d: int = 0


def _forget() -> None:
    _present.clear()
    plans.clear()
    for verdicts in list(_verdicts.values()):
        verdicts.clear()


def serve(database: Path | None, mode: str) -> None:
    """Makes the next call on each GPU read the winners afresh."""
    global _database, _mode
    with _lock:
        _database = None if database is None else str(database.absolute())
        _mode = mode
        _forget()


def constrain(*, sms: int | None = None, batch_invariant: bool = False) -> None:
    """Sets what every product must keep to from the next call on, in place of any earlier constraints.

    With `sms`, a kernel occupies at most that many SMs. With `batch_invariant`, a row's bits depend neither
    on the number of rows nor on its place among them. What is left out comes from the environment.
    """
    global _constraints
    if sms is not None and (type(sms) is not int or not 1 <= sms <= _MOST_SMS):
        raise ValueError(f"sms is {sms!r}; expected a whole number from 1 to {_MOST_SMS}, or None")
    with _lock:
        _constraints = Constraints(sms or 0, bool(batch_invariant))
        _forget()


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
        gpu = _native.open_gpu(ordinal, path, MODES.index(_mode), *_constraints)
    except _native.Refusal as refusal:
        if constraints().batch_invariant:
            raise
        _warn(f"PyTorch runs every call on GPU {ordinal}: {refusal}")
        return None
    _all.append(gpu)
    for message in gpu.take_warnings():
        _warn(message)
    return gpu


def _gpu(ordinal: int) -> _native.Gpu | None:
    with _lock:
        if ordinal not in _present:
            _present[ordinal] = _open(ordinal)
        return _present[ordinal]


def why_no_winner(ordinal: int, call: _native.Call, addresses: Addresses) -> str | None:
    """None if a winner takes the call and is not known to be slower than cuBLAS, or cuBLAS will not do."""
    gpu = _gpu(ordinal)
    if gpu is None:
        return "no_kernel"
    try:
        winner = gpu.winner(call, *addresses)
    except _native.Refusal:
        return "no_kernel"
    if not (winner.miss or 0 < winner.speedup < 1 - winner.noise) or any(constraints()):
        return None
    return _MISSES[winner.miss] if winner.miss else "slower"


def prepare(
    ordinal: int, call: _native.Call, addresses: Addresses, tuned_only: bool
) -> tuple[_native.Gpu, int] | str:
    """The context and the scratch bytes for the call, or the reason to leave it to PyTorch."""
    if tuned_only and (reason := why_no_winner(ordinal, call, addresses)):
        return reason
    return _prepared(ordinal, lambda gpu: gpu.prepare(call, *addresses))


def prepare_attention(ordinal: int, call: _native.Attention) -> tuple[_native.Gpu, int] | str:
    return _prepared(ordinal, lambda gpu: gpu.prepare_attention(call))


def _prepared(ordinal: int, scratch_bytes: Callable[[_native.Gpu], int]) -> tuple[_native.Gpu, int] | str:
    gpu = _gpu(ordinal)
    if gpu is None:
        return "no_kernel"
    try:
        return gpu, scratch_bytes(gpu)
    except _native.Refusal as refusal:
        if constraints().batch_invariant:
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
