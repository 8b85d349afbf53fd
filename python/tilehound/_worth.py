"""Whether a call is expected to beat the stock kernel. The figures are rounded from those in data/h200."""

from typing import Any, Literal

from . import _gpus, _native
from ._launch import Call

# From a layer, from Inductor's generated code, or in a CUDA graph.
Launch = Literal["eager", "compiled", "graph"]

# The reasons for having no winner that leave room for a first guess.
UNTUNED = ("untuned", "out_of_range", "operands")

_MARGIN = 1.03
_KERNEL_US = 2.5  # What any kernel takes to start and to drain.
_FLOPS_PER_US = 700e6
_BYTES_PER_US = 4e6
_OPERATOR_US = 15  # The host's time for an operator of tilehound's, beyond that for a stock product.
_NEW_KERNEL_US = 20  # The least gain for which an eager layer waits for the compiler at a new prompt length.
_SIBLING_US = 5
_DECODING_ROWS = 16
_BARE_FIELDS = ("a_type", "b_type", "d_type", "layout", "m", "n", "k", "lda", "ldb", "ldd")

# A smaller mask does not repay the wait for the GPU that reading it takes in a compiled graph.
LEAST_MASK_TO_READ = 1 << 22


def _microseconds(flops: float, elements: float) -> float:
    return _KERNEL_US + max(flops / _FLOPS_PER_US, 2 * elements / _BYTES_PER_US)


def _product(fields: dict[str, Any], grouped: bool, has_bias: bool) -> tuple[float, float]:
    """The time of the first guess, and its speedup over the stock product alone: 0 where none is known."""
    m, n, k, batch, layout = (fields[name] for name in ("m", "n", "k", "batch", "layout"))
    rows = m if grouped else m * batch
    time = _microseconds(2 * rows * n * k, rows * (n + k) + min(batch, rows) * n * k)
    gated = "glu" in fields.get("epilogue", "")
    if fields["a_type"] == _native.F32 or (batch > 1 and not grouped) or n % 8 or k % 8:
        return time, 0
    if layout != _native.LAYOUT_TN and (gated or layout == _native.LAYOUT_TT):
        return time, 0
    if layout == _native.LAYOUT_NT:
        return time, 0 if grouped or m % 8 else 0.98
    if grouped:
        return time, 1.05
    is_layer = layout == _native.LAYOUT_TN and fields["a_type"] in (_native.F16, _native.BF16)
    if m <= (256 if is_layer else 64) or m * n * k < 2**28:
        return time, 1.1
    return time, 1.04 if is_layer and (m <= 512 or (m > 6144 and not has_bias)) else 0.98


def _within_forecast(speedup: float, fields: dict[str, Any], ordinal: int) -> float:
    """The speedup of its kind of product, unless the policy is sure that this one wins or does worse."""
    if fields["batch"] > 1 or "glu" in fields.get("epilogue", "") or fields.keys() & {"scaling", "b_format"}:
        return speedup
    least, most = _gpus.forecast(ordinal, {name: fields[name] for name in _BARE_FIELDS})
    return max(speedup, least) if least >= _MARGIN else min(speedup, most or speedup)


def _attention(fields: dict[str, Any]) -> tuple[float, float]:
    """The same, beside cuDNN."""
    batch, size, queries, keys = (fields[name] for name in ("batch", "head_size", "queries", "keys"))
    q, cache = batch * fields["heads"] * queries * size, 2 * batch * fields["kv_heads"] * keys * size
    time = _microseconds(4 * q * keys, 2 * q + cache)
    # The backward kernel's sums of a large head overflow L2 on long causal sequences.
    if size < 64 or ("dq_strides" in fields and size > 128 and fields["causal"] and keys > 4096):
        return time, 0
    return time, 1.2 if queries >= 128 else 1.1 if queries <= _DECODING_ROWS and cache < 2**26 else 1


def is_worthwhile(
    call: Call, launch: Launch, saves_pass: bool = False, tuned: bool = False, ordinal: int | None = None
) -> bool:
    """With `saves_pass`, stock needs a second kernel for the epilogue. `tuned` if a good winner takes it.

    Given a GPU's `ordinal`, the policy is asked too. That is too slow for each new prompt length.
    """
    fields: dict[str, Any] = call.fields
    least_gain = 0
    if call.operation == "moe":  # Stock also sorts the rows, and passes over them three more times.
        return True
    if call.operation.startswith("attention"):
        time, speedup = _attention(fields)
    else:
        time, speedup = _product(fields, "group_ends" in call.places, "bias" in call.places)
        if ordinal is not None and not tuned and (launch != "eager" or fields["m"] <= _DECODING_ROWS):
            speedup = _within_forecast(speedup, fields, ordinal)
        if launch == "compiled":
            least_gain = _OPERATOR_US
        elif launch == "eager" and fields["m"] > _DECODING_ROWS:
            least_gain = _NEW_KERNEL_US
    if tuned:
        speedup = max(speedup, _MARGIN)
    stock = time * speedup
    if speedup:  # Each further launch has a start of its own, and a last wave that leaves SMs idle.
        stock += _SIBLING_US * sum(name in call.places for name in ("b_second", "b_third"))
    if saves_pass and speedup:
        stock += _microseconds(0, 2 * fields["m"] * fields["n"])
    return stock >= max(time * _MARGIN, time + least_gain)


def is_worth_splitting(m: int, n: int, k: int) -> bool:
    """Whether a second pass over a product's result costs clearly less than the copy that makes its input."""
    return _microseconds(0, 2 * m * k) > 2 * _microseconds(0, 2 * m * n) + _OPERATOR_US
