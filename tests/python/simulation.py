"""A stand-in for the C API's kernels on host memory, so that all of the Python layer runs without a GPU.

What it computes comes from tilehound.h and attention.h, and from a call's fields and addresses alone.
"""

import ctypes
import math
from collections import Counter, defaultdict
from types import SimpleNamespace

import simulated_decode
import simulated_moe
import torch
from checks import plain_activation, plain_attention, plain_derivative, plain_logits

from tilehound import _native, _packed_layouts

TYPES = {1: torch.float16, 2: torch.bfloat16, 3: torch.float32, 5: torch.float8_e4m3fn, 6: torch.float8_e5m2}


def _view(dtype_code, address, shape, strides):
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    dtype = TYPES[dtype_code]
    memory = (ctypes.c_uint8 * (span * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def _integers(address, count):
    return [max(each, 0) for each in (ctypes.c_int32 * count).from_address(address)]


def _scales(call, name, group, lines, width):
    """One for each element of lines x K."""
    if not (scaling := call["scaling"]):
        return 1.0
    line = torch.arange(lines).unsqueeze(1) // (width if scaling >= 3 else 1) * (scaling > 1)
    block = torch.arange(call["k"]) // 128 * (scaling >= 3)
    strides = [call[f"{name}.{each}_stride"] for each in ("line", "block", "batch")]
    places = line * strides[0] + block * strides[1] + group * strides[2]
    return _view(3, call[name], (int(places.max()) + 1,), (1,))[places].double()


def _unpacked(call, address, shape):
    form = _packed_layouts.Form(call["b_format"], shape, TYPES[call["b_type"]])
    data = _view(5, address, (shape[0] * call["stride_b"],), (1,)).view(torch.uint8)
    is_rounded = not _packed_layouts.PARTS[form.layout].row_scales
    return _packed_layouts.expand(form, data, form.dtype if is_rounded else torch.float64).double()


def evaluate_gemm(call):
    m, n, k, batch, layout, d_type = (call[each] for each in ("m", "n", "k", "batch", "layout", "d_type"))
    grouped = call["group_ends"]
    matrices = 1 if grouped else batch

    def halves(dtype, name, shape, strides):
        if name == "b" and call["b_format"]:
            places = [call[each] for each in ("b", "b_up") if call[each]]
            return torch.cat([_unpacked(call, at, (batch, n // len(places), k)) for at in places], 1)
        if call["b_second"]:
            ends = [call[f"siblings[{each}].first_column"] or n for each in range(2)]
            parts = zip(("", "_second", "_third"), [0, *ends], [*ends, n], strict=True)
            sizes = [
                (call[name + each], (1, end - first, *shape)) for each, first, end in parts if end > first
            ]
            return torch.cat(
                [_view(dtype, at, size, strides).double() if at else torch.zeros(size) for at, size in sizes],
                1,
            )
        if not call[f"{name}_up"]:
            return _view(dtype, call[name], (batch, n, *shape), strides).double()
        parts = [_view(dtype, call[each], (batch, n // 2, *shape), strides) for each in (name, f"{name}_up")]
        return torch.cat(parts, 1).double()

    a_strides = (call["lda"], 1) if layout < 2 else (1, call["lda"])
    a = _view(call["a_type"], call["a"], (matrices, m, k), (call["stride_a"], *a_strides)).double()
    if call["scaling"] == 4:
        blocks = a.unflatten(2, (-1, 128))
        units = blocks.abs().nan_to_num(0).amax(3, keepdim=True).clamp_min(1e-20) / 448
        a = ((blocks / units).to(torch.float8_e4m3fn).double() * units).flatten(2)
    else:
        a *= _scales(call, "a_scales", 0, m, 1)
    b_strides = (call["ldb"], 1) if layout in (0, 3) else (1, call["ldb"])
    b = halves(call["b_type"], "b", (k,), (call["stride_b"], *b_strides))
    shape = (matrices, m, call["ldd"])
    d = _view(d_type, call["d"], shape, (call["stride_d"], call["ldd"], 1)).fill_(math.nan)
    ends = (ctypes.c_int32 * batch).from_address(grouped)[:] if grouped else [m] * batch
    start = 0
    for group, end in enumerate(ends):
        rows = slice(start, max(start, min(end, m)))
        matrix, start = (0, rows.stop) if grouped else (group, 0)
        result = call["alpha"] * a[matrix, rows] @ (b[group] * _scales(call, "b_scales", group, n, 128)).T
        if call["bias"] or call["bias_second"] or call["bias_third"]:
            result += halves(d_type, "bias", (), (call["stride_bias"], 1))[group]
        c = call["beta"] and _view(d_type, call["c"], shape, (call["stride_c"], call["ldc"], 1))[matrix, rows]
        activation, is_backward, _ = (call["epilogue"] or "").partition("_backward(acc,residual)")
        if is_backward:
            d[matrix, rows] = result * plain_derivative(call["beta"] * c.double(), activation)
            continue
        for step in (call["epilogue"] or "bias").split("+"):
            if step == "column_scale":
                result *= _view(3, call[step], result.shape[-1:], (1,))
            elif step not in ("bias", "residual"):
                result = plain_activation(result, step)
        if call["beta"]:
            result += call["beta"] * c.double()
        d[matrix, rows] = result


def plain_gradients(q, k, v, o, d_o, lse, logits, scale, softcap):
    """By the formula of attention_backward/launch.h, from the result and the log-sum-exp that are given."""
    group, unseen = len(q) // len(k), (logits == -math.inf).all(1).unsqueeze(-1)
    k, v = (each.repeat_interleave(group, 0).masked_fill(unseen, 0) for each in (k, v))
    p = (logits - lse.unsqueeze(-1)).exp().masked_fill(logits == -math.inf, 0)
    ds = p * (d_o @ v.mT - (d_o * o).sum(-1, keepdim=True)) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        ds *= 1 - (logits.clamp(min=-softcap) / softcap) ** 2
    return ds @ k, *(each.unflatten(0, (-1, group)).sum(1) for each in (ds.mT @ q, p.mT @ d_o))


def evaluate_attention(call, backward=False):
    def paged(name, index):
        shape = [call[each] for each in ("pages", "kv_heads", "page_size", "head_size")]
        cache = _view(call["cache_type"], call[name], shape, (*call[f"{name}_strides"], 1))
        row = _integers(
            call["block_table"] + 4 * index * call["block_table_stride"], call["block_table_width"]
        )
        keys = torch.arange(_integers(call["key_lengths"] + 4 * index, 1)[0])
        found = (
            cache[torch.tensor(row).clamp(max=shape[0] - 1)[keys // shape[2]], :, keys % shape[2]]
            .transpose(0, 1)
            .double()
        )
        unseen = len(keys) - sequence("q", index).shape[1] - call["window"] + 1 if call["window"] else 0
        found[:, : max(unseen, 0)] = 0
        factor = _view(3, address, (1,), (1,)) if (address := call[f"{name}_factor"]) else 1
        return found * factor * (call["v_scale"] if name == "v" else 1)

    def sequence(name, index):
        is_cache = name in ("k", "v", "dk", "dv")
        if is_cache and call["block_table"]:
            return paged(name, index)
        batch_stride, *strides = call[f"{name}_strides"]
        offset, length = index * batch_stride, call["keys" if is_cache else "queries"]
        if starts := call["key_starts" if is_cache else "query_starts"]:
            first, end = _integers(starts + 4 * index, 2)
            assert end <= call["total_keys" if is_cache else "total_queries"]
            offset, length = first * strides[1], end - first
        shape = (call["kv_heads" if is_cache else "heads"], length, call["head_size"])
        return (
            _view(call["type"], call[name] + 2 * offset, shape, (*strides, 1))
            if length
            else torch.empty(shape)
        )

    def lse(index, q):
        batch_stride, *strides = call["lse_strides"]
        starts = call["query_starts"]
        offset = _integers(starts + 4 * index, 1)[0] * strides[1] if starts else index * batch_stride
        return _view(3, call["lse"] + 4 * offset, q.shape[:2], strides) if q.numel() else q.sum(-1)

    for index in range(call["batch"]):
        q, k, v = (sequence(name, index).double() for name in "qkv")
        if call["causal"] and not call["alignment"]:
            k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
        sinks = _view(call["sinks_type"], call["sinks"], (call["heads"],), (1,)) if call["sinks"] else None
        key_range = _integers(call["key_ranges"] + 8 * index, 2) if call["key_ranges"] else None
        mask = call["causal"], call["alignment"], call["window"]
        options = *mask, call["scale"] or None, call["softcap"]
        if backward:
            given = (sequence(name, index).double() for name in ("o", "d_o"))
            found = plain_gradients(
                q, k, v, *given, lse(index, q), plain_logits(q, k, *options, key_range), *options[3:]
            )
            for name, each in zip(("dq", "dk", "dv"), found, strict=True):
                sequence(name, index)[:, : each.shape[1]] = each
            continue
        sequence("o", index).copy_(plain_attention(q, k, v, *options, sinks, key_range))
        if call["lse"]:
            total = plain_logits(q, k, *options, key_range).logsumexp(-1)
            lse(index, q).copy_(total if sinks is None else total.logaddexp(sinks.double()[:, None]))


def evaluate_attention_backward(call):
    packed = call["query_starts"]
    for name, heads, tokens in (
        ("dq", "heads", "queries"),
        ("dk", "kv_heads", "keys"),
        ("dv", "kv_heads", "keys"),
    ):
        shape = 1 if packed else call["batch"], call[heads], call[f"total_{tokens}" if packed else tokens]
        _view(call["type"], call[name], (*shape, call["head_size"]), (*call[f"{name}_strides"], 1)).zero_()
    evaluate_attention(call, backward=True)


def evaluate_cross_entropy(call):
    rows, layout = call["rows"], ((call["rows"], call["classes"]), (call["stride"], 1))
    logits = _view(call["type"], call["logits"], *layout).double()
    labels = torch.tensor((ctypes.c_int64 * rows).from_address(call["labels"])).unsqueeze(1)
    hot = labels == torch.arange(call["classes"])
    factors = torch.where(labels == call["ignore_index"], 0, torch.where(hot.any(1, True), 1, math.nan))
    _view(3, call["losses"], (rows, 1), (1, 1)).copy_(factors * -(logits.log_softmax(1) * hot).sum(1, True))
    if call["gradients"]:
        factors *= call["scale"] * (_view(3, call["weights"], (rows, 1), (1, 1)) if call["weights"] else 1)
        _view(call["type"], call["gradients"], *layout).copy_(factors * (logits.softmax(1) - hot.double()))


def evaluate_weight_gradient(call):
    rows, groups, height, width = (call[each] for each in ("rows", "groups", "height", "width"))
    a = _view(call["type"], call["a"], (rows, height), (call["lda"], 1)).double()
    b = _view(call["type"], call["b"], (rows, width), (call["ldb"], 1)).double()
    d = _view(call["type"], call["d"], (groups, height, width), (height * width, width, 1))
    start = 0
    for group, end in enumerate(_integers(call["group_ends"], groups)):
        d[group], start = a[start:end].T @ b[start:end], max(start, end)


def evaluate_decode(call):
    simulated_decode.evaluate(call, _view, _unpacked)


def evaluate_moe(call):
    simulated_moe.evaluate_moe(call, _view)


def evaluate_route(call):
    simulated_moe.evaluate_route(call, _view)


class SimulatedPlan:
    def __init__(self, gpu, operation, fields, places, tuned_only):
        self.gpu, self.operation, self.fields, self.places = gpu, operation, fields, places
        self.scratch_bytes = 4096 if fields.get("m", 0) % 2 == 0 else 0
        speedup = gpu.speedups.get(tuple(fields.get(each) for each in "mnk"))
        self.is_winner = speedup is not None and not any(fields[name] % 16 for name in places)
        self.miss = 0
        if tuned_only and not self.is_winner:
            self.miss = _native.MISS_UNTUNED if speedup is None else _native.MISS_OPERANDS
        elif tuned_only and 0 < speedup * 1.01 < 1:
            self.miss = _native.MISS_SLOWER

    def run(self, inputs, made, stream):
        tensors = (*inputs, *made)
        assert not self.miss
        addresses = {name: tensors[place].data_ptr() for name, place in self.places.items()}
        assert all(address % math.gcd(self.fields[name], 16) == 0 for name, address in addresses.items())
        assert not self.scratch_bytes or made[-1].nbytes == self.scratch_bytes
        call = self.fields | addresses
        _native.check(self.operation, call)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            globals()[f"evaluate_{self.operation}"](defaultdict(int, call))
        self.gpu.launches.append(SimpleNamespace(**call))
        self.gpu.counts["winner" if self.is_winner else "first_choice"] += 1


class SimulatedGpu:
    def __init__(self):
        self.speedups = {}  # The winners, by M, N and K.
        self.forecasts = {}  # The least and the most speedup of a first guess, by the same.
        self.launches = []
        self.counts = Counter()

    def plan(self, *arguments):
        return SimulatedPlan(self, *arguments)

    def forecast(self, fields):
        return self.forecasts.get(tuple(fields[each] for each in "mnk"), (0, 0))

    def stats(self):
        return self.counts

    def take_warnings(self):
        return []
